"""Formulas: the conditions of a rule, joined by AND and OR."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from treegen.model import conditions
from treegen.model.conditions import Condition, Interval, Region
from treegen.model.formatting import format_bound, format_condition, format_value
from treegen.model.schema import Feature, Schema

# A decision policy tests its inner model's score like a numeric feature with this index, which no schema reaches.
SCORE_INDEX = 2**30
SCORE_FEATURE = Feature("the score", has_missing=False)


class OutputCondition(NamedTuple):
    """A condition on the inner model's output, as it was written before its conversion to one on the score."""

    subject: str  # "the probability" or "the prediction".
    interval: Interval


class AtomicFormula(NamedTuple):
    feature_index: int
    condition: Condition
    written: OutputCondition | None = None


class CompoundFormula(NamedTuple):
    is_conjunction: bool
    operands: tuple[AtomicFormula | CompoundFormula, ...]


Formula = AtomicFormula | CompoundFormula
ALWAYS = CompoundFormula(True, ())
NEVER = CompoundFormula(False, ())


def get_subject(schema: Schema, index: int) -> Feature:
    return SCORE_FEATURE if index == SCORE_INDEX else schema.features[index]


def get_subject_domain(schema: Schema, index: int) -> Condition:
    return Interval(missing=False) if index == SCORE_INDEX else conditions.get_feature_domain(schema.features[index])


def get_written_condition(schema: Schema, atom: AtomicFormula) -> tuple[Feature, Condition]:
    if atom.written:
        return Feature(atom.written.subject, has_missing=False), atom.written.interval
    return get_subject(schema, atom.feature_index), atom.condition


def iter_atoms(formula: Formula) -> Iterator[AtomicFormula]:
    if isinstance(formula, AtomicFormula):
        yield formula
    else:
        for operand in formula.operands:
            yield from iter_atoms(operand)


def list_conjuncts(formula: Formula) -> tuple[Formula, ...]:
    return formula.operands if isinstance(formula, CompoundFormula) and formula.is_conjunction else (formula,)


def evaluate_formula(formula: Formula, encoded: Mapping[int, float]) -> bool:
    """Return whether the record with the `encoded` values, by feature index, satisfies `formula`."""
    if isinstance(formula, AtomicFormula):
        return formula.condition.contains(encoded[formula.feature_index])
    for operand in formula.operands:
        if evaluate_formula(operand, encoded) != formula.is_conjunction:
            return not formula.is_conjunction
    return formula.is_conjunction


def negate_formula(formula: Formula) -> Formula:
    if isinstance(formula, CompoundFormula):
        return CompoundFormula(not formula.is_conjunction, tuple(map(negate_formula, formula.operands)))
    parts = conditions.list_complement(formula.condition)
    return CompoundFormula(False, tuple(AtomicFormula(formula.feature_index, part) for part in parts))


def build_region_formula(region: Region) -> Formula:
    atoms = tuple(AtomicFormula(index, condition) for index, condition in region.items())
    return atoms[0] if len(atoms) == 1 else CompoundFormula(True, atoms)


def combine_formulas(schema: Schema, formulas: Iterable[Formula], *, is_conjunction: bool) -> Formula:
    """Join `formulas`, merging the conditions on each feature where possible. No operand of the result is constant."""
    merge = conditions.intersect_conditions if is_conjunction else conditions.union_conditions
    operands: list[Formula] = []
    position_by_feature: dict[int, int] = {}
    flattened = list(_flatten_formulas(formulas, is_conjunction))
    for formula in _merge_ranges_into_unions(schema, flattened) if is_conjunction else flattened:
        if isinstance(formula, AtomicFormula) and not formula.written:
            position = position_by_feature.get(formula.feature_index)
            previous = None if position is None else operands[position]
            if isinstance(previous, AtomicFormula) and (merged := merge(previous.condition, formula.condition)):
                operands[position_by_feature[formula.feature_index]] = previous._replace(condition=merged)
                continue
            position_by_feature[formula.feature_index] = len(operands)
        operands.append(formula)

    operands = [_fold_constant(schema, operand) for operand in operands]
    identity, absorbing = (ALWAYS, NEVER) if is_conjunction else (NEVER, ALWAYS)
    if absorbing in operands:
        return absorbing
    operands = [operand for operand in operands if operand != identity]
    return operands[0] if len(operands) == 1 else CompoundFormula(is_conjunction, tuple(operands))


def _merge_ranges_into_unions(schema: Schema, conjuncts: list[Formula]) -> list[Formula]:
    """Intersect the conjuncts on each feature that has a range with excluded values, so that they form one union."""
    indices = {item.atom.feature_index for item in map(find_punctured_range, conjuncts) if item}
    if not indices:
        return conjuncts
    merged: list[Formula] = []
    position_by_feature: dict[int, int] = {}
    for conjunct in conjuncts:
        atoms = list(iter_atoms(conjunct))
        index = atoms[0].feature_index if atoms else -1
        is_union = isinstance(conjunct, AtomicFormula) or conjunct.operands == tuple(atoms)
        if not (
            index in indices and is_union and all(atom.feature_index == index and not atom.written for atom in atoms)
        ) or (position := position_by_feature.setdefault(index, len(merged))) == len(merged):
            merged.append(conjunct)
        else:
            parts = (
                AtomicFormula(index, conditions.intersect_conditions(first.condition, second.condition))
                for first in iter_atoms(merged[position])
                for second in atoms
            )
            nonempty = [part for part in parts if not conditions.is_empty(part.condition)]
            merged[position] = combine_formulas(schema, nonempty, is_conjunction=False)
    return merged


def _flatten_formulas(formulas: Iterable[Formula], is_conjunction: bool) -> Iterator[Formula]:
    for formula in formulas:
        if isinstance(formula, CompoundFormula) and formula.is_conjunction == is_conjunction:
            yield from formula.operands
        else:
            yield formula


def _fold_constant(schema: Schema, formula: Formula) -> Formula:
    if isinstance(formula, CompoundFormula):
        return formula
    domain = get_subject_domain(schema, formula.feature_index)
    overlap = conditions.intersect_conditions(domain, formula.condition)
    if conditions.is_empty(overlap):
        return NEVER
    return ALWAYS if overlap == domain else formula


def format_conjuncts(schema: Schema, formula: Formula) -> list[str]:
    """Return the text of each condition that `formula` joins with AND. ALWAYS has none."""
    conjuncts = list_conjuncts(formula)
    return [format_formula(schema, conjunct, needs_brackets=len(conjuncts) > 1) for conjunct in conjuncts]


def format_formula(schema: Schema, formula: Formula, *, needs_brackets: bool = False) -> str:
    if isinstance(formula, AtomicFormula):
        return format_condition(*get_written_condition(schema, formula))
    if punctured := find_punctured_range(formula):
        feature, interval = get_written_condition(schema, punctured.atom)
        excluded = ", ".join(format_bound(feature, value) for value in punctured.excluded)
        text = f"{format_condition(feature, interval)} (not {excluded})"
        if interval.has_all_values:
            phrase = "is not" if len(punctured.excluded) == 1 else "is not one of"
            text = f"{format_value(feature.name)} {phrase} {excluded}{' (or is missing)' if interval.missing else ''}"
        needs_brackets = needs_brackets and bool(punctured.others)
        texts = [text, *(format_formula(schema, atom) for atom in punctured.others)]
    else:
        texts = [format_formula(schema, operand, needs_brackets=True) for operand in formula.operands]
    text = (" and " if formula.is_conjunction else " or ").join(texts)
    return f"({text})" if needs_brackets else text


def describe_formula(schema: Schema, formula: Formula) -> tuple[object, ...]:
    """Return a key that is equal for formulas that test the same values, whatever the schema's indices and codes."""
    if isinstance(formula, CompoundFormula):
        return formula.is_conjunction, *(describe_formula(schema, operand) for operand in formula.operands)
    feature = get_subject(schema, formula.feature_index)
    condition = formula.condition
    if isinstance(condition, Interval):
        bounds = (condition.low + 0.0, condition.high + 0.0) if condition.has_values else (math.inf, math.inf)
        return feature.name, feature.value_type, *bounds, condition.missing
    aliases = tuple(sorted(feature.list_aliases(condition.codes)))
    return feature.name, feature.value_type, aliases, condition.negated, condition.missing


class PuncturedRange(NamedTuple):
    """A range of one numeric feature without the `excluded` values, or else any of `others`."""

    atom: AtomicFormula
    excluded: list[float]
    others: list[AtomicFormula]


def find_punctured_range(formula: Formula) -> PuncturedRange | None:
    """Return `formula` as a range with excluded values, if it joins intervals that only single values separate."""
    if isinstance(formula, AtomicFormula) or formula.is_conjunction:
        return None
    atoms = [item for item in formula.operands if isinstance(item, AtomicFormula) and not item.written]
    intervals = sorted(atom.condition for atom in atoms if isinstance(atom.condition, Interval))
    if len(intervals) != len(formula.operands) or len({atom.feature_index for atom in atoms}) != 1:
        return None
    ranges = [item for item in intervals if item.has_values and not item.is_point]
    gaps = [Interval(first.high, second.low) for first, second in pairwise(ranges)]
    if not gaps or not all(gap.is_point for gap in gaps):
        return None
    index = atoms[0].feature_index
    hull = Interval(ranges[0].low, ranges[-1].high, any(item.missing for item in intervals))
    others = [AtomicFormula(index, item._replace(missing=False)) for item in intervals if item.is_point]
    return PuncturedRange(AtomicFormula(index, hull), [gap.high for gap in gaps], others)


def exclude_values(index: int, interval: Interval, values: Iterable[float]) -> list[AtomicFormula]:
    """Return conditions on feature `index` whose union is `interval` without the ascending `values`."""
    parts = []
    for value in filter(interval.contains, values):
        parts.append(Interval(interval.low, math.nextafter(value, -math.inf), False))
        interval = interval._replace(low=value)
    return [AtomicFormula(index, part) for part in (*parts, interval) if not conditions.is_empty(part)]


def map_atoms(schema: Schema, formula: Formula, convert: Callable[[AtomicFormula], Formula]) -> Formula:
    """Return `formula` with each atom replaced by its conversion, which is over `schema`."""
    if isinstance(formula, AtomicFormula):
        return convert(formula)
    operands = (map_atoms(schema, operand, convert) for operand in formula.operands)
    return combine_formulas(schema, operands, is_conjunction=formula.is_conjunction)
