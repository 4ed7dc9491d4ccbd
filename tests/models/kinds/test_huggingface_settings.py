"""A folder's settings give its own library's answers, or a refusal."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import zoo_spark_serving as zs
from tests.models.kinds.tiny_transformers import TEXTS, edit_json, tiny_bert
from tests.models.packaging import predictions

ENCODER, GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
TOKENIZER, POOLING, DENSE = "tokenizer_config.json", "1_Pooling/config.json", "2_Dense/config.json"
TEMPLATE = "{% for message in messages %}a film , {{ message['content'] }}{% endfor %}"
SAMPLES = [*TEXTS, "IT WAS OK and dull " * 9 + "a film"]


def sentence_model(folder, bert):
    stages = [modules.Transformer(bert), modules.Pooling(8, "mean"), modules.Dense(8, 8)]
    SentenceTransformer(modules=stages, device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def folder(tmp_path):
    made = sentence_model(tmp_path / "sentences", tiny_bert(tmp_path / "bert"))
    edit_json(made / TOKENIZER, do_lower_case=False, model_max_length=32)
    return made


def encode(folder):
    return SentenceTransformer(str(folder), device="cpu").encode(SAMPLES)


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "settings"),
    [
        (ENCODER, {"processing_kwargs": {"text": {"max_length": 16}}}),
        (ENCODER, {"processing_kwargs": {"text": {"max_length": 64, "truncation": True}}}),
        (ENCODER, {"processing_kwargs": {"text": {"max_length": 16}, "common": {"max_length": 9}}}),
        (ENCODER, {"max_seq_length": 10}),
        (ENCODER, {"do_lower_case": True}),
        (GENERAL, {"truncate_dim": 3}),
        (GENERAL, {"prompts": {"query": "a "}, "default_prompt_name": "query"}),
        (TOKENIZER, {"truncation_side": "left"}),
        (TOKENIZER, {"model_max_length": 12}),
        (DENSE, {"activation_function": "torch.nn.modules.activation.ReLU"}),
    ],
    ids=str,
)
def test_a_setting_is_applied_also_after_saving(file, settings, folder, tmp_path):
    without = encode(folder)
    edit_json(folder / file, **settings)
    expected, scorer = encode(folder), zs.Scorer(folder)
    assert expected.shape != without.shape or not np.allclose(expected, without, atol=1e-3)
    np.testing.assert_allclose(predictions(scorer, SAMPLES), expected, atol=1e-5)
    scorer.save(tmp_path / "saved")
    np.testing.assert_allclose(predictions(zs.Scorer(tmp_path / "saved"), SAMPLES), expected, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "settings"),
    [
        (ENCODER, {"query_length": 5, "document_length": 6}),
        (ENCODER, {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}),
        (GENERAL, {"prompts": {"query": "a film "}, "similarity_fn_name": "dot"}),
        (POOLING, {"include_prompt": False}),
        (TOKENIZER, {"chat_template": TEMPLATE}),  # The library uses it only if modality_config says so.
    ],
    ids=str,
)
def test_a_setting_that_leaves_the_embedding_alone_is_accepted(file, settings, folder):
    edit_json(folder / file, **settings)
    np.testing.assert_allclose(predictions(zs.Scorer(folder), SAMPLES), encode(folder), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        (ENCODER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        (ENCODER, {"processing_kwargs": {"common": {"padding": "max_length"}}}, "padding to 'max_length'"),
        (ENCODER, {"processing_kwargs": {"text": {"truncation": None}}}, "truncation to None"),
        (ENCODER, {"tokenizer_args": {"model_max_length": 5}}, "tokenizer_args"),
        (ENCODER, {"config_kwargs": {"num_hidden_layers": 0}}, "config_kwargs"),
        (ENCODER, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        (ENCODER, {"max_seq_length": "16"}, "positive whole number"),
        (GENERAL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (DENSE, {"use_residual": True}, "use_residual"),
        (DENSE, {"activation_function": "own.Tanh"}, "activation of its own"),
        (TOKENIZER, {"split_special_tokens": True}, "split_special_tokens"),
        *((file, {"not_invented_yet": 1}, "not_invented_yet") for file in (ENCODER, GENERAL, POOLING, DENSE)),
    ],
    ids=str,
)
def test_any_other_setting_is_refused(file, settings, message, folder):
    edit_json(folder / file, **settings)
    with pytest.raises(zs.ConfigError, match=message):
        zs.Scorer(folder)


def test_a_chat_template_is_refused_with_advice_that_works(tmp_path):
    bert = tiny_bert(tmp_path / "bert")
    edit_json(tmp_path / "bert" / TOKENIZER, chat_template=TEMPLATE)
    folder = sentence_model(tmp_path / "sentences", bert)
    with pytest.raises(zs.ConfigError, match="chat template") as refusal:
        zs.Scorer(folder)
    model = SentenceTransformer(str(folder), device="cpu")
    scorer = eval(str(refusal.value).rpartition("pass the model: ")[2], {"zs": zs, "model": model})
    np.testing.assert_allclose(predictions(scorer, SAMPLES), model.encode(SAMPLES), atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("labels", [1, 3])
@pytest.mark.parametrize("activation", [None, torch.nn.Identity(), torch.nn.Sigmoid()], ids=str)
def test_a_cross_encoder_keeps_its_activation_and_length(activation, labels, tmp_path):
    bert = tiny_bert(tmp_path / "bert", transformers.BertForSequenceClassification, num_labels=labels)
    original = CrossEncoder(bert, activation_fn=activation, max_length=12, device="cpu")
    original.save(str(tmp_path / "cross"), create_model_card=False)
    pairs = [{"query": "a film", "passage": text} for text in SAMPLES if text]
    scorer = zs.Scorer(tmp_path / "cross", inputs=dict.fromkeys(pairs[0], zs.TensorSpec("string")))
    got = [[entry["score"] for entry in sorted(row, key=json.dumps)] for row in predictions(scorer, pairs)]
    expected = CrossEncoder(str(tmp_path / "cross")).predict([tuple(pair.values()) for pair in pairs])
    np.testing.assert_allclose(got, expected.reshape(-1, labels), atol=1e-5)
