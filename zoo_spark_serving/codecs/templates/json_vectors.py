"""Parsing the flat JSON arrays of many rows as one document, which saves Python's work on each."""

from __future__ import annotations

import numpy as np

from .byte_rows import ByteRows, windows
from .json_numbers import REFUSED, ReadNumbers

_END_OF_ROW = -7.25e300
_SEPARATOR = b",%r," % _END_OF_ROW
_ROWS_A_DOCUMENT = 32  # few, since one row that is not all numbers has its whole document parsed again


def read_vectors(rows: ByteRows, width: int, read: ReadNumbers) -> tuple[np.ndarray, np.ndarray] | None:
    """``rows`` are what stands between the brackets. Gives the positions and values of those of ``width`` numbers.

    None if a row holds the very number that marks a row's end.
    """
    texts, buffers, parsed = rows.views(), [], np.ones(len(rows), bool)
    for start in range(0, len(texts), _ROWS_A_DOCUMENT):
        group = texts[start : start + _ROWS_A_DOCUMENT]
        if (numbers := _parse(_SEPARATOR.join(group), read)) is not None:
            buffers.append(numbers)
            continue
        singly = [_parse(text, read) for text in group]
        parsed[start : start + len(group)] = [numbers is not None for numbers in singly]
        buffers += [numbers for numbers in singly if numbers is not None]
    values = np.frombuffer(b"".join(buffers), np.float64)
    ends = np.flatnonzero(values == _END_OF_ROW)
    if len(ends) != parsed.sum():
        return None
    fits = np.diff(ends, prepend=-1) == width + 1
    return np.flatnonzero(parsed)[fits], windows(values, ends[fits] - width, width)


def _parse(text: bytes | memoryview, read: ReadNumbers) -> memoryview | None:
    document = b"".join((b"[", text, _SEPARATOR[:-1], b"]"))
    if document.find(b"[", 1) >= 0:  # the reader would flatten a nested array
        return None
    try:
        return read(document)
    except REFUSED:
        return None
