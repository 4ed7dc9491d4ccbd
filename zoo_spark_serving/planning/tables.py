"""Fixing the signature of a model that takes a table: its columns, and the type of each."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import pyarrow as pa

from ..checks.probes import made_up_table
from ..codecs import read
from ..codecs.base import Cells, DecodeOptions
from ..core.columns.reading import is_binary, is_number, is_text
from ..core.columns.table import NOT_FOR_ARROW, TABLE, ColumnSpec, Table, TableSpec, column_of
from ..core.errors import ConfigError, DecodeError, InputError
from ..core.tensors import Limits
from ..models.outages import suppress_refusals
from ..reading.blocks import Failures
from ..reading.columns import ONE_COLUMN, Column, InputColumns
from ..reading.records import RecordReader, TableRow
from ..reading.tables import TableReader, check_types, named_columns, values_of
from .contract import Contract, Given
from .dry_run.converting import affordable, with_conversions
from .dry_run.nulls import NullTrials
from .first_rows import Cost
from .naming import Naming
from .search import Proven, no_signature

_RECORDS_SEEN = 1024
_ENOUGH_ROWS = 256
_ONE_RECORD = replace(ONE_COLUMN, for_table=True)


class TableContract(Contract):
    """A table's names are the model's own, so there is no order to learn."""

    def __init__(self, table: TableSpec, *others: Any) -> None:
        self._table = table
        super().__init__(*others)
        self.is_fixed = bool(table.columns) or self.example is not None
        self._by_spec: dict[object, tuple[Proven, int, list[str]]] = {}
        """Each with how many of a job's rows it has seen, and which columns had a null in them."""

    @property
    def naming(self) -> Naming:
        return self._naming

    @property
    def declared_inputs(self) -> dict[str, TableSpec]:
        return {TABLE: self._table}

    def shown_by_example(self, given: Given) -> list[Any]:
        known = [(each.name, each.seen) for each in self._table.columns]
        shown = [(each.name, each.seen) for each in self._with_example(given).columns if each.type is None]
        return [(name, str(type)) for name, type in shown if (name, type) not in known]

    def source_for(self, given: Given) -> InputColumns:
        is_lone_column = self._table.is_open and given.source.kind == "column" and given.types
        is_cell = is_lone_column and (
            given.source.columns == tuple(self._table.names) or (not self.is_fixed and _holds_cells(given))
        )
        return replace(given.source, kind="features" if is_cell else given.source.kind, for_table=True)

    def for_job(self, given: Given, naming: Naming) -> Proven:
        latest = None if given.types else self._latest(given)  # for a UDF, a stream or a model to save
        if latest and not _untyped(cast(TableSpec, latest.signature.inputs[TABLE]), given):
            return latest
        shown = self._with_example(given)
        spec = self._with_later_columns(self._with_job(shown, given))
        if not spec.columns:
            raise no_signature()
        key = spec, tuple(given.types), given.types_come_later
        proven, count, nulls = self._by_spec.get(key, (None, 0, []))
        wants_rows = proven is None or count < _ENOUGH_ROWS or _may_need_conversions(spec)
        rows = self._own_rows(spec, given, naming) if wants_rows else None
        with_nulls = (
            [name for name, cells in rows.columns.items() if getattr(cells, "null_count", 0)] if rows else []
        )
        if proven is None or (
            rows and (len(rows) > 4 * count or (with_nulls != nulls and _may_need_conversions(spec)))
        ):
            searched: list[str] = []

            def has_null(name: str) -> bool | None:
                searched.append(name)
                return _has_null(name, spec, given)

            proven = self._prove(spec, shown, rows, given, naming, has_null)
            self._by_spec[key] = proven, len(rows or ()), with_nulls
            if searched:  # What holds for one job's rows does not hold for the next.
                del self._by_spec[key]
        self.proven = proven
        return proven

    def _with_later_columns(self, spec: TableSpec) -> TableSpec:
        """What a step inside the model knows helps to make up a row."""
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

    def _own_rows(self, spec: TableSpec, given: Given, naming: Naming) -> Table | None:
        """They are not fetched where that would run a shuffle again, unless they may decide a column's dtype."""
        worth = Cost.WORK if _may_need_conversions(spec) else Cost.LITTLE
        with suppress_refusals():  # A DataFrame that cannot be read will say so when it runs.
            if given.rows and (not self.is_fixed or given.rows.cost() <= worth):
                are_small = all(is_number(type) or pa.types.is_temporal(type) for type in given.types)
                return self._extracted(spec, given.source, given.rows.many(are_small), given, naming)
        return None

    def _extracted(
        self, spec: TableSpec, source: InputColumns, columns: Sequence[Column], given: Given, naming: Naming
    ) -> Table | None:
        reader = TableReader(source, given.codec, self.search(given, naming).fitter({TABLE: spec}), 16)
        block = max(reader.extract(columns[: len(source.columns)], Failures()), key=len, default=None)
        return cast(Table, block.tensors[TABLE]) if block else None

    def _with_example(self, given: Given) -> TableSpec:
        if self.example is None:
            return self._table
        try:
            records = RecordReader(self._table, given.codec, self._settings.limits, 1).read(self.example)[1]
            return _having_seen(self._table, records, keep_values=True)
        except (DecodeError, InputError) as error:
            raise ConfigError(f"example= must be one row, such as a dict of its columns: {error}") from None

    def _with_job(self, spec: TableSpec, given: Given) -> TableSpec:
        """Adds the types that the job's columns have, or that its first payloads show."""
        if not given.types:
            return spec
        source, types = given.source, list(given.types)
        if source.kind == "column" and pa.types.is_struct(types[0]):
            types = [field.type for field in types[0]]
        any_columns = TableSpec(is_open=True) if spec.is_open else spec
        if (found := named_columns(source, any_columns, given.types)) is not None:
            seen = {name: _plain(types[position], source) for name, position in found.items()}
            check_types(spec, seen)
            return spec.having_seen(seen | _of_lists(found, seen, given), {})
        is_known = spec.columns and not any(each.is_untyped for each in spec.columns)
        if is_known or given.rows is None:
            return spec
        return _having_seen(spec, _records_in(given.rows.sample()[0], spec, given, self._settings.limits))

    def _prove(
        self, spec: TableSpec, shown: TableSpec, rows: Table | None, given: Given, naming: Naming,
        has_null: Callable[[str], bool | None],
    ) -> Proven:  # fmt: skip
        """A function's own rows come before a made-up one, whose answer may be of another type."""
        search, proven = self.search(given, naming), None
        if rows is None and self.example is not None and not given.types:
            rows = self._extracted(spec, _ONE_RECORD, [[self.example]], given, naming)
        rows = rows or _as_json_may_have_it(spec)
        if search.run.calls_the_model:
            rows = affordable(search.run, spec, rows)
            shown = shown if self.example is not None else TableSpec()
            nulls = NullTrials(search.run, rows, shown, has_null, _untyped(spec, given))
            spec = nulls.settle_others(with_conversions(search.run, nulls.settle_integers(spec), rows))
        specs = {TABLE: spec}
        if self.example is not None and (not spec.is_open or not given.types):
            proven = search.fitting(specs, _ONE_RECORD, [[self.example]])
            if proven is None:
                raise search.failure("example=")
        for columns in given.rows.runs() if spec.is_open and given.rows else ():
            if proven := proven or search.fitting(specs, given.source, columns):
                break
        proven = proven or search.declared(specs, (), given.source, None if spec.is_open else given.rows)
        if proven is None:
            raise search.failure("the first rows" if given.rows else "the made-up rows")
        return replace(proven, table=rows)


def _untyped(spec: TableSpec, given: Given) -> list[str]:
    return [each.name for each in spec.columns if given.types_come_later and each.is_untyped]


def _has_null(name: str, spec: TableSpec, given: Given) -> bool | None:
    """In any of the job's rows. None for a stream, and for a DataFrame whose ``Observation`` a search would spoil."""
    found = (given.types and named_columns(given.source, spec, given.types)) or {}
    if name not in found:
        return False
    if not given.rows or given.rows.cost() > Cost.WORK:
        return None
    is_field = given.source.kind == "column" and pa.types.is_struct(given.types[0])
    return given.rows.has_null(found[name], is_field)


def _as_json_may_have_it(spec: TableSpec) -> Table:
    """A made-up row, with an integer in each column that may hold any number."""

    def may_be_whole(column: ColumnSpec) -> bool:
        is_text = isinstance(column.example, str) and not column.example.replace(".", "", 1).isdigit()
        return column.is_untyped and not is_text

    return made_up_table(spec).replacing(
        {each.name: pa.array([1]) for each in spec.columns if may_be_whole(each)}
    )


def _may_need_conversions(spec: TableSpec) -> bool:
    """Users' code reads a column whose dtype changes with a null, or that pandas has in two ways."""
    types = (each.seen for each in spec.columns if each.type is None and each.seen is not None)
    return any(
        pa.types.is_integer(type) or pa.types.is_boolean(type) or pa.types.is_date(type) for type in types
    )


def _holds_cells(given: Given) -> bool:
    """For a function of any table and one column: whether that is its only column, or holds requests."""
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
        return read(value, None, DecodeOptions(cells=Cells.AS_THEY_ARE))[0].name.endswith(
            ("protobuf", "arrow")
        )
    return False


def _plain(type: pa.DataType, source: InputColumns) -> pa.DataType:
    return pa.timestamp(type.unit) if source.local_times and pa.types.is_timestamp(type) else type


def _of_lists(found: dict[str, int], types: dict[str, pa.DataType], given: Given) -> dict[str, pa.DataType]:
    """A local column that mixes types has no Arrow type. Its commonest counts."""
    mixed = [name for name, type in types.items() if pa.types.is_null(type) and given.source.kind != "column"]
    columns = given.rows.sample() if mixed and given.rows else None
    return {name: _commonest_type(values_of(columns[found[name]])) for name in mixed} if columns else {}


def _records_in(column: Column, spec: TableSpec, given: Given, limits: Limits) -> list[TableRow]:
    reader, records = RecordReader(spec, given.codec, limits, _RECORDS_SEEN), []
    for value in values_of(column):
        with contextlib.suppress(DecodeError, InputError):
            records += reader.read(value)[1][:_RECORDS_SEEN]
    return records


def _having_seen(spec: TableSpec, records: Sequence[TableRow], keep_values: bool = False) -> TableSpec:
    """An open table takes the commonest set of names."""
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
    """Whole numbers among fractions count as those."""
    types: Counter[pa.DataType] = Counter()
    for value in values[:_RECORDS_SEEN]:
        with contextlib.suppress(*NOT_FOR_ARROW):
            types[column_of([value]).type] += 1
    del types[pa.null()]
    if types[pa.float64()]:
        types[pa.float64()] += types.pop(pa.int64(), 0)
    return types.most_common(1)[0][0] if types else pa.null()
