"""A Scorer's options, checked."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from ..engines.choice import ENGINES
from ..errors import ConfigError
from ..tensors import Limits

_CHOICES = {
    "engine": tuple(dict.fromkeys(["torch", *(engine.name for engine in ENGINES), "auto"])),
    "precision": tuple(dict.fromkeys([None, *(each for engine in ENGINES for each in engine.precisions)])),
    "on_error": ("record", "fail"),
}


@dataclass(frozen=True)
class Settings:
    batch_size: int | str = "auto"
    device: str = "auto"
    engine: str = "torch"
    precision: str | None = None
    on_error: str = "record"
    max_error_rate: float | None = None
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, "one of " + ", ".join(map(repr, choices)))
        size, rate = self.batch_size, self.max_error_rate
        self._require(
            "batch_size", size == "auto" or (type(size) is int and size > 0), "'auto' or at least 1"
        )
        is_device = re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)
        self._require("device", is_device, "'auto', 'cpu', 'cuda' or 'cuda:N'")
        is_share = rate is None or (isinstance(rate, int | float) and 0 <= rate <= 1)
        self._require("max_error_rate", is_share, "a share from 0 to 1")
        self._require("limits", isinstance(self.limits, Limits), "a zs.Limits")
        able = dict.fromkeys(["torch", *(e.name for e in ENGINES if self.precision in e.precisions), "auto"])
        self._require("engine", self.engine in able, f"{' or '.join(map(repr, able))} for {self.precision}")

    @property
    def fixed_batch_size(self) -> int | None:
        return self.batch_size if isinstance(self.batch_size, int) else None

    def _require(self, name: str, holds: Any, expected: str) -> None:
        if not holds:
            raise ConfigError(f"{name} must be {expected}, got {getattr(self, name)!r}")
