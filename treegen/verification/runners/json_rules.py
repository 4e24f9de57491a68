"""An evaluator of JSON rules that reads only their file. It shares no tree traversal code with the model."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen.data.arrow_arrays import to_numpy
from treegen.data.parsing import numbers
from treegen.model import values
from treegen.model.output_transform import Calibration, OutputTransform, ScoreCutoff
from treegen.model.schema import VALUE_PARSERS
from treegen.model.structure import Array
from treegen.verification.batches import ArtifactOutputs, ArtifactRunError, RowFailure, TestBatch

_COMPARISONS = {"above": np.greater, "at_most": np.less_equal, "from": np.greater_equal, "before": np.less}


def has_strict_flag(source: str) -> bool:
    return re.search(r'"strict":\s*true', source[:1000]) is not None


def run_json_rules(source: str, batch: TestBatch) -> ArtifactOutputs:
    try:
        document = json.loads(source)
        columns = {spec["column"]: _JsonInputColumn(spec, batch.columns[spec["column"]]) for spec in document["inputs"]}
        outputs = _evaluate_document(document, columns, len(batch))
    except values.InvalidValueError as error:
        raise ArtifactRunError(f"{error}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ArtifactRunError(f"The file does not hold valid JSON rules: {error!r}") from None
    predictions = list(outputs.predictions or ())
    for column in columns.values():
        for row, failure in column.errors.items():
            predictions[row] = failure
    return outputs._replace(predictions=predictions)


class _JsonInputColumn:
    def __init__(self, spec: dict[str, Any], raw_values: list[Any]) -> None:
        self._codes: dict[str, int] = {}
        self._value_type = spec["type"]
        self.errors: dict[int, RowFailure] = {}
        self._values = np.full(len(raw_values), np.nan)
        cells = np.fromiter(raw_values, object, len(raw_values))
        is_plain = np.zeros(len(raw_values), bool)
        if self._value_type == "number" and not spec.get("refuses_grouped"):
            is_plain = _mask_plain_numbers(raw_values, spec["missing"])
            self._values[is_plain] = cells[is_plain]
        self._parse_remaining_cells(spec, np.flatnonzero(~is_plain), cells[~is_plain].tolist())
        if "categories" in spec:
            is_unseen = ~self.evaluate_condition({"in": spec["categories"], "missing": True})
            self.errors |= dict.fromkeys(np.flatnonzero(is_unseen).tolist(), RowFailure("an unseen category"))

    def _parse_remaining_cells(self, spec: dict[str, Any], rows: Array, cells: list[Any]) -> None:
        markers = set(spec["missing"])
        parsed = {}
        errors = {}
        for value in set(cells):
            try:
                if spec.get("refuses_grouped"):
                    values.reject_grouped_number(value)
                parsed[value] = self._parse_value(value, markers)
            except values.InvalidValueError as error:
                parsed[value] = np.nan
                errors[value] = RowFailure(error)
        self._values[rows] = [parsed[value] for value in cells]
        if errors:
            self.errors = {row: errors[cell] for row, cell in zip(rows.tolist(), cells, strict=True) if cell in errors}

    def _parse_value(self, value: Any, markers: Any = ()) -> float:
        if self._value_type != "text":
            return VALUE_PARSERS[self._value_type](value, markers)
        text = values.parse_text(value, markers)
        return np.nan if text is None else self._codes.setdefault(text, len(self._codes))

    def evaluate_condition(self, condition: dict[str, Any]) -> Array:
        is_match = np.ones(len(self._values), bool)
        for operator, operand in condition.items():
            if operator in ("in", "not_in"):
                codes = [self._parse_value(value) for value in operand]
                is_match &= np.isin(self._values, codes, invert=operator == "not_in")
            elif operator not in ("column", "missing"):
                is_match &= _COMPARISONS[operator](self._values, self._parse_value(operand))
        return np.where(np.isnan(self._values), condition["missing"] is True, is_match)


def _mask_plain_numbers(cells: list[Any], markers: list[str]) -> Array:
    """Return bool (n_cells,): the doubles, and the text that `float` parses correctly. These are converted in bulk."""
    if str not in set(map(type, cells)):
        return np.array([type(cell) is float for cell in cells], bool)
    text = pa.array([cell if type(cell) is str else None for cell in cells], pa.large_string())
    return numbers.is_plain_number(text) & ~to_numpy(pc.is_in(text, pa.array(markers, text.type)))


def _evaluate_document(document: dict[str, Any], columns: dict[str, _JsonInputColumn], n_rows: int) -> ArtifactOutputs:
    if "model" not in document:
        matches = _iter_matching_rows(document["rules"], columns, np.zeros((n_rows, 0)))
        return (_evaluate_additive_rules if "combine" in document else _select_rules)(document, matches, n_rows)
    inner = _evaluate_document(document["model"], columns, n_rows)
    scores = inner.scores or inner.probabilities or [[number] for number in inner.predictions or ()]
    matches = _iter_matching_rows(document["rules"], columns, np.array(scores, float))
    return _select_rules(document, matches, n_rows)._replace(scores=scores, probabilities=inner.probabilities)


def _iter_matching_rows(
    rules: list[dict[str, Any]], columns: dict[str, _JsonInputColumn], scores: Array
) -> Iterator[Array]:
    """Yield the row indices that each rule matches. `scores` is the inner model's, float64 (n_rows, n_scores)."""

    def evaluate_condition(condition: dict[str, Any]) -> Array:
        if "any" in condition:
            alternatives = ([evaluate_condition(item) for item in items] for items in condition["any"])
            return np.logical_or.reduce([np.logical_and.reduce(masks) for masks in alternatives])
        if "score" in condition:
            score = scores[:, condition["score"]]
            tests = [_COMPARISONS[name](score, bound) for name, bound in condition.items() if name != "score"]
            return np.logical_and.reduce(tests)
        return columns[condition["column"]].evaluate_condition(condition)

    all_rows = np.packbits(np.ones(len(scores), bool))
    masks: dict[str, Array] = {}  # Adjacent rules share most of their conditions.
    for rule in rules:
        conditions = {repr(condition): condition for condition in rule["conditions"]}
        masks = {
            key: masks[key] if key in masks else np.packbits(evaluate_condition(condition))
            for key, condition in conditions.items()
        }
        yield np.flatnonzero(np.unpackbits(np.bitwise_and.reduce([all_rows, *masks.values()])).view(bool))


def _select_rules(document: dict[str, Any], matches: Iterator[Array], n_rows: int) -> ArtifactOutputs:
    """Return the outputs of each row's only matching rule or, if the rules are ordered, of its first."""
    match_counts = np.zeros(n_rows, np.int64)
    rule_indices = np.zeros(n_rows, np.int64)
    for index, rows in enumerate(matches):
        if document.get("match") == "first":
            rows = rows[match_counts[rows] == 0]
        match_counts[rows] += 1
        rule_indices[rows] = index
    matched_rules = [document["rules"][index] for index in rule_indices.tolist()]
    predictions = [
        rule["prediction"] if count == 1 else RowFailure(f"{count} rules match")
        for rule, count in zip(matched_rules, match_counts.tolist(), strict=True)
    ]
    has_probabilities = "classes" in document and "model" not in document
    return ArtifactOutputs(
        predictions,
        [rule["rule"] for rule in matched_rules],
        probabilities=[rule["probabilities"] for rule in matched_rules] if has_probabilities else None,
        reason_texts=[rule.get("because") for rule in matched_rules],
    )


def _evaluate_additive_rules(document: dict[str, Any], matches: Iterator[Array], n_rows: int) -> ArtifactOutputs:
    spec = document["combine"]
    classes = document.get("classes")
    cutoff = None
    if cutoff_spec := spec.get("cutoff"):
        threshold = cutoff_spec.get("from", cutoff_spec.get("above"))
        cutoff = ScoreCutoff(classes.index(cutoff_spec["class"]), threshold, "from" in cutoff_spec)  # type: ignore[union-attr]
    transform = OutputTransform(
        tuple(spec["base"]),
        spec["link"],
        spec["scale"],
        cutoff,
        spec.get("offset", 0.0),
        spec.get("non_negative", False),
        spec.get("minus_one", False),
        msgspec.convert(spec.get("calibration"), Calibration | None),
    )
    scores = np.tile(np.array(transform.base, float), (n_rows, 1))
    for rule, rows in zip(document["rules"], matches, strict=True):
        scores[rows] += np.array(rule["points"], float)
    outputs = transform.apply_link(scores)
    if classes is None:
        return ArtifactOutputs(outputs[:, 0].tolist(), scores=scores.tolist())
    predictions = [classes[index] for index in transform.predict_class_indices(scores).tolist()]
    return ArtifactOutputs(predictions, scores=scores.tolist(), probabilities=outputs.tolist())
