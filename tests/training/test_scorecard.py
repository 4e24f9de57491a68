import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.support import assert_verified, make_random_table
from treegen.codegen.sql.dialects import DIALECTS
from treegen.codegen.sql.values import format_inline_table
from treegen.database import sampling
from treegen.database.engines.base import Engine
from treegen.database.engines.embedded import DuckDBEngine
from treegen.database.relation import open_relation
from treegen.errors import DataError, OptionError
from treegen.model.bands import compute_bands
from treegen.options import TrainOptions
from treegen.sklearn import TreeClassifier, TreeRegressor
from treegen.training.binned import dataset
from treegen.training.cross_validation import cross_validate
from treegen.training.scorecard.fit import fit_scorecard
from treegen.training.trainer import TrainRequest, load_dataset


def train_scorecard(frame, target="y", max_rules=6, **options):
    return treegen.train(frame, target, algorithm="scorecard", max_rules=max_rules, **options)


def make_customers(n_rows=1500, seed=0):
    """Return a table whose target comes from three rules, worth about 40, 40 and -81 points."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n_rows),
            "debt": rng.uniform(0, 1000, n_rows),
            "plan": rng.choice(list("abcd"), n_rows),
            "owner": rng.random(n_rows) < 0.5,
            "noise": rng.normal(size=n_rows),
        }
    )
    log_odds = -1 + 1.4 * (frame.age > 40) + 1.4 * (frame.plan > "b") - 2.8 * ((frame.debt > 500) & frame.owner)
    return frame.assign(y=np.where(rng.logistic(size=n_rows) < log_odds, "yes", "no"))


def list_rule_trees(model):
    """Return the trees of the rules, without the terms that give a missing value the average points."""
    ensemble = model.ensemble
    return [tree for tree in ensemble.trees if tree.rule.number not in ensemble.settings.average_rules]


def compute_rule_matches(model, frame):
    """Return whether each row of `frame` matches each rule, as bool (n_rows, n_rules)."""
    ensemble = model.ensemble
    records = [ensemble.encode_record(record) for record in frame.to_dict("records")]
    trees = list_rule_trees(model)
    return np.array([[tree.rule_numbers[tree.traversal.find_leaf(row)] > 0 for tree in trees] for row in records])


def get_points(model):
    return np.array([tree.value[tree.rule_leaves[0]] for tree in list_rule_trees(model)])


def test_scorecard_recovers_true_rules_thresholds_and_points():
    model = train_scorecard(make_customers(8000), event="yes")
    assert model.kind == "scorecard"
    assert "debt > 500 and owner is True" in str(model) and "age ≤ 40" in str(model)
    points = np.sort(np.abs(get_points(model)[:, 0]))
    assert points[-3:] == pytest.approx([40, 40, 81], abs=6) and (points[:-3] < 10).all()
    assert model.ensemble.transform.scale == 20 / math.log(2)


@pytest.mark.parametrize(("seed", "n_classes"), [(0, 3), (1, 0), (2, 2), (3, 2), (4, 0), (5, 4)])
def test_scorecard_on_all_column_kinds_saves_verifies_and_counts_rows(seed, n_classes, tmp_path):
    frame = make_random_table(seed, 150, n_classes)
    data, _, options = load_dataset(frame, TrainRequest.from_keywords("y", {"algorithm": "scorecard", "max_rules": 12}))
    treegen.Model(fit_scorecard(data, options, validate=False)).save(tmp_path / "model.json")
    model = treegen.load(tmp_path / "model.json")
    assert model.n_rules > 5 and (get_points(model) % 1 == 0).all()
    supports = [tree.statistics.support[tree.rule_leaves[0]] for tree in list_rule_trees(model)]
    assert compute_rule_matches(model, frame).sum(axis=0).tolist() == supports
    # With the wrong rows under any rule, the fitted scorecard would not be calibrated.
    if n_classes:
        class_fractions = [np.mean(frame.y == label) for label in model.classes]
        assert model.predict_proba(frame).mean(axis=0) == pytest.approx(class_fractions, abs=0.015)
    else:
        assert model.predict(frame).mean() == pytest.approx(frame.y.mean(), abs=0.06)
    if seed < 2:
        assert_verified(model.verify(data=frame))


def test_noise_yields_no_rules_and_warning():
    frame = make_customers(600).assign(y=np.random.default_rng(1).random(600) < 0.3)
    frame["ticket"] = np.random.default_rng(2).integers(0, 200, 600).astype(str).astype(object) + "x"
    model = train_scorecard(frame)
    assert model.n_rules == 0 and any("no rules" in note for note in model.notes)
    assert model.predict_proba(frame)[0, 1] == pytest.approx(frame.y.mean(), abs=0.01)


@pytest.mark.parametrize("y", [[2.5] * 40, ["a", "b"], [1e-200, 3e-200] * 20, [1e90, -1e90] * 20])
def test_degenerate_targets_yield_loadable_model(y, tmp_path):
    frame = pd.DataFrame({"x": np.arange(len(y)) % 2 * 1.5, "y": y})
    train_scorecard(frame, task="classification" if isinstance(y[0], str) else "regression").save(
        tmp_path / "model.json"
    )
    predicted = treegen.load(tmp_path / "model.json").predict(frame)
    if len(y) > 2:
        assert list(predicted) == (y if isinstance(y[0], str) else pytest.approx(y, rel=0.01, abs=0))


def test_scores_are_invariant_to_row_order_column_order_and_thread_count(monkeypatch):
    frame = make_customers(800)
    first = train_scorecard(frame)
    monkeypatch.setenv("TREEGEN_THREADS", "1")
    second = train_scorecard(frame.sample(frac=1, random_state=0)[frame.columns[::-1]])
    assert first.n_rules and (first.predict_score(frame) == second.predict_score(frame)).all()


def test_duplicate_rows_and_groups_do_not_cause_overfitting():
    rng = np.random.default_rng(3)
    people = pd.DataFrame(rng.normal(size=(120, 4))).add_prefix("x").assign(y=rng.random(120) < 0.5)
    copied = pd.concat([people] * 8, ignore_index=True)
    assert train_scorecard(copied).n_rules == 0
    visits = copied.assign(person=np.arange(len(copied)) % 120, day=rng.normal(size=len(copied)))
    assert train_scorecard(visits, ignore="person").n_rules > 3
    assert train_scorecard(visits, group="person").n_rules == 0


def test_count_weights_equal_repeated_rows():
    frame = make_customers(6000).assign(age=lambda rows: rows.age // 20)[["age", "plan", "y"]]
    counts = frame.value_counts().reset_index()
    by_rows = train_scorecard(frame, max_rules=2)
    by_counts = train_scorecard(counts, max_rules=2, weight="count")
    assert by_rows.n_rules == 2 and str(by_rows) == str(by_counts)


def make_prices(n_rows=500):
    frame = make_customers(n_rows)
    noise = np.random.default_rng(4).normal(0, 9000, n_rows)
    return frame.assign(y=200_000 + 50_000 * (frame.age > 40) - 30_000 * frame.owner + noise)


def test_regression_points_are_rounded_and_robust_to_outlier():
    frame = make_prices()
    model = train_scorecard(frame)
    assert (get_points(model) % 1000 == 0).all() and (model.predict(frame) == model.predict_score(frame)).all()
    frame.loc[7, "y"] = 1e12
    assert np.median(np.abs(train_scorecard(frame).predict(frame) - model.predict(frame))) <= 2000


def test_systematic_outliers_are_predicted():
    frame = make_prices(2000)
    frame.loc[:14, ["plan", "y"]] = "rare", 5e7
    assert train_scorecard(frame, min_leaf=10).predict(frame)[:15] == pytest.approx(5e7, rel=0.1)


def test_rules_respect_limits_and_are_not_near_duplicates():
    frame = make_customers(900).assign(twin=lambda rows: rows.debt + rows.noise)
    frame["y"] = 3 * np.sin(frame.debt // 100 * 2) + 3 * (frame.age // 15 % 2) * frame.owner + frame.noise / 10
    model = train_scorecard(frame.drop(columns="noise"), max_rules=12, max_depth=2, min_leaf="10%")
    matches = compute_rule_matches(model, frame)
    assert 8 <= model.n_rules <= 12 and max(len(tree.input_indices) for tree in list_rule_trees(model)) == 2
    assert matches.sum(axis=0).min() >= 90 and (~matches).sum(axis=0).min() >= 90
    assert max(abs(np.corrcoef(a, b)[0, 1]) for a, b in combinations(matches.T, 2)) <= 0.9


def test_rules_do_not_cancel_each_other():
    frame = make_customers(1000)
    y = 10.0 * ((frame.age > 40) & (frame.plan != "a")) + 3 * frame.owner + frame.noise
    assert (get_points(train_scorecard(frame.assign(y=y).drop(columns="noise"))) != 0).sum() == 2
    xor_model = train_scorecard(frame.assign(y=frame.owner ^ (frame.age > 50)))
    assert {tree.depth for tree in list_rule_trees(xor_model)} == {2} and np.abs(get_points(xor_model)).max() < 400


def test_event_costs_and_class_weights_affect_outputs():
    frame = make_customers()
    model = train_scorecard(frame, event="yes")
    flipped = train_scorecard(frame, event="no")
    assert (model.predict_score(frame) == -flipped.predict_score(frame)).all()
    with_costs = train_scorecard(frame, event="yes", costs={"yes:no": 4})
    probability = with_costs.predict_proba(frame)[:, 1]
    assert (probability == model.predict_proba(frame)[:, 1]).all()
    assert ((with_costs.predict(frame) == "yes") == (probability > 0.2)).all()
    assert train_scorecard(frame, class_weight={"yes": 4}).predict_proba(frame)[:, 1].mean() > probability.mean() + 0.15


def test_rules_handle_dates_missing_values_and_ordered_categories():
    rng = np.random.default_rng(5)
    day = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 40, 900) * 7, unit="D"))
    grade = rng.integers(0, 5, 900)
    income = pd.Series(rng.normal(size=900)).mask(rng.random(900) < 0.2)
    y = 3.0 * (day >= "2020-04-01") + 2 * income.isna() + (grade % 2) + rng.normal(0, 0.1, 900)
    frame = pd.DataFrame({"day": day, "grade": np.array(list("EDCBA"))[grade], "income": income, "y": y})
    model = train_scorecard(frame, max_depth=1, order={"grade": "E,D,C,B,A"})
    assert "income is missing" in str(model) and np.abs(model.predict(frame) - y).max() < 0.5
    matches = compute_rule_matches(model, pd.DataFrame({"day": day[0], "grade": list("EDCBA"), "income": 0.0}))
    assert np.diff(matches, axis=0).sum(axis=0).max() == 1


def test_rules_can_check_only_for_missing_category(tmp_path):
    frame = make_customers(400)[["plan", "owner", "age"]].astype(object).assign(grade=list("ABCD") * 100)
    frame = frame.mask(np.random.default_rng(9).random(frame.shape) < 0.3)
    is_present = frame.notna()
    y = 8.5 * ~is_present.plan + 4 * (is_present.owner & is_present.grade) + 2 * (is_present.age & ~is_present.grade)
    train_scorecard(frame.assign(y=y), order={"grade": "A,B,C,D"}, task="regression").save(tmp_path / "model.json")
    model = treegen.load(tmp_path / "model.json")
    assert np.abs(model.predict(frame) - y).max() < 0.1
    assert_verified(model.verify(data=frame))


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_monotone_constraints_hold_against_contrary_data(n_classes):
    rng = np.random.default_rng(n_classes)
    frame = make_customers(700).assign(debt=lambda rows: rows.debt.mask(rows.noise > 1))
    signal = np.sin(frame.age / 6) + np.cos(frame.debt.fillna(0) / 90) * frame.owner + frame.age / 40
    signal += frame.plan.isin(["b", "d"]) + rng.normal(0, 0.2, 700)
    frame["y"] = pd.qcut(signal, n_classes, labels=list("pqr")[:n_classes]).astype(str) if n_classes else signal
    options = {"max_rules": 10, "order": {"plan": "a,b,c,d"}, "event": "q" if n_classes else None}
    sweeps = {"age": np.arange(10, 90), "debt": np.arange(1100.0, -100, -10), "plan": list("abcd")}

    def compute_min_step(model):
        min_steps = []
        for name, values in sweeps.items():
            rows = frame[:60].loc[np.arange(60).repeat(len(values))].assign(**{name: np.tile(values, 60)})
            output = model.predict_proba(rows)[:, 1] if n_classes else model.predict(rows)
            min_steps.append(np.diff(output.reshape(60, -1)).min())
        return min(min_steps)

    constrained = train_scorecard(frame, monotone={"AGE": "up", "debt": "down", "plan": "up"}, **options)
    assert set(constrained.inputs) & set(sweeps)
    assert compute_min_step(constrained) >= -1e-15 and compute_min_step(train_scorecard(frame, **options)) < -0.05


def test_start_rules_are_locked_on_different_table():
    old = make_customers(2000).replace({"plan": {"d": "gone"}})[["plan", "noise", "y"]]
    start = train_scorecard(old, max_rules=1, event="yes").ensemble
    tree = start.trees[0]
    start = replace(start, trees=(replace(tree, explicit_rule_numbers=tree.explicit_rule_numbers * 7),))
    data, _, options = load_dataset(
        make_customers(seed=1), TrainRequest.from_keywords("y", {"algorithm": "scorecard", "max_rules": 4})
    )
    model = treegen.Model(fit_scorecard(data, options, start))
    assert [max(tree.rule_numbers) for tree in model.ensemble.trees][:3] == [7, 8, 9] and model.n_rules <= 4
    assert get_points(model)[0] == get_points(treegen.Model(start))[0] and model.event == "yes"
    probes = make_customers(6).assign(plan=["a", "b", "c", "d", "gone", None])
    assert (compute_rule_matches(model, probes)[:, 0] == compute_rule_matches(treegen.Model(start), probes)[:, 0]).all()

    by_age = train_scorecard(make_customers()[["age", "y"]], max_rules=1, event="yes").ensemble
    with pytest.raises(OptionError, match=r"--monotone.*'age'"):
        fit_scorecard(data, replace(options, monotone={"age": "down"}), by_age)
    assert fit_scorecard(data, replace(options, monotone={"age": "up"}), by_age).n_rules > 1


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"max_leaves": 5}, OptionError, "--max-leaves is for trees"),
        ({"prune": "none"}, OptionError, "--prune is for trees"),
        ({"algorithm": "auto", "max_rules": 5}, OptionError, "--max-rules is for"),
        ({"target": ["a"] * 50}, DataError, "only one class"),
        ({"max_rules": 1000}, OptionError, "at most 150"),
        ({"monotone": {"plan": "up"}}, OptionError, "no order"),
        ({"monotone": {"agee": "up"}}, OptionError, "agee"),
        ({"target": "plan", "monotone": {"age": "up"}}, OptionError, "needs --event"),
        ({"target": "plan", "costs": {"a:b": 2}}, OptionError, "two classes only"),
        ({"target": "debt", "class_weight": "balanced"}, OptionError, "needs classes"),
    ],
)
def test_inapplicable_options_are_rejected(options, error_type, message):
    with pytest.raises(error_type, match=message):
        treegen.train(make_customers(50), **{"target": "y", "algorithm": "scorecard"} | options)


def test_held_out_score_is_unbiased_on_noise():
    rng = np.random.default_rng(6)
    frame = pd.DataFrame(rng.normal(size=(300, 30))).add_prefix("x").assign(y=rng.random(300) < 0.5)
    data, _, options = load_dataset(frame, TrainRequest.from_keywords("y", {"algorithm": "scorecard", "max_rules": 8}))
    overfitted = treegen.Model(fit_scorecard(data, options, validate=False))
    training_accuracy = np.mean(overfitted.predict(frame) == frame.y)
    score = cross_validate(data, options, lambda fold: fit_scorecard(fold, options, validate=False))
    assert score.value < min(0.57, training_accuracy - 0.05)


def test_large_table_sample_keeps_rare_class(monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_SAMPLE_ROWS", 2000)
    frame = make_customers(30_000)
    frame["y"] = np.random.default_rng(7).random(len(frame)) < np.where(frame.age > 70, 0.03, 0.002)
    model = train_scorecard(frame)
    assert "points fitted on all" in model.ensemble.metadata.method and "age > 70" in str(model)
    assert model.predict_proba(frame)[:, 1].mean() == pytest.approx(frame.y.mean(), rel=0.03)


def test_engine_sample_is_unbiased_on_duplicate_and_periodic_rows(database, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 200)
    rows = format_inline_table(DIALECTS[database.dialect], {"x": [number % 4 for number in range(400)]}, "t")
    storage = {"spark": " USING parquet", "clickhouse": " ENGINE = Log"}.get(database.dialect, "")
    database.run(f"CREATE TABLE birds{storage} AS SELECT * FROM {rows}")
    with open_relation(None, database.url, "birds", force_pushdown=False) as relation:
        sample = sampling.fetch_sample(relation, TrainOptions())
    assert np.bincount(np.array(sample.fetch_column(0), int)) == pytest.approx([50] * 4, abs=6)


def test_build_reports_sample_size_and_verifies_in_engine(tmp_path, monkeypatch):
    import duckdb

    for engine in (Engine, DuckDBEngine):
        monkeypatch.setattr(engine, "max_fetch_cells", 6 * 1000)
    with duckdb.connect(tmp_path / "db") as connection:
        connection.from_df(make_customers(4000)).create("people")
    url = f"duckdb:///{tmp_path / 'db'}"
    result = treegen.build(None, "y", tmp_path / "out", db=url, table="people", algorithm="scorecard", max_rules=3)
    metadata = result.model.ensemble.metadata
    assert_verified(result.checks)
    assert 900 < metadata.rows < 1100 and f"{metadata.rows:,} of the 4,000 rows" in metadata.method
    assert metadata.score.auc > 0.75 and any("DuckDB" in check.engine and check.rows for check in result.checks)


def test_bands_sum_to_score_and_count_rows():
    frame = make_customers().assign(debt=lambda rows: rows.debt.mask(rows.y.eq("yes") & (rows.noise > 0.5)))
    model = train_scorecard(frame, max_rules=8, max_depth=1)
    ensemble = model.ensemble
    total = np.full(len(frame), model.ensemble.transform.base[0])
    records = [ensemble.encode_record(record) for record in frame.to_dict("records")]
    for index, bands in compute_bands(ensemble).items():
        in_band = np.array([[band.condition.contains(record[index]) for band in bands] for record in records])
        assert (in_band.sum(axis=1) == 1).all()
        name = ensemble.schema.features[index].name
        assert [rows for rows, _, _ in ensemble.metadata.bins[name]] == in_band.sum(axis=0).tolist()
        total += in_band @ [band.points[0] for band in bands]
    assert (total == model.predict_score(frame)).all() and "debt is missing" in str(model)


def test_tree_build_suggests_scorecard_only_when_clearly_better(tmp_path, caplog):
    rng = np.random.default_rng(8)
    frame = pd.DataFrame(rng.integers(0, 2, (600, 12))).add_prefix("x")
    for y, expected in ((frame.sum(axis=1) + rng.normal(size=600), True), (frame.x0 + frame.x1 / 2, False)):
        caplog.clear()
        treegen.build(frame.assign(y=y), "y", tmp_path, task="regression")
        assert ("--algorithm scorecard" in caplog.text) == expected


def test_sklearn_estimators_accept_scorecard_algorithm():
    frame = make_customers(500)
    x = frame.drop(columns="y")
    classifier = TreeClassifier(algorithm="scorecard", max_rules=3).fit(x, frame.y)
    assert classifier.model_.kind == "scorecard" and classifier.score(x, frame.y) > 0.68
    assert classifier.feature_importances_.sum() == pytest.approx(1) and classifier.feature_importances_[-1] == 0
    regressor = TreeRegressor(algorithm="scorecard", max_rules=3, monotone={"age": "up"})
    assert regressor.fit(x, make_prices().y).score(x, make_prices().y) > 0.85
