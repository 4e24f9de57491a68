"""End-to-end tests of the command line, run in a subprocess."""

import csv
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pandas as pd
import pytest

import treegen
from tests.support import EXAMPLES, PENGUINS, read_csv, run_cli, slow
from treegen.errors import FileError


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("built")
    result = run_cli("build", PENGUINS, "--target", "species", "-o", directory)
    assert result.returncode == 0, result.stderr
    (directory / "summary").write_text(result.stdout, "utf-8")
    return directory


def test_build_writes_files_and_prints_summary(build_directory):
    assert {"model.json", "predict.py", "predict.sqlite.sql", "rules.json"} <= {
        path.name for path in build_directory.iterdir()
    }
    summary = (build_directory / "summary").read_text("utf-8")
    for expected in (
        "classification",
        "island (3)",
        "rule 1:",
        "leaves, depth",
        "cross-validated)",
        "0 differing of 344 rows",
    ):
        assert expected in summary


def test_train_accepts_every_option_type(tmp_path):
    flags = "--algorithm cart --max-depth 2 --class-weight Adelie=2 --costs Gentoo:Adelie=3"
    flags += " --kind year=category --ignore sex"
    result = run_cli(
        "train", "-", "-t", "species", "-o", tmp_path / "m", "--json", *flags.split(), input=PENGUINS.read_text()
    )
    options = {
        "class_weight": {"Adelie": 2},
        "costs": {("Gentoo", "Adelie"): 3},
        "kind": {"year": "category"},
        "ignore": ["sex"],
    }
    assert (
        json.loads(result.stdout)["fingerprint"]
        == treegen.train(PENGUINS, "species", algorithm="cart", max_depth=2, **options).fingerprint
    )


def test_emit_matches_build_output(build_directory):
    assert (
        run_cli("emit", build_directory / "model.json", "--to", "sql", "--dialect", "sqlite").stdout
        == (build_directory / "predict.sqlite.sql").read_text()
    )


@slow
def test_verify_exit_code_reflects_check_status(build_directory, tmp_path):
    result = run_cli("verify", build_directory / "model.json", build_directory / "predict.py", "--data", PENGUINS)
    assert result.returncode == 0
    assert "2 missing values" in result.stderr
    (tmp_path / "edited.py").write_text((build_directory / "predict.py").read_text().replace('"Gentoo"', '"Emperor"'))
    result = run_cli("verify", build_directory / "model.json", tmp_path / "edited.py", "--data", PENGUINS)
    assert result.returncode == 1
    assert "line 154" in result.stdout and "'Emperor'" in result.stdout
    result = run_cli("verify", build_directory / "model.json", "--dialect", "snowflake")
    assert (result.returncode, result.stdout[:7]) == (2, "Not run")


def test_build_prints_unicode_in_ascii_locale(tmp_path):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = run_cli("build", EXAMPLES / "loan.csv", "-t", "是否放贷", "-o", tmp_path, env=ascii_only)
    assert (result.returncode, "有房子" in result.stdout) == (0, True), result.stderr


def test_gains_filters_rows_and_prints_json():
    result = run_cli("gains", PENGUINS, "-t", "species", "--where", "island=dream", "--where", "year<2009")
    assert result.stdout.startswith("rows 80,")
    assert (
        json.loads(run_cli("gains", PENGUINS, "-t", "species", "--json").stdout)["features"][0]["feature"] == "island"
    )


def test_predict_preserves_input_columns(tmp_path):
    treegen.train(
        {"x": [1, 2, 3, 4, 5], "y": ["=1+1", "-1", "+", "-", "a,b"]}, "y", algorithm="cart", prune="none"
    ).save(tmp_path / "m")
    rows = [
        ["prediction", " x", "note"],
        ["007", "1.00", "=A1"],
        ["", "2", 'say "hi"'],
        ["NA", " 3", "a\nb"],
        ["é", "4", ""],
        ["e", "5e0", "x,y"],
    ]
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    result = run_cli("predict", tmp_path / "m", tmp_path / "in.csv")
    predictions = ["prediction_1", "'=1+1", "-1", "+", "-", "a,b"]
    assert list(csv.reader(result.stdout.splitlines(True))) == [
        [*row, cell] for row, cell in zip(rows, predictions, strict=True)
    ]


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "p.parquet", "p.jsonl"])
@pytest.mark.sampled
def test_predict_writes_each_format(name, build_directory, tmp_path):
    assert (
        run_cli(
            "predict", build_directory / "model.json", PENGUINS, "-o", tmp_path / name, "--probabilities"
        ).returncode
        == 0
    )
    readers = {
        "csv": pd.read_csv,
        "tsv": pd.read_table,
        "parquet": pd.read_parquet,
        "jsonl": lambda p: pd.read_json(p, lines=True),
    }
    scored = readers[name[2:]](tmp_path / name)
    model = treegen.load(build_directory / "model.json")
    assert scored["prediction"].tolist() == model.predict(PENGUINS).tolist()
    assert scored["probability_Gentoo"].tolist() == pytest.approx(model.predict_proba(PENGUINS)[:, 2])


def test_predict_counts_drift_across_batches_and_ignores_closed_pipe(build_directory, tmp_path):
    pd.concat([read_csv(PENGUINS).replace("Dream", "Atlantis")] * 200).to_csv(tmp_path / "long.csv", index=False)
    result = run_cli("predict", build_directory / "model.json", tmp_path / "long.csv")
    assert result.stdout.count("\n") == 68_801
    assert "24,800 rows with a category that training never saw, such as 'Atlantis'" in result.stderr
    command = [sys.executable, "-m", "treegen", "predict", build_directory / "model.json", tmp_path / "long.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@slow
def test_invalid_input_prints_one_line_and_modifies_no_file(build_directory, tmp_path):
    (tmp_path / "empty.csv").write_text("")
    (tmp_path / "cut.json").write_text((build_directory / "model.json").read_text()[:300])
    (tmp_path / "data.csv").write_text(PENGUINS.read_text() * 80 + "Dream,oops,1,1,1,male,2007,Adelie\n")
    (tmp_path / "old.csv").write_text("kept")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, message in [
        (["build", PENGUINS, "-t", "specis", "-o", "o"], "Did you mean 'species'?"),
        (["build", "empty.csv", "-t", "y", "-o", "o"], "empty"),
        (["build", "absent.csv", "-t", "y", "-o", "o"], "No such file"),
        (["build", PENGUINS, "-t", "species", "-o", "old.csv/o"], "is not a directory"),
        (["train", "data.csv", "-t", "species", "-o", "./data.csv"], "never writes over"),
        (["emit", "cut.json", "--to", "python"], "damaged"),
        (["emit", build_directory / "model.json", "--to", "pyton"], "Did you mean 'python'?"),
        (
            ["predict", build_directory / "model.json", "data.csv", "-o", "old.csv"],
            "line 27601: 'oops' is not a number",
        ),
        (["verify", build_directory / "model.json", "--db", "sqlite:///absent.db"], "no database file"),
    ]:
        result = run_cli(*arguments, cwd=tmp_path)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
        assert message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["build", "--help"],
        ["emit", "model.json", "--to", "python"],
        ["emit", "model.json", "--to", "sql", "--dialect", "mysql"],
    ],
    ids=str,
)
@pytest.mark.sampled
def test_lightweight_commands_import_no_heavy_library(arguments, build_directory):
    result = run_cli(*arguments, cwd=build_directory, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "typer" in imported) == (0, True)
    assert not imported & {"pandas", "numba", "pyarrow"}


@pytest.mark.parametrize(
    ("arguments", "step", "result"),
    [
        (["train", "-", "-t", "species", "-o", "other.json"], b"Reading", b"Wrote"),
        (["evaluate", "model.json", "-"], b"Running evaluate", b"ccuracy"),
    ],
)
@pytest.mark.sampled
def test_progress_bar_appears_in_terminal_and_clears_before_result(arguments, step, result, build_directory):
    controller_fd, terminal_fd = pty.openpty()
    popen_options = {
        "stdin": subprocess.PIPE,
        "stdout": terminal_fd,
        "stderr": terminal_fd,
        "env": os.environ | {"TERM": "xterm"},
    }
    output = b""
    with subprocess.Popen(
        [sys.executable, "-m", "treegen", *arguments], cwd=build_directory, **popen_options
    ) as process:
        os.close(terminal_fd)
        # An unread pty blocks its writer. On Linux, reading past its end raises OSError.
        with open(controller_fd, "rb", buffering=0) as stream, suppress(OSError):
            while chunk := stream.read(10_000):
                output += chunk
                if step in output and not process.stdin.closed:  # The command is blocked on standard input until now.
                    process.stdin.write(PENGUINS.read_bytes())
                    process.stdin.close()
    assert process.returncode == 0
    assert output.index(step) < output.rindex(b"\x1b[2K") < output.index(result)  # ESC[2K erases the progress bar.
    assert run_cli(*arguments, cwd=build_directory, input=PENGUINS.read_text()).stderr.count("\x1b") == 0


@slow
def test_large_split_is_truncated_unless_full_output_is_requested(tmp_path):
    shops = [f"shop {number}, north" for number in range(400)]
    rows = pd.DataFrame({"shop": shops * 5, "y": [0, 1] * 1_000})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    treegen.train(rows, "y", max_leaves=1).save(tmp_path / "stump.json")
    for arguments, full_arguments in [
        (["train", "rows.csv", "-t", "y", "-o", "model.json", "--algorithm", "cart"], ["rules", "model.json"]),
        (["explain", "model.json", "rows.csv", "--row", "1"], ["--json"]),
        (["diff", "stump.json", "model.json"], ["--all"]),
    ]:
        truncated = run_cli(*arguments, cwd=tmp_path).stdout
        line = next(line for line in truncated.splitlines() if "more …" in line)
        assert len(line) < 500
        assert line.count("north") + int(line.split("…")[1].split()[0]) - line.count("[value") == 200
        complete = run_cli(
            *(arguments + full_arguments if len(full_arguments) == 1 else full_arguments), cwd=tmp_path
        ).stdout
        assert (complete.count("north") >= 400, full_arguments[0] in truncated) == (True, True)


def test_password_appears_in_no_output(postgres, build_directory):
    for url in (
        postgres.replace("s3cr3t", "wr0ngs3cr3t"),
        postgres.replace("%2F", "/"),
        postgres.replace("%2F", "%zz"),
        "oracle://u:s3cr3t@localhost/x",
    ):
        result = run_cli("verify", build_directory / "model.json", "--db", url)
        assert result.returncode == 2
        assert "s3cr3t" not in result.stdout + result.stderr


def test_output_path_matching_input_pattern_is_rejected(tmp_path):
    for name in "ab":
        pd.read_csv(PENGUINS).to_parquet(tmp_path / f"{name}.parquet")
    before = (tmp_path / "a.parquet").read_bytes()
    result = run_cli("train", tmp_path / "*.parquet", "--target", "species", "-o", tmp_path / "a.parquet")
    assert result.returncode == 2 and (tmp_path / "a.parquet").read_bytes() == before


def test_build_replaces_only_generated_files(tmp_path):
    assert treegen.build(PENGUINS, "species", tmp_path).files and treegen.build(PENGUINS, "sex", tmp_path).files
    (tmp_path / "predict.py").write_text("print('mine')")
    with pytest.raises(FileError, match="not written by treegen"):
        treegen.build(PENGUINS, "species", tmp_path)
    assert (tmp_path / "predict.py").read_text() == "print('mine')"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
def test_sigterm_deletes_temporary_files(tmp_path, penguins):
    penguins.save(tmp_path / "model.json")
    temp_directory = tmp_path / "scratch"
    lines = PENGUINS.read_text().splitlines(keepends=True)
    temp_directory.mkdir()
    command = [
        sys.executable,
        "-m",
        "treegen",
        "predict",
        tmp_path / "model.json",
        "-",
        "-o",
        temp_directory / "scored.csv",
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=os.environ | {"TMPDIR": str(temp_directory)}, text=True
    ) as process:
        process.stdin.write(lines[0] + "".join(lines[1:]) * 200)  # Exceeds the pipe buffer, so reading has begun.
        process.stdin.flush()
        assert list(temp_directory.iterdir())
        process.terminate()
        process.stdin.close()
        assert process.wait(60) != 0
    assert not list(temp_directory.iterdir())


def test_monitor_exits_1_on_drift(tmp_path, penguins):
    penguins.save(tmp_path / "model.json")
    rows = pd.read_csv(PENGUINS).drop(columns="species")
    rows.assign(bill_length_mm=rows.bill_length_mm / 10).to_csv(tmp_path / "new.csv", index=False)
    assert run_cli("monitor", tmp_path / "model.json", PENGUINS).returncode == 0
    result = run_cli("monitor", tmp_path / "model.json", tmp_path / "new.csv")
    assert result.returncode == 1 and "bill_length_mm: 99.4% of the rows are below the training range" in result.stdout
