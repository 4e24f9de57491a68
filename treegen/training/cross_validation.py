"""Cross-validation of a whole training procedure, including its size selection, for any kind of model."""

from collections.abc import Callable

import numpy as np

from treegen.data.dataset import Dataset
from treegen.data.outliers import compute_clip_bounds
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.jit.threads import map_parallel
from treegen.model.counts import aggregate_targets
from treegen.model.ensemble import Ensemble
from treegen.model.metadata import ValidationScore
from treegen.model.structure import Array
from treegen.options import TrainOptions
from treegen.training.folds import assign_folds, sort_rows_by_hash
from treegen.training.held_out_score import HoldoutPredictions, score_predictions
from treegen.training.option_checks import RULE_ALGORITHMS
from treegen.training.tree.pruning.validation import HOLDOUT_FOLDS, is_expensive_to_fit, should_use_holdout
from treegen.utils.logging import collect_warnings, pause_progress, report_progress


def cross_validate(
    data: Dataset, options: TrainOptions, fit_model: Callable[[Dataset], Ensemble]
) -> ValidationScore | None:
    """Return the held-out score of `fit_model`. The folds do not depend on the algorithm, so scores are comparable."""
    use_holdout = should_use_holdout(data)
    data = sort_rows_by_hash(data)
    folds = assign_folds(data, 3 if is_expensive_to_fit(data) and not use_holdout else HOLDOUT_FOLDS, [options.seed, 1])
    data = folds.data
    should_clip = data.schema.is_regression and not options.deviance and options.algorithm in ("auto", *RULE_ALGORITHMS)
    bounds = compute_clip_bounds(data.y) if should_clip else None
    splits = list(folds.iter_splits())[: 1 if use_holdout else None]

    def predict_fold(index: int) -> HoldoutPredictions:
        report_progress("Scoring on held-out rows", index, len(splits))
        train, test = splits[index]
        with collect_warnings(propagate=False), pause_progress():
            model = fit_model(data.take(train))
        return _predict_held_out(model, data, test, (bounds.low, bounds.high) if bounds else None)

    parallel = not is_expensive_to_fit(data)  # Otherwise each fit is parallel, and several would need more memory.
    predictions = map_parallel(predict_fold, range(len(splits)), parallel=parallel)
    method = "on a holdout of a fifth of the rows" if use_holdout else f"{folds.n_folds}-fold cross-validated"
    if bounds:
        method += ", with outliers clipped"
    return score_predictions(data.schema, predictions, method)


def _predict_held_out(
    model: Ensemble, data: Dataset, rows: Array, clip_bounds: tuple[float, float] | None
) -> HoldoutPredictions:
    leaves = [find_leaf_indices(tree, data.columns, rows) for tree in model.trees]
    if model.is_standalone:  # Rows in the same leaf form one group.
        groups = leaves[0]
        outputs = model.tree.value
        predictions = outputs[:, 0] if model.tree.class_indices is None else model.tree.class_indices
    else:
        groups = np.arange(len(rows))
        scores = np.broadcast_to(model.sum_leaf_values(leaves), (len(rows), model.n_scores))  # There may be no rules.
        outputs = model.transform.apply_link(scores)
        predictions = model.predict_from_scores(scores)
    y = data.y[rows]
    if clip_bounds:
        y = y.clip(*clip_bounds)
        predictions = predictions.clip(*clip_bounds)
    weight = None if data.weight is None else data.weight[rows]
    counts = aggregate_targets(groups, len(outputs), y, weight, len(data.schema.classes))
    is_reached = counts.any(axis=1)
    return HoldoutPredictions(counts[is_reached], predictions[is_reached], outputs[is_reached])
