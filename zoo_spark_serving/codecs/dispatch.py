"""Reads a payload of any format: the one way in for the scorer."""

from __future__ import annotations

from typing import Any

from ..errors import DecodeError, describe
from .base import Codec, DecodeOptions, Request
from .detection import detect
from .formats import CODECS
from .formats.base import JsonCodec


def read(payload: bytes | str, codec: Codec | None, options: DecodeOptions) -> tuple[Codec, Request]:
    """Check the size, tell the format if ``codec`` is None, and decode. Raises only ``DecodeError``."""
    data = _as_bytes(payload, options)
    try:
        if codec is None:
            codec, document = detect(data, options)
            if document is not None and isinstance(codec, JsonCodec):
                return codec, codec.read(document, options)
        return codec, codec.decode(data, options)
    except DecodeError:
        raise
    except Exception as error:  # A user's codec, or a library under one of ours: still only this row's fault.
        raise DecodeError(
            f"cannot read the payload as {codec.name if codec else 'any format'}: {describe(error)}"
        ) from error


def reply_target(
    payload: bytes | str | None, codec: Codec | None, options: DecodeOptions
) -> tuple[Codec, Any]:
    """The codec and context with which to answer a request that could not be read. Never raises."""
    try:
        data = _as_bytes(payload, options)
        codec = codec or detect(data, options).codec
        return codec, codec.context(data, options) if isinstance(codec, JsonCodec) else None
    except Exception:
        return codec or CODECS["json"], None


def _as_bytes(payload: Any, options: DecodeOptions) -> bytes:
    if not isinstance(payload, bytes | str | bytearray | memoryview):
        raise DecodeError(f"a payload is bytes or a string, got {type(payload).__name__}")
    options.limits.check_bytes(len(payload))
    try:
        data = payload.encode() if isinstance(payload, str) else bytes(payload)
    except UnicodeEncodeError as error:
        raise DecodeError(f"payload is not Unicode text: character {error.start} is half a pair") from None
    options.limits.check_bytes(len(data))
    return data
