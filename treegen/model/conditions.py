"""Conditions (sets of values of one feature), their set operations, and example values that satisfy them."""

import math
import sys
from typing import Any, Literal, NamedTuple

from treegen.model.schema import UNSEEN, Feature
from treegen.model.structure import TreeStructure

_MIN_DIGITS_SAVED = 3  # Write `x <= t` as `x < nextafter(t)` only if that literal is this many characters shorter.


class Interval(NamedTuple):
    """Encoded values in (`low`, `high`], and NaN if `missing`. A `low` of -inf is no bound, so it includes -inf."""

    low: float = -math.inf
    high: float = math.inf
    missing: bool = True

    @property
    def has_values(self) -> bool:
        return self.low < self.high

    @property
    def has_all_values(self) -> bool:
        return self.low == -math.inf and self.high == math.inf

    @property
    def is_point(self) -> bool:
        """Whether `high` is the only number in the interval."""
        return math.isfinite(self.low) and math.nextafter(self.low, math.inf) == self.high

    def contains(self, value: float) -> bool:
        return self.missing if value != value else (self.low < value or self.low == -math.inf) and value <= self.high


class CategorySet(NamedTuple):
    """The categories in `codes` or, if `negated`, all others, including unseen ones."""

    codes: frozenset[int] = frozenset()
    negated: bool = True
    missing: bool = True

    @property
    def has_values(self) -> bool:
        return self.negated or bool(self.codes)

    @property
    def has_all_values(self) -> bool:
        return self.negated and not self.codes

    def contains(self, value: float) -> bool:
        return self.missing if value != value else (int(value) in self.codes) != self.negated


Condition = Interval | CategorySet
Region = dict[int, Condition]  # By feature index. An absent feature is unconstrained.


class IntervalBound(NamedTuple):
    operator: Literal["at_most", "above", "before", "from"]
    value: float


def compute_bounds(feature: Feature, condition: Interval) -> list[IntervalBound]:
    """Return the comparisons that express `condition`, lower bound first."""
    bounds = []
    if condition.low > -math.inf:
        start = _find_readable_successor(feature, condition.low)
        bounds.append(IntervalBound("above", condition.low) if start is None else IntervalBound("from", start))
    if condition.high < math.inf:
        stop = _find_readable_successor(feature, condition.high)
        bounds.append(IntervalBound("at_most", condition.high) if stop is None else IntervalBound("before", stop))
    return bounds


def _find_readable_successor(feature: Feature, threshold: float) -> float | None:
    """Return the value after `threshold` if it is more readable: any time value, or 35 for 34.99999999999999."""
    if feature.time_scale:
        return threshold + 1
    successor = math.nextafter(threshold, math.inf) + 0.0
    is_shorter = len(repr(successor)) + _MIN_DIGITS_SAVED <= len(repr(threshold))
    return successor if is_shorter and successor < math.inf else None


def build_true_condition(feature: Feature) -> Condition:
    return CategorySet() if feature.is_categorical else Interval()


def get_feature_domain(feature: Feature) -> Condition:
    """Return the set of values that `feature` can take. A boolean has no unseen third value."""
    return CategorySet(frozenset({0, 1}), negated=False) if feature.kind == "boolean" else build_true_condition(feature)


def is_empty(condition: Condition) -> bool:
    return not (condition.has_values or condition.missing)


def intersect_conditions(first: Condition, second: Condition) -> Condition:
    missing = first.missing and second.missing
    if isinstance(first, Interval) and isinstance(second, Interval):
        low = max(first.low, second.low)
        high = min(first.high, second.high)
        return Interval(low, high, missing) if low < high else Interval(math.inf, math.inf, missing)
    assert isinstance(first, CategorySet) and isinstance(second, CategorySet)
    if first.negated and second.negated:
        return CategorySet(first.codes | second.codes, True, missing)
    included, other = (second, first) if first.negated else (first, second)
    return CategorySet(included.codes - other.codes if other.negated else included.codes & other.codes, False, missing)


def negate_condition(condition: CategorySet) -> CategorySet:
    return CategorySet(condition.codes, not condition.negated, not condition.missing)


def list_complement(condition: Condition) -> list[Condition]:
    """Return disjoint conditions, some of which may be empty, whose union is the complement of `condition`."""
    if isinstance(condition, CategorySet):
        return [negate_condition(condition)]
    if not condition.has_values:
        return [Interval(missing=not condition.missing)]
    outside = Interval(-math.inf, condition.low, False), Interval(condition.high, math.inf, False)
    return [*outside, Interval(math.inf, math.inf, not condition.missing)]


def union_conditions(first: Condition, second: Condition) -> Condition | None:
    """Return the union, or None for two intervals that neither overlap nor touch."""
    if isinstance(first, CategorySet) and isinstance(second, CategorySet):
        neither = intersect_conditions(negate_condition(first), negate_condition(second))
        assert isinstance(neither, CategorySet)
        return negate_condition(neither)
    assert isinstance(first, Interval) and isinstance(second, Interval)
    missing = first.missing or second.missing
    if not (first.has_values and second.has_values):
        return (first if first.has_values else second)._replace(missing=missing)
    if max(first.low, second.low) > min(first.high, second.high):
        return None
    return Interval(min(first.low, second.low), max(first.high, second.high), missing)


def restrict_region(region: Region, feature: int, condition: Condition) -> Region:
    return region | {feature: intersect_conditions(region[feature], condition) if feature in region else condition}


def build_branch_conditions(tree: TreeStructure, node: int) -> list[Condition]:
    """Return the condition of each branch of the split at `node`. They partition the feature's values."""
    missing = tree.missing_branch.item(node)
    if not tree.schema.features[tree.feature.item(node)].is_categorical:
        threshold = float(tree.threshold.item(node))
        return [Interval(-math.inf, threshold, missing == 0), Interval(threshold, math.inf, missing == 1)]
    branch_by_code = tree.get_split_categories(node)
    unseen = int(tree.unseen_branch[node])
    groups: list[set[int]] = [set() for _ in tree.get_children(node)]
    for code, branch in branch_by_code.items():
        groups[branch].add(code)
    groups[unseen] = branch_by_code.keys() - groups[unseen]
    return [CategorySet(frozenset(codes), branch == unseen, branch == missing) for branch, codes in enumerate(groups)]


def generate_example_value(feature: Feature, condition: Condition, *, prefer_integer: bool = False) -> float:
    """Return an encoded value that satisfies `condition`, away from its bounds where possible."""
    if not condition.has_values:
        return math.nan
    if isinstance(condition, CategorySet):
        if not condition.negated:
            return min(condition.codes)
        return next((code for code in range(len(feature.categories)) if code not in condition.codes), UNSEEN)
    low, high, _ = condition
    if scale := feature.time_scale:
        return float(low + 1 if low > -math.inf else min(high, scale.example_value))
    if prefer_integer and not condition.has_all_values:
        integer = float(math.floor(low) + 1 if low > -math.inf else math.floor(high))
        if condition.contains(integer):
            return integer
    if math.isinf(low) or math.isinf(high):
        bound, sign = (high, -1) if math.isinf(low) else (low, 1)
        value = bound + sign * max(1.0, abs(bound) / 1024)
        if math.isinf(bound):
            return 0.0
        return value if math.isfinite(value) or low == sys.float_info.max else sign * sys.float_info.max
    middle = low / 2 + high / 2
    return middle if low < middle else high


def decode_value(feature: Feature, encoded: float) -> Any:
    if encoded != encoded or (feature.kind == "boolean" and encoded == UNSEEN):
        return None
    if not feature.is_categorical:
        return feature.time_scale.formatter(encoded) if feature.time_scale else encoded
    if encoded != UNSEEN:
        category = feature.categories[int(encoded)]
        return bool(category) if feature.kind == "boolean" else category
    indices = range(1, len(feature.category_codes) + 2)
    candidates = (f"new {n}" if feature.kind == "category" else float(-n) for n in indices)
    return next(candidate for candidate in candidates if candidate not in feature.category_codes)
