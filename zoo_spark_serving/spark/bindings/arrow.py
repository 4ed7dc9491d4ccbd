"""The bindings in which Arrow data never meets pandas: ``mapInArrow`` and ``arrow_udf``."""

# No postponed annotations here: Spark reads a UDF's kind from its type hints.

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ..schema import spark_struct
from ..task import Work


def has_arrow_udf() -> bool:
    return hasattr(F, "arrow_udf")


def arrow_udf(task: Work) -> Callable[..., Column]:
    fields = list(task.schema)

    def score(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        for scored in task.score(batch if isinstance(batch, tuple) else (batch,) for batch in batches):
            yield pa.StructArray.from_arrays(list(scored.results.values()), fields=fields)

    # Otherwise a filter on the result makes Spark score every row twice.
    return F.arrow_udf(score, spark_struct(task.schema)).asNondeterministic()


def map_in_arrow(
    task: Work,
    df: DataFrame,
    inputs: Sequence[Column],
    width: int,
    kept: Sequence[tuple[Column, T.StructField]],
    names: list[str],
) -> DataFrame:
    """``width`` is the number of inputs that ``task`` makes of those that are sent."""
    # The columns go by position, since two kept ones may share a name. One call renames them all, where an
    # alias for each would take dozens of calls to the JVM.
    columns = [*inputs, *(column for column, _ in kept)]
    sent = df.select(*columns).toDF(*_numbered(len(columns)))
    fields = [*(field for _, field in kept), *spark_struct(task.schema, names)]
    numbered = _numbered(len(fields))
    schema = T.StructType(
        [
            T.StructField(name, field.dataType, field.nullable, field.metadata)
            for name, field in zip(numbered, fields, strict=True)
        ]
    )

    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for scored in task.score(batch.columns for batch in batches):
            yield pa.RecordBatch.from_arrays(
                [*scored.inputs[width:], *scored.results.values()], names=numbered
            )

    return sent.mapInArrow(score, schema).toDF(*(field.name for field in fields))


def _numbered(count: int) -> list[str]:
    return [f"c{position}" for position in range(count)]
