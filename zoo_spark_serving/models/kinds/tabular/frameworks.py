"""Recognising the objects of scikit-learn, XGBoost, LightGBM and CatBoost, and working around their faults.

A library is imported only when one of its objects is in use. A "booster" is the object that holds boosted trees:
the ``Booster`` of XGBoost or LightGBM, or any CatBoost model.
"""

from __future__ import annotations

import contextlib
import copy
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...base import Recipe
from ...libraries import misreads_later_models, refuse_misreading
from ...pickling import CODE_LOCK

BOOSTING_FRAMEWORKS = ("xgboost", "lightgbm", "catboost")
FRAMEWORKS = ("sklearn", *BOOSTING_FRAMEWORKS)

_INTERCEPTS_AS_A_LIST = re.compile(rb'base_score("\s*:\s*"|S(L.{8}|[iU].))\[', re.DOTALL)
"""How XGBoost 3.1 and later write a model's intercept, in JSON or in UBJSON."""


def package_of(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def is_of(model: Any, framework: str, *classes: str) -> bool:
    """``isinstance`` without an import: if the framework has not been imported, no object can be of its classes."""
    module = sys.modules.get(framework)
    return module is not None and isinstance(model, tuple(getattr(module, name) for name in classes))


def is_estimator(model: Any) -> bool:
    if callable(model) or isinstance(model, Recipe):  # Other kinds of model take those.
        return False
    return _is_bare_booster(model) or (hasattr(model, "get_params") and hasattr(model, "fit"))


def _is_bare_booster(model: Any) -> bool:
    return is_of(model, "xgboost", "Booster") or is_of(model, "lightgbm", "Booster")


def booster_of(model: Any) -> Any:
    """The model itself if it is a booster, the one inside a class such as ``XGBClassifier``, or else None."""
    if is_of(model, "xgboost", "XGBModel"):
        return model.get_booster()
    if is_of(model, "lightgbm", "LGBMModel"):
        return model.booster_
    return model if _is_bare_booster(model) or is_of(model, "catboost", "CatBoost") else None


def is_fitted(model: Any) -> bool:
    if is_of(model, "catboost", "CatBoost"):
        return bool(model.is_fitted())
    if not hasattr(model, "fit") or "sklearn" not in sys.modules:
        return True
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(model)
    except (NotFittedError, AttributeError, TypeError):  # A user's class may lack scikit-learn's tags.
        return False
    return True


def parts_of(model: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """The model and every estimator inside it, in the order in which it holds them."""
    seen = set() if seen is None else seen
    if isinstance(model, list | tuple):
        is_data = len(model) > 8 and isinstance(model[0], str | int | float)  # such as a vocabulary
        for part in () if is_data else model:
            yield from parts_of(part, seen)
    elif id(model) not in seen and (package_of(model) in FRAMEWORKS or is_estimator(model)):
        seen.add(id(model))
        yield model
        for part in list(getattr(model, "__dict__", {}).values()):
            yield from parts_of(part, seen)


def limit_threads(model: Any, threads: int) -> None:
    """Keeps a model to its task's CPUs. With ``n_jobs=-1``, every task would start a thread for every core."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    for part in parts_of(model):
        if is_of(part, "xgboost", "Booster"):
            part.set_param({"nthread": threads})
        elif "n_jobs" in getattr(part, "__dict__", ()):
            # n_jobs=None means one thread to scikit-learn, but every core to XGBoost and LightGBM.
            is_boosted = is_of(part, "xgboost", "XGBModel") or is_of(part, "lightgbm", "LGBMModel")
            part.n_jobs = threads if is_boosted or part.n_jobs else None


def whole_copy(model: Any) -> Any:
    """Returns a deep copy, and restores in it what LightGBM and CatBoost models lose when they are copied."""
    copies: dict[int, Any] = {}
    copied = copy.deepcopy(model, copies)
    for original in copies.get(id(copies), ()):  # deepcopy lists there every object that it has copied.
        if is_of(original, "lightgbm", "Booster"):
            # The copy forgets where training stopped early, and would predict with every tree.
            copies[id(original)].best_iteration = original.best_iteration
        if (
            is_of(original, "catboost", "CatBoost")
            and is_fitted(original)
            and original.get_text_feature_indices()
        ):
            # A copy with text features crashes the process that reads it, unless it was loaded from a file.
            with tempfile.TemporaryDirectory() as folder:
                original.save_model(path := str(Path(folder) / "model.cbm"))
                copies[id(original)].load_model(path)
    return copied


def native_file_name(model: Any) -> str | None:
    """A name for the framework's own file. None if that file would lose labels, custom code or ``missing=``."""
    if package_of(model) not in BOOSTING_FRAMEWORKS:
        return None
    if any(callable(getattr(type(model), name, None)) for name in vars(model)):  # The user replaced a method.
        return None
    if is_of(model, "catboost", "CatBoostClassifier", "CatBoostRegressor"):
        return "model.cbm" if isinstance(model.get_params().get("loss_function", ""), str) else None
    if is_of(model, "xgboost", "XGBClassifier", "XGBRegressor"):
        missing_is_nan = model.missing != model.missing
        return "model.ubj" if missing_is_nan and not callable(model.objective) else None
    if is_of(model, "xgboost", "Booster"):
        return "model.ubj"
    return "model.txt" if is_of(model, "lightgbm", "Booster") else None


def check_xgboost_model(content: bytes | bytearray) -> None:
    """Refuses a model of XGBoost 3.1 or later if an earlier XGBoost is here, which would drop its intercept."""
    if _INTERCEPTS_AS_A_LIST.search(content):
        refuse_misreading({"xgboost": "3.1 or later"})


def with_xgboost_checked(load: Callable[[], Any]) -> Any:
    """Calls ``load``, perhaps twice, and checks every XGBoost model that a pickle or a model's code loads in it."""
    if not misreads_later_models("xgboost"):
        return load()
    if "xgboost" not in sys.modules:  # A first load shows whether the model needs XGBoost at all.
        loaded = load()
        if "xgboost" not in sys.modules:
            return loaded
        del loaded  # The model would otherwise be in memory twice.
    with CODE_LOCK, _checking(sys.modules["xgboost"].Booster):
        return load()


@contextlib.contextmanager
def _checking(booster: Any) -> Iterator[None]:
    """Patches the two ``Booster`` methods that load a model, so that they call ``check_xgboost_model`` on its bytes.

    The bytes must be checked, since a loaded model no longer shows that it has lost its intercept.
    """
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
