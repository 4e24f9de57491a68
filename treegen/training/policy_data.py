"""Compiling a policy with a table, which supplies undeclared kinds and categories, and rule statistics."""

from dataclasses import replace
from typing import Any

import numpy as np

from treegen.analysis.scored_rows import ScoredRows, read_labeled_rows
from treegen.codegen.escaping import escape_table_name
from treegen.data.io.reader import read_table
from treegen.data.preparation import ColumnRoles, build_schema, infer_features, resolve_event_index
from treegen.data.summary_rows import drop_summary_rows
from treegen.data.table import Table
from treegen.data.target import infer_target
from treegen.errors import DataError, find_closest_match
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Schema
from treegen.model.statistics import merge_counts_by_rule, with_node_averages, with_statistics
from treegen.model.tree import NodeStatistics, Tree
from treegen.options import ReadOptions, TrainOptions
from treegen.policy.ast import Policy, PolicyError
from treegen.policy.column_resolver import is_fully_declared, match_column_name
from treegen.policy.compiler import compile_policy
from treegen.policy.lexer import parse_number
from treegen.policy.loader import load_inner_model
from treegen.training.presets import normalize_class_weights
from treegen.training.refresh import (
    compute_leaf_counts,
    find_empty_rules,
    format_rule_numbers,
    with_decision_statistics,
    with_row_summaries,
)
from treegen.utils.logging import collect_warnings, log_warning

# The --kind that reads a column of each kind, where the two names differ.
_KIND_OPTION_BY_KIND = {"numeric-category": "category", "timestamp": "date", "duration": "time"}


def compile_policy_with_data(policy: Policy, data: Any, read_options: ReadOptions) -> Ensemble:
    with collect_warnings():  # Deduplicates warnings, since a column may be read twice.
        table = drop_summary_rows(read_table(data, read_options))
        if not table.n_rows:
            raise DataError("The table has no rows.")
        return _compile_with_table(policy, table, read_options)


def _compile_with_table(policy: Policy, table: Table, read_options: ReadOptions) -> Ensemble:
    inner = load_inner_model(policy, lambda inner_policy: _compile_with_table(inner_policy, table, read_options))
    target = None if inner else _find_target_column(table, policy)
    policy.target = target or policy.target
    data_schema = _infer_policy_schema(table, target, policy, read_options, inner)
    model = compile_policy(policy, data_schema, table.names, inner)
    if policy.table is None:
        model = model.with_metadata(table=escape_table_name(table.name))

    if table.normalizer:
        table.normalizer.reset_columns()
    rows = read_labeled_rows(model, table, read_options, require_target=False)
    if not rows.has_target:
        log_warning(f"The table has no values of {model.scorer.schema.target!r}, so rules get only row counts.")
    if inner:
        model = with_decision_statistics(model, table, rows)
    else:
        model = (
            with_statistics(model, compute_leaf_counts(model, rows)) if rows.has_target else _with_support(model, rows)
        )
        if model.is_standalone:
            model = replace(model, trees=(_estimate_leaf_outputs(model, policy),))
        model = with_row_summaries(model, table, rows)
    if empty_rules := find_empty_rules(model):
        log_warning(f"No row of the table meets {format_rule_numbers(empty_rules)}.")
    return model


def _find_target_column(table: Table, policy: Policy) -> str | None:
    """Return the target column's name, or None if the table has none. A near match is reported as a typo."""
    if policy.target is None:
        return None
    name = match_column_name(policy.target, table.names)
    if name is None and not policy.fingerprint and (closest := find_closest_match(policy.target, table.names)):
        used_names = {match_column_name(predicate.column, table.names) for predicate in policy.iter_predicates()}
        if closest not in used_names and policy.classes is None:
            raise PolicyError(
                policy.setting_lines["predict"],
                f"The table has no column {policy.target!r}. Did you mean {closest!r}? If not, add a line 'answers:'.",
            )
    return name


def _infer_policy_schema(
    table: Table, target: str | None, policy: Policy, read_options: ReadOptions, inner: Ensemble | None
) -> Schema:
    """Infer the features that `policy` uses but does not fully declare, and its classes unless it lists them."""
    line_by_name: dict[str, int] = {}
    kinds = {}
    for predicate in policy.iter_predicates():
        name = match_column_name(predicate.column, table.names)
        column = policy.columns.get(match_column_name(predicate.column, policy.columns) or "")
        if name is None or name == target or (column and is_fully_declared(policy, column)):
            continue
        if inner and match_column_name(predicate.column, [feature.name for feature in inner.inputs]):
            continue
        line_by_name.setdefault(name, predicate.line)
        if column:
            kinds[name] = _KIND_OPTION_BY_KIND.get(column.feature.kind, column.feature.kind)
    options = TrainOptions.from_kwargs(
        read_options.get_non_defaults() | {"features": list(line_by_name), "kind": kinds}
    )
    inferred = infer_features(table, ColumnRoles(-1, None, None, None), options) if line_by_name else []
    if unreadable := line_by_name.keys() - {column.feature.name for column in inferred}:
        name = min(unreadable)
        raise PolicyError(line_by_name[name], f"Column {name!r} does not hold numbers, dates or text.")
    if target is None or policy.fingerprint:
        return build_schema(inferred, "", ())

    labels = [rule.prediction for rule in policy.all_rules if rule.prediction]
    if policy.is_regression or any((parse_number(label) or 0) % 1 for label in labels):
        options = replace(options, task="regression" if policy.classes is None else None)
    classes, y, _ = infer_target(table, table.find_column(target), options)
    schema = build_schema(inferred, target, classes)
    if table.normalizer:
        schema = replace(schema, target_format=table.normalizer.get_column_format(target))
    class_counts = np.bincount(y[y == y].astype(np.int64), minlength=len(classes)) if classes else np.zeros(0)
    return replace(schema, event=resolve_event_index(schema, class_counts, options))


def _with_support(model: Ensemble, rows: ScoredRows) -> Ensemble:
    pairs = zip(model.trees, rows.compute_node_support(rows.weight), strict=True)
    trees = tuple(replace(tree, statistics=NodeStatistics(support)) for tree, support in pairs)
    return replace(model, trees=trees).with_metadata(rows=rows.n_rows)


def _estimate_leaf_outputs(model: Ensemble, policy: Policy) -> Tree:
    """Return the tree in which each rule with no written probabilities has the class frequencies of its rows."""
    tree = model.tree
    assert tree.statistics is not None
    if tree.class_indices is not None and tree.counts is not None:
        class_weights = normalize_class_weights(model.settings.class_weights, tree.counts[0])
        totals = merge_counts_by_rule(tree, tree.counts) * class_weights
        leaves = np.flatnonzero(
            tree.is_leaf & totals.any(axis=1) & ~np.isin(tree.rule_numbers, list(policy.probabilities))
        )
        values = tree.value.copy()
        values[leaves] = totals[leaves] / totals[leaves].sum(axis=1, keepdims=True)
        tree = replace(tree, value=values)
    assert tree.statistics is not None
    return with_node_averages(tree, tree.statistics.support)
