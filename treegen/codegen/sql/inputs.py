"""SQL that reads one input from a column of any type: NULL for a missing value, and an error for an invalid one."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from treegen.codegen.sql.dialects import SqlDialect
from treegen.errors import UnsupportedModelError
from treegen.model import values
from treegen.model.schema import Feature, Schema
from treegen.model.values import FALSE_STRINGS, NAN_STRINGS, TRUE_STRINGS

# The types that a user can declare. A number may be NaN, a timestamp has no time zone, and "any" means unknown.
COLUMN_TYPES = ("number", "integer", "boolean", "text", "timestamp", "any")


class SourceColumn(NamedTuple):
    """The table's column that holds one of the model's inputs."""

    column: str
    type: str = "any"
    fallback: str | None = None  # The name that the query reads if the table lacks `column`.


def quote_name(dialect: SqlDialect, name: str) -> str:
    if re.search(dialect.invalid_name_pattern, name):
        raise UnsupportedModelError(f"{dialect.name} cannot have a column or table named {name!r}. Rename it.")
    return dialect.quote_identifier(name)


def quote_text(dialect: SqlDialect, text: str) -> str:
    if "\0" in text and not dialect.supports_nul:
        raise UnsupportedModelError(f"{dialect.name} cannot hold the NUL character in {text!r}.")
    return dialect.quote_string(text)


def format_operand(dialect: SqlDialect, feature: Feature, value: Any) -> str:
    """Format a threshold or category for comparison with the `SqlInputReader.value_sql` of `feature`."""
    if feature.value_type == "date":
        time = values.to_datetime(value).isoformat(" ")
        return dialect.timestamp_literal.format(date=values.format_date(value), time=time)
    if feature.value_type == "month":
        return quote_text(dialect, values.format_month(value))
    if feature.value_type == "clock":
        return f"{int(value)} /* {values.format_clock(value)} */"
    if feature.value_type == "text":
        return quote_text(dialect, dialect.encode_category(value))
    return dialect.format_threshold(value)


def find_boolean_categories(feature: Feature) -> tuple[str, str] | None:
    """Return the (false, true) categories of `feature` if DuckDB's CSV reader would parse them as booleans."""
    labels = tuple(sorted(feature.categories, key=str.lower)) if feature.kind == "category" else ()
    return labels if [label.lower() for label in labels] in (["no", "yes"], ["n", "y"], ["f", "t"]) else None


def get_typed_cast(dialect: SqlDialect, feature: Feature, column_type: str) -> str:
    """Return the format that reads `feature` from `column_type` without parsing, or "" if there is none."""
    if feature.should_reject_grouped and not dialect.is_mistyped:  # The cast would read the text 9.500 as 9.5.
        return ""
    formats = {
        ("number", "number"): dialect.from_number,
        ("number", "integer"): dialect.from_integer,
        ("boolean", "boolean"): dialect.from_boolean,
        ("date", "timestamp"): dialect.from_timestamp,
        ("text", "text"): dialect.from_text,
    }
    return formats.get((feature.value_type, column_type), "")


class _InputCheck(NamedTuple):
    condition: str  # SQL that is true for an invalid value.
    message: str  # Follows the column name in the error message.


class SqlInputReader:
    """Reads a month as text like '2024-03', a time or a duration as seconds, and a boolean as 1 or 0."""

    def __init__(
        self, dialect: SqlDialect, schema: Schema, feature: Feature, column: str, source: SourceColumn | None = None
    ) -> None:
        """`column` is an expression. Without a `source`, it is a column of the feature's name and of any type."""
        source = source or SourceColumn(feature.name)
        self._typed_cast = get_typed_cast(dialect, feature, source.type)
        self._column_type = source.type
        self._dialect = dialect
        self._feature = feature
        self._missing_markers = schema.get_missing_markers(feature)
        trimmed = dialect.trim.format(dialect.text_cast.format(x=column))
        self._fields = {
            "x": column,
            "name_in_hex": source.column.encode().hex(),
            "t": trimmed,
            "exact_t": dialect.binary_collation.format(trimmed),
            "boolean_text": dialect.trim.format((dialect.boolean_text_cast or dialect.text_cast).format(x=column)),
            "markers": self._format_list(dict.fromkeys(("", *self._missing_markers, *NAN_STRINGS))),
        }
        self._fields["date"] = dialect.parse_date.format_map(self._fields)

    @cached_property
    def value_sql(self) -> str:
        """The SQL for the value, assuming that it passes the checks."""
        dialect = self._dialect
        value_type = self._feature.value_type
        if value_type == "text":
            return self._build_category_sql()
        if self._typed_cast:
            return self._typed_cast.format_map(self._fields)
        if value_type == "boolean":
            text = f"LOWER({self._fields['boolean_text']})"
            true = self._format_list(TRUE_STRINGS)
            false = self._format_list(FALSE_STRINGS)
            return f"CASE WHEN {text} IN ({true}) THEN 1 WHEN {text} IN ({false}) THEN 0 END"
        formats = {
            "number": dialect.parse_number,
            "date": dialect.parse_date,
            "month": "CASE WHEN {exact_t} NOT IN ({markers}) THEN " + dialect.parse_month + " END",
            "clock": "CASE WHEN {exact_t} NOT IN ({markers}) THEN " + dialect.parse_seconds + " END",
        }
        return formats[value_type].format_map(self._fields)

    def build_check(self, *, strict: bool) -> str | None:
        """Return SQL that raises an error naming the column if its value is invalid, and is otherwise NULL."""
        checks = list(self._checks)
        if strict and self._feature.kind in ("category", "numeric-category"):
            feature = self._feature
            categories = ", ".join(format_operand(self._dialect, feature, value) for value in feature.category_codes)
            is_unseen = f"{self.value_sql} NOT IN ({categories})" if categories else f"{self.value_sql} IS NOT NULL"
            checks.append(_InputCheck(is_unseen, "is not a category that training saw"))
        arms = [f"WHEN {check.condition} THEN {self._build_error_sql(check)}" for check in checks]
        return f"CASE {' '.join(arms)} END" if arms else None

    @property
    def checked_lines(self) -> list[str]:
        """The lines of an expression that returns the value, or raises an error if it is invalid."""
        if not self._checks:
            return [self.value_sql]
        if self._feature.value_type == "number" and self._dialect.checked_number_arms and not self._typed_cast:
            *other_checks, type_check = self._checks
            fields = self._fields | {"error": self._build_error_sql(type_check)}
            arms = self._build_error_arms(other_checks)
            arms += [arm.format_map(fields) for arm in self._dialect.checked_number_arms]
        else:
            arms = [*self._build_error_arms(self._checks), f"ELSE {self.value_sql}"]
        return ["CASE", *(f"  {arm}" for arm in arms), "END"]

    def _build_category_sql(self) -> str:
        dialect = self._dialect
        text = dialect.binary_collation.format(self._typed_cast.format_map(self._fields) or self._build_text_cast())
        if not self._missing_markers:
            return f"NULLIF({text}, '')"
        markers = self._format_list(map(dialect.encode_category, ("", *self._missing_markers)))
        return f"CASE WHEN {text} NOT IN ({markers}) THEN {text} END"

    def _build_text_cast(self) -> str:
        dialect = self._dialect
        column = self._fields["x"]
        has_numerals = any(re.fullmatch("-?[0-9]+", alias) for alias in self._feature.category_codes)
        sql = dialect.integer_text_cast if has_numerals and dialect.integer_text_cast else dialect.text_cast
        text = sql.format(x=column)
        if dialect.boolean_to_category and (labels := find_boolean_categories(self._feature)):
            no, yes = (quote_text(dialect, label) for label in labels)
            text = dialect.boolean_to_category.format(x=column, text=text, no=no, yes=yes)
        if dialect.strip_padding:
            aliases = ("", *self._missing_markers, *self._feature.category_codes)
            unpadded = self._format_list(alias for alias in aliases if not alias.endswith(" "))
            text = dialect.strip_padding.format(x=column, text=text, categories=unpadded)
        return text

    @cached_property
    def _checks(self) -> list[_InputCheck]:
        """The input checks. The last one rejects text that does not parse as the feature's `value_type`."""
        dialect = self._dialect
        value_type = self._feature.value_type
        if self._typed_cast and (condition := dialect.type_checks.get(self._column_type)):
            return [_InputCheck(condition.format_map(self._fields), f"is not a typed {self._column_type}")]
        if self._typed_cast:
            if value_type not in ("number", "boolean") or not dialect.is_mistyped:
                return []
            return [_InputCheck(dialect.is_mistyped.format_map(self._fields), f"is text, and not a typed {value_type}")]
        if value_type == "text":
            return self._build_boolean_checks()
        if value_type == "boolean":
            text = dialect.binary_collation.format(self._fields["boolean_text"])
            is_present = f"{text} NOT IN ({self._fields['markers']})"
            return [_InputCheck(f"{is_present} AND {self.value_sql} IS NULL", "is not true or false")]
        checks = []
        if self._feature.should_reject_grouped:
            message = "is not a plain number, as its point may group thousands"
            checks.append((f"{dialect.is_text} AND {dialect.patterns.grouped}", message))
        if value_type in ("date", "month") and dialect.has_ambiguous_zone:
            checks.append((dialect.has_ambiguous_zone, "may be a TIMESTAMP, so SET time_zone = '+00:00' first"))
        if value_type == "month" and dialect.has_implicit_zone:
            checks.append((dialect.has_implicit_zone, "is not a month like 2024-03, as it has a time zone"))
        is_clock = dialect.patterns.clock
        if dialect.is_interval:
            is_clock = f"{dialect.is_interval} OR {is_clock}"
        type_checks = {
            "number": (dialect.is_invalid_number, "is not a number"),
            "date": (dialect.is_invalid_date, "is not an ISO date"),
            "month": (_build_mismatch_condition(dialect.patterns.month), "is not a month like 2024-03"),
            "clock": (_build_mismatch_condition(is_clock), "is not a time like 18:30"),
        }
        checks.append(type_checks[value_type])
        return [_InputCheck(sql.format_map(self._fields), message) for sql, message in checks]

    def _build_boolean_checks(self) -> list[_InputCheck]:
        """Reject a yes/no column that has become boolean, whose values would otherwise count as unseen categories."""
        labels = find_boolean_categories(self._feature)
        if not labels or self._dialect.boolean_to_category:
            return []
        booleans = [text for text in ("true", "false", "1", "0") if text not in self._missing_markers]
        if not booleans:
            return []
        condition = f"{self._fields['boolean_text']} IN ({self._format_list(booleans)})"
        return [_InputCheck(condition, f"is not {labels[1]} or {labels[0]}, but a boolean")]

    def _build_error_sql(self, check: _InputCheck) -> str:
        message = quote_text(self._dialect, f"{self._feature.name} {check.message}: ")
        return self._dialect.raise_error.format_map(self._fields | {"message": message, "condition": check.condition})

    def _build_error_arms(self, checks: list[_InputCheck]) -> list[str]:
        """Return a CASE arm that raises for each of `checks`, cast to the type of the input's value."""
        arms = []
        for check in checks:
            error_sql = self._build_error_sql(check)
            if self._feature.value_type == "date":
                error_sql = self._dialect.error_date_cast.format(error_sql)
            elif self._feature.value_type in ("text", "month"):
                error_sql = self._dialect.text_cast.format(x=error_sql)
            arms += [f"WHEN {check.condition}", f"THEN {error_sql}"]
        return arms

    def _format_list(self, texts: Iterable[str]) -> str:
        return ", ".join(quote_text(self._dialect, text) for text in texts)


def _build_mismatch_condition(sql: str) -> str:
    return "{exact_t} NOT IN ({markers}) AND NOT (" + sql + ")"
