"""Compiled loops over the rows, for the loss and its derivatives.

A `derivatives` array is float64 (2 * n_scores, n_rows): the gradients of the loss, and then its second derivatives.
A `design` is float32 (n_rules, n_rows), as from `BinnedSample.build_design`.
"""

import math
from typing import Any

from treegen.jit.decorators import jit_inline, jit_kernel, jit_reduction, jit_subroutine, uint
from treegen.model.structure import Array
from treegen.training.binned.kernels import GAMMA, IDENTITY, LOGISTIC, POISSON, RuleTable, evaluate_rule

BLOCK_ROWS = 1024  # This many rows of every rule stay in the processor's cache.

_MIN_CURVATURE = 1e-9
_MAX_LOG_MEAN = 50.0


@jit_inline
def _compute_scores(design: Array, points: Array, scores: Array) -> None:
    for k in range(points.shape[1]):
        row_scores = scores[k]
        for row in range(len(row_scores)):
            row_scores[uint(row)] = 0.0
        for rule in range(len(points)):
            values = design[rule]
            rule_points = points[rule, k]
            for row in range(len(row_scores)):
                row_scores[uint(row)] += rule_points * values[uint(row)]


@jit_kernel
def compute_derivatives(
    design: Array, points: Array, link: int, target: Array, weight: Array, derivatives: Array
) -> float:
    """Write `derivatives`, and return the loss. `points` is float64 (n_rules, n_scores)."""
    n_scores = points.shape[1]
    _compute_scores(design, points, derivatives)
    loss = 0.0
    for signed_row in range(len(weight)):
        row = uint(signed_row)
        score = derivatives[0, row]
        if link == IDENTITY:
            error = score - target[row, 0]
            loss += weight[row] * error * error / 2
            derivatives[0, row] = weight[row] * error
            derivatives[1, row] = weight[row]
        elif link == LOGISTIC:
            odds = math.exp(-abs(score))
            p = 0.5 + math.copysign(1 / (1 + odds) - 0.5, score)
            loss += weight[row] * (math.log(1 + odds) + (score + abs(score)) / 2 - score * target[row, 0])
            derivatives[0, row] = weight[row] * (p - target[row, 0])
            derivatives[1, row] = weight[row] * max(p * (1 - p), _MIN_CURVATURE)
        elif link in (POISSON, GAMMA):  # The loss is half the deviance, and the curvature is its expectation.
            mean = math.exp(min(max(score, -_MAX_LOG_MEAN), _MAX_LOG_MEAN))
            ratio = target[row, 0] / mean
            log_ratio = math.log(ratio) if ratio > 0 else 0.0
            curvature = weight[row] * (mean if link == POISSON else 1.0)
            loss += curvature * (ratio * log_ratio - ratio + 1 if link == POISSON else ratio - 1 - log_ratio)
            derivatives[0, row] = curvature * (1 - ratio)
            derivatives[1, row] = curvature
        else:
            for k in range(1, n_scores):
                score = max(score, derivatives[k, row])
            total = 0.0
            for k in range(n_scores):
                loss -= weight[row] * target[row, k] * (derivatives[k, row] - score)
                derivatives[k, row] = math.exp(derivatives[k, row] - score)
                total += derivatives[k, row]
            loss += weight[row] * math.log(total)
            for k in range(n_scores):
                p = derivatives[k, row] / total
                derivatives[k, row] = weight[row] * (p - target[row, k])
                derivatives[n_scores + k, row] = weight[row] * max(p * (1 - p), _MIN_CURVATURE)
    return loss


@jit_reduction
def _compute_dot_product(weights: Array, values: Array) -> Any:
    """Return the sum of the products, in the precision of `weights`."""
    total = weights.dtype.type(0)
    for row in range(len(values)):
        total += weights[uint(row)] * values[uint(row)]
    return total


@jit_subroutine
def _multiply_rows(weights: Array, values: Array, products: Array) -> None:
    for row in range(len(values)):
        products[uint(row)] = weights[uint(row)] * values[uint(row)]


@jit_kernel
def build_normal_equations(design: Array, derivatives: Array, block: Array, gradient: Array, hessian: Array) -> None:
    """Accumulate `gradient` (n_scores, n_rules) and `hessian` (n_scores, n_rules, n_rules).

    `block` is a scratch buffer, float64 (BLOCK_ROWS,).
    """
    n_scores = len(gradient)
    for start in range(0, design.shape[1], BLOCK_ROWS):
        stop = start + BLOCK_ROWS
        for k in range(n_scores):
            for i in range(len(design)):
                gradient[k, i] += _compute_dot_product(derivatives[k, start:stop], design[i, start:stop])
                _multiply_rows(derivatives[n_scores + k, start:stop], design[i, start:stop], block)
                for j in range(i + 1):
                    hessian[k, i, j] += _compute_dot_product(block, design[j, start:stop])
                    hessian[k, j, i] = hessian[k, i, j]


@jit_kernel
def sum_overlaps(
    candidates: RuleTable, design: Array, derivatives: Array, values: Array, products: Array, sums: Array
) -> None:
    """Accumulate the row that each of `candidates` would add to the normal equations of `design`.

    `sums` is (n_candidates, n_rules + 2, n_scores): the Hessian against each rule and itself, and then the gradient.
    `values` and `products` are float32 (BLOCK_ROWS,), which is faster and precise enough to rank candidates.
    """
    n_rules = len(design)
    n_scores = sums.shape[2]
    for start in range(0, design.shape[1], BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, design.shape[1])
        values = values[: stop - start]
        for i in range(len(sums)):
            evaluate_rule(candidates, i, start, values)
            for k in range(n_scores):
                _multiply_rows(derivatives[n_scores + k, start:stop], values, products)
                for j in range(n_rules):
                    sums[i, j, k] += _compute_dot_product(products, design[j, start:stop])
                sums[i, n_rules, k] += _compute_dot_product(products, values)
                sums[i, n_rules + 1, k] += _compute_dot_product(derivatives[k, start:stop], values)


@jit_kernel
def compute_correlations(values: Array, design: Array, row_counts: Array, buffer: Array, correlations: Array) -> float:
    """Write the correlation of one rule's `values` with each rule of `design`, and return the rows that it matches.

    `row_counts` and `buffer` are float64 (n_rows,). The first rule of `design` is the intercept.
    """
    n_rows = _compute_dot_product(row_counts, design[0])
    _multiply_rows(row_counts, values, buffer)
    total = _compute_dot_product(buffer, design[0])
    variance = n_rows * _compute_dot_product(buffer, values) - total * total
    for rule in range(1, len(design)):
        _multiply_rows(row_counts, design[rule], buffer)
        rule_total = _compute_dot_product(buffer, design[0])
        rule_variance = n_rows * _compute_dot_product(buffer, design[rule]) - rule_total * rule_total
        covariance = n_rows * _compute_dot_product(buffer, values) - total * rule_total
        correlations[rule] = covariance / math.sqrt(max(variance * rule_variance, 1e-12))
    support = 0.0
    for row in range(len(values)):
        support += row_counts[uint(row)] * (values[uint(row)] > 0)
    return support
