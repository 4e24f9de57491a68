"""Text views of a model: an indented tree, a scorecard table, a nested dict, and the pruning path."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from treegen.analysis.bins import format_band, get_training_counts
from treegen.analysis.tables import format_text_table, measure_display_width
from treegen.errors import format_plural
from treegen.model import captions, formatting
from treegen.model.bands import Band, compute_bands, has_only_bands
from treegen.model.captions import format_event_rate
from treegen.model.conditions import Interval, build_branch_conditions, compute_bounds
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_percent, format_row_count, format_signed_points, format_value
from treegen.model.formulas import format_conjuncts
from treegen.model.metadata import ModelMetadata, PruningPathEntry
from treegen.model.monotone import compute_directions
from treegen.model.rule_list import RuleList
from treegen.model.schema import Feature
from treegen.model.tree import Tree

_MAX_CONDITION_WIDTH = 70
_MAX_MONOTONE_LEAVES = 2_000


def format_model_lines(model: Ensemble, max_depth: int | None = None) -> Iterator[str]:
    if model.is_tree:
        yield from format_tree_lines(model.tree, max_depth)
    elif model.rule_list:
        yield from _format_ordered_rules(model, model.rule_list)
        if model.inner:
            yield from ("", f"The score comes from {captions.describe_inner_model(model.inner)}:")
            yield from format_model_lines(model.inner, max_depth)
    elif model.has_points:
        yield from format_scorecard_lines(model)
    else:
        yield captions.describe_model(model)


def _format_ordered_rules(model: Ensemble, rules: RuleList) -> Iterator[str]:
    for node, depth in list(rules.traversal.iter_preorder())[1:]:
        conditions = " and ".join(format_conjuncts(rules.schema, rules.formulas[node]))
        line = "   " * (depth - 1) + (f"if {conditions}" if conditions else "otherwise")
        if rules.n_children[node]:
            yield f"{line}:"
            continue
        reason = model.settings.reason_texts.get(rules.rule_numbers[node])
        yield f"{line} → {_format_leaf(rules, node)}" + (f"  because {format_value(reason)}" if reason else "")


def format_tree_lines(tree: Tree, max_depth: int | None = None) -> Iterator[str]:
    """Yield one line per branch. A subtree below `max_depth` is replaced by its rule count."""
    traversal = tree.traversal
    if tree.n_leaves == 1:
        yield f"always {_format_leaf(tree, 0)}"
        return
    n_rules = tree.sum_subtrees(tree.is_leaf.astype(int))
    prefixes: list[str] = []
    for node, depth in traversal.iter_preorder():
        if not node or (max_depth is not None and depth > max_depth):
            continue
        is_last = node == traversal.children[traversal.parent[node]][-1]
        del prefixes[depth - 1 :]
        line = "".join(prefixes) + ("└─ " if is_last else "├─ ") + captions.format_branch(tree, node)
        prefixes.append("   " if is_last else "│  ")
        if not traversal.children[node]:
            line += f" → {_format_leaf(tree, node)}"
        elif depth == max_depth:
            line += f" … {format_plural(n_rules[node], 'rule')}"
        yield line


def _format_leaf(tree: Tree, leaf: int) -> str:
    details = "; ".join(filter(None, [captions.format_rule_caption(tree, [leaf]), format_event_rate(tree, leaf)]))
    return f"{captions.format_prediction(tree, leaf)}  ({details})"


def list_footnotes(model: Ensemble) -> list[str]:
    notes = ["This model was edited by hand."] if model.scorer.metadata.edited else []
    cutoff = model.settings.cutoff
    event = model.schema.event
    if cutoff and event is not None and model.is_standalone:
        name = format_value(model.schema.classes[event])
        notes.append(f"The cut-off is {cutoff:g}: a rule answers {name} if its probability of that is at least this.")
        if model.settings.locked_rules:
            notes[-1] += " Rules that were written by hand keep their answers."
        if not any(model.tree.predictions[leaf] == model.schema.classes[event] for leaf in model.tree.rule_leaves):
            notes.append(f"No rule reaches the cut-off, so the model never answers {name}.")
    has_implicit_branches = any(feature.is_categorical or not feature.has_missing for feature in model.inputs)
    if model.is_tree and model.tree.follows_majority and has_implicit_branches:
        notes.append(formatting.MAJORITY_FOOTNOTE)
    return notes


def describe_monotonicity(model: Ensemble) -> list[str]:
    """Return sentences that name the features in which `model` is monotone for every possible row."""
    directions = compute_directions(model) if model.n_leaves <= _MAX_MONOTONE_LEAVES else {}
    if not directions:
        return []
    event = model.schema.event
    subject = "the prediction" if event is None else f"the probability of {format_value(model.schema.classes[event])}"
    sentences = []
    for expected, verb in (("up", "falls"), ("down", "rises")):
        if names := [format_value(name) for name, direction in directions.items() if direction == expected]:
            sentences.append(f"Monotone: {subject} never {verb} with a rise in {', '.join(names)}.")
    return sentences or ["The model is not monotone in any column."]


def format_scorecard_lines(model: Ensemble) -> Iterator[str]:
    """Yield one line per rule or, if every rule tests one feature, one line per band."""
    yield from _format_band_table(model) if has_only_bands(model) else _format_rule_table(model)
    yield describe_scoring(model)


def _format_rule_table(model: Ensemble) -> Iterator[str]:
    rows = [
        [
            "",
            captions.format_multiplier(model, model.transform.base, "")
            + _format_class_points(model, model.transform.base),
            "to start with",
            "",
        ]
    ]
    for tree in model.trees:
        rule = tree.rule
        first, *rest = _wrap_conditions(rule.format_conditions() or ["always"])
        details = captions.format_points_statistics(model, rule)
        if rule.number in model.settings.average_rules[1:]:
            details = "likewise"
        points = captions.format_multiplier(model, rule.value.tolist()) + captions.format_points(tree, rule.leaves[0])
        rows.append([str(rule.number), points, first, details])
        rows += [["", "", line, ""] for line in rest]
    return format_text_table(["rule", "points", "if", "in training" if any(row[-1] for row in rows) else ""], rows)


def _format_band_table(model: Ensemble) -> Iterator[str]:
    rows = [
        [
            captions.format_multiplier(model, model.transform.base, "")
            + _format_class_points(model, model.transform.base),
            "to start with",
            "",
            "",
        ]
    ]
    for bands in describe_bands(model):
        rows.append(["", "", "", ""])
        for band, label, statistics in bands:
            first, *rest = _wrap_conditions([label])
            rules = " + ".join(str(rule.number) for rule in band.rules)
            points = band.points.tolist()
            rows.append(
                [
                    captions.format_multiplier(model, points) + _format_class_points(model, points),
                    first,
                    rules,
                    statistics,
                ]
            )
            rows += [["", line, "", ""] for line in rest]
    return format_text_table(["points", "if", "rules", "in training" if any(row[-1] for row in rows) else ""], rows)


def describe_bands(model: Ensemble) -> Iterator[list[tuple[Band, str, str]]]:
    """Yield each feature's bands, with their conditions and training statistics as text."""
    bands_by_index = compute_bands(model)
    counts = get_training_counts(model, bands_by_index)
    for index, bands in bands_by_index.items():
        described = []
        for band, (rows, events, _) in zip(bands, counts[model.schema.features[index].name].tolist(), strict=True):
            statistics = "" if math.isnan(rows) else format_row_count(rows) if rows else "none in training"
            if model.schema.event is not None and rows > 0 and not math.isnan(events):
                statistics += (
                    f"; {format_value(model.schema.classes[model.schema.event])} in {format_percent(events / rows)}"
                )
            described.append((band, format_band(model, index, band), statistics))
        yield described


def _format_class_points(model: Ensemble, points: Sequence[float]) -> str:
    if len(points) == 1 or not any(points):
        return format_signed_points(points[0]) if points[0] else "0"
    class_points = zip(model.schema.classes, points, strict=True)
    return ", ".join(
        f"{format_value(label)} {format_signed_points(amount)}" for label, amount in class_points if amount
    )


def format_base_points(model: Ensemble) -> str:
    amounts = _format_class_points(model, model.transform.base)
    return f"the points {amounts}" if model.n_scores > 1 and any(model.transform.base) else f"{amounts} points"


def _wrap_conditions(conditions: list[str]) -> list[str]:
    """Join `conditions` with "and". Break lines only between conditions, or after a comma in a list."""
    texts = [conditions[0], *(f"and {condition}" for condition in conditions[1:])]
    first, *pieces = (piece for text in texts for piece in re.split(r"(?<=,) ", text))
    lines = [first]
    for piece in pieces:
        if measure_display_width(f"{lines[-1]} {piece}") > _MAX_CONDITION_WIDTH:
            lines.append(f"  {piece}")
        else:
            lines[-1] += f" {piece}"
    return lines


def describe_scoring(model: Ensemble) -> str:
    """Return the sentences that say what the score of `model` means, and how it decides the prediction."""
    return captions.describe_scores(model) + describe_decision(model)


def describe_decision(model: Ensemble) -> str:
    classes = model.schema.classes
    cutoff = model.transform.cutoff
    if cutoff is None:
        return " The class with the most wins." if classes else ""
    comparison = f"of {cutoff.score:g} or more" if cutoff.inclusive else f"above {cutoff.score:g}"
    if model.settings.bank_scale and cutoff.inclusive:
        return f" A total below {cutoff.score:g} predicts {format_value(classes[1 - cutoff.positive])}."
    return f" A total {comparison} predicts {format_value(classes[cutoff.positive])}."


def describe_cutoff(model: Ensemble) -> str:
    """Return a phrase that says when `model` predicts its event, or "" if it has no event."""
    event = model.schema.event
    threshold = model.transform.cutoff
    if event is None:
        return ""
    cutoff = model.settings.cutoff
    if threshold is None:
        return "as the rules predict, with no cut-off set" if cutoff is None else f"at a cut-off of {cutoff:g}"
    if cutoff is None:
        scores = np.zeros((1, model.n_scores))
        scores[0, model.transform.cutoff_score_index] = threshold.score
        cutoff = float(model.transform.apply_link(scores)[0, event])
    points = f" ({threshold.score:,.0f} points)" if model.has_points else ""
    return f"at a cut-off of {cutoff:.3g}{points}"


def build_nested_dict(tree: Tree) -> Any:
    """Return `tree` as {feature: {key: subtree or label}}.

    A key is a category, a tuple of the categories that share a branch, an interval as text, or None for missing.
    """
    nested: list[Any] = list(tree.predictions)
    for node in reversed(range(tree.n_nodes)):
        if not tree.n_children[node]:
            continue
        feature = tree.schema.features[tree.feature[node]]
        if feature.is_categorical:
            groups: list[list[Any]] = [[] for _ in tree.get_children(node)]
            for code, branch in tree.get_split_categories(node).items():
                groups[branch].append(feature.get_category(code))
            keys = [None if not group else group[0] if len(group) == 1 else tuple(group) for group in groups]
        else:
            branches = build_branch_conditions(tree, node)
            keys = [_format_interval_key(feature, branch) for branch in branches if isinstance(branch, Interval)]
        name = int(feature.name) if feature.has_integer_name else feature.name
        nested[node] = {name: {key: nested[child] for key, child in zip(keys, tree.get_children(node), strict=True)}}
    return nested[0]


def _format_interval_key(feature: Feature, condition: Interval) -> str | None:
    if condition.has_all_values or not condition.has_values:
        return "not missing" if condition.has_values else None
    ((operator, value),) = compute_bounds(feature, condition)
    symbol = formatting.OPERATOR_SYMBOLS[operator].replace("≤", "<=").replace("≥", ">=")
    return f"{symbol} {formatting.format_bound(feature, value)}"


def build_pruning_table(metadata: ModelMetadata) -> tuple[list[str], list[list[str]]]:
    measure = metadata.measure
    headings = ["rules", f"validation {measure}", "± error", f"training {measure}", "complexity", ""]
    rows = []
    for entry in metadata.sizes:
        scores = entry.validation_score, entry.standard_error, entry.training_score
        cells = ["-" if score is None else f"{score:.4f}" for score in scores]
        rows.append([f"{entry.leaves:,}", *cells, f"{entry.complexity:.4g}", _format_chosen_marker(metadata, entry)])
    return headings, rows


def _format_chosen_marker(metadata: ModelMetadata, entry: PruningPathEntry) -> str:
    if not entry.chosen:
        return ""
    return "← this tree, found by search" if is_refined_entry(metadata, entry) else "← chosen"


def is_refined_entry(metadata: ModelMetadata, entry: PruningPathEntry) -> bool:
    """Return whether `entry` is a tree that was refined after pruning, and so has no validation score."""
    return entry.validation_score is None and any(other.validation_score is not None for other in metadata.sizes)
