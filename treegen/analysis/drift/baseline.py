"""Computing the drift baseline: the summary of the training rows that `monitor` compares new rows with."""

from collections.abc import Mapping
from itertools import batched

import numpy as np
from msgspec.structs import replace

from treegen.analysis.band_counts import count_bands, with_band_counts
from treegen.data.dataset import Dataset
from treegen.database.counting import aggregate_by_leaf
from treegen.database.relation import Relation
from treegen.inference.predictor import Predictions
from treegen.inference.table_predictor import predict_table
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.jit.threads import map_parallel
from treegen.model import histograms
from treegen.model.ensemble import Ensemble
from treegen.model.histograms import ValueDistribution, build_histogram
from treegen.model.metadata import DriftBaseline, Histogram
from treegen.model.structure import Array, TreeStructure

_BASELINE_SAMPLE_SIZE = 20_000
_BINNING_SAMPLE_SIZE = 10_000
_INPUTS_PER_SCAN = 4
_MAX_SCORES = 400


def attach_baseline(model: Ensemble, data: Dataset) -> Ensemble:
    are_counts = data.weights_are_counts
    baseline = compute_baseline(model, data.columns, data.n_rows, data.weight, weights_are_counts=are_counts)
    if model.has_points:
        predictions = Predictions(model, dict(enumerate(data.columns)), data.n_rows)
        model = with_band_counts(model, count_bands(model, predictions, data.y, data.weights))
    return model.with_metadata(population=baseline)


def compute_baseline(
    model: Ensemble,
    columns: Mapping[int, Array] | list[Array],
    n_rows: int,
    weight: Array | None,
    *,
    weights_are_counts: bool,
) -> DriftBaseline:
    """Summarize the encoded `columns`, each (n_rows,). `weight` is ignored unless `weights_are_counts`."""
    # Sampling a large table loses little accuracy and avoids sorting each full column.
    rows: Array | slice = slice(None)
    if n_rows > _BASELINE_SAMPLE_SIZE:
        rows = np.sort(np.random.default_rng(0).integers(0, n_rows, _BASELINE_SAMPLE_SIZE))
    sample = {index: columns[index][rows] for index in model.input_indices}
    row_counts = weight[rows] if weight is not None and weights_are_counts else None
    weights = np.ones(min(n_rows, _BASELINE_SAMPLE_SIZE)) if row_counts is None else row_counts
    distributions = map_parallel(
        lambda values: ValueDistribution.from_values(values, row_counts), sample.values(), parallel=len(weights) > 5000
    )
    inputs = {}
    for (index, values), distribution in zip(sample.items(), distributions, strict=True):
        feature = model.schema.features[index]
        histogram = build_histogram(feature, distribution)
        bin_counts = list(histogram.counts)
        if len(feature.categories) > len(histogram.codes):
            # Good-Turing: unseen categories are about as frequent as those that training saw exactly once.
            is_known = values >= 0
            singletons = np.flatnonzero(np.bincount(values[is_known].astype(np.int64), weights[is_known]) == 1)
            n_singletons = len(np.setdiff1d(singletons, histogram.codes))
            bin_counts[len(histogram.codes)] -= n_singletons
            bin_counts[histograms.UNSEEN_BIN] += n_singletons
        inputs[feature.name] = replace(histogram, counts=tuple(bin_counts))
    rules = {}
    if weight is not None and not weights_are_counts:
        leaves = [find_leaf_indices(tree, sample, len(weights)) for tree in model.trees]
        rules = _count_rows_by_rule(model, leaves, weights)
    baseline = DriftBaseline(inputs, rules, model.settings.weight_column if weights_are_counts else None)
    if model.is_standalone:  # The rows of each rule give the same.
        return baseline
    scores = Predictions(model, sample, len(weights)).scores
    return _with_scores(baseline, model, scores, weights, weights if weight is None else weight[rows])


def get_monitored_scores(model: Ensemble, scores: Array) -> Array | None:
    """Return float64 (n_rows,): the only score in `scores`, or else the event probability if there is an event."""
    return scores[:, 0] if model.n_scores == 1 and not model.is_standalone else compute_outputs(model, scores)


def compute_outputs(model: Ensemble, scores: Array) -> Array | None:
    """Return each row's event probability or predicted number, or None for classes without an event."""
    if model.schema.classes and model.schema.event is None:
        return None
    return model.transform.apply_link(scores)[:, model.schema.event or 0]


def _with_scores(
    baseline: DriftBaseline, model: Ensemble, scores: Array, counts: Array, weight: Array
) -> DriftBaseline:
    """Add the distribution of `scores`, in which each row has its entry of `counts`."""
    if model.schema.classes:
        classes = np.bincount(model.predict_from_scores(scores), counts, len(model.schema.classes))
        baseline = replace(baseline, classes=tuple(classes.tolist()))
    if (outputs := compute_outputs(model, scores)) is not None:
        baseline = replace(baseline, mean_output=float(np.average(outputs, weights=weight)))
    if (monitored := get_monitored_scores(model, scores)) is None:
        return baseline
    values, positions = np.unique(monitored, return_inverse=True)
    cumulative = np.bincount(positions, counts).cumsum()
    if len(values) > _MAX_SCORES:  # Each score that is kept stands for those since the previous one.
        kept = np.unique(np.searchsorted(cumulative, np.linspace(0, cumulative[-1], _MAX_SCORES + 1)[1:]))
        kept = kept.clip(max=len(values) - 1)
        values = values[kept]
        cumulative = cumulative[kept]
    return replace(baseline, scores=Histogram(tuple(np.diff(cumulative, prepend=0).tolist()), tuple(values.tolist())))


def compute_database_baseline(
    model: Ensemble, relation: Relation, distributions: Mapping[int, ValueDistribution], *, weights_are_counts: bool
) -> DriftBaseline:
    """Summarize `relation`. `distributions` determines the bins, and the database counts all rows."""
    weight = model.settings.weight_column
    count_column = weight if weights_are_counts else None
    rules: dict[int, float] = {}
    inputs = {}
    trees = {}
    for index, feature in zip(model.input_indices, model.inputs, strict=True):
        inputs[feature.name] = build_histogram(feature, distributions[index])
        trees[feature.name] = histograms.build_binning_tree(model.schema, index, inputs[feature.name])
    for name, bin_counts in count_database_bins(relation, trees, count_column).items():
        inputs[name] = replace(inputs[name], counts=tuple(bin_counts.tolist()))
    has_relative_weights = bool(weight and not weights_are_counts)
    if model.is_standalone and not has_relative_weights:
        return DriftBaseline(inputs, rules, count_column)
    groups = aggregate_by_leaf(relation, model.trees, weight=weight)
    if has_relative_weights:
        rules = _count_rows_by_rule(model, groups.leaf_indices, groups.n_rows)
    baseline = DriftBaseline(inputs, rules, count_column)
    if model.is_standalone:
        return baseline
    scores = model.sum_leaf_values(groups.leaf_indices)
    return _with_scores(baseline, model, scores, groups.weight if count_column else groups.n_rows, groups.weight)


def sample_distributions(model: Ensemble, relation: Relation) -> dict[int, ValueDistribution]:
    columns = predict_table(model, relation.fetch_rows(_BINNING_SAMPLE_SIZE)).columns
    return {index: ValueDistribution.from_values(columns[index]) for index in model.input_indices}


def _count_rows_by_rule(model: Ensemble, leaves: list[Array], n_rows: Array) -> dict[int, float]:
    """Return the row count by rule number, with the total at 0. `n_rows` and each of `leaves` are (n_groups,)."""
    rules = {0: float(n_rows.sum())}
    for tree, leaf_indices in zip(model.trees, leaves, strict=True):
        by_node = tree.sum_by_rule(np.bincount(leaf_indices, n_rows, tree.n_nodes))
        rules |= {tree.rule_numbers[leaf]: float(by_node[leaf]) for leaf in tree.rule_leaves}
    return rules


def count_database_bins(relation: Relation, trees: Mapping[str, TreeStructure], weight: str | None) -> dict[str, Array]:
    """Return each input's bin counts. A scan covers few inputs, because the group count grows as their product."""
    counts = {}
    for names in batched(trees, _INPUTS_PER_SCAN, strict=False):
        batch = {name: trees[name] for name in names}
        groups = aggregate_by_leaf(relation, list(batch.values()), weight=weight)
        for (name, tree), leaves in zip(batch.items(), groups.leaf_indices, strict=True):
            counts[name] = np.bincount(leaves, groups.weight, tree.n_nodes)[tree.is_leaf]
    return counts
