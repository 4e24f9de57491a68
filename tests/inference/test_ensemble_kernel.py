"""The ensemble kernels return exactly the scores that traversing each tree separately does."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor

import treegen
from tests.ensembles import ENSEMBLE_SPECS, make_random_ensemble
from tests.support import make_random_table
from treegen.inference.predictor import Predictions
from treegen.inference.record_predictor import predict_record
from treegen.inference.tree_kernel import find_leaf_indices
from treegen.model.ensemble import Ensemble
from treegen.model.output_transform import OutputTransform
from treegen.verification.batches import build_probe_suite
from treegen.verification.packed_probes import generate_packed_probes


def assert_scores_match_traversal(model, probes):
    for n_rows in (0, 3, 17, 4_700):  # Row by row, in a partial block, and in several tasks.
        rows = probes.take(np.random.default_rng(n_rows).integers(probes.n_rows, size=n_rows))
        expected = model.sum_leaf_values([find_leaf_indices(tree, rows.columns, n_rows) for tree in model.trees])
        assert (rows.scores == expected).all()


@pytest.mark.parametrize("spec", ENSEMBLE_SPECS)
def test_scores_match_traversal_for_each_ensemble_spec(spec):
    model = make_random_ensemble(spec, 1).ensemble
    batch = build_probe_suite(model).common[0]
    assert_scores_match_traversal(model, batch.expected)
    for row, label in enumerate(batch.expected.labels.tolist()[:100]):
        assert predict_record(model, {name: values[row] for name, values in batch.columns.items()}) == label


def test_scores_match_traversal_for_multiway_categorical_splits():
    frame = make_random_table(0, 600)
    frame["town"] = [f"town {number}" for number in np.random.default_rng(0).integers(70, size=600)]
    tree = treegen.train(frame, "y", algorithm="c45", prune="none").ensemble.tree
    assert tree.n_children.max() > 32
    tree = replace(tree, value=np.arange(tree.n_nodes)[:, None] / 7, class_indices=None)
    model = Ensemble(replace(tree.schema, classes=()), (tree, tree), OutputTransform((0.1,)))
    assert_scores_match_traversal(model, generate_packed_probes(model))


@pytest.mark.parametrize("n_rows", [1_000, 40_000])
def test_predictions_match_sklearn_for_large_trees_and_32_bit_node_indices(n_rows):
    x = np.random.default_rng(0).normal(size=(n_rows, 8))
    forest = ExtraTreesRegressor(1, max_features=2, random_state=0).fit(x, x.sum(axis=1))
    model = treegen.from_sklearn(forest).ensemble
    assert (Predictions(model, dict(enumerate(x.T)), n_rows).labels == forest.predict(x)).all()
