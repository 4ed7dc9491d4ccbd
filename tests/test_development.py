"""docs/development.md is true of the tree, and its examples work as additions to the package."""

import ast
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import zoo_spark_serving

PACKAGE = Path(zoo_spark_serving.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs" / "development.md").read_text()
PREAMBLE = "import json, numpy as np, torch, zoo_spark_serving as zs\nfrom pathlib import Path\n"


def test_the_files_that_it_names_exist():
    paths = re.findall(r"`([\w/]+\.py)`", PAGE)
    assert len(paths) > 30 and [path for path in paths if not (PACKAGE / path).exists()] == []


def test_no_folder_is_crowded():
    files = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert max(files.values()) <= 15, files.most_common(1)


def test_no_two_classes_share_a_name():
    """A codec's Answer is for one request, and keeps the name under which users' codecs import it."""
    bodies = (ast.parse(path.read_text()).body for path in PACKAGE.rglob("*.py"))
    names = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == ["Answer"]


def add_to_package(package, code, tuple_name, tuple_file):
    path, kind = re.match(r"# (\S+)\.py", code)[1], re.search(r"^class (\w+)", code, re.MULTILINE)[1]
    (package / f"{path}.py").write_text(code)
    entry, text = kind if tuple_name == "SINKS" else f"{kind}()", (package / tuple_file).read_text()
    statement = f"from zoo_spark_serving.{path.replace('/', '.')} import {kind}"
    text, count = re.subn(
        rf"^{tuple_name}: .*? = \(", rf"{statement}\n\g<0>{entry}, ", text, flags=re.MULTILINE
    )
    assert count == 1
    (package / tuple_file).write_text(text)


@pytest.mark.long
def test_each_addition_is_a_file_and_one_entry(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    tuples = re.findall(r"\| `([A-Z_]+)`[^|]* in `(\S+)` \|\n", PAGE)
    for code, (tuple_name, tuple_file) in zip(blocks[::2], tuples, strict=True):
        add_to_package(package, code, tuple_name, tuple_file)
    program = [sys.executable, "-c", PREAMBLE + "".join(blocks[1::2])]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(program, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
