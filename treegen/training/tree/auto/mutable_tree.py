"""A binary tree of linked nodes, which local search can rearrange cheaply."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.inference.tree_kernel import pack_nodes, select_branch
from treegen.jit.decorators import jit_kernel
from treegen.model.builder import pack_categories
from treegen.model.counts import MAX_COMPETITORS, aggregate_targets
from treegen.model.structure import LEAF, Array
from treegen.model.thresholds import choose_thresholds
from treegen.training.config import TrainingConfig
from treegen.training.tree.grown_tree import GrownTree


class SplitReference(NamedTuple):
    tree: GrownTree  # The tree in which the split was grown.
    node: int

    @property
    def feature(self) -> int:
        return int(self.tree.feature[self.node])

    def compute_right_mask(self, data: Dataset, rows: Array) -> Array:
        tree = self.tree
        is_right = np.empty(len(rows), bool)
        values = data.columns[self.feature][rows]
        _fill_right_mask(pack_nodes(tree), self.node, tree.category_codes, tree.category_branches, values, is_right)
        return is_right

    def partition_rows(self, data: Dataset, rows: Array) -> tuple[Array, Array]:
        is_right = self.compute_right_mask(data, rows)
        return rows[~is_right], rows[is_right]


@jit_kernel
def _fill_right_mask(nodes: Array, node: int, codes: Array, branches: Array, values: Array, is_right: Array) -> None:
    for i in range(len(values)):
        is_right[i] = select_branch(nodes[node], values[i], codes, branches) == 1


@dataclass(eq=False)
class MutableNode:
    split: SplitReference | None = None
    children: tuple[MutableNode, ...] = ()
    loss: float = 0.0  # As a leaf.
    split_penalty: float = 0.0  # See `TrainingConfig.compute_split_penalty`.
    cost: float = 0.0  # Of the subtree: the leaves' loss, alpha per leaf, and the split penalties.

    @property
    def n_categories(self) -> int:
        return self.split.tree.n_categories[self.split.node] if self.split else 0

    def convert_to_leaf(self) -> None:
        self.copy_split_from(MutableNode())

    def copy_split_from(self, other: MutableNode) -> None:
        self.split = other.split
        self.children = other.children

    def list_nodes(self) -> list[MutableNode]:
        """Return the nodes of this subtree in breadth-first order."""
        nodes = [self]
        for node in nodes:
            nodes += node.children
        return nodes


def build_mutable_tree(tree: GrownTree) -> MutableNode:
    nodes = [MutableNode() for _ in range(tree.n_nodes)]
    for index in np.flatnonzero(tree.feature != LEAF).tolist():
        nodes[index].split = SplitReference(tree, index)
        nodes[index].children = tuple(nodes[child] for child in tree.get_children(index))
    return nodes[0]


def route_subtree_rows(root: MutableNode, data: Dataset, rows: Array) -> tuple[list[MutableNode], list[Array]]:
    """Return the nodes under `root` in breadth-first order, and the subset of `rows` that reaches each."""
    nodes = [root]
    rows_by_node = [rows]
    for node, node_rows in zip(nodes, rows_by_node, strict=False):
        if node.split:
            nodes += node.children
            rows_by_node += node.split.partition_rows(data, node_rows)
    return nodes, rows_by_node


def aggregate_node_rows(data: Dataset, rows_by_node: list[Array]) -> Array:
    group = np.arange(len(rows_by_node)).repeat([len(rows) for rows in rows_by_node])
    rows = np.concatenate(rows_by_node)
    weight = None if data.weight is None else data.weight[rows]
    return aggregate_targets(group, len(rows_by_node), data.y[rows], weight, len(data.schema.classes))


def finalize_tree(config: TrainingConfig, root: MutableNode, data: Dataset) -> tuple[GrownTree, list[Array]]:
    """Return `root` as a `GrownTree`, and each node's rows. Split parameters are recomputed as the grower would."""
    weights = data.weights
    min_leaf = max(config.settings.min_leaf - 1e-6, 1e-300)
    nodes = [root]
    rows_by_node = [np.arange(data.n_rows)]
    splits = {}
    for index, (node, rows) in enumerate(zip(nodes, rows_by_node, strict=False)):
        while node.split:
            is_right = node.split.compute_right_mask(data, rows)
            n_samples = np.bincount(is_right, weights[rows], 2)
            if n_samples.min() >= min_leaf and n_samples.sum() >= config.settings.min_split:
                values = data.columns[node.split.feature][rows]
                if np.isnan(values[~is_right]).all():  # "Is missing" has the missing values on the right.
                    node.children = node.children[::-1]
                    is_right = ~is_right
                    n_samples = n_samples[::-1]
                is_category = config.is_category[node.split.feature]
                splits[index] = _compute_split_parameters(node.split.feature, is_category, values, is_right, n_samples)
                nodes += node.children
                rows_by_node += [rows[~is_right], rows[is_right]]
                break
            # Only a split found on synthetic rows can violate the size limits.
            node.copy_split_from(node.children[n_samples.argmax()])

    by_node = [splits.get(index, _NO_SPLIT) for index in range(len(nodes))]
    feature, low, high, missing, unseen = (np.array(values) for values in list(zip(*by_node, strict=True))[:-1])
    counts = aggregate_node_rows(data, rows_by_node)
    categories = {node: tuple(split.split_categories) for node, split in splits.items()}
    totals = config.apply_class_weights(counts)
    tree = GrownTree(
        data.schema,
        feature=feature,
        threshold=choose_thresholds(data.schema, feature, low, high),
        n_children=np.where(feature == LEAF, 0, 2),
        missing_branch=missing,
        unseen_branch=unseen,
        **pack_categories(len(nodes), categories),
        totals=totals,
        counts=counts,
        prediction=config.compute_predictions(totals),
        competitors=np.full((len(nodes), MAX_COMPETITORS), -1),
        competitor_scores=np.zeros((len(nodes), MAX_COMPETITORS)),
    )
    return tree, rows_by_node


class _SplitParameters(NamedTuple):
    feature: int
    low: float
    high: float
    missing: int
    unseen: int
    split_categories: Array


_NO_SPLIT = _SplitParameters(LEAF, np.nan, np.nan, 0, 0, np.zeros((2, 0), np.int64))


def _compute_split_parameters(
    feature: int, is_category: bool, values: Array, right: Array, n_samples: Array
) -> _SplitParameters:
    known = values == values
    heaviest = int(n_samples[1] > n_samples[0] + 1e-6 and (known & right).any())
    missing = heaviest if known.all() else int(right[~known][0])
    if is_category:
        codes, first = np.unique(values[known], return_index=True)
        categories = np.array([codes, right[known][first]], np.int64)
        return _SplitParameters(feature, np.nan, np.nan, missing, heaviest, categories)
    high = values[known & right].min() if (known & right).any() else np.nan
    return _SplitParameters(feature, values[known & ~right].max(), high, missing, 0, _NO_SPLIT.split_categories)
