"""The version of a model that has no name."""

from __future__ import annotations

import re

UNPICKLABLE = "unpicklable"
"""In place of a digest, for a model that runs in this process alone."""

_DIGEST = re.compile(r"(?!\d{12})[0-9a-f]{12}")


def short_digest(hexdigest: str) -> str:
    """Twelve characters that are not all digits, since a name such as 202601311200 is."""
    return match[0] if (match := _DIGEST.search(hexdigest)) else "a" + hexdigest[:11]


def is_digest(version: str | None) -> bool:
    return bool(_DIGEST.fullmatch(version or ""))
