"""Hugging Face tasks beside their library in a pandas UDF: ``python -m benchmarks.tasks [entities|generation|chat]``.

``--rows`` and ``--rounds`` set the size.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

import zoo_spark_serving as zs

from . import datasets
from .harness import collected, drain, interleaved, report, session, use_pool

ROUNDS, BATCH = 3, 32
NER, FLAN, SMOL = "dslim/bert-base-NER", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPED, GREEDY = {"aggregation_strategy": "simple"}, {"max_new_tokens": 16, "do_sample": False}
ENTITIES = "array<struct<entity_group: string, score: float, word: string, start: int, end: int>>"

Answer = Callable[[list[str]], list[Any]]


def entities() -> Answer:
    from transformers import pipeline

    find = pipeline("ner", NER, device="cpu", batch_size=BATCH, **GROUPED)
    return lambda texts: [[{**each, "score": float(each["score"])} for each in row] for row in find(texts)]


def generation() -> Answer:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(FLAN), AutoTokenizer.from_pretrained(FLAN)

    def one_batch(texts: list[str]) -> list[str]:
        tokens = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **GREEDY)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    return lambda texts: [
        text for at in range(0, len(texts), BATCH) for text in one_batch(texts[at : at + BATCH])
    ]


def chat() -> Answer:
    from transformers import pipeline

    reply = pipeline("text-generation", SMOL, device="cpu", dtype="float32", batch_size=BATCH, **GREEDY)

    def answer(texts: list[str]) -> list[str]:
        chats = [[{"role": "user", "content": text}] for text in texts]
        return [row[0]["generated_text"] for row in reply(chats, return_full_text=False)]

    return answer


@dataclass(frozen=True)
class Work:
    model: str
    library: Callable[[], Answer]
    params: dict[str, Any] = field(default_factory=dict)
    type: str = "string"
    rows: int = 256


WORK = {
    "entities": Work(NER, entities, GROUPED, ENTITIES, rows=512),
    "generation": Work(FLAN, generation, GREEDY, rows=512),
    "chat": Work(SMOL, chat, GREEDY, rows=128),
}


@functools.cache
def loaded(name: str) -> Answer:
    """Once for each worker, with one thread as the scorer has."""
    import torch

    torch.set_num_threads(1)
    return WORK[name].library()


def library_udf(name: str) -> Any:
    from pyspark.sql.functions import pandas_udf

    @pandas_udf(WORK[name].type)
    def answer(texts: pd.Series) -> pd.Series:
        from benchmarks.tasks import loaded  # A copy from __main__ would load the model in every task.

        return pd.Series(loaded(name)(texts.tolist()))

    return answer


def without_scores(table: Any) -> list[Any]:
    rows = table.sort_by("id")["prediction"].to_pylist()
    return [[{**each, "score": 0} for each in row] if isinstance(row, list) else row for row in rows]


def race(spark: Any, name: str, rows: int, rounds: int) -> list[dict[str, Any]]:
    path = datasets.parquet("texts", rows, datasets.texts)
    scorer = zs.Scorer(zs.Model(f"hf://{WORK[name].model}", params=WORK[name].params))
    frames = {
        "pandas UDF": lambda df: df.select("id", library_udf(name)("x").alias("prediction")),
        "transform": lambda df: scorer.transform(df, "x", keep=["id"]),
    }

    def build(contender: str, few: bool = False) -> Any:
        use_pool(spark, f"{name}: {contender}")
        df = spark.read.parquet(path)
        return frames[contender](df.limit(4).repartition(2) if few else df)

    def run(contender: str, few: bool = False) -> None:
        drain(build(contender, few))

    expected, got = (without_scores(collected(build(contender))) for contender in frames)
    same = sum(ours == theirs for ours, theirs in zip(got, expected, strict=True))
    runs = {contender: functools.partial(run, contender) for contender in frames}
    seconds = interleaved(runs, rounds, wake=functools.partial(run, few=True))
    return [
        {
            "work": name,
            "rows": rows,
            "contender": contender,
            "rows/s": round(rows / taken, 1),
            "ratio": round(seconds["pandas UDF"] / taken, 2),
            "same answers": same,
        }
        for contender, taken in seconds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(WORK))
    parser.add_argument("--rows", type=int)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    for name in arguments.names or WORK:
        with session() as spark:
            report(f"tasks-{name}", race(spark, name, arguments.rows or WORK[name].rows, arguments.rounds))


if __name__ == "__main__":
    main()
