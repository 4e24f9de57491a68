"""Choosing one subtree of a cost-complexity path: at a given alpha, by validation, or by an information criterion."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from treegen.model.counts import WEIGHT
from treegen.model.metadata import PruningPathEntry
from treegen.model.structure import Array
from treegen.options import TrainOptions
from treegen.training.config import TrainingConfig
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.pruning.cost_complexity import PruningPath, compute_pruning_path
from treegen.training.tree.pruning.validation import FoldResult, ValidationResult

# `auto` selects a larger tree only if it improves by these amounts per doubling of the leaf count.
ACCURACY_PER_DOUBLING = 0.0052
DEVIANCE_PER_DOUBLING = 0.02  # A fraction of the deviance that the best subtree explains.
SQUARED_ERROR_PER_DOUBLING = 0.01  # A fraction of the best subtree's squared error.
VARIANCE_PER_DOUBLING = 0.003  # A fraction of the root's squared error.
LOG_LOSS_PER_DOUBLING = 0.003  # A fraction of the best subtree's log loss.
SAVING_PER_DOUBLING = 0.02  # A fraction of its reduction from the root's log loss.
_MAX_EFFECTIVE_THRESHOLDS = 32  # Further thresholds are too correlated to count as independent tests.
_MAX_PATH_ENTRIES = 40
_DEFAULT_ALPHA = 0.01  # rpart's default.


class PruningCurve(NamedTuple):
    """The subtrees of one pruning path, largest first. Arrays are (n_subtrees,)."""

    alphas: Array
    n_leaves: Array
    training_loss: Array
    fold_loss: Array  # float64 (n_folds, n_subtrees). n_folds is 0 without validation.
    n_passes: float  # The total held-out weight divided by the dataset's weight.

    @property
    def validation_loss(self) -> Array:
        """The held-out loss, scaled to one pass over the dataset."""
        return self.fold_loss.sum(axis=0) / self.n_passes


class PruningResult(NamedTuple):
    config: TrainingConfig
    full_tree: GrownTree
    path: PruningPath
    curve: PruningCurve
    selected_index: int  # An index into the curve.
    description: str
    max_leaves: float = math.inf  # The limit that applied to the selection.

    @property
    def tree(self) -> GrownTree:
        return self.prune_at_alpha(self.curve.alphas[self.selected_index])

    def prune_at_alpha(self, alpha: float) -> GrownTree:
        return self.full_tree.prune_at(self.path.compute_leaf_mask(alpha))

    @property
    def n_leaves(self) -> int:
        return int(self.curve.n_leaves[self.selected_index])

    @property
    def is_validated(self) -> bool:
        return len(self.curve.fold_loss) > 0

    def compute_score(self, loss: float) -> float:
        return 1 - float(loss) / self._loss_scale

    @property
    def _loss_scale(self) -> float:
        if self.config.loss in ("log", "squared-error"):
            return self.path.root_loss or 1.0
        return float(self.config.apply_class_weights(self.full_tree.counts[0]).sum())

    def build_path_entries(self, final_tree: GrownTree) -> tuple[PruningPathEntry, ...]:
        """Return the curve for display, smallest tree first, sampled geometrically if it is long."""
        curve = self.curve
        leaf_counts = self.curve.n_leaves
        if len(leaf_counts) > _MAX_PATH_ENTRIES:
            leaf_counts = np.geomspace(1, curve.n_leaves[0], _MAX_PATH_ENTRIES).round()
        indices = {self.selected_index, *np.searchsorted(-curve.n_leaves, -leaf_counts).tolist()}
        entries = [self._build_path_entry(index) for index in sorted(indices, reverse=True)]
        loss = float(self.config.compute_training_loss(final_tree.counts)[final_tree.is_leaf].sum())
        selected = self.selected_index
        if final_tree.n_leaves == curve.n_leaves[selected] and np.isclose(loss, curve.training_loss[selected]):
            return tuple(entries)
        score = round(self.compute_score(loss), 6)  # A tree off the curve gets its own entry, with no validation score.
        final_entry = PruningPathEntry(final_tree.n_leaves, float(curve.alphas[selected]), score, chosen=True)
        path_entries = [msgspec.structs.replace(entry, chosen=False) for entry in entries]
        return tuple(sorted([*path_entries, final_entry], key=lambda entry: entry.leaves))

    def _build_path_entry(self, index: int) -> PruningPathEntry:
        curve = self.curve
        n_folds = len(self.curve.fold_loss)
        losses = curve.fold_loss[:, index] / curve.n_passes
        validation = error = None
        if n_folds:
            validation = round(self.compute_score(losses.sum()), 6)
        if n_folds > 1:
            error = round(float(losses.std(ddof=1)) * math.sqrt(n_folds * max(curve.n_passes, 1)) / self._loss_scale, 6)
        training = round(self.compute_score(curve.training_loss[index]), 6)
        n_leaves = int(curve.n_leaves[index])
        alpha = float(curve.alphas[index])
        return PruningPathEntry(n_leaves, alpha, training, validation, error, chosen=index == self.selected_index)


def compute_alpha_midpoints(alphas: Array) -> Array:
    """Return the geometric midpoint of the alpha range in which each subtree is optimal, for pruning fold trees."""
    return np.append(np.sqrt(alphas[:-1] * alphas[1:]), np.inf)


def _build_pruning_result(
    config: TrainingConfig, tree: GrownTree, folds: list[FoldResult], description: str
) -> PruningResult:
    """Return the pruning path and curve of `tree`, with the largest subtree selected."""
    path = compute_pruning_path(config, tree)
    alphas = path.compute_alphas()
    midpoints = compute_alpha_midpoints(alphas)
    fold_loss = np.array([fold.path.sum_over_leaves(fold.loss, midpoints) for fold in folds]).reshape(-1, len(alphas))
    held_out_weight = sum(_compute_total_weight(config, fold.held_out[0]) for fold in folds)
    n_passes = held_out_weight / _compute_total_weight(config, tree.counts[0])
    training_loss = path.sum_over_leaves(config.compute_training_loss(tree.counts), alphas)
    curve = PruningCurve(alphas, path.count_leaves(alphas), training_loss, fold_loss, n_passes or 1)
    return PruningResult(config, tree, path, curve, 0, description)


def _compute_total_weight(config: TrainingConfig, counts: Array) -> float:
    return float(counts[WEIGHT] if config.schema.is_regression else config.apply_class_weights(counts).sum())


def _find_last_minimum(cost: Array) -> int:
    return int(np.flatnonzero(cost <= cost.min() + 1e-9 * np.abs(cost[np.isfinite(cost)]).max())[-1])


def select_by_alpha(config: TrainingConfig, tree: GrownTree, alpha: float, description: str) -> PruningResult:
    result = _build_pruning_result(config, tree, [], description)
    index = int(np.searchsorted(result.curve.alphas, alpha * (1 + 1e-9), side="right")) - 1
    return result._replace(selected_index=index)


def select_without_validation(
    config: TrainingConfig,
    tree: GrownTree,
    options: TrainOptions,
    reason: str = "as the rows are too few to validate",
    default_alpha: float = _DEFAULT_ALPHA,
) -> PruningResult:
    if options.complexity is not None:
        return select_by_alpha(config, tree, options.complexity, f"pruned at complexity {options.complexity:g}")
    if options.algorithm == "auto" and config.loss in ("log", "squared-error"):
        return _select_by_information_criterion(config, tree, f"pruned by an information criterion, {reason}")
    return select_by_alpha(config, tree, default_alpha, f"pruned at complexity {default_alpha:.2g}, {reason}")


def _select_by_information_criterion(config: TrainingConfig, tree: GrownTree, description: str) -> PruningResult:
    """Select without validation: each split must save the bits needed to encode it and its new leaf."""
    result = _build_pruning_result(config, tree, [], description)
    n_rows = float(tree.support[0]) / config.duplicates_per_row
    if config.schema.is_regression:
        bits = n_rows / 2 * np.log2(np.maximum(result.curve.training_loss / (result.path.root_loss or 1), 1e-12))
    else:
        bits = result.curve.training_loss / config.duplicates_per_row
    n_splits = sum(len(f.categories) or min(n_rows, _MAX_EFFECTIVE_THRESHOLDS) for f in config.schema.features)
    bits_per_split = math.log2(max(n_splits, 1)) + max(math.log2(n_rows) / 2 - 1, 0)
    return result._replace(selected_index=_find_last_minimum(bits + bits_per_split * result.curve.n_leaves))


def select_by_validation(
    config: TrainingConfig, validation: ValidationResult, *, penalize_size: bool, max_leaves: float = math.inf
) -> PruningResult:
    """Select the subtree of minimum held-out loss or, with `penalize_size`, a smaller one that is nearly as good."""
    description = f"pruned by {validation.method}"
    if config.loss in ("brier", "log"):
        description += ", for the best probabilities"
    result = _build_pruning_result(config, validation.tree, validation.fold_results, description)
    cost = result.curve.validation_loss
    if penalize_size:
        cost = cost + _compute_size_penalty(result) * np.log2(result.curve.n_leaves)
    index = _find_last_minimum(np.where(result.curve.n_leaves <= max_leaves, cost, np.inf))
    if result.curve.n_leaves[index] == 1 and config.brier_fallback:
        # No split changes the predicted class, but splits may still improve the probabilities.
        folds = [fold.brier_result for fold in validation.fold_results if fold.brier_result]
        validation = validation._replace(fold_results=folds)
        config = config.with_brier_loss()
        brier_result = select_by_validation(config, validation, penalize_size=penalize_size, max_leaves=max_leaves)
        if brier_result.n_leaves > 1:
            return brier_result
    return result._replace(selected_index=index, max_leaves=max_leaves)


def _compute_size_penalty(result: PruningResult) -> float:
    """Return the held-out loss that doubling the leaves must save, which is less for rare classes or little noise."""
    loss = result.curve.validation_loss
    min_loss = float(loss.min())
    root_loss = float(loss[-1])
    if result.config.deviance:  # Most of the deviance of rare events is noise, so only the rest counts.
        return min(DEVIANCE_PER_DOUBLING * (root_loss - min_loss), abs(min_loss) / 3)
    if result.config.loss == "squared-error":
        return min(SQUARED_ERROR_PER_DOUBLING * min_loss + VARIANCE_PER_DOUBLING * root_loss, min_loss / 3)
    if result.config.loss == "log":
        return min(LOG_LOSS_PER_DOUBLING * min_loss, SAVING_PER_DOUBLING * (root_loss - min_loss))
    if result.config.loss == "brier":
        return ACCURACY_PER_DOUBLING * min_loss
    weight = _compute_total_weight(result.config, result.full_tree.counts[0])
    return min(ACCURACY_PER_DOUBLING * min(weight, 4 * root_loss), min_loss * math.log(2))
