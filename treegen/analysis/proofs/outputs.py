"""Running a row from the solver through the model itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from treegen.analysis.explain import format_input
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_value
from treegen.model.formulas import SCORE_INDEX
from treegen.model.schema import Label


class RowOutputs(NamedTuple):
    prediction: Label
    score: float  # The one that conditions test.
    output: float  # The event probability, or the predicted number.
    outputs: dict[Label, float]  # Each class's probability, or the predicted number under "".


def compute_row_outputs(model: Ensemble, encoded: Mapping[int, float]) -> RowOutputs:
    scorer = model.scorer
    scores = scorer.sum_leaf_values([[tree.traversal.find_leaf(encoded)] for tree in scorer.trees])
    score = scores.item(0, scorer.event_score_index)
    if model.is_standalone:
        prediction = model.tree.predictions[model.tree.traversal.find_leaf({**encoded, SCORE_INDEX: score})]
    else:
        (prediction,) = model.decode_labels(model.predict_from_scores(scores)).tolist()
    outputs = scorer.transform.apply_link(scores)[0].tolist()
    by_label = dict(zip(scorer.schema.classes or ("",), outputs, strict=True))
    return RowOutputs(prediction, score, outputs[scorer.schema.event or 0], by_label)


def format_row(row: Mapping[str, Any]) -> str:
    return ", ".join(f"{format_value(name)}={format_input(value)}" for name, value in row.items()) or "any row"


def format_outputs(model: Ensemble, outputs: RowOutputs) -> str:
    scorer = model.scorer
    parts = [format_value(outputs.prediction)]
    if not scorer.is_standalone:
        parts.append(f"score {format_value(outputs.score)}")
    if scorer.schema.event is not None:
        event = format_value(scorer.schema.classes[scorer.schema.event])
        parts.append(f"probability of {event} {format_value(outputs.output)}")
    elif model.inner and scorer.schema.is_regression:
        parts.append(f"predicted {format_value(outputs.output)}")
    return ", ".join(parts)
