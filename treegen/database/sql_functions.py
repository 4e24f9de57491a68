"""Engine-specific SQL templates for aggregate queries."""

from typing import NamedTuple

from treegen.errors import OptionError

# Months since the year 0, from validated YYYY-MM text. The syntax is the same in all these engines.
MONTH_INDEX_SQL = "(12 * CAST(SUBSTR({0}, 1, 4) AS INTEGER) + CAST(SUBSTR({0}, 6, 2) AS INTEGER) - 1)"


class SqlFunctions(NamedTuple):
    row_hash: str  # Non-negative integer hash of {columns} and {seed}.
    epoch_seconds: str  # Unix time of a validated date.
    quantiles: str  # Quantiles of {x} at {fractions}, which run from 0 to 1 in {n_steps} steps.
    unnest: str  # One row for each of {slots}, from the {rows} with node >= 0.
    small_integer: str  # A type that holds 0 to 255.
    bucket: str = ""  # Count of {edges} <= {x}. If empty, a binary search is generated instead.
    optimizer_fence: str = ""  # Ends a subquery that the engine must not merge into the query around it.
    fence_hint: str = ""  # A fence as a hint, for an engine that would compile both into one oversized function.


SQL_FUNCTIONS = {
    "duckdb": SqlFunctions(
        row_hash="CAST(hash({columns}, {seed}) >> 8 AS BIGINT)",
        epoch_seconds="floor(epoch({}))",
        quantiles="quantile_disc({x}, [{fractions}])",
        unnest="unnest([{slots}]) AS slot FROM {rows} WHERE node >= 0",
        small_integer="UTINYINT",
    ),
    "postgres": SqlFunctions(
        row_hash="(hashtextextended(ROW({columns})::text, {seed}) & 72057594037927935)",
        epoch_seconds="floor(extract(epoch FROM {}))::float8",
        quantiles="percentile_disc(ARRAY[{fractions}]::float8[]) WITHIN GROUP (ORDER BY {x})",
        unnest="unnest(ARRAY[{slots}]) AS slot FROM {rows} WHERE node >= 0",
        small_integer="int",
        bucket="width_bucket({x}, ARRAY[{edges}])",
        optimizer_fence="OFFSET 0",
    ),
    "spark": SqlFunctions(
        row_hash="shiftrightunsigned(xxhash64({columns}, {seed}), 8)",
        epoch_seconds="CAST(unix_seconds({}) AS DOUBLE)",
        # The sample is small, so sorting it beats percentile_approx. The outer transform only names the sorted list.
        quantiles="transform(array(sort_array(collect_list({x}))), sorted -> transform(sequence(0, {n_steps}), step -> "
        "try_element_at(sorted, GREATEST(CAST(CEIL(step * DOUBLE(size(sorted)) / {n_steps}) AS INT), 1))))[0]",
        unnest="explode(IF(node >= 0, array({slots}), NULL)) AS slot FROM {rows}",  # WHERE would route twice.
        small_integer="SMALLINT",
        fence_hint="/*+ COALESCE(1000000) */",  # Exceeds the partition count, so no partitions are merged.
    ),
}


def get_sql_functions(dialect: str) -> SqlFunctions:
    if dialect not in SQL_FUNCTIONS:
        raise OptionError(
            f"Training is pushed down only to DuckDB, PostgreSQL and Spark, not to {dialect}. "
            "--pushdown never fetches the table, if it fits in memory."
        )
    return SQL_FUNCTIONS[dialect]
