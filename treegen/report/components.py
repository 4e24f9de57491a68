"""The report's input data, and its tables, bar charts and line charts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from treegen.analysis.bins import BandCounts
from treegen.analysis.decisions import DecisionMetrics
from treegen.analysis.drift.report import DriftReport
from treegen.analysis.evaluation import Evaluation, LabeledPredictions
from treegen.model.structure import Array

_MAX_COLUMNS = 9  # Data columns in a table that must fit the width of a printed page.

ChartPoint = tuple[float, float]


@dataclass(frozen=True)
class ReportData:
    """The measurements on the rows of `report --data`."""

    data_label: str
    node_counts: list[Array] | None  # For each tree, as `build_rule_reports` takes them.
    drift_report: DriftReport | None  # None if the model has no statistics to compare with.
    evaluation: Evaluation | None = None  # This and `predictions` are None without a target.
    predictions: LabeledPredictions | None = None
    by: str | None = None  # The column that `evaluation` is grouped by.
    decision_counts: Array | None = None  # The node counts of the rules of a policy.
    decisions: list[DecisionMetrics] = field(default_factory=list)
    band_counts: BandCounts | None = None  # Of a scorecard, if the rows have a target.


class ReportTable(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def blocks(self) -> list[ReportTable]:
        """The table split into blocks of at most `_MAX_COLUMNS` data columns, each repeating the first column."""
        blocks = []
        for start in range(1, max(len(self.headings), 2), _MAX_COLUMNS):
            headings, *rows = ([row[0], *row[start : start + _MAX_COLUMNS]] for row in (self.headings, *self.rows))
            blocks.append(ReportTable(headings, rows))
        return blocks


@dataclass(frozen=True)
class BarRow:
    label: str
    values: list[float]  # One for each series.
    cells: list[str]  # `values` formatted, followed by any other statistics.
    link: str = ""


@dataclass(frozen=True)
class BarTable:
    """A table with bars in each row, so that every bar is next to its value."""

    headings: list[str]
    rows: list[BarRow]
    series_names: list[str] = field(default_factory=list)  # Set if there are several series.
    reference_value: float | None = None  # Drawn as a line.

    @property
    def percent_scale(self) -> Callable[[float], float]:
        """A function from a value to its position, in percent, on an axis that includes zero."""
        values = [0.0, self.reference_value or 0.0, *(value for row in self.rows for value in row.values)]
        low = min(values)
        high = max(values)
        return lambda value: round(100 * (value - low) / (high - low or 1), 1)


class ChartSeries(NamedTuple):
    name: str
    points: Sequence[ChartPoint]
    style: Literal["line", "dashed", "guide", "dots", "ring"] = "line"


@dataclass(frozen=True)
class ChartAxis:
    title: str
    ticks: Sequence[float]  # The first and the last are the axis limits.
    format_tick: Callable[[float], str]
    is_logarithmic: bool = False

    def normalize_value(self, value: float) -> float:
        values = [self.ticks[0], self.ticks[-1], value]
        low, high, position = map(math.log, values) if self.is_logarithmic else values
        return (position - low) / (high - low)


@dataclass(frozen=True)
class LineChart:
    title: str
    caption: str
    x: ChartAxis
    y: ChartAxis
    series: list[ChartSeries]

    # The width is that of the narrowest phone, so text is only scaled up. The legend is drawn outside the chart.
    width = 300
    height = 256
    left = 56
    right = 280
    top = 10
    bottom = 210

    def scale_x(self, value: float) -> float:
        return round(self.left + (self.right - self.left) * self.x.normalize_value(value), 1)

    def scale_y(self, value: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * self.y.normalize_value(value), 1)


def compute_ticks(low: float, high: float) -> list[float]:
    """Return at most 6 evenly spaced round numbers that enclose [`low`, `high`]."""
    span = max(high - low, 1e-4)
    power = 10.0 ** math.floor(math.log10(span / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 4)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]


def build_percent_axis(title: str, max_value: float = 1.0) -> ChartAxis:
    ticks = [0, 0.25, 0.5, 0.75, 1] if max_value > 0.8 else compute_ticks(0, max_value)
    return ChartAxis(title, ticks, lambda fraction: f"{100 * fraction:.3g}%")


def build_log_axis(title: str, max_value: int) -> ChartAxis:
    """Return a logarithmic axis from 1 to at least `max_value`."""
    factor = 2 if max_value <= 32 else 10 if max_value > 1024 else 4
    ticks = [1, factor]
    while ticks[-1] < max_value:
        ticks.append(ticks[-1] * factor)
    return ChartAxis(title, ticks, lambda n: f"{n // 1000}k" if n >= 10_000 else str(n), is_logarithmic=True)
