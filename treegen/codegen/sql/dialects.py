"""Each SQL dialect as its differences from the defaults. docs/sql.md explains the engine behaviour behind them.

In the format strings, {x} is a column, {t} its trimmed text, {exact_t} the same under a binary collation, and {markers}
the missing-value markers. Parsing returns NULL for every missing value. Conditions such as `is_invalid_number` and
`is_invalid_date` say when to raise an error instead.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from treegen.codegen.escaping import escape_code_point, escape_utf16
from treegen.codegen.sql import literals, patterns
from treegen.codegen.sql.limits import EngineLimit, EngineLimits
from treegen.codegen.sql.patterns import PatternConditions, build_regex_conditions, build_regex_seconds
from treegen.errors import OptionError, build_not_found_error, format_names
from treegen.model.values import DATE_PATTERN, NUMBER_PATTERN

_NUMBER_REGEX = patterns.quote_anchored_regex(NUMBER_PATTERN)
_DATE_REGEX = patterns.quote_anchored_regex(DATE_PATTERN)
_TIME_ZONE_REGEX = "':.*[Z+-]'"


@dataclass(frozen=True)
class FunctionSyntax:
    opening: str  # The statement before the body, with the fields {name}, {parameters} and {type}.
    body_keyword: str = "RETURN"  # The last token of `opening`.
    has_types: bool = True
    text_type: str = ""  # If it differs from that in a cast.
    integer_type: str = ""  # Likewise.
    max_parameters: int | None = None


@dataclass(frozen=True, kw_only=True)
class SqlDialect:
    name: str
    # How a query names its checked inputs and still returns just the table's columns: a file in templates/sql.
    shape: Literal["subquery", "exclude", "lateral", "json_table"]
    keyword: str = ""  # The dialect's keyword for `shape`.
    max_nesting: int = 60
    advice: str = ""
    limits: EngineLimits = EngineLimits()
    leaves_per_stage: int | None = None  # For engines whose planning time is quadratic in the size of a SELECT.
    large_ensemble_threshold: str = "{v}"  # The threshold {v} for the input {x}, in a model with many leaves.
    partial_sum_reference: str = "{0}"  # Refers to a partial sum so that the planner does not inline it.
    sqlglot_name: str = ""  # If it differs from `name`.
    create_view: str = "CREATE OR REPLACE VIEW {} AS"
    needs_drop_view: bool = False  # Whether a view may have to be dropped before it can be replaced.
    function_syntax: FunctionSyntax | None = None

    quote_identifier: Callable[[str], str] = literals.build_doubling_quoter('"')
    invalid_name_pattern: str = r"^$|\x00"
    invalid_column_characters: str = ""  # A regex. In output names, each match becomes an underscore.
    case_insensitive_names: bool = True
    fold_case: Callable[[str], str] | None = None  # Applied to unquoted names by a case-sensitive engine.
    supports_column_fallback: bool = False  # Whether a query can read a column by its exact or folded name.
    quote_string: Callable[[str], str]
    supports_nul: bool = True
    format_threshold: Callable[[float], str] = literals.format_compact_double
    format_double: Callable[[float], str] = literals.format_scientific
    has_subnormals: bool = True  # Whether its doubles go below 2.2e-308 in magnitude.
    timestamp_literal: str = "TIMESTAMP '{time}'"
    booleans: tuple[str, str] = ("FALSE", "TRUE")
    infinity: str = "CAST('Infinity' AS DOUBLE)"
    nan: str = "CAST('NaN' AS DOUBLE)"

    text_cast: str
    integer_text_cast: str = ""  # The same, for a column that may hold "7" as the double 7.0.
    boolean_to_category: str = ""  # Maps {text} back to {no} or {yes} if the engine inferred a boolean column.
    boolean_text_cast: str = ""  # For a column that may hold booleans, if `text_cast` would misread them.
    strip_padding: str = ""  # Removes the padding of a CHAR column from {text}, given the known {categories}.
    binary_collation: str = "{}"  # Makes text compare byte for byte.
    encode_category: Callable[[str], str] = (
        str  # Applies to a literal any change that `binary_collation` makes to text.
    )
    trim: str = "TRIM({})"
    is_text: str  # Whether the column's type is text rather than a number.
    patterns: PatternConditions
    parse_number: str
    is_invalid_number: str
    checked_number_arms: tuple[str, ...] = ()  # The arms of one CASE that parses and validates, if that is faster.
    parse_date: str
    is_invalid_date: str
    has_implicit_zone: str = ""  # Whether the column's type has a time zone that its text leaves out.
    has_ambiguous_zone: str = ""  # Whether it may have one, and the engine cannot report it.
    parse_month: str = "SUBSTR({t}, 1, 7)"
    parse_seconds: str  # The whole seconds in a time of day or a duration.
    is_interval: str = ""  # Whether the value is a fixed-length interval, which `parse_seconds` reads in any format.
    raise_error: str  # A double-typed expression that raises {message}.
    error_date_cast: str = "{}"  # Casts `raise_error` to a date type.

    # Casts for a column of a declared type. If one is empty, the column is parsed and validated in full.
    from_number: str = "NULLIF(CAST({x} AS DOUBLE), CAST('NaN' AS DOUBLE))"
    from_integer: str = "CAST({x} AS DOUBLE)"
    from_boolean: str = "CAST({x} AS INTEGER)"
    from_timestamp: str = ""  # A date, or a timestamp without a time zone.
    from_text: str = ""  # Replaces `text_cast`.
    is_mistyped: str = ""  # Whether a typed column actually holds text, if the cast would not raise an error.
    # For "boolean" and "timestamp": whether the column has another type. "" if the cast raises an error for one.
    type_checks: Mapping[str, str] = field(default_factory=dict, hash=False)

    format_min: Callable[[list[str]], str] = literals.build_call_formatter("LEAST")
    format_max: Callable[[list[str]], str] = literals.build_call_formatter("GREATEST")
    concatenation: tuple[str, str, str] = ("", "||", "")  # Prefix, separator and suffix.
    raises_on_underflow: bool = False  # Whether a quotient that rounds to 0 is an error.
    substring: str = "SUBSTR"
    floor: str = "CAST(FLOOR({x}) AS {type})"  # Rounds a non-negative double down to the integer type.
    exp: str = "EXP({})"  # Must be accurate to about the last digit.
    log: str = "LN({})"  # Likewise.

    array_lookup: str = ""  # The 1-based {index} into {items}. If empty, outputs are joined on the rule number.
    fence: str = ""  # Ends a subquery that the planner must not merge into the query around it.
    # How the rule number or the scores are computed once per row, not once per output, while a filter on the
    # query is still pushed down to the table. Empty if the planner does that by itself.
    scoring_barrier: Literal["", "lateral", "json_table", "union"] = ""
    values_table: str = "(VALUES {rows}) AS {alias} ({names})"  # An inline table; empty means UNION ALL.
    # The types for text, double, integer and boolean.
    type_names: tuple[str, str, str, str] = ("VARCHAR", "DOUBLE", "BIGINT", "BOOLEAN")


_SQLITE_IS_NUMBER = "CAST({x} AS NUMERIC) = {x}"
_SQLITE_IS_INFINITE = "LTRIM(LOWER({t}), '+-') IN ('inf', 'infinity')"
_SQLITE_NUMBER_ARMS = (
    f"WHEN {_SQLITE_IS_NUMBER} THEN CAST({{x}} AS REAL)",
    f"WHEN {_SQLITE_IS_INFINITE} THEN CAST(REPLACE(LOWER({{x}}), 'inf', '9e999') AS REAL)",
)
SQLITE = SqlDialect(
    name="sqlite",
    shape="subquery",
    max_nesting=6,  # Its parser's stack is small, and a view or an outer query uses some.
    limits=EngineLimits(
        terms=EngineLimit(900, "an expression may be 1,000 deep"), columns=EngineLimit(2_000, "SQLITE_MAX_COLUMN")
    ),
    # SQLite compares all pairs of constants to deduplicate them. This expression is not a constant.
    large_ensemble_threshold="COALESCE({v}, {x})",
    create_view="CREATE VIEW {} AS",
    needs_drop_view=True,
    quote_identifier=literals.build_doubling_quoter("`"),  # A misspelt "name" would silently be a string.
    invalid_name_pattern=r"\x00",
    quote_string=literals.build_concat_quoter("char"),
    supports_nul=False,
    format_threshold=lambda number: literals.format_sqlite_double(number).removesuffix(".0"),
    format_double=literals.format_sqlite_double,
    timestamp_literal="'{date}'",
    infinity="9e999",
    nan="NULL",
    text_cast="CAST({x} AS TEXT)",
    integer_text_cast="CAST(CASE WHEN typeof({x}) = 'real' AND {x} = ROUND({x}) THEN CAST({x} AS INTEGER) ELSE {x} END"
    " AS TEXT)",
    binary_collation="{} COLLATE BINARY",
    is_text="typeof({x}) = 'text'",
    patterns=patterns.SQLITE_PATTERNS,
    parse_number=f"CASE {' '.join(_SQLITE_NUMBER_ARMS)} END",
    is_invalid_number=f"NOT ({_SQLITE_IS_NUMBER} OR {_SQLITE_IS_INFINITE} OR {{t}} IN ({{markers}}))",
    checked_number_arms=(*_SQLITE_NUMBER_ARMS, "WHEN {t} NOT IN ({markers}) THEN {error}"),
    # It reads an offset only as +05:30, so +0530 and +05 are rewritten.
    parse_date="COALESCE(datetime({t}), datetime(CASE WHEN {t} GLOB '*:*[+-]??' THEN {t} || ':00'"
    " WHEN {t} GLOB '*:*[+-]????' THEN SUBSTR({t}, 1, LENGTH({t}) - 2) || ':' || SUBSTR({t}, -2) END))",
    is_invalid_date="{t} NOT IN ({markers}) AND ({date} IS NULL"
    " OR date(SUBSTR({t}, 1, 10), '+0 days') IS NOT SUBSTR({t}, 1, 10))",
    parse_seconds=patterns.SQLITE_SECONDS,
    raise_error="json_extract('{{}}', {message} || {x})",
    from_number="CAST({x} AS REAL)",
    from_integer="CAST({x} AS REAL)",
    is_mistyped="typeof({x}) IN ('text', 'blob')",
    format_min=literals.build_call_formatter("MIN"),
    format_max=literals.build_call_formatter("MAX"),
    fence="LIMIT -1 OFFSET 0",
    scoring_barrier="union",
    values_table="(WITH inline ({names}) AS (VALUES {rows}) SELECT * FROM inline) AS {alias}",
    floor="CAST({x} AS INTEGER)",
    type_names=("TEXT", "REAL", "INTEGER", "INTEGER"),
)

_DUCKDB_IS_TEXT = "NOT regexp_matches(typeof({x}), '^(DOUBLE|FLOAT|DECIMAL|BOOLEAN|[A-Z]*INT(EGER)?$)')"
DUCKDB = SqlDialect(
    name="duckdb",
    shape="exclude",
    keyword="EXCLUDE",
    limits=EngineLimits(terms=EngineLimit(900, "max_expression_depth is 1,000")),
    leaves_per_stage=2_000,
    quote_string=literals.build_concat_quoter("chr"),
    text_cast="CAST({x} AS VARCHAR)",
    # Wherever a column may hold NaN, TRY hides its statistics from the optimiser. Those in Parquet may leave NaN out.
    boolean_text_cast="TRY(CAST({x} AS VARCHAR))",
    integer_text_cast="regexp_replace(TRY(CAST({x} AS VARCHAR)),"
    " CASE WHEN typeof({x}) IN ('DOUBLE', 'FLOAT') THEN '[.]0$|^-?nan$' ELSE '^$' END, '')",
    boolean_to_category="IF(typeof({x}) = 'BOOLEAN',"
    " CASE {text} WHEN 'true' THEN {yes} WHEN 'false' THEN {no} END, {text})",
    binary_collation="{} COLLATE C",
    is_text=_DUCKDB_IS_TEXT,
    patterns=build_regex_conditions("regexp_matches({t}, %s)"),
    parse_number="IF(isnan(TRY(TRY_CAST({x} AS DOUBLE))), NULL, TRY_CAST({x} AS DOUBLE))",
    is_invalid_number=f"{_DUCKDB_IS_TEXT} AND {{t}} NOT IN ({{markers}})"
    f" AND NOT regexp_matches(LOWER({{t}}), {_NUMBER_REGEX})",
    # DuckDB 1 reads a zone only after seconds.
    parse_date=f"CASE WHEN regexp_matches({{t}}, {_TIME_ZONE_REGEX}) THEN make_timestamp(epoch_us(TRY_CAST("
    r"regexp_replace({t}, '^(.{{16}})([Z+-])', '\1:00\2') AS TIMESTAMPTZ)))"
    " ELSE TRY_CAST({t} AS TIMESTAMP) END",
    is_invalid_date=f"{{t}} NOT IN ({{markers}})"
    f" AND NOT (regexp_matches({{t}}, {_DATE_REGEX}) AND {{date}} IS NOT NULL)",
    parse_seconds="trunc(epoch(TRY_CAST(replace({t}, ',', '') AS INTERVAL)))",
    is_interval="typeof({x}) = 'INTERVAL' AND NOT regexp_matches({t}, 'month|year')",
    raise_error="error({message} || {t})",
    from_number="CASE WHEN NOT isnan(TRY({x})) THEN CAST({x} AS DOUBLE) END",  # isnan refuses a text column.
    from_timestamp="CAST({x} AS TIMESTAMP)",
    from_text="{x}",
    type_checks={
        "boolean": "typeof({x}) <> 'BOOLEAN' AND CAST({x} AS VARCHAR) NOT IN ('0', '1', '0.0', '1.0')",
        "timestamp": "typeof({x}) NOT SIMILAR TO 'DATE|TIMESTAMP(_[A-Z]+)?' AND {x} IS NOT NULL",
    },
    function_syntax=FunctionSyntax("CREATE OR REPLACE MACRO {name}({parameters}) AS", "AS", has_types=False),
    array_lookup="[{items}][{index}]",
)

# The planner evaluates this once: '01' keeps its zero only if the column's type is text.
_POSTGRES_IS_TEXT = "COALESCE(CASE WHEN FALSE THEN {x} END, '01')::text = '01'"
POSTGRES = SqlDialect(
    name="postgres",
    shape="lateral",
    keyword="CROSS JOIN LATERAL",
    advice="With hundreds of rules, SET jit = off first: compiling the CASE takes longer than running it.",
    limits=EngineLimits(
        terms=EngineLimit(3_000, "max_stack_depth"), columns=EngineLimit(1_664, "the entries of a target list")
    ),
    needs_drop_view=True,  # CREATE OR REPLACE can only add columns at the end.
    case_insensitive_names=False,
    fold_case=str.lower,
    supports_column_fallback=True,
    quote_string=literals.quote_postgres_string,
    supports_nul=False,
    format_double=lambda number: f"{number!r}::float8",
    infinity="'Infinity'::float8",
    nan="'NaN'::float8",
    text_cast="{x}::text",
    binary_collation='{} COLLATE "C"',
    is_text=_POSTGRES_IS_TEXT,
    patterns=build_regex_conditions("{exact_t} ~ %s"),
    parse_number=f"NULLIF(CASE WHEN NOT ({_POSTGRES_IS_TEXT} AND {{t}} IN ({{markers}}))"
    " THEN {x}::float8 END, 'NaN')",
    is_invalid_number=f"{_POSTGRES_IS_TEXT} AND {{t}} NOT IN ({{markers}}) AND LOWER({{t}}) !~ {_NUMBER_REGEX}",
    parse_date=f"CASE WHEN {{t}} IN ({{markers}}) THEN NULL WHEN {{t}} ~ {_TIME_ZONE_REGEX}"
    " THEN {t}::timestamptz AT TIME ZONE 'UTC' ELSE {t}::timestamp END",
    is_invalid_date=f"{{t}} NOT IN ({{markers}}) AND {{t}} !~ {_DATE_REGEX}",
    # Digits past the microsecond are truncated, as the cast would round them up.
    parse_seconds="trunc(extract(epoch FROM"
    " regexp_replace({exact_t}, ',|(?<=[.][0-9]{{6}})[0-9]+', '', 'g')::interval))::float8",
    is_interval="CASE WHEN pg_typeof({x}) = 'interval'::regtype THEN date_trunc('month', {t}::interval) = '0'"
    " ELSE FALSE END",
    raise_error="({message} || {t})::float8",
    error_date_cast="to_timestamp({})::timestamp",
    from_number="NULLIF({x}::float8, 'NaN')",
    from_integer="{x}::float8",
    from_boolean="({x} AND TRUE)::integer",  # AND refuses every other type.
    from_timestamp="{x}::timestamp",
    from_text="{x}",
    type_checks={"boolean": "", "timestamp": "pg_typeof({x}) NOT IN ('date', 'timestamp') AND {x} IS NOT NULL"},
    function_syntax=FunctionSyntax(
        "CREATE OR REPLACE FUNCTION {name}({parameters}) RETURNS {type}\nLANGUAGE sql IMMUTABLE PARALLEL SAFE\nRETURN",
        max_parameters=100,
    ),
    fence="OFFSET 0",
    scoring_barrier="lateral",
    raises_on_underflow=True,
    type_names=("text", "float8", "bigint", "boolean"),
)

_MYSQL_MAX_DOUBLE = "1.7976931348623157e308"  # It has no infinity.
_MYSQL_UTC_OFFSET = "REGEXP_SUBSTR(SUBSTR({t}, 17), '[+-].*')"
_MYSQL_LOCAL_TIME = "REGEXP_SUBSTR({t}, '^[0-9-]{{10}}(.[0-9:]+)?')"
# The IF has the column's type, so it compares as a number only if the column holds numbers or bits.
_MYSQL_IS_NUMBER = "IF(FALSE, {x}, 1e0) = '1.0'"
_MYSQL_IS_NON_STRING = "CHARSET({x}) = 'binary' AND COERCIBILITY({x}) > 4"  # A number, a date or a time.
_MYSQL_IS_TIMESTAMP = f"{_MYSQL_IS_NON_STRING} AND JSON_TYPE(JSON_EXTRACT(JSON_ARRAY({{x}}), '$[0]')) = 'TIMESTAMP'"
# MariaDB has no function that tells a TIMESTAMP from a DATETIME. Away from UTC, it reads a time only if the catalog
# lists a DATETIME column of this name, and no TIMESTAMP. MySQL allows no subquery here, so the subquery is in a comment
# that only MariaDB runs. The name is in hex, which cannot end the comment.
_MARIADB_AMBIGUOUS_ZONE = (
    f"VERSION() LIKE '%MariaDB%' AND {_MYSQL_IS_NON_STRING}"
    " AND UNIX_TIMESTAMP({x}) <> TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {x}) * 0.000001 AND {t} LIKE '%-%:%'"
    " /*M! AND NOT (SELECT COALESCE(MIN(data_type = 'datetime'), FALSE) FROM information_schema.columns"
    " WHERE column_name = _utf8mb4 X'{name_in_hex}' AND data_type IN ('datetime', 'timestamp')) */"
)
MYSQL = SqlDialect(
    name="mysql",
    shape="json_table",
    limits=EngineLimits(
        terms=EngineLimit(450, "MariaDB's thread_stack"),
        partial_sums=EngineLimit(58, "a join may have 61 tables"),
        columns=EngineLimit(4_096, "the columns of a derived table"),
        query_bytes=EngineLimit(16 * 2**20, "MariaDB's max_allowed_packet"),
    ),
    quote_identifier=literals.build_doubling_quoter("`"),
    invalid_name_pattern=r"^$|\x00|\s$|[\U00010000-\U0010ffff]|(?s:.{65})",
    quote_string=literals.quote_mysql_string,
    infinity=_MYSQL_MAX_DOUBLE,
    nan="NULL",
    text_cast="CONVERT({x} USING utf8mb4)",
    boolean_text_cast=f"IF({_MYSQL_IS_NUMBER}, CONVERT({{x}} + 0 USING utf8mb4), CONVERT({{x}} USING utf8mb4))",
    binary_collation="CAST({} AS BINARY)",
    is_text=f"NOT ({_MYSQL_IS_NUMBER})",
    patterns=build_regex_conditions("{t} COLLATE utf8mb4_bin REGEXP %s"),
    parse_number=f"CASE WHEN {_MYSQL_IS_NUMBER} THEN CAST({{x}} AS DOUBLE)"
    " WHEN {t} REGEXP '[0-9]' THEN CAST({t} AS DOUBLE)"
    f" WHEN LOWER({{t}}) LIKE '%inf%' THEN IF({{t}} LIKE '-%', -1, 1) * {_MYSQL_MAX_DOUBLE} END",
    # Bytes that are not UTF-8 have no text.
    is_invalid_number=f"NOT ({_MYSQL_IS_NUMBER}) AND COALESCE({{exact_t}} NOT IN ({{markers}})"
    f" AND LOWER({{t}}) NOT REGEXP {_NUMBER_REGEX}, {{x}} IS NOT NULL)",
    # MySQL parses '-05:30' as a time, but not '+05:30'.
    parse_date=f"CASE WHEN {_MYSQL_IS_TIMESTAMP}"
    " THEN TIMESTAMP '1970-01-01 00:00:00' + INTERVAL NULLIF(FLOOR(UNIX_TIMESTAMP({x})), 0) SECOND"
    f" WHEN {_MYSQL_IS_NON_STRING} AND {{t}} LIKE '____-__-__%' THEN CAST(LEFT({{t}}, 19) AS DATETIME)"
    f" WHEN {{t}} REGEXP {_DATE_REGEX} THEN CAST({_MYSQL_LOCAL_TIME} AS DATETIME) - INTERVAL"
    f" COALESCE(TIME_TO_SEC(CONCAT(REPLACE(LEFT(NULLIF({_MYSQL_UTC_OFFSET}, ''), 3), '+', ''), ':',"
    f" IF(LENGTH({_MYSQL_UTC_OFFSET}) > 3, RIGHT({{t}}, 2), '00'))), 0)"
    " SECOND END",
    is_invalid_date="{exact_t} NOT IN ({markers}) AND {date} IS NULL",
    has_implicit_zone=_MYSQL_IS_TIMESTAMP,
    has_ambiguous_zone=_MARIADB_AMBIGUOUS_ZONE,
    parse_seconds=patterns.MYSQL_SECONDS,
    raise_error="EXP(1000 + LENGTH(CONCAT_WS('', {message}, {t})))",  # The overflow error quotes the expression.
    error_date_cast="FROM_UNIXTIME({})",
    from_number="CAST({x} AS DOUBLE)",
    from_boolean="({x} + 0)",
    is_mistyped=f"{{x}} IS NOT NULL AND NOT ({_MYSQL_IS_NUMBER})",
    function_syntax=FunctionSyntax(
        "CREATE FUNCTION {name}({parameters}) RETURNS {type}\nDETERMINISTIC NO SQL\nRETURN",
        text_type="LONGTEXT CHARACTER SET utf8mb4",
        integer_type="BIGINT",
    ),
    concatenation=("CONCAT(", ",", ")"),
    array_lookup="CAST(ELT({index}, {items}) AS {type})",
    scoring_barrier="json_table",
    values_table="",
    type_names=("CHAR CHARACTER SET utf8mb4", "DOUBLE", "SIGNED", "SIGNED"),
)

_SPARK_TIME = (  # It reads a zone only after seconds.
    f"regexp_replace(IF({{t}} RLIKE {_TIME_ZONE_REGEX}, {{t}}, {{t}} || IF(LENGTH({{t}}) = 10, ' 00:00Z', 'Z')),"
    " '(?<=^.{{16}})(?!:)', ':00')"
)
_SPARK_IS_TEXT = "typeof({x}) NOT RLIKE '^(double|float|decimal|boolean|[a-z]*int$)'"
SPARK = SqlDialect(
    name="spark",
    shape="lateral",  # Spark 3.5 has no * EXCEPT.
    keyword="CROSS JOIN LATERAL",
    quote_identifier=literals.build_doubling_quoter("`"),
    limits=EngineLimits(
        terms=EngineLimit(450, "the stack of its parser"), trees=EngineLimit(1_000, "the JVM's stack and heap")
    ),
    partial_sum_reference="GREATEST({0}, {0})",  # It inlines a column that is used only once.
    invalid_name_pattern=r"^$|\x00|\$\{",  # Spark substitutes ${name} even inside quotes.
    quote_string=literals.quote_spark_string,
    timestamp_literal="TIMESTAMP '{time}Z'",
    text_cast="CAST({x} AS STRING)",
    integer_text_cast="regexp_replace(CAST({x} AS STRING),"
    " IF(typeof({x}) IN ('double', 'float'), '[.]0$|^NaN$', '^$'), '')",
    # Only a comparison of the bare column with literals ignores the padding.
    strip_padding="IF(typeof({x}) = 'string' AND {x} IN ({categories}), RTRIM({text}), {text})",
    binary_collation="CAST(CAST({} AS BINARY) AS STRING)",  # This drops any collation. Spark 3.5 has no COLLATE.
    is_text=_SPARK_IS_TEXT,
    patterns=build_regex_conditions("{exact_t} RLIKE %s"),
    parse_number="NULLIF(TRY_CAST({x} AS DOUBLE), CAST('NaN' AS DOUBLE))",
    is_invalid_number=f"{_SPARK_IS_TEXT} AND {{exact_t}} NOT IN ({{markers}})"
    f" AND LOWER({{exact_t}}) NOT RLIKE {_NUMBER_REGEX}",
    parse_date=f"IF(typeof({{x}}) = 'timestamp', TRY_CAST({{x}} AS TIMESTAMP), TRY_CAST({_SPARK_TIME} AS TIMESTAMP))",
    is_invalid_date=f"{{exact_t}} NOT IN ({{markers}})"
    f" AND NOT ({{exact_t}} RLIKE {_DATE_REGEX} AND {{date}} IS NOT NULL)",
    has_implicit_zone="typeof({x}) = 'timestamp' AND {x} IS NOT NULL",
    # An interval prints as INTERVAL '1 02:30:00' DAY TO SECOND, or as INTERVAL '1' DAY.
    parse_seconds=build_regex_seconds(
        "CAST('0' || regexp_extract({exact_t}, %s) AS DOUBLE)", days="([0-9]+)( |. DAY$)"
    ),
    is_interval="typeof({x}) RLIKE '^interval (day|(day|hour) to (minute|second))$'",
    raise_error="raise_error({message} || {t})",
    is_mistyped="typeof({x}) = 'string' AND {x} IS NOT NULL",  # Without ANSI mode, the cast gives NULL.
    function_syntax=FunctionSyntax("CREATE OR REPLACE FUNCTION {name}({parameters}) RETURNS {type}\nRETURN"),
    array_lookup="element_at(array({items}), {index})",
    type_names=("STRING", "DOUBLE", "BIGINT", "BOOLEAN"),
)

_CLICKHOUSE_IS_NUMBER = "match(toTypeName({x}), '^(Nullable[(]|LowCardinality[(])*(B?Float|U?Int|Bool)')"
_CLICKHOUSE_NUMBER = f"if({_CLICKHOUSE_IS_NUMBER}, toFloat64({{x}}), toFloat64OrNull({{t}}))"
CLICKHOUSE = SqlDialect(
    name="clickhouse",
    shape="exclude",
    keyword="EXCEPT",
    advice="With thousands of rules, raise max_query_size, max_ast_elements and max_expanded_ast_elements.",
    limits=EngineLimits(terms=EngineLimit(450, "max_ast_depth is 1,000")),
    create_view="CREATE VIEW {} AS",  # With OR REPLACE, it would replace a table of that name too.
    needs_drop_view=True,
    quote_identifier=literals.build_backslash_quoter("`", literals.escape_bytes),
    case_insensitive_names=False,
    quote_string=literals.build_backslash_quoter("'", literals.escape_bytes),
    timestamp_literal="toDateTime64('{time}', 0, 'UTC')",
    infinity="inf",
    nan="nan",
    text_cast="toString({x})",
    trim="trimBoth({})",
    is_text="match(toTypeName({x}), 'String|Enum')",
    patterns=build_regex_conditions("match({t}, %s)"),
    parse_number=f"if(isNaN({_CLICKHOUSE_NUMBER}), NULL, {_CLICKHOUSE_NUMBER})",
    is_invalid_number=f"NOT {_CLICKHOUSE_IS_NUMBER} AND {{t}} NOT IN ({{markers}})"
    f" AND NOT match(lower({{t}}), {_NUMBER_REGEX})",
    parse_date="if(match(toTypeName({x}), 'DateTime'), toDateTime64({x}, 6, 'UTC'),"
    f" if(match({{t}}, {_DATE_REGEX}), parseDateTime64BestEffortOrNull({{t}}, 6, 'UTC'), NULL))",
    is_invalid_date="{t} NOT IN ({markers}) AND {date} IS NULL",
    has_implicit_zone="match(toTypeName({x}), 'DateTime') AND {x} IS NOT NULL",
    parse_seconds=build_regex_seconds("toFloat64OrZero(extract({t}, %s))"),
    raise_error="toFloat64(throwIf(ifNull({condition}, 0), {message}))",
    error_date_cast="toDateTime64({}, 6, 'UTC')",
    array_lookup="[{items}][{index}]",
    from_number=f"if(isNaN({_CLICKHOUSE_NUMBER}), NULL, {_CLICKHOUSE_NUMBER})",  # A Decimal goes through text.
    is_mistyped="match(toTypeName({x}), 'String') AND {x} IS NOT NULL",
    function_syntax=FunctionSyntax("CREATE OR REPLACE FUNCTION {name} AS ({parameters}) ->", "->", has_types=False),
    from_integer="toFloat64({x})",
    from_boolean="toUInt8({x})",
    exp="pow(e(), {})",  # Its own exp is a fast approximation.
    log="(log2({}) * 0.6931471805599453)",  # So is its log.
    values_table="(SELECT {columns} FROM VALUES({rows})) AS {alias}",
    type_names=("Nullable(String)", "Nullable(Float64)", "Nullable(Int64)", "Nullable(Bool)"),
)

_TRINO_IS_TEXT = "typeof({x}) LIKE '%char%'"
_TRINO_IS_ZONED = "typeof({x}) LIKE 'timestamp%zone'"
_TRINO_TEXT_NUMBER = "TRY_CAST(regexp_replace({t}, '(?i)inf.*', 'Infinity') AS DOUBLE)"
_TRINO_NUMBER = f"IF({_TRINO_IS_TEXT}, {_TRINO_TEXT_NUMBER}, TRY_CAST({{x}} AS DOUBLE))"
# A cast would round a fraction of a second, and read a time with no zone in the session's. TRY can hang the planner.
_TRINO_TIME = (
    "TRY_CAST(regexp_replace({t}, '[.][0-9]+|(?<=^.{{10}})T', ' ') || IF(regexp_like({t}, ':.*[A-Z+-]'), '', ' UTC')"
    " AS TIMESTAMP WITH TIME ZONE)"
)
TRINO = SqlDialect(
    name="trino",
    shape="lateral",
    keyword="CROSS JOIN LATERAL",
    limits=EngineLimits(
        terms=EngineLimit(400, "the stack of its parser"), query_bytes=EngineLimit(1_000_000, "query.max-length")
    ),
    leaves_per_stage=500,  # The JVM limits the size of the method that one expression becomes.
    partial_sum_reference="GREATEST({0}, {0})",  # It inlines a column that is used only once.
    quote_string=literals.build_concat_quoter("chr"),
    infinity="infinity()",
    nan="nan()",
    text_cast="CAST({x} AS VARCHAR)",
    # A double prints as 7.0E0.
    integer_text_cast="IF(typeof({x}) IN ('double', 'real'), regexp_replace(format('%s', {x}), '[.]0$|^NaN$|^null$'),"
    " CAST({x} AS VARCHAR))",
    boolean_text_cast="IF(typeof({x}) IN ('double', 'real') AND {x} IS NOT NULL, format('%s', {x}),"
    " CAST({x} AS VARCHAR))",
    strip_padding="IF(typeof({x}) LIKE 'char%', rtrim({text}, ' '), {text})",
    trim="trim({}, ' ')",
    is_text=_TRINO_IS_TEXT,
    patterns=build_regex_conditions("regexp_like({t}, %s)"),
    parse_number=f"IF(NOT is_nan({_TRINO_NUMBER}) AND {{t}} NOT IN ({{markers}}), {_TRINO_NUMBER})",
    is_invalid_number=f"{_TRINO_IS_TEXT} AND {{t}} NOT IN ({{markers}})"
    f" AND NOT regexp_like(lower({{t}}), {_NUMBER_REGEX})",
    parse_date=f"CAST(at_timezone({_TRINO_TIME}, 'UTC') AS TIMESTAMP)",
    is_invalid_date=f"{{t}} NOT IN ({{markers}})"
    f" AND NOT (({_TRINO_IS_ZONED} OR regexp_like({{t}}, {_DATE_REGEX})) AND {{date}} IS NOT NULL)",
    has_implicit_zone=f"{_TRINO_IS_ZONED} AND {{x}} IS NOT NULL",
    parse_seconds=build_regex_seconds("COALESCE(CAST(regexp_extract({t}, %s, 1) AS DOUBLE), 0)"),
    is_interval="typeof({x}) = 'interval day to second'",
    raise_error="CAST(fail({message} || {t}) AS DOUBLE)",
    error_date_cast="CAST(from_unixtime({}) AS TIMESTAMP)",
    from_number="IF(NOT is_nan(CAST({x} AS DOUBLE)), CAST({x} AS DOUBLE))",
    is_mistyped=f"{_TRINO_IS_TEXT} AND {{x}} IS NOT NULL",
    type_checks={"boolean": "typeof({x}) <> 'boolean' AND {x} IS NOT NULL"},
    function_syntax=FunctionSyntax("CREATE OR REPLACE FUNCTION {name}({parameters}) RETURNS {type}\nRETURN"),
    array_lookup="ARRAY[{items}][{index}]",
)

# The three below follow their vendors' documentation. The tests parse them, and run BigQuery's on ZetaSQL.
SNOWFLAKE = SqlDialect(
    name="snowflake",
    shape="exclude",
    keyword="EXCLUDE",
    create_view="CREATE OR REPLACE VIEW {} COPY GRANTS AS",
    case_insensitive_names=False,
    fold_case=str.upper,
    quote_string=literals.build_backslash_quoter("'", escape_utf16),
    format_threshold=lambda number: f"{number!r}::DOUBLE",
    format_double=lambda number: f"{number!r}::DOUBLE",
    timestamp_literal="'{time}'::TIMESTAMP_NTZ",
    infinity="'inf'::DOUBLE",
    nan="'NaN'::DOUBLE",
    text_cast="TO_VARCHAR({x})",
    binary_collation="COLLATE({}, '')",
    is_text="IS_VARCHAR(TO_VARIANT({x}))",
    patterns=build_regex_conditions("REGEXP_LIKE({exact_t}, %s)"),
    parse_number="NULLIF(CAST(CASE WHEN {t} NOT IN ({markers}) THEN {x} END AS DOUBLE), 'NaN'::DOUBLE)",
    is_invalid_number=f"{{t}} NOT IN ({{markers}}) AND NOT REGEXP_LIKE(LOWER({{exact_t}}), {_NUMBER_REGEX})",
    # TO_VARCHAR puts a space before a timestamp's zone.
    parse_date="CASE WHEN REGEXP_LIKE({exact_t}, '.*:.*[Z+-].*')"
    " THEN CONVERT_TIMEZONE('UTC', TRY_TO_TIMESTAMP_TZ({t}))::TIMESTAMP_NTZ"
    " ELSE TRY_TO_TIMESTAMP_NTZ({t}) END",
    is_invalid_date="{t} NOT IN ({markers}) AND ({t} NOT LIKE '____-__-__%' OR {date} IS NULL)",
    parse_seconds=build_regex_seconds("COALESCE(CAST(REGEXP_SUBSTR({exact_t}, %s, 1, 1, 'e') AS BIGINT), 0)"),
    raise_error="CAST({message} || {t} AS DOUBLE)",
    error_date_cast="TO_TIMESTAMP_NTZ(CAST({} AS INTEGER))",
    array_lookup="CAST(GET(ARRAY_CONSTRUCT({items}), {index} - 1) AS {type})",
)

# A BOOL has no cast to FLOAT64, even in a branch that is not taken, so every number goes through its text.
_BIGQUERY_IS_BOOL = "FORMAT('%T', {x}) IN ('true', 'false')"
_BIGQUERY_NUMBER = "SAFE_CAST({t} AS FLOAT64)"
# The cast needs seconds, at most six decimals, and a colon in the offset. With no zone it would use the session's.
_BIGQUERY_ZONED_TEXT = (
    f"{{exact_t}} || IF(REGEXP_CONTAINS({{exact_t}}, {_TIME_ZONE_REGEX}), '', IF(LENGTH({{t}}) = 10, ' 00:00Z', 'Z'))"
)
_BIGQUERY_TIME = (
    f"REGEXP_REPLACE(REGEXP_REPLACE(REGEXP_REPLACE({_BIGQUERY_ZONED_TEXT}, '[.][0-9]+', ''),"
    r" '^(.{{16}})([Z+-])', r'\1:00\2'), '([+-][0-9][0-9])([0-9][0-9])$', r'\1:\2')"
)
BIGQUERY = SqlDialect(
    name="bigquery",
    shape="exclude",
    keyword="EXCEPT",
    limits=EngineLimits(
        columns=EngineLimit(10_000, "the columns of a result"),
        query_bytes=EngineLimit(1_024_000, "the length of a query"),
        view_bytes=EngineLimit(256_000, "the length of a view's query"),
    ),
    quote_identifier=literals.build_backslash_quoter("`", escape_code_point),
    invalid_column_characters=r"[^\w %&=+:'<>#|-]",
    quote_string=literals.build_backslash_quoter("'", escape_code_point),
    timestamp_literal="TIMESTAMP '{time}+00'",
    infinity="CAST('inf' AS FLOAT64)",
    nan="CAST('NaN' AS FLOAT64)",
    text_cast="CAST({x} AS STRING)",
    binary_collation="COLLATE({}, '')",
    trim="TRIM({}, ' ')",
    is_text="""STARTS_WITH(FORMAT('%T', {x}), '"')""",  # %T writes a value as a literal.
    patterns=build_regex_conditions("REGEXP_CONTAINS({exact_t}, %s)"),
    parse_number=f"CASE {{t}} WHEN 'true' THEN 1 WHEN 'false' THEN 0"
    f" ELSE IF(IS_NAN({_BIGQUERY_NUMBER}), NULL, {_BIGQUERY_NUMBER}) END",
    is_invalid_number=f"{{t}} NOT IN ({{markers}}) AND NOT REGEXP_CONTAINS(LOWER({{exact_t}}), {_NUMBER_REGEX})"
    f" AND NOT {_BIGQUERY_IS_BOOL}",
    parse_date=f"IF(REGEXP_CONTAINS({{exact_t}}, {_DATE_REGEX}), SAFE_CAST({_BIGQUERY_TIME} AS TIMESTAMP), NULL)",
    is_invalid_date="{t} NOT IN ({markers}) AND {date} IS NULL",
    parse_seconds=build_regex_seconds("COALESCE(SAFE_CAST(REGEXP_EXTRACT({exact_t}, %s) AS INT64), 0)"),
    raise_error="ERROR({message} || {t})",
    from_number="IF(IS_NAN(CAST({x} AS FLOAT64)), NULL, CAST({x} AS FLOAT64))",
    from_integer="CAST({x} AS FLOAT64)",
    from_boolean="CAST({x} AS INT64)",
    array_lookup="[{items}][ORDINAL({index})]",
    values_table="",
    type_names=("STRING", "FLOAT64", "INT64", "BOOL"),
)

_SQLSERVER_PADDING_SENTINEL = "\x01"  # Appended to text with a trailing space, which every collation ignores.
# A cast takes ISO text only with seconds, and with a colon between the hours and minutes of its offset.
_SQLSERVER_TIME = (
    "TRY_CAST(REPLACE(LEFT({t}, 16), ' ', 'T')"
    " + CASE WHEN LEN({t}) >= 16 AND SUBSTRING({t}, 17, 1) <> ':' THEN ':00' ELSE '' END"
    " + CASE WHEN {t} LIKE '%:%[-+][0-9][0-9]' THEN SUBSTRING({t}, 17, 99) + ':00'"
    " WHEN {t} LIKE '%:%[-+][0-9][0-9][0-9][0-9]' THEN SUBSTRING(STUFF({t}, LEN({t}) - 1, 0, ':'), 17, 99)"
    " ELSE SUBSTRING({t}, 17, 99) END AS DATETIMEOFFSET)"
)
# The CASE has the column's type, and only text keeps the leading zero.
_SQLSERVER_IS_TEXT = "CONVERT(NVARCHAR(4000), CASE WHEN 1 = 0 THEN {x} ELSE '01' END) = '01'"
SQLSERVER = SqlDialect(
    name="sqlserver",
    shape="lateral",
    keyword="CROSS APPLY",
    advice="Needs SQL Server 2016 SP1 or later.",
    max_nesting=6,  # It allows 10 levels of CASE, and reading an input takes up to three.
    limits=EngineLimits(
        # Each leaf adds at least its value, a column and a threshold.
        leaves=EngineLimit(65_535 // 3, "an expression may hold 65,535 names and constants"),
        columns=EngineLimit(4_096, "the columns of a SELECT"),
        view_columns=EngineLimit(1_024, "the columns of a view"),
    ),
    sqlglot_name="tsql",
    create_view="CREATE OR ALTER VIEW {} AS",
    quote_identifier=literals.build_doubling_quoter("[", "]"),
    invalid_name_pattern=r"^$|\x00|(?s:.{129})",
    quote_string=literals.quote_sqlserver_string,
    format_threshold=literals.format_normal_threshold,
    has_subnormals=False,
    timestamp_literal="CAST('{time} +00:00' AS DATETIMEOFFSET)",
    booleans=("CAST(0 AS BIT)", "CAST(1 AS BIT)"),
    infinity="1.79e308",
    nan="NULL",
    text_cast="CONVERT(NVARCHAR(4000), {x}, 126)",
    binary_collation="({0} + CASE WHEN UNICODE(RIGHT({0}, 1)) = 32 THEN NCHAR(1) ELSE N'' END)"
    " COLLATE Latin1_General_100_BIN2",
    encode_category=lambda text: text + _SQLSERVER_PADDING_SENTINEL if text.endswith(" ") else text,
    trim="LTRIM(RTRIM({}))",
    is_text=_SQLSERVER_IS_TEXT,
    patterns=patterns.SQLSERVER_PATTERNS,
    parse_number="CASE WHEN {t} NOT IN ({markers}) THEN TRY_CAST({x} AS FLOAT) END",
    is_invalid_number="{t} NOT IN ({markers}) AND TRY_CAST({x} AS FLOAT) IS NULL",
    parse_date=f"CASE WHEN {{t}} NOT IN ({{markers}}) THEN {_SQLSERVER_TIME} END",
    is_invalid_date=f"{{t}} NOT IN ({{markers}}) AND ({{t}} NOT LIKE '____-__-__%' OR {_SQLSERVER_TIME} IS NULL)",
    parse_month="LEFT({t}, 7)",
    parse_seconds=patterns.SQLSERVER_SECONDS,
    raise_error="CAST({message} + {t} AS INT)",
    error_date_cast="DATEADD(DAY, {}, SYSDATETIMEOFFSET())",
    from_number="CAST({x} AS FLOAT)",
    from_integer="CAST({x} AS FLOAT)",
    is_mistyped=f"{{x}} IS NOT NULL AND {_SQLSERVER_IS_TEXT}",  # The cast would read '' as 0.
    format_min=literals.build_aggregate_formatter("MIN"),  # LEAST and GREATEST need SQL Server 2022.
    format_max=literals.build_aggregate_formatter("MAX"),
    concatenation=("", "+", ""),
    substring="SUBSTRING",
    log="LOG({})",
    type_names=("NVARCHAR(4000)", "FLOAT", "BIGINT", "BIT"),
)

DIALECTS = {
    d.name: d for d in (SQLITE, DUCKDB, POSTGRES, MYSQL, SPARK, CLICKHOUSE, TRINO, SNOWFLAKE, BIGQUERY, SQLSERVER)
}
_DIALECT_ALIASES = {
    "athena": "trino",
    "postgresql": "postgres",
    "mariadb": "mysql",
    "mssql": "sqlserver",
    "tsql": "sqlserver",
}


def get_dialect(name: str | None) -> SqlDialect:
    if name is None:
        raise OptionError(f"SQL needs a --dialect, as the wrong one can fail silently: {format_names(DIALECTS)}.")
    key = _DIALECT_ALIASES.get(str(name).lower(), str(name).lower())
    if key not in DIALECTS:
        raise build_not_found_error("dialect", name, DIALECTS)
    return DIALECTS[key]
