"""sentence-transformers' live objects, prompts and T5 encoders, and pairs of texts from two columns."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import zoo_spark_serving as zs
from tests.models.kinds.huggingface import tiny_tasks as tiny
from tests.models.kinds.huggingface.tiny_tasks import PROMPTS, assert_same
from tests.models.kinds.tiny_transformers import TEXTS, tiny_bert
from tests.models.packaging import predictions
from zoo_spark_serving.processing import Tokenize

pytestmark = pytest.mark.filterwarnings("error:.*(will need trust|mixes rows|is random)")

QUERIES = ["a film", "ok", "dull", "it was", "and"]


def sentence_model(encoder, folder, **settings):
    stages = [modules.Transformer(encoder), modules.Pooling(8, "mean", include_prompt=False)]
    model = SentenceTransformer(modules=stages, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompted")
    prompts = {"query": "it was ", "document": "a film , ", "other": "dull "}
    model = sentence_model(
        tiny_bert(folder / "bert"), folder / "model", prompts=prompts, default_prompt_name="other"
    )
    return model, folder / "model"


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "encode_query"},
        {"params": {"prompt_name": "document", "normalize_embeddings": True, "truncate_dim": 4}},
    ],
    ids=str,
)
def test_prompts_from_the_object_the_folder_and_a_saved_copy(options, prompted, tmp_path):
    model, folder = prompted
    expected = getattr(model, options.get("method", "encode"))(TEXTS, **options.get("params", {}))
    zs.Scorer(zs.Model(folder, **options)).save(tmp_path)
    for source in zs.Model(model, **options), zs.Model(folder, **options), tmp_path:
        np.testing.assert_allclose(predictions(zs.Scorer(source), TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"prompt_name": "qury"}}, "did you mean 'query'"),
        ({"params": {"prompt_name": "query", "prompt": "a"}}, "no effect beside prompt"),
        ({"params": {"precision": "int8"}}, "ranges from each batch"),
        ({"params": {"normalise_embeddings": True}}, "did you mean 'normalize_embeddings'"),
        ({"method": "similarity"}, "cannot score by similarity"),
        ({"task": "text-ranking"}, "was asked for"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, message, prompted):
    with pytest.raises(zs.ConfigError, match=message):
        zs.Scorer(zs.Model(prompted[0], **options))


def test_a_model_that_would_open_paths_in_texts_is_refused(prompted, monkeypatch):
    monkeypatch.setattr(SentenceTransformer, "modalities", ["text", "image"])
    with pytest.raises(zs.ConfigError, match="file or URL"):
        zs.Scorer(prompted[0])


def test_behind_a_tokenizer_the_object_is_still_a_module(prompted):
    model = prompted[0]
    scorer = zs.Scorer(
        model, preprocess=Tokenize(model.tokenizer), postprocess=lambda o: o["sentence_embedding"]
    )
    np.testing.assert_allclose(predictions(scorer, PROMPTS), model.encode(PROMPTS, prompt=""), atol=1e-5)


def test_a_t5_encoder(tmp_path):
    model = sentence_model(tiny.t5(tmp_path / "t5", transformers.T5EncoderModel), tmp_path / "model")
    zs.Scorer(tmp_path / "model").save(tmp_path / "saved")
    for source in model, tmp_path / "model", tmp_path / "saved":
        np.testing.assert_allclose(predictions(zs.Scorer(source), PROMPTS), model.encode(PROMPTS), atol=1e-5)


def test_a_cross_encoder_gives_its_own_score_as_an_object_or_with_its_task(tmp_path):
    folder = tiny.classifier(tmp_path / "bert", {0: "match"})
    model = CrossEncoder(folder, activation_fn=torch.nn.Identity(), device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    ranking = zs.Model(tmp_path / "model", task="text-ranking")
    zs.Scorer(ranking).save(tmp_path / "saved")
    expected = model.predict(list(zip(QUERIES, PROMPTS, strict=True)))
    for source in model, ranking, tmp_path / "saved":
        scorer = zs.Scorer(source)
        for columns in {"passage": PROMPTS, "query": QUERIES}, {"question": QUERIES, "answer": PROMPTS}:
            np.testing.assert_allclose(predictions(scorer, columns), expected, atol=1e-5)


def test_a_classifier_takes_one_column_or_two_without_inputs(tmp_path):
    folder = tiny.classifier(tmp_path / "bert", {0: "match"})
    live, scorer = transformers.pipeline("text-classification", folder, device="cpu"), zs.Scorer(folder)
    pairs = [[live({"text": query, "text_pair": text})] for query, text in zip(QUERIES, PROMPTS, strict=True)]
    for first, second in ("text", "text_pair"), ("query", "text"), ("QUERY", "PASSAGE"):
        assert_same(predictions(scorer, {second: PROMPTS, first: QUERIES}), pairs)
    assert_same(predictions(scorer, {"b": QUERIES, "a": PROMPTS}), pairs)
    assert_same(predictions(scorer, PROMPTS), [live(text) for text in PROMPTS])
    with pytest.raises(zs.ConfigError, match="do not match"):
        zs.Scorer(tiny_bert(tmp_path / "plain")).predict({"a": QUERIES, "b": PROMPTS})
