"""Texts that are cut are counted, and the pieces of ``long_text="chunk"`` are never cut."""

import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import zoo_spark_serving as zs
from tests.models.kinds.huggingface import tiny_tasks as tiny
from tests.models.kinds.tiny_transformers import tiny_bert
from tests.models.packaging import predictions
from tests.processing.test_long_texts import prose, step_and_original, trained
from zoo_spark_serving.core import tally
from zoo_spark_serving.core.tally import COUNTED, counting
from zoo_spark_serving.devices.sharing import shared_as
from zoo_spark_serving.models.base import Placement
from zoo_spark_serving.processing import Tokenize
from zoo_spark_serving.reading.base import ONE_COLUMN
from zoo_spark_serving.sandbox.client import SandboxPool
from zoo_spark_serving.sandbox.launch import Executor
from zoo_spark_serving.sandbox.surroundings import Surroundings
from zoo_spark_serving.scorer import planner_of
from zoo_spark_serving.scoring.pipeline import Pipeline
from zoo_spark_serving.scoring.shipped import ShippedModel
from zoo_spark_serving.scoring.supervisor import SupervisedJob, Supervisor, SupervisorState

KINDS = ["wordpiece", "bytes", "marked", "unsplit"]


def cut_texts(model, texts):
    job = planner_of(zs.Scorer(model)).plan(ONE_COLUMN, timings=True)
    return counted_in(Pipeline(job.plan, job.steps, job.load(Placement()), Placement()).score([[texts]]))


def counted_in(slices):
    """The count that a worker sends home."""
    counts = [each.results["timings"][0].as_py()["counts"] for each in slices]
    return sum(each[COUNTED.index("cut_texts")] for each in counts if each)


@pytest.mark.parametrize("has_special_tokens", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_tokenize_counts_the_texts_that_lose_a_token(kind, has_special_tokens):
    original = trained(kind)
    original.post_processor = original.post_processor if has_special_tokens else None
    step, texts = Tokenize(original, 8), [prose(seed, seed % 7) + " a" * (seed % 9) for seed in range(150)]
    for rows in ([[text] for text in [*texts, prose(0, 500)]], [[text, "a"] for text in texts]):
        with counting(Counter()) as counts:
            step(np.array(rows, object))
        assert 0 < counts["cut_texts"] == sum(len(original.encode(*row)) > 8 for row in rows) < len(rows)


@pytest.fixture(scope="module", params=KINDS)
def step_and_tokenizer(request):
    return step_and_original(request.param, 12)[0], trained(request.param)


@given(seed=st.integers(0, 10**6), words=st.integers(0, 25))
def test_pieces_cover_the_text_and_fit(step_and_tokenizer, seed, words):
    (step, tokenizer), text = step_and_tokenizer, prose(seed, words)
    pieces = [text[start:end] for start, end in step.pieces(text)]
    assert "".join(pieces) == text and (all(pieces) or pieces == [""])
    assert max(len(tokenizer.encode(piece)) for piece in pieces) <= 12


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "options", "most_words"),
    [
        (tiny.classifier, {"long_text": "cut"}, 510),
        (tiny.classifier, {"params": {"truncation": True, "max_length": 9}}, 7),
        (tiny.classifier, {"task": "zero-shot-classification", "params": {"candidate_labels": ["ok"]}}, 504),
        (tiny.entities, {"long_text": "cut"}, 510),
        (tiny.t5, {"params": {"truncation": True, "max_new_tokens": 2}}, 32),
        (tiny.language_model, {"long_text": "cut", "params": {"max_new_tokens": 4}}, 60),
        (tiny_bert, {"task": "sentence-similarity", "params": {"prompt": "a film "}}, 508),
    ],
)
def test_each_cut_row_counts_once_even_beside_a_bad_one(make, options, most_words, tmp_path):
    texts = ["ok " * (most_words + more) for more in (1, 0, 9, -1)]
    assert cut_texts(zs.Model(make(tmp_path), **options), [*texts, "a" * 2**21, None]) == 2


@pytest.mark.long
def test_the_report_counts_them(spark, tmp_path):
    step = Tokenize(
        transformers.AutoTokenizer.from_pretrained(tiny_bert(tmp_path / "bert")), 6, outputs=["input_ids"]
    )
    scorer = zs.Scorer(zs.Model(lambda ids: ids[:, 0], prompt="a {text}"), preprocess=step)
    df = spark.createDataFrame([("ok " * n,) for n in range(10)] + [(None,)], "text string")
    report = scorer.run(df, path=tmp_path / "out", progress=False)
    assert (report.cut_texts, report.failed) == (6, 1)


@pytest.mark.long
@pytest.mark.parametrize("way", ["name", "prompt", "document"])
def test_a_pieces_embedding_is_the_librarys_own_of_all_its_tokens(way):
    from sentence_transformers import SentenceTransformer

    name, text = "sentence-transformers/all-MiniLM-L6-v2", prose(3, 100) + "Unbelievably naïve. " * 40
    original, options, before = SentenceTransformer(name, device="cpu"), {}, ""
    if way == "prompt":  # Without a space, the prompt and the first word make a word of more tokens.
        original.max_seq_length, before, text = 12, "x", "television understanding government " * 9
        options = {"params": {"prompt": before}}
    elif way == "document":
        if not hasattr(original[0], "document_length"):
            pytest.skip("this sentence-transformers has no limit for documents")
        original.prompts, original[0].document_length, before = {"passage": "a passage: "}, 40, "a passage: "
        options, text = {"method": "encode_document"}, text[:600]
    model = zs.Model(f"hf://{name}" if way == "name" else original, long_text="chunk", **options)
    (pieces,) = predictions(zs.Scorer(model), [text])
    texts = [text[piece["start"] : piece["end"]] for piece in pieces]
    limit = 40 if way == "document" else original.max_seq_length
    assert len(texts) > 1 and "".join(texts) == text
    assert max(len(original.tokenizer.encode(before + each)) for each in texts) <= limit
    expected = original.encode([before + each for each in texts])
    np.testing.assert_allclose([piece["prediction"] for piece in pieces], expected, atol=1e-5)


@pytest.mark.long
def test_counts_come_back_from_a_gpus_process_also_when_it_joins_batches():
    def model(x):
        time.sleep(0.01)
        tally.count({"cut_texts": len(x)})
        return x

    job = planner_of(zs.Scorer(model, example=[1.0])).plan(ONE_COLUMN, timings=True)
    shipped = ShippedModel.pack(job.recipe, job.pickled(), job.steps, job.instance)
    places = Placement("cpu", 1), Surroundings.here(), Executor.here(), shared_as(f"stand-in {uuid.uuid4()}")

    def task(_):
        supervisor = Supervisor(
            SupervisedJob(job.plan, shipped, *places), SandboxPool(), SupervisorState.start(job.plan)
        )
        return counted_in(supervisor.score([pa.array([[float(at)] for at in range(5)])] for _ in range(20)))

    with ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(task, range(3))) == 300


def test_a_repeated_text_is_cut_once_and_counts_for_each_of_its_rows(monkeypatch):
    monkeypatch.setattr("zoo_spark_serving.scoring.batching.repeats._SECONDS_EACH", 0)
    step, seen = Tokenize(trained("wordpiece"), 8), []
    texts = [prose(1, 50)] * 5 + ["a"] * 5 + [prose(2, 50), "a a"] * 2 + [prose(3, 50)]
    scorer = zs.Scorer(
        lambda input_ids, attention_mask: seen.extend(input_ids) or attention_mask.sum(1), preprocess=step
    )
    job = planner_of(scorer).plan(ONE_COLUMN, timings=True)
    seen.clear()
    assert counted_in(Pipeline(job.plan, job.steps, job.load(Placement()), Placement()).score([[texts]])) == 8
    assert len(seen) == 5
