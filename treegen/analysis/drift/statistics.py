"""The measures of size and significance that the drift tests use."""

import numpy as np

from treegen.model.structure import Array

PSI_THRESHOLD = 0.1  # The conventional threshold for a moderate shift.


def compute_psi(old_counts: Array, new_counts: Array) -> float:
    """Return the population stability index of two (n_bins,) counts. Each used bin gets 0.5 more, to avoid log(0)."""
    is_used = (old_counts > 0) | (new_counts > 0)
    old, new = ((counts[is_used] + 0.5) / (counts[is_used] + 0.5).sum() for counts in (old_counts, new_counts))
    return float((new - old) @ np.log(new / old))


def compute_half_g_statistic(old: Array, old_total: Array | float, new: Array, new_total: Array | float) -> Array:
    """Return half the G statistic for `old` / `old_total` against `new` / `new_total`: about -log(p), or less."""
    pooled = (old + new) / np.maximum(old_total + new_total, 1e-300)
    statistic = np.zeros(np.shape(pooled))
    for observed, n_rows in ((old, old_total), (new, new_total)):
        for count, expected in ((observed, n_rows * pooled), (n_rows - observed, n_rows * (1 - pooled))):
            statistic += count * np.log(np.maximum(count, 1e-300) / np.maximum(expected, 1e-150))
    return statistic


def compute_odds_ratio(first: float, second: float) -> float:
    """Return the odds of the larger of two rates divided by those of the smaller."""
    low, high = sorted([first * (1 - second), second * (1 - first)])
    return high / max(low, 1e-300)
