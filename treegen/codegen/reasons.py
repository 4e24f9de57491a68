"""Lowers the reasons of any model to one form: statements that add a weight to each of a list of reason texts.

A row's reasons are the texts with a positive weight, the heaviest first. Of equal weights, the earlier text is first.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen import limits
from treegen.codegen import ir
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_value
from treegen.model.output_transform import OutputTransform
from treegen.model.reasons import compute_event_scores, compute_leaf_reasons, compute_path_contributions, has_reasons
from treegen.model.scorecard_reasons import rank_scorecard_reasons

_MAX_CONTRIBUTION_CELLS = 100_000_000


class ReasonProgram(NamedTuple):
    texts: list[str]
    routines: list[ir.Routine]  # The score index of each `AddAction` is an index in `texts`.
    fallback: str | None = None  # The reason of a row that has no other.


def lower_reasons(model: Ensemble, n_reasons: int, max_nesting: int, routine_size: int | None) -> ReasonProgram:
    """For a policy, lower the reasons of its inner model, which follow the text of the deciding rule."""
    if model.inner and not has_reasons(model.inner):
        return ReasonProgram([], [[]])
    model = model.scorer
    if model.has_points:
        return _lower_scorecard_reasons(model, routine_size)
    if model.is_standalone:
        return _lower_rule_reasons(model, n_reasons, max_nesting, routine_size)
    texts = [feature.name for feature in model.inputs]
    contributions = build_contribution_model(model)
    return ReasonProgram(texts, ir.lower_ensemble(contributions, max_nesting, routine_size, has_slopes=False))


def build_contribution_model(model: Ensemble) -> Ensemble:
    """Return an ensemble with one score for each input of `model`: that feature's contribution toward the event."""
    n_inputs = len(model.input_indices)
    n_cells = n_inputs * sum(tree.n_nodes for tree in model.trees)
    limits.check_limit(n_cells, _MAX_CONTRIBUTION_CELLS, "Nodes times inputs", "Use `predict --reasons`.")
    positions = {index: position for position, index in enumerate(model.input_indices)}
    trees = []
    for tree in model.trees:
        event_scores = compute_event_scores(model, tree).tolist()
        value = np.zeros((tree.n_nodes, n_inputs))
        for leaf in tree.traversal.leaves:
            for index, contribution in compute_path_contributions(tree, event_scores, leaf).items():
                value[leaf, positions[index]] = contribution
        if value.any():
            trees.append(replace(tree, value=value, first_score=0))
    return Ensemble(model.schema, tuple(trees), OutputTransform((0.0,) * n_inputs))


def _lower_scorecard_reasons(model: Ensemble, routine_size: int | None) -> ReasonProgram:
    """Give each feature one block, in which the first reason that a row meets is its strongest."""
    ranked = rank_scorecard_reasons(model)
    texts: list[str] = []
    blocks = []
    for index in model.input_indices:
        block: ir.Block = []
        for reason in (item for item in ranked if item.feature_index == index):
            predicates = ir.lower_formula(model.schema, reason.formula)
            if not any(all(item in predicates for item in earlier.predicates) for earlier in block):  # Reachable.
                action = ir.AddAction(len(texts), [float(reason.lost_points)], reason.text)
                block.append(ir.Instruction("when" if predicates else "otherwise", 0, predicates, action))
                texts.append(reason.text)
        blocks += [block] if block else []
    fallback = next((reason.text for reason in ranked if reason.feature_index is None), None)
    return ReasonProgram(texts, ir.group_blocks(blocks, [], routine_size), fallback)


def _lower_rule_reasons(model: Ensemble, n_reasons: int, max_nesting: int, routine_size: int | None) -> ReasonProgram:
    by_leaf = compute_leaf_reasons(model, n_reasons)
    by_rule = {model.tree.rule_numbers[leaf]: texts for leaf, texts in by_leaf.items()}
    indices = {
        text: index for index, text in enumerate(dict.fromkeys(text for row in by_rule.values() for text in row))
    }
    if not indices:
        return ReasonProgram([], [[]])

    def convert_instruction(instruction: ir.Instruction) -> ir.Instruction:
        if not isinstance(instruction.action, ir.ReturnAction):
            return instruction
        texts = by_rule[instruction.action.rule]
        weights = {indices[text]: float(len(texts) - rank) for rank, text in enumerate(texts)}
        first = min(weights, default=0)
        amounts = [weights.get(index, 0.0) for index in range(first, max(weights, default=0) + 1)]
        comment = f"rule {instruction.action.rule}: {', '.join(map(format_value, texts)) or 'no reason'}"
        return instruction._replace(action=ir.AddAction(first, amounts, comment))

    routines = ir.lower_standalone(model, max_nesting, routine_size, labels_only=False)
    return ReasonProgram(list(indices), [[list(map(convert_instruction, block))] for (block,) in routines])
