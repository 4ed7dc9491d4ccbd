"""Pickling a model so that it loads where the user's own modules are missing."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
import types
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import cloudpickle
import numpy as np

from ...errors import ConfigError, describe
from ..libraries import versions_behind
from . import reducers, stored_names
from .classes import CODE_LOCK, is_class_id, own_classes
from .culprit import find_culprit

Buffers = list[pickle.PickleBuffer]


def dumps(value: Any, what: str, buffers: Buffers | None = None, modules: set[str] | None = None) -> bytes:
    """``loads`` reads it. Given ``buffers``, tensors and arrays go there, uncopied, in place of the pickle.

    ``modules`` gains those that the pickle's classes and functions come from.
    """
    try:
        pickler = _by_value(value, buffers)
    except Exception:
        pickler = _by_name(value, what, buffers)
    else:
        _warn_of_globals(pickler, what)
    if modules is not None:
        modules |= pickler.modules
    return pickler.pickled


def _warn_of_globals(pickler: _Pickler, what: str) -> None:
    for function in filter(reducers.looks_up_globals, pickler.functions):
        warnings.warn(
            f"{function.__qualname__} in {what} calls globals(), where a worker finds only the names that the "
            "code also writes out; look them up in a dict of your own",
            stacklevel=2,
        )


def dumps_to_digest(value: Any, by_content: bool) -> bytes:
    """The same in every process, and not to be loaded.

    Each process lists a set of strings in another order. And a pickle shows which equal strings are one object,
    which depends on what the process loaded before; ``by_content`` hides that too.
    """
    pickler = _ContentPickler if by_content else _SortingPickler
    try:
        return _by_value(value, [], pickler).pickled
    except Exception:
        return pickler(value, [], own_code=False).pickled


def libraries_of(value: Any) -> dict[str, str]:
    """The versions of those that it needs, as far as its pickle shows them."""
    for own_code in (True, False):
        with contextlib.suppress(Exception):
            return versions_behind(_Pickler(value, [], own_code).modules)
    return {}


def _by_name(value: Any, what: str, buffers: Buffers | None) -> _Pickler:
    """The user's modules may hold something that cannot travel, yet be installed where this is loaded."""
    try:
        pickler = _Pickler(value, buffers, own_code=False)
    except Exception as error:
        raise refusal(value, what, error) from error
    culprit = find_culprit(value, lambda part: _by_value(part, []))
    warnings.warn(
        f"{what} uses a module of yours that cannot be pickled{f' because of {culprit}' if culprit else ''}. "
        "Its code is not sent along or covered by model_version, so the workers need the same module installed",
        stacklevel=2,
    )
    return pickler


def loads(pickled: Any, buffers: Iterable[Any] = ()) -> Any:
    with own_classes():
        return stored_names.Unpickler(io.BytesIO(pickled), buffers=buffers).load()


def refusal(value: Any, what: str, error: Exception) -> ConfigError:
    culprit = find_culprit(value, lambda part: _Pickler(part, [], own_code=False))
    return ConfigError(
        f"{what} cannot be pickled for the workers{f': it holds {culprit}' if culprit else ''} "
        f"({describe(error)[:200]}). Remove open files, locks, connections and Spark objects from it and from "
        "the globals that it uses"
    )


def with_own_code(value: Any, private: Collection[int] = (), may_import: Collection[str] = ()) -> Any:
    """A copy whose classes, functions and globals no later edit reaches; ``value`` if none is needed or safe.

    ``private`` are the addresses of arrays that nobody else holds, and that need no copy.
    """
    buffers: Buffers = []
    with contextlib.suppress(Exception):
        pickler = _Pickler(value, buffers, may_import=may_import)
        is_closed = not any(
            reducers.looks_up_globals(function) or reducers.reaches_live_code(function, may_import)
            for function in pickler.functions
        )
        if pickler.holds_code and is_closed:
            arrays = (np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers)
            return loads(pickler.pickled, [a if a.ctypes.data in private else a.copy() for a in arrays])
    return value


def _by_value(value: Any, buffers: Buffers | None, pickler: type[_Pickler] | None = None) -> _Pickler:
    pickler = pickler or _Pickler
    with contextlib.suppress(Exception):
        return pickler(value, buffers, may_import=())
    return pickler(value, buffers)  # Without modules imported inside functions, which only training may use.


class _Pickler(cloudpickle.Pickler):
    """Pickles one value. Modules imported inside functions go along unless ``may_import`` is None."""

    def __init__(
        self,
        value: Any,
        buffers: Buffers | None,
        own_code: bool = True,
        may_import: Collection[str] | None = None,
    ) -> None:
        file = io.BytesIO()
        super().__init__(file, protocol=5, buffer_callback=None if buffers is None else buffers.append)
        if buffers is not None:
            buffers.clear()
        # Only a pickle for the workers splits weights off. One in a saved folder keeps torch's own format.
        self._splits_weights, self._own_code, self._may_import = buffers is not None, own_code, may_import
        self.holds_code = False
        self.modules: set[str] = set()
        self.functions: list[types.FunctionType] = []
        with CODE_LOCK, contextlib.ExitStack() as self._cleanup:
            self.dump(value)
        self.pickled = file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType | types.ModuleType):
            self.modules.add(str(obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__))
        if self._own_code and type(obj) is types.ModuleType and reducers.is_users_own(obj):
            return reducers.reduce_module(obj)
        if isinstance(obj, reducers.CACHED_FUNCTION) and self._is_sent_by_value(obj.__wrapped__):
            return reducers.reduce_cached(obj)
        if type(obj) is functools.cached_property:  # it holds a lock
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if self._splits_weights and type(obj).__module__ == "torch.storage":
            return _reduce_storage(obj)
        if isinstance(obj, type | types.FunctionType):
            return self._reduce_code(obj)
        return super().reducer_override(obj)

    def _reduce_code(self, obj: Any) -> Any:
        if stored_names.has_moved(obj):
            self._cleanup.enter_context(stored_names.under_stored_name(obj))
        self._register_own_module(obj.__module__)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            return reduced
        is_function = isinstance(obj, types.FunctionType)
        self.holds_code |= is_function or len(reduced) > 2  # builtin types are reduced too, without a state
        self.functions += [obj] * is_function
        if is_function and self._may_import is not None:
            return reducers.with_inner_imports(obj, reduced, self._may_import)
        return reduced

    def _is_sent_by_value(self, function: Any) -> bool:
        module = sys.modules.get(function.__module__)
        is_own = self._own_code and reducers.is_users_own(module)
        return module is None or module.__name__ == "__main__" or is_own

    def _register_own_module(self, name: str | None) -> None:
        module = sys.modules.get(name or "")
        is_own = self._own_code and reducers.is_users_own(module)
        if is_own and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


class _SortingPickler(_Pickler):
    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) not in (set, frozenset) or len(obj) < 2 or all(type(item) is int for item in obj):
            return None
        return f"{type(obj).__name__} {sorted(map(repr, obj))}" if all(map(_is_literal, obj)) else None


class _ContentPickler(_SortingPickler):
    def persistent_id(self, obj: Any) -> str | None:
        if type(obj) is str or (type(obj) is tuple and _is_literal(obj)):
            return None if is_class_id(obj) else repr(obj)
        return repr(obj) if isinstance(obj, np.dtype) else super().persistent_id(obj)


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or isinstance(value, str | bytes | int | float)


def _reduce_storage(storage: Any) -> Any:
    """torch's own way copies the bytes and writes memory addresses, which would change a model's digest."""
    import torch

    if isinstance(storage, torch.UntypedStorage):
        data = torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy()
        return _untyped_storage, (data,)
    return _typed_storage, (storage._untyped_storage, storage.dtype)


def _untyped_storage(data: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(data).untyped_storage()


def _typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # deprecated, yet it is what torch's own pickles are rebuilt from
        return torch.TypedStorage(wrap_storage=untyped, dtype=dtype)
