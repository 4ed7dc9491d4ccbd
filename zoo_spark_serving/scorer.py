"""The public front. Spark is imported only by the methods that use it."""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from .codecs.base import Codec
from .composition.kind import ALL_KINDS
from .core.columns.writing import show_type
from .core.tensors import Limits, TensorSpec, show_specs
from .core.tracebacks import public_call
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
        inputs: ``{name: zs.TensorSpec}`` for one instance, which is one row's inputs without a batch axis.
        example: One instance, as a row would hold it. Streams, UDFs and ``save`` need this or ``inputs``,
            unless the model declares what it takes.
        format: The wire format of a string or binary column, such as ``"seldon"`` or ``"text"``.
        preprocess: A function over a batch, or a list of them, to run before the model. ``zs.processing`` has
            some.
        postprocess: The same, for the model's output.
        batch_size: The most instances in one call. ``"auto"`` adapts to the model.
        device: ``"cpu"``, ``"cuda"``, ``"cuda:N"``, or ``"auto"`` for a GPU where there is one. If the model fails
            on the GPU, ``"auto"`` warns and uses the CPU, and ``"cuda"`` fails the job.
        engine: What runs a torch model: ``"torch"``, ``"onnx"``, ``"openvino"``, or ``"auto"`` to time them.
            By default a saved folder's own, ``"auto"`` with a ``tolerance``, and otherwise ``"torch"``.
        on_error: ``"record"``, or ``"fail"`` to stop at the first bad row.
        max_error_rate: Stop once more than this share of the rows has failed. ``run`` and ``serve`` judge the whole
            job. In the other calls, each worker judges its own rows.
        precision: Force ``"int8"``, ``"bf16"`` or ``"fp16"``. The measured deviation is logged as a warning.
        tolerance: The relative error that may be traded for speed: the L2 norm of a row's difference from float32,
            over the norm of its float32 output, before ``postprocess``. Integer outputs must be equal, and a
            classifier also keeps 95% of its labels on the rows that are judged.
        limits: A ``zs.Limits``, on the size of one row.
        allowed_root: Rows are paths, and may name files under this folder only, which may be a URI that
            ``pyarrow.fs`` opens. A path that leaves it, by ``..`` or by a local link, is that row's error.
        trust: Let a model file or folder run code and load pickles.
        timeout: The seconds that one row may take. Loading the model and waiting out an outage do not count.
        isolate: ``True`` runs the model in a supervised process, where a crash costs one row. ``"auto"`` does
            so with a ``timeout``, on a GPU, and when Spark tries a task again.

    Raises:
        ConfigError: The model cannot be opened, or an argument is wrong.

    The signature:
        The driver fixes the inputs' types and shapes before any row is scored. It takes them from ``inputs``, or
        else from the model's file or steps, or else from ``example``, or else from the job's first rows. If it
        fixes an axis that should be free, pass ``inputs``. ``repr(scorer)`` shows what it chose.

        Numbers are cast to the model's dtype. A row is refused if the cast would change an integer or make a finite
        number infinite. Integers keep their own dtype if the model takes it, and overflow as they do in NumPy or
        torch. NaN is a number, and reaches the model. Only a table model takes a null.

    Names:
        Tensors meet the model's parameters by name, ignoring case. A model with one parameter gets several inputs
        as a dict. Names that the model does not know are refused, unless something gives their order: the columns
        that it was fitted on, ``example``, your own list of columns, or a protocol that goes by order. So give a
        stream an ``example`` with the names that its messages use.

    Checks:
        The driver compares its copy of the model with your own object. It also checks that a row gets the same
        answer alone and in a batch. Each worker must reproduce some of the driver's answers, and scores a few rows
        again now and then. The checks call the model some dozens of times. They look at samples, so they can miss a
        rare fault.

    What travels:
        A torch module, a Keras model or an estimator is copied when the Scorer is made, so later training does not
        reach it. A function is sent as it is when each job starts. Classes and functions from a notebook, or from
        your own modules, travel with the model. A worker loads the model once for each Scorer, and uses as many
        threads as its task has CPUs. It takes over the driver's settings of NumPy, pandas, torch, scikit-learn and
        ``decimal`` that can change an answer.

    The model's version:
        A model from a registry, a hub or a saved folder has the version that it came with, plus a digest if the
        Scorer adds something that changes answers. Any other model's version is a digest of its weights, code,
        steps and options. Comments, secrets and limits such as ``timeout`` do not count. Another version of Python
        or of the model's library may change the digest. It cannot see the files, services and installed packages
        that your code reads.
    """

    @public_call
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

    @public_call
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

        Input columns:
            A column is a name, a nested field such as ``request.features``, or an expression. It may hold:

            - numbers, booleans or decimals, or arrays of them to any depth. A flat array also fills a declared
              shape;
            - ML vectors, dense or sparse;
            - strings or bytes, which are texts, images, or requests in a wire format;
            - structs, whose fields are the model's named inputs, or images of Spark's ``image`` source.

        Result columns:
            - ``prediction`` is a scalar or nested arrays. A dict or a pandas DataFrame becomes a struct, and so
              does a tuple, with the fields ``0``, ``1`` and so on. Its last bits can differ with the batch, as they
              do in torch.
            - ``error`` is null, or ``struct<stage, message>``.
            - ``model_version`` is a name or a digest.
            - ``usage``, ``reasons``, ``shadow`` and ``reply`` are added by the models and options that give them.

        On Spark:
            Spark pushes no filter or limit below the scoring, so filter first. Two actions on the result score it
            twice, unless it is cached. After ``keep``, write ``"id"`` in place of ``df.id``. To know each row's
            file, add ``input_file_name()`` as a column before scoring.
        """
        from .spark.transform import transform

        return transform(self._planner, df, input, output=output, keep=keep, many=many, reply=reply)

    @public_call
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

        To read files whose checksums are wrong, set ``spark.hadoop.parquet.page.verify-checksum.enabled=false``.
        """
        from .spark.table_folders import read_parquet
        from .spark.transform import transform

        df = read_parquet(spark, os.fspath(path))
        return transform(self._planner, df, input, output=output, keep=keep, many=many)

    @public_call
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
            partition_by: The output's partition columns, which cannot be timestamps. Later runs keep them.
            overwrite: Replace an earlier output, once the new one is whole.
            delete_missing: With a ``key``, remove from the output the keys that are not in ``df``.
            guard_formulas: In CSV, put a ``'`` before a text cell that a spreadsheet would run as a formula.
            work_folder: Where unfinished work is kept, in place of a hidden folder beside the output. The driver and
                the executors must share it, and for files it must be on the output's own mount or bucket.
            baseline: What ``report.drift`` compares with: a DataFrame such as the training data, a report, or the
                JSON file that one was saved as. By default it is the output's last run.
            max_drift: Publish nothing if a column's PSI is above this, such as 0.25. A dict limits only the
                columns that it names.
            progress: Show a progress bar.

        Raises:
            BadRowsError: Every row failed, or more than ``max_error_rate`` allows, or a column is over
                ``max_drift``. Nothing is published.

        Outputs:
            - Parquet files, Parquet tables of Spark's own catalog, Delta Lake and Iceberg take a ``key``. The
              session must have Delta's or Iceberg's jars and settings. Small files are joined as they gather, and
              those two formats keep the old files until you run ``VACUUM`` or ``expire_snapshots``.
            - Any other table takes no key. Its overwrite is Spark's own, which a crash can leave half done.
            - JSON Lines and CSV take no key. A name such as ``scored.csv``, ``scored.tsv`` or ``scored.jsonl``
              gives one file, and any other name gives a folder. Binary values are written as base64. In CSV, arrays
              and structs are JSON.

            An output that the job also reads is refused. A folder is replaced only if it holds nothing but part
            files and their markers. One run at a time holds an output. After a run was killed on another machine,
            the next one waits about a minute for its claim to lapse.

        Keys:
            A null or repeated key is refused before anything is scored. The output gains the column ``input_hash``,
            which covers the model's input columns with their types and order, and under ``allowed_root`` the files'
            contents. A row that differs only in kept columns is updated and keeps its answer. The input may gain
            columns, but one that goes or changes its type needs ``overwrite=True`` once. The input is read several
            times, so cache one that is costly to compute. A composed model writes ``VERSION/member`` as its
            version.

            Without a key, an empty input is an error. With one, it is an error only if the output would be emptied.

        The error rate:
            With a key, new rows are judged among tonight's rows, and changed rows among all rows. A row that had
            failed before and has not changed does not count. A hopeless job is stopped early.

        Drift:
            A run profiles its decoded inputs and its predictions. Numbers and dates get quantiles, categories get
            their commonest values, and a text gets its length. Short vectors and structs are measured part by part.
            A long vector is measured by its norm and a few directions, so a change in one position can pass. An
            image is measured by its size and mean. Nulls and new categories count too. A job with a key profiles
            its whole input.

            The profile is stored with the output, as ``_profile.json`` in a folder, or as a hidden file beside any
            other. It holds no row, but it has the quantiles, extremes and common categories of all the model's
            inputs. Set ``spark.zoo_spark_serving.profile=false`` to turn profiles off. Under Spark Connect none is
            stored.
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

    @public_call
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

    @public_call
    def register(self, spark: SparkSession, name: str, *, many: bool = False) -> None:
        """Make a SQL function that returns the same struct as ``udf()``.

        Args:
            spark: The session.
            name: The function's name, as in ``SELECT name(features).prediction FROM ...``.
            many: As for ``transform``.

        A SQL function cannot see its arguments' names, so call a table model as ``name(struct(*))``. Before Spark
        4.1, SQL passes through pandas. It then refuses NaN as it does null, and may refuse an integer above 2^53.
        To read ML vectors straight from Parquet on Spark 4.3, set
        ``spark.sql.execution.arrow.pythonUDF.columnarInput.enabled=false``.
        """
        from .spark.udfs import fastest_udf_binding, make_udf

        spark.udf.register(name, make_udf(self._planner, spark, fastest_udf_binding(), many))

    @public_call
    def predict(self, values: Any, *, many: bool = False, reply: str | Codec | None = None) -> pa.Table:
        """The result columns as a ``pyarrow.Table``, computed in this process. Needs no Spark or Java.

        Args:
            values: The rows: a list, ndarray, Series or Arrow array, or a dict or table of columns.
            many, reply: As for ``transform``.
        """
        return local.predict(self._planner, values, many, reply)

    @public_call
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
