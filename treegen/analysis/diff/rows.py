"""Comparing the predictions of two models on a table."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from treegen.analysis.diff.result import ModelDiff
from treegen.analysis.scored_rows import has_column
from treegen.data.target import encode_target
from treegen.inference.predictor import Predictions
from treegen.inference.table_predictor import predict_table, read_model_table
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Label
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.options import ReadOptions
from treegen.utils.logging import collect_warnings


def predict_with_both(
    old: Ensemble, new: Ensemble, data: Any, read_options: ReadOptions
) -> tuple[Predictions, Predictions, Array | None]:
    """Predict `data` with both models, each parsing it with its own column formats.

    The last item is float64 (n_rows,) if `data` has the target and `new` an event: 1 for the event, 0, or NaN.
    """
    table = read_model_table(new, data, read_options)
    with collect_warnings():
        before = predict_table(old, table)
        if table.normalizer:
            table.normalizer.reset_columns()
        after = predict_table(new, table)
        schema = new.scorer.schema
        if schema.event is None or not has_column(table, schema.target):
            return before, after, None
        y = encode_target(schema, table)
        return before, after, np.where(y >= 0, y == schema.event, np.nan)


def with_swap_rates(diff: ModelDiff, before: Predictions, after: Predictions, is_event: Array) -> ModelDiff:
    """Return `diff` with the event rate of the labeled rows in each of its moves."""
    old = before.labels.astype(object)
    new = after.labels.astype(object)
    moves = []
    for move in diff.moves or []:
        outcomes = is_event[(old == move["old"]) & (new == move["new"]) & ~np.isnan(is_event)]
        moves.append(move | {"event_rate": float(outcomes.mean()) if len(outcomes) else None})
    schema = after.model.scorer.schema
    return replace(diff, moves=moves, event=schema.classes[schema.event or 0])


def count_leaf_pairs(old: Tree, new: Tree, before: Predictions, after: Predictions) -> Counter[tuple[int, int]]:
    old_leaves = find_leaf_indices(old, before.columns, before.n_rows)
    new_leaves = find_leaf_indices(new, after.columns, after.n_rows)
    return Counter(zip(old_leaves.tolist(), new_leaves.tolist(), strict=True))


def count_transitions(before: Predictions, after: Predictions, *, answers_only: bool) -> Counter[tuple[Label, Label]]:
    """Count the rows whose prediction or probabilities change, by (old, new) prediction."""
    old = before.labels.astype(object)
    new = after.labels.astype(object)
    changed = old != new
    classes = after.model.scorer.schema.classes
    if classes and not answers_only:
        same_classes = classes == before.model.scorer.schema.classes
        changed |= (before.probabilities != after.probabilities).any(axis=1) if same_classes else True
    return Counter(zip(old[changed].tolist(), new[changed].tolist(), strict=True))
