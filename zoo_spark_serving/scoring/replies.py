"""Answering each row in its request's own protocol."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from .. import codecs
from ..codecs.base import Answer, Codec, DecodeOptions, is_built_in
from ..core.columns.reading import leaf_type, leaf_values, null_mask, read_nested
from ..core.columns.structs import struct_leaves
from ..core.errors import OutageError, describe
from ..models.activity import doing
from ..models.outages import patiently
from ..reading.blocks import Failures
from ..reading.payloads import Origin
from ..reading.values import is_payload
from .plan import Reply, Steps
from .results import Results


@dataclass(frozen=True)
class Replier:
    steps: Steps
    options: DecodeOptions

    def column(
        self,
        payloads: list[Any],
        origins: dict[int, Origin],
        results: Results,
        versions: pa.Array,
        failures: Failures,
    ) -> pa.Array:
        """An answer that its format cannot hold fails that row."""
        instances = outputs_by_instance(results.instances(), mask_nulls=True)
        spans = zip(results.starts.tolist(), results.counts.tolist(), strict=True)
        replies = []
        for row, ((start, count), version) in enumerate(zip(spans, versions.to_pylist(), strict=True)):
            codec, context = self._target(payloads[row], origins.get(row))
            if row not in failures.by_row:
                try:
                    outputs = _whole(instances[start : start + count], codec)
                    replies.append(_written(codec, Answer(outputs, None, version, context)))
                    continue
                except OutageError:
                    raise
                except Exception as error:
                    failures.add(
                        [row], "reply", f"the answer cannot be written as {codec.name}: {describe(error)}"
                    )
            replies.append(_written(codec, Answer(None, failures.by_row[row][1], version, context)))
        return pa.array(replies, pa.binary())

    def _target(self, payload: Any, origin: Origin | None) -> tuple[Codec, Any]:
        if origin is not None and origin.codec is not None:
            codec, context = origin.codec, origin.context
        else:
            with doing("reply", 1):
                codec, context = codecs.reply_target(
                    payload if is_payload(payload) else None, self.steps.codec, self.options
                )
        wanted = self.steps.reply
        if wanted is None or isinstance(wanted, Reply):
            return codec, context
        return wanted, context if wanted.name == codec.name else None


def _written(codec: Codec, answer: Answer) -> bytes:
    with doing("reply", 1):
        return patiently(lambda: codec.reply(answer))


def _whole(instances: list[dict[str, Any]], codec: Codec) -> list[dict[str, np.ndarray]]:
    for instance in instances:
        for name, tensor in instance.items():
            if tensor is None or (isinstance(tensor, np.ma.MaskedArray) and not is_built_in(codec)):
                raise ValueError(f"output {name!r} is ragged or holds a null")
    return instances


def outputs_by_instance(predictions: pa.Array, mask_nulls: bool = False) -> list[dict[str, Any]]:
    """An output is None where it is ragged, or holds a null without ``mask_nulls``."""
    instances: list[dict[str, Any]] = [{} for _ in range(len(predictions))]
    for path, array in struct_leaves(predictions):
        tensors: list[Any] = [None] * len(array)
        for rows, batch in read_nested(array, lambda rows, reason: None):
            assert isinstance(batch, np.ndarray)
            for position, row in enumerate(rows.tolist()):
                tensors[row] = batch[position, ...]
        for row, (instance, tensor) in enumerate(zip(instances, tensors, strict=True)):
            instance[".".join(path) or "0"] = _masked(array[row]) if tensor is None and mask_nulls else tensor
    return instances


def _masked(value: pa.Scalar) -> np.ndarray | None:
    cells = np.array(value.as_py(), object)
    if any(isinstance(cell, list) for cell in cells.flat):
        return None
    flat = pa.array(cells.ravel().tolist(), leaf_type(value.type))
    return np.ma.array(leaf_values(flat), mask=null_mask(flat)).reshape(cells.shape)
