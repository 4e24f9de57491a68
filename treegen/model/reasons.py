"""Reason codes: what contributed most toward the event, or toward a higher predicted number.

scorecard_reasons.py defines a scorecard's reasons. Other models' reasons are features: each split on the
row's path attributes the change in the average output to its feature (Saabas's method). A rule list's
are the features of the matching rule, if its output is above the average. A policy's are the matching rule's reason
text, and then those of its inner model.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from treegen.model.ensemble import Ensemble
from treegen.model.event import require_event
from treegen.model.formulas import iter_atoms
from treegen.model.rule_list import RuleList
from treegen.model.structure import Array
from treegen.model.tree import Tree


def has_reasons(model: Ensemble) -> bool:
    """Return whether `model` has what reasons need: reason texts, an event or a numeric target."""
    return bool(model.settings.reason_texts) or model.schema.is_regression or model.schema.event is not None


def compute_leaf_reasons(model: Ensemble, n_reasons: int) -> dict[int, list[str]]:
    """Return up to `n_reasons` reasons for each leaf of a standalone model, without those of a policy's inner model.

    A rule's reason text replaces its feature names. A rule list that has any such text reports no computed names.
    """
    tree = model.tree
    settings = model.settings
    has_only_texts = bool(model.inner or (settings.reason_texts and (model.rule_list or not _has_event_scores(model))))
    event_scores = [] if has_only_texts else compute_event_scores(model, tree).tolist()
    reasons = {}
    for leaf in tree.rule_leaves:
        number = tree.rule_numbers[leaf]
        if number in settings.reason_texts:
            names = [settings.reason_texts[number]]
        elif number in settings.reasons or has_only_texts:
            names = list(settings.reasons.get(number, ()))
        else:
            names = [model.schema.features[index].name for index in _rank_features(tree, event_scores, leaf)]
        reasons[number] = names[:n_reasons]
    # An edited rule may have several leaves.
    return {leaf: reasons[tree.rule_numbers[leaf]] for leaf in tree.traversal.leaves}


def _has_event_scores(model: Ensemble) -> bool:
    return model.schema.is_regression or model.schema.event is not None


def _rank_features(tree: Tree, event_scores: list[float], leaf: int) -> list[int]:
    if isinstance(tree, RuleList):
        atoms = iter_atoms(tree.compute_formula(leaf)) if event_scores[leaf] > event_scores[0] else ()
        return list(dict.fromkeys(atom.feature_index for atom in atoms))
    effects = compute_path_contributions(tree, event_scores, leaf)
    return sorted((index for index in effects if effects[index] > 0), key=lambda index: (-effects[index], index))


def compute_path_contributions(tree: Tree, node_scores: Sequence[float], leaf: int) -> dict[int, float]:
    """Return, by feature index, the change in `node_scores` at that feature's splits on the path to `leaf`."""
    contributions: dict[int, float] = {}
    for parent, child in pairwise([0, *tree.traversal.find_path(leaf)]):
        index = tree.traversal.feature[parent]
        contributions[index] = contributions.get(index, 0.0) + (node_scores[child] - node_scores[parent])
    return contributions


def compute_event_scores(model: Ensemble, tree: Tree) -> Array:
    """Return float64 (n_nodes,): how much each node's value favors the event, or a higher number."""
    if model.schema.is_regression:
        return tree.value[:, 0]
    event = require_event(model, "--reasons")
    cutoff = model.transform.cutoff
    if model.n_scores == 1 and cutoff:
        return tree.value[:, 0] if cutoff.positive == event else -tree.value[:, 0]
    scores = np.zeros((tree.n_nodes, model.n_scores))
    scores[:, tree.first_score : tree.first_score + tree.value.shape[1]] = tree.value
    if model.transform.link == "softmax":  # Softmax is invariant to points that every class gets.
        return scores[:, event] - np.delete(scores, event, axis=1).mean(axis=1)
    return scores[:, event]
