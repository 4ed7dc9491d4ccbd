"""A real model for each task, by name, against its library given one row at a time."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_images

import zoo_spark_serving as zs
from tests.models.kinds.huggingface.tiny_tasks import assert_same, audio_file
from tests.models.packaging import encoded, predictions

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(will need trust|mixes rows|is random)")]

TEXTS = [
    "Angela Merkel met Tim Cook of Apple in Berlin.",
    "nothing here",
    "What is the capital of France?",
    "Translate to German: The house is small, but the garden behind it is large and full of old trees.",
    "The striker scored twice in the final.",
]
NEW_TOKENS = {"max_new_tokens": 20}


@pytest.fixture
def check(tmp_path):
    def by_name_and_saved(name, rows, expected, tolerance=1e-4, **options):
        scorer = zs.Scorer(zs.Model(f"hf://{name}", **options))
        assert_same(predictions(scorer, rows), expected, tolerance)
        scorer.save(tmp_path / "saved", overwrite=True)
        assert_same(predictions(zs.Scorer(tmp_path / "saved"), rows), expected, tolerance)
        return scorer

    return by_name_and_saved


def pipeline(task, name):
    return transformers.pipeline(task, name, device="cpu", dtype=torch.float32)


def photos():
    china, flower = load_sample_images().images
    files = [encoded(pixels, "JPEG") for pixels in (flower, china[150:330], flower[:, 200:431])]
    return files, [Image.open(io.BytesIO(file)) for file in files]


def spoken(phonemes):
    """At 22,050 samples a second, from a speech synthesiser."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    graph, settings = (hf_hub_download("rhasspy/piper-voices", voice + end) for end in ("", ".json"))
    known = json.loads(Path(settings).read_text("utf-8"))["phoneme_id_map"]
    ids = [known[phoneme][0] for phoneme in "_".join(f"^{phonemes}$")]
    inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}
    return (
        onnxruntime.InferenceSession(graph).run(None, {k: np.array(v) for k, v in inputs.items()})[0].ravel()
    )


def test_entities(check):
    name, params = "dslim/bert-base-NER", {"aggregation_strategy": "simple"}
    live = pipeline("ner", name)
    expected = [live(text, **params) for text in TEXTS]
    assert expected[0][0]["word"] == "Angela Merkel" and expected[1] == []
    check(name, TEXTS, expected, params=params)
    assert_same(predictions(zs.Scorer(live), TEXTS), [live(text) for text in TEXTS])


def test_zero_shot(check):
    name, params = "facebook/bart-large-mnli", {"candidate_labels": ["sport", "politics", "travel"]}
    answers = pipeline("zero-shot-classification", name)(TEXTS, **params)
    expected = [
        [{"label": label, "score": score} for label, score in zip(row["labels"], row["scores"], strict=True)]
        for row in answers
    ]
    assert expected[-1][0]["label"] == "sport"
    check(name, TEXTS, expected, task="zero-shot-classification", params=params)


def test_reranking(check):
    from sentence_transformers import CrossEncoder

    name, columns = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        {"query": ["Who met Tim Cook?"] * 5, "passage": TEXTS},
    )
    live = CrossEncoder(name, device="cpu")
    scores = live.predict(list(zip(*columns.values(), strict=True)))
    assert scores[0] > 1
    assert_same(predictions(zs.Scorer(live), columns), list(scores), 1e-4)
    check(name, columns, list(scores), task="text-ranking")
    check(name, columns, [[{"label": "LABEL_0", "score": 1 / (1 + np.exp(-score))}] for score in scores])


def test_flan_t5(check):
    name = "google/flan-t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    generated = (model.generate(**tokenizer(text, return_tensors="pt"), **NEW_TOKENS) for text in TEXTS)
    expected = [tokenizer.decode(tokens[0], skip_special_tokens=True) for tokens in generated]
    check(name, TEXTS, expected, params=NEW_TOKENS)


def test_a_chat_model(check):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    live = pipeline("text-generation", name)
    chats = (live([{"role": "user", "content": text}], do_sample=False, **NEW_TOKENS) for text in TEXTS)
    expected = [chat[0]["generated_text"][-1]["content"] for chat in chats]
    assert "Paris" in expected[2]
    check(name, TEXTS, expected, params=NEW_TOKENS)


def test_detection(check):
    from matplotlib.cbook import get_sample_data

    name, portrait = "facebook/detr-resnet-50", np.array(Image.open(get_sample_data("grace_hopper.jpg")))
    images = [portrait[200:450], portrait[200:450, ::-1], np.zeros((40, 200, 3), np.uint8)]
    expected = pipeline("object-detection", name)(list(map(Image.fromarray, images)))
    assert "person" in [found["label"] for found in expected[0]] and expected[2] == []
    check(name, list(map(encoded, images)), expected)


def test_speech(check):
    name, live = "openai/whisper-tiny", pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    hello, weather = spoken("həlˈoʊ wˈɜːld."), spoken("ðə wˈɛðɚɹ ɪz nˈaɪs tədˈeɪ.")  # noqa: RUF001
    long = np.concatenate([hello, np.zeros(22_050 * 14, np.float32), weather] * 2)
    files = [
        audio_file(hello, 22_050),
        audio_file(resample_poly(weather, 2, 1), 44_100, "FLAC"),
        audio_file(weather, 22_050, "MP3"),
        audio_file(long, 22_050),
    ]
    sounds = [resample_poly(sound, 16_000, 22_050) for sound in (hello, weather, weather, long)]
    expected = [live(sound, return_timestamps=len(sound) > 480_000)["text"] for sound in sounds]
    assert "weather is nice today" in expected[1] and expected[3].count("nice") == 2
    check(name, files, expected)


def test_timm(check):
    import timm

    name, (files, images) = "timm/resnet18.a1_in1k", photos()
    model, names = timm.create_model(f"hf-hub:{name}", pretrained=True).eval(), timm.data.ImageNetInfo()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    with torch.no_grad():
        best = model(torch.stack(list(map(transform, images)))).softmax(1).topk(5)
    expected = [
        [{"label": names.index_to_description(at), "score": score} for score, at in zip(*row, strict=True)]
        for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]
    # A rare pixel of our resize differs from Pillow's by one level.
    check(name, files, expected, tolerance=2e-3)
