"""Running consecutive built-in image steps as one, which is quicker and bounds their memory.

A resize that a crop follows computes only the pixels that the crop keeps. A final ``Normalize`` can be put off until
the model is called, so that images wait and travel as bytes, at a quarter of their size as floats.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.errors import ModelError
from .images import (
    WORKING_PIXELS,
    CenterCrop,
    Normalize,
    PadToSquare,
    Resize,
    TorchResize,
    check_growth,
    not_an_image,
)

_BUILT_IN = (Resize, TorchResize, CenterCrop, PadToSquare, Normalize)
"""A user's subclass of these is not fused, since ``_target`` may not give the size that it makes."""


@dataclass(frozen=True, eq=False)
class Pixels:
    """A batch of images that ``normalize`` has yet to turn into floats. It has the shape and dtype of that result."""

    images: Any
    """``uint8[batch, height, width, 3]``: an ndarray, or a torch tensor once it has been copied to its device."""
    normalize: Normalize

    dtype = np.dtype(np.float32)
    ndim = 4

    @classmethod
    def joined(cls, parts: Sequence[Pixels]) -> Pixels:
        images = [part.images for part in parts]
        if isinstance(images[0], np.ndarray):
            return cls(np.concatenate(images), parts[0].normalize)
        import torch

        return cls(torch.cat(images), parts[0].normalize)

    @property
    def shape(self) -> tuple[int, ...]:
        count, height, width, _ = self.images.shape
        return (count, 3, height, width) if self.normalize.layout == "CHW" else (count, height, width, 3)

    @property
    def layout(self) -> type:
        """Batches can be joined only if this is equal."""
        return type(self.images)

    @property
    def nbytes(self) -> int:
        return int(self.images.nbytes) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: slice | np.ndarray) -> Pixels:
        return replace(self, images=self.images[rows])

    def __reduce__(self) -> Any:
        """Sends the bytes in the order in which they lie. Only a contiguous array travels outside the pickle."""
        axes = np.argsort(self.images.strides)[::-1]
        return _arrived, (np.ascontiguousarray(self.images.transpose(axes)), np.argsort(axes), self.normalize)

    def copy(self) -> Pixels:
        return replace(self, images=self.images.copy() if self.layout is np.ndarray else self.images.clone())

    def on(self, device: str) -> Pixels:
        """Copies the bytes to the device. On a GPU, the copy does not wait for the work of other threads."""
        import torch

        if not device.startswith("cuda"):
            return replace(self, images=torch.as_tensor(self.images, device=device))
        with torch.cuda.stream(_copying_stream(device)):
            images = torch.as_tensor(self.images, device=device)  # This returns once the copy is complete.
        # Without this, the memory could be given to the next copy while the model still reads it.
        images.record_stream(torch.cuda.default_stream(device))
        return replace(self, images=images)

    def to_numpy(self) -> np.ndarray:
        return self.normalize(
            self.images if isinstance(self.images, np.ndarray) else self.images.numpy(force=True)
        )

    def to_torch(self, device: Any) -> Any:
        """Copies the bytes to the device and normalises them there, with the same arithmetic as ``to_numpy``."""
        import torch

        if str(device) == "cpu":  # NumPy rearranges bytes several times as fast as torch.
            return torch.from_numpy(self.to_numpy())
        images, step = torch.as_tensor(self.images, device=device), self.normalize
        images = images.flip(3) if step.color == "BGR" else images
        images = images.permute(0, 3, 1, 2) if step.layout == "CHW" else images
        factor, offset = (torch.as_tensor(each, device=device) for each in step.factor_and_offset)
        return images.to(torch.float32, memory_format=torch.contiguous_format).mul_(factor).sub_(offset)


def _arrived(images: np.ndarray, axes: np.ndarray, normalize: Normalize) -> Pixels:
    return Pixels(images.transpose(axes), normalize)


@functools.cache
def _copying_stream(device: str) -> Any:
    import torch

    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class FusedImageSteps:
    steps: tuple[Any, ...]

    @classmethod
    def of(cls, steps: Sequence[Any]) -> FusedImageSteps | None:
        """Gives None unless all the steps are built-in image steps."""
        return cls(tuple(steps)) if steps and all(type(step) in _BUILT_IN for step in steps) else None

    def __call__(self, images: Any) -> np.ndarray:
        result = self.deferred(images)
        return result.to_numpy() if isinstance(result, Pixels) else result

    def deferred(self, images: Any) -> np.ndarray | Pixels:
        """Runs the steps, but leaves a final ``Normalize`` in colour for later. It never changes ``images``."""
        *steps, last = self.steps
        for step, following in itertools.pairwise(self.steps):
            if isinstance(step, Normalize):  # The steps are in the wrong order, so no row is to blame.
                raise ModelError(not_an_image(following, "float32"))
        images = self.steps[0]._checked(images)
        if not isinstance(last, Normalize):
            return _in_pieces(self.steps, images)
        images = _in_pieces(steps, images) if steps else images
        return last(images) if last.color == "GRAY" else Pixels(np.require(images, requirements="W"), last)


def fuse_image_steps(steps: Sequence[Any]) -> Iterator[Any]:
    """The steps, with each run of built-in image steps as one."""
    for is_built_in, group in itertools.groupby(steps, lambda step: type(step) in _BUILT_IN):
        run = tuple(group)
        yield from [FusedImageSteps(run)] if is_built_in else run


def _in_pieces(steps: Sequence[Any], images: np.ndarray) -> np.ndarray:
    """Takes a few images at a time through all the steps, since a resize often enlarges what a crop cuts down."""
    sizes = [images.shape[1:3]]
    for step in steps:
        sizes.append(step._target(*sizes[-1]))
    count = max(WORKING_PIXELS // max(1, *(height * width for height, width in sizes[1:])), 1)
    if len(images) <= count:
        return _through(steps, images)
    height, width = sizes[-1]
    check_growth(images, height, width, len(images))
    starts = range(0, len(images), count)
    return np.concatenate([_through(steps, images[start : start + count]) for start in starts])


def _through(steps: Sequence[Any], images: np.ndarray) -> np.ndarray:
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        if not isinstance(step, Resize):
            images = step(images)
            continue
        # A crop that follows then finds nothing left to cut, but it may still add a border.
        size = step._target(*images.shape[1:3])
        images = step.resized(
            images, (following if isinstance(following, CenterCrop) else CenterCrop(size)).window(*size)
        )
    # A crop is a view, which would keep the whole enlarged image in memory. The copy keeps the order in memory.
    return images.copy("K")
