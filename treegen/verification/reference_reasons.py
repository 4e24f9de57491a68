"""The reasons that generated code must give, computed from their definition.

The emitters and `predict_reasons` use model/reasons.py. This module does not, so that a check can find a bug there.
For a scorecard it has its own direction of each rule's points, but shares the ranking of the bands. For an
ensemble it uses the in-memory predictor, which the emitters do not.
"""

from collections import defaultdict

import numpy as np

from treegen.inference.predictor import Predictions, compute_reasons
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import evaluate_formula, iter_atoms
from treegen.model.scorecard_reasons import rank_scorecard_reasons
from treegen.model.structure import Array


def compute_expected_reasons(predictions: Predictions, reason_count: int) -> Array:
    """Return object (n_rows, reason_count): each row's reasons, the strongest first, padded with None."""
    model = predictions.model
    reasons = np.full((predictions.n_rows, reason_count), None)
    if predictions.inner:
        inner = predictions.inner.model
        if inner.settings.reason_texts or inner.schema.is_regression or inner.schema.event is not None:
            reasons = compute_expected_reasons(predictions.inner, reason_count)
        for row, number in enumerate(predictions.rule_numbers.tolist()):
            if number in model.settings.reason_texts:
                reasons[row] = [model.settings.reason_texts[number], *reasons[row, :-1]]
        return reasons
    if model.is_standalone:
        # A rule that ends at several leaves has the reasons of its last one.
        last_leaves = {number: node for node, number in enumerate(model.tree.rule_numbers)}
        for number in np.unique(predictions.rule_numbers).tolist():
            names = _list_rule_reasons(model, number, last_leaves[number])
            reasons[predictions.rule_numbers == number, : min(len(names), reason_count)] = names[:reason_count]
        return reasons

    if not model.has_points:
        return compute_reasons(predictions, reason_count)
    candidates = rank_scorecard_reasons(model, lambda _, rule: _compute_effect(model, rule.value))
    columns = {index: predictions.columns[index].tolist() for index in model.input_indices}
    for row in range(predictions.n_rows):
        record = {index: column[row] for index, column in columns.items()}
        texts: dict[int | None, str] = {}
        for reason in candidates:
            if len(texts) == reason_count or (texts and reason.feature_index is None):
                break
            if reason.feature_index not in texts and evaluate_formula(reason.formula, record):
                texts[reason.feature_index] = reason.text
        reasons[row, : len(texts)] = list(texts.values())
    return reasons


def _list_rule_reasons(model: Ensemble, number: int, leaf: int) -> tuple[str, ...]:
    settings = model.settings
    if number in settings.reason_texts:
        return (settings.reason_texts[number],)
    if number in settings.reasons:
        return settings.reasons[number]
    if settings.reason_texts and (model.rule_list or (model.schema.classes and model.schema.event is None)):
        return ()
    if not model.rule_list:
        return _rank_path_features(model, leaf)
    outputs = model.tree.value[:, model.schema.event or 0]
    atoms = iter_atoms(model.tree.compute_formula(leaf)) if outputs[leaf] > outputs[0] else ()
    return tuple(dict.fromkeys(model.schema.features[atom.feature_index].name for atom in atoms))


def _rank_path_features(model: Ensemble, leaf: int) -> tuple[str, ...]:
    """Return the features whose splits raised the output on the path to `leaf`, by the size of that rise."""
    tree = model.tree
    outputs = tree.value[:, model.schema.event or 0]
    path = [leaf]
    while path[-1]:
        path.append(int(tree.parent[path[-1]]))
    changes: defaultdict[int, float] = defaultdict(float)
    for child in reversed(path[:-1]):
        parent = tree.parent[child]
        changes[int(tree.feature[parent])] += outputs[child] - outputs[parent]
    ranked = sorted((-change, index) for index, change in changes.items() if change > 0)
    return tuple(model.schema.features[index].name for _, index in ranked)


def _compute_effect(model: Ensemble, points: Array) -> float:
    """Return a positive multiple of how far a rule's `points`, float64 (n_scores,), move a row toward the event."""
    event = model.schema.event
    if event is None:
        return float(points[0])
    if len(points) > 1:
        return float(len(points) * points[event] - points.sum())
    transform = model.transform
    probabilities = transform.apply_link(np.array([[-1e9], [1e9]]) * transform.scale)[:, event]
    raises_event = probabilities[1] >= probabilities[0]
    return float(points[0] if raises_event else -points[0])
