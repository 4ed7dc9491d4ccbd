"""A fitted estimator or booster as a model. It gets what it was fitted on: a DataFrame, or an array."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ....core.columns.frames import frame_of, in_row_order, table_for
from ....core.columns.table import TableSpec, is_table
from ....core.errors import ConfigError, InputError
from ....core.tensors import SparseTensor, Tensors
from ...base import ModelInfo, Placement, Predict
from ...loaded import refuse_gpu
from ...options import Model, check_call
from ...pickling import refusal, with_own_code
from . import boosters
from .describing import categories_of, columns_of, describe_estimator
from .fitted import NUMBER
from .pipelines import LIBRARIES, library_of, parts_of
from .threads import limit_threads


@dataclass(frozen=True)
class Estimator:
    model: Any
    """A copy, so that fitting the original anew changes nothing here."""
    options: Model
    original: Any = field(default=None, compare=False, repr=False)
    """The user's own object, which stays on the driver."""

    uses_gpu: ClassVar[bool] = False

    @classmethod
    def of(cls, model: Any, method: str | None = None) -> Estimator:
        _check_fitted(model)
        try:
            snapshot = with_own_code(boosters.whole_copy(model))
        except Exception as error:
            raise refusal(model, "the model", error) from error
        recipe = cls(snapshot, Model(None, method=method), model)
        recipe.describe()  # It refuses a model whose categories cannot be known.
        return recipe

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "options": self.options}

    def plain_route(self, copied: bool) -> Estimator | None:
        if self.original is None:
            return None
        return replace(self, model=Estimator.of(self.original).model if copied else self.original)

    @staticmethod
    def needs_a_table(model: Any) -> bool:
        with contextlib.suppress(Exception):
            names, fitted = columns_of(model)
            return bool(names) and any(
                each.type not in (None, NUMBER.type) or isinstance(each.example, str) for each in fitted
            )
        return False

    @property
    def runs_on(self) -> str:
        return library_of(self.model) if library_of(self.model) in LIBRARIES[1:] else "scikit-learn"

    def with_options(self, options: Model) -> Estimator:
        options.refuse_all_but("an estimator", "method", "params", "takes")
        takes = "table" if "table" in (options.takes, self.options.takes) else "auto"
        recipe = replace(
            self, options=replace(options.over(self.options.method, self.options.params), takes=takes)
        )
        recipe._check_call()
        return recipe

    def _version_parts(self) -> dict[str, Any]:
        """Where the library's own file holds the whole model, the settings of its training do not count."""
        is_native = boosters.native_file_name(self.model)
        model = (type(self.model), boosters.booster_of(self.model)) if is_native else self.model
        return {"model": model, "options": self.options.given()}

    def describe(self) -> ModelInfo:
        return self._info

    @functools.cached_property
    def _info(self) -> ModelInfo:
        info = describe_estimator(self.model)
        if self.options.takes == "table" and not (info.table and info.table.columns):
            info = ModelInfo(
                table=TableSpec(is_open=True), takes_missing=True, later_columns=info.later_columns
            )
        is_classifier = (self.options.method or "predict") == "predict" and hasattr(self.model, "classes_")
        return replace(info, gives_labels=is_classifier and len(self.model.classes_) > 0)

    @functools.cached_property
    def _dtype_of_arrays(self) -> np.dtype | None:
        return _only_dtype(parts_of(self.model)) if self._info.float_dtype else None

    def load(self, placement: Placement) -> Predict:
        refuse_gpu(placement, "a table model runs on the CPU")
        self._check_call()
        call, categories = self._call(placement.threads), categories_of(self.model)

        def predict(batch: Tensors) -> Any:
            output = in_row_order(call(self._data(batch, categories)))
            if isinstance(output, list) and all(getattr(each, "ndim", 0) == 2 for each in output):
                return tuple(output)  # one for each target
            return output.toarray() if hasattr(output, "toarray") else output

        return predict

    @property
    def _target(self) -> tuple[Any, str]:
        """What is called. A method that only the booster has, such as ``inplace_predict``, is the booster's."""
        method, booster = self.options.method or "predict", boosters.booster_of(self.model)
        return booster if not hasattr(self.model, method) and hasattr(booster, method) else self.model, method

    def _check_call(self) -> None:
        target, method = self._target
        if not self.options.method and not hasattr(target, method):
            raise ConfigError(
                f"a {type(target).__name__} does not predict; name what to call, as in "
                'zs.Model(model, method="transform")'
            )
        check_call(target, method, self.options.params or {})

    def _call(self, threads: int | None) -> Callable[[Any], Any]:
        (target, method), params = self._target, dict(self.options.params or {})
        if threads:  # only on a worker, where the model is this process's own
            limit_threads(self.model, threads)
            if boosters.is_of(target, "lightgbm", "Booster"):
                params.setdefault("num_threads", threads)
            if library_of(target) == "catboost" and method.startswith("predict"):
                params.setdefault("thread_count", threads)
        call = functools.partial(getattr(target, method), **params)
        if method == "predict" and boosters.is_of(target, "xgboost", "Booster"):
            import xgboost

            return lambda data: call(xgboost.DMatrix(data, enable_categorical=True, nthread=threads))
        return call

    def _data(self, batch: Tensors, categories: dict[str, pa.Array]) -> Any:
        spec = self._info.table
        takes_either = self._info.later_columns is not None and self.options.takes != "table"
        if spec is None or (takes_either and not is_table(batch)):
            return _one_input(batch, self._dtype_of_arrays, as_series=takes_either)
        table = table_for(batch, spec)
        # Only columns that the model drops can be absent.
        if absent := [each for each in spec.columns if each.name not in table.columns]:
            nulls = {each.name: pa.nulls(len(table), each.likely_type) for each in absent}
            table = table.replacing(nulls).renamed({name: name for name in spec.names})
        frame = frame_of(table, categories)
        if (dtype := _only_dtype([self.model])) is not None and not spec.is_open:
            frame = frame.astype(dtype)
        return frame.to_numpy(object) if spec.by_position else frame


def _one_input(batch: Tensors, dtype: np.dtype | None, as_series: bool) -> Any:
    if len(batch) > 1:
        raise InputError(f"expected one vector or text, got the values {list(batch)}")
    (tensor,) = batch.values()
    if isinstance(tensor, SparseTensor):
        from scipy.sparse import csr_matrix

        return csr_matrix((tensor.values, tuple(tensor.indices)), tensor.shape)
    if tensor.dtype == object and tensor.ndim == 1 and as_series:
        import pandas as pd

        return pd.Series(tensor)
    return tensor if dtype is None else tensor.astype(dtype, copy=False)


def _only_dtype(steps: Iterable[Any]) -> np.dtype | None:
    """KMeans takes only floats as wide as its centres. Any other model gets them as wide as they come."""
    centres = (getattr(step, "cluster_centers_", None) for step in steps)
    return next(
        (each.dtype for each in centres if isinstance(each, np.ndarray) and each.dtype.kind == "f"), None
    )


def _check_fitted(model: Any) -> None:
    last = model.steps[-1][1] if hasattr(model, "steps") and hasattr(model, "predict") else model
    if library_of(model) in LIBRARIES and library_of(last) in LIBRARIES and not boosters.is_fitted(last):
        raise ConfigError(f"the {type(model).__name__} is not fitted; call its fit first")
