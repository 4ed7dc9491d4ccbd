"""``zs.Model``, which wraps any model with options, and the helpers with which each kind of model applies them."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

from ..core.errors import ConfigError, concerning, did_you_mean
from ..core.tracebacks import public_class
from ..processing.prompt import Prompt
from .calling import parameters_in, takes_any_keyword
from .reasons.background import checked_background
from .reply_types import checked_output_type

LONG_TEXT = ("error", "cut", "chunk")
_ADDED_LATER = ("probabilities", "explain", "background")
"""These options stay out of a pickle unless they are given, so that other models keep their ``model_version``."""


@public_class
@dataclass(frozen=True, eq=False)
class Model:
    """A model with options. It goes wherever a model does, and an option that has no use there is refused.

    Args:
        source: Anything that ``Scorer`` takes.
        method: What to call, such as ``"predict_proba"`` or ``"encode"``.
        params: Keyword arguments of every call.
        task: A Hugging Face task.
        takes: ``"table"`` gives a function a pandas DataFrame.
        output_type: Spark DDL for one row's prediction. A model that writes text is held to it, and also takes
            a list of labels to choose from, or a pydantic class.
        prompt: A template such as ``"{subject}: {body}"``, which makes the model's text from a row's columns.
        system: The system message, for a chat model.
        long_text: For a text past a Hugging Face model's limit: ``"error"``, ``"cut"``, or ``"chunk"`` for a
            prediction for each piece. The default does what the model's library does.
        costly: Calls cost money, so none is made for a trial or a check, and no row is sent twice.
        deterministic: ``False`` for a model whose answers are meant to change with the time, the worker or the
            other rows. Its answers are then not compared.
        probabilities: A classifier's prediction is ``struct<label, probabilities: map<string, double>>``.
        explain: Adds the column ``reasons``, with this many of a row's columns, those that moved its score most.
        background: Up to 100 typical rows that ``explain`` compares each row with. Boosted trees and linear
            models need none.

    Prompts:
        A row's value is inserted as text, and braces in it are never expanded. Write ``{{`` for a brace of your
        own, and put a column's name in backticks if it has other signs than letters and digits. Arrays, maps and
        structs become JSON. For a chat endpoint, the bytes of an image become that image. A null is the row's
        error. ``system`` is the same text for every row. A UDF takes the columns in the order in which the template
        first names them.

    Typed replies:
        Every field of DDL is required, so use a pydantic class where a value may be absent. A class's descriptions
        are sent in the schema, and its validators run. A timestamp needs a zone, and decimals are refused. A reply
        that is cut or invalid is that row's error, and the message holds its text. With a ``postprocess``, DDL is
        the type of what that step returns, and the step gets free text. To have both, nest one ``zs.Model`` in
        another.

    Long texts:
        ``"chunk"`` gives each row a list of ``struct<start, end, prediction>``, where ``start`` and ``end`` count
        characters. The pieces cover the text without overlap. With ``prompt``, the filled-in text is what is cut or
        split.

    Probabilities:
        The label is what the model's own ``predict`` gives, and the map's keys are the classes as ``str`` writes
        them. The option suits estimators with ``predict_proba``, bare XGBoost and LightGBM boosters, and Hugging
        Face classifiers by name or folder. For a torch module, use the steps ``Softmax`` and ``TopK``.

    Reasons:
        ``reasons`` is ``array<struct<column, value, contribution>>``, with the largest contribution first. The
        contributions of all columns add up to the row's score less a reference, and ``repr(scorer)`` names their
        unit.

        - Boosted trees give their library's SHAP values, in the raw score, such as the log-odds.
        - Linear models give coefficient times feature, in the raw score. Without a ``background``, features are
          measured from zero, so pass one if your columns are not centred.
        - Other models give Shapley values against the ``background``, which need the ``explain`` extra on the
          workers too. They are exact for a few columns, and estimated for many.

        Of two classes the second is explained, and of more the predicted one. Contributions are summed back through
        a Pipeline's encoders, scalers and selectors. A step that mixes columns, such as PCA, needs a
        ``background``. A ``preprocess`` step hides the columns, so it is refused. A saved folder stores the
        background's rows.

    Costly functions:
        A costly function needs ``output_type``, and gets one row in each call. With a ``batch_size`` of your own, a
        call that raises fails all its rows, and none is sent again.
    """

    source: Any
    _: KW_ONLY
    method: str | None = None
    params: Mapping[str, Any] | None = None
    task: str | None = None
    takes: str = "auto"
    output_type: Any = None
    prompt: str | None = None
    system: str | None = None
    long_text: str | None = None
    costly: bool = False
    deterministic: bool = True
    probabilities: bool = False
    explain: int | None = None
    background: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("method", "task", "prompt", "system"):
            value = getattr(self, name)
            self._require(name, value is None or (isinstance(value, str) and bool(value)), "a string")
        self._require("takes", self.takes in ("auto", "table"), "'auto' or 'table'")
        self._require("long_text", self.long_text in (None, *LONG_TEXT), "'error', 'cut' or 'chunk'")
        for name in ("costly", "deterministic", "probabilities"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        is_keywords = isinstance(self.params, Mapping) and all(isinstance(key, str) for key in self.params)
        self._require("params", self.params is None or is_keywords, "a dict of keyword arguments")
        object.__setattr__(self, "params", dict(self.params) if self.params else None)
        if self.output_type is not None:
            with concerning("Model: output_type"):
                object.__setattr__(self, "output_type", checked_output_type(self.output_type))
        if self.prompt:
            with concerning("Model"):
                Prompt(self.prompt)
        is_count = type(self.explain) is int and self.explain > 0
        self._require("explain", self.explain is None or is_count, "a number of reasons, such as 3")
        if self.background is not None:
            with concerning("Model"):
                if self.explain is None:
                    raise ConfigError("background= goes with explain=, as in explain=3")
                object.__setattr__(self, "background", checked_background(self.background))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value or name not in _ADDED_LATER}

    def given(self) -> dict[str, Any]:
        """Returns the options that are not at their defaults."""
        return {
            each.name: value
            for each in fields(self)[1:]
            if (value := getattr(self, each.name)) != each.default
        }

    def as_json(self) -> dict[str, Any] | None:
        """Returns the ``given`` options, or None if JSON cannot hold their ``params``."""
        with contextlib.suppress(TypeError, ValueError):
            return self.given() if json.loads(json.dumps(self.given())) == self.given() else None
        return None

    def over(self, method: str | None, params: Mapping[str, Any] | None) -> Model:
        """Returns these options merged with a model's own ``method`` and ``params``. Where both set a value, these win.

        If these options name another method, the model's own ``params`` are dropped.
        """
        inherited = params if self.method in (None, method) else None
        merged = {**(inherited or {}), **(self.params or {})}
        return replace(self, method=self.method or method, params=merged)

    def refuse_all_but(self, what: str, *honoured: str) -> None:
        for name in self.given().keys() - set(honoured):
            raise ConfigError(f"{what} has no use for {name}={getattr(self, name)!r}; leave it out")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ConfigError(f"Model: {name} must be {expected}, got {getattr(self, name)!r}")


def check_call(owner: Any, method: str, params: Mapping[str, Any]) -> None:
    """Checks on the driver that the method exists and takes these keywords. Otherwise every row would fail."""
    name = getattr(owner, "__name__", type(owner).__name__)
    if method.startswith("_") or not callable(getattr(owner, method, None)):
        known = (each for each in dir(type(owner)) if not each.startswith("_") and _has_method(owner, each))
        raise ConfigError(
            f"the {name} has no method {method!r}; {did_you_mean(method, known, 'check method=')}"
        )
    check_params(getattr(owner, method), params, f"{name}.{method}")


def check_params(function: Callable[..., Any], params: Mapping[str, Any], name: str) -> None:
    known = [parameter.name for parameter in parameters_in(function)]
    for key in params.keys() - set(known) if known and not takes_any_keyword(function) else ():
        raise ConfigError(f"params: {name} has no parameter {key!r}; {did_you_mean(key, known)}")


def with_params(
    function: Callable[..., Any], params: Mapping[str, Any], call: Any = None
) -> Callable[..., Any]:
    """Returns the function with ``params`` filled in, and a signature that shows only the parameters that are left.

    If ``call`` is given, it runs in place of ``function``, as a torch module does in place of its ``forward``.
    """
    parameters = parameters_in(function)
    kept = [parameter for parameter in parameters if parameter.name not in params]
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    left = [name for name in positional if name not in params]
    # If ``params`` fills a parameter that stands before an input, the inputs must be passed by name.
    by_name = left if positional[: len(left)] != left else []

    def bound(*args: Any, **kwargs: Any) -> Any:
        named = dict(zip(by_name, args, strict=False))
        return (function if call is None else call)(*args[len(named) :], **named, **kwargs, **params)

    if parameters:
        bound.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
    return bound


def _has_method(owner: Any, name: str) -> bool:
    """Whether the owner has this attribute. A property does not count, and is not run."""
    return not isinstance(inspect.getattr_static(owner, name, None), property) and hasattr(owner, name)
