"""Unwraps scikit-learn's meta-estimators, and folds those that change the output into the model's transform."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline

from treegen.errors import OptionError, UnsupportedModelError
from treegen.importers import additive
from treegen.importers.conversion import ImportedModel, ReferencePredictor
from treegen.importers.sklearn_lineage import is_skipped
from treegen.importers.validation import compute_tolerance
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_cutoff, with_event
from treegen.model.output_transform import Calibration, CalibrationInput, OutputTransform, ScoreCutoff

_THRESHOLD_TYPES = FixedThresholdClassifier, TunedThresholdClassifierCV


class UnwrappedEstimator(NamedTuple):
    steps: list[Any]
    final_step: Any
    wrappers: list[Any]  # The innermost is first.


def unwrap_estimator(estimator: Any) -> UnwrappedEstimator:
    if hasattr(estimator, "best_estimator_") and not isinstance(estimator, FrozenEstimator):
        return unwrap_estimator(estimator.best_estimator_)
    if isinstance(estimator, FrozenEstimator):
        return unwrap_estimator(estimator.estimator)
    if isinstance(estimator, Pipeline):
        *transformers, final_step = (step for _, step in estimator.steps)
        inner = unwrap_estimator(final_step)
        return inner._replace(steps=[step for step in transformers if not is_skipped(step)] + inner.steps)
    if type(estimator).__name__ == "Scorecard" and type(estimator).__module__.startswith("optbinning"):
        binning, final_step = additive.split_optbinning_scorecard(estimator)
        return UnwrappedEstimator([binning], final_step, [estimator])
    if not isinstance(estimator, (*_THRESHOLD_TYPES, TransformedTargetRegressor, CalibratedClassifierCV)):
        return UnwrappedEstimator([], estimator, [])
    inner = unwrap_estimator(_get_wrapped_estimator(estimator))
    return inner._replace(wrappers=[*inner.wrappers, estimator])


def _get_wrapped_estimator(wrapper: Any) -> Any:
    if isinstance(wrapper, FixedThresholdClassifier):
        return getattr(wrapper, "estimator_", wrapper.estimator)
    if hasattr(wrapper, "calibrated_classifiers_"):
        if (count := len(wrapper.calibrated_classifiers_)) > 1:
            raise UnsupportedModelError(
                f"Cannot import a CalibratedClassifierCV that averages {count} models. Fit it with ensemble=False."
            )
        return wrapper.calibrated_classifiers_[0].estimator
    inner = getattr(wrapper, "estimator_", getattr(wrapper, "regressor_", None))
    if inner is None:
        raise OptionError(f"The {type(wrapper).__name__} is not fitted.")
    return inner


def apply_wrapper(
    imported: ImportedModel, reference: ReferencePredictor, wrapper: Any
) -> tuple[ImportedModel, ReferencePredictor]:
    """Return the model with the output of `wrapper`. Its `classes` must already be the library's."""
    model = imported.model
    if isinstance(wrapper, _THRESHOLD_TYPES):
        return replace(imported, model=_apply_threshold(model, wrapper), has_fixed_event=True), reference
    if isinstance(wrapper, TransformedTargetRegressor):
        return replace(imported, model=_apply_inverse_function(model, wrapper)), reference
    if not isinstance(wrapper, CalibratedClassifierCV):
        return additive.apply_optbinning_scale(imported, wrapper), reference
    calibration = _read_calibration(imported, wrapper)
    tolerance = compute_tolerance(model, reference) * (1 + calibration.max_slope)
    if calibration.input == "log odds" or reference.float_type is np.float32:
        tolerance = max(tolerance, 100 * float(np.finfo(reference.float_type).eps))  # Rounding near probability 1.
    reference = replace(reference, extra_tolerance=max(tolerance, 1e-9))
    return replace(imported, model=_apply_calibration(model, calibration)), reference


def _apply_threshold(model: Ensemble, wrapper: Any) -> Ensemble:
    uses_score = wrapper.response_method == "decision_function"
    if isinstance(wrapper, TunedThresholdClassifierCV):
        label = wrapper._curve_scorer._get_pos_label()
        threshold = float(wrapper.best_threshold_)
    else:
        label = wrapper.pos_label
        threshold = (0.0 if uses_score else 0.5) if wrapper.threshold == "auto" else float(wrapper.threshold)
    if uses_score:
        if model.transform.link != "logistic" or model.transform.scale == 0.5:
            raise UnsupportedModelError("Cannot import this threshold on a decision_function. Use predict_proba.")
        threshold = 1 / (1 + math.exp(-threshold))
    if not 0 < threshold <= 1:
        raise UnsupportedModelError(f"Cannot import the threshold {threshold:g}: it predicts one class for every row.")
    event = 1 if label is None else model.schema.find_class_index(np.asarray(label).item())
    return with_cutoff(with_event(model, event), threshold)


def _apply_inverse_function(model: Ensemble, wrapper: Any) -> Ensemble:
    transformer = wrapper.transformer_
    function = getattr(transformer, "inverse_func", transformer)
    if function is None:
        return model
    transform = model.transform
    if function not in (np.exp, np.expm1) or transform.link != "identity" or transform.non_negative:
        name = getattr(function, "__name__", type(function).__name__)
        raise UnsupportedModelError(
            f"Cannot import a TransformedTargetRegressor with {name}. Its inverse_func must be np.exp or np.expm1, "
            "after a model with no link of its own."
        )
    if model.is_standalone:
        statistics = model.tree.statistics and replace(model.tree.statistics, counts=None)
        tree = replace(model.tree, value=function(model.tree.value), statistics=statistics)
        return replace(model, trees=(tree,), legacy_fingerprint=None)
    transform = replace(transform, link="exp", minus_one=function is np.expm1)
    return replace(model, transform=transform, legacy_fingerprint=None)


def _read_calibration(imported: ImportedModel, wrapper: Any) -> Calibration:
    model = imported.model
    if len(model.schema.classes) != 2 or wrapper.method not in ("sigmoid", "isotonic"):
        raise UnsupportedModelError(
            "A CalibratedClassifierCV needs 2 classes and method 'sigmoid' or 'isotonic'; got "
            f"n_classes={len(model.schema.classes)}, method={wrapper.method!r}."
        )
    if model.transform.calibration or model.settings.bank_scale or model.transform.link == "softmax":
        raise UnsupportedModelError("Cannot import a calibration of a calibrated, scaled or softmax model.")
    classifier = wrapper.calibrated_classifiers_[0]
    (calibrator,) = classifier.calibrators
    kind, limit = _find_calibrator_input(classifier, wrapper.method)
    source: CalibrationInput = "score" if kind == "probability" else "log odds"
    if model.transform.link == "logistic":
        source = "probability" if kind == "probability" else "score"
    if wrapper.method == "isotonic":
        knots = calibrator.X_thresholds_.astype(float).tolist()
        outputs = calibrator.y_thresholds_.astype(float).tolist()
    else:
        knots = [0.0, 1.0] if kind == "probability" else [-limit, limit]
        outputs = [-(float(calibrator.a_) * knot + float(calibrator.b_)) for knot in knots]
    if outputs[0] > outputs[-1]:
        raise UnsupportedModelError("Cannot import a calibration that reverses the order of the model's scores.")
    return Calibration(source, tuple(knots), tuple(outputs), gives_log_odds=wrapper.method == "sigmoid")


def _find_calibrator_input(classifier: Any, method: str) -> tuple[str, float]:
    """Return whether the calibrator reads the "probability" or the "log odds", and the limit of the latter."""
    from sklearn import calibration

    if not hasattr(calibration, "_get_calibration_logits"):  # Before version 1.10.
        return ("log odds", 1e6) if hasattr(classifier.estimator, "decision_function") else ("probability", 1.0)
    if method == "isotonic":
        return "probability", 1.0
    is_float32 = "xgboost" in type(unwrap_estimator(classifier.estimator).final_step).__module__
    epsilon = float(np.finfo(np.float32 if is_float32 else np.float64).eps)
    return "log odds", math.log((1 - epsilon) / epsilon)


def _apply_calibration(model: Ensemble, calibration: Calibration) -> Ensemble:
    old = model.transform
    model = replace(model, legacy_fingerprint=None).with_settings(cutoff=None)
    if model.is_standalone:
        probability = calibration.apply(model.tree.value[:, 1])
        value = np.column_stack([1 - probability, probability])
        return replace(model, trees=(replace(model.tree, value=value, class_indices=value.argmax(axis=1)),))
    if old.link == "identity":  # A forest keeps only the score of class 1.
        trees = tuple(replace(tree, value=tree.value[:, 1:]) for tree in model.trees)
    else:
        sign = 1 if old.cutoff and old.cutoff.positive == 1 else -1
        trees = tuple(replace(tree, value=sign * tree.value + 0.0) for tree in model.trees)
        old = replace(old, base=(sign * old.base[0],))
    transform = OutputTransform(old.base[-1:], "logistic", old.scale, ScoreCutoff(1), calibration=calibration)
    model = replace(model, trees=trees, transform=transform)
    is_linear = calibration.gives_log_odds and calibration.input == "score" and old.link == "logistic"
    if is_linear and model.max_abs_score / old.scale < calibration.knots[1] and calibration.max_slope > 0:
        intercept = sum(calibration.outputs) / 2  # The knots are symmetric, and no score reaches them.
        scale = old.scale / calibration.max_slope
        base = (old.base[0] + intercept * scale,)
        return replace(model, transform=OutputTransform(base, "logistic", scale, ScoreCutoff(1)))
    calibrated = with_cutoff(with_event(model, 1), math.nextafter(0.5, 1))
    return with_event(calibrated, model.schema.event).with_settings(cutoff=None)
