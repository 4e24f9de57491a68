"""Fitting and pruning a tree inside a database."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np

from treegen.data.outliers import ClipBounds
from treegen.data.preparation import resolve_event_index, resolve_weights_are_counts
from treegen.database.counting import query_clip_bounds
from treegen.database.engines.base import Engine, EngineError
from treegen.database.engines.servers import SparkEngine
from treegen.database.relation import Relation
from treegen.database.sql_functions import get_sql_functions
from treegen.errors import OptionError, format_plural
from treegen.model.counts import aggregate_subtrees, aggregate_targets, merge_counts
from treegen.model.histograms import ValueDistribution
from treegen.model.metadata import ValidationScore
from treegen.model.schema import Schema
from treegen.model.structure import Array
from treegen.model.thresholds import floor_integer_thresholds
from treegen.options import ReadOptions, TrainOptions
from treegen.training.config import TrainingConfig
from treegen.training.held_out_score import HoldoutPredictions, score_predictions
from treegen.training.presets import DatasetSummary, build_config_from_summary, build_settings, resolve_pruning
from treegen.training.pushdown.profile import TableProfile, profile_table
from treegen.training.pushdown.schema_inference import infer_relation_schema
from treegen.training.pushdown.spark_scanner import can_count_blocks, open_block_scanner
from treegen.training.pushdown.splitter import AggregatedRows, BinScanner, DatabaseSplitter, ScanRunner
from treegen.training.pushdown.sql_scanner import SqlScanner, build_binning_sql
from treegen.training.tree.advice import warn_if_constant
from treegen.training.tree.auto.fit import select_tree_size
from treegen.training.tree.grower import grow_trees
from treegen.training.tree.grown_tree import GrownTree, TreeFit
from treegen.training.tree.pruning import selection
from treegen.training.tree.pruning.selection import PruningResult, select_by_validation
from treegen.training.tree.pruning.validation import ValidationResult, evaluate_fold
from treegen.utils.logging import log_warning, report_progress

DEFAULT_BINS = 255
# Each level costs a scan, and each open node returns more groups. These limit a tree that will be pruned anyway.
_MAX_UNPRUNED_DEPTH = 12
_MAX_OPEN_NODES = 500
_TEST_BUCKET, _VALIDATION_BUCKET, _FIRST_TRAIN_BUCKET = range(3)
_MIN_HOLDOUT_ROWS = 200


class PushdownResult(NamedTuple):
    fitted: TreeFit
    options: TrainOptions
    n_rows: int
    score: ValidationScore | None
    method: str
    weight_column: str | None
    weights_are_counts: bool
    distributions: list[ValueDistribution]


def fit_in_database(relation: Relation, target: str, options: TrainOptions) -> PushdownResult:
    get_sql_functions(relation.engine.dialect.name)
    _reject_unsupported_options(options)
    schema, weight = infer_relation_schema(relation, target, options)
    profile = _profile_training_table(relation, schema, weight, options)
    pruning = resolve_pruning(options)
    bounds = None
    if build_settings(options, schema).clip_outliers:
        bounds = query_clip_bounds(relation, schema, weight, profile.n_rows)
    if bounds:
        log_warning(
            f"Column {target!r} has outliers, far from all its other values. Splits are chosen with the target "
            f"clipped to [{bounds.low:g}, {bounds.high:g}]."
        )
        profile = _clip_target(profile, bounds, relation.engine)
    # Duplicates share a bucket. If most rows are duplicates, a holdout would remove whole patterns from training.
    use_holdout = pruning == "cv" and not profile.has_many_duplicates and profile.n_rows >= _MIN_HOLDOUT_ROWS
    profile = profile._replace(has_holdout=use_holdout)
    first_bucket = _FIRST_TRAIN_BUCKET if use_holdout else 0
    report_progress("Binning the columns in the database")
    with _open_scanner(relation.engine, profile) as scanner:
        runner = ScanRunner(scanner, profile)
        root = runner.count_root(first_bucket)
        class_sizes = np.bincount(root[1].key % runner.class_stride, root[1].weight, runner.class_stride)
        config = build_config_from_summary(options, profile.schema, DatasetSummary(class_sizes, is_weighted=True))
        if pruning == "cv":
            config = _apply_growth_limits(config, options, class_sizes.sum())
        (tree,) = grow_trees(config, DatabaseSplitter(config, runner, root, first_bucket))
        bucket_counts = []
        if use_holdout:
            leaf_sums = runner.count_by_leaf(tree, _FIRST_TRAIN_BUCKET)
            bucket_counts = _compute_bucket_counts(tree, leaf_sums, runner.class_stride)

    total_counts = np.sum([counts[0] for counts in bucket_counts], axis=0) if bucket_counts else class_sizes
    tree = replace(tree, schema=replace(tree.schema, event=resolve_event_index(tree.schema, total_counts, options)))
    fitted = TreeFit(tree, "not pruned")
    score = None
    if pruning != "none":
        result = _choose_pruning(config, tree, bucket_counts, options)
        config = replace(config, smoothing=result.config.smoothing)
        path_entries = result.build_path_entries(result.tree)
        fitted = TreeFit(result.tree, result.description, path_entries, result.config.metric_name)
        if bucket_counts:
            score = _score_holdout(result, bucket_counts[_TEST_BUCKET], is_clipped=bounds is not None)
            fitted = fitted._replace(tree=_recount_all_buckets(result, bucket_counts))
    tree = config.smooth_tree(fitted.tree)
    if options.algorithm == "auto":
        tree = replace(tree, threshold=floor_integer_thresholds(tree, _find_integer_features(profile)))
    warn_if_constant(tree, options)
    method = f"counted in {relation.engine.version}, in {format_plural(runner.n_scans, 'scan')} after profiling"
    if n_binned := sum(bins.thresholds is not None for bins in profile.bins):
        method += f", with {format_plural(n_binned, 'column')} cut at quantiles"
    are_counts = profile.is_weighted and profile.unit_weight == 1
    fitted = fitted._replace(tree=tree, smoothing=config.smoothing, clip_bounds=bounds)
    return PushdownResult(fitted, options, profile.n_rows, score, method, weight, are_counts, profile.distributions)


def _clip_target(profile: TableProfile, bounds: ClipBounds, engine: Engine) -> TableProfile:
    low, high = map(engine.dialect.format_double, bounds)
    columns = [f"v{index}" for index in range(len(profile.schema.features))]
    columns += ["h", "w"] if profile.is_weighted else ["h"]
    rows = f"(SELECT {', '.join(columns)}, LEAST(GREATEST(y, {low}), {high}) AS y FROM {profile.source_sql}) AS clipped"
    return profile._replace(source_sql=rows, center=float(f"{(bounds.low + bounds.high) / 2:.6g}"))


def _recount_all_buckets(result: PruningResult, bucket_counts: list[Array]) -> GrownTree:
    """Return the pruned tree with the counts and outputs of all rows, including the held-out ones."""
    tree = result.full_tree
    nodes = np.tile(np.arange(tree.n_nodes), len(bucket_counts))
    counts = merge_counts(np.concatenate(bucket_counts), nodes, tree.n_nodes, is_regression=tree.schema.is_regression)
    return result._replace(full_tree=result.config.replace_counts(tree, counts)).tree


@contextmanager
def _open_scanner(engine: Engine, profile: TableProfile) -> Iterator[BinScanner]:
    if isinstance(engine, SparkEngine) and can_count_blocks(engine):
        with open_block_scanner(engine, profile) as scanner:
            yield scanner
    else:
        with engine.materialize_query(build_binning_sql(profile, engine.dialect)) as table:
            yield SqlScanner(engine, profile, table)


def _reject_unsupported_options(options: TrainOptions) -> None:
    non_defaults = options.get_non_defaults()
    in_memory_only = [*(option.name for option in fields(ReadOptions)), "confidence", "group", "order", "special"]
    unsupported = [f"--{name.replace('_', '-')}" for name in in_memory_only if name in non_defaults]
    if options.algorithm == "c45":
        unsupported.append("--algorithm c45")
    if options.prune in ("cv", "pessimistic"):
        unsupported.append(f"--prune {options.prune}")
    if unsupported:
        raise OptionError(
            f"{unsupported[0]} cannot be pushed down to a database. Leave it out, or pass --pushdown never."
        )


def _profile_training_table(
    relation: Relation, schema: Schema, weight: str | None, options: TrainOptions
) -> TableProfile:
    try:
        profile = profile_table(relation, schema, weight, options.bins or DEFAULT_BINS, options.seed)
    except EngineError as error:
        # Kinds were inferred from the first rows, so a later value may not fit a column that the engine must parse.
        numeric = relation.engine.find_numeric_columns(relation.sql)
        if any(feature.value_type != "text" and feature.name not in numeric for feature in schema.features):
            raise EngineError(f"{error}. If a column holds categories, name its --kind.") from None
        raise
    if weight and resolve_weights_are_counts(options, all_integers=profile.has_integer_weights):
        return profile._replace(unit_weight=1.0)
    return profile


def _apply_growth_limits(config: TrainingConfig, options: TrainOptions, n_samples: float) -> TrainingConfig:
    config = config.with_settings(min_split=float(options.min_split or n_samples / _MAX_OPEN_NODES))
    return replace(config, max_depth=_MAX_UNPRUNED_DEPTH if options.max_depth is None else options.max_depth)


def _compute_bucket_counts(tree: GrownTree, sums: AggregatedRows, stride: int) -> list[Array]:
    leaf_counts = aggregate_targets(sums.key // stride, 3 * tree.n_nodes, sums.y, sums.weight, len(tree.schema.classes))
    return [aggregate_subtrees(tree, counts) for counts in np.split(leaf_counts, 3)]


def _choose_pruning(
    config: TrainingConfig, tree: GrownTree, bucket_counts: list[Array], options: TrainOptions
) -> PruningResult:
    if bucket_counts:
        fold = evaluate_fold(config, tree, bucket_counts[_VALIDATION_BUCKET])
        validation = ValidationResult(tree, [fold], "a hold-out of a tenth of the rows")
        if options.algorithm == "auto":
            return select_tree_size(config, validation, options)
        return select_by_validation(config, validation, penalize_size=False)
    # As in the Bayesian information criterion, a leaf must reduce the loss by more than chance would.
    loss = config.compute_training_loss(tree.counts)
    n_samples = tree.support[0]
    noise = loss[tree.is_leaf].sum() / n_samples * (2 if tree.schema.is_regression else 1)
    alpha = float(noise * math.log(max(n_samples, 1)) / (loss[0] or 1))
    reason = "as the rows are too few or too alike to hold some out"
    return selection.select_without_validation(config, tree, options, reason, alpha)


def _score_holdout(result: PruningResult, counts: Array, *, is_clipped: bool) -> ValidationScore | None:
    """Score the pruned tree. `counts` holds the test rows at each node of the unpruned tree."""
    leaf_mask = result.path.compute_leaf_mask(result.curve.alphas[result.selected_index])
    held_out = replace(result.full_tree, counts=counts).prune_at(leaf_mask)
    tree = result.config.smooth_tree(result.tree)
    is_leaf = tree.is_leaf
    leaves = HoldoutPredictions(held_out.counts[is_leaf], tree.prediction[is_leaf], tree.probabilities[is_leaf])
    method = "on a second hold-out of a tenth of the rows"
    return score_predictions(tree.schema, [leaves], method + (", with outliers clipped" if is_clipped else ""))


def _find_integer_features(profile: TableProfile) -> list[int]:
    """Return the indices of the features whose distinct values are all known and are all integers."""
    distinct = {index: bins.values for index, bins in enumerate(profile.bins) if bins.values is not None}
    return [index for index, values in distinct.items() if (values == np.floor(values)).all()]
