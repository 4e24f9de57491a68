"""Files as banks, survey tools, spreadsheets and table formats write them."""

import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import treegen
from tests.data.test_io import read_columns
from treegen.errors import DataError

AMOUNTS = np.random.default_rng(0).normal(0, 900, 120).round(2)
LABELS = np.where(AMOUNTS < -200, "yes", "no").tolist()


def write_lines(tmp_path, lines, encoding="utf-8"):
    path = tmp_path / "rows.csv"
    path.write_text("\n".join(lines) + "\n", encoding)
    return path


def write_amounts(tmp_path, format_amount):
    cells = [format_amount(amount).replace('"', '""') for amount in AMOUNTS]
    return write_lines(
        tmp_path, ["amount,flag", *(f'"{cell}",{label}' for cell, label in zip(cells, LABELS, strict=True))]
    )


@pytest.mark.parametrize(
    "format_amount",
    [
        lambda amount: f"{'-' if amount < 0 else '+'} ${abs(amount):,.2f}",
        lambda amount: f"{'- ' if amount < 0 else ''}{abs(amount):.2f}",
        lambda amount: f"'{amount:.2f}",
        lambda amount: f'="{amount:.2f}"',
    ],
)
def test_decorated_amounts_are_numbers(format_amount, tmp_path):
    path = write_amounts(tmp_path, format_amount)
    model = treegen.train(path, "flag")
    assert model.predict(path).tolist() == model.predict({"amount": AMOUNTS}).tolist() == LABELS


@pytest.mark.parametrize(
    "format_amount",
    [
        lambda amount: f"{abs(amount):.2f} {'DR' if amount < 0 else 'CR'}",
        lambda amount: f"approx. {amount:.2f}",
        lambda amount: f"paid in cash at the counter {abs(amount):.2f}",
    ],
)
def test_unparsable_amounts_are_rejected_with_example(format_amount, tmp_path):
    with pytest.raises(DataError, match=r"'amount' holds numbers.*such as '.*\d"):
        treegen.train(write_amounts(tmp_path, format_amount), "flag")


@pytest.mark.parametrize("template", ["CUST-{:05}", "Customer {}", "{:06}"])
def test_serial_number_column_is_dropped(template, tmp_path):
    lines = [f"{template.format(3 * index)},{AMOUNTS[index]},{label}" for index, label in enumerate(LABELS)]
    assert list(treegen.train(write_lines(tmp_path, ["who,amount,flag", *lines]), "flag").features) == ["amount"]


@pytest.mark.parametrize("footer", [f"Grand total,{AMOUNTS.sum():.2f}", "Account Total: 12", "Total"])
def test_short_total_line_is_dropped(footer, tmp_path):
    lines = [f"{label},{amount},{'' if amount > 0 else 'x'}" for amount, label in zip(AMOUNTS, LABELS, strict=True)]
    model = treegen.train(write_lines(tmp_path, ["flag,amount,memo", *lines, footer]), "flag")
    assert model.classes == ["no", "yes"]


def test_subtotal_rows_are_dropped(tmp_path):
    lines = ["region,year,amount"]
    for region, amounts in zip(["North", "South", "East"], np.split(np.abs(AMOUNTS), 3), strict=True):
        lines += [*(f"{region},2024,{amount}" for amount in amounts), f"{region} Total,,{amounts.sum():.2f}"]
    lines.append(f"Grand Total,,{np.abs(AMOUNTS).sum():.2f}")
    model = treegen.train(write_lines(tmp_path, lines), "amount")
    assert model.ensemble.metadata.rows == len(AMOUNTS)
    assert any("line 42, line 83" in note for note in model.notes)


def test_category_named_total_is_kept(tmp_path):
    lines = [f"{['Total', 'Shell', 'Esso'][index % 3]},2024,{abs(amount)}" for index, amount in enumerate(AMOUNTS)]
    model = treegen.train(write_lines(tmp_path, ["brand,year,amount", *lines]), "amount")
    assert model.ensemble.metadata.rows == len(AMOUNTS)


def test_survey_header_rows_are_skipped_or_rejected(tmp_path):
    header = ["Q1,Q2", "How was it?,Will you return?"]
    rows = ["Good,Yes", "Poor,No"] * 30
    import_ids = '"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}"'
    assert treegen.train(write_lines(tmp_path, [*header, import_ids, *rows]), "Q2").classes == ["No", "Yes"]
    with pytest.raises(DataError, match="second header row"):
        treegen.train(write_lines(tmp_path, [*header, *rows]), "Q2")
    assert len(treegen.train(write_lines(tmp_path, [*header, *rows]), "Q2", skip_rows=0).classes) == 3


def test_merged_cells_fill_range(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["Deliveries"])
    sheet.append(["region", "week", "late"])
    for region, label in (("north", "yes"), ("south", "no")):
        for week in range(30):
            sheet.append([region, week, label])
    sheet.append(["Exported by the depot"])
    for cells in ("A1:C1", "A3:A32", "A33:A62", "A63:C63"):
        sheet.merge_cells(cells)
    workbook.save(tmp_path / "rows.xlsx")
    model = treegen.train(tmp_path / "rows.xlsx", "late")
    assert (model.classes, model.inputs) == (["no", "yes"], ["region"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("start", ["<html><body>", "<!DOCTYPE html>", '<meta charset="utf-8">', ""])
def test_html_saved_as_xls_is_rejected(start, encoding, tmp_path):
    (tmp_path / "rows.xls").write_text(f"{start}<table>\n<tr><td>a</td></tr>\n</table>", encoding)
    with pytest.raises(DataError, match="HTML"):
        treegen.train(tmp_path / "rows.xls", "a")


@pytest.mark.parametrize(
    ("metadata", "name"), [(".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_versioned_table_is_rejected(metadata, name, tmp_path):
    (tmp_path / metadata).parent.mkdir()
    (tmp_path / metadata).write_text("{}")
    (tmp_path / "data").mkdir()
    pd.DataFrame({"amount": AMOUNTS, "flag": LABELS}).to_parquet(tmp_path / "data" / "part.parquet")
    for path, pushdown in ((tmp_path, "auto"), (tmp_path / "data", "auto"), (tmp_path / "data/*.parquet", "always")):
        with pytest.raises(DataError, match=name):
            treegen.train(path, "flag", pushdown=pushdown)


@pytest.mark.parametrize(("encoding", "city"), [("cp850", "Zürich"), ("cp1257", "Rīga")])
def test_unseen_category_under_guessed_encoding_is_rejected(encoding, city, tmp_path):
    model = treegen.train({"city": [city, "Bern", "Bern"] * 20, "flag": ["yes", "no", "no"] * 20}, "flag")
    path = write_lines(tmp_path, ["city,amount", f"{city},1", "Bern,2"], encoding)
    with pytest.raises(DataError, match="--encoding"):
        model.predict(path)
    assert model.predict(path, encoding=encoding).tolist() == ["yes", "no"]


def test_absent_column_error_suggests_no_other_input():
    rows = {"Income": AMOUNTS, "Income2": AMOUNTS[::-1], "flag": (AMOUNTS + AMOUNTS[::-1] > 0)}
    with pytest.raises(DataError, match=r"'Income', which the model needs\.$"):
        treegen.train(rows, "flag").predict(pd.DataFrame({"Income2": [1.0, 2.0]}))


def test_merged_cells_fill_range_in_open_document(tmp_path):
    def format_cell(text, span=1):
        attributes = f'office:value-type="string" table:number-rows-spanned="{span}"'
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    rows = [
        format_cell("region") + format_cell("plan"),
        format_cell("north", span=2) + format_cell("basic"),
        "<table:covered-table-cell/>" + format_cell("plus"),
    ]
    sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "rows.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml", f'<office:spreadsheet><table:table table:name="s">{sheet}</table:table></office:spreadsheet>'
        )
    assert read_columns(tmp_path / "rows.ods") == {"region": ["north", "north"], "plan": ["basic", "plus"]}
