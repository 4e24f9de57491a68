"""Comparing two models on every possible row and, optionally, on a table."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from treegen.analysis.diff.ensembles import compare_ensembles
from treegen.analysis.diff.result import ComponentDiff, ModelDiff
from treegen.analysis.diff.rule_lists import compare_rule_lists
from treegen.analysis.diff.trees import compare_trees, simplify_for_diff
from treegen.errors import format_names
from treegen.model.ensemble import Ensemble
from treegen.model.expansion import expand_rule_list
from treegen.model.formatting import format_value
from treegen.model.tree import Tree
from treegen.options import ReadOptions
from treegen.utils.gc import pause_gc

if TYPE_CHECKING:
    from treegen.inference.predictor import Predictions

_MAX_ADDED_NODES = 5_000  # The regions of two larger trees take long to list, and are too many to read.


@pause_gc()
def compare_models(
    old: Ensemble, new: Ensemble, data: Any, read_options: ReadOptions, *, answers_only: bool, timeout: float
) -> ModelDiff:
    if data is None:
        read_options.reject_file_options("a diff without --data")
        return _decide_equivalence(
            old,
            new,
            _compare_predictions(old, new, None, answers_only=answers_only),
            timeout,
            answers_only=answers_only,
        )
    from treegen.analysis.diff.rows import predict_with_both, with_swap_rates

    before, after, is_event = predict_with_both(old, new, data, read_options)
    diff = _compare_predictions(old, new, (before, after), answers_only=answers_only)
    if not diff.changed:
        diff = _decide_equivalence(old, new, diff, timeout, answers_only=answers_only)
    return diff if is_event is None else with_swap_rates(diff, before, after, is_event)


def _decide_equivalence(
    old: Ensemble, new: Ensemble, diff: ModelDiff, timeout: float, *, answers_only: bool
) -> ModelDiff:
    """Return `diff` with the solver's verdict on whether the parts that differ change any row."""
    if markers := _compare_value_markers(old, new):
        return replace(diff, changes=[*diff.changes, markers], equivalent=False)
    if not diff:
        return diff
    from treegen.analysis.proofs.equivalence import check_equivalence

    result = check_equivalence(old, new, timeout, answers_only=answers_only)
    if result is None:
        return diff
    if result.is_equivalent:
        texts = [
            (model.settings.reason_texts, model.scorer.settings.reason_texts, model.scorer.settings.feature_reasons)
            for model in (old, new)
        ]
        return replace(diff, equivalent=not diff.regions and (answers_only or texts[0] == texts[1]))
    return replace(
        diff,
        example=result.example,
        example_outputs=None if result.example is None else (result.old_outputs, result.new_outputs),
        max_score_change=result.max_score_change,
        is_change_exact=result.is_change_exact,
        is_undecided=result.is_equivalent is None and not diff.regions,
    )


def _compare_value_markers(old: Ensemble, new: Ensemble) -> ComponentDiff | None:
    """Return the difference in those missing-value markers that are also values, such as "inf" or "true"."""
    values = {"inf", "infinity", "true", "false"}
    before, after = (
        sorted(marker for marker in model.schema.markers if marker.lower().lstrip("+-") in values)
        for model in (old, new)
    )
    if before == after:
        return None
    return ComponentDiff("The values that mean missing", format_names(before) or "none", format_names(after) or "none")


def _compare_predictions(
    old: Ensemble, new: Ensemble, predictions: tuple[Predictions, Predictions] | None, *, answers_only: bool
) -> ModelDiff:
    trees = [simplify_for_diff(tree, answers_only=answers_only) for tree in map(_convert_to_tree, (old, new)) if tree]
    if len(trees) == 2:
        pair_counts = predictions and _count_leaf_pairs(trees, predictions)
        diff = compare_trees(trees[0], trees[1], pair_counts, answers_only=answers_only)
        has_same_texts = answers_only or old.settings.reason_texts == new.settings.reason_texts
        if not (old.rule_list and new.rule_list) and has_same_texts:
            return diff
        changes = compare_rule_lists(old, new, answers_only=answers_only)
        has_texts = not answers_only and bool(old.settings.reason_texts or new.settings.reason_texts)
        return replace(diff, changes=changes, equivalent=not (diff.regions or (changes and has_texts)))

    changes = _compare_parts(old, new, answers_only=answers_only)
    diff = ModelDiff([], changes, answers_only=answers_only and bool(changes))
    if predictions is None:
        return diff
    from treegen.analysis.diff.rows import count_transitions

    return diff.with_rows(predictions[0].n_rows, count_transitions(*predictions, answers_only=answers_only))


def _convert_to_tree(model: Ensemble) -> Tree | None:
    if model.inner or not model.is_standalone:
        return None
    if model.rule_list is None:
        return model.tree
    expanded = expand_rule_list(model.rule_list, _MAX_ADDED_NODES)
    return expanded.tree if expanded else None


def _count_leaf_pairs(trees: list[Tree], predictions: tuple[Predictions, Predictions]) -> Counter[tuple[int, int]]:
    from treegen.analysis.diff.rows import count_leaf_pairs

    return count_leaf_pairs(trees[0], trees[1], *predictions)


def _compare_parts(old: Ensemble, new: Ensemble, *, answers_only: bool) -> list[ComponentDiff]:
    if not (old.is_standalone and new.is_standalone and bool(old.inner) == bool(new.inner)):
        return compare_ensembles(old, new, answers_only=answers_only).changes
    changes = compare_rule_lists(old, new, answers_only=answers_only)
    if set(old.schema.text_markers) != set(new.schema.text_markers):
        texts = [format_names(model.schema.text_markers) or "none" for model in (old, new)]
        changes.append(ComponentDiff("The words for a missing value", *texts))
    if old.inner and new.inner:
        inner = _compare_predictions(old.inner, new.inner, None, answers_only=False)
        parts = inner.changes or [ComponentDiff("Its rules", old.inner.fingerprint, new.inner.fingerprint)]
        if old.inner.event_score_index != new.inner.event_score_index:
            events = [
                format_value(m.schema.classes[m.schema.event or 0]) for m in (old.inner, new.inner) if m.schema.classes
            ]
            changes.append(ComponentDiff("The inner model's event", events[0], events[-1]))
        changes += [replace(part, part=f"In the inner model: {part.part}") for part in parts if inner]
    return changes
