"""Spark's names and types: finding a DataFrame's columns, and naming and typing the results of our UDFs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type

from ..core.errors import ConfigError, did_you_mean

_UTC = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}
"""Newer versions of Spark take a time zone for Arrow's timestamps, and then insist on one."""


def quoted(name: str) -> str:
    """The name in backticks, as Spark SQL reads it."""
    return "`" + name.replace("`", "``") + "`"


def column_named(name: str) -> Column:
    """The column of just this name, whatever dots or backticks it holds."""
    return F.col(quoted(name))


def text_of(argument: Any) -> str:
    """A UDF's argument, which is a name or a ``Column``, as Spark prints it."""
    return str(argument).removeprefix("Column<'").removesuffix("'>")


def call_name(arguments: Sequence[Any]) -> str:
    """What Spark would call our UDF's result, had we added no arguments of our own."""
    return f"score({', '.join(map(text_of, arguments))})"


def wraps_udf(udf: Any) -> Callable[[Any], Any]:
    """Like ``functools.wraps``. A call runs the wrapper, while ``spark.udf.register`` still finds the UDF in it."""

    def decorate(wrapper: Any) -> Any:
        functools.update_wrapper(wrapper, udf)
        wrapper.asNondeterministic = lambda: wrapper
        return wrapper

    return decorate


def has_arrow_udf() -> bool:
    return hasattr(F, "arrow_udf")


class _FieldIndex:
    """A struct's fields by name, so that finding one takes no longer among thousands."""

    def __init__(self, struct: T.StructType) -> None:
        self._by_lower_name: dict[str, list[T.StructField]] = defaultdict(list)
        for field in struct:
            self._by_lower_name[field.name.lower()].append(field)
        self._inner: dict[str, _FieldIndex] = {}

    def in_any_case(self, name: str) -> list[T.StructField]:
        return self._by_lower_name.get(name.lower(), [])

    def exact(self, name: str) -> T.StructField | None:
        """The field of this name, or None unless there is exactly one."""
        fields = [field for field in self.in_any_case(name) if field.name == name]
        return fields[0] if len(fields) == 1 else None

    def nested(self, path: str) -> T.StructField | None:
        """Finds a field such as ``request.features``. Asking Spark would be too slow for hundreds of them."""
        parent, _, own = path.partition(".")
        if len(own) > 2 and own[0] == own[-1] == "`":
            own = own[1:-1]
        elif not own.isidentifier():
            return None
        holder = self.exact(parent) if parent.isidentifier() else None
        if holder is None or not isinstance(holder.dataType, T.StructType):
            return None
        if parent not in self._inner:
            self._inner[parent] = _FieldIndex(holder.dataType)
        if (field := self._inner[parent].exact(own)) is None:
            return None
        return T.StructField(own, field.dataType, field.nullable or holder.nullable, field.metadata)


Found = tuple[Column, T.StructField]
_known = weakref.WeakKeyDictionary[DataFrame, tuple[_FieldIndex, dict[str, Found]]]()
"""Each DataFrame's index, and the columns found so far. Making a ``Column`` takes dozens of calls to the JVM."""


def find_column(df: DataFrame, name: str, role: str) -> Found:
    """Finds a column, or a field such as ``request.features``. ``role`` says in an error what it was wanted for."""
    if df not in _known:
        _known[df] = _FieldIndex(df.schema), {}
    index, found = _known[df]
    if name not in found:
        found[name] = _look_up(df, index, name, role)
    return found[name]


def _look_up(df: DataFrame, index: _FieldIndex, name: str, role: str) -> Found:
    if field := index.exact(name):
        return column_named(name), field
    if field := index.nested(name):
        return F.col(name), field
    same = index.in_any_case(name)
    if len(same) > 1:
        raise ConfigError(
            f"the {role} column {name!r} is ambiguous: the DataFrame has {[each.name for each in same]}; "
            "rename one"
        )
    if same and df.sparkSession.conf.get("spark.sql.caseSensitive").lower() == "false":
        return column_named(name), T.StructField(name, same[0].dataType, same[0].nullable, same[0].metadata)
    if "." in name and index.exact(name.split(".")[0].strip("`")) and "*" not in name:
        with contextlib.suppress(AnalysisException):
            return F.col(name), df.select(F.col(name)).schema[0]
    advice = did_you_mean(name, df.columns, "pass one of those")
    raise ConfigError(f"the {role} column {name!r} is not in the DataFrame, which has {df.columns}; {advice}")


def with_expressions_named(df: DataFrame, input: Any) -> tuple[DataFrame, Any, list[str]]:
    """Adds a column for each expression in ``input``. Gives the new ``df``, the new ``input``, and the new names."""
    added: dict[str, Column] = {}

    def named(item: Any) -> Any:
        if not hasattr(type(item), "alias"):  # Before Spark 4, Connect's columns are of another class.
            return item
        added[name := f"expression {len(added) + 1} ({uuid.uuid4().hex[:6]})"] = item
        return name

    if isinstance(input, Mapping):
        input = {name: named(item) for name, item in input.items()}
    else:
        input = list(map(named, input)) if isinstance(input, list | tuple) else named(input)
    try:
        return df.withColumns(added) if added else df, input, list(added)
    except AnalysisException as error:
        raise ConfigError(f"the input does not fit the DataFrame: {str(error).splitlines()[0]}") from None


def own_names(df: DataFrame, items: Sequence[Any]) -> tuple[str, ...]:
    """What Spark calls each listed column: ``age`` for ``df.age`` and for ``person.age``."""
    expressions = [item for item in items if not isinstance(item, str)]
    names = iter(df.select(*expressions).columns if expressions else ())
    return tuple(
        find_column(df, item, "input")[1].name if isinstance(item, str) else next(names) for item in items
    )


def assembled_names(df: DataFrame, name: str) -> list[str]:
    """The columns that a ``VectorAssembler`` made this one from, if one did."""
    kinds = find_column(df, name, "input")[1].metadata.get("ml_attr", {}).get("attrs", {})
    attributes = sorted((each for kind in kinds.values() for each in kind), key=lambda each: each["idx"])
    return [each.get("name", "") for each in attributes]


def input_column(df: DataFrame, name: str) -> tuple[Column, pa.DataType]:
    """The column and its Arrow type. An ML vector is unwrapped to the struct that Spark stores it as."""
    column, field = find_column(df, name, "input")
    type = field.dataType
    if isinstance(type, T.UserDefinedType):
        column, type = F.unwrap_udt(column), type.sqlType()
    try:
        return column, arrow_type(type)
    except (TypeError, ValueError, NotImplementedError):
        raise ConfigError(
            f"column {name!r} is {type.simpleString()}, which cannot be a model's input"
        ) from None


def arrow_type(type: T.DataType) -> pa.DataType:
    return to_arrow_type(type, **_UTC)


def result_names(output: str, fields: Sequence[str], kept: Sequence[str]) -> list[str]:
    if not isinstance(output, str) or not output:
        raise ConfigError(f"output must be a column name, got {output!r}")
    names = [output, *(name if output == "prediction" else f"{output}_{name}" for name in fields[1:])]
    # Spark ignores case in the names of columns.
    if clashes := [name for name in kept if name.lower() in map(str.lower, names)]:
        raise ConfigError(
            f"the DataFrame already has {clashes}, which the results would clash with; "
            "pass another output= name, or leave those columns out of keep="
        )
    return names


def spark_struct(schema: pa.Schema, names: Sequence[str] | None = None) -> T.StructType:
    fields = zip(names or schema.names, schema.types, strict=True)
    return T.StructType(
        [T.StructField(name, from_arrow_type(type, prefer_timestamp_ntz=True)) for name, type in fields]
    )


def checked_keep(keep: Any) -> list[str] | None:
    if keep is None:
        return None
    names = [keep] if isinstance(keep, str) else list(keep)
    if not all(isinstance(name, str) for name in names):
        raise ConfigError(f"keep must be a list of column names, got {keep!r}")
    return list(dict.fromkeys(names))


def require_dataframe(df: Any, method: str) -> None:
    if not hasattr(df, "isStreaming"):
        library = type(df).__module__.partition(".")[0]
        kind = " ".join([library] * (library != "builtins") + [type(df).__name__])
        advice = (
            "call its to_spark() first"
            if library == "pyspark" and hasattr(df, "to_spark")
            else ("without Spark, use scorer.predict(rows), or else pass spark.createDataFrame(rows)")
        )
        raise ConfigError(f"{method} takes a Spark DataFrame, got a {kind}; {advice}")
