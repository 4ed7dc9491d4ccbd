"""Another library's transform of one image, as a step over batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.errors import ConfigError
from .growth import check_growth
from .images import _ImageStep

_RANDOM = "is random, so a row would get another answer on each run; use the transform for evaluation"


@dataclass(frozen=True)
class PerImage(_ImageStep):
    """Calls a torchvision or timm transform on each image, as an RGB image of PIL's.

    The results may differ in size. Saving it with a model needs ``trust=True`` to open again.
    """

    transform: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if isinstance(self.transform, type) or not callable(self.transform):
            raise ConfigError(f"PerImage: transform must be a function of one image, got {self.transform!r}")
        for part in _parts(self.transform):
            library, name = type(part).__module__.partition(".")[0], type(part).__name__
            if library in ("torchvision", "timm") and name.startswith(("Rand", "ColorJitter", "AutoAug")):
                raise ConfigError(f"PerImage: {name} {_RANDOM}")

    def __call__(self, images: np.ndarray) -> np.ndarray | list[np.ndarray]:
        from PIL import Image

        self._check_growth(self._checked(images))
        results = [np.asarray(self.transform(Image.fromarray(image))) for image in images]
        return np.stack(results) if len({result.shape for result in results}) == 1 else results

    def _check_growth(self, images: np.ndarray) -> None:
        """Such transforms scale the shorter side to some 256 pixels, which makes a thin strip enormous."""
        height, width = images.shape[1:3]
        scale = max(256 / min(height, width), 1)
        check_growth(images, int(height * scale), int(width * scale), 1)


def _parts(transform: Any) -> list[Any]:
    return [transform, *(part for each in getattr(transform, "transforms", ()) for part in _parts(each))]
