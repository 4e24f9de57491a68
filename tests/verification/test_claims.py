"""Checks report what they ran, and have the coverage that the documentation states."""

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.importers.estimators import make_lightgbm
from tests.invariants.models import build_model, generate_rows
from treegen.model import reasons, scorecard_reasons
from treegen.verification import packed_probes
from treegen.verification.probes import describe_sampling


def list_detail_headings(check):
    return [detail.partition(":")[0] for detail in check.details]


def test_large_ensemble_probes_try_every_listed_category(monkeypatch):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"shop": pd.Categorical(rng.integers(0, 150, 6000)), "amount": rng.normal(size=6000)})
    estimator = make_lightgbm("number", n_estimators=200, num_leaves=31).fit(rows, rng.normal(size=6000))
    model = treegen.from_lightgbm(estimator).ensemble
    assert model.n_leaves > 5500
    probes = packed_probes.generate_packed_probes(model)
    tested_count = 0
    for index in range(0, len(model.trees), 40):
        tree = model.trees[index]
        for node, region in tree.traversal.iter_regions(reachable_only=True):
            is_below = np.array([node in (0, *tree.traversal.find_path(leaf)) for leaf in range(tree.n_nodes)])
            probed_codes = set(probes.columns[0][is_below[probes.find_leaf_indices(index)]].tolist())
            reachable = {
                code for code in tree.get_split_categories(node) if 0 not in region or region[0].contains(code)
            }
            assert reachable <= probed_codes
            tested_count += len(reachable)
    assert tested_count > 100
    assert describe_sampling(model) == ()
    monkeypatch.setattr(packed_probes, "_MAX_FLAG_COUNT", 1000)
    assert describe_sampling(model)[0].startswith("Sampled")


def test_check_reports_normalized_header(tmp_path):
    generate_rows().rename(columns=str.upper).to_csv(tmp_path / "rows.csv", index=False)
    (check,) = build_model("tree").verify(data=tmp_path / "rows.csv", to="python")
    assert list_detail_headings(check) == ["Normalized first"]


@pytest.mark.parametrize("options", [{}, {"table": "bank.loans", "view": "scored", "probabilities": True}], ids=str)
def test_check_reports_edited_file(options, tmp_path):
    model = build_model("tree")
    path = tmp_path / "predict.sql"
    source = model.emit("sql", dialect="sqlite", **options)
    path.write_text(source + ";\n", "utf-8", newline="\r\n")
    assert model.verify(path)[0].details == ()
    path.write_text(source + "LIMIT 5000\n", "utf-8")
    assert list_detail_headings(model.verify(path)[0]) == ["Edited"]


@pytest.mark.parametrize("name", ["tree", "scorecard"])
def test_check_finds_bug_in_shared_reason_code(name, monkeypatch):
    compute_scores = reasons.compute_event_scores
    for module in (reasons, scorecard_reasons):
        monkeypatch.setattr(module, "compute_event_scores", lambda model, tree: -compute_scores(model, tree))
    checks = build_model(name).verify(to=["python", "sql"], dialect=["sqlite"], reasons=2)
    assert [check.status for check in checks] == ["failed", "failed"]
