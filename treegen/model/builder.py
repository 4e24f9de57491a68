"""Construction of a tree's flat arrays from its nodes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treegen.model.schema import Schema
from treegen.model.structure import LEAF, Array, TreeStructure

# The ascending category codes that a split lists, and the branch of each. Both are int (n_categories,).
SplitCategories = tuple[Array | Sequence[int], Array | Sequence[int]]


class TreeBuilder:
    """Collects nodes in breadth-first order: the children of each split follow those of the previous split."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._nodes: list[tuple[int, int, int, int]] = []
        self._thresholds: list[float] = []
        self._categories: dict[int, SplitCategories] = {}

    def add_leaf(self) -> None:
        self._nodes.append((LEAF, 0, 0, 0))
        self._thresholds.append(math.nan)

    def add_split(
        self,
        feature: int,
        threshold: float = math.nan,
        *,
        missing_branch: int,
        unseen_branch: int = 0,
        n_children: int = 2,
        branch_by_code: Mapping[int, int] | None = None,
    ) -> None:
        if branch_by_code:
            codes = sorted(branch_by_code)
            self._categories[len(self._nodes)] = codes, [branch_by_code[code] for code in codes]
        self._nodes.append((feature, n_children, missing_branch, unseen_branch))
        self._thresholds.append(threshold)

    def build_structure(self) -> TreeStructure:
        feature, n_children, missing_branch, unseen_branch = np.array(self._nodes, np.int64).T.copy()
        threshold = np.array(self._thresholds, np.float64)
        categories = pack_categories(len(self._nodes), self._categories)
        return TreeStructure(self._schema, feature, threshold, n_children, missing_branch, unseen_branch, **categories)


def pack_categories(n_nodes: int, categories_by_node: Mapping[int, SplitCategories]) -> dict[str, Any]:
    """Return the three category fields of a `TreeStructure`, as keyword arguments."""
    n_categories = np.zeros(n_nodes, np.int64)
    codes = [np.zeros(0, np.int64)]
    branches = [np.zeros(0, np.int64)]
    for node, (node_codes, node_branches) in sorted(categories_by_node.items()):
        n_categories[node] = len(node_codes)
        codes.append(np.asarray(node_codes, np.int64))
        branches.append(np.asarray(node_branches, np.int64))
    return {
        "n_categories": n_categories,
        "category_codes": np.concatenate(codes),
        "category_branches": np.concatenate(branches),
    }


def unpack_categories(tree: TreeStructure) -> dict[int, SplitCategories]:
    """Return the categories of each split that lists any. This is the inverse of `pack_categories`."""
    categories: dict[int, SplitCategories] = {}
    for node in np.flatnonzero(tree.n_categories).tolist():
        span = slice(tree.category_offsets[node], tree.category_offsets[node] + tree.n_categories[node])
        categories[node] = tree.category_codes[span], tree.category_branches[span]
    return categories
