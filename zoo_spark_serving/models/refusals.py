"""Finding in bulk the rows that one step of a scikit-learn model refuses.

Halving a batch takes a call of the whole model for each bad row, and more. Here the traceback shows which step
raised, and a second call catches what that step was given. The bad rows are then looked for in that input, with
calls of the step alone. Rows with the same unknown category, or with NaN in the same columns, share one such call.

The finding counts only if the whole model agrees with it. Otherwise the caller halves the batch as usual.
"""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeAlias

import numpy as np

from ..checks.encoders import unknown_values
from ..core.errors import describe
from ..core.stages import doing
from .blame import is_connection_failure, isolate

_FEWEST_ROWS = 32
"""A smaller batch is halved in about as few calls as this search takes."""
_METHODS = (
    "transform",
    "predict",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "score_samples",
)
_REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError, AssertionError)
_ABOUT_ODD_VALUES = re.compile("contains NaN|contains infinity|contains `inf`|Found unknown categories")
"""The words with which scikit-learn and XGBoost refuse a value, whatever else its row holds."""
_LONGEST_RUN = 64
"""If a step refuses this many rows before it takes one, another row has probably spoilt its whole input."""
_CONFIRMED = 4
"""For this many of the commonest errors, the whole model must give a row the same error."""

Call: TypeAlias = Callable[[np.ndarray], Any]
"""Runs the whole model on the instances at these positions."""


def refused_rows(error: Exception, call: Call, count: int) -> dict[int, Exception]:
    """The error of each instance that the step behind ``error`` refuses. It is empty if they cannot be found so."""
    if count >= _FEWEST_ROWS and _is_a_refusal(error) and (steps := _steps_behind(error)):
        # Whatever goes wrong here shows again when the batch is halved, and is judged there.
        with contextlib.suppress(Exception):
            return _search(steps[-1], steps[0].estimator is not steps[-1].estimator, call, count)
    return {}


class _Reached(BaseException):
    """Ends a call of the model, and carries the input of the step that it has reached."""


@dataclass(frozen=True)
class _Step:
    """One method of one fitted estimator inside the model."""

    estimator: Any
    code: CodeType

    def input_in(self, call: Call, rows: np.ndarray) -> Any:
        """Runs the model as far as this step, and gives the step's input before the step can change it."""

        def watch(frame: FrameType, event: str, _: Any) -> None:
            if frame.f_code is self.code and event == "call" and frame.f_locals["self"] is self.estimator:
                raise _Reached(frame.f_locals[self.code.co_varnames[1]])

        if sys.getprofile() is not None:
            raise ValueError("a profiler is running, which could not be put back")
        sys.setprofile(watch)
        try:
            call(rows)
        except _Reached as reached:
            return reached.args[0]
        finally:
            sys.setprofile(None)
        raise ValueError("the step was not reached")

    def run(self, data: Any, rows: np.ndarray) -> None:
        with doing("model", len(rows)):
            getattr(self.estimator, self.code.co_name)(_rows_of(data, rows))

    def is_behind(self, error: Exception) -> bool:
        return any(step.estimator is self.estimator for step in _steps_behind(error)[-1:])


def _steps_behind(error: Exception) -> list[_Step]:
    """The estimators' methods that the error has passed through, from the outermost."""
    frames = (
        frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name in _METHODS
    )
    steps = (_Step(frame.f_locals.get("self"), frame.f_code) for frame in frames)
    return [step for step in steps if hasattr(step.estimator, "get_params")]


def _is_a_refusal(error: Exception) -> bool:
    return isinstance(error, _REFUSALS) and not is_connection_failure(error)


def _search(step: _Step, is_inner: bool, call: Call, count: int) -> dict[int, Exception]:
    everyone = np.arange(count)
    data = step.input_in(call, everyone)
    if (data.shape[0] if hasattr(data, "shape") else len(data)) != count:
        return {}
    refused = _refused_for_odd_values(step, data)
    if is_inner:  # Otherwise the step is the whole model, and halving it here would save nothing.
        refused |= _refused_by_halving(step, data, np.delete(everyone, list(refused)))
    rest = np.delete(everyone, list(refused))
    if not refused or not len(rest):
        return {}
    # The other rows must reach the step as before, and pass. That shows that its input has the rows in their
    # order, and that the bad rows had not changed the others on the way.
    _assert_alike(step.input_in(call, rest), _rows_of(data, rest))
    step.run(data, rest)
    by_error = defaultdict(list)
    for row, error in refused.items():
        by_error[_gist(error)].append(row)
    commonest = sorted(by_error.items(), key=lambda entry: -len(entry[1]))[:_CONFIRMED]
    return refused if all(_gist_of_failure(call, rows[-1]) == gist for gist, rows in commonest) else {}


def _refused_for_odd_values(step: _Step, data: Any) -> dict[int, Exception]:
    """Tries one row for each pattern of odd values. If the library refuses it for those, it refuses them all."""
    kind = type(step.estimator)
    if not kind.__module__.startswith(("sklearn.", "xgboost.")) or kind.__name__ == "FunctionTransformer":
        return {}
    alike, refused = defaultdict(list), dict[int, Exception]()
    for row, pattern in _odd_values(step.estimator, data).items():
        alike[pattern].append(row)
    for rows in alike.values():
        try:
            step.run(data, np.array(rows[:1]))
        except ValueError as error:
            if _ABOUT_ODD_VALUES.search(str(error)) and step.is_behind(error):
                refused |= dict.fromkeys(rows, error.with_traceback(None))
    return refused


def _odd_values(estimator: Any, data: Any) -> dict[int, Hashable]:
    """For each row that has any, what is odd in it: an encoder's first unknown value, or where numbers are odd."""
    import pandas as pd

    if getattr(estimator, "handle_unknown", None) == "error" and hasattr(estimator, "categories_"):
        columns = reversed(list(enumerate(unknown_values(estimator, data))))
        return {row: (at, repr(value)) for at, unknown in columns for row, value in unknown.items()}
    if hasattr(data, "tocoo"):
        cells = data.tocoo()
        rows, places, values = cells.row, cells.col, cells.data
    else:
        numbers = pd.DataFrame(data).infer_objects().select_dtypes("floating").to_numpy(float)
        rows, places = np.nonzero(_is_odd(numbers))
        values = numbers[rows, places]
    patterns, is_odd = defaultdict(list), _is_odd(values)
    for row, place, value in zip(*(each[is_odd].tolist() for each in (rows, places, values)), strict=True):
        patterns[row].append((place, repr(value)))
    return {row: tuple(pattern) for row, pattern in patterns.items()}


def _is_odd(values: np.ndarray) -> np.ndarray:
    """Marks NaN, infinity, and what would become infinity in float32."""
    return ~(np.abs(values) <= np.finfo(np.float32).max)


def _refused_by_halving(step: _Step, data: Any, rows: np.ndarray) -> dict[int, Exception]:
    refused: dict[int, Exception] = {}

    def note(position: int, error: Exception) -> None:
        if not _is_a_refusal(error) or position == len(refused) == _LONGEST_RUN:
            raise error
        refused[int(rows[position])] = error.with_traceback(None)

    list(isolate(lambda span: step.run(data, rows[span]), len(rows), note))
    return refused


def _rows_of(data: Any, rows: np.ndarray) -> Any:
    from sklearn.utils import _safe_indexing

    return _safe_indexing(data, rows)


def _assert_alike(one: Any, other: Any) -> None:
    import pandas as pd

    def as_frame(data: Any) -> Any:
        cells = data.tocsr().sorted_indices().tocoo() if hasattr(data, "tocoo") else None
        frame = pd.DataFrame(
            data if cells is None else {"row": cells.row, "at": cells.col, "value": cells.data}
        )
        return frame.reset_index(drop=True)

    if not as_frame(one).equals(as_frame(other)):  # A matrix product may round otherwise in another batch.
        pd.testing.assert_frame_equal(as_frame(one), as_frame(other), check_exact=False)


def _gist(error: Exception) -> str:
    """The error without its digits, since XGBoost puts the time of day into it."""
    return re.sub(r"\d+", "", describe(error))


def _gist_of_failure(call: Call, row: int) -> str | None:
    try:
        call(np.array([row]))
    except Exception as error:
        return _gist(error)
    return None
