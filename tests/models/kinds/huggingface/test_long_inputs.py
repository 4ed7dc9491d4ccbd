"""A text past the model's limit, and a recording that does not say how long it is."""

import io

import numpy as np
import pytest
import soundfile
import torch
import transformers

import zoo_spark_serving as zs
from tests.models.kinds.huggingface import tiny_tasks as tiny
from tests.models.kinds.tiny_transformers import edit_json, tiny_bert
from tests.models.packaging import predictions
from zoo_spark_serving.models.kinds.huggingface.audio import decoded

LONG, SHORT = "it was a dull film , " * 60 + "and it was ok " * 150, "it was ok"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("model"), transformers.BertForSequenceClassification)


@pytest.fixture(scope="module")
def pipeline(folder):
    return transformers.pipeline("text-classification", folder, device="cpu", top_k=None)


def best(labels):
    return labels[0]["label"], pytest.approx(labels[0]["score"], abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("way", ["folder", "params", "live"])
def test_a_classifier_refuses_cuts_or_reads_in_pieces(folder, pipeline, way, tmp_path):
    source = {"folder": folder, "params": zs.Model(folder, params={"top_k": 2}), "live": pipeline}[way]
    for model in (source, zs.Model(source, long_text="error")):
        refused, answered = tiny.errors(zs.Scorer(model), [LONG, SHORT])
        assert "at most 512 tokens" in refused and 'long_text="cut"' in refused and not answered
    (cut,) = predictions(zs.Scorer(zs.Model(source, long_text="cut")), [LONG])
    assert best(cut) == best(pipeline([LONG], truncation=True, max_length=512)[0])

    scorer = zs.Scorer(zs.Model(source, long_text="chunk"))
    with pytest.warns(UserWarning, match="trust=True"):
        scorer.save(tmp_path / "saved")
    pieces, (whole,) = predictions(scorer, [LONG, SHORT])
    texts = [LONG[piece["start"] : piece["end"]] for piece in pieces]
    assert len(pieces) == 2 and "".join(texts) == LONG and (whole["start"], whole["end"]) == (0, len(SHORT))
    assert [best(piece["prediction"]) for piece in pieces] == list(map(best, pipeline(texts)))
    assert predictions(zs.Scorer(tmp_path / "saved", trust=True), [LONG]) == [pieces]


@pytest.mark.long
def test_embeddings_are_cut_as_their_library_does_unless_told_otherwise(tmp_path):
    from sentence_transformers import SentenceTransformer

    (model := SentenceTransformer(str(tiny_bert(tmp_path)), device="cpu")).max_seq_length = 100
    np.testing.assert_allclose(predictions(zs.Scorer(model), [LONG]), model.encode([LONG]), atol=1e-5)
    assert (
        "at most 100 tokens" in tiny.errors(zs.Scorer(zs.Model(model, long_text="error")), [LONG, SHORT])[0]
    )
    (pieces,) = predictions(zs.Scorer(zs.Model(model, long_text="chunk")), [LONG])
    expected = model.encode([LONG[piece["start"] : piece["end"]] for piece in pieces])
    np.testing.assert_allclose([piece["prediction"] for piece in pieces], expected, atol=1e-5)


class Forgetful(torch.nn.Module):
    """A layer that loses its setting when it is copied."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def __deepcopy__(self, memo):
        return Forgetful()

    def forward(self, values):
        return values * self.factor


@pytest.mark.long
@pytest.mark.parametrize("how", ["cut", "error", "chunk"])
def test_the_copy_is_compared_with_the_users_own_object(folder, how):
    live = transformers.pipeline("text-classification", folder, device="cpu")
    live.model.dropout = Forgetful(-3.0).eval()
    with pytest.raises(zs.ConfigError, match="does not answer as the model does"):
        zs.Scorer(zs.Model(live, long_text=how)).predict(tiny.PROMPTS)


@pytest.mark.long
def test_a_saved_classifier_still_knows_which_side_to_cut(tmp_path):
    folder = tiny.classifier(tmp_path / "model")
    edit_json(tmp_path / "model" / "tokenizer_config.json", truncation_side="left")
    zs.Scorer(folder).save(tmp_path / "saved")
    assert "at most 512 tokens" in tiny.errors(zs.Scorer(tmp_path / "saved"), [LONG, SHORT])[0]
    expected = best(
        transformers.pipeline("text-classification", folder, device="cpu")([LONG], truncation=True)
    )
    for source in folder, tmp_path / "saved":
        (cut,) = predictions(zs.Scorer(zs.Model(source, long_text="cut")), [LONG])
        assert best(cut) == expected


def test_a_model_without_a_tokenizer_has_no_use_for_it():
    with pytest.raises(zs.ConfigError, match="is for a Hugging Face model that takes text"):
        zs.Scorer(zs.Model(np.negative, long_text="cut"))


def test_a_model_that_is_padded_on_the_left_answers_as_it_does_alone(tmp_path):
    config = transformers.XLNetConfig(
        vocab_size=13, d_model=8, n_layer=1, n_head=2, d_inner=8, pad_token_id=0, initializer_range=1.0
    )
    tiny_bert(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="left")
    live = transformers.pipeline(
        "text-classification",
        transformers.XLNetForSequenceClassification(config).eval(),
        tokenizer=tokenizer,
        device="cpu",
    )
    assert list(map(best, predictions(zs.Scorer(live), tiny.PROMPTS))) == [
        best(live(text)) for text in tiny.PROMPTS
    ]


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (44_100, 2), (8_000, 1), (48_000, 1)])
def test_an_mp3_file_is_heard_whole_or_is_an_error(rate, channels):
    time = np.arange(4 * rate) / rate
    sound = 0.3 * np.sin(2000 * time) + 0.1 * np.random.default_rng(0).normal(size=len(time)) * (time < 1)
    soundfile.write(file := io.BytesIO(), np.column_stack([sound] * channels), rate, format="MP3")
    whole = file.getvalue()
    headless = whole[whole.index(whole[:2], whole.index(b"Xing") + 150) :]
    for data, seconds in (whole, 4), (headless, 4), (b"ID3\4\0\0\0\0\0\2ab" + headless, 4), (whole * 2, 8):
        assert len(decoded(data, rate, 60)) / rate == pytest.approx(seconds, abs=0.6)
    with pytest.raises(zs.InputError, match="cut off"):
        decoded(whole[: len(whole) // 2], rate, 60)
