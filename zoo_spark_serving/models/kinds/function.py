"""Python functions as models: one over NumPy batches, one over a pandas DataFrame, or a factory of functions.

An ``async def`` function takes one row, and is run by ``coroutine.py``.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ...core.columns.frames import frame_of, in_row_order, table_for
from ...core.columns.table import TableSpec
from ...core.errors import InputError
from ...core.tensors import show_shape
from ..base import ModelInfo, Placement, Predict, Recipe
from ..calling import caller, fitted_columns, parameters_of
from ..loaded import LoadedModel, refuse_gpu
from ..opening import ModelKind, Opener
from ..options import Model, check_call, check_params, with_params
from .coroutine import MOST_AT_ONCE, AsyncFunction, is_async
from .tabular.classes import classes_of, has_a_score_for_each_class


class FunctionKind(ModelKind):
    """A function gets NumPy arrays with the batch on axis 0, and returns an array, a dict or tuple of them, or a list.

    A list has one entry for each row, such as a dict, a list or a string. A masked element becomes null, and
    ``None`` for a row is that row's error. If the driver sees only empty lists, it asks for ``output_type``. An
    ``async def`` function gets one row's values in each call, and a task awaits up to ``batch_size`` rows at once.
    Any other callable works too, as does any object for which ``zs.Model`` names a ``method``.
    """

    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        return FunctionModel(model) if inspect.isfunction(model) and not isinstance(model, Recipe) else None


class CallableKind(ModelKind):
    """Takes a user's own recipe, any other callable, and any object for which ``zs.Model`` names a ``method``."""

    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        if isinstance(model, Recipe):
            return model
        return FunctionModel(model) if callable(model) or opener.options.method else None


@dataclass(frozen=True)
class FunctionModel:
    function: Callable[..., Any]

    holds_live_code: ClassVar[bool] = True
    """The variables that the function uses may change from one job to the next."""
    runs_on: ClassVar[str] = "numpy"
    uses_gpu: ClassVar[bool] = False

    def with_options(self, options: Model) -> FunctionModel:
        return FunctionCall(self.function).with_options(options)

    def describe(self) -> ModelInfo:
        names, required = parameters_of(self._callable())
        info = ModelInfo(
            input_names=names, required_inputs=required, column_names=fitted_columns(self.function)
        )
        return self._if_async(info)

    def load(self, placement: Placement) -> Predict:
        refuse_gpu(placement, "a NumPy function runs on the CPU")
        function = self._callable()
        if is_async(self._target()):
            return LoadedModel(AsyncFunction(function, self.describe(), repr(self._target())).answer)
        return functools.partial(caller(function, self.describe()), function)

    def score_classes(self) -> list[Any]:
        """The classes of a bound method such as ``classifier.predict_proba``."""
        owner, method = getattr(self.function, "__self__", None), getattr(self.function, "__name__", None)
        return classes_of(owner) if has_a_score_for_each_class(owner, method) else []

    def _if_async(self, info: ModelInfo) -> ModelInfo:
        if not is_async(self._target()):
            return info
        return replace(info, makes_own_calls=True, efficient_batch=4 * MOST_AT_ONCE)

    def _target(self) -> Callable[..., Any]:
        return self.function

    def _callable(self) -> Callable[..., Any]:
        return self.function


@dataclass(frozen=True)
class FunctionCall(FunctionModel):
    """A function or an object, with the options that a ``zs.Model`` gave for calling it."""

    method: str | None = None
    params: Mapping[str, Any] | None = None
    takes_table: bool = False

    def with_options(self, options: Model) -> FunctionCall:
        options = options.over(self.method, self.params)
        if options.method:
            check_call(self.function, options.method, options.params or {})
        else:
            name = getattr(self.function, "__name__", "the function")
            check_params(self.function, options.params or {}, name)
        takes_table = self.takes_table or options.takes == "table"
        return replace(self, method=options.method, params=options.params, takes_table=takes_table)

    def describe(self) -> ModelInfo:
        return (
            self._if_async(ModelInfo(table=TableSpec(is_open=True)))
            if self.takes_table
            else super().describe()
        )

    def load(self, placement: Placement) -> Predict:
        if not self.takes_table or is_async(self._target()):
            return super().load(placement)
        refuse_gpu(placement, "a function of a table runs on the CPU")
        function, spec = self._callable(), TableSpec(is_open=True)
        return lambda batch: in_row_order(function(frame_of(table_for(batch, spec))))

    def _target(self) -> Callable[..., Any]:
        return getattr(self.function, self.method) if self.method else self.function

    def _callable(self) -> Callable[..., Any]:
        return with_params(self._target(), self.params or {})


@dataclass(frozen=True)
class FactoryModel:
    """The recipe for a factory, such as the ``make_predict_fn`` of PySpark's ``predict_batch_udf``.

    Each worker calls the factory to get the function that scores a batch.
    """

    make_predict_fn: Callable[[], Callable[..., Any]]
    shapes: Mapping[int, Sequence[int]]
    """The shape of one row, by the position of the parameter. A parameter that takes scalars has no entry."""

    holds_live_code: ClassVar[bool] = True
    uses_gpu: ClassVar[bool] = False

    def describe(self) -> ModelInfo:
        return ModelInfo()

    def load(self, placement: Placement) -> Predict:
        return FunctionModel(self.make()).load(Placement())  # The factory chooses its own device.

    def make(self) -> Callable[..., Any]:
        """Calls the factory, and wraps its function so that each input arrives in its declared shape."""
        function = self.make_predict_fn()
        signature = inspect.signature(function)

        @functools.wraps(function, updated=())
        def predict(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs)
            return function(*(self._shaped(*each) for each in enumerate(given.args)), **given.kwargs)

        return predict

    def _shaped(self, position: int, batch: np.ndarray) -> np.ndarray:
        if (shape := self.shapes.get(position)) is None:
            return batch
        if math.prod(batch.shape[1:]) != math.prod(shape):
            raise InputError(
                f"input {position}: expected shape {show_shape(shape)}, got {show_shape(batch.shape[1:])}"
            )
        return batch.reshape(len(batch), *shape)
