"""Counting new rows for comparison with a model's drift baseline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from treegen.analysis.drift.baseline import count_database_bins
from treegen.analysis.drift.report import DriftReport, ObservedCounts, build_drift_report
from treegen.analysis.drift.scores import ScoreMonitor
from treegen.analysis.scored_rows import read_scored_rows
from treegen.data.encoding import DriftCounter, find_unseen_aliases
from treegen.database.counting import find_column, query_leaf_values
from treegen.database.relation import Relation
from treegen.errors import CorruptModelError, UnsupportedModelError
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model import histograms
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import DriftBaseline, Histogram
from treegen.model.schema import UNSEEN
from treegen.model.structure import Array, TreeStructure
from treegen.options import ReadOptions

_MAX_EXAMPLES = 3


def can_monitor(model: Ensemble) -> bool:
    """Return whether `model` has a drift baseline, or the support of its rules."""
    if model.rule_list:  # The volume of each decision needs no baseline.
        return True
    has_support = model.kind != "ensemble" and any(tree.statistics for tree in model.trees)
    return model.metadata.population is not None or has_support


def detect_drift(model: Ensemble, source: Any, read_options: ReadOptions, by: str | None = None) -> DriftReport:
    scorer = model.scorer
    baseline = scorer.metadata.population or DriftBaseline({})
    if model.inner and model.metadata.population:  # It has the inputs that only the policy's rules test.
        baseline = structs.replace(baseline, inputs=model.metadata.population.inputs | baseline.inputs)
    weight = scorer.settings.weight_column
    if not can_monitor(model):
        raise UnsupportedModelError(
            "This model has no statistics to compare new rows with. Add them with `refresh`, or with --data when "
            "you compile or import it."
        )
    rows = read_scored_rows(model, source, read_options, weight_column=weight, by=by)
    use_weights = baseline.count_column is not None or scorer.metadata.population is None
    frequency = rows.weight if use_weights else rows.row_counts
    trees = {name: _build_checked_binning_tree(model, name, histogram) for name, histogram in baseline.inputs.items()}

    unseen = {}
    if isinstance(source, Relation):
        count_column = weight if use_weights and weight and find_column(source, weight) else None
        bin_counts = count_database_bins(source, trees, count_column)
        for name, tree in trees.items():
            if tree.inputs[0].is_categorical and bin_counts[name][histograms.UNSEEN_BIN]:
                unseen[name] = query_leaf_values(source, tree, tree.n_nodes + histograms.UNSEEN_BIN, _MAX_EXAMPLES)
    else:
        columns = dict(rows.predictions.columns)
        for index, feature in zip(model.input_indices, model.inputs, strict=True):
            # Generated code does not normalize values, so an unseen alias is an unseen category to it.
            is_alias, aliases = find_unseen_aliases(model.schema, feature, rows.table, columns[index])
            if aliases:
                columns[index] = np.where(is_alias, UNSEEN, columns[index])
        counter = DriftCounter()
        counter.add_batch(model.schema, rows.table, columns)
        bin_counts = {name: _count_bins(tree, columns, frequency) for name, tree in trees.items()}
        unseen = {name: list(map(str, values))[:_MAX_EXAMPLES] for name, values in counter.unseen_examples.items()}

    has_rules = scorer.kind != "ensemble"
    support = rows.compute_node_support(frequency) if has_rules else []
    counts = rows.drop_unlabeled().compute_node_counts() if has_rules and rows.has_target else None
    outputs = ScoreMonitor(model, rows, frequency)
    unknown = rows.unknown_label_count, rows.unknown_labels
    observed = ObservedCounts(rows.n_rows, bin_counts, unseen, support, counts, *unknown, outputs.predict_by_rule())
    report = build_drift_report(model, baseline.inputs, observed, outputs)
    return report if by is None else replace(report, by=by, periods=outputs.measure_periods(by))


def _build_checked_binning_tree(model: Ensemble, name: str, histogram: Histogram) -> TreeStructure:
    for index, feature in zip(model.input_indices, model.inputs, strict=True):
        if feature.name == name and all(0 <= code < len(feature.categories) for code in histogram.codes):
            tree = histograms.build_binning_tree(model.schema, index, histogram)
            if tree.n_leaves == len(histogram.counts) and sum(histogram.counts) > 0:
                return tree
    raise CorruptModelError(f"The model file is damaged: its histogram of {name!r} does not match its inputs.")


def _count_bins(tree: TreeStructure, columns: Mapping[int, Array], weight: Array) -> Array:
    return np.bincount(find_leaf_indices(tree, columns, len(weight)), weight, tree.n_nodes)[tree.is_leaf]
