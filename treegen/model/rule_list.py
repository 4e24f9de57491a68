"""An ordered list of rules, in which the first rule that matches a row decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from treegen.model.builder import pack_categories
from treegen.model.formulas import (
    ALWAYS,
    SCORE_INDEX,
    CompoundFormula,
    Formula,
    evaluate_formula,
    iter_atoms,
    list_conjuncts,
)
from treegen.model.schema import Schema
from treegen.model.structure import LEAF, Array
from treegen.model.traversal import TreeTraversal
from treegen.model.tree import Tree

_GROUP = 2**31 - 1  # The `feature` of a node with children. It is no valid index, since a group has no split.


@dataclass(frozen=True, eq=False)
class RuleList(Tree):
    """A tree whose edges hold formulas instead of splits, so that its size is that of the rules as written.

    The root's children are the top-level rules in order, and a group of nested rules is a node with children. A row
    goes to the first child whose formula it satisfies, or else to the last. Values and statistics are as in any tree.
    """

    formulas: tuple[Formula, ...] = ()  # One for each node. The root's is ALWAYS.
    # In a decision policy: the statistics of the inner model's target at each node, as in model/counts.py.
    target_counts: Array | None = None

    @cached_property
    def traversal(self) -> RuleTraversal:
        return RuleTraversal(self)

    @cached_property
    def subject_indices(self) -> list[int]:
        """The sorted indices of the features that any rule tests, with SCORE_INDEX last if one tests the score."""
        return sorted({atom.feature_index for formula in self.formulas for atom in iter_atoms(formula)})

    @cached_property
    def input_indices(self) -> list[int]:
        return [index for index in self.subject_indices if index != SCORE_INDEX]

    @property
    def depth(self) -> int:
        """The largest number of conditions in a rule."""
        return max(len(list(iter_atoms(self.compute_formula(leaf)))) for leaf in self.traversal.leaves)

    def compute_formula(self, node: int) -> Formula:
        path = self.traversal.find_path(node)
        conjuncts = tuple(conjunct for item in path for conjunct in list_conjuncts(self.formulas[item]))
        return conjuncts[0] if len(conjuncts) == 1 else CompoundFormula(True, conjuncts)


class RuleTraversal(TreeTraversal):
    """The traversal of a rule list in written order. It has no `condition` or `feature`, and so no regions."""

    def __init__(self, rules: RuleList) -> None:
        self.schema = rules.schema
        self.parent = rules.parent.tolist()
        self.children = [list(rules.get_children(node)) for node in range(rules.n_nodes)]
        self._formulas = rules.formulas

    def find_leaf(self, encoded: Mapping[int, float]) -> int:
        node = 0
        while siblings := self.children[node]:
            for node in siblings:
                if evaluate_formula(self._formulas[node], encoded):
                    break
        return node

    def list_earlier_nodes(self, node: int) -> list[int]:
        """Return the rules and groups that a row must fail to reach `node`, in written order."""
        return [other for item in self.find_path(node) for other in range(self.children[self.parent[item]][0], item)]


def build_rule_list(
    schema: Schema,
    formulas: Sequence[Formula],
    n_children: Sequence[int],
    value: Array,
    class_indices: Array | None,
    rule_numbers: Sequence[int] | Array,
) -> RuleList:
    """Build a list from sequences with one entry per node, in breadth-first order. `value` is (n_nodes, n_values)."""
    n_nodes = len(formulas)
    child_counts = np.array(n_children, np.int64)
    return RuleList(
        schema,
        feature=np.where(child_counts > 0, _GROUP, LEAF),
        threshold=np.full(n_nodes, np.nan),
        n_children=child_counts,
        missing_branch=np.zeros(n_nodes, np.int64),
        unseen_branch=np.zeros(n_nodes, np.int64),
        **pack_categories(n_nodes, {}),
        value=value,
        class_indices=class_indices,
        explicit_rule_numbers=np.array(rule_numbers, np.int64),
        formulas=tuple(formulas),
    )


def build_flat_rule_list(schema: Schema, formulas: Sequence[Formula]) -> RuleList:
    """Build a list with no groups, in which rule n is node n. All its values are zero."""
    n_nodes = len(formulas) + 1
    value = np.zeros((n_nodes, len(schema.classes) or 1))
    class_indices = np.zeros(n_nodes, np.int64) if schema.classes else None
    n_children = [len(formulas)] + [0] * len(formulas)
    return build_rule_list(schema, [ALWAYS, *formulas], n_children, value, class_indices, np.arange(n_nodes))
