"""Ordinal features: the grower splits them as numbers, and the finished tree lists their categories."""

from dataclasses import replace

import numpy as np

from treegen.model.builder import pack_categories, unpack_categories
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array
from treegen.training.tree.grown_tree import GrownTree


def encode_ordinal_features(schema: Schema) -> Schema:
    """Return `schema` with each ordinal feature as a numeric feature, whose value is the category code."""
    return replace(schema, features=tuple(Feature(f.name) if f.ordered else f for f in schema.features))


def expand_ordinal_splits(tree: GrownTree, schema: Schema) -> GrownTree:
    """Return `tree` over `schema`, with each split on an ordinal feature assigning a branch to every category."""
    is_ordered = np.array([feature.ordered for feature in schema.features] + [False])  # The last is indexed by LEAF.
    nodes = np.flatnonzero(is_ordered[tree.feature])
    if not len(nodes):
        return tree if tree.schema is schema else replace(tree, schema=schema)
    categories = unpack_categories(tree)
    threshold = tree.threshold.copy()
    unseen = tree.unseen_branch.copy()
    for node in nodes.tolist():
        all_codes = np.arange(len(schema.features[tree.feature[node]].categories))
        if node in categories:
            codes, branches = map(np.asarray, categories[node])
            categories[node] = all_codes, branches[_find_nearest_indices(codes, all_codes)]
        else:
            categories[node] = all_codes, all_codes > threshold[node]
            if np.isfinite(threshold[node]):  # An unseen category takes the heavier branch.
                unseen[node] = tree.support[tree.get_children(node)].argmax()
        threshold[node] = np.nan
    category_fields = pack_categories(tree.n_nodes, categories)
    return replace(tree, schema=schema, threshold=threshold, unseen_branch=unseen, **category_fields)


def _find_nearest_indices(split_codes: Array, all_codes: Array) -> Array:
    """Return the index of the nearest of the ascending `split_codes` for each of `all_codes`."""
    return np.searchsorted((split_codes[:-1] + split_codes[1:]) / 2, all_codes)
