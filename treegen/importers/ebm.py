"""Converts interpret's explainable boosting machine. Each term's lookup table becomes one balanced tree."""

import math
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from treegen.errors import OptionError, UnsupportedModelError
from treegen.importers import conversion
from treegen.importers.conversion import BinaryTree, ImportedColumn, ImportedModel, ReferencePredictor, ValuesByColumn
from treegen.model.ensemble import Ensemble
from treegen.model.output_transform import LinkFunction, OutputTransform, ScoreCutoff
from treegen.model.structure import Array

_LINKS: dict[str, LinkFunction] = {"identity": "identity", "log": "exp", "logit": "logistic", "mlogit": "softmax"}
_MISSING_BIN = 0  # The last bin is for unseen categories, or for text in a numeric column.


def convert_estimator(estimator: Any, distinct_values: ValuesByColumn) -> tuple[ImportedModel, ReferencePredictor]:
    name = type(estimator).__name__
    if not hasattr(estimator, "term_scores_"):
        raise OptionError(f"The {name} is not fitted, or is not an explainable boosting machine.")
    if estimator.link_ not in _LINKS:
        raise UnsupportedModelError(f"Cannot import a {name} with the link {estimator.link_!r}.")
    names = list(map(str, estimator.feature_names_in_))
    columns = [_build_column(name, bins, distinct_values) for name, bins in zip(names, estimator.bins_, strict=True)]
    n_classes = len(getattr(estimator, "classes_", ()))
    schema = conversion.build_schema(columns, n_classes)
    trees = tuple(
        conversion.convert_tree(_build_term_tree(estimator, term, columns), schema)
        for term in range(len(estimator.term_scores_))
    )
    link = _LINKS[estimator.link_]
    base = tuple(np.ravel(estimator.intercept_).astype(float).tolist())
    transform = OutputTransform(base, link, cutoff=ScoreCutoff(1) if link == "logistic" else None)
    model = Ensemble(schema, trees, transform).with_metadata(method=f"imported from interpret's {name}")
    reference = ReferencePredictor("interpret", estimator.predict_proba if n_classes else estimator.predict)
    return ImportedModel(model, columns, has_feature_names=True), reference


def _build_column(name: str, levels: list[Any], distinct_values: ValuesByColumn) -> ImportedColumn:
    if not levels or not isinstance(levels[0], dict):
        return conversion.build_numeric_column(name, allows_infinity=True)
    texts = list(levels[0])  # The library keeps every category as text.
    column = conversion.build_category_column(name, texts, missing_value=None)
    user_values = distinct_values[name].values if name in distinct_values else ()
    if any(isinstance(value, str) for value in user_values):
        return column
    try:
        labels = [text == "True" for text in texts] if set(texts) == {"False", "True"} else list(map(float, texts))
    except ValueError:
        return column
    typed = conversion.build_category_column(name, labels, missing_value=None)
    return replace(typed, labels=tuple(texts[code] for code in typed.codes))


def _build_term_tree(estimator: Any, term: int, columns: list[ImportedColumn]) -> BinaryTree:
    features = estimator.term_features_[term]
    # A feature's levels are its bins for terms of one feature, two features and so on.
    levels = [estimator.bins_[index][min(len(features), len(estimator.bins_[index])) - 1] for index in features]
    weights = estimator.bin_weights_[term]
    scores = estimator.term_scores_[term].reshape(*weights.shape, -1)
    nodes = []
    categories_left = {}
    queue = deque(
        [[np.arange(size - (not isinstance(level, dict))) for size, level in zip(weights.shape, levels, strict=True)]]
    )
    while queue:
        bins = queue.popleft()
        values = scores[np.ix_(*bins)]
        cover = weights[np.ix_(*bins)].sum()
        axis = next((axis for axis in range(len(bins)) if np.ptp(values, axis=axis).any()), None)
        if axis is None:
            nodes.append((-1, 0, math.nan, False, False, cover, values.reshape(-1, values.shape[-1])[0]))
            continue
        level = levels[axis]
        threshold = math.nan
        left, right = np.array_split(bins[axis], 2)
        if isinstance(level, dict):
            categories_left[len(nodes)] = np.isin([level[label] for label in columns[features[axis]].labels], left)
        elif left[0] == _MISSING_BIN:
            left, right, threshold = bins[axis][1:], bins[axis][:1], math.inf
        else:
            threshold = math.nextafter(level[left[-1] - 1], -math.inf)  # A value at a cut is in the higher bin.
        unseen_left = weights.shape[axis] - 1 in left
        first_child = len(nodes) + len(queue) + 1
        nodes.append(
            (
                first_child,
                features[axis],
                threshold,
                _MISSING_BIN in left,
                unseen_left,
                cover,
                np.zeros(values.shape[-1]),
            )
        )
        queue += ([*bins[:axis], side, *bins[axis + 1 :]] for side in (left, right))
    first, feature, thresholds, missing_left, unseen, covers, value = _to_arrays(nodes)
    return BinaryTree(
        first,
        first + 1,
        feature,
        thresholds,
        missing_left,
        value,
        covers,
        categories_left=categories_left,
        unseen_left=unseen,
    )


def _to_arrays(nodes: list[tuple[Any, ...]]) -> list[Array]:
    return [np.array(field) for field in zip(*nodes, strict=True)]
