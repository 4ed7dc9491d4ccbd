"""A Hugging Face image processor as our own steps, which are faster and can be saved as data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ....core.errors import ConfigError, InputError
from ....core.tensors import Specs
from ....processing import CenterCrop, Normalize, Resize, chain
from ....processing.growth import check_growth
from ...base import Step
from ...files import read_json
from .choice import is_timm
from .modules import quiet_transformers

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}
_CONVNEXT_WARPS_FROM = 384
_TRIAL_SIZES = ((301, 467), (413, 97), (7, 10), (10, 7))


@dataclass(frozen=True)
class ImageProcessor:
    """The library's own processor, for the rare one that our steps do not reproduce."""

    processor: Any
    inputs: ClassVar[Specs] = Resize.inputs

    def __call__(self, images: np.ndarray) -> np.ndarray:
        self.check_size(images)
        # One by one, since the library keeps every enlarged image of a batch until the last is done.
        return np.concatenate([self._pixel_values(image) for image in images])

    def check_size(self, images: np.ndarray) -> None:
        check_growth(images, *self._largest_size(*images.shape[1:3]), len(images))

    def _pixel_values(self, image: np.ndarray) -> np.ndarray:
        if _is_timms(self.processor):
            return np.asarray(self.processor.preprocess(Image.fromarray(image))["pixel_values"])
        result = self.processor([image], return_tensors="np", input_data_format="channels_last")
        for name in set(result) & set(self.processor.model_input_names) - {"pixel_values"}:
            if name != "pixel_mask" or not result[name].all():
                # Whether an image is padded can depend on its size.
                raise InputError(f"the image processor also gives {name}, which the model would not get")
        return np.asarray(result["pixel_values"], np.float32)

    def _largest_size(self, height: int, width: int) -> tuple[int, int]:
        """About the largest that the processor makes an image on the way."""
        size = getattr(self.processor, "size", None) or {}
        if _is_timms(self.processor):
            size = {"shortest_edge": _timm_side(self.processor.data_config)}
        if getattr(self.processor, "do_pad", False) and hasattr(self.processor, "pad_to_square"):
            height = width = max(height, width)
        if not size.get("shortest_edge") or size.get("longest_edge"):
            return height, width
        scale = max(size["shortest_edge"] / max(min(height, width), 1), 1)
        return int(height * scale), int(width * scale)


def load_image_processor(folder: Path, trust: bool, **choices: Any) -> Any:
    has_file = any(
        (folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")
    )
    if not has_file and not (
        (folder / "config.json").is_file() and is_timm(read_json(folder / "config.json"))
    ):
        raise ConfigError("it has no image processor; call processor.save_pretrained on the same folder")
    with quiet_transformers() as library:
        return library.AutoImageProcessor.from_pretrained(
            folder, local_files_only=True, trust_remote_code=trust, **choices
        )


def image_steps(folder: Path, trust: bool) -> Any:
    with quiet_transformers() as library:
        pillow = {"use_fast": False} if library.__version__.startswith("4.") else {"backend": "pil"}
        processor = load_image_processor(folder, trust, **pillow)
        original = ImageProcessor(processor)
        try:
            ours = chain(_translated(processor))
        except (ConfigError, AttributeError, KeyError, TypeError):
            return original
        # Each class of processor has quirks of its own, so the translation is checked, not trusted.
        return ours if ours and _agree(ours, original) else original


def _translated(processor: Any) -> list[Step]:
    if not _is_timms(processor):
        return [*_resizing(processor), *_cropping(processor), _normalising(processor)]
    config = processor.data_config
    side = _timm_side(config)
    return [
        Resize((side, side) if config["crop_mode"] == "squash" else side, config["interpolation"]),
        CenterCrop(tuple(config["input_size"][1:]), rounding="even"),
        Normalize(mean=config["mean"], std=config["std"], scale=1 / 255),
    ]


def _is_timms(processor: Any) -> bool:
    return hasattr(processor, "data_config")


def _timm_side(config: dict[str, Any]) -> int:
    return int(max(config["input_size"][1:]) / config["crop_pct"])


def _resizing(processor: Any) -> list[Step]:
    if not processor.do_resize:
        return []
    size, interpolation = processor.size, _PILLOW_FILTERS[int(processor.resample)]
    if size.get("longest_edge"):  # It shows only on images thinner than those of the trial.
        raise ConfigError("the processor caps the longer side")
    shorter = size.get("shortest_edge")
    if not shorter:
        return [Resize((size["height"], size["width"]), interpolation)]
    if not getattr(processor, "crop_pct", None):
        return [Resize(shorter, interpolation)]
    if shorter >= _CONVNEXT_WARPS_FROM:
        return [Resize((shorter, shorter), interpolation)]
    return [Resize(int(shorter / processor.crop_pct), interpolation), CenterCrop(shorter)]


def _cropping(processor: Any) -> list[Step]:
    if not getattr(processor, "do_center_crop", False):
        return []
    return [CenterCrop((processor.crop_size["height"], processor.crop_size["width"]))]


def _normalising(processor: Any) -> Step:
    normalises = getattr(processor, "do_normalize", False)
    return Normalize(
        mean=processor.image_mean if normalises else 0,
        std=processor.image_std if normalises else 1,
        scale=processor.rescale_factor if processor.do_rescale else 1,
        color="BGR" if getattr(processor, "do_flip_channel_order", False) else "RGB",
    )


def _agree(ours: Step, original: Step) -> bool:
    random = np.random.default_rng(0)
    for height, width in _TRIAL_SIZES:
        images = random.integers(256, size=(1, height, width, 3), dtype=np.uint8)
        got, expected = ours(images), original(images)
        if got.shape != expected.shape or not np.allclose(got, expected, atol=1e-4):
            return False
    return True
