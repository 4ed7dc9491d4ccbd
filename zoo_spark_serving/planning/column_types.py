"""What the input columns say before any row is decoded: a likely signature, or that they hold bare numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from .. import codecs
from ..codecs.base import DecodeOptions
from ..core.columns import reading, structs
from ..core.errors import DecodeError
from ..core.tensors import BYTES, STRING, Specs, TensorSpec
from ..reading.columns import InputColumns, payloads_of
from .first_rows import FirstRows


def specs_of_columns(source: InputColumns, types: Sequence[pa.DataType]) -> dict[str, TensorSpec | None]:
    """By the names that the columns give. None for a column whose type leaves its content open."""
    if not types:
        return {}
    if source.kind == "features":
        dtype = np.result_type(*map(_dtype_of, types))
        return {"0": TensorSpec(dtype, (len(types),))}
    names = source.names(types)
    parts = [field.type for field in types[0]] if names and source.kind == "column" else types
    return dict(zip(names or ("0",), map(_spec_of, parts), strict=True))


def _spec_of(type: pa.DataType) -> TensorSpec | None:
    if structs.is_vector(type):
        return TensorSpec("float64", (None,))
    rank = 0
    while reading.is_list(type):
        type, rank = type.value_type, rank + 1
    return TensorSpec(_dtype_of(type), (None,) * rank) if reading.is_number(type) else None


def _dtype_of(type: pa.DataType) -> np.dtype:
    return reading.leaf_values(pa.array([], type)).dtype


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
