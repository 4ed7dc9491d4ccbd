"""A function over NumPy batches, or over a pandas DataFrame, as a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...core.columns.frames import frame_of, in_row_order, table_for
from ...core.columns.table import TableSpec
from ..base import ModelInfo, Placement, Predict, Recipe
from ..binding import caller, fitted_columns, parameters_of
from ..loaded import refuse_gpu
from ..opening import ModelKind, Opener
from ..options import Model, check_call, check_params, with_params


class FunctionKind(ModelKind):
    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        """Also a recipe of the user's own, and any object whose ``method`` is named."""
        if isinstance(model, Recipe):
            return model
        return FunctionModel(model) if callable(model) or opener.options.method else None


@dataclass(frozen=True)
class FunctionModel:
    function: Callable[..., Any]

    holds_live_code: ClassVar[bool] = True
    """What it closes over may change from one job to the next."""
    runs_on: ClassVar[str] = "numpy"
    uses_gpu: ClassVar[bool] = False

    def with_options(self, options: Model) -> FunctionModel:
        return FunctionCall(self.function).with_options(options)

    def describe(self) -> ModelInfo:
        names, required = parameters_of(self._callable())
        return ModelInfo(
            input_names=names, required_inputs=required, column_names=fitted_columns(self.function)
        )

    def load(self, placement: Placement) -> Predict:
        refuse_gpu(placement, "a NumPy function runs on the CPU")
        function = self._callable()
        return functools.partial(caller(function, self.describe()), function)

    def _callable(self) -> Callable[..., Any]:
        return self.function


@dataclass(frozen=True)
class FunctionCall(FunctionModel):
    """With the options of a ``zs.Model``."""

    method: str | None = None
    params: Mapping[str, Any] | None = None
    takes_table: bool = False

    def with_options(self, options: Model) -> FunctionCall:
        options = options.over(self.method, self.params)
        if options.method:
            check_call(self.function, options.method, options.params or {})
        else:
            check_params(
                self.function, options.params or {}, getattr(self.function, "__name__", "the function")
            )
        takes_table = self.takes_table or options.takes == "table"
        return replace(self, method=options.method, params=options.params, takes_table=takes_table)

    def describe(self) -> ModelInfo:
        return ModelInfo(table=TableSpec(is_open=True)) if self.takes_table else super().describe()

    def load(self, placement: Placement) -> Predict:
        if not self.takes_table:
            return super().load(placement)
        refuse_gpu(placement, "a function of a table runs on the CPU")
        function, spec = self._callable(), TableSpec(is_open=True)
        return lambda batch: in_row_order(function(frame_of(table_for(batch, spec))))

    def _callable(self) -> Callable[..., Any]:
        return with_params(
            getattr(self.function, self.method) if self.method else self.function, self.params or {}
        )
