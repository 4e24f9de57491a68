"""Validates a policy's settings against its rules, columns and classes, and determines which rules are locked."""

from dataclasses import replace

from treegen.errors import TreegenError, format_names
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_cutoff
from treegen.model.monotone import find_violated_constraints, has_order
from treegen.model.overrides import find_override_rules
from treegen.policy.ast import Policy, PolicyError, format_suggestion
from treegen.policy.column_resolver import match_column_name
from treegen.policy.outcome_resolver import resolve_class_index
from treegen.policy.refit_settings import compute_rule_checksums
from treegen.utils.logging import log_warning


def resolve_reasons(model: Ensemble, policy: Policy) -> dict[int, tuple[str, ...]]:
    """Return the listed reasons of each rule of a tree, without the columns that an edit removed from its path."""
    if not (policy.reasons and model.is_standalone) or model.inner:
        return {}
    tree = model.tree
    tested_columns: dict[int, set[str]] = {}
    for leaf in tree.traversal.leaves:
        names = tested_columns.setdefault(tree.rule_numbers[leaf], set())
        if model.rule_list:  # Any earlier rule can be a reason, as the splits above a leaf are.
            names.update(feature.name for feature in model.inputs)
        else:
            names.update(tree.traversal.get_parent_feature(node).name for node in tree.traversal.find_path(leaf))
    return {
        number: tuple(name for name in names if name in tested_columns[number])
        for number, names in policy.reasons.items()
        if number in tested_columns
    }


def resolve_feature_reasons(model: Ensemble, policy: Policy) -> dict[str, str]:
    names = [feature.name for feature in model.schema.features]
    texts = {}
    for raw_name, (line, text) in policy.feature_reasons.items():
        if not model.has_points:
            raise PolicyError(line, "'reason for' is for a scorecard. Here, end a rule with: because \"...\"")
        if (name := match_column_name(raw_name, names)) is None:
            raise PolicyError(line, f"There is no column {raw_name!r}. {format_suggestion(raw_name, names)}")
        texts[name] = text
    return texts


def apply_settings(model: Ensemble, policy: Policy) -> Ensemble:
    """Return `model`, which has the policy's rules and reasons, with all its other settings."""
    _reject_inapplicable_settings(model, policy)
    model = replace(model, settings=policy.settings).with_settings(
        reasons=model.settings.reasons,
        reason_texts=model.settings.reason_texts,
        has_written_predictions=_has_written_predictions(model, policy),
        locked_rules=_find_locked_rules(model, policy),
        monotone=_resolve_monotone(model, policy),
        feature_reasons=model.settings.feature_reasons,
    )
    average_rules = {rule.number for rule in policy.all_rules if rule.is_average} - set(model.settings.locked_rules)
    model = model.with_settings(average_rules=tuple(sorted(average_rules)))
    if policy.class_weights is not None:
        classes = model.schema.classes
        weights = [1.0] * len(classes)
        for weight, label in policy.class_weights:
            assert label is not None
            weights[resolve_class_index(classes, label, policy.setting_lines["class weights"])] = weight
        model = model.with_settings(class_weights=tuple(weights))
    if model.legacy_fingerprint is None and model.settings.monotone and (names := find_violated_constraints(model)):
        columns = format_names(names)
        log_warning(f"The rules are not monotone in {columns} as written. `refresh` constrains only unlocked rules.")
    return _apply_cutoff(model, policy)


def _has_written_predictions(model: Ensemble, policy: Policy) -> bool:
    """Return whether a person chose every rule's class, and has not handed that choice to a cutoff."""
    if policy.settings.cutoff is not None or not (model.is_standalone and model.schema.classes):
        return False
    has_estimates = any(declared.is_estimated for declared in policy.probabilities.values())
    return policy.settings.has_written_predictions or not (policy.fingerprint or has_estimates)


def _reject_inapplicable_settings(model: Ensemble, policy: Policy) -> None:
    has_classes = bool(model.schema.classes)
    requirements = {
        "class weights": (has_classes, "a model of classes"),
        "smoothing": (has_classes and model.is_standalone, "first-match rules of classes"),
        "fractional rows": (has_classes and model.is_standalone, "a tree of classes"),
        "clip outliers": (not has_classes, "a model that predicts a number"),
        "never predict below": (model.has_points and model.schema.is_regression, "a scorecard of numbers"),
        "criterion": (model.schema.is_regression, "a model of numbers"),
        "exposure": (model.schema.is_regression, "a model of numbers"),
        "point step": (model.has_points, "a scorecard"),
        "duplicates per row": (model.has_points, "a scorecard"),
        "weights are": (bool(policy.setting_lines.keys() & {"weight", "exposure"}), "a policy with a 'weight' line"),
    }
    for setting, (is_applicable, requirement) in requirements.items():
        if setting in policy.setting_lines and not is_applicable:
            raise PolicyError(policy.setting_lines[setting], f"'{setting}' applies only to {requirement}.")


def _find_locked_rules(model: Ensemble, policy: Policy) -> tuple[int, ...]:
    """Return the numbers of the rules that are marked locked, or were added or changed since the policy was emitted."""
    locked = {rule.number for rule in policy.all_rules if rule.is_locked}
    locked |= {number for number, declared in policy.probabilities.items() if not declared.is_estimated}
    if policy.rule_checksums is not None:
        checksums = compute_rule_checksums(model)
        locked |= {number for number, checksum in checksums.items() if policy.rule_checksums.get(number) != checksum}
        return tuple(sorted(locked))

    rules = [rule for rule in policy.all_rules if not rule.is_block_header]
    if any(declared.is_estimated for declared in policy.probabilities.values()):
        locked |= {rule.number for rule in rules if rule.number not in policy.probabilities}
    if policy.fingerprint:
        locked |= {rule.number for rule in rules if not rule.is_numbered}
    if model.has_points:
        locked.update(find_override_rules(model))
    return tuple(sorted(locked))


def _resolve_monotone(model: Ensemble, policy: Policy) -> dict[str, str]:
    features = {feature.name: feature for feature in model.schema.features}
    monotone: dict[str, str] = {}
    for raw_name, (line, direction) in policy.monotone.items():
        name = match_column_name(raw_name, features)
        if name is None:
            raise PolicyError(line, f"There is no column {raw_name!r}. {format_suggestion(raw_name, list(features))}")
        if features[name] in model.inputs and not has_order(features[name]):
            raise PolicyError(line, f"The categories of {name!r} have no order, so it cannot be monotone.")
        if model.schema.classes and model.schema.event is None:
            raise PolicyError(line, "'monotone' needs a line 'event: CLASS'.")
        monotone[name] = direction
    return monotone


def _apply_cutoff(model: Ensemble, policy: Policy) -> Ensemble:
    """Apply the 'cutoff' line, which must agree with the written outcomes because those never change."""
    cutoff = model.settings.cutoff
    if cutoff is None:
        return model
    line = policy.setting_lines["cutoff"]
    try:
        thresholded = with_cutoff(model, cutoff)
    except TreegenError as error:
        raise PolicyError(line, str(error)) from None
    if thresholded.prediction_hash == model.prediction_hash or (model.has_points and policy.score_cutoff is None):
        return thresholded
    if model.has_points:
        if model.legacy_fingerprint is None:
            log_warning(f"The 'answer' line sets another threshold than 'cutoff: {cutoff:g}', and takes precedence.")
        return model.with_settings(cutoff=None)
    tree = model.tree
    changed_leaves = [leaf for leaf in tree.rule_leaves if tree.predictions[leaf] != thresholded.tree.predictions[leaf]]
    if changed_leaves:
        conflicting_rules = format_names(tree.rule_numbers[leaf] for leaf in changed_leaves)
        raise PolicyError(
            line,
            f"With cutoff={cutoff:g}, the estimates of rules {conflicting_rules} contradict their predictions. "
            "Mark those rules [locked], or restore this line and change the cutoff with `treegen cutoff`.",
        )
    return model
