"""The report's risks section: feature importance and drift."""

from typing import Literal, NamedTuple

from treegen.analysis.drift.report import DriftReport
from treegen.analysis.drift.statistics import PSI_THRESHOLD
from treegen.analysis.evaluation import compute_importance
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_count, format_percent, format_value
from treegen.report.components import BarRow, BarTable, ChartAxis, ChartSeries, LineChart, ReportTable, compute_ticks

_MAX_RULES = 20
_MAX_HISTOGRAMS = 3
_SERIES_NAMES = ["Training", "The rows given"]


class DriftSection(NamedTuple):
    report: DriftReport
    inputs: BarTable | None
    histograms: list[BarTable]  # Of the inputs with the highest PSI.
    rules: BarTable | None
    period_table: ReportTable | None
    period_charts: list[LineChart]


def build_importance_bars(model: Ensemble) -> BarTable | None:
    bars = [BarRow(format_value(name), [value], [f"{value:.1%}"]) for name, value in compute_importance(model).items()]
    return BarTable(["Column", "Importance"], bars) if bars else None


def build_feature_table(model: Ensemble) -> ReportTable:
    rows = []
    inputs = set(model.input_indices)
    for index, feature in enumerate(model.schema.features):
        n_categories = f"{len(feature.categories):,}" if feature.categories else "-"
        rows.append([format_value(feature.name), feature.kind, n_categories, "yes" if index in inputs else "no"])
    return ReportTable(["Column", "Read as", "Categories", "Used"], rows)


def build_drift_section(report: DriftReport) -> DriftSection:
    inputs = sorted(report.inputs, key=lambda drift: -drift.psi)
    input_bars = []
    for drift in inputs:
        rates = ["-" if x is None else format_percent(x) for x in (drift.missing, drift.new, drift.out_of_range)]
        input_bars.append(BarRow(format_value(drift.name), [drift.psi], [f"{drift.psi:.3f}", *rates]))

    histograms = []
    for drift in inputs[:_MAX_HISTOGRAMS]:
        if drift.psi >= PSI_THRESHOLD:
            bins = zip(drift.bins, drift.training, drift.now, strict=True)
            bars = [BarRow(name, rates, list(map(format_percent, rates))) for name, *rates in bins if any(rates)]
            histograms.append(BarTable([format_value(drift.name), *_SERIES_NAMES], bars, _SERIES_NAMES))

    rule_bars = []
    for rule in sorted(report.rules, key=lambda rule: -abs(rule.share - rule.training_share))[:_MAX_RULES]:
        values = [rule.training_share, rule.share]
        cells = [*map(format_percent, values), format_count(rule.rows)]
        rule_bars.append(BarRow(f"Rule {rule.rule}", values, cells, f"#rule-{rule.rule}"))
    headings = ["Column", "PSI", "Missing", "New", "Out of range"]
    input_table = BarTable(headings, input_bars, reference_value=PSI_THRESHOLD) if inputs else None
    rule_table = BarTable(["Rule", *_SERIES_NAMES, "Rows"], rule_bars, _SERIES_NAMES) if rule_bars else None
    period_table = None if report.predicted is None else ReportTable(*report.build_period_table())
    return DriftSection(report, input_table, histograms, rule_table, period_table, _build_period_charts(report))


def _build_period_charts(report: DriftReport) -> list[LineChart]:
    periods = [item for item in report.periods if item.period is not None]
    if len(periods) < 3:
        return []
    ticks = sorted({0, len(periods) // 2, len(periods) - 1})
    x_axis = ChartAxis(format_value(report.by), ticks, lambda tick: format_value(periods[int(tick)].period)[:10])
    charts = []
    for title, names in (("Predicted and actual", ("predicted", "actual")), ("Score PSI and Gini", ("psi", "gini"))):
        series = []
        styles: tuple[Literal["line", "dashed"], ...] = ("dashed", "line")
        for name, style in zip(names, styles, strict=True):
            points = [(x, getattr(item, name)) for x, item in enumerate(periods) if getattr(item, name) is not None]
            series.append(ChartSeries(name.upper() if name == "psi" else name.title(), points, style))
        if values := [value for line in series for _, value in line.points]:
            y_axis = ChartAxis("", compute_ticks(min(0, *values), max(values)), "{:.3g}".format)
            charts.append(LineChart(title, "", x_axis, y_axis, [line for line in series if line.points]))
    return charts
