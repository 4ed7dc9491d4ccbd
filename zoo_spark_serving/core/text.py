"""Turning the bytes of a text file or payload into text."""

from __future__ import annotations

import json

from .errors import ConfigError, ScoringError


def decode_text(
    content: bytes, what: str, error: type[ScoringError] = ConfigError, encoding: str = ""
) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, as Python's JSON reader tells them apart, and drops a byte order mark.

    There is no fallback to another encoding, since a wrong guess would change the text in silence. ``what`` names
    the content in the ``error`` that is raised. Pass ``encoding`` where the content's format states it.
    """
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as found:
        raise error(
            f"{what} is not valid {found.encoding.upper()} at byte {found.start:,}; expected text saved as UTF-8"
        ) from None
