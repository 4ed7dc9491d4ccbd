"""XGBoost, LightGBM and CatBoost: their files and their columns. None is imported unless it is in use."""

from __future__ import annotations

import contextlib
import copy
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa

from ....core.columns.reading import is_valid
from ....core.errors import ConfigError, require, reraised
from .fitted import NUMBER, UNKNOWN, Fitted, with_categories
from .misreading import check_xgboost_model

_OWN_CATEGORIES = (
    'Pass zs.Model(function, takes="table"), with a function that gives those columns the CategoricalDtype that '
    "they were fitted with, and calls the model"
)


def is_of(model: Any, library: str, *classes: str) -> bool:
    """Whoever holds such an object has imported its library."""
    module = sys.modules.get(library)
    return module is not None and isinstance(model, tuple(getattr(module, name) for name in classes))


def is_booster(model: Any) -> bool:
    return is_of(model, "xgboost", "Booster") or is_of(model, "lightgbm", "Booster")


def is_fitted(model: Any) -> bool:
    if is_of(model, "catboost", "CatBoost"):
        return bool(model.is_fitted())
    if not hasattr(model, "fit") or "sklearn" not in sys.modules:
        return True
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(model)
    except (NotFittedError, AttributeError, TypeError):  # A class of the user's own need not have the tags.
        return False
    return True


def booster_of(model: Any) -> Any:
    """The library's own model, also from inside its scikit-learn class. None for any other model."""
    if is_of(model, "xgboost", "XGBModel"):
        return model.get_booster()
    if is_of(model, "lightgbm", "LGBMModel"):
        return model.booster_
    return model if is_booster(model) or is_of(model, "catboost", "CatBoost") else None


def may_skip_zeros(model: Any) -> bool:
    """XGBoost takes what a sparse matrix leaves out for missing, and a dense 0 for a number."""
    return is_of(model, "xgboost", "XGBModel", "Booster") and getattr(model, "missing", None) != 0


def whole_copy(model: Any) -> Any:
    """LightGBM's own copy of a Booster forgets where training stopped, and then predicts with every tree."""
    copies: dict[int, Any] = {}
    copied = copy.deepcopy(model, copies)
    for original in copies.get(id(copies), ()):  # where deepcopy keeps all that it has copied
        if is_of(original, "lightgbm", "Booster"):
            copies[id(original)].best_iteration = original.best_iteration
        # A CatBoost copy with text features crashes whoever reads it next, unless it came from a file.
        if (
            is_of(original, "catboost", "CatBoost")
            and original.is_fitted()
            and original.get_text_feature_indices()
        ):
            with tempfile.TemporaryDirectory() as folder:
                original.save_model(path := str(Path(folder) / "model.cbm"))
                copies[id(original)].load_model(path)
    return copied


def column_names(booster: Any) -> list[str]:
    """Empty for a model that was fitted on an array."""
    if is_of(booster, "xgboost", "Booster"):
        return list(booster.feature_names or ())
    if is_of(booster, "catboost", "CatBoost"):
        names = booster.feature_names_
        return [] if names == list(map(str, range(len(names)))) else list(names)
    names = booster.feature_name()
    return [] if names == [f"Column_{position}" for position in range(len(names))] else names


def fitted_columns(booster: Any) -> list[Fitted]:
    if is_of(booster, "catboost", "CatBoost"):
        return _of_catboost(booster)
    return _of_xgboost(booster) if is_of(booster, "xgboost", "Booster") else _of_lightgbm(booster)


def _of_catboost(model: Any) -> list[Fitted]:
    """It takes a category as a text or as an integer, and does not say which it saw."""
    words = {*model.get_cat_feature_indices(), *model.get_text_feature_indices()}
    kinds = dict.fromkeys(model.get_embedding_feature_indices(), UNKNOWN) | dict.fromkeys(
        words, Fitted(example="a")
    )
    return [kinds.get(position, NUMBER) for position in range(len(model.feature_names_))]


def _of_xgboost(booster: Any) -> list[Fitted]:
    kinds = booster.feature_types or ["float"] * booster.num_features()
    if "c" not in kinds or not booster.feature_names:  # An array holds the codes themselves.
        return [NUMBER] * len(kinds)
    stored = booster.get_categories(export_to_arrow=True) if hasattr(booster, "get_categories") else None
    if stored is None or stored.empty():
        names = [name for name, kind in zip(booster.feature_names, kinds, strict=True) if kind == "c"]
        raise ConfigError(
            f"the model has the category columns {names}, but XGBoost stores categories only since 3.1, and "
            f"guessed codes would give wrong answers. {_OWN_CATEGORIES}"
        )
    for name, values in (columns := stored.to_arrow()):
        if values is not None and pa.types.is_string(values.type):
            _check_undamaged(name, values.view(pa.binary()).to_pylist())
    return [NUMBER if values is None else with_categories(values) for _, values in columns]


def _check_undamaged(name: str, categories: list[bytes]) -> None:
    """XGBoost 3.2 cuts the categories' bytes by their lengths in characters, so all after an "ö" are shifted."""
    if all(map(bytes.isascii, categories)) or _stores_any_text():
        return
    told = f"XGBoost has stored the categories of {name!r} damaged, as it does with those that are not ASCII"
    if not (all(map(bytes.isascii, categories[:-1])) and is_valid(pa.array(categories).view(pa.string()))):
        raise ConfigError(f"{told}. {_OWN_CATEGORIES}")
    warnings.warn(f"{told}, so rows with the last one will fail. {_OWN_CATEGORIES}", stacklevel=2)


def _stores_any_text() -> bool:
    import pandas as pd

    matrix = sys.modules["xgboost"].DMatrix(
        pd.DataFrame({"c": pd.Categorical(["öl"])}), enable_categorical=True
    )
    ((_, stored),) = matrix.get_categories(export_to_arrow=True).to_arrow()
    return stored.view(pa.binary()).to_pylist() == ["öl".encode()]


def _of_lightgbm(booster: Any) -> list[Fitted]:
    """LightGBM keeps the categories in the columns' order, but not which columns they belong to."""
    count, categories = booster.num_feature(), booster.pandas_categorical or []
    text = booster.model_to_string(num_iteration=1)
    listed = re.search(r"^\[categorical_feature: ([\d,]*)\]", text, re.MULTILINE)
    positions = sorted(map(int, filter(None, listed[1].split(",")))) if listed else []
    ranges = re.search(r"^feature_infos=(.*)", text, re.MULTILINE)[1].split()  # type: ignore[index]
    placed = dict(zip(positions, categories, strict=False))
    if (categories and len(positions) != len(categories)) or any(
        _may_be_elsewhere(values, ranges[at], ranges) for at, values in placed.items()
    ):
        return [UNKNOWN] * count
    return [with_categories(pa.array(placed[at])) if at in placed else NUMBER for at in range(count)]


def _may_be_elsewhere(categories: list[Any], own_range: str, ranges: list[str]) -> bool:
    """``categorical_feature=`` may have listed another column, and left these categories' codes as numbers."""
    if any(int(code) >= len(categories) for code in re.findall(r"\d+", own_range)):
        return True
    is_text, are_codes = (
        isinstance(next(iter(categories), ""), str),
        categories == list(range(len(categories))),
    )
    return not is_text and not are_codes and f"[0:{len(categories) - 1}]" in ranges


def read_xgboost(path: Path) -> Any:
    """As the class that saved it, so that a classifier's ``predict`` still gives labels."""
    xgboost = require("xgboost", "xgboost")
    check_xgboost_model(content := bytearray(path.read_bytes()))
    with reraised(ConfigError, "XGBoost cannot read it"):
        model = xgboost.Booster(model_file=content)
        kind = json.loads(model.attr("scikit_learn") or "{}").get("_estimator_type")
        if kind in ("classifier", "regressor", "ranker"):
            (model := getattr(xgboost, f"XGB{kind.title()}")()).load_model(content)
    return model


def read_lightgbm(path: Path) -> Any:
    lightgbm, text = require("lightgbm", "lightgbm"), path.read_text("utf-8")
    # LightGBM would end the process, or load only some of the trees.
    if "end of parameters" not in text:
        raise ConfigError("the LightGBM file is cut short; copy it again")
    if sizes := re.search(r"^tree_sizes=(.*)", text, re.MULTILINE):
        listed, found = len(sizes[1].split()), len(re.findall(r"^Tree=", text, re.MULTILINE))
        if listed != found:
            raise ConfigError(
                f"the LightGBM file lists {listed} trees and holds {found}; save the model again"
            )
    with reraised(ConfigError, "LightGBM cannot read it"):
        return lightgbm.Booster(model_str=text)


def read_catboost(path: Path) -> Any:
    """As the class whose ``predict`` belongs to its loss, so that a classifier gives labels."""
    catboost = require("catboost", "catboost")
    with reraised(ConfigError, "CatBoost cannot read it"):
        model = catboost.CatBoost().load_model(str(path))
        for kind in ("Classifier", "Regressor") if len(model.classes_) else ("Regressor",):
            with contextlib.suppress(catboost.CatBoostError):  # Each class refuses the losses of the others.
                return getattr(catboost, f"CatBoost{kind}")().load_model(str(path))
    return model


def native_file_name(model: Any) -> str | None:
    """None where the library's own file would leave something out: labels, a subclass's code, ``missing=``."""
    if type(model).__module__.partition(".")[0] not in ("xgboost", "lightgbm", "catboost"):
        return None
    if any(callable(getattr(type(model), name, None)) for name in vars(model)):  # A method was replaced.
        return None
    if is_of(model, "catboost", "CatBoostClassifier", "CatBoostRegressor"):
        return "model.cbm" if isinstance(model.get_params().get("loss_function", ""), str) else None
    if is_of(model, "xgboost", "XGBClassifier", "XGBRegressor"):
        is_plain = model.missing != model.missing and not callable(model.objective)
        return "model.ubj" if is_plain else None
    return "model.ubj" if is_of(model, "xgboost", "Booster") else "model.txt" if is_booster(model) else None
