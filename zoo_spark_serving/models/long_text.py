"""``long_text``: what becomes of a text that has more tokens than its model takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns.writing import to_arrow
from ..core.errors import ConfigError, InputError
from ..core.tensors import Tensors, as_batch_of_one
from ..processing.steps import run_preprocess
from ..processing.text import Tokenize
from .base import Answer, ModelInfo, Package, Placement, Recipe, uses_gpu
from .loaded import Batch, LoadedModel, load_model

_PIECES_AT_ONCE = 16


def with_long_text(package: Package, how: str) -> Package:
    """The model has our own ``Tokenize`` step, or tokenizes inside its library and says how."""
    recipe: Any = package.recipe
    step = package.preprocess if isinstance(package.preprocess, Tokenize) else None
    takes_text = set((package.inputs or {}).values()) == set(Tokenize.inputs.values())
    if step is None and not (hasattr(recipe, "measuring_step") and takes_text):
        raise ConfigError(
            f"long_text={how!r} is for a Hugging Face model that takes text; with a Tokenize step of your own, "
            "pass truncate= to that"
        )
    if step is not None and how != "chunk":
        return (
            package
            if step.truncate == (how == "cut")
            else replace(package, preprocess=replace(step, truncate=how == "cut"))
        )
    if how == "cut":
        return replace(package, recipe=recipe.cutting_texts())
    measure = replace(step, truncate=False) if step else recipe.measuring_step()
    if how == "error":
        return replace(package, recipe=Measured(recipe, measure))
    if len(package.inputs or ()) > 1:
        raise ConfigError('long_text="chunk" is for one text, and this model takes a pair')
    inner = replace(package, preprocess=step and step.without_padding())
    return replace(
        package, recipe=Chunked(inner, measure), preprocess=None, postprocess=None, output_type=None
    )


@dataclass(frozen=True)
class Measured:
    """Refuses a text that the model's library would cut in silence."""

    recipe: Recipe
    measure: Tokenize

    @property
    def runs_on(self) -> str:
        return str(getattr(self.recipe, "runs_on", "torch"))

    @property
    def takes_pairs(self) -> bool:
        return bool(getattr(self.recipe, "takes_pairs", False))

    def describe(self) -> ModelInfo:
        return self.recipe.describe()

    def load(self, placement: Placement) -> LoadedModel:
        model = load_model(self.recipe, placement)

        def answer(batch: Batch) -> Answer:
            self.measure(batch.tensors)
            return model.answer(batch)

        return LoadedModel(answer, model.close)


@dataclass(frozen=True)
class Chunked:
    """Gives a list of ``struct<start, end, prediction>``, with an entry for each piece of a text."""

    package: Package
    measure: Tokenize

    @property
    def runs_on(self) -> str:
        return str(getattr(self.package.recipe, "runs_on", "transformers"))

    @property
    def uses_gpu(self) -> bool:
        return uses_gpu(self.package.recipe)

    def describe(self) -> ModelInfo:
        info = self.package.recipe.describe()
        return ModelInfo(efficient_batch=info.efficient_batch, is_half_precision=info.is_half_precision)

    def load(self, placement: Placement) -> LoadedModel:
        model = load_model(self.package.recipe, placement)

        def answer(batch: Batch) -> Answer:
            if len(batch.tensors) > 1:
                raise InputError('long_text="chunk" takes one text, and got a pair')
            texts = np.asarray(next(iter(batch.tensors.values()))).tolist()
            spans = [self.measure.pieces(text) for text in texts]
            pieces = [text[start:end] for text, own in zip(texts, spans, strict=True) for start, end in own]
            bounds = np.array([span for own in spans for span in own], np.int32)
            entries = pa.StructArray.from_arrays(
                [
                    bounds[:, 0].copy(),
                    bounds[:, 1].copy(),
                    self._predictions(model, pieces, batch.is_dry_run),
                ],
                ["start", "end", "prediction"],
            )
            return Answer(pa.ListArray.from_arrays(np.cumsum([0, *map(len, spans)], dtype=np.int32), entries))

        return LoadedModel(answer, model.close)

    def _predictions(self, model: LoadedModel, pieces: list[str], is_dry_run: bool) -> pa.Array:
        preprocess, postprocess, arrays = self.package.preprocess, self.package.postprocess, []
        for start in range(0, len(pieces), _PIECES_AT_ONCE):
            texts: Tensors = {"text": np.array(pieces[start : start + _PIECES_AT_ONCE], object)}
            # Most pieces are as long as the model allows, so it gains little from a batch of them.
            batches = map(as_batch_of_one, run_preprocess(preprocess, texts)) if preprocess else [texts]  # type: ignore[arg-type]
            for tensors in batches:
                output = model.answer(batch := Batch(tensors, is_dry_run=is_dry_run)).outputs
                arrays.append(to_arrow(postprocess(output) if postprocess else output, len(batch)))
        return pa.concat_arrays(arrays)
