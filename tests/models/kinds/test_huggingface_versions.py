"""Folders that another version of transformers wrote."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import zoo_spark_serving as zs
from tests.conftest import ROOT
from tests.models.kinds.tiny_transformers import TINY, WORDS, configured, tiny_bert
from tests.models.packaging import predictions
from zoo_spark_serving.models.kinds.huggingface.versions import renamed_settings

NEWER = "99.0.0"
TEXT = "it was a dull film , and it was ok"
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def tiny_llama(folder, **rope):
    """SmolLM2's architecture and ``rope_theta``, which is not the default."""
    tiny_bert(folder)
    rope = {"rope_type": "default", "rope_theta": 100000.0, **rope}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), initializer_range=0.5, rope_parameters=rope, **TINY
    )
    model = transformers.LlamaModel(config).eval()
    model.save_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    with torch.no_grad():
        return model(tokens["input_ids"])[0][0].numpy()


@pytest.fixture
def saved(tmp_path):
    """The weights of a folder that we saved, with a tokenizer, marked as written by a newer version."""
    zs.Scorer(tiny_bert(tmp_path / "bert")).save(tmp_path / "saved")
    (trial,) = (tmp_path / "saved").rglob("trial.json")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "bert").save_pretrained(trial.parent)
    configured(trial.parent, transformers_version=NEWER)
    return trial.parent


def test_a_newer_versions_unknown_setting_is_refused(tmp_path):
    expected = predictions(zs.Scorer(tiny_bert(tmp_path)), [TEXT])
    configured(tmp_path, transformers_version=NEWER, gradient_checkpointing=False)
    assert predictions(zs.Scorer(tmp_path), [TEXT]) == expected
    configured(tmp_path, new_scale=2)
    with pytest.raises(zs.ConfigError, match=f"new_scale to 2.*open it with transformers {NEWER}"):
        zs.Scorer(tmp_path)
    configured(tmp_path, transformers_version="4.6.0")  # a leftover, as in most published models
    assert predictions(zs.Scorer(tmp_path), [TEXT]) == expected


def test_an_older_versions_setting_that_was_dropped_is_refused(tmp_path):
    tiny_bert(tmp_path)
    configured(tmp_path, transformers_version="4.40.0", position_embedding_type="relative_key")
    with pytest.raises(zs.ConfigError, match="position_embedding_type"):
        zs.Scorer(tmp_path)


def test_a_saved_folder_opens_under_another_version_only_with_the_same_answer(saved, tmp_path):
    configured(saved, new_scale=2)
    expected = predictions(zs.Scorer(tmp_path / "bert"), [TEXT])
    assert predictions(zs.Scorer(saved), [TEXT]) == expected
    configured(saved, hidden_act="tanh")  # stands for a change in the library
    with pytest.raises(zs.ConfigError, match="answers otherwise"):
        zs.Scorer(saved)


def test_a_short_trial_does_not_vouch_for_a_setting_of_long_texts(saved):
    configured(saved, new_window=256)
    with pytest.raises(zs.ConfigError, match="new_window"):
        zs.Scorer(saved)


def test_rope_parameters_get_their_old_names_only_where_the_new_one_is_unknown(tmp_path):
    class Version4:
        CONFIG_MAPPING = {"llama": lambda rope_theta, rope_scaling: None}  # noqa: RUF012

    tiny_llama(tmp_path)
    assert renamed_settings(tmp_path, transformers) == {}
    assert renamed_settings(tmp_path, Version4) == {
        "rope_theta": 1e5,
        "rope_scaling": None,
        "rope_parameters": None,
    }


@pytest.mark.skipif(
    "TRANSFORMERS_4" not in os.environ,
    reason="set TRANSFORMERS_4 to a folder from `pip install --target FOLDER 'transformers==4.57.*'`",
)
def test_what_version_5_wrote_gives_the_same_under_version_4_or_is_refused(tmp_path):
    ropes = {
        "default": {},
        "linear": {"rope_type": "linear", "factor": 2.0},
        "llama3": {"rope_type": "llama3", "original_max_position_embeddings": 16, **LLAMA_3},
        "yarn": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024},
    }
    expected = {name: tiny_llama(tmp_path / name, **rope) for name, rope in ropes.items()}
    zs.Scorer(tmp_path / "default").save(tmp_path / "saved")
    expected["saved"] = expected["default"]
    code = f"""
import json, pathlib, transformers, zoo_spark_serving as zs
assert transformers.__version__.startswith("4.")
def answer(folder):
    try:
        return zs.Scorer(folder).predict([{TEXT!r}])["prediction"][0].as_py()
    except zs.ConfigError as error:
        return str(error)
print(json.dumps({{folder.name: answer(folder) for folder in pathlib.Path({str(tmp_path)!r}).iterdir()}}))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([os.environ["TRANSFORMERS_4"], str(ROOT)])}
    got = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert "sets rope_parameters" in got.pop("yarn")
    for name, answer in got.items():
        assert not isinstance(answer, str), answer
        np.testing.assert_allclose(answer, expected[name], atol=1e-4)
