"""Training a model from a path, a table or a database relation."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from treegen.analysis.drift.baseline import attach_baseline, compute_database_baseline
from treegen.codegen.escaping import escape_table_name, reserve_unique_name
from treegen.data.column_types import find_table_types, with_column_types
from treegen.data.dataset import Dataset
from treegen.data.io.reader import read_table
from treegen.data.preparation import prepare_dataset
from treegen.data.row_hashes import hash_sample_rows
from treegen.data.screening import has_target_leakage
from treegen.data.summary_rows import drop_summary_rows
from treegen.data.table import Table
from treegen.errors import OptionError
from treegen.model.ensemble import Ensemble
from treegen.model.tree import InitialTree
from treegen.options import ReadOptions, TrainOptions
from treegen.training.finishing import finalize_model
from treegen.training.option_checks import RULE_ALGORITHMS, check_options
from treegen.training.presets import build_cost_matrix
from treegen.training.rule_list.fit import fit_rule_list
from treegen.training.scorecard.fit import fit_scorecard
from treegen.training.tree.constraints import check_monotone, constrain_new_tree, resolve_monotone_features
from treegen.training.tree.fit import build_tree_model, fit_tree, refit_new_tree
from treegen.utils.logging import collect_warnings, log_warning, report_progress

if TYPE_CHECKING:
    from treegen.database.relation import Relation


class TrainRequest(NamedTuple):
    target: Any  # A column name, or one value per row.
    options: TrainOptions
    weights: Any = None  # One value per row. A column name goes in `options.weight`.

    @staticmethod
    def from_keywords(target: Any, keywords: Mapping[str, Any]) -> TrainRequest:
        if target is None:
            raise OptionError("target is None. Pass the name of the column to predict, as --target or target=.")
        kwargs = dict(keywords)
        if _is_array_like(kwargs.get("weight")):
            return TrainRequest(target, TrainOptions.from_kwargs(kwargs | {"weight": None}), kwargs["weight"])
        return TrainRequest(target, TrainOptions.from_kwargs(kwargs))


class TrainResult(NamedTuple):
    model: Ensemble
    options: TrainOptions
    data: Dataset | None = None  # None if training was pushed down.
    table: Table | None = None  # `data` before encoding. None if training was pushed down or used a sample.


def open_training_source(
    data: Any, db: str | None, table: str | None, options: TrainOptions
) -> AbstractContextManager[Relation | None]:
    if table and not db:
        raise OptionError(f"--table {table!r} names a table of a database, so it needs --db.")
    force_pushdown = options.pushdown == "always"
    if hasattr(type(data), "iloc") and not (db or force_pushdown):  # A DataFrame avoids the import below.
        return nullcontext()
    from treegen.database.relation import open_relation

    return open_relation(data, db, table, force_pushdown=force_pushdown)


def train_model(data: Any, relation: Relation | None, request: TrainRequest) -> TrainResult:
    check_options(request.options)
    pushdown = request.options.pushdown
    if relation and (pushdown == "always" or (pushdown == "auto" and not relation.fits_in_memory)):
        if request.options.algorithm in RULE_ALGORITHMS:
            return _train_on_sample(relation, request)
        return _train_in_database(relation, request)
    if request.options.bins is not None and (relation is None or pushdown == "never"):
        raise OptionError(
            f"--bins {request.options.bins} applies only in a database. Add --pushdown always, or omit it."
        )
    with collect_warnings() as warnings:
        report_progress("Reading")
        dataset, table, options = load_dataset(relation.fetch_table(request.options) if relation else data, request)
        model = _fit_in_memory(dataset, options)
    if options.weight is not None:
        weight_type = options.weights_are or ("relative" if _has_relative_weights(dataset) else "counts")
        weight_column = table.names[table.find_column(options.weight)]
        model = model.with_settings(weight_column=weight_column, weight_type=weight_type)
    if options.exposure is not None:
        exposure_column = table.names[table.find_column(options.exposure)]
        model = model.with_settings(exposure_column=exposure_column, weight_type="relative")
    model = model.with_metadata(
        table=relation.name if relation else escape_table_name(table.name),
        rows=dataset.n_rows,
        columns=table.names,
        sketch=hash_sample_rows(dataset, model.schema),
        options=options.to_json_dict(),
        notes=tuple(map(str, warnings)),
    )
    if not (relation and relation.csv_pattern):
        model = with_column_types(model, find_table_types(model, table))
    if relation:
        method = f"{model.metadata.method}; fetched from {relation.engine.version} into memory"
        model = model.with_metadata(method=method)
    return TrainResult(attach_baseline(model, dataset), options, dataset, table)


def _has_relative_weights(data: Dataset) -> bool:
    return data.weight is not None and not data.weights_are_counts


def _fit_in_memory(data: Dataset, options: TrainOptions) -> Ensemble:
    """Fit a model whose metadata holds only the training method and the validation results."""
    model = fit_model(data, options, load_start_rules(options, data))
    suspects = model.input_indices
    if model.is_tree:  # A feature that leaks the target is the root split or one of its competitors.
        competitors = model.tree.statistics.competitors if model.tree.statistics else None
        suspects = [model.tree.feature[0], *(() if competitors is None else competitors[0])]
    _warn_target_leakage([index for index in suspects if index >= 0], data)
    model = finalize_model(model)
    check_monotone(model)
    return model


def fit_model(data: Dataset, options: TrainOptions, start: InitialTree | Ensemble | None) -> Ensemble:
    if options.algorithm == "scorecard":
        assert not isinstance(start, InitialTree)
        return fit_scorecard(data, options, start)
    assert not isinstance(start, Ensemble)
    return fit_rule_list(data, options, start) if options.algorithm == "rules" else fit_tree(data, options, start)


def load_start_rules(options: TrainOptions, data: Dataset) -> InitialTree | Ensemble | None:
    """Load the tree or scorecard that --start names, if any."""
    if options.start is None:
        return None
    from treegen.policy.compiler import load_warm_start

    start = load_warm_start(options.start, data.schema, as_rule_list=options.algorithm == "rules")
    if isinstance(start, Ensemble) and options.algorithm != "scorecard":
        raise OptionError(f"--start {options.start} is a scorecard, so it needs --algorithm scorecard.")
    if isinstance(start, InitialTree) and options.algorithm == "scorecard":
        raise OptionError(f"--algorithm scorecard needs rules that add points, but --start {options.start} is a tree.")
    return start


def _train_on_sample(relation: Relation, request: TrainRequest) -> TrainResult:
    from treegen.database.sampling import fetch_sample

    _require_column_names(request, "When the table is too large to fetch")
    report_progress("Sampling the table")
    sample = fetch_sample(relation, request.options)
    sampled = f"a sample of {sample.n_rows:,} of the {relation.n_rows:,} rows"
    kind = RULE_ALGORITHMS[request.options.algorithm]
    log_warning(
        f"The table is too large to fetch, so the {kind} learns from {sampled}. --pushdown never fetches them all."
    )
    model, options, dataset, _ = train_model(sample, None, request)
    method = f"{model.metadata.method}; trained on {sampled}, drawn in {relation.engine.version}"
    return TrainResult(model.with_metadata(table=relation.name, method=method), options, dataset)


def _require_column_names(request: TrainRequest, context: str) -> None:
    if _is_array_like(request.target) or request.weights is not None:
        raise OptionError(f"{context}, the target and the weight must be columns of the table.")


def _train_in_database(relation: Relation, request: TrainRequest) -> TrainResult:
    from treegen.analysis.scored_rows import read_scored_rows
    from treegen.training.pushdown.fit import fit_in_database
    from treegen.training.refresh import compute_leaf_counts

    _require_column_names(request, "When training is pushed down")
    if request.options.start:
        raise OptionError(f"--start {request.options.start} cannot be pushed down. Pass --pushdown never.")
    if request.options.deviance or request.options.exposure is not None:
        raise OptionError("--exposure and the criteria poisson and gamma cannot be pushed down. Pass --pushdown never.")
    with collect_warnings() as warnings:
        result = fit_in_database(relation, request.target, request.options)
    options = request.options
    model = build_tree_model(result.fitted, options)
    model = model.with_metadata(
        table=relation.name,
        rows=result.n_rows,
        columns=tuple(relation.columns),
        method=f"{model.metadata.method}; pushed down: {result.method}",
        options=options.to_json_dict(),
        notes=tuple(map(str, warnings)),
        score=result.score,
    )
    if result.weight_column is not None:
        weight_type = "counts" if result.weights_are_counts else "relative"
        model = model.with_settings(weight_column=result.weight_column, weight_type=weight_type)
    if model.settings.clip_bounds:  # The tree has seen only clipped targets.
        rows = read_scored_rows(model, relation, ReadOptions(), weight_column=result.weight_column).drop_unlabeled()
        model = refit_new_tree(model, compute_leaf_counts(model, rows), options)
    resolve_monotone_features(options, model.schema)
    model = finalize_model(constrain_new_tree(model, build_cost_matrix(options, model.schema)))
    check_monotone(model)
    if not relation.csv_pattern:
        model = with_column_types(model, relation.engine.query_column_types(relation.sql))
    if options.monotone or options.cutoff is not None:
        model = model.with_metadata(score=None)  # The score was measured before these constraints were applied.
    report_progress("Summarising the table")
    baseline = compute_database_baseline(
        model, relation, dict(enumerate(result.distributions)), weights_are_counts=result.weights_are_counts
    )
    return TrainResult(model.with_metadata(population=baseline), options)


def load_dataset(data: Any, request: TrainRequest) -> tuple[Dataset, Table, TrainOptions]:
    target, options, weights = request
    table = read_table(data, options)
    if not (_is_array_like(target) or weights is not None):
        table = drop_summary_rows(table)
    used_names = {name.casefold() for name in table.names}
    if _is_array_like(target):
        name = getattr(target, "name", None)
        if name is not None and str(name) in table.names:
            raise OptionError(f"The table also holds a column {name!r}. Pass target={name!r}, or drop that column.")
        name = reserve_unique_name("target" if name in (None, "") else str(name), used_names)
        table = table.with_column(name, target)
        target = name
    if weights is not None:
        options = replace(options, weight=reserve_unique_name("weight", used_names))
        table = table.with_column(str(options.weight), weights)
    if options.monotone:  # Resolve the keys to exact column names.
        monotone = {table.names[table.find_column(key)]: direction for key, direction in options.monotone.items()}
        options = replace(options, monotone=monotone)
    return *prepare_dataset(table, target, options), options


def _is_array_like(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)


def _warn_target_leakage(suspects: list[int], data: Dataset) -> None:
    if len(data.columns) > 1:
        for index in suspects:
            if has_target_leakage(data, index):
                name = data.schema.features[index].name
                log_warning(f"Column {name!r} alone determines the target. If it is not known beforehand, --ignore it.")
