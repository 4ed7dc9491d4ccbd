"""Random numbers after a fork."""

from __future__ import annotations

import sys


def reseed() -> None:
    """A forked process would otherwise draw the same numbers as its siblings."""
    if (random := sys.modules.get("numpy.random")) is not None:
        random.seed()
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.seed()
