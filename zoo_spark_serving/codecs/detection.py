"""Reading one payload. With ``format="auto"``, this file first tells the payload's format from its content.

Each built-in format knows its own payloads, through the ``recognise`` methods of ``formats/base.py``. This file decides
which of those methods to call, and in which order.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..core.errors import DecodeError, describe
from ..core.names import name_set
from ..core.tensors import BYTES, STRING, TensorSpec
from .base import Cells, Codec, DecodeOptions, Request, is_built_in
from .formats import BUILT_IN, CODECS
from .formats.base import Format, JsonCodec, PayloadStart
from .formats.seldon import FIRST_BYTES
from .reading import only_input, sniff_text
from .wire import b64, json_text
from .wire.explain import unknown_format
from .wire.json_tensors import is_b64

# Binary data may start with a bracket too, so what follows the bracket must look like JSON and hold no NUL byte.
_OBJECT = re.compile(rb"""\s*\{(?![^\0]{0,7}\0)\s*(["'}\w]|$)""")
_LIST = re.compile(rb"""\s*\[(?![^\0]{0,7}\0)\s*([-+.\d\[\]{"'tfnNI]|$)""")
_SCALAR = re.compile(rb'\s*(-?\d[-+\d.eE]*|true|false|-?Infinity|"[^"]*")\s*')
_NAMES_COLUMNS = re.compile(
    rb'"(names|dataframe_split|dataframe_records)"|"inputs"\s*:\s*\[\s*\{(?![^}]{0,999}"datatype")'
)


class Found(NamedTuple):
    codec: Codec
    document: Any = None
    """The parsed JSON, if the payload had to be parsed to tell its format."""


def read(payload: bytes | str, codec: Codec | None, options: DecodeOptions) -> tuple[Codec, Request]:
    """Checks the payload's size, tells its format if ``codec`` is None, and decodes it."""
    data = _as_bytes(payload, options)
    try:
        if codec is None:
            codec, document = detect(data, options)
            if document is not None and isinstance(codec, JsonCodec):
                return codec, codec.read(document, options)
        return codec, codec.decode(data, options)
    except DecodeError:
        raise
    except Exception as error:  # A user's codec, or a library under one of ours, may raise anything.
        if isinstance(error, ImportError) and codec and not is_built_in(codec):
            raise  # A package is missing on this worker, and that is no row's fault.
        raise DecodeError(
            f"cannot read the payload as {codec.name if codec else 'any format'}: {describe(error)}"
        ) from error


def reply_target(
    payload: bytes | str | None, codec: Codec | None, options: DecodeOptions
) -> tuple[Codec, Any]:
    """Returns the codec and the context with which to send the error for a request that could not be read."""
    try:
        data = _as_bytes(payload, options)
        codec = codec or detect(data, options).codec
        return codec, codec.context(data, options) if isinstance(codec, Format) else None
    except Exception:  # Whatever ``read`` caught for this row may be raised again here.
        return codec or CODECS["json"], None


def detect(payload: bytes, options: DecodeOptions) -> Found:
    """Tells the payload's format. If the model's one input is a string or bytes, an unknown payload is ``text``."""
    spec, text = only_input(options), sniff_text(payload)
    text_input = spec if spec is not None and spec.dtype in (STRING, BYTES) else None
    if _OBJECT.match(text):
        found = _detect_object(text, options, takes_text=text_input is not None)
        if found and not (found.codec.name == "mlflow" and _takes_mlflow_unread(options)):
            return found
    elif codec := _detect_binary(payload, options, text_input) or _detect_other_text(text, text_input):
        return Found(codec)
    if text_input is None:
        raise unknown_format(payload, options)
    return Found(CODECS["text"])


def is_request(document: dict[str, Any]) -> bool:
    """Whether a JSON object has the keys of one of the serving protocols."""
    return any(format.recognise_request(document) for format in BUILT_IN)


def is_bare_value(payload: str | bytes) -> bool:
    """Whether the payload looks like one plain JSON value, such as a number."""
    return bool(_SCALAR.fullmatch(payload.encode(errors="replace") if isinstance(payload, str) else payload))


def may_have_names(value: Any) -> bool:
    """Whether a request might name its features, as MLflow's and Seldon's can. This is far quicker than decoding."""
    if not isinstance(value, str | bytes):
        keys = ("dataframe_split", "dataframe_records", "inputs")
        return isinstance(value, Mapping) and any(key in value for key in keys)
    data = value.encode(errors="replace") if isinstance(value, str) else value
    may_be_seldon_protobuf = data.startswith(FIRST_BYTES) or b64.head(data).startswith(FIRST_BYTES)
    return may_be_seldon_protobuf or bool(_NAMES_COLUMNS.search(data))


def _first(answers: Iterable[Codec | None]) -> Codec | None:
    return next(filter(None, answers), None)


def _detect_object(text: bytes, options: DecodeOptions, takes_text: bool) -> Found | None:
    try:
        document = json_text.parse(text, options.limits)
    except DecodeError:
        codec = _detect_invalid_object(text, options, takes_text)
        return Found(codec) if codec else None
    if codec := _first(format.recognise_request(document) for format in BUILT_IN):
        return Found(codec, document)
    if options.inputs and name_set(document) == name_set(options.inputs):
        return Found(CODECS["json"], document)
    if takes_text:
        return Found(CODECS["json"], document) if is_b64(document) else None
    codec = _first(format.recognise_response(document) for format in BUILT_IN)
    return Found(codec or CODECS["json"], document)


def _detect_invalid_object(text: bytes, options: DecodeOptions, takes_text: bool) -> Codec | None:
    """The text starts like a JSON object, but is broken or has something after it."""
    codec = _first(format.recognise_text(text, takes_text) for format in BUILT_IN)
    codec = codec or _first(each for each in BUILT_IN if each.own_keys and re.search(each.own_keys, text))
    if codec or not takes_text:
        return codec or CODECS["json"]
    # A broken request for a text model is an error. It must not be scored as if it were the text.
    (name,) = options.inputs or {}
    return CODECS["json"] if re.match(rb'\s*\{\s*"%s"\s*:' % re.escape(name.encode()), text) else None


def _detect_binary(payload: bytes, options: DecodeOptions, text_input: TensorSpec | None) -> Codec | None:
    if payload.startswith(b"[") and b"\0" not in payload[:8]:  # A JSON list is common, and needs no search.
        return None
    for is_base64 in (False, True):
        head = b64.head(payload) if is_base64 else payload[:128]
        start = PayloadStart(payload, head, is_base64, options, text_input.dtype if text_input else None)
        if codec := _first(format.recognise_bytes(start) for format in BUILT_IN):
            return codec
    return None


def _detect_other_text(text: bytes, text_input: TensorSpec | None) -> Codec | None:
    if text_input is not None:  # "[1, 2]" is a text like any other, unless the input takes several strings.
        return CODECS["json"] if text_input.shape and _LIST.match(text) else None
    codec = _first(format.recognise_text(text, False) for format in BUILT_IN)
    return codec or (CODECS["json"] if _LIST.match(text) or _SCALAR.fullmatch(text) else None)


def _takes_mlflow_unread(options: DecodeOptions) -> bool:
    """Whether a model of tensors has one input of bytes. It parses MLflow's requests itself, so it gets them whole."""
    spec = only_input(options)
    return spec is not None and spec.dtype == BYTES and options.cells is not Cells.AS_THEY_ARE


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
