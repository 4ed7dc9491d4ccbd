"""What an answer holds besides its predictions: kept fields, and a shadow's answer. This runs in the workers."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...codecs.wire import json_text
from ...core.columns.reading import is_list, lengths_of, null_mask
from ...scoring.replies import instance_texts


def extras_of(results: Mapping[str, pa.Array], kept_columns: pa.Array | None) -> dict[str, pa.Array]:
    """``keep`` and ``shadow`` as JSON, where the job has them. ``kept_columns`` is a JSON object from Spark."""
    members = [] if kept_columns is None else [_members(kept_columns.cast(pa.binary()))]
    if "kept" in results:
        for field, values in zip(results["kept"].type, results["kept"].flatten(), strict=True):
            members.append(
                _joined(json_text.dump(field.name) + b":", values.cast(pa.binary()).fill_null(b"null"))
            )
    extras = {"keep": _joined(b"{", pc.binary_join_element_wise(*members, b","), b"}")} if members else {}
    return extras | ({"shadow": _shadow_answers(results["shadow"])} if "shadow" in results else {})


def with_extras(answers: pa.Array, extras: Mapping[str, pa.Array]) -> pa.Array:
    """For answers that are JSON objects. The kept fields come first, and the shadow last."""
    members = [_members(extras["keep"])] if "keep" in extras else []
    members.append(_members(answers))
    members += [_joined(b'"shadow":', extras["shadow"])] if "shadow" in extras else []
    return _joined(b"{", pc.binary_join_element_wise(*members, b",", null_handling="skip"), b"}")


def _shadow_answers(shadow: pa.Array) -> pa.Array:
    """For each row a list, with ``{"prediction": ...}`` or ``{"error": "..."}`` for each instance."""
    failed = null_mask(shadow)
    counts = lengths_of(shadow) if is_list(shadow.type) else (~failed).astype(np.int64)
    predictions, errors = (shadow.flatten() if is_list(shadow.type) else shadow.drop_null()).flatten()
    entries = [
        b'{"prediction":%s}' % text
        if error is None and text is not None
        else json_text.dump({"error": error or "the prediction is ragged or holds a null"})
        for text, error in zip(instance_texts(predictions), errors.to_pylist(), strict=True)
    ]
    offsets = pa.array(np.append(0, np.cumsum(counts)), pa.int32())
    listed = pa.ListArray.from_arrays(offsets, pa.array(entries, pa.binary()), mask=pa.array(failed))
    return _joined(b"[", pc.binary_join(listed, b","), b"]")


def _members(objects: pa.Array) -> pa.Array:
    """Without their braces."""
    return pc.binary_slice(objects, 1, -1)


def _joined(*parts: bytes | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, b"")
