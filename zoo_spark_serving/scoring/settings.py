"""A Scorer's options, checked."""

from __future__ import annotations

import math
import numbers
import os
import re
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import ConfigError
from ..core.tensors import Limits
from ..engines.choice import ENGINES

CAN_ISOLATE = hasattr(os, "fork")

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
    timeout: float | None = None
    isolate: bool | str = "auto"
    tolerance: float | None = None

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
        self._check_isolation()
        self._check_tolerance()
        able = dict.fromkeys(["torch", *(e.name for e in ENGINES if self.precision in e.precisions), "auto"])
        self._require("engine", self.engine in able, f"{' or '.join(map(repr, able))} for {self.precision}")

    @property
    def fixed_batch_size(self) -> int | None:
        return self.batch_size if isinstance(self.batch_size, int) else None

    @property
    def always_isolates(self) -> bool:
        return self.isolate is True or self.timeout is not None

    @property
    def may_isolate(self) -> bool:
        return self.isolate is not False and CAN_ISOLATE

    def isolates(self, on_gpu: bool, is_retry: bool = False) -> bool:
        return self.always_isolates or (self.may_isolate and (on_gpu or is_retry))

    def _check_isolation(self) -> None:
        seconds = self.timeout
        is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
        is_duration = seconds is None or (is_number and 0 < seconds < math.inf)
        self._require("timeout", is_duration, "a number of seconds above 0, or None")
        is_choice = isinstance(self.isolate, bool) or self.isolate == "auto"
        self._require("isolate", is_choice, "True, False or 'auto'")
        if seconds is not None and self.isolate is False:
            raise ConfigError("timeout needs a supervised process to stop, which isolate=False rules out")
        if self.always_isolates and not CAN_ISOLATE:
            raise ConfigError("timeout and isolate=True need Linux or macOS")

    def _check_tolerance(self) -> None:
        if (share := self.tolerance) is None:
            return
        self._require(
            "tolerance",
            isinstance(share, float) and 0 < share < 1,
            "a share above 0 and below 1, such as 0.05",
        )
        self._require("engine", self.engine != "torch", "'auto', 'onnx' or 'openvino' to use a tolerance")
        self._require("precision", self.precision is None, "left out, since tolerance chooses one")

    def _require(self, name: str, holds: Any, expected: str) -> None:
        if not holds:
            raise ConfigError(f"{name} must be {expected}, got {getattr(self, name)!r}")
