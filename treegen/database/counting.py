"""Aggregation of a table's rows by leaf, inside the SQL engine, without fetching them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treegen.codegen.sql.inputs import SqlInputReader
from treegen.codegen.sql.query import build_routing_case
from treegen.codegen.sql.scores import build_prediction_sql
from treegen.data.outliers import MIN_ROW_COUNT, ClipBounds, compute_bounds_from_tails, compute_tail_length
from treegen.data.table import Table, to_table
from treegen.database.relation import Relation
from treegen.errors import DataError, build_not_found_error
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array, TreeStructure
from treegen.utils.names import find_unique_match


class LeafAggregates(NamedTuple):
    """Statistics for each group of rows that reach the same leaves. The arrays are float64 (n_groups,)."""

    leaf_indices: list[Array]  # One int64 array for each tree.
    n_rows: Array
    weight: Array
    mean: Array  # Mean of a numeric target; NaN for a group whose target is missing.
    squared_error: Array  # Weighted sum of squared deviations from `mean`.
    group_values: Table | None  # Each group's value in the `by` column.
    decision_leaves: Array  # int64: each group's leaf in the rules of `policy`. Empty without one.


def find_column(relation: Relation, name: str) -> str | None:
    """Return the column `name`, or else its only case-insensitive match, because engines fold the case of names."""
    return find_unique_match(name, relation.columns, str.casefold)


def aggregate_by_leaf(
    relation: Relation,
    trees: Sequence[TreeStructure],
    *,
    weight: str | None = None,
    exposure: str | None = None,
    by: str | None = None,
    regression_model: Ensemble | None = None,
    policy: Ensemble | None = None,
) -> LeafAggregates:
    """Group rows by leaf and by `by`. Also aggregate the target of `regression_model`, whose trees start `trees`.

    With `policy`, whose inner model's trees start `trees`, also group them by its matching rule.
    """
    dialect = relation.engine.dialect
    all_trees = [*trees, *(policy.trees if policy else ())]
    inputs = {feature.name: (tree.schema, feature) for tree in all_trees for feature in tree.inputs}
    aliases = {name: f"v{index}" for index, name in enumerate(inputs)}
    columns = [f"{_build_input_sql(relation, *inputs[name])} AS {alias}" for name, alias in aliases.items()]
    factors = [_build_input_sql(relation, Schema((), ""), Feature(name)) for name in (weight, exposure) if name]
    columns.append(f"{' * '.join(factors) or 1} AS w")
    keys = [f"k{index}" for index in range(len(trees))]
    outputs = [f"{build_routing_case(tree, dialect, aliases)} AS k{index}" for index, tree in enumerate(trees)]
    outputs += ["w", *(aliases.values() if policy else ())]
    aggregates = ["COUNT(*) AS n", "SUM(w) AS weight", "MIN(COALESCE(w, -1)) AS min_weight"]
    if by is not None:
        # Also grouping by the binary-collated text separates values that the column's collation would merge.
        column = _require_column(relation, by)
        exact_text = dialect.binary_collation.format(dialect.text_cast.format(x=dialect.quote_identifier(column)))
        columns += [f"{relation.columns[column]} AS grouped_by", f"{exact_text} AS as_text"]
        outputs += ["grouped_by", "as_text"]
        keys += ["grouped_by", "as_text"]
    if regression_model:
        schema = regression_model.schema
        divisor = f" / NULLIF({factors[-1]}, 0)" if exposure else ""
        columns.append(f"{_build_input_sql(relation, schema, Feature(schema.target))}{divisor} AS y")
        outputs.append("y")
    rows = f"(SELECT {', '.join(columns)} FROM {relation.sql} AS t) AS inputs"
    rows = f"(SELECT {', '.join(outputs)} FROM {rows}) AS routed"
    if policy:
        score = _build_score_sql(relation, policy.scorer, policy.scorer.event_score_index)
        rows = f"(SELECT routed.*, {score} AS s FROM {rows}) AS scored"
        rule = build_routing_case(policy.tree, dialect, aliases, score="s")
        rows = f"(SELECT scored.*, {rule} AS d FROM {rows}) AS routed"
        keys.append("d")
    if regression_model:
        # Summing errors rather than target values preserves precision. Grouping by their sign also gives the MAE.
        score = _build_score_sql(relation, regression_model, 0)
        error = f"y - {build_prediction_sql(regression_model, dialect, [score])}"
        rows = f"(SELECT routed.*, {error} AS e, SIGN({error}) AS side FROM {rows}) AS measured"
        keys.append("side")
        aggregates += ["SUM(w * e) AS errors", "SUM(w * e * e) AS squares"]
    group_by = f" GROUP BY {', '.join(keys)}" if keys else ""
    result = relation.engine.run_query(f"SELECT {', '.join([*keys, *aggregates])} FROM {rows}{group_by}")

    def to_float_array(name: str) -> Array:
        return np.array([np.nan if value is None else float(value) for value in result[name]])

    if not to_float_array("n").sum():
        raise DataError(f"{relation.name} has no rows.")
    if (to_float_array("min_weight") < 0).any():
        raise DataError(
            f"Column {weight or exposure!r} has a missing or negative value: a weight must be a number, 0 or more."
        )
    leaves = [to_float_array(key).astype(np.int64) for key in keys[: len(trees)]]
    weights = to_float_array("weight")
    mean = squared_error = np.full(len(weights), np.nan)
    if regression_model:
        mean_error = to_float_array("errors") / np.maximum(weights, 1e-300)
        scores = regression_model.sum_leaf_values(leaves[: len(regression_model.trees)])
        mean = regression_model.predict_from_scores(scores) + mean_error
        squared_error = np.maximum(to_float_array("squares") - mean_error * to_float_array("errors"), 0)
    group_values = None if by is None else to_table({by: result["grouped_by"]})
    decision_leaves = (to_float_array("d") if policy else np.zeros(0)).astype(np.int64)
    return LeafAggregates(leaves, to_float_array("n"), weights, mean, squared_error, group_values, decision_leaves)


def query_clip_bounds(relation: Relation, schema: Schema, weight: str | None, row_count: int) -> ClipBounds | None:
    """Return the clip bounds of a numeric target, from the tails of its `row_count` values with a positive weight."""
    if row_count < MIN_ROW_COUNT:
        return None
    target = _build_input_sql(relation, schema, Feature(schema.target))
    weights = _build_input_sql(relation, Schema((), ""), Feature(weight)) if weight else "1"
    rows = f"(SELECT {target} AS y, {weights} AS w FROM {relation.sql} AS t) AS targets WHERE y IS NOT NULL AND w > 0"
    tails = []
    for direction in ("ASC", "DESC"):
        query = f"SELECT y FROM {rows} ORDER BY y {direction} LIMIT {compute_tail_length(row_count)}"
        tails.append(np.sort(np.array(relation.engine.run_query(query)["y"], float)))
    return compute_bounds_from_tails(*tails)


def query_leaf_values(relation: Relation, tree: TreeStructure, leaf: int, limit: int) -> list[str]:
    """Return the `limit` most frequent values that the single-column `tree` routes to `leaf`."""
    (feature,) = tree.inputs
    case = build_routing_case(tree, relation.engine.dialect, {feature.name: "v"})
    rows = f"SELECT {_build_input_sql(relation, tree.schema, feature)} AS v FROM {relation.sql} AS t"
    query = f"SELECT v FROM ({rows}) AS inputs WHERE {case} = {leaf} GROUP BY v ORDER BY COUNT(*) DESC, v LIMIT {limit}"
    values = relation.engine.run_query(query)["v"]
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _require_column(relation: Relation, name: str) -> str:
    column = find_column(relation, name)
    if column is None:
        raise build_not_found_error("column", name, list(relation.columns))
    return column


def _build_input_sql(relation: Relation, schema: Schema, feature: Feature) -> str:
    """Return the expression that generated SQL uses to read `feature`, so an invalid value is an error here too."""
    dialect = relation.engine.dialect
    column = "t." + dialect.quote_identifier(_require_column(relation, feature.name))
    return " ".join(SqlInputReader(dialect, schema, feature, column).checked_lines)


def _build_score_sql(relation: Relation, model: Ensemble, score_index: int) -> str:
    format_double = relation.engine.dialect.format_double
    terms = [format_double(model.transform.base[score_index])]
    for index, tree in enumerate(model.trees):
        values = tree.value[:, score_index].tolist()
        branches = [f"WHEN {leaf} THEN {format_double(values[leaf])}" for leaf in tree.traversal.leaves]
        terms.append(f"CASE k{index} {' '.join(branches)} END")
    return f"({' + '.join(terms)})"
