"""Base64 in the forms that clients send: with line breaks, without padding, URL-safe, or as a ``data:`` URI."""

from __future__ import annotations

import re

import pybase64

from ...core.errors import DecodeError
from ..reading import as_utf8, sniff_text

_WHITESPACE = b" \t\r\n"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DATA_URI = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_FOREIGN = re.compile(rb"[^A-Za-z0-9+/]")
_HEAD_CHARS = 128


def encode(data: bytes) -> str:
    return pybase64.b64encode_as_string(data)


def decode(text: bytes | str, what: str = "payload") -> bytes:
    raw = text.encode(errors="replace") if isinstance(text, str) else text
    try:
        return pybase64.b64decode(raw, validate=True)
    except ValueError:
        digits = _digits(as_utf8(raw))
    if foreign := _FOREIGN.search(digits):
        raise DecodeError(
            f"{what} is not valid base64: character {foreign.start() + 1} is {repr(foreign.group())[1:]}"
        )
    if len(digits) % 4 == 1:
        raise DecodeError(f"{what} is not valid base64: it is cut short after {len(digits):,} characters")
    return _decode_digits(digits)


def head(text: bytes | str) -> bytes:
    """Decodes the start of the text, as far as it is base64. That is enough to tell which kind of file it holds."""
    start = text[:512]
    digits = _digits(sniff_text(start.encode(errors="replace") if isinstance(start, str) else start))[
        :_HEAD_CHARS
    ]
    foreign = _FOREIGN.search(digits)
    end = foreign.start() if foreign else len(digits)
    return _decode_digits(digits[: end - (end % 4 == 1)])


def _digits(raw: bytes) -> bytes:
    """Brings any of the forms to the standard alphabet, without white space or padding."""
    if uri := _DATA_URI.match(raw):
        raw = raw[uri.end() :]
    return raw.translate(_FROM_URL_SAFE, _WHITESPACE).rstrip(b"=")


def _decode_digits(digits: bytes) -> bytes:
    return pybase64.b64decode(digits + b"=" * (-len(digits) % 4))
