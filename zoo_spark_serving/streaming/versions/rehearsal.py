"""Checking a new model version in a sandbox first, so that it cannot crash or hang the stream's driver."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ...models.blame import without_waiting
from ...models.options import Model
from ...models.pickling import Pickled, unpickle
from ...planning.supervised import FIRST_CALL_GRACE
from ...sandbox.channel import ProcessEnded
from ...sandbox.client import Sandbox
from ...sandbox.stopwatch import TimeLimit
from ...scoring.plan import Settings
from ...scoring.shipped import libraries_in_use
from ...spark.surroundings import surroundings
from .validation import ValidatedModel, outputs_for, validate

CALL_SECONDS = 120
"""In a job without a ``timeout``, a version is refused if one call of its model takes longer than this."""
TOTAL_SECONDS = 600
"""A version is refused if its whole check takes longer than this, with loading and an engine's conversion."""


def check_in_sandbox(
    path: Path, model: Model, options: Mapping[str, Any], before: ValidatedModel | None
) -> None:
    """Raises if the driver's own check of the version would crash or hang."""
    settings = Settings(timeout=options.get("timeout"), isolate=options.get("isolate", "auto"))
    if not settings.may_isolate:
        return
    in_process = {**options, "timeout": None, "isolate": False}
    arguments = Pickled((path, model, in_process, before and before.sample), "the model's options").to_bytes()
    timeout = settings.timeout
    limit = TimeLimit(timeout, grace=FIRST_CALL_GRACE) if timeout else TimeLimit(CALL_SECONDS, row_seconds=0)
    try:
        Sandbox(surroundings, libraries_in_use()).call(
            _check, arguments, limit=limit, total_seconds=TOTAL_SECONDS
        )
    except ProcessEnded as ended:
        seconds = limit.seconds(ended.rows) if ended.rows else TOTAL_SECONDS
        reason = f"{ended.where} did not finish within {seconds:g} s" if ended.timed_out else ended
        raise ConfigError(f"in its check, {reason}") from None


def _check(arguments: bytes) -> None:
    # The driver's own check will meet any exception again, and report it.
    with contextlib.suppress(Exception), without_waiting():
        path, model, options, sample = unpickle(arguments)
        job = validate(path, model, options, None).job
        if sample is not None:
            outputs_for(job, *sample)
