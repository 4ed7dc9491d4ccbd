"""``zoo-result``: the answers of Analytics Zoo Cluster Serving, which we write as replies and can also read.

A result holds one instance's outputs, in one of three forms:

- The base64 of an Arrow stream, with a record batch for each output and the columns ``data`` and ``shape``.
- Text such as ``{"data":[0.5,0.25],"shape":[2]}`` for each output, with nothing between the outputs.
- The best classes with their scores, such as ``[[903,0.13][12,0.09]]``, with no comma between the pairs.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...core.columns.reading import cast_numbers
from ...core.errors import ConfigError, DecodeError, InputError
from ...core.tensors import Tensors
from ..base import Answer, Codec, DecodeOptions, Request
from ..reading import Budget, as_utf8, checked_shape, reshape, show
from ..wire import b64, json_text
from ..wire.arrow_ipc import Stream, write_stream
from ..wire.json_tensors import dense, expect, flatten, named_tensors, typed
from ..writing import Arrays, as_float32, fits_float, instances_of, stacked
from .arrow import to_tensor
from .base import Format

SCHEMAS = {
    dtype: pa.schema([("data", dtype), ("shape", "int32")])
    for dtype in ("float32", "int64", "uint64", "float64")
}
"""The Arrow schema of a result, by dtype. Zoo's server writes only float32, but its Python clients read them all."""
_FAILED = b"NaN"  # This is Zoo's whole answer for a request that failed.
# These results are not valid JSON: NaN, {value=...}, pairs without commas, and several objects in a row.
_AS_TEXT = re.compile(rb'\s*(NaN\s*$|\{value=|\[\[[^\[\]]*\]\[|\{\s*"data"\s*:\s*\[[^{]*\}\s*\{)')
_FORM = re.compile(r"arrow|client|text|topN\(([1-9]\d*)\)")
_RESULT_START = re.compile(r'\s*(\{value=|\{\s*"(value|data)"|\[\[\d|"?/////|NaN$)')
_MOST_WRAPPINGS = 4  # A result that is quoted or wrapped more often than this is refused.


@dataclass(frozen=True)
class ZooResultCodec(Format):
    form: str = "arrow"
    """How results are written: ``arrow``, ``client``, ``text`` or ``topN(n)``. All of them are read.

    ``client`` writes only what Zoo's ``OutputQueue`` can read. That client raises on anything else, and then
    loses the results that it had taken in the same call.
    """

    name = "zoo-result"

    def __post_init__(self) -> None:
        if not _FORM.fullmatch(self.form):
            raise ConfigError(f"zoo-result has the forms arrow, client, text and topN(n), got {self.form!r}")

    def recognise_response(self, document: dict[str, Any]) -> Codec | None:
        keys, rows = document.keys(), document.get("predictions")
        if keys == {"predictions"}:
            return self if type(rows) is list and rows and _is_result_string(rows[0]) else None
        is_result = keys == {"data", "shape"} or (keys == {"value"} and _is_result_string(document["value"]))
        return self if is_result else None

    def recognise_text(self, text: bytes, takes_text: bool) -> Codec | None:
        return self if not takes_text and _AS_TEXT.match(text) else None

    def decode(self, payload: bytes, options: DecodeOptions) -> Request:
        text, budget = as_utf8(payload), Budget(options.limits)
        if not re.match(rb'\s*\{\s*"predictions"', text):
            return Request([_result(text, budget)])
        predictions = expect(json_text.parse(text, options.limits)["predictions"], list, "'predictions'")
        wanted = predictions[: options.most_instances]
        return Request(
            [
                _result(each.encode(), budget) if type(each) is str else named_tensors(each, budget)
                for each in wanted
            ],
            left_out=len(predictions) - len(wanted),
        )

    def encode(self, tensors: Arrays) -> str:
        if self.form.startswith("topN"):
            return _top_text(tensors, int(self.form[5:-1]))
        if self.form == "client":
            return _for_client(tensors)
        # Arrow results are float32, so strings and large integers can only go as text.
        if self.form == "text" or not all(fits_float(each, np.float32) for each in tensors.values()):
            return result_text(tensors)
        return _as_arrow([as_float32(each) for each in tensors.values()], "float32")

    def reply(self, answer: Answer) -> bytes:
        if answer.error is not None:
            return _FAILED
        instances = instances_of(answer)
        if self.form == "client" and len(instances) != 1:
            instances = [stacked(instances)]
        values = [self.encode(each) for each in instances]
        return values[0].encode() if len(values) == 1 else json_text.dump({"predictions": values})


def _is_result_string(value: Any) -> bool:
    return type(value) is str and _RESULT_START.match(value) is not None


def result_text(outputs: Arrays) -> str:
    parts = ({"data": each.reshape(-1), "shape": list(each.shape)} for each in outputs.values())
    return b"".join(map(json_text.dump, parts)).decode()


def _result(text: bytes, budget: Budget, wrappings: int = 0) -> Tensors:
    """Reads one instance's outputs. Zoo's HTTP front end has wrapped them in several ways, which are undone first."""
    bare = text.strip()
    if wrappings > _MOST_WRAPPINGS:
        raise DecodeError("Zoo result is quoted more often than any Zoo server quotes it")
    if bare == _FAILED:
        raise DecodeError("the server marked this record as failed (NaN); no reason is carried")
    if bare == b"[]":
        raise DecodeError("the client had no result for this record yet ([])")
    if bare.startswith(b"{value="):
        return _result(bare[len(b"{value=") :].removesuffix(b"}"), budget, wrappings + 1)
    if re.match(rb'"|\{\s*"value"', bare):
        quoted = json_text.parse(bare, budget.limits)
        value = expect(quoted["value"] if type(quoted) is dict else quoted, str, "a Zoo result's value")
        return _result(value.encode(), budget, wrappings + 1)
    if bare.startswith(b"["):
        pairs = json_text.parse(re.sub(rb"\]\s*\[", b"],[", bare), budget.limits)
        return _pairs(pairs, budget)
    outputs = _text_outputs(bare, budget) if bare.startswith(b"{") else _arrow_outputs(text, budget)
    return {str(position): output for position, output in enumerate(outputs)}


def _pairs(pairs: list[Any], budget: Budget) -> Tensors:
    """Reads the pairs of a topN result. If the classes are names, they cannot share a tensor with the scores."""
    if all(type(pair) is list and len(pair) == 2 and type(pair[0]) is str for pair in pairs):
        return named_tensors(
            {"label": [each[0] for each in pairs], "score": [each[1] for each in pairs]}, budget
        )
    return {"0": dense(pairs, "topN result", budget)}


def _text_outputs(text: bytes, budget: Budget) -> list[np.ndarray]:
    outputs: list[np.ndarray] = []
    start = 0
    while start < len(text):
        end, what = json_text.object_end(text, start), f"output {len(outputs)}"
        part = expect(json_text.parse(text[start:end], budget.limits), dict, what)
        if part.keys() != {"data", "shape"}:
            raise DecodeError(f"{what} needs the keys 'data' and 'shape', found {show(list(part))}")
        shape = checked_shape(part["shape"], what)
        budget.limits.check_shape(shape, what)
        # Zoo prints every float with a point. Numbers without one are integers that we wrote, and must stay exact.
        is_float = float in flatten(part["data"], what)[1] or not part["data"]
        values = (
            typed(part["data"], "float32", what, budget) if is_float else dense(part["data"], what, budget)
        )
        outputs.append(_shaped(values.reshape(-1), shape, what))
        start = end
    return outputs


def _arrow_outputs(payload: bytes, budget: Budget) -> list[np.ndarray]:
    stream = Stream(payload, budget)
    if all(stream.schema.types != schema.types for schema in SCHEMAS.values()):
        raise DecodeError(f"a Zoo result has the columns data and shape, found {show(stream.schema.names)}")
    outputs: list[np.ndarray] = []
    for batch in stream.batches():
        what = f"output {len(outputs)}"
        sizes = batch.column(1).drop_null()
        budget.limits.check_shape([1] * len(sizes), what)
        shape = checked_shape(sizes.to_pylist(), what)
        outputs.append(_shaped(to_tensor(batch.column(0), what, budget), shape, what))
    if not outputs:
        raise DecodeError("Arrow stream ends after its schema, without a record batch")
    return outputs


def _shaped(values: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    """Gives the values their shape, or leaves them as a flat vector if the shape was cut off.

    Zoo cuts off a shape that has more axes than the output has values.
    """
    is_cut = len(shape) == values.size and math.prod(shape) != values.size
    return values if is_cut else reshape(values, shape, what)


def _for_client(outputs: Arrays) -> str:
    """Writes the outputs as an Arrow result that Zoo's Python client can read.

    All outputs share the column ``data``, so that column gets the first dtype in ``SCHEMAS`` that changes no value.
    """
    advice = "for a client of your own, use reply='zoo-result:text'"
    if not outputs:
        raise InputError(f"Zoo's client cannot read an answer without any output; {advice}")
    for name, output in outputs.items():
        if output.dtype == object or not output.size:
            fault = "is empty" if not output.size else "holds text or bytes"
            raise InputError(f"output {name!r} {fault}, which Zoo's client cannot read; {advice}")
    for dtype in SCHEMAS:
        if all(_is_exact(output, np.dtype(dtype)) for output in outputs.values()):
            return _as_arrow([output.astype(dtype) for output in outputs.values()], dtype)
    raise InputError(f"Zoo's client reads all outputs as one type, and none holds all these values; {advice}")


def _is_exact(output: np.ndarray, dtype: np.dtype) -> bool:
    cast, changed = cast_numbers(output, dtype)
    if output.dtype.kind == "f":  # ``cast_numbers`` allows floats to be rounded, and here they must not be.
        return dtype.kind == "f" and np.array_equal(cast, output, equal_nan=True)
    return changed is None


def _as_arrow(outputs: list[np.ndarray], dtype: str) -> str:
    return b64.encode(write_stream(SCHEMAS[dtype], [_batch(each, SCHEMAS[dtype]) for each in outputs]))


def _batch(output: np.ndarray, schema: pa.Schema) -> pa.RecordBatch:
    shape = list(output.shape) if output.size else []
    while len(shape) > output.size:  # The column has one row for each value, and the shape must fit in it.
        shape.remove(1)
    sizes = pa.concat_arrays([pa.array(shape, pa.int32()), pa.nulls(output.size - len(shape), pa.int32())])
    return pa.record_batch([pa.array(output.reshape(-1)), sizes], schema=schema)


def _top_text(outputs: Arrays, count: int) -> str:
    if outputs.keys() == {"label", "score"}:
        labels, scores = outputs["label"].reshape(-1), outputs["score"].reshape(-1)
    else:
        scores = next(iter(outputs.values())).reshape(-1)
        labels = np.arange(scores.size)
        if len(outputs) != 1 or scores.dtype == object:
            raise InputError(f"topN needs one output of scores, or label and score; got {', '.join(outputs)}")
    best = np.argsort(-scores.astype(np.float64), kind="stable")[:count]
    return "[" + "".join(json_text.dump([labels[at], scores[at]]).decode() for at in best) + "]"
