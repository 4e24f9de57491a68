"""The interface to HiGHS, for problems whose variables are all between 0 and 1."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from treegen.model.structure import Array

LinearTerms = Mapping[int, float]  # Coefficients by literal. Variable 1 is always true, so it holds a constant.

_OPTIONS: dict[str, Any] = {
    "output_flag": False,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-9,
    # On large ensembles, probing (rule 15), enumeration (rule 16) and strong branching cost more than they save.
    "presolve_rule_off": 1 << 15 | 1 << 16,
    "mip_pscost_minreliable": 0,
    "mip_detect_symmetry": False,
}
# Cheaper searches have already looked for a solution, so the time goes to the bound.
_FIRST_SOLUTION_OPTIONS: dict[str, Any] = {
    "mip_max_improving_sols": 1,
    "mip_heuristic_effort": 0.0,
    **{f"mip_heuristic_run_{name}": False for name in ("feasibility_jump", "rens", "rins", "root_reduced_cost")},
}


class MilpResult(NamedTuple):
    status: Literal["feasible", "infeasible", "unknown"]
    values: Array  # float64 (n_variables + 1,), indexed by variable.
    bound: float  # No solution has a larger objective.


class LinearProgram:
    def __init__(self, n_variables: int, continuous: Iterable[int]) -> None:
        self._is_integer = np.ones(n_variables + 1, np.int32)
        self._is_integer[list(continuous)] = 0
        self._lower = np.zeros(n_variables + 1)
        self._upper = np.ones(n_variables + 1)
        self._starts = [0]
        self._columns: list[int] = []
        self._coefficients: list[float] = []
        self._row_bounds: list[tuple[float, float]] = []

    def fix_literal(self, literal: int) -> None:
        (self._lower if literal > 0 else self._upper)[abs(literal)] = literal > 0

    def add_row(self, terms: Iterable[tuple[int, float]], low: float = -math.inf, high: float = math.inf) -> None:
        """Require the sum of the coefficients of the true literals in `terms` to be from `low` to `high`."""
        coefficients, constant = _collect_variables(terms)
        self._columns += coefficients
        self._coefficients += coefficients.values()
        self._starts.append(len(self._columns))
        self._row_bounds.append((low - constant, high - constant))

    def maximize(self, objective: LinearTerms, timeout: float, *, stop_at_first: bool) -> MilpResult:
        import highspy  # Most commands need no solver.

        coefficients, constant = _collect_variables(objective.items())
        unit = max(map(abs, coefficients.values()), default=0) or 1
        program = highspy.HighsLp()
        program.num_col_ = len(self._lower)
        program.num_row_ = len(self._row_bounds)
        costs = np.zeros(len(self._lower))
        costs[list(coefficients)] = list(coefficients.values())
        program.col_cost_ = -costs / unit
        program.col_lower_ = self._lower
        program.col_upper_ = self._upper
        program.row_lower_, program.row_upper_ = np.array(self._row_bounds).reshape(-1, 2).T.copy()
        program.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
        program.a_matrix_.start_ = self._starts
        program.a_matrix_.index_ = self._columns
        program.a_matrix_.value_ = self._coefficients
        program.integrality_ = list(map(highspy.HighsVarType, self._is_integer.tolist()))
        solver = highspy.Highs()
        options = _OPTIONS | {"time_limit": float(timeout)} | (_FIRST_SOLUTION_OPTIONS if stop_at_first else {})
        for name, value in options.items():
            solver.setOptionValue(name, value)
        solver.passModel(program)
        solver.run()
        info = solver.getInfo()
        bound = constant - unit * info.mip_dual_bound
        values = np.array(solver.getSolution().col_value)
        if solver.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
            return MilpResult("infeasible", values, -math.inf)
        is_feasible = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
        return MilpResult("feasible" if is_feasible else "unknown", values, bound)


def _collect_variables(terms: Iterable[tuple[int, float]]) -> tuple[dict[int, float], float]:
    """Return the coefficients by variable and the constant, given that a negative literal is 1 minus its variable."""
    coefficients: dict[int, float] = {}
    constant = 0.0
    for literal, coefficient in terms:
        if literal < 0:
            constant += coefficient
        coefficients[abs(literal)] = coefficients.get(abs(literal), 0.0) + (
            coefficient if literal > 0 else -coefficient
        )
    return {variable: value for variable, value in coefficients.items() if value}, constant
