"""Explanations of one prediction: a tree's decision path and counterfactual, or an ensemble's score contributions."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from treegen.analysis.notebook import NotebookDisplay, format_html_table, format_html_text
from treegen.analysis.tables import format_text_table, truncate_lists
from treegen.analysis.text import describe_scoring
from treegen.errors import find_closest_match
from treegen.model import conditions
from treegen.model.captions import format_prediction, format_statistics
from treegen.model.conditions import CategorySet, Condition, Interval, Region, decode_value, restrict_region
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_condition, format_rounded, format_signed_points, format_value
from treegen.model.reasons import compute_path_contributions
from treegen.model.schema import UNSEEN, Feature, Label
from treegen.model.tree import Tree
from treegen.model.values import SECONDS_PER_DAY

NO_ALTERNATIVE_TEXT = "No change to the row gives another answer, or the one asked for."


@dataclass(frozen=True)
class ExplanationStep:
    column: str
    value: Any  # None if missing.
    test: str
    remark: str | None  # Set if a missing or unseen value determined the branch.


@dataclass(frozen=True)
class FeatureChange:
    column: str
    value: Any  # An example that satisfies `condition`. None means missing.
    condition: str


@dataclass(frozen=True)
class Counterfactual:
    prediction: Label
    rule: int | None  # None for a sum.
    changes: list[FeatureChange]


@dataclass(frozen=True)
class ScoreContribution:
    """One term of an ensemble's score: a scorecard's rule, or the total of all trees for one feature."""

    rule: int | None
    text: str
    amount: float


@dataclass(frozen=True)
class SkippedRule:
    """An earlier rule of a rule list, with the conditions that the row fails."""

    rule: int
    failed: list[ExplanationStep]


@dataclass(frozen=True)
class Explanation(NotebookDisplay):
    prediction: Label
    rule: int | None  # None for an ensemble, which has `score` and `contributions` instead.
    probabilities: dict[Label, float] | None
    steps: list[ExplanationStep]
    alternative: Counterfactual | None
    text: str
    score: float | None = None  # With one score per class, that of `toward` or else of the predicted class.
    base: float | None = None
    contributions: list[ScoreContribution] = field(default_factory=list)
    because: str | None = None  # The reason text of `rule`.
    skipped: list[SkippedRule] = field(default_factory=list)

    def _repr_html_(self) -> str:
        parts = [format_html_text(self.text.partition("\n")[0], self.because or "")]
        steps = [(item.rule, step) for item in self.skipped for step in item.failed] + [
            (self.rule, step) for step in self.steps
        ]
        if steps:
            rows = [
                [
                    str(rule),
                    format_value(step.column),
                    "missing" if step.value is None else format_value(step.value),
                    step.test,
                    "holds" if rule == self.rule else "fails",
                    step.remark or "",
                ]
                for rule, step in steps
            ]
            parts.append(format_html_table("Conditions", ["rule", "column", "value", "condition", "result", ""], rows))
        if self.base is not None and self.score is not None:
            terms = [
                ("to start with", self.base),
                *((item.text, item.amount) for item in self.contributions),
                ("in all", self.score),
            ]
            parts.append(
                format_html_table(
                    "Score", ["term", "amount"], [[text, format_signed_points(amount)] for text, amount in terms]
                )
            )
        if self.alternative:
            rows = [
                [change.condition, "missing" if change.value is None else format_value(change.value)]
                for change in self.alternative.changes
            ]
            parts.append(
                format_html_table(
                    f"For {format_value(self.alternative.prediction)}", ["condition", "for example"], rows
                )
            )
        return "".join(parts)

    def __str__(self) -> str:
        text = "\n".join(map(truncate_lists, self.text.split("\n")))
        return text if text == self.text else f"{text}\nLong lists are cut short. --json gives them in full."


def explain_tree(
    tree: Tree, encoded: Mapping[int, float], raw: Mapping[str, Any], toward: Label | None = None
) -> Explanation:
    traversal = tree.traversal
    features = tree.schema.features
    leaf = node = traversal.find_leaf(encoded)
    steps = []
    while node:
        parent = traversal.parent[node]
        feature = traversal.get_parent_feature(node)
        value = encoded[traversal.feature[parent]]
        display_value = decode_input(feature, value, raw)
        remark = _describe_fallback(tree, parent, value, display_value)
        predicate = format_condition(feature, traversal.condition[node], brief=tree.follows_majority and not remark)
        steps.append(ExplanationStep(feature.name, display_value, predicate, remark))
        node = parent
    steps.reverse()

    alternative = None
    if counterfactual := _find_counterfactual_leaf(tree, encoded, leaf, toward):
        other_leaf, region = counterfactual
        changes = []
        for index, condition in region.items():
            if not condition.contains(encoded[index]):
                feature = features[index]
                example = decode_display_value(feature, find_nearest_value(feature, condition, encoded[index]))
                predicate = format_condition(feature, condition, brief=tree.follows_majority)
                changes.append(FeatureChange(feature.name, example, predicate))
        alternative = Counterfactual(tree.predictions[other_leaf], tree.rule_numbers[other_leaf], changes)
    classes = tree.schema.classes
    probabilities = dict(zip(classes, tree.value[leaf].tolist(), strict=True)) if classes else None
    text = "\n".join(_format_explanation(tree, leaf, steps, alternative))
    return Explanation(tree.predictions[leaf], tree.rule_numbers[leaf], probabilities, steps, alternative, text)


def decode_display_value(feature: Feature, value: float) -> Any:
    return feature.get_category(int(value)) if feature.is_categorical and value >= 0 else decode_value(feature, value)


def decode_input(feature: Feature, value: float, raw: Mapping[str, Any]) -> Any:
    return raw[feature.name] if feature.is_categorical and value == UNSEEN else decode_display_value(feature, value)


def _describe_fallback(tree: Tree, node: int, value: float, display_value: Any) -> str | None:
    feature = tree.schema.features[tree.feature[node]]
    if value != value:
        return "it is missing, and missing values go this way"
    if not feature.is_categorical or int(value) in tree.get_split_categories(node):
        return None
    fallback = "so it goes with the most rows" if tree.statistics else "so it goes this way"
    if value != UNSEEN:
        return f"this test does not list it, {fallback}"
    return f"training never saw it, {fallback}{_format_suggestion(feature, display_value)}"


def _format_suggestion(feature: Feature, unseen: Any) -> str:
    match = find_closest_match(unseen, feature.categories) if feature.kind == "category" else None
    return f"; did you mean {match!r}?" if match else ""


def _find_counterfactual_leaf(
    tree: Tree, encoded: Mapping[int, float], leaf: int, toward: Label | None
) -> tuple[int, Region] | None:
    """Return the leaf with another prediction that needs the fewest changed features. Break ties by change cost."""
    traversal = tree.traversal
    features = tree.schema.features
    best: tuple[tuple[float, ...], int, Region] | None = None
    stack: list[tuple[int, Region, frozenset[int]]] = [(0, {}, frozenset())]
    while stack:
        node, region, changed = stack.pop()
        if best and len(changed) > best[0][0]:
            continue
        index = traversal.feature[node]
        branches = [(c, restrict_region(region, index, traversal.condition[c])) for c in traversal.children[node]]
        for child, subregion in sorted(branches, key=lambda branch: branch[1][index].contains(encoded[index])):
            if _is_satisfiable(features[index], subregion[index]):
                is_satisfied = subregion[index].contains(encoded[index])
                stack.append((child, subregion, changed if is_satisfied else changed | {index}))
        prediction = tree.predictions[node]
        if not branches and prediction != tree.predictions[leaf] and toward in (None, prediction):
            distance = sum(compute_change_cost(features[i], region[i], encoded[i]) for i in changed)
            cost = len(changed), distance, -tree.statistics.support[node] if tree.statistics else 0
            if best is None or cost < best[0]:
                best = cost, node, region
    return None if best is None else best[1:]


def _is_satisfiable(feature: Feature, condition: Condition) -> bool:
    if feature.kind == "boolean":
        return any(map(condition.contains, (0, 1, math.nan)))
    return not conditions.is_empty(condition)


def compute_change_cost(feature: Feature, condition: Condition, value: float) -> float:
    """Return the relative distance for a number, 1 for another category, and 3 for a missing or unseen value."""
    nearest = find_nearest_value(feature, condition, value)
    if nearest != nearest or (feature.is_categorical and nearest == UNSEEN):
        return 3
    if feature.is_categorical or not math.isfinite(value):
        return 1
    scale = 365 * SECONDS_PER_DAY + abs(nearest - value) if feature.value_type == "date" else abs(nearest) + abs(value)
    return abs(nearest - value) / scale


def find_nearest_value(feature: Feature, condition: Condition, value: float) -> float:
    """Return an encoded value near `value` that satisfies `condition`."""
    if condition.contains(value):
        return value
    example = conditions.generate_example_value(feature, condition)
    if isinstance(condition, CategorySet) and example == UNSEEN and condition.missing:
        return math.nan
    if not isinstance(condition, Interval) or example != example or value != value:
        return example
    if feature.time_scale:
        step = {"date": SECONDS_PER_DAY, "time": 60}.get(feature.kind, 1)
        candidate = condition.high + 1 - step if value > condition.high else condition.low + 1
    elif value > condition.high:
        candidate = condition.high
    else:  # Increment the threshold's last digit.
        low = Decimal(repr(condition.low)).normalize()
        candidate = float(low + Decimal(1).scaleb(min(int(low.as_tuple().exponent), 0)))
    return candidate if condition.contains(candidate) else example


def format_input(value: Any) -> str:
    return "missing" if value is None else format_value(value)


def _format_explanation(
    tree: Tree, leaf: int, steps: list[ExplanationStep], alternative: Counterfactual | None
) -> Iterator[str]:
    statistics = format_statistics(tree, leaf)
    rule = f"rule {tree.rule_numbers[leaf]}" + (f" ({statistics} in training)" if statistics else "")
    yield f"{format_value(tree.schema.target)}: {format_prediction(tree, leaf)}, by {rule}"
    for step in steps:
        yield f"  {step.test}  [value: {format_input(step.value)}]" + (f": {step.remark}" if step.remark else "")
    if alternative is None:
        yield NO_ALTERNATIVE_TEXT
        return
    yield from format_counterfactual(alternative)


def format_counterfactual(alternative: Counterfactual) -> Iterator[str]:
    label = alternative.prediction
    prediction = format_rounded(label) if isinstance(label, float) else format_value(label)
    yield (
        f"It would be {prediction}, by rule {alternative.rule}, if"
        if alternative.rule
        else f"It would be {prediction} if"
    )
    for change in alternative.changes:
        yield f"  {change.condition}  [for example: {format_input(change.value)}]"


def explain_ensemble(
    model: Ensemble, encoded: Mapping[int, float], raw: Mapping[str, Any], toward: Label | None
) -> Explanation:
    """Explain the score. With one score per class, explain that of `toward`, or else of the predicted class."""
    schema = model.schema
    leaves = [tree.traversal.find_leaf(encoded) for tree in model.trees]
    scores = model.sum_leaf_values([np.array([leaf]) for leaf in leaves])
    (prediction,) = model.decode_labels(model.predict_from_scores(scores)).tolist()
    label = prediction if toward is None else toward
    score_index = schema.classes.index(label) if model.n_scores > 1 else 0
    if model.has_points:
        base, terms = _compute_rule_contributions(model, leaves, score_index)
    else:
        base, terms = _compute_feature_contributions(model, leaves, score_index, encoded, raw)
    probabilities = None
    if schema.classes:
        probabilities = dict(zip(schema.classes, model.transform.apply_link(scores)[0].tolist(), strict=True))

    format_score = format_signed_points if model.has_points else "{:+.4f}".format
    format_label = format_value if probabilities else format_rounded
    headline = f"{format_value(schema.target)}: {format_label(prediction)}"
    if probabilities:
        headline += f", with probability {probabilities[prediction]:.3f}"
    rows = [[format_score(base), "to start with" if model.has_points else "for an average row"]]
    rows += [
        [format_score(term.amount), f"rule {term.rule}: {term.text}" if term.rule else term.text] for term in terms
    ]
    score = float(scores[0, score_index])
    rows.append([format_score(score), f"in all, for {format_value(label)}" if model.n_scores > 1 else "in all"])
    table = [f"  {line}" for line in format_text_table(["", ""], rows)][1:]
    footer = describe_scoring(model)
    text = "\n".join([headline, *table, *list_unseen_warnings(model, encoded, raw), footer])
    return Explanation(prediction, None, probabilities, [], None, text, score, base, terms)


def _compute_rule_contributions(
    model: Ensemble, leaves: list[int], score_index: int
) -> tuple[float, list[ScoreContribution]]:
    contributions = []
    for tree, leaf in zip(model.trees, leaves, strict=True):
        if tree.rule_numbers[leaf]:
            text = " and ".join(tree.rule.format_conditions())
            contributions.append(ScoreContribution(tree.rule_numbers[leaf], text, float(tree.value[leaf, score_index])))
    return model.transform.base[score_index], contributions


def _compute_feature_contributions(
    model: Ensemble, leaves: list[int], score_index: int, encoded: Mapping[int, float], raw: Mapping[str, Any]
) -> tuple[float, list[ScoreContribution]]:
    """Credit each split's feature with the change in mean score along the row's path (Saabas's method)."""
    base = model.transform.base[score_index]
    amounts = dict.fromkeys(model.input_indices, 0.0)
    for tree, leaf in zip(model.trees, leaves, strict=True):
        if 0 <= (offset := score_index - tree.first_score) < tree.value.shape[1]:
            base += tree.value.item(0, offset)
            for index, amount in compute_path_contributions(tree, tree.value[:, offset].tolist(), leaf).items():
                amounts[index] += amount
    contributions = []
    for index in sorted(amounts, key=lambda index: -abs(amounts[index])):
        feature = model.schema.features[index]
        display_value = decode_input(feature, encoded[index], raw)
        text = f"{format_value(feature.name)} is {'missing' if display_value is None else format_value(display_value)}"
        contributions.append(ScoreContribution(None, text, amounts[index]))
    return base, contributions


def list_unseen_warnings(model: Ensemble, encoded: Mapping[int, float], raw: Mapping[str, Any]) -> list[str]:
    warnings = []
    for index, value in encoded.items():
        feature = model.schema.features[index]
        if feature.is_categorical and value == UNSEEN:
            category = raw[feature.name]
            hint = _format_suggestion(feature, category) or "."
            warnings.append(f"Training never saw {format_value(category)} in {format_value(feature.name)}{hint}")
    return warnings
