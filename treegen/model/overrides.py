"""Detection of override rules: those in a user-written scorecard that are meant to decide the class alone."""

import numpy as np

from treegen.model.ensemble import Ensemble

_MIN_OVERRIDE_LOG_ODDS = 5.0  # 145 points on the default scale.


def find_override_rules(model: Ensemble) -> list[int]:
    """Return the numbers of the rules whose points outweigh the starting points and all the ordinary rules together."""
    if model.schema.is_regression:
        return []
    transform = model.transform
    threshold = transform.cutoff.score if transform.cutoff else 0.0
    magnitudes = {tree.rule.number: float(np.abs(tree.value).max()) for tree in model.trees}
    ordinary_total = float(np.abs(np.subtract(transform.base, threshold)).max())
    for magnitude in sorted(magnitudes.values()):
        if magnitude > max(ordinary_total, _MIN_OVERRIDE_LOG_ODDS * transform.scale):
            return sorted(number for number, other in magnitudes.items() if other >= magnitude)
        ordinary_total += magnitude
    return []
