"""The tree of a rule with a slope, and the equivalent rules without one."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from itertools import pairwise

import numpy as np

from treegen.errors import LimitError
from treegen.model.builder import TreeBuilder, unpack_categories
from treegen.model.conditions import Interval
from treegen.model.formulas import AtomicFormula, Formula, combine_formulas
from treegen.model.rule_trees import expand_rule
from treegen.model.schema import Schema
from treegen.model.slope import MAX_STEPS, Slope
from treegen.model.structure import Array
from treegen.model.tree import Tree

_MAX_LEAVES = 10_000


def build_slope_tree(conditions: Formula, slope: Slope, points: Array, number: int, schema: Schema) -> Tree:
    """Return a tree that gives `points` for each step. If no row can complete a step, it has no rule."""
    index = [feature.name for feature in schema.features].index(slope.feature_name)
    formula = _restrict_formula(schema, conditions, index, slope.low, math.inf)
    tree = expand_rule(formula, points, number, schema)
    thresholds = slope.compute_thresholds()
    categories = unpack_categories(tree)

    def expand_node(node: int) -> int | range:
        """Return the step counts that are possible at a leaf of the rule, and otherwise `node`."""
        if not tree.rule_numbers[node]:
            return node
        interval = tree.traversal.compute_region(node)[index]
        assert isinstance(interval, Interval)
        return range(bisect_right(thresholds, interval.low), bisect_left(thresholds, interval.high) + 1)

    builder = TreeBuilder(schema)
    step_counts = []  # For each node; -1 outside the rule.
    queue = deque([expand_node(0)])
    while queue:
        item = queue.popleft()
        is_rule_leaf = isinstance(item, range) and len(item) == 1
        step_counts.append(item[0] if isinstance(item, range) and is_rule_leaf else -1)
        if is_rule_leaf or (isinstance(item, int) and tree.is_leaf[item]):
            builder.add_leaf()
        elif isinstance(item, range):
            half = len(item) // 2
            builder.add_split(index, thresholds[item[half] - 1], missing_branch=0)
            queue += [item[:half], item[half:]]
        else:
            builder.add_split(
                tree.feature[item],
                tree.threshold[item],
                missing_branch=tree.missing_branch[item],
                unseen_branch=tree.unseen_branch[item],
                n_children=tree.n_children[item],
                branch_by_code=dict(zip(*categories.get(item, ((), ())), strict=True)),
            )
            queue += map(expand_node, sorted(tree.traversal.children[item]))
        if len(step_counts) > 2 * _MAX_LEAVES:
            raise LimitError(
                f"Rule {number} has over {_MAX_LEAVES:,} steps in all its alternatives. Use a larger step."
            )
    counts = np.array(step_counts)
    return Tree(
        **builder.build_structure().get_structure_fields(),
        value=np.outer(counts.clip(0), points) + 0.0,
        explicit_rule_numbers=(counts >= 0) * (number if counts.max() > 0 else 0),
        slope=slope,
    )


def _restrict_formula(schema: Schema, formula: Formula, index: int, low: float, high: float) -> Formula:
    return combine_formulas(schema, [formula, AtomicFormula(index, Interval(low, high, False))], is_conjunction=True)


def split_slope(tree: Tree, *, cumulative: bool, max_parts: int = MAX_STEPS) -> list[Tree]:
    """Return a rule for each step of `tree`, with the same number. They change at the decimal edges of the steps.

    If `cumulative`, each adds to the previous ones. Otherwise, a row satisfies at most one. With more steps than
    `max_parts`, a rule stands for a run of steps: cumulative rules round a row's steps down, and the others up.
    """
    rule = tree.rule
    if tree.slope is None or rule.slope_index is None:
        return [tree]
    thresholds = [*(math.nextafter(edge, -math.inf) for edge in tree.slope.list_edges()), math.inf]
    n_steps = len(thresholds) - 1
    trees = []
    for start, stop in pairwise([*range(0, n_steps, math.ceil(n_steps / max_parts)), n_steps]):
        low, high = (thresholds[stop - 1], math.inf) if cumulative else (thresholds[start], thresholds[stop])
        formula = _restrict_formula(tree.schema, rule.formula, rule.slope_index, low, high)
        points = rule.value * (stop - start if cumulative else stop)
        trees.append(expand_rule(formula, points, rule.number, tree.schema))
    return [item for item in trees if item.rule_leaves]
