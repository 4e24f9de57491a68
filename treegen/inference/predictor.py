"""Predictions and reasons for encoded columns. model/reasons.py defines the reasons."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from treegen.errors import OptionError
from treegen.inference.ensemble_kernel import get_scorer
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import ALWAYS, SCORE_INDEX
from treegen.model.reasons import compute_event_scores, compute_leaf_reasons, has_reasons
from treegen.model.rule_list import build_flat_rule_list
from treegen.model.scorecard_reasons import rank_scorecard_reasons
from treegen.model.structure import Array

_MAX_REASONS = 100


class Predictions:
    """Lazily computed outputs. `columns` holds the encoded inputs, float64 (n_rows,), by feature index."""

    def __init__(self, model: Ensemble, columns: Mapping[int, Array], n_rows: int) -> None:
        self.model = model
        self.columns = columns
        self.n_rows = n_rows

    def take(self, rows: Array) -> Predictions:
        return Predictions(self.model, {index: column[rows] for index, column in self.columns.items()}, len(rows))

    def find_leaf_indices(self, index: int) -> Array:
        """Return each row's leaf in `model.trees[index]`."""
        if self.model.is_standalone:
            return self.leaves
        return find_leaf_indices(self.model.trees[index], self.columns, self.n_rows)

    @cached_property
    def leaves(self) -> Array:
        """Each row's leaf in a standalone model."""
        columns = self.columns
        if self.inner:
            columns = {**columns, SCORE_INDEX: self.inner.scores[:, self.inner.model.event_score_index]}
        return find_leaf_indices(self.model.tree, columns, self.n_rows)

    @cached_property
    def inner(self) -> Predictions | None:
        """The outputs of a policy's inner model."""
        return Predictions(self.model.inner, self.columns, self.n_rows) if self.model.inner else None

    @property
    def reason_texts(self) -> Array:
        """The reason text of each row's rule, or None, as an object array."""
        texts = self.model.settings.reason_texts
        return np.array([texts.get(number) for number in self.model.tree.rule_numbers], object)[self.leaves]

    @property
    def rule_numbers(self) -> Array:
        return np.array(self.model.tree.rule_numbers)[self.leaves]

    @cached_property
    def scores(self) -> Array:
        model = self.model
        if self.inner:
            return self.inner.scores
        if model.is_standalone:
            return model.tree.value.take(self.leaves, axis=0)
        return get_scorer(model).score_rows(self.columns, self.n_rows)

    @cached_property
    def encoded_labels(self) -> Array:
        """Each row's class index, or its predicted number."""
        if not self.model.is_standalone:
            return self.model.predict_from_scores(self.scores)
        tree = self.model.tree
        return (tree.value[:, 0] if tree.class_indices is None else tree.class_indices).take(self.leaves)

    @property
    def labels(self) -> Array:
        if self.model.is_standalone and self.model.tree.class_indices is not None:  # One lookup per row instead of two.
            return self.model.decode_labels(self.model.tree.class_indices).take(self.leaves)
        return self.model.decode_labels(self.encoded_labels)

    @cached_property
    def probabilities(self) -> Array:
        scorer = self.model.scorer
        return self.scores if scorer.is_standalone else scorer.transform.apply_link(self.scores)


def compute_reasons(predictions: Predictions, n_reasons: int) -> Array:
    """Return an object array (n_rows, n_reasons) of reasons, strongest first and padded with None."""
    if not 0 < n_reasons <= _MAX_REASONS:
        raise OptionError(f"reasons must be from 1 to {_MAX_REASONS}, not {n_reasons}.")
    model = predictions.model
    if predictions.inner:
        reasons = np.full((predictions.n_rows, n_reasons), None)
        if has_reasons(predictions.inner.model):
            reasons = compute_reasons(predictions.inner, n_reasons)
        texts = predictions.reason_texts
        return np.where(texts.astype(bool)[:, None], np.column_stack([texts, reasons[:, :-1]]), reasons)
    if model.is_standalone:
        by_node = np.full((model.tree.n_nodes, n_reasons), None)
        for leaf, names in compute_leaf_reasons(model, n_reasons).items():
            by_node[leaf, : len(names)] = names
        return by_node[predictions.leaves]
    if model.has_points:
        return _compute_scorecard_reasons(predictions, n_reasons)
    return _compute_ensemble_reasons(predictions, n_reasons)


def _compute_scorecard_reasons(predictions: Predictions, n_reasons: int) -> Array:
    reasons = np.full((predictions.n_rows, n_reasons), None)
    counts = np.zeros(predictions.n_rows, np.int64)
    schema = predictions.model.schema
    has_reason: dict[int | None, Array] = defaultdict(lambda: np.zeros(predictions.n_rows, bool))
    for reason in rank_scorecard_reasons(predictions.model):
        matches = counts == 0
        if reason.feature_index is not None:
            rule = build_flat_rule_list(schema, [reason.formula, ALWAYS])
            matches = find_leaf_indices(rule, predictions.columns, predictions.n_rows) == 1
        rows = np.flatnonzero(matches & ~has_reason[reason.feature_index] & (counts < n_reasons))
        has_reason[reason.feature_index][rows] = True
        reasons[rows, counts[rows]] = reason.text
        counts[rows] += 1
    return reasons


def _compute_ensemble_reasons(predictions: Predictions, n_reasons: int) -> Array:
    model = predictions.model
    effects = np.zeros((predictions.n_rows, len(model.input_indices) + n_reasons))
    for tree_index, tree in enumerate(model.trees):
        event_scores = compute_event_scores(model, tree)
        column = np.searchsorted(model.input_indices, tree.feature)
        by_node = np.zeros((tree.n_nodes, effects.shape[1]))
        for level in tree.depth_slices[1:]:
            nodes = np.arange(level.start, level.stop)
            parents = tree.parent[level]
            by_node[nodes] = by_node[parents]
            by_node[nodes, column[parents]] += event_scores[nodes] - event_scores[parents]
        effects += by_node[predictions.find_leaf_indices(tree_index)]
    strongest = np.argsort(-effects, axis=1, kind="stable")[:, :n_reasons]
    names = np.array([feature.name for feature in model.inputs] + [None] * n_reasons, object)[strongest]
    names[np.take_along_axis(effects, strongest, axis=1) <= 0] = None
    return names
