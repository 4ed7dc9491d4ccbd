"""Tiny random models with a task's head, and files of sound."""

import io
import json

import numpy as np
import soundfile
import tokenizers
import torch
import transformers

from tests.models.kinds.tiny_transformers import TINY, WORDS, tiny_bert

PROMPTS = ["a film", "it was ok , and dull " * 3, "ok", "dull and dull", "it was a film , it was"]
TEMPLATE = (
    "{% for m in messages %}{{ m['content'] }} , {% endfor %}{% if add_generation_prompt %}it{% endif %}"
)
ENTITY_LABELS = dict(enumerate(["O", "B-PER", "I-PER"]))
NLI_LABELS = dict(enumerate(["contradiction", "neutral", "entailment"]))


def labelled(labels):
    return {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}


def entities(folder):
    return tiny_bert(folder, transformers.BertForTokenClassification, **labelled(ENTITY_LABELS))


def classifier(folder, labels=NLI_LABELS):
    return tiny_bert(folder, transformers.BertForSequenceClassification, **labelled(labels))


def word_tokenizer(folder, **settings):
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="[SEP]", unk_token="[UNK]", model_input_names=names, **settings
    ).save_pretrained(folder)
    return str(folder)


def saved(kind, config, folder):
    torch.manual_seed(1)
    kind(config).save_pretrained(folder)


def language_model(folder, **tokenizer_settings):
    """Like GPT-2, it has a table of positions and no padding token."""
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_positions=64, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5,
        bos_token_id=3, eos_token_id=3, tie_word_embeddings=False,
    )  # fmt: skip
    saved(transformers.GPT2LMHeadModel, config, folder)
    return word_tokenizer(folder, **tokenizer_settings)


def t5(folder, kind=transformers.T5ForConditionalGeneration):
    config = transformers.T5Config(
        vocab_size=len(WORDS), d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, initializer_factor=4.0,
        eos_token_id=3, decoder_start_token_id=0,
    )  # fmt: skip
    saved(kind, config, folder)
    return word_tokenizer(folder, pad_token="[PAD]", model_max_length=32)


def detector(folder):
    config = transformers.YolosConfig(
        image_size=[32, 32],
        num_detection_tokens=5,
        initializer_range=0.5,
        **TINY,
        **labelled({0: "cat", 1: "dog"}),
    )
    saved(transformers.YolosForObjectDetection, config, folder)
    transformers.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 160}).save_pretrained(folder)
    return str(folder)


def timm_model(folder):
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=7)
    labels = {"label_names": list("abcdefg")}
    timm.models.save_for_hf(model, folder, model_config=labels, safe_serialization=True)
    return str(folder)


def ctc_model(folder):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEF"]
    config = transformers.Wav2Vec2Config(
        vocab_size=len(letters), conv_dim=[4, 4], conv_stride=[20, 20], conv_kernel=[20, 20], initializer_range=0.5,
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, **TINY,
    )  # fmt: skip
    saved(transformers.Wav2Vec2ForCTC, config, folder)
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return str(folder)


def noise(samples, seed=0):
    """Whole steps of 16 bits, which WAV and FLAC keep exactly."""
    return (np.random.default_rng(seed).integers(-9000, 9000, samples) / 2**15).astype(np.float32)


def audio_file(samples, rate=16_000, format="WAV", **settings):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **settings)
    return file.getvalue()


def assert_same(got, expected, tolerance=1e-5):
    """Nested lists and dicts, equal but for rounding."""
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for ours, theirs in zip(got, expected, strict=True):
            assert_same(ours, theirs, tolerance)
    elif isinstance(expected, float | np.floating):
        assert abs(got - expected) <= tolerance
    else:
        assert got == expected


def errors(scorer, rows):
    """Each row's message, and None for a row that was scored."""
    return [error and error["message"] for error in scorer.predict(rows)["error"].to_pylist()]
