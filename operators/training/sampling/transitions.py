"""Steps with what followed them, for offline RL."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Literal, TypeAlias, get_args

import numpy as np

from ...corpus.reading.numbering import Numbering
from ...corpus.reading.placements import Placements
from ...corpus.reading.selection import Selection
from ...errors import UsageError
from ...model.columns import Array
from ...model.schema import ColumnType, is_under
from ...options import ColumnPatterns, whole_number
from ..gathering.gatherer import Gatherer
from .hindsight import Goals, Hindsight
from .returns import discounted_sums, returns_to_go
from .samples import TO_THE_END, SampleBatch, Samples, Seed, Starts, default_columns

# What becomes of an episode's last step where the observation after it was not recorded.
LastStep: TypeAlias = Literal["terminal", "keep", "drop"]

_END_FLAGS = ("terminated", "truncated")
_DEFAULT_GROUPS = ("observation", "action", "reward", *_END_FLAGS)
_MOST_STEPS = 10_000_000


class Transitions(Samples):
    """Samples of one step, or of up to `n_step`, each with the observation after it."""

    def __init__(
        self,
        selection: Selection,
        columns: ColumnPatterns,
        last_step: LastStep,
        *,
        n_step: int | None = None,
        gamma: float = 0.99,
        returns_to_go: bool = False,
        hindsight: Hindsight | None = None,
        fields: ColumnPatterns = None,
    ) -> None:
        if last_step not in get_args(LastStep):
            raise UsageError(f"Expected last_step to be one of {', '.join(get_args(LastStep))}; found {last_step!r}.")
        if not isinstance(gamma, int | float | np.number) or not 0 <= gamma <= 1:
            raise UsageError(f"Expected gamma from 0 to 1, found {gamma!r:.80}.")
        if n_step is not None:
            n_step = whole_number("n_step", n_step, 1, _MOST_STEPS)
        self._n_step, self._gamma, self._hindsight = n_step, float(gamma), hindsight
        placements = Placements.with_steps(selection)
        if columns is None:
            names = [name for name in default_columns(placements) if name.partition("/")[0] in _DEFAULT_GROUPS]
        else:
            names = placements.matching(columns)
        types = placements.types(names)
        self.placements, self.types = placements, types  # The checks below need them.
        self._observations, self._infos = self._under("observation"), self._under("info")
        self._flags = [name for group in _END_FLAGS for name in self._under(group)]
        self._rewards = self._under("reward")
        self._returns = {}
        if returns_to_go:
            self._returns = {"return_to_go" + name.removeprefix("reward"): name for name in self._rewards}
        if len(placements):
            self._check(bool(returns_to_go))
        extras = {placements.holding(name).extra_rows for name in self._observations}
        self._has_finals = extras <= {1}
        self._shortfall, self._one_fewer = 0, None
        if not self._has_finals and last_step != "keep":
            if 0 in extras and (last_step == "drop" or "terminated" not in placements.numeric()):
                self._shortfall = 1
            else:
                self._one_fewer = self._without_last_step(last_step)
        numbering = Numbering(selection, "transition", shortfall=self._shortfall, one_fewer=self._one_fewer)
        reach = dict.fromkeys(types, (0, n_step or 1)) | dict.fromkeys(self._returns.values(), (0, TO_THE_END))
        if hindsight:
            reach |= {name: (0, TO_THE_END) for name in hindsight.goals.values() if name in types}
        super().__init__(placements, types, numbering, reach, fields)

    def _under(self, group: str) -> list[str]:
        return [name for name in self.types if is_under(name, group)]

    def _added_keys(self) -> dict[str, str | None]:
        keys: dict[str, str | None] = {f"next_{name}": name for name in (*self._observations, *self._infos)}
        keys |= dict.fromkeys(["has_next", *self._returns])
        if self._n_step:
            keys["discount"] = None
        if self._hindsight:
            keys["goal_steps"] = None
        return keys

    def keys(self) -> Mapping[str, str | None]:
        if self._hindsight:
            return {**self._hindsight.goals, **super().keys(), **self._added_keys()}
        return {**super().keys(), **self._added_keys()}

    def _check(self, returns_to_go: bool) -> None:
        types, read = self.types, ", ".join(self.types) or "none"
        if not self._observations:
            raise UsageError(f"Transitions need an observation, and the columns read are {read}.")
        if not isinstance(self._hindsight, Hindsight | None):
            raise UsageError(f"Expected hindsight= as a `rollmill.Hindsight`, found {self._hindsight!r:.80}.")
        taken = types.keys() & self._added_keys()
        if taken:
            raise UsageError(f"Transitions have their own {min(taken)!r}. Leave out the column of that name.")
        if returns_to_go and not self._rewards:
            raise UsageError(f"Returns-to-go need a reward, and the columns read are {read}.")
        if returns_to_go or self._n_step:
            for name in self._rewards:
                if not types[name].is_numeric or self.placements.holding(name).has_gaps:
                    raise UsageError(f"{name!r} has gaps or is not numbers of one shape, so it has no sum. Fill it in.")
        if self._hindsight:
            self._check_goals(self._hindsight)

    def _check_goals(self, hindsight: Hindsight) -> None:
        for key, name in hindsight.goals.items():
            if name not in self._observations or self.types[name].shape is None:
                raise UsageError(
                    f"Expected the goal {key!r} to come from an observation column of one shape, among "
                    f"{', '.join(self._observations)}; found {name!r}."
                )
            if key in self._added_keys():
                raise UsageError(f"Transitions have their own {key!r}. Give the goal another key.")
            if key in self.types and self.types[key].shape != self.types[name].shape:
                raise UsageError(
                    f"{key!r} is {self.types[key]}, so {name!r}, which is {self.types[name]}, cannot replace it."
                )
            if key not in self.types and hindsight.share < 1:
                raise UsageError(f"With a share below 1, other samples keep their {key!r}, but no such column is read.")
        if hindsight.reward and (self._rewards != ["reward"] or self.types["reward"].shape != () or self._returns):
            raise UsageError(
                "Hindsight's reward= needs the column `reward`, of one number a step, and no returns_to_go."
            )

    def _last_observed(self, placements: Placements, places: Array, totals: Array) -> Array:
        """The last row that every observation column of these episodes has."""
        if self._has_finals:
            return totals
        rows: Array = np.minimum.reduce([placements.lengths(name, places) - 1 for name in self._observations])
        return rows

    def _without_last_step(self, last_step: LastStep) -> Array:
        """For each place of the selection, whether that episode's last step is no sample."""
        placements = self.placements
        drops = self._last_observed(placements, np.arange(len(placements)), placements.num_steps) < placements.num_steps
        if last_step == "terminal":
            drops &= ~_ends_terminated(placements, np.flatnonzero(drops))
        by_place = np.zeros(len(placements.given), bool)
        by_place[placements.given_places] = drops
        return by_place

    def arrange(self, source: Gatherer, starts: Starts, seed: Seed) -> SampleBatch:
        (places, steps), placements, prepare = starts, source.placements, self.prepare
        totals = placements.num_steps.take(places)
        last_observed = self._last_observed(placements, places, totals)
        reached, last_steps = steps + 1, steps
        if self._n_step:
            ends = totals - self._shortfall
            if self._one_fewer is not None:
                ends -= self._one_fewer[placements.given_places[places]]
            reached = np.minimum(steps + self._n_step, ends)
            last_steps = reached - 1
        next_rows = np.minimum(reached, last_observed)
        goals = None
        if self._hindsight:
            goals = Goals.draw(self._hindsight, steps, last_observed, seed)
        batch: SampleBatch = {}
        added: SampleBatch = {}
        for name in self.types:
            if name in self._observations:
                now, then = source.read_pair(name, places, steps, next_rows)
                batch[name], added[f"next_{name}"] = prepare(name, now), prepare(name, then)
            elif name in self._infos:  # One with a final row starts with what `reset` returned.
                now, then = source.read_pair(
                    name, places, steps, last_steps + placements.lengths(name, places) - totals
                )
                batch[name], added[f"next_{name}"] = prepare(name, now), prepare(name, then)
            elif name in self._rewards:
                batch[name] = self._reward(source, name, starts, last_steps, last_observed, goals)
            elif name in self._flags:
                batch[name] = prepare(name, source.read(name, places, last_steps))
            else:
                batch[name] = prepare(name, source.read(name, places, steps))
        added["has_next"] = reached <= last_observed
        if self._n_step:
            added["discount"] = (self._gamma ** (reached - steps)).astype(self._discount_type(batch))
        for key, name in self._returns.items():
            added[key] = self._return_to_go(source, name, starts)
        batch |= added
        if goals:
            self._put_goals(batch, source, starts, goals)
        for key in self._of_varying_shape:
            batch[key] = list(batch[key])
        return batch

    @cached_property
    def _of_varying_shape(self) -> list[str]:
        return [
            key for key, name in self.keys().items() if name and name in self.types and self.types[name].shape is None
        ]

    def _discount_type(self, batch: SampleBatch) -> np.dtype[np.generic]:
        """That of the rewards, so that a target worked out from both is not widened."""
        if not self._rewards:
            return np.dtype(np.float32)
        rewards: Array = batch[self._rewards[0]]
        return rewards.dtype

    def _reward(
        self, source: Gatherer, name: str, starts: Starts, last_steps: Array, last_observed: Array, goals: Goals | None
    ) -> Array:
        places, steps = starts
        rows = unclamped = steps[:, None]
        if self._n_step:
            unclamped = rows + np.arange(int((last_steps - steps).max(initial=0)) + 1)
            rows = np.minimum(unclamped, last_steps[:, None])
        rewards = source.read(name, places, rows)
        if goals and self._hindsight and self._hindsight.reward:
            (column,) = self._hindsight.goals.values()
            achieved = source.read(column, places, np.minimum(rows + 1, last_observed[:, None]))
            goal = source.read(column, places, goals.rows).repeat(rows.shape[1], axis=0)
            new = np.asarray(self._hindsight.reward(achieved.reshape(goal.shape), goal))
            if new.shape != (rows.size,):
                raise UsageError(f"Expected hindsight's reward= to give {rows.size} numbers, found shape {new.shape}.")
            rewards = goals.replace(rewards.astype(np.result_type(rewards, np.float32)), new.reshape(rows.shape))
        rewards = self.prepare(name, rewards)
        if not self._n_step:
            return rewards[:, 0]
        return discounted_sums(rewards, rows == unclamped, self._gamma)

    def _return_to_go(self, source: Gatherer, name: str, starts: Starts) -> Array:
        def rewards(places: Array, rows: Array) -> Array:
            return self.prepare(name, source.read(name, places, rows))

        stored = self.types[name]
        type = ColumnType.of(np.result_type(stored.numpy_dtype, np.float32), stored.shape)
        work_out = partial(returns_to_go, rewards, source.placements.num_steps, self._gamma)
        return source.read_derived(name, type, work_out, *starts).astype(type.numpy_dtype, copy=False)

    def _put_goals(self, batch: SampleBatch, source: Gatherer, starts: Starts, goals: Goals) -> None:
        assert self._hindsight is not None
        for key, name in self._hindsight.goals.items():
            values = source.read(name, starts.places, goals.rows)
            if key not in self.types:
                batch[key] = self.prepare(name, values)
                continue
            values = self.prepare(key, values)
            for each in batch.keys() & {key, f"next_{key}"}:
                batch[each] = goals.replace(batch[each], values)
        batch["goal_steps"] = (goals.rows - starts.steps) * goals.is_new


def _ends_terminated(placements: Placements, places: Array) -> Array:
    """Which of these episodes end in a terminal state, where no value is bootstrapped from the next observation."""
    ends = np.zeros(len(placements), bool)
    if "terminated" in placements.numeric():
        flagged = Placements(placements.selection, places[placements.lengths("terminated", places) > 0])
        for name, type in flagged.types(flagged.matching("terminated")).items():
            flags = Gatherer(flagged, {name: type}, 0).rows(np.arange(len(flagged)), flagged.lengths(name) - 1)[name]
            ends[flagged.given_places] = np.ma.filled(flags, 0).reshape(len(flagged), -1).any(axis=1)
    return ends
