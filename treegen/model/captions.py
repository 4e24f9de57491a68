"""Captions for models and nodes in rule listings, plots and the comments of generated code."""

import math
from collections.abc import Sequence

import numpy as np

from treegen.errors import format_plural
from treegen.model import formatting
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_condition, format_signed_points, format_value
from treegen.model.scorecard_rule import ScorecardRule
from treegen.model.tree import Tree

AVERAGE_CAPTION = "the average, as training had no missing value"
_MAX_LISTED_RULES = 6


def describe_model(model: Ensemble) -> str:
    size = format_plural(len(model.trees), "tree") if model.kind == "ensemble" else format_plural(model.n_rules, "rule")
    method = f"by {size}" if model.is_tree else f"by adding up {size}"
    if model.rule_list:
        method = f"by the first match among {size}"
    if model.inner:
        method += f", around {describe_inner_model(model.inner)}"
    edited = " The model was edited by hand." if model.metadata.edited and not model.inner else ""
    return f"Predicts {format_value(model.schema.target)} {method}.{edited}"


def describe_inner_model(inner: Ensemble) -> str:
    return f"{'an' if inner.kind == 'ensemble' else 'a'} {inner.kind} for {format_value(inner.schema.target)}"


def describe_scores(model: Ensemble) -> str:
    transform = model.transform
    schema = model.schema
    if schema.is_regression:
        subject = format_value(schema.target)
        if model.settings.exposure_column is not None:
            subject += f" for one unit of {format_value(model.settings.exposure_column)}"
    elif model.n_scores == 1 and transform.cutoff:
        subject = format_value(schema.classes[transform.cutoff.positive])
    else:
        subject = "each class"
    if model.is_standalone:
        return f"The predicted {subject}." if schema.is_regression else "The probability of each class."
    if not model.has_points:
        return f"The sum of the trees, for {subject}."
    if (scale := model.settings.bank_scale) and schema.event is not None:
        return (
            f"Higher is safer: {scale.base_score:g} points are odds of {scale.base_odds:g} to 1 against "
            f"{format_value(schema.classes[schema.event])}, and {scale.pdo:g} more double them."
        )
    if transform.calibration:
        return f"Points for {subject}. A calibration curve turns their total into the probability."
    if transform.uses_exp:
        doubled = "the prediction" if schema.is_regression else "the odds"
        return f"Points for {subject}: {transform.scale * math.log(2):.4g} more double {doubled}."
    unit = "" if transform.scale == 1 else f", at {transform.scale:g} points to 1"
    return f"The points add up to {subject}{unit}." + (
        " A negative total predicts 0." if transform.non_negative else ""
    )


def format_branch(tree: Tree, node: int, max_items: int | None = None) -> str:
    """Format the condition that leads from the parent to `node`."""
    feature = tree.traversal.get_parent_feature(node)
    return format_condition(feature, tree.traversal.condition[node], max_items, brief=tree.follows_majority)


def format_prediction(tree: Tree, node: int) -> str:
    prediction = tree.predictions[node]
    return formatting.format_rounded(float(prediction)) if tree.schema.is_regression else format_value(prediction)


def format_points(tree: Tree, node: int) -> str:
    points = (tree.rule.value if tree.slope else tree.value[node]).tolist()
    if len(points) == 1:
        return format_signed_points(points[0])
    class_points = zip(tree.schema.classes, points, strict=True)
    return (
        ", ".join(f"{format_value(label)} {format_signed_points(value)}" for label, value in class_points if value)
        or "+0"
    )


def format_multiplier(model: Ensemble, points: Sequence[float], prefix: str = "×") -> str:
    """Format the factor that `points` stand for, with a space after it. Return "" unless `model` has a log link."""
    if model.transform.link != "exp":
        return ""
    with np.errstate(over="ignore"):
        return f"{prefix}{formatting.format_rounded(float(np.exp(points[0] / model.transform.scale)))} "


def format_support(tree: Tree, leaves: Sequence[int]) -> str:
    """Format the training row count at `leaves`, and how many have the predicted class. Return "" if unknown."""
    if tree.statistics is None:
        return ""
    rows = formatting.format_row_count(sum(map(tree.statistics.support.item, leaves)))
    if tree.class_indices is None or tree.counts is None:
        return rows
    n_correct = sum(tree.counts.item(leaf, tree.class_indices.item(leaf)) for leaf in leaves)
    return f"{formatting.format_count(n_correct)} of {rows}"


def format_event_rate(tree: Tree, *nodes: int) -> str:
    """Format the event rate and lift of the training rows at `nodes`. Return "" if they are unknown."""
    event = tree.schema.event
    if event is None or tree.counts is None or not tree.counts[0, event]:
        return ""
    counts = tree.counts[list(nodes)].sum(axis=0)
    if not counts.any():
        return ""
    rate = counts[event] / counts.sum()
    lift = rate / (tree.counts[0, event] / tree.counts[0].sum())
    return f"{format_value(tree.schema.classes[event])} in {formatting.format_percent(rate)}, lift {lift:.2f}"


def format_statistics(tree: Tree, *leaves: int) -> str:
    return "; ".join(filter(None, [format_support(tree, leaves), format_event_rate(tree, *leaves)]))


def format_points_statistics(model: Ensemble, rule: ScorecardRule) -> str:
    return (
        AVERAGE_CAPTION if rule.number in model.settings.average_rules else format_statistics(rule.tree, *rule.leaves)
    )


def format_points_caption(model: Ensemble, rule: ScorecardRule) -> str:
    detail = AVERAGE_CAPTION if rule.number in model.settings.average_rules else format_support(rule.tree, rule.leaves)
    return f"rule {rule.number}: {detail}" if detail else f"rule {rule.number}"


def format_rule_caption(tree: Tree, leaves: Sequence[int]) -> str:
    """Format the rule numbers and total support of `leaves`, which share one prediction."""
    if len(leaves) > _MAX_LISTED_RULES:
        name = f"{len(leaves):,} rules"
    else:
        numbers = sorted(tree.rule_numbers[leaf] for leaf in leaves)
        name = f"{'rule' if len(leaves) == 1 else 'rules'} {', '.join(map(str, numbers))}"
    support = format_support(tree, leaves)
    return f"{name}: {support}" if support else name
