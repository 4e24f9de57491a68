"""The interface to python-sat."""

from collections.abc import Sequence

from treegen.solver.encoding import Assignment, ClauseEncoder

_MAX_CONFLICTS = 200_000  # For each query. Rules that people write need a few dozen.


class SatSolver:
    """Solves the clauses of `encoder` incrementally, including those that are added between queries."""

    def __init__(self, encoder: ClauseEncoder) -> None:
        from pysat.solvers import Minisat22  # Most commands need no solver.

        self._encoder = encoder
        self._solver = Minisat22()
        self._n_loaded_clauses = 0

    def is_satisfiable(self, assumptions: Sequence[int], max_conflicts: int = _MAX_CONFLICTS) -> bool | None:
        """Return whether all the literals in `assumptions` can be true, or None if the search reaches its limit."""
        for clause in self._encoder.clauses[self._n_loaded_clauses :]:
            self._solver.add_clause(clause)
        self._n_loaded_clauses = len(self._encoder.clauses)
        self._solver.conf_budget(max_conflicts)
        return self._solver.solve_limited(assumptions)

    def find_assignment(self, required: Sequence[int], preferred: Sequence[int] = ()) -> Assignment | None:
        """Return an assignment that satisfies the `required` literals, and `preferred` ones that do not conflict."""
        remaining = list(preferred)
        while not self.is_satisfiable([*required, *remaining]):
            core = set(self._solver.get_core() or ())
            conflicting = [literal for literal in remaining if literal in core]
            if not conflicting:
                return None
            remaining.remove(conflicting[-1])
        return self.get_assignment()

    def get_assignment(self) -> Assignment:
        """Return the assignment that satisfied the last query."""
        values = self._solver.get_model()

        def get_value(literal: int) -> bool:
            is_true = abs(literal) <= len(values) and values[abs(literal) - 1] > 0
            return is_true == (literal > 0)

        return get_value

    def find_minimal_conflict(self, required: Sequence[int], candidates: Sequence[int]) -> list[int]:
        """Return a minimal subset of `candidates` that contradicts `required`. All of them together must."""
        self.is_satisfiable([*required, *candidates])
        core = set(self._solver.get_core() or ())
        conflict = [literal for literal in dict.fromkeys(candidates) if literal in core]
        for literal in conflict[::-1]:
            others = [other for other in conflict if other != literal]
            if self.is_satisfiable([*required, *others]) is False:
                conflict = others
        return conflict
