"""Turning the bytes of a text file or payload into text."""

from __future__ import annotations

import json

from .errors import ConfigError, ScoringError


def decode_text(
    content: bytes, what: str, error: type[ScoringError] = ConfigError, encoding: str = ""
) -> str:
    """Reads UTF-8, or the UTF-16 and UTF-32 that Windows tools save, and drops a byte order mark.

    No other encoding is guessed, since a wrong guess would change the text in silence. ``what`` names the
    content in the ``error`` that is raised. Pass ``encoding`` where the content's format states it.
    """
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except UnicodeDecodeError as found:
        raise error(
            f"{what} is not valid {found.encoding.upper()} at byte {found.start:,}; expected text saved as UTF-8"
        ) from None
