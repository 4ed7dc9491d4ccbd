"""Tables drawn by seed, with columns of every Spark type."""

import datetime
from decimal import Decimal

import pandas as pd

ROWS = 120
WORDS = ["basic", "pro", "Gold ", "01067", "a b", "né"]
DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(days=40 * step) for step in range(6)]
TIMES = [datetime.datetime(2024, 1, 1, 6) + datetime.timedelta(hours=531 * step) for step in range(6)]

VALUES = {
    "tinyint": lambda random: random.randint(0, 5),
    "smallint": lambda random: random.randint(-300, 300),
    "int": lambda random: random.choice([7, 10, 20, 35, 10115]),
    "bigint": lambda random: random.choice([1, 2, 3, 2**40 + 1]),
    "float": lambda random: round(random.gauss(50, 15), 1),
    "double": lambda random: random.choice([0.07, 0.1, 0.35, 2.0, random.random()]),
    "decimal(6, 2)": lambda random: Decimal(random.randint(0, 999)) / 100,
    "boolean": lambda random: random.random() < 0.5,
    "string": lambda random: random.choice(WORDS),
    "date": lambda random: random.choice(DAYS),
    "timestamp": lambda random: random.choice(TIMES),
    "timestamp_ntz": lambda random: random.choice(TIMES),
    "binary": lambda random: random.choice(WORDS).encode(),
    "array<int>": lambda random: [random.randint(0, 9) for _ in range(random.randint(0, 3))],
    "array<string>": lambda random: random.sample(WORDS, random.randint(0, 3)),
    "map<string, double>": lambda random: {word: random.random() for word in random.sample(WORDS, 2)},
    "struct<n: double, word: string>": lambda random: {"n": random.random(), "word": random.choice(WORDS)},
}
NUMBERS = list(VALUES)[:6]
IN_CSV = list(VALUES)[:11]
IN_JSON = [type for type in VALUES if type != "binary"]
NAMES = ["age", "unit price", "Zip", "b", "plan", "x.y", "größe"]


def draw_table(random, types):
    """Each column's name with its type, and the rows."""
    only_numbers, has_nulls = random.random() < 0.25, random.random() < 0.6
    names = random.sample(NAMES, random.randint(2, 5))
    schema = {
        name: random.choice(NUMBERS if only_numbers or random.random() < 0.3 else types) for name in names
    }
    shares = {name: random.choice([0, 0.02, 0.2]) * has_nulls for name in names}
    rows = [
        {
            name: None if random.random() < shares[name] else VALUES[type](random)
            for name, type in schema.items()
        }
        for _ in range(ROWS)
    ]
    return schema, [row for row in rows if any(value is not None for value in row.values())]


def on_spark(spark, schema, rows):
    ddl = ", ".join(f"`{name}` {type}" for name, type in schema.items())
    return spark.createDataFrame([tuple(row.values()) for row in rows], ddl).coalesce(1)


def with_other_dtypes(random, frame):
    """As a frame that was prepared in pandas may have them."""
    frame = frame.copy()
    for name, column in frame.items():
        kind = pd.api.types.infer_dtype(column)
        if kind in ("string", "integer") and random.random() < 0.3:
            frame[name] = column.astype(pd.CategoricalDtype(ordered=random.random() < 0.2))
        elif kind == "string" and random.random() < 0.4:
            frame[name] = column.astype(object).where(column.notna(), None)
        elif kind == "date" and random.random() < 0.5:
            frame[name] = pd.to_datetime(column)
        elif random.random() < 0.15:
            frame[name] = column.convert_dtypes()
    return frame.set_axis(range(len(frame), 0, -1))
