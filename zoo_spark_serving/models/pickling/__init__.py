"""Pickling a model, for the workers or for a saved folder, so that it loads where the user's own modules are missing.

This is cloudpickle with two additions. Code from modules that are not installed goes into the pickle, as a notebook's
code does; ``own_code.py`` has the parts for that. And for the workers, weights travel beside the pickle without copies.
``content.py`` works out ``model_version``, and ``stored_names.py`` finds classes that have moved since a release.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import mmap
import pickle
import re
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from ...core.errors import ConfigError, describe
from ...core.secret import note_secrets, secrets_pickled
from ...core.tracebacks import warn
from ..libraries import versions_behind
from . import own_code, stored_names

Buffers = list[pickle.PickleBuffer]

CODE_LOCK = threading.RLock()
"""It is held while cloudpickle's registries or ``sys.modules`` are changed, since all threads share those."""

_CLASS_ID = re.compile(rb"\x8c\x20([0-9a-f]{32})")
"""Matches the random id that cloudpickle writes with each class that it pickles by value."""
_ALIGNMENT = 64
"""Each part of a ``Pickled`` starts at a multiple of this many bytes, so that torch can use it in place."""
_DEEPEST = 12
"""The search for a part that cannot be pickled stops after this many levels."""


def dumps(value: Any, what: str, buffers: Buffers | None = None) -> bytes:
    """Pickles a value, which errors call ``what``. If ``buffers`` is given, tensors and arrays go there uncopied."""
    return _pickle(value, what, buffers).pickled


def loads(pickled: Any, buffers: Iterable[Any] = ()) -> Any:
    with own_classes():
        return stored_names.Unpickler(io.BytesIO(pickled), buffers=buffers).load()


@contextlib.contextmanager
def own_classes() -> Iterator[None]:
    """Whatever is unpickled in this block gets new copies of the classes that were pickled by value.

    Otherwise cloudpickle reuses any class whose id it has seen, and overwrites that class's methods and attributes.
    That would change every model that was loaded with the class before.
    """
    registries = cloudpickle.cloudpickle
    with CODE_LOCK:
        shared = registries._DYNAMIC_CLASS_TRACKER_BY_ID
        loaded = registries._DYNAMIC_CLASS_TRACKER_BY_ID = weakref.WeakValueDictionary[str, type]()
        try:
            yield
        finally:
            registries._DYNAMIC_CLASS_TRACKER_BY_ID = shared
            for each in loaded.values():  # In a later pickle, two copies of a class must get two ids.
                registries._DYNAMIC_CLASS_TRACKER_BY_CLASS.pop(each, None)


class Pickled:
    """A value that is pickled for the workers. ``unpickle`` reads the bytes that ``to_bytes`` or ``write`` give.

    Those bytes are a header with the sizes, the pickle, and then each array. They are never kept between jobs, so
    their layout may change between releases.
    """

    def __init__(self, value: Any, what: str) -> None:
        buffers: Buffers = []
        with secrets_pickled() as self.secrets:
            pickler = _pickle(value, what, buffers)
        self._pickled, self.has_own_code = pickler.pickled, pickler.sends_own_code
        self.holds_a_cache = pickler.holds_a_cache
        """Whether it has a function with ``functools.cache``. Such a function arrives with its cache empty."""
        self.libraries = versions_behind(pickler.modules)
        self._parts = [memoryview(self._pickled), *(buffer.raw() for buffer in buffers)]
        self.nbytes = sum(part.nbytes for part in self._parts)
        with CODE_LOCK:
            known = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
            self.classes = frozenset(
                each for each in _CLASS_ID.findall(self._pickled) if each.decode() in known
            )
        """The ids of the classes that were pickled by value. They are random, so ``digest`` leaves them out."""
        checksum = hashlib.sha256(
            _CLASS_ID.sub(lambda it: b"" if it[1] in self.classes else it[0], self._pickled)
        )
        for part in self._parts[1:]:
            checksum.update(part)
        self.digest = checksum.hexdigest()
        """A hash of the bytes, as the key in the workers' caches. It may change where ``model_version`` does not."""

    def mentions(self, word: str) -> bool:
        """Whether the pickle contains a word, such as the name of a module that it needs."""
        return word.encode() in self._pickled

    def to_bytes(self) -> bytes:
        return b"".join(self._chunks())

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._chunks())

    def _chunks(self) -> Iterator[bytes | memoryview]:
        header = struct.pack(f"<{len(self._parts) + 1}Q", len(self._parts), *(p.nbytes for p in self._parts))
        for part in (memoryview(header), *self._parts):
            yield part
            yield bytes(-part.nbytes % _ALIGNMENT)


def unpickle(data: Any) -> Any:
    if memoryview(data).readonly:  # torch needs memory that is writable and aligned.
        copy = mmap.mmap(-1, len(data))
        copy.write(data)
        data = copy
    view = memoryview(data).cast("B")
    (count,) = struct.unpack_from("<Q", view)
    parts, start = [], 0
    for size in (8 * (count + 1), *struct.unpack_from(f"<{count}Q", view, 8)):
        parts.append(view[start : start + size])
        start += size + -size % _ALIGNMENT
    return loads(parts[1], parts[2:])


def map_file(path: str) -> mmap.mmap:
    """Maps the file copy-on-write, so that the workers of a host share one copy of the weights."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def with_own_code(value: Any, private: Collection[int] = (), may_import: Collection[str] = ()) -> Any:
    """Returns a copy with its own classes, functions and globals, so that later edits in a notebook do not change
    it.

    It returns ``value`` itself if that has no such code, or cannot be copied safely. ``private`` has the addresses
    of arrays that nobody else holds, which need no copy.
    """
    buffers: Buffers = []
    with contextlib.suppress(Exception):
        pickler = _Pickler(value, buffers, may_import=may_import)
        # Code that can still reach the user's originals would mix their classes with the copies.
        is_self_contained = not any(
            own_code.looks_up_globals(function) or own_code.reaches_live_code(function, may_import)
            for function in pickler.functions
        )
        if pickler.holds_code and is_self_contained:
            arrays = (np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers)
            return loads(pickler.pickled, [a if a.ctypes.data in private else a.copy() for a in arrays])
    return value


def libraries_of(value: Any) -> dict[str, str]:
    """Returns the versions of the libraries that a value needs, as far as its pickle shows them."""
    for sends_own_code in (True, False):
        with contextlib.suppress(Exception):
            return versions_behind(_Pickler(value, [], sends_own_code).modules)
    return {}


def _pickle(value: Any, what: str, buffers: Buffers | None) -> _Pickler:
    """Sends the user's modules along if it can. If not, it only names them, since the workers may have them."""
    try:
        pickler = _with_own_modules(value, buffers)
    except Exception:  # Pickling runs the objects' own code, which can raise anything.
        return _without_own_modules(value, what, buffers)
    for function in filter(own_code.looks_up_globals, pickler.functions):
        warn(
            f"{function.__qualname__} in {what} calls globals(), where a worker finds only the names that the "
            "code also writes out; look them up in a dict of your own"
        )
    return pickler


def _with_own_modules(value: Any, buffers: Buffers | None) -> _Pickler:
    with contextlib.suppress(Exception):
        return _Pickler(value, buffers, may_import=())
    # This leaves out the modules that are imported inside functions, since perhaps only training uses them.
    return _Pickler(value, buffers)


def _without_own_modules(value: Any, what: str, buffers: Buffers | None) -> _Pickler:
    try:
        pickler = _Pickler(value, buffers, sends_own_code=False)
    except Exception as error:
        raise refusal(value, what, error) from error
    part = _unpicklable_part(value, lambda part: _with_own_modules(part, []))
    warn(
        f"{what} uses a module of yours that cannot be pickled{f' because of {part}' if part else ''}. "
        "Its code is not sent along, so the workers need the same module installed"
    )
    return pickler


class _Pickler(cloudpickle.Pickler):
    """Pickles one value into ``pickled``, and notes the modules and functions that it meets on the way.

    With ``sends_own_code``, code from the user's modules is pickled by value. Modules that a function imports in its
    body are left out if ``may_import`` is None. Otherwise they are pickled by value too, and those that are listed in
    ``may_import`` are first imported if they have to be.
    """

    def __init__(
        self,
        value: Any,
        buffers: Buffers | None,
        sends_own_code: bool = True,
        may_import: Collection[str] | None = None,
    ) -> None:
        file = io.BytesIO()
        super().__init__(file, protocol=5, buffer_callback=None if buffers is None else buffers.append)
        if buffers is not None:
            buffers.clear()
        # Only a pickle for the workers splits weights off. One in a saved folder keeps torch's own format.
        self._splits_weights = buffers is not None
        self.sends_own_code, self._may_import = sends_own_code, may_import
        self.holds_code = self.holds_a_cache = False
        self.modules: set[str] = set()
        self.functions: list[types.FunctionType] = []
        with CODE_LOCK, contextlib.ExitStack() as self._cleanup:
            self.dump(value)
        self.pickled = file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            return self._reduce_code(obj)
        if isinstance(obj, types.ModuleType):
            self.modules.add(str(obj.__name__))
            if type(obj) is types.ModuleType and self._sends(obj):
                return own_code.reduce_module(obj)
        if isinstance(obj, own_code.CACHED_FUNCTION):
            module = sys.modules.get(obj.__wrapped__.__module__)
            if module is None or module.__name__ == "__main__" or self._sends(module):
                self.holds_a_cache = True
                return own_code.cached, (obj.__wrapped__, *obj.cache_parameters().values())
        if type(obj) is functools.cached_property:  # It holds a lock, which cannot be pickled.
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if self._splits_weights and type(obj).__module__ == "torch.storage":
            return own_code.reduce_storage(obj)
        return super().reducer_override(obj)

    def _reduce_code(self, obj: Any) -> Any:
        self.modules.add(str(name := obj.__module__))
        module = sys.modules.get(name or "")
        if self._sends(module) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        if (reduced := super().reducer_override(obj)) is NotImplemented:  # It is pickled by name.
            return reduced
        if isinstance(obj, type):
            self.holds_code |= len(reduced) > 2  # Some builtin types are reduced too, but without a state.
            return reduced
        self.holds_code = True
        self.functions.append(obj)
        note_secrets(own_code.secrets_made_in(obj))
        return (
            reduced
            if self._may_import is None
            else own_code.with_inner_imports(obj, reduced, self._may_import)
        )

    def _sends(self, module: types.ModuleType | None) -> bool:
        return self.sends_own_code and own_code.is_users_own(module)


def refusal(value: Any, what: str, error: Exception) -> ConfigError:
    """Returns the error for a value that cannot be pickled or copied, naming the part that is the cause."""
    part = _unpicklable_part(value, lambda part: _Pickler(part, [], sends_own_code=False))
    return ConfigError(
        f"{what} cannot be pickled for the workers{f': it holds {part}' if part else ''} "
        f"({describe(error)[:200]}). Remove open files, locks, connections and Spark objects from it and from "
        "the globals that it uses"
    )


def _unpicklable_part(value: Any, try_pickle: Callable[[Any], object]) -> str | None:
    """Goes down through the parts on which ``try_pickle`` raises, and returns, say, "'encoder.table', a DataFrame"."""

    def fails(part: Any) -> bool:
        with contextlib.suppress(Exception):
            try_pickle(part)
            return False
        return True

    path, seen = [], {id(value)}
    for _ in range(_DEEPEST):
        failing = ((name, part) for name, part in _parts_of(value) if id(part) not in seen and fails(part))
        if (found := next(failing, None)) is None:
            break
        name, value = found
        path.append(name)
        seen.add(id(value))
        # Its insides would tell a user nothing.
        if type(value).__module__.partition(".")[0] in (
            "pyspark",
            "py4j",
        ):
            break
    names = [name for name in path if name not in ("", "_modules")]
    return f"{'.'.join(names)!r}, a {type(value).__name__}" if names else None


def _parts_of(value: Any) -> Iterable[tuple[str, Any]]:
    """Returns a value's parts with their names. A name is empty where the user would not know it."""
    if isinstance(value, types.MethodType):
        return ("", value.__self__), ("", value.__func__)
    if isinstance(value, types.FunctionType):
        return sorted((own_code.closure_of(value) | own_code.globals_of(value)).items())
    if isinstance(value, dict | list | tuple):
        return (
            (str(key), part) for key, part in (value.items() if isinstance(value, dict) else enumerate(value))
        )
    is_ours = type(value).__module__.startswith("zoo_spark_serving")
    attributes = [("" if is_ours else name, part) for name, part in getattr(value, "__dict__", {}).items()]
    return [*attributes, ("", type(value))]
