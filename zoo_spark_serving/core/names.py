"""Matching the names of a row's columns or tensors to the names of a model's inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from .errors import InputError

Order = tuple[str, ...]
"""Names that rows use, in the order in which the model takes their values."""


def name_set(names: Iterable[str]) -> frozenset[str]:
    """Returns a value that is equal for the same names in any order and case."""
    return frozenset(name.casefold() for name in names)


def overlap(one: Sequence[str], other: Sequence[str]) -> bool:
    """Whether both lists have the same length, and share at least one name."""
    return len(one) == len(other) and not name_set(one).isdisjoint(name_set(other))


def same_names(given: Sequence[str], expected: Sequence[str]) -> dict[str, str]:
    """Maps each given name to its equal among the expected ones. Case is ignored where that leaves no doubt."""
    same = {name: name for name in set(given) & set(expected)}
    if len(same) == len(given):
        return same
    mine, theirs = ([name for name in names if name not in same] for names in (given, expected))
    counts = [Counter(name.casefold() for name in names) for names in (mine, theirs)]
    spelling = {name.casefold(): name for name in theirs}
    unique = (name for name in mine if all(count[name.casefold()] == 1 for count in counts))
    return same | {name: spelling[name.casefold()] for name in unique}


def are_numbered(names: Sequence[str]) -> bool:
    """Whether the names are "0", "1" and so on, which is what unnamed tensors are called."""
    return sorted(names) == sorted(map(str, range(len(names))))


def tensor_positions(given: Sequence[str], orders: Iterable[Order]) -> list[int] | None:
    """Like ``settled_positions``, but a numbered tensor belongs at the position of its number."""
    return [int(name) for name in given] if are_numbered(given) else settled_positions(given, orders)


def settled_positions(given: Sequence[str], orders: Iterable[Order]) -> list[int] | None:
    """Returns each given name's position in the first of ``orders`` that has the same names, or None if none has.

    For the names ``[b, a, c]`` and the order ``(a, b, c)``, that is ``[1, 0, 2]``. Names that repeat keep their own
    order.
    """
    if len(given) == 1 or len(set(given)) < len(given):
        return list(range(len(given)))
    for order in orders:
        if len(order) == len(given) == len(same := same_names(given, order)):
            position_of = {name: position for position, name in enumerate(order)}
            return [position_of[same[name]] for name in given]
    return None


def agree_in_order(given: Sequence[str], expected: Sequence[str]) -> bool:
    """Whether the names that both lists have stand at the same positions in them."""
    same = same_names(given, expected)
    return all(same.get(name, other) == other for name, other in zip(given, expected, strict=False))


def match_names(
    given: Sequence[str], expected: Sequence[str], required: int | None = None, orders: Iterable[Order] = ()
) -> list[str]:
    """Returns the input that each given tensor feeds. They match by name, or by order if no name matches.

    The first ``required`` of the ``expected`` inputs must be fed, which by default is all of them.
    """
    required = len(expected) if required is None else required
    same = same_names(given, expected)
    if len(same) == len(given) and set(same.values()).issuperset(expected[:required]):
        return [same[name] for name in given]
    if set(given).isdisjoint(expected) and required <= len(given) <= len(expected):
        by_order = [expected[at] for at in tensor_positions(given, orders) or range(len(given))]
        if all(same.get(name, fed) == fed for name, fed in zip(given, by_order, strict=True)):
            return by_order
    raise InputError(f"expected the inputs {list(expected)}, got {list(given)[:20]}")
