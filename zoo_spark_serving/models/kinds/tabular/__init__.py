"""scikit-learn estimators and Pipelines, XGBoost, LightGBM and CatBoost, from memory or from files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...base import Package, Recipe
from ...opening import ModelKind, Opener
from ...saved.parts import write_model_file
from . import boosters, files
from .estimator import Estimator
from .pipelines import is_estimator


class TabularKind(ModelKind):
    def holds_model(self, path: Path) -> bool:
        return files.reader_of(path) is not None

    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        if is_estimator(model):
            return Estimator.of(model)
        # A method such as pipeline.predict is an ordinary function, unless arrays of numbers could not feed it.
        owner = getattr(model, "__self__", None)
        if is_estimator(owner) and Estimator.needs_a_table(owner):
            return Estimator.of(owner, model.__name__)
        return None

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        """Before a file that ends in .json is taken for a composed model."""
        return Package(recipe) if path.is_file() and (recipe := self.open_file(path, opener)) else None

    def open_file(self, path: Path, opener: Opener) -> Recipe | None:
        if (read := files.reader_of(path)) is None:
            return None
        model = read(path, opener.trust)
        if isinstance(model, dict | list | tuple):
            raise files.no_model_in(model)
        return opener.open(model).recipe

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        """Boosted trees go in their library's own format, which needs no trust."""
        recipe = package.recipe
        if type(recipe) is not Estimator or not (name := boosters.native_file_name(recipe.model)):
            return None
        return write_model_file(folder, name, lambda path: recipe.model.save_model(str(path)), recipe.options)
