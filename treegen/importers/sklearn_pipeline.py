"""Rewrites the trees at the end of a scikit-learn Pipeline over the raw columns."""

import math
from dataclasses import replace

import numpy as np

from treegen.errors import UnsupportedModelError
from treegen.importers.conversion import ImportedModel
from treegen.importers.numeric_cells import NumericCells, find_cells
from treegen.importers.pipeline_evaluator import ColumnEncoding, ModelInputs, PipelineEvaluator
from treegen.importers.split_rewriting import BranchRuns, rewrite_splits, route_as_missing
from treegen.model.builder import pack_categories
from treegen.model.schema import Schema
from treegen.model.structure import LEAF, Array
from treegen.model.tree import Tree

_MISSING_STATE = -1


def inline_steps(final_model: ImportedModel, evaluator: PipelineEvaluator) -> ImportedModel:
    """Return `final_model` over the inputs of the steps that `evaluator` runs."""
    trees = list(final_model.model.trees)
    lineages = evaluator.lineages
    if evaluator.is_zero_missing:
        numeric_indices = [index for index, lineage in enumerate(lineages) if lineage.categories is None]

        def build_zero_runs(index: int, tree: Tree) -> dict[int, BranchRuns]:
            return route_as_missing(tree, np.flatnonzero(np.isin(tree.feature, numeric_indices)), -math.ulp(0), 0.0)

        trees = rewrite_splits(trees, build_zero_runs, "the implicit zeros of a sparse matrix")

    routers = _build_numeric_routers(evaluator, trees)
    sources = sorted({lineages[index].source_index for index in final_model.model.input_indices})
    encodings = {source: evaluator.compute_encoding(source) for source in sources}
    columns = evaluator.list_raw_columns()
    schema = replace(final_model.model.schema, features=tuple(column.feature for column in columns))
    source_by_input = np.array([lineage.source_index for lineage in lineages])
    is_tree = final_model.model.is_tree
    rewritten = [
        _rewrite_on_raw_columns(tree, schema, source_by_input, encodings, routers, list_all_categories=is_tree)
        for tree in trees
    ]
    cause = "splits on values that are not monotone in their column, such as one-hot bins,"
    trees = rewrite_splits((tree for tree, _ in rewritten), lambda index, _: rewritten[index][1], cause)
    model = replace(final_model.model, schema=schema, trees=tuple(trees), legacy_fingerprint=None)
    return replace(final_model, model=model, columns=columns, has_feature_names=evaluator.raw_model.has_feature_names)


class _NumericRouter:
    """Finds the raw ranges that take each branch of the splits on one input of the final model."""

    def __init__(self, cells: NumericCells, index: int) -> None:
        values = cells.inputs[index]
        is_last = np.append((values[1:] != values[:-1]) & ~(np.isnan(values[1:]) & np.isnan(values[:-1])), True)
        self._values = values[is_last]
        self._upper_bounds = cells.upper_bounds[is_last]
        self._is_ascending = bool((np.diff(self._values) > 0).all()) and not np.isnan(self._values[0])

    def compute_runs(self, tree: Tree, node: int) -> BranchRuns:
        threshold = tree.threshold[node]
        if self._is_ascending and not math.isnan(threshold):  # The common case needs no pass over the cells.
            n_left = int(self._values.searchsorted(threshold, "right"))
            left = [(self._upper_bounds.item(n_left - 1), 0)] if n_left else []
            return left + [(math.inf, 1)] * (n_left < len(self._values))
        if tree.n_children[node] > 2:
            raise UnsupportedModelError("Cannot import a split with over two branches on the bins of a number.")
        (branches,) = _route_values(tree, np.array([node]), self._values)
        is_last = np.append(branches[1:] != branches[:-1], True)
        return list(zip(self._upper_bounds[is_last].tolist(), branches[is_last].tolist(), strict=True))


def _build_numeric_routers(evaluator: PipelineEvaluator, trees: list[Tree]) -> dict[int, _NumericRouter]:
    """Return a router for each input of `trees` that a step may have computed from a raw number."""
    feature = np.concatenate([np.arange(0), *(tree.feature for tree in trees)])
    threshold = np.concatenate([np.zeros(0), *(tree.threshold for tree in trees)])
    used_sources = {evaluator.lineages[index].source_index for index in np.unique(feature[feature != LEAF])}
    thresholds = {}
    for index, lineage in enumerate(evaluator.lineages):  # Even an unused input can make the library reject a value.
        is_numeric = evaluator.raw_model.columns[lineage.source_index].feature.kind == "number"
        if is_numeric and lineage.source_index in used_sources and (lineage.user_step or not lineage.is_raw):
            thresholds[index] = np.unique(threshold[feature == index])

    def compute_states(index: int, values: Array) -> Array:
        is_categorical = np.isnan(thresholds[index]).any()
        states = values + 2 if is_categorical else thresholds[index].searchsorted(values)
        return np.where(np.isnan(values), _MISSING_STATE, states).astype(np.int64)

    cells = find_cells(evaluator, thresholds, compute_states)
    return {index: _NumericRouter(cells[evaluator.lineages[index].source_index], index) for index in thresholds}


def _rewrite_on_raw_columns(
    tree: Tree,
    schema: Schema,
    source_by_input: Array,
    encodings: dict[int, ColumnEncoding],
    routers: dict[int, _NumericRouter],
    *,
    list_all_categories: bool,
) -> tuple[Tree, dict[int, BranchRuns]]:
    """Return `tree` with the same nodes but splits on the raw columns, and the runs that no threshold can express."""
    missing, unseen = np.zeros((2, tree.n_nodes), np.int64)
    threshold = tree.threshold.copy()
    categories = {}
    runs_by_node = {}
    for index in tree.input_indices:
        nodes = np.flatnonzero(tree.feature == index)
        encoding = encodings[source_by_input[index]]
        feature = schema.features[source_by_input[index]]
        missing[nodes], *others = (_route_single_value(tree, nodes, inputs) for inputs in encoding.missing)
        if any((other != missing[nodes]).any() for other in others):
            raise UnsupportedModelError(
                f"The tree distinguishes None from NaN in the object column {feature.name!r}, but treegen reads both "
                "as missing. Fit the pipeline with NaN for every missing value."
            )
        if encoding.categories is not None:
            threshold[nodes] = np.nan
            unseen[nodes] = _route_single_value(tree, nodes, encoding.unseen)
            routes = _route_values(tree, nodes, encoding.categories[index])
            for node, route in zip(nodes.tolist(), routes, strict=True):
                codes = np.arange(len(route)) if list_all_categories else np.flatnonzero(route != unseen[node])
                categories[node] = codes, route[codes]
        elif index in routers:
            for node in nodes.tolist():
                runs = routers[index].compute_runs(tree, node)
                threshold[node] = runs[0][0]
                if [branch for _, branch in runs] != [0, 1]:
                    runs_by_node[node] = runs

    statistics = tree.statistics and replace(tree.statistics, competitors=None, competitor_scores=None)
    rewritten = replace(
        tree,
        schema=schema,
        feature=np.where(tree.is_leaf, LEAF, source_by_input[tree.feature]),
        threshold=threshold,
        missing_branch=missing,
        unseen_branch=unseen,
        **pack_categories(tree.n_nodes, categories),
        statistics=statistics,
        follows_majority=False,
    )
    return rewritten, runs_by_node


def _route_values(tree: Tree, nodes: Array, values: Array) -> Array:
    """Return the branch of each encoded value at each of `nodes`, which share a feature: int64 (n_nodes, n_values)."""
    if tree.schema.features[tree.feature[nodes[0]]].is_categorical:
        splits = [(tree.get_split_categories(node), tree.unseen_branch[node]) for node in nodes]
        branches = np.array([[by_code.get(value, unseen) for value in values.tolist()] for by_code, unseen in splits])
    else:
        branches = values > tree.threshold[nodes, None]
    return np.where(np.isnan(values), tree.missing_branch[nodes, None], branches).astype(np.int64)


def _route_single_value(tree: Tree, nodes: Array, inputs: ModelInputs | None) -> Array:
    """Return the branch of one value at each of `nodes`. A rejected value (None) takes the one with most support."""
    if inputs is not None:
        return _route_values(tree, nodes, inputs[tree.feature[nodes[0]]])[:, 0]
    if tree.statistics is None:
        return tree.missing_branch[nodes]
    support = tree.statistics.support
    starts = tree.first_child[nodes]
    counts = tree.n_children[nodes]
    return np.array([support[start : start + count].argmax() for start, count in zip(starts, counts, strict=True)])
