"""Growing trees on training folds, and scoring each subtree on the held-out rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.inference.tree_kernel import aggregate_node_targets
from treegen.model.structure import Array
from treegen.training.config import TrainingConfig
from treegen.training.folds import RowGroups, assign_folds
from treegen.training.tree.grower import grow_trees
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.pruning.cost_complexity import PruningPath, compute_pruning_path
from treegen.training.tree.splitter import InMemorySplitter, SortedSample, build_sorted_entries, iter_root_batches
from treegen.utils.logging import report_progress

HOLDOUT_FOLDS = 5  # A holdout is one of this many folds.
_MAX_REPEATED_CV_ROWS = 1_500  # On smaller datasets the selected size varies with the folds, so they are repeated.
_MAX_TEN_FOLD_ROWS = 10_000
_MIN_HOLDOUT_ROWS = 50_000
_MIN_HOLDOUT_EVENTS = 5_000  # Rows outside the majority class.
_MIN_EXPENSIVE_CELLS = 1_000_000  # n_rows × (n_features + n_classes).


class ValidationPlan(NamedTuple):
    n_folds: int
    n_repeats: int = 1
    holdout: bool = False  # Only the first fold is held out.

    def describe_method(self) -> str:
        if self.holdout:
            return "a holdout of a fifth of the rows"
        if self.n_repeats > 1:
            return f"{self.n_repeats} rounds of {self.n_folds}-fold cross-validation"
        return f"{self.n_folds}-fold cross-validation"


class FoldResult(NamedTuple):
    tree: GrownTree
    path: PruningPath
    loss: Array  # float64 (n_nodes,): the held-out loss of each node as a leaf.
    held_out: Array  # The counts of the held-out rows at each node.
    errors: Array  # float64 (n_nodes,): the held-out errors of each node as a leaf. Empty for regression.
    brier_result: FoldResult | None = None  # The same under the Brier score, if `config.brier_fallback` is set.


class ValidationResult(NamedTuple):
    tree: GrownTree  # Unpruned, with the counts of all the rows.
    fold_results: list[FoldResult]
    method: str


def should_use_holdout(data: Dataset) -> bool:
    """Return whether `data` is large enough for one holdout to be as reliable as cross-validation."""
    if data.n_rows < _MIN_HOLDOUT_ROWS or data.group is not None:
        return False
    return data.schema.is_regression or data.n_rows - int(np.bincount(data.y).max()) >= _MIN_HOLDOUT_EVENTS


def is_expensive_to_fit(data: Dataset) -> bool:
    """Return whether `data` is too large to grow dozens of trees in an interactive run."""
    return compute_relative_size(data) >= 1


def compute_relative_size(data: Dataset) -> float:
    """Return the size of `data` as a multiple of the size from which it is expensive to fit."""
    n_cells = data.n_rows * (len(data.columns) + len(data.schema.classes))
    return max(n_cells / _MIN_EXPENSIVE_CELLS, data.n_rows / _MIN_HOLDOUT_ROWS if should_use_holdout(data) else 0)


def choose_classic_plan(data: Dataset) -> ValidationPlan:
    return ValidationPlan(10 if data.n_rows <= _MAX_TEN_FOLD_ROWS else 5)


def choose_auto_plan(data: Dataset) -> ValidationPlan:
    if should_use_holdout(data):
        return ValidationPlan(HOLDOUT_FOLDS, holdout=True)
    if is_expensive_to_fit(data):
        return ValidationPlan(3)
    return ValidationPlan(10, n_repeats=3) if data.n_rows <= _MAX_REPEATED_CV_ROWS else choose_classic_plan(data)


def evaluate_fold(config: TrainingConfig, tree: GrownTree, held_out: Array) -> FoldResult:
    """Score `tree` on `held_out`, the counts of held-out rows at each node, shaped like `tree.counts`."""
    brier_result = evaluate_fold(config.with_brier_loss(), tree, held_out) if config.brier_fallback else None
    errors = np.zeros(0)
    if not config.schema.is_regression:
        errors = held_out.sum(axis=1) - held_out[np.arange(tree.n_nodes), tree.prediction]
    loss = config.compute_validation_loss(tree, held_out)
    return FoldResult(tree, compute_pruning_path(config, tree), loss, held_out, errors, brier_result)


def run_validation(
    config: TrainingConfig, data: Dataset, entries: Array, plan: ValidationPlan, row_groups: RowGroups, seed: int
) -> ValidationResult:
    folds = assign_folds(data, plan.n_folds, seed, n_repeats=plan.n_repeats, row_groups=row_groups)
    method = ValidationPlan(folds.n_folds, len(folds.fold_indices), plan.holdout).describe_method()
    fold_entries = entries if folds.data is data else build_sorted_entries(folds.data)
    if plan.holdout:
        # At this size, 80% of the rows give the same splits as all of them, so the fold tree is also the final tree.
        train, test = next(folds.iter_splits())
        (tree,) = _grow_fold_trees(config, folds.data, [SortedSample(train, fold_entries)])
        result = evaluate_fold(config, tree, aggregate_node_targets(tree, folds.data, test))
        return ValidationResult(config.replace_counts(tree, aggregate_node_targets(tree, data)), [result], method)
    splits = list(folds.iter_splits())
    trees = _grow_fold_trees(config, folds.data, [SortedSample(train, fold_entries) for train, _ in splits])
    results = [
        evaluate_fold(config, tree, aggregate_node_targets(tree, folds.data, test))
        for tree, (_, test) in zip(trees, splits, strict=True)
    ]
    (tree,) = grow_trees(config, InMemorySplitter(config, data, [SortedSample(np.arange(data.n_rows), entries)]))
    return ValidationResult(tree, results, method)


def _grow_fold_trees(config: TrainingConfig, data: Dataset, samples: list[SortedSample]) -> Iterator[GrownTree]:
    batches = list(iter_root_batches(data, samples))
    if config.settings.fractional_rows:  # Fractional rows multiply, so each tree needs its own batch.
        batches = [slice(index, index + 1) for index in range(len(samples))]
    for batch in batches:
        report_progress("Cross-validating", batch.start, len(samples))
        yield from grow_trees(config, InMemorySplitter(config, data, samples[batch]))
