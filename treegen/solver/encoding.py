"""Encoding of conditions as propositional clauses, with one variable for each threshold of each feature.

A literal is a variable's number, or its negative for the negation. Categories are encoded like the integers that are
their codes. The variables of one feature imply each other in order, so every assignment describes some row.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise

from treegen.model.conditions import CategorySet, Condition, Interval, Region
from treegen.model.formulas import SCORE_INDEX, AtomicFormula, Formula, get_subject
from treegen.model.schema import UNSEEN, Feature, Schema

TRUE = 1
FALSE = -1

Assignment = Callable[[int], bool]  # Returns the value of a literal.


class _FeatureVariables:
    def __init__(self, feature: Feature, missing: int, *, is_integer: bool) -> None:
        self.feature = feature
        self.missing = missing  # The literal for a missing value. If it is true, the thresholds mean nothing.
        self.is_integer = is_integer
        self.thresholds: list[float] = []  # In ascending order.
        self.literals: list[int] = []  # For each threshold: whether the value is above it.
        self.min_value = -math.inf
        self.max_value = math.inf
        if feature.is_categorical:
            self.min_value = 0 if feature.kind == "boolean" else UNSEEN
            self.max_value = len(feature.categories) - 1


class ClauseEncoder:
    """Builds `clauses`, in which each returned literal is equivalent to what it encodes."""

    def __init__(self, schema: Schema, *, has_integer_score: bool = False) -> None:
        self.clauses: list[list[int]] = [[TRUE]]
        self.n_variables = 1
        # Each condition's literal as a sum of literals, given that a missing value is above no threshold.
        self.linear_forms: dict[int, list[tuple[int, float]]] = {}
        self.linear_clauses: set[int] = set()  # The indices of the clauses that a linear program has as equations.
        self._schema = schema
        self._has_integer_score = has_integer_score
        self._features: dict[int, _FeatureVariables] = {}
        self._conjunctions: dict[frozenset[int], int] = {}

    def create_variable(self) -> int:
        self.n_variables += 1
        return self.n_variables

    def encode_and(self, literals: Iterable[int]) -> int:
        operands = frozenset(literals) - {TRUE}
        if FALSE in operands:
            return FALSE
        if len(operands) < 2:
            return next(iter(operands), TRUE)
        if operands not in self._conjunctions:
            result = self._conjunctions[operands] = self.create_variable()
            self.clauses += [[-result, operand] for operand in operands]
            self.clauses.append([result, *(-operand for operand in operands)])
        return self._conjunctions[operands]

    def encode_or(self, literals: Iterable[int]) -> int:
        return -self.encode_and(-literal for literal in literals)

    def encode_at_least(self, literals: Sequence[int], count: int) -> int:
        reached = [TRUE, *[FALSE] * count]  # Whether at least this many of the literals so far are true.
        for literal in literals:
            reached[1:] = [self.encode_or([old, self.encode_and([fewer, literal])]) for fewer, old in pairwise(reached)]
        return reached[count]

    def list_defined_variables(self) -> list[int]:
        """Return the variables whose values follow from the others."""
        return list(self._conjunctions.values())

    def encode_choice(self, condition: int, if_true: int, if_false: int) -> int:
        if abs(if_true) == TRUE:
            return if_true * self.encode_or([condition, if_true * if_false])
        return self.encode_or([self.encode_and([condition, if_true]), self.encode_and([-condition, if_false])])

    def encode_formula(self, formula: Formula) -> int:
        if isinstance(formula, AtomicFormula):
            return self.encode_condition(formula.feature_index, formula.condition)
        literals = [self.encode_formula(operand) for operand in formula.operands]
        return self.encode_and(literals) if formula.is_conjunction else self.encode_or(literals)

    def encode_condition(self, index: int, condition: Condition) -> int:
        variables = self._get_variables(index)
        if isinstance(condition, Interval):
            ranges = [condition[:2]] if condition.has_values else []
        else:
            runs = [list(run) for _, run in groupby(enumerate(sorted(condition.codes)), lambda item: item[1] - item[0])]
            ranges = [(run[0][1] - 1, run[-1][1]) for run in runs]
        bounds = [(self._encode_above(variables, low), self._encode_above(variables, high)) for low, high in ranges]
        first_clause = len(self.clauses)
        is_negated = isinstance(condition, CategorySet) and condition.negated
        is_listed = self.encode_or(self.encode_and([above_low, -above_high]) for above_low, above_high in bounds)
        is_member = -is_listed if is_negated else is_listed
        missing = variables.missing
        literal = self.encode_or([missing, is_member]) if condition.missing else self.encode_and([-missing, is_member])

        terms = [(missing, float(condition.missing)), (-missing, float(is_negated))]
        sign = -1.0 if is_negated else 1.0
        for above_low, above_high in bounds:
            terms += [
                (-missing if item == TRUE else item, unit) for item, unit in ((above_low, sign), (above_high, -sign))
            ]
        self.linear_forms[literal] = terms
        self.linear_clauses.update(range(first_clause, len(self.clauses)))
        return literal

    def list_exclusive_pairs(self) -> list[tuple[int, int]]:
        """Return the literals for a missing value and for the lowest threshold, as `linear_forms` assumes."""
        return [
            (variables.missing, variables.literals[0]) for variables in self._features.values() if variables.literals
        ]

    def list_thresholds(self, index: int) -> list[float]:
        return list(self._get_variables(index).thresholds)

    def list_missing_literals(self) -> list[int]:
        return [variables.missing for variables in self._features.values()]

    def decode_region(self, assignment: Assignment) -> Region:
        """Return conditions on the encoded features, under which every literal has its value in `assignment`."""
        region: Region = {}
        for index, variables in self._features.items():
            is_categorical = variables.feature.is_categorical
            if assignment(variables.missing):
                region[index] = CategorySet(negated=False) if is_categorical else Interval(math.inf, math.inf)
                continue
            position = bisect_left(variables.literals, True, key=lambda literal: not assignment(literal))
            low = variables.thresholds[position - 1] if position else -math.inf
            high = variables.thresholds[position] if position < len(variables.thresholds) else variables.max_value
            region[index] = (
                CategorySet(frozenset({int(high)}), False, False) if is_categorical else Interval(low, high, False)
            )
        return region

    def _get_variables(self, index: int) -> _FeatureVariables:
        if index not in self._features:
            is_score = index == SCORE_INDEX
            self._features[index] = _FeatureVariables(
                get_subject(self._schema, index),
                FALSE if is_score else self.create_variable(),
                is_integer=is_score and self._has_integer_score,
            )
        return self._features[index]

    def _encode_above(self, variables: _FeatureVariables, threshold: float) -> int:
        if threshold == -math.inf or threshold < variables.min_value:
            return TRUE
        if threshold >= variables.max_value:
            return FALSE
        if variables.is_integer:
            threshold = float(math.floor(threshold))
        position = bisect_left(variables.thresholds, threshold)
        if variables.thresholds[position : position + 1] != [threshold]:
            literal = self.create_variable()
            if position:
                self.clauses.append([-literal, variables.literals[position - 1]])
            if position < len(variables.literals):
                self.clauses.append([-variables.literals[position], literal])
            variables.thresholds.insert(position, threshold)
            variables.literals.insert(position, literal)
        return variables.literals[position]
