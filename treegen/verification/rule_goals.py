"""Regions to probe a rule list in, which the SAT solver finds: for each rule, each condition and each overlap."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np

from treegen.inference.rule_kernel import find_rule_leaves
from treegen.model import conditions
from treegen.model.conditions import CategorySet, Condition, Interval, Region, decode_value, generate_example_value
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import (
    SCORE_INDEX,
    AtomicFormula,
    CompoundFormula,
    Formula,
    get_subject,
    get_subject_domain,
    iter_atoms,
    negate_formula,
)
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array
from treegen.solver.encoding import FALSE, TRUE, ClauseEncoder
from treegen.solver.rule_lists import RuleListSolver
from treegen.solver.sat import SatSolver
from treegen.verification.probes import iter_split_trials

_OUTCOME_BITS = 3  # Predictions are told apart by this many bits of their index, which bounds the encoding's size.
_OVERLAP_BUDGET = 200_000  # Goals times the length of the list, to which the time of a query is proportional.
_MAX_FULLY_SOLVED_NODES = 64
_TRIALS_PER_BATCH = 1_000
_GUESSES_PER_TRIAL = 64


class ProbeGoal(NamedTuple):
    region: Region  # Every row in it takes the same path through the rules, if its score is in the region too.
    fixed_indices: frozenset[int]  # The features on which the purpose of the goal depends.
    trial_index: int | None = None  # The feature to try `raw_values` in.
    raw_values: tuple[Any, ...] = ()
    target_score: float | None = None  # A threshold of the score, which the row should be as near to as possible.


class _ConditionTrial(NamedTuple):
    """Values to try in one condition of a rule, where that condition alone determines whether the rule matches."""

    node: int
    requirement: Formula
    atom: AtomicFormula
    raw_values: tuple[Any, ...]
    target_score: float | None


class GoalFinder:
    def __init__(self, model: Ensemble) -> None:
        assert model.rule_list is not None
        self._model = model
        self._rules = model.rule_list
        self._seen_indices: set[int] = set()

    def _create_solver(self) -> RuleListSolver:
        """Return a new solver, since each query assigns every variable that earlier ones have added."""
        solver = RuleListSolver(self._rules, has_integer_score=self._model.scorer.has_integer_scores)
        if self._model.inner:
            low, high = self._model.inner.compute_score_bounds()
            bounds = Interval(math.nextafter(low, -math.inf), high, missing=False)
            solver.encoder.clauses.append([solver.encoder.encode_condition(SCORE_INDEX, bounds)])
        return solver

    @cached_property
    def rule_goals(self) -> dict[int, ProbeGoal]:
        """A goal for each leaf that some row reaches."""
        solver = self._create_solver()
        goals = {leaf: self._find_goal(solver, leaf, [solver.fires[leaf]]) for leaf in self._rules.traversal.leaves}
        return {leaf: goal for leaf, goal in goals.items() if goal}

    def find_overlap_goals(self) -> list[ProbeGoal]:
        """Return goals in which a rule fires and later rules match too, where a change of their order shows."""
        rules = self._rules
        solver = self._create_solver()
        outcomes = [(label,) if not rules.n_children[node] else node for node, label in enumerate(rules.predictions)]
        goals = []
        for siblings in rules.traversal.children:
            for position, node in enumerate(siblings[:-1]):
                later = [other for other in siblings[position + 1 : -1] if outcomes[other] != outcomes[node]]
                for _ in range(max(_OVERLAP_BUDGET // rules.n_nodes**2, 1)):
                    selector = solver.encoder.create_variable()
                    solver.encoder.clauses.append([-selector, *(solver.matches[other] for other in later)])
                    assignment = solver.sat.find_assignment([selector, solver.fires[node]])
                    solver.encoder.clauses.append([-selector])
                    if assignment is None:
                        break
                    region = solver.encoder.decode_region(assignment)
                    covered = [other for other in later if assignment(solver.matches[other])]
                    goals.append(ProbeGoal(region, self._list_tested_indices([node, *covered])))
                    later = [other for other in later if not assignment(solver.matches[other])]
        return goals

    def find_condition_goals(self) -> list[ProbeGoal]:
        """Return goals at each condition's thresholds and categories, where that condition decides the outcome."""
        trials = list(self._iter_condition_trials())
        goals: list[ProbeGoal | None] = [None] * len(trials)
        if self._rules.n_nodes > _MAX_FULLY_SOLVED_NODES:
            goals = self._adapt_rule_goals(trials)
        solver = self._create_solver()
        changes_outcome = self._encode_outcome_changes(solver)
        results = []
        for trial, goal in zip(trials, goals, strict=True):
            if goal is None:
                required = [solver.is_evaluated[trial.node], solver.encoder.encode_formula(trial.requirement)]
                goal = self._find_goal(solver, trial.node, required, changes_outcome[trial.node])
            if goal:
                index = None if trial.atom.feature_index == SCORE_INDEX else trial.atom.feature_index
                results.append(
                    goal._replace(trial_index=index, raw_values=trial.raw_values, target_score=trial.target_score)
                )
        return results

    def _iter_condition_trials(self) -> Iterator[_ConditionTrial]:
        for siblings in self._rules.traversal.children:
            for node in siblings[:-1]:
                for atom, context in _iter_decisive_atoms(self._rules.formulas[node], ()):
                    for condition, raw_values, target_score in self._iter_atom_trials(atom):
                        requirement = CompoundFormula(True, (*context, AtomicFormula(atom.feature_index, condition)))
                        yield _ConditionTrial(node, requirement, atom, raw_values, target_score)
                    self._seen_indices.add(atom.feature_index)

    def _adapt_rule_goals(self, trials: list[_ConditionTrial]) -> list[ProbeGoal | None]:
        """Return a goal for each trial for which a cheap guess works: the goal of a rule, with the trial's values.

        A query of the whole list takes time in proportion to its length, and each rule has a dozen trials.
        """
        rules = self._rules
        schema = rules.schema
        leaves = list(self.rule_goals)
        donors = [self.rule_goals[leaf].region for leaf in leaves]
        donor_columns = {
            index: np.array([generate_example_value(get_subject(schema, index), item[index]) for item in donors], float)
            for index in rules.subject_indices
        }
        ranks = np.argsort([node for node, _ in rules.traversal.iter_preorder()])
        labels = np.unique(np.array(rules.predictions), return_inverse=True)[1]
        rng = np.random.default_rng(0)
        goals: list[ProbeGoal | None] = []
        for batch in batched(trials, _TRIALS_PER_BATCH, strict=False):
            nodes = np.array([trial.node for trial in batch])[:, None]
            own_donors = np.searchsorted(ranks[leaves], ranks[nodes]).clip(max=len(leaves) - 1)
            choices = rng.integers(own_donors, len(leaves), (len(batch), _GUESSES_PER_TRIAL))
            choices[:, :1] = own_donors
            regions = [self._solve_alone(trial, donors[own]) for trial, own in zip(batch, choices[:, 0], strict=True)]
            columns = {index: column[choices] for index, column in donor_columns.items()}
            for row, region in enumerate(regions):
                for index, condition in region.items():
                    columns[index][row] = generate_example_value(get_subject(schema, index), condition)
            reached = self._find_leaves(columns)
            # Where the row matches the rule, it must not fall through to the same prediction if the condition fails.
            for row, trial in enumerate(batch):
                index, condition, _ = trial.atom
                column = columns[index]
                if regions[row] and condition.contains(column[row, 0]):
                    column[row] = _generate_failing_value(schema, trial.atom)
            next_reached = self._find_leaves(columns)
            is_valid = ((reached == nodes) | (reached == next_reached)) & (ranks[next_reached] > ranks[nodes])
            is_valid &= (labels[next_reached] != labels[nodes]) & (rules.parent[next_reached] == rules.parent[nodes])
            is_valid &= rules.n_children[nodes] == 0
            for trial, region, valid, row_choices in zip(batch, regions, is_valid, choices, strict=True):
                goal = ProbeGoal(donors[row_choices[valid.argmax()]] | region, self._list_tested_indices([trial.node]))
                goals.append(goal if region and valid.any() else None)
        return goals

    def _find_leaves(self, columns: dict[int, Array]) -> Array:
        """Return the leaf of each row of `columns`, whose arrays are all (n_trials, n_guesses)."""
        first = next(iter(columns.values()))
        flat_columns = {index: column.ravel() for index, column in columns.items()}
        return find_rule_leaves(self._rules, flat_columns, first.size).reshape(first.shape)

    def _solve_alone(self, trial: _ConditionTrial, preferred: Region) -> Region:
        """Return a region that meets the requirement of `trial`, within `preferred` where it can be, or else {}."""
        encoder = ClauseEncoder(self._rules.schema, has_integer_score=self._model.scorer.has_integer_scores)
        required = encoder.encode_formula(trial.requirement)
        indices = dict.fromkeys(atom.feature_index for atom in iter_atoms(trial.requirement))
        literals = [encoder.encode_condition(i, preferred[i]) for i in indices if i != trial.atom.feature_index]
        assignment = SatSolver(encoder).find_assignment([required], literals)
        return encoder.decode_region(assignment) if assignment else {}

    def _find_goal(
        self, solver: RuleListSolver, node: int, required: list[int], preferred: int = TRUE
    ) -> ProbeGoal | None:
        assignment = solver.sat.find_assignment(required, [preferred])
        if assignment is None:
            return None
        return ProbeGoal(solver.encoder.decode_region(assignment), self._list_tested_indices([node]))

    def _list_tested_indices(self, nodes: list[int]) -> frozenset[int]:
        return frozenset(atom.feature_index for node in nodes for atom in iter_atoms(self._rules.formulas[node]))

    def _encode_outcome_changes(self, solver: RuleListSolver) -> dict[int, int]:
        """Return, for each node but the last of a group, a literal: the prediction depends on whether it matches."""
        rules = self._rules
        encoder = solver.encoder
        labels = list(dict.fromkeys(rules.predictions[leaf] for leaf in rules.traversal.leaves))
        outcomes = {label: outcome for outcome, label in enumerate(labels)}
        bits = range(min((len(labels) - 1).bit_length(), _OUTCOME_BITS))
        from_node: dict[int, list[int]] = {}  # The bits of the outcome if evaluation starts at the node.
        changes = {}
        for node in reversed(range(1, rules.n_nodes)):
            if children := rules.traversal.children[node]:
                matched = from_node[children[0]]
            else:
                matched = [TRUE if outcomes[rules.predictions[node]] >> bit & 1 else FALSE for bit in bits]
            if node == rules.traversal.children[rules.traversal.parent[node]][-1]:
                from_node[node] = matched
                continue
            pairs = list(zip(matched, from_node[node + 1], strict=True))
            from_node[node] = [encoder.encode_choice(solver.matches[node], *pair) for pair in pairs]
            changes[node] = encoder.encode_or(encoder.encode_choice(first, -second, second) for first, second in pairs)
        return changes

    def _iter_atom_trials(self, atom: AtomicFormula) -> Iterator[tuple[Condition, tuple[Any, ...], float | None]]:
        condition = atom.condition
        if atom.feature_index == SCORE_INDEX:
            assert isinstance(condition, Interval)
            for threshold in filter(math.isfinite, (condition.low, condition.high)):
                yield Interval(-math.inf, threshold, missing=False), (), threshold
                yield Interval(threshold, math.inf, missing=False), (), threshold
            return
        feature = get_subject(self._rules.schema, atom.feature_index)
        trials = _list_condition_trials(feature, condition, is_first_use=atom.feature_index not in self._seen_indices)
        for trial, raw_values in trials.items():
            yield trial, tuple(raw_values), None


def _generate_failing_value(schema: Schema, atom: AtomicFormula) -> float:
    domain = get_subject_domain(schema, atom.feature_index)
    parts = (conditions.intersect_conditions(domain, part) for part in conditions.list_complement(atom.condition))
    failing = next(part for part in parts if not conditions.is_empty(part))
    return generate_example_value(get_subject(schema, atom.feature_index), failing, prefer_integer=True)


def _iter_decisive_atoms(
    formula: Formula, context: tuple[Formula, ...]
) -> Iterator[tuple[AtomicFormula, tuple[Formula, ...]]]:
    """Yield each atom with the formulas that must hold for it alone to determine `formula`."""
    if isinstance(formula, AtomicFormula):
        yield formula, context
        return
    neutral = formula.operands if formula.is_conjunction else tuple(map(negate_formula, formula.operands))
    for position, operand in enumerate(formula.operands):
        yield from _iter_decisive_atoms(operand, (*context, *neutral[:position], *neutral[position + 1 :]))


def _list_condition_trials(feature: Feature, condition: Condition, *, is_first_use: bool) -> dict[Condition, list[Any]]:
    if isinstance(condition, CategorySet):
        branches = dict.fromkeys(sorted(condition.codes), 1)
        return dict(iter_split_trials(feature, math.nan, branches, 0, is_first_use=is_first_use))
    thresholds = [bound for bound in (condition.low, condition.high) if math.isfinite(bound)] or [math.inf]
    trials = dict(chain(*(iter_split_trials(feature, x, {}, 0, is_first_use=is_first_use) for x in thresholds)))
    if thresholds == [math.inf]:  # It tests only whether the value is missing.
        trials[Interval(missing=False)] = [decode_value(feature, generate_example_value(feature, Interval()))]
    return trials
