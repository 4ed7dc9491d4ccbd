"""From a torch model to an ONNX graph that checks itself."""

from __future__ import annotations

import contextlib
import io
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from ...errors import describe, require
from ...models.base import ModelInfo, Recipe
from ...models.binding import input_names_for
from ...models.kinds.onnx import OnnxModel
from ...models.kinds.torch.exporting import export_module, export_program
from ...models.kinds.torch.files import ExportedModel, quiet_torch
from ...models.kinds.torch.module import TorchModule
from ...models.kinds.torch.programs import FlatProgram
from ...models.pickling.pickled import Pickled
from ...tensors import Tensors
from .guarded import GuardedOnnx
from .self_checking import SelfChecking
from .shapes import declared_conditions, shape_conditions


def to_onnx(recipe: Recipe, batches: list[Tensors], quantise: bool, cpu_only: bool) -> GuardedOnnx:
    for module in ("onnxruntime", "onnxscript"):
        require(module, "onnx")
    if not isinstance(recipe, TorchModule | ExportedModel):
        raise ValueError("only a torch module or an exported program can be exported to ONNX")
    info = recipe.describe()
    module, declared = _module_and_conditions(recipe, list(batches[0]))
    with _quiet(), tempfile.TemporaryDirectory() as folder:
        program, checked = _programs(module, info, batches)
        conditions = dict.fromkeys(declared + shape_conditions(program) + shape_conditions(checked))
        path = Path(folder, "model.onnx")
        _translated(checked).save(path, external_data=False)
        graph = OnnxModel.from_file(_quantised(path) if quantise else path)
    structure = program.call_spec.out_spec
    return GuardedOnnx(
        graph,
        np.frombuffer(Pickled(recipe, "the model").to_bytes(), np.uint8),
        info,
        conditions=tuple(conditions),
        input_names=tuple(batches[0]),
        outputs=_pytree.tree_unflatten(list(range(structure.num_leaves)), structure),
        gpu_goes_to_torch=cpu_only,
        values_set_sizes=any(map(_takes_size_from_values, program.graph.nodes)),
    )


def _module_and_conditions(recipe: TorchModule | ExportedModel, names: list[str]) -> tuple[Any, list[str]]:
    if isinstance(recipe, TorchModule):
        return recipe.module, []
    program, bound = recipe.program(), list(input_names_for(names, recipe.info))
    module = FlatProgram(program)
    return module, declared_conditions(program, [bound.index(name) for name in module.dtypes])


def _programs(module: Any, info: ModelInfo, batches: list[Any]) -> tuple[Any, Any]:
    """The module's export, which shows its operators, and a second export that has checks beside them."""
    names = list(batches[0])
    bound = dict(zip(input_names_for(names, info), names, strict=True))
    chosen = max(batches, key=lambda batch: all(1 not in tensor.shape for tensor in batch.values()))
    example = {new: chosen[old] for new, old in bound.items()}
    free = {
        new: {0, *np.flatnonzero(np.ptp([batch[old].shape for batch in batches], axis=0)).tolist()}
        for new, old in bound.items()
    }
    program = export_module(module, info, example, free)
    if torch.__version__ < "2.7" and any("embedding_bag" in str(node.target) for node in program.graph.nodes):
        raise ValueError("torch 2.6 translates EmbeddingBag into a graph that crashes ONNX Runtime")
    return program, export_program(SelfChecking(program), example, free)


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


def _quantised(path: Path) -> Path:
    """Matrix products only: ONNX Runtime's int8 convolutions without calibration are slower than float ones."""
    onnx, quantization = require("onnx", "onnx"), require("onnxruntime.quantization", "onnx")
    model, target = onnx.load(path), path.with_name("int8.onnx")
    del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over their noted shapes
    quantization.quantize_dynamic(
        model, target, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
    )
    return target


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters log and print a great deal that the user can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with quiet_torch(), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
