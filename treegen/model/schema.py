"""The input features and the target of a model."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from treegen.errors import DataError, OptionError, build_not_found_error
from treegen.model import values

FeatureKind = Literal[
    "number", "date", "timestamp", "month", "time", "duration", "category", "numeric-category", "boolean"
]
ValueType = Literal["number", "date", "month", "clock", "text", "boolean"]  # Selects the parser for raw values.
Label = str | int | float | bool

UNSEEN = -1  # The code of a category that training never saw.

_VALUE_TYPES: dict[FeatureKind, ValueType] = {
    "number": "number",
    "date": "date",
    "timestamp": "date",
    "month": "month",
    "time": "clock",
    "duration": "clock",
    "category": "text",
    "numeric-category": "number",
    "boolean": "boolean",
}
VALUE_PARSERS: dict[str, Callable[[object, Container[str]], Any]] = {
    "number": values.parse_number,
    "date": values.parse_date,
    "month": values.parse_month,
    "clock": values.parse_clock,
    "text": values.parse_text,
    "boolean": values.parse_boolean,
}


class TimeScale(NamedTuple):
    """The encoding of a time feature, as an integer count of seconds or months."""

    formatter: Callable[[float], str]
    min_value: float
    max_value: float
    example_value: float


_TIME_SCALES = {
    "date": TimeScale(values.format_date, values.MIN_TIMESTAMP, values.MAX_TIMESTAMP, 946_684_800),
    "month": TimeScale(values.format_month, 0, 12 * 10_000 - 1, 12 * 2_000),
    "clock": TimeScale(values.format_clock, -9_999_999 * 3600, 9_999_999 * 3600, 0),
}


@dataclass(frozen=True)
class ColumnFormat:
    """The format of one column in the training file. It resolves ambiguous values in later files."""

    decimal: Literal["point", "comma"] | None = None  # None if the training data did not determine it.
    percent: bool | None = False  # None in models of format 1, which did not record it.
    unit: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None

    def to_tuple(self) -> tuple[object, ...]:
        """Return the values that the checksums of saved models and policies cover, in their fixed order."""
        return self.decimal, self.percent, self.unit, self.date_order


@dataclass(frozen=True)
class Feature:
    """One input. Its values are encoded as float64: a number, a count of time units, or an index in `categories`."""

    name: str
    kind: FeatureKind = "number"
    categories: tuple[Any, ...] = ()  # Strings for a category; floats for a numeric category or a boolean.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Maps variants seen in training to their category.
    has_integer_name: bool = False  # The training table labeled this column with an integer, so records may too.
    column_format: ColumnFormat = ColumnFormat()
    ordered: bool = False  # `categories` is in a meaningful order, which splits preserve.
    has_missing: bool = True  # False if every training row had a value.
    is_indicator: bool = False  # A number that was always 0 or 1 in training. A test between them prints as "is 1".
    special_values: tuple[float, ...] = ()  # Sorted codes of a numeric feature that are outside its order.

    @property
    def value_type(self) -> ValueType:
        return _VALUE_TYPES[self.kind]

    @property
    def time_scale(self) -> TimeScale | None:
        return _TIME_SCALES.get(self.value_type)

    @property
    def should_reject_grouped(self) -> bool:
        """Whether text like 9.500 is an error, because training would have read it as 9500."""
        return self.value_type == "number" and self.column_format.decimal == "comma"

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("category", "numeric-category", "boolean")

    @cached_property
    def category_codes(self) -> dict[Any, int]:
        """The code of every category and alias."""
        codes = {category: code for code, category in enumerate(self.categories)}
        return codes | {alias: codes[category] for alias, category in self.aliases.items()}

    @cached_property
    def _aliases_by_code(self) -> list[list[Any]]:
        grouped: list[list[Any]] = [[] for _ in self.categories]
        for alias, code in self.category_codes.items():
            grouped[code].append(alias)
        return grouped

    def list_aliases(self, codes: Iterable[int]) -> list[Any]:
        """Return every category and alias that has one of `codes`."""
        return [alias for code in sorted(codes) for alias in self._aliases_by_code[code]]

    def encode(self, value: object, markers: Container[str]) -> float:
        if self.should_reject_grouped:
            values.reject_grouped_number(value)
        parsed = VALUE_PARSERS[self.value_type](value, markers)
        if parsed is None or parsed != parsed:
            return math.nan
        return self.category_codes.get(parsed, UNSEEN) if self.is_categorical else parsed

    def get_category(self, code: int) -> Label:
        """Return the category with `code` in its user-facing type."""
        category = self.categories[code]
        if self.kind == "boolean":
            return bool(category)
        is_integer = self.kind == "numeric-category" and category.is_integer() and abs(category) < 2**53
        return int(category) if is_integer else category


@dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]
    target: str
    classes: tuple[Label, ...] = ()  # Empty for regression.
    text_markers: tuple[str, ...] = ()  # The missing-value markers of text columns, besides the empty string.
    markers: tuple[str, ...] = ()  # The missing-value markers of all other columns.
    target_format: ColumnFormat = ColumnFormat()
    event: int | None = None  # The index of the class of interest.

    @property
    def is_regression(self) -> bool:
        return not self.classes

    def find_class_index(self, label: Label) -> int:
        """Return the index of the class `label`, given as its value or as command-line text."""
        if self.is_regression:
            raise OptionError(f"There is no class {label!r}: {self.target!r} is a regression target, with no classes.")
        if label in self.classes:
            return self.classes.index(label)
        normalized = str(label).strip().casefold().removesuffix(".0")
        names = list(map(str, self.classes))
        if str(label).strip() in names:
            return names.index(str(label).strip())
        for index, name in enumerate(names):
            if name.casefold().removesuffix(".0") == normalized:
                return index
        raise build_not_found_error("class", label, self.classes)

    def get_missing_markers(self, feature: Feature) -> tuple[str, ...]:
        return self.text_markers if feature.kind == "category" else self.markers

    def encode_feature(self, feature: Feature, row: Mapping[Any, Any]) -> float:
        try:
            return feature.encode(get_raw_value(feature, row), self.get_missing_markers(feature))
        except values.InvalidValueError as error:
            raise DataError(f"Column {feature.name!r}: {error}.") from None


def get_raw_value(feature: Feature, row: Mapping[Any, Any]) -> Any:
    if feature.name in row:
        return row[feature.name]
    if feature.has_integer_name and int(feature.name) in row:
        return row[int(feature.name)]
    raise DataError(f"The row has no column {feature.name!r}, which the model needs.")
