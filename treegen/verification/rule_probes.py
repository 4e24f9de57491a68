"""Probes for a rule list or a policy, and the choice of a probe generator for any model."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from treegen.model.conditions import build_true_condition, decode_value, generate_example_value
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import SCORE_INDEX, get_subject
from treegen.model.structure import Array
from treegen.verification.probes import (
    PackedProbeGenerator,
    ProbeGenerator,
    ProbeRow,
    is_large_ensemble,
    is_rounding_sensitive,
)
from treegen.verification.rule_goals import GoalFinder, ProbeGoal
from treegen.verification.score_search import move_rows_to_scores

_MAX_DONOR_ROWS = 5_000


@lru_cache(maxsize=1)  # Solving takes seconds for thousands of rules, and a check asks several times.
def create_probe_generator(model: Ensemble) -> ProbeGenerator:
    if model.rule_list:
        return RuleProbeGenerator(model)
    return PackedProbeGenerator(model) if is_large_ensemble(model) else ProbeGenerator(model)


class RuleProbeGenerator(ProbeGenerator):
    """Generates rows for each rule, each of its conditions, and its overlaps with later rules.

    For a policy, the inner model's probes are added, since its scores are an output whichever rule fires.
    """

    def __init__(self, model: Ensemble) -> None:
        super().__init__(model)
        self._finder = GoalFinder(model)
        self._inner = model.inner and create_probe_generator(model.inner)

    def generate_leaf_rows(self, *, robust_only: bool = False) -> list[ProbeRow]:
        rows = [
            row
            for goal, row in self._rule_rows
            if not (robust_only and any(map(is_rounding_sensitive, goal.region.values())))
        ]
        if self._inner:
            rows += self._widen_inner_rows(self._inner.generate_leaf_rows(robust_only=robust_only))
        return rows

    def generate_typed_rows(self) -> list[ProbeRow]:
        rows = super().generate_typed_rows() + [row for _, row in self._overlap_rows]
        rows += [row for goal, row in self._condition_rows if goal.trial_index is None]
        return rows + self._widen_inner_rows(self._inner_rows)

    def generate_unusual_text_rows(self) -> list[ProbeRow]:
        inner_rows = self._inner.generate_unusual_text_rows() if self._inner else []
        return super().generate_unusual_text_rows() + self._widen_inner_rows(inner_rows)

    def _iter_split_trials(
        self, seen: set[int], features: set[int] | None = None
    ) -> Iterator[tuple[int, ProbeRow, list[Any]]]:
        for goal, row in self._condition_rows:
            if goal.trial_index is not None and (features is None or goal.trial_index in features):
                yield goal.trial_index, row, list(goal.raw_values)

    @cached_property
    def _rule_rows(self) -> list[tuple[ProbeGoal, ProbeRow]]:
        return self._build_goal_rows(list(self._finder.rule_goals.values()))

    @cached_property
    def _overlap_rows(self) -> list[tuple[ProbeGoal, ProbeRow]]:
        return self._build_goal_rows(self._finder.find_overlap_goals())

    @cached_property
    def _condition_rows(self) -> list[tuple[ProbeGoal, ProbeRow]]:
        return self._build_goal_rows(self._finder.find_condition_goals())

    @cached_property
    def _inner_rows(self) -> list[ProbeRow]:
        return self._inner.generate_typed_rows() if self._inner else []

    def _widen_inner_rows(self, rows: list[ProbeRow]) -> list[ProbeRow]:
        """Return the inner model's `rows` with a value for each input that only the policy has."""
        positions = [self._input_indices[index] for index in self._model.scorer.input_indices]
        widened = [self._default_row.copy() for _ in rows]
        for new_row, row in zip(widened, rows, strict=True):
            for position, value in zip(positions, row, strict=True):
                new_row[position] = value
        return widened

    def _build_goal_rows(self, goals: list[ProbeGoal]) -> list[tuple[ProbeGoal, ProbeRow]]:
        model = self._model
        assert model.rule_list is not None
        if not (goals and SCORE_INDEX in model.rule_list.subject_indices and model.scorer.input_indices):
            regions = ({i: item for i, item in goal.region.items() if i != SCORE_INDEX} for goal in goals)
            return list(zip(goals, map(self._build_row, regions), strict=True))
        columns = {}
        for index in (*model.input_indices, SCORE_INDEX):
            feature = get_subject(model.schema, index)
            conditions = (goal.region.get(index, build_true_condition(feature)) for goal in goals)
            columns[index] = np.array([generate_example_value(feature, item) for item in conditions], float)
        columns = move_rows_to_scores(model, goals, columns, self._donor_columns)
        raw_columns = [[decode_value(self._features[i], x) for x in columns[i].tolist()] for i in model.input_indices]
        return list(zip(goals, map(list, zip(*raw_columns, strict=True)), strict=True))

    @cached_property
    def _donor_columns(self) -> dict[int, Array]:
        """A sample of the inner model's probes, encoded. They hold a value on each side of each of its splits."""
        inner = self._model.scorer
        rows = self._inner_rows[:: len(self._inner_rows) // _MAX_DONOR_ROWS + 1]
        columns = {}
        for position, (index, feature) in enumerate(zip(inner.input_indices, inner.inputs, strict=True)):
            values = np.array([feature.encode(row[position], ()) for row in rows], float)
            columns[index] = np.where(np.isinf(values), np.nan, values)  # Not every backend reads infinity as text.
        return columns
