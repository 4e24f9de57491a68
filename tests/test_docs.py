"""The manual and examples. `console` and `python` blocks are run; `sh` and `py` blocks need a server and are not."""

import re
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest

import treegen
from tests.support import EXAMPLES, PENGUINS, ROOT, run_cli, slow
from treegen.options import EmitOptions, TrainOptions, format_flag

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in ("README.md", "tutorial.md") else slow)
        for page in PAGES
        if extract_code_blocks(page, "(?:console|python)")
    ],
)
@pytest.mark.sampled
def test_page_commands_succeed(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for text in extract_code_blocks(page, "policy"):
        if file_name := re.match(r"# (\S+\.policy)\n", text):
            (tmp_path / file_name[1]).write_text(text, "utf-8")
    for line in "".join(extract_code_blocks(page, "console")).splitlines():
        result = run_cli(*shlex.split(line.removeprefix("$ treegen ")), cwd=tmp_path)
        assert result.returncode == 0, (line, result.stderr)
    script = "\n".join(block for block in extract_code_blocks(page, "python") if not block.startswith("def predict"))
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_pages_match_actual_output():
    policy = ROOT / "examples" / "credit.policy"
    assert extract_code_blocks(PAGES[0], "policy") == [policy.read_text("utf-8")]
    assert extract_code_blocks(PAGES[0], "python")[0] in treegen.compile(policy).emit("python")
    card = treegen.train(EXAMPLES / "applicants.csv", "outcome", algorithm="scorecard", max_rules=5)
    assert extract_code_blocks(ROOT / "docs" / "scorecards.md", "text")[0] == f"{card}\n"
    assert (ROOT / "docs" / "penguins.svg").read_text("utf-8") == treegen.train(PENGUINS, "species").plot()


def test_link_targets_exist():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))]
    assert len(links) > 20
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_reference_lists_every_option():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [
        option.name for option in (*fields(TrainOptions), *fields(EmitOptions)) if format_flag(option) not in text
    ] == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("embed", "Gentoo"),
        ("score_in_sql", "verified on SQLite"),
        ("audit", "held-out"),
        ("credit_policy", "debt_percent has shifted"),
    ],
)
@pytest.mark.sampled
def test_example_prints_expected_output(name, expected, tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py"], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert (result.returncode, expected in result.stdout) == (0, True), result.stderr


def test_every_command_help_has_example():
    from treegen.cli.main import app

    assert all("Example: treegen " in command.callback.__doc__ for command in app.registered_commands)
    assert run_cli("--version").stdout == f"treegen {treegen.__version__}\n"
