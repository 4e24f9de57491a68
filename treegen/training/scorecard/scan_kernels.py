"""Compiled loops that find the best condition to add to each rule.

Each row of a histogram has the sums over one bin: the gradients, the second derivatives, the row count, and padding to
a multiple of `VECTOR_SIZE`.
"""

import math
from typing import NamedTuple

from treegen.jit.decorators import jit_inline, jit_inline_always, jit_kernel, uint
from treegen.jit.intrinsics import add_vector
from treegen.model.structure import Array
from treegen.training.binned.binning import MISSING_BIN
from treegen.training.binned.kernels import RuleTable, evaluate_rule

LOWER, UPPER, SLOPE = range(3)  # The kinds of condition: the two sides of a cut, and a slope.
NO_RANK = -1  # The rank of a bin that is on neither side.
VECTOR_SIZE = 4  # `_fill_histograms` writes this many lanes out.

_COLUMN_BLOCK_SIZE = 32  # The histograms of this many columns stay in the processor's cache.


class BinLayout(NamedTuple):
    first_bin: Array  # int64 (n_columns + 1,): each column's offset in the concatenated bins.
    is_ordered: Array  # bool (n_columns,)
    direction: Array  # int64 (n_columns,): 1 or -1 for a monotone column, or 0.
    cut_cost: Array  # float64 (n_bins,): the cost of a cut just above the bin.


class SlopeLayout(NamedTuple):
    """The candidate slopes, each between two knots of a column. A column's values are scaled to [0, 1]."""

    bin_values: Array  # float64 (n_bins,), ascending within a column.
    first_knot: Array  # int64 (n_columns + 1,)
    knots: Array  # float64 (n_knots,), ascending within a column.
    first_slope: Array  # int64 (n_columns + 1,)
    knot_pairs: Array  # uint16 (n_slopes, 2): indices among the knots of the column.
    scales: Array  # float64 (n_slopes,): the multiplier for one unit above the lower knot.


class GainParameters(NamedTuple):
    ridge: float
    dispersion: float  # The variance of the noise in a regression, or 1.
    absolute_penalty: float  # The gain subtracted per unit of a cut's cost.
    relative_penalty: float  # The fraction of the gain subtracted per unit of cost.
    category_cost: float
    min_rows: float
    max_rows: float
    event: int  # The score that a sign applies to.


class SampleRows(NamedTuple):
    codes: Array  # uint8 (n_rows, n_columns)
    derivatives: Array  # float64 (2 * n_scores, n_rows), as in kernels.py.
    counts: Array  # float64 (n_rows,)


class ParentRules(NamedTuple):
    table: RuleTable
    signs: Array  # int64 (n_parents,): the sign of points that each requires, or 0.
    is_fitted: Array  # bool (n_parents,): whether it has points that can be refitted. Otherwise the intercept's are.
    intercept_sums: Array  # float64 (2 * n_scores,)


class BestConditions(NamedTuple):
    """Arrays (n_parents, n_columns, 3), by kind. A cut's lower side has the bins with `rank` <= `position`."""

    net_gain: Array
    cost: Array
    position: Array  # For a slope, its index among those of the column.
    includes_missing: Array  # For ordered columns.
    rank: Array  # int16 (n_parents, n_bins), for unordered columns.


class ScanBuffers(NamedTuple):
    multipliers: Array  # float32 (n_rows,), of the parent.
    matches: Array  # uint32 (n_rows,): the rows of the parent.
    histogram: Array  # float64 (n_bins, width)
    offsets: Array  # int64 (n_columns,)
    totals: Array  # float64 (width,): the sums of the parent's rows.
    refitted: Array  # float64 (2, n_scores): the gradient and inverse curvature of the points that are refitted.
    sides: Array  # float64 (2, width)
    order: Array  # uint8 (MAX_BINS,)
    keys: Array  # float64 (MAX_BINS,)
    hinges: Array  # float64 (MAX_BINS + 2, n_scores, 3), by knot.


@jit_inline_always
def _fill_histograms(rows: SampleRows, columns: Array, first_bin: Array, n_matches: int, buffers: ScanBuffers) -> None:
    histogram = buffers.histogram
    width = histogram.shape[1]
    n_scores = len(rows.derivatives) // 2
    offsets = buffers.offsets
    for position in range(len(columns)):
        column = columns[position]
        offsets[position] = first_bin[column] * width
        for index in range(first_bin[column], first_bin[column + 1]):
            for k in range(0, width, VECTOR_SIZE):
                histogram[uint(index), uint(k)] = histogram[uint(index), uint(k + 1)] = 0.0
                histogram[uint(index), uint(k + 2)] = histogram[uint(index), uint(k + 3)] = 0.0
    sums = buffers.sides[0]
    for i in range(n_matches):
        row = buffers.matches[uint(i)]
        multiplier = buffers.multipliers[row]
        codes = rows.codes[row]
        if n_scores == 1:
            grad = rows.derivatives[0, row] * multiplier
            vector = grad, rows.derivatives[1, row] * multiplier * multiplier, rows.counts[row], 0.0
            for position in range(len(columns)):
                add_vector(histogram, offsets[uint(position)] + codes[columns[uint(position)]] * VECTOR_SIZE, vector)
            continue
        for k in range(n_scores):
            sums[k] = rows.derivatives[k, row] * multiplier
            sums[n_scores + k] = rows.derivatives[n_scores + k, row] * multiplier * multiplier
        sums[2 * n_scores] = rows.counts[row]
        for k in range(0, width, VECTOR_SIZE):
            vector = sums[k], sums[k + 1], sums[k + 2], sums[k + 3]
            for position in range(len(columns)):
                add_vector(histogram, offsets[uint(position)] + codes[columns[uint(position)]] * width + k, vector)


@jit_inline
def _compute_gain(
    grad: float, hess: float, squares: float, score: int, sign: int, params: GainParameters, refitted: Array
) -> float:
    """Return twice the loss reduction in one score from new points, with those of the parent refitted.

    The arguments are sums over the rows, times their multipliers: of the gradients, and of the second derivatives,
    once and squared.
    """
    fraction = hess * refitted[1, uint(score)]
    grad -= fraction * refitted[0, uint(score)]
    if sign != 0 and (score != params.event or grad * sign >= 0):
        return 0.0
    return grad * grad / (max(squares - fraction * hess, 0.0) + params.ridge + 1e-12)


@jit_inline_always
def _rank_categories(bins: Array, n_scores: int, ridge: float, rank: Array, order: Array, keys: Array) -> int:
    """Rank the nonempty `bins` by Newton step for the score on which they differ most, and return their count."""
    best_score = 0
    max_spread = 0.0
    for k in range(n_scores):
        spread = 0.0
        for index in range(len(bins)):
            spread += bins[index, k] ** 2 / (bins[index, n_scores + k] + ridge)
        if spread > max_spread:
            best_score = k
            max_spread = spread
    count = 0
    for index in range(len(bins)):
        rank[index] = NO_RANK
        if bins[index, 2 * n_scores] > 0:
            key = bins[index, best_score] / (bins[index, n_scores + best_score] + ridge)
            i = count
            while i > 0 and keys[i - 1] > key:
                keys[i] = keys[i - 1]
                order[i] = order[i - 1]
                i -= 1
            keys[i] = key
            order[i] = index
            count += 1
    for i in range(count):
        rank[order[i]] = i
    return count


@jit_inline
def _find_best_cuts(
    parent: int,
    column: int,
    parent_sign: int,
    n_scores: int,
    count: int,
    layout: BinLayout,
    params: GainParameters,
    buffers: ScanBuffers,
    best: BestConditions,
) -> None:
    """Scan the first `count` bins of `column`: in their own order, or for categories in that of `buffers.order`."""
    start = layout.first_bin[column]
    bins = buffers.histogram[start:]
    sides = buffers.sides
    last = uint(2 * n_scores)
    is_ordered = layout.is_ordered[column]
    direction = layout.direction[column]
    has_missing = is_ordered and bins[MISSING_BIN, last] > 0
    # An ordered column is scanned with its missing values below all the others, and then above them.
    for missing_side in range(2 if has_missing else 1):
        for k in range(2 * n_scores + 1):
            sides[LOWER, uint(k)] = 0.0
        cost = 0.0
        for position in range(missing_side, count - 1):
            index = uint(position) if is_ordered else uint(buffers.order[uint(position)])
            for k in range(2 * n_scores + 1):
                sides[LOWER, uint(k)] += bins[index, uint(k)]
                sides[UPPER, uint(k)] = buffers.totals[uint(k)] - sides[LOWER, uint(k)]
            if is_ordered:
                cost = layout.cut_cost[uint(start + position)]
            else:  # The log of the number of category subsets of this size.
                cost += params.category_cost * math.log((count - position) / (position + 1))
            if min(sides[LOWER, last], sides[UPPER, last]) < 1e-9:
                continue
            for side in range(2):
                sign = direction * (2 * side - 1) if position > 0 else 0
                if sign * parent_sign < 0 or not params.min_rows <= sides[side, last] <= params.max_rows:
                    continue
                gain = 0.0
                for k in range(n_scores):
                    hess = sides[side, uint(n_scores + k)]
                    gain += _compute_gain(
                        sides[side, uint(k)], hess, hess, k, sign or parent_sign, params, buffers.refitted
                    )
                divisor = 2 * params.dispersion * (1 + params.relative_penalty * cost)
                entry = uint(parent), uint(column), uint(side)
                if gain > (best.net_gain[entry] + params.absolute_penalty * cost) * divisor and gain > 0:
                    best.net_gain[entry] = gain / divisor - params.absolute_penalty * cost
                    best.cost[entry] = cost
                    best.position[entry] = position
                    best.includes_missing[entry] = has_missing and side == missing_side


@jit_inline_always
def _sum_hinges(bins: Array, values: Array, knots: Array, hinges: Array) -> None:
    """For the distance d above each knot, sum gradient × d, curvature × d and curvature × d² into `hinges`."""
    n_scores = hinges.shape[1]
    for k in range(n_scores):
        grad = grad_value = hess = hess_value = hess_square = 0.0
        index = len(bins) - 1
        for knot_index in range(len(knots) - 1, -1, -1):
            knot = knots[uint(knot_index)]
            while index > MISSING_BIN and values[uint(index)] > knot:
                value = values[uint(index)]
                grad += bins[uint(index), uint(k)]
                grad_value += bins[uint(index), uint(k)] * value
                hess += bins[uint(index), uint(n_scores + k)]
                hess_value += bins[uint(index), uint(n_scores + k)] * value
                hess_square += bins[uint(index), uint(n_scores + k)] * value * value
                index -= 1
            hinges[uint(knot_index), uint(k), 0] = grad_value - knot * grad
            hinges[uint(knot_index), uint(k), 1] = hess_value - knot * hess
            hinges[uint(knot_index), uint(k), 2] = hess_square - 2 * knot * hess_value + knot * knot * hess


@jit_inline_always
def _find_best_slope(
    column: int, sign: int, slopes: SlopeLayout, params: GainParameters, buffers: ScanBuffers
) -> tuple[float, int]:
    """Return the gain and index of the best slope. Each is the difference of the hinges at its two knots."""
    hinges = buffers.hinges
    knots = slopes.knots[slopes.first_knot[column] :]
    best_gain = 0.0
    best_index = 0
    for index in range(slopes.first_slope[column], slopes.first_slope[column + 1]):
        low = slopes.knot_pairs[uint(index), 0]
        high = slopes.knot_pairs[uint(index), 1]
        scale = slopes.scales[uint(index)]
        gain = 0.0
        for signed_score in range(hinges.shape[1]):
            k = uint(signed_score)
            grad = scale * (hinges[low, k, 0] - hinges[high, k, 0])
            hess = scale * (hinges[low, k, 1] - hinges[high, k, 1])
            squares = hinges[low, k, 2] - hinges[high, k, 2] - 2 * (knots[high] - knots[low]) * hinges[high, k, 1]
            gain += _compute_gain(grad, hess, scale * scale * squares, signed_score, sign, params, buffers.refitted)
        if gain > best_gain:
            best_gain = gain
            best_index = index
    return best_gain / (2 * params.dispersion), best_index - slopes.first_slope[column]


@jit_inline_always
def _sum_parent(bins: Array, parents: ParentRules, parent: int, buffers: ScanBuffers) -> None:
    """Set `buffers.totals` and `buffers.refitted` from the histogram of any one column."""
    n_scores = buffers.refitted.shape[1]
    for k in range(bins.shape[1]):
        total = 0.0
        for index in range(len(bins)):
            total += bins[uint(index), uint(k)]
        buffers.totals[k] = total
    sums = buffers.totals if parents.is_fitted[parent] else parents.intercept_sums
    for k in range(n_scores):
        buffers.refitted[0, k] = sums[k]
        buffers.refitted[1, k] = 1 / (sums[n_scores + k] + 1e-12)


@jit_kernel
def find_best_conditions(
    rows: SampleRows,
    parents: ParentRules,
    columns: Array,
    layout: BinLayout,
    slopes: SlopeLayout,
    params: GainParameters,
    buffers: ScanBuffers,
    best: BestConditions,
) -> None:
    """Write the best conditions on `columns` (uint32) to `best`, whose `net_gain` must start at -inf."""
    n_scores = len(rows.derivatives) // 2
    for parent in range(len(parents.signs)):
        evaluate_rule(parents.table, parent, 0, buffers.multipliers)
        n_matches = 0
        for row in range(len(buffers.matches)):
            buffers.matches[uint(n_matches)] = row
            n_matches += buffers.multipliers[uint(row)] > 0
        sign = parents.signs[parent]
        for position in range(len(columns)):
            if position % _COLUMN_BLOCK_SIZE == 0:
                block = columns[position : position + _COLUMN_BLOCK_SIZE]
                _fill_histograms(rows, block, layout.first_bin, n_matches, buffers)
            column = int(columns[position])
            start = layout.first_bin[column]
            stop = layout.first_bin[column + 1]
            bins = buffers.histogram[start:stop]
            if position == 0:
                _sum_parent(bins, parents, parent, buffers)
            count = len(bins)
            if not layout.is_ordered[column]:
                count = _rank_categories(
                    bins, n_scores, params.ridge, best.rank[parent, start:stop], buffers.order, buffers.keys
                )
            if n_scores == 1:  # The constant unrolls the loops over scores.
                _find_best_cuts(parent, column, sign, 1, count, layout, params, buffers, best)
            else:
                _find_best_cuts(parent, column, sign, n_scores, count, layout, params, buffers, best)

            knots = slopes.knots[slopes.first_knot[column] : slopes.first_knot[column + 1]]
            direction = layout.direction[column]
            if len(knots) and parents.table.slope_columns[parent] < 0 and sign * direction >= 0:
                _sum_hinges(bins, slopes.bin_values[start:stop], knots, buffers.hinges)
                gain, index = _find_best_slope(column, sign or direction, slopes, params, buffers)
                if gain > 0:
                    best.net_gain[parent, column, SLOPE] = gain
                    best.position[parent, column, SLOPE] = index
