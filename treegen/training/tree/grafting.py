"""Growing subtrees under the open leaves of a starting policy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from treegen.data.dataset import Dataset
from treegen.data.outliers import compute_clip_bounds
from treegen.errors import OptionError
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import ModelMetadata
from treegen.model.structure import compute_offsets
from treegen.model.tree import InitialTree, Tree
from treegen.options import TrainOptions
from treegen.training.presets import PRESETS, build_settings
from treegen.training.tree.grown_tree import TreeFit
from treegen.utils.logging import collect_warnings


def grow_open_leaves(
    start: InitialTree, data: Dataset, options: TrainOptions, fit: Callable[[Dataset, TrainOptions], TreeFit]
) -> Ensemble:
    """Return the locked rules of `start` with a subtree under each open leaf. The caller refits its node values."""
    data = replace(data, schema=start.tree.schema)
    if not start.open_leaves:
        raise OptionError("The policy covers every case, leaving nothing to learn. Remove a rule, or use 'otherwise'.")
    leaves = find_leaf_indices(start.tree, data.columns, data.n_rows)
    n_open_rows = int(np.isin(leaves, start.open_leaves).sum())
    remaining_leaves = (options.max_leaves or 0) - start.tree.n_leaves
    if options.max_leaves and remaining_leaves < 0:
        raise OptionError(f"The policy has {start.tree.n_leaves} leaves, more than --max-leaves {options.max_leaves}.")

    subtrees = []
    for leaf in start.open_leaves:
        rows = np.flatnonzero(leaves == leaf)
        limits = dict[str, Any]()
        if options.max_leaves:
            limits["max_leaves"] = 1 + remaining_leaves * len(rows) // max(n_open_rows, 1)
        if options.max_depth is not None:
            limits["max_depth"] = max(options.max_depth - len(start.tree.traversal.find_path(leaf)), 0)
        if isinstance(options.min_leaf, str):  # A percentage refers to the whole dataset.
            limits["min_leaf"] = max(1, round(float(options.min_leaf[:-1]) / 100 * data.weights.sum()))
        if not len(rows):  # A leaf with no training rows predicts the overall average.
            rows = np.arange(data.n_rows)
            limits["max_depth"] = 0
        with collect_warnings(propagate=False):
            subtrees.append(fit(data.take(rows), replace(options, **limits)))

    tree = _attach_subtrees(start, [subtree.tree.to_tree() for subtree in subtrees])
    assert tree.explicit_rule_numbers is not None
    numbers = tree.explicit_rule_numbers.copy()
    locked_rules = tuple(np.unique(numbers[numbers > 0]).tolist())
    learned_leaves = [leaf for leaf in tree.traversal.leaves if not numbers[leaf]]
    numbers[learned_leaves] = start.next_rule_number + np.arange(len(learned_leaves))

    method = f"{PRESETS[options.algorithm].name}, grown below the rules of a policy"
    model = Ensemble.from_tree(replace(tree, explicit_rule_numbers=numbers), ModelMetadata(method=method))
    model = replace(model, settings=build_settings(options, model.schema))
    bounds = compute_clip_bounds(data.y) if model.settings.clip_outliers else None
    return model.with_settings(
        locked_rules=locked_rules,
        reason_texts=start.reason_texts,
        smoothing=max(subtree.smoothing for subtree in subtrees),
        clip_bounds=bounds,
    )


def _attach_subtrees(start: InitialTree, subtrees: list[Tree]) -> Tree:
    """Concatenate the nodes of all the trees, and replace each open leaf with the root of its subtree."""
    trees = [start.tree, *subtrees]
    roots = compute_offsets(np.array([tree.n_nodes for tree in trees]))
    names = [name for name in start.tree.get_structure_fields() if name != "schema"] + ["value"]
    if start.tree.class_indices is not None:
        names.append("class_indices")
    arrays: dict[str, Any] = {name: np.concatenate([getattr(tree, name) for tree in trees]) for name in names}
    numbers = np.zeros(len(arrays["feature"]), np.int64)
    replacement = np.arange(len(arrays["feature"]))
    numbers[: start.tree.n_nodes] = start.tree.rule_numbers
    replacement[start.open_leaves] = roots[1:]
    first_child = np.concatenate([tree.first_child + root for tree, root in zip(trees, roots, strict=True)])
    forest = Tree(start.tree.schema, **arrays, explicit_rule_numbers=numbers)
    return forest.extract_subtree(0, first_child, forest.n_children, replacement)
