"""The files that table models come in. Their content says which, since people name them freely."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....core.errors import ConfigError, MissingExtraError, require, require_trust, reraised
from ...files import first_bytes
from ...pickling.classes import own_classes
from . import boosters
from .misreading import with_xgboost_checked

Reader = Callable[[Path, bool], Any]
"""From a file, and whether it is trusted, to the object in it."""

_PICKLE_NAME = re.compile(r".*\.(joblib|jbl|pkl|pickle|sav)(\.(gz|z|bz2|xz|lzma))?", re.IGNORECASE)
_OLD_TORCH_FILE = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_XGBOOST = re.compile(rb'\s*\{\s*"learner"\s*:|\{(L\0{7}|[iU])\x07learner')  # as JSON, or as UBJSON
_OLD_XGBOOST = re.compile(rb"binf|.{136}.\0{7}(binary|reg|multi|rank|count|survival):", re.DOTALL)
_LIGHTGBM = re.compile(rb"tree\r?\nversion=")


def reader_of(path: Path) -> Reader | None:
    start = first_bytes(path, 200)
    if _XGBOOST.match(start):
        return lambda path, trust: boosters.read_xgboost(path)
    if _LIGHTGBM.match(start):
        return lambda path, trust: boosters.read_lightgbm(path)
    if start.startswith(b"CBM1"):
        return lambda path, trust: boosters.read_catboost(path)
    if _OLD_XGBOOST.match(start):
        return _read_old_xgboost
    if zipfile.is_zipfile(path):  # as torch's files are too
        return _read_skops if path.suffix.lower() == ".skops" or _holds_a_schema(path) else None
    is_pickle = (
        _PICKLE_NAME.fullmatch(path.name) and start and not start.startswith((_OLD_TORCH_FILE, b"version "))
    )
    return _read_pickle if is_pickle else None


def no_model_in(content: Any) -> ConfigError:
    keys = f" with the keys {list(content)[:8]}" if isinstance(content, dict) else ""
    return ConfigError(
        f"it holds a {type(content).__name__}{keys}; load it with joblib, and pass the model in it"
    )


def _holds_a_schema(path: Path) -> bool:
    with reraised(ConfigError, "the archive is damaged"), zipfile.ZipFile(path) as archive:
        return "schema.json" in archive.namelist()


def _read_pickle(path: Path, trust: bool) -> Any:
    require_trust(trust, "it is a pickle", "or save the model with skops")
    import joblib

    with reraised(ConfigError, "it cannot be unpickled here", unless=ConfigError), own_classes():
        return with_xgboost_checked(lambda: joblib.load(path))


def _read_skops(path: Path, trust: bool) -> Any:
    skops = require("skops.io", "skops")
    with reraised(ConfigError, "skops cannot read it"):
        unknown = skops.get_untrusted_types(file=path)
    if unknown:
        require_trust(trust, f"it holds types that skops does not vouch for ({', '.join(unknown[:5])})")
    with reraised(ConfigError, "skops cannot read it", unless=ConfigError):
        return with_xgboost_checked(lambda: skops.load(path, trusted=unknown))


def _read_old_xgboost(path: Path, trust: bool) -> Any:
    advice = (
        "it is in XGBoost's old binary format; load it with XGBoost 3.0 or older and save it as model.ubj"
    )
    with reraised(ConfigError, advice, unless=MissingExtraError):
        return require("xgboost", "xgboost").Booster(model_file=bytearray(path.read_bytes()))
