"""A graph in int8, with a scale for each channel of its weights."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import require
from ...models.kinds.onnx import OnnxModel
from ...storage.cache import digest_of, remembered
from ..cpu import int8_products_saturate
from .guarded import GuardedOnnx, Span

_PRODUCTS = ["MatMul", "Gemm"]
_AROUND_CONVOLUTIONS = ["Conv", "Add", "Relu", "Clip", "MaxPool"]
_MARGIN, _SPREAD = 0.1, 4


def with_dynamic_scales(guarded: GuardedOnnx) -> GuardedOnnx:
    """Matrix products only: ONNX Runtime's int8 convolutions without calibration are slower than float ones."""

    def quantise(library: Any, model: Any, target: Path) -> None:
        library.quantize_dynamic(
            model, target, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
        )

    # A batch shares one scale, so one large row would blur all the others.
    spans = dict.fromkeys(guarded.input_names, Span(spread=_SPREAD))
    return dataclasses.replace(_quantised(guarded, quantise, ["dynamic"]), spans=spans)


def calibrated(guarded: GuardedOnnx, batches: Sequence[Any]) -> GuardedOnnx:
    """Values beyond those of ``batches`` would be clipped, so a row with such inputs goes to torch."""
    names = dict(zip(guarded.graph.info.input_names, guarded.input_names, strict=True))
    feeds = iter([{inner: batch[outer] for inner, outer in names.items()} for batch in batches])

    def quantise(library: Any, model: Any, target: Path) -> None:
        class Reader(library.CalibrationDataReader):
            def get_next(self) -> Any:
                return next(feeds, None)

        has_convolutions = any(node.op_type == "Conv" for node in model.graph.node)
        library.quantize_static(
            model, target, Reader(), op_types_to_quantize=_PRODUCTS + _AROUND_CONVOLUTIONS * has_convolutions,
            per_channel=True, reduce_range=int8_products_saturate(), activation_type=library.QuantType.QUInt8,
            # In 256 steps, close logits would tie, and one beyond the sample's would be clipped.
            extra_options={"OpTypesToExcludeOutputQuantization": _PRODUCTS},
        )  # fmt: skip

    tensors = [tensor for batch in batches for tensor in batch.values()]
    depends_on = [int8_products_saturate(), *(t.shape for t in tensors), *map(np.ravel, tensors)]
    floats = [name for name in guarded.input_names if batches[0][name].dtype.kind == "f"]
    spans = {name: _span_of([batch[name] for batch in batches]) for name in floats}
    return dataclasses.replace(_quantised(guarded, quantise, depends_on), spans=spans)


def _span_of(tensors: Sequence[np.ndarray]) -> Span:
    least, most = min(0, *(t.min().item() for t in tensors)), max(0, *(t.max().item() for t in tensors))
    faintest = min(np.abs(t).reshape(len(t), -1).max(axis=1).min().item() for t in tensors)
    return Span(low=faintest / 2, least=least * (1 + _MARGIN), most=most * (1 + _MARGIN))


def _quantised(
    guarded: GuardedOnnx, quantise: Callable[[Any, Any, Path], None], depends_on: list[Any]
) -> GuardedOnnx:
    def make() -> bytes:
        from .converting import quiet

        model = require("onnx", "onnx").load_model_from_string(guarded.graph.graph.tobytes())
        del model.graph.value_info[
            :
        ]  # the quantiser transposes weights, and then trips over their noted shapes
        with quiet(), tempfile.TemporaryDirectory() as folder:
            quantise(require("onnxruntime.quantization", "onnx"), model, target := Path(folder, "int8.onnx"))
            return target.read_bytes()

    key = digest_of([guarded.digest, require("onnxruntime", "onnx").__version__, *depends_on])
    return dataclasses.replace(guarded, graph=OnnxModel(remembered(key, make)), digest=key)
