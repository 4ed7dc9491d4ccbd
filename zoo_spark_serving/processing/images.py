"""The built-in steps for images. Each takes a batch of RGB images as ``uint8[batch, height, width, 3]``.

These steps also limit how far an image may be enlarged. An image of 2000 x 1 pixels is a tiny file, but it needs
gigabytes once its shorter side has been scaled to 256.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..core.errors import ConfigError, InputError
from ..core.tensors import Specs, TensorSpec, show_shape
from . import arguments
from .resampling import Size, Window, resize_like_opencv, resize_like_pillow, resize_with_pillow

MAX_PIXELS = 10**8  # A row is an error if a step would enlarge its image to more pixels than this.
WORKING_PIXELS = 2**25  # A batch is processed in pieces if its resized images would total more pixels.
_STRIP_RATIO = 16  # An image is a strip if one side is more than this many times the other.
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "area")
_GRAY_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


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
        # Only the row fails, not the job, since a user's step may have given one grey image among RGB ones.
        raise InputError(not_an_image(self, got))

    def _target(self, height: int, width: int) -> tuple[int, int]:
        """The height and width that the step gives an image of this size."""
        return height, width


@dataclass(frozen=True)
class Resize(_ImageStep):
    """Resizes to ``(height, width)``. One number sets the shorter side instead, and ``max_size`` caps the longer.

    ``antialias=True`` resizes with Pillow, as torchvision and Hugging Face do. ``False`` resizes like OpenCV and
    ``torch.nn.functional.interpolate``, as Zoo and DJL do. The two differ visibly when an image shrinks, so use
    the one that the model was trained with.

    ``interpolation`` is ``nearest``, ``bilinear``, ``bicubic``, ``area`` or ``lanczos``. Before a ``CenterCrop``,
    only the kept pixels are computed, and a rare one differs from Pillow's by one level. An image that would be
    enlarged to many millions of pixels, such as a long thin strip, is that row's error.
    """

    size: int | tuple[int, int]
    interpolation: str = "bilinear"
    antialias: bool = True
    max_size: int | None = None

    def __post_init__(self) -> None:
        arguments.check_size(self, "size")
        arguments.check_choice(self, "antialias", (True, False))
        choices = (*_INTERPOLATIONS, "lanczos") if self.antialias else _INTERPOLATIONS
        arguments.check_choice(self, "interpolation", choices)
        arguments.check_integer(self, "max_size", optional=True)
        if self.max_size is not None and not isinstance(self.size, int):
            arguments.refuse(self, "max_size", "left out where size is (height, width)")

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.resized(self._checked(images), None)

    def resized(self, images: np.ndarray, window: Window | None) -> np.ndarray:
        """Gives the resized images, or the ``window`` of each. With a window, a rare pixel is a level off Pillow's."""
        size = self._target(*images.shape[1:3])
        check_growth(images, *size, len(images))
        if images.shape[1:3] == size:
            return images[(slice(None), *(window or ()))]
        results = [self._resize(image, size, window) for image in images]
        # One image is left as it lies in memory, since Normalize is about to rearrange it anyway.
        return results[0][np.newaxis] if len(results) == 1 and window else np.stack(results)

    def _resize(self, image: np.ndarray, size: Size, window: Window | None) -> np.ndarray:
        if not self.antialias:
            return resize_like_opencv(image, size, self.interpolation)[window or ...]
        if window is None:
            return resize_with_pillow(image, size, self.interpolation)
        return resize_like_pillow(image, size, window, self.interpolation)

    def _target(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        shorter, longer = sorted((height, width))
        short, long = self.size, longer * self.size // shorter
        if self.max_size is not None and long > self.max_size:
            short, long = max(shorter * self.max_size // longer, 1), self.max_size
        return (short, long) if width > height else (long, short)


@dataclass(frozen=True)
class TorchResize(Resize):
    """Resizes with torch's kernel for bytes, as torchvision's ``v2`` and Hugging Face's torchvision processors do.

    It is several times as fast as ``Resize``, and a few pixels in a thousand differ by a level or two.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.check_choice(self, "interpolation", ("bilinear", "bicubic"))
        arguments.check_choice(self, "antialias", (True,))

    @classmethod
    def in_place_of(cls, step: Any) -> Any:
        """The same resize with this kernel, or else the step as it is."""
        is_alike = type(step) is Resize and step.antialias and step.interpolation in ("bilinear", "bicubic")
        return cls(**vars(step)) if is_alike else step

    def _resize(self, image: np.ndarray, size: Size, window: Window | None) -> np.ndarray:
        import torch

        planes = torch.from_numpy(np.require(image, requirements=["C", "W"])[np.newaxis]).permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(planes, size, mode=self.interpolation, antialias=True)
        return resized.numpy()[0].transpose(1, 2, 0)[window or ...]


@dataclass(frozen=True)
class CenterCrop(_ImageStep):
    """Keeps the middle ``(height, width)``, or a square. With ``pad``, a smaller image gets a black border.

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
        images = images[(slice(None), *self.window(*images.shape[1:3]))]
        rows, columns = height - images.shape[1], width - images.shape[2]
        if rows == columns == 0:
            return images
        borders = [(missing // 2, missing - missing // 2) for missing in (0, rows, columns, 0)]
        return np.pad(images, borders)

    def _target(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = (self.size, self.size) if isinstance(self.size, int) else self.size
        return (rows, columns) if self.pad else (min(rows, height), min(columns, width))

    def window(self, height: int, width: int) -> Window:
        """The part that is kept of an image of this size."""
        rows, columns = self._target(height, width)
        return self._middle(height, min(rows, height)), self._middle(width, min(columns, width))

    def _middle(self, length: int, kept: int) -> slice:
        start = round((length - kept) / 2) if self.rounding == "even" else (length - kept) // 2
        return slice(start, start + kept)


@dataclass(frozen=True)
class PadToSquare(_ImageStep):
    """Makes an image square, by adding pixels of the value ``fill`` on the right or at the bottom."""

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
    """Gives float32 ``(pixel * scale - mean) / std``, with ``mean`` and ``std`` in the order of ``color``.

    ``color`` is ``RGB``, ``BGR`` or ``GRAY``, and ``layout`` is ``CHW`` or ``HWC``.
    """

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
            images = np.floor((images * _GRAY_WEIGHTS).sum(axis=3, keepdims=True) + 0.5)
        elif self.color == "BGR":
            images = images[..., ::-1]
        result = (images.transpose(0, 3, 1, 2) if self.layout == "CHW" else images).astype(np.float32, "C")
        factor, offset = self.factor_and_offset
        result *= factor
        result -= offset
        return result

    @property
    def factor_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        """The result is ``pixel * factor - offset``. Both are shaped to broadcast over a batch."""
        per_channel = (-1, 1, 1) if self.layout == "CHW" else (-1,)
        mean, std = np.reshape(self.mean, per_channel), np.reshape(self.std, per_channel)
        return (self.scale / std).astype(np.float32), (mean / std).astype(np.float32)


@dataclass(frozen=True)
class PerImage(_ImageStep):
    """Calls a torchvision or timm transform on each image, which it gets as a PIL image in RGB.

    The results may differ in size. A model that is saved with this step needs ``trust=True`` to open again.
    """

    transform: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if isinstance(self.transform, type) or not callable(self.transform):
            arguments.refuse(self, "transform", "a function of one image")
        _refuse_random(self.transform)

    def __call__(self, images: np.ndarray) -> np.ndarray | list[np.ndarray]:
        from PIL import Image

        height, width = self._checked(images).shape[1:3]
        # We cannot ask a transform what size it makes. Most scale the shorter side to about 256 pixels.
        check_growth(images, *enlarged_size(height, width, shorter_side=256))
        results = [np.asarray(self.transform(Image.fromarray(image))) for image in images]
        return np.stack(results) if len({result.shape for result in results}) == 1 else results


def _refuse_random(transform: Any) -> None:
    library, name = type(transform).__module__.partition(".")[0], type(transform).__name__
    if library in ("torchvision", "timm") and name.startswith(("Rand", "ColorJitter", "AutoAug")):
        raise ConfigError(
            f"PerImage: {name} is random, so a row would get another answer on each run; use the transform for "
            "evaluation"
        )
    for part in getattr(transform, "transforms", ()):
        _refuse_random(part)


def not_an_image(step: Any, got: str) -> str:
    advice = "; Normalize must come last" if got.startswith("float32") else ""
    return f"{type(step).__name__} takes RGB images, uint8[?, ?, 3], but got {got}{advice}"


def enlarged_size(height: int, width: int, shorter_side: int) -> tuple[int, int]:
    """The size of an image once its shorter side is at least this long."""
    scale = max(shorter_side / max(min(height, width), 1), 1)
    return int(height * scale), int(width * scale)


def check_growth(images: np.ndarray, height: int, width: int, count: int = 1) -> None:
    """Raises if ``count`` images of this batch would take too much memory when enlarged to this size.

    Strips (see ``_STRIP_RATIO``) have a lower limit, which applies to all ``count`` images together. Other images are
    checked one by one. A Scorer halves a batch that is refused, so in the end only a strip that is too large by itself
    is an error.
    """
    old_height, old_width = images.shape[1:3]
    is_strip = max(old_height, old_width) > _STRIP_RATIO * min(old_height, old_width)
    limit, held = (WORKING_PIXELS, count) if is_strip else (MAX_PIXELS, 1)
    if height * width > old_height * old_width and held * height * width > limit:
        raise InputError(
            f"{'an image' if held == 1 else f'{held} images'} of {old_width}x{old_height} would grow to "
            f"{width}x{height}, over the limit of {limit:,} pixels"
        )
