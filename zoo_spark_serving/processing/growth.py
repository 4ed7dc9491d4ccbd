"""Limits on enlarging images. A thin strip is a tiny file, but enormous once its shorter side is enlarged."""

from __future__ import annotations

import numpy as np

from ..core.errors import InputError

MAX_PIXELS = 10**8
"""The most that a step makes of one image."""

WORKING_PIXELS = 2**25
"""The most that a step makes of a strip, or of several images at a time."""

_STRIP_RATIO = 16


def check_growth(images: np.ndarray, height: int, width: int, count: int = 1) -> None:
    """Refuse to enlarge ``count`` such images to this size. A scorer splits a batch that is refused."""
    old_height, old_width = images.shape[1:3]
    is_strip = max(old_height, old_width) > _STRIP_RATIO * min(old_height, old_width)
    limit, held = (WORKING_PIXELS, count) if is_strip else (MAX_PIXELS, 1)
    if height * width > old_height * old_width and held * height * width > limit:
        raise InputError(
            f"{'an image' if held == 1 else f'{held} images'} of {old_width}x{old_height} would grow to "
            f"{width}x{height}, over the limit of {limit:,} pixels"
        )
