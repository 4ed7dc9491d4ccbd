"""The bindings in which Arrow data never meets pandas: ``mapInArrow`` and ``arrow_udf``."""

# No postponed annotations here: Spark reads a UDF's kind from its type hints.

from collections.abc import Callable, Iterable, Iterator, Sequence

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
        for _, results in task.score(batch if isinstance(batch, tuple) else (batch,) for batch in batches):
            yield pa.StructArray.from_arrays(results, fields=fields)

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
    columns = [*inputs, *(column for column, _ in kept)]
    sent = df.select(*(column.alias(f"c{position}") for position, column in enumerate(columns)))
    results = spark_struct(task.schema, names)
    # By position, since two kept columns may share a name.
    fields = enumerate([*(field for _, field in kept), *results])
    schema = T.StructType([T.StructField(f"c{n}", field.dataType, field.nullable) for n, field in fields])
    output_names = schema.names

    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return scored_batches(task, (batch.columns for batch in batches), width, output_names)

    scored = sent.mapInArrow(score, schema)
    named = zip(output_names, [*(field for _, field in kept), *results], strict=True)
    return scored.select(*(F.col(at).alias(field.name, metadata=field.metadata) for at, field in named))


def scored_batches(
    task: Work, batches: Iterable[Sequence[pa.Array]], width: int, names: list[str]
) -> Iterator[pa.RecordBatch]:
    """The columns after the first ``width``, followed by the results."""
    for columns, results in task.score(batches):
        yield pa.RecordBatch.from_arrays([*columns[width:], *results], names=names)
