"""Tables on which naive cross-validation is biased."""

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.support import make_random_table
from tests.training.tables import make_dataset, make_noise_table, make_step_table, sample_bernoulli, score_options
from treegen.training.folds import assign_folds, find_row_groups


def add_ticket_column(frame, n_tickets):
    return frame.assign(ticket=[f"T{n}" for n in np.random.default_rng(3).integers(0, n_tickets, len(frame))])


@pytest.mark.parametrize("n_tickets", [60, 300, 1100])
@pytest.mark.parametrize("options", [{}, {"metric": "accuracy"}, {"task": "regression"}], ids=str)
def test_high_cardinality_noise_feature_is_not_selected(n_tickets, options):
    frame = add_ticket_column(make_step_table(900).astype({"y": int}), n_tickets)
    inputs = treegen.train(frame, "y", **options).inputs
    assert "x0" in inputs and "ticket" not in inputs


def test_high_cardinality_informative_feature_is_selected():
    frame = add_ticket_column(make_noise_table(1800), 300)
    frame["y"] = sample_bernoulli(np.where(frame["ticket"].str[1:].astype(int) % 2, 0.92, 0.08))
    assert treegen.train(frame, "y").inputs == ["ticket"]
    assert score_options(frame).value > 0.85


def test_category_subset_gain_must_exceed_selection_penalty():
    """With five rows per category, `ticket` generalizes poorly, but its training gain exceeds that of `x0`."""
    frame = add_ticket_column(make_noise_table(1500), 300)
    ticket_effect = np.where(frame["ticket"].str[1:].astype(int) % 2, 0.25, -0.25)
    frame["y"] = sample_bernoulli(np.where(frame["x0"] > 0, 0.72, 0.28) + ticket_effect)
    assert next(iter(treegen.train(frame, "y").to_dict())) == "x0"


@pytest.mark.parametrize("algorithm", ["auto", "cart"])
def test_duplicate_rows_do_not_leak_across_folds(algorithm):
    assert treegen.train(pd.concat([make_step_table(300)] * 4), "y", algorithm=algorithm).n_leaves <= 4
    random_labels = pd.concat([make_noise_table(200).assign(y=np.arange(200) % 2)] * 4)
    assert score_options(random_labels, algorithm=algorithm).value < 0.62


def test_duplicate_rows_do_not_change_probabilities():
    frame = make_noise_table(40)
    frame["y"] = frame["x0"] > 0.5
    once, copied = (treegen.train(rows, "y").predict_proba(frame) for rows in (frame, pd.concat([frame] * 10)))
    np.testing.assert_allclose(copied, once)


def test_oversampled_class_does_not_leak_across_folds():
    frame = make_noise_table(1000).assign(y=np.arange(1000) < 50)
    assert score_options(pd.concat([frame, *[frame[:50]] * 18])).auc < 0.65


@pytest.mark.parametrize("flip_rate", [0, 0.2])
def test_chance_duplicates_count_as_independent_rows(flip_rate):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 3, (4000, 3)), columns=list("abc"))
    frame["y"] = (frame.sum(axis=1) % 2 == 1) ^ (rng.random(4000) < flip_rate)
    assert score_options(frame).value > 0.97 - flip_rate


@pytest.mark.parametrize(("flip_rate", "has_population"), [(0, False), (0.2, True)])
def test_duplicates_from_correlated_columns_count_as_independent_rows(flip_rate, has_population):
    city = np.random.default_rng(0).integers(0, 60, 4000)
    frame = pd.DataFrame({"city": [f"c{n}" for n in city], "state": [f"s{n // 3}" for n in city]})
    if has_population:
        frame["population"] = city * 1000
    frame["y"] = (city % 2 == 1) ^ sample_bernoulli(np.full(4000, flip_rate))
    assert score_options(frame).value > 0.97 - flip_rate


def make_site_table():
    site = np.arange(900) % 150
    frame = make_noise_table(150, 2).assign(y=np.arange(150) % 2).iloc[site]
    return frame.assign(site=[f"s{n}" for n in site], temperature=make_noise_table(900, 1, seed=4)["x0"].to_numpy())


def test_group_stays_in_one_fold():
    assert score_options(make_site_table(), ignore=["site"]).value > 0.85
    assert score_options(make_site_table(), group="site").value < 0.62
    model = treegen.train(make_site_table(), "y", group="site")
    assert model.n_leaves < 8 and "site" not in model.features


def test_missing_groups_are_singletons_and_group_count_limits_folds():
    frame = make_step_table(60).assign(g=[1.0, 2.0, np.nan] * 20)
    assert find_row_groups(make_dataset(frame, group="g")).group_ids.max() + 1 == 22
    assert score_options(frame.dropna(), group="g").method == "2-fold cross-validated"


def test_folds_are_stratified_for_rare_class():
    dataset = make_dataset(make_noise_table(1000).assign(y=np.arange(1000) < 10))
    assert [dataset.y[test_rows].sum() for _, test_rows in assign_folds(dataset, 10, seed=0).iter_splits()] == [1] * 10


@pytest.mark.parametrize("algorithm", ["auto", "cart"])
def test_count_weights_validate_like_repeated_rows(algorithm):
    counts = pd.DataFrame({"plan": list("AABB"), "y": ["no", "yes"] * 2, "n": [200, 800, 650, 350]})
    assert treegen.train(counts, "y", weight="n", algorithm=algorithm).n_leaves == 2
    assert score_options(counts, weight="n", algorithm=algorithm).value == pytest.approx(0.725)


def test_count_weights_do_not_overfit_noise():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 3, (5000, 3)), columns=list("abc")).assign(y=rng.random(5000) < 0.4)
    assert treegen.train(rows.value_counts().reset_index(), "y", weight="count").n_leaves <= 2


def test_integer_survey_weights_do_not_leak_across_folds():
    frame = make_step_table(500).assign(w=np.random.default_rng(0).integers(500, 5000, 500))
    assert treegen.train(frame, "y", weight="w").n_leaves <= 6
    assert score_options(frame, weight="w").value < 0.86


@pytest.mark.parametrize("algorithm", ["auto", "cart"])
@pytest.mark.parametrize("kind", ["classes", "numbers", "weights", "groups"])
@pytest.mark.sampled
def test_model_and_score_are_invariant_to_row_order(algorithm, kind):
    frame = make_random_table(1, n_rows=150, n_classes=0 if kind == "numbers" else 2)
    options = {"algorithm": algorithm}
    if kind == "weights":
        frame["w"] = np.random.default_rng(0).random(150) + 0.5
        options["weight"] = "w"
    if kind == "groups":
        frame["g"] = [f"g{n % 40}" for n in range(150)]
        options["group"] = "g"
    frames = [frame.sample(frac=1, random_state=seed) for seed in range(3)]
    models = [treegen.train(rows, "y", **options) for rows in frames]
    assert len({(model.fingerprint, str(model.sizes)) for model in models}) == 1
    assert len({score_options(rows, **options) for rows in frames}) == 1


@pytest.mark.parametrize("outlier", [250_000.25, -3e9])
def test_outlier_does_not_mask_rules(outlier):
    frame = make_noise_table(1500)
    frame["y"] = np.where(frame["x0"] > 0, 300, 100) + 20 * frame.pop("x3")
    frame.loc[7, "y"] = outlier
    model = treegen.train(frame, "y")
    assert model.predict(make_noise_table(2).assign(x0=[-1, 1])) == pytest.approx([100, 300], abs=5)
    (note,) = model.notes
    assert "1 outlier" in note and "row 8" in note and "000" not in note
    assert score_options(frame).value > 0.9


def test_extreme_values_explained_by_rule_are_not_clipped():
    frame = make_noise_table(3000).assign(plan=["enterprise"] * 25 + ["home"] * 2975)
    frame["y"] = np.where(frame["plan"] == "home", 10, 50_000) + frame.pop("x3")
    assert treegen.train(frame, "y").predict(frame[:1]) == pytest.approx([50_000], abs=2)


def test_outlier_detection_ignores_heavy_tail():
    frame = make_noise_table(5000)
    assert not treegen.train(frame.assign(y=np.exp(frame["x0"] + frame.pop("x3"))), "y").notes


def test_tiny_noise_table_yields_few_rules():
    for seed in range(10):
        frame = make_noise_table(24, 5, seed)
        assert treegen.train(frame.rename(columns={"x4": "y"}), "y").n_leaves <= 3
        assert treegen.train(frame.assign(y=np.arange(24) % 2), "y").n_leaves <= 3
