"""A function over NumPy batches as a model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from ...errors import ModelError
from ..base import ModelInfo, Placement, Predict, Recipe
from ..binding import caller, fitted_columns, parameters_of
from ..opening import ModelKind


class FunctionKind(ModelKind):
    def open_object(self, model: Any) -> Recipe | None:
        """Also a recipe of the user's own, which needs no opening."""
        return model if isinstance(model, Recipe) else FunctionModel(model) if callable(model) else None


@dataclass(frozen=True)
class FunctionModel:
    function: Callable[..., Any]
    holds_live_code: ClassVar[bool] = True
    """What it closes over may change from one job to the next."""
    runs_on: ClassVar[str] = "numpy"

    def describe(self) -> ModelInfo:
        names, required = parameters_of(self.function)
        columns = fitted_columns(self.function)
        return ModelInfo(input_names=names, required_inputs=required, column_names=columns)

    def load(self, placement: Placement) -> Predict:
        if placement.device != "cpu" and placement.required:
            raise ModelError(
                f"a NumPy function runs on the CPU, but device={placement.device!r} was asked for"
            )
        return functools.partial(caller(self.function, self.describe()), self.function)
