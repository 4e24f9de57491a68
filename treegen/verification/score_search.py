"""A local search for rows whose real score puts them where a policy's probe goals are.

The solver treats the score as a free variable. An exact search over an ensemble would take minutes for each goal.
"""

import numpy as np

from treegen.inference.predictor import Predictions
from treegen.inference.rule_kernel import find_rule_leaves
from treegen.model.conditions import Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import SCORE_INDEX
from treegen.model.structure import Array
from treegen.verification.rule_goals import ProbeGoal

_MAX_CANDIDATES = 20_000  # Divided among the goals.
_MAX_CANDIDATES_PER_GOAL = 96
_N_STEPS = 80


def move_rows_to_scores(
    model: Ensemble, goals: list[ProbeGoal], columns: dict[int, Array], donors: dict[int, Array]
) -> dict[int, Array]:
    """Return `columns`, float64 (n_goals,) by feature index, with values from `donors` that approach each goal's score.

    `columns` also holds a score in each goal's region. A row keeps the rule that it would reach with that score.
    """
    assert model.inner and model.rule_list
    inner = model.inner
    n_candidates = min(max(_MAX_CANDIDATES // len(goals), 1), _MAX_CANDIDATES_PER_GOAL)
    n_rows = len(goals) * n_candidates
    rows = {index: column.repeat(n_candidates) for index, column in columns.items()}
    leaves = find_rule_leaves(model.rule_list, rows, n_rows)
    intervals = [goal.region[SCORE_INDEX] for goal in goals]
    low, high = np.array([item[:2] for item in intervals if isinstance(item, Interval)]).repeat(n_candidates, 0).T
    target = np.array([goal.target_score for goal in goals], float).repeat(n_candidates)
    is_free = {
        index: np.array([index not in goal.fixed_indices for goal in goals]).repeat(n_candidates) for index in donors
    }
    min_score, max_score = inner.compute_score_bounds()

    def compute_cost(candidates: dict[int, Array]) -> Array:
        scores = Predictions(inner, candidates, n_rows).scores[:, inner.event_score_index]
        is_outside = (scores <= low) | (scores > high)
        distance = np.where(is_outside, max_score - min_score + np.abs(scores - scores.clip(low, high)), 0)
        return distance + np.nan_to_num(np.abs(scores - target))

    rng = np.random.default_rng(0)
    cost = compute_cost(rows)
    n_donors = len(next(iter(donors.values())))
    distinct = {index: np.unique(values) for index, values in donors.items()}  # Most donors share a default value.
    for step in range(_N_STEPS):
        if not cost.any():
            break
        donor_rows = rng.integers(0, n_donors, n_rows)
        rate = 1.0 if step % 8 == 0 else 1.5 / len(donors)  # A whole donor row reaches one leaf of a deep tree.
        proposal = dict(rows)
        for index, values in donors.items():
            drawn = values[donor_rows] if rate == 1 else rng.choice(distinct[index], n_rows)
            proposal[index] = np.where(is_free[index] & (rng.random(n_rows) < rate), drawn, rows[index])
        new_cost = compute_cost(proposal)
        # Early steps may move away from the target, so that the candidates reach different local optima.
        slack = (max_score - min_score) * max(0.5 - step / _N_STEPS, 0) ** 2 * (np.arange(n_rows) % 2) * (cost > 1e-9)
        is_accepted = (new_cost <= cost + slack) & (find_rule_leaves(model.rule_list, proposal, n_rows) == leaves)
        rows = {index: np.where(is_accepted, proposal[index], rows[index]) for index in rows}
        cost = np.where(is_accepted, new_cost, cost)
    best = np.arange(len(goals)) * n_candidates + cost.reshape(len(goals), -1).argmin(axis=1)
    return {index: column[best] for index, column in rows.items()}
