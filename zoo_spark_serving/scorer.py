"""The public front. Spark is imported only by the methods that use it."""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias

import pyarrow as pa

from .core.errors import ConfigError
from .core.tracebacks import with_short_tracebacks
from .models.options import Model
from .codecs.base import Codec
from .composition.kind import ALL_KINDS
from .core.columns.writing import show_type
from .core.tensors import Limits, TensorSpec, show_specs
from .models.base import Package
from .models.opening import Opener, with_steps
from .models.reasons import Explained
from .models.saved import save_folder
from .planning import local, stored
from .planning.planner import Planner
from .planning.versions import overrides_among
from .scoring.plan import Settings
from .spark.surroundings import surroundings

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame, SparkSession

    from .reports.run import Report

    Input: TypeAlias = str | Column | Sequence[str | Column] | Mapping[str, str | Column]


P = ParamSpec("P")


def _pointing_to_model(init: Callable[P, None]) -> Callable[P, None]:
    """Users often give a Scorer an option of ``zs.Model``, and Python's own error would not say where it belongs."""

    @functools.wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        if options := [each.name for each in fields(Model)[1:] if each.name in kwargs]:
            given = ", ".join(f"{name}=..." for name in options)
            raise ConfigError(f"options about the model go on zs.Model: zs.Scorer(zs.Model(model, {given}))")
        init(*args, **kwargs)

    return checked


class Scorer:
    """Runs a model over DataFrames, streams and local values.

    Each row gets a ``prediction``, an ``error`` and a ``model_version``. A bad row gets a null prediction and
    an error, and costs no other row.

    >>> scorer = Scorer(lambda x: x.sum(axis=1))
    >>> scorer.predict([[1, 2], None])["prediction"].to_pylist()
    [3.0, None]

    Args:
        model: A fitted estimator, a torch module, a function over NumPy batches, a file or folder,
            ``"hf://owner/name"``, a composed model, or any of these in a ``zs.Model``, which
            takes options such as ``method="predict_proba"``.
        inputs: ``{name: zs.TensorSpec}`` for one instance. By default the model or the first rows say.
        example: One instance, as a row would hold it. Streams, UDFs and ``save`` need this or ``inputs``,
            unless the model declares what it takes.
        format: The wire format of a string or binary column, such as ``"seldon"`` or ``"text"``.
        preprocess: A function over a batch, or a list of them, to run before the model. ``zs.processing`` has
            some.
        postprocess: The same, for the model's output.
        batch_size: The most instances in one call. ``"auto"`` adapts to the model.
        device: ``"cpu"``, ``"cuda"``, ``"cuda:N"``, or ``"auto"`` for a GPU where there is one.
        engine: What runs a torch model: ``"torch"``, ``"onnx"``, ``"openvino"``, or ``"auto"`` to time them.
            By default a saved folder's own, ``"auto"`` with a ``tolerance``, and otherwise ``"torch"``.
        on_error: ``"record"``, or ``"fail"`` to stop at the first bad row.
        max_error_rate: Stop once more than this share of the rows has failed.
        precision: Force ``"int8"``, ``"bf16"`` or ``"fp16"``.
        tolerance: The relative error in the model's output that may be traded for speed. A classifier also
            keeps 95% of its labels on the rows that are judged.
        limits: A ``zs.Limits``, on the size of one row.
        allowed_root: Rows are paths, and may name files under this folder only.
        trust: Let a model file or folder run code and load pickles.
        timeout: The seconds that one row may take.
        isolate: ``True`` runs the model in a supervised process, where a crash costs one row. ``"auto"`` does
            so with a ``timeout``, on a GPU, and when Spark tries a task again.

    Raises:
        ConfigError: The model cannot be opened, or an argument is wrong.
    """

    @with_short_tracebacks
    @_pointing_to_model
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
        engine: str | None = None,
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
        name = engine or ("auto" if tolerance else "torch")
        settings = Settings(
            batch_size, str(device), name, precision, on_error, max_error_rate, limits, timeout, isolate, tolerance
        )  # fmt: skip
        opened = Opener(ALL_KINDS, trust).open(model)
        if (saved := opened.engine) and (engine, precision, tolerance) == (None, None, None):
            settings = replace(
                settings, engine=saved.engine, precision=saved.precision, tolerance=saved.tolerance
            )
        package = with_steps(opened, format, preprocess, postprocess)
        overrides = overrides_among(model, opened, format, preprocess, postprocess)
        self._planner = Planner(package, settings, inputs, example, allowed_root, overrides)
        self._planner.surroundings = surroundings

    @with_short_tracebacks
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
        """``df`` with the columns ``prediction``, ``error`` and ``model_version``.

        Args:
            df: A batch or streaming DataFrame.
            input: A column, a list of scalar columns that make one vector, or ``{model input: column}``.
                Leave it out where the model names its columns.
            output: Another name for ``prediction``. With ``"y"``, the others are ``y_error`` and
                ``y_model_version``.
            keep: The columns to carry along. Naming a few is faster than the default of all.
            many: A row may hold any number of instances, and its prediction has an entry for each.
            reply: Adds a column that answers each request in this format, or with ``"auto"`` in its own.
        """
        from .spark.transform import transform

        return transform(self._planner, df, input, output=output, keep=keep, many=many, reply=reply)

    @with_short_tracebacks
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
        """``transform(spark.read.parquet(path), ...)``, which also verifies the checksums of Parquet's pages.

        It refuses the folder of a Delta, Iceberg or Hudi table, whose files also hold deleted rows.

        Args:
            spark: The session.
            path: A Parquet file or folder.
            input, output, keep, many: As for ``transform``.
        """
        from .spark.table_folders import read_parquet
        from .spark.transform import transform

        df = read_parquet(spark, os.fspath(path))
        return transform(self._planner, df, input, output=output, keep=keep, many=many)

    @with_short_tracebacks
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
        delete_missing: bool = False,
        output: str = "prediction",
        keep: Sequence[str] | None = None,
        many: bool = False,
        reply: str | Codec | None = None,
        guard_formulas: bool = True,
        work_folder: str | os.PathLike[str] | None = None,
        baseline: DataFrame | Report | str | os.PathLike[str] | None = None,
        max_drift: float | Mapping[str, float] | None = None,
        progress: bool = True,
    ) -> Report:
        """Score a batch DataFrame into files or a table, and return a ``zs.Report``.

        Args:
            df, input, output, keep, many, reply: As for ``transform``.
            path: Where to write, on any filesystem that Spark reaches.
            table: A catalog table to write, in place of ``path``.
            format: The output's format, such as ``"parquet"`` or ``"delta"``.
            key: The column or columns that identify a row. The same call after a crash, or on the next night,
                then scores only the rows that are new, have changed or had failed. Without it, the output
                appears whole or not at all.
            partition_by: The output's partition columns.
            overwrite: Replace an earlier output, once the new one is whole.
            delete_missing: With a ``key``, remove from the output the keys that are not in ``df``.
            guard_formulas: In CSV, put a ``'`` before a text cell that a spreadsheet would run as a formula.
            work_folder: Where a keyed job keeps its unfinished work.
            baseline: What ``report.drift`` compares with: a DataFrame such as the training data, a report, or the
                JSON file that one was saved as. By default it is the output's last run.
            max_drift: Publish nothing if a column's PSI is above this, such as 0.25. A dict limits only the
                columns that it names.
            progress: Show a progress bar.

        Raises:
            BadRowsError: Every row failed, or more than ``max_error_rate`` allows, or a column is over
                ``max_drift``. Nothing is published.
        """
        from .batch.drift import DriftOptions
        from .batch.outputs.base import Target
        from .batch.rows import ResultColumns
        from .batch.run import column_names, run_dataframe

        path, work_folder = (os.path.expanduser(each) if each else None for each in (path, work_folder))
        columns = column_names(key, "key"), column_names(partition_by, "partition_by")
        target = Target(path, table, format, *columns, overwrite, guard_formulas, work_folder, delete_missing)
        results, drift = ResultColumns(output, many, reply), DriftOptions(baseline, max_drift)
        return run_dataframe(self._planner, df, input, keep, results, target, drift, progress)

    @with_short_tracebacks
    def udf(self, *, many: bool = False) -> Callable[..., Column]:
        """An iterator pandas UDF that returns ``struct<prediction, error, model_version>``.

        It takes one column, the scalar columns of a vector, or a column for each input in the order that
        ``repr(scorer)`` shows. From Spark 4.1 on, calling it gives an Arrow UDF with the same results, which
        is quicker.

        Args:
            many: As for ``transform``.
        """
        from .spark.udfs import PANDAS_UDF, make_udf

        return make_udf(self._planner, None, PANDAS_UDF, many)

    @with_short_tracebacks
    def register(self, spark: SparkSession, name: str, *, many: bool = False) -> None:
        """Make a SQL function that returns the same struct as ``udf()``.

        Args:
            spark: The session.
            name: The function's name, as in ``SELECT name(features).prediction FROM ...``.
            many: As for ``transform``.
        """
        from .spark.udfs import fastest_udf_binding, make_udf

        spark.udf.register(name, make_udf(self._planner, spark, fastest_udf_binding(), many))

    @with_short_tracebacks
    def predict(self, values: Any, *, many: bool = False, reply: str | Codec | None = None) -> pa.Table:
        """The result columns as a ``pyarrow.Table``, computed in this process. Needs no Spark or Java.

        Args:
            values: The rows: a list, ndarray, Series or Arrow array, or a dict or table of columns.
            many, reply: As for ``transform``.
        """
        return local.predict(self._planner, values, many, reply)

    @with_short_tracebacks
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model, its signature, its steps and its engine as a folder that ``Scorer(path)`` opens.

        It warns if it has to pickle Python code, since such a folder needs ``trust=True``. It refuses to
        store what is plainly a secret, such as an API key; keep that in a ``zs.Secret``.

        Args:
            path: A local path, or a URI on any filesystem that Spark reads.
            overwrite: Replace a saved model that is there.
        """
        package = replace(
            self._planner.as_package(needs_signature=True), engine=self._planner.engine_to_save()
        )
        save_folder(package, os.fspath(path), overwrite, Opener(ALL_KINDS))

    def __getstate__(self) -> stored.State:
        return stored.state_of(self._planner) | {"attributes": self._attributes()}

    def __setstate__(self, state: stored.State) -> None:
        self._unpickled = stored.in_todays_format(state)
        vars(self).update(self._unpickled["attributes"])

    def _attributes(self) -> dict[str, Any]:
        """The attributes that a subclass or the user has added."""
        return {name: part for name, part in vars(self).items() if name not in ("_planner", "_unpickled")}

    @functools.cached_property
    def _planner(self) -> Planner:
        """Builds an unpickled Scorer's planner at its first use, when the rest of the pickle has been read."""
        planner = stored.planner_from(self._unpickled)
        planner.surroundings = surroundings
        return planner

    def _version_parts(self) -> stored.State:
        """The state that goes into the version of a function that holds this Scorer. Scoring does not change it."""
        return stored.arguments_of(self._planner) | {"attributes": self._attributes()}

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
        return settings.engine != "torch" or bool(settings.precision or settings.tolerance)

    def _summary(self) -> dict[str, str]:
        known, settings = self._planner.describe(), self._planner.setup.settings
        recipe = self._planner.setup.package.recipe
        return {
            "inputs": show_specs(known.inputs) if known.inputs else "learnt from the first rows",
            **({"binding": "; ".join(known.binding)} if known.binding else {}),
            "outputs": "not yet known" if known.prediction is None else show_type(known.prediction),
            **({"reasons": recipe.summary} if isinstance(recipe, Explained) else {}),
            "device": settings.device,
            "engine": known.engine,
            **({"timeout": f"{settings.timeout:g} s"} if settings.timeout else {}),
            **({"isolate": str(settings.isolate)} if settings.isolate != "auto" else {}),
            "version": known.version,
        }


def planner_of(scorer: Scorer) -> Planner:
    """The Scorer's planner. This accessor is for the package's higher layers, and not for users."""
    return scorer._planner
