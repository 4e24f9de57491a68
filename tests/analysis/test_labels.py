"""`monitor` and `evaluate` with unknown labels, category aliases and groups."""

import numpy as np
import pytest

import treegen
from tests.invariants.models import build_model, generate_rows


def test_monitor_alarms_on_unseen_category_alias(tmp_path):
    rows = generate_rows(seed=1)
    rows.assign(region=rows.region.str.upper()).to_csv(tmp_path / "rows.csv", index=False)
    alarms = build_model("scorecard").monitor(tmp_path / "rows.csv").alarms
    assert any("region" in alarm and "SOUTH" in alarm for alarm in alarms) or any("NORTH" in alarm for alarm in alarms)


@pytest.mark.parametrize("in_database", [False, True])
def test_unknown_label_is_named_and_excluded_from_rates(in_database, tmp_path):
    model = build_model("tree")
    rows = generate_rows(seed=1)
    is_open = rows.index % 4 == 0
    source = {"data": rows.assign(default=rows.default.mask(is_open, "open"))}
    if in_database:
        source["data"].to_parquet(tmp_path / "rows.parquet")
        source = {"db": "duckdb:///:memory:", "table": str(tmp_path / "rows.parquet")}
    evaluation = model.evaluate(**source)
    assert evaluation.scores == pytest.approx(model.evaluate(rows[~is_open]).scores)
    assert "'open'" in str(evaluation)
    report = model.monitor(**source)
    assert [rule.actual for rule in report.rules] == [rule.actual for rule in model.monitor(rows[~is_open]).rules]
    assert len(report.alarms) == 1 and "'open'" in report.alarms[0]


def test_monitor_treats_empty_target_as_absent():
    rows = generate_rows(seed=1)
    model = build_model("tree")
    assert model.monitor(rows.assign(default=None)) == model.monitor(rows.drop(columns="default"))


def test_monitor_ignores_float32_rounding_at_bin_edges():
    rates = np.random.default_rng(0).choice([0.1, 0.2, 0.3], 2000)
    rows = {"rate": rates, "flag": np.random.default_rng(1).random(2000) < 2 * rates}
    float32_rows = rows | {"rate": rates.astype("float32")}
    assert not treegen.train(rows, "flag").monitor(float32_rows).drifted
    assert not treegen.train(float32_rows, "flag").monitor(rows).drifted


def test_group_ratios_cover_both_outcomes_and_name_cutoff():
    model = build_model("scorecard").with_cutoff(0.3)
    rows = generate_rows(seed=1)
    evaluation = model.evaluate(rows, by="plan")
    approval_rates = rows.assign(approved=model.predict(rows) == "good").groupby("plan").approved.mean()
    ratios = [group["non_selection_ratio"] for group in evaluation.by_group]
    assert ratios == pytest.approx((approval_rates / approval_rates.max()).tolist())
    for text in ("bad: ratio to highest", "good: ratio to highest", "at a cut-off of 0.3 (-24 points)"):
        assert text in str(evaluation)


def test_scorecard_cutoffs_are_given_in_points():
    model = build_model("scorecard")
    rows = generate_rows(seed=1)
    cutoffs = model.evaluate(rows).cutoffs
    assert len(cutoffs) > 5
    for metrics in cutoffs:
        assert (model.predict_score(rows) >= metrics.points).mean() == pytest.approx(metrics.selected)
