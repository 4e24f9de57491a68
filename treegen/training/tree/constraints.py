"""Applying --monotone and --cutoff to a trained tree."""

from dataclasses import replace

import numpy as np

from treegen.errors import OptionError, TreegenError, format_names
from treegen.model.ensemble import Ensemble
from treegen.model.event import require_event, with_cutoff
from treegen.model.monotone import find_violated_constraints, has_order, iter_adjacent_leaves
from treegen.model.schema import Schema
from treegen.model.statistics import with_node_averages
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.options import TrainOptions
from treegen.training.presets import select_classes


def resolve_monotone_features(options: TrainOptions, schema: Schema) -> dict[int, bool]:
    """Map the index of each constrained feature to whether the output must increase with it."""
    is_increasing = {}
    for index, feature in enumerate(schema.features):
        if direction := (options.monotone or {}).get(feature.name):
            if not has_order(feature):
                raise OptionError(
                    f"Column {feature.name!r} holds categories with no order, so it cannot be monotone. "
                    "Give the order of its categories with --order."
                )
            is_increasing[index] = direction == "up"
    return is_increasing


def constrain_new_tree(model: Ensemble, costs: Array | None) -> Ensemble:
    """Apply the monotone constraints and the cutoff of `model.settings` to a tree that was just trained.

    `costs` is float64 (n_classes, n_classes), indexed by true and predicted class. Splits that pooling makes redundant
    are removed, and pooling then starts again, so that a refresh on the same rows reproduces the result.
    """
    while True:
        pooled = pool_monotone_violations(model)
        if pooled.class_indices is not None and model.settings.monotone:
            best = select_classes(pooled.value, costs)
            is_pooled = (pooled.value != model.tree.value).any(axis=1)
            pooled = replace(pooled, class_indices=np.where(is_pooled, best, pooled.class_indices))
        constrained = replace(model, trees=(pooled,))
        if model.settings.cutoff is not None:
            constrained = with_cutoff(constrained, model.settings.cutoff)
        if not model.settings.monotone:
            return constrained
        is_redundant = _find_redundant_splits(constrained)
        if not is_redundant.any():
            return constrained
        model = replace(model, trees=(_collapse_splits(model.tree, is_redundant),))


def pool_monotone_violations(model: Ensemble, previous: Tree | None = None) -> Tree:
    """Return `model.tree` with the leaves that violate `model.settings.monotone` pooled until none does.

    `previous` is the tree before a refresh. A locked rule that already violates a constraint there is an override, and
    the rules next to it are not pooled with it.
    """
    tree = model.tree
    if not (model.settings.monotone or model.settings.locked_rules):
        return tree
    is_locked = np.isin(tree.rule_numbers, model.settings.locked_rules)
    pairs = []
    for index, feature in zip(model.input_indices, model.inputs, strict=True):
        if direction := model.settings.monotone.get(feature.name):
            pairs += [pair if direction == "up" else pair[::-1] for pair in iter_adjacent_leaves(tree, index)]
    if pairs:
        output = require_event(model, "--monotone") if model.schema.classes else 0
        lower, upper = np.array(sorted(pairs)).T  # Of pairs that tie, the one nearest the root is pooled first.
        if previous is not None:
            is_violated = previous.value[lower, output] > previous.value[upper, output]
            is_override = is_violated & (is_locked[lower] | is_locked[upper])
            lower = lower[~is_override]
            upper = upper[~is_override]
        tree = replace(tree, value=_pool_leaves(tree, lower, upper, output, is_locked))
    if pairs or is_locked.any():
        assert tree.statistics is not None
        return with_node_averages(tree, tree.statistics.support)
    return tree


def _pool_leaves(tree: Tree, lower: Array, upper: Array, output: int, is_locked: Array) -> Array:
    """Return node values in which column `output` at leaf `lower[i]` is at most that at leaf `upper[i]`."""
    assert tree.statistics is not None
    weights = np.maximum(tree.statistics.support, 1e-9)
    values = tree.value.copy()
    pools = np.array(tree.rule_numbers)  # The leaves of one rule start in one pool.
    while (excess := values[lower, output] - values[upper, output]).max(initial=0) > 0:
        worst = excess.argmax()
        members = (pools == pools[lower[worst]]) | (pools == pools[upper[worst]])
        pools[members] = pools[lower[worst]]
        locked_values = np.unique(values[members & is_locked], axis=0)
        if len(locked_values) > 1:
            numbers = sorted({tree.rule_numbers[leaf] for leaf in np.flatnonzero(members & is_locked)})
            raise OptionError(
                f"The locked rules {format_names(numbers)} violate --monotone: their outputs are "
                f"{format_names(locked_values[:, output].tolist())}."
            )
        if len(locked_values):
            values[members] = locked_values[0]
        else:
            values[members] = np.average(values[members], axis=0, weights=weights[members])
    return values


def _find_redundant_splits(model: Ensemble) -> Array:
    """Return bool (n_nodes,): the splits whose leaves are all unlocked and have the same outputs."""
    tree = model.tree
    outputs = tree.value if tree.class_indices is None else np.column_stack([tree.value, tree.class_indices])
    is_uniform = tree.is_leaf & ~np.isin(tree.rule_numbers, model.settings.locked_rules)
    first_leaf = np.arange(tree.n_nodes)
    for node in reversed(np.flatnonzero(~tree.is_leaf).tolist()):
        children = list(tree.get_children(node))
        first_leaf[node] = first_leaf[children[0]]
        has_equal_outputs = (outputs[first_leaf[children]] == outputs[first_leaf[node]]).all()
        is_uniform[node] = is_uniform[children].all() and has_equal_outputs
    return is_uniform & ~tree.is_leaf


def _collapse_splits(tree: Tree, is_collapsed: Array) -> Tree:
    """Return `tree` with the splits in `is_collapsed` as leaves. Each takes the rule number of its first leaf."""
    if tree.explicit_rule_numbers is not None:
        numbers = tree.explicit_rule_numbers.copy()
        for node in reversed(np.flatnonzero(is_collapsed).tolist()):
            numbers[node] = numbers[tree.first_child[node]]
        tree = replace(tree, explicit_rule_numbers=numbers)
    return tree.prune_at(is_collapsed)


def check_monotone(model: Ensemble) -> None:
    """Raise if the finished `model` violates a constraint. The guarantee rests on this check, not on training."""
    if names := find_violated_constraints(model):
        raise TreegenError(f"The model could not be made monotone in {format_names(names)}.")
