"""The explanation of one prediction of a rule list or a policy, and the choice of explanation for any model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from treegen.analysis import explain
from treegen.analysis.explain import Explanation, ExplanationStep, SkippedRule, format_input
from treegen.model import captions
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_rounded, format_value
from treegen.model.formulas import SCORE_INDEX, AtomicFormula, Formula, evaluate_formula, format_formula
from treegen.model.rule_list import RuleList
from treegen.model.schema import Label

_MAX_DISPLAYED_RULES = 40


def explain_model(
    model: Ensemble, encoded: Mapping[int, float], raw: Mapping[str, Any], toward: Label | None
) -> Explanation:
    explanation = _explain_outputs(model, encoded, raw, toward)
    if model.is_tree or not (model.is_standalone or model.schema.classes):
        return explanation
    from treegen.analysis.proofs.counterfactual import find_counterfactual  # It loads numba.

    alternative, is_complete = find_counterfactual(model, encoded, toward)
    lines = list(explain.format_counterfactual(alternative)) if alternative else [explain.NO_ALTERNATIVE_TEXT]
    if not is_complete:
        lines = (
            [*lines, "The search stopped early, so fewer changes may do."]
            if alternative
            else ["The search for a change that gives another answer stopped early."]
        )
    return replace(explanation, alternative=alternative, text="\n".join([explanation.text, *lines]))


def _explain_outputs(
    model: Ensemble, encoded: Mapping[int, float], raw: Mapping[str, Any], toward: Label | None
) -> Explanation:
    if model.rule_list:
        return _RuleExplainer(model, model.rule_list, encoded, raw).explain_decision()
    if not model.is_tree:
        return explain.explain_ensemble(model, encoded, raw, toward)
    explanation = explain.explain_tree(model.tree, encoded, raw, toward)
    because = model.settings.reason_texts.get(explanation.rule or 0)
    if because is None:
        return explanation
    return replace(explanation, because=because, text=explanation.text.replace("\n", f": {format_value(because)}\n", 1))


class _RuleExplainer:
    def __init__(self, model: Ensemble, rules: RuleList, encoded: Mapping[int, float], raw: Mapping[str, Any]) -> None:
        self._model = model
        self._rules = rules
        self._raw = raw
        self._encoded = dict(encoded)
        if inner := model.inner:
            scores = inner.sum_leaf_values([[tree.traversal.find_leaf(encoded)] for tree in inner.trees])
            self._encoded[SCORE_INDEX] = scores.item(0, inner.event_score_index)
            self._output = inner.transform.apply_link(scores).item(0, inner.schema.event or 0)

    def explain_decision(self) -> Explanation:
        model = self._model
        rules = self._rules
        leaf = rules.traversal.find_leaf(self._encoded)
        number = rules.rule_numbers[leaf]
        steps = list(self._iter_steps(rules.compute_formula(leaf), is_satisfied=True))
        skipped = []
        for node in rules.traversal.list_earlier_nodes(leaf):
            failed = list(self._iter_steps(rules.formulas[node], is_satisfied=False))
            skipped += [SkippedRule(rules.rule_numbers[item], failed) for item in self._iter_leaves(node)]
        because = model.settings.reason_texts.get(number)
        lines = list(self._format_lines(leaf, because, steps, skipped))
        explanation = Explanation(
            rules.predictions[leaf], number, None, steps, None, "", because=because, skipped=skipped
        )

        inputs = {index: self._encoded[index] for index in model.input_indices}
        if inner := model.inner:
            event = inner.schema.classes[inner.schema.event] if inner.schema.event is not None else None
            scored = _explain_outputs(inner, inputs, self._raw, None if inner.is_standalone else event)
            lines += ["", f"The score comes from {captions.describe_inner_model(inner)}.", scored.text]
            explanation = replace(explanation, probabilities=scored.probabilities, score=self._encoded[SCORE_INDEX])
            return replace(explanation, text="\n".join(lines), base=scored.base, contributions=scored.contributions)

        lines += explain.list_unseen_warnings(model, inputs, self._raw)
        classes = model.schema.classes
        probabilities = dict(zip(classes, rules.value[leaf].tolist(), strict=True)) if classes else None
        return replace(explanation, text="\n".join(lines), probabilities=probabilities)

    def _iter_leaves(self, node: int) -> Iterator[int]:
        if not self._rules.n_children[node]:
            yield node
        for child in self._rules.traversal.children[node]:
            yield from self._iter_leaves(child)

    def _iter_steps(self, formula: Formula, *, is_satisfied: bool) -> Iterator[ExplanationStep]:
        """Yield the conditions that make `formula` true, or those that make it false."""
        if evaluate_formula(formula, self._encoded) != is_satisfied:
            return
        if not isinstance(formula, AtomicFormula):
            for operand in formula.operands:
                yield from self._iter_steps(operand, is_satisfied=is_satisfied)
            return
        schema = self._model.schema
        value = self._encoded[formula.feature_index]
        text = format_formula(schema, formula)
        if formula.written:
            yield ExplanationStep(formula.written.subject, self._output, text, None)
        elif formula.feature_index == SCORE_INDEX:
            yield ExplanationStep("the score", value, text, None)
        else:
            feature = schema.features[formula.feature_index]
            yield ExplanationStep(feature.name, explain.decode_input(feature, value, self._raw), text, None)

    def _format_lines(
        self, leaf: int, because: str | None, steps: list[ExplanationStep], skipped: list[SkippedRule]
    ) -> Iterator[str]:
        rules = self._rules
        headline = f"{format_value(rules.schema.target)}: {captions.format_prediction(rules, leaf)}"
        headline += f", by rule {rules.rule_numbers[leaf]}"
        if statistics := captions.format_statistics(rules, leaf):
            headline += f" ({statistics} in training)"
        yield headline + (f": {format_value(because)}" if because else "")
        yield from (f"  {_format_step(step)}" for step in steps)
        if skipped:
            yield "The earlier rules do not match, because the row fails:"
        for rule in skipped[:_MAX_DISPLAYED_RULES]:
            yield f"  rule {rule.rule}: {'; '.join(map(_format_step, rule.failed))}"
        if len(skipped) > _MAX_DISPLAYED_RULES:
            yield f"  There are {len(skipped) - _MAX_DISPLAYED_RULES:,} more, which --json lists."


def _format_step(step: ExplanationStep) -> str:
    is_output = step.column in ("the probability", "the prediction") and isinstance(step.value, float)
    return f"{step.test}  [value: {format_rounded(step.value) if is_output else format_input(step.value)}]"
