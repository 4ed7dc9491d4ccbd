"""``zs.Ensemble``: every member scores every row, and their outputs are averaged, voted on or combined by the user."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.columns.ddl import parse_ddl
from ..core.columns.reading import group_equal, leaf_type
from ..core.errors import ConfigError, ContractError, InputError, describe
from ..core.tensors import show_shape
from ..models.base import REASONS, USAGE_COLUMN, Answer
from ..models.blame import isolate
from ..models.calling import map_leaves
from ..models.loaded import Batch
from .answers import Part, gather, named, owned, require_agreement, take
from .base import Composed
from .member import Member, checked_weights, label, open_members
from .running import LoadedMember
from .shadow import refuse_two_shadows
from .signature import shared_info, with_routing

_COMBINERS = ["mean", "median", "vote"]
_NO_MAPS = (
    'the answers of probabilities=True cannot be combined; give the members method="predict_proba", and the whole '
    "ensemble postprocess=TopK(k)"
)


class Ensemble(Composed):
    """A model that combines the outputs of several.

    Args:
        members: A list or dict of anything that ``Scorer`` takes, or of Scorers.
        combine: ``"mean"``, ``"median"``, ``"vote"``, or a function that gets the members' outputs for a
            batch, as a list or dict like ``members``. By default classifiers vote, and floats are averaged.
        weights: One for each member, for ``"mean"`` and ``"vote"``.
        quorum: A row on which members fail is answered by the others, if this many remain.
        trust: Let the members' files run code.

    Outputs are averaged as they are, so give each member a ``Softmax`` step to average probabilities. In a vote,
    float scores vote for their best class, and a tie goes to the earliest member. With a ``quorum``,
    ``model_version`` names the members that answered. A member that cannot load fails the job, and one that crashes
    or hangs costs the row.
    """

    _are_labels = False  # Pickles of earlier releases lack this attribute.

    def __init__(
        self,
        members: Sequence[Any] | Mapping[str, Any],
        combine: str | Callable[[Any], Any] | None = None,
        weights: Sequence[float] | Mapping[str, float] | None = None,
        *,
        quorum: int | None = None,
        trust: bool = False,
    ) -> None:
        if not (combine is None or callable(combine) or (isinstance(combine, str) and combine in _COMBINERS)):
            raise ConfigError(f"Ensemble: combine must be one of {_COMBINERS} or a function, got {combine!r}")
        if weights is not None and combine not in (None, "mean", "vote"):
            raise ConfigError("Ensemble: weights go with combine='mean' or 'vote'")
        self._members = opened = open_members(members, "Ensemble", trust)
        self._weights = checked_weights(weights, opened, "Ensemble")
        if not all(self._weights):
            raise ConfigError("Ensemble: a member with weight 0 has no say; leave it out")
        if quorum is not None and (type(quorum) is not int or not 1 <= quorum <= len(opened)):
            raise ConfigError(f"Ensemble: quorum must be from 1 to {len(opened)}, got {quorum!r}")
        refuse_two_shadows(opened)
        for member in opened:
            if REASONS in member.info.extras:
                raise ConfigError(
                    f"Ensemble: the reasons of {label(member.name)} would not explain the combined answer; pass "
                    "zs.Model(ensemble, explain=3, background=rows) instead"
                )
            if getattr(member.package.recipe, "gives_probabilities", False) and not callable(combine):
                raise ConfigError(f"Ensemble: {_NO_MAPS}")
        if not callable(combine):
            _refuse_other_classes(opened)
        self._are_labels = all(member.gives_labels for member in opened)
        combine = "vote" if combine is None and self._are_labels else combine
        self._combine, self._quorum, self._is_weighted = combine, quorum, weights is not None
        self._as_list = not isinstance(members, Mapping)
        info = dataclasses.replace(shared_info(opened), gives_labels=self._are_labels and combine == "vote")
        super().__init__(with_routing(info, opened), opened)

    def settings(self) -> dict[str, Any]:
        weights = self._weights if self._is_weighted else None
        return {"combine": self._combine, "weights": weights, "quorum": self._quorum}

    def score_classes(self) -> list[Any]:
        return [] if callable(self._combine) or self._combine == "vote" else super().score_classes()

    def _keeps_type(self, ddl: str) -> bool:
        leaf = leaf_type(parse_ddl(ddl))
        is_float, is_label = (
            pa.types.is_floating(leaf),
            not (pa.types.is_nested(leaf) or pa.types.is_floating(leaf)),
        )
        return is_label if self._combine == "vote" else is_float and not callable(self._combine)

    def _predict(self, members: list[LoadedMember], batch: Batch) -> Answer:
        # In the dry run all must answer, or the driver could settle on a signature that one member never accepts.
        needs_all = self._quorum is None or batch.is_dry_run
        answers = {m.name: m(batch) if needs_all else _answer_with_errors(m, batch) for m in members}
        if all(answer.errors is None for answer in answers.values()):
            answer = self._combined(answers, len(batch), batch.is_dry_run)
        else:
            answer = gather(list(self._by_who_answered(answers, len(batch))))
        # The row has paid for every member, also for one that failed.
        spent = [
            each.extras[USAGE_COLUMN.name] for each in answers.values() if USAGE_COLUMN.name in each.extras
        ]
        if spent and all(getattr(each, "type", None) == USAGE_COLUMN.type for each in spent):
            return dataclasses.replace(
                answer, extras={**answer.extras, USAGE_COLUMN.name: _total_usage(spent)}
            )
        return answer

    def _by_who_answered(self, answers: dict[str, Answer], count: int) -> Iterator[Part]:
        """Groups the rows by which members answered them, and combines each group that has a quorum."""
        errors = np.array(
            [[None] * count if a.errors is None else a.errors for a in answers.values()], object
        ).T
        for rows in group_equal(errors.astype(bool)):
            by_member = dict(zip(answers, errors[rows[0]], strict=True))
            present = {name: take(answers[name], rows) for name, error in by_member.items() if not error}
            if len(present) >= (self._quorum or len(answers)):
                yield "+".join(present), rows, self._combined(present, len(rows))
                continue
            start = f"{len(present)} of {len(answers)} members answered, and the quorum is {self._quorum}: "
            causes = [start * bool(self._quorum) + "; ".join(filter(None, errors[row])) for row in rows]
            yield "", rows, Answer(pa.nulls(len(rows)), errors=causes)

    def _combined(self, answers: dict[str, Answer], count: int, is_dry_run: bool = False) -> Answer:
        outputs = {name: answer.outputs for name, answer in answers.items()}
        if callable(self._combine):
            result = self._combine(list(outputs.values()) if self._as_list else outputs)
            result = owned(result, count, "what combine returned")
        else:
            require_agreement(outputs.items(), is_dry_run)
            weights = [w for m, w in zip(self._members, self._weights, strict=True) if m.name in answers]
            result = map_leaves(functools.partial(self._combined_values, weights), *outputs.values())
        # Where several members have the same extra column, the first member's values are kept.
        extras = {name: extra for each in reversed(answers.values()) for name, extra in each.extras.items()}
        return Answer(result, self._who_answered(answers, count), extras)

    def _combined_values(self, weights: Sequence[float], *outputs: Any) -> np.ndarray:
        """Combines one output of each member, element by element."""
        arrays = list(map(_as_array, outputs))
        if self._combine == "vote":
            return _vote(arrays if self._are_labels else list(map(_labels_of, arrays)), weights)
        if self._combine is None and any(array.dtype.kind in "biu" for array in arrays):
            raise ContractError(
                "the members give integers, which may be labels or amounts; pass combine='vote' or combine='mean'"
            )
        return _median(arrays) if self._combine == "median" else _mean(arrays, weights)

    def _who_answered(self, answers: dict[str, Answer], count: int) -> np.ndarray | None:
        """Names the members that answered each instance, as in ``a+c``. Returns None if the names can never vary."""
        if self._quorum is None and all(answer.versions is None for answer in answers.values()):
            return None
        names: list[Any] = [named(name, answer, count).versions for name, answer in answers.items()]
        return functools.reduce(lambda joined, name: joined + "+" + name, names)


def _answer_with_errors(member: LoadedMember, batch: Batch) -> Answer:
    """Returns the member's answer, with a message in ``errors`` for each instance on which it raised."""
    positions, parts = np.arange(len(batch)), list[Part]()

    def failed(position: int, error: Exception) -> None:
        parts.append((member.name, positions[[position]], Answer(pa.nulls(1), errors=[describe(error)])))

    for span, answer in isolate(lambda span: member(batch[span]), len(batch), failed):
        parts.append((member.name, positions[span], answer))
    return gather(parts)


def _total_usage(columns: list[pa.Array]) -> pa.Array:
    """Adds the members' tokens. A member that made no call for a row adds nothing to it."""
    zero = pa.scalar(dict.fromkeys((each.name for each in USAGE_COLUMN.type), 0), USAGE_COLUMN.type)
    by_field = zip(*(column.fill_null(zero).flatten() for column in columns), strict=True)
    totals = [functools.reduce(pc.add, counts) for counts in by_field]
    return pa.StructArray.from_arrays(totals, fields=list(USAGE_COLUMN.type))


def _mean(batches: list[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    dtype, total = _float_dtype(batches, "mean"), np.zeros(batches[0].shape)
    with np.errstate(invalid="ignore"):
        for batch, weight in zip(batches, weights, strict=True):
            total += np.multiply(batch, weight, dtype=np.float64)
    return (total / sum(weights)).astype(dtype)


def _median(batches: list[np.ndarray]) -> np.ndarray:
    dtype = _float_dtype(batches, "median")
    return np.median(np.stack(batches, dtype=np.float64), axis=0).astype(dtype)


def _vote(batches: list[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """Returns the label with the most weight behind it. A tie goes to the earliest member."""
    votes = np.stack(batches)
    # The sums are rounded, so that weights of 0.1 and 0.2 tie with one of 0.3.
    support = [np.tensordot(np.divide(weights, sum(weights)), votes == vote, 1).round(12) for vote in votes]
    return np.take_along_axis(votes, np.argmax(support, axis=0)[np.newaxis], axis=0)[0]


def _labels_of(batch: np.ndarray) -> np.ndarray:
    """Turns float scores into labels, by taking the best class on the last axis. Other values are labels already."""
    if batch.dtype.kind != "f":
        return batch
    if batch.ndim < 2 or batch.shape[-1] < 2:
        raise ContractError(
            f"combine='vote' takes labels or a score per class, but the members give floats of shape "
            f"{show_shape(batch.shape[1:])}; give each a postprocess step that returns integers"
        )
    if np.isnan(batch).any():
        raise InputError("expected scores to vote with, got NaN")
    return batch.argmax(axis=-1)


def _float_dtype(batches: list[np.ndarray], how: str) -> np.dtype:
    if any(batch.dtype.kind not in "biuf" for batch in batches):
        raise ContractError(f"combine={how!r} takes numbers; for labels use combine='vote'")
    dtype = functools.reduce(np.promote_types, (batch.dtype for batch in batches))
    return np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.float64)


def _as_array(batch: Any) -> np.ndarray:
    if np.ma.is_masked(batch):
        raise InputError("expected values to combine, got a masked one")
    if isinstance(batch, np.ndarray):
        return np.asarray(batch)
    if isinstance(batch, pa.MapArray):
        raise ContractError(_NO_MAPS)
    array = np.array(batch if isinstance(batch, list) else batch.to_pylist())
    if array.size and isinstance(array.flat[0], dict):
        raise ContractError(
            "records, such as TopK's, cannot be combined; make that step the postprocess of the whole ensemble"
        )
    return array


def _refuse_other_classes(members: Sequence[Member]) -> None:
    """Scores are combined by position. Classes that are only numbered, as XGBoost's are, may stand for any others."""
    found = [(member.name, member.score_classes()) for member in members]
    named = [(name, classes) for name, classes in found if classes != list(range(len(classes)))]
    for (name, classes), (other, its) in itertools.combinations(named, 2):
        if classes != its and set(classes) & set(its):
            raise ConfigError(
                f"Ensemble: {label(name)} has the classes {classes[:10]} and {label(other)} has {its[:10]}, so their "
                "scores do not line up; fit them on the same classes, or give a function as combine"
            )
