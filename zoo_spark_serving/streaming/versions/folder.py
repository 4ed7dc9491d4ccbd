"""``ModelVersions``, and reading which versions its folder asks for: the highest name, or those in ``CURRENT``."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ...models.options import Model
from ...storage.hadoop import HadoopLocation

POINTER = "CURRENT"
_UNFINISHED = (".tmp", ".partial")
_SHARE = re.compile(r"(.+?)\s*[\s=:]\s*(\d+\.?\d*|\.\d+)\s*%?")

_Choice = dict[str, float]
"""One or two entries of the folder, each with its share of the messages. The shares add up to 1."""


class ModelVersions:
    """Versions of a model that take over from each other while a stream runs.

    The good version with the highest name serves, unless a file ``CURRENT`` there names one, or two with
    their shares.

    Args:
        folder: Holds a model file or folder for each version. In a ``zs.Model``, every version has its
            options.
        poll_seconds: How often to look for a new one.
        scorer_options: Arguments of ``Scorer``.

    A version's name is its ``model_version``, and ``v10`` is above ``v9``. Names that start with ``.`` or ``_``, or
    end in ``.tmp`` or ``.partial``, are passed over. A new version must load, have the serving version's inputs and
    output type, and score its sample. A version that is refused or rolled back is tried again when its files
    change. The checkpoint holds copies of the versions in use. A large one also stays on the executors' disks until
    the application ends.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | Model, *, poll_seconds: float = 5, **scorer_options: Any
    ) -> None:
        if not poll_seconds > 0:
            raise ConfigError(f"poll_seconds must be more than 0, got {poll_seconds!r}")
        self.model = folder if isinstance(folder, Model) else Model(folder)
        self.folder = os.fspath(self.model.source)
        self.poll_seconds = poll_seconds
        self.scorer_options = scorer_options

    def __repr__(self) -> str:
        return f"ModelVersions({self.folder!r})"


def wanted_in(folder: HadoopLocation) -> list[_Choice]:
    """Lists the choices to try, the best first. Raises ``ConfigError`` if there are none."""
    names = folder.names() if folder.is_folder() else []
    entries = [
        n for n in names if n != POINTER and not n.startswith((".", "_")) and not n.endswith(_UNFINISHED)
    ]
    if POINTER in names:
        return _pointed_at((folder / POINTER).read_text().strip(), entries, folder)
    if not entries:
        raise ConfigError("it is missing or empty")
    return [{entry: 1.0} for entry in sorted(entries, key=natural_order, reverse=True)]


def _pointed_at(text: str, entries: list[str], folder: HadoopLocation) -> list[_Choice]:
    def called(name: str) -> list[str]:
        """The entries that ``name`` can mean, the highest first. A file may be named without its suffix."""
        files = (each for each in entries if Path(each).stem == name and not (folder / each).is_folder())
        return [name] if name in entries else sorted(files, key=natural_order, reverse=True)

    if found := called(text):
        return [{entry: 1.0} for entry in found]
    shares = _shares_in(text)
    for name in shares:
        if not called(name):
            raise ConfigError(f"{POINTER} names {name[:100]!r}, which is not there")
    both = {called(name)[0]: share for name, share in sorted(shares.items(), key=lambda each: -each[1])}
    # If the canary is refused, the version with the larger share serves alone.
    return [both, {next(iter(both)): 1.0}]


def _shares_in(text: str) -> _Choice:
    """Parses the text of ``CURRENT``. A version with a share of 0 is left out."""
    parts = [part.strip() for part in re.split(r"[\r\n,;]+", text) if part.strip()]
    matches = [match for part in parts if (match := _SHARE.fullmatch(part))]
    if len(parts) < 2 and not matches:
        return {text: 1.0}
    shares = {match[1]: float(match[2]) for match in matches}
    total = sum(shares.values())
    if not len(shares) == len(parts) <= 2 or round(total, 6) not in (1, 100):
        raise ConfigError(
            f"{POINTER} must hold a version's name, or two lines such as 'v7 90' and 'v8 10' whose shares add "
            f"up to 100; it holds {text[:100]!r}"
        )
    return {name: share / total for name, share in shares.items() if share}


def natural_order(name: str) -> list[Any]:
    """A sort key that compares runs of digits as numbers, so that v10 comes after v9."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"([0-9]+)", name))]


def fingerprint_of(location: HadoopLocation) -> str:
    """A hash of the names, sizes and modification times of a version's files."""
    return hashlib.sha256(repr(location.fingerprint()).encode()).hexdigest()[:16]
