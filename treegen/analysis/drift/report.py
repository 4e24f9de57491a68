"""Drift tests between the training rows and new rows.

An alarm requires both a large effect and statistical significance, so neither sampling noise in a small table nor a
negligible change in a large one raises it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from treegen.analysis.decisions import DecisionMetrics, build_decision_table
from treegen.analysis.drift.scores import PeriodMetrics, ScoreMonitor
from treegen.analysis.drift.statistics import PSI_THRESHOLD, compute_half_g_statistic, compute_odds_ratio, compute_psi
from treegen.analysis.notebook import NotebookDisplay, format_html_table, format_html_text
from treegen.analysis.tables import format_text_table
from treegen.errors import format_names, format_plural
from treegen.model.counts import MEAN, SQUARED_ERROR, WEIGHT
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_count, format_percent, format_rounded, format_value
from treegen.model.formulas import iter_atoms
from treegen.model.histograms import MISSING_BIN, OVERFLOW_BIN, UNDERFLOW_BIN, UNSEEN_BIN, format_bin_labels
from treegen.model.metadata import Histogram
from treegen.model.schema import Feature, Label
from treegen.model.statistics import merge_counts_by_rule
from treegen.model.structure import Array
from treegen.model.tree import NodeStatistics, Tree

_INCREASE_THRESHOLD = 0.01  # In the fraction of rows that are missing, unseen or out of range.
_ODDS_RATIO_THRESHOLD = 1.5
_MEAN_SHIFT_THRESHOLD = 0.2  # In standard deviations of the target.
_PENALTY_PER_CATEGORY = 1 / math.pi
_FALSE_ALARM_RATE = 0.001  # The maximum fraction of runs with a false alarm.
_N_SCORE_TESTS = 22
_MIN_ROWS_FOR_MEAN = 20
_SHRINKAGE_ROWS = 150
_MAX_DISPLAYED_RULES = 30


@dataclass(frozen=True)
class InputDrift:
    name: str
    psi: float
    bins: list[str]
    training: list[float]  # The fraction of the training rows in each bin.
    now: list[float]  # The fraction of the new rows in each bin.
    missing: float  # This and the next two are fractions of the new rows.
    new: float | None  # Unseen categories. None for a numeric feature.
    out_of_range: float | None  # None for a categorical feature.
    new_values: list[str]  # A few examples.


@dataclass(frozen=True)
class RuleDrift:
    rule: int
    rows: float
    training_share: float
    share: float
    expected: float | None = None  # In training: the rate of the event or of the rule's class, or the mean.
    actual: float | None = None  # The same in the new rows that have a target.


@dataclass(frozen=True)
class DriftReport(NotebookDisplay):
    """The result of `monitor`. `alarms` describes each detected drift."""

    rows: int
    alarms: list[str]
    psi: float | None  # Over a tree's rules, or the largest of a scorecard's.
    rules: list[RuleDrift]
    inputs: list[InputDrift]
    remarks: list[str] = field(default_factory=list)
    measure: str = ""  # What a rule's `expected` and `actual` are.
    by_decision: list[DecisionMetrics] = field(default_factory=list)
    event: Label | None = None
    score_psi: float | None = None
    gini: float | None = None
    predicted: float | None = None  # The mean event probability, or the mean prediction.
    actual: float | None = None
    by: str | None = None
    periods: list[PeriodMetrics] = field(default_factory=list)  # One for each value of the column `by`.

    @property
    def drifted(self) -> bool:
        return bool(self.alarms)

    @property
    def ok(self) -> bool:
        return not self.alarms

    def lines(self, *, everything: bool = False) -> Iterator[str]:
        yield self._format_verdict()
        yield from (f"  {alarm}" for alarm in self.alarms)
        for table in self._iter_tables(everything):
            yield from ("", *format_text_table(*table))
        if len(self.rules) > _MAX_DISPLAYED_RULES and not everything:
            count = f"{_MAX_DISPLAYED_RULES} of {len(self.rules):,}"
            yield f"These are the {count} rules that moved most. --all lists them all."
        if self.remarks:
            yield from ("", *self.remarks)

    def _repr_html_(self) -> str:
        tables = "".join(format_html_table("", *table) for table in self._iter_tables(True))
        return format_html_text(self._format_verdict(), *self.alarms) + tables + format_html_text(*self.remarks)

    def _format_verdict(self) -> str:
        count = format_plural(self.rows, "row")
        if self.inputs or self.rules or self.alarms:
            return f"Drift in {count}:" if self.alarms else f"No drift in {count}."
        return f"{count.capitalize()}. The model has no statistics to compare them with."

    def _iter_tables(self, show_all: bool) -> Iterator[tuple[list[str], list[list[str]]]]:
        if self.predicted is not None:
            yield self.build_period_table()
        if self.by_decision:
            yield build_decision_table(self.by_decision, self.event)
        if self.inputs:
            rows = []
            for drift in self.inputs:
                rates = map(_format_optional_rate, (drift.missing, drift.new, drift.out_of_range))
                rows.append([format_value(drift.name), f"{drift.psi:.3f}", *rates])
            yield ["input", "PSI", "missing", "new", "out of range"], rows
        if self.rules:
            yield self._build_rule_table(show_all)

    def build_period_table(self) -> tuple[list[str], list[list[str]]]:
        """Return a row for each period, and one for all the rows."""
        formatter = format_rounded if self.event is None else format_percent
        subject = "mean" if self.event is None else f"rate of {format_value(self.event)}"
        rows = []
        for item in [
            *self.periods,
            PeriodMetrics(..., self.rows, self.score_psi, self.gini, self.predicted, self.actual),
        ]:
            name = "all" if item.period is ... else "missing" if item.period is None else format_value(item.period)
            indices = ("-" if value is None else f"{value:.3f}" for value in (item.psi, item.gini))
            rates = ("-" if value is None else formatter(value) for value in (item.predicted, item.actual))
            rows.append([name, f"{item.rows:,}", *indices, *rates])
        return [format_value(self.by or "period"), "rows", "score PSI", "Gini", f"predicted {subject}", "actual"], rows

    def _build_rule_table(self, show_all: bool) -> tuple[list[str], list[list[str]]]:
        rules = self.rules
        if len(rules) > _MAX_DISPLAYED_RULES and not show_all:
            rules = sorted(rules, key=lambda rule: -abs(rule.share - rule.training_share))[:_MAX_DISPLAYED_RULES]
        headings = ["rule", "rows", "training share", "share now"]
        rows = [
            [str(rule.rule), format_count(rule.rows), format_percent(rule.training_share), format_percent(rule.share)]
            for rule in rules
        ]
        if self.measure:
            headings += [f"expected {self.measure}", "actual"]
            formatter = format_rounded if self.measure == "mean" else format_percent
            for row, rule in zip(rows, rules, strict=True):
                row += ["-" if value is None else formatter(value) for value in (rule.expected, rule.actual)]
        return headings, rows

    def __str__(self) -> str:
        return "\n".join(self.lines())


def _format_optional_rate(fraction: float | None) -> str:
    return "-" if fraction is None else format_percent(fraction)


@dataclass(frozen=True)
class ObservedCounts:
    n_rows: int
    bin_counts: Mapping[str, Array]  # float64 (n_bins,) for each input.
    unseen_examples: Mapping[str, Sequence[str]]
    node_support: Sequence[Array]  # float64 (n_nodes,) for each tree. Empty for an imported ensemble.
    node_counts: Sequence[Array] | None  # For each tree, as in model/counts.py. None without a target.
    unknown_label_count: int = 0  # Rows whose target is not a class of the model. `node_counts` excludes them.
    unknown_labels: Sequence[str] = ()
    rule_predictions: Mapping[int, float] = field(default_factory=dict)  # A scorecard's mean output, by rule number.


def build_drift_report(
    model: Ensemble, histograms: Mapping[str, Histogram], observed: ObservedCounts, outputs: ScoreMonitor
) -> DriftReport:
    features = model.inputs
    is_policy = model.inner is not None
    model = model.scorer
    n_tests = 2 * sum(len(histogram.counts) for histogram in histograms.values()) + 2 * len(observed.node_support) + 1
    n_tests += _N_SCORE_TESTS + len(outputs.decisions)
    if observed.node_support and model.is_standalone:
        n_tests += 3 * model.tree.n_leaves
    threshold = math.log(n_tests / _FALSE_ALARM_RATE)  # Bonferroni's correction.

    alarms = outputs.find_alarms(threshold)
    inputs = []
    for feature in features:
        if histogram := histograms.get(feature.name):
            new = observed.bin_counts[feature.name]
            examples = list(observed.unseen_examples.get(feature.name, ()))
            inputs.append(_compute_input_drift(feature, histogram, new, examples))
            alarms += _find_input_alarms(feature, inputs[-1], np.array(histogram.counts), new, threshold)
    rules: list[RuleDrift] = []
    psi = None
    measure = ""
    if observed.node_support:
        rules, psi = _compute_rule_drift(model, observed, threshold, alarms)
        measure = _format_metric_name(model) if any(rule.actual is not None for rule in rules) else ""
    remarks = ["Rule numbers are those of the model inside the policy."] if is_policy and rules else []
    if observed.unknown_label_count:
        fraction = observed.unknown_label_count / observed.n_rows
        (alarms if fraction >= _INCREASE_THRESHOLD else remarks).append(
            f"{format_value(model.schema.target)}: {format_percent(fraction)} of the rows have a label that is no "
            f"class of the model, such as {format_names(observed.unknown_labels)}. They are left out of the rates."
        )
    if not inputs and features:
        remarks.append("The inputs were not checked: the model holds no summary of them. `refresh` would add one.")
    elif unchecked := [feature.name for feature in features if feature.name not in histograms]:
        remarks.append(f"Not checked, as the policy was compiled without --data: {format_names(unchecked)}.")
    event = None if model.schema.event is None else model.schema.classes[model.schema.event]
    overall = outputs.overall
    if alarms and overall.actual is not None and not any(alarm.startswith(("Over all", "In rule")) for alarm in alarms):
        remarks.append(
            "The outcomes still match the predictions, so the population has changed and not the model's fit."
        )
    report = DriftReport(observed.n_rows, alarms, psi, rules, inputs, remarks, measure, outputs.decisions, event)
    return replace(report, score_psi=overall.psi, gini=overall.gini, predicted=overall.predicted, actual=overall.actual)


def _compute_input_drift(feature: Feature, histogram: Histogram, new: Array, examples: list[str]) -> InputDrift:
    old = np.array(histogram.counts)
    fractions = (new / new.sum()).tolist()
    return InputDrift(
        name=feature.name,
        psi=compute_psi(old, new),
        bins=format_bin_labels(feature, histogram),
        training=(old / old.sum()).tolist(),
        now=fractions,
        missing=fractions[MISSING_BIN],
        new=fractions[UNSEEN_BIN] if feature.is_categorical else None,
        out_of_range=None if feature.is_categorical else fractions[UNDERFLOW_BIN] + fractions[OVERFLOW_BIN],
        new_values=examples,
    )


def _find_input_alarms(feature: Feature, drift: InputDrift, old: Array, new: Array, threshold: float) -> list[str]:
    g_statistics = compute_half_g_statistic(old, old.sum(), new, new.sum())
    increases = np.array(drift.now) - drift.training
    name = format_value(feature.name)
    alarms = []
    examples = f", such as {format_names(drift.new_values)}" if drift.new_values else ""
    descriptions = {MISSING_BIN: "are missing"}
    if feature.is_categorical:
        descriptions[UNSEEN_BIN] = f"have a category that training never saw{examples}"
    else:
        descriptions |= {UNDERFLOW_BIN: "are below the training range", OVERFLOW_BIN: "are above the training range"}
    for index, description in descriptions.items():
        if g_statistics[index] > threshold and increases[index] >= _INCREASE_THRESHOLD:
            alarms.append(f"{name}: {format_percent(drift.now[index])} of the rows {description}.")

    max_statistic = g_statistics.max()
    if not feature.is_categorical:  # A one-sided shift can be small in each bin but large in the cumulative counts.
        cumulative = compute_half_g_statistic(old.cumsum()[:-1], old.sum(), new.cumsum()[:-1], new.sum())
        max_statistic = max(max_statistic, cumulative.max())
    if not alarms and max_statistic > threshold and drift.psi >= PSI_THRESHOLD:
        index = int(np.abs(increases).argmax())
        change = f"from {format_percent(drift.training[index])} to {format_percent(drift.now[index])}"
        label = drift.bins[index]
        alarms.append(f'{name} has shifted (PSI {drift.psi:.2f}): the share of rows in "{label}" went {change}.')
    return alarms


def _compute_rule_drift(
    model: Ensemble, observed: ObservedCounts, threshold: float, alarms: list[str]
) -> tuple[list[RuleDrift], float | None]:
    """Return each rule's drift and the maximum PSI over the trees. Append any alarms to `alarms`."""
    rules = []
    psis = []
    for tree_index, tree in enumerate(model.trees):
        if (old := _compute_baseline_support(model, tree)) is None:
            return [], None
        new = tree.sum_by_rule(observed.node_support[tree_index])
        leaves = tree.rule_leaves
        # The rows that do not match a scorecard's rule form one more bin.
        psis.append(compute_psi(*(np.append(n[leaves], max(n[0] - n[leaves].sum(), 0)) for n in (old, new))))
        g_statistics = compute_half_g_statistic(old, old[0], new, new[0])
        if psis[-1] >= PSI_THRESHOLD and g_statistics.max() > threshold:
            leaf = max(leaves, key=g_statistics.__getitem__)
            change = f"from {format_percent(old[leaf] / old[0])} to {format_percent(new[leaf] / new[0])}"
            alarms.append(f"Rule {tree.rule_numbers[leaf]} went {change} of the rows (PSI {psis[-1]:.2f}).")
        counts = observed.node_counts[tree_index] if observed.node_counts and tree.counts is not None else None
        if counts is not None and tree.statistics and tree.counts is not None:
            counts = merge_counts_by_rule(tree, counts)
            stats = NodeStatistics(tree.sum_by_rule(tree.statistics.support), merge_counts_by_rule(tree, tree.counts))
            tree = replace(tree, statistics=stats)
        has_output = model.schema.is_regression or model.schema.event is not None
        # Without an event there is no predicted rate to test, so the root is compared with training.
        for node in leaves if has_output or tree_index else dict.fromkeys([0, *leaves]):
            number = tree.rule_numbers[node]
            expected = actual = None
            if counts is not None:
                expected, actual, has_drift = _compare_node_target(model, tree, node, counts, threshold)
                if (
                    number in observed.rule_predictions
                ):  # A scorecard's rule holds other risks if the population shifts.
                    expected = observed.rule_predictions[number]
                    has_drift = has_drift and _is_large_difference(model, tree, expected, actual or 0)
                if has_drift:
                    alarms.append(_format_target_alarm(model, number, expected, actual))
            if number and number not in model.settings.average_rules:
                fractions = float(old[node] / old[0]), float(new[node] / new[0])
                rules.append(RuleDrift(number, float(new[node]), *fractions, expected, actual))
    return sorted(rules, key=lambda rule: rule.rule), max(psis, default=None)


def _compute_baseline_support(model: Ensemble, tree: Tree) -> Array | None:
    """Return the training rows by node, as float64 (n_nodes,). A scorecard needs only the root and the rule's leaf."""
    baseline = model.metadata.population
    if not (baseline and baseline.rules):
        return tree.sum_by_rule(tree.statistics.support) if tree.statistics else None
    rows = tree.sum_subtrees(np.array([baseline.rules.get(rule, 0.0) if rule else 0.0 for rule in tree.rule_numbers]))
    rows[0] = baseline.rules[0]
    return rows


def _format_metric_name(model: Ensemble) -> str:
    if model.schema.is_regression:
        return "mean"
    event = model.schema.event
    return "confidence" if event is None else f"rate of {format_value(model.schema.classes[event])}"


def _compare_node_target(
    model: Ensemble, tree: Tree, node: int, counts: Array, threshold: float
) -> tuple[float | None, float | None, bool]:
    """Return the expected and actual rate or mean at `node`, and whether their difference raises an alarm."""
    assert tree.counts is not None
    old = tree.counts[node]
    new = counts[node]
    # A categorical split also fits noise, so raise the threshold for each category on the path.
    indices = {atom.feature_index for atom in iter_atoms(tree.compute_formula(node))}
    threshold += _PENALTY_PER_CATEGORY * sum(len(tree.schema.features[index].categories) for index in indices)
    if model.schema.is_regression:
        if not (old[WEIGHT] and new[WEIGHT]):
            return float(old[MEAN]) if old[WEIGHT] else None, None, False
        shift = abs(new[MEAN] - old[MEAN])
        variance = max(side[SQUARED_ERROR] / side[WEIGHT] for side in (old, new))
        variance *= 1 / _compute_effective_size(old[WEIGHT]) + 1 / new[WEIGHT]
        is_significant = min(old[WEIGHT], new[WEIGHT]) >= _MIN_ROWS_FOR_MEAN and shift**2 / 2 > threshold * variance
        return (
            float(old[MEAN]),
            float(new[MEAN]),
            bool(is_significant and _is_large_difference(model, tree, old[MEAN], new[MEAN])),
        )
    event = model.schema.event
    if event is None:
        event = int(tree.value[node].argmax() if tree.class_indices is None else tree.class_indices[node])
    expected, actual = (float(side[event] / side.sum()) if side.any() else None for side in (old, new))
    if expected is None or actual is None:
        return expected, actual, False
    n_effective = _compute_effective_size(old.sum())
    is_significant = compute_half_g_statistic(expected * n_effective, n_effective, new[event], new.sum()) > threshold
    return expected, actual, bool(is_significant and _is_large_difference(model, tree, expected, actual))


def _is_large_difference(model: Ensemble, tree: Tree, expected: float, actual: float) -> bool:
    if model.schema.classes:
        return compute_odds_ratio(expected, actual) > _ODDS_RATIO_THRESHOLD
    assert tree.counts is not None
    std = math.sqrt(tree.counts[0, SQUARED_ERROR] / tree.counts[0, WEIGHT])
    return abs(actual - expected) > _MEAN_SHIFT_THRESHOLD * std


def _compute_effective_size(n_rows: Array) -> Array:
    """Return the effective sample size n² / (n + 150), which discounts small leaves for selection bias."""
    return n_rows * n_rows / (n_rows + _SHRINKAGE_ROWS)


def _format_target_alarm(model: Ensemble, rule: int, expected: float | None, actual: float | None) -> str:
    formatter = format_rounded if model.schema.is_regression else format_percent
    scope = f"In rule {rule}" if rule else "Over all rows"
    metric = _format_metric_name(model)
    source = "the model predicts" if model.has_points and metric != "confidence" else "training had"
    return f"{scope}, the {metric} is {formatter(actual or 0)}, where {source} {formatter(expected or 0)}."
