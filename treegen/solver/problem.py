"""Exact queries on clauses together with comparisons of sums.

A comparison of sums is relaxed by far more than the MILP solver's tolerance, so that no real solution is lost and
"impossible" is sound. Each solution is then checked in the model's own arithmetic. If the relaxation alone admitted it,
a clause excludes it and the search continues.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from treegen.model.schema import Schema
from treegen.solver.encoding import FALSE, TRUE, Assignment, ClauseEncoder
from treegen.solver.milp import LinearProgram, LinearTerms
from treegen.solver.sat import SatSolver

_RELAXATION = 2e-6  # As a fraction of the largest magnitude that a sum can have.
_CONFLICTS_PER_STEP = 10_000  # The SAT solver checks the time after this many.
_CONFLICTS_BEFORE_MILP = 2_000
_N_GUESSES = 30

Choice = Sequence[tuple[int, float]]  # Literals of which exactly one is true, each with its value.


class SumComparison(NamedTuple):
    """A literal for whether the chosen values add up to more than `threshold`, as `evaluate` decides exactly."""

    literal: int
    choices: Sequence[Choice]
    threshold: float | None  # None if the literal is some other function of the chosen values.
    is_integer: bool  # Whether every value is an integer.
    evaluate: Callable[[Assignment], bool]


class Solution(NamedTuple):
    status: Literal["found", "impossible", "unknown"]
    assignment: Assignment | None = None
    bound: float = math.inf  # No solution has a larger objective.


class Problem:
    def __init__(self, schema: Schema, timeout: float) -> None:
        self.schema = schema
        self.encoder = ClauseEncoder(schema)
        self.deadline = time.monotonic() + timeout
        self._sat = SatSolver(self.encoder)
        self._comparisons: list[SumComparison] = []
        self._branchings: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        self._implications: list[tuple[Sequence[int], int]] = []

    @property
    def remaining_time(self) -> float:
        return self.deadline - time.monotonic()

    def encode_branches(self, parent: int, conditions: Sequence[int]) -> list[int]:
        """Return a literal for each child of a node. Exactly one of `conditions` holds for any row."""
        first_clause = len(self.encoder.clauses)
        children = [self.encoder.encode_and([parent, condition]) for condition in conditions]
        self.encoder.linear_clauses.update(range(first_clause, len(self.encoder.clauses)))
        self._branchings[parent, *conditions] = list(zip(children, conditions, strict=True))
        return children

    def add_implication(self, exclusive: Sequence[int], implied: int) -> None:
        """Tighten the linear relaxation with a fact: at most one of `exclusive` is true, and it implies `implied`."""
        self._implications.append((exclusive, implied))

    def encode_comparison(
        self, choices: Sequence[Choice], threshold: float | None, evaluate: Callable[[Assignment], bool]
    ) -> int:
        is_integer = all(value.is_integer() for choice in choices for _, value in choice)
        self._comparisons.append(
            SumComparison(self.encoder.create_variable(), choices, threshold, is_integer, evaluate)
        )
        return self._comparisons[-1].literal

    def solve(
        self,
        required: Sequence[int],
        objective: LinearTerms | None = None,
        *,
        at_most: tuple[Sequence[int], int] | None = None,
        optimize: bool = False,
    ) -> Solution:
        """Find an assignment in which the `required` literals are true, and at most some number of other ones.

        `objective` guides the search and is bounded. With `optimize`, the solution maximizes it if time allows.
        """
        needs_milp = optimize or any(item.threshold is not None for item in self._comparisons)
        if at_most and not needs_milp:
            required = [*required, -self.encoder.encode_at_least(at_most[0], at_most[1] + 1)]
        # A few guesses by the SAT solver often find a solution, long before the MILP solver has its first bound.
        n_guesses = 0 if optimize or at_most else _N_GUESSES
        bound = math.inf
        while self.remaining_time > 0:
            is_satisfiable = self._sat.is_satisfiable(
                required, _CONFLICTS_BEFORE_MILP if needs_milp else _CONFLICTS_PER_STEP
            )
            if is_satisfiable is False:
                return Solution("impossible")
            n_guesses -= 1
            if not needs_milp or (is_satisfiable and n_guesses >= 0):
                if not is_satisfiable:
                    continue
                assignment = self._sat.get_assignment()
            else:
                program = self._build_program(required, at_most)
                result = program.maximize(objective or {}, max(self.remaining_time, 0), stop_at_first=not optimize)
                if result.status == "infeasible":
                    return Solution("impossible")
                bound = min(bound, result.bound)
                if result.status == "unknown":
                    break
                completed = self._complete_assignment((result.values > 0.5).tolist(), required)
                if completed is None:
                    continue
                assignment = completed
            if not self._exclude_false_comparisons(assignment):
                return Solution("found", assignment, bound)
        return Solution("unknown", None, bound)

    def _complete_assignment(self, values: Sequence[bool], required: Sequence[int]) -> Assignment | None:
        """Return the exact assignment with the rounded `values` of the free variables, or else exclude those."""
        defined = set(self.encoder.list_defined_variables())
        literals = [
            index if values[index] else -index for index in range(TRUE + 1, len(values)) if index not in defined
        ]
        if self._sat.is_satisfiable([*required, *literals]):
            return self._sat.get_assignment()
        self.encoder.clauses.append([-literal for literal in (*required, *literals)])
        return None

    def _exclude_false_comparisons(self, assignment: Assignment) -> bool:
        """Add a clause for each comparison that `assignment` gets wrong, and return whether there was any."""
        n_clauses = len(self.encoder.clauses)
        for comparison in self._comparisons:
            is_true = comparison.evaluate(assignment)
            if assignment(comparison.literal) == is_true:
                continue
            # Rounded addition is monotone, so the result can change only if some value moves toward that change.
            clause = [comparison.literal if is_true else -comparison.literal]
            for choice in comparison.choices:
                chosen = next(value for literal, value in choice if assignment(literal))
                is_unordered = comparison.threshold is None
                clause += [
                    literal
                    for literal, value in choice
                    if value != chosen and (is_unordered or (value < chosen) == is_true)
                ]
            self.encoder.clauses.append([literal for literal in clause if literal != FALSE])
        return len(self.encoder.clauses) > n_clauses

    def _build_program(self, required: Sequence[int], at_most: tuple[Sequence[int], int] | None) -> LinearProgram:
        program = LinearProgram(self.encoder.n_variables, self.encoder.list_defined_variables())
        for literal in (TRUE, *required):
            program.fix_literal(literal)
        for index, clause in enumerate(self.encoder.clauses):
            if index not in self.encoder.linear_clauses:
                program.add_row(((literal, 1.0) for literal in clause), low=1)
        for literal, terms in self.encoder.linear_forms.items():
            program.add_row([(literal, -1.0), *terms], 0, 0)
        for pair in self.encoder.list_exclusive_pairs():
            program.add_row(((literal, 1.0) for literal in pair), high=1)
        for (parent, *_), children in self._branchings.items():
            program.add_row([(parent, -1.0), *((child, 1.0) for child, _ in children)], 0, 0)
            for child, condition in children:
                program.add_row([(child, 1.0), (condition, -1.0)], high=0)
        for exclusive, implied in self._implications:
            program.add_row([(implied, -1.0), *((literal, 1.0) for literal in exclusive)], high=0)
        for comparison in self._comparisons:
            if comparison.threshold is not None:
                _add_comparison_rows(program, comparison, comparison.threshold)
        if at_most:
            program.add_row(((literal, 1.0) for literal in at_most[0]), high=at_most[1])
        return program


def _add_comparison_rows(program: LinearProgram, comparison: SumComparison, threshold: float) -> None:
    low = sum(min(value for _, value in choice) for choice in comparison.choices)
    high = sum(max(value for _, value in choice) for choice in comparison.choices)
    unit = sum(max(abs(value) for _, value in choice) for choice in comparison.choices) or 1
    threshold = min(max(threshold, low - unit), high + unit)
    min_true = (math.floor(threshold) + 1 if comparison.is_integer else threshold) - _RELAXATION * unit
    max_false = (math.floor(threshold) if comparison.is_integer else threshold) + _RELAXATION * unit
    terms = [(literal, value / unit) for choice in comparison.choices for literal, value in choice]
    program.add_row([*terms, (-comparison.literal, max(min_true - low, 0) / unit)], low=min_true / unit)
    program.add_row([*terms, (comparison.literal, -max(high - max_false, 0) / unit)], high=max_false / unit)
