"""Images, texts and Hugging Face tasks on a device, set against their own libraries on the CPU."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import zoo_spark_serving as zs
from zoo_spark_serving.processing import CenterCrop, Normalize, Resize

from .. import datasets
from ..baseline import MEAN, STD, image_decoder
from . import models
from .answers import Check, needs, scored_in_tasks

STEPS = [Resize(256, "bicubic"), CenterCrop(224), Normalize(MEAN, STD)]
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}


def _convolutions() -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 7, 4), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers).eval()


def _images_in_tasks(device: str, count: int, **options: Any) -> float:
    """The largest relative error of a row."""
    files, module = datasets.jpegs(count, np.random.default_rng(0)), _convolutions()
    with torch.inference_mode():
        expected = module(torch.from_numpy(image_decoder()(files)[0])).numpy()
    tasks = scored_in_tasks(
        zs.Scorer(module, preprocess=STEPS, device=device, **options), device, [files] * 4
    )
    return float(
        (np.linalg.norm(np.array(tasks) - expected, axis=2) / np.linalg.norm(expected, axis=1)).max()
    )


def images_that_the_device_normalises(device: str) -> None:
    assert (error := _images_in_tasks(device, 32)) < 1e-4, error


def a_tolerance_that_the_device_judges(device: str) -> None:
    """The device's process logs what it chose, and why it passed over the others."""
    assert (error := _images_in_tasks(device, 160, tolerance=0.01, engine="torch")) < 0.02, error


def texts_that_several_tasks_tokenize(device: str) -> None:
    library = needs("sentence_transformers")
    with tempfile.TemporaryDirectory() as folder:
        path = models.minilm(Path(folder))
        expected = library.SentenceTransformer(path, device="cpu").encode(models.TEXTS)
        shares = [models.TEXTS[start::4] for start in range(4)]
        for start, got in enumerate(scored_in_tasks(zs.Scorer(path, device=device), device, shares)):
            np.testing.assert_allclose(got, expected[start::4], atol=1e-4)


def _compare_task(
    device: str, task: str, kind: str, field: str, params: dict[str, Any], **settings: Any
) -> None:
    """Scores the folder, and then a pipeline that is already on the device, which must stay there."""
    library, texts = needs("transformers"), models.TEXTS[:12]
    with tempfile.TemporaryDirectory() as folder:
        path = models.text_model(Path(folder), kind, **_SMALL, **settings)
        on_cpu, on_device = (library.pipeline(task, path, device=each) for each in ("cpu", device))
        expected = [[each[field] for each in on_cpu(text, **params)] for text in texts]
        for source, options in (path, {"task": task}), (on_device, {}):
            scorer = zs.Scorer(zs.Model(source, params=params, **options), device=device)
            for got, wanted in zip(scorer.predict(texts)["prediction"].to_pylist(), expected, strict=True):
                if isinstance(got, str):
                    assert [got] == wanted, (got, wanted)
                else:
                    np.testing.assert_allclose([each[field] for each in got], wanted, atol=1e-4)
        assert on_device.model.device.type == torch.device(device).type


def text_classification(device: str) -> None:
    _compare_task(device, "text-classification", "BertForSequenceClassification", "score", {"top_k": 2})


def entities(device: str) -> None:
    _compare_task(device, "token-classification", "BertForTokenClassification", "score", {})


def text_generation(device: str) -> None:
    params = {"max_new_tokens": 4, "do_sample": False, "return_full_text": False}
    _compare_task(
        device, "text-generation", "GPT2LMHeadModel", "generated_text", params, bos_token_id=2, eos_token_id=3
    )


def a_module_that_is_already_on_the_device(device: str) -> None:
    module, rows = _convolutions().to(device), np.random.default_rng(0).random((8, 3, 32, 32), np.float32)
    got = zs.Scorer(module, device=device).predict(rows)["prediction"].to_pylist()
    assert next(module.parameters()).device.type == torch.device(device).type
    np.testing.assert_allclose(got, _convolutions()(torch.from_numpy(rows)).detach(), atol=1e-5)


CHECKS: tuple[Check, ...] = (
    images_that_the_device_normalises,
    a_tolerance_that_the_device_judges,
    a_module_that_is_already_on_the_device,
    texts_that_several_tasks_tokenize,
    text_classification,
    entities,
    text_generation,
)
