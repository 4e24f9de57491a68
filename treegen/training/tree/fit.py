"""Fitting a tree to a dataset."""

from dataclasses import replace

import numpy as np

from treegen.data.dataset import Dataset
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import ModelMetadata
from treegen.model.statistics import LeafCounts, compute_node_counts
from treegen.model.tree import InitialTree, NodeStatistics
from treegen.options import TrainOptions
from treegen.training.presets import PRESETS, build_cost_matrix, build_settings, resolve_criterion, select_classes
from treegen.training.special_values import restore_tree, separate_special_values
from treegen.training.tree.advice import warn_if_constant
from treegen.training.tree.auto.fit import fit_auto
from treegen.training.tree.classic import fit_classic
from treegen.training.tree.constraints import constrain_new_tree, resolve_monotone_features
from treegen.training.tree.grafting import grow_open_leaves
from treegen.training.tree.grown_tree import TreeFit
from treegen.training.tree.ordinal import encode_ordinal_features, expand_ordinal_splits
from treegen.training.tree.refit import group_dataset, refit_tree
from treegen.utils.logging import report_progress


def fit_tree(data: Dataset, options: TrainOptions, start: InitialTree | None = None) -> Ensemble:
    """Return a tree that meets the constraints in `options`. Its metadata has only the method and the pruning path."""
    resolve_monotone_features(options, data.schema)  # Rejects an unordered categorical feature before training.
    if any(feature.special_values for feature in data.schema.features):
        model = restore_tree(fit_tree(separate_special_values(data), options), data.schema)
        if model.settings.fractional_rows and model.rule_list:  # Rules cannot share a row among their branches.
            model = model.with_settings(fractional_rows=False)
            model = refit_new_tree(model, group_dataset(model, data), options)
            return constrain_new_tree(model, build_cost_matrix(options, data.schema))
        return model
    if start is None:
        model = build_tree_model(fit_grown_tree(data, options), options)
    else:
        model = grow_open_leaves(start, data, options, fit_grown_tree)
    if start is not None or model.settings.clip_bounds:
        model = refit_new_tree(model, group_dataset(model, data), options, data)
    return constrain_new_tree(model, build_cost_matrix(options, data.schema))


def build_tree_model(tree_fit: TreeFit, options: TrainOptions) -> Ensemble:
    """Return the model of `fitted` with its settings, before constraints are applied."""
    method = describe_method(options, tree_fit)
    metadata = ModelMetadata(method=method, sizes=tree_fit.pruning_path, measure=tree_fit.metric_name)
    model = Ensemble.from_tree(tree_fit.tree.to_tree(), metadata)
    model = replace(model, settings=build_settings(options, model.schema))
    return model.with_settings(smoothing=tree_fit.smoothing, clip_bounds=tree_fit.clip_bounds)


def refit_new_tree(model: Ensemble, groups: LeafCounts, options: TrainOptions, data: Dataset | None = None) -> Ensemble:
    """Return `model` with the statistics, values and classes that all the training rows in `groups` give."""
    tree = refit_tree(model, groups, data)
    if tree.class_indices is not None:
        best = select_classes(tree.value, build_cost_matrix(options, model.schema))
        is_locked = np.isin(tree.rule_numbers, model.settings.locked_rules)
        tree = replace(tree, class_indices=np.where(is_locked, tree.class_indices, best))
    counts = compute_node_counts(tree, groups.leaves[:, 0], groups.counts)
    statistics = NodeStatistics.from_counts(counts, is_regression=model.schema.is_regression)
    if tree.statistics is not None:
        statistics = replace(
            statistics, competitors=tree.statistics.competitors, competitor_scores=tree.statistics.competitor_scores
        )
    return replace(model, trees=(replace(tree, statistics=statistics),))


def fit_grown_tree(data: Dataset, options: TrainOptions) -> TreeFit:
    report_progress("Growing")
    schema = data.schema
    if not PRESETS[options.algorithm].settings.multiway:
        data = replace(data, schema=encode_ordinal_features(schema))
    tree_fit = fit_auto(data, options) if options.algorithm == "auto" else fit_classic(data, options)
    tree = expand_ordinal_splits(tree_fit.tree, schema)
    warn_if_constant(tree, options)
    return tree_fit._replace(tree=tree)


def describe_method(options: TrainOptions, tree_fit: TreeFit) -> str:
    criterion = resolve_criterion(options, tree_fit.tree.schema)
    return f"{PRESETS[options.algorithm].name} with {criterion}, {tree_fit.pruning_description}"
