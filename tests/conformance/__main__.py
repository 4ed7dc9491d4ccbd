"""A long run of the conformance suite: ``python -m tests.conformance predict=500 transform=200 first=1000``."""

import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from pyspark.sql import SparkSession

from tests.conformance.routes import RIGHT, ROUTES, WRONG, judge

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
os.environ["PYSPARK_PYTHON"], os.environ["PYTHONWARNINGS"] = sys.executable, "ignore"
counts = {name: int(count) for name, count in (each.split("=") for each in sys.argv[1:])}
first, tally = counts.pop("first", 0), Counter()
spark = SparkSession.builder.master("local[1]").config("spark.ui.showConsoleProgress", "false").getOrCreate()
spark.sparkContext.setLogLevel("OFF")
for route, count in (counts or dict.fromkeys(ROUTES, 100)).items():
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            verdict = judge(route, seed, spark, Path(folder))
        tally[route, verdict.outcome] += 1
        if verdict.outcome != RIGHT:
            print(
                verdict.outcome,
                route,
                seed,
                verdict.detail,
                "\n   ",
                " ".join(repr(verdict.model).split()),
                flush=True,
            )
    print(route, {outcome: number for (each, outcome), number in tally.items() if each == route}, flush=True)
sys.exit(any(outcome == WRONG for _, outcome in tally))
