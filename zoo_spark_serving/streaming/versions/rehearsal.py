"""Running a new version's checks in a supervised process first, so that they cannot end or hold the driver."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ...models.options import Model
from ...models.outages import without_waiting
from ...models.pickling.pickled import Pickled, unpickle
from ...planning.dry_run.supervised import FIRST_CALL_GRACE
from ...sandbox.process import Death, Home, Verdict
from ...sandbox.stopwatch import TimeLimit
from ...scoring.settings import Settings
from ...scoring.shipped import libraries_in_use
from ...spark.surroundings import surroundings
from ...supervised.assignment import time_limit
from ...supervised.host import Host
from ...supervised.link import Link
from ...supervised.surroundings import Surroundings
from .vetting import Vetted, outputs_for, vet

CALL_SECONDS = 120
"""For one call of the model, in a job that sets no ``timeout``."""
TOTAL_SECONDS = 600
"""With loading, and an engine's conversion."""


@dataclass(frozen=True)
class _Rehearse:
    arguments: bytes
    surroundings: Surroundings
    limit: TimeLimit

    def run(self, host: Host) -> None:
        self.surroundings.enter()
        host.stopwatch.limit = self.limit
        # What a version raises is left to the driver's own check, which reports it.
        with contextlib.suppress(Exception), without_waiting():
            path, model, options, sample = unpickle(self.arguments)
            job = vet(path, model, options, None).job
            if sample is not None:
                outputs_for(job, *sample)


def rehearse(path: Path, model: Model, options: Mapping[str, Any], before: Vetted | None) -> None:
    """Raises if ``vet`` would crash or hang."""
    settings = Settings(timeout=options.get("timeout"), isolate=options.get("isolate", "auto"))
    if not settings.may_isolate:
        return
    in_process = {**options, "timeout": None, "isolate": False}
    arguments = Pickled((path, model, in_process, before and before.sample), "the model's options").to_bytes()
    timeout = settings.timeout
    limit = time_limit(timeout, math.inf, FIRST_CALL_GRACE) if timeout else TimeLimit(CALL_SECONDS)
    with contextlib.closing(Link(Home.here())) as link:
        link.libraries = [__name__, *libraries_in_use()]
        try:
            link.ask(_Rehearse(arguments, surroundings(), limit), TOTAL_SECONDS)
        except Death as death:
            raise ConfigError(f"in its check, {_told(death.verdict, limit)}") from None


def _told(verdict: Verdict, limit: TimeLimit) -> str:
    if not verdict.timed_out:
        return str(verdict)
    seconds = limit.seconds(verdict.rows) if verdict.rows else TOTAL_SECONDS
    return f"{verdict.where} did not finish within {seconds:g} s"
