"""Proving a claim for every possible row, or finding a row that refutes it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from treegen.analysis.notebook import NotebookDisplay
from treegen.analysis.proofs.outputs import RowOutputs, compute_row_outputs, format_outputs, format_row
from treegen.errors import OptionError, TreegenError
from treegen.model.conditions import CategorySet, Condition, Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_rounded
from treegen.model.formulas import SCORE_INDEX, AtomicFormula, evaluate_formula, exclude_values, iter_atoms
from treegen.policy.claims import Claim, parse_claim
from treegen.solver.encoding import FALSE, TRUE, Assignment
from treegen.solver.models import (
    EncodedModel,
    encode_any_term_greater,
    encode_greater,
    encode_outputs_differ,
    sum_choices,
)
from treegen.solver.problem import Problem
from treegen.solver.rows import RowDecoder, collect_histograms

_MAX_DIRECT_LEAVES = 500  # For a larger sum, a local search looks for a counterexample first.
_PAIR_KINDS = ("never rises", "never falls", "no effect")


@dataclass(frozen=True)
class ClaimResult:
    claim: str
    status: Literal["proved", "refuted", "unknown"]
    counterexample: dict[str, Any] | None = None
    # For monotonicity and no effect: the same row with another, or a higher, value in the claim's column.
    other_row: dict[str, Any] | None = None
    bound: float | None = None  # If a bound on the score is unknown: the best one so far.
    details: tuple[str, ...] = ()


class ProofResult(NotebookDisplay, list[ClaimResult]):
    def __init__(self, results: Iterable[ClaimResult], fingerprint: str) -> None:
        super().__init__(results)
        self.fingerprint = fingerprint

    @property
    def ok(self) -> bool:
        return all(result.status == "proved" for result in self)

    def __bool__(self) -> bool:
        return self.ok

    def iter_lines(self) -> Iterator[str]:
        for result in self:
            yield f"{'REFUTED' if result.status == 'refuted' else result.status.capitalize():<9}{result.claim}"
            yield from (f"{'':<11}{line}" for line in result.details)

    def __str__(self) -> str:
        return "\n".join(self.iter_lines())


def prove_claims(model: Ensemble, texts: Iterable[str], timeout: float) -> ProofResult:
    """Decide each claim in `texts`, with `timeout` seconds for each."""
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise OptionError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    claims = [parse_claim(text, model) for text in texts]
    if not claims:
        raise OptionError('There is no claim to prove. Give one such as "if age is below 18 then decline".')
    return ProofResult([_ClaimProver(model, claim, timeout).decide_claim() for claim in claims], model.fingerprint)


class _ClaimProver:
    """A claim about two rows gets a copy of its feature at `_second_index`, and shares all the others."""

    def __init__(self, model: Ensemble, claim: Claim, timeout: float) -> None:
        self._model = model
        self._claim = claim
        self._timeout = timeout
        features = claim.schema.features
        self._second_index = len(features)
        named = [atom.feature_index for formula in (claim.conditions, claim.conclusion) for atom in iter_atoms(formula)]
        self._indices = sorted({*model.input_indices, *named} - {SCORE_INDEX})
        self._is_pair = claim.kind in _PAIR_KINDS and claim.feature_index in model.input_indices
        if self._is_pair:
            features += (features[claim.feature_index or 0],)
        self._problem = Problem(replace(claim.schema, features=features), timeout)
        self._encoder = self._problem.encoder
        self._first = EncodedModel(self._problem, model)
        self._second = EncodedModel(self._problem, model, self._map_to_second_row)

    def _map_to_second_row(self, index: int, condition: Condition) -> tuple[int, Condition]:
        return self._second_index if index == self._claim.feature_index else index, condition

    def decide_claim(self) -> ClaimResult:
        claim = self._claim
        problem = self._problem
        required = [self._first.encode_formula(claim.conditions)]
        feasibility = problem.solve(required).status if required != [TRUE] else "found"
        if feasibility == "impossible":
            raise OptionError(f"No row can meet the conditions of the claim {claim.text!r}, so it says nothing.")
        if self._is_pair:
            required.append(self._second.encode_formula(claim.conditions))
        required.append(self._encode_violation())
        if self._is_pair and claim.kind != "no effect":
            required.append(self._encode_increase(claim.feature_index or 0))
        sign = self._find_search_direction()
        objective = sum_choices(self._first.list_choices(self._model.scorer.event_score_index, sign)) if sign else None
        indices = [*self._indices, *([self._second_index] if self._is_pair else [])]
        decoder = RowDecoder(problem, indices, collect_histograms(self._model))
        assignment = None
        if self._model.scorer.n_leaves > _MAX_DIRECT_LEAVES and not (self._is_pair or self._model.scorer.is_standalone):
            assignment = self._try_extreme_rows(required, decoder)
        if assignment is None:
            solution = problem.solve(required, objective)
            if solution.status == "impossible" and feasibility == "found":
                return ClaimResult(claim.text, "proved")
            if (assignment := solution.assignment) is None:
                return self._build_unknown_result(sign, solution.bound)
        return self._build_refutation(decoder.find_plausible_row(required, assignment, objective))

    def _try_extreme_rows(self, required: list[int], decoder: RowDecoder) -> Assignment | None:
        from treegen.analysis.proofs.local_search import iter_extreme_rows  # It loads numba.

        cells = {index: decoder.list_plausible_cells(index) for index in self._indices}
        values = {index: np.array(list(by_value), float) for index, by_value in cells.items()}
        for row in iter_extreme_rows(self._model, self._claim, values) if all(cells.values()) else ():
            pins = [self._encoder.encode_condition(index, cells[index][value]) for index, value in row.items()]
            if assignment := self._problem.solve([*required, *pins]).assignment:
                return assignment
        return None

    def _encode_violation(self) -> int:
        claim = self._claim
        if claim.kind == "satisfies":
            return -self._first.encode_formula(claim.conclusion)
        if claim.kind in ("is", "is not"):
            return self._first.predictions.get(claim.label, FALSE) * (-1 if claim.kind == "is" else 1)
        if not self._is_pair:
            return FALSE
        if claim.kind == "no effect":
            alternatives = [encode_outputs_differ(self._first, self._second)]
            if self._model.is_standalone or self._model.schema.classes:
                others = self._second.predictions
                alternatives += [
                    self._encoder.encode_and([literal, -others[label]])
                    for label, literal in self._first.predictions.items()
                ]
            return self._encoder.encode_or(alternatives)
        rows = (self._second, self._first) if claim.kind == "never rises" else (self._first, self._second)
        return self._encode_higher_output(*rows)

    def _encode_higher_output(self, high: EncodedModel, low: EncodedModel) -> int:
        """Return a literal for whether the claim's subject is greater in the row of `high` than in that of `low`."""
        scorer = self._model.scorer
        encoder = self._encoder
        index = scorer.event_score_index
        is_score = self._claim.subject == "the score"
        cutoff = scorer.transform.cutoff
        is_reversed = (
            not is_score and scorer.n_scores == 1 and cutoff is not None and cutoff.positive != scorer.schema.event
        )
        comparisons = [(index, low, high) if is_reversed else (index, high, low)]
        if scorer.transform.link == "softmax" and not is_score:  # Or another class's score falls.
            comparisons += [(other, low, high) for other in range(scorer.n_scores) if other != index]
        alternatives = []
        for score, a, b in comparisons:
            literal = encode_any_term_greater(self._problem, a.list_choices(score), b.list_choices(score))
            if literal != FALSE and not scorer.is_standalone:
                literal = encoder.encode_and([literal, encode_greater(a, score, b, score)])
            alternatives.append(literal)
        if is_score or scorer.is_standalone:
            return encoder.encode_or(alternatives)

        def evaluate(assignment: Assignment) -> bool:
            event = scorer.schema.event or 0
            return bool(high.compute_outputs(assignment)[event] > low.compute_outputs(assignment)[event])

        is_higher = self._problem.encode_comparison([*high.list_all_choices(), *low.list_all_choices()], None, evaluate)
        return encoder.encode_and([encoder.encode_or(alternatives), is_higher])

    def _encode_increase(self, index: int) -> int:
        """Return a literal for whether both values of feature `index` are in its order, and the second is no lower."""
        encoder = self._encoder
        feature = self._problem.schema.features[index]
        literals = []
        ordinary = [atom.condition for atom in exclude_values(index, Interval(missing=False), feature.special_values)]
        steps: list[Condition]
        if feature.is_categorical:
            codes = range(len(feature.categories))
            ordinary = [CategorySet(frozenset(codes), False, False)]
            steps = [CategorySet(frozenset(codes[start:]), False, False) for start in codes]
        for copy in (index, self._second_index):
            literals.append(encoder.encode_or(encoder.encode_condition(copy, part) for part in ordinary))
        if not feature.is_categorical:
            thresholds = {*encoder.list_thresholds(index), *encoder.list_thresholds(self._second_index)}
            steps = [Interval(threshold, math.inf, False) for threshold in sorted(thresholds)]
        for step in steps:
            first, second = (encoder.encode_condition(copy, step) for copy in (index, self._second_index))
            literals.append(encoder.encode_or([-first, second]))
        return encoder.encode_and(literals)

    def _find_search_direction(self) -> int:
        """Return 1 if the claim is an upper bound on a sum's score, -1 if it is a lower bound, and else 0."""
        conclusion = self._claim.conclusion
        is_bound = self._claim.kind == "satisfies" and not self._model.scorer.is_standalone
        if not (is_bound and isinstance(conclusion, AtomicFormula) and isinstance(conclusion.condition, Interval)):
            return 0
        return (conclusion.condition.low == -math.inf) - (conclusion.condition.high == math.inf)

    def _build_unknown_result(self, sign: int, bound: float) -> ClaimResult:
        details = (f"The solver did not finish in {self._timeout:g} s. A longer --timeout may decide it.",)
        if not sign:
            return ClaimResult(self._claim.text, "unknown", details=details)
        assert isinstance(self._claim.conclusion, AtomicFormula) and isinstance(
            self._claim.conclusion.condition, Interval
        )
        low, high, _ = self._claim.conclusion.condition
        min_score, max_score = self._model.scorer.compute_score_bounds()
        # The solver bounds only the rows that break the claim.
        bound = min(max(bound, high), max_score) if sign > 0 else max(min(-bound, low), min_score)
        text = f"So far: the score is at {'most' if sign > 0 else 'least'} about {format_rounded(bound)}."
        return ClaimResult(self._claim.text, "unknown", bound=bound, details=(*details, text))

    def _build_refutation(self, values: dict[int, Any]) -> ClaimResult:
        claim = self._claim
        features = claim.schema.features
        rows = [{features[index].name: values[index] for index in self._indices}]
        if self._is_pair:
            rows.append(rows[0] | {features[claim.feature_index or 0].name: values[self._second_index]})
        outputs = []
        for row in rows:
            encoded = {index: claim.schema.encode_feature(features[index], row) for index in self._indices}
            outputs.append(compute_row_outputs(self._model, self._model.encode_record(row)))
            encoded[SCORE_INDEX] = outputs[-1].score
            holds = claim.kind == "satisfies" and evaluate_formula(claim.conclusion, encoded)
            if holds or not evaluate_formula(claim.conditions, encoded):
                outputs.clear()
                break
        if not (outputs and _is_violation(claim, outputs)):
            raise TreegenError(f"Internal error: the solver's row {rows} does not refute the claim {claim.text!r}.")
        details = [f"{format_row(rows[0])} gives {format_outputs(self._model, outputs[0])}"]
        if self._is_pair:
            name = features[claim.feature_index or 0].name
            details.append(
                f"with {format_row({name: rows[1][name]})} it gives {format_outputs(self._model, outputs[1])}"
            )
        return ClaimResult(claim.text, "refuted", rows[0], rows[1] if self._is_pair else None, details=tuple(details))


def _is_violation(claim: Claim, outputs: list[RowOutputs]) -> bool:
    if claim.kind in ("is", "is not"):
        return (outputs[0].prediction == claim.label) == (claim.kind == "is not")
    if claim.kind == "no effect":
        return (outputs[0].prediction, outputs[0].outputs) != (outputs[1].prediction, outputs[1].outputs)
    if claim.kind == "satisfies":
        return True
    first, second = (item.score if claim.subject == "the score" else item.output for item in outputs)
    return second > first if claim.kind == "never rises" else second < first
