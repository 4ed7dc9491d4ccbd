"""What an export assumed of its inputs' shapes. torch would check that, but an ONNX graph drops it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sympy
from torch.utils._sympy.printers import PythonPrinter

from ...models.kinds.torch.programs import input_sizes, size_tests


def shape_conditions(program: Any) -> list[str]:
    """Python expressions over ``shapes``, the shapes of the program's inputs in their order."""
    sizes = {
        sympy.Symbol(f"shapes[{position}][{axis}]"): size
        for position, shape in enumerate(input_sizes(program))
        for axis, size in enumerate(shape)
    }
    conditions = [f"{term} == {size}" for term, size in sizes.items() if isinstance(size, int)]
    free = {term: size.node for term, size in sizes.items() if not isinstance(size, int)}
    if not free:
        return conditions
    environment = next(iter(free.values())).shape_env
    terms = {node.expr: term for term, node in free.items() if node.expr.is_symbol}
    for term, node in free.items():
        conditions += _of_axis(term, node, terms, environment)
    return conditions + [_code(test, terms) for test in size_tests(environment)]


def declared_conditions(program: Any, positions: list[int]) -> list[str]:
    """What a user's program checks as it is called, which exporting it again can skip.

    ``positions`` has the place in ``shapes`` of each of its inputs.
    """
    sizes = {
        sympy.Symbol(f"shapes[{position}][{axis}]"): size.node.expr
        for position, shape in zip(positions, input_sizes(program), strict=True)
        for axis, size in enumerate(shape)
        if not isinstance(size, int)
    }
    terms = {size: term for term, size in sizes.items() if size.is_symbol}
    conditions = []
    for term, size in sizes.items():
        if size.free_symbols <= set(terms):
            conditions.append(f"{term} == {_code(size, terms)}")
        if bounds := program.range_constraints.get(size):
            lowest = int(bounds.lower) if bounds.lower > 2 else 1  # torch lets 1 pass for 2
            conditions.append(f"{lowest} <= {term} <= {int(min(bounds.upper, 2**62))}")
    return conditions


def _of_axis(term: Any, node: Any, terms: dict[Any, Any], environment: Any) -> Iterator[str]:
    if not node.expr.free_symbols <= set(terms):  # such as 2 * n, where no axis is n
        yield f"{term} == {int(node.hint)}"
        return
    yield f"{term} == {_code(node.expr, terms)}"
    bounds = environment.bound_sympy(node.expr)
    yield f"{int(max(bounds.lower, 1))} <= {term} <= {int(min(bounds.upper, 2**62))}"


def _code(expression: Any, terms: dict[Any, Any]) -> str:
    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return str(terms.get(symbol, symbol))  # an unknown name fails the condition

    return Printer().doprint(expression)
