"""Warnings about a trained tree, with their causes and remedies."""

import numpy as np

from treegen.model.counts import SQUARED_ERROR
from treegen.model.formatting import format_value
from treegen.model.schema import Label, Schema
from treegen.options import TrainOptions
from treegen.training.presets import resolve_pruning
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.pruning.selection import PruningResult, compute_alpha_midpoints
from treegen.training.tree.pruning.validation import FoldResult
from treegen.utils.logging import log_warning

_MIN_SCORE_GAIN = 0.005  # In the units of the score.


def warn_if_constant(tree: GrownTree, options: TrainOptions) -> None:
    """Log the cause and a remedy if every leaf of `tree` has the same prediction."""
    schema = tree.schema
    predictions = tree.prediction[tree.is_leaf]
    if tree.n_leaves == 1:
        log_warning(f"The tree is a single rule, because {_explain_single_leaf(tree, options)}")
    elif not schema.is_regression and options.cutoff is None and (predictions == predictions[0]).all():
        warn_constant_label(schema, schema.classes[predictions[0]])


def warn_constant_label(schema: Schema, label: Label) -> None:
    remedy = "--costs" if schema.event is None else "a --cutoff: the probability from which to predict the event"
    log_warning(
        f"Every rule predicts {format_value(label)}, as it is always the most probable. "
        f"The rules' probabilities still rank the cases. To have rules predict a rarer class, set {remedy}."
    )


def _explain_single_leaf(tree: GrownTree, options: TrainOptions) -> str:
    root = tree.counts[0]
    is_constant = root[SQUARED_ERROR] == 0 if tree.schema.is_regression else np.count_nonzero(root) == 1
    if is_constant:
        return f"{tree.schema.target!r} has one value."
    if not tree.schema.features:
        return "there is no column to learn from."
    if options.max_depth == 0 or options.max_leaves == 1:
        return f"{'--max-depth 0' if options.max_depth == 0 else '--max-leaves 1'} allows no split."
    if resolve_pruning(options) == "none":
        return "no split has a positive gain within the limits. Try other columns, or looser limits."
    return "no split held up under pruning. Try other columns, or --prune none."


def report_larger_tree(result: PruningResult, folds: list[FoldResult]) -> None:
    """Log the score that more leaves would reach, if the default size limit costs at least _MIN_SCORE_GAIN."""
    loss = result.curve.validation_loss
    near_best = int(np.flatnonzero(loss <= loss.min() + 0.1 * (loss[result.selected_index] - loss.min()))[-1])
    score = result.compute_score(loss[result.selected_index])
    larger_score = result.compute_score(loss[near_best])
    if larger_score - score < _MIN_SCORE_GAIN:
        return
    metric = result.config.metric_name
    if not result.config.schema.is_regression:  # Prefer accuracy, which is easier to interpret, if it also improves.
        alphas = compute_alpha_midpoints(result.curve.alphas)
        errors = np.sum([fold.path.sum_over_leaves(fold.errors, alphas) for fold in folds], axis=0)
        accuracy = 1 - errors / sum(fold.held_out[0].sum() for fold in folds)
        if accuracy[near_best] - accuracy[result.selected_index] >= _MIN_SCORE_GAIN:
            metric = "accuracy"
            score = accuracy[result.selected_index]
            larger_score = accuracy[near_best]
    n_leaves = int(result.curve.n_leaves[near_best])
    log_warning(
        f"The tree is kept small enough to read. On held-out rows, {n_leaves:,} rules would raise the {metric} "
        f"from {score:.3f} to {larger_score:.3f}. To have them, pass --max-leaves {n_leaves}."
    )
