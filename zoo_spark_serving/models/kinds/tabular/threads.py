"""Keeping a fitted model to its task's CPUs."""

from __future__ import annotations

from typing import Any

from . import boosters
from .describing import is_estimator


def limit_threads(model: Any, threads: int) -> None:
    """A model that was fitted with ``n_jobs=-1`` would start a thread for every core in every task."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    waiting, seen = [model], set()
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        if boosters.is_of(part, "xgboost", "Booster"):
            part.set_param({"nthread": threads})
        elif isinstance(part, list | tuple):
            waiting += [each for each in part if isinstance(each, tuple) or is_estimator(each)]
        elif is_estimator(part) and hasattr(part, "__dict__"):
            if "n_jobs" in vars(part):
                is_boosted = boosters.is_of(part, "xgboost", "XGBModel") or boosters.is_of(
                    part, "lightgbm", "LGBMModel"
                )
                part.n_jobs = threads if is_boosted or part.n_jobs else None  # Their None means every core.
            waiting += vars(part).values()
