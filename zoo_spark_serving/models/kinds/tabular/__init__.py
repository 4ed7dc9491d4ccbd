"""Table models: scikit-learn estimators and Pipelines, XGBoost, LightGBM and CatBoost.

This file opens them, from memory or from files. ``estimator.py`` has the recipe that calls them, ``columns.py``
works out which columns they were fitted on, and ``frameworks.py`` knows the classes of the four libraries.
``classes.py`` is for ``probabilities=True``, and ``contributions.py`` and ``tracing.py`` are for ``explain``.
"""

from __future__ import annotations

import contextlib
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....core.errors import ConfigError, MissingExtraError, require, require_trust, reraised
from ....core.text import decode_text
from ...base import Package, Recipe
from ...files import first_bytes
from ...opening import ModelKind, Opener
from ...pickling import own_classes
from ...saved import write_model_file
from .columns import has_text_or_date_columns
from .estimator import Estimator
from .frameworks import check_xgboost_model, is_estimator, native_file_name, with_xgboost_checked

_PICKLE_NAME = re.compile(r".*\.(joblib|jbl|pkl|pickle|sav)(\.(gz|z|bz2|xz|lzma))?", re.IGNORECASE)
_NOT_OUR_PICKLES = (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", b"version ")
"""How an old ``torch.save`` file and a Git LFS pointer start. Either may be called ``model.pkl``."""


class TabularKind(ModelKind):
    """These are scikit-learn's estimators and Pipelines, XGBoost, LightGBM, CatBoost, and functions of a table.

    They get a pandas DataFrame on the CPU. Workers need the model's library in the version that fitted it.

    Files:
        - An XGBoost file, in JSON or UBJSON, opens as the class that saved it.
        - A LightGBM text file opens as a Booster, whose ``predict`` gives probabilities.
        - A CatBoost model is a ``.cbm`` file. Keep one with text features in that form, since CatBoost 1.2 crashes
          when it copies an unpickled one.
        - ``.joblib`` and ``.pkl`` files need ``trust=True``. So does a skops file with types that skops does not
          vouch for.

    Columns:
        Without ``input``, the model takes the columns of its own names, in any order and case. A list of other
        names goes in the order given, and a dict renames columns. A struct, a vector, a request or a flat JSON
        object may also hold them. A missing column is refused, unless a ``ColumnTransformer`` drops it. A model
        that was fitted on an array has no names, so list its columns in their fitted order.

    Types:
        Each column arrives as ``df.toPandas()`` would give it. If the fitted model shows that it saw another dtype,
        such as ``datetime64`` for dates, the column is converted. Numbers and text never stand for each other.

        In pandas, one null turns a column of integers into floats, and code such as ``astype(str)`` can tell. If
        such a model does not show which it saw, a column with nulls is refused. Cast it to double if it had nulls
        in training, and otherwise give an ``example``. A stream or a UDF always needs that ``example`` for such a
        model. In an example, a time is a ``datetime``, or in YAML a timestamp without quotes.

    Categories:
        Category columns get exactly the categories that the model stored. LightGBM takes an unseen one as missing,
        and for XGBoost it is that row's error. A model whose categories cannot be recovered is refused: one from
        XGBoost before 3.1, one with XGBoost categories that are not ASCII, or a LightGBM model with ordered ones.
        Wrap it in a function that sets the ``CategoricalDtype``.

    Nulls and sparse vectors:
        A null reaches the model as a missing value. A row fails if the model would fill it from the other rows of
        its batch, so use a fitted imputer. XGBoost takes the zeros of a sparse matrix for missing values. For a
        column of sparse vectors, say how it was fitted with
        ``inputs={"x": zs.TensorSpec("float32", [n], sparse=True)}``, or ``sparse=False``.
    """

    def holds_model(self, path: Path) -> bool:
        return _reader_of(path) is not None

    def open_object(self, model: Any, opener: Opener) -> Recipe | None:
        if is_estimator(model):
            return Estimator.of(model)
        # A bound method such as pipeline.predict is opened as an ordinary function. But if its estimator has columns
        # that an array of numbers cannot hold, such as texts, it is opened as a table model.
        owner = getattr(model, "__self__", None)
        if is_estimator(owner) and has_text_or_date_columns(owner):
            return Estimator.of(owner, model.__name__)
        return None

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        """Opens a model file. It does so before any kind's ``open_file`` is asked.

        XGBoost's ``model.json`` would otherwise be mistaken for a composed model.
        """
        return Package(recipe) if path.is_file() and (recipe := self.open_file(path, opener)) else None

    def open_file(self, path: Path, opener: Opener) -> Recipe | None:
        if (read := _reader_of(path)) is None:
            return None
        model = read(path, opener.trust)
        if isinstance(model, dict | list | tuple):
            keys = f" with the keys {list(model)[:8]}" if isinstance(model, dict) else ""
            raise ConfigError(
                f"it holds a {type(model).__name__}{keys}; load it with joblib, and pass the model in it"
            )
        return opener.open(model).recipe

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        """Saves boosted trees in their library's own format, which opens without ``trust=True``."""
        recipe = package.recipe
        if type(recipe) is not Estimator or not (name := native_file_name(recipe.model)):
            return None
        return write_model_file(folder, name, lambda path: recipe.model.save_model(str(path)), recipe.options)


def _reader_of(path: Path) -> Callable[[Path, bool], Any] | None:
    """The function that reads this file, given ``trust``. The content decides, since people name files freely."""
    start = first_bytes(path, 200)
    for pattern, reader in (
        (rb'\s*\{\s*"learner"\s*:|\{(L\0{7}|[iU])\x07learner', _read_xgboost),  # JSON, or UBJSON
        (rb"tree\r?\nversion=", _read_lightgbm),
        (rb"CBM1", _read_catboost),
        (rb"binf|.{136}.\0{7}(binary|reg|multi|rank|count|survival):", _read_old_xgboost),
    ):
        if re.match(pattern, start, re.DOTALL):
            return reader
    if zipfile.is_zipfile(path):  # torch's files are zip archives too.
        return _read_skops if path.suffix.lower() == ".skops" or _has_skops_schema(path) else None
    is_pickle = _PICKLE_NAME.fullmatch(path.name) and start and not start.startswith(_NOT_OUR_PICKLES)
    return _read_pickle if is_pickle else None


def _has_skops_schema(path: Path) -> bool:
    with reraised(ConfigError, "the archive is damaged"), zipfile.ZipFile(path) as archive:
        return "schema.json" in archive.namelist()


def _read_pickle(path: Path, trust: bool) -> Any:
    require_trust(trust, "it is a pickle", "or save the model with skops")
    import joblib

    with reraised(ConfigError, "it cannot be unpickled here", unless=ConfigError), own_classes():
        return with_xgboost_checked(lambda: joblib.load(path))


def _read_skops(path: Path, trust: bool) -> Any:
    skops = require("skops.io", "skops")
    with reraised(ConfigError, "skops cannot read it", unless=ConfigError):
        if unknown := skops.get_untrusted_types(file=path):
            require_trust(trust, f"it holds types that skops does not vouch for ({', '.join(unknown[:5])})")
        return with_xgboost_checked(lambda: skops.load(path, trusted=unknown))


def _read_xgboost(path: Path, trust: bool) -> Any:
    """Opens the file as the class that saved it, so that a classifier's ``predict`` still gives labels."""
    xgboost = require("xgboost", "xgboost")
    check_xgboost_model(content := bytearray(path.read_bytes()))
    with reraised(ConfigError, "XGBoost cannot read it"):
        model = xgboost.Booster(model_file=content)
        kind = json.loads(model.attr("scikit_learn") or "{}").get("_estimator_type")
        if kind in ("classifier", "regressor", "ranker"):
            model = getattr(xgboost, f"XGB{kind.title()}")()
            model.load_model(content)
    return model


def _read_old_xgboost(path: Path, trust: bool) -> Any:
    advice = (
        "it is in XGBoost's old binary format; load it with XGBoost 3.0 or older and save it as model.ubj"
    )
    with reraised(ConfigError, advice, unless=MissingExtraError):
        return require("xgboost", "xgboost").Booster(model_file=bytearray(path.read_bytes()))


def _read_lightgbm(path: Path, trust: bool) -> Any:
    lightgbm = require("lightgbm", "lightgbm")
    text = decode_text(path.read_bytes(), "the LightGBM file").replace("\r\n", "\n")
    # Given a damaged file, LightGBM would end the process, or load only some of the trees.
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


def _read_catboost(path: Path, trust: bool) -> Any:
    """Opens the file as the class that fits its loss function, so that a classifier's ``predict`` gives labels."""
    catboost = require("catboost", "catboost")
    with reraised(ConfigError, "CatBoost cannot read it"):
        model = catboost.CatBoost().load_model(str(path))
        for kind in ("Classifier", "Regressor") if len(model.classes_) else ("Regressor",):
            with contextlib.suppress(catboost.CatBoostError):  # Each class refuses the losses of the others.
                return getattr(catboost, f"CatBoost{kind}")().load_model(str(path))
    return model
