"""The layout of a bar chart: a scorecard's points, or an ensemble's feature importance."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from treegen.analysis.evaluation import compute_importance
from treegen.analysis.plot.tree_layout import LINE_HEIGHT, MARGIN, PALETTE, estimate_text_width, wrap_text
from treegen.analysis.text import describe_bands, describe_scoring
from treegen.model.bands import has_only_bands
from treegen.model.captions import (
    describe_model,
    format_points_statistics,
    format_prediction,
    format_statistics,
)
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import escape_unprintable, format_signed_points, format_value
from treegen.model.formulas import format_conjuncts
from treegen.model.rule_list import RuleList

_MAX_LABEL_WIDTH = 400
_PLOT_WIDTH = 260
_SPACING = 12
_POSITIVE_COLOR, _NEGATIVE_COLOR = PALETTE[:2]

StyledLine = tuple[str, str]  # Text, and its style.


class PlotBar(NamedTuple):
    value: float
    text: str
    color: str


@dataclass
class PlotRow:
    lines: list[StyledLine]
    bars: list[PlotBar]
    rule: int | None = None
    y: float = 0

    @property
    def height(self) -> float:
        return LINE_HEIGHT * max(len(self.lines), len(self.bars)) + _SPACING


class BarLayout:
    """Labels on the left, then bars on either side of a zero line, then each bar's value."""

    def __init__(self, title: str, caption: str, rows: list[PlotRow]) -> None:
        self.title = title
        self.rows = rows
        bars = [bar for row in rows for bar in row.bars]
        values = [0.0, *(bar.value for bar in bars)]
        self.scale = _PLOT_WIDTH / (max(values) - min(values) or 1)
        left = MARGIN + max((estimate_text_width(text) for row in rows for text, _ in row.lines), default=0) + _SPACING
        self.zero_x = left - min(values) * self.scale
        self.value_label_x = left + _PLOT_WIDTH + _SPACING
        self.width = self.value_label_x + max((estimate_text_width(bar.text) for bar in bars), default=0) + MARGIN
        self.heading = _wrap_styled_lines([(title, "answer"), (caption, "remark")], self.width - 2 * MARGIN)
        y = MARGIN + LINE_HEIGHT * len(self.heading) + float(_SPACING)
        for row in rows:
            row.y = y
            y += row.height
        self.height = y + MARGIN


def _wrap_styled_lines(parts: list[StyledLine], width: float = _MAX_LABEL_WIDTH) -> list[StyledLine]:
    return [(line, style) for text, style in parts if text for line in wrap_text(text, width)]


def build_points_chart(model: Ensemble) -> BarLayout:
    rows = [PlotRow([("To start with", "test")], _build_points_bars(model, list(model.transform.base)))]
    if has_only_bands(model):
        for band, label, statistics in chain.from_iterable(describe_bands(model)):
            lines = _wrap_styled_lines([(label, "test"), (statistics, "remark")])
            rows.append(PlotRow(lines, _build_points_bars(model, band.points.tolist())))
        return BarLayout(describe_model(model), describe_scoring(model), rows)
    for rule in (tree.rule for tree in model.trees):
        conditions = rule.format_conditions() or ["always"]
        parts = [(f"and {text}" if index else text, "test") for index, text in enumerate(conditions)]
        parts.append(
            (": ".join(filter(None, [f"rule {rule.number}", format_points_statistics(model, rule)])), "remark")
        )
        rows.append(PlotRow(_wrap_styled_lines(parts), _build_points_bars(model, rule.value.tolist()), rule.number))
    return BarLayout(describe_model(model), describe_scoring(model), rows)


def build_rule_list_chart(model: Ensemble, rules: RuleList) -> BarLayout:
    """Return the rules in order, each with its prediction and a bar for its fraction of the training rows."""
    rows = []
    for leaf in rules.traversal.leaves:
        conditions = format_conjuncts(rules.schema, rules.compute_formula(leaf)) or ["otherwise"]
        parts = [(f"and {text}" if index else text, "test") for index, text in enumerate(conditions)]
        number = rules.rule_numbers[leaf]
        remarks = [format_statistics(rules, leaf), escape_unprintable(model.settings.reason_texts.get(number, ""))]
        parts.append((": ".join(filter(None, [f"rule {number}", *remarks])), "remark"))
        fraction = float(rules.statistics.support[leaf] / (rules.statistics.support[0] or 1)) if rules.statistics else 0
        color = PALETTE[0 if rules.class_indices is None else rules.class_indices[leaf] % len(PALETTE)]
        rows.append(
            PlotRow(_wrap_styled_lines(parts), [PlotBar(fraction, format_prediction(rules, leaf), color)], number)
        )
    return BarLayout(describe_model(model), "A bar is a rule's share of the rows." if rules.statistics else "", rows)


def _build_points_bars(model: Ensemble, points: list[float]) -> list[PlotBar]:
    if len(points) == 1:
        return [
            PlotBar(points[0], format_signed_points(points[0]), _POSITIVE_COLOR if points[0] >= 0 else _NEGATIVE_COLOR)
        ]
    return [
        PlotBar(value, f"{format_signed_points(value)} {format_value(label)}", PALETTE[index % len(PALETTE)])
        for index, (label, value) in enumerate(zip(model.schema.classes, points, strict=True))
        if value
    ]


def build_importance_chart(model: Ensemble) -> BarLayout:
    if importance := compute_importance(model):
        caption = "Each column's share of what the model learned."
        bars = {name: PlotBar(fraction, f"{fraction:.1%}", _POSITIVE_COLOR) for name, fraction in importance.items()}
    else:
        caption = "The number of tests on each column. The model holds no figures to weigh them by."
        split_counts = Counter(index for tree in model.trees for index in tree.feature[~tree.is_leaf].tolist())
        features = model.schema.features
        bars = {features[index].name: PlotBar(n, f"{n:,}", _POSITIVE_COLOR) for index, n in split_counts.most_common()}
    rows = [PlotRow(_wrap_styled_lines([(format_value(name), "test")]), [bar]) for name, bar in bars.items()]
    return BarLayout(describe_model(model), caption, rows)
