"""Packed probes have the coverage of one row per leaf and split, in far fewer rows."""

from dataclasses import replace

import numpy as np
import pytest

import treegen
from tests.ensembles import make_random_ensemble
from tests.importers.estimators import fit_estimator
from tests.support import assert_verified
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.verification import probes
from treegen.verification.packed_probes import generate_packed_probes


def build_models():
    return [
        make_random_ensemble("boosted, three classes", 1).ensemble,
        treegen.from_sklearn(fit_estimator("forest")[0]).ensemble,
        treegen.from_sklearn(fit_estimator("xgboost, three classes")[0]).ensemble,
    ]


@pytest.mark.parametrize("leaves_only", [False, True])
def test_packed_probes_reach_every_reachable_leaf_with_few_rows(leaves_only):
    for model in build_models():
        packed = generate_packed_probes(model, leaves_only=leaves_only)
        for index, tree in enumerate(model.trees):
            reachable = {node for node, _ in tree.traversal.iter_regions(reachable_only=True) if tree.is_leaf[node]}
            assert set(packed.find_leaf_indices(index).tolist()) == reachable
        assert packed.n_rows < (
            model.n_leaves / 2 if leaves_only else len(probes.ProbeGenerator(model).generate_typed_rows()) / 3
        )


def test_packed_probes_detect_threshold_shift_of_one_ulp():
    """The leaves of a forest share their values, so a probe must also lie where the two branches disagree."""
    model = build_models()[1]
    packed = generate_packed_probes(model)
    tree = model.trees[0]
    expected = tree.value[packed.find_leaf_indices(0)]
    for node in np.flatnonzero(np.isfinite(tree.threshold)):
        for direction in (-np.inf, np.inf):
            threshold = tree.threshold.copy()
            threshold[node] = np.nextafter(threshold[node], direction)
            leaves = find_leaf_indices(replace(tree, threshold=threshold), packed.columns, packed.n_rows)
            assert (tree.value[leaves] != expected).any(), node


def test_packed_probes_decode_every_column_kind_for_generated_code(monkeypatch):
    monkeypatch.setattr(probes, "_MIN_LEAVES_TO_PACK", 0)
    model = make_random_ensemble("boosted, three classes", 1)
    checks = model.verify()
    assert_verified(checks)
    assert {check.leaves_reached for check in checks} == {model.n_leaves}
