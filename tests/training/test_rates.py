"""The criteria poisson and gamma, and exposure."""

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.support import require_package
from treegen.errors import DataError, OptionError

BASE_ROW = {"age": 40, "zone": "b", "power": 10}
MULTIPLIERS = [({"age": 20}, 2.0), ({"zone": "a"}, 1.5), ({"power": 90}, 0.7)]


def make_portfolio(row_count=30_000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count),
            "zone": rng.choice(list("abcd"), row_count),
            "power": rng.integers(0, 100, row_count),
            "years": rng.uniform(0.1, 1, row_count),
        }
    )
    rate = 0.3 * np.where(frame.age <= 25, 2, 1) * np.where(frame.zone == "a", 1.5, 1)
    rate *= np.where(frame.power > 70, 0.7, 1)
    return frame.assign(claims=rng.poisson(rate * frame.years), cost=rng.gamma(2, 5000 * rate))


def train_frequency(frame, **options):
    return treegen.train(frame, "claims", exposure="years", ignore="cost", **options)


@pytest.mark.parametrize("criterion", ["poisson", "gamma"])
def test_scorecard_recovers_multipliers(criterion):
    frame = make_portfolio()
    if criterion == "poisson":
        model = train_frequency(frame, algorithm="scorecard")
    else:
        model = treegen.train(frame, "cost", algorithm="scorecard", criterion="gamma", ignore=["claims", "years"])
    base, *others = model.predict(pd.DataFrame([BASE_ROW, *(BASE_ROW | change for change, _ in MULTIPLIERS)]))
    # With about 6,000 claims, a log multiplier has a standard error of 0.03.
    assert base == pytest.approx(0.3 if criterion == "poisson" else 3000, rel=0.06)
    assert np.divide(others, base) == pytest.approx([factor for _, factor in MULTIPLIERS], rel=0.09)
    assert "×" in str(model)


@pytest.mark.parametrize("algorithm", ["auto", "rules", "scorecard"])
def test_expected_claims_balance_and_deviance_matches_scikit_learn(algorithm):
    require_package("sklearn")
    from sklearn.metrics import mean_poisson_deviance

    frame = make_portfolio(8000)
    model = train_frequency(frame, algorithm=algorithm)
    rates = model.predict(frame.drop(columns="years"))
    assert rates.min() > 0 and rates @ frame.years == pytest.approx(frame.claims.sum(), rel=0.005)
    evaluation = model.evaluate(frame)
    expected = mean_poisson_deviance(frame.claims / frame.years, rates, sample_weight=frame.years)
    assert evaluation.scores["deviance"] == pytest.approx(expected) and evaluation.scores["deviance_explained"] > 0
    assert sum(band.actual for band in evaluation.rate_bands) == pytest.approx(frame.claims.sum())
    assert sum(band.expected for band in evaluation.rate_bands) == pytest.approx(rates @ frame.years)


@pytest.mark.parametrize("has_exposure", [False, True])
def test_poisson_tree_equals_scikit_learn(has_exposure):
    require_package("sklearn")
    from sklearn.tree import DecisionTreeRegressor

    frame = make_portfolio(5000).assign(zone=lambda rows: rows.zone.map(ord))
    features = ["age", "zone", "power"]
    years = frame.years if has_exposure else np.ones(len(frame))
    options = {"criterion": "poisson", "max_depth": 4}
    expected = DecisionTreeRegressor(**options).fit(frame[features], frame.claims / years, sample_weight=years)
    exposure = "years" if has_exposure else None
    model = treegen.train(
        frame, "claims", algorithm="cart", prune="none", features=features, exposure=exposure, **options
    )
    assert model.n_leaves == expected.get_n_leaves()
    assert model.predict(frame) == pytest.approx(expected.predict(frame[features]))


def test_invalid_target_or_exposure_raises_error_with_cause(tmp_path):
    frame = make_portfolio(200)
    with pytest.raises(DataError, match="above 0, but 'claims' has 0"):
        train_frequency(frame, criterion="gamma")
    with pytest.raises(DataError, match="the exposure is 0, but the target is not"):
        train_frequency(frame.assign(years=0.0))
    with pytest.raises(DataError, match="an exposure must be"):
        train_frequency(frame.assign(years=-1.0))
    frame.to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(OptionError, match="cannot be pushed down"):
        train_frequency(tmp_path / "rows.parquet", pushdown="always")
    with pytest.raises(DataError, match="one unit of 'years'"):
        train_frequency(frame).evaluate(frame.drop(columns="years"))


def test_record_prediction_is_clipped_like_table_prediction(tmp_path):
    (tmp_path / "p.policy").write_text(
        "predict y\nanswers: any number\nstart with 1 point\nif x is above 0 then subtract 5 points\n"
        "never predict below 0\n"
    )
    model = treegen.compile(tmp_path / "p.policy")
    assert model.predict({"x": 1.0}) == model.predict({"x": [1.0, 1.0]})[0] == 0
