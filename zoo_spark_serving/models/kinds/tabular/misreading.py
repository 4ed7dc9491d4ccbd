"""Refusing the models of XGBoost 3.1 or later where an earlier one would load them without their intercept."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ...libraries import misreads_later_models, refuse_misreading
from ...pickling.classes import CODE_LOCK

Loaded = TypeVar("Loaded")

_INTERCEPTS_AS_A_LIST = re.compile(
    rb'base_score("\s*:\s*"|S(L.{8}|[iU].))\[', re.DOTALL
)  # in JSON, or UBJSON


def check_xgboost_model(content: bytes | bytearray) -> None:
    if _INTERCEPTS_AS_A_LIST.search(content):
        refuse_misreading({"xgboost": "3.1 or later"})


def with_xgboost_checked(load: Callable[[], Loaded]) -> Loaded:
    """For a pickle or a model's own code, which may hold XGBoost models anywhere. It may load twice."""
    if not misreads_later_models("xgboost"):
        return load()
    if "xgboost" not in sys.modules:  # It is not imported for a model that has no use for it.
        loaded = load()
        if "xgboost" not in sys.modules:
            return loaded
        del loaded  # or the model would be in memory twice
    with CODE_LOCK, _checking(sys.modules["xgboost"].Booster):
        return load()


@contextlib.contextmanager
def _checking(booster: Any) -> Iterator[None]:
    """Every model's bytes pass one of these two methods. Once it is loaded, nothing shows what was lost."""
    set_state, load_model = booster.__setstate__, booster.load_model

    def checked_set_state(self: Any, state: dict[str, Any]) -> None:
        check_xgboost_model(state.get("handle") or b"")
        set_state(self, state)

    def checked_load_model(self: Any, fname: Any) -> None:
        load_model(self, fname)
        is_path = isinstance(fname, str | os.PathLike)
        check_xgboost_model(Path(fname).expanduser().read_bytes() if is_path else fname)

    booster.__setstate__, booster.load_model = checked_set_state, checked_load_model
    try:
        yield
    finally:
        booster.__setstate__, booster.load_model = set_state, load_model
