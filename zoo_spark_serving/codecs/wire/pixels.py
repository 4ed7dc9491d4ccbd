"""Decoding image files with Pillow, to upright RGB ``uint8`` arrays of shape ``[height, width, 3]``."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import re
import struct
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.errors import DecodeError, InputError
from ...core.tensors import show_shape
from ..reading import Budget

IMAGE_KINDS = "JPEG, PNG, WebP, AVIF, TIFF, GIF or BMP"

_STARTS = {
    "JPEG": rb"\xff\xd8\xff[\xc0-\xff]",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"\0\0\0.ftyp(?:avi[fs]|m[is]f1....(?:....){0,4}avi[fs])",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    # A text may begin with "GIF89a" or "BM" too, so these two go on to bytes that no text has.
    "GIF": rb"GIF8[79]a.{0,6}[\0-\x08]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
}
_START = re.compile(
    b"|".join(b"(?P<%s>%s)" % (kind.encode(), start) for kind, start in _STARTS.items()), re.DOTALL
)
_TIFF_BITS, _TIFF_SAMPLE_FORMAT, _TIFF_COLOUR_MODEL = 258, 339, 262
_EXIF_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270",
    7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip


def image_kind(data: bytes) -> str | None:
    """Tells the kind of image from the first bytes of its file. None means that it is not one that we read."""
    return start.lastgroup if (start := _START.match(data)) else None


def decode_image(data: bytes, what: str, budget: Budget, least_side: int | None = None) -> np.ndarray:
    """Decodes the file's first frame or page, which is what Pillow opens.

    With ``least_side``, a JPEG is decoded at 1/2, 1/4 or 1/8 of its size if both sides stay at least that long.
    """
    kind = image_kind(data)
    if kind is None:
        raise DecodeError(f"{what} is not a {IMAGE_KINDS} image")
    try:
        return _rgb(_upright(_load(data, kind, f"{what} (a {kind} image)", budget, least_side)))
    except DecodeError:
        raise
    except Exception as error:  # Pillow's parsers raise a dozen unrelated types.
        raise DecodeError(f"{what} is a truncated or damaged {kind} image: {error}") from None


def encode_png(pixels: np.ndarray) -> bytes:
    from PIL import Image

    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise InputError(f"an image is uint8[height, width, 3], got {pixels.dtype}{show_shape(pixels.shape)}")
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def _load(data: bytes, kind: str, what: str, budget: Budget, least_side: int | None) -> Any:
    # Image.open is avoided because it tries other formats, and applies its own size limit in place of the job's.
    opener = _opener(kind)
    if kind == "WebP" and data[12:16] == b"VP8X":  # Merely opening such a file allocates all its pixels.
        width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
        budget.limits.check_shape((height, width, 3), what)
    with _whole_files_only():
        image = opener(io.BytesIO(data))
        budget.spend((image.height, image.width, 3), what)
        if kind == "PNG":  # Loading skips the checksums of the pixel data.
            opener(io.BytesIO(data)).verify()
        if kind == "TIFF":
            _require_plain_pixels(image, what)
        if kind == "JPEG" and least_side:
            image.draft(None, (least_side, least_side))
        image.load()
    return image


@functools.cache
def _opener(kind: str) -> Any:
    from PIL import features

    if kind == "AVIF" and "avif" not in features.get_supported_modules():
        raise DecodeError(
            "this Pillow cannot read an AVIF image; install one that can: pip install 'pillow>=11.3'"
        )
    plugin = kind if kind == "WebP" else kind.title()
    return getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")


def _require_plain_pixels(image: Any, what: str) -> None:
    """A TIFF may hold measurements, such as floats or signed numbers, and no one rule turns those into colours."""
    bits, formats = (set(image.tag_v2.get(tag, (1,))) for tag in (_TIFF_BITS, _TIFF_SAMPLE_FORMAT))
    is_inverted = bits == {16} and image.tag_v2.get(_TIFF_COLOUR_MODEL) == 0  # Pillow would not turn it back.
    if formats != {1} or not bits <= {1, 2, 4, 8, 16} or is_inverted or image.mode == "LAB":
        raise DecodeError(
            f"{what} holds {max(bits)}-bit values that are not plain colours; declare a bytes input and read it "
            "with preprocess=..."
        )


_lock, _decoding, _was_lenient = threading.Lock(), 0, False


@contextlib.contextmanager
def _whole_files_only() -> Iterator[None]:
    """Some libraries set a global flag that makes Pillow pad a cut file with grey. This turns it off meanwhile."""
    from PIL import ImageFile

    global _decoding, _was_lenient
    with _lock:
        _was_lenient = ImageFile.LOAD_TRUNCATED_IMAGES or (_was_lenient and _decoding > 0)
        _decoding, ImageFile.LOAD_TRUNCATED_IMAGES = _decoding + 1, False
    try:
        yield
    finally:
        with _lock:
            _decoding -= 1
            ImageFile.LOAD_TRUNCATED_IMAGES = _was_lenient and not _decoding


def _upright(image: Any) -> Any:
    from PIL import Image

    try:
        turn = _TURNS.get(image.getexif().get(_EXIF_ORIENTATION))
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return image  # Viewers, too, show an image with unreadable EXIF data as it is stored.
    return image.transpose(Image.Transpose[turn]) if turn else image


def _rgb(image: Any) -> np.ndarray:
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip instead of scale.
        grey = (np.asarray(image) >> 8).astype(np.uint8)
        return np.repeat(grey[..., np.newaxis], 3, axis=2)
    image.info.pop("transparency", None)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
