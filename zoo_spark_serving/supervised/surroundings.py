"""What the user's code finds around it in the client's process, and must find in a supervised one too."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import zipimport
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .library_settings import apply_settings, changed_settings


@dataclass(frozen=True)
class Surroundings:
    path: list[str]
    environment: dict[str, str] = field(repr=False)
    folder: str | None
    settings: dict[str, Any]
    extra: Callable[[], None] | None
    """Sets up whatever else there is, such as Spark's ``TaskContext``."""

    @classmethod
    def here(cls, extra: Callable[[], None] | None = None) -> Surroundings:
        folder = None
        with contextlib.suppress(FileNotFoundError):  # it was deleted
            folder = os.getcwd()
        return cls(list(sys.path), dict(os.environ), folder, changed_settings(), extra)

    def enter(self) -> None:
        """Only what has changed, so that what the user's code set while it loaded stays."""
        global _entered
        before = _entered or Surroundings.here()
        if self.path != before.path:
            sys.path[:] = [*self.path, *(each for each in sys.path if each not in {*before.path, *self.path})]
            _forget_folder_listings()
        for name in before.environment.keys() - self.environment.keys():
            os.environ.pop(name, None)
        os.environ.update(self.environment.items() - before.environment.items())
        time.tzset()
        apply_settings(self.settings, before.settings)
        if self.folder not in (None, before.folder):
            with contextlib.suppress(FileNotFoundError):
                os.chdir(str(self.folder))
        if self.extra is not None:
            self.extra()
        _entered = self


def _forget_folder_listings() -> None:
    """``importlib.invalidate_caches`` would also read Spark's zips again, for half a second."""
    for entry, finder in list(sys.path_importer_cache.items()):
        if not isinstance(finder, zipimport.zipimporter):
            del sys.path_importer_cache[entry]


_entered: Surroundings | None = None
