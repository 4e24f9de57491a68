"""Imports a file or estimator of another library: converts it, validates it against the library and finalizes it."""

import importlib.util
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from treegen.analysis.band_counts import count_bands, with_band_counts
from treegen.analysis.drift.baseline import compute_baseline
from treegen.data.arrow_arrays import factorize_column, is_dictionary_encoded
from treegen.data.column_types import find_table_types, with_column_types
from treegen.data.encoding import encode_inputs
from treegen.data.io.reader import is_path, read_table
from treegen.data.table import Table, is_sparse
from treegen.errors import CorruptModelError, OptionError, TreegenError, UnsupportedModelError, format_plural
from treegen.importers import conversion, schema_adaptation
from treegen.importers import lightgbm as lightgbm_model
from treegen.importers import xgboost as xgboost_model
from treegen.importers.conversion import DistinctValues, ImportedColumn, ImportedModel, ReferencePredictor
from treegen.importers.schema_adaptation import add_missing_markers, convert_boolean_features, infer_event, read_labels
from treegen.importers.split_rewriting import rewrite_splits
from treegen.importers.validation import check_converted_rows, check_probes, check_raw_rows
from treegen.inference.predictor import Predictions
from treegen.inference.table_predictor import read_model_table
from treegen.model.bands import has_bins
from treegen.model.ensemble import Ensemble
from treegen.model.event import with_event
from treegen.model.metadata import CheckResult
from treegen.model.schema import Label
from treegen.options import ReadOptions
from treegen.serialization import model_file
from treegen.serialization.integrity import ModelIntegrityError
from treegen.training.finishing import strip_unused_features
from treegen.utils.logging import collect_warnings, log_warning
from treegen.utils.output import StrPath

_RATE_OBJECTIVES = ("reg:logistic", "cross_entropy", "xentropy")


class ImportRequest(NamedTuple):
    """The user's arguments to an import."""

    target: str | None
    classes: Sequence[Label] | None
    event: Label | None
    data: Any  # The user's path or object, unconverted.
    table: Table | None
    read_options: ReadOptions

    @staticmethod
    def from_arguments(
        target: str | None, classes: Sequence[Label] | None, event: Label | None, data: Any, options: dict[str, Any]
    ) -> ImportRequest:
        read_options = ReadOptions.from_kwargs(options)
        # The model keeps --missing for every later table, so that option needs no file now.
        file_options = read_options if is_path(data) else replace(read_options, missing=())
        if data is None:
            file_options.reject_file_options("an import without --data")
        table = None if data is None else read_table(data, file_options)
        return ImportRequest(target, classes, event, data, table, read_options)


def import_model(model: Any, request: ImportRequest) -> Ensemble:
    return import_file(model, request) if isinstance(model, str | os.PathLike) else import_estimator(model, request)


def import_file(path: StrPath, request: ImportRequest) -> Ensemble:
    """Import the model file at `path`. Parsing does not need the library, but validation does."""
    content = model_file.read_model_bytes(path)
    library = model_file.detect_library(content)
    if library is None:
        raise UnsupportedModelError(f"Cannot import {path}: {_describe_unsupported_format(content)}")
    if library == "CatBoost":
        return _import_catboost_file(path, request, is_json=not content.startswith(b"CBM1"))
    with collect_warnings() as messages:
        with _wrap_parse_errors(str(path), library):
            distinct_values = _collect_distinct_values(request.table)
            if library == "LightGBM":
                imported = lightgbm_model.read_model(content.decode(), distinct_values)
            else:
                document = xgboost_model.parse_document(content)
                missing = _resolve_missing_value(xgboost_model.read_stored_missing_value(document), request.data)
                imported = xgboost_model.read_model(document, distinct_values, stop_at_best=True, missing=missing)
            model_file.check_ensemble(imported.model)
        if importlib.util.find_spec(library.lower()) is None:
            remedy = f"install treegen with its [{library.lower()}] extra."
            if request.table is not None:
                raise OptionError(f"To check the import on your rows, {remedy}")
            log_warning(f"The import was not checked against {library}. For that, {remedy}")
            return _finalize_import(imported, None, request, messages)
        with _wrap_parse_errors(str(path), library):
            if library == "LightGBM":
                reference = lightgbm_model.build_reference(lightgbm_model.load_booster(content.decode()))
            else:
                reference = xgboost_model.build_reference(xgboost_model.load_booster(content), imported.model, missing)
        return _finalize_import(imported, reference, request, messages)


def _import_catboost_file(path: StrPath, request: ImportRequest, *, is_json: bool) -> Ensemble:
    if importlib.util.find_spec("catboost") is None:
        raise OptionError(f"To read {path}, install treegen with its [catboost] extra.")
    from treegen.importers import catboost as catboost_model

    with _wrap_parse_errors(str(path), "CatBoost"):
        model = catboost_model.load_user_file(str(path), is_json=is_json)
    return import_estimator(model, request)


def _resolve_missing_value(missing: float | None, data: Any) -> float:
    """Return the value that XGBoost treats as missing. For sparse `data` it is 0, the value of implicit entries."""
    if missing is not None and not math.isnan(missing):
        return missing
    return 0.0 if is_sparse(data) else math.nan


def _describe_unsupported_format(content: bytes) -> str:
    if content.startswith(b"\x80"):
        return (
            "it is a pickle, which can run any code, so treegen never opens one. Load it yourself, and pass the model "
            "to treegen.from_sklearn, from_lightgbm or from_xgboost."
        )
    if content.startswith((b"binf", b"bs64")) or re.search(rb"\x00{7}(gbtree|dart|gblinear)", content[:400]):
        return (
            "it is in XGBoost's old binary format. Load it with XGBoost 3.0 or earlier, and convert it with "
            "save_model('model.json')."
        )
    return "it is neither LightGBM's text, XGBoost's JSON or UBJSON, nor CatBoost's file, as save_model writes them."


@contextmanager
def _wrap_parse_errors(name: str, library: str) -> Iterator[None]:
    """Convert the exceptions that an absent, mistyped or truncated field causes to `CorruptModelError`."""
    prefix = f"{name} is damaged, or is not a complete {library} model"
    try:
        yield
    except ModelIntegrityError as error:
        raise CorruptModelError(f"{prefix}: {error}.") from error
    except TreegenError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise CorruptModelError(f"{prefix}: a field is absent or malformed.") from error


def import_estimator(estimator: Any, request: ImportRequest) -> Ensemble:
    steps: list[Any] = []
    wrappers: list[Any] = []
    final_step = estimator
    if not _detect_libraries(estimator).isdisjoint(["sklearn", "optbinning"]):
        from treegen.importers import sklearn_wrappers

        steps, final_step, wrappers = sklearn_wrappers.unwrap_estimator(estimator)
    with collect_warnings() as messages:
        imported, reference = _convert_estimator(final_step, _build_final_request(request, steps, final_step))
        if getattr(final_step, "class_weight", None) is not None:
            imported = replace(imported, is_reweighted=True)
        if len(imported.model.schema.classes) == len(getattr(final_step, "classes_", ())) > 0:
            schema = replace(imported.model.schema, classes=tuple(np.asarray(final_step.classes_).tolist()))
            imported = replace(imported, model=imported.model.with_schema(schema))
        if steps or _is_linear_model(final_step):
            imported, reference = _inline_pipeline_steps(imported, reference, steps, final_step, request.table)
        is_plain = not (steps or wrappers) and "catboost" in _detect_libraries(estimator)
        predict = conversion.get_output_function(estimator) if hasattr(estimator, "fit") and not is_plain else None
        for wrapper in wrappers:
            imported, reference = sklearn_wrappers.apply_wrapper(imported, reference, wrapper)
        if wrappers and predict:
            reference = replace(reference, predict=predict, predict_leaves=None, preprocess=lambda table: table)
        return _finalize_import(imported, reference, request, messages, predict)


def _detect_libraries(estimator: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(estimator).__mro__}


def _is_linear_model(estimator: Any) -> bool:
    return type(estimator).__module__.startswith("sklearn.linear_model")


def _build_final_request(request: ImportRequest, steps: list[Any], final_step: Any) -> ImportRequest:
    """Return `request` with the rows that the final step reads. Only CatBoost needs those after a step."""
    if not steps:
        return request
    if "catboost" not in _detect_libraries(final_step) or not hasattr(request.data, "shape"):
        return request._replace(data=None, table=None)
    from treegen.importers.pipeline_evaluator import apply_steps

    data = apply_steps(steps, request.data) if final_step.get_cat_feature_indices() else None
    return request._replace(data=data, table=None if data is None else read_table(data, ReadOptions()))


def _convert_estimator(estimator: Any, request: ImportRequest) -> tuple[ImportedModel, ReferencePredictor]:
    libraries = _detect_libraries(estimator)
    name = type(estimator).__name__
    if "catboost" in libraries:
        from treegen.importers import catboost as catboost_model

        with _wrap_parse_errors(f"The {name}", "CatBoost"):
            return catboost_model.convert_model(estimator, _collect_distinct_values(request.table))
    if "interpret" in libraries:
        from treegen.importers import ebm

        return ebm.convert_estimator(estimator, _collect_distinct_values(request.table))
    if _is_linear_model(estimator):
        from treegen.importers import additive

        return additive.describe_linear_model(estimator)
    if libraries.isdisjoint(["lightgbm", "xgboost", "sklearn"]):
        raise UnsupportedModelError(
            f"Cannot import a {name}: it is not a model of LightGBM, XGBoost, CatBoost or scikit-learn."
        )
    if "treegen" in libraries:
        return _convert_treegen_estimator(estimator)
    if libraries.isdisjoint(["lightgbm", "xgboost"]):
        from treegen.importers import sklearn as sklearn_model

        with _wrap_parse_errors(f"The {name}", "scikit-learn"):
            return sklearn_model.convert_estimator(estimator)

    is_wrapper = hasattr(estimator, "fit")
    if is_wrapper and not estimator.__sklearn_is_fitted__():
        raise OptionError(f"The {name} is not fitted.")
    if callable(getattr(estimator, "objective", None)):
        raise UnsupportedModelError(f"Cannot import a {name} with a custom objective.")
    distinct_values = _collect_distinct_values(request.table)
    with _wrap_parse_errors(f"The {name}", "LightGBM" if "lightgbm" in libraries else "XGBoost"):
        if "lightgbm" in libraries:
            booster = estimator.booster_ if is_wrapper else estimator
            # `model_to_string` stops at the best iteration.
            imported = lightgbm_model.read_model(booster.model_to_string(), distinct_values)
            reference = lightgbm_model.build_reference(booster)
        else:
            booster = estimator.get_booster() if is_wrapper else estimator
            missing = _resolve_missing_value(estimator.missing if is_wrapper else None, request.data)
            document = xgboost_model.parse_document(bytes(booster.save_raw("ubj")))
            imported = xgboost_model.read_model(document, distinct_values, stop_at_best=is_wrapper, missing=missing)
            reference = xgboost_model.build_reference(booster, imported.model, missing)
    if is_wrapper and not hasattr(estimator, "predict_proba") and estimator.objective in _RATE_OBJECTIVES:
        log_warning(
            f"The {name} predicts a rate, which the import gives as the probability of class 1, in predict_proba."
        )
        return replace(imported, model=with_event(imported.model, 1)), reference
    if is_wrapper and hasattr(estimator, "predict_proba") != bool(imported.model.schema.classes):
        raise UnsupportedModelError(f"Cannot import a {name}: objective={estimator.objective!r} is for another task.")
    return imported, reference


def _convert_treegen_estimator(estimator: Any) -> tuple[ImportedModel, ReferencePredictor]:
    if not hasattr(estimator, "model_"):
        raise OptionError(f"The {type(estimator).__name__} is not fitted.")
    model: Ensemble = estimator.model_.ensemble
    features = {feature.name: feature for feature in model.schema.features}
    columns = []
    for name in conversion.get_feature_names(estimator):  # Training may have dropped some.
        feature = features.get(name)
        if feature is None or (feature.is_categorical and not feature.categories):
            columns.append(conversion.build_numeric_column(name))
        else:
            columns.append(ImportedColumn(feature, tuple(map(feature.get_category, range(len(feature.categories))))))
    model = conversion.reindex_features(model, [column.feature for column in columns])
    reference = ReferencePredictor("treegen", estimator.predict_proba if model.schema.classes else estimator.predict)
    return ImportedModel(model, columns, hasattr(estimator, "feature_names_in_")), reference


def _inline_pipeline_steps(
    imported: ImportedModel, reference: ReferencePredictor, steps: list[Any], final_step: Any, table: Table | None
) -> tuple[ImportedModel, ReferencePredictor]:
    from treegen.importers import additive, sklearn_pipeline
    from treegen.importers.pipeline_evaluator import PipelineEvaluator, apply_steps

    try:
        evaluator = PipelineEvaluator(imported, steps, table, sparse_is_missing=reference.sparse_is_missing)
        if _is_linear_model(final_step):
            imported = additive.add_band_rules(imported, final_step, evaluator)
        else:
            imported = sklearn_pipeline.inline_steps(imported, evaluator)
    except TreegenError:
        raise
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedModelError(f"The pipeline's steps fail on synthetic rows: {reason}") from error
    return imported, replace(reference, preprocess=lambda inputs: apply_steps(steps, inputs))


def _collect_distinct_values(table: Table | None) -> conversion.ValuesByColumn:
    if table is None:
        return {}
    distinct_values = {}
    for index, name in enumerate(table.names):
        column = table.fetch_column(index)
        is_nested = not isinstance(column, np.ndarray) and pa.types.is_nested(column.type)
        values = [] if is_nested else factorize_column(column)[0].to_pylist()
        non_missing = [value for value in values if not conversion.is_missing(value)]
        distinct_values[name] = DistinctValues(non_missing, is_dictionary_encoded(column))
    return distinct_values


def _finalize_import(
    imported: ImportedModel,
    reference: ReferencePredictor | None,
    request: ImportRequest,
    messages: list[str],
    predict: Callable[[Any], Any] | None = None,
) -> Ensemble:
    """Validate `imported` and apply `request`. `predict` is the user's estimator's `predict_proba` or `predict`."""
    model = imported.model.with_metadata(columns=tuple(column.feature.name for column in imported.columns))
    model = replace(model, trees=tuple(rewrite_splits(model.trees, lambda index, tree: {}, "its splits")))
    imported = replace(imported, model=model)
    checks = [check_probes(imported, reference)] if reference else []

    has_rows = request.table and request.table.n_rows
    table = read_model_table(model, request.table, request.read_options) if has_rows else None
    classes = _resolve_classes(model, request)
    schema = replace(model.schema, target=request.target or model.schema.target, classes=classes)
    model = convert_boolean_features(_renumber_rules(model).with_schema(schema), imported.columns, table)
    model = add_missing_markers(model, request.read_options.missing, table)
    predictions = None
    if table and reference:
        encoded = encode_inputs(model.schema, imported.model.input_indices, table)
        predictions = Predictions(model, encoded, table.n_rows)
        checks = [_check_user_rows(checks[0], imported, reference, predictions, request._replace(table=table), predict)]
        baseline = compute_baseline(model, encoded, table.n_rows, None, weights_are_counts=False)
        model = with_column_types(model.with_metadata(population=baseline), find_table_types(model, table))

    labels = read_labels(model, table)
    if predictions and labels is not None and request.classes is not None:
        schema_adaptation.check_class_order(predictions, labels)
    if request.event is not None:
        model = _override_event(model, model.schema.find_class_index(request.event))
    elif not imported.has_fixed_event:
        model = with_event(model, infer_event(model, predictions, labels, is_reweighted=imported.is_reweighted))
    if predictions and labels is not None and model.schema.event is not None and has_bins(model):
        is_labeled = (labels >= 0).astype(float)
        model = with_band_counts(model, count_bands(model, predictions, labels, is_labeled))

    pairs = zip(model.schema.features, imported.columns, strict=True)
    features = [feature for feature, column in pairs if not column.is_dropped]
    model = strip_unused_features(conversion.reindex_features(model, features))
    return model.with_metadata(notes=(*model.metadata.notes, *map(str, messages)), checks=tuple(checks))


def _override_event(model: Ensemble, event: int) -> Ensemble:
    if model.schema.event in (None, event):
        return with_event(model, event)
    if model.settings.bank_scale:
        raise OptionError(
            f"On this scorecard's scale, the event is {model.schema.classes[1 - event]!r}. Leave out --event."
        )
    return with_event(model, event).with_settings(cutoff=None)  # The predictions stay, but the cutoff was the other's.


def _check_user_rows(
    check: CheckResult,
    imported: ImportedModel,
    reference: ReferencePredictor,
    predictions: Predictions,
    request: ImportRequest,
    predict: Callable[[Any], Any] | None,
) -> CheckResult:
    """Return `check` with the user's rows added. The library gets the user's own object wherever it accepts that."""
    table = request.table
    assert table is not None
    details = list(check.details)
    if not is_path(request.data):
        data = request.data
        names = [column.feature.name for column in imported.columns]
        if hasattr(data, "iloc") and set(names).issubset(table.names):
            data = data.iloc[:, [table.names.index(name) for name in names]]
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = (predict or reference.predict)(data)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            reason = str(error).partition("\n")[0][:200]
            details.append(f"Converted first: {reference.library} refuses the rows as they were given ({reason}).")
        else:
            check_raw_rows(predictions, reference, outputs, table)
            return msgspec.structs.replace(check, rows=table.n_rows)
    else:
        details.append(f"Converted first: {reference.library} got the file's values as treegen read them.")
    row_count = check_converted_rows(imported, reference, predictions.columns, table)
    if row_count < table.n_rows:
        skipped = format_plural(table.n_rows - row_count, "row")
        details.append(f"Not compared: {skipped} that {reference.library} would refuse.")
    return msgspec.structs.replace(check, rows=row_count, details=tuple(details))


def _resolve_classes(model: Ensemble, request: ImportRequest) -> tuple[Label, ...]:
    model_classes = model.schema.classes
    if request.classes is None:
        return model_classes
    classes = tuple(label.item() if isinstance(label, np.generic) else label for label in request.classes)
    if not model_classes:
        raise OptionError(f"This model predicts a number, so it has no classes to name; got --classes {classes!r}.")
    if len(classes) != len(model_classes) or len(set(classes)) < len(model_classes) or len(set(map(type, classes))) > 1:
        raise OptionError(f"--classes requires {len(model_classes)} different labels of one type; got {classes!r}.")
    return classes


def _renumber_rules(model: Ensemble) -> Ensemble:
    """Replace the library's leaf IDs, used for validation, with default rule numbers, except in a scorecard."""
    if not model.has_points:
        return replace(model, trees=tuple(replace(tree, explicit_rule_numbers=None) for tree in model.trees))
    if any(len(tree.rule_leaves) > 1 for tree in model.trees):
        raise UnsupportedModelError("Cannot import a scorecard after these steps: a rule would split into several.")
    return replace(model, trees=tuple(tree for tree in model.trees if tree.rule_leaves))
