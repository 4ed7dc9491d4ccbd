"""Python files that come inside a model's folder. Two models may each have a ``features.py``."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from .classes import CODE_LOCK


class BundledCode:
    """Its modules can be imported only within ``visible``, where they hide any others of the same names."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder.absolute())
        self._modules: dict[str, ModuleType] = {}
        entries = folder.iterdir() if folder.is_dir() else ()
        self.names = frozenset(entry.stem for entry in entries if _is_importable(entry))
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def visible(self) -> Iterator[None]:
        if not self.names:
            yield
            return
        with CODE_LOCK:
            hidden, writes = self._swap_in(self._modules), sys.dont_write_bytecode
            sys.path.insert(0, self._folder)
            sys.dont_write_bytecode = True  # the folder is the user's
            try:
                yield
            finally:
                sys.dont_write_bytecode = writes
                sys.path[:] = [entry for entry in sys.path if entry != self._folder]
                self._modules = self._swap_in(hidden)

    def _swap_in(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Returns the modules that had these names."""
        taken = [name for name in list(sys.modules) if name.partition(".")[0] in self.names]
        before = {name: sys.modules.pop(name) for name in taken}
        sys.modules.update(modules)
        return before


def _is_importable(entry: Path) -> bool:
    if entry.stem in sys.stdlib_module_names:  # hiding one of those would break the libraries that use it
        return False
    return entry.suffix == ".py" or (entry.is_dir() and any(entry.rglob("*.py")))
