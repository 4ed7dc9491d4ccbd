"""A factory written for PySpark's ``predict_batch_udf``, as a model."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ...core.errors import InputError
from ...core.tensors import show_shape
from ..base import ModelInfo, Placement, Predict
from .function import FunctionModel


@dataclass(frozen=True)
class FactoryModel:
    make_predict_fn: Callable[[], Callable[..., Any]]
    shapes: Mapping[int, Sequence[int]]
    """For the parameters that have one, by position."""
    holds_live_code: ClassVar[bool] = True
    uses_gpu: ClassVar[bool] = False

    def describe(self) -> ModelInfo:
        return ModelInfo()

    def load(self, placement: Placement) -> Predict:
        return FunctionModel(self.make()).load(Placement())  # The factory chooses its own device.

    def make(self) -> Callable[..., Any]:
        """The user's function, given its inputs in their shapes."""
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
