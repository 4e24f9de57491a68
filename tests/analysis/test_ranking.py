from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

import treegen
from tests.analysis.test_drift import make_loans, train_loan_model
from tests.ensembles import make_ensemble_rows, make_random_ensemble
from tests.support import PENGUINS, load_generated_python, run_cli
from treegen import TreegenError


@pytest.fixture(scope="module")
def model():
    return train_loan_model()


def test_ranking_metrics_match_sklearn(model):
    rows = make_loans(3000, 1)
    evaluation = model.evaluate(rows)
    is_bad = rows["default"] == model.event
    probability = model.predict_proba(rows)[:, model.classes.index(model.event)]
    false_positive_rate, recall, _ = metrics.roc_curve(is_bad, probability)
    assert evaluation.scores["ks"] == pytest.approx(max(recall - false_positive_rate))
    assert evaluation.scores["gini"] == pytest.approx(2 * metrics.roc_auc_score(is_bad, probability) - 1)
    assert sum(band.rows for band in evaluation.bands) == 3000 and 5 < len(evaluation.bands) <= 10
    for band in evaluation.bands:
        in_band = (probability >= band.lowest) & (probability <= band.highest)
        assert (band.rate, band.expected) == pytest.approx((is_bad[in_band].mean(), probability[in_band].mean()))
        assert band.events_so_far == pytest.approx(is_bad[probability >= band.lowest].sum() / is_bad.sum())


def test_cutoff_metrics_match_predictions_at_cutoff(model):
    rows = make_loans(3000, 1)
    cutoffs = model.evaluate(rows).cutoffs
    assert len(cutoffs) > 10
    for entry in cutoffs:
        selected = model.predict(rows, cutoff=entry.cutoff) == model.event
        is_bad = rows["default"] == model.event
        assert entry.selected == pytest.approx(selected.mean())
        assert entry.precision == pytest.approx(metrics.precision_score(is_bad, selected))
        assert entry.accuracy == pytest.approx(model.evaluate(rows, cutoff=entry.cutoff).scores["accuracy"])


def test_group_metrics_include_selection_and_error_rates(model):
    rows = make_loans(3000, 1)
    rows["selected"] = model.predict(rows) == model.event
    rates = rows.groupby("region").selected.mean()
    for group in model.evaluate(rows, by="region").by_group:
        group_rows = rows[rows.region == group["group"]]
        assert group["selection_ratio"] == pytest.approx(rates[group["group"]] / rates.max())
        assert group["false_positive_rate"] == pytest.approx(
            group_rows.selected[group_rows["default"] != model.event].mean()
        )
        assert group["false_negative_rate"] == pytest.approx(
            1 - group_rows.selected[group_rows["default"] == model.event].mean()
        )


@pytest.mark.parametrize("shape", ["scorecard", "boosted, two classes", "forest"])
@pytest.mark.parametrize("event", [0, 1])
@pytest.mark.sampled
def test_ensemble_predicts_event_iff_probability_reaches_cutoff(shape, event):
    ensemble = make_random_ensemble(shape).ensemble
    model = treegen.Model(ensemble.with_schema(replace(ensemble.schema, event=event)))
    rows = make_ensemble_rows(0)
    probability = model.predict_proba(rows)[:, event]
    for cutoff in np.unique(probability[(probability > 0) & (probability <= 1)])[::15].tolist():
        changed = model.with_cutoff(cutoff)
        assert np.array_equal(changed.predict(rows) == model.classes[event], probability >= cutoff)
        assert np.array_equal(changed.predict_proba(rows), model.predict_proba(rows))
    assert changed.verify(to=["python", "sql", "json"]).ok


def test_cutoff_applies_to_generated_code_and_clears_checks(tmp_path):
    rows = make_loans(1500, 0).drop(columns="loss")
    built = treegen.build(rows, "default", tmp_path, algorithm="cart", max_leaves=12).model
    changed = built.with_cutoff(0.1)
    assert built.checks and not changed.checks and changed.score is None and changed.fingerprint != built.fingerprint
    predict = load_generated_python(built, cutoff=0.1)["predict"]
    assert [predict(row) for row in rows.to_dict("records")] == changed.predict(rows).tolist()
    assert (changed.predict(rows) != built.predict(rows)).any()


@pytest.mark.parametrize(
    ("target", "cutoff", "pattern"), [("species", 0.5, "--event"), ("body_mass_g", 0.5, "numeric target")]
)
def test_cutoff_requires_event(target, cutoff, pattern):
    with pytest.raises(TreegenError, match=pattern):
        treegen.train(PENGUINS, target, algorithm="cart").with_cutoff(cutoff)


def test_reasons_name_features_that_increase_risk(model, tmp_path):
    rows = make_loans(300, 1)
    reasons = model.predict_reasons(rows, 2)
    assert (reasons[rows.rate > 14, 0] == "rate").mean() > 0.9 and "rate" not in reasons[rows.rate < 5]
    assert model.predict_reasons(rows.iloc[7].to_dict(), 2) == reasons[7].tolist()
    model.save(tmp_path / "model.json")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    lines = run_cli("predict", tmp_path / "model.json", tmp_path / "rows.csv", "--reasons", 2).stdout.splitlines()
    assert [line.split(",")[-2:] for line in lines] == [["reason_1", "reason_2"]] + [
        [reason or "" for reason in pair] for pair in reasons
    ]


def test_ensemble_reasons_are_largest_contributions():
    model = make_random_ensemble("boosted, two classes")
    rows = make_ensemble_rows(0)
    sign = 1 if model.ensemble.schema.event == model.ensemble.transform.cutoff.positive else -1
    for number, reasons in enumerate(model.predict_reasons(rows, 3)[:20], 1):
        terms = sorted(model.explain(rows, row=number).contributions, key=lambda term: -sign * term.amount)
        top_terms = [term.text for term in terms if sign * term.amount > 0][:3]
        actual = [reason for reason in reasons if reason]
        assert len(actual) == len(top_terms) and all(
            r.strip('"') in t or '"' in r for r, t in zip(actual, top_terms, strict=True)
        )


@pytest.mark.parametrize("algorithm", ["auto", "scorecard"])
@pytest.mark.sampled
def test_generated_python_reasons_match_model_and_are_verified(algorithm, tmp_path):
    rows = make_loans(800, 0).drop(columns=["loss", "town"])
    built = treegen.build(rows, "default", tmp_path, algorithm=algorithm, reasons=2, strict=True)
    assert built.files
    model = built.model
    source = (tmp_path / "predict.py").read_text("utf-8")
    predict_reasons = load_generated_python(model, reasons=2)["predict_reasons"]
    expected = [list(filter(None, reasons)) for reasons in model.predict_reasons(rows, 2)]
    assert [predict_reasons(row) for row in rows.to_dict("records")] == expected and max(map(len, expected)) == 2
    (tmp_path / "predict.py").write_text(source.replace("[:2]", "[:1]").replace("(row)])", "(row)][:1])"))
    assert "reasons" in model.verify(tmp_path / "predict.py")[0].details[0]
