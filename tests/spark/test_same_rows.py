"""Seeded rows of every column type: each binding answers as the function does on that row alone."""

import math
import random
import re
from decimal import Decimal

import numpy as np
import pytest
from pyspark.sql import functions as F

import zoo_spark_serving as zs
from zoo_spark_serving.spark.pandas_udf import type_named
from zoo_spark_serving.spark.schema import has_arrow_udf

pytestmark = pytest.mark.filterwarnings("ignore:the DataFrame has", "ignore:.*pandas >= 3")

ROWS = 40
FLOATS = [0.0, -0.0, 1.5, float(np.float32(0.1)), -(2.0**100), 2.0**-140, math.nan, math.inf, -math.inf]
UTF8 = [b"", b"NaN", b"null", b'a, "b"\n\\', "é\ufffd😀".encode()]
LEAVES = {
    "boolean": ("bool", [False, True]),
    "tinyint": ("int8", [-128, 0, 127]),
    "smallint": ("int16", [-(2**15), 1, 2**15 - 1]),
    "int": ("int32", [-(2**31), 2, 2**31 - 1]),
    "bigint": ("int64", [-(2**63), 3, 2**53 + 1, 2**63 - 1]),
    "float": ("float32", FLOATS),
    "double": ("float64", [*FLOATS, 0.1, 1e308, 5e-324]),
    "decimal(9,2)": ("float64", [Decimal("0.25"), Decimal("-1234567.5"), Decimal(0)]),
    "string": ("string", [*UTF8, b"\xff", b"a\xc3"]),
    "binary": ("bytes", [b"", b"\x00\xff\x10", b"AP8Q", "é".encode()]),
}


def drawn(seed, leaf, shape):
    if seed.random() < 0.08:
        return None
    if not shape:
        return seed.choice(LEAVES[leaf][1])
    return [drawn(seed, leaf, shape[1:]) for _ in range(shape[0] if seed.random() < 0.9 else 0)]


def as_given(value, leaf, shape):
    """What the function should get. Raises ValueError for a bad row."""
    if value is None or (shape and len(value) != shape[0]):
        raise ValueError(value)
    if shape:
        return [as_given(part, leaf, shape[1:]) for part in value]
    return value.decode() if leaf == "string" else float(value) if "decimal" in leaf else value


def tell(*inputs):
    return np.array([ascii([x[row : row + 1].tolist()[0] for x in inputs]) for row in range(len(inputs[0]))])


class Case:
    """A column of one leaf type, or a struct of two."""

    def __init__(self, *fields):
        self.fields = dict(zip("xy", fields, strict=False))
        types = {
            x: "array<" * len(shape) + leaf + ">" * len(shape) for x, (leaf, shape) in self.fields.items()
        }
        self.type = types["x"] if len(fields) == 1 else "struct<x:{x},y:{y}>".format(**types)
        seed = random.Random(self.type)
        self.rows = [tuple(drawn(seed, *field) for field in fields) for _ in range(ROWS)]
        self.values = self.rows if len(fields) > 1 else [row[0] for row in self.rows]

    def scorer(self):
        inputs = {x: zs.TensorSpec(LEAVES[leaf][0], shape) for x, (leaf, shape) in self.fields.items()}
        return zs.Scorer((lambda x: tell(x)) if len(inputs) == 1 else lambda x, y: tell(x, y), inputs=inputs)

    def answer(self, row):
        try:
            return ascii(
                [as_given(value, *field) for value, field in zip(row, self.fields.values(), strict=True)]
            )
        except ValueError:
            return None


ARRAYS = [(leaf, (2,)) for leaf in LEAVES] + [(leaf, (1, 2)) for leaf in ("int", "bigint", "float", "string")]
GROUPS = {
    "scalars": [[(leaf, ())] for leaf in LEAVES],
    "arrays": [[array] for array in ARRAYS],
    "structs": [[(leaf, ()), ARRAYS[n - 1]] for n, leaf in enumerate(LEAVES)],
}


def frame(spark, group):
    """Strings are made from bytes, so some are not UTF-8."""
    types = (f"c{n} {case.type.replace('string', 'binary')}" for n, case in enumerate(group))
    df = spark.createDataFrame(list(zip(*(case.values for case in group), strict=True)), ", ".join(types))
    return df.select(*(F.col(f"c{n}").cast(case.type) for n, case in enumerate(group))).coalesce(1)


def by_transform(df, scorers):
    return [scorer.transform(df, name, keep=[]).collect() for name, scorer in scorers.items()]


def by_udf(df, scorers):
    scored = df.select(*(scorer.udf()(name) for name, scorer in scorers.items()))
    return zip(*scored.collect(), strict=True)


def by_sql(df, scorers):
    for name, scorer in scorers.items():
        scorer.register(df.sparkSession, f"tell_{name}")
    return zip(*df.selectExpr(*(f"tell_{name}({name})" for name in scorers)).collect(), strict=True)


def may_be_refused(case, row):
    """By SQL before Spark 4.1, which goes through pandas unguarded."""
    return "nan" in repr(row) or ("bigint" in case.type and re.search(r"\d{16}", repr(row)))


@pytest.mark.long
@pytest.mark.parametrize("score", [by_transform, by_udf, by_sql])  # mapInArrow, pandas and arrow_udf
@pytest.mark.parametrize("group", GROUPS)
def test_each_row_gets_its_own_answer_or_an_error(spark, monkeypatch, group, score):
    is_unguarded = score is by_sql and not has_arrow_udf()
    if is_unguarded:  # Spark itself fails on the others
        monkeypatch.setitem(LEAVES, "string", ("string", UTF8))
    cases = [Case(*fields) for fields in GROUPS[group]]
    scored = score(frame(spark, cases), {f"c{n}": case.scorer() for n, case in enumerate(cases)})
    wrong = []
    for case, results in zip(cases, scored, strict=True):
        for row, result in zip(case.rows, results, strict=True):
            assert (result.prediction is None) != (result.error is None)
            is_excused = is_unguarded and result.error and may_be_refused(case, row)
            if result.prediction != case.answer(row) and not is_excused:
                wrong.append((case.type, row, result.prediction, result.error))
    assert not wrong


def test_field_names_that_look_like_types(spark):
    name = spark.sql("select typeof(struct(1 as date, 1 as `a:b, c>`, 1 as time))").first()[0]
    assert [field.name for field in type_named(name)] == ["date", "a:b, c>", "time"]


@pytest.mark.parametrize(
    "name", ["interval day", "array<variant>", "struct<a:int,b:map<int,int>>", "struct<a:time(6)>"]
)
def test_udf_refuses_the_types_that_transform_refuses(name):
    with pytest.raises(zs.ConfigError, match="cannot be a model's input"):
        type_named(name)


def test_udf_refuses_dates_for_a_model_of_tensors(spark):
    udf = zs.Scorer(abs, inputs={"x": zs.TensorSpec("float64")}).udf()
    with pytest.raises(Exception, match=r"is date32.*expected numbers"):
        spark.range(1).coalesce(1).select(udf(F.current_date())).collect()
