"""Compiles rules to a rule list, a tree or a scorecard, and checks their reachability and coverage."""

from collections import deque

import numpy as np

from treegen import limits
from treegen.errors import LimitError
from treegen.model.conditions import decode_value, generate_example_value
from treegen.model.ensemble import Ensemble
from treegen.model.expansion import MAX_ADDED_NODES, expand_rule_list
from treegen.model.formatting import format_condition, format_value
from treegen.model.formulas import ALWAYS, get_subject
from treegen.model.rule_list import build_rule_list
from treegen.model.rule_trees import expand_rule
from treegen.model.schema import Schema
from treegen.model.slope_trees import build_slope_tree
from treegen.model.statistics import with_node_averages
from treegen.model.structure import Array
from treegen.model.tree import InitialTree, Tree
from treegen.policy.ast import ALWAYS_TRUE, Policy, PolicyError, PolicyRule, TableLocation, format_location
from treegen.policy.column_resolver import ColumnResolver
from treegen.policy.outcome_resolver import build_output_transform, resolve_outcome, resolve_points
from treegen.solver.rule_lists import RuleListSolver, UncoveredCase, UnreachableRule

_SCORECARD_SETTINGS = ("answer", "scale")
_MAX_NAMED_RULES = 12
_CONTRADICTION_MESSAGE = "This rule can never fire: no row can meet its condition."


class RuleCompiler:
    """Compiles first-match rules. `_sources` has the policy's line for each node of `rules`."""

    def __init__(self, policy: Policy, schema: Schema, resolver: ColumnResolver, inner: Ensemble | None = None) -> None:
        for setting in _SCORECARD_SETTINGS:
            if line := policy.setting_lines.get(setting):
                raise PolicyError(line, "This line is for a scorecard, but no rule adds points.")
        self._policy = policy
        self._inner = inner
        self._sources = []
        queue = deque([PolicyRule(0, ALWAYS_TRUE, children=policy.top_level_rules)])
        while queue:
            self._sources.append(queue.popleft())
            queue += self._sources[-1].children
        formulas = {rule: resolver.build_formula(rule.condition) for rule in policy.all_rules}

        value = np.zeros((len(self._sources), len(schema.classes) or 1))
        class_indices = np.zeros(len(self._sources), np.int64)
        for node, rule in enumerate(self._sources):
            if rule.prediction is not None:
                line = rule.prediction_line or rule.line
                declared = policy.probabilities.get(rule.number)
                value[node], class_indices[node] = resolve_outcome(schema, rule.prediction, line, declared)
        self.rules = build_rule_list(
            schema,
            [formulas.get(rule, ALWAYS) for rule in self._sources],
            [len(rule.children) for rule in self._sources],
            value,
            class_indices if schema.classes else None,
            [rule.number for rule in self._sources],
        )

    def compile_rules(self) -> Tree:
        """Return the tree that the policy was written from if the rules still form one, and else the rule list."""
        rules = self.rules
        is_too_long = rules.n_leaves > limits.MAX_ORDERED_RULES
        if not self._inner and (is_too_long or self._is_written_from_tree()):
            expanded = expand_rule_list(rules, MAX_ADDED_NODES if is_too_long else 0)
            origins = expanded.origins[expanded.tree.is_leaf].tolist() if expanded else []
            is_valid = set(origins) == set(rules.traversal.leaves)
            if expanded and is_valid and (is_too_long or len(origins) == rules.n_leaves):
                return expanded.tree
            if expanded and not is_valid and is_too_long:
                self._reject_invalid_rules(is_complete=True)
        limits.check_limit(rules.n_leaves, limits.MAX_ORDERED_RULES, "Ordered rules", "Split the policy.")
        depth = len(rules.depth_slices) - 1
        limits.check_limit(depth, limits.MAX_RULE_NESTING, "Levels of nested rules", "Join conditions with 'and'.")
        self._reject_invalid_rules(is_complete=True)
        return with_node_averages(rules, rules.is_leaf.astype(float))

    def compile_initial_tree(self, next_rule_number: int) -> InitialTree:
        """Return the rules as a tree for training to extend. A leaf is open if no rule or only `otherwise` matches."""
        self._reject_invalid_rules(is_complete=False)
        expanded = expand_rule_list(self.rules)
        if expanded is None:
            raise PolicyError(
                self._policy.all_rules[-1].line,
                f"As the top of a tree, these rules add over {MAX_ADDED_NODES:,} nodes. Train a model without them, "
                "and put them around it with 'use model'.",
            )
        tree, origins = expanded
        open_nodes = [0, *(node for node, rule in enumerate(self._sources) if rule.is_otherwise)]
        open_leaves = np.flatnonzero(tree.is_leaf & np.isin(origins, open_nodes)).tolist()
        return InitialTree(tree, open_leaves, next_rule_number, self._collect_reason_texts(open_nodes))

    def compile_initial_list(self, next_rule_number: int) -> InitialTree:
        """Return the rules as a list for training to continue. Only the last line, an `otherwise`, is open."""
        default = self.rules.traversal.children[0][-1]
        unreachable = RuleListSolver(self.rules, has_integer_score=False).find_unreachable_rule()
        if self._sources[default].children or (unreachable and unreachable.node == default):
            raise PolicyError(self._sources[default].line, "The rules cover every case, leaving nothing to learn.")
        self._reject_invalid_rules(is_complete=True)
        return InitialTree(self.rules, [default], next_rule_number, self._collect_reason_texts([default]))

    def _collect_reason_texts(self, open_nodes: list[int]) -> dict[int, str]:
        rules = (rule for node, rule in enumerate(self._sources) if node not in open_nodes)
        return {rule.number: rule.reason_text for rule in rules if rule.reason_text}

    def _is_written_from_tree(self) -> bool:
        policy = self._policy
        is_numbered = all(rule.is_numbered or rule.is_block_header for rule in policy.all_rules)
        return "kind" not in policy.setting_lines and (is_numbered or bool(policy.fingerprint))

    def _reject_invalid_rules(self, *, is_complete: bool) -> None:
        solver = RuleListSolver(self.rules, has_integer_score=bool(self._inner and self._inner.has_integer_scores))
        if unreachable := solver.find_unreachable_rule():
            raise self._build_unreachable_error(unreachable)
        if is_complete and (uncovered := solver.find_uncovered_case()):
            raise self._build_coverage_error(uncovered)

    def _build_unreachable_error(self, unreachable: UnreachableRule) -> PolicyError:
        line = self._sources[unreachable.node].line
        if unreachable.is_contradictory:
            return PolicyError(line, _CONTRADICTION_MESSAGE)
        locations = [format_location(self._sources[node].line) for node in unreachable.shadowing_nodes]
        if not locations:
            return PolicyError(line, "This rule can never fire: it contradicts the 'if' that it is under.")
        if len(locations) == 1:
            return PolicyError(line, f"This rule can never fire: the rule on {locations[0]} matches all of its rows.")
        listed = ", ".join(locations[: min(_MAX_NAMED_RULES, len(locations) - 1)])
        last = locations[-1] if len(locations) <= _MAX_NAMED_RULES + 1 else f"{len(locations) - _MAX_NAMED_RULES} more"
        return PolicyError(line, f"This rule can never fire: the rules on {listed} and {last} match all of its rows.")

    def _build_coverage_error(self, uncovered: UncoveredCase) -> PolicyError:
        group = self._sources[uncovered.group]
        line = group.children[-1].line
        terms = []
        example = []
        for index, condition in uncovered.region.items():
            feature = get_subject(self.rules.schema, index)
            encoded = generate_example_value(feature, condition, prefer_integer=True)
            value = decode_value(feature, encoded)
            example.append(f"{feature.name}={'' if value is None else format_value(value)}")
            is_unseen = feature.is_categorical and encoded < 0
            terms.append(f"{feature.name} is a new category" if is_unseen else format_condition(feature, condition))
        if isinstance(line, TableLocation):
            remedy = "End the table with a row that has only an output."
        else:
            remedy = f"End the rules{f' under line {group.line}' if group.line else ''} with an 'otherwise' line."
        if not terms:
            return PolicyError(line, f"The rules cannot be shown to cover every row. {remedy}")
        case = " and ".join(terms)
        return PolicyError(line, f"No rule covers the case where {case}, as in the row {', '.join(example)}. {remedy}")


def compile_scorecard(policy: Policy, schema: Schema, resolver: ColumnResolver) -> Ensemble:
    for rule in policy.all_rules:
        if rule.points is None:
            raise PolicyError(rule.line, "Each rule of a scorecard is one line that ends like 'then add 5 points'.")
        if rule.is_otherwise:
            raise PolicyError(rule.line, "Every matching rule of a scorecard adds points, so 'otherwise' is invalid.")
    if policy.probabilities:
        line = min(declared.line for declared in policy.probabilities.values())
        raise PolicyError(line, "A scorecard's probabilities come from its points.")

    transform = build_output_transform(policy, schema)
    trees = []
    for rule in policy.all_rules:
        points = resolve_points(schema, transform, rule.points or [], rule.line)
        try:
            trees.append(_compile_points_rule(rule, points, schema, resolver))
        except LimitError as error:
            raise PolicyError(rule.line, str(error)) from None
        if not trees[-1].rule_leaves:
            raise PolicyError(rule.line, _CONTRADICTION_MESSAGE)
    model = Ensemble(schema, tuple(trees), transform, "scorecard")
    if model.max_abs_score >= 2**53:
        raise PolicyError(policy.all_rules[-1].line, "The total can reach 2**53 points, where float64 is inexact.")
    return model


def _compile_points_rule(rule: PolicyRule, points: Array, schema: Schema, resolver: ColumnResolver) -> Tree:
    formula = resolver.build_formula(rule.condition)
    if rule.slope is None:
        return expand_rule(formula, points, rule.number, schema)
    feature = resolver.get_feature(rule.slope.feature_name)
    if feature.kind != "number":
        raise PolicyError(rule.line, f"A slope needs a column of numbers; {feature.name!r} is a {feature.kind}.")
    return build_slope_tree(formula, rule.slope._replace(feature_name=feature.name), points, rule.number, schema)
