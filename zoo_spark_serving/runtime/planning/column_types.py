"""What the types of the input columns say about a signature."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ...columns import reading, structs
from ...tensors import Specs, Tensors, TensorSpec
from ..reading.columns import InputColumns

_USUAL_WIDTHS = (*range(2, 65), 100, 128, 256, 300, 384, 512, 768, 784, 1000, 1024, 1536, 2048)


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


def vectors_of_any_width(specs: Specs) -> Iterator[Tensors]:
    """Instances for a function that takes one width and cannot say which."""
    if all(len(spec.shape) <= 1 for spec in specs.values()) and any(None in s.shape for s in specs.values()):
        for width in _USUAL_WIDTHS:
            yield {
                name: np.ones([n or width for n in spec.shape], spec.dtype) for name, spec in specs.items()
            }


def _spec_of(type: pa.DataType) -> TensorSpec | None:
    if structs.is_vector(type):
        return TensorSpec("float64", (None,))
    rank = 0
    while reading.is_list(type):
        type, rank = type.value_type, rank + 1
    return TensorSpec(_dtype_of(type), (None,) * rank) if reading.is_number(type) else None


def _dtype_of(type: pa.DataType) -> np.dtype:
    return reading.leaf_values(pa.array([], type)).dtype
