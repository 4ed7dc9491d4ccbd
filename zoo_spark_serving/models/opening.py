"""Turning whatever the user passed as ``model`` into a ``Package``: an object, a path, a URI or a ``zs.Model``.

The ``Opener`` asks each ``ModelKind`` in turn. The kinds themselves are in ``kinds/``.
"""

from __future__ import annotations

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import unquote, urlsplit

from ..codecs.base import Codec
from ..core.columns.table import table_in
from ..core.errors import ConfigError, concerning, did_you_mean, without_secrets
from ..core.tensors import show_specs
from ..processing import Tokenize, chain
from ..processing.prompt import Prompt
from ..processing.scores import as_probabilities, with_classes
from ..processing.steps import parts_of, split_prompt
from ..storage.remote import explained, location_of, scheme_of
from .base import Package, Recipe, SavedEngine, Traits, row_specs, row_table
from .files import check_content, only_model_file, visible_entries, weights_beside
from .long_text import is_type_of_pieces, prediction_ddl, with_long_text
from .options import Model
from .pickling.content import amended, content_digest
from .reasons import refuse_step_before_reasons, with_reasons
from .reply_types import ReplyType

T = TypeVar("T")

_NEEDS_NO_SCORER = "which runs in Spark by itself and needs no Scorer; call its own transform(df)"
_NO_OPTIONS = Model(None)
_NO_SIGNATURE: dict[str, Any] = {"inputs": None, "samples": [], "rows": (), "name_orders": ()}
"""The fields of a ``Package`` that describe a row, as they are when a new step comes first."""


class ModelKind:
    """One kind of model, such as ONNX. A subclass overrides the methods that apply to it.

    Each method returns None for a model of another kind, and imports its library only for a model of its own.
    """

    suffixes: tuple[str, ...] = ()
    """The suffixes of this kind's files, by which one is found in a folder."""
    uri_prefixes: tuple[str, ...] = ()

    def holds_model(self, path: Path) -> bool:
        """Whether the file holds a model of this kind, to judge by its content or the files beside it.

        The ``Opener`` asks this only in a folder where no file has any kind's ``suffixes``.
        """
        return False

    def open_object(self, model: Any, opener: Opener) -> Recipe | Package | None:
        return None

    def open_file(self, path: Path, opener: Opener) -> Recipe | None:
        """Opens a bare model in one file."""
        return None

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        """Opens a folder, or a file that describes a model. Either may bring steps and a signature."""
        return None

    def open_uri(self, uri: str, opener: Opener) -> Package:
        raise NotImplementedError

    def pinned_uri(self, uri: str) -> str | None:
        """Returns a URI that will always name the model that ``uri`` names now, such as a version for an alias."""
        return None

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        """Writes the recipe, and returns the manifest's ``model`` entry. A recipe that no kind saves is pickled."""
        return None

    def read(self, entry: dict[str, Any], folder: Path, opener: Opener) -> Recipe | None:
        """Reads what ``save`` wrote. A kind that saves one file with ``write_model_file`` does not need this."""
        return None


@dataclass(frozen=True)
class Opener:
    """Opens a model with the first of ``kinds`` that knows it."""

    kinds: tuple[ModelKind, ...]
    trust: bool = False
    options: Model = _NO_OPTIONS
    """The options of the ``zs.Model`` being opened. They are applied after opening, but a kind may read them first."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(suffix for kind in self.kinds for suffix in kind.suffixes)

    def open(self, model: Any) -> Package:
        if isinstance(model, Package):
            return model
        if isinstance(model, Model):
            options = replace(model, source=None)
            return with_options(replace(self, options=options).open(model.source), options)
        if isinstance(model, type):
            raise ConfigError(f"the model is the class {model.__name__}; pass an instance of it")
        if any(each.__module__.startswith("pyspark.ml.") for each in type(model).__mro__):
            raise ConfigError(f"the model is a {type(model).__name__} of Spark ML, {_NEEDS_NO_SCORER}")
        # A Scorer, a composed model and our UDFs have this method. This layer cannot import their classes.
        if hasattr(model, "_as_package"):
            return model._as_package()
        if isinstance(model, str | os.PathLike):
            return self._open_location(os.fspath(fetch(model) if self.is_remote(model) else model))
        recipe = first_answer(kind.open_object(model, self) for kind in self.kinds)
        if recipe is None:
            raise _no_model(model)
        return recipe if isinstance(recipe, Package) else Package(recipe)

    def open_file(self, path: Path) -> Recipe:
        check_content(path)
        recipe = first_answer(kind.open_file(path, self) for kind in self.kinds)
        assert recipe is not None, "the last kind with files takes any, or says why not"
        return recipe

    def model_files(self, folder: Path) -> list[Path]:
        files = [path for path in visible_entries(folder) if path.is_file()]
        by_name = [path for path in files if path.suffix.lower() in self.suffixes]
        return by_name or [path for path in files if any(kind.holds_model(path) for kind in self.kinds)]

    def is_remote(self, location: object) -> bool:
        """Whether the location is on a remote filesystem. A kind's own URI, such as ``hf://``, is not."""
        own = (scheme_of(prefix) for kind in self.kinds for prefix in kind.uri_prefixes)
        return scheme_of(location) not in (None, "file", *own)

    def kind_of_uri(self, location: str) -> ModelKind | None:
        return next((kind for kind in self.kinds if location.startswith(kind.uri_prefixes)), None)

    def _open_location(self, location: str) -> Package:
        try:
            with concerning(f"cannot open the model {location}"):
                if kind := self.kind_of_uri(location):
                    return kind.open_uri(location, self)
                return self._open_path(existing_path(location))
        except OSError as error:
            raise ConfigError(f"cannot read the model {location}: {error}") from error

    def _open_path(self, path: Path) -> Package:
        if any(path.glob("metadata/part-*")) and any((path / name).is_dir() for name in ("data", "stages")):
            raise ConfigError(
                f"it is a saved model of Spark ML, {_NEEDS_NO_SCORER}, after its class's load(path)"
            )
        if package := first_answer(kind.open_path(path, self) for kind in self.kinds):
            return package
        file = only_model_file(path, self.suffixes, self.model_files(path)) if path.is_dir() else path
        return Package(self.open_file(file))


def first_answer(answers: Iterable[T | None]) -> T | None:
    return next((answer for answer in answers if answer is not None), None)


def fetch(uri: Any) -> Path:
    """Downloads a remote model into a folder of its own, which is removed when the process ends."""
    with explained("read", uri):
        if not (remote := location_of(uri)).exists():
            raise ConfigError(f"cannot open the model {without_secrets(uri)}: it does not exist")
        folder = tempfile.mkdtemp(prefix="zoo-model-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        remote.download(local := Path(folder, remote.name or "model"))
        if (name := weights_beside(local)) and (weights := remote.beside(name)).exists():
            weights.download(local.with_name(name))
        return local


def existing_path(location: str) -> Path:
    if not location.strip():
        raise ConfigError("the path is empty")
    path = Path(location).expanduser()
    if location.startswith("file:") and not path.exists():
        path = Path(urlsplit(location).path)
        path = path if path.exists() else Path(unquote(str(path)))
    if path.exists():
        return path
    if path.is_symlink():
        raise ConfigError(f"it is a link to {path.readlink()}, which does not exist")
    # A dot in such a name begins a version or one of timm's tags, which a file's suffix does not look like.
    is_hub_name = re.fullmatch(r"[\w-]+/[\w-]+(\.\d[\w.-]*|\.\w+_\w+)?", location)
    on_the_hub = f"for a model on the Hugging Face Hub, write hf://{location}" if is_hub_name else ""
    advice = did_you_mean(path.name, os.listdir(path.parent) if path.parent.is_dir() else (), on_the_hub)
    raise ConfigError(f"it does not exist; {advice}" if advice else "it does not exist")


def _no_model(model: Any) -> ConfigError:
    if isinstance(model, Mapping):
        return ConfigError(
            "the model is a state dict: weights without their architecture. Build the module, call "
            "module.load_state_dict(weights), and pass the module"
        )
    hint = '; to call a method of it, pass zs.Model(model, method="predict")'
    return ConfigError(
        "the model must be a torch module, a fitted estimator, a function over NumPy batches or a path, "
        f"got {type(model).__name__}{hint if hasattr(model, 'predict') else ''}"
    )


def with_options(package: Package, options: Model) -> Package:
    """Applies the options of a ``zs.Model`` to the model that it wraps."""
    if options.task not in (None, package.task):
        raise ConfigError(
            f"task={options.task!r} is for a Hugging Face name or folder; a saved model keeps its own task"
        )
    traits = Traits.of_all([package.traits, Traits(options.deterministic, options.costly)])
    options = replace(options, costly=False, deterministic=True)  # These two do not count for the version.
    package = _with_call(package, options)
    recipe: Any = package.recipe
    if getattr(recipe, "draws_samples", False):
        traits = replace(traits, deterministic=False)
    version = package.version
    if version and options.given():  # One version must not stand for two sets of answers.
        version = amended(version, content_digest(options.given()))
    engine = _to_be_chosen_again(package) if options.given() else package.engine
    package = replace(package, version=version, traits=traits, engine=engine)
    # A prompt that the model has already is taken off, since these two options act on the text after it.
    prompt, package = without_prompt(package) if options.prompt or options.long_text else (None, package)
    prompt = Prompt(options.prompt) if options.prompt else prompt
    if (
        prompt
        and options.long_text == "chunk"
        and getattr(recipe, "writes_text", False)
        and prompt.has_own_words
    ):
        raise ConfigError(
            'long_text="chunk" splits the text that the prompt makes, so most pieces would lack the prompt\'s own '
            "words; put those in system=, which goes with every piece, and only columns in prompt="
        )
    package = _with_system(package, options)
    is_for_the_reply = _shapes_the_reply(package, options)
    if options.long_text:
        package = with_long_text(package, options.long_text)
    if options.output_type:
        package = _with_output_type(package, options.output_type, is_for_the_reply)
    if prompt:
        package = _with_prompt(package, prompt)
    if options.explain:
        package = with_reasons(package, options.explain, options.background)
    refuse_step_before_reasons(package)
    is_table_now = options.takes == "table" and not table_in(package.inputs)
    return replace(package, inputs=None, samples=[]) if is_table_now else package


def _to_be_chosen_again(package: Package) -> SavedEngine | None:
    """A saved choice of engine holds only for the model and the inputs that it was made for."""
    return package.engine and replace(package.engine, choice=None)


def _with_call(package: Package, options: Model) -> Package:
    """Applies the options that say what to call: ``method``, ``params``, ``takes`` and ``probabilities``."""
    recipe: Any = package.recipe
    call = Model(None, method=options.method, params=options.params, takes=options.takes)
    if options.probabilities and not hasattr(recipe, "gives_probabilities"):
        package = replace(package, postprocess=as_probabilities(package.postprocess), output_type=None)
    elif options.probabilities and not recipe.gives_probabilities:
        if package.postprocess is not None:
            raise ConfigError(
                "probabilities=True would change what this model's postprocess gets; leave one out"
            )
        package, call = replace(package, output_type=None), replace(call, probabilities=True)
    if not call.given():
        return package
    if not hasattr(recipe, "with_options"):
        call.refuse_all_but(f"this kind of model ({type(recipe).__name__})")
    return replace(package, recipe=recipe.with_options(call))


def _with_system(package: Package, options: Model) -> Package:
    """See ``Recipe`` for the members that are used here and in the next functions."""
    recipe: Any = package.recipe
    if not options.system:
        return package
    if not getattr(recipe, "writes_text", False):
        raise ConfigError("system= is for a model that writes text, such as a chat endpoint; leave it out")
    if "system_prompt" in (options.params or {}):
        raise ConfigError("system= and the param system_prompt are the same setting; leave one of them out")
    return replace(package, recipe=recipe.with_system(options.system))


def _shapes_the_reply(package: Package, options: Model) -> bool:
    """Whether the model is to be held to this ``output_type``. If not, it is the type after ``postprocess``.

    Only the innermost ``output_type`` of a model that writes text shapes the reply.
    """
    recipe: Any = package.recipe
    if not options.output_type:
        return False
    if not getattr(recipe, "writes_text", False):
        obstacle = "this one does not"
    elif recipe.reply_type is not None:
        obstacle = "it has an output_type already"
    elif package.postprocess is not None:
        obstacle = "this one's postprocess expects free text"
    elif options.long_text == "chunk":
        asked = ReplyType(options.output_type)
        return not (asked.is_free_text or is_type_of_pieces(asked.arrow))
    else:
        return True
    if not isinstance(options.output_type, str):
        raise ConfigError(
            f"labels or a class as output_type are for a model that writes text, and {obstacle}; give Spark DDL"
        )
    return False


def _with_output_type(package: Package, declared: Any, is_for_the_reply: bool) -> Package:
    if not is_for_the_reply:
        return replace(_with_settled_reply(package), output_type=declared)
    reply_type = ReplyType(declared, is_provisional=isinstance(declared, str))
    recipe = cast(Any, package.recipe).with_reply_type(reply_type)
    return replace(package, recipe=recipe, output_type=prediction_ddl(recipe, reply_type))


def _with_settled_reply(package: Package, gets_postprocess: bool = False) -> Package:
    """Decides what a lone ``output_type`` means for a model that writes text, once its ``postprocess`` is known.

    With that step, DDL is the type of what the step returns, as for any model, and the step gets free text. Labels
    and classes can only describe the reply, so the step gets typed values, and a trial shows what it returns.
    """
    recipe: Any = package.recipe
    if not isinstance(reply_type := getattr(recipe, "reply_type", None), ReplyType):
        return package
    if reply_type.is_provisional:
        settled = ReplyType("string" if gets_postprocess else reply_type.declared)
        output_type = reply_type.declared if gets_postprocess else package.output_type
        return replace(package, recipe=recipe.with_reply_type(settled), output_type=output_type)
    if not gets_postprocess or isinstance(reply_type.declared, str):
        return package
    is_the_type_of_the_reply = package.output_type == prediction_ddl(recipe, reply_type)
    return replace(package, output_type=None) if is_the_type_of_the_reply else package


def _with_prompt(package: Package, prompt: Prompt) -> Package:
    """Puts the prompt in front of the model's own steps, unless the recipe fills it in itself."""
    recipe: Any = package.recipe
    if hasattr(recipe, "with_prompt"):
        return replace(package, recipe=recipe.with_prompt(prompt), inputs=None, samples=[])
    if takes := _other_than_one_text(package):
        raise ConfigError(f"prompt= is for a model that takes one text, and this one takes {takes}")
    return replace(package, preprocess=chain([prompt, *parts_of(package.preprocess)]), **_NO_SIGNATURE)


def _other_than_one_text(package: Package) -> str | None:
    """What the model takes, if that is known to be something else than one text."""
    if specs := row_specs(package):
        return None if list(specs.values()) == list(Tokenize.inputs.values()) else show_specs(specs)
    # A scikit-learn Pipeline that records no columns may begin with a vectorizer, which takes texts.
    table, later = row_table(package), package.recipe.describe().later_columns
    may_take_texts = table is None or (not table.columns and later is not None and not later.columns)
    return None if may_take_texts else "a table"


def without_prompt(package: Package) -> tuple[Prompt | None, Package]:
    """The prompt in front of the package's steps, if there is one, and the package as it takes that prompt's text."""
    prompt, steps = split_prompt(package.preprocess)
    if prompt is None:
        return None, package
    return prompt, replace(replace(package, **_NO_SIGNATURE), preprocess=steps, inputs=Tokenize.inputs)


def with_steps(
    package: Package, format: str | Codec = "auto", preprocess: Any = None, postprocess: Any = None
) -> Package:
    """Replaces the package's format and steps with those of a Scorer's arguments that were given.

    The model's prompt stays, so a new ``preprocess`` gets the texts that the prompt makes.
    """
    changes: dict[str, Any] = {} if format == "auto" else {"format": format}
    for name, steps in (("preprocess", preprocess), ("postprocess", postprocess)):
        if steps is not None:
            if not all(map(callable, steps if isinstance(steps, list | tuple) else [steps])):
                raise ConfigError(f"{name} must be a function over a batch, or a list of them, got {steps!r}")
            changes[name] = chain(steps)
    if preprocess is not None:  # The old signature and samples described the input of the old step.
        changes |= _NO_SIGNATURE | {"engine": _to_be_chosen_again(package)}
        if (prompt := split_prompt(package.preprocess)[0]) and not split_prompt(changes["preprocess"])[0]:
            changes["preprocess"] = chain([prompt, *parts_of(changes["preprocess"])])
    if changes.get("postprocess") and hasattr(package.recipe, "score_classes"):
        changes["postprocess"] = with_classes(changes["postprocess"], package.recipe.score_classes)
    package = replace(_with_settled_reply(package, changes.get("postprocess") is not None), **changes)
    refuse_step_before_reasons(package)
    return package
