"""The user's own Python code: which modules are theirs, what a function refers to, and how to pickle it by value.

cloudpickle pickles a function or class from a module by name, and a worker may not have that module. The pickler in
``__init__.py`` uses this file to send such code along, and ``content.py`` uses it to hash the code.

Stored pickles call ``empty_module``, ``cached``, ``importing_function``, ``fill_function``, ``untyped_storage`` and
``typed_storage`` by name.
"""

from __future__ import annotations

import bisect
import builtins
import contextlib
import dis
import functools
import importlib.util
import re
import site
import sys
import sysconfig
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from ...core.secret import Secret, is_variable_name

CACHED_FUNCTION: Any = type(functools.cache(int))
"""The type of a function that is wrapped in ``functools.cache`` or ``lru_cache``."""

Import = tuple[str, int, tuple[str, ...]]
"""An import statement: its module, its number of leading dots, and the names that it takes from it."""


# These instructions come and go with the layout of the source. Python keeps a NOP only to record a line number, and
# whether a call needs PUSH_NULL depends on the imports in the same notebook cell.
_WITHOUT_EFFECT = {"NOP", "EXTENDED_ARG", "CACHE", "RESUME", "NOT_TAKEN", "PUSH_NULL"}
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SMALL_INT": "LOAD_CONST"}
_ON_A_LOCAL = re.compile(r"((LOAD|STORE)_FAST(_BORROW|_CHECK)?_?)+")
_NAMES_AND_JUMPS = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasjrel, *dis.hasjabs}
_ON_A_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL"}
_PUSHES_ONE = {"LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"}
_TAKES_KEYS = {"BUILD_CONST_KEY_MAP", "CALL_FUNCTION_KW", "CALL_KW"}
_NOTES_OF_A_CLASS = ("__doc__", "__firstlineno__", "__qualname__")
"""The body of a class stores these names. Their values say nothing about what the class does."""


def is_users_own(module: types.ModuleType | None) -> bool:
    """Whether the module comes from a file that is not installed, and so may exist only on the driver."""
    return module is not None and _is_own_file(module.__name__, vars(module).get("__file__"))


def is_sent_by_value(module: types.ModuleType) -> bool:
    """Whether the module's code goes into a pickle. The user can also ask cloudpickle for that, for any package."""
    asked = (f"{name}." for name in cloudpickle.list_registry_pickle_by_value())
    return (
        module.__name__ == "__main__"
        or is_users_own(module)
        or f"{module.__name__}.".startswith(tuple(asked))
    )


@functools.cache
def _is_own_file(name: str, file: str | None) -> bool:
    if not file or not file.endswith(".py") or name.partition(".")[0] in ("zoo_spark_serving", "pyspark"):
        return False
    path = Path(file).resolve()
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    in_packages = {"site-packages", "dist-packages"} & set(path.parts)
    is_installed = in_packages or any(path.is_relative_to(Path(p).resolve()) for p in installed)
    return path.exists() and not is_installed


def _would_be_own(name: str) -> bool:
    """Like ``is_users_own``, for a module that may not have been imported yet."""
    if name in sys.modules:
        return is_users_own(sys.modules[name])
    spec = importlib.util.find_spec(name)
    return spec is not None and _is_own_file(name, spec.origin)


class Instruction(NamedTuple):
    operation: str
    operand: Any
    """It is a constant, a name or a number. For a jump it is the position of the target among the instructions."""

    @property
    def is_constant(self) -> bool:
        return self.operation in ("LOAD_CONST", "RETURN_CONST")


class Disassembly(NamedTuple):
    instructions: list[Instruction]
    handlers: list[tuple[int, ...]]
    """For each ``try``, the instructions that it covers and the position of its handler."""
    docstrings: list[str]


@functools.lru_cache(maxsize=4096)
def disassembly_of(code: types.CodeType) -> Disassembly:
    """Returns the bytecode without what depends on where it was written, such as line numbers and docstrings."""
    found: list[tuple[dis.Instruction, Instruction]] = []
    for step in dis.get_instructions(code):
        is_note = step.opname == "STORE_NAME" and step.argval in _NOTES_OF_A_CLASS
        if is_note and found and found[-1][1].operation == "LOAD_CONST":
            found.pop()
        elif step.opname not in _WITHOUT_EFFECT:
            found += [(step, each) for each in _instructions_for(step, code)]
    position = functools.partial(bisect.bisect_left, [step.offset for step, _ in found])
    instructions = [
        each._replace(operand=position(each.operand)) if step.opcode in (*dis.hasjrel, *dis.hasjabs) else each
        for step, each in found
    ]
    handlers = [
        (position(entry.start), position(entry.end), position(entry.target), entry.depth, entry.lasti)
        for entry in getattr(dis.Bytecode(code), "exception_entries", ())
    ]
    used = {id(each.operand) for each in instructions}
    docstrings = [each for each in code.co_consts if isinstance(each, str) and id(each) not in used]
    return Disassembly(instructions, [each for each in handlers if each[0] < each[1]], docstrings)


def _instructions_for(step: dis.Instruction, code: types.CodeType) -> list[Instruction]:
    if _ON_A_LOCAL.fullmatch(step.opname):  # Python 3.13 fuses two of these if they are on one line.
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]
        return list(map(Instruction, re.findall(r"(?:LOAD|STORE)_FAST", step.opname), names))
    if step.opcode in dis.hasconst:
        return [Instruction(step.opname, code.co_consts[step.arg or 0])]
    operand = step.argval if step.opcode in _NAMES_AND_JUMPS else step.arg
    return [Instruction(_SYNONYMS.get(step.opname, step.opname), operand)]


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Returns the globals that the function's code names."""
    names = {each.operand for each in _instructions_in(function) if each.operation in _ON_A_GLOBAL}
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {}
    for name, cell in cells:
        with contextlib.suppress(ValueError):  # The cell is empty.
            closure[name] = cell.cell_contents
    return closure


def names_of_constants(instructions: list[Instruction]) -> dict[int, str]:
    """Returns the variable, keyword or dict key that each constant is given to, by the constant's position.

    This is how a password is recognised in ``connect(password="...")``. Only the simplest forms are found.
    """
    names = {}
    for at, (operation, operand) in enumerate(instructions[:-1]):
        after = instructions[at + 1]
        if isinstance(operand, tuple) and (operation == "KW_NAMES" or after.operation in _TAKES_KEYS):
            for position, key in zip(range(at - 1, -1, -1), reversed(operand), strict=False):
                if instructions[position].operation not in _PUSHES_ONE:
                    break
                names[position] = str(key)
        elif operation == "LOAD_CONST" and after.operation.startswith("STORE_"):
            names[at] = str(after.operand)
        elif operation == after.operation == "LOAD_CONST" and isinstance(operand, str):
            names[at + 1] = operand
    return names


def secrets_made_in(function: types.FunctionType) -> list[str]:
    """Returns the names in calls such as ``zs.Secret("API_KEY")`` in the body. No pickle holds those Secrets."""
    package = __name__.partition(".")[0]
    words = {name for code in with_nested(function.__code__) for name in (*code.co_names, *code.co_freevars)}
    if "Secret" not in words:
        return []
    known = globals_of(function) | closure_of(function)
    is_module = (isinstance(each, types.ModuleType) and each.__name__ == package for each in known.values())
    if not (package in words or known.get("Secret") is Secret or any(is_module)):
        return []
    steps = list(_instructions_in(function))
    arguments = [
        after.operand if after.operation == "LOAD_CONST" else known.get(after.operand)
        for step, after, last in zip(steps, steps[1:], steps[2:], strict=False)
        if step.operand == "Secret" and after.operation in _PUSHES_ONE and "CALL" in last.operation
    ]
    return [str(name) for name in arguments if is_variable_name(name)]


def _instructions_in(function: types.FunctionType) -> Iterator[Instruction]:
    return (each for code in with_nested(function.__code__) for each in disassembly_of(code).instructions)


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields the code, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


def looks_up_globals(function: types.FunctionType) -> bool:
    """Whether the function calls ``globals()``. A pickle has only the globals that the code names outright."""
    return Instruction("LOAD_GLOBAL", "globals") in _instructions_in(function)


def reaches_live_code(function: types.FunctionType, may_import: Collection[str]) -> bool:
    """Whether an unpickled copy of the function would import a module of the user's that was not pickled with it."""
    carried = imports_of(function, may_import)
    return any(
        (statement not in carried or code is not function.__code__) and _would_be_own(full.partition(".")[0])
        for code in with_nested(function.__code__)
        for statement, full in _imports_in(code, function.__globals__)
    )


def imports_of(function: Any, may_import: Collection[str] = ()) -> dict[Import, types.ModuleType]:
    """Returns the user's modules that the function imports when it runs.

    Importing runs code, so this takes only the modules that are imported already, or are named in ``may_import``.
    """
    modules = {}
    for (name, level, names), full in _imports_in(function.__code__, function.__globals__):
        if full.partition(".")[0] in may_import or is_users_own(sys.modules.get(full)):
            # The function will raise these errors itself, if it gets to the statement.
            with contextlib.suppress(ImportError, AttributeError):
                module = __import__(name, function.__globals__, None, names, level)
                modules[name, level, names] = _with_only(module, names) if names else module
    # A function that was itself unpickled has brought its modules with it.
    importer = function.__builtins__.get("__import__")
    return modules | (dict(importer) if isinstance(importer, _Importer) else {})


def _imports_in(code: types.CodeType, scope: dict[str, Any]) -> Iterator[tuple[Import, str]]:
    """Yields each import statement, with its module's full name."""
    steps = disassembly_of(code).instructions
    for (_, dots), (_, names), (operation, module) in zip(steps, steps[1:], steps[2:], strict=False):
        if operation == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                full = importlib.util.resolve_name("." * dots + module, scope.get("__package__"))
                yield (module, dots, names or ()), full


def _with_only(module: types.ModuleType, names: tuple[str, ...]) -> types.ModuleType:
    """Returns a module with only these names, since the rest may hold something that cannot be pickled."""
    part = types.ModuleType(module.__name__)
    vars(part).update({name: getattr(module, name) for name in names}, __file__=module.__file__)
    return part


class _Importer(dict[Import, types.ModuleType]):
    """The ``__import__`` of an unpickled function. It first looks among the modules that were pickled with it."""

    def __call__(self, name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
        return self.get((name, level, names or ())) or builtins.__import__(name, scope, None, names, level)


def with_inner_imports(function: Any, reduced: Any, may_import: Collection[str]) -> Any:
    """Adds to cloudpickle's ``reduced`` function the user's modules that the function imports when it runs."""
    modules = imports_of(function, may_import)
    if not modules:
        return reduced
    _, arguments, state, _, _, set_state = reduced
    return importing_function, arguments, (set_state, state, dict(modules)), None, None, fill_function


def importing_function(code: Any, scope: dict[str, Any], *others: Any) -> types.FunctionType:
    # A function keeps the builtins that it was made with, so the importer must be in place before it is made.
    scope["__builtins__"] = {**vars(builtins), "__import__": _Importer()}
    return types.FunctionType(code, scope, *others)


def fill_function(function: Any, parts: tuple[Any, Any, Any]) -> None:
    set_state, state, modules = parts
    set_state(function, state)
    function.__builtins__["__import__"].update(modules)


def reduce_module(module: types.ModuleType) -> Any:
    """Tells pickle to make the module empty and fill it afterwards, so that modules may refer to each other."""
    left_out = ("__builtins__", "__loader__", "__spec__")
    return empty_module, (module.__name__,), {k: v for k, v in vars(module).items() if k not in left_out}


def empty_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def cached(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def reduce_storage(storage: Any) -> Any:
    """Pickles torch's weights as a NumPy array. torch's own way copies them, and writes their memory address."""
    import torch

    if isinstance(storage, torch.UntypedStorage):
        data = torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy()
        return untyped_storage, (data,)
    return typed_storage, (storage._untyped_storage, storage.dtype)


def untyped_storage(data: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(data).untyped_storage()


def typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The class is deprecated, but torch still rebuilds tensors from it.
        return torch.TypedStorage(wrap_storage=untyped, dtype=dtype)
