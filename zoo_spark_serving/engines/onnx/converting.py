"""Exporting a torch model as an ONNX graph, on the driver.

The model is exported twice. The first export gives its operators. The second adds checks beside them, and is
translated to ONNX. torch would check at each call what an export has assumed about shapes, but ONNX drops those
assumptions, so they are written out here as Python conditions for ``GuardedOnnx`` to test.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from importlib import metadata, resources
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree
from torch.utils._sympy.printers import PythonPrinter

from ...core.errors import describe, require
from ...core.tensors import Tensors
from ...models.base import Recipe
from ...models.calling import input_names_for
from ...models.kinds.onnx import OnnxModel
from ...models.kinds.torch.exporting import (
    Exportable,
    FreeAxes,
    example_and_free_axes,
    export_program,
    quiet_export,
)
from ...models.kinds.torch.files import ExportedModel, read_program
from ...models.kinds.torch.module import TorchModule
from ...models.kinds.torch.programs import FlatProgram, input_sizes, size_tests
from ...models.pickling import Pickled
from ...storage.local_folders import digest_of, remembered
from .guarded import GuardedOnnx
from .self_checking import SelfChecking

_SIZES_FROM_VALUES = {"item", "_local_scalar_dense", "repeat_interleave", "bincount"}
"""With these operators, a tensor's values can become the size of another tensor."""


def to_onnx(recipe: Recipe, batches: list[Tensors]) -> GuardedOnnx:
    for library in ("onnxruntime", "onnxscript"):
        require(library, "onnx")
    if not isinstance(recipe, TorchModule | ExportedModel):
        raise ValueError(
            "only a torch module or an exported program can be exported to ONNX; others keep their engine"
        )
    info, given = recipe.describe(), list(batches[0])
    names = dict(zip(input_names_for(given, info), given, strict=True))
    example, free = example_and_free_axes(
        [{new: batch[old] for new, old in names.items()} for batch in batches]
    )
    if isinstance(recipe, TorchModule):
        module, conditions = recipe.module, []
    else:
        module = FlatProgram(original := read_program(recipe.archive))
        conditions = _declared_conditions(original, map(list(names).index, module.dtypes))
    with quiet_export():
        program = export_program(Exportable(module, info), example, free)
        operators = {getattr(node.target, "__name__", "").partition(".")[0] for node in program.graph.nodes}
        if torch.__version__ < "2.7" and any("embedding_bag" in name for name in operators):
            raise ValueError("torch 2.6 translates EmbeddingBag into a graph that crashes ONNX Runtime")
        digest = digest_of(_cache_key_parts(program))
        header, _, graph = remembered(digest, lambda: _checked_graph(program, example, free)).partition(b"\n")
        conditions += _traced_conditions(program) + json.loads(header)
    structure = program.call_spec.out_spec
    return GuardedOnnx(
        OnnxModel(graph),
        np.frombuffer(Pickled(recipe, "the model").to_bytes(), np.uint8),
        info,
        conditions=tuple(dict.fromkeys(conditions)),
        input_names=tuple(given),
        outputs=_pytree.tree_unflatten(list(range(structure.num_leaves)), structure),
        digest=digest,
        values_set_sizes=bool(operators & _SIZES_FROM_VALUES),
    )


def _cache_key_parts(program: Any) -> Iterator[Any]:
    """Yields what the cache key of a conversion is made from.

    The key comes from the export, since a module's pickle would not show a change in an imported class's code.
    """
    yield from map(metadata.version, ("torch", "onnx", "onnxscript"))
    ours = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    yield from (file.read_bytes() for file in ours if file.name.endswith(".py"))
    yield program.graph_module.print_readable(print_output=False)
    yield [(spec.kind, spec.arg.name, spec.target) for spec in program.graph_signature.input_specs]
    yield _traced_conditions(program)
    for name, tensor in {**program.state_dict, **program.constants}.items():
        yield name, tensor.dtype, tensor.shape
        yield tensor.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()


def _checked_graph(program: Any, example: dict[str, np.ndarray], free: FreeAxes) -> bytes:
    """Makes the second export. Returns one line of JSON with its conditions, followed by its ONNX bytes."""
    checked = export_program(SelfChecking(program), example, free)
    conditions = json.dumps(_traced_conditions(checked)).encode()
    try:
        translated = torch.onnx.export(checked, dynamo=True, verbose=False)
    except Exception as error:
        # The exporter's own message is a page of advice on reporting bugs. The reason is in the first cause.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"it cannot be translated ({describe(cause)})") from error
    return b"%s\n%s" % (conditions, translated.model_proto.SerializeToString())


def _traced_conditions(program: Any) -> list[str]:
    """What a new export has assumed, as Python expressions over ``shapes``, the shapes of its inputs in order."""
    sizes = _sizes_by_axis(program, range(len(input_sizes(program))))
    conditions = [f"{axis} == {size}" for axis, size in sizes.items() if isinstance(size, int)]
    free = {axis: size.node for axis, size in sizes.items() if not isinstance(size, int)}
    if not free:
        return conditions
    environment = next(iter(free.values())).shape_env
    axes = {node.expr: axis for axis, node in free.items() if node.expr.is_symbol}
    for axis, node in free.items():
        if node.expr.free_symbols <= set(axes):
            bounds = environment.bound_sympy(node.expr)
            conditions.append(f"{axis} == {_as_python(node.expr, axes)}")
            conditions.append(f"{int(max(bounds.lower, 1))} <= {axis} <= {int(min(bounds.upper, 2**62))}")
        else:  # For a size such as 2 * n, where no axis is n, only the traced size is known to be right.
            conditions.append(f"{axis} == {int(node.hint)}")
    return conditions + [_as_python(test, axes) for test in size_tests(environment)]


def _declared_conditions(program: Any, positions: Iterable[int]) -> list[str]:
    """What a user's own program checks when it is called. Exporting it again can lose those checks."""
    sizes = _sizes_by_axis(program, positions)
    free = {axis: size.node.expr for axis, size in sizes.items() if not isinstance(size, int)}
    axes = {size: axis for axis, size in free.items() if size.is_symbol}
    conditions = []
    for axis, size in free.items():
        if size.free_symbols <= set(axes):
            conditions.append(f"{axis} == {_as_python(size, axes)}")
        if bounds := program.range_constraints.get(size):
            lowest = int(bounds.lower) if bounds.lower > 2 else 1  # With a lower bound of 2, torch accepts 1.
            conditions.append(f"{lowest} <= {axis} <= {int(min(bounds.upper, 2**62))}")
    return conditions


def _sizes_by_axis(program: Any, positions: Iterable[int]) -> dict[str, Any]:
    """Maps code such as ``shapes[0][1]`` to that axis's size. ``positions`` are the inputs' places in ``shapes``."""
    return {
        f"shapes[{position}][{axis}]": size
        for position, shape in zip(positions, input_sizes(program), strict=True)
        for axis, size in enumerate(shape)
    }


def _as_python(expression: Any, axes: dict[Any, str]) -> str:
    """Writes a SymPy expression as Python code, in which ``axes`` gives the code for each symbol.

    A symbol that is not in ``axes`` keeps its own name. That name is undefined on a worker, so the condition fails.
    """

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return str(axes.get(symbol, symbol))

    return Printer().doprint(expression)
