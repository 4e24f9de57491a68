import inspect
import subprocess
import sys
from dataclasses import fields

import pytest

import treegen
from tests.support import ROOT, require_package
from treegen.api.keywords import EmitKeywords, ReadKeywords, TrainKeywords
from treegen.options import EmitOptions, ReadOptions, TrainOptions


@pytest.mark.parametrize(
    ("keywords", "options"), [(ReadKeywords, ReadOptions), (TrainKeywords, TrainOptions), (EmitKeywords, EmitOptions)]
)
def test_every_option_has_typed_keyword(keywords, options):
    assert keywords.__optional_keys__ == {option.name for option in fields(options)}


def test_public_signatures_are_inspectable():
    """inspect.signature evaluates annotations, some of which name lazily imported types."""
    functions = [getattr(treegen, name) for name in dir(treegen)] + list(vars(treegen.Model).values())
    signatures = {f.__name__: inspect.signature(f) for f in functions if inspect.isfunction(f)}
    assert "target" in signatures["train"].parameters
    assert "data" in signatures["verify"].parameters


def test_mypy_rejects_invalid_options(tmp_path):
    require_package("mypy")
    calls = [
        'treegen.train("t.csv", "y", max_depth=3, algorithm="cart", monotone={"x": "up"}).emit("sql", table="t")',
        'treegen.train("t.csv", "y", max_dept=3)',
        'treegen.build("t.csv", "y", algorithm="cartt")',
        'treegen.load("m").emit("sql", probabilities="yes")',
    ]
    (tmp_path / "use.py").write_text("\n".join(["import treegen", *calls]))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-site-packages", "--config-file="]
    stdout = subprocess.run([*command, tmp_path / "use.py"], cwd=ROOT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in stdout.splitlines() if ": error:" in line] == ["3", "4", "5"], stdout
