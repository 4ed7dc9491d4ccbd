"""``--where``: a SQL condition on the input's columns."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from ..batch.report import LeftOut
from ..core.errors import ConfigError
from ..spark.schema import column_named, quoted
from .job import NoRowsError

_QUOTED = re.compile(r"(`[^`]*`)|'(?:[^'\\]|\\.)*'" r'|"(?:[^"\\]|\\.)*"')
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TEXT = r"(?:''|\b(?i:true|false)\b)"
_EQUALS = r"\s*(?:==?|!=|<>|<=>|(?i:(?:not\s+)?(?:in|[ir]?like|regexp)\b))[\s(]*"
_OPERATOR = r"[\s)]*(?:[-+*/%<>=!]+|(?i:(?:not\s+)?(?:in|between)\b))[\s(]*"


def mentions(condition: str | None, name: str) -> bool:
    return condition is not None and _has(condition, _spelt(name))


def wants_number(condition: str, name: str) -> bool | None:
    """By what stands next to the column: a number, or text that it must equal. None where neither does."""
    column = _spelt(name)
    if _has(condition, rf"{column}{_OPERATOR}{_NUMBER}|(?<![\w.`]){_NUMBER}{_OPERATOR}{column}"):
        return True
    return False if _has(condition, rf"{column}{_EQUALS}{_TEXT}|{_TEXT}{_EQUALS}{column}") else None


def _spelt(name: str) -> str:
    in_backticks = re.escape(quoted(name))
    is_word = name.isidentifier()
    return rf"(?:{in_backticks}|(?<![\w.`]){name}(?![\w`]|\s*\())" if is_word else in_backticks


def _has(condition: str, pattern: str) -> bool:
    return bool(re.search(pattern, _QUOTED.sub(lambda found: found[1] or "''", condition)))


def typed_folders(condition: str, folders: Mapping[str, set[str | None]]) -> dict[str, Column]:
    """Those folder columns that the condition takes for numbers."""
    typed = {}
    for name in filter(lambda name: mentions(condition, name), folders):
        values, wanted = sorted(filter(None, folders[name])), wants_number(condition, name)
        words = [value for value in values if not re.fullmatch(_NUMBER, value)]
        if wanted and words:
            raise ConfigError(
                f"--where compares {name!r} with a number, but a folder is called {name}={words[0]}"
            )
        if wanted or (wanted is None and not words and not any(re.match(r"0\d", value) for value in values)):
            typed[name] = column_named(name).cast(_number_type(values))
    return typed


def _number_type(values: list[str]) -> str:
    """A double would make neighbouring long ids equal."""
    for digits, type in (18, "bigint"), (38, "decimal(38,0)"):
        if all(re.fullmatch(rf"[-+]?\d{{1,{digits}}}", value) for value in values):
            return type
    return "double"


def filtered(
    rows: DataFrame, condition: str, seen_as: Mapping[str, Column] | None = None, anyway: Column | None = None
) -> DataFrame:
    """The condition sees some columns as ``seen_as`` has them. Rows for which ``anyway`` holds stay too."""
    aside = {name: f"_zs_aside_{position}" for position, name in enumerate(seen_as or {})}
    view = (
        rows.withColumns({aside[name]: column for name, column in (seen_as or {}).items()}) if aside else rows
    )
    view = _swapped(view, aside)
    with _blaming(condition):
        _ = view.drop(*(name for name in view.columns if name.startswith("_zs_"))).where(condition).columns
    view = view.where(F.expr(condition) if anyway is None else anyway | F.expr(condition))
    return _swapped(view, aside).drop(*aside.values()) if aside else view


def _swapped(rows: DataFrame, pairs: Mapping[str, str]) -> DataFrame:
    names = {**pairs, **{other: name for name, other in pairs.items()}}
    return rows.toDF(*(names.get(name, name) for name in rows.columns)) if pairs else rows


def require_rows(rows: DataFrame, condition: str | None, left_out: tuple[LeftOut, ...]) -> None:
    with _blaming(condition) if condition else contextlib.nullcontext():
        is_empty = rows.isEmpty()
    if is_empty:
        raise NoRowsError("the input has no rows" + " for which --where holds" * bool(condition), left_out)


@contextlib.contextmanager
def _blaming(condition: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failed_on_a_value = re.search(r"\[(CAST_INVALID_INPUT|DIVIDE_BY_ZERO)\].*", str(error))
        if not failed_on_a_value and not isinstance(error, AnalysisException | ParseException):
            raise
        why = failed_on_a_value[0] if failed_on_a_value else str(error).strip().splitlines()[0]
        raise ConfigError(f"--where {condition!r} cannot be used: {why.split(' SQLSTATE')[0]}") from None
