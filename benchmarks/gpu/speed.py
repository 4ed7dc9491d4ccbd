"""ResNet-50 from JPEGs: how much of the model's own speed is left once the images have to be decoded."""

from __future__ import annotations

import copy

import numpy as np
import torch

import zoo_spark_serving as zs

from .. import datasets
from ..baseline import image_decoder
from ..harness import interleaved, report
from . import models
from .tasks import STEPS

_ROUNDS = 3


def measure(device: str, count: int | None) -> None:
    batch_size, default_count = (4, 32) if device == "cpu" else (128, 4096)
    count = max((count or default_count) // batch_size, 1) * batch_size
    files, decode, on_cpu = datasets.jpegs(count, np.random.default_rng(0)), image_decoder(), models.resnet()
    scorer, module = zs.Scorer(on_cpu, preprocess=STEPS, device=device), copy.deepcopy(on_cpu).to(device)
    resident = torch.from_numpy(decode(files[:batch_size])[0]).contiguous().to(device)
    torch.backends.cudnn.allow_tf32 = False  # as in the Scorer

    @torch.inference_mode()
    def plain_loop() -> np.ndarray:
        batches = (decode(files[start : start + batch_size])[0] for start in range(0, count, batch_size))
        outputs = [module(torch.from_numpy(batch).contiguous().to(device)) for batch in batches]
        return torch.cat(outputs).cpu().numpy()

    @torch.inference_mode()
    def model_alone() -> None:
        outputs = [module(resident) for _ in range(count // batch_size)]
        outputs[-1].cpu()  # waits for the device

    got, expected = scorer.predict(files)["prediction"].to_pylist(), plain_loop()
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3 * np.abs(expected).max())
    runs = {
        "plain torch loop": plain_loop,
        "Scorer.predict": lambda: scorer.predict(files),
        "model on resident data": model_alone,
        "decoding alone, on the device": lambda: _decoding_on_the_card(files, device, batch_size),
    }
    seconds = interleaved(runs, _ROUNDS)
    rows = [
        {
            "device": device,
            "contender": name,
            "images/s": round(count / took, 1),
            "of the limit": round(seconds["model on resident data"] / took, 2),
        }
        for name, took in seconds.items()
    ]
    report("gpu", rows)


def _decoding_on_the_card(files: list[bytes], device: str, batch_size: int) -> None:
    """Only decodes. It shows whether the card could take that work from the cores, which the Scorer does not try."""
    from torchvision.io import decode_jpeg

    for start in range(0, len(files), batch_size):
        batch = [
            torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files[start : start + batch_size]
        ]
        decode_jpeg(batch, device=device)[-1].cpu()
