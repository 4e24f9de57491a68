"""Go, Rust, C# and pandas on models with every input kind, and generated code as its users call it."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import treegen
from tests import conformance
from tests.codegen.backends import SLOW_BACKENDS, select_supported_options, verify_backend, write_backend_config
from tests.ensembles import ENSEMBLE_SPECS, make_complete_trees, make_ensemble_rows, make_random_ensemble
from tests.support import require_installed, slow
from treegen.codegen.render import render_artifact
from treegen.model.output_transform import Calibration
from treegen.options import EmitOptions


def train_tree(seed, **options):
    return treegen.train(make_ensemble_rows(seed), "y", **{"algorithm": "cart", "prune": "none"} | options)


def train_high_cardinality_tree():
    table = {"x": [f"c{n}" for n in range(80)] * 5, "y": list("ab") * 200}
    return treegen.train(table, "y", algorithm="cart", prune="none")


def load_generated_pandas(model, **options):
    namespace = {}
    exec(model.emit("pandas", **options), namespace)
    return namespace


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.sampled
def test_backend_verifies_tree_and_ensemble(backend):
    options = select_supported_options(backend, function="classify", package="my.birds")
    verify_backend(train_tree(0), backend, data=make_ensemble_rows(4), probabilities=True, **options)
    verify_backend(make_random_ensemble("scorecard, three classes"), backend, data=make_ensemble_rows(4))


@slow
@pytest.mark.parametrize("backend", ["javascript", "go"])
def test_long_category_list_becomes_set(backend):
    assert "categories" in train_high_cardinality_tree().emit(backend).lower()
    verify_backend(train_high_cardinality_tree(), backend, strict=True)


@slow
@pytest.mark.parametrize("backend", ["c", "java", "go", "rust", "csharp", "pandas"])
def test_colliding_identifiers_are_deduplicated(backend):
    names = ["a b", "a_b", "aB", "a 1", "a1", "type", "self", "Row", "score", "toString", "np", "1st"]
    frame = pd.DataFrame(np.eye(len(names)), columns=names).assign(y=[*names[:-2], "Self", "é"])
    verify_backend(treegen.train(frame, "y", algorithm="cart", prune="none"), backend)


def test_generated_go_passes_gofmt(tmp_path):
    require_installed(shutil.which("gofmt"), "Go")
    trees = [
        train_tree(0),
        train_high_cardinality_tree(),
        *(conformance.train_on_table(name)[0] for name in conformance.TABLES),
    ]
    sources = [model.emit("go") for model in [*trees, *map(make_random_ensemble, ENSEMBLE_SPECS)]]
    sources += [train_tree(0).emit("go", strict=True, probabilities=True), train_tree(1).emit("go", rule_number=True)]
    templates = write_backend_config(tmp_path, "go", "[sum]\ntable_above = 0\n")
    sources += [
        model.emit("go", templates=templates) for model in (make_random_ensemble("forest"), make_complete_trees(2, 2))
    ]
    for index, source in enumerate(sources):
        (tmp_path / f"model{index}.go").write_text(source, "utf-8")
    result = subprocess.run(["gofmt", "-d", tmp_path], capture_output=True, text=True)
    assert result.stdout + result.stderr == ""


@pytest.mark.parametrize("as_table", [False, True], ids=["masks", "table"])
@pytest.mark.parametrize("algorithm", ["cart", "id3"])
def test_pandas_reads_each_dtype_and_preserves_index(algorithm, as_table, tmp_path):
    templates = write_backend_config(tmp_path, "pandas", f"table_above = {0 if as_table else 10_000}")
    model = train_tree(0, algorithm=algorithm)
    frame = make_ensemble_rows(8).set_axis([5, 3, 3] * 40)
    namespace = load_generated_pandas(model, probabilities=True, templates=templates)
    zoned_frame = frame.assign(moment=frame["moment"].dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"))
    for typed_frame in (
        frame,
        zoned_frame,
        frame.astype(object),
        frame.astype({"class": "category", "order": "Int64"}),
    ):
        assert namespace["predict"](typed_frame).tolist() == model.predict(frame).tolist()
    assert namespace["predict"](frame).index.equals(frame.index)
    assert (namespace["predict_proba"](frame).to_numpy() == model.predict_proba(frame)).all()
    assert namespace["predict"](frame[:0]).empty
    with pytest.raises(KeyError):
        namespace["predict"](frame.drop(columns=model.inputs[0]))


@pytest.mark.parametrize("spec_name", ENSEMBLE_SPECS)
def test_pandas_scores_match_across_batches(spec_name):
    model = make_random_ensemble(spec_name)
    frame = make_ensemble_rows(3).sample(9_000, replace=True, random_state=0)
    assert (load_generated_pandas(model)["predict_score"](frame).to_numpy() == model.predict_score(frame)).all()


def test_generated_pandas_passes_ruff(tmp_path, penguins):
    models = [penguins, train_tree(0), conformance.train_complete_tree(), conformance.train_on_table("one row")[0]]
    for index, model in enumerate([*models, *map(make_random_ensemble, ENSEMBLE_SPECS)]):
        (tmp_path / f"model_{index}.py").write_text(model.emit("pandas", strict=index % 2 == 1), "utf-8")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--output-format=concise"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@slow
def test_java_takes_record_and_returns_enum(tmp_path):
    require_installed(shutil.which("javac"), "Java")
    (tmp_path / "Predict.java").write_text(conformance.train_on_table("timestamps")[0].emit("java"))
    (tmp_path / "App.java").write_text(
        "class App { public static void main(String[] arguments) {"
        '  Predict.Label label = Predict.predict(new Predict.Row(java.time.Instant.parse("2024-01-05T10:00:01Z")));'
        "  System.out.print(label + label.text); } }"
    )
    subprocess.run(["javac", "Predict.java", "App.java"], cwd=tmp_path, check=True)
    assert subprocess.run(["java", "-cp", ".", "App"], cwd=tmp_path, capture_output=True).stdout == b"Bb"


def test_c_defines_constant_per_class(tmp_path):
    require_installed(shutil.which("gcc"), "gcc")
    (tmp_path / "predict.h").write_text(conformance.train_on_table("boundary")[0].emit("c"))
    (tmp_path / "app.c").write_text(
        '#include "predict.h"\n'
        "int main(void) { predict_row low = {92}, high = {94};"
        "  return predict_as_label(&low) == PREDICT_A && predict_as_label(&high) == PREDICT_B ? 0 : 1; }"
    )
    subprocess.run(["gcc", "app.c", "-o", "app"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "app"]).returncode == 0


def test_typescript_passes_strict_flags_and_types_predictions(tmp_path):
    require_installed(shutil.which("tsc"), "TypeScript")
    (tmp_path / "tree.ts").write_text(train_tree(0).emit("typescript", probabilities=True, strict=True), "utf-8")
    (tmp_path / "sum.ts").write_text(make_random_ensemble("scorecard, three classes").emit("typescript"), "utf-8")
    (tmp_path / "app.ts").write_text(
        'import { predict, Row } from "./sum";\n'
        "export const text = (row: Row): string => predict(row);\n"
        "// @ts-expect-error There is no such class.\n"
        'export const wrong = (row: Row) => predict(row) === "z";\n'
    )
    flags = ["--strict", "--noUnusedLocals", "--noUncheckedIndexedAccess", "--noEmit", "--target", "es2020"]
    command = ["tsc", *flags, "--module", "commonjs", "tree.ts", "app.ts"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


# For each backend: a program that uses the category {0}, its file, and the command that compiles it.
CATEGORY_USES = {
    "typescript": (
        'import {{ predict }} from "./predict";\npredict({{ x: "{0}" }});',
        "app.ts",
        "tsc --strict --noEmit --target es2020 --module commonjs app.ts",
    ),
    "java": (
        "class App {{ Object x = new Predict.Row(Predict.XCategory.{1}); }}",
        "App.java",
        "javac Predict.java App.java",
    ),
    "csharp": (
        "class App {{ object x = new PredictModel.Row {{ X = PredictModel.XCategory.{2} }}; }}",
        "App.cs",
        "mcs -t:library Predict.cs App.cs",
    ),
    "rust": (
        "mod predict;\nfn main() {{ predict::predict(&predict::Row {{ x: Some(predict::XCategory::{2}) }}); }}",
        "app.rs",
        "rustc --edition 2021 --emit metadata app.rs",
    ),
    "c": ('#include "predict.h"\nconst predict_row row = {{PREDICT_X_{1}}};', "app.c", "gcc -c app.c"),
}


@pytest.mark.parametrize("backend", CATEGORY_USES)
@pytest.mark.sampled
def test_misspelt_category_does_not_compile(backend, tmp_path):
    program, file_name, command = CATEGORY_USES[backend]
    require_installed(shutil.which(command.split()[0]), command.split()[0])
    artifact = render_artifact(conformance.train_on_table("unseen category")[0].ensemble, backend, None, EmitOptions())
    (tmp_path / artifact.file_name).write_text(artifact.source, "utf-8")
    for category in ("blue", "bleu"):
        (tmp_path / file_name).write_text(program.format(category, category.upper(), category.title()))
        result = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode == 0) == (category == "blue"), result.stdout + result.stderr


@pytest.mark.parametrize("backend", ["typescript", *SLOW_BACKENDS])
@slow
def test_calibration_and_expm1_match(backend):
    model = make_random_ensemble("boosted, two classes").ensemble
    calibration = Calibration("probability", (0.1, 0.4, 0.5, 0.9), (-2.0, -2.0, 0.5, 1.0), gives_log_odds=True)
    cutoff = replace(model.transform.cutoff, positive=1)
    verify_backend(
        treegen.Model(replace(model, transform=replace(model.transform, cutoff=cutoff, calibration=calibration))),
        backend,
    )
    model = make_random_ensemble("boosted number").ensemble
    verify_backend(
        treegen.Model(replace(model, transform=replace(model.transform, link="exp", minus_one=True))), backend
    )


@slow
@pytest.mark.parametrize("backend", ["c", "java", "rust", "csharp"])
def test_input_with_too_many_categories_for_enum_stays_text(backend, monkeypatch):
    monkeypatch.setattr("treegen.codegen.enums.MAX_ENUM_CATEGORIES", 10)
    assert "Category" not in train_high_cardinality_tree().emit(backend)
    verify_backend(train_high_cardinality_tree(), backend, strict=True)


@slow
@pytest.mark.parametrize("backend", ["typescript", "c", "java", "go", "rust", "csharp"])
def test_reasons_split_into_routines(backend, tmp_path):
    templates = write_backend_config(tmp_path, backend, "[sum]\nroutine_size = 10\n")
    verify_backend(train_tree(0, event=make_ensemble_rows(0)["y"].iloc[0]), backend, reasons=2, templates=templates)
