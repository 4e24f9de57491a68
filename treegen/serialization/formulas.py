"""Conversion between a rule's formula and its record in a model file."""

import math

from msgspec import Struct

from treegen.model import formulas
from treegen.model.conditions import CategorySet, Interval
from treegen.model.formulas import SCORE_INDEX, AtomicFormula, CompoundFormula, Formula, OutputCondition
from treegen.model.schema import Schema
from treegen.serialization.integrity import require_valid

_MAX_NESTING = 50


class StoredFormula(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """It has `all`, `any`, `column`, or none of them for a condition on the inner model's score."""

    all: list[StoredFormula] | None = None
    any: list[StoredFormula] | None = None
    column: str | None = None
    above: float | None = None
    at_most: float | None = None
    categories: list[str | float] | None = None  # An empty list that is not negated matches no value of any column.
    negated: bool = False
    missing: bool = False
    written: StoredFormula | None = None  # Its `column` is the subject, such as "the probability".


def serialize_formula(schema: Schema, formula: Formula) -> StoredFormula:
    if isinstance(formula, CompoundFormula):
        operands = [serialize_formula(schema, operand) for operand in formula.operands]
        return StoredFormula(all=operands) if formula.is_conjunction else StoredFormula(any=operands)
    feature = formulas.get_subject(schema, formula.feature_index)
    condition = formula.condition
    if isinstance(condition, CategorySet):
        categories = [feature.categories[code] for code in sorted(condition.codes)]
        return StoredFormula(
            column=feature.name, categories=categories, negated=condition.negated, missing=condition.missing
        )
    stored = _serialize_interval(None if formula.feature_index == SCORE_INDEX else feature.name, condition)
    stored.written = formula.written and _serialize_interval(*formula.written)
    return stored


def _serialize_interval(column: str | None, interval: Interval) -> StoredFormula:
    if not interval.has_values:
        return StoredFormula(column=column, categories=[], missing=interval.missing)
    above, at_most = (bound if math.isfinite(bound) else None for bound in (interval.low, interval.high))
    return StoredFormula(column=column, above=above, at_most=at_most, missing=interval.missing)


def deserialize_formula(
    schema: Schema, indices: dict[str | None, int], stored: StoredFormula, depth: int = 0
) -> Formula:
    """Return the formula. `indices` has the feature index of each column name, and of None if there is a score."""
    require_valid(depth <= _MAX_NESTING, f"a condition is nested more than {_MAX_NESTING} deep")
    if stored.all is not None or stored.any is not None:
        operands = [deserialize_formula(schema, indices, item, depth + 1) for item in stored.all or stored.any or ()]
        require_valid(len(operands) > 1, "`all` or `any` has fewer than 2 conditions")
        return CompoundFormula(stored.all is not None, tuple(operands))

    require_valid(stored.column in indices, f"a rule tests the unknown column {stored.column!r}")
    index = indices[stored.column]
    feature = formulas.get_subject(schema, index)
    message = f"a condition on {feature.name!r} is inconsistent"
    if feature.is_categorical:
        codes = frozenset(feature.category_codes.get(category, -1) for category in stored.categories or ())
        require_valid(stored.categories is not None and -1 not in codes, message)
        atom = AtomicFormula(index, CategorySet(codes, stored.negated, stored.missing))
    else:
        require_valid(not stored.categories and not stored.negated, message)
        if scale := feature.time_scale:
            bounds = [bound for bound in (stored.above, stored.at_most) if bound is not None]
            require_valid(all(x.is_integer() and scale.min_value < x < scale.max_value for x in bounds), message)
        written = None
        if stored.written:
            written = OutputCondition(str(stored.written.column), _deserialize_interval(stored.written))
        atom = AtomicFormula(index, _deserialize_interval(stored), written)
    require_valid(
        formulas.combine_formulas(schema, [atom], is_conjunction=True) is atom, message
    )  # It is not constant.
    return atom


def _deserialize_interval(stored: StoredFormula) -> Interval:
    if stored.categories is not None:
        return Interval(math.inf, math.inf, stored.missing)
    low = -math.inf if stored.above is None else stored.above
    return Interval(low, math.inf if stored.at_most is None else stored.at_most, stored.missing)
