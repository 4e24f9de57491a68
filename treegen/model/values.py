"""Parsing and formatting of raw values. Every backend reimplements these rules, and `verify` checks that it agrees."""

import math
import re
from collections.abc import Container, Sized
from datetime import UTC, datetime, timedelta
from enum import Enum

from treegen.errors import DataError

# The patterns use only the syntax that Python, RE2, Java, JavaScript and PostgreSQL share, and no backslash.
NUMBER_PATTERN = "[+-]?(([0-9]+[.]?[0-9]*|[.][0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)"  # Case-insensitive.
DATE_PATTERN = (
    "[0-9]{4}-[0-9]{2}-[0-9]{2}([ T][0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]+)?)?(Z|[+-][0-9]{2}(:?[0-9]{2})?)?)?"
)
MONTH_PATTERN = "[0-9]{4}-(0[1-9]|1[0-2])(-[0-3][0-9]([ T]00:00:00([.]0+)?)?)?"  # A date is truncated to its month.
# A time of day or a duration.
CLOCK_PATTERN = "(-|[0-9]{1,6} days?,? )?[0-9]{1,7}:[0-5][0-9](:[0-5][0-9]([.][0-9]+)?)?"
# In a column trained with a decimal comma, 9.500 may mean 9500 or 9.5, so such text is rejected.
GROUPED_NUMBER_PATTERN = "[+-]?[1-9][0-9]{0,2}[.][0-9]{3}"

TRUE_STRINGS = ("true", "1", "1.0", "1.00")  # Case-insensitive, as is FALSE_STRINGS.
FALSE_STRINGS = ("false", "0", "0.0", "0.00")
NAN_STRINGS = ("nan", "NaN")

SECONDS_PER_DAY = 86_400
_NUMBER_REGEX = re.compile(NUMBER_PATTERN, re.IGNORECASE | re.ASCII)
_DATE_REGEX = re.compile(DATE_PATTERN)
_MONTH_REGEX = re.compile(MONTH_PATTERN)
_CLOCK_REGEX = re.compile(CLOCK_PATTERN)
_GROUPED_NUMBER_REGEX = re.compile(GROUPED_NUMBER_PATTERN)
_NULL_STRINGS = {"None", "nan", "NaN", "<NA>", "NaT"}  # `str()` of the missing values of Python, NumPy and pandas.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MIN_TIMESTAMP = -62_135_596_800  # The start of year 1.
MAX_TIMESTAMP = 253_402_300_799  # The end of year 9999.


class InvalidValueError(DataError):
    """A value that cannot be parsed as its column's kind."""

    def __init__(self, value: object, expected: str) -> None:
        super().__init__(f"{value!r} is not {expected}")
        self.expected = expected


def is_numeric_marker(marker: str) -> bool:
    """Return whether a missing-value marker looks like a number, which typed columns could not tell from the value."""
    return re.fullmatch(r"\s*[-+]?[.]?\d[\d.eE+-]*\s*(?<![-+eE])", marker) is not None


def to_text(value: object) -> str | None:
    """Return `value` as text, or None for a library's missing value."""
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give the name of an enum's member, not its value.
    text = str(value)
    # pandas stores an integer column with missing values as floats, so 7.0 must mean "7".
    return None if text in _NULL_STRINGS else text.removesuffix(".0")


def is_scalar(value: object) -> bool:
    """Return False for a container, an enum member, or an object without its own `__str__`."""
    if isinstance(value, str) or value is None:
        return True
    has_str = isinstance(value, int | float) or type(value).__str__ is not object.__str__ or str(value) in _NULL_STRINGS
    return has_str and not isinstance(value, Enum | Sized)


def parse_text(value: object, markers: Container[str]) -> str | None:
    """Return a category, or None if `value` is missing. Booleans are rejected: languages format them differently."""
    text = to_text(value)
    if isinstance(value, str):
        return None if text == "" or text in markers else text
    if text in ("True", "False") or not is_scalar(value):
        raise InvalidValueError(value, "text")
    return text


def parse_number(value: object, markers: Container[str]) -> float:
    """Return `value` as a float, or NaN if it is missing."""
    if not isinstance(value, str | bytes):
        try:
            return float(value)  # type: ignore[arg-type]
        except TypeError, OverflowError:
            pass
    text = _strip_text(value, markers)
    if text is None:
        return math.nan
    if not _NUMBER_REGEX.fullmatch(text):
        raise InvalidValueError(value, "a number")
    return float(text)


def reject_grouped_number(value: object) -> None:
    if isinstance(value, str) and _GROUPED_NUMBER_REGEX.fullmatch(value.strip(" ")):
        raise InvalidValueError(value, "a plain number, as its point may group thousands")


def parse_boolean(value: object, markers: Container[str]) -> float:
    """Return 1.0 for true, 0.0 for false, or NaN if `value` is missing."""
    text = _strip_text(value, markers)
    if text is None or text in NAN_STRINGS:
        return math.nan
    if text.lower() not in TRUE_STRINGS + FALSE_STRINGS:
        raise InvalidValueError(value, "true or false")
    return float(text.lower() in TRUE_STRINGS)


def parse_date(value: object, markers: Container[str]) -> float:
    """Return whole seconds since 1970, or NaN. A time without a zone is read as UTC."""
    text = _strip_text(value, markers)
    if text is None:
        return math.nan
    try:
        parsed = datetime.fromisoformat(text if _DATE_REGEX.fullmatch(text) else "")
    except ValueError:
        raise InvalidValueError(value, "an ISO date") from None
    return float((parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // timedelta(seconds=1))


def parse_month(value: object, markers: Container[str]) -> float:
    """Return months since January of year 0, or NaN."""
    text = _strip_text(value, markers)
    if text is None:
        return math.nan
    if not _MONTH_REGEX.fullmatch(text):
        raise InvalidValueError(value, "a month like 2024-03")
    return float(12 * int(text[:4]) + int(text[5:7]) - 1)


def parse_clock(value: object, markers: Container[str]) -> float:
    """Return whole seconds since midnight or in a duration, or NaN. Fractional seconds are truncated."""
    if isinstance(value, timedelta):
        return float(int(value.total_seconds()))
    text = _strip_text(value, markers)
    if text is None:
        return math.nan
    if not _CLOCK_REGEX.fullmatch(text):
        raise InvalidValueError(value, "a time like 18:30")
    *days, clock = text.removeprefix("-").split(" ")
    hours, minutes, seconds, *_ = (*clock.partition(".")[0].split(":"), "0")
    total = (int(days[0]) * SECONDS_PER_DAY if days else 0) + int(hours) * 3600 + int(minutes) * 60 + int(seconds)
    return float(-total if text.startswith("-") else total)


def _strip_text(value: object, markers: Container[str]) -> str | None:
    if not isinstance(value, str):
        return to_text(value)
    text = value.strip(" ")
    return None if text == "" or text in markers else text


def to_datetime(seconds: float) -> datetime:
    """Return the UTC time as a naive datetime."""
    return (_EPOCH + timedelta(seconds=seconds)).replace(tzinfo=None)


def format_date(seconds: float) -> str:
    return to_datetime(seconds).isoformat(" ").removesuffix(" 00:00:00")


def format_month(months: float) -> str:
    year, month = divmod(int(months), 12)
    return f"{year:04}-{month + 1:02}"


def format_clock(seconds: float) -> str:
    minutes, second = divmod(int(abs(seconds)), 60)
    text = f"{minutes // 60:02}:{minutes % 60:02}" + (f":{second:02}" if second else "")
    return "-" + text if seconds < 0 else text


def format_number(value: float) -> str:
    """Return the shortest text that parses back to exactly `value`."""
    return repr(float(value) + 0.0).removesuffix(".0")
