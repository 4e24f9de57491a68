"""Infers what the libraries do not record: boolean features, missing-value markers and the event class."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from treegen.analysis.scored_rows import has_column
from treegen.data.arrow_arrays import factorize_column, is_text, to_arrow
from treegen.data.parsing.markers import PANDAS_MARKERS
from treegen.data.table import Table
from treegen.data.target import encode_target
from treegen.errors import OptionError, TreegenError, format_names
from treegen.importers.conversion import ImportedColumn
from treegen.importers.split_rewriting import rewrite_splits
from treegen.inference.predictor import Predictions
from treegen.model.builder import pack_categories, unpack_categories
from treegen.model.ensemble import Ensemble
from treegen.model.event import find_rarer_class, has_conventional_event
from treegen.model.structure import Array
from treegen.model.tree import Tree
from treegen.training.finishing import add_text_markers

_MIN_Z_SCORE = 3.0


def convert_boolean_features(model: Ensemble, columns: Sequence[ImportedColumn], table: Table | None) -> Ensemble:
    """Return `model` with each numeric feature made boolean if the library or `table` has it as boolean."""
    features = list(model.schema.features)
    converted = []
    for index, feature in enumerate(features):
        if feature.kind == "number" and (columns[index].is_boolean or _is_boolean_column(table, feature.name)):
            features[index] = replace(feature, kind="boolean", categories=(0.0, 1.0))
            converted.append(index)
    if not converted:
        return model
    model = model.with_schema(replace(model.schema, features=tuple(features)))
    trees = [_convert_to_category_splits(tree, converted) for tree in model.trees]
    return replace(model, trees=tuple(rewrite_splits(trees, lambda index, tree: {}, "its boolean columns")))


def _is_boolean_column(table: Table | None, name: str) -> bool:
    if not table or name not in table.names:
        return False
    column = to_arrow(table.fetch_column(table.names.index(name)))
    if not is_text(column):
        return bool(pa.types.is_boolean(column.type))
    words = {word.lower() for word in factorize_column(column)[0].to_pylist()[:3] if word}
    return bool(words) and words <= {"true", "false"}


def _convert_to_category_splits(tree: Tree, feature_indices: Collection[int]) -> Tree:
    is_converted = np.isin(tree.feature, list(feature_indices))
    if not is_converted.any():
        return tree
    categories = unpack_categories(tree)
    for node in np.flatnonzero(is_converted).tolist():
        categories[node] = (0, 1), [int(code > tree.threshold[node]) for code in (0, 1)]
    return replace(
        tree,
        threshold=np.where(is_converted, np.nan, tree.threshold),
        unseen_branch=np.where(is_converted, tree.missing_branch, tree.unseen_branch),
        **pack_categories(tree.n_nodes, categories),
    )


def add_missing_markers(model: Ensemble, user_markers: Sequence[str], table: Table | None) -> Ensemble:
    """Return `model` with `user_markers`, and with the words that pandas reads as missing unless they are categories.

    A word in an in-memory `table` did not pass through pandas' reader, so the library takes it as a category.
    """
    pandas_markers = set(PANDAS_MARKERS)
    if table is not None and table.normalizer is None:
        for feature in model.inputs:
            if feature.kind == "category" and feature.name in table.names:
                column = table.fetch_column(table.names.index(feature.name))
                pandas_markers -= set(factorize_column(column)[0].to_pylist())
    schema = add_text_markers(model, sorted(pandas_markers)).schema
    for marker in user_markers:
        if names := [feature.name for feature in model.inputs if marker in feature.category_codes]:
            raise OptionError(f"--missing {marker!r} is one of the model's categories in {format_names(names)}.")
    markers = tuple(sorted({*schema.markers, *user_markers}))
    text_markers = tuple(sorted({*schema.text_markers, *user_markers}))
    return model.with_schema(replace(schema, markers=markers, text_markers=text_markers))


def read_labels(model: Ensemble, table: Table | None) -> Array | None:
    """Return class indices, float64 (n_rows,) and negative or NaN for none, if `table` has the target column."""
    if table is None or not model.schema.classes or not has_column(table, model.schema.target):
        return None
    try:
        return encode_target(model.schema, table)
    except TreegenError:  # The column holds other labels, such as the codes 0 and 1.
        return None


def check_class_order(predictions: Predictions, labels: Array) -> None:
    """Raise an error if some class is significantly less probable on its own rows than on the other labelled rows."""
    classes = predictions.model.schema.classes
    for index, label in enumerate(classes):
        in_class = predictions.probabilities[labels == index, index]
        out_of_class = predictions.probabilities[(labels >= 0) & (labels != index), index]
        if min(len(in_class), len(out_of_class)) < 2:
            continue
        standard_error = np.sqrt(in_class.var() / len(in_class) + out_of_class.var() / len(out_of_class))
        if out_of_class.mean() - in_class.mean() > _MIN_Z_SCORE * standard_error + 1e-9:
            raise OptionError(
                f"--classes {','.join(map(str, classes))} seems to be in the wrong order: the mean probability of "
                f"{label!r} is {in_class.mean():.2f} on its own rows of --data, and {out_of_class.mean():.2f} on the "
                "others. List the labels of the library's classes 0, 1 and so on, in that order."
            )


def infer_event(
    model: Ensemble, predictions: Predictions | None, labels: Array | None, *, is_reweighted: bool
) -> int | None:
    """Return the index of the rarer of two classes, from the most reliable source available, or None."""
    if len(model.schema.classes) != 2:
        return model.schema.event
    if labels is not None and (labels == 0).any() and (labels == 1).any():
        return int((labels == 1).sum() <= (labels == 0).sum())
    if model.schema.event is not None:
        return model.schema.event
    if not is_reweighted and (event := find_rarer_class(model)) is not None:
        return event
    if predictions is not None:
        second_count = int(predictions.encoded_labels.sum())
        # The predicted class frequency must differ significantly from 0.5.
        if abs(2 * second_count - predictions.n_rows) > _MIN_Z_SCORE * np.sqrt(predictions.n_rows):
            return int(2 * second_count < predictions.n_rows)
    return 1 if has_conventional_event(model.schema.classes) else None
