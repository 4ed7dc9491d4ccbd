"""A model and its steps as they travel to a worker, where they are loaded once and checked against the driver."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checks.comparing import Reference, TrialOutputs
from ..core.errors import ModelError, OutageError, describe
from ..core.secret import SecretValues
from ..core.tensors import Tensors
from ..core.tracebacks import warn
from ..models.base import Answer, Placement, Recipe
from ..models.blame import is_connection_failure, is_out_of_memory, raise_if_fatal
from ..models.libraries import difference, environment, refuse_misreading, suspecting
from ..models.loaded import LoadedModel, failing_the_job, load_model
from ..models.pickling import Pickled, map_file, unpickle
from ..sandbox.channel import PickleHandle
from .cache import Cache
from .calls import ModelCall, score_sample
from .dry_run import DryRun
from .plan import Plan, Steps

_models = Cache(max_entries=8, max_bytes=4 * 2**30, freeze=True, on_drop=lambda loaded: loaded[0].close())
_steps = Cache(max_entries=8, max_bytes=2**30)

EXPORT_READERS = ("torch.export.pt2_archive._package", "torch.export._trace")
_LIBRARIES = {
    "torch": ("torch",),
    "TorchResize": ("torch",),
    "ExportedModel": EXPORT_READERS,
    "huggingface": ("torch", "transformers.modeling_utils"),
    "SentenceModel": ("sentence_transformers",),
    "torchvision": ("torchvision",),
    "sklearn": ("sklearn.base",),
    "xgboost": ("xgboost",),
    "lightgbm": ("lightgbm",),
}
"""The modules that take seconds to import. A pickle that mentions the key will need them."""


def libraries_in_use() -> list[str]:
    """The slow modules that this process has imported."""
    return [name for names in _LIBRARIES.values() for name in names if name in sys.modules]


class LocalPickle(PickleHandle):
    def __init__(self, pickled: Pickled, is_light: bool = False) -> None:
        self.digest, self.nbytes, self.content = pickled.digest, pickled.nbytes, pickled.to_bytes


def open_pickle(handle: PickleHandle) -> Any:
    content = handle.content()
    return unpickle(map_file(str(content)) if isinstance(content, Path) else content)


@dataclass(frozen=True)
class ShippedModel:
    """Handles on all the pickles that a worker needs for one job."""

    model: PickleHandle
    steps: PickleHandle | None
    """This is None if the steps share a class with the model. They must then travel in the model's pickle."""
    sample: PickleHandle | None = None
    """An instance that the driver has scored, as a batch of one."""
    libraries: tuple[str, ...] = ()
    slot: str | None = None
    """Models that share a slot replace each other in a worker's memory."""
    versions: tuple[tuple[str, str], ...] = ()
    """The versions that the driver has of the model's libraries."""
    secrets: SecretValues = field(default_factory=SecretValues)
    owner: str = ""
    """The Scorer's id. Two Scorers never share a loaded model, which may have read a file that has since changed."""
    generation: int = 0
    """Raising this number makes the workers load the owner's model again."""
    reference: PickleHandle | None = None
    """Some rows with the driver's answers, which each worker must reproduce."""

    @classmethod
    def pack(
        cls,
        recipe: Recipe,
        model: Pickled,
        steps: Steps,
        sample: Tensors | None = None,
        send: Callable[[Pickled, bool], PickleHandle] = LocalPickle,
        slot: str | None = None,
        reference: Reference | None = None,
    ) -> ShippedModel:
        """Pickles the job's other parts, and makes the handles. ``model`` is the recipe's pickle.

        ``send`` makes the handle for one pickle. Its second argument says whether that pickle is likely to be small.
        """
        around = Pickled(steps, "preprocess, postprocess or the codec")
        needed = (
            names for word, names in _LIBRARIES.items() if model.mentions(word) or around.mentions(word)
        )
        libraries = tuple(name for names in needed for name in names)
        row = None if sample is None else send(Pickled(sample, "the sample"), True)
        secrets = SecretValues(model.secrets | around.secrets)
        rest = row, libraries, slot, tuple((model.libraries | around.libraries).items()), secrets
        if reference and (model.holds_a_cache or around.holds_a_cache):
            # The driver's cache may hold what a file said earlier.
            reference = replace(reference, fresh_until=0)
        answers = send(Pickled(reference, "the sample"), True) if reference else None
        if model.classes & around.classes:
            return cls(send(Pickled((recipe, steps), "the model"), False), None, *rest, reference=answers)
        return cls(send(model, False), send(around, True), *rest, reference=answers)

    @property
    def other_versions(self) -> str | None:
        """A sentence, if this process has other versions of its libraries than the driver."""
        return difference(dict(self.versions), "The driver has")

    @property
    def identity(self) -> Hashable:
        """Two shipped models with the same identity can share what is loaded."""
        return tuple(self._key(handle) for handle in (self.model, self.steps) if handle)

    def load(self, placement: Placement, plan: Plan | None = None) -> tuple[LoadedModel, Steps]:
        """Gives the loaded model and its steps, from this process's cache if they are there.

        With a ``plan``, the model must reproduce the driver's answers. A model for a GPU is then also tried on that GPU
        when it is loaded.
        """
        if plan and plan.only_reads:
            return LoadedModel(lambda batch: Answer(None)), self.load_steps()
        self.secrets.receive()
        key, slot = (
            (self._key(self.model), placement),
            self.slot or (self.owner, self.model.digest, placement),
        )
        refuse_misreading(dict(self.versions), ModelError)
        with suspecting(self.other_versions):
            model, steps = _models.get(
                key, lambda: self._load_model(placement, plan), self.model.nbytes, slot
            )
            steps = steps or self.load_steps()
            is_new = plan and self.reference and self.reference.digest not in model.has_reproduced
            with failing_the_job("the driver's sample"):
                reference = open_pickle(self.reference) if is_new and self.reference else None
        if plan and self.reference and reference:
            on_gpu = placement.device != "cpu" and not model.stays_on_cpu
            if _reproduces(reference, model, plan, steps, dict(self.versions), on_gpu):
                model.has_reproduced.add(self.reference.digest)
        return model, steps

    def load_steps(self) -> Steps:
        self.secrets.receive()
        handle = self.steps or self.model
        slot = self.slot or (self.owner, handle.digest)
        with failing_the_job("processing"):
            opened = _steps.get(self._key(handle), lambda: self._open_steps(handle), handle.nbytes, slot)
        return opened

    def _key(self, handle: PickleHandle) -> Hashable:
        return handle.digest, self.secrets.digest, self.owner, self.generation

    def open_sample(self) -> Tensors | None:
        return None if self.sample is None else open_pickle(self.sample)

    def _open_steps(self, handle: PickleHandle) -> Steps:
        return open_pickle(handle) if self.steps else open_pickle(handle)[1]

    def _load_model(self, placement: Placement, plan: Plan | None) -> tuple[LoadedModel, Steps | None]:
        with failing_the_job("the model"):
            recipe, steps = (open_pickle(self.model), None) if self.steps else open_pickle(self.model)
        if plan is None or placement.device == "cpu":
            return load_model(recipe, placement), steps
        around = steps or self.load_steps()
        load = functools.partial(load_model, recipe)
        return load_on_gpu(load, placement, plan, around, self.open_sample()), steps


class _NoEvidence(ModelError):
    """A service is down or memory is short, which says nothing of the model's answers."""


def _reproduces(
    reference: Reference, model: LoadedModel, plan: Plan, steps: Steps, libraries: Iterable[str], on_gpu: bool
) -> bool:
    """Returns True if this worker gives the driver's answers, and raises if it gives others.

    Returns False if a failed connection or a lack of memory has prevented the comparison.
    """
    run = DryRun(model, plan.info, steps, None, reference.output_type)

    def score(batch: Tensors) -> TrialOutputs:
        try:
            return run.answers(plan.signature.inputs, batch, plan.signature.min_batch)
        except Exception as error:
            if is_connection_failure(error) or is_out_of_memory(error):
                raise _NoEvidence from error
            raise_if_fatal(error)
            raise

    with contextlib.suppress(_NoEvidence):
        reference.reproduce(score, environment(libraries), on_gpu)
        return True
    return False


def load_on_gpu(
    load: Callable[[Placement], LoadedModel],
    placement: Placement,
    plan: Plan,
    steps: Steps,
    sample: Tensors | None,
) -> LoadedModel:
    """Loads the model and tries it on its GPU, since a model that only works on a CPU would fail every row there.

    If that fails, this warns and loads the model on the CPU, or raises if the placement requires the GPU.
    """
    try:
        model = load(placement)
        if sample is not None:
            _try_on_device(sample, plan, steps, model)
        return model
    except OutageError:
        raise
    except Exception as error:
        problem = f"the model runs on the driver's CPU, but not on {placement.device}: {describe(error)}"
        if placement.required:
            raise ModelError(problem) from error
    warn(f"{problem}. Running on the CPU")
    model = load(Placement("cpu", placement.threads))
    model.stays_on_cpu = True
    return model


def _try_on_device(sample: Tensors, plan: Plan, steps: Steps, model: LoadedModel) -> None:
    try:
        score_sample(sample, plan, steps, ModelCall.for_job(model, plan, steps))
    except Exception as error:
        # A service that is down says nothing about the device, and the rows will wait for it.
        if not is_connection_failure(error):
            raise
