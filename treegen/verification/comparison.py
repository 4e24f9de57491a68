"""Comparison of an artifact's outputs with the model's."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from treegen.model.ensemble import Ensemble
from treegen.model.merging import merge_equal_leaves
from treegen.model.output_transform import EXP_TOLERANCE
from treegen.model.structure import Array
from treegen.verification.batches import ArtifactOutputs, RowFailure, TestBatch


def find_mismatches(model: Ensemble, batch: TestBatch, outputs: ArtifactOutputs) -> Iterator[tuple[int, str]]:
    """Yield (row, message) for each row that differs, naming the first of: prediction, rule, score, probabilities."""
    expected = batch.expected
    errors = dict[int, str]()
    tolerance = EXP_TOLERANCE if model.scorer.transform.uses_exp else 0.0
    slack = model.scorer.transform.absolute_tolerance
    if outputs.probabilities is not None:
        probabilities = expected.probabilities
        if outputs.probability_class is not None:
            probabilities = probabilities[:, [outputs.probability_class]]
        for row in _find_unequal_rows(outputs.probabilities, probabilities, tolerance + slack):
            actual = list(outputs.probabilities[row])
            errors[row] = f"the model's probabilities are {probabilities[row].tolist()}, but these are {actual}"
    if outputs.scores is not None:
        scores = expected.scores if outputs.score_index is None else expected.scores[:, [outputs.score_index]]
        for row in _find_unequal_rows(outputs.scores, scores, 0.0):
            actual = list(outputs.scores[row])
            errors[row] = f"the model's score is {scores[row].tolist()}, but this gives {actual}"
    if outputs.reason_texts is not None:
        for row, (actual, text) in enumerate(zip(outputs.reason_texts, expected.reason_texts.tolist(), strict=True)):
            if (actual or None) != text:
                errors[row] = f"the model's reason is {text!r}, but this says {actual!r}"
    rules = expected.rule_numbers.tolist() if model.is_standalone else []
    if outputs.rules is not None:
        for row, (actual, rule) in enumerate(zip(outputs.rules, rules, strict=True)):
            if actual != rule:
                errors[row] = f"the model takes rule {rule}, but this takes rule {actual}"
    if outputs.predictions is not None:
        labels = expected.labels.tolist()
        rel_tol = tolerance if model.schema.is_regression and not model.inner else 0.0
        for row, (actual, label) in enumerate(zip(outputs.predictions, labels, strict=True)):
            if isinstance(actual, RowFailure) and batch.may_raise:
                errors.pop(row, None)
            elif isinstance(actual, RowFailure) or (actual != label and not _is_close(actual, label, rel_tol, slack)):
                outcome = f"gave an error: {actual}" if isinstance(actual, RowFailure) else f"says {actual!r}"
                errors[row] = f"the model says {label!r}{f' (rule {rules[row]})' if rules else ''}, but this {outcome}"
    yield from sorted(errors.items())


def _is_close(actual: Any, expected: Any, rel_tol: float, abs_tol: float) -> bool:
    """Compare as doubles, because JavaScript prints 1e21 as 22 digits and some engines return a Decimal."""
    if not (isinstance(actual, Decimal | int | float) and isinstance(expected, float)):
        return False
    return abs(float(actual) - expected) <= rel_tol * abs(expected) + (abs_tol if rel_tol else 0)


def _find_unequal_rows(actual: list[Any], expected: Array, tolerance: float) -> list[int]:
    width = expected.shape[1]
    try:
        numbers = np.array([values if len(values) == width else [np.nan] * width for values in actual], float)
    except TypeError, ValueError, OverflowError:  # Some values are not numeric.
        return [row for row, values in enumerate(actual) if list(values) != expected[row].tolist()]
    return np.flatnonzero(~(np.abs(numbers - expected) <= tolerance).all(axis=1)).tolist()


def count_reached_leaves(model: Ensemble, results: list[tuple[TestBatch, ArtifactOutputs]]) -> int:
    """Count the leaves that the rows reached. Adjacent leaves with equal outputs in this artifact count as one."""
    if not model.is_standalone:
        return sum(
            len(np.unique(np.concatenate([batch.expected.find_leaf_indices(index) for batch, _ in results])))
            for index in range(len(model.trees))
        )
    reached = set(np.concatenate([batch.expected.leaves for batch, _ in results]).tolist())
    outputs = results[0][1]
    if outputs.rules is not None or model.rule_list:
        return len(reached)
    tree = model.tree
    class_index = outputs.probability_class
    node_outputs = tree.predictions if class_index is None else tree.value[:, class_index].tolist()
    return sum(not reached.isdisjoint(leaves) for leaves in merge_equal_leaves(tree, node_outputs).leaf_groups)
