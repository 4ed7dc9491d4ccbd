"""Reading and checking the YAML that users write by hand: job files, composed-model files and some flags."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import yaml

from .errors import ConfigError, did_you_mean
from .text import decode_text

T = TypeVar("T")

_EXPECTED = {
    "bool_type": "true or false",
    "float_parsing": "a number",
    "int_parsing": "a positive whole number",
    "greater_than": "a positive whole number",
}
"""What our message says was expected, for each of pydantic's types of error."""


class _ExponentLoader(yaml.SafeLoader):
    """Reads ``1e-5`` as a number, as JSON does. PyYAML's own loader reads it as text."""


_ExponentLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_yaml(path: Path, what: str, exponents: bool = True, several: bool = False) -> Any:
    try:
        return parse_yaml(decode_text(path.read_bytes(), str(path)), str(path), exponents, several)
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None


def parse_yaml(source: str, where: str, exponents: bool = True, several: bool = False) -> Any:
    """Parses YAML text. ``where`` names the text in an error.

    Without ``exponents``, a name such as 12e34 stays text. With ``several``, the result is a list of documents.
    """
    loader = _ExponentLoader if exponents else yaml.SafeLoader
    try:
        for node in yaml.compose_all(source, yaml.SafeLoader):
            _refuse_repeated_keys(node, set())
        return list(yaml.load_all(source, loader)) if several else yaml.load(source, loader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, or an alias or tag in it, and that may be a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r"\b(alias|tag|handle) ['\"].*", r"\1", str(error.problem))
        if problem == "but found another document":
            problem = "expected one document, got a second after ---"
        raise ConfigError(f"{where}{line}: not valid YAML: {problem}") from None
    except yaml.YAMLError:  # The text has control characters.
        raise ConfigError(f"{where}: not YAML text; save it as UTF-8") from None


def _refuse_repeated_keys(node: Any, visited: set[int]) -> None:
    """Raises if a mapping has a key twice. PyYAML would silently keep the last value."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:
        return
    visited.add(id(node))
    keys = set()
    for key, child in node.value if isinstance(node, yaml.MappingNode) else ((None, n) for n in node.value):
        if isinstance(key, yaml.ScalarNode):
            if key.value in keys:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            keys.add(key.value)
        _refuse_repeated_keys(child, visited)


def take_version(document: dict[str, Any], known: int, subject: str, what: str) -> None:
    """Removes the key ``version`` from a document, and refuses any version but the ``known`` one."""
    if (version := document.pop("version", known)) != known:
        raise ConfigError(f"{subject} has version {version!r}; this release reads {what} of version {known}")


def validated(
    kind: type[T],
    given: dict[Any, Any],
    where: str,
    name_key: Callable[[str], str] | None = None,
    secret: Collection[str] = (),
) -> T:
    """Builds ``kind``, a dataclass or pydantic model, from ``given``, and raises our own error for a bad value.

    ``name_key`` says what the message calls a key. The value of a key in ``secret`` is never quoted.
    """
    import pydantic

    check_arguments(kind, given, where)
    try:
        return pydantic.TypeAdapter(kind).validate_python(given)
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
    key, context = error["loc"][0], error.get("ctx", {})
    expected = _EXPECTED.get(error["type"])
    if not expected and "expected" in context:
        expected = "one of " + ", ".join(re.findall(r"'(.*?)'", context["expected"]))
    problem = f"expected {expected}" if expected else context.get("error", error["msg"])
    place = name_key(str(key)) if name_key else f"{where}: {key}"
    raise ConfigError(f"{place}: {problem}" + ("" if key in secret else f", got {given[key]!r}"))


def check_arguments(
    function: Callable[..., Any], given: Any, where: str, barred: Collection[str] = ()
) -> None:
    """Checks that ``given`` has the function's required parameters, and no unknown or ``barred`` one."""
    parameters = inspect.signature(function).parameters
    known = [name for name in parameters if name not in barred]
    if not isinstance(given, dict):
        raise ConfigError(f"{where}: expected its arguments by name, as in {{{known[0]}: ...}}")
    # Unknown keys come first, since a misspelt key also leaves the right one missing.
    for key in given:
        if key not in known:
            raise ConfigError(f"{where}: unknown key {key!r}; {did_you_mean(key, known)}")
    for name in known:
        if parameters[name].default is inspect.Parameter.empty and name not in given:
            raise ConfigError(f"{where} needs the argument {name!r}")
