"""Traversal of a tree in the one branch order that all outputs use, with the condition of each branch."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from treegen.model import conditions
from treegen.model.conditions import CategorySet, Condition, Interval, Region, is_empty, restrict_region
from treegen.model.schema import Feature
from treegen.model.structure import LEAF, TreeStructure
from treegen.utils.gc import pause_gc


class TreeTraversal:
    """Python lists indexed by node, for traversal without NumPy."""

    @pause_gc()
    def __init__(self, tree: TreeStructure) -> None:
        self.schema = tree.schema
        self.feature: list[int] = tree.feature.tolist()
        self.parent: list[int] = tree.parent.tolist()
        self.condition: list[Condition] = [Interval()] * tree.n_nodes  # The condition on the edge from the parent.
        self.children: list[list[int]] = [[] for _ in self.feature]
        self._nesting_depth = [0] * tree.n_nodes  # The block nesting depth of the subtree's generated code.
        for node in reversed(range(tree.n_nodes)):
            if self.feature[node] != LEAF:
                self._order_children(node, tree.get_children(node), conditions.build_branch_conditions(tree, node))

    def _order_children(self, node: int, children: range, branch_conditions: list[Condition]) -> None:
        """Put the deepest branch last. Generated code nests all others, so nesting stays within log2(n_leaves).

        On ties, the branch for unseen and missing values is last, so that those need no explicit condition.
        """
        self.condition[children.start : children.stop] = branch_conditions

        def get_sort_key(child: int) -> tuple[int, bool, bool]:
            condition = self.condition[child]
            is_negated = isinstance(condition, CategorySet) and condition.negated
            return self._nesting_depth[child], is_negated, condition.missing

        order = self.children[node] = sorted(children, key=get_sort_key)
        self._nesting_depth[node] = max(self._nesting_depth[order[-1]], self._nesting_depth[order[-2]] + 1)

    def get_parent_feature(self, node: int) -> Feature:
        return self.schema.features[self.feature[self.parent[node]]]

    def iter_preorder(self) -> Iterator[tuple[int, int]]:
        """Yield each node with its depth."""
        stack = [(0, 0)]
        while stack:
            node, depth = stack.pop()
            yield node, depth
            stack += [(child, depth + 1) for child in reversed(self.children[node])]

    def iter_regions(
        self, root: int = 0, within: Region | None = None, *, reachable_only: bool = False
    ) -> Iterator[tuple[int, Region]]:
        """Yield each node under `root` in preorder, with the region of rows that reach it."""
        stack = [(root, within or {})]
        while stack:
            node, region = stack.pop()
            yield node, region
            feature = self.feature[node]
            for child in reversed(self.children[node]):
                child_region = restrict_region(region, feature, self.condition[child])
                if not (reachable_only and is_empty(child_region[feature])):
                    stack.append((child, child_region))

    def find_path(self, node: int) -> list[int]:
        """Return the nodes from the root (excluded) down to `node`."""
        path = []
        while node:
            path.append(node)
            node = self.parent[node]
        return path[::-1]

    def compute_region(self, node: int, within: Region | None = None) -> Region:
        region = dict(within or {})
        for child in self.find_path(node):
            region = restrict_region(region, self.feature[self.parent[child]], self.condition[child])
        return region

    @cached_property
    def leaves(self) -> list[int]:
        return [node for node, _ in self.iter_preorder() if not self.children[node]]

    def find_leaf(self, encoded: Mapping[int, float]) -> int:
        """Return the leaf that one record reaches. `encoded` holds its inputs by feature index."""
        node = 0
        children = self.children
        condition = self.condition
        while children[node]:
            value = encoded[self.feature[node]]
            for child in children[node]:
                if condition[child].contains(value):
                    node = child
                    break
        return node
