"""Reading a ``torch.export`` program: what inputs it takes, and what it assumes about their shapes.

In a program, each free axis has a symbolic size such as ``s0``. While torch traces a module, it notes every test
that the code makes of such a size, such as ``s0 != 100``. The program is only right where those tests hold.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.export.graph_signature import InputKind, TensorArgument
from torch.utils import _pytree

from ....core.errors import ConfigError
from ....core.tensors import TensorSpec
from ...base import ModelInfo
from ...calling import info_from_batched
from .module import numpy_name

_SWEPT_SIZES = 2048
"""Each test is evaluated for every size from 2 up to this. Larger sizes are tried only near the test's own numbers."""
_INDEX_LIMIT = 2**30
"""A test against a number this large is torch's own check that an index fits its type, and is ignored."""


class FlatProgram(torch.nn.Module):
    """Calls a program with tensors by name or by position, however the program's own arguments were nested."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.graph_module = program.module()
        self.structure = program.call_spec.in_spec
        self.arguments = _user_arguments(program)
        self.dtypes = {name: value.dtype for name, value in _tensor_inputs(program).items()}

    def train(self, mode: bool = True) -> FlatProgram:
        return self  # The export has fixed the mode, and the graph module raises if it is given one.

    def forward(self, *tensors: Any, **named: Any) -> Any:
        named.update(zip(self.dtypes, tensors, strict=False))
        leaves = [
            self._cast(name, named[name]) if name in self.dtypes else argument.value
            for name, argument in self.arguments.items()
        ]
        args, kwargs = _pytree.tree_unflatten(leaves, self.structure)
        return self.graph_module(*args, **kwargs)

    def _cast(self, name: str, tensor: Any) -> Any:
        return tensor.to(torch.bfloat16) if self.dtypes[name] == torch.bfloat16 else tensor


def describe_program(program: Any) -> ModelInfo:
    _refuse_training_mode(program)
    inputs = _tensor_inputs(program)
    batched = {
        name: TensorSpec(numpy_name(value.dtype), [_fixed(size) for size in value.shape])
        for name, value in inputs.items()
    }
    free = [value.shape[0] for value in inputs.values() if value.ndim and _fixed(value.shape[0]) is None]
    ranges = [_batch_range(program, size) for size in free]
    lowest = max((low for low, _ in ranges), default=1)
    return info_from_batched(batched, lowest, min((high for _, high in ranges if high), default=None))


def input_sizes(program: Any) -> list[tuple[Any, ...]]:
    """Each tensor input's shape, in which a free axis is a symbolic size."""
    return [tuple(value.shape) for value in _tensor_inputs(program).values()]


def size_tests(environment: Any) -> Iterator[Any]:
    """The tests of sizes, as SymPy expressions that were true during the export. ``environment`` is its ShapeEnv."""
    asserts = [one for some in environment.deferred_runtime_asserts.values() for one in some]
    for test in (*environment.guards, *asserts):
        expression = environment.replace(test.expr)
        # An "unbacked" size comes from a tensor's values. The graph checks those itself.
        if not any(map(environment.is_unbacked_symint, expression.free_symbols)):
            yield expression


def shapes_on_other_paths(program: Any) -> list[tuple[tuple[int, ...], ...]]:
    """Returns input shapes on which the module's code may take another path than it took while it was exported.

    ``program`` must come straight from ``torch.export.export``, and not from a file.
    """
    import sympy

    inputs = input_sizes(program)
    free = [size.node for shape in inputs for size in shape if _fixed(size) is None]
    if not free:
        return []
    environment = free[0].shape_env
    shapes = [[sympy.Integer(n) if isinstance(n, int) else n.node.expr for n in shape] for shape in inputs]
    # Each input has its own symbol for the batch size. They are made one, since real batches have one size.
    batches = [shape[0] for shape in shapes if shape[0].is_symbol]
    one_batch = dict.fromkeys(batches, batches[0])
    shapes = [[size.xreplace(one_batch) for size in shape] for shape in shapes]
    symbols = sorted({each for shape in shapes for size in shape for each in size.free_symbols}, key=str)
    traced = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
    usual = {symbol: int(traced[symbol]) for symbol in symbols}
    # The exporter may assume that a size exceeds 1 without noting a test.
    found = [{**usual, symbol: 1} for symbol in symbols if symbol not in batches]
    for test in dict.fromkeys(test.xreplace(one_batch) for test in size_tests(environment)):
        if max(_numbers(test), default=0) < _INDEX_LIMIT:
            found += _sizes_that_fail(test, usual)
    as_shapes = (tuple(tuple(int(size.subs(sizes)) for size in shape) for shape in shapes) for sizes in found)
    return list(dict.fromkeys(as_shapes))


def _sizes_that_fail(test: Any, usual: dict[Any, int]) -> Iterator[dict[Any, int]]:
    """Yields values of the symbolic sizes for which the test is false. ``usual`` has their values during the export.

    Each of the test's sizes is varied with the others as usual, and then with the others at 2. Last, all vary together.
    """
    from torch.utils._sympy.printers import PythonPrinter

    code = compile(PythonPrinter().doprint(test), "<size test>", "eval")
    symbols = [symbol for symbol in usual if symbol in test.free_symbols]
    least = {**usual, **dict.fromkeys(symbols, 2)}
    searches = [(start, [symbol]) for symbol in symbols for start in (usual, least)]
    for start, varied in [*searches, (usual, symbols)] if len(symbols) > 1 else searches[:1]:
        names = {"math": math, "torch": torch, **{str(symbol): n for symbol, n in start.items()}}
        keys = list(map(str, varied))
        failing = (n for n in _likely_sizes(test) if not _holds(code, {**names, **dict.fromkeys(keys, n)}))
        if size := next(failing, None):
            yield {**start, **dict.fromkeys(varied, size)}


def _numbers(test: Any) -> set[int]:
    return {abs(int(atom)) for atom in test.atoms() if atom.is_number and atom.is_finite}


def _likely_sizes(test: Any) -> list[int]:
    """All small sizes, and those around the test's numbers, their products and their quotients."""
    pairs = itertools.product(_numbers(test) - {0} | {1, 2}, repeat=2)
    near = {n + step for a, b in pairs for n in (a * b, a // b) for step in (-1, 0, 1)}
    return [*range(2, _SWEPT_SIZES), *sorted(n for n in near if n >= _SWEPT_SIZES)]


def _holds(code: Any, names: dict[str, Any]) -> bool:
    try:
        return bool(eval(code, names))
    except ArithmeticError:
        return False


def _user_arguments(program: Any) -> dict[str, Any]:
    """The arguments, by their names in the user's code if those are unique. The graph's names are lower-cased."""
    specs = program.graph_signature.input_specs
    arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
    parameters = program.module_call_graph[0].signature.forward_arg_names or []
    tree = _pytree.tree_unflatten(range(len(arguments)), program.call_spec.in_spec)
    names = []
    for path, index in _pytree.tree_flatten_with_path(tree)[0]:
        if isinstance(getattr(path[-1], "key", None), str):
            names.append(path[-1].key)
        elif len(path) == 2 and path[1].idx < len(parameters):
            names.append(parameters[path[1].idx])
        else:
            names.append(arguments[index].name)
    if len(set(names)) < len(names):
        names = [argument.name for argument in arguments]
    return dict(zip(names, arguments, strict=True))


def _tensor_inputs(program: Any) -> dict[str, Any]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    arguments = _user_arguments(program)
    for name, argument in arguments.items():
        if not isinstance(argument, TensorArgument) and not hasattr(argument, "value"):
            raise ConfigError(f"input {name!r} of the exported program is neither a tensor nor a constant")
    return {name: values[arg.name] for name, arg in arguments.items() if isinstance(arg, TensorArgument)}


def _fixed(size: Any) -> int | None:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def _batch_range(program: Any, size: Any) -> tuple[int, int | None]:
    bounds = program.range_constraints.get(size.node.expr)
    if bounds is None or not size.node.expr.is_symbol:
        # A derived size such as 2 * n skips some values, so only the size of the export is known to fit.
        return int(size.node.hint), int(size.node.hint)
    return max(int(bounds.lower), 1), int(bounds.upper) if bounds.upper < 2**31 else None


def _refuse_training_mode(program: Any) -> None:
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema is None:
            continue
        given = {**dict(zip((a.name for a in schema.arguments), node.args, strict=False)), **node.kwargs}
        drops = given.get("train") is True and (given.get("p") or given.get("dropout"))
        learns = given.get("training") is True and given.get("running_mean") is not None
        if drops or learns:
            raise ConfigError(
                f"the program was exported in training mode ({schema.name}), so its results would be random "
                "or depend on other rows; call model.eval() and export it again"
            )
