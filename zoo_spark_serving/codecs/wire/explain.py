"""Error messages for a payload of an unexpected format. They say what it looks like, and what would fix it."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable

from ...core.errors import DecodeError
from ...core.tensors import show_specs
from ..base import DecodeOptions
from ..reading import can_be_raw, only_input, raw_unit_bytes
from . import b64
from .pixels import IMAGE_KINDS, image_kind

CONFLUENT_FRAME = re.compile(rb"\x00\x00(?!\x00{3})....", re.DOTALL)
"""The start of a Schema Registry message: a zero byte, then a four-byte id from 1 to 2**24 - 1, then data."""

_OWN_PARSER = "declare a bytes input and parse it with preprocess=..."
_PICKLES = "pickles are never loaded; send npy, npz or safetensors"
_UNPACK = f"unpack it first, or {_OWN_PARSER}"
_FILE_KINDS = [
    (re.compile(pattern, re.DOTALL), kind, fix)
    for pattern, kind, fix in [
        (rb"....ftyp(hei|mif)", "a HEIC image", f"convert it to {IMAGE_KINDS}"),
        (rb"\x80[\x02\x03][c\]}(X]|\x80[\x04\x05]\x95", "a Python pickle", _PICKLES),
        (rb"\x1f\x8b\x08", "gzip data", _UNPACK),
        (rb"\x28\xb5\x2f\xfd", "Zstandard data", _UNPACK),
        (rb"PAR1", "a Parquet file", "read it with spark.read.parquet and score its columns"),
        (rb"%PDF-", "a PDF file", _OWN_PARSER),
        (rb"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]", "an audio file", _OWN_PARSER),
        (rb"PK\x03\x04", "a zip archive", "use format='auto'"),
        (rb"\x93NUMPY", "an npy file", "use format='auto'"),
        (rb"....\x00\x04NDAR", "an NDList", "use format='auto'"),
        (rb"\xff{4}..\x00\x00|ARROW1", "Arrow data", "use format='auto'"),
    ]
]
_PATH = re.compile(r"([a-zA-Z][\w+.-]*:[/\\]|\.{0,2}/\w).*|[^\n]{1,250}\.[A-Za-z][A-Za-z0-9]{1,10}")
_BASE64 = re.compile(r"(data:[^,]*,)?[\w+/\r\n-]{24,}=*", re.ASCII)
_NUMBERS = re.compile(r"[-+(.]*\d[-+\d.eE,;\s)]*")
_HEAD_BYTES = 1024


class UnknownFormatError(DecodeError):
    """``format="auto"`` recognises nothing in the payload."""


def expect_file(payload: bytes, starts_like: Callable[[bytes], object], title: str) -> bytes:
    """Returns the file that the payload is, or is the base64 of. It must be of the kind that ``title`` names."""
    if starts_like(payload):
        return payload
    if starts_like(b64.head(payload)):
        return b64.decode(payload)
    raise DecodeError(f"not {title}: the payload is {looks_like(payload)}")


def looks_like(payload: bytes) -> str:
    return _diagnose(payload, DecodeOptions())[0]


def unknown_format(payload: bytes, options: DecodeOptions) -> UnknownFormatError:
    kind, fix = _diagnose(payload, options)
    if kind.startswith("plain text (") and _takes_an_image(options):
        fix = "replace it with the image's own bytes"
    takes = f"The model takes {show_specs(options.inputs)[:150]}. " if options.inputs else ""
    return UnknownFormatError(
        f"payload is {kind}, not JSON, Arrow, NDList, npy, npz, safetensors or a supported image. "
        f"{takes}To fix it, {fix}"
    )


def _takes_an_image(options: DecodeOptions) -> bool:
    spec = only_input(options)
    return spec is not None and spec.dtype == "uint8" and len(spec.shape) == 3


def _diagnose(payload: bytes, options: DecodeOptions) -> tuple[str, str]:
    """Returns what the payload is, and the advice."""
    for head, wrapping in ((payload[:_HEAD_BYTES], ""), (b64.head(payload), "base64 of ")):
        if kind := image_kind(head):
            return f"{wrapping}a {kind} image", "use format='auto'"
        for pattern, kind, fix in _FILE_KINDS:
            if pattern.match(head):
                return wrapping + kind, fix
    text = _text_head(payload)
    if text is not None:
        return _diagnose_text(text)
    kind = f"{len(payload):,} bytes of binary data (starting {payload[:8].hex(' ')})"
    fix = _raw_fix(payload, options)
    if CONFLUENT_FRAME.match(payload):
        return f"{kind}, perhaps in Confluent's wire format", f"give a stream schema_registry=, or else {fix}"
    return kind, fix


def _text_head(payload: bytes) -> str | None:
    """Returns the start of the payload as text for an error message, or None if the payload is binary.

    The first ``_HEAD_BYTES`` may end inside a character, which is why the decoder is an incremental one.
    """
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(payload[:_HEAD_BYTES])
    except UnicodeDecodeError:
        return None
    return None if re.search(r"[\x00-\x08\x0e-\x1f]", text) else text.strip()


def _diagnose_text(text: str) -> tuple[str, str]:
    start = repr(text if len(text) <= 60 else text[:57] + "...")
    if not text:
        return "empty", "send a request, or filter such rows out"
    if text[0] in "{[":
        return f"JSON or similar text ({start})", "use format='auto'"
    if _BASE64.fullmatch(text) and not text.startswith("/"):
        return (
            f"base64 of unknown bytes ({start})",
            "apply unbase64() and use format='raw' for packed values, or format='text' for text",
        )
    if _PATH.fullmatch(text):
        return (
            f"plain text that looks like a file path or URL ({start}), a file name sent instead of the file",
            "send the file's bytes, or set allowed_root= to the folder that rows may name files in",
        )
    if _NUMBERS.fullmatch(text):
        return f"plain text with a row of numbers ({start})", "write them as a JSON list, such as [1.5, 2]"
    return f"plain text ({start})", "use format='text', with preprocess=... if the model takes numbers"


def _raw_fix(payload: bytes, options: DecodeOptions) -> str:
    spec = only_input(options)
    if spec and can_be_raw(spec) and (unit := raw_unit_bytes(spec)) and len(payload) % unit == 0:
        return f"use format='raw' if these are packed little-endian {spec.dtype} values"
    return f"use format='raw' with inputs= for packed little-endian values, or {_OWN_PARSER}"
