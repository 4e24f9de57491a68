"""Reads one fitted tree of scikit-learn."""

from typing import Any

import numpy as np

from treegen.importers import conversion
from treegen.importers.conversion import BinaryTree


def read_tree(sklearn_tree: Any, *, allows_missing: bool = True) -> BinaryTree:
    left = sklearn_tree.children_left
    right = sklearn_tree.children_right
    cover = sklearn_tree.weighted_n_node_samples
    impurity = sklearn_tree.impurity * cover
    # Version 1.6 can write a NaN threshold, for which `x <= threshold` is always false.
    threshold = np.where(np.isnan(sklearn_tree.threshold), -np.inf, sklearn_tree.threshold)
    return BinaryTree(
        left=left,
        right=right,
        feature=sklearn_tree.feature,
        threshold=conversion.widen_float32_thresholds(threshold),  # These trees round their input to float32.
        missing_left=sklearn_tree.missing_go_to_left > 0 if allows_missing else cover[left] >= cover[right],
        value=sklearn_tree.value[:, 0],
        cover=cover,
        gain=np.maximum(impurity - impurity[left] - impurity[right], 0),
    )
