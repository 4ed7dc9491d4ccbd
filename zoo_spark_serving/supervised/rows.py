"""Input columns on their way to a supervised process. An odd Python object must cost its own row and no more."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle

from ..reading.columns import Column

_PLAIN = (str, bytes, int, float, bool, type(None))


class Rows:
    """Some consecutive rows."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = list(columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, part: slice) -> Rows:
        return Rows([column[part] for column in self.columns])

    def __reduce__(self) -> Any:
        return Rows, ([list(map(_portable, c)) if isinstance(c, list) else c for c in self.columns],)


class _PickledApart:
    """One of the caller's own objects, given to ``predict``. Payloads are never unpickled."""

    def __init__(self, value: Any) -> None:
        self._name = type(value).__name__
        try:
            self._pickled = cloudpickle.dumps(value)
        except Exception:
            self._pickled = b""

    def __reduce__(self) -> Any:
        return _object_from, (self._pickled, self._name)


def _portable(value: Any) -> Any:
    if isinstance(value, memoryview):
        return bytes(value)
    return value if type(value) in _PLAIN else _PickledApart(value)


def _object_from(pickled: bytes, name: str) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception:
        return type(name, (), {})()  # No reader takes it, and the row's error names the type.
