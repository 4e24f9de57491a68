"""Prints a model as a policy. Each threshold, prediction and amount appears once, so one edit changes one line."""

import json
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from treegen.errors import OptionError, UnsupportedModelError
from treegen.model import conditions
from treegen.model.conditions import (
    CategorySet,
    Condition,
    Interval,
    Region,
    get_feature_domain,
    intersect_conditions,
    is_empty,
)
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_bound
from treegen.model.formulas import (
    ALWAYS,
    NEVER,
    SCORE_INDEX,
    AtomicFormula,
    Formula,
    combine_formulas,
    find_punctured_range,
    get_written_condition,
    map_atoms,
)
from treegen.model.reasons import compute_leaf_reasons, has_reasons
from treegen.model.rule_list import RuleList
from treegen.model.schema import ColumnFormat, Feature, Schema
from treegen.model.tree import Tree
from treegen.model.values import format_number
from treegen.policy.column_resolver import INDICATOR_SPANS
from treegen.policy.compiler import compile_policy, compute_policy_checksum
from treegen.policy.lexer import format_label, quote_if_needed, quote_text
from treegen.policy.loader import wrap_policy_errors
from treegen.policy.outcome_resolver import DEFAULT_SCALE
from treegen.policy.parser import parse_policy
from treegen.policy.refit_settings import compute_rule_checksums, format_constraints, format_refit_settings
from treegen.policy.settings_parser import FEATURE_MODIFIERS, FORMAT_MODIFIERS, KIND_BY_KEYWORD
from treegen.serialization import model_file
from treegen.utils.gc import pause_gc
from treegen.utils.logging import collect_warnings

_INDENT = "    "
_NUMERIC_PHRASES = {"at_most": "at most", "above": "above", "before": "below", "from": "at least"}
_TEMPORAL_PHRASES = {"before": "before", "from": "on or after"}
_KEYWORD_BY_KIND = {kind: keyword for keyword, kind in KIND_BY_KEYWORD.items()}

_TREE_HEADER_COMMENT = """\
# A treegen policy. Edit it, then run: treegen compile THIS_FILE -o model.json
# The first rule that fits a row gives its answer. An indented rule applies only within the line that it is under.
# A missing value fails a test, unless the test says "or missing". A new rule needs no number."""
_SCORECARD_HEADER_COMMENT = """\
# A treegen policy. Edit it, then run: treegen compile THIS_FILE -o model.json
# Every rule that fits a row adds its points to the row's total.
# A missing value fails a test, unless the test says "or missing". A new rule needs no number."""


@pause_gc()
def emit_policy(model: Ensemble, **options: object) -> str:
    """Return `model` as a policy, and reject the `options` of `emit`, none of which applies."""
    if option_names := [name for name, value in options.items() if value]:
        raise OptionError(f"--{option_names[0].replace('_', '-')} is for code, not for a policy.")
    return format_policy(model)


def format_policy(model: Ensemble) -> str:
    if model.kind == "ensemble":
        raise UnsupportedModelError("A policy holds a tree, rules or a scorecard, but this model is an ensemble.")
    if model.rule_list:
        rule_lines = _format_ordered_rules(model, model.rule_list)
    else:
        rule_lines = _format_tree_rules(model) if model.is_tree else _format_scorecard_rules(model)
    sections = [
        [_TREE_HEADER_COMMENT if model.is_standalone else _SCORECARD_HEADER_COMMENT],
        [*_format_target_lines(model.schema), *format_constraints(model)],
        list(rule_lines),
    ]
    if model.inner:
        sections += [["use model:", _format_inner_model(model.inner)], list(_format_table_lines(model))]
    else:
        sections.append(["# What follows seldom needs editing.", *_format_declarations(model)])
        if model.is_standalone and model.schema.classes:
            sections.append(list(_format_estimates(model.tree)))
        if model.is_standalone and model.input_indices and has_reasons(model):
            sections.append(list(_format_reasons(model)))
    text = "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n\n"
    if not model.inner:
        checksums = " ".join(f"{number}-{checksum}" for number, checksum in compute_rule_checksums(model).items())
        text += f"rule checksums: {checksums or 'none'}\n"
    text += f"written from model {model.fingerprint}"
    with wrap_policy_errors("This model cannot be written as a policy"), collect_warnings(propagate=False):
        compiled = compile_policy(parse_policy(text))
    return f"{text} {compute_policy_checksum(compiled, model.fingerprint, edited=model.metadata.edited)}\n"


def _format_inner_model(inner: Ensemble) -> str:
    """Return the indented policy of `inner` or, for an ensemble, its model file in ASCII, which no editor alters."""
    if inner.kind == "ensemble":
        content = model_file.dumps(inner).decode()
        text = re.sub("[^\\x00-\\x7f]", lambda match: json.dumps(match[0])[1:-1], content)
    else:
        text = format_policy(inner).split("\n", 1)[1]
    return textwrap.indent(text.rstrip("\n"), _INDENT)


def _format_list(texts: Iterable[str]) -> str:
    return ", ".join(map(quote_if_needed, texts))


def _format_target_lines(schema: Schema) -> Iterator[str]:
    yield "; ".join([f"predict {quote_if_needed(schema.target)}", *_list_format_modifiers(schema.target_format)])
    yield f"answers: {', '.join(map(format_label, schema.classes)) or 'any number'}"
    if schema.event is not None:
        yield f"event: {format_label(schema.classes[schema.event])}"


def _format_rule_suffix(model: Ensemble, number: int) -> str:
    text = model.settings.reason_texts.get(number)
    reason = f" because {quote_text(text)}" if text else ""
    marks = {" [locked]": model.settings.locked_rules, " [average]": model.settings.average_rules}
    return f"{reason}  [rule {number}]" + next((mark for mark, numbers in marks.items() if number in numbers), "")


def _format_outcome(model: Ensemble, leaf: int) -> str:
    tree = model.tree
    text = format_label(tree.predictions[leaf]) if tree.schema.classes else format_number(tree.value[leaf, 0])
    return text + _format_rule_suffix(model, tree.rule_numbers[leaf])


def _format_ordered_rules(model: Ensemble, rules: RuleList) -> Iterator[str]:
    traversal = rules.traversal
    for node, depth in traversal.iter_preorder():
        if not node:
            continue
        indent = _INDENT * (depth - 1)
        is_group = bool(traversal.children[node])
        if rules.formulas[node] == ALWAYS:
            keyword = "always" if node == traversal.children[traversal.parent[node]][0] else "otherwise"
            yield f"{indent}{keyword}:" if is_group else f"{indent}{keyword} {_format_outcome(model, node)}"
        else:
            condition = _format_formula(model.schema, rules.formulas[node])
            yield f"{indent}if {condition}" + (":" if is_group else f" then {_format_outcome(model, node)}")


def _format_formula(schema: Schema, formula: Formula, is_in_conjunction: bool | None = None) -> str:
    if isinstance(formula, AtomicFormula):
        feature, condition = get_written_condition(schema, formula)
        name = feature.name if formula.feature_index == SCORE_INDEX else None
        text = _format_predicate(feature, condition, name)
        is_range = isinstance(condition, Interval) and math.isfinite(condition.low) and math.isfinite(condition.high)
        return f"({text})" if is_range and is_in_conjunction is False and not condition.is_point else text  # type: ignore[union-attr]
    punctured = find_punctured_range(formula)
    if punctured and not punctured.others and punctured.atom.feature_index != SCORE_INDEX:
        feature, interval = get_written_condition(schema, punctured.atom)
        if not (feature.time_scale or feature.is_indicator):
            phrase = "is not" if len(punctured.excluded) == 1 else "is none of"
            values = ", ".join(map(format_number, punctured.excluded))
            text = f"{quote_if_needed(feature.name)} {phrase} {values}{' (or missing)' if interval.missing else ''}"
            text = text if interval.has_all_values else f"{_format_predicate(feature, interval)} and {text}"
            return f"({text})" if is_in_conjunction is False else text
    texts = [_format_formula(schema, operand, formula.is_conjunction) for operand in formula.operands]
    text = (" and " if formula.is_conjunction else " or ").join(texts)
    return text if is_in_conjunction is None else f"({text})"


def _format_tree_rules(model: Ensemble) -> Iterator[str]:
    """Yield the rule lines. The last branch of a split continues at the same indent, which limits nesting."""
    tree = model.tree
    traversal = tree.traversal
    features = tree.schema.features
    # Each entry is (node, region, indent depth, predicate text or None, feature index of the preceding sibling lines).
    stack: list[tuple[int, Region, int, str | None, int | None]] = [(0, {}, 0, None, None)]
    while stack:
        node, region, depth, predicate, previous_feature = stack.pop()
        node, branches = _find_next_split(tree, node, region)
        indent = _INDENT * depth
        index = traversal.feature[node]
        if not branches:
            keyword = "always" if previous_feature is None else "otherwise"
            prefix = f"if {predicate} then" if predicate else keyword
            yield f"{indent}{prefix} {_format_outcome(model, node)}"
            continue
        # Without a block, consecutive splits on one categorical feature would be parsed as one split.
        if predicate or (previous_feature == index and features[index].is_categorical):
            yield f"{indent}if {predicate}:" if predicate else f"{indent}otherwise:"
            depth += 1
        last, last_region = branches.pop()
        stack.append((last, last_region, depth, None, index))
        for child, child_region in reversed(branches):
            child_predicate = _format_predicate(features[index], traversal.condition[child])
            stack.append((child, child_region, depth, child_predicate, index))


def _find_next_split(tree: Tree, node: int, region: Region) -> tuple[int, list[tuple[int, Region]]]:
    """Descend from `node` to a leaf or to a split of `region`. Return that node and its reachable branches."""
    traversal = tree.traversal
    while traversal.children[node]:
        index = traversal.feature[node]
        domain = region.get(index, get_feature_domain(tree.schema.features[index]))
        children = traversal.children[node]
        child_domains = [(child, intersect_conditions(domain, traversal.condition[child])) for child in children]
        branches = [(child, region | {index: subset}) for child, subset in child_domains if not is_empty(subset)]
        if len(branches) > 1:
            return node, branches
        node = branches[0][0]
    return node, []


def _format_predicate(feature: Feature, condition: Condition, name: str | None = None) -> str:
    name = name or quote_if_needed(feature.name)
    or_missing = " (or missing)" if condition.missing else ""
    if feature.kind == "boolean":
        condition = intersect_conditions(condition, get_feature_domain(feature))
    if not condition.has_values:
        return f"{name} is missing"
    if condition.has_all_values:
        return f"{name} is not missing{or_missing}"
    if isinstance(condition, CategorySet):
        labels = [format_label(feature.get_category(code)) for code in sorted(condition.codes)]
        if len(labels) == 1:
            return f"{name} {'is not' if condition.negated else 'is'} {labels[0]}{or_missing}"
        return f"{name} is {'none' if condition.negated else 'one'} of {', '.join(labels)}{or_missing}"
    if feature.is_indicator and condition[:2] in INDICATOR_SPANS:
        return f"{name} is {INDICATOR_SPANS.index(condition[:2])}{or_missing}"
    if condition.is_point and not feature.is_indicator:
        return f"{name} is {format_bound(feature, condition.high)}{or_missing}"
    phrases = _TEMPORAL_PHRASES if feature.time_scale else _NUMERIC_PHRASES
    return " and ".join(
        f"{name} is {phrases[operator]} {format_bound(feature, value)}{or_missing}"
        for operator, value in conditions.compute_bounds(feature, condition)
    )


def _format_scorecard_rules(model: Ensemble) -> Iterator[str]:
    transform = model.transform
    schema = model.schema
    if (transform.link in ("logistic", "softmax")) != bool(schema.classes):
        raise UnsupportedModelError(f"A policy cannot hold a scorecard with the link {transform.link!r}.")
    if transform.calibration or transform.minus_one:
        feature = "a calibration" if transform.calibration else "a target that went through log1p"
        raise UnsupportedModelError(f"A policy's text cannot hold {feature}. Refer to the model with `use model`.")
    yield f"start with {_format_points(schema, list(transform.base))}"
    for tree in model.trees:
        formula = map_atoms(
            schema, tree.rule.formula, lambda atom: combine_formulas(schema, [atom], is_conjunction=True)
        )
        if formula == NEVER:
            continue
        points = tree.rule.value.tolist()
        if len(points) == 1 and points[0] < 0:
            action = f"subtract {_format_points(schema, [-points[0]])}"
        else:
            action = f"add {_format_points(schema, points)}"
        conditions = tree.rule.written_formula
        prefix = "always" if conditions == ALWAYS else f"if {_format_formula(schema, conditions)} then"
        if tree.slope:
            slope = tree.slope.format(quote_if_needed(tree.slope.feature_name))
            prefix = f"{slope}," if conditions == ALWAYS else f"{prefix} {slope},"
        yield f"{prefix} {action}{_format_rule_suffix(model, tree.rule.number)}"
    if cutoff := transform.cutoff:
        comparison = f"{'at least' if cutoff.inclusive else 'above'} {format_number(cutoff.score)}"
        yield f"answer {format_label(schema.classes[cutoff.positive])} if the total is {comparison}"
    if scale := model.settings.bank_scale:
        score, odds, pdo = map(format_number, (scale.base_score, scale.base_odds, scale.pdo))
        yield f"scale: {score} points at odds of {odds} to 1, {pdo} points to double the odds"
    elif transform.link == "exp":
        yield f"scale: {format_number(round(transform.scale * math.log(2), 9))} points to double the prediction"
    elif transform.scale != (DEFAULT_SCALE if schema.classes else 1):
        meaning = "the log of the odds" if schema.classes else "the answer"
        yield f"scale: {format_number(transform.scale)}  # The total is divided by this to give {meaning}."
    if transform.non_negative:
        yield "never predict below 0"
    for name, text in model.settings.feature_reasons.items():
        yield f"reason for {quote_if_needed(name)}: {quote_text(text)}"


def _format_points(schema: Schema, points: list[float]) -> str:
    if len(points) == 1:
        return f"{format_number(points[0])} {'point' if abs(points[0]) == 1 else 'points'}"
    pairs = zip(schema.classes, points, strict=True)
    return ", ".join(f"{format_number(amount)} for {format_label(label)}" for label, amount in pairs)


def _format_declarations(model: Ensemble) -> Iterator[str]:
    schema = model.schema
    if model.rule_list:
        yield "kind: rule list"
    for index, feature in enumerate(schema.features):
        declaration = f"{quote_if_needed(feature.name)}: {_KEYWORD_BY_KIND[feature.kind]}"
        is_blank = feature.column_format == ColumnFormat(percent=None) and not feature.categories
        if is_blank and index not in model.input_indices:
            yield f"spare column {declaration}"
            continue
        if feature.categories and feature.kind != "boolean":
            categories = map(feature.get_category, range(len(feature.categories)))
            declaration += " of " + ", ".join(map(format_label, categories))
        modifiers = _list_format_modifiers(feature.column_format) + _find_matching_modifiers(feature, FEATURE_MODIFIERS)
        if feature.special_values:
            modifiers.append(f"special {', '.join(map(format_number, feature.special_values))}")
        yield "; ".join([f"column {declaration}", *modifiers])
        if aliases := feature.aliases:
            pairs = (f"{quote_if_needed(alias)} means {quote_if_needed(name)}" for alias, name in aliases.items())
            yield f"spellings in {quote_if_needed(feature.name)}: {', '.join(pairs)}"
    if schema.markers:
        yield f"missing values: {_format_list(schema.markers)}"
    if schema.text_markers:
        yield f"missing categories: {_format_list(schema.text_markers)}"
    yield from format_refit_settings(model)
    yield from _format_table_lines(model)


def _format_table_lines(model: Ensemble) -> Iterator[str]:
    schema = model.schema
    metadata = model.metadata
    yield f"table: {quote_if_needed(metadata.table)}"
    yield f"table columns: {_format_list(metadata.columns or [*(f.name for f in schema.features), schema.target])}"


def _list_format_modifiers(column_format: ColumnFormat) -> list[str]:
    unit = [] if column_format.unit is None else [f"unit {quote_if_needed(column_format.unit)}"]
    return _find_matching_modifiers(column_format, FORMAT_MODIFIERS) + unit


def _find_matching_modifiers(record: object, phrases: Mapping[str, tuple[str, object]]) -> list[str]:
    return [phrase for phrase, (field, value) in phrases.items() if getattr(record, field) == value]


def _format_estimates(tree: Tree) -> Iterator[str]:
    for leaf in tree.rule_leaves:
        pairs = zip(tree.value[leaf].tolist(), tree.schema.classes, strict=True)
        is_binary = tree.value.shape[1] == 2
        terms = [f"{format_number(value)} for {format_label(label)}" for value, label in pairs if value or is_binary]
        yield f"estimates for rule {tree.rule_numbers[leaf]}: {', '.join(terms)}"


def _format_reasons(model: Ensemble) -> Iterator[str]:
    """Yield each rule's reasons, which depend on training row counts that a policy does not store."""
    reasons = compute_leaf_reasons(model, len(model.input_indices))
    for leaf in model.tree.rule_leaves:
        number = model.tree.rule_numbers[leaf]
        texts = model.settings.reason_texts
        if number not in texts and (reasons[leaf] or not (texts and model.rule_list)):
            yield f"reasons for rule {number}: {_format_list(reasons[leaf]) or '(none)'}"
