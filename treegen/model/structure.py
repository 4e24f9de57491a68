"""The splits of a decision tree as flat arrays, without leaf values."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treegen.model.schema import Feature, Schema

Array = NDArray[Any]

LEAF = -1


@dataclass(frozen=True, eq=False)
class TreeStructure:
    """Nodes are numbered breadth-first, so siblings are adjacent. Arrays are int64 (n_nodes,) unless noted.

    A numeric or time split has two branches: values up to `threshold` take 0, and the rest take 1. An infinite
    threshold therefore tests only whether the value is missing. A categorical split lists a branch per category.
    """

    schema: Schema
    feature: Array  # Index into the schema's features, or LEAF.
    threshold: Array  # float64. NaN for leaves and categorical splits.
    n_children: Array
    missing_branch: Array
    unseen_branch: Array  # The branch for categories that the split does not list.
    n_categories: Array  # The number of categories that the split lists.
    category_codes: Array  # (n_categories.sum(),): the concatenated lists of all splits, each in ascending order.
    category_branches: Array  # (n_categories.sum(),): the branch for each entry of `category_codes`.

    @property
    def n_nodes(self) -> int:
        return len(self.feature)

    @property
    def is_leaf(self) -> Array:
        return self.feature == LEAF

    @property
    def n_leaves(self) -> int:
        return int(np.count_nonzero(self.is_leaf))

    @property
    def depth(self) -> int:
        return len(self.depth_slices) - 1

    @cached_property
    def first_child(self) -> Array:
        return compute_offsets(self.n_children) + 1

    @cached_property
    def category_offsets(self) -> Array:
        return compute_offsets(self.n_categories)

    @cached_property
    def parent(self) -> Array:
        return np.concatenate([[-1], np.repeat(np.arange(self.n_nodes), self.n_children)])

    @cached_property
    def depth_slices(self) -> list[slice]:
        """The nodes at each depth."""
        bounds = [0, 1]
        while bounds[-1] < self.n_nodes:
            last = bounds[-1] - 1
            bounds.append(int(self.first_child[last] + self.n_children[last]))
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    @cached_property
    def input_indices(self) -> list[int]:
        """The sorted indices of the features that any split uses."""
        return np.flatnonzero(np.bincount(self.feature - LEAF)[1:]).tolist()

    @property
    def inputs(self) -> list[Feature]:
        return [self.schema.features[index] for index in self.input_indices]

    def get_children(self, node: int) -> range:
        first = self.first_child.item(node)
        return range(first, first + self.n_children.item(node))

    def get_split_categories(self, node: int) -> dict[int, int]:
        """Return the branch of each category code that the split at `node` lists."""
        span = slice(self.category_offsets[node], self.category_offsets[node] + self.n_categories[node])
        return dict(zip(self.category_codes[span].tolist(), self.category_branches[span].tolist(), strict=True))

    def sum_subtrees(self, values: Array) -> Array:
        """Return, for each node, the sum of `values` (n_nodes, ...) over its subtree."""
        sums = np.array(values)
        for level in reversed(self.depth_slices[1:]):
            np.add.at(sums, self.parent[level], sums[level])
        return sums

    def prune_at(self, is_pruned: Array) -> Self:
        """Return this tree with the nodes in the mask `is_pruned` turned into leaves."""
        return self.extract_subtree(0, self.first_child, np.where(is_pruned, 0, self.n_children))

    def extract_subtree(self, root: int, first_child: Array, n_children: Array, node_map: Array | None = None) -> Self:
        """Return the tree that `first_child` and `n_children` span from `root`; `node_map[i]` replaces node i."""
        levels = []
        level = np.array([root])
        while len(level):
            levels.append(level if node_map is None else node_map[level])
            level = expand_ranges(first_child[levels[-1]], n_children[levels[-1]])
        nodes = np.concatenate(levels)
        is_split = n_children[nodes] > 0
        n_categories = np.where(is_split, self.n_categories[nodes], 0)
        category_indices = expand_ranges(self.category_offsets[nodes], n_categories)
        return replace(
            self,
            feature=np.where(is_split, self.feature[nodes], LEAF),
            threshold=np.where(is_split, self.threshold[nodes], np.nan),
            n_children=n_children[nodes],
            missing_branch=np.where(is_split, self.missing_branch[nodes], 0),
            unseen_branch=np.where(is_split, self.unseen_branch[nodes], 0),
            n_categories=n_categories,
            category_codes=self.category_codes[category_indices],
            category_branches=self.category_branches[category_indices],
            **self._take_node_fields(nodes, is_split),
        )

    def _take_node_fields(self, nodes: Array, is_split: Array) -> dict[str, Any]:
        """Return the fields that a subclass adds, indexed by `nodes`."""
        return {}

    def get_structure_fields(self) -> dict[str, Any]:
        """Return only the `TreeStructure` fields, as keyword arguments for constructing a subclass."""
        return {name: getattr(self, name) for name in TreeStructure.__dataclass_fields__}


def compute_offsets(lengths: Array) -> Array:
    """Return the start of each segment when segments of `lengths` are concatenated."""
    return lengths.cumsum() - lengths


def expand_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `range(start, start + length)` for each of `starts` and `lengths`."""
    shifts = (starts - compute_offsets(lengths)).repeat(lengths)
    return shifts + np.arange(len(shifts))
