"""ResNet-50 from JPEGs on one device, without Spark: ``python -m benchmarks.device [IMAGES]``.

Shows how much of the model's own speed is left once the images have to be decoded. Uses a GPU if there is one.
"""

from __future__ import annotations

import sys

import numpy as np
import torch

import zoo_spark_serving as zs
from zoo_spark_serving.composition.member import opener
from zoo_spark_serving.models.base import Package

from . import datasets
from .deep import RESNET, image_decoder
from .harness import interleaved, report


def main(count: int | None = None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch_size, count = (128, count or 4096) if device == "cuda" else (4, count or 32)
    files, decode = datasets.jpegs(count, np.random.default_rng(0)), image_decoder()
    package = opener().open(f"hf://{RESNET}")
    scorer = zs.Scorer(Package(package.recipe, preprocess=package.preprocess), device=device)
    module = opener().open(f"hf://{RESNET}").recipe.module.to(device)
    resident = torch.from_numpy(decode(files[:batch_size])[0]).contiguous().to(device)

    @torch.inference_mode()
    def plain_loop() -> np.ndarray:
        batches = (decode(files[start : start + batch_size])[0] for start in range(0, count, batch_size))
        return torch.cat(
            [module(torch.from_numpy(batch).contiguous().to(device)).cpu() for batch in batches]
        ).numpy()

    @torch.inference_mode()
    def model_alone() -> None:
        outputs = [module(resident) for _ in range(count // batch_size)]
        outputs[-1].cpu()  # waits for the device

    tolerance = 2e-2 if device == "cuda" else 1e-3  # cuDNN's kernels differ with the batch size
    np.testing.assert_allclose(scorer.predict(files)["prediction"].to_pylist(), plain_loop(), atol=tolerance)
    runs = {
        "plain torch loop": plain_loop,
        "Scorer.predict": lambda: scorer.predict(files),
        "model alone": model_alone,
    }
    seconds = interleaved(runs, 3)
    rows = [
        {
            "device": device,
            "contender": name,
            "images/s": round(count / took, 1),
            "of the limit": round(seconds["model alone"] / took, 2),
        }
        for name, took in seconds.items()
    ]
    report("device", rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
