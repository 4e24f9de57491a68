"""Each feature's split criteria at the root, so that the choice of split can be checked by hand."""

from dataclasses import replace
from typing import Any

import numpy as np

from treegen.data.dataset import Dataset
from treegen.model.conditions import CategorySet, build_branch_conditions
from treegen.model.counts import SQUARED_ERROR, WEIGHT, compute_impurity
from treegen.model.formatting import format_condition
from treegen.model.structure import Array
from treegen.training.config import TrainingConfig
from treegen.training.tree.grower import grow_trees
from treegen.training.tree.grown_tree import GrownTree
from treegen.training.tree.kernels.records import SplitSettings
from treegen.training.tree.splitter import InMemorySplitter


def compute_feature_gains(config: TrainingConfig, data: Dataset) -> list[dict[str, Any]]:
    """Return one record per feature, computed from the stumps that the grower builds on that feature alone."""
    records = []
    for feature, column in zip(data.schema.features, data.columns, strict=True):
        feature_data = Dataset(replace(data.schema, features=(feature,)), [column], data.y, data.weight)
        binary_stump = _grow_stump(config, feature_data)
        if data.schema.is_regression:
            root_error = binary_stump.totals[0, SQUARED_ERROR] / binary_stump.totals[0, WEIGHT]
            split_error = _get_leaf_totals(binary_stump)[:, SQUARED_ERROR].sum() / binary_stump.totals[0, WEIGHT]
            best_cut = _format_root_condition(binary_stump, column)
            records.append({"squared_error": split_error, "gain": root_error - split_error, "best_cut": best_cut})
            continue
        entropy_stump = _grow_stump(config, feature_data, entropy=True, multiway=True)
        totals = _get_leaf_totals(entropy_stump)
        conditional_entropy = _compute_mean_entropy(totals)
        split_information = _compute_mean_entropy(totals.sum(axis=1)[None])
        gain = max(_compute_mean_entropy(entropy_stump.totals[:1]) - conditional_entropy, 0.0)
        records.append(
            {
                "conditional_entropy": conditional_entropy,
                "gain": gain,
                "split_information": split_information,
                "gain_ratio": gain / split_information if split_information else 0.0,
                "gini": _compute_mean_gini(_get_leaf_totals(_grow_stump(config, feature_data, multiway=True))),
                "gini_two_way": _compute_mean_gini(_get_leaf_totals(binary_stump)),
                "best_cut": None if feature.is_categorical else _format_root_condition(entropy_stump, column),
                "best_gini_cut": _format_root_condition(binary_stump, column),
            }
        )
    return records


def compute_impurities(totals: Array) -> dict[str, float]:
    return {"entropy": _compute_mean_entropy(totals[None]), "gini": _compute_mean_gini(totals[None])}


def _grow_stump(config: TrainingConfig, data: Dataset, *, entropy: bool = False, multiway: bool = False) -> GrownTree:
    settings = SplitSettings(entropy, multiway=multiway, allow_zero_gain=True)
    settings = settings._replace(regression=config.settings.regression, unweighted=config.settings.unweighted)
    config = TrainingConfig(data.schema, settings, config.class_weight, max_depth=1)
    return next(grow_trees(config, InMemorySplitter(config, data)))


def _get_leaf_totals(tree: GrownTree) -> Array:
    return tree.totals[tree.n_children == 0]


def _format_root_condition(tree: GrownTree, column: Array) -> str | None:
    if tree.n_leaves == 1:
        return None
    first, second = build_branch_conditions(tree, 0)
    condition = second if isinstance(first, CategorySet) and first.negated else first
    has_missing = bool(np.isnan(column).any())
    return format_condition(tree.schema.features[0], condition._replace(missing=condition.missing and has_missing))


def _compute_mean_entropy(totals: Array) -> float:
    return float(compute_impurity(totals, use_entropy=True).sum() / totals.sum())


def _compute_mean_gini(totals: Array) -> float:
    return float(compute_impurity(totals, use_entropy=False).sum() / totals.sum())
