"""From a torch model to an ONNX graph that checks itself."""

from __future__ import annotations

import contextlib
import io
import json
import logging
from collections.abc import Iterator
from importlib import metadata, resources
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from ...core.errors import describe, require
from ...core.tensors import Tensors
from ...models.base import ModelInfo, Recipe
from ...models.binding import input_names_for
from ...models.kinds.onnx import OnnxModel
from ...models.kinds.torch.exporting import export_module, export_program
from ...models.kinds.torch.files import ExportedModel, quiet_torch
from ...models.kinds.torch.module import TorchModule
from ...models.kinds.torch.programs import FlatProgram
from ...models.pickling.pickled import Pickled
from ...storage.cache import digest_of, remembered
from .guarded import GuardedOnnx
from .self_checking import SelfChecking
from .shapes import declared_conditions, shape_conditions


def to_onnx(recipe: Recipe, batches: list[Tensors]) -> GuardedOnnx:
    for module in ("onnxruntime", "onnxscript"):
        require(module, "onnx")
    if not isinstance(recipe, TorchModule | ExportedModel):
        raise ValueError(
            "only a torch module or an exported program can be exported to ONNX; others keep their engine"
        )
    info = recipe.describe()
    module, declared = _module_and_conditions(recipe, list(batches[0]))
    example, free = _example_and_free_axes(info, batches)
    with quiet():
        program = _exported(module, info, example, free)
        digest = digest_of(_content_of(program))
        header, _, graph = remembered(digest, lambda: _checked_graph(program, example, free)).partition(b"\n")
        conditions = dict.fromkeys(declared + shape_conditions(program) + json.loads(header))
    structure = program.call_spec.out_spec
    return GuardedOnnx(
        OnnxModel(graph),
        np.frombuffer(Pickled(recipe, "the model").to_bytes(), np.uint8),
        info,
        conditions=tuple(conditions),
        input_names=tuple(batches[0]),
        outputs=_pytree.tree_unflatten(list(range(structure.num_leaves)), structure),
        digest=digest,
        values_set_sizes=any(map(_takes_size_from_values, program.graph.nodes)),
    )


def _module_and_conditions(recipe: TorchModule | ExportedModel, names: list[str]) -> tuple[Any, list[str]]:
    if isinstance(recipe, TorchModule):
        return recipe.module, []
    program, bound = recipe.program(), list(input_names_for(names, recipe.info))
    module = FlatProgram(program)
    return module, declared_conditions(program, [bound.index(name) for name in module.dtypes])


def _example_and_free_axes(info: ModelInfo, batches: list[Any]) -> tuple[Tensors, dict[str, set[int]]]:
    names = list(batches[0])
    bound = dict(zip(input_names_for(names, info), names, strict=True))
    chosen = max(batches, key=lambda batch: all(1 not in tensor.shape for tensor in batch.values()))
    example = {new: chosen[old] for new, old in bound.items()}
    free = {
        new: {0, *np.flatnonzero(np.ptp([batch[old].shape for batch in batches], axis=0)).tolist()}
        for new, old in bound.items()
    }
    return example, free


def _exported(module: Any, info: ModelInfo, example: Tensors, free: dict[str, set[int]]) -> Any:
    program = export_module(module, info, example, free)
    if torch.__version__ < "2.7" and any("embedding_bag" in str(node.target) for node in program.graph.nodes):
        raise ValueError("torch 2.6 translates EmbeddingBag into a graph that crashes ONNX Runtime")
    return program


def _content_of(program: Any) -> Iterator[Any]:
    """The export, and not the module, whose pickle would not show a change in an imported class's code."""
    yield from map(metadata.version, ("torch", "onnx", "onnxscript"))
    ours = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    yield from (file.read_bytes() for file in ours if file.name.endswith(".py"))
    yield program.graph_module.print_readable(print_output=False)
    yield [(spec.kind, spec.arg.name, spec.target) for spec in program.graph_signature.input_specs]
    yield shape_conditions(program)
    for name, tensor in {**program.state_dict, **program.constants}.items():
        yield name, tensor.dtype, tensor.shape
        yield tensor.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()


def _checked_graph(program: Any, example: Tensors, free: dict[str, set[int]]) -> bytes:
    """Of a second export, which has checks beside the operators: a line with its conditions, then its ONNX."""
    checked = export_program(SelfChecking(program), example, free)
    conditions = json.dumps(shape_conditions(checked)).encode()
    return b"%s\n%s" % (conditions, _translated(checked).model_proto.SerializeToString())


def _takes_size_from_values(node: Any) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name in ("item", "_local_scalar_dense", "repeat_interleave", "bincount")


def _translated(program: Any) -> Any:
    try:
        return torch.onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:
        # The exporter's own message is a page of advice on reporting bugs. The reason is at the root.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ValueError(f"it cannot be translated ({describe(cause)})") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporters log and print a great deal that the user can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with quiet_torch(), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
