"""Queries on a rule list: rules that can never fire, and rows that no rule covers."""

from typing import NamedTuple

from treegen.model.conditions import Region
from treegen.model.formulas import iter_atoms
from treegen.model.rule_list import RuleList
from treegen.solver.encoding import TRUE, ClauseEncoder
from treegen.solver.sat import SatSolver


class UnreachableRule(NamedTuple):
    node: int
    is_contradictory: bool  # Whether no row satisfies its own formula.
    shadowing_nodes: list[int]  # Earlier rules that match all its rows. If there are none, it contradicts its group.


class UncoveredCase(NamedTuple):
    group: int  # The node among whose children no rule matches.
    region: Region


class RuleListSolver:
    """Each list of literals has one entry per node."""

    def __init__(self, rules: RuleList, *, has_integer_score: bool = False) -> None:
        self.rules = rules
        self.encoder = encoder = ClauseEncoder(rules.schema, has_integer_score=has_integer_score)
        self.sat = SatSolver(encoder)
        self.matches = [encoder.encode_formula(formula) for formula in rules.formulas]
        self.is_evaluated = [TRUE] * rules.n_nodes  # The row is in the node's group, and matches no earlier rule.
        self.fires = [TRUE] * rules.n_nodes
        self._falls_through: dict[int, int] = {}
        for group, children in enumerate(rules.traversal.children):
            remaining = self.fires[group]
            for child in children:
                self.is_evaluated[child] = remaining
                self.fires[child] = encoder.encode_and([remaining, self.matches[child]])
                remaining = self._falls_through[group] = encoder.encode_and([remaining, -self.matches[child]])

    def find_unreachable_rule(self) -> UnreachableRule | None:
        traversal = self.rules.traversal
        for node, _ in traversal.iter_preorder():
            if self.sat.is_satisfiable([self.fires[node]]) is not False:
                continue
            required = [self.matches[item] for item in traversal.find_path(node)]
            earlier_nodes = {-self.matches[other]: other for other in traversal.list_earlier_nodes(node)}
            conflict = self.sat.find_minimal_conflict(required, list(earlier_nodes))
            is_contradictory = self.sat.is_satisfiable([self.matches[node]]) is False
            return UnreachableRule(node, is_contradictory, [earlier_nodes[literal] for literal in conflict])
        return None

    def find_uncovered_case(self) -> UncoveredCase | None:
        """Return rows that match no rule, with as few missing values as the search finds."""
        traversal = self.rules.traversal
        for group, falls_through in self._falls_through.items():
            is_satisfiable = self.sat.is_satisfiable([falls_through])
            if is_satisfiable is False:
                continue
            present = [-literal for literal in self.encoder.list_missing_literals()]
            assignment = self.sat.find_assignment([falls_through], present)
            region = self.encoder.decode_region(assignment) if assignment else {}
            last = traversal.children[group][-1]
            nodes = [*traversal.list_earlier_nodes(last), *traversal.find_path(last)]
            tested = {atom.feature_index for node in nodes for atom in iter_atoms(self.rules.formulas[node])}
            return UncoveredCase(group, {index: region[index] for index in region if index in tested})
        return None
