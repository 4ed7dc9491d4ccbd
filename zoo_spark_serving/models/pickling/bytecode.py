"""What a function's code does, without what depends on how and where it was written."""

from __future__ import annotations

import bisect
import contextlib
import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.secret import Secret, is_variable_name
from .reducers import with_nested

# Python keeps a NOP for a line's number. Whether a call needs PUSH_NULL depends on the imports in the same cell.
_WITHOUT_EFFECT = {"NOP", "EXTENDED_ARG", "CACHE", "RESUME", "NOT_TAKEN", "PUSH_NULL"}
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SMALL_INT": "LOAD_CONST"}
_ON_A_LOCAL = re.compile(r"((LOAD|STORE)_FAST(_BORROW|_CHECK)?_?)+")
_NAMES_AND_JUMPS = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasjrel, *dis.hasjabs}
_ON_A_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL"}
_PUSHES_ONE = {"LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"}
_TAKES_KEYS = {"BUILD_CONST_KEY_MAP", "CALL_FUNCTION_KW", "CALL_KW"}
_NOTES_OF_A_CLASS = ("__doc__", "__firstlineno__", "__qualname__")


class Instruction(NamedTuple):
    operation: str
    operand: Any
    """A constant itself, a name, a number, or for a jump the position of its target."""

    @property
    def is_constant(self) -> bool:
        return self.operation in ("LOAD_CONST", "RETURN_CONST")


class Disassembly(NamedTuple):
    instructions: list[Instruction]
    handlers: list[tuple[int, ...]]
    """Which instructions each ``try`` covers, and where it goes on."""
    docstrings: list[str]


@functools.lru_cache(maxsize=4096)
def disassembly_of(code: types.CodeType) -> Disassembly:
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
    if _ON_A_LOCAL.fullmatch(step.opname):  # From 3.13 on, two of these on one line become one instruction.
        names = step.argval if isinstance(step.argval, tuple) else [step.argval]
        return list(map(Instruction, re.findall(r"(?:LOAD|STORE)_FAST", step.opname), names))
    if step.opcode in dis.hasconst:
        return [Instruction(step.opname, code.co_consts[step.arg or 0])]
    operand = step.argval if step.opcode in _NAMES_AND_JUMPS else step.arg
    return [Instruction(_SYNONYMS.get(step.opname, step.opname), operand)]


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Those that its code names."""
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
    """By position: the variable, keyword or key that a constant is given to, where the code shows it plainly."""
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
    """The variables in calls such as ``zs.Secret("API_KEY")`` in its own body, where no pickle meets a Secret."""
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
