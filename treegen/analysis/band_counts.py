"""Counting the rows and the events in each band of a scorecard, in memory or inside a database."""

from typing import Any

import numpy as np

from treegen.analysis.bins import BandCounts, BinTable, require_bins
from treegen.analysis.scored_rows import ScoredRows, aggregate_in_database, open_source, read_labeled_rows
from treegen.database.relation import Relation
from treegen.inference.predictor import Predictions
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.bands import compute_bands
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import ALWAYS
from treegen.model.rule_list import RuleList, build_flat_rule_list
from treegen.model.structure import Array
from treegen.options import ReadOptions


def compute_bin_table(model: Ensemble, data: Any, db: str | None, table: str | None, options: ReadOptions) -> BinTable:
    """Return the bands of a scorecard, or of a policy's, on the given rows or else in training."""
    model = model.scorer
    require_bins(model)
    if data is None and db is None and table is None:
        options.reject_file_options("bins without --data")
        return BinTable(model)
    with open_source(data, db, table) as source:
        return BinTable(model, count_source_bands(model, source, read_labeled_rows(model, source, options)))


def count_bands(model: Ensemble, predictions: Predictions, y: Array, weight: Array) -> BandCounts:
    """Count rows in memory. `predictions` has the rules of `model`, and `y` and `weight` are (n_rows,)."""
    shared_points = _sum_shared_points(model, predictions)
    counts = {}
    for index, rules in _build_band_lists(model).items():
        bands = find_leaf_indices(rules, predictions.columns, predictions.n_rows) - 1
        name = model.schema.features[index].name
        counts[name] = _aggregate_bands(model, rules.n_leaves, bands, shared_points.get(index), y, weight)
    return counts


def count_source_bands(model: Ensemble, source: Any, rows: ScoredRows) -> BandCounts:
    """Count the labeled `rows` of `source`. In a database, that takes one more scan for each feature."""
    if not isinstance(source, Relation):
        return count_bands(model, rows.predictions, rows.y, rows.weight)
    weight = None if np.array_equal(rows.weight, rows.row_counts) else model.settings.weight_column
    counts = {}
    for index, rules in _build_band_lists(model).items():
        groups = aggregate_in_database(model, source, weight, None, rules).drop_unlabeled()
        bands = groups.predictions.find_leaf_indices(len(model.trees)) - 1
        points = _sum_shared_points(model, groups.predictions).get(index)
        name = model.schema.features[index].name
        counts[name] = _aggregate_bands(model, rules.n_leaves, bands, points, groups.y, groups.weight)
    return counts


def with_band_counts(model: Ensemble, counts: BandCounts) -> Ensemble:
    bins = {name: tuple(map(tuple, table.round(6).tolist())) for name, table in counts.items()}
    return model.with_metadata(bins=bins)


def _build_band_lists(model: Ensemble) -> dict[int, RuleList]:
    """Return, by feature index, a list whose rule n is band n - 1."""
    return {
        index: build_flat_rule_list(model.schema, [*(band.formula for band in bands[:-1]), ALWAYS])
        for index, bands in compute_bands(model).items()
    }


def _sum_shared_points(model: Ensemble, predictions: Predictions) -> dict[int, Array]:
    """Return, by feature index, each row's points from the rules that test that feature and others."""
    totals: dict[int, Array] = {}
    for position, tree in enumerate(model.trees):
        if len(tree.input_indices) > 1:
            points = tree.value[predictions.find_leaf_indices(position), model.event_score_index]
            for index in tree.input_indices:
                totals[index] = totals.get(index, 0) + points
    return totals


def _aggregate_bands(
    model: Ensemble, n_bands: int, bands: Array, points: Array | None, y: Array, weight: Array
) -> Array:
    rows = np.bincount(bands, weight, n_bands)
    events = (
        np.zeros(n_bands)
        if model.schema.event is None
        else np.bincount(bands, weight * (y == model.schema.event), n_bands)
    )
    point_sums = np.zeros(n_bands) if points is None else np.bincount(bands, weight * points, n_bands)
    return np.column_stack(
        [rows, events, (point_sums / np.maximum(rows, 1e-300)).round(1 if model.has_integer_scores else 4)]
    )
