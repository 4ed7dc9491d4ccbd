"""The digest behind ``model_version``: of all that a pickle would hold, except what cannot change an answer.

A pickle's own bytes will not do. They hold line numbers, file names and docstrings, list a set in another order in
each process, and show which equal strings are one object. So this walks through a value as pickle does, and hashes
what it finds. It notes where it meets what is plainly a secret, and leaves that out.

A class of ours can say what counts in it, with a method ``_version_parts``.
"""

from __future__ import annotations

import enum
import functools
import inspect
import logging
import marshal
import pickle
import sys
import types
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from ...core.secret.recognising import is_secrets_name, masked
from . import bytecode, reducers

Parts = Iterable[tuple[str, Any]]
"""What a value is made of. Each part has the name that it is kept under, if any."""

_PACKAGE = __name__.partition(".")[0]
_SCALARS = {type(None), bool, int, float, complex, str}
_CODE = (types.FunctionType, type, types.ModuleType)
_MADE_AT_RUN_TIME = 1 << 9
"""CPython's flag for a heap type."""
_MANY = 64
_LONGEST_KEY = 4096
_IGNORED_NAMES = {
    # Where the code was written.
    "__module__", "__name__", "__qualname__", "__firstlineno__", "__classdict__",
    # What Python and pydantic work out from the rest, some of it on first use.
    "__dict__", "__weakref__", "__slotnames__", "__static_attributes__", "__annotations_cache__", "_abc_impl",
    "_value2member_map_", "__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__",
    "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__signature__",
    # A memory address, which scikit-learn's text vectorisers note.
    "_stop_words_id",
}  # fmt: skip


def _without_counters(tree: Any) -> Any:
    """A tree of neighbours counts its queries, in four of the numbers among its state."""
    state = tree.__getstate__()
    return state[:7] + state[11:]


_LASTING_STATE = {
    "sklearn.neighbors._kd_tree.KDTree": _without_counters,
    "sklearn.neighbors._ball_tree.BallTree": _without_counters,
    "xgboost.core.Booster": lambda booster: booster.save_raw("ubj"),  # without the settings of its training
}
"""For the libraries' objects whose pickles hold more than their answers depend on."""


@dataclass(frozen=True)
class PlainSecret:
    path: tuple[str, ...]
    """The names of the variables, attributes and keys that lead to it."""
    holder: bytes
    """The text that it is in."""

    def __repr__(self) -> str:
        return repr(".".join(self.path))


def content_digest(value: Any) -> str:
    """``value`` must be one that can be pickled."""
    walk = _Walk()
    digest = walk.digest(value)
    assert digest is not None, "what can be pickled can be walked"
    # Code that reads docstrings may use them, for instance as prompts.
    return xxh3_128(digest + b"".join(walk.docstrings if walk.reads_docstrings else ())).hexdigest()


def plain_secrets_in(value: Any) -> list[PlainSecret]:
    walk = _Walk()
    walk.digest(value)
    return walk.secrets


class _UnpicklableError(Exception):
    pass


class _Walk:
    def __init__(self) -> None:
        self.secrets: list[PlainSecret] = []
        self.docstrings: list[bytes] = []
        self.reads_docstrings = False
        self._path: list[str] = []
        self._seen: dict[int, tuple[bytes, Any]] = {}
        """By id: what stands for a value that is met again, and the value, so that its id is not used anew."""
        self._objects = 0

    def digest(self, value: Any) -> bytes | None:
        """None if it cannot be pickled. The stack is our own, since a value may nest deeper than calls can."""
        stack, result = [self._visit("", value)], None
        while stack:
            try:
                stack.append(self._visit(*stack[-1].send(result)))
                result = None
            except StopIteration as finished:
                stack.pop()
                result = finished.value
        return result

    def _visit(self, name: str, value: Any) -> Generator[tuple[str, Any], bytes | None, bytes | None]:
        """Yields each part, is sent that part's digest, and returns the digest of the whole."""
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if (leaf := self._leaf(name, value)) is not None:
            return xxh3_128_digest(leaf)
        has_identity, mark = _has_identity(type(value)), self._mark()
        self._objects += has_identity
        again = f"object {self._objects}" if has_identity else f"container {len(self._path)}"
        self._seen[id(value)] = xxh3_128_digest(again.encode()), value
        self._path.append(name)
        whole = xxh3_128()
        try:
            for label, part in self._parts(value):
                digest = yield label, part
                if digest is None and isinstance(
                    value, _CODE
                ):  # such as a lock in a module that is sent by name
                    digest = yield label, type(part)
                if digest is None:
                    raise _UnpicklableError
                whole.update(digest)
        except _UnpicklableError:
            self._forget_since(mark)
            return None
        finally:
            self._path.pop()
        if not has_identity:
            self._seen[id(value)] = whole.digest(), value
        return whole.digest()

    def _mark(self) -> tuple[int, int, int]:
        return len(self._seen), self._objects, len(self.docstrings)

    def _forget_since(self, mark: tuple[int, int, int]) -> None:
        seen, self._objects, docstrings = mark
        del self.docstrings[docstrings:]
        while len(self._seen) > seen:
            self._seen.popitem()

    def _leaf(self, name: str, value: Any) -> bytes | None:
        """The content of a value that has no parts to visit."""
        kind = type(value)
        if kind is str:
            return _encoded(self._without_secrets(name, value))
        if kind in _SCALARS:
            return _encoded(value)
        if kind is bytes and len(value) <= _LONGEST_KEY:
            return b"bytes " + _encoded(self._without_secrets(name, value.decode("latin-1")))
        if kind in (bytes, bytearray, memoryview, pickle.PickleBuffer):
            view = memoryview(value)
            return b"buffer " + xxh3_128_digest(view if view.c_contiguous else view.tobytes())
        if kind in (list, tuple, dict) and len(value) > _MANY and _is_flat_data(value):
            return _encoded(value)
        if issubclass(
            kind, (logging.Logger, TypeVar)
        ):  # They are named after their module or get a random id.
            return b"logger or type variable"
        if issubclass(kind, (*_CODE, reducers.CACHED_FUNCTION)) and (known_as := _installed_name(value)):
            return b"installed " + known_as.encode()
        return None

    def _without_secrets(self, name: str, text: str) -> str:
        if (rest := masked(text, name)) != text:
            path = tuple(masked(each)[:80] for each in (*self._path, name) if each)
            self.secrets.append(PlainSecret(path, text.encode(errors="surrogatepass")))
        return rest

    def _parts(self, value: Any) -> Parts:
        kind = type(value)
        yield "", kind
        if kind in (list, tuple):
            yield from _unnamed(value)
        elif kind is dict:
            yield from _entries(value.items())
        elif issubclass(kind, set | frozenset):
            yield from _unnamed([self._in_order(value), getattr(value, "__dict__", None)])
        elif kind in (np.ndarray, np.memmap) or issubclass(kind, np.generic):
            yield from _array_parts(np.asarray(value))
        elif issubclass(kind, _CODE) or kind is types.CodeType:
            yield from self._code_parts(value)
        elif hasattr(kind, "_version_parts"):
            yield from _unnamed(part for entry in value._version_parts().items() for part in entry)
        else:
            yield from self._object_parts(value)

    def _in_order(self, members: Any) -> list[Any]:
        if set(map(type, members)) <= _SCALARS:
            return sorted(members, key=_encoded)

        def digest_alone(member: Any) -> bytes:
            mark = self._mark()
            digest = self.digest(member)
            self._forget_since(mark)
            return digest or b""

        return sorted(members, key=digest_alone)

    def _object_parts(self, value: Any) -> Parts:
        kind = type(value)
        if kind is property:
            yield from _unnamed([value.fget, value.fset, value.fdel])
        elif kind is functools.cached_property or kind is reducers.CACHED_FUNCTION:
            yield "", value.func if kind is functools.cached_property else value.__wrapped__
        elif issubclass(kind, enum.Enum):
            yield from _unnamed([value._name_, value._value_])
        elif issubclass(kind, np.dtype):
            yield "", repr(value)
        elif lasting := _LASTING_STATE.get(f"{kind.__module__}.{kind.__name__}"):
            yield "", lasting(value)
        else:
            yield from self._reduced_parts(value)

    def _reduced_parts(self, value: Any) -> Parts:
        reduced = _reduced(value)
        if isinstance(reduced, str):  # a global of its module
            yield from _unnamed([getattr(value, "__module__", None), reduced])
            return
        make, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        yield from _unnamed([make, arguments, list(items or ())])
        yield from _entries(entries or ())
        if type(state) is dict and all(type(name) is str for name in state):
            # The attributes of our own wrappers have no names that a user would know.
            is_ours = type(value).__module__.startswith(_PACKAGE)
            yield from (("" if is_ours else name, part) for name, part in self._variables(state.items()))
        else:
            yield "", state

    def _code_parts(self, code: Any) -> Parts:
        if isinstance(code, types.CodeType):
            yield from self._bytecode_parts(code)
        elif isinstance(code, types.FunctionType):
            yield from self._function_parts(code)
        elif isinstance(code, type):
            yield from _unnamed([code.__name__, code.__bases__])
            # pydantic puts a model's docstring in its JSON schema, and that may be a prompt.
            yield "", code.__doc__ if "__pydantic_complete__" in vars(code) else None
            yield from self._variables(sorted(vars(code).items()))
        else:
            self._note_docstring(code.__doc__)
            yield from self._variables(sorted(item for item in vars(code).items() if item[0][:2] != "__"))

    def _function_parts(self, function: types.FunctionType) -> Parts:
        code, defaults = function.__code__, function.__defaults__ or ()
        self._note_docstring(function.__doc__)
        yield "", function.__name__
        yield f"the code of {function.__name__}", code
        by_name = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
        for variables in (
            dict(by_name) | (function.__kwdefaults__ or {}),
            bytecode.closure_of(function),
            bytecode.globals_of(function),
            vars(function),
            _annotations_of(function),
            {repr(statement): module for statement, module in reducers.imports_of(function).items()},
        ):
            yield "", len(variables)
            yield from self._variables(sorted(variables.items()))

    def _bytecode_parts(self, code: types.CodeType) -> Parts:
        instructions, handlers, docstrings = bytecode.disassembly_of(code)
        for docstring in docstrings:
            self._note_docstring(docstring)
        self.reads_docstrings |= any(each.operand in ("__doc__", "getdoc") for each in instructions)
        takes_more = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        kind = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        steps = [each.operation if each.is_constant else tuple(each) for each in instructions]
        yield "", memoryview(_encoded([code.co_name, counts, parameters, takes_more, kind, steps, handlers]))
        names = bytecode.names_of_constants(instructions)
        yield from (
            (names.get(at, ""), each.operand) for at, each in enumerate(instructions) if each.is_constant
        )

    def _variables(self, variables: Parts) -> Parts:
        for name, value in variables:
            if name == "__doc__":
                self._note_docstring(value)
            elif name not in _IGNORED_NAMES and not (name == "__annotations__" and value == {}):
                yield "", name
                yield name, value

    def _note_docstring(self, text: Any) -> None:
        if isinstance(text, str):
            self.docstrings.append(_encoded(self._without_secrets("__doc__", str(text))))


def _has_identity(kind: type) -> bool:
    """The user's code may tell two of its own objects apart by ``is``. A library's count by their content alone."""
    return kind is object or (kind.__eq__ is object.__eq__ and _installed_name(kind) is None)


def _encoded(plain: Any) -> bytes:
    """Version 2 of marshal is the last that does not record which objects are shared."""
    return marshal.dumps(plain, 2)


def _unnamed(parts: Iterable[Any]) -> Parts:
    return (("", part) for part in parts)


def _entries(entries: Iterable[tuple[Any, Any]]) -> Parts:
    for key, value in entries:
        is_a_word = type(key) is str and isinstance(value, int | np.integer)  # as in a vocabulary
        yield "", memoryview(_encoded(key)) if is_a_word else key
        yield key if type(key) is str else "", value


def _is_flat_data(container: Any) -> bool:
    """Whether it holds only scalars and no secret, so that it can be hashed in one piece."""
    keys, values = (container, container.values()) if type(container) is dict else ((), container)
    kinds = set(map(type, values))
    if not kinds | set(map(type, keys)) <= _SCALARS:
        return False
    if str not in kinds:
        return True
    texts = "\n".join(each for each in (*keys, *values) if type(each) is str)
    return masked(texts) == texts and not any(is_secrets_name(key) for key in keys if type(key) is str)


def _array_parts(array: np.ndarray) -> Parts:
    yield "", (array.shape, array.dtype.names or repr(array.dtype))
    if array.dtype.names:  # Field by field, since the padding between them holds whatever was in memory.
        yield from _unnamed(array[name] for name in array.dtype.names)
    elif array.dtype.hasobject:
        yield "", array.ravel().tolist()
    elif array.nbytes:
        yield "", np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _reduced(value: Any) -> Any:
    try:
        if type(value).__module__ == "torch.storage":
            return reducers.reduce_storage(value)
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        return reduce(value) if reduce else value.__reduce_ex__(5)
    except Exception as error:
        raise _UnpicklableError from error


def _annotations_of(function: types.FunctionType) -> dict[str, Any]:
    try:
        return function.__annotations__
    except NameError:  # From 3.14 on they are worked out when asked for, and may name what is not imported.
        return {}


def _installed_name(code: Any) -> str | None:
    """What pickle calls a module, class or function that the workers import. None if its code is sent along."""
    is_module = isinstance(code, types.ModuleType)
    home = str(code.__name__ if is_module else code.__module__)
    if isinstance(code, type) and not code.__flags__ & _MADE_AT_RUN_TIME:
        return f"{home}.{code.__qualname__}"
    found: Any = sys.modules.get(home)
    if found is None or reducers.is_sent_by_value(found):
        return None
    for name in () if is_module else code.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is not code and (not is_module or type(code) is types.ModuleType):
        return None
    if is_module:
        return home
    # Our own classes may move to other modules without a new version for every model.
    return f"{_PACKAGE if home.startswith(f'{_PACKAGE}.') else home}.{code.__qualname__}"
