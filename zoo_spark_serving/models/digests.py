"""The version of a model that has no name."""

from __future__ import annotations

import hashlib
import re

UNPICKLABLE = "unpicklable"
"""In place of a digest, for a model that runs in this process alone."""

_DIGEST = re.compile(r"(?!\d{12})[0-9a-f]{12}")


def short_digest(hexdigest: str) -> str:
    """Twelve characters that are not all digits, since a name such as 202601311200 is."""
    return match[0] if (match := _DIGEST.search(hexdigest)) else "a" + hexdigest[:11]


def is_digest(version: str | None) -> bool:
    return bool(_DIGEST.fullmatch(version or ""))


def amended(version: str, change: str) -> str:
    """The version of a model after a change, of which ``change`` is a digest. A name stays in front."""
    both = short_digest(hashlib.sha256(f"{version} {change}".encode()).hexdigest())
    return both if is_digest(version) else f"{version}+{both}"
