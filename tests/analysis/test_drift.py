import numpy as np
import pandas as pd
import pytest

import treegen


def make_loans(n_rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "rate": rng.lognormal(2, 0.4, n_rows).round(2),
            "income": np.where(rng.random(n_rows) < 0.05, np.nan, rng.pareto(2, n_rows) * 30_000),
            "region": rng.choice(["north", "south", "east", "West"], n_rows, p=[0.5, 0.3, 0.19, 0.01]),
            "town": [f"town {k}" for k in rng.zipf(1.6, n_rows)],
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n_rows), "D"),
            "owner": rng.random(n_rows) < 0.4,
        }
    )
    risk = 0.3 * (frame.rate - 9) + (frame.region == "south") - 1.2 * (frame.income > 20_000) - frame.owner
    risk += 1.0 * (frame.opened > "2021-06-01") + 1.0 * (frame.town == "town 2")
    frame["loss"] = risk * 100 + rng.normal(0, 50, n_rows)
    frame["default"] = np.where(rng.random(n_rows) < 1 / (1 + np.exp(-risk)), "bad", "good")
    return frame


def train_loan_model(target="default", rows=None, **options):
    rows = make_loans(4000, 0) if rows is None else rows
    rows = rows.drop(columns="loss" if target == "default" else "default")
    return treegen.train(rows, target, **({"algorithm": "cart", "max_leaves": 40, "min_leaf": 30} | options))


@pytest.fixture(scope="module")
def model():
    trained_model = train_loan_model()
    assert set(trained_model.inputs) == {"rate", "income", "region", "town", "opened", "owner"}
    return trained_model


@pytest.mark.parametrize("target", ["default", "loss"])
def test_monitor_raises_no_alarm_on_same_distribution(target):
    model = train_loan_model(target)
    for seed, size in enumerate([1, 2, 5, 10, 20, 50, 100, 300, 1000, 5000] * 3 + [50_000], 1):
        assert model.monitor(make_loans(size, seed)).alarms == []


@pytest.mark.parametrize(
    ("column", "transform", "expected"),
    [
        ("rate", lambda rate: rate / 100, "below the training range"),
        ("income", lambda income: income * 4, "has shifted"),
        ("income", lambda income: income.mask(income.index % 3 == 0), "are missing"),
        ("region", lambda region: region.replace("south", "South"), "never saw, such as 'South'"),
        ("opened", lambda opened: opened + pd.Timedelta(days=400), "above the training range"),
        ("owner", lambda owner: owner | (owner.index % 4 > 0), "has shifted"),
    ],
)
def test_monitor_names_drifted_column_without_labels(model, column, transform, expected):
    rows = make_loans(400, 1).drop(columns="default")
    rows[column] = transform(rows[column])
    report = model.monitor(rows)
    input_alarms = [alarm for alarm in report.alarms if not alarm.startswith(("Rule", "The s"))]
    assert (
        report.drifted and len(input_alarms) == 1 and input_alarms[0].startswith(column) and expected in input_alarms[0]
    )


def test_monitor_names_rule_with_changed_event_rate(model):
    rows = make_loans(6000, 1)
    rule = max(model.rules(), key=lambda rule: rule.training.support * (rule.training.rate < 0.3))
    rows.loc[model.predict_rule(rows) == rule.rule, "default"] = model.event
    report = model.monitor(rows)
    rule_drift = report.rules[rule.rule - 1]
    assert (rule_drift.expected, rule_drift.actual) == (pytest.approx(rule.training.rate), 1)
    assert [alarm for alarm in report.alarms if alarm.startswith("In rule")] == [
        f"In rule {rule.rule}, the rate of bad is 100.0%, where training had {rule.training.rate:.1%}."
    ]
    assert model.monitor(rows.drop(columns="default")).ok


def test_monitor_ignores_survey_weights():
    rows = make_loans(4000, 0)
    rows["w"] = np.where(rows.rate > 9, 9.5, 0.5)
    assert train_loan_model(rows=rows, weight="w").monitor(make_loans(3000, 1).drop(columns="default")).alarms == []


def test_baseline_contains_no_training_values(model):
    incomes = set(make_loans(4000, 0).income)
    histogram = model.ensemble.metadata.population.inputs["income"]
    assert not incomes & set(histogram.edges) and sum(histogram.counts) == 4000
    assert histogram.counts[0] == histogram.counts[-2] == 0


def test_rules_accept_unlabeled_rows(model):
    rows = make_loans(500, 1)
    unlabeled = model.rules(rows.drop(columns="default"))
    labeled = model.rules(rows)
    assert [rule.on_data.support for rule in unlabeled] == [rule.on_data.support for rule in labeled]
    assert all(rule.on_data.confidence is None for rule in unlabeled)
    assert "data: support" in unlabeled.format() and unlabeled.format("csv") and unlabeled.format("markdown")
