"""Building a `TrainingConfig` from `TrainOptions`. Each algorithm is a preset of the same grower."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from treegen.data.dataset import Dataset
from treegen.errors import OptionError
from treegen.metrics.deviance import compute_prediction_term
from treegen.model.schema import Label, Schema
from treegen.model.settings import ModelSettings
from treegen.model.structure import Array
from treegen.options import REGRESSION_CRITERIA, Criterion, TrainOptions
from treegen.training.config import LossName, TrainingConfig
from treegen.training.tree.kernels.records import WEIGHT_TOLERANCE, SplitSettings

PruningMethod = Literal["none", "cv", "complexity", "pessimistic"]

IMBALANCE_THRESHOLD = 0.05  # If the minority classes sum to a smaller fraction, the error count is a poor loss.
MIN_LEAF_FOR_MEANS = 5  # The rows that a leaf needs to estimate a mean or a probability.
MIN_LEAF_SQRT_FACTOR = 0.6  # For `auto`, min_leaf is this × noise × √n_rows, up to MIN_LEAF_CAP.
MIN_LEAF_CAP = 50
DEFAULT_NOISE = 0.5
MAX_SMOOTHING = 20.0  # In rows.


@dataclass(frozen=True)
class AlgorithmPreset:
    name: str
    criterion: Criterion
    pruning: PruningMethod
    settings: SplitSettings
    use_features_once: bool = False
    collapse_subtrees: bool = False  # Even without pruning, collapse subtrees that do not reduce training errors.


_C45_SETTINGS = SplitSettings(
    multiway=True,
    fractional_rows=True,
    average_gain_guard=True,
    mdl_correction=True,
    scaled_min_leaf=True,
    two_large_branches=True,
    min_leaf=2.0,
    min_error=WEIGHT_TOLERANCE,
)
_AUTO_SETTINGS = SplitSettings(allow_zero_gain=True, cut_penalty=0.25, category_penalty=1.0)
PRESETS = {
    "auto": AlgorithmPreset("auto", "entropy", "cv", _AUTO_SETTINGS),
    "cart": AlgorithmPreset("CART", "gini", "cv", SplitSettings(allow_zero_gain=True)),
    "id3": AlgorithmPreset("ID3", "entropy", "none", SplitSettings(multiway=True), use_features_once=True),
    "c45": AlgorithmPreset("C4.5", "gain-ratio", "pessimistic", _C45_SETTINGS, collapse_subtrees=True),
}


class DatasetSummary(NamedTuple):
    class_sizes: Array  # float64 (n_classes,): the weight of each class. For regression, (1,): the total weight.
    is_weighted: bool  # Whether the kernels may see a row weight other than 1.
    duplicates_per_row: float = 1.0  # The weight of one independent observation.
    noise: float = DEFAULT_NOISE  # The fraction of the root's loss that no tree explains.


def resolve_criterion(options: TrainOptions, schema: Schema) -> Criterion:
    return (
        options.deviance
        or options.criterion
        or ("squared-error" if schema.is_regression else PRESETS[options.algorithm].criterion)
    )


def resolve_pruning(options: TrainOptions) -> PruningMethod:
    if options.complexity is not None:
        return "complexity"
    if options.prune != "auto":
        return options.prune
    return "pessimistic" if options.confidence is not None else PRESETS[options.algorithm].pruning


def build_config(
    data: Dataset, options: TrainOptions, duplicates_per_row: float = 1.0, noise: float = DEFAULT_NOISE
) -> TrainingConfig:
    if data.schema.is_regression:
        class_sizes = np.array([data.weights.sum()])
    else:
        class_sizes = np.bincount(data.y, data.weight, len(data.schema.classes)).astype(float)
    fractional = PRESETS[options.algorithm].settings.fractional_rows
    is_weighted = data.weight is not None or (fractional and any(np.isnan(column).any() for column in data.columns))
    summary = DatasetSummary(class_sizes, is_weighted, duplicates_per_row, noise)
    config = build_config_from_summary(options, data.schema, summary)
    if options.deviance is None:
        return config
    offset = -np.average(compute_prediction_term(options.deviance, data.y, data.y), weights=data.weights)
    return replace(config, deviance=options.deviance, deviance_offset=float(offset))


def build_config_from_summary(options: TrainOptions, schema: Schema, summary: DatasetSummary) -> TrainingConfig:
    _validate_options(options, schema)
    preset = PRESETS[options.algorithm]
    criterion = resolve_criterion(options, schema)
    class_sizes = summary.class_sizes[: len(schema.classes)]
    class_weight = normalize_class_weights(parse_class_weights(options, schema), class_sizes)
    costs = build_cost_matrix(options, schema)
    is_uniform = costs is None and bool((class_weight == 1).all())
    loss = _select_loss(options, schema, summary, is_uniform=is_uniform)
    min_leaf = _resolve_min_leaf(options, loss, summary)
    settings = preset.settings._replace(
        entropy=criterion in ("entropy", "gain-ratio"),
        gain_ratio=criterion == "gain-ratio",
        regression=schema.is_regression,
        poisson=criterion == "poisson",
        gamma=criterion == "gamma",
        unweighted=is_uniform and not summary.is_weighted,
        cut_penalty=preset.settings.cut_penalty * summary.duplicates_per_row,
        category_penalty=preset.settings.category_penalty * summary.duplicates_per_row,
        min_leaf=min_leaf,
        min_split=float(options.min_split or 0),
        min_gain=options.min_gain or 0.0,
    )
    smoothing = 0.0
    if options.algorithm == "auto" and options.metric == "auto" and not schema.is_regression:
        # At most min_leaf, so that a pure leaf keeps its predicted class.
        smoothing = min(MAX_SMOOTHING * summary.duplicates_per_row, max(min_leaf, 1.0))
    return TrainingConfig(
        schema,
        settings,
        class_weight,
        costs,
        loss,
        brier_fallback=loss == "zero-one" and options.prune == "auto",
        max_depth=options.max_depth,
        max_leaves=options.max_leaves,
        use_features_once=preset.use_features_once,
        try_gain_ratio=options.algorithm == "auto" and options.criterion is None and not schema.is_regression,
        smoothing=smoothing,
        duplicates_per_row=summary.duplicates_per_row,
    )


def _select_loss(options: TrainOptions, schema: Schema, summary: DatasetSummary, *, is_uniform: bool) -> LossName:
    pruning = resolve_pruning(options)
    sizes = summary.class_sizes
    if schema.is_regression:
        return "squared-error"
    if options.algorithm == "auto" and pruning == "none":
        return "log"  # Error counts would tie, and leave part of --max-leaves unused.
    if options.costs:
        return "cost"
    if options.algorithm == "auto" and options.metric == "auto" and pruning != "pessimistic":
        return "log"
    is_imbalanced = len(sizes) > 1 and sizes.max() > (1 - IMBALANCE_THRESHOLD) * sizes.sum()
    return "brier" if is_imbalanced and is_uniform and pruning == "cv" and options.prune == "auto" else "zero-one"


def _resolve_min_leaf(options: TrainOptions, loss: LossName, summary: DatasetSummary) -> float:
    sizes = summary.class_sizes
    total = float(sizes.sum())
    default = PRESETS[options.algorithm].settings.min_leaf
    if isinstance(options.min_leaf, str):
        return float(max(1, math.ceil(total * float(options.min_leaf.removesuffix("%")) / 100 - WEIGHT_TOLERANCE)))
    if options.min_leaf:
        return float(options.min_leaf)
    if resolve_pruning(options) != "cv":
        return default
    n_rows = total / summary.duplicates_per_row
    if options.algorithm == "auto" and options.metric == "auto":
        min_leaf = min(MIN_LEAF_SQRT_FACTOR * summary.noise * math.sqrt(n_rows), MIN_LEAF_CAP)
        if loss == "squared-error":
            min_leaf = max(min_leaf, min(MIN_LEAF_FOR_MEANS * 2 * summary.noise, MIN_LEAF_FOR_MEANS, n_rows / 5))
        else:  # A class of median size must be able to fill a leaf, even with rows held out for validation.
            min_leaf = min(min_leaf, np.median(sizes[sizes > 0]) / summary.duplicates_per_row / 4)
        return float(round(min_leaf) * summary.duplicates_per_row)
    if loss in ("squared-error", "brier") and n_rows >= 20 * MIN_LEAF_FOR_MEANS:
        return float(MIN_LEAF_FOR_MEANS)
    return default


def _validate_options(options: TrainOptions, schema: Schema) -> None:
    if options.metric != "auto" and options.algorithm != "auto":
        raise OptionError(f"--metric {options.metric} requires --algorithm auto; got --algorithm {options.algorithm}.")
    if options.complexity is not None and (options.prune != "auto" or options.confidence is not None):
        raise OptionError(
            f"--complexity {options.complexity} is itself a way of pruning: omit --prune and --confidence."
        )
    if options.confidence is not None and options.prune not in ("auto", "pessimistic"):
        raise OptionError(
            f"--confidence {options.confidence} requires pessimistic pruning, not --prune {options.prune}."
        )
    if not schema.is_regression:
        if options.criterion == "squared-error":
            raise OptionError(f"--criterion squared-error is for regression, but {schema.target!r} is read as classes.")
        return
    needs_classes = {
        PRESETS[options.algorithm].name: options.algorithm in ("id3", "c45"),
        f"The criterion {options.criterion}": options.criterion not in (None, *REGRESSION_CRITERIA),
        "Pessimistic pruning": resolve_pruning(options) == "pessimistic",
        "--metric accuracy": options.metric == "accuracy",
        "--class-weight": options.class_weight is not None,
        "--costs": options.costs is not None,
    }
    for subject, is_set in needs_classes.items():
        if is_set:
            raise OptionError(
                f"{subject} needs classes, but {schema.target!r} is read as a regression target. "
                "Omit it or, if the values are classes, pass --task classification."
            )


def _parse_positive_number(value: Any, subject: str) -> float:
    try:
        number = float(value)
    except TypeError, ValueError:
        number = np.nan
    if not 0 < number < 1e100:
        raise OptionError(f"{subject} must be a number above 0, not {value!r}.")
    return number


def parse_class_weights(options: TrainOptions, schema: Schema) -> Literal["balanced"] | tuple[float, ...] | None:
    """Return `options.class_weight` as `ModelSettings.class_weights` stores it."""
    if not options.class_weight:
        return None
    if not isinstance(options.class_weight, Mapping):
        return "balanced"
    weights = [1.0] * len(schema.classes)
    for label, weight in options.class_weight.items():
        weights[schema.find_class_index(label)] = _parse_positive_number(weight, f"The weight of class {label!r}")
    return tuple(weights)


def normalize_class_weights(class_weights: str | tuple[float, ...] | None, class_sizes: Array) -> Array:
    """Return float64 (n_classes,) weights that leave the total of `class_sizes` unchanged."""
    if class_weights is None:
        return np.ones(len(class_sizes))
    if class_weights == "balanced":
        weights = 1 / np.where(class_sizes > 0, class_sizes, class_sizes.max())
    else:
        weights = np.array(class_weights)
    return weights * class_sizes.sum() / (weights @ class_sizes)


def build_settings(options: TrainOptions, schema: Schema) -> ModelSettings:
    """Return the settings that follow from `options` alone. Learners add those that depend on the rows."""
    monotone: dict[str, Any] = dict(options.monotone or {})
    is_tree = options.algorithm in PRESETS
    clips_outliers = not is_tree or (options.algorithm == "auto" and resolve_pruning(options) != "none")
    return ModelSettings(
        cutoff=options.cutoff,
        monotone={feature.name: monotone[feature.name] for feature in schema.features if feature.name in monotone},
        class_weights=parse_class_weights(options, schema),
        fractional_rows=is_tree and PRESETS[options.algorithm].settings.fractional_rows,
        clip_outliers=schema.is_regression and clips_outliers and not options.deviance,
        deviance=options.deviance,
    )


def build_cost_matrix(options: TrainOptions, schema: Schema) -> Array | None:
    if not options.costs:
        return None
    costs = 1 - np.eye(len(schema.classes))
    for pair, cost in options.costs.items():
        true, predicted = (schema.find_class_index(label) for label in _parse_class_pair(pair, schema))
        if true == predicted:
            raise OptionError(f"--costs requires two different classes, but {pair!r} names one class twice.")
        costs[true, predicted] = _parse_positive_number(cost, f"The cost of {pair!r}")
    return costs


def _parse_class_pair(key: Any, schema: Schema) -> tuple[Label, Label]:
    if isinstance(key, tuple) and len(key) == 2:
        return key
    text = str(key)
    names = {str(label) for label in schema.classes}
    pairs = [(text[:i], text[i + 1 :]) for i, character in enumerate(text) if character == ":"]
    if not pairs:
        raise OptionError(f"A key of --costs must be TRUE:PREDICTED or, in Python, a pair; got {key!r}.")
    return next((pair for pair in pairs if names.issuperset(pair)), pairs[0])  # A label may contain a colon.


def select_classes(probabilities: Array, costs: Array | None) -> Array:
    """Return the class index with the least expected cost for each row of `probabilities` (n_rows, n_classes)."""
    return probabilities.argmax(axis=1) if costs is None else (probabilities @ costs).argmin(axis=1)
