"""Conversion of dates, months and times of day in common formats to ISO 8601 text."""

import re
from datetime import date

_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES, 1) for length in (3, 4, None)}
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH_NAME = r"(?P<name>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    r"\s?(?P<half>[ap]m)? ?(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?"
)
_DATE_PATTERNS = [
    re.compile(r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?" + pattern + _TIME, re.IGNORECASE)
    for pattern in (
        r"(?P<year>\d{4})[-/.年] ?(?P<month>\d\d?)[-/.月] ?(?P<day>\d\d?)日?",
        r"(?P<first>\d\d?)[-/.] ?(?P<next>\d\d?)[-/.] ?(?P<year>\d{4})",
        r"(?P<first>\d\d?)/(?P<next>\d\d?)/(?P<year>\d\d)",
        r"(?P<first>\d\d)\.(?P<next>\d\d)\.(?P<year>\d\d)",
        rf"{_DAY}\.?[- /]?{_MONTH_NAME}[- ,/]*{_YEAR}",
        rf"{_MONTH_NAME}[- ]{_DAY}[- ,]+{_YEAR}",
    )
]
_MONTH_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<year>\d{4})[-/M](?P<month>\d\d)",
        r"(?P<year>\d{4})年 ?(?P<month>\d\d?)月",
        r"(?P<month>\d\d?)/(?P<year>(19|20)\d\d)",
        rf"{_MONTH_NAME}[- ,]+(?P<year>\d{{4}})",
        rf"(?P<year>\d{{4}})[- ]{_MONTH_NAME}",
    )
]
_TWELVE_HOUR_PATTERN = re.compile(r"(0?[1-9]|1[0-2])(:[0-5]\d(?::[0-5]\d)?)\s?([ap])\.?m\.?", re.IGNORECASE)
_PIVOT_YEAR = 68  # POSIX's rule: 68 is 2068, and 69 is 1969.


def parse_date_candidates(text: str) -> tuple[str | None, str | None]:
    """Return `text` as an ISO date with the day first and with the month first. Each is None if it is invalid."""
    for pattern in _DATE_PATTERNS:
        if match := pattern.fullmatch(text):
            parts = match.groupdict()
            if "first" in parts:
                first = int(parts["first"])
                second = int(parts["next"])
                return _format_iso(parts, second, first), _format_iso(parts, first, second)
            month = _MONTH_NUMBERS.get(parts["name"].lower(), 0) if "name" in parts else int(parts["month"])
            return (_format_iso(parts, month, int(parts["day"])),) * 2
    return None, None


def normalize_month(text: str) -> str | None:
    """Convert a month such as "Mar 2024" to "2024-03", or return None."""
    for pattern in _MONTH_PATTERNS:
        if match := pattern.fullmatch(text):
            parts = match.groupdict()
            month = _MONTH_NUMBERS.get(parts["name"].lower(), 0) if "name" in parts else int(parts["month"])
            return f"{parts['year']}-{month:02}" if 1 <= month <= 12 else None
    return None


def normalize_time(text: str) -> str | None:
    """Convert a 12-hour time such as "3:04 PM" to "15:04", or return None."""
    if (match := _TWELVE_HOUR_PATTERN.fullmatch(text)) is None:
        return None
    hour = int(match[1]) % 12 + (12 if match[3].lower() == "p" else 0)
    return f"{hour:02}{match[2]}"


def has_ambiguous_century(text: str, iso: str) -> bool:
    """Return whether `text` has a two-digit year that is plausible in both the 1900s and the 2000s."""
    return "2040" <= iso[:4] <= "2068" and iso[:4] not in text


def _format_iso(parts: dict[str, str], month: int, day: int) -> str | None:
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year += 2000 if year <= _PIVOT_YEAR else 1900
    try:
        text = date(year, month, day).isoformat()
    except ValueError:
        return None
    if parts["hour"] is None:
        return text
    hour = int(parts["hour"])
    minute = int(parts["minute"])
    second = int(parts["second"] or 0)
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    zone = "Z" if (parts["zone"] or "").isalpha() else parts["zone"] or ""
    return f"{text} {hour:02}:{minute:02}:{second:02}{zone}" if hour < 24 and minute < 60 and second < 60 else None
