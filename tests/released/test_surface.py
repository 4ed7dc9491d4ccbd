"""A program written against a release keeps working: nothing public is removed, renamed or reordered."""

import pytest

from tests.released import surface

CHANGED_ON_PURPOSE = {
    "guard_formulas=False": "guard_formulas=True",
    "combine='mean'": "combine=None",
    "engine='torch'": "engine=None",
    "truncate=True": "truncate=None",
}
"""CHANGELOG.md has the upgrade step for each."""


def accepts_the_same_calls(old, new):
    """Old parameters keep their place and default, and new ones are optional."""
    if old is None:
        return True
    if new is None:
        return False
    # A parameter that was required may have gained a default.
    new = [name if (name := parameter.partition("=")[0]) in old else parameter for parameter in new]
    by_position = old[: old.index("*")] if "*" in old else old
    added = [parameter for parameter in new if parameter not in old]
    is_optional = all("=" in parameter or parameter.startswith("*") for parameter in added)
    return new[: len(by_position)] == by_position and set(old) - {"*"} <= set(new) and is_optional


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        (["a", "b=1", "d=0", "*", "e=0", "c=2"], True),
        (["a=0", "b=1", "*", "c=2"], True),
        (["a", "b=2", "*", "c=2"], False),
        (["a", "d=0", "b=1", "*", "c=2"], False),
        (["a", "*", "b=1", "c=2"], False),
        (["a", "b=1", "*", "c=2", "d"], False),
        (["a", "b=1"], False),
    ],
)
def test_the_check_tells_an_addition_from_a_break(new, is_kept):
    assert accepts_the_same_calls(["a", "b=1", "*", "c=2"], new) is is_kept


def test_calls(release):
    now = surface.calls()
    broken = {
        name: (old, now.get(name, "gone"))
        for name, old in release.read("calls").items()
        if name not in now
        or not accepts_the_same_calls(old and [CHANGED_ON_PURPOSE.get(each, each) for each in old], now[name])
    }
    assert not broken


def test_flags(release):
    now = surface.flags()
    for command, flags in release.read("flags").items():
        for flag, choices in flags.items():
            assert set(choices) <= set(now[command][flag] or choices), (command, flag)
