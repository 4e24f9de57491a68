"""The steps of `auto`, in order. docs/algorithms.md gives the reasons for each."""

from dataclasses import replace

import numpy as np

from treegen.data.dataset import Dataset
from treegen.data.outliers import compute_clip_bounds
from treegen.model.structure import LEAF, Array
from treegen.model.thresholds import floor_integer_thresholds
from treegen.options import TrainOptions
from treegen.training.config import (
    DEFAULT_MAX_LEAVES,
    SMOOTHING_CANDIDATES,
    TrainingConfig,
    compute_log_loss,
    smooth_class_totals,
)
from treegen.training.folds import RowGroups, find_row_groups, sort_rows_by_hash
from treegen.training.presets import DEFAULT_NOISE, build_config, build_settings, resolve_pruning
from treegen.training.tree.advice import report_larger_tree
from treegen.training.tree.auto.refinement import refine_tree
from treegen.training.tree.classic import can_validate, fit_pessimistic
from treegen.training.tree.grower import grow_trees
from treegen.training.tree.grown_tree import TreeFit
from treegen.training.tree.pruning import selection, validation
from treegen.training.tree.pruning.selection import PruningResult, select_by_alpha
from treegen.training.tree.pruning.validation import FoldResult, ValidationResult, run_validation
from treegen.training.tree.splitter import InMemorySplitter, SortedSample, build_sorted_entries

_MIN_ROWS_FOR_ADVICE = 10_000  # With fewer, a slightly better score of a larger tree may be noise.
_MAX_PILOT_ROWS = 20_000
_MAX_SMOOTHING_FOLDS = 10
_SMOOTHING_MARGIN_BITS = 8.0  # A smaller difference in held-out loss may be noise.
_MIN_SPLIT_FRACTION = 1 / 500  # With a holdout, a node with a smaller fraction of the rows is not split if noisy.


def fit_auto(data: Dataset, options: TrainOptions) -> TreeFit:
    # Ties go to the lower feature index, so sorting by name makes the tree independent of the column order.
    schema = data.schema
    by_name = sorted(range(len(schema.features)), key=lambda index: schema.features[index].name.casefold())
    sorted_schema = replace(schema, features=tuple(schema.features[index] for index in by_name))
    data = sort_rows_by_hash(replace(data, schema=sorted_schema, columns=[data.columns[index] for index in by_name]))
    bounds = compute_clip_bounds(data.y) if build_settings(options, schema).clip_outliers else None
    data = replace(data, y=data.y.clip(*bounds)) if bounds else data
    tree_fit = fit_prepared_rows(data, options, find_row_groups(data))

    tree = tree_fit.tree
    integer_features = [index for index in tree.input_indices if _is_integer_valued(data.columns[index])]
    original_index = np.array([*by_name, LEAF])
    tree = replace(
        tree,
        schema=schema,
        feature=original_index[tree.feature],
        threshold=floor_integer_thresholds(tree, integer_features),
        competitors=original_index[tree.competitors],
    )
    return tree_fit._replace(tree=tree, clip_bounds=bounds)


def fit_prepared_rows(
    data: Dataset, options: TrainOptions, row_groups: RowGroups, default_max_leaves: int = DEFAULT_MAX_LEAVES
) -> TreeFit:
    """Fit a tree to `data`, whose rows are in hash order and whose outliers are clipped."""
    pruning = resolve_pruning(options)
    config = build_config(data, options, row_groups.duplicates_per_row)
    if pruning == "pessimistic":
        tree_fit = fit_pessimistic(config, data, options)
    elif pruning == "none" and not options.max_leaves:
        tree_fit = TreeFit(next(grow_trees(config, InMemorySplitter(config, data))), "not pruned")
    else:
        entries = build_sorted_entries(data)
        is_default_min_leaf = pruning == "cv" and options.metric == "auto" and options.min_leaf is None
        noise = DEFAULT_NOISE
        if is_default_min_leaf and can_validate(data, row_groups):
            noise = _estimate_noise(config, data, entries, row_groups, options.seed)
            config = build_config(data, options, row_groups.duplicates_per_row, noise)
        config = replace(config, max_leaves=None, default_max_leaves=default_max_leaves)
        result = _select_subtree(config, data, entries, row_groups, options, noise)
        config = replace(config, smoothing=result.config.smoothing)
        tree = refine_tree(result, data, entries, options.max_leaves, options.seed, row_groups)
        tree_fit = TreeFit(tree, result.description, result.build_path_entries(tree), result.config.metric_name)
    return tree_fit._replace(tree=config.smooth_tree(tree_fit.tree), smoothing=config.smoothing)


def _estimate_noise(config: TrainingConfig, data: Dataset, entries: Array, row_groups: RowGroups, seed: int) -> float:
    """Return a pilot tree's held-out loss as a fraction of the root's. More noise requires a larger `min_leaf`."""
    config = replace(config, max_leaves=None)
    if validation.should_use_holdout(data) and row_groups.group_ids is None:
        data = data.take(np.arange(_MAX_PILOT_ROWS))  # The rows are in hash order, so this is a random sample.
        entries = build_sorted_entries(data)
    plan = validation.ValidationPlan(validation.HOLDOUT_FOLDS, holdout=True)
    validated = run_validation(config, data, entries, plan, row_groups, seed)
    loss = selection.select_by_validation(config, validated, penalize_size=False).curve.validation_loss
    return float(loss.min() / loss[-1]) if loss[-1] > 0 else 1.0


def _select_subtree(
    config: TrainingConfig, data: Dataset, entries: Array, row_groups: RowGroups, options: TrainOptions, noise: float
) -> PruningResult:
    pruning = resolve_pruning(options)
    if pruning == "cv" and can_validate(data, row_groups):
        fold_config = config
        if validation.should_use_holdout(data) and options.min_split is None:
            fraction = min(_MIN_SPLIT_FRACTION * min(noise / DEFAULT_NOISE, 1), 1 / (4 * (options.max_leaves or 1)))
            fold_config = config.with_settings(min_split=fraction * data.weights.sum())
        plan = validation.choose_auto_plan(data)
        validated = run_validation(fold_config, data, entries, plan, row_groups, options.seed)
        return select_tree_size(config, validated, options)
    (tree,) = grow_trees(config, InMemorySplitter(config, data, [SortedSample(np.arange(data.n_rows), entries)]))
    if pruning == "none":
        return select_by_alpha(config, tree, 0.0, "pruned only to its limit")
    return selection.select_without_validation(config, tree, options)


def select_tree_size(config: TrainingConfig, validated: ValidationResult, options: TrainOptions) -> PruningResult:
    """Select the best validated size if `options.max_leaves` is set. Otherwise penalize and cap it for readability."""
    if options.max_leaves:
        result = selection.select_by_validation(config, validated, penalize_size=False)
    else:
        max_leaves = max(config.default_max_leaves, 2 * len(config.schema.classes))
        result = selection.select_by_validation(config, validated, penalize_size=True, max_leaves=max_leaves)
        is_reliable = validated.tree.support[0] >= _MIN_ROWS_FOR_ADVICE * config.duplicates_per_row
        if is_reliable or result.curve.n_leaves[result.curve.validation_loss.argmin()] > max_leaves:
            report_larger_tree(result, validated.fold_results)
    if not config.smoothing:
        return result
    smoothing = _select_smoothing(result, validated.fold_results[:_MAX_SMOOTHING_FOLDS], options.max_leaves)
    return result._replace(config=replace(result.config, smoothing=smoothing))


def _select_smoothing(result: PruningResult, folds: list[FoldResult], max_leaves: int | None) -> float:
    """Return the most smoothing, up to that of `result.config`, whose held-out log loss is nearly the least."""
    config = result.config
    index = max(result.selected_index, int(np.argmax(result.curve.n_leaves <= (max_leaves or np.inf))))
    alpha = selection.compute_alpha_midpoints(result.curve.alphas)[index]
    candidates = np.unique(np.minimum(np.multiply(SMOOTHING_CANDIDATES, config.duplicates_per_row), config.smoothing))
    losses = np.zeros(len(candidates))
    for fold in folds:
        is_leaf = fold.path.compute_leaf_mask(alpha)
        is_leaf[1:] &= ~is_leaf[fold.tree.parent[1:]]
        totals = config.apply_class_weights(fold.tree.counts)
        observed = config.apply_class_weights(fold.held_out[is_leaf]) * (totals[0] > 0)
        for position, smoothing in enumerate(candidates):
            predicted = smooth_class_totals(fold.tree, totals, smoothing)[is_leaf]
            losses[position] += compute_log_loss(observed, predicted).sum()
    is_near_best = losses <= losses.min() + _SMOOTHING_MARGIN_BITS * config.duplicates_per_row
    return float(candidates[is_near_best][-1])


def _is_integer_valued(column: Array) -> bool:
    return not (column > np.floor(column)).any()
