"""File reading: layouts, encodings, formats, directories and size limits."""

import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import treegen
from tests.support import PENGUINS, run_cli
from treegen import limits
from treegen.data.io.reader import read_batches, read_table
from treegen.data.summary_rows import drop_summary_rows
from treegen.data.table import to_column
from treegen.errors import DataError, FileError, LimitError, OptionError
from treegen.options import ReadOptions
from treegen.utils.paths import list_input_files


@pytest.fixture
def write_file(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            workbook = openpyxl.Workbook()
            for row in content:
                workbook.active.append(row)
            workbook.save(path)
        elif isinstance(content, dict):
            pyarrow.parquet.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def load_table(path, **options):
    return read_table(path, ReadOptions.from_kwargs(options))


def read_columns(path, **options):
    """Return the cells by column name, and assert that a full read and a batched read agree."""
    table = load_table(path, **options)
    columns = {name: table.fetch_column(index).to_pylist() for index, name in enumerate(table.names)}
    batches = list(read_batches(path, ReadOptions.from_kwargs(options)))
    for index, name in enumerate(table.names):
        assert [cell for batch in batches for cell in batch.fetch_column(index).to_pylist()] == columns[name]
    return columns


# Headers


def test_headerless_file_uses_generated_or_explicit_names(write_file):
    for path in write_file("7,a\n8,b\n"), write_file([[None], [None, "7", "a"], [None, "8", "b"]], "t.xlsx"):
        assert read_columns(path, header=False) == {"x0": ["7", "8"], "x1": ["a", "b"]}
        assert read_columns(path, names="n,y") == {"n": ["7", "8"], "y": ["a", "b"]}
        with pytest.raises(OptionError, match="3 names, but the file has 2 columns"):
            load_table(path, names="a,b,c")
    assert read_columns(write_file("old,older\n7,a\n"), names="n,y", skip_rows=1) == {"n": ["7"], "y": ["a"]}
    with pytest.raises(OptionError, match=r"--no-header.*Parquet"):
        load_table(write_file({"a": [1]}, "t.parquet"), header=False)


@pytest.mark.parametrize(
    "content",
    [
        "5.1,3.5,rose\n4.9,3.0,rose\n7.0,3.2,tulip\n",
        "5.1,3.5,rare\n4.9,3.0,rose\n7.0,3.2,tulip\n",
        "1,2,3,up\n4,4,1,up\n2,9,0,down\n",
        "0,0,1\n1,0,1\n0,1,0\n",
        "Ann,1987\nBob,1990\nCy,1975\n",
        "2024-01-05,?,won\n2024-01-06,3,lost\n",
        "39, clerk, <=50K\n50, cook, >50K\n",
        "high,small,bad\nhigh,big,good\nlow,small,bad\n",
        "5.1   3.5  rose\n14.9  3.0  rose\n",
        "5.1,3.5\n",
        [[5.1, 3, "rose"], [4.9, 8, "tulip"]],
    ],
)
def test_header_detection_rejects_data_row(content, write_file, penguins):
    path = write_file(content, "table.xlsx" if isinstance(content, list) else "table.data")
    with pytest.raises(DataError, match="--no-header"):
        treegen.train(path, "rose")
    with pytest.raises(DataError, match="--no-header"):
        penguins.predict(path)


@pytest.mark.parametrize(
    "content",
    [
        "land,2019,2020\nPeru,5,6\nChad,7,2001\n",
        "2019,2020,2021\n1.5,2,3\n4,5,6\n",
        "0,1,2\n5,3,1\n0,1,1\n",
        ",0,1,y\n0,0.5,0.1,a\n1,0.7,0.2,b\n",
        "0,y\n0.5,a\n0.7,b\n",
        "land,2020-01-01,2020-01-02\nPeru,5,6\nChad,7,8\n",
        "age,10,25\n31,5,6\n47,7,8\n",
        "colour,y\nred,y\nblue,n\n",
    ],
)
def test_header_detection_accepts_names_resembling_data(content, write_file):
    table = load_table(write_file(content))
    assert (table.raw_names, table.n_rows) == (tuple(content.split("\n")[0].split(",")), 2)


def test_skip_rows_overrides_header_detection(write_file):
    assert read_columns(write_file("400.5,402.5\n1.5,2.5\n"), skip_rows=0) == {"400.5": ["1.5"], "402.5": ["2.5"]}


# Layouts


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('size   town        y\n1.5    "San Remo"  a\n14.25  Ely         b\n', "t.data"),
        ('   size       town  y \r\n    1.5 "San Remo"  a \r\n\r\n  14.25        Ely  b \r\n', "t.csv"),
        ('size town y\n1.5 "San Remo" a\n14.25 Ely b\n', "t.txt"),
        ('"size" "town" "y"\n"1" 1.5 "San Remo" "a"\n"2" 14.25 "Ely" "b"\n', "t.csv"),
        ('"size"\t"town"\t"y"\n"1"\t1.5\t"San Remo"\t"a"\n"2"\t14.25\t"Ely"\t"b"\n', "t.tsv"),
        ("size\ttown\ty\nfirst\t1.5\tSan Remo\ta\nsecond\t14.25\tEly\tb\n", "t.tsv"),
        ('"size","town","y"\n"7",1.5,"San Remo","a"\n"9",14.25,"Ely","b"\n', "t.csv"),
    ],
)
def test_layout_detection_handles_whitespace_and_r_exports(content, name, write_file):
    columns = read_columns(write_file(content, name))
    if "column 1" in columns:
        assert load_table(write_file(content, name)).raw_names[0] == ""
        del columns["column 1"]
    assert columns == {"size": ["1.5", "14.25"], "town": ["San Remo", "Ely"], "y": ["a", "b"]}


def test_r_export_parses_text_columns_and_escaped_quote(write_file):
    path = write_file('"pipe" "y"\n"Ann" "5\\" wide" "a"\n"Bob" "none" "b"\n', "t.txt")
    assert read_columns(path) == {"column 1": ["Ann", "Bob"], "pipe": ['5" wide', "none"], "y": ["a", "b"]}


def test_single_column_is_not_split_on_spaces(write_file):
    assert read_columns(write_file("town\nSan Remo\nNew York\n", "t.txt")) == {"town": ["San Remo", "New York"]}
    assert list(read_columns(write_file("start time\n2024-01-01 10:00\n2024-01-02 11:00\n"))) == ["start time"]


def test_single_space_delimiter_preserves_empty_cell(write_file):
    assert read_columns(write_file("a b y\n1  p\n3 4 q\n", "t.txt"), delimiter=" ")["b"] == [None, "4"]


def test_decimal_commas_are_not_row_names(write_file):
    with pytest.raises(DataError, match="Line 2 has 3 cells"):
        load_table(write_file("x,y\n1,5,a\n7,5,b\n3,5,a\n"))


@pytest.mark.parametrize("seed", range(40))
def test_cells_and_line_numbers_are_independent_of_block_size(seed, write_file, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("treegen.data.io.csv._compute_block_size", lambda layout: 16 + 5 * seed)
    words = ["a", "é", "", "7", 'say "hi"', "x,y"] * 3 + ["two\nlines", "ends\n", "\n", "p,q\nr,s,t"]
    text = io.StringIO(newline="")
    writer = csv.writer(text, lineterminator=rng.choice(["\n", "\r\n"]))
    writer.writerow("ABC")
    rows = []
    locations = []
    for _ in range(60):
        if rng.random() < 0.05:
            text.write("\n")
        locations.append(f"line {len(text.getvalue().splitlines()) + 1}")
        rows.append(rng.choices(words, k=3))
        writer.writerow(rows[-1])
    path = write_file(text.getvalue())
    options = {"delimiter": ",", "skip_rows": 0}
    assert read_columns(path, **options) == {name: [row[i] or None for row in rows] for i, name in enumerate("ABC")}
    assert list(map(load_table(path, **options).locate_row, range(60))) == locations


@pytest.mark.parametrize("end", ['9,"open', '9,"open\n', '9,"open\n8,b\n'])
def test_unclosed_quote_after_sample_reports_line(end, write_file):
    with pytest.raises(DataError, match="Line 302: a quoted cell"):
        load_table(write_file("x,y\n" + "1,a\n" * 300 + end))


# Encodings


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("shift_jis", ["札幌", "横浜", "さいたま"]),
        ("cp1251", ["Самара", "Омск", "Пермь"]),
        ("iso8859-2", ["Poznań", "Wrocław", "Białystok", "Częstochowa", "Śląsk"]),
        ("gbk", ["广州", "深圳", "杭州"]),
        ("euc-kr", ["서울", "부산", "인천"]),
        ("cp1252", ["España", "France"]),
        ("cp1252", ["Größe", "O’Neil"]),
        ("cp1252", ["£1200", "35 €", "5°C"]),
        ("utf-8", ["°", "a"]),
        ("utf-8", ["~{ab~}", "+AGE-"]),
    ],
)
@pytest.mark.parametrize("n_ascii_rows", [0, 400_000])
def test_encoding_detection_decodes_text(encoding, words, n_ascii_rows, write_file):
    text = "place,n\n" + "x,1\n" * n_ascii_rows + "".join(f"{word},2\n" for word in words) * 3
    assert load_table(write_file(text.encode(encoding))).fetch_column(0)[-len(words) :].to_pylist() == words


def test_utf8_decodes_across_chunk_boundary(write_file):
    for padding in "a", "aa", "aaa":
        assert (
            load_table(write_file(f"{padding},n\n" + "北京北京,1\n" * 400_000)).fetch_column(0)[-1].as_py()
            == "北京北京"
        )


def test_utf8_with_invalid_byte_is_rejected(write_file):
    with pytest.raises(DataError, match="not all in one text encoding"):
        load_table(write_file("place,n\nMálaga,1\nKöln,2\nSão Paulo,3\n".encode() + b"Per\xfa,4\n"))


# Blank, repeated and summary rows


def test_reader_keeps_empty_and_summary_rows(write_file, caplog):
    rows = "BP,1,a\n" * 6 + ",,\n\n  \n,\nfirm,n,y\n\ufefffirm,n,y\nTotal,6,\n"
    table = load_table(write_file("firm,n,y\n" + rows))
    assert table.fetch_column(0).to_pylist() == ["BP"] * 6 + [None, None, "Total"]
    assert table.locate_row(8) == "line 14"
    assert "repeated: line 12, line 13." in caplog.text


def test_repeated_sheet_header_preserves_numeric_type(write_file, caplog):
    assert read_columns(write_file([["n", "y"], [1, "a"], ["n", "y"], [2, "b"]], "t.xlsx"))["n"] == [1, 2]
    assert "repeated: row 3." in caplog.text


SHOPS = "shop,sales,staff,y\nA,10.5,3,p\nB,20.25,4,q\nC,30,8,p\n"


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (SHOPS + "Total,60.75,15,\n", [5]),
        (SHOPS + ",60.8,,Sum\n", [5]),
        (SHOPS + "TOTAL:,60.75,15,all\n", [5]),
        (SHOPS + "Grand total,999,,\n", [5]),
        (SHOPS + "Total,60.75,15,\nAverage,20.25,5,\n,,,\nSource: us,,,\n", [5, 6]),
        ("shop;sales\nA;1.000,50 €\nB;2.000,25 €\nSumme;3.000,75 €\n", [4]),
        (SHOPS + "Total,61,12,p\n", []),
        (SHOPS + "Total,60.75,12,p\n", []),
        (SHOPS + "Total,44,12,\n", []),
        (SHOPS + "Total,900,70,\n", [5]),
        (SHOPS + "Total,,,q\n", []),
        (SHOPS + "Total,60.75,15,\nD,1,1,q\n", []),
        ("grade,passed\nGood,1\nPoor,0\nGood,1\nAverage,1\n", []),
    ],
)
def test_summary_rows_need_evidence(content, lines, write_file, caplog):
    table = load_table(write_file(content))
    filtered = drop_summary_rows(table)
    locations = [f"line {line}" for line in range(2, table.n_rows + 2) if line not in lines]
    assert list(map(filtered.locate_row, range(filtered.n_rows))) == locations
    assert caplog.messages == [f"Left out a total or an average at the end of the table: line {n}." for n in lines]


def test_summary_rows_are_dropped_from_sheet_but_not_dataframe(write_file):
    rows = [["shop", "sales"], ["A", 1.5], ["B", 2], ["Total", 3.5]]
    assert drop_summary_rows(load_table(write_file(rows, "t.xlsx"))).n_rows == 2
    assert drop_summary_rows(load_table(pd.DataFrame(rows[1:], columns=rows[0]))).n_rows == 3


# Directories and patterns


def test_partitioned_directory_adds_partition_columns(write_file, tmp_path):
    write_file({"n": [1], "note": pa.nulls(1)}, "sales/land=C%C3%B4te/part-0.parquet")
    write_file({"note": [7], "n": [2.5]}, "sales/land=__HIVE_DEFAULT_PARTITION__/part-0.parquet")
    for extra in "_SUCCESS", ".part-0.parquet.crc", "_temporary/part-1.parquet":
        write_file("x", f"sales/{extra}")
    for path in tmp_path / "sales", tmp_path / "sales/land=*/*.parquet":
        assert read_columns(path) == {"n": [1, 2.5], "note": [None, 7], "land": ["Côte", None]}
        assert (load_table(path).name, len(list_input_files(path))) == ("sales", 2)
    assert treegen.train(tmp_path / "sales", "n").ensemble.metadata.rows == 2


def test_glob_pattern_concatenates_text_files(write_file, tmp_path):
    write_file("n,y\n1,a\n", "visits-01.csv")
    second_path = write_file(gzip.compress(b"y,n\n\nb,2\n"), "visits-02.csv.gz")
    assert read_columns(tmp_path / "visits-*") == {"n": ["1", "2"], "y": ["a", "b"]}
    table = load_table(tmp_path / "visits-*")
    assert (table.name, table.locate_row(1)) == ("visits", f"{second_path}, line 3")
    write_file("n,z\n1,a\n", "visits-03.csv")
    with pytest.raises(DataError, match=r"visits-03\.csv: .* same columns"):
        load_table(tmp_path / "visits-*")


def test_path_resolution_handles_brackets_empty_glob_and_delta_table(write_file, tmp_path):
    assert read_columns(write_file("n\n1\n", "t[1].csv")) == {"n": ["1"]}
    with pytest.raises(FileError, match="No file matches"):
        load_table(tmp_path / "*.parquet")
    write_file("{}", "lake/_delta_log/0.json")
    with pytest.raises(DataError, match="Delta table format"):
        load_table(tmp_path / "lake")


def test_predict_and_evaluate_accept_directories_and_patterns(tmp_path, penguins):
    penguins.save(tmp_path / "model.json")
    pd.read_csv(PENGUINS).to_parquet(tmp_path / "birds", partition_cols=["island"])
    scored = pd.read_csv(io.StringIO(run_cli("predict", tmp_path / "model.json", tmp_path / "birds").stdout))
    assert len(scored) == 344 and (scored["prediction"] == scored["species"]).all()
    assert "344" in run_cli("evaluate", tmp_path / "model.json", tmp_path / "birds/*/*.parquet").stdout


def test_paths_module_imports_no_heavy_library():
    code = "import sys, treegen.utils.paths; sys.exit(bool({'pyarrow', 'pandas', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# ARFF, workbooks and JSON


def format_arff(attributes, data):
    return "% A remark\n@RELATION r\n" + "".join(f"@attribute {line}\n" for line in attributes) + f"@data\n{data}\n"


@pytest.mark.parametrize(
    ("declared", "cell", "value"),
    [
        ("date yyMMdd", "980215", date(1998, 2, 15)),
        ('DATE "dd/MM/yyyy HH:mm"', '"01/02/2024 10:30"', datetime(2024, 2, 1, 10, 30)),
        ("date", "2024-02-01T10:30:05", datetime(2024, 2, 1, 10, 30, 5)),
        ("integer [0,99]", "7", 7),
        ("real % metres", "1.5e1 % a remark", 15),
        ("string", r"'it\'s 5 %, or so'", "it's 5 %, or so"),
        ("{'?', b}", "'?'", "?"),
        ("numeric", "?", None),
    ],
)
@pytest.mark.parametrize("separator", [",", " , ", " ", "\t"])
def test_arff_values_parse_by_declared_type(declared, cell, value, separator, write_file):
    path = write_file(format_arff(["y {ab, aB}", f"'the x' {declared}"], f"aB{separator}{cell}"), "t.arff")
    assert read_columns(path) == {"y": ["aB"], "the x": to_column([value]).to_pylist()}
    assert pa.types.is_dictionary(load_table(path).fetch_column(0).type)


def test_arff_all_digit_date_is_inferred_as_date(write_file):
    path = write_file(format_arff(["day date yyMMdd", "y {a,b}"], "981130,a\n010205,b"), "t.arff")
    assert treegen.train(path, "y").features == {"day": "date"}


def test_sparse_arff_fills_defaults(write_file):
    path = write_file(
        format_arff(["a numeric", "b numeric", "y {no,'oh yes'}"], "{1 2.5, 2 'oh yes'}\n{}\n{0 ?}"), "t.arff"
    )
    assert read_columns(path) == {"a": [0, 0, None], "b": [2.5, 0, 0], "y": ["oh yes", "no", "no"]}


@pytest.mark.parametrize(
    ("declared", "data", "message"),
    [
        ("numeric", "one,a", "line 6: 'one' is not a number"),
        ("numeric", "1,c", "not one of the declared values"),
        ("numeric", "1,a,2", "Line 6 has 3 values"),
        ("numeric", "{5 1}", "not a sparse row"),
        ("date yyMMdd", "550101,a", "a century earlier"),
        ("relational", "1,a", "type 'relational'"),
    ],
)
def test_invalid_arff_is_rejected(declared, data, message, write_file):
    with pytest.raises(DataError, match=message):
        load_table(write_file(format_arff([f"x {declared}", "y {a,b}"], data), "t.arff"))


def test_sheet_preserves_errors_times_and_durations(write_file):
    rows = [["ratio", "at", "took"], [1.5, time(9, 30), timedelta(hours=30)], ["#DIV/0!", time(17), timedelta(hours=1)]]
    columns = read_columns(write_file(rows, "t.xlsx"))
    assert columns["ratio"] == ["1.5", "#DIV/0!"]
    assert columns["at"] == to_column([rows[1][1], rows[2][1]]).to_pylist()
    assert columns["took"] == to_column([rows[1][2], rows[2][2]]).to_pylist()


@pytest.mark.parametrize("cell", ["w" * 3_000_000, "w,\n" * 1_000_000], ids=["plain", "quoted"])
@pytest.mark.parametrize("rows_before", [0, 300])
def test_long_cell_round_trips(cell, rows_before, write_file):
    frame = pd.DataFrame({"text": ["short"] * rows_before + [cell, "short"], "n": 1})
    assert read_columns(write_file(frame.to_csv(index=False)))["text"] == frame["text"].tolist()


def test_long_json_integers_become_text_up_to_digit_limit(write_file):
    assert read_columns(write_file(f'{{"n": {"9" * 400}}}\n', "t.jsonl")) == {"n": ["9" * 400]}
    with pytest.raises(LimitError, match=r"line 2 .* over the limit of 4,300 digits"):
        load_table(write_file(f'{{"n": 1}}\n{{"n": {"9" * 5000}}}\n', "t.jsonl"))


# Limits


def make_repeated_gzip(start, unit, total_bytes):
    """Return a small gzip file that expands to `total_bytes`, by repeating one compressed member."""
    member = gzip.compress(unit * (10_000_000 // len(unit)))
    return gzip.compress(start) + member * (total_bytes // 10_000_000)


def make_oversized_zip(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(1000))
        archive.getinfo(name).file_size = 4_000_000_000  # Really compressing so much would make the test slow.
    return content.getvalue()


def make_ods(rows, columns):
    """Return an ODS sheet of ones, followed by the empty rows that LibreOffice pads it with."""
    one = f'<table:table-cell table:number-columns-repeated="{columns}" office:value-type="float" office:value="1"/>'
    blank = '<table:table-cell table:number-columns-repeated="1024"/>'
    row = '<table:table-row table:number-rows-repeated="{}">{}</table:table-row>'
    sheet = f'<table:table table:name="s">{row.format(rows, one)}{row.format(1_048_576 - rows, blank)}</table:table>'
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{sheet}</office:spreadsheet>")
    return content.getvalue()


def test_size_limit_ignores_empty_cells(write_file):
    assert read_columns(write_file(make_ods(2, 2), "t.ods"), header=False) == {"x0": [1, 1], "x1": [1, 1]}
    workbook = openpyxl.Workbook()
    workbook.active.append(["x"])
    workbook.active.append([1])
    workbook.active["XFD9000"].number_format = "0.00"
    workbook.save(path := write_file("", "t.xlsx"))
    assert read_columns(path) == {"x": [1]}


def make_long_parquet():
    content = io.BytesIO()
    rows = pa.table({"n": pa.nulls(limits.MAX_ROWS // 10 + 1)})
    with pyarrow.parquet.ParquetWriter(content, rows.schema) as writer:
        for _ in range(10):
            writer.write_table(rows)
    return content.getvalue()


def make_distinct_keys_jsonl(count):
    return "".join(json.dumps({f"k{number}": 1}) + "\n" for number in range(count))


OVERSIZED_FILES = {
    "rows.csv.gz": (lambda: make_repeated_gzip(b"x,y\n", b"1,a\n", 4 * 10**9), "Rows"),
    "rows.jsonl.gz": (lambda: make_repeated_gzip(b"", b'{"x":1}\n', 8 * 10**9), "Rows"),
    "line.csv.gz": (lambda: make_repeated_gzip(b"x,y\n1,", b"a", 4 * 10**9), "A line"),
    "line.jsonl.gz": (lambda: make_repeated_gzip(b'{"x":"', b"a", 4 * 10**9), "A line"),
    "cells.csv.gz": (lambda: make_repeated_gzip(b"x,y\n", b"1," + b"a" * 997 + b"\n", 4 * 10**9), "Expanded size"),
    "columns.csv.gz": (lambda: make_repeated_gzip(b"", b"ab,", 3 * 10**7), "Columns"),
    "parts.xlsx": (lambda: make_oversized_zip("xl/sharedStrings.xml"), "Expanded size"),
    "corner.xlsx": (lambda: [{"A": "x"}, *[[]] * 5_500, {"XFD": 1}], "Expanded size"),
    "copies.ods": (lambda: make_ods(1_000_000, 90), "Expanded size"),
    "rows.parquet": (make_long_parquet, "Rows"),
    "keys.jsonl": (lambda: make_distinct_keys_jsonl(25_000), "Columns"),
    "sparse.jsonl": (lambda: make_distinct_keys_jsonl(19_000), "Expanded size"),
}

MEMORY_LIMIT_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
from treegen import TreegenError
from treegen.data.io.reader import read_batches
from treegen.options import ReadOptions
try:
    next(read_batches(sys.argv[1], ReadOptions(), read_all=sys.argv[2] == "all"))
except TreegenError as error:
    print(error)
"""


def read_with_memory_limit(path, mode):
    if sys.platform != "linux":
        pytest.skip("only Linux counts all of a process's memory against RLIMIT_DATA")
    result = subprocess.run([sys.executable, "-c", MEMORY_LIMIT_SCRIPT, path, mode], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", OVERSIZED_FILES)
@pytest.mark.sampled
def test_oversized_file_is_rejected_within_memory_limit(name, write_file):
    make_content, limit = OVERSIZED_FILES[name]
    message = read_with_memory_limit(write_file(make_content(), name), "all")
    assert message.startswith(limit) and "over the limit" in message


def test_line_length_limit_applies_to_batches(write_file):
    assert "A line is over the limit" in read_with_memory_limit(
        write_file(OVERSIZED_FILES["line.csv.gz"][0]()), "batches"
    )


def test_batches_have_no_row_or_size_limit(write_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 1000)
    monkeypatch.setattr(limits, "MAX_EXPANDED_BYTES", 1000)
    path = write_file(gzip.compress(b"x,y\n" + b"1,a\n" * 1_000_000))
    sizes = [table.n_rows for table in read_batches(path, ReadOptions())]
    assert sum(sizes) == 1_000_000 > max(sizes)


def test_row_limit_is_exact_and_covers_all_files(write_file, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 4)
    write_file("x\n1\n2\n", "a.csv")
    write_file("x\n1\n2\n", "b.csv")
    assert load_table(tmp_path).n_rows == 4
    write_file({"x": [1]}, "c.parquet")
    with pytest.raises(LimitError, match="Rows"):
        load_table(tmp_path)


def test_date_order_is_resolved_by_later_batch(write_file):
    model = treegen.train(write_file("day,y\n2024-01-10,early\n2024-02-10,late\n"), "y", algorithm="cart", prune="none")
    model.save(path := write_file("", "model.json"))
    result = run_cli("predict", path, "-", input="day\n" + "01/02/2024\n" * 150_000 + "25/02/2024\n")
    assert result.stdout.count(",late\n") == 150_001, result.stderr


# Early exit


def test_early_exit_removes_stdin_copy(tmp_path):
    code = """
import os, sys
from treegen.data.io.reader import read_batches
from treegen.options import ReadOptions
batches = read_batches("-", ReadOptions())
next(batches)
sys.exit(7 if os.listdir(os.environ["TMPDIR"]) else 0)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], input=b"x,y\n" + b"1,a\n" * 2_000_000, env=environment)
    assert (result.returncode, list(tmp_path.iterdir())) == (7, [])
