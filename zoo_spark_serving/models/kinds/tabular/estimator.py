"""A fitted estimator or booster as a model. It gets what it was fitted on: a DataFrame, or an array."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pyarrow as pa

from ....columns.frames import AsLevels, AsPlain, Dtypes, frame_for, in_row_order, null_patterns
from ....columns.table import TABLE, ColumnSpec, Table, TableSpec
from ....errors import ConfigError
from ....tensors import STRING, Tensor, Tensors, TensorSpec
from ...base import ModelInfo, Placement, Predict, Recipe
from ...loaded import refuse_gpu
from ...options import Model, check_call
from ...pickling import refusal, with_own_code
from . import boosters
from .fitted import NUMBER, TEXT, UNKNOWN, Fitted
from .pipelines import column_names, fitted_columns, hints_by_name, names_further_on, real_steps


def is_estimator(model: Any) -> bool:
    if callable(model) or isinstance(model, Recipe):  # Those have a meaning of their own.
        return False
    return boosters.is_booster(model) or (hasattr(model, "get_params") and hasattr(model, "fit"))


@dataclass(frozen=True)
class Estimator:
    model: Any
    """A copy, so that fitting the original anew changes nothing here."""
    info: ModelInfo
    dtypes: Dtypes
    options: Model

    @classmethod
    def of(cls, model: Any, method: str | None = None) -> Estimator:
        _check_fitted(model)
        try:
            snapshot = with_own_code(_steady_copy(model))
        except Exception as error:
            raise refusal(model, "the model", error) from error
        return cls(snapshot, *describe_estimator(model), Model(None, method=method))

    @staticmethod
    def needs_a_table(model: Any) -> bool:
        with contextlib.suppress(Exception):
            names, fitted = _columns_of(model)
            return bool(names) and any(each.type not in (None, NUMBER.type, pa.float32()) for each in fitted)
        return False

    @property
    def runs_on(self) -> str:
        library = type(self.model).__module__.partition(".")[0]
        return library if library in ("xgboost", "lightgbm") else "scikit-learn"

    def with_options(self, options: Model) -> Estimator:
        takes, options = options.takes, options.over(self.options.method, self.options.params)
        recipe = replace(
            self, options=replace(options, takes=self.options.takes if self.info.table else takes)
        )
        if recipe.options.takes == "table" and not self.info.table:
            recipe = replace(recipe, info=ModelInfo(table=TableSpec(is_open=True)))
        recipe._check_call()
        return recipe

    def describe(self) -> ModelInfo:
        return self.info

    def load(self, placement: Placement) -> Predict:
        refuse_gpu(placement, "a table model runs on the CPU")
        self._check_call()
        call = self._call(placement.threads)

        def predict(batch: Tensors) -> Any:
            output = in_row_order(call(self._data(batch)))
            return output.toarray() if hasattr(output, "toarray") else output

        return lambda batch: by_null_pattern(predict, batch, self._dtypes_for(batch))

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
        call = functools.partial(getattr(target, method), **params)
        if method == "predict" and boosters.is_of(target, "xgboost", "Booster"):
            import xgboost

            return lambda data: call(xgboost.DMatrix(data, enable_categorical=True, nthread=threads))
        return call

    def _dtypes_for(self, batch: Tensors) -> Dtypes:
        table: Any = batch.get(TABLE)
        if self.info.table and self.info.table.is_open and isinstance(table, Table):
            return dict.fromkeys(table.arrow.schema.names, AsPlain()) | dict(self.dtypes)
        return self.dtypes

    def _data(self, batch: Tensors) -> Any:
        spec = self.info.table
        if spec is None:
            return next(iter(batch.values()))
        frame = frame_for(batch, spec, self._dtypes_for(batch), fill_absent=True)
        if spec.is_open and (order := names_further_on(self.model)):
            frame = frame[sorted(frame, key=lambda name: order.index(name) if name in order else len(order))]
        if boosters.is_of(self.model, "lightgbm", "Booster", "LGBMModel"):  # It puts in its own categories.
            frame = frame.astype(
                {name: "category" for name, dtype in frame.dtypes.items() if dtype.name == "object"}
            )
        return frame.to_numpy(object) if spec.by_position else frame


def by_null_pattern(predict: Callable[[Tensors], Any], batch: Tensors, dtypes: Dtypes) -> Any:
    """One call for each group of rows whose plain columns have the same dtypes."""
    table: Any = batch.get(TABLE)
    plain = [name for name, how in dtypes.items() if isinstance(how, AsPlain)]
    if not plain or not isinstance(table, Table):
        return predict(batch)
    groups = null_patterns(table, [name for name in plain if name in table.arrow.schema.names])
    if len(groups) == 1:
        return predict(batch)
    parts = [predict({TABLE: cast(Tensor, table[rows])}) for rows in groups]
    return _in_order(parts, np.argsort(np.concatenate(groups)))


def _in_order(parts: list[Any], order: np.ndarray) -> Any:
    import pandas as pd

    if hasattr(parts[0], "iloc"):
        return pd.concat(parts).iloc[order].reset_index(drop=True)
    if isinstance(parts[0], tuple):
        return tuple(_in_order(list(each), order) for each in zip(*parts, strict=True))
    return np.concatenate(parts)[order]


def _steady_copy(model: Any) -> Any:
    """A tree's nodes end in unused bytes. Whatever a copy leaves there would change ``model_version``."""
    copies: dict[int, Any] = {}
    whole = copy.deepcopy(model, copies)
    for tree in (part for part in copies.values() if boosters.is_of(part, "sklearn.tree._tree", "Tree")):
        nodes = tree.__getstate__()["nodes"]
        used = max(offset + dtype.itemsize for dtype, offset in nodes.dtype.fields.values())
        nodes.view(np.uint8).reshape(-1, nodes.itemsize)[:, used:] = 0
    return whole


def describe_estimator(model: Any) -> tuple[ModelInfo, Dtypes]:
    names, fitted = _columns_of(model)
    one_input = ModelInfo(
        input_names=("x",), required_inputs=1, column_names=tuple(names), takes_missing=True
    )
    if not names and _starts_with_code(model) and names_further_on(model):  # It was fitted on a DataFrame.
        hints = hints_by_name(real_steps(getattr(model, "best_estimator_", model)))
        dtypes = {name: each.dtype for name, each in hints.items() if each.dtype}
        return replace(one_input, table=TableSpec(is_open=True)), dtypes
    if not fitted:  # It does not count its columns, as a text vectoriser does not.
        takes_text = fitted_columns(model, 1) == [TEXT]
        return replace(one_input, inputs={"x": TensorSpec(STRING)} if takes_text else None), {}
    if not names and all(_is_a_number(each) for each in fitted):
        dtype = "float32" if fitted[0].type == pa.float32() else "float64"
        return replace(one_input, inputs={"x": TensorSpec(dtype, [len(fitted)])}, float_dtype=dtype), {}
    by_name = dict(zip(names or map(str, range(len(fitted))), fitted, strict=True))
    columns = (
        ColumnSpec(name, each.type, not each.is_used, example=each.example) for name, each in by_name.items()
    )
    dtypes = {
        name: each.dtype or AsPlain() for name, each in by_name.items() if each.dtype or each.type is None
    }
    return replace(one_input, table=TableSpec(columns, by_position=not names)), dtypes


def _is_a_number(fitted: Fitted) -> bool:
    return fitted.type in (None, NUMBER.type, pa.float32()) and isinstance(fitted.dtype, AsLevels | None)


def _starts_with_code(model: Any) -> bool:
    steps = real_steps(getattr(model, "best_estimator_", model))
    return bool(steps) and not type(steps[0]).__module__.startswith("sklearn.")


def _columns_of(model: Any) -> tuple[list[str], list[Fitted]]:
    """No names for a model that was fitted on an array."""
    if (booster := boosters.booster_of(model)) is not None:
        return boosters.column_names(booster), boosters.fitted_columns(booster)
    names = column_names(model)
    count = len(names) or getattr([*real_steps(model), model][0], "n_features_in_", 0)
    try:
        fitted = fitted_columns(model, count) if count else []
    except ConfigError:
        raise
    except Exception:  # Another version of scikit-learn may keep its insides elsewhere.
        fitted = []
    return names, fitted if len(fitted) == count else [UNKNOWN] * count


def _check_fitted(model: Any) -> None:
    if type(model).__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm") and hasattr(
        model, "fit"
    ):
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        try:
            check_is_fitted(
                model.steps[-1][1] if hasattr(model, "steps") and hasattr(model, "predict") else model
            )
        except NotFittedError:
            raise ConfigError(f"the {type(model).__name__} is not fitted; call its fit first") from None


def limit_threads(model: Any, threads: int) -> None:
    """A model that was fitted with ``n_jobs=-1`` would start a thread for every core in every task."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    waiting, seen = [model], set()
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        if boosters.is_of(part, "xgboost", "Booster"):
            part.set_param({"nthread": threads})
        elif isinstance(part, list | tuple):
            waiting += [each for each in part if isinstance(each, tuple) or is_estimator(each)]
        elif is_estimator(part) and hasattr(part, "__dict__"):
            if "n_jobs" in vars(part):
                is_boosted = boosters.is_of(part, "xgboost", "XGBModel") or boosters.is_of(
                    part, "lightgbm", "LGBMModel"
                )
                part.n_jobs = threads if is_boosted or part.n_jobs else None  # Their None means every core.
            waiting += vars(part).values()
