"""One drawn model through one route, judged against what its user would get without this package."""

import contextlib
import io
import json
import random as randoms
import re
import warnings
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pandas as pd

import zoo_spark_serving as zs
from tests.conformance import tables
from tests.conformance.models import draw_model
from zoo_spark_serving.cli.main import main
from zoo_spark_serving.streaming import FileSource, ForeachBatchSink, serve

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
ROUTES = ("predict", "transform", "saved", "csv", "events")
NAMES_A_CURE = re.compile(r"\b(pass|give|cast|fill|list) ", re.IGNORECASE)


@dataclass
class Verdict:
    outcome: str
    model: object
    detail: str = ""


def judge(route, seed, spark, folder):
    random = randoms.Random(f"{route} {seed}")
    while True:
        types = {"csv": tables.IN_CSV, "events": tables.IN_JSON}.get(route, list(tables.VALUES))
        schema, rows = tables.draw_table(random, types)
        frame, score = globals()[f"_{route}"](random, spark, folder, schema, rows)
        if drawn := draw_model(random, frame):
            break
    model, method, expected = drawn
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scored = score(model, method)
    except zs.ScoringError as error:
        return Verdict(REFUSED if NAMES_A_CURE.search(str(error)) else WRONG, model, f"{schema}: {error}")
    assert len(scored) == len(expected)
    # A row's rounding may depend on its batch, which an ill-conditioned model enlarges.
    allowed = 1e-4 * np.abs(expected).max()
    for row, ((prediction, error), wanted) in enumerate(zip(scored, expected, strict=True)):
        if error is None and not np.allclose(np.ravel(prediction), np.ravel(wanted), rtol=0, atol=allowed):
            return Verdict(WRONG, model, f"{schema}: {rows[row]} got {prediction}, and not {wanted}")
    errors = [error for _, error in scored if error]
    return (
        Verdict(REFUSED, model, f"{schema}: {len(errors)} rows: {errors[0]}")
        if errors
        else Verdict(RIGHT, model)
    )


def held(random, model, method, folder):
    """The model as an object, a file, an MLflow model, a function or a member."""
    way = random.choice(["object"] * 6 + ["file", "mlflow", "function", "member"])
    if way == "file":
        (folder / "model.pkl").write_bytes(cloudpickle.dumps(model))
        return zs.Model(folder / "model.pkl", method=method)
    if way == "mlflow":
        import mlflow.sklearn

        mlflow.sklearn.save_model(
            model, folder / "mlflow", pip_requirements=[], serialization_format="cloudpickle"
        )
        return zs.Model(folder / "mlflow", method=method)
    if way == "function":
        return zs.Model(lambda frame: getattr(model, method)(frame), takes="table")
    return (
        zs.Split([zs.Model(model, method=method)], key=None)
        if way == "member"
        else zs.Model(model, method=method)
    )


def pairs(rows):
    return [(row["prediction"], row["error"]) for row in rows]


def _predict(random, spark, folder, schema, rows):
    frame = tables.with_other_dtypes(random, tables.on_spark(spark, schema, rows).toPandas())

    def score(model, method):
        return pairs(zs.Scorer(held(random, model, method, folder), trust=True).predict(frame).to_pylist())

    return frame, score


def _transform(random, spark, folder, schema, rows):
    df = tables.on_spark(spark, schema, rows)

    def score(model, method):
        scorer = zs.Scorer(held(random, model, method, folder), trust=True)
        return pairs(scorer.transform(df, keep=random.choice([None, []])).collect())

    return df.toPandas(), score


def _saved(random, spark, folder, schema, rows):
    df = tables.on_spark(spark, schema, rows)

    def score(model, method):
        scorer = zs.Scorer(zs.Model(model, method=method))
        scorer.transform(df)
        scorer.save(folder / "saved")
        return pairs(zs.Scorer(folder / "saved", trust=True).transform(df, keep=[]).collect())

    return df.toPandas(), score


def _csv(random, spark, folder, schema, rows):
    pd.DataFrame(rows, dtype=object).to_csv(folder / "in.csv", index=False, na_rep=random.choice(["", "NA"]))

    def score(model, method):
        (folder / "model.pkl").write_bytes(cloudpickle.dumps(model))
        paths = {"model": "model.pkl", "input": "in.csv", "output": "out.jsonl"}
        arguments = [f"--{flag}={folder / name}" for flag, name in paths.items()]
        with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(io.StringIO()):
            status = main(
                ["score", "--trust", f"--method={method}", f"--column={','.join(schema)}", *arguments]
            )
        if status:
            raise zs.ConfigError(said.getvalue()[-600:])
        return pairs(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))

    return pd.read_csv(folder / "in.csv", float_precision="round_trip"), score


def _events(random, spark, folder, schema, rows):
    lines = [
        json.dumps(row, default=lambda value: value.isoformat() if hasattr(value, "year") else float(value))
        for row in rows
    ]
    (folder / "in").mkdir(exist_ok=True)
    (folder / "in" / "events.jsonl").write_text("\n".join(lines))
    events = list(map(json.loads, lines))

    def score(model, method):
        scorer, got = zs.Scorer(zs.Model(model, method=method)), []
        if "learnt from" in repr(scorer) or "any columns" in repr(scorer) or random.random() < 0.3:
            fitted_on = pd.DataFrame(events)
            example = next(iter(fitted_on.dropna().to_dict("records")), events[0])
            scorer = zs.Scorer(zs.Model(model, method=method), example=example)
        sink = ForeachBatchSink(lambda scored, batch: got.extend(scored.collect()))
        options = {"checkpoint": folder / "state", "until_caught_up": True, "spark": spark}
        try:
            serve(scorer, FileSource(folder / "in"), sink, **options).awaitTermination()
        except zs.ScoringError:
            raise
        except Exception as error:  # The query has stopped, and Spark's exception holds ours.
            raise zs.ModelError(str(error)[-600:]) from error
        return pairs(got)

    return pd.DataFrame(events), score
