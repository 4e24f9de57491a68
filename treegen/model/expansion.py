"""Expansion of a rule list to an equivalent tree of splits, which can be exponentially larger."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from treegen.model import conditions
from treegen.model.builder import TreeBuilder
from treegen.model.conditions import CategorySet, Condition, Interval, Region, intersect_conditions, is_empty
from treegen.model.formulas import AtomicFormula, Formula
from treegen.model.rule_list import RuleList
from treegen.model.schema import Schema
from treegen.model.statistics import with_node_averages
from treegen.model.structure import Array, TreeStructure
from treegen.model.tree import Tree

# A row can fail a rule with several conditions in several ways, and each way needs its own copy of the later rules.
MAX_ADDED_NODES = 50_000  # Beyond the 2 nodes that each rule needs anyway.
_EVALUATIONS_PER_NODE = 20
_MAX_SPLIT_CATEGORIES = 1_000  # Above this count, a split lists only the categories that its rules name.


class ExpandedRules(NamedTuple):
    tree: Tree  # Each leaf has the number and the outputs of its rule. A leaf that no rule matches has the number 0.
    origins: Array  # int (tree.n_nodes,): each leaf's node in the rule list. 0 for a split, or if no rule matches.


class _RuleCursor(NamedTuple):
    """A region of the feature space, and the rules that remain to be evaluated on it."""

    region: Region
    node: int
    stop: int  # The node after the last sibling of `node`.


class _ExpandedSplit(NamedTuple):
    feature_index: int
    branches: list[tuple[Condition, int]]  # Each with the next node of the rule list to evaluate.
    threshold: float = math.nan


def expand_rule_list(rules: RuleList, max_added_nodes: int = MAX_ADDED_NODES) -> ExpandedRules | None:
    """Return the tree that routes each row to its first matching rule, or None if it would be too large."""
    expansion = _RuleExpander(rules).expand_rules(max_added_nodes + 2 * rules.n_nodes)
    if expansion is None:
        return None
    structure, origins = expansion
    numbers = np.array(rules.rule_numbers)[origins]
    tree = Tree(
        **structure.get_structure_fields(),
        value=np.where(origins[:, None] > 0, rules.value[origins], 0),
        class_indices=None if rules.class_indices is None else np.where(origins > 0, rules.class_indices[origins], 0),
        explicit_rule_numbers=numbers,
    )
    return ExpandedRules(with_node_averages(tree, (numbers > 0).astype(float)), origins)


class _RuleExpander:
    def __init__(self, rules: RuleList) -> None:
        self.schema = rules.schema
        self.formulas = rules.formulas
        self.children = rules.traversal.children
        self.n_evaluations = 0

    def expand_rules(self, max_nodes: int) -> tuple[TreeStructure, Array] | None:
        splits: list[_ExpandedSplit | None] = []
        origins = []
        queue = deque([_RuleCursor({}, 0, 1)])
        while queue:
            if len(splits) + len(queue) > max_nodes or self.n_evaluations > _EVALUATIONS_PER_NODE * max_nodes:
                return None
            cursor, predicate = self._advance_cursor(queue.popleft())
            if predicate is None:
                splits.append(None)
                origins.append(cursor.node if cursor.node < cursor.stop else 0)
                continue
            split = self._build_split(cursor, predicate)
            splits.append(split)
            origins.append(0)
            for condition, node in split.branches:
                narrowed = intersect_conditions(self._get_domain(cursor.region, split.feature_index), condition)
                queue.append(_RuleCursor(cursor.region | {split.feature_index: narrowed}, node, cursor.stop))
        return _build_structure(self.schema, splits), np.array(origins)

    def _advance_cursor(self, cursor: _RuleCursor) -> tuple[_RuleCursor, AtomicFormula | None]:
        """Skip rules that the whole region fails. Stop at a rule that it matches, or a predicate that splits it."""
        while cursor.node < cursor.stop:
            result = self._evaluate_formula(self.formulas[cursor.node], cursor.region)
            if isinstance(result, AtomicFormula):
                return cursor, result
            if not result:
                cursor = cursor._replace(node=cursor.node + 1)
            elif children := self.children[cursor.node]:
                cursor = _RuleCursor(cursor.region, children[0], children[-1] + 1)
            else:
                break
        return cursor, None

    def _get_domain(self, region: Region, index: int) -> Condition:
        return region[index] if index in region else conditions.get_feature_domain(self.schema.features[index])

    def _evaluate_formula(self, formula: Formula, region: Region) -> bool | AtomicFormula:
        """Return True or False if `formula` is constant on `region`, or else the first predicate to split on."""
        self.n_evaluations += 1
        if isinstance(formula, AtomicFormula):
            domain = self._get_domain(region, formula.feature_index)
            overlap = intersect_conditions(domain, formula.condition)
            if is_empty(overlap):
                return False
            covers_domain = overlap == domain or (overlap.missing and not domain.has_values)
            return True if covers_domain else formula
        undecided = None
        for operand in formula.operands:
            result = self._evaluate_formula(operand, region)
            if isinstance(result, AtomicFormula):
                undecided = undecided or result
            elif result != formula.is_conjunction:
                return result
        return undecided or formula.is_conjunction

    def _build_split(self, cursor: _RuleCursor, predicate: AtomicFormula) -> _ExpandedSplit:
        domain = self._get_domain(cursor.region, predicate.feature_index)
        if isinstance(predicate.condition, CategorySet):
            return _ExpandedSplit(predicate.feature_index, self._build_category_branches(cursor, predicate, domain))
        assert isinstance(domain, Interval)
        low, high, includes_missing = predicate.condition
        if low < high and domain.low < low < domain.high:
            threshold = low
            missing_left = not includes_missing
        elif low < high and domain.low < high < domain.high:
            threshold = high
            missing_left = includes_missing
        else:
            threshold = math.inf
            missing_left = False
        sides = Interval(-math.inf, threshold, missing_left), Interval(threshold, math.inf, not missing_left)
        return _ExpandedSplit(predicate.feature_index, [(side, cursor.node) for side in sides], threshold)

    def _build_category_branches(
        self, cursor: _RuleCursor, predicate: AtomicFormula, domain: Condition
    ) -> list[tuple[Condition, int]]:
        """Return the branches of a categorical split. Consecutive rules on only this column share one split."""
        if self.formulas[cursor.node] is not predicate:
            assert isinstance(predicate.condition, CategorySet)
            return [
                (predicate.condition, cursor.node),
                (conditions.negate_condition(predicate.condition), cursor.node),
            ]
        branches: list[tuple[Condition, int]] = []
        remaining: Condition = CategorySet()
        node = cursor.node
        while node < cursor.stop:
            formula = self.formulas[node]
            if not isinstance(formula, AtomicFormula) or formula.feature_index != predicate.feature_index:
                break
            assert isinstance(formula.condition, CategorySet)
            matched = intersect_conditions(remaining, formula.condition)
            unmatched = intersect_conditions(remaining, conditions.negate_condition(formula.condition))
            if is_empty(intersect_conditions(unmatched, domain)):
                break
            if not is_empty(intersect_conditions(matched, domain)):
                branches.append((matched, node))
                remaining = unmatched
            node += 1
        return [*branches, (remaining, node)]


def _build_structure(schema: Schema, splits: list[_ExpandedSplit | None]) -> TreeStructure:
    builder = TreeBuilder(schema)
    for split in splits:
        if split is None:
            builder.add_leaf()
            continue
        missing_branch = 0
        unseen_branch = 0
        branch_by_code: dict[int, int] = {}
        for branch, (condition, _) in enumerate(split.branches):
            if condition.missing:
                missing_branch = branch
            if isinstance(condition, CategorySet) and condition.negated:
                unseen_branch = branch
            elif isinstance(condition, CategorySet):
                branch_by_code |= dict.fromkeys(condition.codes, branch)
        n_categories = len(schema.features[split.feature_index].categories)
        if n_categories <= _MAX_SPLIT_CATEGORIES:
            branch_by_code = dict.fromkeys(range(n_categories), unseen_branch) | branch_by_code
        builder.add_split(
            split.feature_index,
            split.threshold,
            n_children=len(split.branches),
            missing_branch=missing_branch,
            unseen_branch=unseen_branch,
            branch_by_code=branch_by_code,
        )
    return builder.build_structure()
