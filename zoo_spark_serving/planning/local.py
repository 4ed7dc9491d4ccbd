"""``Scorer.predict``: scoring in this process, without Spark.

The user's values are turned into the columns that Spark would have sent. The columns are then scored as
on a worker.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..codecs.base import Codec
from ..core.columns.frames import is_frame
from ..core.columns.reading import in_one_piece, is_number
from ..core.columns.table import NOT_FOR_ARROW, Table, TableSpec, column_of
from ..core.columns.writing import nest
from ..core.errors import ConfigError, hiding_secrets
from ..devices.placement import device_for, place
from ..models.base import Placement
from ..models.costly.network import LOOPBACK, listen
from ..models.costly.store import AnswerStore
from ..reading.base import Column, InputColumns, type_of
from ..reading.tables import table_source
from ..sandbox.launch import Executor
from ..scoring.observers import ErrorPolicy
from ..scoring.pipeline import Pipeline
from ..scoring.shipped import ShippedModel, load_on_gpu
from ..scoring.supervisor import SupervisedJob, Supervisor, SupervisorState
from ..storage.local_folders import ScratchFolder
from .first_rows import Cost, FirstRows, spread
from .job import Job, Setup
from .planner import Planner

_UNNAMED = "the values"


@hiding_secrets()
def predict(planner: Planner, values: Any, many: bool, reply: str | Codec | None) -> pa.Table:
    placement = place(device_for(planner.setup.package.recipe, planner.setup.settings.device))
    source, columns = _columns_of(values, planner.setup)
    inputs = columns[: len(source.columns)]
    rows = FirstRows(lambda count: spread(inputs, count, source.for_table), lambda: Cost.NOTHING)
    job = planner.plan(source, rows, list(map(type_of, inputs)), many=many, reply=reply)
    with _with_account(job, placement) as job:
        pipeline = _supervisor(planner, job, placement) or _in_this_process(job, placement)
        scored = ErrorPolicy(job.plan.settings, sees_whole_input=True)(pipeline.score([columns]))
        schema = job.plan.schema
        batches = [pa.RecordBatch.from_pydict(each.results, schema) for each in scored]
    return pa.Table.from_batches(batches, schema)


@contextlib.contextmanager
def _with_account(job: Job, placement: Placement) -> Iterator[Job]:
    """Gives a costly model's job a store for its answers, which lasts as long as the block."""
    if (account := job.plan.account) is None:
        yield job
        return
    with contextlib.ExitStack() as stack:
        if job.plan.settings.isolates(
            on_gpu=placement.device != "cpu"
        ):  # Both must outlast the supervised process.
            stack.callback((folder := ScratchFolder()).remove)
            account = replace(
                account, store=str(folder.path / "answers"), ledger=listen(LOOPBACK, LOOPBACK, 0)
            )
        else:
            account = replace(account, store=stack.enter_context(contextlib.closing(AnswerStore(":memory:"))))
        with account.as_a_task():
            yield replace(job, plan=replace(job.plan, account=account))


def _in_this_process(job: Job, placement: Placement) -> Pipeline:
    if placement.device == "cpu":
        model = job.load(placement)
    else:
        model = load_on_gpu(job.load, placement, job.plan, job.steps, job.sample)
    return Pipeline(job.plan, job.steps, model, placement, sample=lambda: job.sample)


def _supervisor(planner: Planner, job: Job, placement: Placement) -> Supervisor | None:
    """Returns a ``Supervisor`` if the settings or the device call for a supervised process, and otherwise None."""
    settings = job.plan.settings
    if not settings.isolates(on_gpu=placement.device != "cpu"):
        return None
    try:
        shipped = ShippedModel.pack(
            job.recipe, job.pickled(), job.steps, job.sample, reference=job.reference()
        )
    except ConfigError:  # The model cannot be pickled, which predict needs only if isolation was asked for.
        if settings.always_isolates:
            raise
        return None
    supervised = SupervisedJob(job.plan, shipped, placement, planner.surroundings(), Executor.here())
    return Supervisor(supervised, planner.pool, SupervisorState.start(job.plan))


def _columns_of(values: Any, setup: Setup) -> tuple[InputColumns, list[Column]]:
    """How the values feed the model, and their columns: first the inputs, then the routing keys."""
    if hasattr(values, "isStreaming"):
        raise ConfigError(
            "predict takes rows that are in memory, got a Spark DataFrame; use scorer.transform(df)"
        )
    keys = setup.info.key_columns
    is_table, read = hasattr(values, "columns"), _column if setup.table is None else _table_column
    if not is_table and not isinstance(values, Mapping):
        values, is_table, read = {_UNNAMED: values}, True, _column
    names = list(getattr(values, "column_names", values))
    if len(set(map(str, names))) < len(names):
        raise ConfigError(f"expected columns with different names, got {names}")
    if setup.table is not None and is_frame(values) and (as_it_is := _users_frame(values, setup)):
        return as_it_is
    columns = {str(name): read(values[name]) for name in names}
    if len({len(column) for column in columns.values()}) != 1:
        lengths = {name: len(column) for name, column in columns.items()}
        raise ConfigError(f"expected one or more columns of the same length, got {lengths}")
    if missing := [key for key in keys if key not in columns]:
        raise ConfigError(
            f"this model routes on {missing}; pass a dict or table with the input and those columns"
        )
    own = setup.table.names if setup.table else ()  # A key may be one of a table's columns too.
    inputs = {name: column for name, column in columns.items() if name not in keys or name in own}
    source = _source_of(inputs, is_table, setup)
    inputs = {name: inputs[name] for name in source.columns}
    source.check_types(list(map(type_of, inputs.values())))
    key_columns = (pa.array(columns[key]) if isinstance(columns[key], list) else columns[key] for key in keys)
    return source, [*inputs.values(), *key_columns]


def _users_frame(frame: Any, setup: Setup) -> tuple[InputColumns, list[Column]] | None:
    """Passes a DataFrame's own columns to a table model, since going through Arrow would change their dtypes."""
    series, keys = {str(name): column for name, column in frame.items()}, setup.info.key_columns
    assert setup.table is not None
    names = tuple(name for name in series if name not in keys or name in setup.table.names)
    if not names or not series.keys() >= set(keys):
        return None
    if (source := _source_of_table(names, setup.table)).kind == "column":
        return None
    table = Table({name: series[name] for name in source.columns})
    whole = InputColumns("column", ("the frame",), is_list=source.is_list, for_table=True)
    return whole, [table, *(column_of(series[key]) for key in keys)]


def _source_of_table(names: tuple[str, ...], table: TableSpec) -> InputColumns:
    """Decides how these columns feed a table model. A lone column that the model does not know holds whole rows."""
    if names == (_UNNAMED,) or (len(names) == 1 and table.columns and not table.find(names)):
        return table_source(names[0], table, names)
    return table_source(list(names) if table.by_position else None, table, names)


def _source_of(inputs: dict[str, Column], is_table: bool, setup: Setup) -> InputColumns:
    names = tuple(inputs)
    if setup.table is not None:
        return _source_of_table(names, setup.table)
    if len(names) == 1:
        return InputColumns("column", names)
    expected = setup.declared_inputs or setup.info.input_names
    all_scalars = all(not isinstance(column, list) and is_number(column.type) for column in inputs.values())
    if is_table and all_scalars and not set(names) & set(expected) and len(expected) != len(names):
        return InputColumns("features", names)
    return InputColumns("named", names, names)


def _table_column(values: Any) -> Column:
    """Converts the values to one column for a table model. NaN counts as a missing value."""
    if isinstance(values, pa.Array | pa.ChunkedArray) or getattr(values, "ndim", 1) > 1:
        return _column(values)
    if isinstance(values, list | tuple) and not {dict}.isdisjoint(map(type, values)):
        return list(values)  # Arrow would give each dict the keys of them all.
    is_sequence = hasattr(values, "dtype") or isinstance(values, list | tuple)
    try:
        return column_of(values) if is_sequence else _column(values)
    except NOT_FOR_ARROW:
        return list(values)  # row by row, so that only the odd ones fail


def _column(values: Any) -> Column:
    """Converts the values to one column for a model of tensors. NaN counts as a number, not as a missing value."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return in_one_piece(values)
    if hasattr(values, "detach"):  # a torch tensor
        values = values.detach().cpu().numpy()
    if hasattr(values, "iloc"):  # a Series, where NaN is a number unless its dtype has a mark for missing
        values = values.to_numpy() if isinstance(values.dtype, np.dtype) else pa.array(values)
        return _column(values)
    if np.ma.is_masked(values) and values.ndim:
        return list(values)  # row by row, so that only those with a masked element fail
    if isinstance(values, np.ndarray) and values.ndim and values.dtype.kind in "biuf":
        return nest(pa.array(np.asarray(values, values.dtype.newbyteorder("=")).ravel()), values.shape)
    is_sequence = isinstance(values, Sequence | np.ndarray) and not isinstance(values, str | bytes)
    if not is_sequence or getattr(values, "ndim", 1) == 0:
        raise ConfigError(
            f"predict takes a list, ndarray, Series or Arrow array with one entry per row, got "
            f"{type(values).__name__}; wrap a single row in a list"
        )
    return _as_arrow_if_payloads(list(values))


def _as_arrow_if_payloads(values: list[Any]) -> Column:
    """Returns an Arrow array if the values are all strings or all bytes, since Spark sends payloads that way.

    Other values stay a list. A list is read row by row, so that no row can spoil another.
    """
    types = set(map(type, values)) - {type(None)}
    try:
        if types == {str}:
            return pa.array(values, pa.large_string())
        return pa.array(values, pa.large_binary()) if types == {bytes} else values
    except (UnicodeError, pa.ArrowException):
        return values
