"""Steps over batches of RGB ``uint8`` images, ``[batch, height, width, 3]``."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..core.errors import InputError, ModelError
from ..core.tensors import Specs, TensorSpec, show_shape
from . import arguments
from .growth import WORKING_PIXELS, check_growth
from .resampling import INTERPOLATIONS, resize

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class _ImageStep:
    inputs: ClassVar[Specs] = {"image": TensorSpec("uint8", (None, None, 3))}

    def _checked(self, images: Any) -> np.ndarray:
        if not isinstance(images, np.ndarray):
            got = type(images).__name__
        elif images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3:
            got = f"{images.dtype}{show_shape(images.shape[1:])}"
        elif 0 in images.shape[1:]:
            raise InputError(f"expected an image, got an empty one of shape {show_shape(images.shape[1:])}")
        else:
            return images
        # A step of the user's own can give this for a single row: a grey image, say.
        raise InputError(_not_an_image(self, got))

    def _target(self, height: int, width: int) -> tuple[int, int]:
        """The size that the step gives an image."""
        return height, width


@dataclass(frozen=True)
class Resize(_ImageStep):
    """To ``(height, width)``; or, given one number, so that the shorter side has that length.

    ``max_size`` then caps the longer side. ``antialias=True`` is Pillow's resizing, as in torchvision and
    Hugging Face; ``False`` is OpenCV's and ``torch.nn.functional.interpolate``'s, as in Zoo and DJL.
    """

    size: int | tuple[int, int]
    interpolation: str = "bilinear"
    antialias: bool = True
    max_size: int | None = None

    def __post_init__(self) -> None:
        arguments.check_size(self, "size")
        arguments.check_choice(self, "antialias", (True, False))
        arguments.check_choice(self, "interpolation", INTERPOLATIONS[self.antialias])
        arguments.check_integer(self, "max_size", optional=True)
        if self.max_size is not None and not isinstance(self.size, int):
            arguments.refuse(self, "max_size", "left out where size is (height, width)")

    def __call__(self, images: np.ndarray) -> np.ndarray:
        height, width = self._target(*self._checked(images).shape[1:3])
        check_growth(images, height, width, len(images))
        return resize(images, height, width, self.interpolation, self.antialias)

    def _target(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        shorter, longer = sorted((height, width))
        short, long = self.size, longer * self.size // shorter
        if self.max_size is not None and long > self.max_size:
            short, long = max(shorter * self.max_size // longer, 1), self.max_size
        return (short, long) if width > height else (long, short)


@dataclass(frozen=True)
class CenterCrop(_ImageStep):
    """The middle ``(height, width)``, or a square. With ``pad``, a smaller image gets a black border.

    Where the middle falls between two pixels, the offset is rounded ``"down"``, as in Hugging Face and DJL, or
    to the ``"even"`` number, as in torchvision.
    """

    size: int | tuple[int, int]
    pad: bool = True
    rounding: str = "down"

    def __post_init__(self) -> None:
        arguments.check_size(self, "size")
        arguments.check_choice(self, "pad", (True, False))
        arguments.check_choice(self, "rounding", ("down", "even"))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        height, width = self._target(*self._checked(images).shape[1:3])
        top, left = self._offset(images.shape[1] - height), self._offset(images.shape[2] - width)
        images = images[:, top : top + height, left : left + width]
        rows, columns = height - images.shape[1], width - images.shape[2]
        if rows == columns == 0:
            return images
        borders = [(missing // 2, missing - missing // 2) for missing in (0, rows, columns, 0)]
        return np.pad(images, borders)

    def _target(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = (self.size, self.size) if isinstance(self.size, int) else self.size
        return (rows, columns) if self.pad else (min(rows, height), min(columns, width))

    def _offset(self, excess: int) -> int:
        half = max(excess, 0) / 2
        return round(half) if self.rounding == "even" else int(half)


@dataclass(frozen=True)
class PadToSquare(_ImageStep):
    """Fills on the right or at the bottom."""

    fill: int = 0

    def __post_init__(self) -> None:
        arguments.check_integer(self, "fill", lowest=0)
        if self.fill > 255:
            arguments.refuse(self, "fill", "from 0 to 255")

    def __call__(self, images: np.ndarray) -> np.ndarray:
        height, width = self._checked(images).shape[1:3]
        side = max(height, width)
        check_growth(images, side, side, len(images))
        return np.pad(
            images, [(0, 0), (0, side - height), (0, side - width), (0, 0)], constant_values=self.fill
        )

    def _target(self, height: int, width: int) -> tuple[int, int]:
        return max(height, width), max(height, width)


@dataclass(frozen=True)
class Normalize(_ImageStep):
    """To float32: ``(pixel * scale - mean) / std``, with ``mean`` and ``std`` in the order of ``color``."""

    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    scale: float = 1 / 255
    color: str = "RGB"
    layout: str = "CHW"

    def __post_init__(self) -> None:
        arguments.check_choice(self, "color", ("RGB", "BGR", "GRAY"))
        arguments.check_choice(self, "layout", ("CHW", "HWC"))
        arguments.check_per_channel(self, "scale", 1)
        for name in ("mean", "std"):
            arguments.check_per_channel(self, name, 1 if self.color == "GRAY" else 3)
        if not np.all(self.std):
            arguments.refuse(self, "std", "other than 0")

    def __call__(self, images: np.ndarray) -> np.ndarray:
        images = self._checked(images)
        if self.color == "GRAY":
            images = np.floor((images * _LUMA).sum(axis=3, keepdims=True) + 0.5)
        elif self.color == "BGR":
            images = images[..., ::-1]
        per_channel = (-1, 1, 1) if self.layout == "CHW" else (-1,)
        mean, std = np.reshape(self.mean, per_channel), np.reshape(self.std, per_channel)
        result = (images.transpose(0, 3, 1, 2) if self.layout == "CHW" else images).astype(np.float32, "C")
        result *= (self.scale / std).astype(np.float32)
        result -= (mean / std).astype(np.float32)
        return result


def run_in_pieces(steps: Sequence[Any], images: Any) -> np.ndarray:
    """Run built-in image steps on a few images at a time, where one enlarges what the next cuts down again."""
    for step, following in itertools.pairwise(steps):
        if isinstance(step, Normalize):  # No row is to blame for this.
            raise ModelError(_not_an_image(following, "float32"))
    sizes = [steps[0]._checked(images).shape[1:3]]
    for step in steps:
        sizes.append(step._target(*sizes[-1]))
    count = max(WORKING_PIXELS // max(1, *(height * width for height, width in sizes[1:])), 1)
    if len(images) <= count:
        return _run(steps, images)
    height, width = sizes[-1]
    check_growth(images, height, width, len(images))
    pieces = (images[start : start + count] for start in range(0, len(images), count))
    return np.concatenate([_run(steps, piece) for piece in pieces])


def is_image_step(step: object) -> bool:
    """A subclass is not: it may give other sizes."""
    return type(step) in (Resize, CenterCrop, PadToSquare, Normalize)


def _not_an_image(step: Any, got: str) -> str:
    advice = "; Normalize must come last" if got.startswith("float32") else ""
    return f"{type(step).__name__} takes RGB images, uint8[?, ?, 3], but got {got}{advice}"


def _run(steps: Sequence[Any], images: np.ndarray) -> np.ndarray:
    for step in steps:
        images = step(images)
    # A crop is a view, and would keep the whole enlarged image alive.
    return images.copy() if isinstance(steps[-1], CenterCrop) else images
