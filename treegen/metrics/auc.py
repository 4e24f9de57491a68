"""The area under the ROC curve."""

import numpy as np

from treegen.model.structure import Array


def count_concordant_pairs(score: Array, positives: Array, negatives: Array) -> tuple[float, float]:
    """Return the weight of the (positive, negative) pairs that `score` ranks correctly, and that of all pairs.

    Ties count half. Arrays are float64 (n_rows,), and `positives` and `negatives` hold weights.
    """
    _, ranks = np.unique(score, return_inverse=True)
    positives = np.bincount(ranks, positives)
    negatives = np.bincount(ranks, negatives)
    return float(positives @ (negatives.cumsum() - negatives / 2)), positives.sum() * negatives.sum()


def compute_roc_auc(score: Array, positives: Array, negatives: Array) -> float:
    concordant, total = count_concordant_pairs(score, positives, negatives)
    return float(concordant / total)
