"""Merging of adjacent leaves with equal outputs, such as leaves with one label in code that returns only labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.model.conditions import intersect_conditions, is_empty
from treegen.model.structure import Array
from treegen.model.tree import Tree


class MergedTree(NamedTuple):
    tree: Tree  # Gives every row the same output as the original tree.
    leaf_groups: list[list[int]]  # For each node, the original leaves that it replaces. Empty for a split.


def merge_equal_leaves(tree: Tree, outputs: Sequence[object]) -> MergedTree:
    """Merge adjacent leaves whose entries in `outputs`, which has one per node, are equal."""
    traversal = tree.traversal
    n_children = tree.n_children.copy()
    substitutes = np.arange(tree.n_nodes)
    leaf_groups = [[] if children else [node] for node, children in enumerate(traversal.children)]
    for node in reversed(np.flatnonzero(n_children).tolist()):
        children = traversal.children[node]
        leaves = [child for child in children if leaf_groups[substitutes[child]]]
        if len(leaves) == len(children):
            groups = [leaf_groups[substitutes[child]] for child in children]
            if all(outputs[group[0]] == outputs[groups[0][0]] for group in groups):
                leaf_groups[node] = [leaf for group in groups for leaf in group]
                n_children[node] = 0
        elif len(children) == 2 and leaves:
            # The split is redundant if the sibling subtree would send this leaf's rows to a leaf with equal output.
            sibling = children[0] if leaves[0] == children[1] else children[1]
            group = leaf_groups[substitutes[leaves[0]]]
            neighbor = _find_unique_leaf(tree, leaves[0], sibling, leaf_groups, substitutes)
            if neighbor is not None and outputs[leaf_groups[neighbor][0]] == outputs[group[0]]:
                leaf_groups[neighbor] += group
                substitutes[node] = substitutes[sibling]
    if (n_children == tree.n_children).all() and (substitutes == np.arange(tree.n_nodes)).all():
        return MergedTree(tree, leaf_groups)

    # `value` temporarily holds each node's original index, to track it through `extract_subtree`.
    indexed = replace(tree, value=np.arange(tree.n_nodes)[:, None], explicit_rule_numbers=None)
    merged = indexed.extract_subtree(0, tree.first_child, n_children, substitutes)
    groups = [leaf_groups[node] for node in merged.value[:, 0].tolist()]
    first = np.array([group[0] if group else 0 for group in groups])
    class_indices = None if tree.class_indices is None else tree.class_indices[first]
    return MergedTree(replace(merged, value=tree.value[first], class_indices=class_indices, statistics=None), groups)


def _find_unique_leaf(tree: Tree, leaf: int, sibling: int, groups: list[list[int]], substitutes: Array) -> int | None:
    """Return the leaf under `sibling` that all the rows of `leaf` would reach, or None if there is no single one."""
    traversal = tree.traversal
    feature = traversal.feature[traversal.parent[leaf]]
    node = int(substitutes[sibling])
    while not groups[node]:
        if traversal.feature[node] != feature:
            return None
        reachable = [
            child
            for child in traversal.children[node]
            if not is_empty(intersect_conditions(traversal.condition[child], traversal.condition[leaf]))
        ]
        if len(reachable) != 1:
            return None
        node = int(substitutes[reachable[0]])
    return node
