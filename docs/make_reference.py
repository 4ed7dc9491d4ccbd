"""Writes docs/reference/ from the package's docstrings and the command's ``--help``. ``make docs`` runs this.

The pages are committed, so that they can be read and searched without a build. A test fails if they are out of date.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zoo_spark_serving as zs
from zoo_spark_serving.cli.main import PROGRAM, build_parser
from zoo_spark_serving.composition.kind import ALL_KINDS

FOLDER = Path(__file__).with_name("reference")
NOTICE = (
    "<!-- docs/make_reference.py writes this page. Edit the docstrings or the flags, and run make docs. -->"
)
KINDS = {
    "Table models": "TabularKind",
    "Functions": "FunctionKind",
    "torch": "TorchKind",
    "Hugging Face": "HuggingFaceKind",
    "Keras": "KerasKind",
    "TensorFlow": "TensorFlowKind",
    "ONNX": "OnnxKind",
    "OpenVINO": "OpenVinoKind",
    "MLflow": "MlflowKind",
    "DJL": "DjlKind",
    "Saved folders": "SavedFolderKind",
    "Models in YAML": "ComposedKind",
}
_LISTS_OF_NAMES = ("Args:", "Attributes:", "Raises:")


def markdown(documented: Any) -> str:
    """Converts a docstring in Google's style. An indented block belongs to the line before it."""
    text = re.sub(r"``(.+?)``", r"`\1`", inspect.cleandoc(documented.__doc__), flags=re.DOTALL)
    text = re.sub(r"^(>>> .*\n(?:.+\n?)*)", r"```pycon\n\1```\n", text, flags=re.MULTILINE)
    return re.sub(r"^(\S.*:)\n+((?:    .*\n*)+)", _section, text, flags=re.MULTILINE).strip()


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title.endswith("::"):
        return f"{title[:-1]}\n\n```\n{body}\n```\n\n"
    if title in _LISTS_OF_NAMES:
        entries = re.findall(r"^([\w*, ]+): (.*(?:\n .*)*)", body, re.MULTILINE)
        body = "\n".join(
            f"- `{name.replace(', ', '`, `')}`: {' '.join(text.split())}" for name, text in entries
        )
    return f"**{title[:-1].replace('Args', 'Arguments')}**\n\n{body}\n\n"


def entry(name: str, call: Any, level: int = 2) -> Iterator[str]:
    """The heading, signature and docstring of a class or a function."""
    yield f"{'#' * level} {name}"
    is_given_to_users = call in (zs.Report, zs.Comparison) or issubclass(_class_or_object(call), Exception)
    if not (is_given_to_users or inspect.isabstract(call)):
        parameters = [
            _shown(each) for each in inspect.signature(call).parameters.values() if each.name != "self"
        ]
        line = f"{name}{inspect.Signature(parameters)}"
        yield f"```py\n{textwrap.fill(line, 100, subsequent_indent='    ')}\n```"
    yield markdown(call)


def _class_or_object(call: Any) -> type:
    return call if isinstance(call, type) else object


def _shown(parameter: inspect.Parameter) -> inspect.Parameter:
    is_made_each_time = type(parameter.default).__module__ == dataclasses.__name__
    return parameter.replace(
        annotation=parameter.empty, default={} if is_made_each_time else parameter.default
    )


def entries(prefix: str, module: Any, names: list[str]) -> Iterator[str]:
    for name in names:
        call = functools.reduce(getattr, name.split("."), module)
        yield from entry(prefix + name, call)
        if call in (zs.Scorer, zs.Report, zs.Comparison):
            for method in (each for each in _public_methods(call)):
                yield from entry(f"{name.lower()}.{method}", getattr(call, method), 3)


def _public_methods(kind: type) -> list[str]:
    names = [name for name, each in vars(kind).items() if inspect.isfunction(each) and each.__doc__]
    return [name for name in dict.fromkeys([*names, "save"]) if not name.startswith("_")]


def topic(module: str) -> str:
    return markdown(importlib.import_module(f"{zs.__name__}.{module}"))


def kinds() -> Iterator[str]:
    by_name = {type(kind).__name__: kind for kind in ALL_KINDS}
    for title, name in KINDS.items():
        yield from (f"## {title}", markdown(by_name[name]))


def commands() -> Iterator[str]:
    (choice,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for name, parser in choice.choices.items():
        yield from (
            f"## {PROGRAM} {name}",
            parser.description[0].upper() + parser.description[1:].rstrip(".") + ".",
        )
        yield "\n".join(["| Flag | Meaning |", "|---|---|", *map(_flag, parser._actions[1:])])
    yield from ("## Reading files", topic("files"), "## Zoo's config.yaml", topic("cli.stream.zoo_config"))


def _flag(action: argparse.Action) -> str:
    value = action.metavar or (f"{{{','.join(action.choices)}}}" if action.choices else action.dest.upper())
    usage = " ".join([*action.option_strings[:1], *([] if action.nargs == 0 else [value])])
    cells = f"`{usage}`", (action.help or "") % vars(action)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def pages() -> dict[str, str]:
    errors = ["ScoringError", *(name for name in zs.__all__ if name.endswith("Error")), "Retryable"]
    scoring = [
        "Scorer",
        "Model",
        "TensorSpec",
        "Limits",
        "Secret",
        "predict_batch_udf",
        "ml.ScoringTransformer",
    ]
    streams = sorted(zs.streaming.__all__, key=lambda name: (name != "serve", name in _BASES, name))
    contents = {
        "scorer": ["# Scorer and Model", *entries("zs.", zs, [*scoring, "ml.trusted"])],
        "models": [
            "# Kinds of model",
            *kinds(),
            *entries("zs.", zs, ["Endpoint", "Ensemble", "Split", "PerKey", "Shadow"]),
        ],
        "processing": [
            "# Processing steps",
            topic("processing"),
            *entries("", zs.processing, zs.processing.__all__),
        ],
        "formats": ["# Wire formats", topic("codecs.formats"), *entries("zs.", zs, ["decode", "encode"])],
        "reports": ["# Reports and comparisons", *entries("zs.", zs, ["Report", "compare", "Comparison"])],
        "streaming": ["# Streaming", *entries("", zs.streaming, streams)],
        "exceptions": ["# Exceptions", *entries("zs.", zs, list(dict.fromkeys(errors)))],
        "commands": ["# Commands", *commands()],
    }
    return {
        f"{name}.md": "\n\n".join([title, NOTICE, *rest]) + "\n" for name, (title, *rest) in contents.items()
    }


_BASES = ("Source", "Messages", "Sink", "Output")

if __name__ == "__main__":
    for file, content in pages().items():
        (FOLDER / file).write_text(content, "utf-8")
