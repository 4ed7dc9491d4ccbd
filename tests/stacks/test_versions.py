"""setup.cfg, the docs and the stacks' files agree."""

import configparser
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
STACKS = {
    path.stem: {each.name: each for each in map(Requirement, re.findall(r"^\w.*", path.read_text(), re.M))}
    for path in Path(__file__).parent.glob("databricks-*.txt")
}


def required():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    return {
        each.name: each for each in map(Requirement, setup["options"]["install_requires"].strip().split("\n"))
    }


def version_in(requirement, operator):
    (bound,) = (each.version for each in requirement.specifier if each.operator == operator)
    return Version(bound.removesuffix(".*"))


def test_the_lower_bounds_are_the_oldest_stacks_versions():
    oldest = STACKS["databricks-16.4"]
    for name in required().keys() & oldest.keys():
        bound, tested = version_in(required()[name], ">="), version_in(oldest[name], "==")
        assert bound <= tested and (bound.major, bound.minor) == (tested.major, tested.minor), name


@pytest.mark.parametrize("stack", sorted(STACKS))
def test_the_databricks_recipe_adds_just_what_the_runtime_lacks(stack):
    (added,) = re.findall(r"^%pip install (?!-)(.*)", (ROOT / "docs/install.md").read_text(), re.M)
    assert set(added.split()) == required().keys() - STACKS[stack].keys()


def test_a_stacks_environment_has_its_versions():
    if (pins := STACKS.get(Path(sys.prefix).name.removeprefix(".venv-"))) is None:
        pytest.skip("this is the newest stack; see make test-stack")
    assert [name for name, pin in pins.items() if metadata.version(name) not in pin.specifier] == []
