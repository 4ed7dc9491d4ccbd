"""A model once it is loaded, and what it is given in each call."""

from __future__ import annotations

import contextlib
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns.writing import to_arrow
from ..core.errors import ModelError, reraised
from ..core.stages import UNTIMED, doing
from ..core.tensors import Tensors
from .base import KEY_PREFIX, Answer, Placement, Predict, Recipe
from .blame import note_use_of_a_gpu, patiently
from .costly.account import Account


@dataclass(frozen=True)
class Batch:
    """The instances of one call, on axis 0 of every tensor and key."""

    tensors: Tensors
    keys: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The routing keys by column: strings, and None for null."""
    is_dry_run: bool = False
    """True if the driver is trying the model. Every key is None then, and a router runs all its branches to compare
    them."""
    raw_outputs: list[pa.Array | None] | None = None
    """The driver collects outputs here before ``postprocess``, since a step such as argmax hides small differences."""
    account: Account | None = None
    ids: np.ndarray | None = None
    """A costly model gets these two. ``Purchase.ids`` says what the ids are."""

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, positions: np.ndarray | slice) -> Batch:
        tensors = {name: tensor[positions] for name, tensor in self.tensors.items()}
        keys = {column: values[positions] for column, values in self.keys.items()}
        ids = None if self.ids is None else self.ids[positions]
        return Batch(tensors, keys, self.is_dry_run, self.raw_outputs, self.account, ids)

    def with_tensors(self, tensors: Tensors) -> Batch:
        return Batch(tensors, self.keys, self.is_dry_run, self.raw_outputs, self.account, self.ids)

    def account_and_ids(self) -> tuple[Account, np.ndarray]:
        """A batch that has no account is a job of its own."""
        if self.account is None or self.ids is None:
            return Account(job := uuid.uuid4().hex, job), np.arange(len(self)).astype(str)
        return self.account, self.ids

    def note_raw_output(self, output: Any) -> None:
        if self.raw_outputs is not None:
            self.raw_outputs.append(None)
            with contextlib.suppress(Exception):  # Some outputs fit a column only after the step.
                self.raw_outputs[-1] = to_arrow(output, len(self))


class LoadedModel:
    """A model that is ready to be called. ``answer`` takes a ``Batch`` and returns an ``Answer``.

    ``on_close`` lets go of what the model holds outside Python's memory, such as files or a process. A model that
    ``takes_pixels`` may get ``Pixels`` in place of normalised images, and normalises them on its own device.
    """

    def __init__(
        self,
        answer: Callable[[Batch], Answer],
        on_close: Callable[[], Any] | None = None,
        takes_pixels: bool = False,
    ) -> None:
        self.answer, self._on_close, self.takes_pixels = answer, on_close, takes_pixels
        self._users, self._is_closed = 0, False
        self.stays_on_cpu = False
        """True for a model that was offered a GPU and cannot use it."""
        self.has_reproduced: set[str] = set()
        """The digests of the driver's reference answers that this copy of the model has matched."""

    @classmethod
    def of(
        cls, predict: Predict, on_close: Callable[[], Any] | None = None, takes_pixels: bool = False
    ) -> LoadedModel:
        """Wraps a plain function of a batch's tensors. The routing keys reach it as further tensors."""

        def answer(batch: Batch) -> Answer:
            output = predict(
                batch.tensors | {KEY_PREFIX + name: key.copy() for name, key in batch.keys.items()}
            )
            return output if isinstance(output, Answer) else Answer(output)

        return cls(answer, on_close, takes_pixels)

    @classmethod
    def around(cls, predict: Predict) -> LoadedModel:
        """What a recipe's ``load`` returned, as a loaded model."""
        return predict if isinstance(predict, LoadedModel) else cls.of(predict)

    def __call__(self, tensors: Tensors) -> Any:
        """Lets a loaded model stand wherever a plain predict function does."""
        answer = self.answer(Batch(tensors))
        return (
            answer.outputs
            if answer.versions is None and not answer.extras and answer.errors is None
            else answer
        )

    def close(self) -> None:
        """Calls ``on_close`` once. If the model is in use, that waits until the last user has finished."""
        self._is_closed = True
        if self._on_close and not self._users:
            on_close, self._on_close = self._on_close, None
            on_close()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Puts off ``on_close`` until the block has ended.

        One task can run two models in turn, and loading the second may push the first out of the cache.
        """
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self._is_closed:
                self.close()


def refuse_gpu(placement: Placement, why: str) -> None:
    if placement.device != "cpu" and placement.required:
        raise ModelError(f"{why}, but device={placement.device!r} was asked for")


def load_model(recipe: Recipe, placement: Placement) -> LoadedModel:
    with failing_the_job("the model"):
        predict = patiently(lambda: recipe.load(placement))
    model = LoadedModel.around(predict)
    if placement.device != "cpu":
        note_use_of_a_gpu()
    if placement.device.startswith("cuda"):
        model.answer = _on_gpu(placement.device)(model.answer)
    return model


@contextlib.contextmanager
def _on_gpu(device: str) -> Iterator[None]:
    """Makes a bare ``cuda`` mean this GPU, and turns off TF32, which by default rounds float32 convolutions."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        yield
        return
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with torch.cuda.device(device):
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


@contextlib.contextmanager
def failing_the_job(what: str) -> Iterator[None]:
    """Turns the block's errors into ``ModelError``. No row is to blame if ``what`` cannot be unpickled or loaded."""
    with reraised(ModelError, f"{what} could not be loaded", unless=ModelError), doing("loading", UNTIMED):
        try:
            yield
        except ModuleNotFoundError as error:
            missing = f"the Python package {error.name!r}, which is not installed here"
            raise ModelError(f"{what} needs {missing}") from None
