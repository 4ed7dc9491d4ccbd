"""The driver's side of a Scorer: from a package and options to plans."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import codecs
from ..codecs.base import Codec
from ..errors import ConfigError, InputError, ModelError, ScoringError
from ..models.base import Package, Placement, Predict, Recipe
from ..models.binding import input_names_for, match_names
from ..models.function import FunctionModel
from ..tensors import STRING, Specs, Tensors, TensorSpec
from .dry_run import DryRun, is_close
from .engines import Engine, choose_engine
from .packed import looks_packed
from .parcel import Parcel, load_recipe
from .plan import Plan, Signature, Steps
from .settings import Settings
from .signing import FirstRows, Signed, Signer, no_signature, with_float_dtype
from .source import Source

_ONE_COLUMN = Source("column", ("value",))


@dataclass(frozen=True)
class Job:
    plan: Plan
    steps: Steps
    recipe: Recipe


class Planner:
    def __init__(
        self,
        package: Package,
        settings: Settings,
        inputs: Any = None,
        example: Any = None,
        allowed_root: Any = None,
    ) -> None:
        self.package, self.settings, self.info = package, settings, package.recipe.describe()
        self._codec = codecs.codec_for(package.format)
        if allowed_root is not None:
            from ..codecs.paths import PathCodec

            self._codec = PathCodec(allowed_root, self._codec)
        self._inputs, self._example = _checked_inputs(inputs), example
        self._preprocess = package.preprocess
        self._parcels: dict[int, Parcel] = {}
        self._loaded: dict[tuple[int, Placement], Predict] = {}
        self._engines: dict[tuple[tuple[str, TensorSpec], ...], Engine] = {}
        self._inferred: dict[object, Signed] = {}
        self._is_fixed = self.declared_inputs is not None or example is not None
        self.signed: Signed | None = None
        """The latest signature."""
        self.engine: Engine | None = None
        self.notes: dict[Any, Any] = {}
        """For the layers above: what has been shipped, what has been warned of."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parcels": {}, "_loaded": {}, "notes": {}}  # these belong to one process

    def job(
        self,
        source: Source,
        rows: FirstRows | None,
        *,
        many: bool = False,
        reply: str | Codec | None = None,
        timings: bool = False,
        binary: bool = False,
    ) -> Job:
        """``binary`` says that the one input column holds bytes, which may be packed numbers."""
        reply_codec = None if reply is None else codecs.codec_for(reply) or "auto"
        codec = self._codec
        if binary and codec is None and rows is not None and looks_packed(rows, self._sized_inputs()):
            codec = codecs.codec_for("raw")
        signed = self.sign(source, rows, many, codec)
        if source.kind == "features" and len(source.columns) == len(signed.signature.inputs) > 1:
            source = Source("named", source.columns, source.columns)  # a model with an input per column
        if source.kind == "named":
            _check_names(source.inputs, lambda names: match_names(names, list(signed.signature.inputs)))
        engine = self._engine_for(signed)
        steps = Steps(self._preprocess, self.package.postprocess, codec, reply_codec)  # type: ignore[arg-type]
        info = engine.recipe.describe()
        plan = Plan(
            signed.signature, info, self.settings, source, self.version, many, reply is not None, timings
        )
        return Job(plan, steps, engine.recipe)

    def sign(
        self,
        source: Source = _ONE_COLUMN,
        rows: FirstRows | None = None,
        many: bool = False,
        codec: Codec | None = None,
    ) -> Signed:
        if self._is_fixed and self.signed:
            return self.signed
        signer = Signer(self.dry_run(), codec or self._codec, self.settings.limits, many, self._inferred)
        if self._is_fixed:
            signed = self._from_declaration(signer, source, rows)
        else:
            signed = self._from_rows(signer, source, rows, self.signed)
        self._drop_padding_if_it_shows(signed)
        self.signed = signed
        return signed

    def known_signature(self) -> Signature | None:
        """The signature, if it can be had without rows."""
        with contextlib.suppress(ScoringError):
            return self.sign().signature
        return None

    @property
    def declared_inputs(self) -> Specs | None:
        in_model_file = None if self._preprocess else self.info.inputs
        return (
            self._inputs or self.package.inputs or getattr(self._preprocess, "inputs", None) or in_model_file
        )

    @property
    def version(self) -> str:
        suffix = f"-{self.settings.precision}" if self.settings.precision else ""
        if self.package.version:
            return self.package.version + suffix
        try:
            return self.parcel(self.package.recipe).version + suffix
        except ConfigError:
            return "unpicklable"  # predict() can still run it; shipping will raise

    def parcel(self, recipe: Recipe) -> Parcel:
        # A function is not a snapshot: what it closes over may have changed since the last job.
        if id(recipe) not in self._parcels or isinstance(recipe, FunctionModel):
            self._parcels[id(recipe)] = Parcel(recipe, "the model")
        return self._parcels[id(recipe)]

    def load(self, recipe: Recipe, placement: Placement) -> Predict:
        """The model in this process."""
        if (id(recipe), placement) not in self._loaded:
            self._loaded[id(recipe), placement] = load_recipe(lambda: recipe, placement)
        return self._loaded[id(recipe), placement]

    def as_package(self, needs_signature: bool) -> Package:
        """With all that was declared or learnt since it was opened."""
        signed = self.signed
        if signed is None and (needs_signature or self._example is not None):
            signed = self.sign()
        if signed is None:
            return dataclasses.replace(self.package, inputs=self._inputs or self.package.inputs)
        sample = {name: t[0, ...] for name, t in signed.instance.items() if isinstance(t, np.ndarray)}
        # Rows of a job are not the model's to keep.
        samples: list[Tensors] = (
            [{**sample}] if self._example is not None and sample else self.package.samples
        )
        inputs = signed.signature.inputs
        return dataclasses.replace(self.package, inputs=inputs, preprocess=self._preprocess, samples=samples)

    def dry_run(self) -> DryRun:
        # Always on the CPU: a cluster's driver seldom has a GPU.
        predict = self.load(self.package.recipe, Placement())
        steps = Steps(self._preprocess, self.package.postprocess)
        return DryRun(predict, self.info, steps, self.settings.fixed_batch_size)

    def _sized_inputs(self) -> Specs | None:
        if self.declared_inputs or self._example is None:
            return self.declared_inputs or (None if self._preprocess else self.info.likely_inputs)
        return self.sign().signature.inputs

    def _from_declaration(self, signer: Signer, source: Source, rows: FirstRows | None) -> Signed:
        specs, example = self.declared_inputs, [[self._example]]
        if specs is None:
            if signed := signer.inferred(_ONE_COLUMN, example):
                return signed
            raise signer.failure("example=")
        if self._preprocess is None:
            _check_names(list(specs), lambda names: input_names_for(names, self.info))
        # Declared doubles still reach a float32 model, unless it takes them as they are.
        cast = with_float_dtype(specs, None if self._preprocess else self.info.float_dtype)
        for attempt in (specs,) if cast == specs else (specs, cast):
            if self._example is not None:
                signed = signer.fitting(attempt, _ONE_COLUMN, example)
            else:
                signed = signer.declared(attempt, self.package.samples, source, rows)
            if signed:
                return signed
        raise signer.failure("example=" if self._example is not None else "its declared inputs")

    def _from_rows(
        self, signer: Signer, source: Source, rows: FirstRows | None, previous: Signed | None
    ) -> Signed:
        if rows is None and previous is None:
            raise no_signature()
        if source.kind == "named" and self._preprocess is None:
            _check_names(source.inputs, lambda names: input_names_for(names, self.info))
        for columns in rows() if rows else ():
            if signed := signer.inferred(source, columns):
                return signed
        failure = signer.failure("the first rows")
        likely = None if self._preprocess or isinstance(failure, ModelError) else self.info.likely_inputs
        if signed := previous or (signer.declared(likely, [], source, None) if likely else None):
            return signed
        raise failure

    def _drop_padding_if_it_shows(self, signed: Signed) -> None:
        """A model that answers per token, or ignores the mask, would otherwise see a row's neighbours."""
        specs = signed.signature.inputs
        if not hasattr(self._preprocess, "without_padding") or any(
            s != TensorSpec(STRING) for s in specs.values()
        ):
            return
        texts, run = np.array(["a short text", "a rather longer text, " * 4], object), self.dry_run()
        is_harmless = False
        with contextlib.suppress(Exception):  # a step that refuses the probe leaves it unproven
            alone, padded = (
                run.score(specs, dict.fromkeys(specs, some))[0].as_py() for some in (texts[:1], texts)
            )
            is_harmless = is_close(alone, padded, tolerance=1e-4)
        if not is_harmless:
            self._preprocess = self._preprocess.without_padding()  # type: ignore[union-attr]

    def _engine_for(self, signed: Signed) -> Engine:
        key = tuple(signed.signature.inputs.items())
        if key not in self._engines:
            self._engines[key] = choose_engine(self.package.recipe, self.settings, self.dry_run(), signed)
        self.engine = self._engines[key]
        return self.engine


def _check_names(names: Sequence[str], match: Any) -> None:
    try:
        match(list(names))
    except InputError as error:
        raise ConfigError(f"the inputs do not match the model's: {error}") from None


def _checked_inputs(inputs: Any) -> Specs | None:
    if inputs is None:
        return None
    if (
        not isinstance(inputs, Mapping)
        or not inputs
        or not all(isinstance(s, TensorSpec) for s in inputs.values())
    ):
        raise ConfigError(f"inputs must look like {{'x': zs.TensorSpec('float32', (128,))}}, got {inputs!r}")
    return dict(inputs)
