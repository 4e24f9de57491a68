"""The configuration of tree training: split settings, class weights and the loss that pruning minimizes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from treegen.jit.decorators import jit_kernel
from treegen.metrics.deviance import compute_prediction_term, compute_unit_variance
from treegen.model.counts import MEAN, SQUARED_ERROR, WEIGHT, compute_impurity
from treegen.model.schema import Schema
from treegen.model.settings import DevianceName
from treegen.model.structure import Array, TreeStructure
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.kernels.records import UNPENALIZED_CATEGORIES, VARIANCES_PER_BIT, SplitSettings

LossName = Literal["zero-one", "cost", "brier", "log", "squared-error"]

ERROR_PENALTY_BITS = 1.0  # Added to the log loss per error, to favor splits that change the predicted class.
DEFAULT_MAX_LEAVES = 120
SMOOTHING_CANDIDATES = (0.5, 1.0, 2.0, 3.0, 5.0, 8.0, 12.0, 20.0)  # In rows. Validation picks one.
_TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class TrainingConfig:
    schema: Schema
    settings: SplitSettings
    class_weight: Array  # float64 (n_classes,). Scales the totals, and therefore the probabilities.
    costs: Array | None = None  # float64, indexed [true, predicted]. Changes predictions but not probabilities.
    loss: LossName = "zero-one"  # The loss that pruning minimizes. Log loss is in bits.
    brier_fallback: bool = False  # If no split reduces the errors, prune by Brier score instead.
    max_depth: int | None = None
    max_leaves: int | None = None
    default_max_leaves: int = DEFAULT_MAX_LEAVES  # For `auto`. It is raised to two leaves per class if necessary.
    use_features_once: bool = False  # As in ID3, a path splits on each feature at most once.
    try_gain_ratio: bool = False  # No criterion was specified, so local search may try gain ratio as well as entropy.
    smoothing: float = 0.0  # Pseudo-rows added to each node, distributed as its parent's probabilities.
    duplicates_per_row: float = 1.0  # The weight of one independent observation.
    deviance: DevianceName | None = None  # Replaces the squared error as the loss of a regression.
    # The mean over all rows of the part of the deviance that no prediction changes. Node counts do not determine it,
    # so each node is charged this mean. The losses of a tree's leaves then still add up to its deviance.
    deviance_offset: float = 0.0

    def with_settings(self, **changes: Any) -> TrainingConfig:
        return replace(self, settings=self.settings._replace(**changes))

    def with_brier_loss(self) -> TrainingConfig:
        return replace(self, loss="brier", brier_fallback=False)

    @cached_property
    def is_category(self) -> Array:
        return np.array([feature.is_categorical for feature in self.schema.features], bool)

    @cached_property
    def split_class_weight(self) -> Array:
        """The class weights for split search. Costs enter as altered priors, as in Breiman's CART."""
        if self.costs is None:
            return self.class_weight
        error_costs = self.costs.sum(axis=1)
        return self.class_weight * error_costs / error_costs.min()

    @cached_property
    def has_class_weights(self) -> bool:
        return bool((self.class_weight != 1).any())

    @property
    def metric_name(self) -> str:
        if self.deviance:
            return "deviance explained"
        return {
            "zero-one": "weighted accuracy" if self.has_class_weights else "accuracy",
            "cost": "1 - mean cost",
            "brier": "1 - Brier score",
            "log": "pseudo-R²",
            "squared-error": "R²",
        }[self.loss]

    def compute_impurity(self, tree: GrownTree) -> Array:
        if self.schema.is_regression:
            return self.compute_training_loss(tree.counts)
        return compute_impurity(tree.counts * self.split_class_weight, use_entropy=self.settings.entropy)

    def apply_class_weights(self, counts: Array) -> Array:
        return counts * self.class_weight if self.has_class_weights else counts

    def compute_predictions(self, totals: Array) -> Array:
        """Return each node's mean or class index. Of classes that tie within rounding error, the first wins."""
        if self.schema.is_regression:
            return totals[:, MEAN].copy()
        score = totals if self.costs is None else -totals @ self.costs
        best = np.take_along_axis(score, score.argmax(axis=1, keepdims=True), axis=1)  # max() is slow on short rows.
        return (score >= best - 1e-9 * np.abs(best)).argmax(axis=1)

    def replace_counts(self, tree: GrownTree, counts: Array) -> GrownTree:
        """Return `tree` with the same splits, and with totals and predictions recomputed from `counts`."""
        totals = self.apply_class_weights(counts)
        return replace(tree, counts=counts, totals=totals, prediction=self.compute_predictions(totals))

    def smooth_tree(self, tree: GrownTree) -> GrownTree:
        """Return `tree` with probabilities shrunk toward each parent's, so that small leaves are not overconfident."""
        if not self.smoothing:
            return tree
        totals = self._smooth_totals(tree)
        return replace(tree, totals=totals, prediction=self.compute_predictions(totals))

    def _smooth_totals(self, tree: GrownTree) -> Array:
        if not self.smoothing:
            return tree.totals
        return smooth_class_totals(tree, self.apply_class_weights(tree.counts), self.smoothing)

    def compute_training_loss(self, counts: Array) -> Array:
        """Return each node's loss as a leaf on its own training rows, float64 (n_nodes,)."""
        if self.deviance:
            return self._compute_deviance(self.deviance, counts, counts[:, MEAN])
        if self.schema.is_regression:
            return counts[:, SQUARED_ERROR]
        totals = self.apply_class_weights(counts)
        if self.loss == "log":
            return compute_log_loss(totals, totals) + ERROR_PENALTY_BITS * (totals.sum(axis=1) - totals.max(axis=1))
        return (totals * self._compute_class_losses(totals)).sum(axis=1)

    def compute_validation_loss(self, tree: GrownTree, counts: Array) -> Array:
        """Return each node's loss as a leaf on the held-out rows that `counts` aggregates."""
        if self.deviance:
            return self._compute_deviance(self.deviance, counts, tree.prediction)
        if self.schema.is_regression:
            return counts[:, SQUARED_ERROR] + counts[:, WEIGHT] * (counts[:, MEAN] - tree.prediction) ** 2
        if self.loss == "log":
            # A class absent from training adds the same loss to every subtree, so it is excluded.
            observed = self.apply_class_weights(counts) * (tree.counts[0] > 0)
            predicted = self._smooth_totals(tree)
            correct = observed[np.arange(tree.n_nodes), predicted.argmax(axis=1)]
            return compute_log_loss(observed, predicted) + ERROR_PENALTY_BITS * (observed.sum(axis=1) - correct)
        return (self.apply_class_weights(counts) * self._compute_class_losses(tree.totals)).sum(axis=1)

    def _compute_deviance(self, name: DevianceName, counts: Array, predicted: Array) -> Array:
        return counts[:, WEIGHT] * (compute_prediction_term(name, counts[:, MEAN], predicted) + self.deviance_offset)

    def _compute_class_losses(self, totals: Array) -> Array:
        """Return the loss of one row of each class at each node, shaped like `totals`."""
        if self.loss == "brier":
            p = totals / np.maximum(totals.sum(axis=1, keepdims=True), _TINY)
            return 1 - 2 * p + (p * p).sum(axis=1, keepdims=True)
        predictions = self.compute_predictions(totals)
        if self.costs is None:
            return np.arange(totals.shape[1]) != predictions[:, None]
        return self.costs.T[predictions]

    def compute_split_penalty(self, n_categories: Array, counts: Array, loss: Array) -> Array:
        """Return the training loss that a split on `n_categories` categories saves by chance, which pruning adds back.

        Without it, a high-cardinality feature such as a ticket number would appear to fit the target with two leaves.
        """
        bits = self.settings.category_penalty * np.maximum(n_categories - UNPENALIZED_CATEGORIES, 0)
        if self.loss == "log" or not bits.any():
            return bits
        if self.deviance:
            loss = counts[:, SQUARED_ERROR] / compute_unit_variance(self.deviance, counts[:, MEAN])
        weight = counts[:, WEIGHT] if self.schema.is_regression else self.apply_class_weights(counts).sum(axis=1)
        return bits * VARIANCES_PER_BIT * loss / np.maximum(weight, _TINY)


def smooth_class_totals(tree: TreeStructure, totals: Array, smoothing: float) -> Array:
    """Return `totals`, float64 (n_nodes, n_classes), with `smoothing` pseudo-rows of each node's parent mixed in."""
    smoothed = totals.copy()
    if smoothing:
        _apply_smoothing(tree.parent, smoothed.sum(axis=1), float(smoothing), smoothed)
    return smoothed


@jit_kernel
def _apply_smoothing(parents: Array, weight: Array, smoothing: float, totals: Array) -> None:
    """Smooth `totals` in place, preserving each node's `weight`. Parents come first, so are already smoothed."""
    for node in range(1, len(parents)):
        if weight[node] <= 0:
            continue
        parent = parents[node]
        parent_scale = smoothing / weight[parent]
        scale = weight[node] / (weight[node] + smoothing)
        for k in range(totals.shape[1]):
            totals[node, k] = (totals[node, k] + totals[parent, k] * parent_scale) * scale


def compute_log_loss(observed: Array, predicted: Array) -> Array:
    """Return the log loss in bits of each row of `observed` totals, under the normalized row of `predicted`."""
    present = observed > 0
    node = present.nonzero()[0]
    probabilities = np.maximum(predicted[present] / predicted.sum(axis=1)[node], _TINY)
    return np.bincount(node, -observed[present] * np.log2(probabilities), len(observed)).astype(float)
