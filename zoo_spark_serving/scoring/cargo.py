"""A job's code on its way to the process that runs it, and loading it there, once."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from ..checks.reference import Reference
from ..core.errors import ModelError
from ..core.secret import SecretValues
from ..core.tensors import Tensors
from ..models.base import Placement, Recipe
from ..models.libraries import difference, refuse_misreading, suspecting
from ..models.loaded import LoadedModel, failing_the_job, load_model
from ..models.pickling.pickled import Pickled, map_file, unpickle
from .cache import Cache
from .plan import Plan, Steps
from .sample import reproduces, usable_model

_models = Cache(max_entries=8, max_bytes=4 * 2**30, freeze=True, on_drop=lambda loaded: loaded[0].close())
_steps = Cache(max_entries=8, max_bytes=2**30)

EXPORT_READERS = ("torch.export.pt2_archive._package", "torch.export._trace")
_LIBRARIES = {
    "torch": ("torch",),
    "ExportedModel": EXPORT_READERS,
    "huggingface": ("torch", "transformers.modeling_utils"),
    "huggingface.encoders": ("sentence_transformers",),
    "torchvision": ("torchvision",),
    "sklearn": ("sklearn.base",),
    "xgboost": ("xgboost",),
    "lightgbm": ("lightgbm",),
}
"""What takes seconds to import, by a word that shows in a pickle that needs it."""


def libraries_in_use() -> list[str]:
    """Those of the slow ones that this process has imported."""
    return [name for names in _LIBRARIES.values() for name in names if name in sys.modules]


class Parcel(Protocol):
    """A small handle on a pickle, which is read only where it is not yet loaded."""

    @property
    def digest(self) -> str: ...

    @property
    def nbytes(self) -> int: ...

    def content(self) -> Any:
        """The bytes, or the ``Path`` of a file that holds them."""


class LocalParcel:
    def __init__(self, pickled: Pickled, is_light: bool = False) -> None:
        self.digest, self.nbytes, self.content = pickled.digest, pickled.nbytes, pickled.to_bytes


def open_parcel(parcel: Parcel) -> Any:
    content = parcel.content()
    return unpickle(map_file(str(content)) if isinstance(content, Path) else content)


@dataclass(frozen=True)
class Cargo:
    model: Parcel
    steps: Parcel | None
    """None where they share a class with the model, and so travel in its pickle."""
    sample: Parcel | None = None
    """A batch of one that the driver has scored."""
    libraries: tuple[str, ...] = ()
    slot: str | None = None
    """Models that share one replace each other in memory."""
    versions: tuple[tuple[str, str], ...] = ()
    """Of its libraries, on the driver."""
    secrets: SecretValues = field(default_factory=SecretValues)
    owner: str = ""
    """Stands for the Scorer. No two share a loaded model, since it may have read a file that has changed since."""
    generation: int = 0
    """A later one makes the workers load the owner's model again."""
    reference: Parcel | None = None
    """The driver's rows and answers."""

    @classmethod
    def pack(
        cls,
        recipe: Recipe,
        model: Pickled,
        steps: Steps,
        sample: Tensors | None = None,
        send: Callable[[Pickled, bool], Parcel] = LocalParcel,
        slot: str | None = None,
        reference: Reference | None = None,
    ) -> Cargo:
        """``model`` is the recipe's pickle. ``send`` is also told whether a pickle is likely to be light."""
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
        """Equal for two cargoes that may share what is loaded."""
        return tuple(self._key(parcel) for parcel in (self.model, self.steps) if parcel)

    def load(self, placement: Placement, plan: Plan | None = None) -> tuple[LoadedModel, Steps]:
        """With a ``plan``, the model must give the driver's answers, and one for a GPU is tried there first."""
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
                reference = open_parcel(self.reference) if is_new and self.reference else None
        if plan and self.reference and reference:
            on_gpu = placement.device != "cpu" and not model.stays_on_cpu
            if reproduces(reference, model, plan, steps, dict(self.versions), on_gpu):
                model.has_reproduced.add(self.reference.digest)
        return model, steps

    def load_steps(self) -> Steps:
        self.secrets.receive()
        parcel = self.steps or self.model
        slot = self.slot or (self.owner, parcel.digest)
        with failing_the_job("processing"):
            opened = _steps.get(self._key(parcel), lambda: self._open_steps(parcel), parcel.nbytes, slot)
        return opened

    def _key(self, parcel: Parcel) -> Hashable:
        return parcel.digest, self.secrets.digest, self.owner, self.generation

    def open_sample(self) -> Tensors | None:
        return None if self.sample is None else open_parcel(self.sample)

    def _open_steps(self, parcel: Parcel) -> Steps:
        return open_parcel(parcel) if self.steps else open_parcel(parcel)[1]

    def _load_model(self, placement: Placement, plan: Plan | None) -> tuple[LoadedModel, Steps | None]:
        with failing_the_job("the model"):
            recipe, steps = (open_parcel(self.model), None) if self.steps else open_parcel(self.model)
        if plan is None or placement.device == "cpu":
            return load_model(recipe, placement), steps
        around = steps or self.load_steps()
        return usable_model(
            lambda where: load_model(recipe, where), placement, plan, around, self.open_sample()
        ), steps
