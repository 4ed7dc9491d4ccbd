"""Adding checks to an exported program, so that the graph itself says whether its answer to a batch can be trusted.

``SelfChecking`` runs the program's operators one by one, and computes a boolean beside each that ONNX Runtime might
get wrong. Exporting that module records the checks as part of the graph. So this code runs only once, on the driver,
and sees no real values.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.utils import _pytree

from . import operators
from .guarded import LARGEST_ORDINARY
from .operators import FORMULAS, POSITION_PRECONDITIONS, PRECONDITIONS, within


class SelfChecking(torch.nn.Module):
    """Returns the program's outputs as a flat tuple, followed by whether all the checks held."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.program = program.module()
        # Weights such as a mask of -inf must be found now, since their values are hidden during the export.
        self.extreme_weights = {
            node.target
            for node in self.program.graph.nodes
            if node.op == "get_attr" and _is_extreme(operator.attrgetter(node.target)(self.program))
        }

    def forward(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
        checks = _Checks()
        for tensor in inputs.values():
            checks.from_rows.add(tensor)
        for name in self.extreme_weights:
            checks.unbounded.add(operator.attrgetter(name)(self.program))
        outputs = _CheckingInterpreter(self.program, checks).run(inputs)
        return (*_pytree.tree_leaves(outputs), checks.all_held())


class _TensorSet:
    """A set of tensors that compares their storage, so that a view or an in-place result counts as its base."""

    def __init__(self) -> None:
        self._by_address: dict[int, Any] = {}

    def add(self, tensor: Any) -> None:
        self._by_address[tensor.untyped_storage()._cdata] = tensor  # Keeping it stops the address's reuse.

    def __contains__(self, tensor: Any) -> bool:
        return tensor.untyped_storage()._cdata in self._by_address


class _Checks:
    """Tracks which tensors could hold troublesome values, and collects the conditions that guard them.

    Only ordinary inputs reach the graph. So layers that keep values ordinary need no check, and can still be fused.
    """

    def __init__(self) -> None:
        self.from_rows = _TensorSet()
        """The tensors that depend on the inputs."""
        self.unbounded = _TensorSet()
        """The tensors that could hold NaN, infinity or values near it."""
        self.conditions: list[Any] = []

    def require(self, condition: Any) -> None:
        if condition is not None:
            self.conditions.append(condition.all())

    def all_held(self) -> Any:
        return functools.reduce(torch.logical_and, self.conditions, torch.ones((), dtype=torch.bool))

    def before(self, name: str, arguments: list[Any]) -> None:
        for tensor in _tensors(arguments):
            if tensor.is_floating_point():
                self.require(self._on_floats(name, tensor))
            elif tensor.dtype != torch.bool and tensor in self.from_rows:
                self.require(_on_integers(name, tensor))

    def after(self, name: str, arguments: list[Any], result: Any) -> None:
        is_from_rows = any(tensor in self.from_rows for tensor in _tensors(arguments))
        is_unbounded = self._may_be_unbounded(name, arguments)
        for tensor in _tensors(result):
            if is_from_rows:
                self.from_rows.add(tensor)
            if tensor.is_floating_point() and (is_unbounded or tensor.dtype == torch.float16):
                self.unbounded.add(tensor)

    def _on_floats(self, name: str, tensor: Any) -> Any:
        if name in operators.KEEP_NAN or tensor not in self.unbounded:
            return None
        # These checks use sums, because ONNX Runtime's maximum may drop a NaN.
        if name in operators.SELECTIONS | operators.SQUASHES:
            return ~tensor.float().sum().isnan()
        return tensor.float().abs().sum() <= LARGEST_ORDINARY

    def _may_be_unbounded(self, name: str, arguments: list[Any]) -> bool:
        tensors, numbers = _tensors(arguments), [a for a in arguments if isinstance(a, float)]
        if any(not abs(number) <= LARGEST_ORDINARY for number in numbers):
            return True
        if name in operators.KEEP_NAN | operators.SELECTIONS and any(t in self.unbounded for t in tensors):
            return True
        if name in operators.PRODUCTS:
            return sum(tensor in self.from_rows for tensor in tensors) > 1
        if name == "div":
            return not (isinstance(arguments[1], int | float) and abs(arguments[1]) > 1e-3)
        return name not in operators.STAY_ORDINARY


class _CheckingInterpreter(torch.fx.Interpreter):
    """Runs a graph operator by operator. It adds the checks for each, and uses its formula if it has one."""

    def __init__(self, module: Any, checks: _Checks) -> None:
        super().__init__(module)
        self.checks, self.extra_traceback = checks, False

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return self._nested(node.target.name(), *args)
        if not isinstance(node.target, torch._ops.OpOverload):  # arithmetic on sizes, or getitem
            return node.target(*args, **kwargs)
        name, arguments = _plain_name(node.target), _pytree.tree_leaves((args, kwargs))
        self.checks.before(name, arguments)
        self._require_preconditions(node, name, args, kwargs)
        result = _call(node.target, name, args, kwargs)
        self.checks.after(name, arguments, result)
        return result

    def _require_preconditions(self, node: Any, name: str, args: Any, kwargs: Any) -> None:
        if name in PRECONDITIONS:
            self.checks.require(PRECONDITIONS[name](*args, **kwargs))
        if name in POSITION_PRECONDITIONS and _positions_are_used(node):
            self.checks.require(POSITION_PRECONDITIONS[name](*args, **kwargs))
        if name in operators.CASTS:
            self.checks.require(_fits(args[1] if name == "copy" else args[0], node.meta["val"].dtype))
        if name == "_assert_scalar" and _depends_on_values(args[0]):
            self.checks.require(torch.scalar_tensor(args[0], dtype=torch.bool))

    def _nested(self, kind: str, *args: Any) -> Any:
        """Runs an operator that holds a graph of its own, such as a ``no_grad`` block."""
        if kind == "wrap_with_set_grad_enabled":
            return self._run_part(args[1], args[2:])
        if kind == "wrap_with_autocast":
            with torch.autocast(*args[:4]):
                return self._run_part(args[4], args[5:])
        if kind == "cond":
            return self._both_branches(*args)
        raise ValueError(f"the operators inside its {kind} cannot be checked")

    def _run_part(self, part: Any, operands: Any) -> Any:
        return _CheckingInterpreter(part, self.checks).run(*operands)

    def _both_branches(self, test: Any, if_true: Any, if_false: Any, operands: Any) -> list[Any]:
        """Runs both branches of a ``torch.cond``. Only the checks of the branch that is taken count."""
        test = test.bool().all() if torch.is_tensor(test) else torch.scalar_tensor(test, dtype=torch.bool)
        conditions, branches = self.checks.conditions, []
        for part, is_skipped in (if_true, ~test), (if_false, test):
            start = len(conditions)
            branches.append(self._run_part(part, operands))
            conditions[start:] = [condition | is_skipped for condition in conditions[start:]]
        if any(one.shape != other.shape for one, other in zip(*branches, strict=True)):
            raise ValueError("the branches of its torch.cond give different shapes")
        results = [torch.where(test, *pair) for pair in zip(*branches, strict=True)]
        self.checks.after("where", _pytree.tree_leaves([test, branches]), results)
        return results


def _plain_name(target: Any) -> str:
    """One name for an operator's overloads, synonyms and in-place form."""
    name = target.overloadpacket.__name__.removeprefix("special_")
    name = name if name.endswith("__") else name.removesuffix("_")
    return operators.SYNONYMS.get(name, name)


def _call(target: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name not in FORMULAS or "out" in kwargs:
        return target(*args, **kwargs)
    result = FORMULAS[name](*args, **kwargs)
    return args[0].copy_(result) if target._schema.is_mutable else result


def _on_integers(name: str, tensor: Any) -> Any:
    if name in operators.EXACT_ON_INTEGERS:
        return None
    return within(tensor.long(), -(2**31) if name in operators.TAKE_NEGATIVE_INTEGERS else 0, 2**31)


def _fits(source: Any, dtype: torch.dtype) -> Any:
    """Returns the condition that the floats in ``source`` fit an integer ``dtype``, or None for any other cast.

    Casting a float to an integer type that cannot hold it is undefined, and each engine gives its own result.
    """
    if not source.is_floating_point() or dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return None
    return within(source, float(torch.iinfo(dtype).min), float(torch.iinfo(dtype).max + 1))


def _positions_are_used(node: Any) -> bool:
    return any(user.target is not operator.getitem or (user.args[1] and user.users) for user in node.users)


def _depends_on_values(condition: Any) -> bool:
    """Whether an assertion tests a tensor's value. Assertions about shapes are tested before the graph runs."""
    return isinstance(condition, torch.SymBool) and not condition.node.has_hint()


def _is_extreme(weight: Any) -> bool:
    is_float = torch.is_tensor(weight) and weight.is_floating_point() and weight.numel()
    return bool(is_float) and not all(
        abs(float(end)) <= LARGEST_ORDINARY for end in weight.detach().aminmax()
    )


def _tensors(values: Any) -> list[Any]:
    return [leaf for leaf in _pytree.tree_leaves(values) if torch.is_tensor(leaf)]
