"""Building the tree of one scorecard rule."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.errors import LimitError
from treegen.model.builder import TreeBuilder
from treegen.model.conditions import CategorySet, Region
from treegen.model.expansion import expand_rule_list
from treegen.model.formulas import AtomicFormula, Formula, list_conjuncts
from treegen.model.rule_list import build_flat_rule_list
from treegen.model.schema import Schema
from treegen.model.structure import Array
from treegen.model.tree import Tree

_MAX_ADDED_NODES = 5_000


def build_rule_tree(formula: Formula, points: Array, number: int, schema: Schema) -> Tree:
    """Return a tree that gives `points`, float64 (n_scores,), to the rows that satisfy `formula`."""
    conjuncts = list_conjuncts(formula)
    region = {item.feature_index: item.condition for item in conjuncts if isinstance(item, AtomicFormula)}
    if len(region) == len(conjuncts):
        return _build_chain_tree(region, points, number, schema)
    return expand_rule(formula, points, number, schema)


def expand_rule(formula: Formula, points: Array, number: int, schema: Schema) -> Tree:
    """Like `build_rule_tree`, but with no split that the earlier ones decide. If no row matches, it has no rule."""
    expanded = expand_rule_list(build_flat_rule_list(schema, [formula]), _MAX_ADDED_NODES)
    if expanded is None:
        raise LimitError(f"Rule {number} has too many alternatives for a scorecard. Write it as several rules.")
    is_matched = expanded.origins > 0
    value = np.where(is_matched[:, None], points, 0.0)
    return replace(expanded.tree, value=value, class_indices=None, explicit_rule_numbers=is_matched * number)


def with_points(tree: Tree, points: Array) -> Tree:
    """Return the tree of the same rule with other `points`."""
    return replace(tree, value=np.outer(tree.rule.multipliers, points) + 0.0)


class _ChainSplit(NamedTuple):
    feature: int
    match_branch: int  # The branch of the rows that meet the condition.
    includes_missing: bool
    threshold: float = math.nan
    split_categories: tuple[int, ...] = ()  # The categories that take branch 0. All others take branch 1.


def _build_chain_splits(region: Region) -> list[_ChainSplit]:
    splits = []
    for index, condition in region.items():
        if isinstance(condition, CategorySet):
            codes = tuple(sorted(condition.codes))
            splits.append(_ChainSplit(index, int(condition.negated), condition.missing, split_categories=codes))
            continue
        if condition.low > -math.inf:
            splits.append(_ChainSplit(index, 1, condition.missing, condition.low))
        if condition.has_values and (condition.high < math.inf or condition.has_all_values):
            splits.append(_ChainSplit(index, 0, condition.missing, condition.high))
    return splits


def _build_chain_tree(region: Region, points: Array, number: int, schema: Schema) -> Tree:
    splits_by_node = {}
    leaf = 0
    for depth, split in enumerate(_build_chain_splits(region)):
        splits_by_node[leaf] = split
        leaf = 2 * depth + 1 + split.match_branch
    builder = TreeBuilder(schema)
    for node in range(2 * len(splits_by_node) + 1):
        if node not in splits_by_node:
            builder.add_leaf()
            continue
        split = splits_by_node[node]
        builder.add_split(
            split.feature,
            split.threshold,
            missing_branch=split.match_branch if split.includes_missing else 1 - split.match_branch,
            unseen_branch=int(math.isnan(split.threshold)),
            branch_by_code=dict.fromkeys(split.split_categories, 0),
        )
    structure = builder.build_structure()
    is_rule = np.arange(structure.n_nodes) == leaf
    value = np.where(is_rule[:, None], points, 0.0)
    return Tree(**structure.get_structure_fields(), value=value, explicit_rule_numbers=np.where(is_rule, number, 0))
