"""Ranking the features at each node by their candidate splits."""

import numpy as np

from treegen.jit.decorators import jit_kernel
from treegen.jit.threads import get_thread_count, run_parallel
from treegen.model.structure import Array
from treegen.training.tree.kernels.entries import MIN_PARALLEL_ENTRIES
from treegen.training.tree.kernels.records import SplitSettings

# C4.5's tolerances for a gain just below the average, and for ties in gain ratio.
_AVERAGE_GAIN_TOLERANCE = 1e-3
_GAIN_RATIO_TOLERANCE = 1e-6


def rank_features(
    candidates: Array, nodes: Array, settings: SplitSettings, is_in_average_gain: Array, top_k: int
) -> tuple[Array, Array]:
    """Return each node's best features, int64 (n_nodes, top_k) padded with -1, and their scores, best first.

    Ties go to the lower feature index. `is_in_average_gain`, bool (n_features,), selects those that C4.5 averages.
    """
    ranking = np.empty((len(nodes), top_k), np.int64)
    scores = np.empty((len(nodes), top_k))

    def rank_batch(start: int, worker: int) -> None:
        _rank_candidates(
            candidates, nodes, settings, is_in_average_gain, ranking, scores, start, min(start + step, len(nodes))
        )

    step = 1 + MIN_PARALLEL_ENTRIES // (2 * max(len(candidates), 1))  # Nodes per task.
    run_parallel(rank_batch, range(0, len(nodes), step), get_thread_count() if len(nodes) > step else 1)
    return ranking, scores


@jit_kernel
def _rank_candidates(
    candidates: Array,
    nodes: Array,
    settings: SplitSettings,
    is_in_average_gain: Array,
    ranking: Array,
    scores: Array,
    start: int,
    stop: int,
) -> None:
    is_guarded = settings.average_gain_guard and settings.gain_ratio
    for index in range(start, stop):
        node = nodes[index]
        best = ranking[index]
        best_scores = scores[index]
        for rank in range(len(best)):
            best[rank] = -1
            best_scores[rank] = -np.inf
        min_gain = -np.inf if settings.allow_zero_gain else node.tolerance
        if settings.min_gain > 0:
            min_gain = settings.min_gain * node.split_weight - node.tolerance
        if is_guarded:
            total = 0.0
            count = 0
            for feature in range(len(candidates)):
                if candidates[feature, index].branches and is_in_average_gain[feature]:
                    total += candidates[feature, index].gain
                    count += 1
            min_gain = max(min_gain, total / count - _AVERAGE_GAIN_TOLERANCE * node.split_weight) if count else np.inf
        inverse_weight = 1 / node.split_weight
        tolerance = _GAIN_RATIO_TOLERANCE if is_guarded else node.tolerance / node.split_weight
        for feature in range(len(candidates)):
            candidate = candidates[feature, index]
            if not (candidate.branches and candidate.gain > min_gain):
                continue
            if settings.gain_ratio:
                score = candidate.gain / (node.split_weight * candidate.split_information)
            else:
                score = candidate.gain * inverse_weight
            rank = len(best)
            while rank > 0 and score > best_scores[rank - 1] + tolerance:
                rank -= 1
                if rank + 1 < len(best):
                    best[rank + 1] = best[rank]
                    best_scores[rank + 1] = best_scores[rank]
            if rank < len(best):
                best[rank] = feature
                best_scores[rank] = score
