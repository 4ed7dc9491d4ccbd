"""A stream's default answer: ``{"predictions": [one per instance], "model_version": "..."}``, or ``error``."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..codecs.wire import json_text
from ..core.columns.reading import is_plain_number, leaf_type, read_nested
from ..reading.blocks import Failures
from .replies import outputs_by_instance
from .results import Results


def default_answers(results: Results, versions: pa.Array, failures: Failures) -> pa.Array:
    """Written a column at a time. A prediction that is no tensor fails its row."""
    texts = pa.array(instance_texts(results.instances()), pa.binary())
    offsets = pa.array(np.append(results.starts, len(texts)), pa.int32())
    listed = pc.binary_join(pa.ListArray.from_arrays(offsets, texts), b",")
    failures.add(
        pc.indices_nonzero(listed.is_null()).to_pylist(), "reply", "the prediction is ragged or holds a null"
    )
    names = versions.dictionary_encode()
    endings = [b'],"model_version":%s}' % json_text.dump(name) for name in names.dictionary.to_pylist()]
    ending = pa.array(endings, pa.binary()).take(names.indices)
    answers = pc.binary_join_element_wise(b'{"predictions":[', listed, ending, b"")
    messages = (failures.by_row[row][1] for row in sorted(failures.by_row))
    return with_error_answers(answers, failures.mask(len(answers)), messages, versions)


def with_error_answers(
    answers: pa.Array, failed: np.ndarray, messages: Iterable[str], versions: pa.Array
) -> pa.Array:
    """``messages`` has one for each failed row."""
    if not failed.any():
        return answers
    pairs = zip(messages, versions.filter(pa.array(failed)).to_pylist(), strict=True)
    errors = [json_text.dump({"error": message, "model_version": version}) for message, version in pairs]
    return pc.replace_with_mask(answers, pa.array(failed), pa.array(errors, pa.binary()))


def instance_texts(instances: pa.Array) -> np.ndarray:
    """None for an instance that is ragged, or holds a null elsewhere than in a struct's field."""
    texts = np.full(len(instances), None, object)
    if is_plain_number(leaf_type(instances.type)):
        for rows, batch in read_nested(instances, lambda rows, reason: None):
            texts[rows] = _numeric_texts(np.asarray(batch))
        return texts
    has_fields = pa.types.is_struct(leaf_type(instances.type))
    for position, outputs in enumerate(outputs_by_instance(instances, mask_nulls=has_fields)):
        if all(tensor is not None for tensor in outputs.values()):
            texts[position] = json_text.dump(outputs["0"] if list(outputs) == ["0"] else outputs)
    return texts


def _numeric_texts(batch: np.ndarray) -> list[bytes]:
    """The whole batch is written at once, and cut between its instances."""
    if not batch.size:
        return [json_text.array_text(instance) for instance in batch]
    opening, closing = b"[" * (batch.ndim - 1), b"]" * (batch.ndim - 1)
    text = json_text.array_text(batch)[1:-1]
    return text.replace(closing + b"," + opening, closing + b"\n" + opening).split(b"\n")
