"""A rule's net gain is its log likelihood gain, less a penalty for selection bias and a fraction for complexity."""

import math

from treegen.training.binned.binning import MISSING_BIN
from treegen.training.binned.rules import BinnedRule

# A condition's cost is the log of the number of equally simple conditions.
ABSOLUTE_PENALTY = 0.5  # The gain that is subtracted per unit of cost.
RELATIVE_PENALTY = 0.01  # The fraction of the gain that is subtracted per unit of cost.
CATEGORY_COST = 1.5  # A set of categories costs this many times the log of the number of sets of its size.
OR_MISSING_PENALTY = 1.0  # Multiplies the squared number of a rule's conditions that say "or missing".
LENGTH_DISCOUNT = 0.97  # The gain is multiplied by this for each condition after the first.


def compute_column_cost(n_columns: int) -> float:
    """Return the gain that is subtracted for the choice of a column, for each condition after the first."""
    return math.log(n_columns + 1)


def compute_net_gain(rule: BinnedRule, gain: float, n_columns: int) -> float:
    n_extra = len(rule) - 1
    cost = 0.0
    n_with_missing = 0
    for condition in rule:
        cost += condition.cost
        if n_extra and condition.mask_bytes[MISSING_BIN]:  # A single condition can be written as its negation.
            n_with_missing += any(condition.mask_bytes[1:])
    penalty = ABSOLUTE_PENALTY * cost + n_extra * compute_column_cost(n_columns)
    penalty += OR_MISSING_PENALTY * n_with_missing**2
    return gain * LENGTH_DISCOUNT**n_extra / (1 + RELATIVE_PENALTY * cost) - penalty
