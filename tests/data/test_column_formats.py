"""Prediction applies the column formats inferred in training, and normalization loses no row."""

import csv
import datetime as dt
import io
import itertools

import numpy as np
import pandas as pd
import pytest

import treegen
from tests.support import load_generated_python, run_cli
from treegen import TreegenError
from treegen.errors import DataError

UNPRUNED = {"algorithm": "cart", "prune": "none"}


@pytest.fixture
def write_csv(tmp_path):
    names = (tmp_path / f"table{number}.csv" for number in itertools.count())

    def save(*lines):
        path = next(names)
        path.write_text("\n".join(lines) + "\n", "utf-8")
        return path

    return save


def write_grouped_thousands(write_csv):
    rows = (f"{amount:,};{'high' if amount > 5000 else 'low'}".replace(",", ".") for amount in range(300, 9900, 400))
    return write_csv("sales;y", *rows, "1.250.000;high")


def test_decimal_mark_is_independent_of_other_columns(write_csv):
    model = treegen.train(write_grouped_thousands(write_csv), "y", **UNPRUNED)
    assert model.predict(write_csv("sales;other", "9.500;1.5")).tolist() == ["high"]


def test_generated_code_rejects_ambiguous_number(write_csv):
    path = write_grouped_thousands(write_csv)
    model = treegen.train(path, "y", **UNPRUNED)
    with pytest.raises(ValueError, match="sales"):
        load_generated_python(model)["predict"]({"sales": "9.500"})
    assert load_generated_python(model)["predict"]({"sales": "9500"}) == "high" and model.verify(data=path).ok


def test_percent_column_rejects_plain_numbers(write_csv):
    model = treegen.train(write_csv("rate,y", *(f"{n}%,{n > 30}" for n in range(1, 60))), "y", **UNPRUNED)
    with pytest.raises(DataError, match="--fractions"):
        model.predict(write_csv("rate", "5", "12", "45"))
    assert model.predict(write_csv("rate", "0.05", "0.45"), fractions=True).tolist() == [False, True]


def test_magnitude_suffixes_are_expanded(write_csv):
    model = treegen.train(
        write_csv("views,y", *(f"{n}0,few" for n in range(1, 20)), "39k,many", "1.2M,many"), "y", **UNPRUNED
    )
    assert model.predict([{"views": 100}, {"views": 39_000}]).tolist() == ["few", "many"]


def test_missing_value_follows_na_if_training_has_no_empty_cell(write_csv):
    model = treegen.train(write_csv("job,y", *["clerk,ok", "cook,ok", "clerk,ok", "NA,bad"] * 5), "y", **UNPRUNED)
    assert [model.predict({"job": job}) for job in (None, "NA", "pilot")] == ["bad", "bad", "ok"]
    countries = treegen.train(write_csv("country,y", *["NA,Namibia", "AO,Angola", ",none"] * 3), "y", **UNPRUNED)
    assert [countries.predict({"country": code}) for code in ("NA", "AO", None)] == ["Namibia", "Angola", "none"]


def test_missing_markers_are_not_classes(write_csv):
    model = treegen.train(write_csv("x,y", *["1,low", "9,high", "2,low", "8,high", "5,NA", "6,#N/A"] * 4), "y")
    assert model.classes == ["high", "low"] and "Left out 8 rows with no 'y'." in model.notes


def test_codes_beyond_float64_precision_stay_distinct():
    frame = pd.DataFrame({"account": 2**53 + np.arange(40) % 4, "y": np.arange(40) % 4})
    model = treegen.train(frame, "y", kind={"account": "category"}, **UNPRUNED)
    assert model.predict(frame).tolist() == frame["y"].tolist() and model.verify(data=frame).ok


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([f"{2020 + n // 12}-{n % 12 + 1:02}" for n in range(30)], "month", "2021-04"),
        ([f"{n // 2 + 6:02}:{n % 2 * 30:02}" for n in range(30)], "time", "13:"),
    ],
)
def test_months_and_times_are_ordered_and_keep_format(values, kind, expected, write_csv):
    path = write_csv("x,y", *(f"{value},{number >= 15}" for number, value in enumerate(values)))
    model = treegen.train(path, "y", **UNPRUNED)
    assert (model.features, model.n_leaves) == ({"x": kind}, 2) and f"x < {expected}" in str(model)
    assert model.verify(data=path, dialect=["sqlite", "duckdb"]).ok


def test_workbook_preserves_durations_and_errors(tmp_path):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active.append(["took", "ratio", "y"])
    for hours in range(1, 41):
        workbook.active.append([dt.timedelta(hours=hours), "#DIV/0!" if hours == 7 else hours % 3 + 0.5, hours > 30])
    workbook.save(tmp_path / "book.xlsx")
    model = treegen.train(tmp_path / "book.xlsx", "y", **UNPRUNED)
    assert model.features == {"took": "duration", "ratio": "number"} and model.n_leaves == 2
    assert any("spreadsheet's error" in note for note in model.notes)
    model.save(tmp_path / "model.json")
    assert run_cli("predict", tmp_path / "model.json", tmp_path / "book.xlsx").stdout.count("#DIV/0!") == 1


def test_declared_categories_are_not_merged(tmp_path):
    path = tmp_path / "vowels.arff"
    path.write_text("@relation r\n@attribute x numeric\n@attribute y {hid,hId}\n@data\n" + "1,hid\n9,hId\n" * 3)
    assert treegen.train(path, "y").classes == ["hId", "hid"]


def test_footer_is_dropped_in_training_and_kept_in_predict(write_csv, tmp_path):
    rows = [f"{'ab'[n % 2]},{n},{2 * n}" for n in range(1, 21)]
    path = write_csv("g,x,y", *rows, "Total,210,420")
    model = treegen.train(path, "y", **UNPRUNED)
    assert "Total" not in str(model) and any("line 22" in note for note in model.notes)
    assert len(model.predict(path)) == 21


def test_restarting_row_index_is_dropped(write_csv):
    path = write_csv(
        ",x,y", *(f"{n},{n * 7 % 5},case" for n in range(90)), *(f"{n},{n * 7 % 5},control" for n in range(30))
    )
    assert list(treegen.train(path, "y").features) == ["x"]


def test_last_row_resolves_date_order_for_whole_file(write_csv, tmp_path):
    model = treegen.train(
        pd.DataFrame({"day": pd.to_datetime(["2024-01-10", "2024-01-30"] * 2), "y": list("abab")}), "y", **UNPRUNED
    )
    model.save(tmp_path / "model.json")
    result = run_cli("predict", tmp_path / "model.json", write_csv("day", *["01/02/2024"] * 150_000, "25/02/2024"))
    assert result.returncode == 0 and result.stdout.count(",b\n") == 150_001


def test_artifacts_contain_no_values_of_unused_columns(write_csv, tmp_path):
    rows = (f'person{n % 9}@example.com,"${91_000 + n % 7}.17",{n},{n > 40}' for n in range(80))
    result = treegen.build(write_csv("email,salary,age,y", *rows), "y", tmp_path / "out")
    assert result.model.inputs == ["age"]
    for file in result.files:
        assert not any(secret in file.read_text("utf-8") for secret in ("@example.com", "91,00", "9100"))


def format_csv(frame, delimiter, decimal, thousands, percent, missing_marker):
    """Return `frame` as CSV text in the specified conventions."""

    def format_number(value, grouped=False):
        text = f"{value:,.2f}" if grouped else f"{value:g}"
        return text.translate({ord(","): thousands, ord("."): decimal})

    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(frame.columns)
    for amount, integer, rate, job, y in frame.itertuples(index=False):
        cells = [format_number(amount, True), f"{integer:,}".replace(",", thousands)]
        cells += [format_number(rate * 100) + "%" if percent else format_number(rate), job]
        writer.writerow(
            [
                missing_marker if pd.isna(value) else cell
                for value, cell in zip((amount, integer, rate, job), cells, strict=True)
            ]
            + [y]
        )
    return text.getvalue()


def try_predict(predict, *arguments):
    try:
        return list(predict(*arguments))
    except TreegenError, ValueError:
        return None


CSV_FORMATS = [
    (delimiter, *marks, percent, missing_marker)
    for delimiter in ",;\t"
    for marks in [(".", ""), (".", ","), (",", ""), (",", "."), (",", " ")]
    for percent in (False, True)
    for missing_marker in ("", "NA", "?")
]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.sampled
def test_csv_formats_give_same_predictions_or_error(seed, tmp_path):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "amount": (rng.random(80) * 30_000).round(2),
            "whole": rng.integers(200, 9000, 80),
            "rate": rng.integers(1, 800, 80) / 8 / 100,
            "job": rng.choice(["clerk", "cook", "nurse"], 80),
            "y": rng.choice(["a", "b", "c"], 80),
        }
    )
    for column in ("amount", "rate", "job"):
        frame[column] = frame[column].mask(rng.random(80) < 0.15)
    path = tmp_path / "table.csv"
    n_compared = 0
    training_format = CSV_FORMATS[rng.integers(len(CSV_FORMATS))]
    path.write_text(format_csv(frame, *training_format))
    try:
        model = treegen.train(path, "y", **UNPRUNED)
    except TreegenError:
        model = treegen.train(frame, "y", **UNPRUNED)
    expected = frame["y"].tolist()
    predict = load_generated_python(model)["predict"]
    assert model.predict(frame).tolist() == expected
    for index in [CSV_FORMATS.index(training_format), *rng.choice(len(CSV_FORMATS), 11, replace=False)]:
        # A few rows may not show that their decimal mark differs from training's, which then applies.
        same_mark = CSV_FORMATS[index][1] == training_format[1]
        rows = np.sort(rng.choice(80, rng.choice([1, 3, 80]) if same_mark else 80, replace=False))
        text = format_csv(frame.iloc[rows], *CSV_FORMATS[index])
        delimiter = CSV_FORMATS[index][0]
        path.write_text(text)
        records = list(csv.DictReader(io.StringIO(text), delimiter=delimiter))
        results = [try_predict(model.predict, path)]
        # Outside a file, "1.456" is a plain number, unless training saw that the column groups its thousands so.
        if CSV_FORMATS[index][2] != "." or model.ensemble.schema.features[1].should_reject_grouped:
            results += [
                try_predict(model.predict, pd.DataFrame(records)),
                try_predict(map, predict, records),
            ]
        for predictions in results:
            assert predictions in (None, [expected[row] for row in rows]), (CSV_FORMATS[index], text[:200])
            n_compared += predictions is not None
    assert n_compared
