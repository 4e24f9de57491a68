"""Converts a linear model over binned, one-hot or WoE columns, such as optbinning's Scorecard, to a scorecard."""

import copy
import math
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from treegen.errors import OptionError, UnsupportedModelError
from treegen.importers import conversion
from treegen.importers.conversion import ImportedModel, ReferencePredictor
from treegen.importers.numeric_cells import NumericCells, TooManyCellsError, find_cells
from treegen.importers.pipeline_evaluator import ModelInputs, PipelineEvaluator
from treegen.model.conditions import CategorySet, Interval
from treegen.model.ensemble import Ensemble
from treegen.model.formulas import AtomicFormula, combine_formulas, exclude_values
from treegen.model.output_transform import POINTS_PER_LOG_ODDS, POINTS_PER_LOG_RATE, OutputTransform, ScoreCutoff
from treegen.model.rule_trees import build_rule_tree
from treegen.model.schema import Feature
from treegen.model.settings import BankScale
from treegen.model.structure import Array
from treegen.utils.logging import log_warning

_MAX_BANDS = 2_000  # A column with more distinct contributions is not binned.

Band = tuple[list[AtomicFormula], Array]  # Alternative conditions, and their float64 (n_scores,) contribution.


def split_optbinning_scorecard(scorecard: Any) -> tuple[Any, Any]:
    """Return the binning step and the linear model of optbinning's `Scorecard`."""
    if getattr(scorecard, "estimator_", None) is None:
        raise OptionError("The Scorecard is not fitted.")
    binning = copy.copy(scorecard.binning_process_)
    binning.transform = partial(
        scorecard._transform,
        metric=None,
        metric_special=scorecard._metric_special,
        metric_missing=scorecard._metric_missing,
    )
    return binning, scorecard.estimator_


def describe_linear_model(estimator: Any) -> tuple[ImportedModel, ReferencePredictor]:
    """Return the model's inputs and link, without rules. `add_band_rules` adds those."""
    name = type(estimator).__name__
    if not hasattr(estimator, "coef_"):
        raise OptionError(f"The {name} is not fitted.")
    n_classes = len(getattr(estimator, "classes_", ()))
    if n_classes and not hasattr(estimator, "predict_proba"):
        raise UnsupportedModelError(f"Cannot import a {name}: it gives no probabilities.")
    if not n_classes and len(np.atleast_2d(estimator.coef_)) > 1:
        raise UnsupportedModelError(f"Cannot import a {name} with several outputs.")
    if n_classes == 2:
        transform = OutputTransform((0.0,), "logistic", POINTS_PER_LOG_ODDS, ScoreCutoff(1))
    elif n_classes:
        transform = OutputTransform((0.0,) * n_classes, "softmax", POINTS_PER_LOG_ODDS)
    elif type(getattr(getattr(estimator, "_base_loss", None), "link", None)).__name__ == "LogLink":
        transform = OutputTransform((0.0,), "exp", POINTS_PER_LOG_RATE)
    else:
        transform = OutputTransform((0.0,))
    base = np.broadcast_to(estimator.intercept_, len(transform.base)).astype(float) * transform.scale
    names = conversion.get_feature_names(estimator)
    columns = [conversion.build_numeric_column(name, allows_missing=False) for name in names]
    schema = conversion.build_schema(columns, n_classes)
    model = Ensemble(schema, (), replace(transform, base=tuple(base.tolist())), "scorecard")
    model = model.with_metadata(method=f"imported from scikit-learn's {name}")
    predict = estimator.predict_proba if n_classes else estimator.predict
    reference = ReferencePredictor("scikit-learn", predict, float_type=estimator.coef_.dtype.type)
    return ImportedModel(model, columns, hasattr(estimator, "feature_names_in_")), reference


def add_band_rules(imported: ImportedModel, estimator: Any, evaluator: PipelineEvaluator) -> ImportedModel:
    """Return the scorecard over the raw columns, with one rule for each band that has points."""
    weights = np.atleast_2d(estimator.coef_).T.astype(float) * imported.model.transform.scale  # (n_inputs, n_scores)
    used_inputs = np.flatnonzero(weights.any(axis=1)).tolist()
    sources = sorted({evaluator.lineages[index].source_index for index in used_inputs})
    for source in sources:
        _convert_dummy_column(evaluator, source)
    cells = _find_constant_cells(evaluator, sources, type(estimator).__name__)

    def compute_points(inputs: ModelInputs) -> Array:
        return np.nan_to_num(np.column_stack(list(inputs.values())) @ weights[list(inputs)]) + 0.0

    bands: list[Band] = []
    for source in sources:
        encoding = evaluator.compute_encoding(source)
        column = evaluator.raw_model.columns[source]
        if source in cells:
            points = compute_points(cells[source].inputs)
            special_values, numeric_bands = _build_numeric_bands(source, cells[source].upper_bounds, points)
            feature = replace(column.feature, special_values=special_values)
            evaluator.replace_column(source, replace(column, feature=feature))
            bands += numeric_bands
        else:
            assert encoding.categories is not None
            unseen = compute_points(encoding.unseen)[0] if encoding.unseen else None
            bands += _build_category_bands(source, compute_points(encoding.categories), unseen)
        missing = [compute_points(inputs)[0] for inputs in encoding.missing if inputs]
        bands += _build_missing_bands(source, column.feature, missing)

    columns = evaluator.list_raw_columns()
    schema = replace(imported.model.schema, features=tuple(column.feature for column in columns))
    trees = tuple(
        build_rule_tree(combine_formulas(schema, atoms, is_conjunction=False), points, number, schema)
        for number, (atoms, points) in enumerate((band for band in bands if band[1].any()), 1)
    )
    model = replace(imported.model, schema=schema, trees=trees)
    return replace(imported, model=model, columns=columns, has_feature_names=evaluator.raw_model.has_feature_names)


def _convert_dummy_column(evaluator: PipelineEvaluator, source: int) -> None:
    """Make the raw column a boolean if it reaches the model without binning, and the user's rows hold only 0 and 1."""
    column = evaluator.raw_model.columns[source]
    is_binned = all(evaluator.lineages[index].is_binned for index in evaluator.output_indices[source])
    if column.feature.kind == "number" and not is_binned:
        values = evaluator.fetch_user_numbers(source)
        if len(values) and np.isin(values, (0, 1)).all():
            feature = replace(column.feature, kind="boolean", categories=(0.0, 1.0))
            evaluator.replace_column(source, replace(column, feature=feature, labels=(0.0, 1.0), dtype=None))


def _find_constant_cells(evaluator: PipelineEvaluator, sources: list[int], model_name: str) -> dict[int, NumericCells]:
    columns = evaluator.raw_model.columns
    numeric_sources = [source for source in sources if not columns[source].feature.is_categorical]
    outputs = [index for source in numeric_sources for index in evaluator.output_indices[source]]
    try:
        return find_cells(evaluator, outputs, lambda _, values: (values + 0.0).view(np.int64), _MAX_BANDS)
    except TooManyCellsError as error:
        raise UnsupportedModelError(
            f"Cannot import a {model_name} that is linear in {columns[error.source].feature.name!r}. Bin or encode "
            "that column. If it holds only 0 and 1, give data."
        ) from None


def _build_numeric_bands(source: int, upper_bounds: Array, points: Array) -> tuple[tuple[float, ...], list[Band]]:
    """Return the special values, which are single numbers with points of their own, and the bands."""
    lower_bounds = [-math.inf, *upper_bounds[:-1].tolist()]
    cells = [Interval(low, high, False) for low, high in zip(lower_bounds, upper_bounds.tolist(), strict=True)]

    def merge_equal_cells(indices: list[int]) -> list[tuple[Interval, int]]:
        groups = (list(group) for _, group in groupby(indices, lambda index: points[index].tolist()))
        return [(Interval(cells[group[0]].low, cells[group[-1]].high, False), group[0]) for group in groups]

    specials = [(cell, index) for cell, index in merge_equal_cells(list(range(len(cells)))) if cell.is_point]
    special_values = tuple(cell.high for cell, _ in specials)
    ranges = merge_equal_cells([index for index, cell in enumerate(cells) if cell.high not in special_values])
    bands = [(exclude_values(source, cell, special_values), points[index]) for cell, index in ranges]
    return special_values, bands + [([AtomicFormula(source, cell)], points[index]) for cell, index in specials]


def _build_category_bands(source: int, points: Array, unseen_points: Array | None) -> list[Band]:
    codes_by_points: dict[tuple[float, ...], set[int]] = {}
    for code, row in enumerate(points.tolist()):
        codes_by_points.setdefault(tuple(row), set()).add(code)
    conditions = {key: CategorySet(frozenset(codes), False, False) for key, codes in codes_by_points.items()}
    if unseen_points is not None:
        key = tuple(unseen_points.tolist())
        conditions[key] = CategorySet(frozenset(range(len(points))) - codes_by_points.get(key, set()), True, False)
    return [([AtomicFormula(source, condition)], np.array(key)) for key, condition in conditions.items()]


def _build_missing_bands(source: int, feature: Feature, points: list[Array]) -> list[Band]:
    if any((other != points[0]).any() for other in points):
        raise UnsupportedModelError(
            f"The model distinguishes None from NaN in the object column {feature.name!r}, but treegen reads both as "
            "missing. Fit the pipeline with NaN for every missing value."
        )
    missing = CategorySet(frozenset(), False, True) if feature.is_categorical else Interval(math.inf, math.inf, True)
    return [([AtomicFormula(source, missing)], row) for row in points[:1]]


def apply_optbinning_scale(imported: ImportedModel, scorecard: Any) -> ImportedModel:
    """Return the model on the points scale of optbinning's `scorecard`, if that is a bank's scale."""
    model = imported.model
    if scorecard.scaling_method != "pdo_odds" or scorecard.reverse_scorecard or model.transform.link != "logistic":
        if scorecard.scaling_method:
            log_warning("The probabilities are the Scorecard's, but the points are on treegen's default scale.")
        return imported
    if scorecard.rounding:
        log_warning("The points are the Scorecard's before rounding, from which it computes its probabilities.")
    parameters = scorecard.scaling_method_params
    scale = BankScale(*(float(parameters[key]) for key in ("scorecard_points", "odds", "pdo")))
    factor = -scale.points_per_log_odds / model.transform.scale  # The points are now for class 0.
    offset = scale.even_odds_score
    base = offset + factor * model.transform.base[0]
    transform = OutputTransform((base,), "logistic", scale.points_per_log_odds, ScoreCutoff(0, offset, True), offset)
    trees = tuple(replace(tree, value=factor * tree.value + 0.0) for tree in model.trees)
    model = replace(model, trees=trees, transform=transform).with_schema(replace(model.schema, event=1))
    return replace(imported, model=model.with_settings(bank_scale=scale), has_fixed_event=True)
