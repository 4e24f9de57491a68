"""Generated dbt models and tests, run by dbt itself on DuckDB."""

import json
import os
import subprocess

import pandas as pd
import pytest

import treegen
from tests import conformance, servers
from tests.ensembles import make_random_ensemble
from tests.support import assert_verified, require_installed
from treegen import OptionError

JINJA_NAMES = ["{{ 1 / 0 }}", "{% raw %}", "{# x", "{{{", "cr\rlf"]
PROFILE = {"scratch": {"target": "dev", "outputs": {"dev": {"type": "duckdb", "path": "scratch.duckdb"}}}}


def train_jinja_model():
    """Return a tree whose column names, categories and classes contain Jinja syntax. It splits on every column."""
    rows = [dict.fromkeys(JINJA_NAMES, "{{ plain }}") | {name: name, "y": name} for name in JINJA_NAMES]
    frame = pd.DataFrame([*rows, dict.fromkeys([*JINJA_NAMES, "y"], "{{ plain }}")])
    return treegen.train(frame, "y", algorithm="cart", prune="none", event="{{{")


def test_dbt_builds_models_and_generated_tests_detect_edits(tmp_path):
    require_installed(servers.find_dbt(), "dbt-duckdb (dbt on PATH, or TREEGEN_DBT)")
    jinja_model = train_jinja_model()
    numeric_model = conformance.train_on_table("missing on the low side")[0]
    scorecard = make_random_ensemble("scorecard", 1)

    def build_table_sql(model):
        names = (f'NULL::VARCHAR AS "{name.replace(chr(34), chr(34) * 2)}"' for name in model.inputs)
        return "SELECT " + ", ".join("{{ " + json.dumps(name) + " }}" for name in names)

    def emit_dbt(model, source, **options):
        return model.emit("sql", dialect="duckdb", dbt=source, **options)

    files = {
        "dbt_project.yml": json.dumps(
            {"name": "scratch", "profile": "scratch", "on-run-start": "CREATE TABLE raw_numbers AS SELECT 1 AS x"}
        ),
        "profiles.yml": json.dumps(PROFILE),
        "seeds/numbers.csv": "x\n1\n9\n",
        "models/copy_of_numbers.sql": "SELECT * FROM {{ ref('numbers') }}",
        "models/jinja.sql": build_table_sql(jinja_model),
        "models/applicants.sql": build_table_sql(scorecard),
        "models/scored_jinja.sql": emit_dbt(jinja_model, "jinja", reasons=2),
        "models/scored_applicants.sql": emit_dbt(scorecard, "applicants", reasons=2),
        "models/scored_numbers.sql": "{{ config(materialized='table') }}\n" + emit_dbt(numeric_model, "numbers"),
        "models/sources.yml": json.dumps(
            {"sources": [{"name": "raw", "schema": "main", "tables": [{"name": "raw_numbers"}]}]}
        ),
        "models/scored_source.sql": emit_dbt(numeric_model, "source(raw, raw_numbers)"),
        "tests/source_matches.sql": emit_dbt(numeric_model, "source(raw, raw_numbers)", tests=True),
        "models/edited.sql": emit_dbt(numeric_model, "copy_of_numbers").replace(" 5 ", " 5.5 ", 1),
        "tests/jinja_matches.sql": emit_dbt(jinja_model, "jinja", reasons=2, tests=True),
        "tests/scorecard_matches.sql": emit_dbt(scorecard, "applicants", reasons=2, tests=True),
        "tests/numbers_match.sql": emit_dbt(numeric_model, "numbers", tests=True),
        "tests/edited_matches.sql": emit_dbt(numeric_model, "copy_of_numbers", tests=True),
        "tests/absent_model_matches.sql": emit_dbt(conformance.train_on_table("boundary")[0], "numbers", tests=True),
        "tests/every_output.sql": "SELECT x, rule, prediction, probability_a, probability_b FROM"
        " {{ ref('scored_numbers') }} WHERE prediction <> CASE x WHEN 1 THEN 'a' ELSE 'b' END",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"DO_NOT_TRACK": "1"}

    process = subprocess.run(
        [servers.find_dbt(), "build"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (tmp_path / "target" / "run_results.json").exists(), process.stdout
    results = json.loads((tmp_path / "target" / "run_results.json").read_text())["results"]
    statuses = {
        result["unique_id"].split(".")[2]: result["status"]
        for result in results
        if not result["unique_id"].startswith("operation")
    }
    assert len(statuses) == len(files) - 3
    failures = {name: status for name, status in statuses.items() if status not in ("success", "pass")}
    assert failures == {"edited_matches": "fail", "absent_model_matches": "fail"}, process.stdout


def test_verify_reads_dbt_model(tmp_path):
    model = train_jinja_model()
    path = tmp_path / "scored.sql"
    source = "{{ config(materialized='table') }}\n" + model.emit("sql", dialect="duckdb", dbt="rows", reasons=1)
    path.write_text(source, "utf-8")
    assert_verified(model.verify(path))
    path.write_text(source.replace("THEN 1 ", "THEN 2 "), "utf-8")
    assert model.verify(path).failed
    path.write_text(source + "{{ a_macro() }}", "utf-8")
    assert "Only dbt can compile" in model.verify(path)[0].details[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "{{ ref('apps') }}"}, "use --dbt"),
        ({"dbt": "a') }}"}, "--dbt .*name of a dbt model"),
        ({"dbt": "apps", "view": "scored"}, "--dbt .* --view"),
    ],
)
def test_invalid_dbt_options_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        conformance.train_on_table("boundary")[0].emit("sql", dialect="duckdb", **options)
