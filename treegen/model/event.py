"""The event (the class of interest) and the cutoff (the probability at which a model predicts the event)."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from treegen.errors import OptionError, UnsupportedModelError
from treegen.model.ensemble import Ensemble
from treegen.model.output_transform import ScoreCutoff
from treegen.model.schema import Label
from treegen.utils.logging import log_warning

_MAX_LOG_ODDS = 800.0  # Beyond this magnitude, the logistic function is exactly 0 or 1 in float64.
# Priors closer to 50% than these do not identify the rarer class.
_BALANCED_LOG_ODDS = 0.002
_BALANCED_FOREST_MARGIN = 0.02


def require_event(model: Ensemble, purpose: str) -> int:
    """Return the event's class index, or raise an error that says what `purpose` needs."""
    if model.schema.is_regression:
        raise UnsupportedModelError(f"{purpose} is for classifiers, and {model.schema.target!r} is a numeric target.")
    if model.schema.event is None:
        raise UnsupportedModelError(
            f"{purpose} needs an event, and this model has none. Train or import it with --event CLASS, or add the "
            "line 'event: CLASS' to its policy."
        )
    return model.schema.event


def with_event(model: Ensemble, event: int | None) -> Ensemble:
    return model.with_schema(replace(model.schema, event=event))


def find_rarer_class(model: Ensemble) -> int | None:
    """Return the index of the rarer of two training classes, or None if the root nodes do not identify it."""
    if not model.trees:
        return None
    first_tree = model.trees[0]
    if first_tree.counts is not None:
        return int(first_tree.counts[0, 1] <= first_tree.counts[0, 0])
    if model.n_scores == 1:
        # Boosting starts from the prior log odds, which a library stores in the base score or in the first tree.
        log_odds = model.transform.base[0] + first_tree.value[0, 0]
        return None if abs(log_odds) < _BALANCED_LOG_ODDS else int(log_odds < 0)
    priors = model.transform.apply_link(model.sum_leaf_values([[0]] * len(model.trees)))[0]
    return None if abs(priors[1] - 0.5) < _BALANCED_FOREST_MARGIN else int(priors.argmin())


def has_conventional_event(classes: Sequence[Label]) -> bool:
    """Return whether `classes` are 0 and 1, false and true, or no and yes, where the second is the usual event."""
    labels = tuple(str(label).lower().removesuffix(".0") for label in classes)
    return labels in (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y"))


def validate_cutoff(cutoff: float) -> float:
    if not 0 < cutoff <= 1:
        raise OptionError(f"cutoff must be a probability above 0 and at most 1, such as 0.3, not {cutoff:g}.")
    return cutoff


def with_cutoff(model: Ensemble, cutoff: float) -> Ensemble:
    """Return a model that predicts the event exactly where its probability is at least `cutoff`."""
    if model.inner:
        log_warning("A cutoff changes no decision of a policy. It applies only to the metrics of the inner model.")
        inner = with_cutoff(model.inner, cutoff)
        if inner.prediction_hash == model.inner.prediction_hash:
            return replace(model, inner=inner)
        return replace(model, inner=inner, legacy_fingerprint=None).with_metadata(checks=())
    event = require_event(model, "A cutoff")
    if cutoff > 1 and model.settings.bank_scale:
        cutoff = _convert_points_to_cutoff(model, event, cutoff)
    validate_cutoff(cutoff)
    if model.settings.has_written_predictions:
        log_warning(
            "The cutoff changes nothing, because every prediction was written by hand. To let it decide, emit the "
            "policy, delete its line 'keep predictions', and compile it."
        )
        return model
    apply_cutoff = _apply_tree_cutoff if model.is_standalone else _apply_ensemble_cutoff
    updated = apply_cutoff(model, event, cutoff)
    if updated.prediction_hash == model.prediction_hash:
        return model.with_settings(cutoff=cutoff)
    # The node statistics still hold, but the validation score and the checks describe the previous predictions.
    return replace(updated, legacy_fingerprint=None).with_settings(cutoff=cutoff).with_metadata(score=None, checks=())


def _convert_points_to_cutoff(model: Ensemble, event: int, points: float) -> float:
    """Return a probability that predicts the event exactly where a score on the bank's scale is below `points`."""
    low, high = model.compute_score_bounds()
    if not low < points <= high:
        raise OptionError(
            f"cutoff must be a probability up to 1, or points within the scores of {low:g} to {high:g}; got {points:g}."
        )
    below = model.transform.apply_link(np.array([[math.ceil(points) - 1.0], [math.ceil(points)]]))[:, event].tolist()
    rounded = (float(f"{(below[0] + below[1]) / 2:.{digits}g}") for digits in range(1, 18))
    return next((value for value in rounded if below[1] < value <= below[0]), below[0])


def predict_with_cutoff(probabilities: np.ndarray, event: int, cutoff: float) -> np.ndarray:
    """Return `event` for each row of `probabilities` where it reaches `cutoff`, else the most probable other class."""
    others = probabilities.copy()
    others[:, event] = -1
    return np.where(probabilities[:, event] >= cutoff, event, others.argmax(axis=1))


def _apply_tree_cutoff(model: Ensemble, event: int, cutoff: float) -> Ensemble:
    tree = model.tree
    assert tree.class_indices is not None
    is_locked = np.isin(tree.rule_numbers, model.settings.locked_rules)
    class_indices = np.where(is_locked, tree.class_indices, predict_with_cutoff(tree.value, event, cutoff))
    return replace(model, trees=(replace(tree, class_indices=class_indices),))


def _apply_ensemble_cutoff(model: Ensemble, event: int, cutoff: float) -> Ensemble:
    """Find by bisection the score at which the event probability crosses `cutoff`, since scores decide the class."""
    transform = model.transform
    if len(model.schema.classes) != 2 or transform.link == "softmax":
        raise UnsupportedModelError(
            "cutoff requires one score that decides the event, but this model has a score for each class "
            f"(n_classes={len(model.schema.classes)}, link={transform.link!r})."
        )
    positive = transform.cutoff.positive if transform.cutoff and model.n_scores == 1 else event

    def is_positive_score(score: float) -> bool:
        is_event = transform.apply_link(np.full((1, model.n_scores), score))[0, event] >= cutoff
        return bool(is_event) == (positive == event)

    # The range does not depend on a scorecard's points, so its threshold still holds after a refresh.
    if model.has_integer_scores:
        high = min(float(math.ceil(_MAX_LOG_ODDS * transform.scale + abs(transform.offset))), 2.0**52)
    else:
        high = model.max_abs_score + 1
    low = -high
    while (middle := (low + high) // 2 if model.has_integer_scores else (low + high) / 2) not in (low, high):
        if is_positive_score(middle):
            high = middle
        else:
            low = middle
    return replace(model, transform=replace(transform, cutoff=ScoreCutoff(positive, high, inclusive=True)))
