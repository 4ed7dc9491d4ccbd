"""The instance that the driver has scored, as a test of whatever else may be at fault: a device, a service."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable

import numpy as np

from ..checks.comparing import Answers
from ..checks.reference import Reference
from ..core.errors import ModelError, OutageError, Retryable, SpoiltProcessError, describe
from ..core.tensors import Tensors
from ..models.base import Placement
from ..models.isolation import is_out_of_memory, raise_if_fatal
from ..models.libraries import environment
from ..models.loaded import LoadedModel
from ..models.outages import is_connection_failure
from ..reading.blocks import Block
from .calls import ModelCall, Predictor, dry_batch, preprocessed
from .dry_run import DryRun
from .plan import Plan, Steps

_TRIES = 5


def score_sample(sample: Tensors, plan: Plan, steps: Steps, call: Predictor) -> None:
    """Raises what the steps or the model do."""
    block = Block.of_rows(np.arange(1), sample)
    if steps.preprocess is not None:
        block = preprocessed(steps.preprocess, block, plan.signature.inputs, plan.info)[0]
    call.predictions(dry_batch(block, plan.info), plan.signature.min_batch)


class _NoEvidence(ModelError):
    """A service is down or memory is short, which says nothing of the model's answers."""


def reproduces(
    reference: Reference, model: LoadedModel, plan: Plan, steps: Steps, libraries: Iterable[str], on_gpu: bool
) -> bool:
    """Raises unless this worker gives the driver's answers. False where that could not be told now."""
    run = DryRun(model, plan.info, steps, None, reference.output_type)

    def score(batch: Tensors) -> Answers:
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


def require_working_model(score: Callable[[], None]) -> None:
    """Raises if the sample fails every time. A model that fails now and then is let off."""
    for tries_left in reversed(range(_TRIES)):
        try:
            return score()
        except (Retryable, SpoiltProcessError):
            raise
        except Exception as error:
            if not tries_left:
                raise ModelError(
                    "the model now fails even on the sample that it scored at the start, so no message is to "
                    f"blame: {describe(error)}"
                ) from error


def usable_model(
    load: Callable[[Placement], LoadedModel],
    placement: Placement,
    plan: Plan,
    steps: Steps,
    sample: Tensors | None,
) -> LoadedModel:
    """A model that works on the CPU alone would otherwise blame every row for the device."""
    if placement.device == "cpu":
        return load(placement)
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
    warnings.warn(f"{problem}. Running on the CPU", stacklevel=1)
    model = load(Placement("cpu", placement.threads))
    model.stays_on_cpu = True
    return model


def _try_on_device(sample: Tensors, plan: Plan, steps: Steps, model: LoadedModel) -> None:
    try:
        score_sample(sample, plan, steps, ModelCall.of(model, steps, plan.signature.inputs))
    except Exception as error:
        if not is_connection_failure(
            error
        ):  # That says nothing of the device, and the rows will wait it out.
            raise
