"""Histograms of inputs. The bins are the leaves of a small tree, so that every engine can count them.

Numeric bins: below the training range, one between each pair of edges, above the range, and missing.
Categorical bins: one per frequent category, one for all other known categories (if any), unseen, and missing.
"""

import math
import sys
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from treegen.model.builder import TreeBuilder
from treegen.model.formatting import format_bound, format_value
from treegen.model.metadata import Histogram
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array, TreeStructure
from treegen.model.values import SECONDS_PER_DAY

_DECILES = np.linspace(0, 1, 11)
_FINITE_BOUNDS = np.array([-sys.float_info.max, math.inf])
_MAX_CATEGORY_BINS = 20
_FLOAT32_EPSILON = 2.0**-23
UNDERFLOW_BIN = 0
OVERFLOW_BIN = UNSEEN_BIN = -2
MISSING_BIN = -1


class ValueDistribution(NamedTuple):
    """A column's encoded values in ascending order, with NaN last."""

    values: Array  # float64 (n_values,)
    cumulative_counts: Array  # float64 (n_values + 1,): the number of rows before each value, and then the total.

    @staticmethod
    def from_values(values: Array, counts: Array | None = None) -> ValueDistribution:
        """Build a distribution in which each value has its entry of `counts`, or 1."""
        if counts is None:
            return ValueDistribution(np.sort(values), np.arange(len(values) + 1.0))
        order = np.argsort(values)
        return ValueDistribution(values[order], np.append(0.0, counts[order].cumsum()))


def build_histogram(feature: Feature, distribution: ValueDistribution) -> Histogram:
    """Choose bins for `distribution` and count the rows in each."""
    values, cumulative_counts = distribution
    if feature.is_categorical:
        # Unseen categories have a negative code and sort before `starts[0]`. Missing values start at `starts[-1]`.
        starts = values.searchsorted(np.append(np.arange(len(feature.categories)), np.nan))
        n_unseen, *by_code, n_missing = np.diff(cumulative_counts[[0, *starts.tolist(), -1]]).tolist()
        codes = sorted(np.argsort(np.negative(by_code), kind="stable")[:_MAX_CATEGORY_BINS].tolist())
        common = [by_code[code] for code in codes]
        others = [sum(by_code) - sum(common)] if len(by_code) > len(codes) else []
        return Histogram((*common, *others, n_unseen, n_missing), codes=tuple(codes))
    edges = _compute_bin_edges(feature, distribution)
    upper_bounds = (*_widen_edges(feature, edges), math.inf, math.nan)
    ends = cumulative_counts.take(values.searchsorted(upper_bounds, "right")).tolist()
    return Histogram(
        tuple(end - start for start, end in pairwise([0.0, *ends])),
        edges,
        is_whole=not (values > np.floor(values)).any(),
    )


def _compute_bin_edges(feature: Feature, distribution: ValueDistribution) -> tuple[float, ...]:
    values, cumulative_counts = distribution
    first, stop = values.searchsorted(_FINITE_BOUNDS).tolist()
    if first == stop:
        return (0.0,)
    start = cumulative_counts.item(first)
    end = cumulative_counts.item(stop)
    decile_rows = start + _DECILES * max(end - start - 1, 0)
    indices = cumulative_counts[first + 1 : stop].searchsorted(decile_rows, "right")
    lowest, *deciles, highest = values[first:stop].take(indices).tolist()
    # Round the edges so that they disclose no row's value. The step is small relative to the spread.
    step = _choose_rounding_step(feature, (deciles[-1] - deciles[0]) or (highest - lowest) or abs(highest))
    edges = [math.ceil(lowest / step) - 1, *(math.ceil(value / step) for value in (*deciles, highest))]
    if scale := feature.time_scale:  # If the step is one day, each edge is the last second of a day.
        return tuple(sorted({float(min(max((n + 1) * step - 1, scale.min_value), scale.max_value - 1)) for n in edges}))
    return tuple(sorted({float(f"{n_steps * step:.15g}") for n_steps in edges}))


def _widen_edges(feature: Feature, edges: tuple[float, ...]) -> tuple[float, ...]:
    """Return `edges` raised by float32's rounding error, so that a value at an edge keeps its bin in that dtype."""
    if feature.time_scale:
        return edges
    max_margin = min((upper - lower for lower, upper in pairwise(edges)), default=math.inf) / 100
    return tuple(edge + min(abs(edge) * _FLOAT32_EPSILON, max_margin) for edge in edges)


def _choose_rounding_step(feature: Feature, spread: float) -> float:
    if feature.kind == "date" or (feature.value_type == "date" and spread > 10 * SECONDS_PER_DAY):
        return SECONDS_PER_DAY
    if feature.time_scale or not 1e-200 < spread < math.inf:
        return 1
    return float(10 ** (math.floor(math.log10(spread)) - 1))


def build_binning_tree(schema: Schema, index: int, histogram: Histogram) -> TreeStructure:
    """Return a tree whose leaves, in node order, are the bins of feature `index`."""
    feature = schema.features[index]
    if feature.is_categorical:
        n_common = len(histogram.codes)
        n_categories = len(feature.categories)
        n_bins = n_common + (3 if n_categories > n_common else 2)
        builder = TreeBuilder(schema)
        common_bins = {code: bin_index for bin_index, code in enumerate(histogram.codes)}
        builder.add_split(
            index,
            n_children=n_bins,
            missing_branch=n_bins + MISSING_BIN,
            unseen_branch=n_bins + UNSEEN_BIN,
            branch_by_code=dict.fromkeys(range(n_categories), n_common) | common_bins,
        )
        for _ in range(n_bins):
            builder.add_leaf()
        return builder.build_structure()
    return build_threshold_chain(schema, index, _widen_edges(feature, histogram.edges))


def build_threshold_chain(schema: Schema, index: int, thresholds: tuple[float, ...]) -> TreeStructure:
    """Return a tree with a leaf up to each ascending threshold, one above them, and one for missing values."""
    builder = TreeBuilder(schema)
    for threshold in (*thresholds, np.inf):
        builder.add_split(index, threshold, missing_branch=1)
        builder.add_leaf()
    builder.add_leaf()
    return builder.build_structure()


def format_bin_labels(feature: Feature, histogram: Histogram) -> list[str]:
    if feature.is_categorical:
        others = ["other known values"] if len(feature.categories) > len(histogram.codes) else []
        labels = [format_value(feature.get_category(code)) for code in histogram.codes]
        return [*labels, *others, "new values", "missing"]
    bounds = [edge - edge % SECONDS_PER_DAY if feature.kind == "date" else edge for edge in histogram.edges]
    edges = [format_bound(feature, bound) for bound in bounds]
    underflow = f"up to {edges[0]} (below the training range)"
    overflow = f"over {edges[-1]} (above the training range)"
    return [underflow, *(f"over {low}, up to {high}" for low, high in pairwise(edges)), overflow, "missing"]
