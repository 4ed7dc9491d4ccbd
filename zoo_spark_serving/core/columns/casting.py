"""Casts that say which values they would change."""

from __future__ import annotations

import numpy as np


def cast_numbers(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
    """The cast values, and a mask of those that it changed (None if none).

    Rounding a float to a narrower float is not a change. Overflowing to infinity is.
    """
    if values.dtype == dtype:
        return values, None
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        changed = _changed(values, result)
    return result, changed if changed is not None and changed.any() else None


def exact_integers_below(dtype: np.dtype) -> int:
    """From this size on, a float of this type may be an integer that was already rounded."""
    return 2 ** (int(np.finfo(dtype).nmant) + 1)


def _changed(values: np.ndarray, result: np.ndarray) -> np.ndarray | None:
    source, target = values.dtype, result.dtype
    if source.kind == "b" or values.size == 0:
        return None
    if source.kind == "f" and target.kind == "f":
        infinite = np.isinf(result)
        return infinite & np.isfinite(values) if infinite.any() else None
    if source.kind == "f":
        return (result != values) | (np.abs(values) >= exact_integers_below(source))
    if target.kind == "f":
        if max(-int(values.min()), int(values.max())) <= exact_integers_below(target):
            return None
        # The first test is for values that round up past the integer type, where casting back is undefined.
        too_large = np.abs(result.astype(np.float64)) >= float(int(np.iinfo(source).max) + 1)
        return too_large | (result.astype(source) != values)
    return (result.astype(source) != values) | ((result < 0) != (values < 0))
