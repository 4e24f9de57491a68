"""Trees as a node table, for code that traverses data instead of running an `if` for each split.

A large model compiles far faster this way, and traversal is branchless, so it can be batched over trees or rows:

    node = next[node] + (values[slot[node]] > number[node] or members has the bit first_bit[node] + codes[slot[node]])

`values` and `codes` hold the row's inputs, with one slot for each (input, encoding) pair. A leaf points to itself.
"""

import math
from collections import deque
from typing import Any, Literal, NamedTuple

import numpy as np

from treegen.codegen.outputs import has_vector_leaves
from treegen.model import values
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Feature
from treegen.model.structure import LEAF
from treegen.model.tree import Tree

# value     the number; a missing one is NaN, and so takes the first branch
# high      the number; a missing one is infinity, and so takes the second branch
# missing   1 if the number is missing, else 0
# code      0 for an unseen category, 1 for a missing one, else 2 + its index in `list_known_values`
SlotEncoding = Literal["value", "high", "missing", "code"]
_FIRST_KNOWN_CODE = 2


class TableNode(NamedTuple):  # Templates read these fields, and those of `NodeTable`, by name.
    number: float  # A split's threshold. At a leaf, its value, or its index in `amounts` or in the tree's rules.
    slot: int
    next: int
    first_bit: int = 0


class TableRoot(NamedTuple):
    node: int
    depth: int
    score: int  # The score that the tree adds to, if its leaves are scalar.


def list_known_values(feature: Feature) -> list[Any]:
    """Return every category and alias of `feature`, sorted for binary search."""
    return sorted(feature.category_codes)


class NodeTable:
    def __init__(self, model: Ensemble, *, is_sum: bool) -> None:
        self._model = model
        self._is_sum = is_sum
        self.nodes: list[TableNode] = []
        self.slots: dict[tuple[int, SlotEncoding], int] = {}  # Slot 0 is for leaves: it holds NaN, and the code 0.
        self.members = bytearray(1)  # Bitsets of codes, lowest bit first. Numeric splits share the zero first byte.
        self.amounts: list[list[float]] = []  # Empty unless some leaf adds to several scores.
        self._bitset_offsets: dict[bytes, int] = {}
        self._known_codes: dict[int, list[int]] = {}
        self._has_vector_leaves = has_vector_leaves(model)
        self.roots = [self._add_tree(tree) for tree in model.trees]

    def _add_tree(self, tree: Tree) -> TableRoot:
        features = tree.feature.tolist()
        thresholds = tree.threshold.tolist()
        missing_branches = tree.missing_branch.tolist()
        first_child = tree.first_child.tolist()
        n_children = tree.n_children.tolist()
        leaf_numbers = self._encode_leaves(tree)
        root = len(self.nodes)
        depth = 0
        # A multiway split becomes a chain of binary nodes, each of which separates the last remaining branch.
        queue = deque([(0, n_children[0], 0)])
        while queue:
            node, n_branches, depth = queue.popleft()
            table_index = len(self.nodes)
            feature_index = features[node]
            if feature_index == LEAF:
                self.nodes.append(TableNode(leaf_numbers[node], 0, table_index))
                continue
            feature = self._model.schema.features[feature_index]
            next_index = table_index + len(queue) + 1
            last_child = first_child[node] + n_branches - 1
            if feature.is_categorical:
                first_bit = self._add_category_bitset(tree, node, n_branches - 1)
                self.nodes.append(TableNode(0.0, self._allocate_slot(feature_index, "code"), next_index, first_bit))
            else:
                encoding, threshold = _encode_threshold(feature, thresholds[node], missing_branches[node])
                self.nodes.append(TableNode(threshold, self._allocate_slot(feature_index, encoding), next_index))
            if n_branches > 2:
                queue.append((node, n_branches - 1, depth + 1))
            else:
                queue.append((last_child - 1, n_children[last_child - 1], depth + 1))
            queue.append((last_child, n_children[last_child], depth + 1))
        return TableRoot(root, depth, tree.first_score)

    def _encode_leaves(self, tree: Tree) -> list[float]:
        numbers = np.zeros(tree.n_nodes)
        if not self._is_sum:
            numbers[:] = np.searchsorted([rule.number for rule in tree.rules], tree.rule_numbers)
        elif self._has_vector_leaves:
            numbers[tree.is_leaf] = len(self.amounts) + np.arange(tree.n_leaves)
            amounts = np.zeros((tree.n_leaves, self._model.n_scores))
            amounts[:, tree.first_score : tree.first_score + tree.value.shape[1]] = tree.value[tree.is_leaf]
            self.amounts += amounts.tolist()
        else:
            numbers = tree.value[:, 0]
        return numbers.tolist()

    def _allocate_slot(self, feature_index: int, encoding: SlotEncoding) -> int:
        return self.slots.setdefault((feature_index, encoding), len(self.slots) + 1)

    def _add_category_bitset(self, tree: Tree, node: int, branch: int) -> int:
        """Return the bit offset in `members` of the set of codes that take `branch` at `node`."""
        feature_index = int(tree.feature[node])
        feature = self._model.schema.features[feature_index]
        if feature_index not in self._known_codes:
            self._known_codes[feature_index] = [feature.category_codes[value] for value in list_known_values(feature)]
        branches = np.full(len(feature.categories), tree.unseen_branch[node])
        split_categories = tree.get_split_categories(node)
        branches[list(split_categories)] = list(split_categories.values())
        branch_by_code = np.empty(_FIRST_KNOWN_CODE + len(feature.category_codes), int)
        branch_by_code[:_FIRST_KNOWN_CODE] = tree.unseen_branch[node], tree.missing_branch[node]
        branch_by_code[_FIRST_KNOWN_CODE:] = branches[self._known_codes[feature_index]]
        bits = np.packbits(branch_by_code == branch, bitorder="little").tobytes()
        if bits not in self._bitset_offsets:
            self._bitset_offsets[bits] = 8 * len(self.members)
            self.members += bits
        return self._bitset_offsets[bits]


def _encode_threshold(feature: Feature, threshold: float, missing_branch: int) -> tuple[SlotEncoding, float]:
    """Return the slot encoding, and the number that the slot must exceed for a row to take the second branch."""
    if threshold == math.inf:  # No value exceeds it.
        return "missing", (0.0 if missing_branch else 1.0)
    if feature.value_type == "month":  # Generated code encodes March 2024 as 202403.
        threshold = float(values.format_month(threshold + 1).replace("-", "")) - 1
    return ("high" if missing_branch else "value"), threshold
