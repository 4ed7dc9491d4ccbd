"""Translates a Hugging Face image processor into our own steps, which are faster and can be saved as JSON.

Each class of processor has quirks of its own. So we compare our steps with the processor on a few trial images, and
keep the processor if they differ.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ....core.errors import ConfigError, InputError
from ....core.tensors import Specs
from ....processing import CenterCrop, Normalize, Resize, TorchResize, chain
from ....processing.images import check_growth, enlarged_size
from ...base import Step
from .pretrained import load_preprocessor, quiet_transformers

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}
# From this size on, ConvNeXt's processor stretches an image to a square and does not crop.
_CONVNEXT_SQUARE_FROM = 384
_TRIAL_SIZES = ((301, 467), (413, 97), (7, 10), (10, 7))


@dataclass(frozen=True)
class ImageProcessor:
    """A step that calls the library's own processor, for the rare one that our steps do not reproduce."""

    processor: Any
    inputs: ClassVar[Specs] = Resize.inputs

    def __call__(self, images: np.ndarray) -> np.ndarray:
        check_image_size(self.processor, images)
        # The processor gets one image at a time. Given a batch, it would keep every enlarged image until the end.
        return np.concatenate([self._pixel_values(image) for image in images])

    def _pixel_values(self, image: np.ndarray) -> np.ndarray:
        if _is_timms(self.processor):
            return np.asarray(self.processor.preprocess(Image.fromarray(image))["pixel_values"])
        result = self.processor([image], return_tensors="np", input_data_format="channels_last")
        for name in set(result) & set(self.processor.model_input_names) - {"pixel_values"}:
            if name != "pixel_mask" or not result[name].all():
                # The model gets only the pixels, so it could not tell padding from the image. Only this row fails,
                # since the processor may pad only images of some sizes.
                raise InputError(f"the image processor also gives {name}, which the model would not get")
        return np.asarray(result["pixel_values"], np.float32)


def check_image_size(processor: Any, images: np.ndarray) -> None:
    """Refuses images that the processor would enlarge too far, by an estimate of its largest intermediate size."""
    (height, width), size = images.shape[1:3], getattr(processor, "size", None) or {}
    if _is_timms(processor):
        size = {"shortest_edge": _timm_side(processor.data_config)}
    if getattr(processor, "do_pad", False) and hasattr(processor, "pad_to_square"):
        height = width = max(height, width)
    if size.get("shortest_edge") and not size.get("longest_edge"):
        height, width = enlarged_size(height, width, size["shortest_edge"])
    check_growth(images, height, width, len(images))


def image_steps(folder: Path, trust: bool) -> Any:
    """Our steps for the processor that the library would load. It resizes with torch or with Pillow."""
    with quiet_transformers() as library:
        own = ImageProcessor(load_preprocessor(folder, "image_processor", trust))
        try:
            steps = _translated(own.processor)
        except (ConfigError, AttributeError, KeyError, TypeError):  # Its settings are not the usual ones.
            steps = []
        for ours in (steps, list(map(TorchResize.in_place_of, steps))) if steps else ():
            if _agree(ours, own):
                return chain(ours)
        pillow = {"use_fast": False} if library.__version__.startswith("4.") else {"backend": "pil"}
        plain = ImageProcessor(load_preprocessor(folder, "image_processor", trust, **pillow))
        return chain(steps) if steps and _agree(steps, plain) else plain


def _translated(processor: Any) -> list[Step]:
    if _is_timms(processor):
        config = processor.data_config
        side = _timm_side(config)
        return [
            Resize((side, side) if config["crop_mode"] == "squash" else side, config["interpolation"]),
            CenterCrop(tuple(config["input_size"][1:]), rounding="even"),
            Normalize(mean=config["mean"], std=config["std"], scale=1 / 255),
        ]
    steps = _resizing(processor) if processor.do_resize else []
    if getattr(processor, "do_center_crop", False):
        steps.append(CenterCrop((processor.crop_size["height"], processor.crop_size["width"])))
    normalises = getattr(processor, "do_normalize", False)
    normalize = Normalize(
        mean=processor.image_mean if normalises else 0,
        std=processor.image_std if normalises else 1,
        scale=processor.rescale_factor if processor.do_rescale else 1,
        color="BGR" if getattr(processor, "do_flip_channel_order", False) else "RGB",
    )
    return [*steps, normalize]


def _is_timms(processor: Any) -> bool:
    return hasattr(processor, "data_config")


def _timm_side(config: dict[str, Any]) -> int:
    """The length to which timm resizes the shorter side before it crops."""
    return int(max(config["input_size"][1:]) / config["crop_pct"])


def _resizing(processor: Any) -> list[Step]:
    size, interpolation = processor.size, _PILLOW_FILTERS[int(processor.resample)]
    if size.get("longest_edge"):  # The trial images are not thin enough to show whether we would match this.
        raise ConfigError("the processor caps the longer side")
    shorter = size.get("shortest_edge")
    if not shorter:
        return [Resize((size["height"], size["width"]), interpolation)]
    if not getattr(processor, "crop_pct", None):
        return [Resize(shorter, interpolation)]
    if shorter >= _CONVNEXT_SQUARE_FROM:
        return [Resize((shorter, shorter), interpolation)]
    return [Resize(int(shorter / processor.crop_pct), interpolation), CenterCrop(shorter)]


def _agree(ours: list[Step], original: Step) -> bool:
    """The steps run one by one here, since fusing them changes a rare pixel."""
    random = np.random.default_rng(0)
    for height, width in _TRIAL_SIZES:
        images = random.integers(256, size=(1, height, width, 3), dtype=np.uint8)
        got, expected = functools.reduce(lambda batch, step: step(batch), ours, images), original(images)
        if got.shape != expected.shape or not np.allclose(got, expected, atol=1e-4):
            return False
    return True
