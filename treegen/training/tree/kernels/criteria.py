"""Split criteria. A split's gain is the purity of its branches minus that of its node.

With class totals t and weight W, purity is Σ t·log2 t - W·log2 W for entropy, and Σ t² / W for Gini. Both equal
-W × impurity, up to terms that cancel. Squared error uses the second formula with one total: Σ (y - mean).
For a deviance, the total is Σ y, and purity is 2·t·ln(t / W) for Poisson and -2·W·ln(t / W) for gamma.
"""

import numpy as np

from treegen.jit.decorators import jit_inline, jit_inline_fma, jit_subroutine
from treegen.model.structure import Array
from treegen.training.tree.kernels.records import SplitSettings

_MIN_BRANCH_FRACTION = 1e-12  # A smaller part of a total is rounding error.
_BIN_CENTERS = 1 + (np.arange(256) + 0.5) / 256
_RECIPROCALS = 1 / _BIN_CENTERS
_LOGS = np.log2(_BIN_CENTERS)
_ONE_BITS = 1023 << 52
_MANTISSA_MASK = (1 << 52) - 1
_C1, _C2, _C3, _C4, _C5 = ((-1) ** (power + 1) / power / np.log(2) for power in range(1, 6))


@jit_inline_fma
def compute_n_log_n(n: float) -> float:
    """Return n·log2(n), accurate to about the last digit. This dominates the run time of weighted entropy."""
    # A table for the first eight mantissa bits and a short series for the rest are faster than the C library's log2.
    bits = np.float64(n).view(np.int64)
    index = (bits >> 44) & 255
    r = np.int64((bits & _MANTISSA_MASK) | _ONE_BITS).view(np.float64) * _RECIPROCALS[index] - 1
    series = r * (_C1 + r * _C2) + r * r * r * (_C3 + r * (_C4 + r * _C5))
    return n * (((bits >> 52) - 1023) + _LOGS[index] + series) if n > 0 else 0.0


def build_n_log_n_table(max_count: int) -> Array:
    counts = np.arange(max_count + 1.0)
    counts[1:] *= np.log2(counts[1:])
    return counts


@jit_inline
def compute_purity_term(total: float, entropy: bool | np.bool_) -> float:
    return compute_n_log_n(total) if entropy else total * total


@jit_inline
def combine_purity_terms(terms: float, split_weight: float, entropy: bool | np.bool_) -> float:
    if entropy:
        return terms - compute_n_log_n(split_weight)
    return terms / split_weight if split_weight > 0 else 0.0


@jit_inline
def compute_deviance_purity(total: float, split_weight: float, poisson: bool) -> float:
    if total <= 0 or split_weight <= 0:
        return 0.0
    return 2 * (total if poisson else -split_weight) * np.log(total / split_weight)


@jit_inline
def compute_deviance_split_purity(left: float, left_weight: float, total: float, weight: float, poisson: bool) -> float:
    """A branch whose targets are all 0 is not allowed, since it would make any later event impossible."""
    if min(left, total - left) <= _MIN_BRANCH_FRACTION * total:
        return -np.inf
    left_purity = compute_deviance_purity(left, left_weight, poisson)
    return left_purity + compute_deviance_purity(total - left, weight - left_weight, poisson)


@jit_subroutine
def compute_class_purity(totals: Array, split_weight: float, entropy: bool | np.bool_) -> float:
    terms = 0.0
    for total in totals:
        terms += compute_purity_term(total, entropy)
    return combine_purity_terms(terms, split_weight, entropy)


@jit_inline
def compute_purity(totals: Array, split_weight: float, settings: SplitSettings) -> float:
    if settings.poisson or settings.gamma:
        return compute_deviance_purity(totals[0], split_weight, settings.poisson)
    return compute_class_purity(totals, split_weight, settings.entropy)


@jit_subroutine
def compute_split_purity(
    left: Array, left_weight: float, totals: Array, split_weight: float, settings: SplitSettings
) -> float:
    """Return the purity of `left` plus that of `totals - left`."""
    if settings.poisson or settings.gamma:
        return compute_deviance_split_purity(left[0], left_weight, totals[0], split_weight, settings.poisson)
    entropy = settings.entropy
    left_terms = right_terms = 0.0
    for k in range(len(totals)):
        if entropy and totals[k] == 0:  # Most classes are absent from deep nodes, and logarithms are slow.
            continue
        left_terms += compute_purity_term(left[k], entropy)
        right_terms += compute_purity_term(totals[k] - left[k], entropy)
    left_purity = combine_purity_terms(left_terms, left_weight, entropy)
    return left_purity + combine_purity_terms(right_terms, split_weight - left_weight, entropy)


@jit_inline
def compute_entropy_term(fraction: float) -> float:
    """Return the term of the split information for a branch with this `fraction` of the weight."""
    return -compute_n_log_n(fraction)
