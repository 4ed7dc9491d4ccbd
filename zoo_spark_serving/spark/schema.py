"""Finding columns, and naming and typing the results. All on the driver."""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_type

from ..errors import ConfigError, did_you_mean


def quoted(name: str) -> str:
    """As one name in Spark SQL."""
    return "`" + name.replace("`", "``") + "`"


def column_named(name: str) -> Column:
    """The column of just this name, whatever dots or backticks it holds."""
    return F.col(quoted(name))


def call_name(arguments: Sequence[Any]) -> str:
    """What Spark would call our UDF's result, had we added no arguments of our own."""
    names = (str(each).removeprefix("Column<'").removesuffix("'>") for each in arguments)
    return f"score({', '.join(names)})"


def find_column(df: DataFrame, name: str, role: str) -> tuple[Column, T.StructField]:
    """A column, or a field such as ``request.features``."""
    exact = [field for field in df.schema if field.name == name]
    if len(exact) == 1:
        return column_named(name), exact[0]
    if field := _plain_field(df.schema, name):
        return F.col(name), field
    same = [existing for existing in df.columns if existing.lower() == name.lower()]
    if len(same) > 1:
        raise ConfigError(f"the {role} column {name!r} is ambiguous: the DataFrame has {same}; rename one")
    if same or ("." in name and name.split(".")[0].strip("`") in df.columns and "*" not in name):
        column = column_named(name) if same else F.col(name)
        try:
            return column, df.select(column).schema[0]
        except AnalysisException:
            pass
    advice = did_you_mean(name, df.columns, "pass one of those")
    raise ConfigError(f"the {role} column {name!r} is not in the DataFrame, which has {df.columns}; {advice}")


def _plain_field(schema: T.StructType, name: str) -> T.StructField | None:
    """``request.features``, without asking Spark, which takes long for each of several hundred."""
    parent, _, own = name.partition(".")
    own = own[1:-1] if len(own) > 2 and own[0] == own[-1] == "`" else own * own.isidentifier()
    if not own or not parent.isidentifier() or schema.names.count(parent) != 1:
        return None
    holder = schema[parent]
    if not isinstance(holder.dataType, T.StructType) or holder.dataType.names.count(own) != 1:
        return None
    field = holder.dataType[own]
    return T.StructField(own, field.dataType, field.nullable or holder.nullable, field.metadata)


def with_expressions_named(df: DataFrame, input: Any) -> tuple[DataFrame, Any, list[str]]:
    """``df`` with a column for each expression in ``input``, ``input`` with their names, and those names."""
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
    if any(isinstance(item, str) and item not in df.columns for item in items):
        items = [find_column(df, item, "input")[1].name if isinstance(item, str) else item for item in items]
    return tuple(item if isinstance(item, str) else df.select(item).columns[0] for item in items)


def assembled_names(df: DataFrame, name: str) -> list[str]:
    """The columns that a ``VectorAssembler`` made this one from, if one did."""
    kinds = find_column(df, name, "input")[1].metadata.get("ml_attr", {}).get("attrs", {})
    attributes = sorted((each for kind in kinds.values() for each in kind), key=lambda each: each["idx"])
    return [each.get("name", "") for each in attributes]


def input_column(df: DataFrame, name: str) -> tuple[Column, pa.DataType]:
    """An ML vector comes as the struct that it is stored as."""
    column, field = find_column(df, name, "input")
    type = field.dataType
    if isinstance(type, T.UserDefinedType):
        column, type = F.unwrap_udt(column), type.sqlType()
    try:
        return column, arrow_type(type)
    except Exception:
        raise ConfigError(
            f"column {name!r} is {type.simpleString()}, which cannot be a model's input"
        ) from None


def arrow_type(type: T.DataType) -> pa.DataType:
    takes_zone = "timezone" in inspect.signature(to_arrow_type).parameters  # and then insists on one
    return to_arrow_type(type, **({"timezone": "UTC"} if takes_zone else {}))


def result_names(output: str, fields: Sequence[str], kept: Sequence[str]) -> list[str]:
    if not isinstance(output, str) or not output:
        raise ConfigError(f"output must be a column name, got {output!r}")
    names = [output, *(name if output == "prediction" else f"{output}_{name}" for name in fields[1:])]
    # Spark's names ignore case.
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
