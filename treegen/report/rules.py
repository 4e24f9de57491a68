"""The rules and the tree as data for the page's script, which paginates them."""

import math
from dataclasses import replace
from typing import Any

from treegen.analysis.bins import BinTable
from treegen.analysis.decisions import build_decision_table, compute_decision_metrics
from treegen.analysis.rules import RuleMetrics, RuleReport, build_rule_reports, build_rule_table
from treegen.errors import UnsupportedModelError
from treegen.model.captions import format_event_rate
from treegen.model.conditions import Condition, Interval
from treegen.model.counts import MEAN
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_condition, format_count, format_percent, format_rounded, format_value
from treegen.model.formulas import AtomicFormula, Formula, format_formula, iter_atoms, list_conjuncts
from treegen.model.tree import Tree
from treegen.report.components import BarRow, BarTable, ReportData, ReportTable

MAX_BARS = 20


class ConditionRegistry:
    """Stores each condition once, since adjacent rules share most: its text and, for searching, its values."""

    def __init__(self, model: Ensemble, input_indices: list[int]) -> None:
        self._schema = model.schema
        self._features = model.schema.features
        self._brief = model.is_tree and model.tree.follows_majority
        self._field_indices = {index: position for position, index in enumerate(input_indices)}
        self._record_indices: dict[tuple[int, Condition], int] = {}
        self.records: list[list[Any]] = []

    def register_condition(self, index: int, condition: Condition) -> int:
        if (index, condition) not in self._record_indices:
            self._record_indices[index, condition] = len(self.records)
            text = format_condition(self._features[index], condition, brief=self._brief)
            self.records.append([text, self._field_indices[index], *_serialize_condition(condition)])
        return self._record_indices[index, condition]

    def register_formula(self, formula: Formula) -> int:
        if isinstance(formula, AtomicFormula):
            return self.register_condition(formula.feature_index, formula.condition)
        field_indices = [self._field_indices[atom.feature_index] for atom in iter_atoms(formula)]
        self.records.append([format_formula(self._schema, formula, needs_brackets=True), field_indices])
        return len(self.records) - 1


def _serialize_condition(condition: Condition) -> list[Any]:
    """Return [low, high] for an interval, with None if unbounded, or [codes, negated] for a category set."""
    if not isinstance(condition, Interval):
        return [sorted(condition.codes), condition.negated]
    if not condition.has_values:
        return [[], False]
    return [bound if math.isfinite(bound) else None for bound in (condition.low, condition.high)]


def build_rule_data(root: Ensemble, rules: list[RuleReport], data: ReportData | None) -> dict[str, Any]:
    """Return the script's data. templates/report/common.js.j2 unpacks the records into named fields."""
    model = root.scorer
    registry = ConditionRegistry(model, root.input_indices)
    indices = {}
    for tree in model.trees:
        for rule in tree.rules:
            formula = tree.rule.formula if model.has_points else rule.compute_formula()
            indices[rule.number] = [registry.register_formula(item) for item in list_conjuncts(formula)]
    data_labels = []
    if any(rule.on_data for rule in rules) and data:
        data_labels.append(data.data_label)
    if any(rule.training for rule in rules):
        data_labels.append("training")
    records = []
    slopes = {tree.rule.number: tree.slope for tree in model.trees if tree.slope}
    for report in rules:
        cells = [list(metrics.cells(model).values()) for metrics in (report.on_data, report.training) if metrics]
        probability = None if report.probability is None else f"{report.probability:.3f}"
        answer = f"{report.answer} {slopes[report.rule].format()}" if report.rule in slopes else report.answer
        records.append([report.rule, indices[report.rule], answer, probability, cells, report.points, report.because])
    return {
        "bases": data_labels,
        "figures": list(RuleMetrics(0, 0).cells(model)) if data_labels else [],
        "rules": records,
        "nodes": _serialize_nodes(model.tree, registry) if model.is_tree else [],
        "conditions": registry.records,
    }


def _serialize_nodes(tree: Tree, registry: ConditionRegistry) -> list[list[Any]]:
    """Return the nodes in preorder. Each refers to its parent by preorder index."""
    traversal = tree.traversal
    preorder_indices: dict[int, int] = {}
    nodes = []
    for index, (node, _) in enumerate(traversal.iter_preorder()):
        preorder_indices[node] = index
        parent = traversal.parent[node]
        parent_index = preorder_indices[parent] if node else None
        condition = registry.register_condition(traversal.feature[parent], traversal.condition[node]) if node else None
        competitors = _format_competitors(tree, node) if traversal.children[node] else ""
        statistics = _format_node_statistics(tree, node)
        nodes.append([node, parent_index, condition, tree.rule_numbers[node], statistics, competitors])
    return nodes


def _format_node_statistics(tree: Tree, node: int) -> str:
    if tree.statistics is None:
        return ""
    rows = format_count(tree.statistics.support[node])
    if tree.schema.is_regression and tree.n_children[node]:
        return f"{rows}; mean {format_rounded(tree.value[node, 0])}"
    return "; ".join(filter(None, [rows, format_event_rate(tree, node)]))


def _format_competitors(tree: Tree, node: int) -> str:
    statistics = tree.statistics
    if statistics is None or statistics.competitors is None or statistics.competitor_scores is None:
        return ""
    pairs = zip(statistics.competitors[node].tolist(), statistics.competitor_scores[node].tolist(), strict=True)
    features = tree.schema.features
    return ", ".join(f"{format_value(features[i].name)} ({_format_relative_gain(gain)})" for i, gain in pairs if i >= 0)


def _format_relative_gain(ratio: float) -> str:
    """Format `ratio`, which can exceed 1 because a learner with lookahead may not choose the greedy best split."""
    percent = round(100 * ratio)
    if percent > 100:
        return "stronger alone"
    return "as strong" if percent == 100 else f"{max(percent, 0)}% as strong"


def build_policy_tables(model: Ensemble, data: ReportData | None) -> dict[str, ReportTable]:
    """Return the tables of a policy's rules and decisions by title, measured on `data` or else in training."""
    assert model.rule_list is not None
    counts = data.decision_counts if data else None
    rules = build_rule_reports(model, None if counts is None else [counts])
    if counts is not None:
        rules = [replace(rule, training=None) for rule in rules]
    tables = {"The policy": ReportTable(*build_rule_table(model, rules, "the rows given"))}
    decisions = data.decisions if data else []
    if not decisions and (statistics := model.rule_list.statistics):
        decisions = compute_decision_metrics(model, statistics.support, model.rule_list.target_counts)
    schema = model.scorer.schema
    if decisions:
        event = None if schema.event is None else schema.classes[schema.event]
        tables["By decision"] = ReportTable(*build_decision_table(decisions, event))
    return tables


def build_bin_table(model: Ensemble, data: ReportData | None) -> tuple[ReportTable, list[str]] | None:
    """Return a scorecard's bands with their remarks, on `data` if it has a target, or None if they have no counts."""
    try:
        bins = BinTable(model, data.band_counts if data else None)
    except UnsupportedModelError:
        return None
    headings, rows = bins.build_table()
    return (ReportTable([*headings[:-1], "flag"], rows), bins.remarks) if bins else None


def build_rule_bars(model: Ensemble, rules: list[RuleReport], data: ReportData | None) -> BarTable | None:
    """Return the event rate, mean or confidence of the rules with the highest support, in descending order."""
    schema = model.schema
    new_counts = data.node_counts if data and data.evaluation else None
    pairs = [(rule, rule.on_data if new_counts else rule.training) for rule in rules]
    supported = [(rule, metrics) for rule, metrics in pairs if metrics and metrics.support and metrics.interval]
    if not supported:
        return None
    counts = new_counts[0] if new_counts else model.trees[0].counts
    assert counts is not None
    formatter = format_rounded if schema.is_regression else format_percent
    if schema.is_regression:
        heading = f"Mean {format_value(schema.target)}"
        metric_name = "mean"
        overall = counts[0, MEAN]
    elif schema.event is not None:
        heading = f"Rate of {format_value(schema.classes[schema.event])}"
        metric_name = "rate"
        overall = counts[0, schema.event] / counts[0].sum()
    else:
        heading = "Confidence"
        metric_name = "confidence"
        overall = None
    bars = []
    for rule, metrics in sorted(supported, key=lambda pair: -pair[1].support)[:MAX_BARS]:
        value = getattr(metrics, metric_name)
        cells = [formatter(value), format_count(metrics.support)]
        bars.append(BarRow(f"Rule {rule.rule}: {rule.answer}", [value], cells, f"#rule-{rule.rule}"))
    bars.sort(key=lambda bar: -bar.values[0])
    if overall is None:
        return BarTable(["Rule", heading, "Rows"], bars)
    bars.append(BarRow("All rows", [float(overall)], [formatter(overall), ""]))
    return BarTable(["Rule", heading, "Rows"], bars, reference_value=float(overall))
