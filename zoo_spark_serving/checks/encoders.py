"""Counting the values that a fitted encoder has never seen, which it may ignore without an error.

The count tells the driver which dtype a model was fitted on, even behind wrappers and the user's own code. While a
trial call runs, methods of scikit-learn's encoders and of LightGBM are replaced by ones that count first.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

Unknown = dict[Hashable, int]
"""For each column of each step that was reached: how many of its values the step did not know."""

_AS_AN_INTEGER, _AS_A_FLOAT = re.compile(r"-?\d+"), re.compile(r"-?\d+\.0")
_lock = threading.RLock()


@contextlib.contextmanager
def counting_unknown() -> Iterator[Unknown]:
    counts: Unknown = {}
    with _lock, contextlib.ExitStack() as wrapped:
        for module, name, method, count in _WATCHED:
            if (kind := getattr(sys.modules.get(module), name, None)) is not None:
                wrapped.enter_context(_watching(kind, method, count, counts))
        yield counts


@contextlib.contextmanager
def _watching(
    kind: type, method: str, count: Callable[[Any, Any], Unknown], counts: Unknown
) -> Iterator[None]:
    original, thread = vars(kind)[method], threading.get_ident()

    @functools.wraps(original)
    def watched(step: Any, *arguments: Any, **options: Any) -> Any:
        # The step itself will say what is wrong with data that cannot be counted.
        with contextlib.suppress(Exception):
            for key, number in count(step, arguments[0]).items() if threading.get_ident() == thread else ():
                counts[key] = counts.get(key, 0) + number
        return original(step, *arguments, **options)

    setattr(kind, method, watched)
    try:
        yield
    finally:
        setattr(kind, method, original)


def unknown_values(encoder: Any, data: Any) -> Iterator[dict[int, Any]]:
    """For each of the encoder's columns, the values that it does not know, by row."""
    for position, categories in enumerate(encoder.categories_):
        values = data.iloc[:, position] if hasattr(data, "iloc") else np.asarray(data)[:, position]
        lookup = set(map(_comparable, _as_list(categories)))
        yield {row: value for row, value in enumerate(_as_list(values)) if _comparable(value) not in lookup}


def _as_list(values: Any) -> list[Any]:
    import pandas as pd

    return list(pd.Series(values, dtype=values.dtype).tolist())


def _unknown_categories(encoder: Any, data: Any) -> Unknown:
    counts: Unknown = {}
    for position, by_row in enumerate(unknown_values(encoder, data)):
        categories = encoder.categories_[position]
        known, unknown = _as_list(categories), list(by_row.values())
        # An encoder that knows "3.0" and "5.0" was fitted on floats, so "7" counts twice. In that way even a
        # made-up value, which the encoder knows in neither spelling, shows which spelling is right.
        knows_only_floats = _count(_AS_A_FLOAT, known) and not _count(_AS_AN_INTEGER, known)
        misspelt = _count(_AS_AN_INTEGER, unknown) if knows_only_floats else 0
        counts[position, repr(categories[:8])] = len(unknown) + misspelt
    return counts


def _count(pattern: re.Pattern[str], values: list[Any]) -> int:
    return sum(isinstance(value, str) and bool(pattern.fullmatch(value)) for value in values)


def _comparable(value: Any) -> Any:
    """The value in a form that can be looked up in a set.

    NaN does not equal itself, so this function stands in for it as a marker. None cannot be the marker, since an
    encoder tells None from NaN.
    """
    return _comparable if isinstance(value, float) and value != value else value


def _misplaced_columns(booster: Any, data: Any) -> Unknown:
    """Counts 1 if ``data`` has the booster's columns in another order.

    LightGBM takes a DataFrame's columns by their order, and does not look at their names.
    """
    given, own = [re.sub(r"\s", "_", str(name)) for name in data.columns], booster.feature_name()
    return {tuple(own[:8]): int(given != own)} if sorted(given) == sorted(own) else {}


_WATCHED = (
    ("sklearn.preprocessing", "OneHotEncoder", "transform", _unknown_categories),
    ("sklearn.preprocessing", "OrdinalEncoder", "transform", _unknown_categories),
    ("sklearn.preprocessing", "TargetEncoder", "transform", _unknown_categories),
    ("lightgbm", "Booster", "predict", _misplaced_columns),
)
