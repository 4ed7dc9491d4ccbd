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

from ...core.errors import ConfigError, describe
from ...core.secret import note_secrets
from ..libraries import versions_behind
from . import reducers, stored_names
from .bytecode import secrets_made_in
from .classes import CODE_LOCK, own_classes
from .culprit import find_culprit

Buffers = list[pickle.PickleBuffer]


def dumps(value: Any, what: str, buffers: Buffers | None = None) -> bytes:
    """``loads`` reads it. Given ``buffers``, tensors and arrays go there, uncopied, in place of the pickle."""
    return pickler_of(value, what, buffers).pickled


def pickler_of(value: Any, what: str, buffers: Buffers | None) -> _Pickler:
    """As ``dumps``, with what the pickler has noted on its way."""
    try:
        pickler = _by_value(value, buffers)
    except Exception:
        return _by_name(value, what, buffers)
    _warn_of_globals(pickler, what)
    return pickler


def _warn_of_globals(pickler: _Pickler, what: str) -> None:
    for function in filter(reducers.looks_up_globals, pickler.functions):
        warnings.warn(
            f"{function.__qualname__} in {what} calls globals(), where a worker finds only the names that the "
            "code also writes out; look them up in a dict of your own",
            stacklevel=2,
        )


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
        "Its code is not sent along, so the workers need the same module installed",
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


def _by_value(value: Any, buffers: Buffers | None) -> _Pickler:
    with contextlib.suppress(Exception):
        return _Pickler(value, buffers, may_import=())
    return _Pickler(value, buffers)  # Without modules imported inside functions, which only training may use.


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
        self._splits_weights, self.sends_own_code, self._may_import = (
            buffers is not None,
            own_code,
            may_import,
        )
        self.holds_code = self.holds_a_cache = False
        self.modules: set[str] = set()
        self.functions: list[types.FunctionType] = []
        with CODE_LOCK, contextlib.ExitStack() as self._cleanup:
            self.dump(value)
        self.pickled = file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType | types.ModuleType):
            self.modules.add(str(obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__))
        if self.sends_own_code and type(obj) is types.ModuleType and reducers.is_users_own(obj):
            return reducers.reduce_module(obj)
        if isinstance(obj, reducers.CACHED_FUNCTION) and self._is_sent_by_value(obj.__wrapped__):
            self.holds_a_cache = True
            return reducers.reduce_cached(obj)
        if type(obj) is functools.cached_property:  # it holds a lock
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if self._splits_weights and type(obj).__module__ == "torch.storage":
            return reducers.reduce_storage(obj)
        if isinstance(obj, type | types.FunctionType):
            return self._reduce_code(obj)
        return super().reducer_override(obj)

    def _reduce_code(self, obj: Any) -> Any:
        self._register_own_module(obj.__module__)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            return reduced
        is_function = isinstance(obj, types.FunctionType)
        self.holds_code |= is_function or len(reduced) > 2  # builtin types are reduced too, without a state
        self.functions += [obj] * is_function
        note_secrets(secrets_made_in(obj) if is_function else ())
        if is_function and self._may_import is not None:
            return reducers.with_inner_imports(obj, reduced, self._may_import)
        return reduced

    def _is_sent_by_value(self, function: Any) -> bool:
        module = sys.modules.get(function.__module__)
        is_own = self.sends_own_code and reducers.is_users_own(module)
        return module is None or module.__name__ == "__main__" or is_own

    def _register_own_module(self, name: str | None) -> None:
        module = sys.modules.get(name or "")
        is_own = self.sends_own_code and reducers.is_users_own(module)
        if is_own and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
