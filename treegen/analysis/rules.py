"""Per-rule reports: conditions, prediction and metrics."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from treegen.analysis.notebook import NotebookDisplay, format_html_table, format_html_text
from treegen.analysis.tables import escape_markdown, format_csv_table, format_markdown_table
from treegen.analysis.text import (
    describe_monotonicity,
    describe_scoring,
    format_model_lines,
    list_footnotes,
)
from treegen.errors import OptionError, UnsupportedModelError, build_not_found_error
from treegen.metrics.intervals import compute_mean_interval, compute_wilson_interval
from treegen.model.captions import AVERAGE_CAPTION, format_multiplier, format_points, format_prediction
from treegen.model.conditions import Condition, Region
from treegen.model.counts import MEAN, SQUARED_ERROR, WEIGHT
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import (
    format_condition,
    format_count,
    format_percent,
    format_rounded,
    format_signed_points,
    format_value,
)
from treegen.model.formulas import format_conjuncts
from treegen.model.rule_list import RuleList
from treegen.model.schema import Label, Schema
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.model.values import format_number
from treegen.utils.gc import pause_gc

SORT_KEYS = ("rule", "support", "confidence", "lift", "rate")


@dataclass(frozen=True)
class RuleMetrics:
    """A rule's metrics on one set of rows: confidence and lift for classification, mean and RMSE for regression."""

    support: float
    share: float
    confidence: float | None = None
    lift: float | None = None
    mean: float | None = None
    rmse: float | None = None
    interval: tuple[float, float] | None = None  # 95%, for the confidence or the mean.
    rate: float | None = None  # The event rate, whichever class the rule predicts.
    event_lift: float | None = None  # `rate` divided by the event rate of all rows.

    def figures(self, schema: Schema) -> dict[str, Any]:
        """Return the unrounded metrics, by CSV column name."""
        low, high = self.interval or (None, None)
        metrics: dict[str, Any] = {"support": format_number(self.support), "share": self.share}
        if schema.is_regression:
            return metrics | {"mean": self.mean, "rmse": self.rmse, "low": low, "high": high}
        metrics |= {"confidence": self.confidence, "lift": self.lift, "low": low, "high": high}
        return metrics if schema.event is None else metrics | {"event_rate": self.rate, "event_lift": self.event_lift}

    def cells(self, model: Ensemble) -> dict[str, str]:
        """Return the formatted metrics, by table heading."""
        schema = model.scorer.schema
        formatter = format_rounded if schema.is_regression else format_percent
        interval = " to ".join(map(formatter, self.interval)) if self.interval else "-"
        predicts_target = model.is_standalone and not model.inner
        cells = {"support": format_count(self.support), "share": format_percent(self.share)}
        if schema.is_regression:
            cells |= {"mean": _format_optional(self.mean, formatter), "95% interval": interval}
            return cells | {"RMSE": _format_optional(self.rmse, formatter)} if predicts_target else cells
        if model.inner and schema.event is None:
            return cells
        if schema.event is None or predicts_target:
            cells |= {"confidence": _format_optional(self.confidence, formatter), "95% interval": interval}
        if schema.event is None:
            return cells | {"lift": _format_ratio(self.lift)}
        event = format_value(schema.classes[schema.event])
        cells[f"rate of {event}"] = _format_optional(self.rate, formatter)
        return cells | {f"lift for {event}": _format_ratio(self.event_lift)}

    def sentence(self, model: Ensemble) -> str:
        if not self.support:
            return "no rows"
        text = ""
        for heading, cell in self.cells(model).items():
            if heading in ("share", "95% interval"):
                text += "" if cell == "-" else f" ({cell})"
            elif cell != "-":
                text += f", {heading} {cell}"
        return text.removeprefix(", ")


def _format_optional(value: float | None, formatter: Any) -> str:
    return "-" if value is None else formatter(value)


def _format_ratio(value: float | None) -> str:
    return _format_optional(value, "{:.2f}".format)


@dataclass(frozen=True)
class RuleReport:
    """A tree's rule has a prediction, and a scorecard's has points."""

    rule: int
    conditions: list[str]
    prediction: Label | None
    training: RuleMetrics | None  # None if the model has no statistics.
    on_data: RuleMetrics | None = None
    probability: float | None = None  # The model's probability of `prediction`, after shrinkage and class weights.
    points: list[int] | None = None
    answer: str = ""  # The prediction or the points, formatted.
    text: str = ""
    because: str | None = None  # The rule's reason text.

    def __str__(self) -> str:
        return self.text


class RegionFormatter:
    """Formats a region's conditions. They are cached, because adjacent rules share most of them."""

    def __init__(self, schema: Schema, *, brief: bool = False) -> None:
        self._features = schema.features
        self._brief = brief
        self._cache: dict[tuple[int, Condition], str] = {}

    def __call__(self, region: Region) -> list[str]:
        return [self._cache.get(key) or self._format_and_cache(*key) for key in region.items()]

    def _format_and_cache(self, feature: int, condition: Condition) -> str:
        text = self._cache[feature, condition] = format_condition(self._features[feature], condition, brief=self._brief)
        return text


@pause_gc()
def build_rule_reports(
    model: Ensemble, counts: list[Array] | None = None, data_label: str = "data"
) -> list[RuleReport]:
    """Return a report for each rule, in order of rule number or, for a rule list, as written.

    `counts` has each tree's node counts on other rows. An extra last column may count the classes that `model` lacks.
    """
    if model.kind == "ensemble":
        raise UnsupportedModelError(
            f"`rules` requires a tree or a scorecard; this model is an ensemble of {len(model.trees):,} trees. "
            "Try `evaluate` and `explain`, or `emit --to json` for every leaf."
        )
    rules = []
    for index, tree in enumerate(model.trees):
        training_counts = get_target_counts(model, tree)
        if training_counts is None and tree.statistics:
            training_counts = tree.statistics.support[:, None]
        for node, conditions in iter_rule_conditions(model, tree):
            training = _compute_rule_metrics(model, tree, node, training_counts)
            on_data = _compute_rule_metrics(model, tree, node, counts and counts[index])
            rules.append(_build_rule_report(model, tree, node, conditions, training, on_data, data_label))
    return rules if model.rule_list else sorted(rules, key=lambda rule: rule.rule)


def get_target_counts(model: Ensemble, tree: Tree) -> Array | None:
    """Return the training counts of `tree`. A policy's are those of its inner model's target."""
    return model.rule_list.target_counts if model.inner and model.rule_list else tree.counts


def iter_rule_conditions(model: Ensemble, tree: Tree) -> Iterator[tuple[int, list[str]]]:
    """Yield the leaf of each rule of `tree`, with the text of its conditions."""
    if model.has_points:
        yield tree.rule.leaves[0], tree.rule.format_conditions()
        return
    if isinstance(tree, RuleList):
        for leaf in tree.traversal.leaves:
            yield leaf, format_conjuncts(tree.schema, tree.compute_formula(leaf))
        return
    format_region = RegionFormatter(model.schema, brief=model.is_tree and tree.follows_majority)
    for node, region in tree.traversal.iter_regions():
        if tree.rule_numbers[node]:
            yield node, format_region(region)


def _build_rule_report(
    model: Ensemble,
    tree: Tree,
    node: int,
    conditions: list[str],
    training: RuleMetrics | None,
    on_data: RuleMetrics | None,
    data_label: str,
) -> RuleReport:
    prediction = probability = points = None
    if model.is_standalone:
        prediction = tree.predictions[node]
        output = format_prediction(tree, node)
        if tree.class_indices is not None and not model.inner:
            probability = tree.value.item(node, tree.class_indices.item(node))
    else:
        points = tree.rule.value.astype(int).tolist()
        output = format_multiplier(model, points) + format_points(tree, node)
    number = tree.rule_numbers[node]
    lines = [f"Rule {number}: {output}" + ("" if probability is None else f", with probability {probability:.3f}")]
    first_prefix = "" if tree.slope else "if  "
    lines += [f"  {'and ' if index else first_prefix}{condition}" for index, condition in enumerate(conditions)]
    if model.rule_list and not conditions:
        lines.append("  otherwise")
    if because := model.settings.reason_texts.get(number):
        lines.append(f"  because {format_value(because)}")
    if number in model.settings.average_rules:
        lines.append(f"  {AVERAGE_CAPTION}")
    elif training:
        lines.append(f"  training: {training.sentence(model)}")
    if on_data:
        lines.append(f"  {'data' if data_label == 'data' else f'data ({data_label})'}: {on_data.sentence(model)}")
    text = "\n".join(lines)
    return RuleReport(number, conditions, prediction, training, on_data, probability, points, output, text, because)


def _compute_rule_metrics(model: Ensemble, tree: Tree, node: int, counts: Any) -> RuleMetrics | None:
    if counts is None:
        return None
    schema = model.scorer.schema
    at_node = (tree.rule.merge_counts(counts) if model.has_points else counts[node]).tolist()
    at_root = counts[0].tolist()
    if len(at_node) == 1 and counts is not get_target_counts(model, tree):  # Rows with no target.
        return RuleMetrics(at_node[0], at_node[0] / (at_root[0] or 1))
    support, total = (at_node[WEIGHT], at_root[WEIGHT]) if schema.is_regression else (sum(at_node), sum(at_root))
    if not (support and total):
        return RuleMetrics(0, 0)
    if schema.is_regression:
        mean = at_node[MEAN]
        std = math.sqrt(at_node[SQUARED_ERROR] / support)
        rmse = math.hypot(std, mean - tree.value.item(node, 0)) if model.is_standalone and not model.inner else None
        interval = compute_mean_interval(mean, std, support)
        return RuleMetrics(support, support / total, mean=mean, rmse=rmse, interval=interval)

    def compute_rate_and_lift(index: int) -> tuple[float, float | None]:
        rate = at_node[index] / support
        return rate, rate * total / at_root[index] if at_root[index] else None

    rate, event_lift = (None, None) if schema.event is None else compute_rate_and_lift(schema.event)
    if model.inner:  # A decision is no class of the target, so it has no confidence.
        return RuleMetrics(support, support / total, rate=rate, event_lift=event_lift)
    confidence, lift = compute_rate_and_lift(_get_favored_class(model, tree, node))
    interval = compute_wilson_interval(confidence, support)
    return RuleMetrics(support, support / total, confidence, lift, interval=interval, rate=rate, event_lift=event_lift)


def _get_favored_class(model: Ensemble, tree: Tree, node: int) -> int:
    if tree.class_indices is not None:
        return int(tree.class_indices[node])
    if model.n_scores == 1 and (cutoff := model.transform.cutoff):
        return cutoff.positive if tree.value[node, 0] >= 0 else 1 - cutoff.positive
    return int(tree.value[node].argmax())


def filter_and_sort_rules(rules: list[RuleReport], sort: str, predicting: Sequence[Label]) -> list[RuleReport]:
    """Keep the rules that predict a class in `predicting`. Sort by metric `sort`, descending, preferring `on_data`."""
    if sort not in SORT_KEYS:
        raise build_not_found_error("sort order", sort, SORT_KEYS)
    if predicting and any(rule.prediction is None for rule in rules):
        raise OptionError(f"--class {predicting[0]!r} requires a tree: a scorecard's rules give points, not a class.")
    selected = [rule for rule in rules if not predicting or rule.prediction in predicting]
    if sort == "rule":
        return selected
    return sorted(selected, key=lambda rule: -(getattr(rule.on_data or rule.training, sort, None) or 0))


def build_rule_table(model: Ensemble, rules: list[RuleReport], data_label: str) -> tuple[list[str], list[list[str]]]:
    names = list(RuleMetrics(0, 0).cells(model))
    has_probability = any(rule.probability is not None for rule in rules)
    headings = ["rule", "conditions", "prediction" if model.is_standalone else "points"]
    headings += ["because"] if model.settings.reason_texts else []
    headings += ["probability"] if has_probability else []
    headings += names if rules and rules[0].training else []
    headings += [f"{name} ({data_label})" for name in names] if rules and rules[0].on_data else []
    rows = []
    for rule in rules:
        row = [
            str(rule.rule),
            " and ".join(rule.conditions) or ("otherwise" if model.rule_list else "always"),
            rule.answer,
        ]
        row += [rule.because or ""] if model.settings.reason_texts else []
        row += [f"{rule.probability:.3f}"] if has_probability else []
        for metrics in filter(None, (rule.training, rule.on_data)):
            row += metrics.cells(model).values()
        rows.append(row)
    return headings, rows


class RuleReportList(NotebookDisplay, list[RuleReport]):
    """Rule reports that can be formatted as a whole. A scorecard's `averages` for missing values follow them."""

    def __init__(self, rules: list[RuleReport], model: Ensemble, data_label: str) -> None:
        super().__init__(rule for rule in rules if rule.rule not in model.settings.average_rules)
        self.averages = [rule for rule in rules if rule.rule in model.settings.average_rules]
        self._model = model
        self._data_label = data_label

    def format(self, layout: str = "text") -> str:
        """Format the rules. `layout` is "text", "tree", "markdown" or "csv"."""
        model = self._model
        footnotes = list_footnotes(self._model)
        if layout == "tree":
            if len(self) < model.n_rules or any(rule.on_data for rule in self):
                raise OptionError("--format tree shows the whole model as trained, so it takes no --class or --data.")
            return "".join(line + "\n" for line in (*format_model_lines(model), *footnotes))
        footnotes = self._describe_combination() + footnotes
        if layout != "csv":
            footnotes += describe_monotonicity(model)
        if layout == "text":
            return "\n".join(f"{part}\n" for part in (*self, *self.averages, *footnotes))
        if layout == "markdown":
            table = format_markdown_table(*build_rule_table(model, self + self.averages, self._data_label))
            return "".join(line + "\n" for line in (*table, *(f"\n{escape_markdown(text)}" for text in footnotes)))
        if layout != "csv":
            raise build_not_found_error("format", layout, ("text", "tree", "markdown", "csv"))
        records = [self._build_csv_record(rule) for rule in self + self.averages]
        headings = list(records[0]) if records else ["rule", "conditions", "prediction"]
        rows = [["" if cell is None else str(cell) for cell in record.values()] for record in records]
        return format_csv_table(headings, rows)

    def _describe_combination(self) -> list[str]:
        model = self._model
        if model.has_points:
            base = ", ".join(format_signed_points(points) for points in model.transform.base)
            return [f"Start at {base}, and add every rule that fits. {describe_scoring(model)}"]
        return ["The first rule that matches a row decides."] if model.rule_list else []

    def _repr_html_(self) -> str:
        table = format_html_table("", *build_rule_table(self._model, self + self.averages, self._data_label))
        return table + format_html_text(*self._describe_combination(), *list_footnotes(self._model))

    def _build_csv_record(self, rule: RuleReport) -> dict[str, Any]:
        record: dict[str, Any] = {"rule": rule.rule, "conditions": " and ".join(rule.conditions)}
        if rule.points is None:
            record["prediction"] = rule.prediction
        elif len(rule.points) == 1:
            record["points"] = rule.points[0]
        else:
            record |= {f"points_{label}": n for label, n in zip(self._model.schema.classes, rule.points, strict=True)}
        if self._model.settings.reason_texts:
            record["because"] = rule.because
        for prefix, metrics in (("", rule.training), ("data_", rule.on_data)):
            if metrics:
                record |= {prefix + name: value for name, value in metrics.figures(self._model.scorer.schema).items()}
        return record if rule.probability is None else record | {"probability": rule.probability}

    def __str__(self) -> str:
        return self.format().rstrip("\n")
