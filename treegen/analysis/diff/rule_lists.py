"""The rules that were added, removed, changed or moved between two rule lists."""

from difflib import SequenceMatcher
from typing import NamedTuple

from treegen.analysis.diff.result import ComponentDiff
from treegen.model.captions import format_prediction
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_value
from treegen.model.formulas import describe_formula, format_conjuncts, iter_atoms
from treegen.model.schema import Label


class _ListedRule(NamedTuple):
    number: int
    condition: object  # Equal only for conditions that match the same rows.
    subjects: frozenset[str]
    outcome: tuple[Label, str | None, tuple[float, ...]]  # The prediction, the reason text and the probabilities.
    text: str


def compare_rule_lists(old: Ensemble, new: Ensemble, *, answers_only: bool) -> list[ComponentDiff]:
    """Pair the rules by content, since inserting a line renumbers those after it unless they have written numbers."""
    before, after = (_list_rules(model, answers_only=answers_only) for model in (old, new))
    keys = [[(rule.condition, rule.outcome) for rule in rules] for rules in (before, after)]
    blocks = SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_matching_blocks()
    in_order = {start + i: other + i for start, other, size in blocks for i in range(size)}
    removed = {index: rule for index, rule in enumerate(before) if index not in in_order}
    added = dict(enumerate(after))
    for index in in_order.values():
        del added[index]

    changes: dict[int, ComponentDiff] = {}
    pairings = [
        lambda rule: (rule.condition, rule.outcome),
        lambda rule: rule.condition,
        lambda rule: (rule.subjects, rule.outcome[:2]),
        lambda rule: (rule.subjects, rule.number),
        lambda rule: (rule.outcome[:2], rule.number),
    ]
    for get_key in pairings:
        candidates = {get_key(rule): index for index, rule in reversed(removed.items())}
        for index, rule in list(added.items()):
            if (old_index := candidates.pop(get_key(rule), None)) is None:
                continue
            previous = removed.pop(old_index)
            del added[index]
            if get_key is pairings[0]:
                part = f"Rule {rule.number}, moved from position {old_index + 1} to {index + 1}"
                changes[index] = ComponentDiff(part, previous.text, rule.text, "moved")
            else:
                changes[index] = ComponentDiff(f"Rule {rule.number}, changed", previous.text, rule.text)
    changes |= {index: ComponentDiff(f"Rule {rule.number}, added", None, rule.text) for index, rule in added.items()}
    deletions = [
        ComponentDiff(f"Rule {rule.number} of the old model, removed", rule.text, None) for rule in removed.values()
    ]
    return [changes[index] for index in sorted(changes)] + deletions


def _list_rules(model: Ensemble, *, answers_only: bool) -> list[_ListedRule]:
    tree = model.tree
    schema = model.schema
    rules = []
    for leaf in tree.traversal.leaves:
        formula = tree.compute_formula(leaf)
        number = tree.rule_numbers[leaf]
        reason = None if answers_only else model.settings.reason_texts.get(number)
        conditions = " and ".join(format_conjuncts(schema, formula))
        text = f"{f'if {conditions} then' if conditions else 'otherwise'} {format_prediction(tree, leaf)}"
        text += f" because {format_value(reason)}" if reason else ""
        probabilities: tuple[float, ...] = ()
        if tree.class_indices is not None and not (answers_only or model.inner or tree.value[leaf].max() == 1):
            probabilities = tuple(tree.value[leaf].tolist())
            text += f", with probability {probabilities[tree.class_indices[leaf]]:.6g}"
        subjects = frozenset(str(describe_formula(schema, atom)[0]) for atom in iter_atoms(formula))
        outcome = tree.predictions[leaf], reason, probabilities
        rules.append(_ListedRule(number, describe_formula(schema, formula), subjects, outcome, text))
    return rules
