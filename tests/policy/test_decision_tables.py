"""Decision tables in CSV and Excel."""

import openpyxl
import pytest

import treegen
from tests.invariants.models import build_model, compile_text

POLICY = """predict decision
if age < 21 then decline because "R01 Under age"
if grade is one of A, B and owner is true then approve
if age >= 30 and age < 65 and grade is "R&D (new)" then approve
if age is missing then refer because "No age, so ask"
otherwise decline
"""
GRID = [
    ["age", "grade", "owner", "decision", "because"],
    ["< 21", "-", None, "decline", "R01 Under age"],
    [None, "is one of A, B", True, "approve", None],
    ["at least 30 and < 65", "R&D (new)", "-", "approve", None],
    ["missing", None, None, "refer", "No age, so ask"],
    ["-", "-", "-", "decline", None],
]


def write_csv(path, grid, delimiter=",", encoding="utf-8"):
    cells = [["" if cell is None else str(cell) for cell in row] for row in grid]
    lines = [delimiter.join(f'"{cell}"' if delimiter in cell else cell for cell in row) for row in cells]
    path.write_text("\r\n".join(lines), encoding, newline="")
    return path


def write_workbook(path, grid, merged_range=None):
    workbook = openpyxl.Workbook()
    for row in grid:
        workbook.active.append(row)
    if merged_range:
        workbook.active.merge_cells(merged_range)
    workbook.save(path)
    return path


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
@pytest.mark.parametrize("title", [[], [["Lending rules"], []]])
def test_csv_table_equals_policy(delimiter, encoding, title, tmp_path):
    assert treegen.compile(write_csv(tmp_path / "rules.csv", title + GRID, delimiter, encoding)) == compile_text(POLICY)


def test_workbook_equals_policy(tmp_path):
    assert treegen.compile(write_workbook(tmp_path / "rules.xlsx", GRID)) == compile_text(POLICY)


def test_merged_cell_applies_to_each_of_its_rules(tmp_path):
    grid = [["plan", "age", "fee"], ["basic", "< 30", 5], [None, None, 7.5], [None, None, 10]]
    model = treegen.compile(write_workbook(tmp_path / "rules.xlsx", grid, "A2:A3"))
    assert model.predict({"plan": ["basic", "basic", "top"], "age": [20, 40, 40]}).tolist() == [5, 7.5, 10]


def test_table_can_use_model(tmp_path):
    build_model("scorecard").save(tmp_path / "card.json")
    grid = [['use model "card.json"'], ["the score", "decision"], ["> 0", "decline"], ["-", "approve"]]
    expected = 'predict decision\nuse model "inner.json"\nif the score > 0 then decline\notherwise approve\n'
    model = treegen.compile(write_workbook(tmp_path / "rules.xlsx", grid))
    assert model == compile_text(expected, inner=build_model("scorecard"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["< twenty", "A", "x"], "cell A3: 'twenty' is not a number"),
        (["< 5", "A, B", "x"], "cell B3: 'A, B' could be one value or a condition"),
        (["< 5", "A", None], "cell C3: The rule has no value"),
        (["< 5", "#N/A", "x"], "cell B3: .* spreadsheet error"),
        (["< 5", "A", "x", "remark"], "cell D3: .* no name"),
        (["> 70", "A", "x"], "row 3: This rule can never fire: the rule on row 2"),
        (["< 5", "A", "x"], "row 3: No rule covers"),
    ],
)
@pytest.mark.parametrize(("name", "write"), [("rules.csv", write_csv), ("rules.xlsx", write_workbook)])
def test_error_names_cell(row, message, name, write, tmp_path):
    with pytest.raises(treegen.CorruptModelError, match=message):
        treegen.compile(write(tmp_path / name, [["age", "grade", "decision"], ["> 60", "-", "y"], row]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("income;decision\n< 20.000;decline\n-;approve\n", "cell A2: '20.000' could be 20000 or 20"),
        ("age,decision\n< 18,Decline\n> 90,decline\n-,approve\n", "cell B3: 'decline' differs from 'Decline'"),
        ("age,decision\n< 18,decline\n> 90,decline.\n-,approve\n", "cell B3: 'decline.' differs from 'decline'"),
        ("age,decision\n< 18,refuse\u0301\n> 90,refus\u00e9\n-,approve\n", "cell B3: .* Unicode form"),
        ("age,decision,Reason\n< 18,decline,Young\n-,approve,Fine\n", "name it 'because'"),
        ("Rule,age,decision\n1,< 18,decline\n2,-,approve\n", "'Rule' is read as an input"),
    ],
)
def test_table_that_would_be_misread_raises_error_with_cause(text, message, tmp_path):
    (tmp_path / "rules.csv").write_text(text)
    with pytest.raises(treegen.TreegenError, match=message):
        treegen.compile(tmp_path / "rules.csv")
