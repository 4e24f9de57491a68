"""Prediction for one record in plain Python, which avoids the array setup that dominates a one-row table."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from treegen.model.ensemble import Ensemble
from treegen.model.formulas import SCORE_INDEX
from treegen.model.schema import Label
from treegen.model.structure import Array

if TYPE_CHECKING:
    from treegen.inference.ensemble_kernel import EnsembleScorer


def find_record_leaf(model: Ensemble, record: Mapping[Any, Any]) -> int:
    encoded = model.encode_record(record)
    if model.inner:
        encoded[SCORE_INDEX] = _compute_scores(model.inner, record).item(model.inner.event_score_index)
    return model.tree.traversal.find_leaf(encoded)


def score_record(model: Ensemble, record: Mapping[Any, Any]) -> Array:
    """Return float64 (1, n_scores) scores."""
    return _compute_scores(model, record)[None]


def predict_record(model: Ensemble, record: Mapping[Any, Any]) -> Label:
    """Predict with a scorecard or an ensemble: a scalar version of `OutputTransform.predict_class_indices`."""
    scores = _compute_scores(model, record)
    classes = model.schema.classes
    cutoff = model.transform.cutoff
    if not classes:
        if model.transform.uses_exp or model.transform.non_negative:
            return model.predict_from_scores(scores[None]).item()
        return scores.item() / model.transform.scale
    if cutoff is None:
        return classes[scores.argmax()]
    score = scores.item(model.transform.cutoff_score_index)
    is_positive = score >= cutoff.score if cutoff.inclusive else score > cutoff.score
    return classes[cutoff.positive if is_positive else 1 - cutoff.positive]


def _compute_scores(model: Ensemble, record: Mapping[Any, Any]) -> Array:
    if model.kind != "ensemble":
        encoded = model.encode_record(record)
        return model.sum_leaf_values([[tree.traversal.find_leaf(encoded)] for tree in model.trees])[0]
    scorer = _import_scorer_factory()(model)
    if scorer.has_only_numeric_inputs:
        values = list(map(record.get, scorer.input_names))
        if set(map(type, values)) == {float}:  # Fast path: floats need no parsing.
            return scorer.score_row(values)
    return scorer.score_row(list(model.encode_record(record).values()))


@cache
def _import_scorer_factory() -> Callable[[Ensemble], EnsembleScorer]:
    """Import `get_scorer` on first use, since a tree or a scorecard does not justify numba's import time."""
    from treegen.inference.ensemble_kernel import get_scorer

    return get_scorer


def to_record(data: Any) -> Mapping[Any, Any] | None:
    """Return `data` as a record if it is a mapping of scalars or a DataFrame row, and otherwise None."""
    if type(data) is dict or isinstance(data, Mapping):
        for value in data.values():
            if isinstance(value, str | bytes) or not hasattr(value, "__len__"):
                return data
        return None if data else data
    return data.to_dict() if hasattr(type(data), "iloc") and data.ndim == 1 else None


def extract_single_row(data: Any) -> Mapping[Any, Any] | None:
    """Return the record in a one-row DataFrame, or None. Fetching each column would take longer than predicting."""
    if not hasattr(type(data), "iloc") or data.shape[0] != 1:
        return None
    names = data.columns.tolist()
    record = dict(zip(names, data.to_numpy(object).tolist()[0], strict=True))
    return record if len(record) == len(names) and all(type(name) is str for name in names) else None
