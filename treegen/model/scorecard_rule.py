"""The rule that one tree of a scorecard holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from treegen.model.conditions import Condition, Interval, Region, build_true_condition
from treegen.model.counts import merge_counts
from treegen.model.formulas import (
    AtomicFormula,
    Formula,
    build_region_formula,
    combine_formulas,
    format_conjuncts,
    iter_atoms,
    list_conjuncts,
    negate_formula,
)
from treegen.model.structure import Array

if TYPE_CHECKING:
    from treegen.model.tree import Tree


@dataclass(frozen=True, eq=False)
class ScorecardRule:
    """Conditions and their points. A condition with alternatives makes the rule end at several leaves of `tree`."""

    number: int
    tree: Tree
    leaves: list[int]

    @property
    def value(self) -> Array:
        """float64 (n_scores,): the points, or with a slope those of one step."""
        leaf = max(self.leaves, key=self.multipliers.item)
        return self.tree.value[leaf] / self.multipliers[leaf]

    @property
    def slope_index(self) -> int | None:
        """The index of the feature that the slope is on."""
        slope = self.tree.slope
        names = [feature.name for feature in self.tree.schema.features] if slope else []
        return names.index(slope.feature_name) if slope else None

    @cached_property
    def multipliers(self) -> Array:
        """float64 (n_nodes,): how many times each leaf gives the points. It is 0 outside the rule."""
        multipliers = np.zeros(self.tree.n_nodes)
        slope = self.tree.slope
        multipliers[self.leaves] = slope.count_steps(self._compute_slope_highs()[self.leaves]) if slope else 1
        return multipliers

    def _compute_slope_highs(self) -> Array:
        """Return float64 (n_nodes,): the largest value of the slope's feature that reaches each node."""
        traversal = self.tree.traversal
        index = self.slope_index
        highs = [math.inf] * self.tree.n_nodes
        for node, (parent, condition) in enumerate(zip(traversal.parent, traversal.condition, strict=True)):
            if node:  # A parent comes before its children.
                highs[node] = highs[parent]
                if traversal.feature[parent] == index and isinstance(condition, Interval):
                    highs[node] = min(highs[node], condition.high)
        return np.array(highs)

    def list_slope_intervals(self) -> list[Interval]:
        """Return the values of the slope's feature at each of `leaves`."""
        index = self.slope_index
        assert index is not None
        intervals = (self.tree.traversal.compute_region(leaf).get(index) for leaf in self.leaves)
        return [interval if isinstance(interval, Interval) else Interval() for interval in intervals]

    def match_leaves(self, leaf_indices: Array) -> Array:
        """Return whether each of `leaf_indices`, which are leaves of `tree`, satisfies the rule."""
        return np.array(self.tree.rule_numbers, bool)[leaf_indices]

    @property
    def support(self) -> float | None:
        return float(self.tree.statistics.support[self.leaves].sum()) if self.tree.statistics else None

    def merge_counts(self, node_counts: Array) -> Array:
        """Return the counts of the rows that satisfy the rule. `node_counts` is as in model/counts.py."""
        if len(self.leaves) == 1:
            return node_counts[self.leaves[0]]
        is_regression = self.tree.schema.is_regression and node_counts.shape[1] > 1
        return merge_counts(node_counts[self.leaves], np.zeros(len(self.leaves), int), 1, is_regression=is_regression)[
            0
        ]

    @cached_property
    def formula(self) -> Formula:
        """The conditions. Those of a slope include that its feature is above the lower bound."""
        tree = self.tree
        if tree.slope:
            has_only_rule_leaves = (
                tree.sum_subtrees((tree.is_leaf & (np.array(tree.rule_numbers) == 0)).astype(float)) == 0
            )
            numbers = has_only_rule_leaves * self.number
            return replace(tree, slope=None, explicit_rule_numbers=numbers).prune_at(has_only_rule_leaves).rule.formula
        if len(self.leaves) == 1:
            return tree.compute_formula(self.leaves[0])
        schema = tree.schema
        regions = [tree.traversal.compute_region(leaf) for leaf in self.leaves]
        indices = dict.fromkeys(index for region in regions for index in region)
        alternatives = {
            index: {region.get(index, build_true_condition(schema.features[index])) for region in regions}
            for index in indices
        }
        if math.prod(map(len, alternatives.values())) == len(regions):  # Each feature's conditions are independent.
            unions = (self._join_alternatives(index, conditions) for index, conditions in alternatives.items())
            return combine_formulas(schema, unions, is_conjunction=True)
        others = [leaf for leaf in tree.traversal.leaves if not tree.rule_numbers[leaf]]
        if len(others) == 1:
            atoms = iter_atoms(negate_formula(tree.compute_formula(others[0])))
            return combine_formulas(schema, atoms, is_conjunction=False)
        return combine_formulas(schema, map(build_region_formula, regions), is_conjunction=False)

    def _join_alternatives(self, index: int, conditions: set[Condition]) -> Formula:
        ordered = sorted(conditions, key=lambda item: item if isinstance(item, Interval) else sorted(item.codes))
        atoms = (AtomicFormula(index, condition) for condition in ordered)
        return combine_formulas(self.tree.schema, atoms, is_conjunction=False)

    @cached_property
    def formulas_by_feature(self) -> dict[int, Formula]:
        """The condition on each feature index. It is empty if some condition joins several features with OR."""
        formulas = {}
        for conjunct in list_conjuncts(self.formula):
            index, *others = {atom.feature_index for atom in iter_atoms(conjunct)}
            if others:
                return {}
            formulas[index] = conjunct
        return formulas

    def iter_regions(self) -> Iterator[tuple[Region, Array]]:
        """Yield disjoint regions whose union is the rule, each with its points."""
        for leaf in self.leaves:
            yield self.tree.traversal.compute_region(leaf), self.tree.value[leaf]

    @property
    def written_formula(self) -> Formula:
        """`formula`, without the lower bound that a slope implies."""
        slope = self.tree.slope
        if slope is None:
            return self.formula
        implied = (self.slope_index, Interval(slope.low, math.inf, False))
        conjuncts = (item for item in list_conjuncts(self.formula) if item[:2] != implied)
        return combine_formulas(self.tree.schema, conjuncts, is_conjunction=True)

    def format_conditions(self) -> list[str]:
        """Return the text of each condition. The first starts with the slope, if there is one."""
        texts = format_conjuncts(self.tree.schema, self.written_formula)
        if slope := self.tree.slope:
            texts[:1] = [", if ".join([slope.format(), *texts[:1]])]
        return texts
