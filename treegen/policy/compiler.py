"""Compiles a policy to a model. Compiling validates all of the policy and executes no code."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from treegen.errors import build_not_found_error
from treegen.model.ensemble import Ensemble
from treegen.model.event import has_conventional_event, with_event
from treegen.model.metadata import ModelMetadata
from treegen.model.schema import Schema
from treegen.model.tree import InitialTree
from treegen.policy.ast import ALWAYS_TRUE, Policy, PolicyError, PolicyRule
from treegen.policy.column_resolver import ColumnResolver, match_column_name
from treegen.policy.inner_model import adopt_features, reject_model_settings, warn_about_unreachable_scores
from treegen.policy.loader import load_inner_model, load_policy, wrap_policy_errors
from treegen.policy.outcome_resolver import resolve_class_index, resolve_classes
from treegen.policy.rule_compiler import RuleCompiler, compile_scorecard
from treegen.policy.settings_resolver import apply_settings, resolve_feature_reasons, resolve_reasons
from treegen.utils.logging import log_warning
from treegen.utils.paths import StrPath

# Saved policies hold a hash of this text, so it must not change when a Python name does.
_CHECKSUM_FORMAT = "Notation(decimal={!a}, percent={!a}, unit={!a}, date_order={!a})"


def load_warm_start(path: StrPath, schema: Schema, *, as_rule_list: bool = False) -> InitialTree | Ensemble:
    """Load the policy at `path` over the training `schema`: a scorecard, or a tree that training can extend.

    Categories that only the policy lists are appended.
    """
    policy = load_policy(path)
    with wrap_policy_errors(path):
        if line := policy.setting_lines.get("use model"):
            raise PolicyError(line, "--start takes no 'use model'. Train first, and then compile this policy.")
        if policy.is_scorecard:
            return compile_policy(policy, schema)
        if policy.target is not None and match_column_name(policy.target, [schema.target]) is None:
            error = build_not_found_error("target", policy.target, [schema.target])
            raise PolicyError(policy.setting_lines["predict"], str(error))
        resolver = ColumnResolver(policy, schema.features, (), keep_known=True)
        last_rules = policy.top_level_rules[-1:]
        if as_rule_list and not any(rule.is_otherwise for rule in last_rules):
            line = last_rules[0].line if last_rules else 1
            policy.top_level_rules.append(PolicyRule(line, ALWAYS_TRUE, is_otherwise=True))
        next_number = _assign_rule_numbers(policy)
        compiler = RuleCompiler(policy, replace(schema, features=resolver.features), resolver)
        compile_start = compiler.compile_initial_list if as_rule_list else compiler.compile_initial_tree
        return compile_start(next_number)


def compile_policy(
    policy: Policy, data_schema: Schema | None = None, table_columns: Sequence[str] = (), inner: Ensemble | None = None
) -> Ensemble:
    """Compile `policy`. `data_schema` gives the features of a table and, if it has the target, the classes.

    `inner` is the model of the line 'use model', if the caller has already loaded it.
    """
    if not policy.all_rules and policy.base_points is None:
        raise PolicyError(max(policy.setting_lines.values(), default=1), "The policy has no rules.")
    if policy.target is None:
        raise PolicyError(1, "The policy does not name its target. Add a line such as: predict default")
    inner = inner or load_inner_model(policy, compile_policy)
    if inner:
        reject_model_settings(policy)
    resolver = ColumnResolver(policy, data_schema.features if data_schema else (), table_columns, inner=inner)
    if inner or not policy.fingerprint:
        resolver.warn_about_special_values()
    schema = _build_schema(policy, policy.target, resolver, data_schema)
    if inner:
        inner = adopt_features(inner, schema)
        schema = replace(inner.schema, target=schema.target, classes=schema.classes, event=None)
    _assign_rule_numbers(policy)
    if policy.is_scorecard:
        model = compile_scorecard(policy, schema, resolver)
    else:
        model = Ensemble.from_tree(RuleCompiler(policy, schema, resolver, inner).compile_rules())

    names = policy.table_columns or tuple(table_columns)
    table = policy.table or "data"
    if inner:
        model = replace(model, kind="policy", inner=inner)
        names = tuple(dict.fromkeys([*names, *inner.metadata.columns]))
        table = policy.table or inner.metadata.table
        warn_about_unreachable_scores(model)
    metadata = ModelMetadata(table=table, columns=names, method="compiled from a policy", edited=True)
    texts = {rule.number: rule.reason_text for rule in policy.all_rules if rule.reason_text}
    model = replace(model, metadata=metadata).with_settings(reasons=resolve_reasons(model, policy), reason_texts=texts)
    model = _restore_fingerprint(model.with_settings(feature_reasons=resolve_feature_reasons(model, policy)), policy)
    return model if inner else apply_settings(_set_default_event(model), policy)


def _restore_fingerprint(model: Ensemble, policy: Policy) -> Ensemble:
    if not is_unmodified(policy, model):
        return model
    edited = policy.checksum == compute_policy_checksum(model, policy.fingerprint, edited=True)
    return replace(model, legacy_fingerprint=policy.fingerprint).with_metadata(edited=edited)


def _set_default_event(model: Ensemble) -> Ensemble:
    """Return `model` with an event if it has two classes. Without data or an 'event' line, that is the second."""
    classes = model.schema.classes
    if len(classes) != 2 or model.schema.event is not None:
        return model
    if not (has_conventional_event(classes) or model.settings.reason_texts):
        log_warning(f"The event for reasons and cutoffs is {classes[1]!r}. The line 'event: ...' changes that.")
    return with_event(model, 1)


def compute_policy_checksum(model: Ensemble, fingerprint: str, *, edited: bool) -> str:
    """Hash `fingerprint` with the outputs of `model`, which stay the same when compiling restructures the tree."""
    schema = model.schema
    formats = [_CHECKSUM_FORMAT.format(*feature.column_format.to_tuple()) for feature in model.inputs]
    parts = [ascii(part) for part in (fingerprint, edited, model.prediction_hash, schema.target, schema.event)]
    parts.append(f"[{', '.join(formats)}]")
    if model.settings.reasons:
        parts.append(ascii(sorted(model.settings.reasons.items())))
    if model.settings.reason_texts:
        parts.append(ascii(sorted(model.settings.reason_texts.items())))
    if model.settings.feature_reasons:
        parts.append(ascii(sorted(model.settings.feature_reasons.items())))
    if model.inner:
        parts.append(model.inner.fingerprint)
    return hashlib.sha256(f"({', '.join(parts)})".encode()).hexdigest()[:12]


def is_unmodified(policy: Policy, model: Ensemble) -> bool:
    """Return whether `policy`, compiled to `model`, is unchanged since it was emitted."""
    checksums = [compute_policy_checksum(model, policy.fingerprint, edited=edited) for edited in (False, True)]
    return policy.checksum in checksums and re.fullmatch("[0-9a-f]+", policy.fingerprint) is not None


def _build_schema(policy: Policy, target: str, resolver: ColumnResolver, data_schema: Schema | None) -> Schema:
    features = resolver.features
    categories = {name for feature in features if feature.kind == "category" for name in feature.category_codes}
    if clashes := categories.intersection(policy.text_markers):
        raise PolicyError(policy.setting_lines["missing categories"], f"{min(clashes)!r} is also a category.")
    classes = resolve_classes(policy, data_schema)
    schema = Schema(features, target, classes, policy.text_markers, policy.missing_markers, policy.target_format)
    if data_schema is not None:
        markers = tuple(dict.fromkeys([*policy.missing_markers, *data_schema.markers]))
        candidates = dict.fromkeys([*policy.text_markers, *data_schema.text_markers])
        text_markers = tuple(marker for marker in candidates if marker not in categories)
        schema = replace(schema, markers=markers, text_markers=text_markers)
        if (data_schema.target, data_schema.classes) == (target, classes):
            schema = replace(schema, event=data_schema.event, target_format=data_schema.target_format)
    if policy.event is not None:
        return replace(schema, event=resolve_class_index(classes, policy.event, policy.setting_lines["event"]))
    if policy.score_cutoff and len(classes) == 2 and not policy.fingerprint:
        event = resolve_class_index(classes, policy.score_cutoff.label, policy.setting_lines["answer"])
        return replace(schema, event=event)
    return schema


def _assign_rule_numbers(policy: Policy) -> int:
    """Number the unnumbered rules and return the next free number. The number of a deleted rule is not reused."""
    rule_by_number: dict[int, PolicyRule] = {}
    for rule in policy.all_rules:
        # A tree's rule is written once for each path to it, with the same prediction.
        first = rule_by_number.get(rule.number)
        if first and (
            rule.prediction is None or (rule.prediction, rule.reason_text) != (first.prediction, first.reason_text)
        ):
            raise PolicyError(rule.line, f"Rule {rule.number} is also on line {first.line}. Give a new rule no number.")
        if rule.number:
            rule_by_number.setdefault(rule.number, rule)
    for number, declared in policy.probabilities.items():
        if not declared.is_estimated and number not in rule_by_number:
            raise PolicyError(declared.line, f"No rule ends with [rule {number}].")
    next_number = max([0, *rule_by_number, *policy.probabilities]) + 1
    for rule in policy.all_rules:
        if not (rule.number or rule.is_block_header):
            rule.number = next_number
            next_number += 1
    return next_number
