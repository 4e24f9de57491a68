"""Resolves a policy's classes, its output transform and the outcome of each rule."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen import limits
from treegen.model.formatting import format_value
from treegen.model.output_transform import OutputTransform, ScoreCutoff, build_bank_transform
from treegen.model.schema import Label, Schema
from treegen.model.structure import Array
from treegen.policy.ast import ClassAmount, Policy, PolicyError, PolicyLiteral, RuleProbabilities, format_suggestion
from treegen.policy.column_resolver import normalize_typography
from treegen.policy.lexer import parse_boolean, parse_number
from treegen.utils.names import find_unique_match

DEFAULT_SCALE = 20 / math.log(2)  # Twenty more points double the odds.
_SUM_TOLERANCE = 1e-6  # Probabilities computed in float32 sum to 1 only within this.


class RuleOutcome(NamedTuple):
    value: Array  # float64 (n_outputs,): probabilities, a predicted number, or points.
    class_index: int = 0


def resolve_classes(policy: Policy, data_schema: Schema | None) -> tuple[Label, ...]:
    """Return the classes that `policy` lists, or else those of `data_schema`, or else those that its rules name."""
    if policy.is_regression:
        return ()
    if policy.classes is not None:
        classes = _parse_labels(policy.classes)
        if len(set(classes)) < len(classes) or len(classes) > limits.MAX_CLASSES:
            line = policy.setting_lines["answers"]
            raise PolicyError(line, f"'answers:' must list each class once, and at most {limits.MAX_CLASSES:,}.")
        return classes
    if data_schema is not None and data_schema.target == policy.target:
        return data_schema.classes
    amounts = [*(policy.base_points or []), *(amount for rule in policy.all_rules for amount in rule.points or [])]
    literals = [amount.label for amount in amounts] + [rule.prediction for rule in policy.all_rules]
    labels = _parse_labels([literal for literal in literals if literal])
    if any(isinstance(label, float) for label in labels):
        return ()
    if len(set(labels)) > limits.MAX_CLASSES:
        raise PolicyError(
            policy.all_rules[-1].line,
            f"The rules name over {limits.MAX_CLASSES:,} classes. For regression, add the line: answers: any number",
        )
    return tuple(sorted(set(labels)))


def _parse_labels(values: list[PolicyLiteral]) -> tuple[Label, ...]:
    """Parse `values` as the first type that fits them all: bool, int, float or str."""
    if not any(value.is_quoted for value in values):
        booleans = [parse_boolean(value) for value in values]
        numbers = [parse_number(value) for value in values]
        if None not in booleans:
            return tuple(map(bool, booleans))
        if all(value.text.removeprefix("-").isdigit() and len(value.text) < 19 for value in values):
            if None not in numbers:
                return tuple(int(value.text) for value in values)
        elif None not in numbers:
            return tuple(number for number in numbers if number is not None)
    return tuple(value.text for value in values)


def resolve_class_index(classes: tuple[Label, ...], value: PolicyLiteral, line: int) -> int:
    if not classes:
        remedy = "To predict classes, add a line like: answers: a, b"
        raise PolicyError(line, f"The policy predicts a number, not {value.text!r}. {remedy}")
    label: Label | None
    if isinstance(classes[0], str):
        label = find_unique_match(value.text, map(str, classes), normalize_typography)
    else:
        label = parse_boolean(value) if parse_boolean(value) is not None else parse_number(value)
    if label not in classes:
        hint = format_suggestion(value.text, list(map(str, classes)))
        raise PolicyError(line, f"There is no class {value.text!r}. {hint} If it is new, list them all in 'answers:'.")
    return classes.index(label)


def resolve_outcome(
    schema: Schema, prediction: PolicyLiteral, line: int, declared: RuleProbabilities | None
) -> RuleOutcome:
    """Return the outcome of a tree's rule. If `declared` is None, the predicted class has probability 1."""
    if schema.is_regression:
        number = parse_number(prediction)
        if number is None:
            raise PolicyError(line, f"The policy predicts a number, and {prediction.text!r} is not one.")
        if declared:
            raise PolicyError(declared.line, "A policy that predicts a number has no probabilities.")
        return RuleOutcome(np.array([number]))
    index = resolve_class_index(schema.classes, prediction, line)
    if declared is None:
        return RuleOutcome(_build_class_vector(schema, [ClassAmount(1.0, prediction)], line), index)
    probabilities = _build_class_vector(schema, declared.amounts, declared.line)
    if len(declared.amounts) == 1 and len(probabilities) == 2:
        (single,) = declared.amounts
        assert single.label is not None
        probabilities[1 - resolve_class_index(schema.classes, single.label, declared.line)] = max(1 - single.amount, 0)
    if abs(probabilities.sum() - 1) > _SUM_TOLERANCE:
        raise PolicyError(declared.line, f"These probabilities add up to {probabilities.sum():.7g}, not to 1.")
    return RuleOutcome(probabilities, index)


def _build_class_vector(schema: Schema, amounts: list[ClassAmount], line: int) -> Array:
    by_index = {}
    for amount, label in amounts:
        if label is None:
            raise PolicyError(line, "Each class has its own total, so name the class of the points, as in '5 for yes'.")
        by_index[resolve_class_index(schema.classes, label, line)] = amount
    if len(by_index) < len(amounts):
        raise PolicyError(line, "A class is named twice on this line.")
    return np.array([by_index.get(index, 0.0) for index in range(len(schema.classes))])


def build_output_transform(policy: Policy, schema: Schema) -> OutputTransform:
    """Return the transform from a scorecard's total points to its prediction."""
    cutoff = None
    first_line = policy.setting_lines.get("start with") or policy.all_rules[0].line
    if declaration := policy.score_cutoff:
        line = policy.setting_lines["answer"]
        if (n_classes := len(schema.classes)) != 2:
            raise PolicyError(line, f"A cutoff requires 2 classes; got {n_classes}. List them: answers: no, yes")
        positive = resolve_class_index(schema.classes, declaration.label, line)
        cutoff = ScoreCutoff(positive, declaration.score, declaration.inclusive)
    elif policy.settings.cutoff is not None and len(schema.classes) == 2:
        cutoff = ScoreCutoff(1 if schema.event is None else schema.event)  # The 'cutoff' line sets its score later.
    first_amounts = policy.base_points or policy.all_rules[0].points or []
    if scale := policy.settings.bank_scale:
        if len(schema.classes) != 2 or schema.event is None:
            raise PolicyError(policy.setting_lines["scale"], "This scale needs two classes, and a line 'event: CLASS'.")
        transform = build_bank_transform(scale, schema.event)
        if declaration:
            assert cutoff is not None
            if cutoff.positive == schema.event:
                other = format_value(schema.classes[1 - schema.event])
                raise PolicyError(
                    policy.setting_lines["answer"], f"On this scale a high total is safe, so it answers {other}."
                )
            transform = replace(transform, cutoff=cutoff)
    elif schema.is_regression:
        transform = OutputTransform((0.0,), "identity", policy.scale or 1.0)
        if policy.has_log_link:
            transform = OutputTransform((0.0,), "exp", transform.scale / math.log(2))
        elif "never predict below" in policy.setting_lines:
            transform = replace(transform, non_negative=True)
    elif policy.has_log_link:
        raise PolicyError(
            policy.setting_lines["scale"], "This scale is for a number. Add the line: answers: any number"
        )
    elif len(schema.classes) < 2:
        raise PolicyError(first_line, "A scorecard requires at least 2 classes. List them: answers: no, yes")
    elif len(schema.classes) > 2 or any(amount.label for amount in first_amounts):
        transform = OutputTransform((0.0,) * len(schema.classes), "softmax", policy.scale or DEFAULT_SCALE, cutoff)
    elif cutoff is None:
        raise PolicyError(first_line, "The scorecard needs a cutoff, as in: answer yes if the total is at least 0")
    else:
        transform = OutputTransform((0.0,), "logistic", policy.scale or DEFAULT_SCALE, cutoff)
    if policy.base_points is None:
        return transform
    base = resolve_points(schema, transform, policy.base_points, first_line)
    return replace(transform, base=tuple(base.tolist()))


def resolve_points(schema: Schema, transform: OutputTransform, amounts: list[ClassAmount], line: int) -> Array:
    if len(transform.base) > 1:
        return _build_class_vector(schema, amounts, line)
    if len(amounts) > 1 or amounts[0].label:
        raise PolicyError(line, "This scorecard keeps one total, so write one amount, as in 'add 5 points'.")
    return np.array([amounts[0].amount])
