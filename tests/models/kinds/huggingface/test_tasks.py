"""Each task on a tiny random model, against its library given one row at a time."""

import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image

import zoo_spark_serving as zs
from tests.models.kinds.huggingface import tiny_tasks as tiny
from tests.models.kinds.huggingface.tiny_tasks import PROMPTS, assert_same, audio_file, errors, noise
from tests.models.kinds.tiny_transformers import configured, tiny_bert
from tests.models.packaging import encoded, picture, predictions
from zoo_spark_serving.models.kinds.huggingface.audio import decoded
from zoo_spark_serving.processing.text import length_classes

pytestmark = pytest.mark.filterwarnings("error:.*(will need trust|mixes rows|is random)")

TEXTS = [*PROMPTS, "", "Naïve café 東京 🙂", "/etc/hostname"]
PICTURES = [picture(40, 60, 1), picture(40, 60, 2), picture(70, 33, 3)]
SHORT = {"max_new_tokens": 12}


def pipeline(task, folder, **settings):
    return transformers.pipeline(task, str(folder), device="cpu", **settings)


def check(model, rows, expected, tmp_path):
    """As opened, and as saved and opened again."""
    scorer = zs.Scorer(model)
    assert_same(predictions(scorer, rows), expected)
    scorer.save(tmp_path / "saved")
    assert_same(predictions(zs.Scorer(tmp_path / "saved"), rows), expected)


def batch_sizes(monkeypatch, kind, method):
    sizes, original = [], getattr(kind, method)

    def spy(self, *args, **kwargs):
        sizes.append(len(kwargs["input_ids"]))
        return original(self, *args, **kwargs)

    monkeypatch.setattr(kind, method, spy)
    return sizes


@pytest.mark.long
@pytest.mark.parametrize("params", [{}, {"aggregation_strategy": "first"}], ids=str)
def test_entities_by_folder_and_from_a_live_pipeline(params, tmp_path):
    folder = tiny.entities(tmp_path / "model")
    live = pipeline("ner", folder, **params)
    expected = [live(text) for text in TEXTS]
    assert [] in expected and any(expected)
    check(zs.Model(folder, params=params), TEXTS, expected, tmp_path)
    assert_same(predictions(zs.Scorer(live), TEXTS), expected)


def test_rows_without_entities_have_the_whole_type(tmp_path):
    folder = tiny.entities(tmp_path)
    none = zs.Model(folder, task="ner", params={"ignore_labels": list(tiny.ENTITY_LABELS.values())})
    empty, full = (zs.Scorer(model).predict(PROMPTS)["prediction"] for model in (none, folder))
    assert empty.to_pylist() == [[]] * len(PROMPTS)
    assert empty.type == full.type and full.type.value_type.field("score").type == pa.float32()


@pytest.mark.long
def test_a_long_text_is_an_error_or_is_read_in_pieces_but_loses_no_entities(tmp_path):
    folder, texts = tiny.entities(tmp_path), ["a film", "it was dull , " * 200, "x" * 2**21]
    first, second, third = errors(zs.Scorer(folder), texts)
    assert first is None and "at most 512 tokens, got 802" in second and "characters" in third
    params = {"aggregation_strategy": "simple", "stride": 64}
    expected = [pipeline("ner", folder)(text, **params) for text in texts[:2]]
    for model in zs.Model(folder, params=params), pipeline("ner", folder, **params):
        assert_same(predictions(zs.Scorer(model), texts[:2]), expected)


@pytest.mark.long
@pytest.mark.parametrize("multi_label", [False, True])
def test_zero_shot(multi_label, tmp_path):
    folder, texts = tiny.classifier(tmp_path / "model"), [*PROMPTS, "dull " * 600]
    params = {"candidate_labels": ["film", "dull", "ok"], "multi_label": multi_label}
    live = pipeline("zero-shot-classification", folder, **params)
    expected = [
        [{"label": label, "score": score} for label, score in zip(row["labels"], row["scores"], strict=True)]
        for row in map(live, texts)
    ]
    check(zs.Model(folder, task="zero-shot-classification", params=params), texts, expected, tmp_path)
    assert_same(predictions(zs.Scorer(live), texts), expected)


def test_a_classifier_with_params_or_as_a_live_pipeline(tmp_path):
    folder, params = tiny.classifier(tmp_path / "model"), {"top_k": 2, "function_to_apply": "none"}
    live = pipeline("text-classification", folder)
    check(zs.Model(folder, params=params), TEXTS, live(TEXTS, **params), tmp_path)
    assert_same(predictions(zs.Scorer(live), TEXTS), [live(text) for text in TEXTS])
    expected = [[live({"text": "a film", "text_pair": text})] for text in PROMPTS]
    assert_same(predictions(zs.Scorer(live), {"text": PROMPTS, "query": ["a film"] * 5}), expected)


def alone(folder, prompts, **params):
    live = pipeline("text-generation", folder, do_sample=False, return_full_text=False)
    return [live(prompt, **params)[0]["generated_text"] for prompt in prompts]


@pytest.mark.long
@pytest.mark.parametrize(
    "params",
    [
        SHORT,
        {"max_length": 24},
        {**SHORT, "repetition_penalty": 3.0},
        {**SHORT, "no_repeat_ngram_size": 1},
        {**SHORT, "num_beams": 2},
        {**SHORT, "skip_special_tokens": False},
        {**SHORT, "pad_token_id": 6},
    ],
    ids=str,
)
def test_generated_text_is_that_of_the_row_alone(params, tmp_path):
    folder = tiny.language_model(tmp_path)
    expected = alone(folder, PROMPTS, **params)
    assert len(set(expected)) > 2
    assert predictions(zs.Scorer(zs.Model(folder, params=params)), PROMPTS) == expected


@pytest.mark.long
@pytest.mark.slow
def test_a_chat_template_is_applied_for_a_folder_and_not_for_a_live_pipeline(tmp_path):
    folder = tiny.language_model(tmp_path / "model", chat_template=tiny.TEMPLATE)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    expected = alone(folder, chats, **SHORT)
    check(zs.Model(folder, params=SHORT), PROMPTS, expected, tmp_path)
    live = pipeline("text-generation", folder, do_sample=False, **SHORT)
    assert predictions(zs.Scorer(zs.Model(live, params={"chat": True})), PROMPTS) == expected
    assert live.tokenizer.pad_token is None
    instructed = [[{"role": "system", "content": "dull film"}, *chat] for chat in chats]
    for params, prompts in ({}, PROMPTS), ({"system_prompt": "dull film"}, instructed):
        got = predictions(zs.Scorer(zs.Model(live, params=params)), PROMPTS)
        assert got == alone(folder, prompts, **SHORT) != expected


def test_prompts_share_calls_and_a_bad_one_costs_itself(tmp_path, monkeypatch):
    scorer = zs.Scorer(zs.Model(tiny.language_model(tmp_path), params=SHORT))
    found = errors(scorer, ["a film", "ok " * 70, "", None, "ok"])
    assert [bool(error) for error in found] == [False, True, True, True, False]
    assert "1 to 64 tokens, got 70" in found[1]
    sizes = batch_sizes(monkeypatch, transformers.GPT2LMHeadModel, "generate")
    predictions(scorer, [f"{prompt}{' ok' * count}" for prompt in PROMPTS for count in range(6)])
    assert sizes == [30]


def test_a_long_prompt_is_cut_where_that_is_asked_for(tmp_path):
    folder, prompts = tiny.language_model(tmp_path, model_max_length=64), ["it was ok , " * 30, *PROMPTS]
    params = {**SHORT, "handle_long_generation": "hole"}
    assert predictions(zs.Scorer(zs.Model(folder, params=params)), prompts) == alone(
        folder, prompts, **params
    )


@pytest.mark.long
@pytest.mark.slow
def test_an_encoder_decoder_generates_as_for_the_row_alone(tmp_path):
    folder = tiny.t5(tmp_path / "model")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    generated = (model.generate(**tokenizer(f"a {text}", return_tensors="pt"), **SHORT) for text in PROMPTS)
    expected = [tokenizer.decode(tokens[0], skip_special_tokens=True) for tokens in generated]
    assert len(set(expected)) > 1
    check(zs.Model(folder, params={**SHORT, "prefix": "a "}), PROMPTS, expected, tmp_path)
    assert "1 to 4096 tokens" in errors(zs.Scorer(tmp_path / "saved"), ["ok " * 5000])[0]


@pytest.mark.long
def test_detection_has_one_type_whatever_it_finds_and_opens_no_path(tmp_path):
    folder, files = tiny.detector(tmp_path / "model"), list(map(encoded, PICTURES))
    live = pipeline("object-detection", folder, threshold=0.1)
    expected = [live(Image.fromarray(pixels)) for pixels in PICTURES]
    assert any(expected)
    check(zs.Model(folder, params={"threshold": 0.1}), files, expected, tmp_path)
    scorer = zs.Scorer(live)
    nothing = zs.Scorer(zs.Model(live, params={"threshold": 1.0})).predict(files)["prediction"]
    assert nothing.to_pylist() == [[]] * 3 and nothing.type == scorer.predict(files)["prediction"].type
    (path := tmp_path / "picture.png").write_bytes(files[0])
    assert [bool(error) for error in errors(scorer, [files[0], files[1][:99], str(path)])] == [0, 1, 1]
    with pytest.raises(zs.ScoringError, match="expected an RGB image"):
        zs.Scorer(live, inputs={"path": zs.TensorSpec("string")}).predict([str(path)])


@pytest.mark.long
@pytest.mark.slow
def test_a_timm_folder_is_an_image_classifier(tmp_path):
    import timm

    folder = tiny.timm_model(tmp_path / "model")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    with torch.no_grad():
        best = model(torch.stack([transform(Image.fromarray(p)) for p in PICTURES])).softmax(1).topk(5)
    expected = [
        [{"label": "abcdefg"[index], "score": score} for score, index in zip(*row, strict=True)]
        for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]
    files = list(map(encoded, PICTURES))
    check(folder, files, expected, tmp_path)
    two = zs.Model(folder, params={"top_k": 2})
    check(two, files, [row[:2] for row in expected], tmp_path / "two")
    assert "would grow" in errors(zs.Scorer(two), [encoded(picture(1, 9000))])[0]


@pytest.mark.long
def test_a_timm_model_gives_the_embeddings_that_it_gives_without_its_classifier(tmp_path):
    import timm

    folder = tiny.timm_model(tmp_path / "model")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    with torch.no_grad():
        expected = model(torch.stack([transform(Image.fromarray(p)) for p in PICTURES]))
    scorer = zs.Scorer(zs.Model(folder, task="feature-extraction"))
    scorer.save(tmp_path / "saved")
    timm.models.save_for_hf(model, tmp_path / "headless", safe_serialization=True)
    for each in scorer, zs.Scorer(tmp_path / "saved"), zs.Scorer(tmp_path / "headless"):
        np.testing.assert_allclose(predictions(each, list(map(encoded, PICTURES))), expected, atol=1e-4)


@pytest.mark.long
def test_speech_from_files_and_a_bad_file_costs_itself(tmp_path):
    folder, sounds = tiny.ctc_model(tmp_path / "model"), [noise(4000), noise(9000, 1)]
    live = pipeline("automatic-speech-recognition", folder)
    files = [audio_file(sounds[0]), audio_file(np.stack([sounds[1]] * 2, 1), format="FLAC")]
    expected = [live(sound)["text"] for sound in sounds]
    assert all(expected)
    check(folder, files, expected, tmp_path)
    timed = zs.Scorer(zs.Model(live, params={"return_timestamps": "word"}))
    assert_same(predictions(timed, files), [live(sound, return_timestamps="word") for sound in sounds])
    (path := tmp_path / "sound.wav").write_bytes(files[0])
    bad = {
        str(path): "expected a whole WAV",
        files[0][:3000]: "cut off",
        files[1][:3000]: "expected a whole WAV",
        audio_file(np.zeros(0)): "no samples",
        audio_file(np.full(900, np.nan), subtype="FLOAT"): "NaN",
        audio_file(np.zeros(900), rate=1): "at most 120 seconds",
    }
    *found, last = errors(zs.Scorer(live), [*bad, files[0]])
    assert last is None and all(words in error for words, error in zip(bad.values(), found, strict=True))


@pytest.mark.parametrize(
    ("format", "rate"), [("WAV", 8000), ("FLAC", 44_100), ("MP3", 48_000), ("WAV", 11_111)]
)
def test_sound_at_any_rate_keeps_its_pitch_and_length(format, rate):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    got = decoded(audio_file(tone(rate), rate, format), 16_000, 10)
    np.testing.assert_allclose(got[500:-500], tone(16_000)[500:-500], atol=0.02)


def test_a_long_text_does_not_pad_the_short_ones():
    assert length_classes([9, 3000, 12, 20, 3000, 3000]) == [0, 1, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (tiny.entities, {"params": {"agregation_strategy": "max"}}, "did you mean 'aggregation_strategy'"),
        (tiny.entities, {"params": {"aggregation_strategy": "simpel"}}, "did you mean 'simple'"),
        (tiny.entities, {"params": {"stride": 8}}, "stride needs an aggregation_strategy"),
        (tiny.entities, {"params": {"batch_size": 8}}, "pass batch_size to the Scorer"),
        (tiny.entities, {"method": "generate"}, "no use for method"),
        (tiny.entities, {"task": "text-classification"}, "its tasks are token-classification"),
        (tiny.entities, {"task": "token-clasification"}, "did you mean 'token-classification'"),
        (tiny.classifier, {"task": "zero-shot-classification"}, "needs labels"),
        (tiny.classifier, {"params": {"candidate_labels": ["a"]}}, "zero-shot-classification"),
        (
            lambda folder: tiny.classifier(folder, {0: "bad", 1: "good"}),
            {"task": "zero-shot-classification", "params": {"candidate_labels": ["a"]}},
            "an 'entailment' label",
        ),
        (tiny.detector, {"params": {"treshold": 0.1}}, "did you mean 'threshold'"),
        (tiny.language_model, {"params": {"max_tokens": 5}}, "did you mean 'max_new_tokens'"),
        (tiny.language_model, {"params": {"num_return_sequences": 2}}, "one new text"),
        (tiny.language_model, {"params": {"return_full_text": True}}, "one new text"),
        (tiny.language_model, {"params": {"do_sample": False, "top_p": 0.5}}, "top_p has no effect"),
        (tiny.language_model, {"params": {"system_prompt": "a"}}, "need a chat template"),
        (tiny.ctc_model, {"params": {"language": "fr"}}, "takes no 'language'"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(make, options, message, tmp_path):
    with pytest.raises(zs.ConfigError, match=message):
        zs.Scorer(zs.Model(make(tmp_path), **options))


def test_a_tasks_folder_runs_no_code_without_trust(tmp_path):
    tiny.language_model(tmp_path)
    configured(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(zs.ConfigError, match=r"code of its own.*trust=True"):
        zs.Scorer(tmp_path)


def test_what_cannot_open_is_named_with_a_step_that_works(tmp_path):
    folder = tiny_bert(tmp_path / "masked", transformers.BertForMaskedLM)
    with pytest.raises(zs.ConfigError, match=r'BertForMaskedLM.*task="feature-extraction"'):
        zs.Scorer(folder)
    got = predictions(zs.Scorer(zs.Model(folder, task="feature-extraction")), ["a film"])
    assert_same(got, pipeline("feature-extraction", folder)("a film"))
    with pytest.raises(zs.ConfigError, match=r"FillMaskPipeline.*Pass a function"):
        zs.Scorer(pipeline("fill-mask", folder))
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(zs.ConfigError, match="an adapter alone; merge it"):
        zs.Scorer(tmp_path)


def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch):
    folder = tiny.ctc_model(tmp_path)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ImportError, match=r"zoo-spark-serving\[audio\]"):
        zs.Scorer(folder)
