"""Binding a job's columns to a model that takes a table, and fixing the name and type of each column.

A column's type is the one that the model was fitted on, if the model says. Otherwise it is what the example, the
job's schema or its first payloads show. ``converting.py`` and ``nulls.py`` then find the dtypes that the model needs.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import pyarrow as pa

from ... import codecs
from ...checks.probes import made_up_table
from ...codecs.base import Cells, Codec, DecodeOptions
from ...core.columns.frames import FLOATS_INSIDE
from ...core.columns.reading import is_binary, is_number, is_text
from ...core.columns.table import (
    NOT_FOR_ARROW,
    NUMBER,
    TABLE,
    ColumnSpec,
    Table,
    TableSpec,
    column_of,
    holds_null,
    integer_parts,
)
from ...core.errors import ConfigError, DecodeError, InputError
from ...core.tensors import Limits
from ...models.blame import suppress_refusals
from ...reading.base import ONE_COLUMN, Column, Failures, InputColumns
from ...reading.records import RecordReader, TableRow
from ...reading.tables import TableExtractor, check_types, named_columns, values_of
from ..first_rows import FEW, Cost, JobInput, NameOrders
from ..search import TestedSignature, no_signature
from ..signature import SignatureFinder
from .converting import affordable_rows, with_conversions
from .nulls import NullTrials

_RECORDS_SEEN = 1024
"""A column's type is the commonest among this many values from payloads."""
_ENOUGH_ROWS = 256
"""Once the model has been tried on this many rows, later jobs fetch rows only if those may decide a dtype."""


class _Tried(NamedTuple):
    """A signature, the number of job rows that it was found from, and the columns in which those rows had a null."""

    tested: TestedSignature
    rows: int
    with_nulls: list[str]


class TableSignatureFinder(SignatureFinder):
    def __init__(self, table: TableSpec, *others: Any) -> None:
        self._table = table
        super().__init__(*others)
        self.is_fixed = bool(table.columns) or self.example is not None

    @property
    def names(self) -> NameOrders:
        """A table's names are the model's own, so there is no order to learn."""
        return self._names

    @property
    def declared_inputs(self) -> dict[str, TableSpec]:
        return {TABLE: self._table}

    def shown_by_example(self, given: JobInput) -> list[Any]:
        known = [(each.name, each.seen) for each in self._table.columns]
        shown = [(each.name, each.seen) for each in self._with_example(given).columns if each.type is None]
        return [(name, str(type)) for name, type in shown if (name, type) not in known]

    def bind(self, given: JobInput) -> JobInput:
        """For a model that takes any columns, decides whether a lone column is its one column or holds requests."""
        source = replace(given.source, for_table=True)
        is_lone = self._table.is_open and source.kind == "column" and given.types
        if is_lone and (
            source.columns == tuple(self._table.names) or (not self.is_fixed and _holds_cells(given))
        ):
            source = replace(source, kind="features")
        return replace(given, source=source, names=self.names)

    def signature_for(self, given: JobInput) -> TestedSignature:
        tested = None if given.types else self._earlier(given)  # for a UDF, a stream or a model to save
        if tested is None or _untyped(cast(TableSpec, tested.signature.inputs[TABLE]), given):
            tested = self._from_job(given)
        return self._for_unseen_rows(tested, given) if given.types_come_later else tested

    def _for_unseen_rows(self, tested: TestedSignature, given: JobInput) -> TestedSignature:
        """Applies the rule of ``nulls.py`` again for a UDF or for events, whose rows the driver never sees.

        The types may have come from an earlier job or a saved folder, and so say nothing of these rows' nulls.
        A UDF may even be called with integers in a column that had doubles, so such columns are tried with integers.
        """
        run, spec = self.dry_run(), cast(TableSpec, tested.signature.inputs[TABLE])
        if not (run.calls_the_model and self.info.takes_missing):
            return tested
        rows, is_udf = tested.table or made_up_table(spec), not given.source.columns
        doubles = [each.name for each in spec.columns if is_udf and each.type is None and each.seen == NUMBER]
        with_integers = rows.replacing(dict.fromkeys(doubles, pa.array([1] * len(rows))))
        nulls = NullTrials(run, with_integers, self._shown(given), lambda name: None)
        converted = dict(nulls.settle_integers(spec).conversions).keys() - dict(spec.conversions).keys()
        settled = replace(nulls, table=rows).settle_others(
            spec.converting(converted & {*doubles}, FLOATS_INSIDE)
        )
        apart = [[each.nulls_go_apart for each in one.columns] for one in (spec, settled)]
        if settled.conversions == spec.conversions and apart[0] == apart[1]:
            return tested
        # The planner tells checked signatures apart by the identity of ``table``, so a changed signature gets a new
        # ``Table`` object.
        return replace(tested.with_signature(inputs={TABLE: settled}), table=rows[:])

    def _from_job(self, given: JobInput) -> TestedSignature:
        spec = self._with_later_columns(self._with_job(self._with_example(given), given))
        if not spec.columns:
            raise no_signature()
        if spec.is_for_a_prompt:
            return self._for_a_prompt(spec, given)
        tried: _Tried | None = self._memo.get(key := (spec, tuple(given.types), given.types_come_later))
        rows_decide = _rows_may_decide_a_dtype(spec)
        wants_rows = tried is None or tried.rows < _ENOUGH_ROWS or rows_decide
        rows = self._own_rows(spec, given, Cost.WORK if rows_decide else Cost.LITTLE) if wants_rows else None
        columns = rows.columns if rows else {}
        with_nulls = [name for name, cells in columns.items() if getattr(cells, "null_count", 0)]
        # The model is tried again if this job has far more rows, or nulls in other columns that may matter.
        if tried is None or (
            rows and (len(rows) > 4 * tried.rows or (rows_decide and with_nulls != tried.with_nulls))
        ):
            searched: list[str] = []

            def has_null(name: str) -> bool | None:
                searched.append(name)
                return self._has_null(name, spec, given)

            tested = self._try_model(spec, rows, given, has_null)
            tried = self._memo[key] = _Tried(tested, len(rows or ()), with_nulls)
            if searched:  # What holds for one job's rows does not hold for the next.
                del self._memo[key]
        self.latest = tried.tested
        return tried.tested

    def _for_a_prompt(self, spec: TableSpec, given: JobInput) -> TestedSignature:
        """A prompt takes any types, so there are no dtypes to find, and a model that may be slow is spared the trials.

        The result has no ``table``. The planner then checks the model on a few of the job's rows, as for any text.
        """
        if spec not in self._memo:
            search, specs = self.search(given), {TABLE: spec}
            if self.example is not None:
                tested, tried_on = search.on_rows(specs, ONE_COLUMN, [[self.example]]), "example="
            else:
                tested = search.on_made_up(specs) or search.on_job(specs, given)
                tried_on = "the first rows" if given.rows else "the made-up rows"
            if tested is None:
                raise search.failure(tried_on)
            self._memo[spec] = self._keep(tested)
        return self._memo[spec]

    def _with_example(self, given: JobInput) -> TableSpec:
        """The model's table, with the types and values that the example shows."""
        if self.example is None:
            return self._table
        try:
            records = RecordReader(self._table, given.codec, self._limits, 1).read(self.example)[1]
            return _having_seen(self._table, records, keep_values=True)
        except (DecodeError, InputError) as error:
            raise ConfigError(f"example= must be one row, such as a dict of its columns: {error}") from None

    def _with_job(self, spec: TableSpec, given: JobInput) -> TableSpec:
        """Adds the types that the job's columns have, or that its first payloads show."""
        if not given.types:
            return spec
        source, types = given.source, list(given.types)
        if source.kind == "column" and pa.types.is_struct(types[0]):
            types = [field.type for field in types[0]]
        any_columns = TableSpec(is_open=True) if spec.is_open else spec
        if (found := named_columns(source, any_columns, given.types)) is not None:
            seen = {name: _as_the_model_gets_it(types[position], source) for name, position in found.items()}
            check_types(spec, seen)
            return spec.having_seen(seen | _types_of_mixed_columns(found, seen, given), {})
        is_known = spec.columns and not any(each.is_untyped for each in spec.columns)
        if is_known or given.rows is None:
            return spec
        return _having_seen(spec, _records_in(given.rows.sample()[0], spec, given, self._limits))

    def _with_later_columns(self, spec: TableSpec) -> TableSpec:
        """Adds what a later step of a Pipeline knows: the columns' names, and categories to make up a row from."""
        if (later := self.info.later_columns) is None or self.preprocess:
            return spec
        if not spec.columns:
            return spec if later.is_open else spec.with_columns(later.columns)
        examples = {each.name: each.example for each in later.columns}
        return spec.with_columns(
            replace(each, example=examples.get(each.name))
            if each.example is None and is_text(each.likely_type)
            else each
            for each in spec.columns
        )

    def _own_rows(self, spec: TableSpec, given: JobInput, worth: Cost) -> Table | None:
        """The job's first rows, if they are needed for the signature or cost no more than they are ``worth``."""
        with suppress_refusals():  # A DataFrame that cannot be read will say so when it runs.
            if given.rows and (not self.is_fixed or given.rows.cost() <= worth):
                are_small = all(is_number(type) or pa.types.is_temporal(type) for type in given.types)
                return self._extracted(spec, given.source, given.rows.many(are_small), given.codec)
        return None

    def _extracted(
        self, spec: TableSpec, source: InputColumns, columns: Sequence[Column], codec: Codec | None
    ) -> Table | None:
        """The largest group of rows that share their types."""
        extractor = TableExtractor(source, spec, codec, self._limits, many=True, most=FEW)
        block = max(extractor.extract(columns[: len(source.columns)], Failures()), key=len, default=None)
        return cast(Table, block.tensors[TABLE]) if block else None

    def _has_null(self, name: str, spec: TableSpec, given: JobInput) -> bool | None:
        """Whether any of the job's rows has a null in the column, or inside it. None if they cannot be searched."""
        if not (given.types or given.types_come_later):
            return False  # There is no job. The signature is only to be shown or saved.
        if not given.rows or given.rows.cost() > Cost.WORK:
            return None
        source, found = given.source, named_columns(given.source, spec, given.types) or {}
        is_field = source.kind == "column" and pa.types.is_struct(given.types[0])
        is_flat = not pa.types.is_nested(spec.columns[spec.names.index(name)].likely_type)
        if name in found and is_flat and given.rows.cost() > Cost.NOTHING:
            return given.rows.has_null(found[name], is_field)
        # Spark cannot search payloads or nested values for us, so we need all the rows here.
        if (columns := given.rows.everything()) is None:
            return None
        extractor = TableExtractor(source, spec, given.codec, self._limits, many=True, most=None)
        tables = (cast(Table, block.tensors[TABLE]) for block in extractor.extract(columns, Failures()))
        return any(holds_null(table.columns[name]).any() for table in tables)

    def _shown(self, given: JobInput) -> dict[str, pa.DataType]:
        """The types of the columns that have a value in the user's example.

        A saved folder keeps the example's values. It also keeps the types of its last job, which prove nothing.
        """
        models_own = (self.info.table, self.info.later_columns)
        own = [(each.name, each.example) for spec in models_own if spec for each in spec.columns]
        return {
            each.name: each.seen
            for each in self._with_example(given).columns
            if each.seen is not None
            and (
                self.example is not None
                or (each.example is not None and (each.name, each.example) not in own)
            )
        }

    def _try_model(
        self, spec: TableSpec, rows: Table | None, given: JobInput, has_null: Callable[[str], bool | None]
    ) -> TestedSignature:
        """Finds the dtypes that the model needs, and then a row on which it runs."""
        search = self.search(given)
        if rows is None and self.example is not None and not given.types:
            rows = self._extracted(spec, ONE_COLUMN, [[self.example]], given.codec)
        rows = rows or _made_up_with_integers(spec)
        if search.run.calls_the_model:
            rows = affordable_rows(search.run, spec, rows)
            nulls = NullTrials(search.run, rows, self._shown(given), has_null, _untyped(spec, given))
            spec = nulls.settle_others(with_conversions(search.run, nulls.settle_integers(spec), rows))
        specs = {TABLE: spec}
        if self.example is not None and (not spec.is_open or not given.types):
            if (tested := search.on_rows(specs, ONE_COLUMN, [[self.example]])) is None:
                raise search.failure("example=")
        elif spec.is_open:  # A function's answer for a made-up row may be of another type than its real ones.
            tested = search.on_job(specs, given) or search.on_made_up(specs)
        else:
            tested = search.on_made_up(specs) or search.on_job(specs, given)
        if tested is None:
            raise search.failure("the first rows" if given.rows else "the made-up rows")
        return replace(tested, table=rows)


def _untyped(spec: TableSpec, given: JobInput) -> list[str]:
    """The columns whose types only the workers will see."""
    return [each.name for each in spec.columns if given.types_come_later and each.is_untyped]


def _made_up_with_integers(spec: TableSpec) -> Table:
    """A made-up row with an integer in each column that may hold any number, as JSON could have it."""

    def may_be_whole(column: ColumnSpec) -> bool:
        is_text = isinstance(column.example, str) and not column.example.replace(".", "", 1).isdigit()
        return column.is_untyped and not is_text

    integers = {each.name: pa.array([1]) for each in spec.columns if may_be_whole(each)}
    return made_up_table(spec).replacing(integers)


def _rows_may_decide_a_dtype(spec: TableSpec) -> bool:
    """Whether an uncast column has a dtype that changes with a null, or holds dates, which pandas has in two ways."""
    types = (each.seen for each in spec.columns if each.type is None and each.seen is not None)
    return any(integer_parts(each) or pa.types.is_boolean(each) or pa.types.is_date(each) for each in types)


def _holds_cells(given: JobInput) -> bool:
    """Whether the job's one column holds plain values, and not requests."""
    if given.codec or pa.types.is_null(given.types[0]) or pa.types.is_struct(given.types[0]):
        return False
    if not (is_text(given.types[0]) or is_binary(given.types[0])):
        return True
    values = [value for value in values_of(given.rows.sample()[0]) if value] if given.rows else []
    return 2 * sum(map(_is_a_request, values)) < len(values)


def _is_a_request(value: bytes) -> bool:
    if value.lstrip().startswith(b"{"):
        return True
    with contextlib.suppress(DecodeError, InputError):
        codec, _ = codecs.read(value, None, DecodeOptions(cells=Cells.AS_THEY_ARE))
        return codec.name.endswith(("protobuf", "arrow"))
    return False


def _as_the_model_gets_it(type: pa.DataType, source: InputColumns) -> pa.DataType:
    return pa.timestamp(type.unit) if source.local_times and pa.types.is_timestamp(type) else type


def _types_of_mixed_columns(
    found: dict[str, int], types: dict[str, pa.DataType], given: JobInput
) -> dict[str, pa.DataType]:
    """Returns the commonest type in each column that has no Arrow type because its Python values are mixed."""
    mixed = [name for name, type in types.items() if pa.types.is_null(type) and given.source.kind != "column"]
    columns = given.rows.sample() if mixed and given.rows else None
    return {name: _commonest_type(values_of(columns[found[name]])) for name in mixed} if columns else {}


def _records_in(column: Column, spec: TableSpec, given: JobInput, limits: Limits) -> list[TableRow]:
    reader, records = RecordReader(spec, given.codec, limits, _RECORDS_SEEN), []
    for value in values_of(column):
        with contextlib.suppress(DecodeError, InputError):
            records += reader.read(value)[1][:_RECORDS_SEEN]
    return records


def _having_seen(spec: TableSpec, records: Sequence[TableRow], keep_values: bool = False) -> TableSpec:
    """The table with the types that the records show. An open table takes the commonest set of names too.

    ``keep_values`` is for the example. Its values are kept to make up rows from, and it must have all the columns.
    """
    if spec.is_open and not spec.columns:
        names = Counter(record.names for record in records if record.names).most_common(1)
        spec = spec.having_seen(dict.fromkeys(names[0][0] if names else (), pa.null()), {})
    values: dict[str, list[Any]] = {name: [] for name in spec.names}
    for record in records:
        with contextlib.nullcontext() if keep_values else contextlib.suppress(InputError):
            found = spec.positions(record.names) if record.names else spec.in_order(len(record.values))
            for name, position in found.items():
                values[name].append(record.values[position])
    types = {name: _commonest_type(each) for name, each in values.items()}
    examples = {
        name: column_of(each[:1])[0].as_py()
        for name, each in values.items()
        if each and keep_values and not (pa.types.is_nested(types[name]) or is_binary(types[name]))
    }
    return spec.having_seen(types, examples)


def _commonest_type(values: Sequence[Any]) -> pa.DataType:
    """The commonest Arrow type among the values. If some of them are floats, the integers count as floats too."""
    types: Counter[pa.DataType] = Counter()
    for value in values[:_RECORDS_SEEN]:
        with contextlib.suppress(*NOT_FOR_ARROW):
            types[column_of([value]).type] += 1
    del types[pa.null()]
    if types[pa.float64()]:
        types[pa.float64()] += types.pop(pa.int64(), 0)
    return types.most_common(1)[0][0] if types else pa.null()
