"""The instructions of this machine that an engine's arithmetic depends on."""

from __future__ import annotations

import functools
import platform
import re
from pathlib import Path


@functools.cache
def instructions() -> frozenset[str]:
    """Where the system does not list them, the machine's name stands for them."""
    listing = Path("/proc/cpuinfo")
    if not listing.exists():
        return frozenset([platform.node()])
    found = re.findall(r"\b(?:avx|amx|fma|asimd|sve|i8mm|bf16)\w*", listing.read_text().partition("\n\n")[0])
    return frozenset([platform.machine(), *found])


def int8_products_saturate() -> bool:
    """x86 without VNNI adds pairs of them in 16 bits, so the weights must keep to 7."""
    return platform.machine().lower() in ("x86_64", "amd64") and not any(
        "vnni" in each for each in instructions()
    )
