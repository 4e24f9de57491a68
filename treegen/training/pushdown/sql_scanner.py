"""The binning query, and scans in plain SQL: a generated CASE routes the rows, and GROUP BY aggregates them."""

from collections.abc import Collection
from typing import Any

import numpy as np

from treegen.codegen.sql.dialects import SqlDialect
from treegen.codegen.sql.query import build_routing_case
from treegen.codegen.sql.values import format_literal
from treegen.database.engines.base import Engine
from treegen.database.sql_functions import get_sql_functions
from treegen.model.structure import TreeStructure, compute_offsets
from treegen.training.pushdown.profile import N_HASH_BUCKETS, TableProfile
from treegen.training.pushdown.spark_blocks import GroupAggregates
from treegen.training.pushdown.splitter import MAX_GROUPS

_MAX_INLINE_CASE_LEAVES = 24


def build_binning_sql(profile: TableProfile, dialect: SqlDialect, unbinned: Collection[int] = ()) -> str:
    """Return a query of the bins b0, b1..., the class index or value y, any weight w, and the hash bucket `part`.

    The features in `unbinned` are left for the caller to bin, as doubles in one array, `numbers`. Spark transfers an
    array much faster than separate columns.
    """
    functions = get_sql_functions(dialect.name)
    classes = profile.class_values
    columns = {f"v{index}": bins.edges for index, bins in enumerate(profile.bins) if index not in unbinned}
    if classes:
        columns["y"] = classes[1:]
    if functions.bucket or not columns:
        source = profile.source_sql
        bin_sql = {
            x: functions.bucket.format(x=x, edges=_format_literals(dialect, edges)) if edges else "0"
            for x, edges in columns.items()
        }
    else:
        source, bin_sql = _build_binary_search_sql(dialect, profile.source_sql, columns)
    select_list = []
    if unbinned:
        select_list.append(f"array({', '.join(f'CAST(v{index} AS DOUBLE)' for index in unbinned)}) AS numbers")
    for index, bins in enumerate(profile.bins):
        if index in unbinned:
            continue
        bin_number = f"CASE WHEN v{index} IS NULL THEN {bins.missing_bin} ELSE {bin_sql[f'v{index}']} END"
        bin_type = functions.small_integer if bins.missing_bin < 256 else "INTEGER"
        select_list.append(f"CAST({bin_number} AS {bin_type}) AS b{index}")
    select_list.append(f"CAST({bin_sql['y']} AS SMALLINT) AS y" if classes else "y")
    if profile.is_weighted:
        select_list.append("w")
    bucket = f"h % {N_HASH_BUCKETS}" if profile.has_holdout else "0"  # A constant avoids hashing the rows.
    select_list.append(f"CAST({bucket} AS {functions.small_integer}) AS part")
    return f"SELECT {', '.join(select_list)} FROM {source}"


def _build_binary_search_sql(
    dialect: SqlDialect, source: str, columns: dict[str, list[Any]]
) -> tuple[str, dict[str, str]]:
    """Return a binary search as one subquery per step, and each bin's expression. Nested CASE is much slower."""
    starts = {x: _build_search_start(dialect, x, edges) for x, edges in columns.items()}
    bin_sql = {x: f"{x}_start" for x in columns}
    source = f"(SELECT *, {', '.join(f'{starts[x][0]} AS {bin_sql[x]}' for x in columns)} FROM {source}) AS started"
    for bit in reversed(range(max(bits for _, bits in starts.values()))):
        steps = {}
        for x, edges in columns.items():
            if bit < starts[x][1]:
                padded = edges + edges[-1:] * (1 << starts[x][1])
                index = f"{bin_sql[x]} + {1 << bit}"
                edge = dialect.array_lookup.format(items=_format_literals(dialect, padded), index=index)
                steps[x] = f"{bin_sql[x]} + {1 << bit} * CAST({x} >= {edge} AS INTEGER) AS {x}_{bit}"
        bin_sql |= {x: f"{x}_{bit}" for x in steps}
        source = f"(SELECT *, {', '.join(steps.values())} FROM {source}) AS bit{bit}"
    return source, {x: f"LEAST({bin_sql[x]}, {len(edges)})" for x, edges in columns.items()}


def _build_search_start(dialect: SqlDialect, column: str, edges: list[Any]) -> tuple[str, int]:
    """Return an expression for the bin at which the search of `column` starts, and the number of steps it needs.

    Values fall into the cells of a uniform grid, and only the edges in a value's own cell are searched. Rounding is
    harmless, because the engine and NumPy compute a cell with the same two operations.
    """
    full_search = "0", len(edges).bit_length()
    if len(edges) < 8 or isinstance(edges[0], str) or not 1e-100 < edges[-1] - edges[0] < 1e100:
        return full_search
    scale = 2 * len(edges) / (edges[-1] - edges[0])
    cell_counts = np.bincount(((np.array(edges) - edges[0]) * scale).astype(np.int64))
    low = dialect.format_double(edges[0])
    high = dialect.format_double(edges[-1])
    cell = (
        f"CAST(FLOOR((LEAST(GREATEST({column}, {low}), {high}) - {low}) * {dialect.format_double(scale)}) AS INTEGER)"
    )
    offsets = ", ".join(map(str, compute_offsets(cell_counts).tolist()))
    start = dialect.array_lookup.format(items=offsets, index=f"{cell} + 1")
    return min(full_search, (start, int(cell_counts.max()).bit_length()), key=lambda plan: plan[1])


def _format_literals(dialect: SqlDialect, values: list[Any]) -> str:
    return ", ".join(format_literal(dialect, value) for value in values)


class SqlScanner:
    """A `BinScanner` over `table`, which holds the binned rows."""

    def __init__(self, engine: Engine, profile: TableProfile, table: str) -> None:
        self._engine = engine
        self._profile = profile
        self._table = table
        self._functions = get_sql_functions(engine.dialect.name)

    def count_by_bin(self, tree: TreeStructure | None, node_ids: dict[int, int], first_bucket: int) -> GroupAggregates:
        offsets = self._profile.bin_offsets
        slots = ", ".join(f"CAST(b{index} AS INTEGER) + {offset}" for index, offset in enumerate(offsets[:-1]))
        hint = self._functions.fence_hint if tree is not None and tree.n_leaves > _MAX_INLINE_CASE_LEAVES else ""
        where = f"part >= {first_bucket}" if first_bucket else "1 = 1"
        routed = f"SELECT {hint} *, {self._build_routing_case(tree, node_ids)} AS node FROM {self._table} WHERE {where}"
        fenced = f"({routed} {self._functions.optimizer_fence}) AS routed"
        unnested = self._functions.unnest.format(slots=slots, rows=fenced)
        rows = f"SELECT node, y, w, {unnested}" if self._profile.is_weighted else f"SELECT node, y, {unnested}"
        return self._query_groups(f"CAST(node AS BIGINT) * {offsets[-1]} + slot", rows)

    def count_by_leaf(self, tree: TreeStructure, last_bucket: int) -> GroupAggregates:
        leaves = {node: node for node in np.flatnonzero(tree.is_leaf).tolist()}
        rows = f"SELECT *, {self._build_routing_case(tree, leaves)} AS node FROM {self._table}"
        return self._query_groups(f"CAST(LEAST(part, {last_bucket}) AS BIGINT) * {tree.n_nodes} + node", rows)

    def _build_routing_case(self, tree: TreeStructure | None, node_ids: dict[int, int]) -> str:
        if tree is None or tree.n_nodes == 1:
            return "0"
        references = {f"b{i}": f"NULLIF(b{i}, {self._profile.bins[i].missing_bin})" for i in tree.input_indices}
        return build_routing_case(tree, self._engine.dialect, references, lambda leaf: str(node_ids.get(leaf, -1)))

    def _query_groups(self, key: str, rows: str) -> GroupAggregates:
        profile = self._profile
        weight = "w" if profile.is_weighted else "1"
        shift = f"(y - {self._engine.dialect.format_double(profile.center)})"
        aggregates = ["SUM(w)" if profile.is_weighted else "COUNT(*)"]
        if profile.schema.is_regression:
            aggregates += [f"SUM({weight} * {shift})", f"SUM({weight} * {shift} * {shift})", "MIN(y)", "MAX(y)"]
        else:
            key = f"({key}) * {len(profile.schema.classes)} + y"
        select_list = ", ".join(f"{aggregate} AS f{index}" for index, aggregate in enumerate(aggregates))
        sql = f"SELECT {key} AS k, {select_list} FROM ({rows}) AS s GROUP BY 1 LIMIT {MAX_GROUPS + 1}"
        result = self._engine.fetch_table(sql)
        columns = [np.asarray(result.fetch_column(1 + index), float) for index in range(len(aggregates))]
        return GroupAggregates(np.asarray(result.fetch_column(0), np.int64), np.array(columns))
