"""Resolves a policy's columns to features, and its predicates to conditions on those features."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from treegen.errors import find_closest_match
from treegen.model import values
from treegen.model.conditions import CategorySet, Condition, Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import SCORE_INDEX, AtomicFormula, Formula, OutputCondition, combine_formulas
from treegen.model.schema import VALUE_PARSERS, ColumnFormat, Feature, FeatureKind, Schema
from treegen.model.score_conditions import convert_output_interval
from treegen.model.values import format_number
from treegen.policy import ast
from treegen.policy.ast import Policy, PolicyError, PolicyLiteral, PolicyPredicate, PredicateGroup, format_suggestion
from treegen.policy.lexer import parse_boolean, parse_number, parse_probability, quote_if_needed
from treegen.utils.logging import log_warning
from treegen.utils.names import find_unique_match, fold_column_name

_EQUALITY_OPERATORS = ("in", "not_in", "missing", "present")
_TIME_PATTERNS: dict[FeatureKind, str] = {
    "date": "[0-9]{4}-[0-9]{2}-[0-9]{2}",
    "timestamp": values.DATE_PATTERN,
    "month": "[0-9]{4}-(0[1-9]|1[0-2])",
    "time": values.CLOCK_PATTERN,
}
# The values that "is 0" and "is 1" match in a column that the policy declares as an indicator.
INDICATOR_SPANS = ((-math.inf, 0.0), (0.0, math.inf))
_MISSING_SYNONYMS = ("null", "empty", "blank", "nan", "n/a", "nil", "undefined")
_COMPARISON_PATTERN = re.compile(
    r"(.* )?(than|equal|equals)( .*)?|(in|like|within|about|around|from|up to|minimum|maximum) [^a-z]*[0-9].*",
    re.IGNORECASE,
)
_PUNCTUATION_TRANSLATION = str.maketrans("\u2018\u2019\u2013\u2014\u00a0", "''-- ")


def normalize_typography(text: str) -> str:
    """Return `text` in NFC form, with typographic apostrophes, dashes and spaces replaced by ASCII."""
    return unicodedata.normalize("NFC", text).translate(_PUNCTUATION_TRANSLATION)


def match_column_name(name: str, names: Iterable[str]) -> str | None:
    """Find `name` in `names`. Letter case, spaces and underscores matter only if the match is otherwise ambiguous."""
    return find_unique_match(name, names, lambda text: fold_column_name(normalize_typography(text)))


def is_fully_declared(policy: Policy, column: ast.ColumnDeclaration) -> bool:
    """Return whether the declaration of `column` is complete, so that nothing is inferred from data."""
    has_details = column.feature.column_format != ColumnFormat() or bool(column.feature.categories)
    return not column.is_spare and (bool(policy.fingerprint) or has_details)


class ColumnResolver:
    """The features of a policy, given the features inferred from a table (`known`) and all its column names.

    With `keep_known`, the known features keep their indices and category codes, whatever the policy declares. So do
    the inputs of `inner`, the model that the policy decides on.
    """

    def __init__(
        self,
        policy: Policy,
        known: Sequence[Feature],
        table_columns: Sequence[str],
        *,
        keep_known: bool = False,
        inner: Ensemble | None = None,
    ) -> None:
        self._policy = policy
        self._inner = inner
        by_name = {feature.name: feature for feature in known}
        if keep_known:
            names = list(by_name)
        else:
            names = [*policy.columns, *(table_columns or policy.table_columns)]
            declared = {
                name: column.feature
                for name, column in policy.columns.items()
                if name not in by_name or is_fully_declared(policy, column)
            }
            by_name = {name: column.feature for name, column in policy.columns.items()} | by_name | declared
        self._has_all_names = keep_known or bool(table_columns or policy.table_columns)
        if inner:
            inner_features = {feature.name: feature for feature in inner.schema.features}
            by_name = inner_features | by_name | {feature.name: feature for feature in inner.inputs}
            other_names = [*names, *inner.metadata.columns]
            names = [*inner_features, *(name for name in other_names if not match_column_name(name, inner_features))]
        self._names = list(dict.fromkeys(names))

        self._resolved_names: dict[str, str] = {}
        predicates_by_name: dict[str, list[PolicyPredicate]] = {}
        for predicate in policy.iter_predicates():
            if predicate.column not in self._resolved_names:
                self._resolved_names[predicate.column] = self._resolve_name(predicate)
            predicates_by_name.setdefault(self._resolved_names[predicate.column], []).append(predicate)
        for name, predicates in predicates_by_name.items():
            by_name[name] = self._add_categories(by_name.get(name) or _infer_feature(name, predicates), predicates)
        for name, column in policy.columns.items():
            if (
                column.is_spare
                and name not in predicates_by_name
                and not keep_known
                and column.feature.kind != "boolean"
            ):
                by_name[name] = replace(column.feature, column_format=ColumnFormat(percent=None))
        self.features = tuple(by_name.values())
        self._schema = Schema(self.features, "")
        self._index_by_name = {name: index for index, name in enumerate(by_name)}

    def warn_about_special_values(self) -> None:
        """Warn where a range includes a special value that no condition on its column names."""
        predicates = [(self.get_feature(item.column), item) for item in self._policy.iter_predicates()]
        predicates = [(feature, item) for feature, item in predicates if feature.special_values]
        handled = {(feature.name, parse_number(value)) for feature, item in predicates for value in item.values}
        for feature, predicate in predicates:
            for value in feature.special_values if predicate.values else ():
                is_included = any(item.contains(value) for item in _build_conditions(feature, predicate))
                if is_included and (feature.name, value) not in handled:
                    handled.add((feature.name, value))
                    remedy = f"To leave that out, add: and {quote_if_needed(feature.name)} is not {value:g}"
                    log_warning(
                        f"The condition on {feature.name!r} in {ast.format_location(predicate.line)} includes its "
                        f"special value {value:g}. {remedy}"
                    )

    def get_feature(self, written_name: str) -> Feature:
        """Return the feature that a predicate of the policy names as `written_name`."""
        return self.features[self._index_by_name[self._resolved_names[written_name]]]

    def _resolve_name(self, predicate: PolicyPredicate) -> str:
        name = match_column_name(predicate.column, self._names)
        if (name or predicate.column) == self._policy.target:
            raise PolicyError(predicate.line, f"{predicate.column!r} is the target, so a rule cannot test it.")
        if name is not None:
            return name
        if predicate.names_score:
            remedy = """Add a line such as: use model "card.json". For a column of that name, put it in quotes."""
            raise PolicyError(predicate.line, f"{predicate.column!r} needs a model. {remedy}")
        if self._inner and (subject := f"the {predicate.column.lower()}") in ast.SCORE_SUBJECTS:
            raise PolicyError(predicate.line, f"There is no column {predicate.column!r}. Did you mean {subject!r}?")
        if self._has_all_names:
            message = f"There is no column {predicate.column!r}. {format_suggestion(predicate.column, self._names)}"
            if not isinstance(predicate.line, ast.ClaimLocation):
                message += f" For a new column, add a line such as: column {quote_if_needed(predicate.column)}: number"
            raise PolicyError(predicate.line, message)
        if self._inner:
            match = find_closest_match(predicate.column, self._names)
            hint = f" Did you mean {match!r}?" if match else ""
            if match or self._inner.metadata.rows or not self._inner.metadata.edited:  # Otherwise it had no table.
                log_warning(
                    f"The rules test {predicate.column!r}, which the model's training table does not have.{hint}"
                )
        self._names.append(predicate.column)
        return predicate.column

    def _add_categories(self, feature: Feature, predicates: list[PolicyPredicate]) -> Feature:
        """Add the categories that `predicates` name. If `feature` already has some, add only declared ones."""
        if feature.kind not in ("category", "numeric-category"):
            return feature
        for predicate in predicates:
            for value in predicate.values:
                if feature.kind == "category" and not value.is_quoted and value.text not in feature.category_codes:
                    _reject_ambiguous_category(value.text, predicate.line)
        referenced = dict.fromkeys(
            _parse_category(feature, value, predicate.line) for predicate in predicates for value in predicate.values
        )
        new_categories = [category for category in referenced if category not in feature.category_codes]
        if feature.categories:
            column = self._policy.columns.get(feature.name)
            new_categories = [item for item in new_categories if column and item in column.feature.categories]
        return replace(feature, categories=(*feature.categories, *new_categories))

    def build_formula(self, condition: PolicyPredicate | PredicateGroup) -> Formula:
        if isinstance(condition, PredicateGroup):
            operands = [self.build_formula(operand) for operand in condition.operands]
            return combine_formulas(self._schema, operands, is_conjunction=condition.connective == "and")
        if self._inner and condition.names_score:
            atoms = _build_score_atoms(self._inner, condition)
        else:
            index = self._index_by_name[self._resolved_names[condition.column]]
            feature = self.features[index]
            declaration = self._policy.columns.get(feature.name)
            if feature.is_indicator and not (declaration and declaration.feature.is_indicator):
                feature = replace(feature, is_indicator=False)
            atoms = [AtomicFormula(index, item) for item in _build_conditions(feature, condition)]
        return combine_formulas(self._schema, atoms, is_conjunction=False)


def _build_score_atoms(inner: Ensemble, predicate: PolicyPredicate) -> list[AtomicFormula]:
    """Return conditions on the score of `inner`, whose union is `predicate`."""
    subject = predicate.column.lower()
    validate_score_subject(inner, subject, predicate.line)
    if predicate.or_missing or not predicate.values:
        raise PolicyError(predicate.line, f"{subject.capitalize()} is never missing. Compare it with a number.")
    if subject == "the probability":
        literals = (PolicyLiteral(repr(parse_probability(value.text, predicate.line))) for value in predicate.values)
        predicate = predicate._replace(values=tuple(literals))
    intervals = [item for item in _build_conditions(Feature(subject), predicate) if isinstance(item, Interval)]
    if subject == "the score":
        return [AtomicFormula(SCORE_INDEX, interval) for interval in intervals]
    return [
        AtomicFormula(SCORE_INDEX, convert_output_interval(inner, interval), OutputCondition(subject, interval))
        for interval in intervals
    ]


def validate_score_subject(inner: Ensemble, subject: str, line: int) -> None:
    schema = inner.schema
    if subject == "the probability" and schema.is_regression:
        raise PolicyError(line, "The model predicts a number, and has no probability. Test 'the prediction'.")
    if subject == "the prediction" and schema.classes:
        raise PolicyError(line, "The model predicts a class. Test 'the probability' or 'the score'.")
    if schema.classes and schema.event is None and (inner.n_scores > 1 or subject == "the probability"):
        raise PolicyError(line, f"{subject.capitalize()} is the event's, and the model has none. Give it an --event.")
    if subject == "the probability" and inner.transform.link == "softmax":
        raise PolicyError(
            line,
            f"The probability depends on all {inner.n_scores} scores of this model, so no test of one score is "
            "equivalent to it. Test 'the score', which is the event's.",
        )


def _reject_ambiguous_category(text: str, line: int) -> None:
    """Raise an error if unquoted `text`, which is no known category, reads as a missing value or a comparison."""
    if text.lower() in _MISSING_SYNONYMS:
        remedy = "For a missing value, write 'is missing' or 'is not missing'."
        raise PolicyError(line, f"{remedy} If {text!r} is a category, quote it.")
    if _COMPARISON_PATTERN.fullmatch(text):
        remedy = "Use one such as 'is 5', 'is at least 5' or 'is one of a, b'. If it is a category, quote it."
        raise PolicyError(line, f"{text!r} is not a supported comparison. {remedy}")


def _infer_feature(name: str, predicates: list[PolicyPredicate]) -> Feature:
    """Infer the kind of column `name` from the literals that `predicates` compare it with."""
    literals = [value for predicate in predicates for value in predicate.values]
    if not literals:
        remedy = f"Add a line like: column {quote_if_needed(name)}: number"
        raise PolicyError(predicates[0].line, f"Cannot infer the kind of column {name!r} from the rules. {remedy}")
    comparisons = [predicate for predicate in predicates if predicate.operator not in _EQUALITY_OPERATORS]
    if all(not value.is_quoted and parse_boolean(value) is not None for value in literals):
        return Feature(name, "boolean", (0.0, 1.0))
    if all(not value.is_quoted and parse_number(value) is not None for value in literals):
        if not comparisons and any(map(_is_long_integer, literals)):
            return Feature(name, "category")  # As training reads a column of long codes.
        return Feature(name, "number" if comparisons else "numeric-category")
    if not comparisons:
        is_date = all(not value.is_quoted and re.fullmatch(_TIME_PATTERNS["date"], value.text) for value in literals)
        return Feature(name, "date" if is_date else "category")
    for candidates in (literals, comparisons[0].values[:1]):  # On a conflict, the first decides; a later one raises.
        for kind, pattern in _TIME_PATTERNS.items():
            if all(re.fullmatch(pattern, value.text) for value in candidates):
                return Feature(name, kind)
    return Feature(name, "number")


def _build_conditions(feature: Feature, predicate: PolicyPredicate) -> list[Condition]:
    """Return conditions whose union is `predicate`."""
    if predicate.operator == "missing":
        return [CategorySet(frozenset(), False, True) if feature.is_categorical else Interval(math.inf, math.inf, True)]
    if predicate.operator == "present":
        return [
            CategorySet(missing=predicate.or_missing)
            if feature.is_categorical
            else Interval(missing=predicate.or_missing)
        ]
    if not feature.is_categorical:
        spans = [_parse_literal_interval(feature, value, predicate.line) for value in predicate.values]
        if feature.is_indicator and predicate.operator in _EQUALITY_OPERATORS:
            spans = [INDICATOR_SPANS[int(span[1])] if span[1] in (0, 1) else span for span in spans]
        return [Interval(low, high, predicate.or_missing) for low, high in _compute_intervals(predicate, spans)]

    if predicate.operator not in _EQUALITY_OPERATORS and not feature.ordered:
        raise PolicyError(
            predicate.line,
            f"{feature.name!r} holds categories, which have no order. Test it with 'is', 'is not' or 'is one of', and "
            "put a category such as 'under 18' in quotes.",
        )
    codes = [_resolve_category_code(feature, value, predicate.line) for value in predicate.values]
    if predicate.operator not in _EQUALITY_OPERATORS:
        ((low, high),) = _compute_intervals(predicate, [(code - 1, code) for code in codes])
        codes = [code for code in range(len(feature.categories)) if low < code <= high]
    return [CategorySet(frozenset(codes), predicate.operator == "not_in", predicate.or_missing)]


def _compute_intervals(predicate: PolicyPredicate, spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the intervals (low, high] that satisfy `predicate`. `spans` has the interval of each of its literals."""
    low_bound, high_bound = spans[0]
    if predicate.operator == "in":
        return spans
    if predicate.operator == "not_in":
        edges = [-math.inf, *(edge for span in sorted(set(spans)) for edge in span), math.inf]
        return list(zip(edges[::2], edges[1::2], strict=True))
    intervals = {
        "below": (-math.inf, low_bound),
        "at_most": (-math.inf, high_bound),
        "above": (high_bound, math.inf),
        "at_least": (low_bound, math.inf),
        "between": (low_bound, spans[-1][1]),
    }
    return [intervals[predicate.operator]]


def _parse_literal_interval(feature: Feature, value: PolicyLiteral, line: int) -> tuple[float, float]:
    """Return the interval (low, high] of encoded values that equal `value`. A date with no time spans its day."""
    scale = feature.time_scale
    if scale is None:
        number = _parse_exact_number(feature, value, line)
        low_bound = math.nextafter(number, -math.inf)
        high_bound = number
        in_range = math.isfinite(low_bound)
    else:
        try:
            first = VALUE_PARSERS[feature.value_type](value.text, ())
        except values.InvalidValueError as error:
            raise PolicyError(line, f"Column {feature.name!r}: {error}.") from None
        is_day = feature.value_type == "date" and re.fullmatch(_TIME_PATTERNS["date"], value.text)
        low_bound = first - 1
        high_bound = first + values.SECONDS_PER_DAY - 1 if is_day else first
        in_range = scale.min_value < low_bound and high_bound < scale.max_value
    if not in_range:
        raise PolicyError(line, f"{value.text!r} is outside the range that a condition on {feature.name!r} can use.")
    return low_bound, high_bound


def _parse_exact_number(feature: Feature, value: PolicyLiteral, line: int) -> float:
    number = parse_number(value)
    if number is None:
        raise PolicyError(
            line,
            f"{value.text!r} is not a number, which column {feature.name!r} requires. Write numbers as 35000 or 0.5, "
            "with no unit, and dates as 2024-01-31.",
        )
    if _is_long_integer(value) and int(value.text) != number and value.text != format_number(number):
        raise PolicyError(
            line,
            f"{value.text} has more digits than the numeric column {feature.name!r} holds exactly, so it would match "
            f"other values too. If it is a code, add the line: column {quote_if_needed(feature.name)}: category",
        )
    return number + 0.0


def _is_long_integer(value: PolicyLiteral) -> bool:
    """Return whether `value` is an integer so large that a double cannot tell it from its neighbors."""
    digits = value.text.lstrip("+-")
    return digits.isdecimal() and float(digits) >= 2**53


def _parse_category(feature: Feature, value: PolicyLiteral, line: int) -> Any:
    if feature.kind == "numeric-category":
        return _parse_exact_number(feature, value, line)
    if feature.kind == "boolean":
        code = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}.get(value.text.lower())
        if code is None:
            raise PolicyError(line, f"{feature.name!r} is true or false, so it cannot be {value.text!r}.")
        return code
    if not value.text:
        raise PolicyError(line, "Empty text is a missing value. Write 'is missing'.")
    return value.text


def _resolve_category_code(feature: Feature, value: PolicyLiteral, line: int) -> int:
    category = _parse_category(feature, value, line)
    if category not in feature.category_codes and feature.kind == "category":
        category = find_unique_match(category, feature.category_codes, normalize_typography)
    if category not in feature.category_codes:
        categories = [str(feature.get_category(code)) for code in range(len(feature.categories))]
        hint = format_suggestion(value.text, categories)
        remedy = f"If it is new, list it with the others in a line that starts: column {quote_if_needed(feature.name)}:"
        raise PolicyError(line, f"{feature.name!r} has no category {value.text!r}. {hint} {remedy}")
    return feature.category_codes[category]
