"""A ``transformers`` pipeline as a model. The library does the work before and after the model."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
import torch

from ....core.columns.ddl import parse_ddl
from ....core.columns.declared import as_declared
from ....core.errors import ConfigError, InputError
from ....processing.text import Tokenize, panics_as_errors
from ...base import Answer, ModelInfo, Package, Placement, Recipe
from ...loaded import Batch, LoadedModel
from ...options import Model
from ..torch.module import is_half_precision
from .choice import ALIASES
from .copies import fix_parametrized, forget_use, is_parametrized, snapshot, working_copy
from .images import load_image_processor
from .modules import load_pretrained, quiet_transformers, write_pretrained
from .tasks import TASKS, PipelineTask
from .text import load_tokenizer, measuring_step


@dataclass(frozen=True)
class PipelineModel:
    task: str
    pipeline: Any
    params: Mapping[str, Any] = field(default_factory=dict)
    is_live: bool = False
    """The user made the pipeline, so it may hold more than its files would say."""

    original: Callable[[], Any] | None = field(default=None, compare=False)
    """Gives the user's own pipeline, for as long as they hold it."""

    runs_on: ClassVar[str] = "transformers"

    def __post_init__(self) -> None:
        self._task(self.pipeline).check()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: part for name, part in vars(self).items() if name != "original"}
        if not is_parametrized(self.pipeline.model):
            return state
        pipeline = working_copy(self.pipeline, self.pipeline.model, Placement())
        fix_parametrized(pipeline.model)
        return {**state, "pipeline": pipeline, "is_live": True}

    @property
    def takes_pairs(self) -> bool:
        return TASKS[self.task].takes_pairs

    def with_options(self, options: Model) -> PipelineModel:
        options.refuse_all_but(f"a {self.task} model", "params")
        return replace(self, params={**self.params, **(options.params or {})})

    def describe(self) -> ModelInfo:
        is_half = is_half_precision(self.pipeline.model)
        return ModelInfo(efficient_batch=TASKS[self.task].efficient_batch, is_half_precision=is_half)

    def plain_route(self, copied: bool) -> Recipe | None:
        pipeline = self.original and self.original()
        if pipeline is None or pipeline.device.type != "cpu" or pipeline.model.training:
            return None
        return (
            replace(self, pipeline=_copy_of(pipeline))
            if copied
            else _OwnPipeline(self.task, pipeline, self.params, True)
        )

    def cutting_texts(self) -> PipelineModel:
        return replace(self, params={**self.params, **TASKS[self.task].cutting_params})

    def measuring_step(self) -> Tokenize:
        step = measuring_step(self.pipeline.model, self.pipeline.tokenizer)
        return replace(
            step, max_length=step.max_length and step.max_length - self._task(self.pipeline).own_tokens()
        )

    def load(self, placement: Placement) -> LoadedModel:
        pipeline = working_copy(self.pipeline, self.pipeline.model, placement)
        pipeline.device = torch.device(placement.device)
        pipeline.model.to(pipeline.device)
        task = self._task(pipeline)
        task.prepare()
        return self._loaded(task)

    def _loaded(self, task: PipelineTask) -> LoadedModel:
        result_type = parse_ddl(task.result_type())

        def answer(batch: Batch) -> Answer:
            if len(batch.tensors) > 1 + task.takes_pairs:
                raise InputError(f"{self.task} takes no {len(batch.tensors)} inputs: {list(batch.tensors)}")
            columns: Any = batch.tensors.values()
            with panics_as_errors():
                answers = (task.briefly() if batch.is_dry_run else task).answers(*columns)
            return Answer(as_declared(pa.array(answers), result_type))

        return LoadedModel(answer)

    def as_package(self) -> Package:
        task = self._task(self.pipeline)
        return Package(self, task.inputs, samples=task.samples())

    def write(self, folder: Path) -> dict[str, Any] | None:
        """The options with which ``open_pipeline`` gives it back, or None where it must be pickled."""
        options = Model(None, task=self.task, params=self.params).as_json()
        if self.is_live or options is None or _has_own_code(self.pipeline.model):
            return None
        with quiet_transformers():
            for part in TASKS[self.task].parts:
                copy.deepcopy(getattr(self.pipeline, part)).save_pretrained(folder)
        write_pretrained(folder, self.pipeline.model)
        return options

    def _task(self, pipeline: Any) -> PipelineTask:
        kind = TASKS[self.task]
        defaults = {} if self.is_live else kind.defaults(pipeline, self.params)
        return kind(pipeline, {**defaults, **self.params})


class _OwnPipeline(PipelineModel):
    """The user's own pipeline, with the settings that they gave it. It gets one row at a time, so nothing is padded."""

    def load(self, placement: Placement) -> LoadedModel:
        alone = self._loaded(self._task(self.pipeline)).answer
        return LoadedModel(
            lambda batch: Answer(
                pa.concat_arrays([alone(batch[at : at + 1]).outputs for at in range(len(batch))])
            )
        )


def open_pipeline(folder: Path, task: str, options: Model, trust: bool) -> PipelineModel:
    model = load_pretrained(folder, task, trust)
    loaders = {
        "tokenizer": load_tokenizer,
        "image_processor": load_image_processor,
        "feature_extractor": _load_feature_extractor,
    }
    parts = {name: loaders[name](folder, trust) for name in TASKS[task].parts}
    with quiet_transformers() as library:
        pipeline = TASKS[task].build(library, model, parts)
    return PipelineModel(task, _copy_of(pipeline), options.params or {})


def open_live_pipeline(pipeline: Any, options: Model) -> Package:
    task = _task_of(pipeline)
    if options.task and ALIASES.get(options.task, options.task) != task:
        raise ConfigError(f"task={options.task!r} was asked for, but the pipeline's is {task!r}")
    recipe = PipelineModel(
        task, _copy_of(pipeline), options.params or {}, is_live=True, original=weakref.ref(pipeline)
    )
    return replace(recipe.as_package(), task=options.task)


def _task_of(pipeline: Any) -> str:
    """By its class, since a subclass may take and give anything."""
    tasks = {
        "".join(map(str.capitalize, name.split("-"))) + "Pipeline": name for name in TASKS
    }  # "object-detection" has ObjectDetectionPipeline
    kind = type(pipeline)
    if kind.__module__.startswith("transformers.") and kind.__name__ in tasks:
        return tasks[kind.__name__]
    raise ConfigError(
        f"the model is a {kind.__name__}, and the pipelines that open are those for {', '.join(tasks.values())}. "
        "Pass a function that calls it: zs.Scorer(lambda texts: pipeline(list(texts)), "
        "inputs={'text': zs.TensorSpec('string')})"
    )


def _copy_of(pipeline: Any) -> Any:
    if len(set(getattr(pipeline.model, "hf_device_map", {}).values())) > 1:
        raise ConfigError("the pipeline's model is spread over several devices; load it without device_map")
    pipeline = copy.deepcopy(pipeline, {id(pipeline.model): snapshot(pipeline.model).module})
    pipeline.device, pipeline.call_count, pipeline._num_workers = torch.device("cpu"), 0, None
    forget_use(pipeline.tokenizer)
    return pipeline


def _load_feature_extractor(folder: Path, trust: bool) -> Any:
    with quiet_transformers() as library:
        return library.AutoFeatureExtractor.from_pretrained(
            folder, local_files_only=True, trust_remote_code=trust
        )


def _has_own_code(model: Any) -> bool:
    return not type(model).__module__.startswith("transformers.")
