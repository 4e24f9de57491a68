"""An ensemble returns the same scores and predictions in every backend."""

import json
import math
from dataclasses import replace
from importlib.resources import files

import jsonschema
import numpy as np
import pytest
import sqlglot

import treegen
from tests.codegen.backends import BACKENDS, verify_backend, write_backend_config
from tests.ensembles import ENSEMBLE_SPECS, make_complete_trees, make_ensemble_rows, make_random_ensemble
from tests.support import ROOT, assert_verified, load_generated_python, slow
from treegen.errors import LimitError, UnsupportedModelError

RULES_SCHEMA = json.loads(files("treegen.codegen").joinpath("rules.schema.json").read_text())


def compute_reference_scores(model, row):
    """Return the base scores plus the value of the leaf that `row` reaches in each tree."""
    ensemble = model.ensemble
    scores = list(ensemble.transform.base)
    encoded = ensemble.encode_record(row)
    for tree in ensemble.trees:
        (leaf,) = [
            node
            for node, region in tree.traversal.iter_regions()
            if tree.is_leaf[node] and all(condition.contains(encoded[index]) for index, condition in region.items())
        ]
        for offset, amount in enumerate(tree.value[leaf]):
            scores[tree.first_score + offset] += amount
    return scores


@pytest.mark.parametrize("spec_name", ENSEMBLE_SPECS)
def test_table_record_and_saved_model_scores_match_reference(spec_name, tmp_path):
    model = make_random_ensemble(spec_name, 1)
    frame = make_ensemble_rows(7, 40)
    model.save(tmp_path / "m")
    loaded = treegen.load(tmp_path / "m")
    records = frame.to_dict("records")
    assert loaded == model
    assert loaded.predict_score(frame).reshape(40, -1).tolist() == [
        compute_reference_scores(model, row) for row in records
    ]
    namespace = load_generated_python(loaded)
    assert [model.predict(row) for row in records] == loaded.predict(frame).tolist()
    assert [namespace["predict"](row) for row in records] == (
        loaded.predict(frame).tolist() if model.classes else pytest.approx(loaded.predict(frame), rel=1e-12)
    )
    if model.classes and spec_name != "forest":
        assert model.predict_proba(frame).sum(axis=1) == pytest.approx(1)
    jsonschema.validate(json.loads(model.emit("json")), RULES_SCHEMA)


def test_links_match_standard_formulas():
    row = make_ensemble_rows(3).iloc[0].to_dict()
    scorecard = make_random_ensemble("scorecard", 1)
    multiclass = make_random_ensemble("boosted, three classes")
    assert scorecard.predict_proba(row)[1] == pytest.approx(1 / (1 + math.exp(-scorecard.predict_score(row) / 28.85)))
    odds = np.exp(multiclass.predict_score(row))
    assert multiclass.predict_proba(row) == pytest.approx(odds / odds.sum())
    assert make_random_ensemble("log link").predict(row) == pytest.approx(
        math.exp(make_random_ensemble("log link").predict_score(row))
    )


@pytest.mark.parametrize("spec_name", ENSEMBLE_SPECS)
@pytest.mark.parametrize("backend", ["python", "json", *BACKENDS])
@pytest.mark.sampled
def test_backend_verifies_ensemble(backend, spec_name):
    model = make_random_ensemble(spec_name, len(backend) % 2)
    if (backend, spec_name) == ("jsonlogic", "log link"):
        with pytest.raises(UnsupportedModelError, match="no exp"):
            model.emit(backend)
        return
    assert verify_backend(model, backend, data=make_ensemble_rows(5)).leaves_reached == model.n_leaves


@pytest.mark.parametrize("spec_name", ["boosted number", "forest"])
@pytest.mark.parametrize(
    "backend", ["typescript", "c", "java", *(pytest.param(name, marks=slow) for name in ("go", "rust", "csharp"))]
)
@pytest.mark.sampled
def test_ensemble_splits_into_routines(backend, spec_name, tmp_path):
    templates = write_backend_config(tmp_path, backend, "[sum]\nroutine_size = 12\n")
    assert "part9" in make_random_ensemble(spec_name).emit(backend, templates=templates).lower()
    verify_backend(make_random_ensemble(spec_name), backend, templates=templates)


@pytest.mark.parametrize("spec_name", ["boosted number", "boosted, three classes", "forest"])
@pytest.mark.parametrize("backend", ["c", pytest.param("go", marks=slow)])
def test_ensemble_renders_as_node_table(backend, spec_name, tmp_path):
    templates = write_backend_config(tmp_path, backend, "[sum]\ntable_above = 0\n")
    assert "nodes[" in make_random_ensemble(spec_name).emit(backend, templates=templates)
    verify_backend(
        make_random_ensemble(spec_name),
        backend,
        templates=templates,
        data=make_ensemble_rows(5),
        strict=spec_name == "forest",
    )


@pytest.mark.parametrize("spec_name", ["boosted number", "boosted, three classes", "forest", "log link"])
def test_python_renders_ensemble_as_expressions(spec_name, tmp_path):
    templates = write_backend_config(tmp_path, "python", "[sum]\nexpressions_above = 0\n")
    source = make_random_ensemble(spec_name).emit("python", templates=templates)
    assert ("+= (" in source) == (spec_name != "forest")
    verify_backend(make_random_ensemble(spec_name), "python", templates=templates, data=make_ensemble_rows(5))


@slow
def test_java_supports_leaves_with_many_scores():
    verify_backend(make_complete_trees(n_trees=1, depth=7, n_scores=100), "java")


@pytest.mark.parametrize("spec_name", ENSEMBLE_SPECS)
@pytest.mark.sampled
def test_engine_verifies_ensemble(database, spec_name):
    model = make_random_ensemble(spec_name, 1, leaves=4 if database.dialect in ("spark", "clickhouse") else 9)
    option_sets = [{"probabilities": bool(model.classes)}, {"expression": True}]
    if len(model.classes) == 2:
        option_sets.append({"expression": True, "probabilities": True})
    for options in (
        option_sets[:1] if database.dialect in ("spark", "clickhouse") and "scorecard" not in spec_name else option_sets
    ):
        assert_verified(model.verify(db=database.url, **options))


@pytest.mark.parametrize(
    ("dialect", "sqlglot_dialect"), [("snowflake", "snowflake"), ("bigquery", "bigquery"), ("sqlserver", "tsql")]
)
def test_dialect_without_local_engine_parses(dialect, sqlglot_dialect):
    for spec_name in ("scorecard", "boosted, three classes"):
        statement = sqlglot.parse_one(
            make_random_ensemble(spec_name).emit("sql", dialect=dialect, probabilities=True), read=sqlglot_dialect
        )
        assert "prediction" in statement.named_selects


def test_spark_frame_gets_scores_and_probabilities(spark):
    model = make_random_ensemble("scorecard, three classes")
    frame = make_ensemble_rows(5, 20)[model.inputs].astype(str).where(make_ensemble_rows(5, 20).notna(), "")
    scored = model.predict_proba(spark.createDataFrame(frame.to_dict("records"))).toPandas()
    assert scored["prediction"].tolist() == model.predict(frame).tolist()
    assert scored.filter(like="score_").to_numpy().tolist() == model.predict_score(frame).tolist()


@pytest.mark.parametrize("spec_name", ["boosted, three classes", "scorecard"])
@pytest.mark.sampled
def test_verify_detects_altered_threshold_or_value_in_any_tree(spec_name, tmp_path):
    model = make_random_ensemble(spec_name)
    trees = model.ensemble.trees
    rng = np.random.default_rng(0)
    for index, tree in enumerate(trees):
        value = tree.value.copy()
        threshold = tree.threshold.copy()
        leaf = rng.choice(tree.rule_leaves)
        value[leaf] += 2 if spec_name == "scorecard" else 1e-9
        changes = [{"value": value}]
        for node in np.flatnonzero(np.isfinite(threshold))[-1:]:
            time_scale = tree.schema.features[tree.feature[node]].time_scale
            threshold[node] = threshold[node] + 1 if time_scale else np.nextafter(threshold[node], np.inf)
            changes.append({"threshold": threshold})
        for change in changes:
            altered = treegen.Model(
                replace(model.ensemble, trees=(*trees[:index], replace(tree, **change), *trees[index + 1 :]))
            )
            (tmp_path / "rules.json").write_text(altered.emit("json"), "utf-8")
            assert model.verify(tmp_path / "rules.json").failed, (index, list(change))
            assert model.diff(altered, timeout=0.1)  # The solver is slow to decide a change this small.


def test_standalone_tests_cover_score(tmp_path):
    import runpy
    import sqlite3

    model = make_random_ensemble("scorecard")
    (tmp_path / "test_predict.py").write_text(model.emit("python", tests=True), "utf-8")
    (tmp_path / "predict.py").write_text(model.emit("python"), "utf-8")
    runpy.run_path(tmp_path / "test_predict.py")["test_the_code_matches_the_model"]()
    (tmp_path / "predict.py").write_text(model.emit("python").replace("+= ", "+= 1 + ", 1), "utf-8")
    with pytest.raises(AssertionError, match="rows differ"):
        runpy.run_path(tmp_path / "test_predict.py")["test_the_code_matches_the_model"]()
    query = model.emit("sql", dialect="sqlite", tests=True, probabilities=True)
    assert sqlite3.connect(":memory:").execute(query).fetchall() == []
    assert sqlite3.connect(":memory:").execute(query.replace("ELSE 0 END", "ELSE 1 END", 1)).fetchall()


@pytest.mark.parametrize("spec_name", ENSEMBLE_SPECS)
def test_explanation_contributions_sum_to_score(spec_name):
    model = make_random_ensemble(spec_name)
    for row in make_ensemble_rows(2, 10).to_dict("records"):
        explanation = model.explain(row)
        assert explanation.prediction == model.predict(row)
        assert explanation.base + sum(
            contribution.amount for contribution in explanation.contributions
        ) == pytest.approx(explanation.score)
        assert explanation.score == np.max(model.predict_score(row))


def test_backend_without_ensemble_template_is_rejected():
    with pytest.raises(UnsupportedModelError, match=r"perl/sum\.j2"):
        make_random_ensemble("scorecard").emit("perl", templates=ROOT / "examples" / "templates")


@pytest.mark.parametrize("unit", ["leaves", "routines", "inputs"])
def test_ensemble_over_limit_error_names_limit(unit, tmp_path):
    templates = write_backend_config(tmp_path, "java", f"[sum]\nmost_{unit} = 2\n")
    with pytest.raises(LimitError, match=f"at most 2 {unit}"):
        make_complete_trees(n_trees=3, depth=8).emit("java", templates=templates)
