"""A scorecard as a bank uses it: scale, special and missing values, bands, reasons, recalibration and monitoring."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.invariants.models import compile_text
from tests.support import assert_verified, require_package, run_cli
from treegen.errors import OptionError

BANK_SCALE = {"base_score": 600, "base_odds": 50, "pdo": 20}


@cache
def generate_applicants(seed=0, row_count=6000, income_shift=0.0, risk_shift=0.0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "income": rng.lognormal(10.5 + income_shift, 0.5, row_count).round(-2),
            "months": rng.integers(0, 1500, row_count).astype(float),
            "housing": rng.choice(["own", "rent", "family"], row_count),
            "debt": pd.Series(rng.random(row_count).round(2)).mask(rng.random(row_count) < 0.1),
        }
    )
    risk = -1.8 * np.log(rows.income / 36_000) + 1.5 * rows.debt.fillna(0.8) - (rows.housing == "own") - 1 + risk_shift
    code = rng.choice([0, -7, 999], row_count, p=[0.8, 0.1, 0.1])
    risk += np.select([code == -7, code == 999], [-3.0, 0.5], -rows.months / 750)
    rows["months"] = rows.months.mask(rows.months == 999, 998).mask(code != 0, code)
    rows["default"] = np.where(risk + rng.logistic(size=row_count) > 0, "bad", "good")
    return rows


@cache
def train_card(max_depth=1, **options):
    special = {"months": [-7, 999]}
    return treegen.train(
        generate_applicants(), "default", algorithm="scorecard", max_depth=max_depth, special=special, **options
    )


def test_bank_scale_gives_stated_odds():
    model = train_card(base_score=660, base_odds=30, pdo=40)
    rows = generate_applicants(1)
    probability = model.predict_proba(rows)[:, model.classes.index("bad")]
    assert model.predict_score(rows) == pytest.approx(660 + 40 * np.log2((1 - probability) / probability / 30))
    assert probability.mean() == pytest.approx((rows.default == "bad").mean(), abs=0.015)
    assert ((probability > 0.5) == (model.predict(rows) == "bad")).all()


def test_cutoff_in_points_declines_below_that_score():
    model = train_card(**BANK_SCALE).with_cutoff(520)
    rows = generate_applicants(1)
    for candidate in (model, compile_text(model.emit("policy")), model.refresh(rows)):
        assert ((candidate.predict_score(rows) < 520) == (candidate.predict(rows) == "bad")).all()
    assert "A total below 520 predicts bad" in str(model)


@pytest.mark.parametrize("options", [{"pdo": 0}, {"base_odds": -1}, {"pdo": 20, "cutoff": 30}, {"cutoff": 500}])
def test_invalid_scale_or_points_are_rejected(options):
    with pytest.raises(OptionError):
        train_card(**options)


@pytest.mark.parametrize("algorithm", ["auto", "cart", "rules", "scorecard"])
def test_special_values_are_outside_order(algorithm):
    monotone = None if algorithm == "rules" else {"months": "down"}
    options = {"algorithm": algorithm, "special": {"months": "-7,999"}, "monotone": monotone}
    model = treegen.train(generate_applicants(), "default", **options)
    rows = generate_applicants(1, 500)

    def compute_risk(months):
        return model.predict_proba(rows.assign(months=months))[:, model.classes.index("bad")]

    assert compute_risk(-7).mean() < compute_risk(0).mean() / 1.5
    assert compute_risk(999).mean() > 1.5 * compute_risk(998).mean()
    assert (compute_risk(998.5) == compute_risk(999.5)).all()
    assert (compute_risk(-8) == compute_risk(-6)).all()
    assert not monotone or model.monotone["months"] == "down"
    assert_verified(model.verify(data=rows))


def test_bins_partition_rows_and_sum_to_score():
    model = train_card(**BANK_SCALE)
    rows = generate_applicants()
    bins = model.bins()
    assert list(bins) == ["feature", "bin", "rows", "events", "event_rate", "woe", "iv", "points"]
    assert (bins.rows > 0).all()
    assert (bins.groupby("feature").rows.sum() == len(rows)).all()
    assert {"months is -7", "months is 999", "debt is missing"} <= set(bins.bin)
    assert model.ensemble.transform.base[0] * len(rows) + bins.points @ bins.rows == model.predict_score(rows).sum()
    pd.testing.assert_frame_equal(model.bins(rows), bins)


def test_woe_and_iv_equal_optbinning():
    require_package("optbinning")
    from optbinning import OptimalBinning

    rows = generate_applicants(1)
    bins = train_card().bins(rows).query("feature == 'debt'")
    edges = [float(label.rpartition(" ")[2]) + 1e-7 for label in bins.bin[:-2]]
    options = {"user_splits": edges, "user_splits_fixed": [True] * len(edges), "monotonic_trend": None}
    table = OptimalBinning(**options).fit(rows.debt, (rows.default == "bad").astype(int)).binning_table.build()
    expected = table[table.Count > 0].drop("Totals")
    assert bins.rows.tolist() == expected.Count.tolist()
    assert bins.woe.tolist() == pytest.approx(expected.WoE.tolist())
    assert bins.iv.tolist() == pytest.approx(expected.IV.tolist())


def test_bins_flag_points_that_contradict_rate(tmp_path):
    policy = "predict default\nanswers: bad, good\nif housing is own then add 20\nanswer bad if the total is above 0\n"
    model = compile_text(policy, generate_applicants())
    model.save(tmp_path / "card.json")
    assert model.bins().attrs["contradicts_rate"] == [0, 1]
    assert "! marks points" in run_cli("bins", tmp_path / "card.json").stdout
    assert "! marks points" in model.report()


@pytest.mark.parametrize("max_depth", [1, 3])
@pytest.mark.parametrize("columns", [["income"], ["housing"], ["income", "housing", "months"]])
def test_unseen_missing_value_gets_average_points(max_depth, columns):
    model = train_card(max_depth)
    rows = generate_applicants()
    tolerance = len(model.ensemble.settings.average_rules) / 2
    failed_feed = rows.assign(**dict.fromkeys(columns))
    assert model.predict_score(failed_feed).mean() == pytest.approx(model.predict_score(rows).mean(), abs=tolerance)


@pytest.mark.parametrize("options", [{}, BANK_SCALE])
def test_reasons_rank_points_lost_against_best_band(options):
    model = train_card(**options)
    rows = generate_applicants(1, 200)
    sign = -1 if options else 1
    losses = {}
    for name in model.inputs:
        values = [*generate_applicants()[name].drop_duplicates().sort_values()[:: 5 if name != "housing" else 1], None]
        values += [-7, 999] * (name == "months")
        best = np.min([sign * model.predict_score(rows.assign(**{name: value})) for value in values], axis=0)
        losses[name] = sign * model.predict_score(rows) - best
    for row, reasons in enumerate(model.predict_reasons(rows, 4)):
        ranked = [losses[next(name for name in losses if name in text)][row] for text in reasons if text]
        assert ranked == sorted((loss[row] for loss in losses.values() if loss[row] > 0), reverse=True)


@pytest.mark.parametrize("cutoff", [0.3, 1e-6])
@pytest.mark.sampled
def test_every_declined_row_has_reasons_for_distinct_columns(cutoff):
    model = train_card(3).with_cutoff(cutoff)
    rows = generate_applicants(1)
    reasons = model.predict_reasons(rows, 4)
    assert reasons[model.predict(rows) == "bad", 0].all()
    for name in model.inputs:
        assert max(sum(name in text for text in row if text) for row in reasons) == 1
    assert_verified(model.verify(data=rows[:300], reasons=3))


def test_reasons_use_policy_texts():
    model = compile_text(
        "predict default\nanswers: bad, good\nevent: bad\nstart with 500 points\n"
        "scale: 600 points at odds of 50 to 1, 20 points to double the odds\n"
        'if income is above 50000 then add 30\nif debt is above 0.5 then subtract 10 because "R2 Debt"\n'
        'reason for income: "R1 Income"\n'
    )
    for candidate in (model, compile_text(model.emit("policy"))):
        assert candidate.predict_reasons({"income": 100, "debt": 0.9}) == ["R1 Income", "R2 Debt", None]


def test_intercept_only_refresh_matches_new_rate():
    model = train_card(**BANK_SCALE)
    rows = generate_applicants(1, risk_shift=0.7)
    refreshed = model.refresh(rows, intercept_only=True)
    assert len(set(refreshed.predict_score(rows) - model.predict_score(rows))) == 1
    assert refreshed.predict_proba(rows)[:, 0].mean() == pytest.approx((rows.default == "bad").mean(), abs=0.004)


def test_monitor_tells_changed_population_from_broken_model():
    model = train_card(3, cutoff=0.3)
    shifted = model.monitor(generate_applicants(1, income_shift=-0.3))
    broken = model.monitor(generate_applicants(1, risk_shift=0.7))
    assert any("share of decisions" in alarm for alarm in shifted.alarms)
    assert shifted.score_psi > 0.1 > broken.score_psi
    assert not any("model predicts" in alarm for alarm in shifted.alarms)
    assert any("model predicts" in alarm for alarm in broken.alarms)


@pytest.mark.parametrize("row_count", [60, 500, 30_000])
def test_monitor_raises_no_alarm_on_fresh_samples(row_count):
    assert [train_card(3).monitor(generate_applicants(seed, row_count)).alarms for seed in range(1, 9)] == [[]] * 8


def test_periods_and_bins_in_database_equal_those_in_memory(tmp_path):
    import duckdb

    model = train_card(3, **BANK_SCALE)
    rows = pd.concat(
        generate_applicants(month, 900, -0.2 * month).assign(month=f"2026-0{month}") for month in (1, 2, 3)
    )
    with duckdb.connect(tmp_path / "loans.duckdb") as connection:
        connection.execute("CREATE TABLE loans AS SELECT * FROM rows")
    source = {"db": f"duckdb:///{tmp_path / 'loans.duckdb'}", "table": "loans"}
    expected = model.monitor(rows, by="month")
    assert [period.rows for period in expected.periods] == [900] * 3
    assert expected.periods[0].psi < expected.periods[2].psi
    assert model.monitor(by="month", **source).build_period_table() == expected.build_period_table()
    pd.testing.assert_frame_equal(model.bins(**source), model.bins(rows))
    assert "Predicted and actual" in model.report(data=rows, by="month")


def test_diff_gives_event_rate_of_swapped_rows():
    old = train_card(cutoff=0.3)
    new = train_card(3, cutoff=0.3)
    rows = generate_applicants(1)
    moves = old.diff(new, rows).moves
    assert len(moves) == 2
    for move in moves:
        is_moved = (old.predict(rows) == move["old"]) & (new.predict(rows) == move["new"])
        assert move["event_rate"] == pytest.approx((rows.default[is_moved] == "bad").mean())
