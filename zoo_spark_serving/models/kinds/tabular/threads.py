"""Keeping a fitted model to its task's CPUs."""

from __future__ import annotations

from typing import Any

from . import boosters
from .pipelines import parts_of


def limit_threads(model: Any, threads: int) -> None:
    """A model that was fitted with ``n_jobs=-1`` would start a thread for every core in every task."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    for part in parts_of(model):
        if boosters.is_of(part, "xgboost", "Booster"):
            part.set_param({"nthread": threads})
        elif "n_jobs" in getattr(part, "__dict__", ()):
            is_boosted = boosters.is_of(part, "xgboost", "XGBModel") or boosters.is_of(
                part, "lightgbm", "LGBMModel"
            )
            part.n_jobs = threads if is_boosted or part.n_jobs else None  # Their None means every core.
