"""The public calls and flags of the installed package, as plain data."""

import dataclasses
import importlib
import inspect

MODULES = ("", ".ml", ".processing", ".streaming")
"""Everything in their ``__all__`` is public."""

NAMED_IN_THE_DOCS = {
    ".codecs.base": ("Answer", "Codec", "DecodeOptions", "Layout", "Request"),
    ".models.base": ("ModelInfo", "Placement", "Recipe"),
    ".cli.main": ("main",),
}

WITH_PUBLIC_MEMBERS = ("BadRowsError", "Codec", "Layout", "Recipe", "Report", "Scorer")
PUBLIC_MEMBERS = (
    "Output.stream",
    "Output.write_batch",
    "ScoringTransformer.read",
    "ScoringTransformer.write",
)
"""Users only construct the other classes. Spark calls ``read`` and ``write`` for a saved pipeline."""

PUBLIC_PARAMETERS = {"DecodeOptions": 2, "Messages": 4, "ModelInfo": 9, "Request": 4}
"""Only so many of the first parameters are public. The package uses the others for itself."""


def calls():
    """``{dotted name: parameters}``, with None for what is not called."""
    found = {}
    for suffix in (*MODULES, *NAMED_IN_THE_DOCS):
        module = importlib.import_module(f"zoo_spark_serving{suffix}")
        for name in NAMED_IN_THE_DOCS.get(suffix) or module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    return found


def flags():
    """``{command: {flag: choices}}``. A job file's keys are its command's flags."""
    from zoo_spark_serving.cli.main import build_parser

    (commands,) = build_parser()._subparsers._group_actions
    return {
        command: {
            flag: sorted(action.choices or ())
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }


def _described(name, value):
    if not inspect.isclass(value):
        return {name: _parameters(value) if callable(value) else None}
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("zoo_spark_serving")]
    is_built = any("__init__" in vars(kind) for kind in ours) and not getattr(value, "_is_protocol", False)
    found = {name: _parameters(value)[: PUBLIC_PARAMETERS.get(value.__name__)] if is_built else None}
    found |= {f"{name} < {base.__name__}": None for base in value.__mro__ if issubclass(base, Exception)}
    fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else ()
    for member in sorted({member for kind in ours for member in vars(kind)}.difference(fields)):
        if not member.startswith("_") and is_public(value.__name__, member):
            attribute = getattr(value, member)
            found[f"{name}.{member}"] = _parameters(attribute) if inspect.isroutine(attribute) else None
    return found


def is_public(owner, member):
    return owner in WITH_PUBLIC_MEMBERS or f"{owner}.{member}" in PUBLIC_MEMBERS


def _parameters(function):
    """Each as it is written in a signature, without its type."""
    signature = inspect.signature(function)
    written, by_keyword = [], False
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not by_keyword:
            written.append("*")
            by_keyword = True
        written.append(str(parameter.replace(annotation=parameter.empty)))
    return written
