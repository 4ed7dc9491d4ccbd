"""Telling a binary column of bare numbers, the ``raw`` format, from one of other payloads."""

from __future__ import annotations

import math

import numpy as np

from ... import codecs
from ...codecs.base import DecodeOptions
from ...errors import DecodeError
from ...tensors import BYTES, STRING, Specs
from ..reading.columns import payloads_of
from .first_rows import FirstRows


def looks_raw(rows: FirstRows, specs: Specs | None) -> bool:
    """Whether most first rows are no known format, no text, and exactly the size of the model's one input.

    Decided once for the column: a single packed row can begin like JSON by chance.
    """
    if specs is None or len(specs) != 1:
        return False
    (spec,) = specs.values()
    if spec.dtype in (STRING, BYTES) or None in spec.shape:
        return False
    size = math.prod(size or 0 for size in spec.shape) * np.dtype(spec.dtype).itemsize
    for columns in rows.runs():
        if values := [value for value in payloads_of(columns[0]) if isinstance(value, bytes)][:64]:
            return sum(len(value) == size and _is_opaque(value) for value in values) > len(values) / 2
    return False


def _is_opaque(value: bytes) -> bool:
    if "".join(value.decode("ascii", "replace").replace("\ufffd", "\0").split()).isprintable():
        return False
    try:
        codecs.read(value, None, DecodeOptions())
    except DecodeError:
        return True
    return False
