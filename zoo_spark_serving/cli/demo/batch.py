"""The batch demo: the two lines that a user would write, on real data with some broken payloads."""

from __future__ import annotations

import argparse
import json
import time

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from ...batch.report import Report, totals_line
from ...codecs import encode
from ...processing import Argmax
from ...scorer import Scorer
from ..session import spark_session
from .digits import Digits, train

REPEATS = 200
_SCHEMA = "id int, sent_as string, label int, payload binary"


def run(args: argparse.Namespace) -> int:
    with spark_session("zoo-spark-serving demo", verbose=args.verbose) as spark:
        print("Training a 64-64-10 network on scikit-learn's handwritten digits ...", flush=True)
        digits = train()
        requests = spark.createDataFrame(_requests(digits), _SCHEMA)

        scorer = Scorer(digits.model, postprocess=Argmax())
        scored = scorer.transform(requests, "payload", keep=["id", "sent_as", "label"])

        print('Scoring digits that it has not seen: scorer.transform(requests, "payload")\n', flush=True)
        _show(scored.collect())
        print(f"\nAgain, with each request {REPEATS} times over:", flush=True)
        print(_measure(scorer, requests))
    return 0


def _requests(digits: Digits) -> list[tuple[int, str, int | None, bytearray | None]]:
    """One column that mixes Zoo's Arrow and JSON requests, and five broken ones."""
    requests: list[tuple[str, int | None, bytes | str | None]] = []
    for index, (image, label) in enumerate(zip(digits.images, digits.labels, strict=True)):
        format = "zoo-json" if index % 2 else "zoo-arrow"
        requests.append((format, int(label), encode({"pixels": image}, format)))
    image = digits.images[0]
    requests += [
        ("63 pixels", None, encode({"pixels": image[:63]}, "zoo-arrow")),
        ("cut JSON", None, encode({"pixels": image}, "zoo-json")[:100]),
        ("ragged JSON", None, json.dumps({"instances": [{"pixels": [[0.5] * 32, [0.5] * 31]}]})),
        ("a file path", None, "/data/digits/seven.png"),
        ("null", None, None),
    ]
    return [(index, how, label, _binary(payload)) for index, (how, label, payload) in enumerate(requests)]


def _binary(payload: bytes | str | None) -> bytearray | None:
    return None if payload is None else bytearray(payload.encode() if isinstance(payload, str) else payload)


def _show(rows: list[Row]) -> None:
    good, bad = [row for row in rows if row.error is None], [row for row in rows if row.error is not None]
    print(f"{'id':>4}  {'sent as':<12} label  prediction")
    for row in good[:6]:
        print(f"{row.id:>4}  {row.sent_as:<12} {row.label:>5}  {row.prediction:>10}")
    right = sum(row.prediction == row.label for row in good)
    print(f"\nAccuracy: {right / max(len(good), 1):.1%} ({right} of {len(good)})")
    print(f"\n{len(bad)} rows failed, and cost no other row:")
    for row in bad:
        print(f"{row.id:>4}  {row.sent_as:<12} {row.error.stage}: {row.error.message}")


def _measure(scorer: Scorer, requests: DataFrame) -> str:
    repeated = requests.withColumn("copy", F.explode(F.sequence(F.lit(1), F.lit(REPEATS))))
    scored = scorer.transform(repeated, "payload", keep=["id"])
    start = time.perf_counter()
    rows, failed = scored.agg(F.count("id"), F.count("error")).first()
    return totals_line(Report(rows, failed, time.perf_counter() - start))
