"""Reading a payload of any format, which ``format="auto"`` tells from its content."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..core.errors import DecodeError, describe
from ..core.names import name_set
from ..core.tensors import BYTES, STRING, TensorSpec
from .base import Cells, Codec, DecodeOptions, Request
from .formats import BUILT_IN, CODECS
from .formats.base import Format, JsonCodec, Sighting
from .formats.seldon.protobuf import FIRST_BYTES
from .reading import only_input, without_bom
from .wire import b64, json_text
from .wire.explain import unknown_format
from .wire.json_tensors import is_b64

# Binary data may start with a bracket too, so what follows it counts as well.
_OBJECT = re.compile(rb"""\s*\{(?![^\0]{0,7}\0)\s*(["'}\w]|$)""")
_LIST = re.compile(rb"""\s*\[(?![^\0]{0,7}\0)\s*([-+.\d\[\]{"'tfnNI]|$)""")
_SCALAR = re.compile(rb'\s*(-?\d[-+\d.eE]*|true|false|-?Infinity|"[^"]*")\s*')
_NAMES_COLUMNS = re.compile(
    rb'"(names|dataframe_split|dataframe_records)"|"inputs"\s*:\s*\[\s*\{(?![^}]{0,999}"datatype")'
)


class Found(NamedTuple):
    codec: Codec
    document: Any = None
    """The parsed JSON, where telling the format took parsing it."""


def detect(payload: bytes, options: DecodeOptions) -> Found:
    """Asks the formats. What none of them knows is plain JSON, or text for a model that takes text."""
    spec, text = only_input(options), without_bom(payload)
    textual = spec if spec is not None and spec.dtype in (STRING, BYTES) else None
    found: Found | None
    if _OBJECT.match(text):
        found = _from_object(text, options, takes_text=textual is not None)
        found = None if found and found.codec.name == "mlflow" and _parses_for_itself(options) else found
    else:
        codec = _from_bytes(payload, options, textual) or _from_other_text(text, textual)
        found = Found(codec) if codec else None
    if found is None and textual is None:
        raise unknown_format(payload, options)
    return found or Found(CODECS["text"])


def is_request(document: dict[str, Any]) -> bool:
    """Whether a JSON object has the keys of one of the serving protocols."""
    return _ask(Format.recognise_request, document) is not None


def may_have_names(value: Any) -> bool:
    """Whether a request may name the columns of its vector. Far quicker than reading it."""
    if not isinstance(value, str | bytes):
        return isinstance(value, Mapping) and not {
            "dataframe_split",
            "dataframe_records",
            "inputs",
        }.isdisjoint(value)
    data = value.encode(errors="replace") if isinstance(value, str) else value
    return (
        data.startswith(FIRST_BYTES)
        or b64.head(data).startswith(FIRST_BYTES)
        or bool(_NAMES_COLUMNS.search(data))
    )


def _parses_for_itself(options: DecodeOptions) -> bool:
    """Saved models rely on a bytes input getting MLflow's requests as they are."""
    spec = only_input(options)
    return spec is not None and spec.dtype == BYTES and options.cells is not Cells.AS_THEY_ARE


def _ask(question: Callable[..., Codec | None], *about: Any) -> Codec | None:
    """The first answer to one of ``Format``'s methods."""
    for recognise in _overrides(question):
        if codec := recognise(*about):
            return codec
    return None


@functools.cache
def _overrides(method: Callable[..., Any]) -> list[Callable[..., Codec | None]]:
    bound = (getattr(format, method.__name__) for format in BUILT_IN)
    return [each for each in bound if each.__func__ is not method]


def _from_bytes(payload: bytes, options: DecodeOptions, textual: TensorSpec | None) -> Codec | None:
    if payload.startswith(b"[") and b"\0" not in payload[:8]:
        return None
    for is_base64 in (False, True):
        head = b64.head(payload) if is_base64 else payload[:128]
        seen = Sighting(payload, head, is_base64, options, textual.dtype if textual else None)
        if codec := _ask(Format.recognise_bytes, seen):
            return codec
    return None


def is_bare_value(payload: str | bytes) -> bool:
    """Whether it is a JSON value that is neither a list nor an object."""
    return bool(_SCALAR.fullmatch(payload.encode(errors="replace") if isinstance(payload, str) else payload))


def _from_other_text(text: bytes, textual: TensorSpec | None) -> Codec | None:
    if textual is not None:  # Only an input of several strings can mean a list.
        return CODECS["json"] if textual.shape and _LIST.match(text) else None
    codec = _ask(Format.recognise_text, text, False)
    return codec or (CODECS["json"] if _LIST.match(text) or _SCALAR.fullmatch(text) else None)


def _from_object(text: bytes, options: DecodeOptions, takes_text: bool) -> Found | None:
    try:
        document = json_text.parse(text, options.limits)
    except DecodeError:
        codec = _from_unparsed(text, options, takes_text)
        return Found(codec) if codec else None
    if codec := _ask(Format.recognise_request, document):
        return Found(codec, document)
    if options.inputs and name_set(document) == name_set(options.inputs):
        return Found(CODECS["json"], document)
    if takes_text:
        return Found(CODECS["json"], document) if is_b64(document) else None
    return Found(_ask(Format.recognise_response, document) or CODECS["json"], document)


def _from_unparsed(text: bytes, options: DecodeOptions, takes_text: bool) -> Codec | None:
    """JSON with something after it, or broken JSON."""
    codec = _ask(Format.recognise_text, text, takes_text)
    codec = codec or _ask(Format.recognise_broken, text)
    if codec or not takes_text:
        return codec or CODECS["json"]
    (name,) = options.inputs or {}
    return CODECS["json"] if re.match(rb'\s*\{\s*"%s"\s*:' % re.escape(name.encode()), text) else None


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
        return codec, codec.context(data, options) if isinstance(codec, Format) else None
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
