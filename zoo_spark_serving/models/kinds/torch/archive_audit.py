"""Finds what in a torch archive would run as code, before torch opens it.

``torch.export.load`` unpickles tensor subclasses and sample inputs without restriction, loads compiled
libraries, evaluates size expressions and guards as Python, imports the modules that pytree types name, and
pastes names into generated source. An archive passes only if it needs none of that beyond arithmetic.
"""

from __future__ import annotations

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

# The files that an archive may hold: raw data, JSON whose strings are checked, and pickles of only tensors.
_PLAIN_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|version|\.data/\w+|extra(_files)?/.*"
    r"|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_JSON_MEMBER = re.compile(
    r"models/\w+\.json|data/(weights|constants)/\w+_config\.json|serialized_exported_program\.json"
)
_TENSOR_PICKLE = re.compile(r"data/(sample_inputs|weights|constants)/\w+\.pt|serialized_\w+\.pt")

# The operators that a graph may call, and the names that torch may paste into source code.
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|higher_order|torchvision|quantized_decomposed)\.(?!from_file|save)\w+(\.\w+)?"
    r"|torch\.(sym_\w+|_sym_\w+)|math\.[a-z]\w*"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|[lg][te]|and_|or_|[lr]shift)"
)
_NAME = re.compile(r"[\w .:/+-]*")
_NAME_KEY = re.compile(r".*(name|names|fqn)")

# What an expression over sizes may consist of. Names with a capital are SymPy's, such as Symbol and Max.
_CALLS = re.compile(r"[A-Z]\w*|max|min|abs|int|float|round|floor|ceiling")
_ATTRIBUTES = {
    "size", "stride", "storage_offset", "floor", "ceil", "trunc", "sym_float", "sym_max", "sym_min",
}  # fmt: skip
_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Subscript, ast.Tuple),
    *(ast.keyword, ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load),
)

# The types that may hold inputs and outputs. torch would import the module of any other.
_CONTAINERS = {None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict"}
_SCRIPT_FILE_ACCESS = re.compile(rb"\.[\s\\]*(save|from_file)\b")


def members(archive: zipfile.ZipFile) -> list[tuple[str, zipfile.ZipInfo]]:
    """Each file with its name. Newer archives put all files in one top folder, which is left out of the name."""
    files = [entry for entry in archive.infolist() if not entry.is_dir()]
    nested = all("/" in entry.filename for entry in files)
    return [(entry.filename.partition("/")[2] if nested else entry.filename, entry) for entry in files]


def code_in_exported(archive: zipfile.ZipFile) -> str | None:
    """Describes the first thing in a ``torch.export`` archive that could run as code. None if it is all plain."""
    for name, entry in members(archive):
        if _JSON_MEMBER.fullmatch(name):
            finding = next(_findings("", json.loads(archive.read(entry))), None)
        elif _TENSOR_PICKLE.fullmatch(name):
            finding = None if _holds_only_tensors(archive.read(entry)) else f"pickled objects ({name})"
        else:
            finding = None if _PLAIN_MEMBER.fullmatch(name) else f"code or pickled objects ({name})"
        if finding:
            return finding
    return None


def code_in_script(archive: zipfile.ZipFile) -> str | None:
    """Describes the first call in a TorchScript archive that opens files. None if there is no such call.

    TorchScript runs in its own interpreter, where only two operators can reach files.
    """
    for name, entry in members(archive):
        if name.lower().endswith(".py") and (found := _SCRIPT_FILE_ACCESS.search(archive.read(entry))):
            return f"a call to {found[1].decode()}, which opens files"
    return None


def _holds_only_tensors(content: bytes) -> bool:
    import torch

    try:
        loaded = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True) if content else ()
    except Exception:  # Whatever the restricted loader cannot read counts as code.
        return False
    leaves = torch.utils._pytree.tree_flatten_with_path(loaded)[0]
    texts = [getattr(step, "key", "") for path, _ in leaves for step in path] + [leaf for _, leaf in leaves]
    return all(_NAME.fullmatch(text) for text in texts if isinstance(text, str))


def _findings(key: str, value: Any) -> Iterator[str]:
    """Walks a JSON value that was found under ``key``, and describes each part that could run as code."""
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            if not _NAME.fullmatch(inner_key) and key != "range_constraints":
                yield f"the name {inner_key!r}"
            yield from _findings(inner_key, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _findings(key, item)
    elif key == "use_pickle" and value:
        yield "pickled weights"
    elif isinstance(value, str) and not _is_harmless(key, value):
        yield f"the {key} {value[:80]!r}"


def _is_harmless(key: str, text: str) -> bool:
    if key in ("target", "as_operator"):
        return bool(_OPERATOR.fullmatch(text)) and not text.rpartition(".")[2].startswith("__")
    if key in ("expr_str", "guards_code"):
        return _is_arithmetic(text)
    if key in ("in_spec", "out_spec"):
        return _is_plain_tree(json.loads(text)[1])
    if key == "as_string":
        return not set(text) & set("'\"\\\n\r")
    return not _NAME_KEY.fullmatch(key) or bool(_NAME.fullmatch(text))


def _is_plain_tree(spec: dict[str, Any]) -> bool:
    keys = json.loads(spec["context"] or "null") if spec["type"] in _CONTAINERS else None
    return (
        spec["type"] in _CONTAINERS
        and all(isinstance(key, str | int) and _NAME.fullmatch(str(key)) for key in keys or ())
        and all(map(_is_plain_tree, spec["children_spec"]))
    )


def _is_arithmetic(source: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(source, mode="eval")))
    except SyntaxError:
        return False
    return all(map(_is_arithmetic_node, nodes))


def _is_arithmetic_node(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        is_named = isinstance(node.func, ast.Name) and bool(_CALLS.fullmatch(node.func.id))
        return is_named or isinstance(node.func, ast.Attribute)
    if isinstance(node, ast.Attribute):
        return node.attr in _ATTRIBUTES
    if isinstance(node, ast.Name):
        return bool(_CALLS.fullmatch(node.id) or re.fullmatch(r"math|torch|oo|true|false|[a-z]+\d+", node.id))
    if isinstance(node, ast.Constant):
        # SymPy evaluates the strings that it is given, so they may hold no call.
        return not isinstance(node.value, str | bytes) or bool(re.fullmatch(r"[\w.+-]*", str(node.value)))
    return isinstance(node, _ARITHMETIC)
