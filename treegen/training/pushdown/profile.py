"""Profiling a table before binning: its size, and each column's distinct values or quantiles."""

import math
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from treegen import limits
from treegen.codegen.sql.inputs import SqlInputReader
from treegen.codegen.sql.values import format_literal
from treegen.data.target import MAX_TARGET, MAX_WEIGHT, make_target_feature
from treegen.database.engines.base import Engine
from treegen.database.relation import Relation
from treegen.database.sql_functions import MONTH_INDEX_SQL, get_sql_functions
from treegen.errors import DataError, format_plural
from treegen.model.histograms import ValueDistribution
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array, compute_offsets
from treegen.model.thresholds import choose_thresholds
from treegen.utils.logging import log_warning, report_progress

N_HASH_BUCKETS = 10  # Each row is assigned to a bucket by a hash of its values.
_MIN_SAMPLE_ROWS = 60_000
_SAMPLE_ROWS_PER_BIN = 250
_COLUMNS_PER_QUERY = 30
_MIN_QUANTILES = 256  # The drift baseline needs this many, whatever the number of bins.


class PushdownBins(NamedTuple):
    edges: list[Any]  # A value's bin is the number of edges <= it. Missing values have an extra, last bin.
    values: Array | None = None  # float64 (n_bins,): each bin's value, if every bin holds only one.
    thresholds: Array | None = None  # float64 (n_bins - 1,): otherwise, the threshold after each bin.

    @property
    def missing_bin(self) -> int:
        return len(self.edges) + 1


class TableProfile(NamedTuple):
    schema: Schema
    source_sql: str  # A FROM clause for the usable rows: features v0, v1..., target y, weight w and hash h.
    is_weighted: bool
    n_rows: int
    unit_weight: float  # The weight of one row: the mean weight, unless the weights are taken as counts.
    has_integer_weights: bool
    center: float  # Near the mean of a numeric target. Sums of squares about it lose few digits.
    has_many_duplicates: bool
    bins: list[PushdownBins]
    distributions: list[ValueDistribution]  # By feature. Those of high-cardinality features come from a sample.
    has_holdout: bool = False  # Whether some hash buckets are excluded from tree growth.

    @property
    def bin_offsets(self) -> Array:
        """Each feature's offset in the concatenated bins, followed by the total number of bins."""
        return compute_offsets(np.array([bins.missing_bin + 1 for bins in self.bins] + [0]))

    @property
    def class_values(self) -> list[Any]:
        return list(make_target_feature(self.schema).categories)


def profile_table(relation: Relation, schema: Schema, weight: str | None, max_bins: int, seed: int) -> TableProfile:
    report_progress("Profiling the columns")
    engine = relation.engine
    source = _build_input_sql(relation, schema, weight, seed)
    usable = "y IS NOT NULL AND w > 0" if weight else "y IS NOT NULL"
    rows = f"{source} WHERE {usable}"
    n_rows, mean_weight, integer_weights, center, has_missing = _summarize_table(engine, source, usable, schema, weight)
    sampled, has_duplicates = _sample_quantiles(engine, rows, n_rows, schema, max_bins)
    value_counts = _query_value_counts(engine, rows, [i for i in range(len(schema.features)) if i not in sampled])
    features = []
    bins = []
    distributions = []
    for index, feature in enumerate(schema.features):
        feature = replace(feature, has_missing=has_missing[index])
        if index in sampled:
            values = sampled[index]
            step = len(sampled[index]) // (max_bins + 1)
            counts = [1] * len(values)
            bins.append(_bin_at_quantiles(schema, index, np.array(values[step:-1:step], float)))
        elif feature.is_categorical:
            values, counts = value_counts[index]
            limits.check_limit(len(values), limits.MAX_CATEGORIES, f"Categories in {feature.name!r}", "--ignore it.")
            feature = feature if feature.kind == "boolean" else replace(feature, categories=tuple(values))
            bins.append(PushdownBins(list(feature.categories[1:])))
            values = [feature.category_codes[value] for value in values]
        else:
            values, counts = value_counts[index]
            feature = replace(feature, is_indicator=feature.kind == "number" and set(values) <= {0, 1})
            bins.append(_bin_value_counts(schema, index, values, counts, max_bins))
        features.append(feature)
        distributions.append(ValueDistribution.from_values(np.array(values, float), np.array(counts, float)))
    schema = replace(schema, features=tuple(features))
    return TableProfile(
        schema, rows, bool(weight), n_rows, mean_weight, integer_weights, center, has_duplicates, bins, distributions
    )


def _bin_value_counts(
    schema: Schema, index: int, values: list[float], counts: list[int], max_bins: int
) -> PushdownBins:
    if len(values) <= max_bins:
        return PushdownBins(values[1:], np.array(values, float))
    fractions = np.arange(1, max_bins + 1) / (max_bins + 1)
    return _bin_at_quantiles(schema, index, np.quantile(values, fractions, weights=counts, method="inverted_cdf"))


def _build_input_sql(relation: Relation, schema: Schema, weight: str | None, seed: int) -> str:
    """Return a subquery of all rows, with the same input validation as in generated SQL."""
    dialect = relation.engine.dialect
    functions = get_sql_functions(relation.engine.dialect.name)
    inputs = {f"v{index}": feature for index, feature in enumerate(schema.features)}
    inputs |= {"y": make_target_feature(schema)} | ({"w": Feature(weight)} if weight else {})
    select_list = []
    for alias, feature in inputs.items():
        reference = "t." + dialect.quote_identifier(feature.name)
        checked = " ".join(SqlInputReader(dialect, schema, feature, reference).checked_lines)
        if feature.value_type == "date":
            checked = functions.epoch_seconds.format(checked)
        elif feature.value_type == "month":
            checked = f"CAST({MONTH_INDEX_SQL.format(checked)} AS {dialect.type_names[1]})"
        select_list.append(f"{checked} AS {alias}")
    columns = ", ".join("t." + dialect.quote_identifier(name) for name in relation.columns)
    select_list.append(f"{functions.row_hash.format(columns=columns, seed=seed)} AS h")
    return f"(SELECT {', '.join(select_list)} FROM {relation.sql} AS t {functions.optimizer_fence}) AS checked"


def _query_aggregates(engine: Engine, aggregates: dict[str, str], rows: str) -> dict[str, Any]:
    select_list = ", ".join(f"{expression} AS {name}" for name, expression in aggregates.items())
    return {name: values[0] for name, values in engine.run_query(f"SELECT {select_list} FROM {rows}").items()}


class _TableSummary(NamedTuple):
    n_rows: int
    mean_weight: float
    has_integer_weights: bool
    center: float
    has_missing: list[bool]  # For each feature.


def _summarize_table(engine: Engine, source: str, usable: str, schema: Schema, weight: str | None) -> _TableSummary:
    """Summarize the table in one scan, and reject the data that in-memory training would reject."""
    predicates = {"n": usable, "unlabelled": "y IS NULL"}
    predicates |= {f"missing{index}": f"v{index} IS NULL AND {usable}" for index in range(len(schema.features))}
    aggregates = {"centre": "AVG(y)", "largest": "MAX(ABS(y))"} if schema.is_regression else {}
    if schema.classes:
        classes = ", ".join(format_literal(engine.dialect, label) for label in make_target_feature(schema).categories)
        predicates["unknown_class"] = f"y NOT IN ({classes})"
    if weight:
        predicates["bad"] = f"y IS NOT NULL AND NOT COALESCE(w >= 0 AND w < {MAX_WEIGHT}, FALSE)"
        predicates["fractions"] = "w <> floor(w)"
        aggregates["total"] = f"SUM(CASE WHEN {usable} THEN w END)"
    aggregates |= {name: f"COUNT(CASE WHEN {predicate} THEN 1 END)" for name, predicate in predicates.items()}
    result = _query_aggregates(engine, aggregates, source)
    if n_invalid := result.get("bad"):
        raise DataError(f"Column {weight!r}: a weight must be a number, 0 or more ({format_plural(n_invalid, 'row')}).")
    if result.get("unknown_class"):
        raise DataError(f"The engine formats some classes of {schema.target!r} in two ways. Cast it to text in a view.")
    if not result["n"]:
        raise DataError("The table has no rows to learn from.")
    if result.get("largest", 0) > MAX_TARGET:
        raise DataError(f"Column {schema.target!r}: {result['largest']} is too large for a target.")
    if result["unlabelled"]:
        log_warning(f"Left out {format_plural(result['unlabelled'], 'row')} with no {schema.target!r}.")
    mean_weight = result["total"] / result["n"] if weight else 1.0
    has_missing = [result[f"missing{index}"] > 0 for index in range(len(schema.features))]
    center = float(f"{result.get('centre', 0):.6g}")
    return _TableSummary(result["n"], mean_weight, not result.get("fractions"), center, has_missing)


def _sample_quantiles(
    engine: Engine, rows: str, n_rows: int, schema: Schema, max_bins: int
) -> tuple[dict[int, list[float]], bool]:
    """Return sampled quantiles of each ordered feature with over `max_bins` values, and whether duplicates are common.

    The quantiles run from the minimum to the maximum, in an integer number of steps per bin.
    """
    ordered = [index for index, feature in enumerate(schema.features) if not feature.is_categorical]
    n_steps = (max_bins + 1) * math.ceil(_MIN_QUANTILES / (max_bins + 1))
    fractions = ", ".join(repr(step / n_steps) for step in range(n_steps + 1))
    sample_size = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_BIN * max_bins)
    modulus = max(1, n_rows // sample_size) * N_HASH_BUCKETS + 1  # Add 1 to be independent of the buckets.
    template = get_sql_functions(engine.dialect.name).quantiles
    aggregates = {
        f"q{index}": template.format(x=f"v{index}", fractions=fractions, n_steps=n_steps) for index in ordered
    }
    with engine.materialize_query(f"SELECT * FROM {rows} AND h % {modulus} <= {N_HASH_BUCKETS}") as sample:
        result = _query_aggregates(engine, aggregates | {"n": "COUNT(*)"}, sample)
        quantiles = {index: result[f"q{index}"] or [] for index in ordered}
        # Over `max_bins` distinct quantiles prove a high cardinality. Count the other columns' distinct values.
        unproven = [f"v{index}" for index in ordered if len(set(quantiles[index])) <= max_bins]
        result |= _query_aggregates(engine, {name: f"COUNT(DISTINCT {name})" for name in ("h", *unproven)}, sample)
    sampled = {index: quantiles[index] for index in ordered if result.get(f"v{index}", np.inf) > max_bins}
    return sampled, result["h"] < 0.8 * result["n"]


def _query_value_counts(engine: Engine, rows: str, indices: list[int]) -> dict[int, tuple[list[Any], list[int]]]:
    """Return the sorted distinct values of each feature in `indices`, and their counts."""
    value_counts = {}
    max_groups = limits.MAX_CATEGORIES * 10
    for batch in batched(indices, _COLUMNS_PER_QUERY, strict=False):
        names = {index: f"v{index}" for index in batch}
        select_list = ", ".join(names.values())
        sets = ", ".join(f"({name})" for name in names.values())
        sql = f"SELECT {select_list}, COUNT(*) AS n FROM {rows} GROUP BY GROUPING SETS ({sets}) LIMIT {max_groups + 1}"
        result = engine.run_query(sql)
        limits.check_limit(len(result["n"]), max_groups, "Distinct values", "--ignore the columns that hold IDs.")
        for index, name in names.items():
            pairs = sorted((value, n) for value, n in zip(result[name], result["n"], strict=True) if value is not None)
            value_counts[index] = [v if isinstance(v, str) else float(v) + 0.0 for v, _ in pairs], [n for _, n in pairs]
    return value_counts


def _bin_at_quantiles(schema: Schema, index: int, quantiles: Array) -> PushdownBins:
    """Return bins with a round threshold between adjacent `quantiles`. A repeated quantile gets its own bin."""
    values, counts = np.unique(quantiles, return_counts=True)
    low = values[:-1]
    high = values[1:]
    is_tied = (counts[:-1] > 1) & np.isfinite(low) & np.isfinite(high)
    high = high.copy()
    high[is_tied] = low[is_tied] + high[is_tied] / 64 - low[is_tied] / 64
    if schema.features[index].time_scale:
        high = np.ceil(high)
    cuts = choose_thresholds(schema, np.full(len(low), index), low, np.maximum(high, np.nextafter(low, np.inf)))
    return PushdownBins(np.nextafter(cuts, np.inf).tolist(), thresholds=cuts)
