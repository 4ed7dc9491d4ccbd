"""An engine for each torch member of a composed model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from ..checks.probes import resized
from ..core.errors import concerning
from ..core.tensors import Tensors
from ..engines.base import Choice, Trials
from ..models.base import Placement, Recipe
from ..models.loaded import load_model
from .member import Member, label
from .running import LoadedMember

Choose = Callable[[Recipe, Callable[[], Trials]], Choice]


class MemberEngines:
    """Called with each member, it gives the one to run. ``make_trials`` gives those of the composed model."""

    def __init__(self, choose: Choose, make_trials: Callable[[], Trials]) -> None:
        self._choose, self._make_trials = choose, make_trials
        self._choices: dict[str, Choice] = {}

    def __call__(self, member: Member) -> Member:
        recipe = member.package.recipe
        if getattr(recipe, "runs_on", "torch") != "torch":
            return member
        with concerning(label(member.name)):
            choice = self._choices[member.name] = self._choose(recipe, lambda: self._trials_of(member))
        return dataclasses.replace(member, package=dataclasses.replace(member.package, recipe=choice.recipe))

    def choice(self, composed: Recipe) -> Choice | None:
        if not (choices := self._choices):
            return None
        return Choice(
            composed,
            "; ".join(f"{label(name)}: {choice.report}" for name, choice in choices.items()),
            is_notable=any(choice.is_notable for choice in choices.values()),
            wants_rows=any(choice.wants_rows for choice in choices.values()),
        )

    def _trials_of(self, member: Member) -> Trials:
        whole, loaded = self._make_trials(), LoadedMember(member, Placement())
        trials = Trials(load_model(member.package.recipe, Placement()), whole.usual_rows)

        def accepted(batches: Sequence[Tensors]) -> list[Tensors]:
            inputs = []
            for batch in batches:
                with contextlib.suppress(Exception):  # what its preprocess refuses reaches no engine
                    inputs += [
                        resized(b.tensors, max(len(b), member.info.min_batch))
                        for b in loaded.model_inputs(batch)
                    ]
            return [batch for batch in inputs if member.info.key_columns or trials.accept(batch)]

        with contextlib.closing(loaded):
            trials.made_up, trials.own = accepted([*whole.made_up, *whole.refused]), accepted(whole.own)
            trials.sample = accepted(whole.sample)
        return trials
