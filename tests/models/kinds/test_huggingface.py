"""Three real models against their own libraries, and tiny random ones for the other layouts."""

import io

import numpy as np
import pytest
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import zoo_spark_serving as zs
from tests.models.kinds.tiny_transformers import TEXTS, configured, tiny_bert
from tests.models.packaging import encoded, picture, predictions
from zoo_spark_serving.models.kinds.huggingface.images import ImageProcessor, image_steps

pytestmark = pytest.mark.filterwarnings("error:.*will need trust")


def assert_ranked_like(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert [entry["label"] for entry in ours] == [entry["label"] for entry in theirs]
        np.testing.assert_allclose([e["score"] for e in ours], [e["score"] for e in theirs], atol=2e-5)


@pytest.mark.long
@pytest.mark.slow
def test_resnet_50_from_jpeg_bytes_to_five_labels(tmp_path):
    china, flower = load_sample_images().images
    jpegs = [encoded(pixels, "JPEG") for pixels in (china, flower, flower[:, 200:431], china[:50, :70])]
    name = "microsoft/resnet-50"
    scorer = zs.Scorer(f"hf://{name}")
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pipeline = transformers.pipeline("image-classification", name, image_processor=processor, device="cpu")
    expected = pipeline([Image.open(io.BytesIO(jpeg)) for jpeg in jpegs])
    assert_ranked_like(predictions(scorer, jpegs), expected)
    assert scorer.predict(jpegs[:1])["model_version"][0].as_py().startswith(f"{name}@")
    scorer.save(tmp_path)
    assert_ranked_like(predictions(zs.Scorer(tmp_path), jpegs[:1]), expected[:1])


@pytest.mark.long
def test_distilbert_from_text_to_label():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    got = predictions(zs.Scorer(zs.Model(f"hf://{name}", long_text="cut")), TEXTS)
    pipeline = transformers.pipeline("text-classification", name, device="cpu", top_k=None, truncation=True)
    assert_ranked_like(got, pipeline(TEXTS))
    assert [row[0]["label"] for row in got[:2]] == ["POSITIVE", "NEGATIVE"]


@pytest.mark.long
def test_minilm_from_text_to_a_unit_vector():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    got = predictions(zs.Scorer(f"hf://{name}"), TEXTS)
    np.testing.assert_allclose(got, SentenceTransformer(name, device="cpu").encode(TEXTS), atol=1e-5)


def test_every_pooling_and_a_dense_layer_also_after_saving(tmp_path):
    from sentence_transformers import SentenceTransformer

    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    encoder = modules.Transformer(tiny_bert(tmp_path / "bert"), max_seq_length=20)
    stages = [encoder, modules.Pooling(8, modes), modules.Dense(48, 5), modules.Normalize()]
    original = SentenceTransformer(modules=stages, device="cpu")
    original.save(str(tmp_path / "sentences"), create_model_card=False)
    zs.Scorer(tmp_path / "sentences").save(tmp_path / "ours")
    for folder in "sentences", "ours":
        got = predictions(zs.Scorer(tmp_path / folder), TEXTS)
        np.testing.assert_allclose(got, original.encode(TEXTS), atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"num_labels": 1},
        {"num_labels": 1, "problem_type": "regression"},
        {"num_labels": 7, "problem_type": "multi_label_classification"},
    ],
)
def test_other_classifiers_score_texts_and_pairs_as_the_pipeline_does(settings, tmp_path):
    folder = tiny_bert(tmp_path, transformers.BertForSequenceClassification, **settings)
    pipeline = transformers.pipeline("text-classification", folder, device="cpu", top_k=None, truncation=True)
    assert_ranked_like(predictions(zs.Scorer(zs.Model(folder, long_text="cut")), TEXTS), pipeline(TEXTS))
    pairs = [{"text": "a film", "text_pair": "it was dull"}, {"text": "ok", "text_pair": "ok"}]
    scorer = zs.Scorer(folder, inputs=dict.fromkeys(pairs[0], zs.TensorSpec("string")))
    assert_ranked_like(predictions(scorer, pairs), pipeline(pairs))


def test_a_plain_encoder_gives_a_vector_per_token_and_a_digest_that_ignores_its_path(tmp_path):
    first, second = (zs.Scorer(tiny_bert(tmp_path / name)).predict(["it was ok", "a"]) for name in "ab")
    expected = transformers.pipeline("feature-extraction", str(tmp_path / "a"), device="cpu")("a")
    np.testing.assert_allclose(first["prediction"][1].as_py(), expected[0], atol=1e-5)
    assert first == second


def pil_processor(kind):
    is_default = transformers.__version__.startswith("4.")
    return getattr(transformers, f"{kind}ImageProcessor{'' if is_default else 'Pil'}")


@pytest.mark.parametrize(
    ("kind", "settings", "is_translated"),
    [
        ("ViT", {}, True),
        ("Bit", {}, True),
        ("DeiT", {}, True),
        ("ConvNext", {"size": {"shortest_edge": 384}}, True),
        ("Levit", {}, False),
    ],
)
def test_image_processors_become_our_steps_only_where_those_agree(kind, settings, is_translated, tmp_path):
    processor = pil_processor(kind)(**settings)
    processor.save_pretrained(tmp_path)
    steps, pixels = image_steps(tmp_path, trust=False), picture(3, 50)
    if is_translated:  # The library's default may resize with torch, which differs from Pillow by a level.
        processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    # Left to guess, version 4 takes a height of 3 for the channels.
    expected = processor(
        Image.fromarray(pixels), return_tensors="np", input_data_format="channels_last"
    ).pixel_values
    np.testing.assert_allclose(steps(pixels[None]), expected, atol=1e-5)
    assert isinstance(steps, ImageProcessor) != is_translated


def test_a_cap_on_the_longer_side_is_kept(tmp_path):
    processor = pil_processor("Detr")(size={"shortest_edge": 32, "longest_edge": 200})
    processor.save_pretrained(tmp_path)
    pixels = picture(10, 200)
    expected = processor(Image.fromarray(pixels), return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(image_steps(tmp_path, trust=False)(pixels[None]), expected, atol=1e-5)


def test_the_librarys_own_processor_is_not_given_a_long_strip(tmp_path):
    pil_processor("Levit")().save_pretrained(tmp_path)
    with pytest.raises(zs.InputError, match="2000x1 would grow"):
        image_steps(tmp_path, trust=False)(picture(1, 2000)[None])


def without_tokenizer(folder):
    for name in "vocab.txt", "tokenizer.json":
        (folder / name).unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: configured(f, architectures=["BertForMaskedLM"]), "it is a BertForMaskedLM"),
        (lambda f: configured(f, architectures=["BertForSequenceClassification"]), "classifier.bias.*random"),
        (lambda f: configured(f, auto_map={"AutoModel": "own.Model"}), "code of its own.*trust=True"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "a pickle.*trust=True"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), "transformers failed"),
        (without_tokenizer, "it has no tokenizer"),
    ],
)
def test_what_would_be_wrong_or_unsafe_is_refused(change, message, tmp_path):
    tiny_bert(tmp_path)
    change(tmp_path)
    with pytest.raises(zs.ConfigError, match=message):
        zs.Scorer(tmp_path)
