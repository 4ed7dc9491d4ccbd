"""The arithmetic of resizing one image, as Pillow does it with antialiasing and as OpenCV does it without.

Pillow's smooth filters mix each new pixel from a few old ones, first along the rows and then along the columns. Here
the same weights are applied as small matrix products, and only to the pixels that a crop will keep. That is about
twice as fast. The sums are made in float32, so a rare one rounds to the neighbouring level.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

Size: TypeAlias = tuple[int, int]
Window: TypeAlias = tuple[slice, slice]
"""The rows and the columns of a part of an image."""

_FEWEST_PIXELS = (
    2**14
)  # Pillow resizes a smaller image in less time than it takes us to work out the weights.
_LONGEST_RATIO = 16  # The weights for an image or a result that is longer than this take too much memory.
_PIXELS_PER_PRODUCT = 16  # With more new pixels, a product would mostly multiply by zeros.
_PIXELS_IN_CACHE = 2**17  # The first pass takes rows of about this many pixels at a time.
_WEIGHT_STEP = 2.0**-22  # Pillow rounds its weights to this.
_BAND_PIXELS = 2**20  # We interpolate this many pixels at a time, since each takes 12 times its final memory.
_CUBIC = -0.75  # This is the bicubic coefficient of OpenCV and torch. Pillow's is -0.5.

_FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (
        2,
        lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5),
    ),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}
"""For each of Pillow's smooth filters: how many pixels it reaches, and its weight at a distance within that."""


def resize_with_pillow(image: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    from PIL import Image

    method = Image.Resampling["BOX" if interpolation == "area" else interpolation.upper()]
    return np.asarray(Image.fromarray(image).resize(size[::-1], method))


def resize_like_pillow(image: np.ndarray, size: Size, window: Window, interpolation: str) -> np.ndarray:
    """Gives the ``window`` of the resized image."""
    (old_height, old_width), (height, width) = image.shape[:2], size
    # Pillow rounds between its two passes, so their order shows. Its newer releases turn them round for an image
    # that loses far more in height than in width.
    is_tall = old_height - height > max(2 * (old_width - width), 0)
    is_strip = any(max(each) > _LONGEST_RATIO * min(each) for each in (size, (old_height, old_width)))
    if is_tall or is_strip or old_height * old_width < _FEWEST_PIXELS or interpolation not in _FILTERS:
        return resize_with_pillow(image, size, interpolation)[window]
    down = _pass_for(old_height, height, window[0].start, window[0].stop, interpolation)
    across = _pass_for(old_width, width, window[1].start, window[1].stop, interpolation)
    source = image[down.old, across.old]
    between = np.empty((len(source), 3, across.length), np.float32)
    step = max(_PIXELS_IN_CACHE // source.shape[1], 8)
    for start in range(0, len(source), step):
        lines = (
            source[start : start + step]
            .transpose(0, 2, 1)
            .astype(np.float32, "C")
            .reshape(-1, source.shape[1])
        )
        mixed = between[start : start + step].reshape(-1, across.length)
        for new, old, weights in across.products:
            np.matmul(lines[:, old], weights, out=mixed[:, new])
        _round_to_levels(mixed)
    lines, result = between.reshape(len(source), -1), np.empty((down.length, 3 * across.length), np.uint8)
    for new, old, weights in down.products:
        result[new] = _round_to_levels(weights.T @ lines[old])
    return result.reshape(down.length, 3, -1).transpose(0, 2, 1)


class _Pass(NamedTuple):
    """How ``length`` new pixels along one axis are mixed from the ``old`` ones."""

    old: slice
    length: int
    products: list[tuple[slice, slice, np.ndarray]]
    """Some new pixels, the old ones that they mix (counted within ``old``), and the weights as ``[old, new]``."""


@functools.lru_cache(512)
def _pass_for(old: int, new: int, start: int, stop: int, interpolation: str) -> _Pass:
    (reach, weight_at), stretch = _FILTERS[interpolation], max(old / new, 1)
    centres = (np.arange(start, stop) + 0.5) * (old / new)
    firsts = np.maximum((centres - reach * stretch + 0.5).astype(int), 0)
    ends = np.minimum((centres + reach * stretch + 0.5).astype(int), old)
    sources = firsts[:, np.newaxis] + np.arange((ends - firsts).max())
    distances = np.abs(sources + 0.5 - centres[:, np.newaxis]) / stretch
    weights = weight_at(distances) * ((sources < ends[:, np.newaxis]) & (distances < reach))
    weights = np.rint(weights / weights.sum(axis=1, keepdims=True) / _WEIGHT_STEP) * _WEIGHT_STEP

    count, first, size = stop - start, int(firsts[0]), _PIXELS_PER_PRODUCT
    product, column = np.divmod(np.arange(count)[:, np.newaxis], size)
    rows = sources - firsts[product * size]
    matrices = np.zeros((product.max() + 1, rows.max() + 1, size), np.float32)
    matrices[product, rows, column] = weights
    products = []
    for at, matrix in zip(range(0, count, size), matrices, strict=True):
        width, low, high = min(size, count - at), int(firsts[at]), int(ends[min(at + size, count) - 1])
        products.append(
            (slice(at, at + width), slice(low - first, high - first), matrix[: high - low, :width])
        )
    return _Pass(slice(first, int(ends[-1])), count, products)


def _round_to_levels(values: np.ndarray) -> np.ndarray:
    """Rounds in place, with halves going up as in Pillow."""
    values += 0.5
    return np.floor(values, out=values).clip(0, 255, out=values)


def resize_like_opencv(image: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    """Resizes without antialiasing. Pillow cannot do that, and workers should need neither torch nor OpenCV."""
    # The axis that shrinks most goes first, so that the image in between stays small.
    first, second = sorted((0, 1), key=lambda axis: size[axis] / image.shape[axis])
    image = _weighted_sum(image, first, *_sources_and_weights(image.shape[first], size[first], interpolation))
    sources, weights = _sources_and_weights(image.shape[second], size[second], interpolation)
    result = np.empty((*size, 3), np.uint8)
    step = max(_BAND_PIXELS // size[first], 1)
    for start in range(0, size[second], step):
        band = slice(start, start + step)
        mixed = _weighted_sum(image, second, sources[band], weights[band])
        result[(slice(None), band) if second else band] = np.clip(np.rint(mixed), 0, 255)
    return result


def _weighted_sum(image: np.ndarray, axis: int, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Resizes one axis of an image, to float32."""
    along = (-1, 1, 1) if axis == 0 else (-1, 1)
    total = np.float32(0)
    for source, weight in zip(sources.T, weights.T.astype(np.float32), strict=True):
        total = total + image.take(source, axis, mode="clip") * weight.reshape(along)
    return np.asarray(total)


def _sources_and_weights(old: int, new: int, interpolation: str) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays with a row for each new pixel on an axis: the old pixels that it mixes, and their weights."""
    pixels = np.arange(new)[:, np.newaxis]
    if interpolation == "nearest":
        return (pixels.astype(np.float32) * np.float32(old / new)).astype(int), np.ones((new, 1))
    if interpolation == "area":
        first, end = pixels * old // new, -((pixels + 1) * -old // new)
        sources = first + np.arange((end - first).max())
        return sources, (sources < end) / (end - first)
    centres = (pixels + 0.5) * old / new - 0.5
    sources = np.floor(centres).astype(int) + ([0, 1] if interpolation == "bilinear" else [-1, 0, 1, 2])
    distance = np.abs(centres - sources)
    if interpolation == "bilinear":
        return sources, 1 - distance
    near = np.polyval([_CUBIC + 2, -_CUBIC - 3, 0, 1], distance)
    return sources, np.where(distance <= 1, near, _CUBIC * np.polyval([1, -5, 8, -4], distance))
