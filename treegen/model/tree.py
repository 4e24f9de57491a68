"""One tree of a model: its structure, node values and training statistics."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treegen.model.counts import WEIGHT
from treegen.model.formulas import Formula, build_region_formula
from treegen.model.rule import Rule
from treegen.model.schema import Label
from treegen.model.scorecard_rule import ScorecardRule
from treegen.model.slope import Slope
from treegen.model.structure import Array, TreeStructure
from treegen.model.traversal import TreeTraversal


@dataclass(frozen=True, eq=False)
class NodeStatistics:
    """Training statistics for each node. They do not affect predictions."""

    support: Array  # (n_nodes,): the weighted number of training rows.
    counts: Array | None = None  # (n_nodes, n_classes or 3), as in model/counts.py. Boosting libraries omit it.
    gain: Array | None = None  # (n_nodes,): the gain of each split, if `counts` does not determine it.
    competitors: Array | None = None  # int (n_nodes, MAX_COMPETITORS): each split's runner-up features, or -1.
    competitor_scores: Array | None = None  # Their scores, as fractions of the selected feature's score.

    @staticmethod
    def from_counts(counts: Array, *, is_regression: bool, **arrays: Array) -> NodeStatistics:
        return NodeStatistics(counts[:, WEIGHT] if is_regression else counts.sum(axis=1), counts, **arrays)

    def take(self, nodes: Array) -> NodeStatistics:
        arrays: dict[str, Any] = {name: None if array is None else array[nodes] for name, array in vars(self).items()}
        return NodeStatistics(**arrays)


@dataclass(frozen=True, eq=False)
class Tree(TreeStructure):
    # float64 (n_nodes, n_values). A leaf's row is added to the scores from `first_score` on. In a standalone tree it
    # holds the probabilities or the predicted number. A split's row is an average, used only for explanations.
    value: Array
    first_score: int = 0
    class_indices: Array | None = None  # int (n_nodes,), for a standalone classifier. Not always the argmax of `value`.
    explicit_rule_numbers: Array | None = None  # int (n_nodes,). None means preorder. A leaf with 0 is not a rule.
    statistics: NodeStatistics | None = None
    # Whether values absent from training take the branch with the most rows, which one footnote can then state.
    follows_majority: bool = False
    slope: Slope | None = None  # In a scorecard: the rule's leaves hold its points times the steps of this slope.

    @cached_property
    def traversal(self) -> TreeTraversal:
        return TreeTraversal(self)

    @cached_property
    def rule_numbers(self) -> list[int]:
        """Each node's rule number; 0 for a split."""
        if self.explicit_rule_numbers is not None:
            return self.explicit_rule_numbers.tolist()
        numbers = [0] * self.n_nodes
        for number, leaf in enumerate(self.traversal.leaves, 1):
            numbers[leaf] = number
        return numbers

    @cached_property
    def rule_leaves(self) -> list[int]:
        """One leaf per rule, by ascending rule number. A policy rule may have several, all with the same outputs."""
        leaf_by_number = {number: node for node, number in enumerate(self.rule_numbers) if number}
        return [leaf_by_number[number] for number in sorted(leaf_by_number)]

    @property
    def rules(self) -> list[Rule]:
        return [Rule(self.rule_numbers[leaf], self, leaf) for leaf in self.rule_leaves]

    @cached_property
    def rule(self) -> ScorecardRule:
        """The only rule of a scorecard's tree."""
        leaves = [leaf for leaf in self.traversal.leaves if self.rule_numbers[leaf]]
        return ScorecardRule(self.rule_numbers[leaves[0]], self, leaves)

    def compute_formula(self, node: int) -> Formula:
        """Return the conditions of the rule at `node`, including those of the splits or groups above it."""
        return build_region_formula(self.traversal.compute_region(node))

    def sum_by_rule(self, values: Array) -> Array:
        """Return the per-node `values`, with each leaf's replaced by the total for its rule."""
        numbers, rule_indices = np.unique(self.rule_numbers, return_inverse=True)
        totals = np.bincount(rule_indices, values, len(numbers))[rule_indices]
        return np.where(np.array(self.rule_numbers) > 0, totals, values)

    @cached_property
    def predictions(self) -> list[Label]:
        """The label or number that each node of a standalone tree predicts."""
        if self.class_indices is None:
            return self.value[:, 0].tolist()
        return [self.schema.classes[index] for index in self.class_indices.tolist()]

    @property
    def counts(self) -> Array | None:
        return self.statistics.counts if self.statistics else None

    def _take_node_fields(self, nodes: Array, is_split: Array) -> dict[str, Any]:
        numbers = self.explicit_rule_numbers
        return {
            "value": self.value[nodes],
            "class_indices": None if self.class_indices is None else self.class_indices[nodes],
            "explicit_rule_numbers": None if numbers is None else np.where(is_split, 0, numbers[nodes]),
            "statistics": self.statistics.take(nodes) if self.statistics else None,
        }


class InitialTree(NamedTuple):
    """A tree of rules that training preserves and extends."""

    tree: Tree
    open_leaves: list[int]  # The leaves that training may split. Their rule numbers and outputs are placeholders.
    next_rule_number: int
    reason_texts: dict[int, str]
