"""Finding rows with extreme scores by coordinate ascent, which refutes most false claims about a large ensemble."""

from collections.abc import Iterator

import numpy as np

from treegen.inference.predictor import Predictions
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import ALWAYS, SCORE_INDEX
from treegen.model.rule_list import build_flat_rule_list
from treegen.model.structure import Array
from treegen.policy.claims import Claim

_N_STARTS = 48
_N_SWEEPS = 5
_MAX_CANDIDATES = 64  # The values of one feature that a step tries.


def iter_extreme_rows(model: Ensemble, claim: Claim, values: dict[int, Array]) -> Iterator[dict[int, float]]:
    """Yield the rows with the highest and the lowest score found under the claim's conditions, if any meets them.

    `values` has the encoded values to choose from, by feature index.
    """
    scorer = model.scorer
    conditions = build_flat_rule_list(claim.schema, [claim.conditions, ALWAYS])
    rng = np.random.default_rng(0)
    signs = np.resize([1.0, -1.0], _N_STARTS)

    def compute_merit(columns: dict[int, Array], n_candidates: int) -> Array:
        n_rows = _N_STARTS * n_candidates
        scores = Predictions(scorer, columns, n_rows).scores[:, scorer.event_score_index].copy()
        is_met = find_leaf_indices(conditions, columns | {SCORE_INDEX: scores}, n_rows) == 1
        return np.where(is_met, scores * signs.repeat(n_candidates), -np.inf).reshape(_N_STARTS, n_candidates)

    rows = {index: rng.choice(choices, _N_STARTS) for index, choices in values.items()}
    for _ in range(_N_SWEEPS):
        for index, choices in values.items():
            candidates = rng.permuted(np.tile(choices, (_N_STARTS, 1)), axis=1)[:, :_MAX_CANDIDATES]
            candidates = np.column_stack([candidates, rows[index]])
            width = candidates.shape[1]
            merit = compute_merit(
                {key: row.repeat(width) for key, row in rows.items()} | {index: candidates.ravel()}, width
            )
            rows[index] = candidates[np.arange(_N_STARTS), merit.argmax(axis=1)]
    merit = compute_merit(rows, 1)[:, 0]
    for sign in (1, -1):
        best = int(np.where(signs == sign, merit, -np.inf).argmax())
        if np.isfinite(merit[best]):
            yield {index: float(row[best]) for index, row in rows.items()}
