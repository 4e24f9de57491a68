"""Rows with a model's predictions, either read into memory or aggregated in their database."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treegen import errors
from treegen.analysis.decisions import DecisionMetrics, compute_decision_metrics
from treegen.data.arrow_arrays import factorize_column
from treegen.data.exposure import divide_by_exposure
from treegen.data.row_hashes import estimate_training_overlap
from treegen.data.summary_rows import drop_summary_rows
from treegen.data.table import Table, to_table
from treegen.data.target import encode_target, make_target_feature, read_weights
from treegen.database.counting import aggregate_by_leaf, find_column, query_leaf_values
from treegen.database.relation import Relation, is_spark_frame, open_relation
from treegen.errors import format_names, format_plural
from treegen.inference.predictor import Predictions
from treegen.inference.table_predictor import predict_table, read_model_table
from treegen.model.counts import SQUARED_ERROR, aggregate_subtrees, aggregate_targets
from treegen.model.ensemble import Ensemble
from treegen.model.histograms import UNSEEN_BIN, build_binning_tree, build_threshold_chain
from treegen.model.metadata import Histogram
from treegen.model.schema import UNSEEN, Schema
from treegen.model.statistics import LeafCounts, group_by_leaves
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.options import ReadOptions
from treegen.utils.logging import collect_warnings, log_warning

_MAX_EXAMPLES = 3


class ScoredRows(NamedTuple):
    """Each array is (n_entries,). An entry is a row or, from a database, a group of rows with equal leaves."""

    table: Table
    predictions: Predictions
    y: Array  # The encoded target, float64: NaN if missing, and UNSEEN for a class that the model lacks.
    weight: Array
    row_counts: Array  # The number of rows in each entry.
    squared_errors: Array  # The squared error of the entry's targets about `y`.
    data_label: str = "data"  # Or "held-out", or "training rows".
    data_description: str = "whether the model has seen them cannot be told"  # `data_label` as a sentence.
    unknown_labels: tuple[str, ...] = ()  # Examples of target values that are not classes of the model.
    unknown_label_count: int = 0  # The number of rows with such a value.
    decisions: Predictions | None = None  # The outputs of a policy, whose inner model gives `predictions`.

    @property
    def n_rows(self) -> int:
        return int(self.row_counts.sum())

    @property
    def has_target(self) -> bool:
        return not np.isnan(self.y).all()

    @property
    def y_true(self) -> Array:
        """float64 values or int64 class indices. Every row must have a target."""
        return self.y.astype(np.int64) if self.predictions.model.schema.classes else self.y

    def drop_unlabeled(self) -> ScoredRows:
        """Return the rows whose target is a number, or one of the model's classes."""
        has_classes = bool(self.predictions.model.schema.classes)
        indices = np.flatnonzero(self.y >= 0 if has_classes else ~np.isnan(self.y))
        if len(indices) == len(self.y):
            return self
        return self._replace(
            table=self.table.take(indices),
            predictions=self.predictions.take(indices),
            decisions=self.decisions and self.decisions.take(indices),
            y=self.y[indices],
            weight=self.weight[indices],
            row_counts=self.row_counts[indices],
            squared_errors=self.squared_errors[indices],
        )

    def compute_node_support(self, weight: Array) -> list[Array]:
        """Return each tree's total `weight` by node, as float64 (n_nodes,)."""
        return _sum_by_node(self.predictions, weight)

    def group_by_leaves(self, model: Ensemble, weight_scale: float = 1.0) -> LeafCounts:
        """Group the rows, which must all have a target. `model` has the trees of `predictions`, and the clip bounds."""
        find_leaves = self.predictions.find_leaf_indices
        weights = self.weight * weight_scale
        squared_errors = self.squared_errors * weight_scale
        return group_by_leaves(model, find_leaves, self.y_true, weights, self.row_counts, squared_errors)

    def compute_node_counts(self) -> list[Array]:
        """Return each tree's node counts, as in model/counts.py. Without a target, the only column is the support."""
        return self._count_by_node(self.predictions)

    def compute_decision_counts(self) -> Array:
        """Return the node counts of a policy's rules, for the inner model's target."""
        assert self.decisions is not None
        return self._count_by_node(self.decisions)[0]

    def compute_decision_metrics(self, weight: Array) -> list[DecisionMetrics]:
        """Return the volume and outcome of each decision of a policy or a rule list. For other models, return []."""
        decisions = self.decisions or self.predictions
        if not decisions.model.rule_list:
            return []
        counts = None
        if self.has_target:
            labeled = self.drop_unlabeled()
            counts = labeled._count_by_node(labeled.decisions or labeled.predictions)[0]
        return compute_decision_metrics(decisions.model, _sum_by_node(decisions, weight)[0], counts)

    def _count_by_node(self, predictions: Predictions) -> list[Array]:
        trees = predictions.model.trees
        if not self.has_target:
            return [support[:, None] for support in _sum_by_node(predictions, self.weight)]
        model = self.predictions.model
        y_true = self.y_true
        counts = []
        n_columns = 0 if model.schema.is_regression else len(model.schema.classes) + 1
        for index, tree in enumerate(trees):
            leaves = predictions.find_leaf_indices(index)
            leaf_counts = aggregate_targets(leaves, tree.n_nodes, y_true, self.weight, n_columns)
            if model.schema.is_regression:
                leaf_counts[:, SQUARED_ERROR] += np.bincount(leaves, self.squared_errors, tree.n_nodes)
            counts.append(aggregate_subtrees(replace(tree, schema=model.schema), leaf_counts))
        return counts


def _sum_by_node(predictions: Predictions, weight: Array) -> list[Array]:
    return [
        tree.sum_subtrees(np.bincount(predictions.find_leaf_indices(index), weight, tree.n_nodes))
        for index, tree in enumerate(predictions.model.trees)
    ]


class _LeafPredictions(Predictions):
    """Predictions from leaf indices that a database computed."""

    def __init__(self, model: Ensemble, leaf_indices: Sequence[Array], n_rows: int) -> None:
        super().__init__(model, {}, n_rows)
        self._leaf_indices = leaf_indices

    def take(self, rows: Array) -> _LeafPredictions:
        return _LeafPredictions(self.model, [leaves[rows] for leaves in self._leaf_indices], len(rows))

    def find_leaf_indices(self, index: int) -> Array:
        return self._leaf_indices[index]

    @cached_property
    def leaves(self) -> Array:
        return self._leaf_indices[0]

    @cached_property
    def scores(self) -> Array:
        return np.broadcast_to(
            self.model.sum_leaf_values(self._leaf_indices[: len(self.model.trees)]), (self.n_rows, self.model.n_scores)
        )


@contextmanager
def open_source(data: Any, db: str | None, table: str | None) -> Iterator[Any]:
    """Yield a Relation if the rows stay in a database engine, and otherwise `data` itself."""
    if table and not db:
        raise errors.OptionError(f"--table {table!r} names a table of a database, so it needs --db.")
    if db or data is None or is_spark_frame(data):
        with open_relation(data, db, table, force_pushdown=False) as relation:
            yield relation
    else:
        yield data


def read_scored_rows(
    model: Ensemble, source: Any, read_options: ReadOptions, *, weight_column: str | None, by: str | None = None
) -> ScoredRows:
    """Read and score all rows of `source`, from `open_source`. Weight them by `weight_column` if it is present."""
    if isinstance(source, Relation):
        read_options.reject_file_options("a database")
        weight = weight_column if weight_column and has_column(source, weight_column) else None
        return aggregate_in_database(model, source, weight, by)
    table = drop_summary_rows(read_model_table(model, source, read_options))
    if not table.n_rows:
        raise errors.DataError("The table has no rows.")
    predictions = predict_table(model, table)
    decisions = predictions if model.inner else None
    model = model.scorer
    ones = np.ones(table.n_rows)
    y = encode_target(model.schema, table) if has_column(table, model.schema.target) else np.nan * ones
    weights = ones
    if weight_column and has_column(table, weight_column):
        weights = read_weights(table, table.find_column(weight_column))
    if exposure_column := _find_exposure_column(model, table):
        y, exposure = divide_by_exposure(table, table.find_column(exposure_column), y)
        weights = weights * exposure
    rows = ScoredRows(table, predictions.inner or predictions, y, weights, ones, 0 * ones, decisions=decisions)
    if model.schema.classes and len(unknown := np.flatnonzero(y == UNSEEN)):
        labels, _ = factorize_column(table.take(unknown).fetch_column(table.find_column(model.schema.target)))
        examples = [label for label in map(str, labels.to_pylist()) if label not in map(str, model.schema.classes)]
        return rows._replace(unknown_labels=tuple(examples[:_MAX_EXAMPLES]), unknown_label_count=len(unknown))
    return rows


def _find_exposure_column(model: Ensemble, table: Table | Relation) -> str | None:
    """Return the exposure column of `model` if `table` has it. A target cannot be read without it."""
    name = model.settings.exposure_column
    if name is None or has_column(table, name):
        return name
    if has_column(table, model.schema.target):
        raise errors.DataError(f"The model predicts a rate for one unit of {name!r}, and the rows have no such column.")
    return None


def has_column(table: Table | Relation, name: str) -> bool:
    if isinstance(table, Relation):
        return find_column(table, name) is not None
    try:
        table.find_column(name)
    except errors.TreegenError:
        return False
    return True


def aggregate_in_database(
    model: Ensemble, relation: Relation, weight: str | None, by: str | None, *extra_trees: Tree
) -> ScoredRows:
    """Group the rows by their leaves. Those in `extra_trees` follow the model's own in the predictions."""
    policy = model if model.inner else None
    model = model.scorer
    if model.kind == "ensemble":
        raise errors.UnsupportedModelError("--db requires a tree or a scorecard; got an ensemble. Export the rows.")
    schema = model.schema
    has_target = find_column(relation, schema.target) is not None
    n_classes = len(schema.classes)
    target_trees = []
    if has_target and n_classes:
        target_schema = Schema((make_target_feature(schema),), "")
        target_trees = [build_binning_tree(target_schema, 0, Histogram((), codes=tuple(range(n_classes))))]
    elif has_target and (bounds := model.settings.clip_bounds):  # No group may span a clip bound.
        target_schema = Schema((make_target_feature(schema),), "", markers=schema.markers)
        target_trees = [build_threshold_chain(target_schema, 0, (math.nextafter(bounds[0], -math.inf), bounds[1]))]
    regression_model = model if has_target and not n_classes else None
    trees = [*model.trees, *extra_trees, *target_trees]
    exposure = _find_exposure_column(model, relation)
    groups = aggregate_by_leaf(
        relation, trees, weight=weight, exposure=exposure, by=by, regression_model=regression_model, policy=policy
    )
    y = groups.mean
    if has_target and n_classes:
        y = np.array([*range(n_classes), UNSEEN, np.nan])[groups.leaf_indices[-1] - 1]
        if (y == UNSEEN).any() and not (y >= 0).any():
            raise errors.DataError(f"None of the values in {schema.target!r} is a class that the model knows.")
    table = groups.group_values or to_table({"rows": groups.n_rows})
    predictions = _LeafPredictions(
        model, groups.leaf_indices[: len(model.trees) + len(extra_trees)], len(groups.n_rows)
    )
    rows = ScoredRows(table, predictions, y, groups.weight, groups.n_rows, np.nan_to_num(groups.squared_error))
    if policy:
        rows = rows._replace(decisions=_LeafPredictions(policy, [groups.decision_leaves], len(groups.n_rows)))
    if n_classes and (unknown_count := int(groups.n_rows[y == UNSEEN].sum())):
        examples = query_leaf_values(relation, target_trees[0], target_trees[0].n_nodes + UNSEEN_BIN, _MAX_EXAMPLES)
        return rows._replace(unknown_labels=tuple(examples), unknown_label_count=unknown_count)
    return rows


def read_labeled_rows(
    model: Ensemble,
    source: Any,
    read_options: ReadOptions,
    *,
    by: str | None = None,
    require_target: bool = True,
    require_weight: bool = False,
) -> ScoredRows:
    """Return the rows that have a target, weighted as in training, or all rows if an optional target is absent."""
    target = model.scorer.schema.target
    weight = model.scorer.settings.weight_column
    rows = read_scored_rows(model, source, read_options, weight_column=weight, by=by)
    names = list(source.columns if isinstance(source, Relation) else rows.table.names)
    has_weight = weight and has_column(source if isinstance(source, Relation) else rows.table, weight)
    if has_weight and not np.array_equal(rows.weight, rows.row_counts):
        log_warning(f"Rows are weighted by {weight!r}, as in training.")
    elif weight and not has_weight:
        if require_weight:
            raise errors.DataError(
                f"The model was trained with the row weights in column {weight!r}, and these rows have no such column. "
                "Add it, with 1 in every row if the new rows are an unweighted sample."
            )
        log_warning(f"The rows are not weighted, because they lack the weight column {weight!r} that training used.")
    if not rows.has_target:
        if not require_target:
            return rows
        if target not in names:
            raise errors.build_not_found_error("column", target, names)
        raise errors.DataError(f"No row has a value for {target!r}.")
    labeled = rows.drop_unlabeled()
    if n_unlabeled := rows.n_rows - labeled.n_rows - rows.unknown_label_count:
        log_warning(f"Left out {format_plural(n_unlabeled, 'row')} with no {target!r}.")
    if rows.unknown_label_count:
        log_warning(
            f"Left out {format_plural(rows.unknown_label_count, 'row')} whose {target!r} is not a class of the model.",
            example=format_names(rows.unknown_labels),
        )
    return _mark_training_overlap(model.scorer, labeled, in_memory=not isinstance(source, Relation))


def _mark_training_overlap(model: Ensemble, rows: ScoredRows, *, in_memory: bool) -> ScoredRows:
    metadata = model.metadata
    if rows.n_rows == metadata.rows and model.input_indices and model.kind != "ensemble":
        pairs = zip((tree.counts for tree in model.trees), rows.compute_node_counts(), strict=True)
        if all(stored is not None and np.allclose(counts[:, : stored.shape[1]], stored) for stored, counts in pairs):
            description = "these are the training rows, so the scores flatter the model"
            return rows._replace(data_label="training rows", data_description=description)
    if not (in_memory and metadata.sketch and model.schema.features):
        return rows
    try:
        with collect_warnings(propagate=False):
            training_fraction = estimate_training_overlap(metadata.sketch, model.schema, rows.table, rows.y)
    except errors.TreegenError:  # A column that the model does not need is absent or unreadable.
        return rows
    overlap = min(1, training_fraction * metadata.rows / rows.n_rows)
    if overlap < 0.3 and training_fraction < 0.5:
        return rows._replace(data_label="held-out", data_description="held-out, as far as can be told")
    description = f"roughly {overlap:.0%} of them equal training rows, so the scores may flatter the model"
    return rows._replace(data_label="training rows", data_description=description)
