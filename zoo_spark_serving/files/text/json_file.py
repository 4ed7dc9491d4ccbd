"""One JSON file's records: one a line, pretty-printed, or in an array. A broken one costs no other."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .json_frames import Frame, Frames
from .records import UNDECODED, Record, TextOptions, malformed, undecodable

PAYLOAD = "payload"
Numeral = bytes
"""A number with a fraction or an exponent stays as it is spelt, until its column's type is known."""
_DIGITS_ALIKE = bytes.maketrans(b"123456789E", b"000000000e")


def json_records(lines: Iterable[str], options: TextOptions) -> Iterator[Record]:
    """Without input columns, each record's text is one request, in the column ``payload``."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=str.encode)
    for frame in Frames(lines, decoder):
        if UNDECODED.search(frame.text):
            yield undecodable(frame.line, frame.text, options, _more(frame))
        elif options.columns or (frame.may_hold_more and frame.text.startswith("{")):
            yield _record(frame, decoder)
        else:
            yield Record(frame.line, {PAYLOAD: frame.text.strip()})


def _record(frame: Frame, decoder: json.JSONDecoder) -> Record:
    try:
        value = decoder.decode(frame.text) if frame.value is None else frame.value
        if re.search(r"\\u[dD]", frame.text):
            json.dumps(value, ensure_ascii=False, default=float).encode()
    except json.JSONDecodeError as error:
        why = f"not valid JSON: {error.msg.removesuffix(' at')}"
    except (ValueError, RecursionError) as error:
        why = f"not usable JSON: {error}"
    else:
        if isinstance(value, dict):
            return Record(frame.line, value, may_overflow=_may_overflow(frame.text))
        why = "not a JSON object"
    return malformed(frame.line, why + _more(frame), frame.text)


def _more(frame: Frame) -> str:
    return "; the unread text may hold more records" * frame.may_hold_more


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is given twice")
    return value


def _may_overflow(text: str) -> bool:
    """Quick: 1e309 takes three digits of exponent, or 210 before it."""
    shape = text.encode().translate(_DIGITS_ALIKE, b"+")
    return b"e000" in shape or b"0" * 210 in shape


def too_large_in(value: Any) -> str | None:
    """The first number that no float can hold."""
    numerals: list[Numeral] = []
    json.dumps(value, default=numerals.append)
    return next((each.decode() for each in numerals if math.isinf(float(each))), None)


def with_floats(value: Any) -> Any:
    if type(value) is list:
        return [float(item) if type(item) is Numeral else with_floats(item) for item in value]
    if type(value) is dict:
        return {name: with_floats(item) for name, item in value.items()}
    return float(value) if type(value) is Numeral else value


def as_json(value: Any) -> str:
    """With each number as it was spelt. Lone surrogates mark those, since no record holds any."""
    text = json.dumps(value, ensure_ascii=False, default=lambda numeral: f"\ud800{numeral.decode()}\ud801")
    return text.replace('"\ud800', "").replace('\ud801"', "")
