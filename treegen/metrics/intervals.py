"""95% confidence intervals."""

import math
from statistics import NormalDist

_Z_CRITICAL = NormalDist().inv_cdf(0.975)


def compute_wilson_interval(proportion: float, n: float) -> tuple[float, float]:
    """Return the Wilson score interval, which remains valid for small `n` and for proportions of 0 and 1."""
    center = proportion + _Z_CRITICAL**2 / (2 * n)
    margin = _Z_CRITICAL * math.hypot(math.sqrt(max(proportion * (1 - proportion), 0) / n), _Z_CRITICAL / (2 * n))
    denominator = 1 + _Z_CRITICAL**2 / n
    return max(0.0, (center - margin) / denominator), min(1.0, (center + margin) / denominator)


def compute_mean_interval(mean: float, std: float, n: float) -> tuple[float, float] | None:
    """Return the t interval for `mean`, or None if `n` < 2. `std` is the population standard deviation (ddof=0)."""
    if n < 2:
        return None
    margin = _compute_t_critical(n - 1) * std / math.sqrt(n - 1)
    return mean - margin, mean + margin


def _compute_t_critical(dof: float) -> float:
    """Return the 0.975 quantile of Student's t with `dof` degrees of freedom, within 1%, without needing SciPy."""
    if dof < 4:
        return (12.706, 4.303, 3.182)[int(dof) - 1]
    return _Z_CRITICAL + (2.3723 + (2.8225 + 2.5558 / dof) / dof) / dof
