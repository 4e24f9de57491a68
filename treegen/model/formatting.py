"""Human-readable formatting of values and conditions."""

import math
import re
from collections.abc import Collection

from treegen.model import values
from treegen.model.conditions import CategorySet, Condition, Interval, compute_bounds
from treegen.model.schema import Feature

OPERATOR_SYMBOLS = {"at_most": "≤", "above": ">", "before": "<", "from": "≥"}
# Printed once, below rules whose conditions are formatted with `brief=True`.
MAJORITY_FOOTNOTE = (
    "A new category, or a gap in a column that had none in training, goes with the most rows at each test."
)
_NEEDS_QUOTES_PATTERN = re.compile('[,"]| (and|or|is|not|one of) ')


def escape_unprintable(text: str) -> str:
    """Escape control and invisible characters, so that `text` is safe on one line of a terminal or a comment."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_value(value: object) -> str:
    """Format a name, category or class, quoted only if it could be mistaken for the surrounding text."""
    if not isinstance(value, str):
        return values.format_number(value) if isinstance(value, float) else str(value)
    is_plain = value == value.strip() and value.isprintable() and value not in ("", "missing")
    if is_plain and not _NEEDS_QUOTES_PATTERN.search(f" {value} "):
        return value
    return '"' + escape_unprintable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def format_count(count: float) -> str:
    if float(count).is_integer():
        return f"{count:,.0f}"
    return f"{count:,.1f}" if count >= 1 else f"{count:.2g}"


def format_row_count(count: float) -> str:
    return "1 row" if count == 1 else f"{format_count(count)} rows"


def format_rounded(number: float) -> str:
    """Format a mean or an error at a readable precision. Never use this for thresholds."""
    return f"{number:,.0f}" if 1e5 <= abs(number) < 1e15 else f"{number:.5g}"


def format_percent(fraction: float) -> str:
    """Format `fraction` with enough digits to distinguish rare events."""
    return f"{100 * fraction:.2g}%" if 1e-6 < fraction < 0.01 else f"{fraction:.1%}"


def format_bound(feature: Feature, value: float) -> str:
    return feature.time_scale.formatter(value) if feature.time_scale else values.format_number(value)


def format_condition(
    feature: Feature, condition: Condition, max_items: int | None = None, *, brief: bool = False
) -> str:
    """Format `condition` with at most `max_items` categories. `brief` omits what `MAJORITY_FOOTNOTE` covers."""
    name = format_value(feature.name)
    if not condition.has_values:
        return f"{name} is missing" if condition.missing else f"{name} has no possible value"
    if condition.has_all_values:
        return f"{name} is anything" if condition.missing else f"{name} is not missing"
    if brief and not feature.has_missing:
        condition = condition._replace(missing=False)
    if isinstance(condition, Interval):
        return _append_alternatives(_format_interval(feature, condition), ["missing"] if condition.missing else [])
    return _format_category_set(feature, condition, max_items, brief)


def _append_alternatives(text: str, alternatives: list[str]) -> str:
    return f"{text} (or {', or '.join(alternatives)})" if alternatives else text


def find_indicator_value(feature: Feature, condition: Interval) -> int | None:
    """Return 0 or 1 if `condition` is that side of a threshold between the two values of an indicator feature."""
    if feature.is_indicator and condition.low == -math.inf and 0 <= condition.high < 1:
        return 0
    return 1 if feature.is_indicator and condition.high == math.inf and 0 <= condition.low < 1 else None


def _format_interval(feature: Feature, condition: Interval) -> str:
    if condition.is_point:
        return f"{format_value(feature.name)} is {format_bound(feature, condition.high)}"
    if (indicator := find_indicator_value(feature, condition)) is not None:
        return f"{format_value(feature.name)} is {indicator}"
    *lower, last = compute_bounds(feature, condition)
    text = f"{format_value(feature.name)} {OPERATOR_SYMBOLS[last.operator]} {format_bound(feature, last.value)}"
    for operator, value in lower:
        text = f"{format_bound(feature, value)} {'<' if operator == 'above' else '≤'} {text}"
    return text


def _format_category_set(feature: Feature, condition: CategorySet, max_items: int | None, brief: bool) -> str:
    """Format the set or its complement, whichever is shorter. The text also holds for unseen categories."""
    name = format_value(feature.name)
    (codes, negated, missing) = condition
    n_others = len(feature.categories) - len(codes)
    alternatives = ["new"] if negated and feature.kind != "boolean" and not brief else []
    alternatives += ["missing"] if missing else []
    if feature.ordered:
        known = sorted(set(range(len(feature.categories))) - codes if negated else codes)
        if len(known) > 2 and known[-1] - known[0] == len(known) - 1:
            first, last = (format_value(feature.get_category(code)) for code in (known[0], known[-1]))
            return _append_alternatives(f"{name} is from {first} to {last}", alternatives)
    if not 0 < n_others <= len(codes) - (0 if negated else 3):
        labels = _format_categories(feature, codes, max_items)
        if negated:
            return _append_alternatives(f"{name} is not {labels}", ["is missing"] if missing else [])
        return _append_alternatives(f"{name} is {labels}", alternatives)
    others = _format_categories(feature, set(range(len(feature.categories))) - codes, max_items)
    if negated:
        return _append_alternatives(f"{name} is {others}", alternatives)
    text = f"{name} is any known value but {others.removeprefix('one of ')}"
    return _append_alternatives(text, ["is missing"] if missing else [])


def _format_categories(feature: Feature, codes: Collection[int], max_items: int | None) -> str:
    labels = [format_value(feature.get_category(code)) for code in sorted(codes)[:max_items]]
    if len(labels) < len(codes):
        labels[-1] += f" and {len(codes) - len(labels):,} more"
    return labels[0] if len(labels) == 1 else f"one of {', '.join(labels)}"


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would run `text` as a formula. A lone sign or a number is unchanged."""
    looks_like_formula = re.match(r"\s*[-+=@].*[\w(]", text, re.DOTALL)
    is_number = re.fullmatch(r"[-+][\d.,]+([eE][-+]?\d+)?%?", text)
    return "'" + text if looks_like_formula and not is_number else text


def format_signed_points(points: float) -> str:
    """Format `points` with a sign. Those of an imported scorecard, which are not integers, get a few decimals."""
    if float(points).is_integer() or abs(points) >= 1000:
        return f"{points:+,.0f}"
    return f"{points:+.2f}" if abs(points) >= 1 else f"{points:+.3g}"
