"""The digest behind ``model_version``. It covers all that a pickle would hold, except what cannot change an answer.

Hashing a pickle's own bytes would not do. They hold line numbers, file names and docstrings, list a set in another
order in each process, and show which equal strings are one object. So this file walks through a value as pickle
does, and hashes what it finds. It leaves out what is plainly a secret, and notes where that was.

A class of ours can say which of its parts count, with a method ``_version_parts``. Any change to what is hashed
here gives models new versions, and makes every keyed job score all its rows again.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import logging
import marshal
import pickle
import re
import sys
import types
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from ...core.secret import is_secrets_name, masked
from . import own_code

UNPICKLABLE = "unpicklable"
"""The version of a model that cannot be pickled, and so runs only in this process."""

Parts = Iterable[tuple[str, Any]]
"""The parts of a value, each with the name that it is kept under, or "". A name only helps to find secrets."""

_PACKAGE = __name__.partition(".")[0]
_DIGEST = re.compile(r"(?!\d{12})[0-9a-f]{12}")
_SCALARS = {type(None), bool, int, float, complex, str}
_CODE = (types.FunctionType, type, types.ModuleType)
_MADE_AT_RUN_TIME = 1 << 9
"""CPython's flag for a heap type. A class without it is compiled into Python or an extension."""
_MANY = 64
"""A list, tuple or dict with more entries than this is hashed in one piece if it holds only scalars, for speed."""
_LONGEST_KEY = 4096
"""A ``bytes`` value that is longer than this is not searched for secrets."""
_IGNORED_NAMES = {
    # These say where the code was written.
    "__module__", "__name__", "__qualname__", "__firstlineno__", "__classdict__",
    # Python and pydantic work these out from the rest, some of them on first use.
    "__dict__", "__weakref__", "__slotnames__", "__static_attributes__", "__annotations_cache__", "_abc_impl",
    "_value2member_map_", "__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__",
    "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__signature__",
    # scikit-learn's text vectorisers keep a memory address here.
    "_stop_words_id",
}  # fmt: skip


def _without_counters(tree: Any) -> Any:
    """Returns the state of a scikit-learn neighbour tree, without the four numbers in which it counts its queries."""
    state = tree.__getstate__()
    return state[:7] + state[11:]


_LASTING_STATE = {
    "sklearn.neighbors._kd_tree.KDTree": _without_counters,
    "sklearn.neighbors._ball_tree.BallTree": _without_counters,
    "xgboost.core.Booster": lambda booster: booster.save_raw("ubj"),  # This leaves out the training settings.
}
"""The pickles of these classes hold state that cannot change an answer. Each function returns the state to hash."""


@dataclass(frozen=True)
class PlainSecret:
    """A key or password that was found written out inside a value."""

    path: tuple[str, ...]
    """The names of the variables, attributes and keys that lead to it."""
    holder: bytes
    """The whole text in which the secret was found."""

    def __repr__(self) -> str:
        return repr(".".join(self.path))


def short_digest(hexdigest: str) -> str:
    """Picks twelve characters that are not all digits, so that a name such as 202601311200 is never a digest."""
    return match[0] if (match := _DIGEST.search(hexdigest)) else "a" + hexdigest[:11]


def is_digest(version: str | None) -> bool:
    return bool(_DIGEST.fullmatch(version or ""))


def amended(version: str, change: str) -> str:
    """Returns the version of a model after a change, whose digest is ``change``. A named version stays in front."""
    both = short_digest(hashlib.sha256(f"{version} {change}".encode()).hexdigest())
    return both if is_digest(version) else f"{version}+{both}"


def content_digest(value: Any) -> str:
    """Returns the digest of a value, which must be one that can be pickled."""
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
    """One pass through a value. The digest of each part is a hash of the digests of its own parts."""

    def __init__(self) -> None:
        self.secrets: list[PlainSecret] = []
        self.docstrings: list[bytes] = []
        self.reads_docstrings = False
        self._path: list[str] = []
        self._seen: dict[int, tuple[bytes, Any]] = {}
        """By id, the digest to use when a value is met again. The value is kept so that its id is not reused."""
        self._objects = 0
        """The number of objects met so far whose identity counts. One that is met again is hashed as its number."""

    def digest(self, value: Any) -> bytes | None:
        """Returns the value's digest, or None if the value cannot be pickled.

        The walk keeps its own stack, so that Python's recursion limit does not apply.
        """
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
                # Code may refer to something like a lock, if its module is sent by name. Only the type counts then.
                if digest is None and isinstance(value, _CODE):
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
        """Undoes the notes taken since ``_mark`` was called, so that they do not affect later digests."""
        seen, self._objects, docstrings = mark
        del self.docstrings[docstrings:]
        while len(self._seen) > seen:
            self._seen.popitem()

    def _leaf(self, name: str, value: Any) -> bytes | None:
        """Returns the bytes to hash for a value that has no parts to visit, and None for any other."""
        kind = type(value)
        if kind is str:
            return _encoded(self._without_secrets(name, value))
        if kind in _SCALARS:
            return _encoded(value)
        if kind is bytes and len(value) <= _LONGEST_KEY:
            # Latin-1 maps each byte to one character, so that bytes of any kind can be searched for secrets.
            return b"bytes " + _encoded(self._without_secrets(name, value.decode("latin-1")))
        if kind in (bytes, bytearray, memoryview, pickle.PickleBuffer):
            view = memoryview(value)
            return b"buffer " + xxh3_128_digest(view if view.c_contiguous else view.tobytes())
        if kind in (list, tuple, dict) and len(value) > _MANY and _is_flat_data(value):
            return _encoded(value)
        # A logger is named after its module, and a TypeVar gets a random id. Neither changes an answer.
        if issubclass(kind, (logging.Logger, TypeVar)):
            return b"logger or type variable"
        if issubclass(kind, (*_CODE, own_code.CACHED_FUNCTION)) and (known_as := _installed_name(value)):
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
        """Sorts a set's members in a way that is the same in every process."""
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
        elif kind is functools.cached_property or kind is own_code.CACHED_FUNCTION:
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
        if isinstance(reduced, str):  # pickle stores this object as a name in its module.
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
            own_code.closure_of(function),
            own_code.globals_of(function),
            vars(function),
            _annotations_of(function),
            {repr(statement): module for statement, module in own_code.imports_of(function).items()},
        ):
            yield "", len(variables)
            yield from self._variables(sorted(variables.items()))

    def _bytecode_parts(self, code: types.CodeType) -> Parts:
        instructions, handlers, docstrings = own_code.disassembly_of(code)
        for docstring in docstrings:
            self._note_docstring(docstring)
        self.reads_docstrings |= any(each.operand in ("__doc__", "getdoc") for each in instructions)
        takes_more = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        kind = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        steps = [each.operation if each.is_constant else tuple(each) for each in instructions]
        yield "", memoryview(_encoded([code.co_name, counts, parameters, takes_more, kind, steps, handlers]))
        names = own_code.names_of_constants(instructions)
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
    """Whether the digest must tell one shared object of this type from two objects with the same content.

    The user's code may tell two of its own objects apart with ``is``. A library's objects count by content alone.
    """
    return kind is object or (kind.__eq__ is object.__eq__ and _installed_name(kind) is None)


def _encoded(plain: Any) -> bytes:
    """Returns plain data as bytes. Version 2 of marshal is the last that does not record which objects are shared."""
    return marshal.dumps(plain, 2)


def _unnamed(parts: Iterable[Any]) -> Parts:
    return (("", part) for part in parts)


def _entries(entries: Iterable[tuple[Any, Any]]) -> Parts:
    for key, value in entries:
        # A word in a vocabulary may look like a secret, and must still count. As a buffer it is not searched.
        is_a_word = type(key) is str and isinstance(value, int | np.integer)
        yield "", memoryview(_encoded(key)) if is_a_word else key
        yield key if type(key) is str else "", value


def _is_flat_data(container: Any) -> bool:
    """Whether a container holds only scalars and no secret, so that it can be hashed in one piece."""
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
    if array.dtype.names:  # The fields are hashed one by one, since the padding between them is random.
        yield from _unnamed(array[name] for name in array.dtype.names)
    elif array.dtype.hasobject:
        yield "", array.ravel().tolist()
    elif array.nbytes:
        yield "", np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _reduced(value: Any) -> Any:
    try:
        if type(value).__module__ == "torch.storage":
            return own_code.reduce_storage(value)
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        return reduce(value) if reduce else value.__reduce_ex__(5)
    except Exception as error:  # An object's own ``__reduce__`` can raise anything.
        raise _UnpicklableError from error


def _annotations_of(function: types.FunctionType) -> dict[str, Any]:
    try:
        return function.__annotations__
    except NameError:  # From Python 3.14 they are evaluated here, and may name what is not imported.
        return {}


def _installed_name(code: Any) -> str | None:
    """Returns the name of a module, class or function that workers import, or None if its code is sent along."""
    is_module = isinstance(code, types.ModuleType)
    home = str(code.__name__ if is_module else code.__module__)
    if isinstance(code, type) and not code.__flags__ & _MADE_AT_RUN_TIME:
        return f"{home}.{code.__qualname__}"
    found: Any = sys.modules.get(home)
    if found is None or own_code.is_sent_by_value(found):
        return None
    for name in () if is_module else code.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is not code and (not is_module or type(code) is types.ModuleType):
        return None
    if is_module:
        return home
    # Our own module names are left out, so that moving a class does not change the version of every model.
    return f"{_PACKAGE if home.startswith(f'{_PACKAGE}.') else home}.{code.__qualname__}"
