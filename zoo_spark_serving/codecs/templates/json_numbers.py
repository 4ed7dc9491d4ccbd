"""A JSON array of numbers as a buffer of doubles: by simdjson, or by orjson where that has no build."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import orjson

try:
    import simdjson
except ImportError:
    simdjson = None  # type: ignore[assignment]

REFUSED = (ValueError, TypeError, RuntimeError, AttributeError, OverflowError)
"""What a reader raises on anything but an array of numbers."""
NUMBER_AND_SPACE = b"0123456789+-.eE \t\r\n"

ReadNumbers = Callable[[bytes], memoryview]
"""Flattens nested arrays, perhaps without a look at their shape."""


def number_reader() -> ReadNumbers:
    """For one thread."""
    if simdjson is None:
        return _by_orjson
    parse = simdjson.Parser().parse
    return lambda document: memoryview(parse(document).as_buffer(of_type="d"))  # type: ignore[union-attr]


def _by_orjson(document: bytes) -> memoryview:
    if document.translate(None, NUMBER_AND_SPACE + b"[],"):  # NumPy would take true, null and "1"
        raise ValueError("not only numbers")
    return np.array(orjson.loads(document), np.float64).ravel().data
