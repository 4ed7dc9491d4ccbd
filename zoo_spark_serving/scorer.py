"""The public front. Spark is imported only by the methods that use it."""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from .codecs.base import Codec
from .columns.writing import show_type
from .composition.member import opener
from .models.base import Package
from .models.opening import with_steps
from .models.saved.folder import save_folder
from .runtime import local
from .runtime.planning.planner import Planner
from .runtime.settings import Settings
from .spark.surroundings import surroundings
from .tensors import Limits, TensorSpec, show_specs

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame, SparkSession

    from .batch.report import Report

    Input: TypeAlias = str | Column | Sequence[str | Column] | Mapping[str, str | Column]


class Scorer:
    """Runs a model over DataFrames, streams and local values. docs/scoring.md describes every option.

    Each row gets a ``prediction``, an ``error`` and a ``model_version``. A bad row gets a null prediction and
    an error, and costs no other row.
    """

    def __init__(
        self,
        model: Any,
        *,
        inputs: Mapping[str, TensorSpec] | None = None,
        example: Any = None,
        format: str | Codec = "auto",
        preprocess: Any = None,
        postprocess: Any = None,
        batch_size: int | str = "auto",
        device: str = "auto",
        engine: str = "torch",
        on_error: str = "record",
        max_error_rate: float | None = None,
        precision: str | None = None,
        tolerance: float | None = None,
        limits: Limits | None = None,
        allowed_root: str | os.PathLike[str] | None = None,
        trust: bool = False,
        timeout: float | None = None,
        isolate: bool | str = "auto",
    ) -> None:
        limits = Limits() if limits is None else limits
        settings = Settings(
            batch_size,
            str(device),
            engine,
            precision,
            on_error,
            max_error_rate,
            limits,
            timeout,
            isolate,
            tolerance,
        )
        package = with_steps(opener(trust).open(model), format, preprocess, postprocess)
        own_codec = None if isinstance(format, str) else format
        has_other_steps = any(step is not None for step in (preprocess, postprocess, own_codec))
        self._planner = Planner(package, settings, inputs, example, allowed_root, has_other_steps)
        self._planner.surroundings = surroundings

    def transform(
        self,
        df: DataFrame,
        input: Input | None = None,
        *,
        output: str = "prediction",
        keep: Sequence[str] | None = None,
        many: bool = False,
        reply: str | Codec | None = None,
    ) -> DataFrame:
        """``df``, batch or streaming, with the three result columns.

        ``input`` is a column, a list of scalar columns that make one vector, or ``{model input: column}``.
        It may be left out where the model names its columns.
        ``keep`` lists the columns to carry along; naming only a few is faster than the default of all.
        """
        from .spark.transform import transform

        return transform(self._planner, df, input, output=output, keep=keep, many=many, reply=reply)

    def score_parquet(
        self,
        spark: SparkSession,
        path: str | os.PathLike[str],
        input: Input | None = None,
        *,
        output: str = "prediction",
        keep: Sequence[str] | None = None,
        many: bool = False,
    ) -> DataFrame:
        """What ``transform(spark.read.parquet(path), ...)`` gives, with the files read by the Python workers."""
        from .spark.score_parquet import score_parquet

        return score_parquet(self._planner, spark, path, input, output=output, keep=keep, many=many)

    def run(
        self,
        df: DataFrame,
        input: Input | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        table: str | None = None,
        format: str | None = None,
        key: str | Sequence[str] | None = None,
        partition_by: str | Sequence[str] | None = None,
        overwrite: bool = False,
        output: str = "prediction",
        keep: Sequence[str] | None = None,
        many: bool = False,
        reply: str | Codec | None = None,
        guard_formulas: bool = False,
        work_folder: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> Report:
        """Score a batch DataFrame into a ``path`` or a catalog ``table``. docs/jobs.md describes every option.

        With ``key``, the same call after a crash, or after new rows have come, scores only the keys that this
        model version has not answered. Without it, the output appears whole or not at all. Nothing is published
        if every row fails, or more of them than ``max_error_rate`` allows.
        """
        from .batch.outputs.target import Target
        from .batch.results import ResultColumns
        from .batch.run import column_names, run_dataframe

        path, work_folder = (os.path.expanduser(each) if each else None for each in (path, work_folder))
        columns = column_names(key, "key"), column_names(partition_by, "partition_by")
        target = Target(path, table, format, *columns, overwrite, guard_formulas, work_folder)
        return run_dataframe(
            self._planner, df, input, keep, ResultColumns(output, many, reply), target, progress
        )

    def udf(self, *, many: bool = False) -> Callable[..., Column]:
        """An iterator pandas UDF that returns ``struct<prediction, error, model_version>``.

        From Spark 4.1 on, calling it on columns gives an Arrow UDF with the same results, which is quicker.
        """
        from .spark.transform import PANDAS_UDF
        from .spark.udfs import make_udf

        return make_udf(self._planner, None, PANDAS_UDF, many)

    def register(self, spark: SparkSession, name: str, *, many: bool = False) -> None:
        """Make ``name(...)`` in SQL return the same struct as ``udf()``."""
        from .spark.transform import fastest_udf_binding
        from .spark.udfs import make_udf

        spark.udf.register(name, make_udf(self._planner, spark, fastest_udf_binding(), many))

    def predict(self, values: Any, *, many: bool = False, reply: str | Codec | None = None) -> pa.Table:
        """The result columns for a list, ndarray, Series or Arrow array, or a dict of them. Needs no Spark."""
        return local.predict(self._planner, values, many, reply)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a model folder that ``Scorer(path)`` opens, locally or on any filesystem that Spark reads."""
        save_folder(self._planner.as_package(needs_signature=True), os.fspath(path), overwrite, opener())

    def __repr__(self) -> str:
        return f"Scorer({', '.join(f'{name}={value!r}' for name, value in self._summary().items())})"

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left">{1}</{0}>'.format
        rows = (f"<tr>{cell('th', k)}{cell('td', html.escape(v))}</tr>" for k, v in self._summary().items())
        return f"<table><caption>Scorer</caption>{''.join(rows)}</table>"

    def _as_package(self) -> Package:
        return self._planner.as_package(needs_signature=False)

    @property
    def _is_isolated(self) -> bool:
        return self._planner.setup.settings.always_isolates

    @property
    def _has_an_engine(self) -> bool:
        settings = self._planner.setup.settings
        return settings.engine != "torch" or settings.precision is not None

    def _summary(self) -> dict[str, str]:
        known, settings = self._planner.describe(), self._planner.setup.settings
        return {
            "inputs": show_specs(known.inputs) if known.inputs else "learnt from the first rows",
            **({"binding": "; ".join(known.binding)} if known.binding else {}),
            "outputs": "not yet known" if known.prediction is None else show_type(known.prediction),
            "device": settings.device,
            "engine": known.engine,
            **({"timeout": f"{settings.timeout:g} s"} if settings.timeout else {}),
            **({"isolate": str(settings.isolate)} if settings.isolate != "auto" else {}),
            "version": known.version,
        }


def planner_of(scorer: Scorer) -> Planner:
    """For the layers above this one, and not for users."""
    return scorer._planner
