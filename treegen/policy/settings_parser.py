"""Parses the lines of a policy that are not rules: target, column declarations, scoring and probabilities."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from treegen.errors import find_closest_match
from treegen.model.schema import ColumnFormat, Feature, FeatureKind
from treegen.model.values import is_numeric_marker
from treegen.policy import ast, refit_settings
from treegen.policy.ast import ClassAmount, ColumnDeclaration, Policy, PolicyError, RuleProbabilities
from treegen.policy.lexer import TokenStream, parse_number, parse_probability

MAX_POINTS = 10**15  # Far enough below 2**53 that a written amount is exact.
_MAX_RULE_NUMBER = 10**9

KIND_BY_KEYWORD: dict[str, FeatureKind] = {
    "number": "number",
    "category": "category",
    "code": "numeric-category",
    "boolean": "boolean",
    "date": "date",
    "timestamp": "timestamp",
    "month": "month",
    "time": "time",
    "duration": "duration",
}
# Modifiers that may follow a column after a semicolon, with the `ColumnFormat` or `Feature` field and value they set.
FORMAT_MODIFIERS: dict[str, tuple[str, object]] = {
    "decimal point": ("decimal", "point"),
    "decimal comma": ("decimal", "comma"),
    "percent unknown": ("percent", None),
    "percent": ("percent", True),
    "day first": ("date_order", "dmy"),
    "month first": ("date_order", "mdy"),
}
FEATURE_MODIFIERS: dict[str, tuple[str, object]] = {
    "in order": ("ordered", True),
    "numbered": ("has_integer_name", True),
    "no gaps in training": ("has_missing", False),
    "indicator": ("is_indicator", True),
}


def is_setting_next(tokens: TokenStream) -> bool:
    return any(map(tokens.is_next, (*_REPEATABLE_SETTINGS, *_UNIQUE_SETTINGS)))


def read_setting(tokens: TokenStream, policy: Policy) -> None:
    if name := tokens.accept(*_REPEATABLE_SETTINGS):
        _REPEATABLE_SETTINGS[name](tokens, policy)
    elif name := tokens.accept(*_UNIQUE_SETTINGS):
        if earlier := policy.setting_lines.get(name):
            raise PolicyError(tokens.line, f"'{name}' was already given, on {ast.format_location(earlier)}.")
        policy.setting_lines[name] = tokens.line
        tokens.accept(":")
        _UNIQUE_SETTINGS[name](tokens, policy)
    else:
        first_word = tokens.read_literal("a rule that starts with 'if' or 'otherwise'").text.partition(" ")[0]
        match = find_closest_match(first_word, ["if", "otherwise", *_UNIQUE_SETTINGS, *_REPEATABLE_SETTINGS])
        hint = f"Did you mean {match!r}?" if match else "A rule starts with 'if' or 'otherwise', and a comment with #."
        raise PolicyError(tokens.line, f"A line cannot start with {first_word[:60]!r}. {hint}")


def read_rule_number(tokens: TokenStream) -> int:
    number = tokens.read_number("a rule's number")
    if not (number.is_integer() and 1 <= number <= _MAX_RULE_NUMBER):
        raise PolicyError(tokens.line, f"Rule numbers are integers from 1 to {_MAX_RULE_NUMBER:,}; got {number:.15g}.")
    return int(number)


def read_points(tokens: TokenStream, sign: int = 1) -> list[ClassAmount]:
    """Read `41 points` or `3 points for a, -2 points for b`, and multiply each amount by `sign`."""
    amounts = []
    while True:
        points = tokens.read_number("a number of points")
        if not abs(points) <= MAX_POINTS:
            raise PolicyError(
                tokens.line, f"Points must have at most 15 digits before the decimal point; got {points!r}."
            )
        tokens.accept("points", "point")
        label = tokens.read_literal("a class", until=("because",)) if tokens.accept("for") else None
        amounts.append(ClassAmount(sign * points + 0.0, label))
        if not tokens.accept(","):
            return amounts


def _read_target(tokens: TokenStream, policy: Policy) -> None:
    policy.target = tokens.read_literal("the target's name").text
    while tokens.accept(";"):
        policy.target_format = _read_format_modifier(tokens, policy.target_format)


def _read_classes(tokens: TokenStream, policy: Policy) -> None:
    if tokens.accept("any number"):
        policy.is_regression = True
    else:
        policy.classes = tokens.read_literals("a class")


def _read_event(tokens: TokenStream, policy: Policy) -> None:
    policy.event = tokens.read_literal("a class")


def _read_strings(tokens: TokenStream, expected: str) -> tuple[str, ...]:
    return tuple(value.text for value in tokens.read_literals(expected))


def _read_missing_markers(tokens: TokenStream, policy: Policy) -> None:
    policy.missing_markers = _read_strings(tokens, "a word that means missing")
    for marker in policy.missing_markers:
        if is_numeric_marker(marker):
            raise PolicyError(
                tokens.line,
                f"'missing values' takes words, and {marker!r} is a number, which generated code would read as that "
                f"number. Write a rule for it instead, such as: if COLUMN is {marker} then ...",
            )


def _read_text_markers(tokens: TokenStream, policy: Policy) -> None:
    policy.text_markers = _read_strings(tokens, "a word that means missing")


def _read_model_path(tokens: TokenStream, policy: Policy) -> None:
    if not tokens.is_at_end:
        policy.inner_source = Path(tokens.read_literal("the path of a model file, in double quotes").text)


def _read_kind(tokens: TokenStream, policy: Policy) -> None:
    tokens.expect("rule list")


def _read_table_name(tokens: TokenStream, policy: Policy) -> None:
    policy.table = tokens.read_literal("a table's name").text


def _read_table_columns(tokens: TokenStream, policy: Policy) -> None:
    policy.table_columns = _read_strings(tokens, "a column's name")


def _read_base_points(tokens: TokenStream, policy: Policy) -> None:
    policy.base_points = read_points(tokens)


def _read_score_cutoff(tokens: TokenStream, policy: Policy) -> None:
    label = tokens.read_literal("a class", until=("if",))
    tokens.expect("if the total is")
    comparison = tokens.accept("at least", "above")
    if comparison is None:
        raise tokens.build_syntax_error("'at least' or 'above'")
    score = tokens.read_number("a number of points")
    policy.score_cutoff = ast.CutoffDeclaration(label, score, inclusive=comparison == "at least")
    tokens.accept("points")


def _read_minimum(tokens: TokenStream, policy: Policy) -> None:
    if (minimum := tokens.read_number("0")) != 0:
        raise PolicyError(tokens.line, f"The only minimum is 0; got {minimum:g}. For another, use 'use model'.")


def _read_scale(tokens: TokenStream, policy: Policy) -> None:
    policy.scale = tokens.read_number("a number")
    if tokens.accept("points at odds of"):
        scale = {"base_score": policy.scale, "base_odds": tokens.read_number("the odds against the event")}
        tokens.expect("to 1 ,")
        scale["pdo"] = tokens.read_number("a number of points")
        tokens.expect("points to double the odds")
        refit_settings.store_setting(tokens, policy, bank_scale=scale)
        return
    policy.has_log_link = bool(tokens.accept("points to double the prediction"))
    if policy.scale <= 1e-290:
        raise PolicyError(tokens.line, f"The scale must be above zero; got {policy.scale:g}.")


def _read_fingerprint(tokens: TokenStream, policy: Policy) -> None:
    policy.fingerprint, _, policy.checksum = tokens.read_literal("a model's fingerprint").text.partition(" ")


def _read_column(tokens: TokenStream, policy: Policy, *, is_spare: bool = False) -> None:
    name = tokens.read_literal("a column's name", until=("is",)).text
    if name in policy.columns:
        raise PolicyError(tokens.line, f"Column {name!r} was already declared, on line {policy.columns[name].line}.")
    tokens.accept(":", "is a", "is")
    kind = tokens.accept(*KIND_BY_KEYWORD)
    if kind is None:
        raise tokens.build_syntax_error(f"a kind of column ({', '.join(KIND_BY_KEYWORD)})")
    feature = Feature(name, KIND_BY_KEYWORD[kind], (0.0, 1.0) if kind == "boolean" else ())
    if kind in ("category", "code") and tokens.accept("of"):
        feature = replace(feature, categories=_read_categories(tokens, feature))
    while tokens.accept(";"):
        if modifier := tokens.accept(*FEATURE_MODIFIERS):
            feature = replace(feature, **dict([FEATURE_MODIFIERS[modifier]]))  # type: ignore[arg-type]
        elif kind == "number" and tokens.accept("special"):
            codes = _read_categories(tokens, feature)
            feature = replace(feature, special_values=tuple(sorted(code + 0.0 for code in codes)))  # type: ignore[operator]
        else:
            feature = replace(feature, column_format=_read_format_modifier(tokens, feature.column_format))
    if feature.has_integer_name and not (name.isascii() and name.removeprefix("-").isdigit() and len(name) <= 18):
        raise PolicyError(tokens.line, f"'numbered' requires an integer column name; got {name!r}.")
    policy.columns[name] = ColumnDeclaration(tokens.line, feature, is_spare)


def _read_spare_column(tokens: TokenStream, policy: Policy) -> None:
    _read_column(tokens, policy, is_spare=True)


def _read_categories(tokens: TokenStream, feature: Feature) -> tuple[object, ...]:
    values = tokens.read_literals("a category")
    categories = tuple(value.text if feature.kind == "category" else parse_number(value) for value in values)
    if None in categories:
        raise PolicyError(tokens.line, f"A code is a number, and {values[categories.index(None)].text!r} is not.")
    if "" in categories or len(set(categories)) < len(categories):
        raise PolicyError(tokens.line, f"A category of {feature.name!r} is empty, or is listed twice.")
    return categories


def _read_format_modifier(tokens: TokenStream, column_format: ColumnFormat) -> ColumnFormat:
    if tokens.accept("unit"):
        return replace(column_format, unit=tokens.read_literal("a unit").text)
    phrase = tokens.accept(*FORMAT_MODIFIERS)
    if phrase is None:
        raise tokens.build_syntax_error(f"one of {', '.join(['unit', *FORMAT_MODIFIERS, *FEATURE_MODIFIERS])}")
    return replace(column_format, **dict([FORMAT_MODIFIERS[phrase]]))  # type: ignore[arg-type]


def _read_aliases(tokens: TokenStream, policy: Policy) -> None:
    name = tokens.read_literal("a column's name").text
    column = policy.columns.get(name)
    if column is None or column.feature.kind != "category":
        raise PolicyError(tokens.line, f"No line above this one lists the categories of {name!r}.")
    tokens.expect(":")
    aliases = dict(column.feature.aliases)
    categories = set(column.feature.categories)
    while True:
        alias = tokens.read_literal("an alias", until=("means",)).text
        tokens.expect("means")
        category = tokens.read_literal("a category").text
        if category not in categories:
            raise PolicyError(tokens.line, f"{category!r} is not among the categories on line {column.line}.")
        if not alias or alias in categories or alias in aliases:
            raise PolicyError(tokens.line, f"The alias {alias!r} is empty, or is already a category or an alias.")
        aliases[alias] = category
        if not tokens.accept(","):
            break
    policy.columns[name] = column._replace(feature=replace(column.feature, aliases=aliases))


def _read_probabilities(tokens: TokenStream, policy: Policy, *, is_estimated: bool = False) -> None:
    number = read_rule_number(tokens)
    if earlier := policy.probabilities.get(number):
        raise PolicyError(tokens.line, f"Rule {number} already has probabilities, on line {earlier.line}.")
    tokens.expect(":")
    amounts = [_read_class_probability(tokens)]
    while tokens.accept(","):
        amounts.append(_read_class_probability(tokens))
    policy.probabilities[number] = RuleProbabilities(tokens.line, amounts, is_estimated)


def _read_estimates(tokens: TokenStream, policy: Policy) -> None:
    _read_probabilities(tokens, policy, is_estimated=True)


def _read_reasons(tokens: TokenStream, policy: Policy) -> None:
    number = read_rule_number(tokens)
    tokens.expect(":")
    policy.reasons[number] = () if tokens.accept("( none )") else _read_strings(tokens, "a column's name")


def _read_feature_reason(tokens: TokenStream, policy: Policy) -> None:
    name = tokens.read_literal("a column's name").text
    tokens.expect(":")
    policy.feature_reasons[name] = tokens.line, tokens.read_literal("the reason, in double quotes").text


def _read_class_probability(tokens: TokenStream) -> ClassAmount:
    probability = parse_probability(tokens.read_literal("a probability", until=("for",)).text, tokens.line)
    tokens.expect("for")
    return ClassAmount(probability, tokens.read_literal("a class"))


SettingReader = Callable[[TokenStream, Policy], None]

_UNIQUE_SETTINGS: dict[str, SettingReader] = {
    "predict": _read_target,
    "use model": _read_model_path,
    "kind": _read_kind,
    "answers": _read_classes,
    "event": _read_event,
    "start with": _read_base_points,
    "answer": _read_score_cutoff,
    "scale": _read_scale,
    "never predict below": _read_minimum,
    "missing categories": _read_text_markers,
    "missing values": _read_missing_markers,
    "table columns": _read_table_columns,
    "table": _read_table_name,
    "written from model": _read_fingerprint,
    **refit_settings.SETTING_READERS,
}
_REPEATABLE_SETTINGS: dict[str, SettingReader] = {
    "column": _read_column,
    "spare column": _read_spare_column,
    "spellings in": _read_aliases,
    "estimates for rule": _read_estimates,
    "probabilities for rule": _read_probabilities,
    "reasons for rule": _read_reasons,
    "reason for": _read_feature_reason,
    "monotone": refit_settings.read_monotone,
}
