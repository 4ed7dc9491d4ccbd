"""From the surveys of all files to one table: its columns, and how each is read."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from ...core.columns.reading import is_number
from ...core.columns.table import TableSpec
from ...core.errors import ConfigError, reraised
from ..condition import mentions, wants_number
from ..job import NoRowsError
from ..selection import Input, Wanted, columns_of, matching, select, select_input, vector_columns
from . import kinds
from .json_file import PAYLOAD
from .numbers import Spelling
from .order import settled
from .records import TextOptions
from .survey import Survey
from .table import Reading, TextTable

log = logging.getLogger(__name__)

Kinds = dict[str, kinds.ValueKind]


@dataclass(frozen=True)
class Needs:
    """What the model says about its input."""

    text: bool
    """To a text model, a CSV column of numbers is still text."""
    table: TableSpec | None = None
    texts: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By column: the model's categories that are spelt like a missing value, such as NA for Namibia."""


def lay_out(
    surveys: Sequence[Survey], wanted: Wanted, options: TextOptions, needs: Needs, verbatim: bool
) -> TextTable:
    """``verbatim`` keeps every column as text, and gives the model what it needs in further columns."""
    merged: Kinds = {}
    for survey in surveys:
        for name, kind in survey.kinds.items():
            merged[name] = kinds.merge(merged.get(name), kind)
    _refuse_empty(surveys, bool(merged))
    input = _input(wanted, options, list(merged), surveys)
    for_model = _for_model(input, merged, surveys, options, needs)
    for_condition = _for_condition(merged, surveys, options, for_model)
    readings = {
        name: Reading(name, pa.string())
        if verbatim
        else for_model.get(name, Reading(name, kinds.kept_type(kind)))
        for name, kind in merged.items()
    }
    parsed = {
        name: f"_zs_parsed_{at}" for at, name in enumerate(for_model) if for_model[name] != readings[name]
    }
    compared = {name: f"_zs_compared_{at}" for at, name in enumerate(for_condition)}
    readings |= {column: for_model[name] for name, column in parsed.items()}
    readings |= {column: for_condition[name] for name, column in compared.items()}
    if not verbatim:
        _note_mixed(merged)
    return TextTable(options, input, readings, parsed, compared)


def _note_mixed(merged: Kinds) -> None:
    if names := [name for name, kind in merged.items() if kind == kinds.MIXED]:
        log.warning(
            "no one type holds every value of %s, so where it is kept, it is written as JSON text in all rows",
            ", ".join(map(repr, names[:10])),
        )


def _for_model(
    input: Input, merged: Kinds, surveys: Sequence[Survey], options: TextOptions, needs: Needs
) -> dict[str, Reading]:
    cells, csv = model_types(input, needs.table), options.format == "csv"
    readings, numeric = {}, []
    for name in columns_of(input):
        is_text = csv or (kinds.holds_objects(merged[name]) and name not in cells)
        readings[name] = Reading(name, pa.string() if is_text else kinds.arrow_type(merged[name]))
        if (
            _is_a_number_cell(cells[name], name, surveys, csv)
            if name in cells
            else name in vector_columns(input) or (csv and not needs.text and _mostly_numbers(name, surveys))
        ):
            numeric.append(name)
    readings |= _as_numbers(numeric, surveys, options)
    for name, own in _models_names(input, needs.table).items() if csv else ():
        spellings = _spellings(name, surveys)
        are_truths = sum(each.truths for each in spellings) == sum(
            each.filled - each.missing for each in spellings
        )
        type = pa.bool_() if name in numeric and cells[name] is None and are_truths else readings[name].type
        readings[name] = readings[name]._replace(
            type=type, missing=options.missing.difference(needs.texts.get(own, ()))
        )
    return readings


def _for_condition(
    merged: Kinds, surveys: Sequence[Survey], options: TextOptions, for_model: dict[str, Reading]
) -> dict[str, Reading]:
    csv, readings, numeric = options.format == "csv", {}, []
    for name in (name for name in merged if mentions(options.condition, name)):
        readings[name] = Reading(name, pa.string() if csv else kinds.arrow_type(merged[name]))
        wanted = wants_number(options.condition or "", name)
        if wanted is None:  # In JSON, a string is meant as text.
            wanted = (csv or merged[name] != kinds.TEXT) and _is_a_number_cell(None, name, surveys, csv=True)
        if wanted and readings[name].type == pa.string():
            numeric.append(name)
    # The model's numbers help to settle the decimal mark.
    known = {name: reading for name, reading in for_model.items() if reading.notations}
    numbers = _as_numbers([*known, *numeric], surveys, options) | known if numeric else {}
    return readings | {name: numbers[name] for name in numeric}


def _as_numbers(names: list[str], surveys: Sequence[Survey], options: TextOptions) -> dict[str, Reading]:
    notations = {survey.name: survey.notation(names, options.decimal) for survey in surveys}

    def is_fractional(name: str) -> bool:
        spelt = ((each.spellings[name], notations[each.name]) for each in surveys if name in each.spellings)
        always = {"."} if options.format == "jsonl" else set()  # the mark of JSON's own numbers
        return any({notation.decimal, *always} & spelling.fractional_under for spelling, notation in spelt)

    return {
        name: Reading(name, pa.float64() if is_fractional(name) else pa.int64(), notations) for name in names
    }


def _input(wanted: Wanted, options: TextOptions, columns: list[str], surveys: Sequence[Survey]) -> Input:
    if not wanted and options.columns:  # the model's own
        present = [name for name in options.optional if matching(name, columns)]
        return {name: select([name], columns, "the model")[0] for name in (*options.columns, *present)}
    input = select_input(wanted or [PAYLOAD], columns)
    if isinstance(input, list):
        return [name for pattern in wanted for name in _in_order(pattern, columns, surveys)]
    return input


def model_types(input: Input, table: TableSpec | None) -> dict[str, pa.DataType | None]:
    """For each of the file's columns that is a table model's: the type that the model asks for, if it says."""
    types = {each.name: each.type or each.seen for each in table.columns} if table else {}
    return {column: types.get(own) for column, own in _models_names(input, table).items()}


def _models_names(input: Input, table: TableSpec | None) -> dict[str, str]:
    """What a table model calls each of the file's columns."""
    if table is None or (isinstance(input, str) and not table.find([input])):
        return {}
    if not isinstance(input, list) and vector_columns(input):
        raise ConfigError("--column: a table model takes one column for each of its names")
    columns = columns_of(input)
    names = list(input) if isinstance(input, dict) else columns
    with reraised(ConfigError, "--column"):
        found = table.find(names) if table.is_open else table.positions(names, isinstance(input, list))
    return dict(zip(columns, names, strict=True)) | {
        columns[position]: name for name, position in found.items()
    }


def _is_a_number_cell(type: pa.DataType | None, name: str, surveys: Sequence[Survey], csv: bool) -> bool:
    if type is not None:
        return is_number(type) and not (csv and pa.types.is_boolean(type))
    is_padded = any(spelling.padded for spelling in _spellings(name, surveys))
    return csv and not is_padded and _mostly_numbers(name, surveys)


def _in_order(pattern: str, columns: list[str], surveys: Sequence[Survey]) -> list[str]:
    names = select([pattern], columns, "--column")
    orders = (order for survey in surveys for order in survey.orders.get(pattern, []))
    return names if len(names) == 1 else settled(pattern, names, orders)


def _refuse_empty(surveys: Sequence[Survey], has_columns: bool) -> None:
    if not any(survey.rows for survey in surveys):
        raise NoRowsError
    if not has_columns:
        first = next(survey for survey in surveys if survey.rows)
        raise ConfigError(
            f"no record could be read; {first.name}, {(first.first_problem or 'all empty')[:300]}"
        )


def _mostly_numbers(name: str, surveys: Sequence[Survey]) -> bool:
    spellings = _spellings(name, surveys)
    return 2 * sum(each.numbers for each in spellings) > sum(each.filled - each.missing for each in spellings)


def _spellings(name: str, surveys: Sequence[Survey]) -> list[Spelling]:
    return [survey.spellings[name] for survey in surveys if name in survey.spellings]
