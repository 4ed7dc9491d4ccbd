"""Scored rows as Kafka records, each of which the broker is sure to take. This runs in the workers.

A record that the broker refuses would fail its batch on every retry, and so stop the stream for good.
This is Python because Spark compiles a stream's expressions anew for each micro-batch, at more than the model's cost.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.columns.reading import lengths_of
from ...scoring.plan import ERROR_TYPE
from ...scoring.replies import with_error_answers

PREFIX = "zs."
MIN_MESSAGE_BYTES = 8192
HEADER_TYPE = pa.struct([("key", pa.string()), ("value", pa.binary())])
RECORD_SCHEMA = pa.schema(
    {
        "topic": pa.string(),
        "key": pa.binary(),
        "value": pa.binary(),
        "headers": pa.list_(HEADER_TYPE),
    }
)
_FRAMING_BYTES = 256
"""More than the record batch's header, the record's own and a compressor's."""
_HEADER_FRAMING_BYTES = 10
_MAX_LABEL_BYTES = 1024
"""For a path, a version's name, or a key that has to be cut."""
_MAX_REASON_BYTES = 2400
_MAX_EXTRA_BYTES = 512
_NOTE_BYTES = 200


@dataclass(frozen=True)
class Topic:
    name: str
    max_message_bytes: int
    needs_key: bool = False

    @property
    def room(self) -> int:
        """For key, value and headers. Compression makes random bytes grow a little."""
        return self.max_message_bytes - _FRAMING_BYTES - self.max_message_bytes // 200


@dataclass(frozen=True)
class Outcomes:
    """Columns with an entry for each message."""

    key: pa.Array
    headers: pa.Array
    origin: dict[str, pa.Array]
    original: pa.Array
    reply: pa.Array
    error: pa.Array
    version: pa.Array
    extras: dict[str, pa.Array] = field(default_factory=dict)
    """JSON for headers of these names."""


@dataclass(frozen=True)
class _Headers:
    """Flat, each with the row that it belongs to."""

    rows: np.ndarray
    keys: pa.Array
    values: pa.Array

    @classmethod
    def ours(cls, name: str, values: pa.Array, max_bytes: int = _MAX_LABEL_BYTES) -> _Headers:
        """One for each row whose value is not null."""
        texts = values.drop_null().cast(pa.string()).cast(pa.binary())
        if _lengths(texts).max(initial=0) > max_bytes:
            texts = pa.array([text[:max_bytes] for text in texts.to_pylist()], pa.binary())
        return cls(np.flatnonzero(_mask(values.is_valid())), pa.repeat(PREFIX + name, len(texts)), texts)

    @classmethod
    def theirs(cls, lists: pa.Array) -> _Headers:
        """A replayed dead letter, or an answer from a job upstream, has headers of our names. Those go."""
        keys, values = lists.flatten().flatten()
        rows = np.repeat(np.arange(len(lists)), lengths_of(lists))
        headers = cls(rows, keys.cast(pa.string()), values.cast(pa.binary()))
        return headers.where(~_mask(pc.starts_with(headers.keys, PREFIX)))

    def where(self, wanted: np.ndarray) -> _Headers:
        mask = pa.array(wanted)
        return _Headers(self.rows[wanted], self.keys.filter(mask), self.values.filter(mask))

    def bytes_by_row(self, count: int) -> np.ndarray:
        sizes = _lengths(self.keys) + _lengths(self.values) + _HEADER_FRAMING_BYTES
        return np.bincount(self.rows, sizes, count).astype(np.int64)


@dataclass(frozen=True)
class RecordMaker:
    """The sink's ``Records.make``."""

    origin_names: tuple[str, ...]
    input_is_message: bool
    answers: Topic
    dead: Topic | None

    def __call__(
        self, input: pa.Array, columns: list[pa.Array], results: dict[str, pa.Array]
    ) -> dict[str, pa.Array]:
        key, headers, envelope, *origin = columns
        original = envelope.cast(pa.binary())
        if self.input_is_message:
            original = pc.coalesce(original, input.cast(pa.binary()))
        places = dict(zip(self.origin_names, origin, strict=True))
        scored = results["reply"], results["error"], results["model_version"]
        extras: dict[str, pa.Array] = {name: results[name] for name in ("keep", "shadow") if name in results}
        outcomes = Outcomes(key.cast(pa.binary()), headers, places, original, *scored, extras)
        return records(outcomes, self.answers, self.dead)


def records(outcomes: Outcomes, answers: Topic, dead: Topic | None) -> dict[str, pa.Array]:
    """The columns of Spark's Kafka sink, and ``error``, to which answers that are too large are added."""
    count, failures = len(outcomes.key), dead or answers
    key = _keys(outcomes, answers.needs_key or failures.needs_key)
    theirs = _Headers.theirs(outcomes.headers)
    ours = [_Headers.ours(f"source.{name}", values) for name, values in outcomes.origin.items()]
    ours.append(_Headers.ours("model_version", outcomes.version))
    label_bytes = _lengths(key) + theirs.bytes_by_row(count)
    extras = [_Headers.ours(name, values, sys.maxsize) for name, values in outcomes.extras.items()]
    size = label_bytes + _bytes_by_row(ours + extras, count) + _lengths(outcomes.reply)
    error, oversized = _refuse_oversized(outcomes.error, size, answers)
    failed, value = _mask(error.is_valid()), outcomes.reply
    # A failure's report must fit whatever the message held.
    ours += [each.where(~failed[each.rows] | (_lengths(each.values) <= _MAX_EXTRA_BYTES)) for each in extras]
    if failed.any():
        stage, message = error.flatten()
        ours += [
            _Headers.ours("error.stage", stage),
            _Headers.ours("error.message", message, _MAX_REASON_BYTES),
        ]
        if dead:
            value = pc.if_else(failed, outcomes.original, value)
        else:
            value = with_error_answers(
                value, oversized, message.filter(pa.array(oversized)).to_pylist(), outcomes.version
            )
        room = failures.room - _bytes_by_row(ours, count)
        cut = failed & (label_bytes + _lengths(value) > room)
        if cut.any():
            bare = cut & (label_bytes > room - _NOTE_BYTES)
            theirs = theirs.where(~bare[theirs.rows])
            value_room = room - _NOTE_BYTES - np.where(bare, _MAX_LABEL_BYTES, label_bytes)
            key, value, notes = _cut(key, value, cut, bare, value_room)
            ours.append(_Headers.ours("truncated", notes))
    topic = pa.array([answers.name, failures.name]).take(failed.astype(np.int8))
    headers = _by_row([theirs, *ours], count)
    return {"topic": topic, "key": key, "value": value, "headers": headers, "error": error}


def _keys(outcomes: Outcomes, required: bool) -> pa.Array:
    """A compacted topic refuses a record without a key."""
    if not required:
        return outcomes.key
    place = pc.binary_join_element_wise(*(part.cast(pa.string()) for part in outcomes.origin.values()), "/")
    return pc.coalesce(outcomes.key, place.cast(pa.binary()))


def _refuse_oversized(error: pa.Array, size: np.ndarray, to: Topic) -> tuple[pa.Array, np.ndarray]:
    oversized = _mask(error.is_null()) & (size > to.room)
    limit = f"too many for topic {to.name} (at most {to.max_message_bytes}, less the record's framing)"
    reasons = [
        ("reply", f"the answer has {n} bytes with its key and headers, {limit}") for n in size[oversized]
    ]
    if not reasons:
        return error, oversized
    positions = np.where(oversized, len(error) + np.cumsum(oversized) - 1, np.arange(len(error)))
    return pa.concat_arrays([error, pa.array(reasons, ERROR_TYPE)]).take(positions), oversized


def _cut(
    key: pa.Array, value: pa.Array, cut: np.ndarray, bare: np.ndarray, value_room: np.ndarray
) -> tuple[pa.Array, pa.Array, pa.Array]:
    """A failure's record gives up its value's tail; a ``bare`` one, its headers and its key's tail too."""
    keys, values, notes = [], [], []
    for row in np.flatnonzero(cut):
        label, whole = key[row].as_py(), value[row].as_py()
        keys.append(label and label[:_MAX_LABEL_BYTES] if bare[row] else label)
        values.append(whole and whole[: value_room[row]])
        more = f", at most {_MAX_LABEL_BYTES} of the key and no headers" if bare[row] else ""
        notes.append(
            f"kept {len(values[-1] or b'')} of the value's {len(whole or b'')} bytes{more}; "
            f"the {PREFIX}source headers say where the original is"
        )
    no_notes = pa.nulls(len(cut), pa.string())
    return _replaced(key, cut, keys), _replaced(value, cut, values), _replaced(no_notes, cut, notes)


def _by_row(parts: Sequence[_Headers], count: int) -> pa.Array:
    rows = np.concatenate([part.rows for part in parts])
    order = np.argsort(rows, kind="stable")
    keys, values = (
        pa.concat_arrays([getattr(p, name) for p in parts]).take(order) for name in ("keys", "values")
    )
    offsets = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=count))]).astype(np.int32)
    return pa.ListArray.from_arrays(
        offsets, pa.StructArray.from_arrays([keys, values], fields=list(HEADER_TYPE))
    )


def _bytes_by_row(parts: Sequence[_Headers], count: int) -> np.ndarray:
    return np.sum([part.bytes_by_row(count) for part in parts], axis=0)


def _replaced(array: pa.Array, wanted: np.ndarray, values: Sequence[object]) -> pa.Array:
    return pc.replace_with_mask(array, pa.array(wanted), pa.array(values, array.type))


def _lengths(array: pa.Array) -> np.ndarray:
    lengths = pc.binary_length(array)
    return (lengths.fill_null(0) if lengths.null_count else lengths).to_numpy().astype(np.int64)


def _mask(array: pa.Array) -> np.ndarray:
    return (array.fill_null(False) if array.null_count else array).to_numpy(zero_copy_only=False)
