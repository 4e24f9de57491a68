"""The binned dataset for the rule search, its subsample if it is large, and its folds."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.data.outliers import compute_clip_bounds
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.schema import Feature
from treegen.model.settings import DevianceName
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.training.binned.binning import ColumnBins, bin_columns
from treegen.training.binned.kernels import IDENTITY, LINK_BY_DEVIANCE, LOGISTIC, SOFTMAX
from treegen.training.binned.rules import BinnedCondition, BinnedRule, BinnedSample
from treegen.training.config import TrainingConfig
from treegen.training.folds import RowGroups, assign_folds
from treegen.training.special_values import separate_special_values

N_FOLDS = 5
_MIN_SAMPLE_ROWS = 10_000
_MAX_SAMPLE_ROWS = 60_000  # More rows hardly change which rules are best.
_MAX_SAMPLE_CELLS = 6_000_000  # Rows times columns times classes.
_MIN_HOLDOUT_ROWS = 20_000
_MIN_HOLDOUT_EVENTS = 4_000  # Rows outside the majority class.
_MIN_ROWS_TO_VALIDATE = 30


@dataclass(frozen=True, eq=False)
class BinnedDataset:
    data: Dataset
    y: Array  # (n_rows,): the target, with outliers clipped.
    feature_indices: list[int]  # The feature of each binned column, sorted by name to break ties.
    features: list[Feature]  # Those features, with special values separated as in special_values.py.
    bins: list[ColumnBins]
    codes: Array  # uint8 (n_rows, n_features + n_locked): the bins, then whether each locked rule matches.
    class_weight: Array  # float64 (n_classes,)
    duplicates_per_row: float  # The weight of one independent observation.
    clip_bounds: tuple[float, float] | None
    locked_multipliers: list[Array | None]  # For each locked rule with a slope, in units of `compute_step_unit`.
    deviance: DevianceName | None

    @staticmethod
    def from_dataset(data: Dataset, locked: list[Tree], config: TrainingConfig) -> BinnedDataset:
        duplicates = config.duplicates_per_row
        separated = separate_special_values(data)
        all_features = separated.schema.features
        indices = sorted(range(len(all_features)), key=lambda index: all_features[index].name)
        bins, codes = bin_columns(separated, indices, duplicates)
        steps = [tree.rule.multipliers[find_leaf_indices(tree, data.columns, data.n_rows)] for tree in locked]
        multipliers = [
            item / compute_step_unit(item, data.weights) if tree.slope else None
            for tree, item in zip(locked, steps, strict=True)
        ]
        if locked:
            codes = np.column_stack([codes, *(item > 0 for item in steps)])
        bounds = compute_clip_bounds(data.y) if data.schema.is_regression and not config.deviance else None
        y = data.y.clip(*bounds) if bounds else data.y
        features = [all_features[index] for index in indices]
        codes = np.ascontiguousarray(codes)
        return BinnedDataset(
            data,
            y,
            indices,
            features,
            bins,
            codes,
            config.class_weight,
            duplicates,
            bounds,
            multipliers,
            config.deviance,
        )

    @property
    def locked_rules(self) -> list[BinnedRule]:
        return [(BinnedCondition(column, bytes([0, 1])),) for column in range(len(self.bins), self.codes.shape[1])]

    @property
    def link(self) -> int:
        if self.data.schema.is_regression:
            return LINK_BY_DEVIANCE[self.deviance] if self.deviance else IDENTITY
        return LOGISTIC if len(self.data.schema.classes) == 2 else SOFTMAX

    @cached_property
    def center(self) -> float:
        if self.link != IDENTITY:
            return 0.0
        return float(self.y[0] + np.average(self.y - self.y[0], weights=self.data.weight))

    @cached_property
    def spread(self) -> float:
        """The unit of the fitted points: the target's standard deviation in regression, and otherwise 1."""
        max_abs = float(np.abs(self.y - self.center).max())
        if self.link != IDENTITY or not max_abs:
            return 1.0
        return max_abs * float(np.sqrt(np.average(((self.y - self.center) / max_abs) ** 2, weights=self.data.weight)))

    def match_rule(self, rule: BinnedRule) -> Array:
        matches = np.ones(self.data.n_rows, bool)
        for condition in rule:
            matches &= condition.bin_mask[self.codes[:, condition.column]]
        return matches

    def compute_support(self, rule: BinnedRule) -> float:
        return float(self.data.weights[self.match_rule(rule)].sum())

    @property
    def _scored_classes(self) -> list[int]:
        schema = self.data.schema
        return [schema.event or 0] if self.link == LOGISTIC else list(range(len(schema.classes)))

    def build_sample(self, rows: Array, count: Array) -> BinnedSample:
        """Return the rows at indices `rows`, each representing `count` rows."""
        y = self.y[rows]
        weight = count / self.duplicates_per_row
        if self.link == IDENTITY:
            target = ((y - self.center) / self.spread)[:, None]
        elif self.deviance:
            target = (y / np.average(self.y, weights=self.data.weight))[:, None]
        else:
            target = (y[:, None] == self._scored_classes).astype(float)
            weight = weight * self.class_weight[y]
        locked = zip(self.locked_rules, self.locked_multipliers, strict=True)
        multipliers = {rule: item[rows] for rule, item in locked if item is not None}
        return BinnedSample(self.codes[rows], target, weight, count, given_multipliers=multipliers)


def compute_step_unit(steps: Array, weights: Array) -> float:
    """Return the number of steps that the solver counts as 1, so that its penalty treats a slope like any rule."""
    return 2 * math.sqrt(np.average((steps - np.average(steps, weights=weights)) ** 2, weights=weights)) or 1.0


class SampleSplit(NamedTuple):
    train: BinnedSample
    test: BinnedSample


class RowSubsample(NamedTuple):
    rows: Array
    inclusion_probability: Array  # float64 (n_rows,), for every row of the full dataset.
    information_fraction: float = 1.0  # The fraction of the dataset's Fisher information that `rows` hold.

    def build_sample(self, dataset: BinnedDataset, rows: Array, count: Array) -> BinnedSample:
        sample = dataset.build_sample(rows, count / self.inclusion_probability[rows])
        return replace(sample, weight=sample.weight * self.information_fraction)

    def build_splits(self, dataset: BinnedDataset, groups: RowGroups, seed: int) -> list[SampleSplit]:
        """Return the cross-validation splits: only one if a holdout suffices, and none if the rows are too few."""
        data = replace(dataset.data, columns=[np.arange(dataset.data.n_rows)]).take(self.rows)  # Row indices suffice.
        if data.weights.sum() / groups.duplicates_per_row < _MIN_ROWS_TO_VALIDATE:
            return []
        if groups.group_ids is not None:
            groups = groups._replace(group_ids=np.unique(groups.group_ids[self.rows], return_inverse=True)[1])
        folds = assign_folds(data, N_FOLDS, seed, row_groups=groups)
        splits = list(folds.iter_splits())
        (rows,) = folds.data.columns
        count = folds.data.weights
        n_events = data.n_rows if data.schema.is_regression else data.n_rows - np.bincount(data.y).max()
        has_enough_events = n_events / groups.duplicates_per_row >= _MIN_HOLDOUT_EVENTS
        if data.n_rows >= _MIN_HOLDOUT_ROWS and has_enough_events and data.group is None:
            splits = splits[:1]
        return [SampleSplit(*(self.build_sample(dataset, rows[i], count[i]) for i in pair)) for pair in splits]


def sample_search_rows(dataset: BinnedDataset, seed: int) -> RowSubsample:
    """Draw an importance sample that favors rows of rare classes and rows with large weights."""
    data = dataset.data
    width = max(len(dataset.bins), 1) * max(len(data.schema.classes), 2)
    sample_size = int(np.clip(_MAX_SAMPLE_CELLS / width, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
    if data.n_rows <= sample_size:
        return RowSubsample(np.arange(data.n_rows), np.ones(data.n_rows))
    priority = information = data.weights
    if not data.schema.is_regression:
        priors = np.bincount(data.y, data.weight) / data.weights.sum()
        priority = priority / priors[data.y]
        information = information * (1 - priors[data.y]) ** 2
    probability = priority * (sample_size / priority.sum())
    for _ in range(5):  # Redistribute the probability that is clipped at 1 to the other rows.
        probability = np.minimum(probability * (sample_size / probability.sum()), 1)
    rows = np.flatnonzero(np.random.default_rng([seed, 2]).random(data.n_rows) < probability)
    fraction = information.sum() / (information / probability).sum() if information.any() else 1.0
    return RowSubsample(rows, probability, float(fraction))


def describe_splits(splits: list[SampleSplit]) -> str:
    if len(splits) == 1:
        return "a holdout of a fifth of the rows"
    return (
        f"{N_FOLDS}-fold cross-validation" if len(splits) == N_FOLDS else f"{len(splits)} of {N_FOLDS} validation folds"
    )
