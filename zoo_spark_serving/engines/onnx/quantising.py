"""Turning an exported graph into int8 with ONNX Runtime's quantiser. Weights get a scale for each channel.

The scales of the activations are either dynamic, which means taken from each batch, or static, which means
calibrated once on some of the job's rows.
"""

from __future__ import annotations

import dataclasses
import platform
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import require
from ...models.kinds.onnx import OnnxModel
from ...storage.local_folders import digest_of, remembered
from ..base import cpu_features
from .guarded import GuardedOnnx, ValueRange, row_sizes

_PRODUCTS = ["MatMul", "Gemm"]
_AROUND_CONVOLUTIONS = ["Conv", "Add", "Relu", "Clip", "MaxPool"]


def with_dynamic_scales(guarded: GuardedOnnx) -> GuardedOnnx:
    """Only matrix products become int8, since ONNX Runtime's dynamic convolutions are slower than float ones."""

    def quantise(library: Any, model: Any, target: Path) -> None:
        library.quantize_dynamic(
            model, target, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True
        )

    # The rows of a batch share one scale, so a row with much larger values would cost the others precision.
    # The original torch model scores such a batch.
    ranges = dict.fromkeys(guarded.input_names, ValueRange(spread=4))
    return _quantised(guarded, quantise, ["dynamic"], ranges)


def with_static_scales(guarded: GuardedOnnx, batches: Sequence[Any]) -> GuardedOnnx:
    """Calibrates on ``batches``. A batch with much larger or much smaller inputs than those will go to torch."""
    names = dict(zip(guarded.model.info.input_names, guarded.input_names, strict=True))
    feeds = ({inner: batch[outer] for inner, outer in names.items()} for batch in batches)
    # x86 without VNNI adds pairs of products in 16 bits, which overflows unless the weights keep to 7 bits.
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    seven_bits = is_x86 and not any("vnni" in each for each in cpu_features())

    def quantise(library: Any, model: Any, target: Path) -> None:
        class Reader(library.CalibrationDataReader):
            def get_next(self) -> Any:
                return next(feeds, None)

        has_convolutions = any(node.op_type == "Conv" for node in model.graph.node)
        library.quantize_static(
            model, target, Reader(), op_types_to_quantize=_PRODUCTS + _AROUND_CONVOLUTIONS * has_convolutions,
            per_channel=True, reduce_range=seven_bits, activation_type=library.QuantType.QUInt8,
            # The products' outputs stay floats. In int8, close logits would tie and large ones would be clipped.
            extra_options={"OpTypesToExcludeOutputQuantization": _PRODUCTS},
        )  # fmt: skip

    tensors = [tensor for batch in batches for tensor in batch.values()]
    depends_on = [seven_bits, *(tensor.shape for tensor in tensors), *map(np.ravel, tensors)]
    floats = [name for name in guarded.input_names if batches[0][name].dtype.kind == "f"]
    ranges = {name: _calibrated_range([batch[name] for batch in batches]) for name in floats}
    return _quantised(guarded, quantise, depends_on, ranges)


def _calibrated_range(tensors: Sequence[np.ndarray]) -> ValueRange:
    """Allows values up to 10% outside the range of the calibration tensors.

    A row's magnitude must also be at least half that of the smallest calibration row.
    """
    least, most = min(0, *(t.min().item() for t in tensors)), max(0, *(t.max().item() for t in tensors))
    smallest = min(row_sizes(tensor).min().item() for tensor in tensors)
    return ValueRange(low=smallest / 2, least=least * 1.1, most=most * 1.1)


def _quantised(
    guarded: GuardedOnnx,
    quantise: Callable[[Any, Any, Path], None],
    depends_on: list[Any],
    ranges: dict[str, ValueRange],
) -> GuardedOnnx:
    """The result is cached on disk. ``depends_on`` lists what ``quantise`` uses besides the graph."""

    def make() -> bytes:
        from ...models.kinds.torch.exporting import quiet_export

        model = require("onnx", "onnx").load_model_from_string(guarded.model.graph.tobytes())
        # The quantiser transposes weights, and would then fail on the shapes that are noted for them.
        del model.graph.value_info[:]
        with quiet_export(), tempfile.TemporaryDirectory() as folder:
            quantise(require("onnxruntime.quantization", "onnx"), model, target := Path(folder, "int8.onnx"))
            return target.read_bytes()

    key = digest_of([guarded.digest, require("onnxruntime", "onnx").__version__, *depends_on])
    return dataclasses.replace(guarded, model=OnnxModel(remembered(key, make)), digest=key, ranges=ranges)
