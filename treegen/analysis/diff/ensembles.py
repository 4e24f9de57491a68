"""Component-wise comparison of two models, at least one of which is a scorecard or an ensemble.

Rules overlap in too many ways to enumerate the regions. Equal components imply equal outputs.
"""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from treegen.analysis.diff.result import ComponentDiff, ModelDiff
from treegen.analysis.text import describe_scoring
from treegen.model.captions import describe_model, format_points
from treegen.model.conditions import CategorySet
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_value
from treegen.model.formulas import CompoundFormula, describe_formula, list_conjuncts
from treegen.model.tree import Tree


class _ModelComponent(NamedTuple):
    comparison_key: Any  # Equal only if the components have the same effect on every row.
    text: str


def compare_ensembles(old: Ensemble, new: Ensemble, *, answers_only: bool) -> ModelDiff:
    if old.kind != new.kind:
        changes = [ComponentDiff("The kind of model", describe_model(old), describe_model(new))]
    else:
        changes = _compare_components(_extract_components(old), _extract_components(new), ignore_order=old.has_points)
    return ModelDiff([], changes, answers_only=answers_only and bool(changes))


def _compare_components(
    old: dict[str, _ModelComponent], new: dict[str, _ModelComponent], *, ignore_order: bool
) -> list[ComponentDiff]:
    equal = {name for name in old if name in new and old[name].comparison_key == new[name].comparison_key}
    names = [name for name in old | new if name not in equal]
    if ignore_order:  # Integer addition is exact in any order, so a renumbered rule is not a change.
        shared = Counter(old[name].comparison_key for name in names if name in old)
        shared &= Counter(new[name].comparison_key for name in names if name in new)
        old, new = (_drop_shared(side, names, shared.copy()) for side in (old, new))
    return [
        ComponentDiff(name, old[name].text if name in old else None, new[name].text if name in new else None)
        for name in names
        if name in old or name in new
    ]


def _drop_shared(
    components: dict[str, _ModelComponent], names: list[str], shared: Counter[Any]
) -> dict[str, _ModelComponent]:
    remaining = {}
    for name in names:
        if name in components and shared[components[name].comparison_key]:
            shared[components[name].comparison_key] -= 1
        elif name in components:
            remaining[name] = components[name]
    return remaining


def _extract_components(model: Ensemble) -> dict[str, _ModelComponent]:
    transform = model.transform
    classes = model.schema.classes
    components = {
        "The start": _ModelComponent(("base", transform.base), ", ".join(map(format_value, transform.base))),
        "The meaning of the score": _ModelComponent((replace(transform, base=()), classes), describe_scoring(model)),
    }
    for name, text in model.settings.feature_reasons.items():
        components[f"The reason for {format_value(name)}"] = _ModelComponent((name, text), text)
    for number, tree in enumerate(model.trees, 1):
        if model.has_points:
            components[f"Rule {tree.rule.number}"] = _build_rule_component(model, tree)
        else:
            unscaled = replace(transform, base=(), scale=1, cutoff=None)
            digest = replace(model, trees=(tree,), transform=unscaled).prediction_hash
            components[f"Tree {number}"] = _ModelComponent(digest, f"{tree.n_leaves:,} leaves, fingerprint {digest}")
    return components


def _build_rule_component(model: Ensemble, tree: Tree) -> _ModelComponent:
    keys = set[Any]()
    texts = tree.rule.format_conditions()
    for conjunct in list_conjuncts(tree.rule.formula):
        if isinstance(conjunct, CompoundFormula):
            keys.add((describe_formula(model.schema, conjunct), model.schema.text_markers))
            continue
        feature = model.schema.features[conjunct.feature_index]
        condition = conjunct.condition
        if isinstance(condition, CategorySet):
            # Missing markers matter only if the condition treats missing and unseen values differently.
            markers = model.schema.get_missing_markers(feature) if condition.negated != condition.missing else ()
            aliases = frozenset(feature.list_aliases(condition.codes))
            keys.add((feature.name, feature.value_type, aliases, *condition[1:], markers))
        else:
            keys.add((feature.name, feature.value_type, condition))
    text = f"{format_points(tree, tree.rule.leaves[0])} {'' if tree.slope else 'if '}{' and '.join(texts) or 'always'}"
    keys.add(tree.slope)
    if reason := model.settings.reason_texts.get(tree.rule.number):
        keys.add(reason)
        text += f" because {format_value(reason)}"
    return _ModelComponent((frozenset(keys), tuple(tree.rule.value.tolist())), text)
