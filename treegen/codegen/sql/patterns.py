"""SQL that matches months, times and grouped numbers in text, and that converts a time to seconds.

These are format strings for `dialects`: {t} is a column's trimmed text, and {exact_t} is the same under a binary
collation. SQLite and SQL Server have no regular expressions, so their patterns use string functions.
"""

from typing import NamedTuple

from treegen.model.values import CLOCK_PATTERN, GROUPED_NUMBER_PATTERN, MONTH_PATTERN


class PatternConditions(NamedTuple):
    """For each of the model's patterns, a condition that the text matches it."""

    month: str
    clock: str
    grouped: str


def quote_anchored_regex(pattern: str) -> str:
    """Return `pattern`, anchored at both ends, as a SQL literal with its braces escaped for `str.format`."""
    return "'^" + pattern.replace("{", "{{").replace("}", "}}") + "$'"


def build_regex_conditions(match_format: str) -> PatternConditions:
    """Build the conditions from `match_format`, the engine's SQL for matching the regular expression %s."""
    return PatternConditions(
        month=match_format % quote_anchored_regex(MONTH_PATTERN),
        clock=match_format % quote_anchored_regex(CLOCK_PATTERN),
        grouped=match_format % quote_anchored_regex(GROUPED_NUMBER_PATTERN),
    )


def _build_seconds_sql(negative: str, days: str, hours: str, minutes: str, seconds: str) -> str:
    return f"CASE WHEN {negative} THEN -1 ELSE 1 END * (86400 * {days} + 3600 * {hours} + 60 * {minutes} + {seconds})"


def build_regex_seconds(capture_format: str, days: str = "([0-9]+) ") -> str:
    """Build SQL for the seconds in a time. `capture_format` returns group 1 of the regex %s as a number, or 0."""
    return _build_seconds_sql(
        negative="{exact_t} LIKE '%-%'",
        days=capture_format % f"'{days}'",
        hours=capture_format % "'([0-9]+):'",
        minutes=capture_format % "':([0-9]+)'",
        seconds=capture_format % "':[0-9]+:([0-9]+)'",
    )


# MySQL cannot return a group, so these patterns use lookarounds. The appended text supplies 0 for an absent part.
MYSQL_SECONDS = _build_seconds_sql(
    negative="{t} LIKE '-%'",
    days="CAST(REGEXP_SUBSTR(CONCAT({t}, ':0 '), '[0-9]+(?= )') AS DOUBLE)",
    hours="CAST(REGEXP_SUBSTR({t}, '[0-9]+(?=:)') AS DOUBLE)",
    minutes="CAST(REGEXP_SUBSTR({t}, '(?<=:)[0-9]+') AS DOUBLE)",
    seconds="CAST(REGEXP_SUBSTR(CONCAT({t}, ':0'), '(?<=:[0-9][0-9]:)[0-9]+') AS DOUBLE)",
)

# In '2 days, 18:30:05', the head is '2 days, 18', of which the prefix is '2 days, '. The tail is ':30:05'.
_DIGITS = "'0123456789'"
_SQLITE_HEAD = "SUBSTR({t}, 1, INSTR({t}, ':') - 1)"
_SQLITE_TAIL = "SUBSTR({t}, INSTR({t}, ':'))"
_SQLITE_PREFIX = f"RTRIM({_SQLITE_HEAD}, {_DIGITS})"
SQLITE_PATTERNS = PatternConditions(
    month="({t} GLOB '[0-9][0-9][0-9][0-9]-[01][0-9]*' AND SUBSTR({t}, 6, 2) BETWEEN '01' AND '12'"
    " AND (LENGTH({t}) = 7 OR SUBSTR({t}, 8, 3) GLOB '-[0-3][0-9]'"
    " AND (SUBSTR({t}, 11) IN ('', ' 00:00:00', 'T00:00:00')"
    " OR {t} GLOB '*0' AND RTRIM(SUBSTR({t}, 11), '0') IN (' 00:00:00.', 'T00:00:00.'))))",
    clock=f"(INSTR({{t}}, ':') - LENGTH({_SQLITE_PREFIX}) BETWEEN 2 AND 8"
    f" AND ({_SQLITE_PREFIX} IN ('', '-') OR INSTR({{t}}, ' ') BETWEEN 2 AND 7"
    f" AND LTRIM({_SQLITE_PREFIX}, {_DIGITS}) IN (' day ', ' days ', ' day, ', ' days, '))"
    f" AND ({_SQLITE_TAIL} GLOB ':[0-5][0-9]' OR {_SQLITE_TAIL} GLOB ':[0-5][0-9]:[0-5][0-9]'"
    f" OR {{t}} GLOB '*[0-9]' AND RTRIM({_SQLITE_TAIL}, {_DIGITS}) GLOB ':[0-5][0-9]:[0-5][0-9].'))",
    grouped="(LTRIM({t}, '+-') GLOB '[1-9].[0-9][0-9][0-9]' OR LTRIM({t}, '+-') GLOB '[1-9][0-9].[0-9][0-9][0-9]'"
    " OR LTRIM({t}, '+-') GLOB '[1-9][0-9][0-9].[0-9][0-9][0-9]')",
)
# A cast to INTEGER reads the digits at the start of a string, and returns 0 if there are none.
SQLITE_SECONDS = _build_seconds_sql(
    negative="{t} GLOB '-*'",
    days="CAST(SUBSTR({t}, 1, INSTR({t}, ' ')) AS INTEGER)",
    hours=f"CAST(SUBSTR({{t}}, LENGTH({_SQLITE_PREFIX}) + 1) AS INTEGER)",
    minutes="CAST(SUBSTR({t}, INSTR({t}, ':') + 1, 2) AS INTEGER)",
    seconds="CAST(SUBSTR({t}, INSTR({t}, ':') + 4, 2) AS INTEGER)",
)

_SQLSERVER_TEXT = "{t} COLLATE Latin1_General_100_BIN2"  # In other collations, [0-9] matches more than ten digits.
_SQLSERVER_COLON = "CHARINDEX(':', {t} + ':')"
_SQLSERVER_HEAD = f"LEFT({_SQLSERVER_TEXT}, {_SQLSERVER_COLON} - 1)"
_SQLSERVER_TAIL = f"SUBSTRING({_SQLSERVER_TEXT}, {_SQLSERVER_COLON}, 4000)"
_SQLSERVER_HOUR_DIGITS = f"(PATINDEX('%[^0-9]%', REVERSE({_SQLSERVER_HEAD}) + ' ') - 1)"
# It ends in a colon, as SQL Server ignores trailing spaces when it compares.
_SQLSERVER_PREFIX = f"LEFT({_SQLSERVER_TEXT}, {_SQLSERVER_COLON} - 1 - {_SQLSERVER_HOUR_DIGITS}) + ':'"
_SQLSERVER_DAYS_END = f"PATINDEX('%[^0-9]%', {_SQLSERVER_TEXT})"
_SQLSERVER_UNSIGNED = f"SUBSTRING({_SQLSERVER_TEXT}, PATINDEX('%[^-+]%', {_SQLSERVER_TEXT}), 4000)"
SQLSERVER_PATTERNS = PatternConditions(
    month=f"({_SQLSERVER_TEXT} LIKE '[0-9][0-9][0-9][0-9]-[01][0-9]%' AND SUBSTRING({{t}}, 6, 2) BETWEEN '01' AND '12'"
    f" AND (LEN({{t}}) = 7 OR SUBSTRING({_SQLSERVER_TEXT}, 8, 3) LIKE '-[0-3][0-9]'"
    f" AND (SUBSTRING({_SQLSERVER_TEXT}, 11, 4000) IN ('', ' 00:00:00', 'T00:00:00')"
    f" OR SUBSTRING({_SQLSERVER_TEXT}, 11, 11) IN (' 00:00:00.0', 'T00:00:00.0')"
    f" AND SUBSTRING({_SQLSERVER_TEXT}, 21, 4000) NOT LIKE '%[^0]%')))",
    clock=f"({_SQLSERVER_HOUR_DIGITS} BETWEEN 1 AND 7"
    f" AND ({_SQLSERVER_PREFIX} IN (':', '-:') OR {_SQLSERVER_DAYS_END} BETWEEN 2 AND 7"
    f" AND SUBSTRING({_SQLSERVER_PREFIX}, {_SQLSERVER_DAYS_END}, 4000) IN (' day :', ' days :', ' day, :', ' days, :'))"
    f" AND ({_SQLSERVER_TAIL} LIKE ':[0-5][0-9]' OR {_SQLSERVER_TAIL} LIKE ':[0-5][0-9]:[0-5][0-9]'"
    f" OR {_SQLSERVER_TAIL} LIKE ':[0-5][0-9]:[0-5][0-9].[0-9]%' AND {_SQLSERVER_TAIL} NOT LIKE '%.%[^0-9]%'))",
    grouped=f"({_SQLSERVER_UNSIGNED} LIKE '[1-9].[0-9][0-9][0-9]'"
    f" OR {_SQLSERVER_UNSIGNED} LIKE '[1-9][0-9].[0-9][0-9][0-9]'"
    f" OR {_SQLSERVER_UNSIGNED} LIKE '[1-9][0-9][0-9].[0-9][0-9][0-9]')",
)
# An empty string casts to 0.
SQLSERVER_SECONDS = _build_seconds_sql(
    negative="{t} LIKE '-%'",
    days="TRY_CAST(RTRIM(LEFT({t}, CHARINDEX(' ', {t}))) AS BIGINT)",
    hours=f"TRY_CAST(RIGHT({_SQLSERVER_HEAD}, {_SQLSERVER_HOUR_DIGITS}) AS BIGINT)",
    minutes=f"TRY_CAST(SUBSTRING({{t}}, {_SQLSERVER_COLON} + 1, 2) AS BIGINT)",
    seconds=f"TRY_CAST(SUBSTRING({{t}}, {_SQLSERVER_COLON} + 4, 2) AS BIGINT)",
)
