"""The hashes by which a keyed job tells a changed row from an unchanged one.

Spark's ``xxhash64`` alone will not do. It skips nulls, so (null, 50) hashes as (50, null), and it runs nested arrays
together, so a 2x3 array hashes as a 3x2 one. Here each value is preceded by whether it is null, and each array by its
length. ``input_hash`` is stored: a change to what it covers makes every keyed job score all its rows once more.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence

import xxhash
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ...codecs.paths import PathCodec
from ...core.errors import DecodeError
from ...core.tensors import Limits
from ...spark.schema import find_column, quoted
from ...spark.transform import PlannedTransform

HASH_VERSION = 1
_NUMBERS = (T.FloatType, T.DoubleType, T.IntegralType)
_NAME_PART = re.compile(r"`((?:[^`]|``)*)`|([^.]+)")

_Value = tuple[str, T.DataType]
"""An SQL expression and its type. SQL text is used since building thousands of ``Column`` objects takes seconds."""


def input_hash(planned: PlannedTransform, others: Sequence[str], options: object) -> Column:
    """Hashes the model's inputs and routing keys, the columns ``others``, their types, and the job's ``options``."""
    source, rows, plan = planned.source, planned.rows, planned.job.plan
    names = [*source.columns, *plan.info.key_columns, *others]
    values = list(_values(rows, names))
    types = [type.simpleString() for _, type in values]
    # The session's time zone counts, since the model gets a timestamp as a local time.
    zone = re.search(r"\btimestamp\b", " ".join(types)) and rows.sparkSession.conf.get(
        "spark.sql.session.timeZone"
    )
    added = set(planned.added)
    described = source.kind, ["" if name in added else name for name in names], source.inputs, types, zone
    salt = hashlib.sha256(repr((HASH_VERSION, described, options)).encode()).hexdigest()
    hashed = F.expr(_hash([f"'{salt}'", *(term for value in values for term in _terms(*value))]))
    if not isinstance(codec := planned.job.steps.codec, PathCodec):
        return hashed
    paths = [path for value in values[: len(source.columns)] for path in _texts(*value)]
    return F.xxhash64(hashed, *(_file_hash(codec, plan.settings.limits, path) for path in paths))


def kept_hash(columns: Sequence[T.StructField], partition_by: Sequence[str]) -> Column:
    """Hashes the kept columns. An empty string in a partition column counts as null, as it does in the output."""

    def sql(column: T.StructField) -> str:
        is_folder_name = column.name in partition_by and isinstance(column.dataType, T.StringType)
        return f"nullif({quoted(column.name)}, '')" if is_folder_name else quoted(column.name)

    return F.expr(_hash(["0", *(term for each in columns for term in _terms(sql(each), each.dataType))]))


def _values(rows: DataFrame, names: Sequence[str]) -> Iterator[_Value]:
    """The SQL and the type for each name, which may be that of a column or of a field such as ``request.features``."""
    types = {field.name.lower(): field.dataType for field in rows.schema}
    types |= {field.name: field.dataType for field in rows.schema}
    for name in names:
        if type := types.get(name) or types.get(name.lower()):
            yield quoted(name), type
        else:
            parts = (plain or escaped.replace("``", "`") for escaped, plain in _NAME_PART.findall(name))
            yield ".".join(map(quoted, parts)), find_column(rows, name, "input")[1].dataType


def _hash(terms: Sequence[str]) -> str:
    return f"xxhash64({', '.join(terms)})"


def _terms(sql: str, type: T.DataType, depth: int = 0) -> list[str]:
    """The SQL expressions that are hashed for one value."""
    if isinstance(type, T.StructType):
        fields = (_terms(f"{sql}.{quoted(field.name)}", field.dataType, depth) for field in type)
        return [f"isnull({sql})", *(term for terms in fields for term in terms)]
    if isinstance(type, T.MapType):
        entry = T.StructType().add("key", type.keyType).add("value", type.valueType)
        return _terms(f"map_entries({sql})", T.ArrayType(entry), depth)
    if isinstance(type, T.ArrayType):
        return [f"coalesce(array_size({sql}), -1)", *_element_terms(sql, type.elementType, depth)]
    if isinstance(type, T.StringType):  # Under a collation, 'a' and 'A' may hash alike.
        return [f"isnull({sql})", f"CAST({sql} AS BINARY)"]
    return [f"isnull({sql})", f"to_json({sql})" if type.typeName() == "variant" else sql]


def _element_terms(sql: str, type: T.DataType, depth: int) -> list[str]:
    each = f"_zs_element{depth}"
    if not isinstance(type, _NUMBERS):
        return [f"transform({sql}, {each} -> {_hash(_terms(each, type, depth + 1))})"]
    # Spark runs a lambda slowly, so only arrays that may hold a null get one. ``array_contains`` is false only if
    # the array holds neither a null nor the value, and -77 is a value that few arrays hold.
    may_hold_null = f"array_contains({sql}, -77Y) IS NOT FALSE"
    return [sql, f"CASE WHEN {may_hold_null} THEN transform({sql}, {each} -> isnull({each})) END"]


def _texts(sql: str, type: T.DataType) -> Iterator[str]:
    """The strings and binary values in a column or its fields, each of which may name a file."""
    if isinstance(type, T.StructType):
        for field in type:
            yield from _texts(f"{sql}.{quoted(field.name)}", field.dataType)
    elif isinstance(type, T.StringType | T.BinaryType):
        yield sql


def _file_hash(codec: PathCodec, limits: Limits, sql: str) -> Column:
    """Hashes the contents of the file that a row names, since those are the model's input."""

    def content_hash(path: bytes | None) -> str:
        with contextlib.suppress(DecodeError):  # Scoring will report this as the row's error.
            return xxhash.xxh64_hexdigest(codec.read(bytes(path or b""), limits))
        return ""

    return F.udf(content_hash, T.StringType(), useArrow=False)(F.expr(sql).cast("binary"))
