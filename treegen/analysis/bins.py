"""The binned view of a scorecard: each band's rows, event rate, weight of evidence, information value and points."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from treegen.analysis.tables import format_csv_table, format_text_table
from treegen.errors import UnsupportedModelError, build_not_found_error
from treegen.metrics.intervals import compute_wilson_interval
from treegen.model.bands import Band, compute_bands, has_bins, has_only_bands
from treegen.model.conditions import CategorySet
from treegen.model.ensemble import Ensemble
from treegen.model.event import require_event
from treegen.model.formatting import format_condition, format_count, format_percent, format_signed_points, format_value
from treegen.model.structure import Array

if TYPE_CHECKING:
    import pandas as pd

ROWS, EVENTS, SHARED_POINTS = range(3)  # The columns of a feature's band counts.
COLUMN_NAMES = ["feature", "bin", "rows", "events", "event_rate", "woe", "iv", "points"]
BandCounts = dict[str, Array]  # float64 (n_bands, 3) by feature name.


@dataclass(frozen=True)
class BinMetrics:
    feature: str
    bin: str
    rows: float
    events: float
    event_rate: float  # This and the next two are NaN where they are undefined.
    woe: float
    iv: float
    points: float
    contradicts_rate: bool  # The points are on one side of the feature's mean, and the event rate clearly on the other.


def get_training_counts(model: Ensemble, bands: dict[int, list[Band]]) -> BandCounts:
    """Return the band counts that `model` stores or, for a feature without them, those that its rules determine."""
    counts = {}
    for index, feature_bands in bands.items():
        name = model.schema.features[index].name
        stored = np.array(model.metadata.bins.get(name, ()))
        counts[name] = stored if len(stored) == len(feature_bands) else _solve_band_counts(model, index, feature_bands)
    return counts


def _solve_band_counts(model: Ensemble, index: int, bands: list[Band]) -> Array:
    """Solve for the counts by least squares, as a rule's are the sum of its bands'. Undetermined ones are NaN."""
    trees = [tree for tree in model.trees if tree.input_indices == [index]]
    if not (model.has_points and has_only_bands(model)) or any(tree.statistics is None for tree in trees):
        return np.full((len(bands), 3), np.nan)
    event = model.schema.event
    totals = []
    for tree, nodes in [(trees[0], [0]), *((tree, tree.rule.leaves) for tree in trees)]:
        assert tree.statistics is not None
        events = np.nan if event is None or tree.counts is None else tree.counts[nodes, event].sum()
        totals.append([tree.statistics.support[nodes].sum(), events, 0.0])
    membership = np.array([[True, *(tree.rule in band.rules for tree in trees)] for band in bands], float).T
    membership[:, [_is_absent_from_training(model, index, band) for band in bands]] = 0
    inverse = np.linalg.pinv(membership)
    is_determined = np.isclose(np.diagonal(inverse @ membership), 1) | ~membership.any(axis=0)
    return np.where(is_determined[:, None], (inverse @ np.array(totals)).round(6).clip(0), np.nan)


def _is_absent_from_training(model: Ensemble, index: int, band: Band) -> bool:
    feature = model.schema.features[index]
    if math.isnan(band.example):
        return not feature.has_missing
    return isinstance(band.condition, CategorySet) and band.example < 0


def format_band(model: Ensemble, index: int, band: Band) -> str:
    feature = model.schema.features[index]
    if isinstance(band.condition, CategorySet) and band.example < 0:
        return f"{format_value(feature.name)} is a new category"
    return format_condition(feature, band.condition)


class BinTable(list[BinMetrics]):
    """The bands that have rows, by feature. `remarks` has the points of the others."""

    def __init__(self, model: Ensemble, counts: BandCounts | None = None) -> None:
        super().__init__()
        require_bins(model)
        self.remarks: list[str] = []
        bands = compute_bands(model)
        counts = get_training_counts(model, bands) if counts is None else counts
        if any(np.isnan(item).any() for item in counts.values()):
            raise UnsupportedModelError("This model holds no counts for its bands. Pass rows with --data.")
        unused = []
        for index, feature_bands in bands.items():
            metrics = _compute_bin_metrics(model, index, feature_bands, counts[model.schema.features[index].name])
            self.extend(item for item in metrics if item.rows)
            unused += [
                f"{item.bin} ({format_signed_points(item.points)})" for item in metrics if not item.rows and item.points
            ]
        if not has_only_bands(model):
            self.remarks.append(
                "A band's points include the mean, over its rows, of the rules that test other columns too."
            )
        if unused:
            self.remarks.append(f"No row is in these bands: {'; '.join(unused)}.")
        if any(item.contradicts_rate for item in self):
            self.remarks.append("! marks points that go against the band's own rate, given the other columns.")

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        frame = pd.DataFrame([astuple(item)[:-1] for item in self], columns=COLUMN_NAMES)
        frame.attrs["contradicts_rate"] = [row for row, item in enumerate(self) if item.contradicts_rate]
        return frame

    def build_table(self) -> tuple[list[str], list[list[str]]]:
        rows = []
        for item in self:
            evidence = ("-" if math.isnan(value) else f"{value:.3f}" for value in (item.woe, item.iv))
            counts = format_count(item.rows), format_count(item.events), format_percent(item.event_rate)
            rows.append(
                [item.bin, *counts, *evidence, format_signed_points(item.points), "!" if item.contradicts_rate else ""]
            )
        return ["bin", "rows", "events", "rate", "WoE", "IV", "points", ""], rows

    def format(self, layout: str = "text") -> str:
        if layout == "csv":
            rows = [[_format_csv_cell(cell) for cell in astuple(item)] for item in self]
            return format_csv_table([*COLUMN_NAMES, "contradicts_rate"], rows)
        if layout != "text":
            raise build_not_found_error("format", layout, ("text", "csv"))
        return "".join(f"{line}\n" for line in self._iter_lines())

    def _iter_lines(self) -> Iterator[str]:
        heading, *lines = format_text_table(*self.build_table())
        yield heading
        for position, (item, line) in enumerate(zip(self, lines, strict=True)):
            if not position or item.feature != self[position - 1].feature:
                total = np.nansum([other.iv for other in self if other.feature == item.feature])
                yield from ("", f"{format_value(item.feature)}: IV {total:.3f}")
            yield line
        yield from ("", *self.remarks) if self.remarks else ()


def require_bins(model: Ensemble) -> None:
    if not has_bins(model):
        raise UnsupportedModelError(f"`bins` is for a scorecard or an additive model; got kind={model.kind!r}.")
    require_event(model, "`bins`")


def _format_csv_cell(cell: Any) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return "" if math.isnan(cell) else repr(cell).removesuffix(".0")


def _compute_bin_metrics(model: Ensemble, index: int, bands: list[Band], counts: Array) -> list[BinMetrics]:
    rows, events, shared_points = counts.T
    points = np.array([band.points[model.event_score_index] for band in bands]) + shared_points
    with np.errstate(divide="ignore", invalid="ignore"):
        rates = events / rows
        event_fractions = events / events.sum()
        other_fractions = (rows - events) / (rows - events).sum()
        woe = np.log(other_fractions / event_fractions)
    woe[np.isinf(woe)] = np.nan
    iv = (other_fractions - event_fractions) * woe
    cutoff = model.transform.cutoff
    direction = -1 if model.n_scores == 1 and cutoff and cutoff.positive != model.schema.event else 1
    effects = direction * (points - points @ rows / (rows.sum() or 1))
    overall_rate = events.sum() / (rows.sum() or 1)
    metrics = []
    for position, band in enumerate(bands):
        low, high = compute_wilson_interval(rates[position], rows[position]) if rows[position] else (0, 1)
        contradicts = (effects[position] >= 1 and high < overall_rate) or (
            effects[position] <= -1 and low > overall_rate
        )
        values = (float(item[position]) for item in (rows, events, rates, woe, iv, points))
        name = model.schema.features[index].name
        metrics.append(BinMetrics(name, format_band(model, index, band), *values, bool(contradicts)))  # type: ignore[call-arg, arg-type]
    return metrics
