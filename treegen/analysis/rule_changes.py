"""The per-rule changes that `refresh` made."""

from collections.abc import Iterator
from typing import NamedTuple

from treegen.analysis.tables import format_text_table
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_count, format_percent, format_rounded, format_signed_points, format_value
from treegen.model.schema import Label
from treegen.model.tree import Tree

_MAX_DISPLAYED_RULES = 60


class RuleChange(NamedTuple):
    rule: int
    rows_before: float | None
    rows: float | None
    before: list[float]  # Probabilities, the predicted number, or points.
    after: list[float]
    answer_before: Label | None = None
    answer: Label | None = None  # A tree's predicted class. Only a cutoff changes it.
    now_likeliest: Label | None = None  # Set if a class other than `answer` has become the most probable.


def compute_rule_changes(old: Ensemble, new: Ensemble) -> list[RuleChange]:
    """Return the change of each rule. For a policy these are its inner model's, as its own rules never change."""
    old = old.scorer
    new = new.scorer
    changes = []
    for old_tree, new_tree in zip(old.trees, new.trees, strict=True):
        old_rows = _compute_rule_support(old_tree)
        new_rows = _compute_rule_support(new_tree)
        for leaf in new_tree.rule_leaves:
            old_value = old_tree.value[leaf]
            new_value = new_tree.value[leaf]
            number = new_tree.rule_numbers[leaf]
            change = RuleChange(number, old_rows[leaf], new_rows[leaf], old_value.tolist(), new_value.tolist())
            if new_tree.class_indices is not None:
                change = change._replace(answer_before=old_tree.predictions[leaf], answer=new_tree.predictions[leaf])
                reference = max(new_value[old_value.argmax()], new_value[new_tree.class_indices[leaf]])
                if new.settings.cutoff is None and new_value.max() > reference:
                    change = change._replace(now_likeliest=new.schema.classes[new_value.argmax()])
            changes.append(change)
    return changes


def _compute_rule_support(tree: Tree) -> list[float | None]:
    return tree.sum_by_rule(tree.statistics.support).tolist() if tree.statistics else [None] * tree.n_nodes


def format_rule_changes(old: Ensemble, new: Ensemble) -> Iterator[str]:
    if old.inner and new.inner:
        yield from format_rule_changes(old.inner, new.inner)
        yield "These are the rules of the inner model. The policy's own rules are unchanged."
        return
    changes = compute_rule_changes(old, new)
    schema = new.schema
    if new.has_points:
        changes.insert(0, RuleChange(0, None, None, list(old.transform.base), list(new.transform.base)))
        heading = "points"
    elif schema.is_regression:
        heading = "value"
    else:
        heading = f"probability of {'answer' if schema.event is None else format_value(schema.classes[schema.event])}"
    rows = [_format_change_row(new, change) for change in changes[:_MAX_DISPLAYED_RULES]]
    yield from format_text_table(["rule", "rows", heading, ""], rows)
    if len(changes) > _MAX_DISPLAYED_RULES:
        yield f"There are {len(changes) - _MAX_DISPLAYED_RULES:,} more rules, which --json lists."

    if new.fingerprint == old.fingerprint:
        yield "No output changed."
    elif new.has_points and all(change.before == change.after for change in changes[1:]):
        yield "Only the starting points changed, so every total moves by the same amount."
    elif new.has_points:
        yield "The points were fitted again, so a row's total and answer may change. `treegen diff` says where."
    elif schema.is_regression:
        yield "The rules predict their new values."
    elif flipped := [str(change.rule) for change in changes if change.answer != change.answer_before]:
        yield f"Crossed the cut-off, and so has a new answer: {', '.join(f'rule {rule}' for rule in flipped)}."
    else:
        yield "Every rule keeps its answer."
    if outranked := [str(change.rule) for change in changes if change.now_likeliest is not None]:
        yield f"Rules where another class is now the likeliest: {', '.join(outranked)}. Edit the policy to change one."


def _format_change_row(model: Ensemble, change: RuleChange) -> list[str]:
    remark = ""
    if model.has_points:
        outputs = [
            ", ".join(format_signed_points(points) for points in values) for values in (change.before, change.after)
        ]
    elif change.answer is None:
        outputs = [format_rounded(values[0]) for values in (change.before, change.after)]
    else:
        class_index = model.schema.classes.index(change.answer) if model.schema.event is None else model.schema.event
        outputs = [format_percent(values[class_index]) for values in (change.before, change.after)]
        remark = f"answers {format_value(change.answer)}"
        if change.answer != change.answer_before:
            remark += f", no longer {format_value(change.answer_before)}"
        if change.now_likeliest is not None:
            remark += f", though {format_value(change.now_likeliest)} is now likelier"
    rows = [format_count(count) for count in (change.rows_before, change.rows) if count is not None]
    return [str(change.rule or "start"), " → ".join(rows), " → ".join(outputs), remark]
