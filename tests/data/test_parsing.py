"""Parsing and type inference for files in real-world formats."""

import bz2
import gzip
import lzma
import re
import zipfile

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest

import treegen
from tests.support import EXAMPLES, PENGUINS, load_generated_python, read_csv
from treegen import TreegenError, limits
from treegen.errors import DataError

UNPRUNED = {"algorithm": "cart", "prune": "none"}
CLEAN_CSV = PENGUINS.read_text()


@pytest.fixture
def write_file(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def to_decimal_comma(text):
    return text.replace(",", ";").replace(".", ",")


def map_lines(transform):
    return "".join(transform(line) + "\n" for line in CLEAN_CSV.splitlines())


def replace_missing(marker, columns="[0-9,]"):
    text = CLEAN_CSV.replace(",,,,,,", f",{marker},{marker},{marker},{marker},,")
    return re.sub(rf"(?<=,)(?=,{columns})", marker, text).replace(f"{marker},200", ",200")


EQUIVALENT_FILES = {
    "semicolons and decimal commas": to_decimal_comma(CLEAN_CSV),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d)", r'"\1,\2"', CLEAN_CSV),
    "thousands": re.sub(r",([2-6])(\d{3}),(?=[mf,])", r',"\1,\2",', CLEAN_CSV),
    "thousands with spaces": re.sub(r";([2-6])(\d{3});(?=[mf;])", ";\\1\u202f\\2;", to_decimal_comma(CLEAN_CSV)),
    "currency": re.sub(r",([2-6]\d{3}),(?=[mf,])", r",$\1,", CLEAN_CSV),
    "full-width characters": CLEAN_CSV.replace("39.1", "３９．１").replace("Dream", "Ｄｒｅａｍ", 1),
    "a full stop": CLEAN_CSV.replace("Torgersen", "Torgersen.", 1),
    "currency codes": re.sub(r",([2-6]\d{3}),(?=[mf,])", r",USD \1,", CLEAN_CSV),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": CLEAN_CSV.encode("utf-16"),
    "utf-16 without a mark": CLEAN_CSV.encode("utf-16-le"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.rstrip(),
    "title": "Penguins, Palmer Station\n\n" + CLEAN_CSV,
    "padded title": "Penguins,,,,,,,\n,,,,,,,\n" + CLEAN_CSV,
    "title and semicolons": "Penguins, 2007 to 2009\n" + to_decimal_comma(CLEAN_CSV),
    "separator hint": "sep=;\n" + to_decimal_comma(CLEAN_CSV),
    "blank lines": CLEAN_CSV.replace("\nDream", "\n\n  \nDream", 3) + "\n\n",
    "unnamed empty columns": map_lines(lambda line: f",{line},,"),
    "delimiters after the rows only": map_lines(lambda line: line + "," * (not line.startswith("island"))),
    "spaces": map_lines(lambda line: " " + line.replace(",", " , ") + " "),
    "header repeated": CLEAN_CSV.replace("\nDream", "\n" + CLEAN_CSV.split("\n")[0] + "\nDream", 1),
    "row labels": pd.read_csv(PENGUINS).to_csv(),
    "NA": replace_missing("NA"),
    "null": replace_missing("null"),
    "question marks": re.sub("(?<=,)(?=,)", "?", CLEAN_CSV),
    "stray case": CLEAN_CSV.replace("Dream", "DREAM ", 5).replace("Adelie", "adelie", 2),
    "rows without a target": CLEAN_CSV + "Dream,1,1,1,oops,male,2007,\n",
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "bzip2": bz2.compress(CLEAN_CSV.encode()),
    "xz": lzma.compress(CLEAN_CSV.encode()),
    "zstd": pa.compress(CLEAN_CSV.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_file_trains_same_model(name, write_file, penguins):
    path = write_file(EQUIVALENT_FILES[name])
    assert str(treegen.train(path, "Species", **UNPRUNED)) == str(penguins)
    if name != "rows without a target":
        assert penguins.predict(path).tolist() == penguins.predict(PENGUINS).tolist()


def test_ambiguous_point_requires_decimal_option_despite_other_columns(write_file, penguins):
    path = write_file(re.sub(r";([2-6])(\d{3});(?=[mf;])", r";\1.\2;", to_decimal_comma(CLEAN_CSV)))
    with pytest.raises(DataError, match=r"'body_mass_g'.*Pass --decimal"):
        treegen.train(path, "species")
    assert str(treegen.train(path, "species", decimal="comma", **UNPRUNED)) == str(penguins)


def test_file_and_memory_formats_train_same_model(tmp_path, penguins):
    frame = read_csv(PENGUINS)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "t.json", orient="records")
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("penguins.csv", CLEAN_CSV)
    arff_types = [
        f"{{{','.join(column.dropna().unique())}}}" if column.dtype == "str" or column.dtype == object else "numeric"
        for _, column in frame.items()
    ]
    attributes = "".join(f"@attribute {name} {kind}\n" for name, kind in zip(frame, arff_types, strict=True))
    (tmp_path / "t.arff").write_text(
        f"% Birds\n@relation p\n{attributes}@data\n{frame.to_csv(index=False, header=False, na_rep='?')}"
    )
    in_memory = [
        frame,
        frame.convert_dtypes(),
        frame.astype(object),
        polars.read_csv(PENGUINS),
        pa.table(frame),
        frame.to_dict("records"),
    ]
    in_memory.append(frame.astype({"island": "category", "species": "category"}))
    for data in [*tmp_path.iterdir(), *in_memory]:
        assert str(treegen.train(data, "species", **UNPRUNED)) == str(penguins), data
        assert penguins.predict(data).tolist() == frame["species"].tolist()


def test_array_input_accepts_separate_target():
    x = np.array([[1.0, 5], [2, 5], [3, 6]])
    model = treegen.train(x, ["a", "a", "b"], weight=[1, 2, 3], **UNPRUNED)
    assert (model.inputs, model.predict(x).tolist()) == (["x0"], ["a", "a", "b"])


def test_sheet_option_selects_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"about": ["birds"]}).to_excel(workbook, sheet_name="Notes", index=False)
        read_csv(PENGUINS).to_excel(workbook, sheet_name="Data", index=False)
    assert treegen.train(tmp_path / "t.xlsx", "species", sheet="data").ensemble.metadata.rows == 344
    with pytest.raises(TreegenError, match="Did you mean 'Data'"):
        treegen.train(tmp_path / "t.xlsx", "species", sheet="Dat")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["España", "Perú"]),
        ("cp1252", ["Müller", "café €"]),
        ("gbk", ["北京", "上海"]),
        ("utf-16", ["España", "北京"]),
        ("utf-8", ["é", "ñ"]),
    ],
)
@pytest.mark.parametrize("n_ascii_rows", [0, 300_000])
def test_encoding_detection_preserves_categories(encoding, words, n_ascii_rows, write_file):
    text = (
        "place,y\n"
        + "x,a\n" * n_ascii_rows
        + "".join(f"{word},{label}\n" for word, label in zip(words, "ab", strict=True)) * 2
    )
    assert set(words) <= set(
        treegen.train(write_file(text.encode(encoding)), "y", **UNPRUNED).ensemble.schema.features[0].categories
    )


def test_column_names_decode_with_detected_or_explicit_encoding(write_file):
    loan = (EXAMPLES / "loan.csv").read_text("utf-8")
    assert treegen.train(write_file(loan.encode("gbk")), "是否放贷").inputs == ["有工作", "有房子"]
    assert treegen.train(write_file("город,y\nа,1\nб,0\n".encode("cp1251")), "y", encoding="cp1251").features == {
        "город": "category"
    }


def train_on_column(write_file, values, delimiter=",", **options):
    rows = "".join(f"{value}{delimiter}{'ab'[number % 2]}\n" for number, value in enumerate(values))
    return treegen.train(write_file(f"x{delimiter}y\n{rows}"), "y", **UNPRUNED | options)


@pytest.mark.parametrize(
    "values",
    [
        ["None", "Attached"],
        ["NA", "ZA"],
        ["00123", "123"],
        ["2", "3", "4", "5more"],
        ["1", "2", "3", "4+"],
        ["$5", "€5"],
        ["12345678901234567891", "12345678901234567892"],
    ],
    ids=str,
)
def test_words_and_codes_stay_categories(values, write_file):
    assert train_on_column(write_file, values * 3).ensemble.schema.features[0].categories == tuple(sorted(values))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace("40.3", "forty", 1), "'bill_length_mm', line 4: 'forty' is not a number"),
        (
            "Title\n\n" + CLEAN_CSV.replace("2007", "soon", 1).replace("Torgersen", '"Tor\ngersen"', 1),
            "'year', line 4: 'soon'",
        ),
        (CLEAN_CSV.replace("40.3", '"40,3"', 1), "line 4: '40,3' is not a number with a decimal point"),
        (to_decimal_comma(CLEAN_CSV).replace("40,3", "40.3", 1), "line 4: '40.3' is not a number with a decimal comma"),
        (CLEAN_CSV.replace("40.3,", "", 1), "Line 4 has 7 cells, but the header has 8"),
        (CLEAN_CSV.replace("40.3,", "40,3,", 1), "Line 4 has 9 cells"),
        (CLEAN_CSV.replace(",Adelie", ',"Adelie', 1), "Line 2: a quoted cell"),
        (CLEAN_CSV.replace("year", "sex"), "'sex' appears more than once"),
        ("day,species\n01/02/2024,a\n03/04/2024,b\n", "line 2: '01/02/2024' may have the day or the month first"),
        (
            "day,species\n" + "".join(f"2024-02-{day:02},a\n" for day in range(1, 31)),
            "line 31: '2024-02-30' is not an ISO date",
        ),
        ("x;species\n1.234;a\n2.500;b\n", "may hold decimals or thousands"),
        (
            CLEAN_CSV.replace("\nTorgersen,40.3", '\n"Torgersen,40.3').replace("\nDream", '\n"Dream', 1),
            "Line 4: a quoted cell",
        ),
        ("x,species\n5%,a\n6%,b\n7,a\n", "line 4: '7' has no percent sign"),
        ("x,species\n1.000 €,a\n2.500 €,b\n", "may hold decimals or thousands"),
        ("born,species\n3/25/52,a\n3/25/99,b\n", "may be in 2052 or a century earlier"),
        ("x,species\n13/01/2024,a\n14/01/2024,a\n01/15/2024,b\n", "line 4.*cannot have the day first"),
        (b"SQLite format 3\0" + bytes(99), "--db sqlite:///"),
        ("", "empty"),
        ("x,species\n", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "not a table|not text"),
        (gzip.compress(CLEAN_CSV.encode())[:-20], "Cannot read"),
    ],
    ids=range(21),
)
def test_invalid_or_ambiguous_file_error_names_cause(content, message, write_file):
    with pytest.raises(TreegenError, match=message):
        treegen.train(write_file(content), "species")


def test_options_resolve_ambiguous_values(write_file):
    assert "x ≤ 2000" in str(train_on_column(write_file, ["1.234", "2.500"], ";", decimal="comma"))
    assert "x ≤ 2 " in str(train_on_column(write_file, ["1.234", "2.500"], ";", decimal="point"))
    model = train_on_column(write_file, ["01/02/2024", "01/04/2024"], date_order="dmy")
    assert "x < 2024-03-01" in str(model)
    assert model.predict(write_file("x\n02/03/2024\n", "new.csv")) == ["b"]  # As in training.


@pytest.mark.parametrize(
    "values",
    [
        ["2024-01-13", "2024-03-20"],
        ["13/01/2024", "20/03/2024"],
        ["1/13/24", "3/20/24"],
        ["13.01.2024", "20.03.2024"],
        ["13-Jan-24", "20 March 2024"],
        ['"Jan 13, 2024"', "2024/3/20"],
        ["2024年1月13日", "2024-03-20T00:00:00Z"],
    ],
    ids=str,
)
def test_date_formats_give_same_split(values, write_file):
    assert train_on_column(write_file, values).to_dict() == {"x": {"< 2024-02-01": "a", ">= 2024-02-01": "b"}}


def test_unit_is_stripped_and_must_match_training(write_file):
    model = train_on_column(write_file, [f"{number}.5 mm" for number in range(12)])
    assert (model.features, model.predict(write_file("x\n1.5 mm\n", "new.csv"))) == ({"x": "number"}, ["b"])
    with pytest.raises(DataError, match=r"'1\.5 cm' is not a number"):
        model.predict(write_file("x\n1.5 cm\n", "new.csv"))


def test_normalization_matches_curly_quotes_and_column_names(write_file, penguins):
    assert train_on_column(write_file, ["O'Neil", "Li", "O’Neil", "Li", "O'Neil"]).ensemble.schema.features[
        0
    ].categories == (
        "Li",
        "O'Neil",
    )
    assert (
        penguins.predict(write_file(CLEAN_CSV.replace("bill_length_mm", "Bill Length Mm")))
        == penguins.predict(PENGUINS)
    ).all()


def test_accounting_amounts_and_percentages_parse_as_numbers(write_file):
    model = train_on_column(write_file, ["$ (10.00)", "$ -", "$ 21.00"])
    assert "x ≤ -5" in str(model)
    with pytest.raises(DataError, match="'€5' is not a number"):
        model.predict(write_file("x\n€5\n", "new.csv"))
    assert "x ≤ 0.2" in str(train_on_column(write_file, ["10%", "30 %"]))


def test_missing_option_accepts_text_and_rejects_number(write_file):
    model = train_on_column(write_file, ["1", "#DIV/0!", "2", "#DIV/0!"], missing="#DIV/0!")
    assert load_generated_python(model)["predict"]({"x": "#DIV/0!"}) == "b"
    with pytest.raises(TreegenError, match="takes a word"):
        train_on_column(write_file, ["1", "-999"], missing="-999")


def test_ambiguous_decimal_mark_follows_training(write_file):
    model = train_on_column(write_file, ["1.000,5", "4.000,5"], ";")
    assert (
        model.predict(write_file("x\n3.500\n", "new.csv"))
        == model.predict(write_file("x;k\n3.500;1\n", "new.csv"))
        == ["b"]
    )


def test_forced_categories_stay_distinct(write_file):
    assert train_on_column(write_file, ["1.1", "1.10"], kind={"x": "category"}).n_leaves == 2
    frame = pd.DataFrame({"x": pd.Categorical(pd.to_datetime(["2020-01-01", "2021-01-01"] * 3)), "y": list("ab") * 3})
    assert treegen.train(frame, "y", **UNPRUNED).predict(frame).tolist() == frame["y"].tolist()
    months = np.array(["2020-01", "2021-01"], "datetime64[M]")
    assert treegen.train({"x": months, "y": ["a", "b"]}, "y").features == {"x": "date"}


def test_header_allows_unnamed_columns(write_file):
    assert treegen.train(write_file("x,,,y\n1,5,6,a\n2,5,6,b\n"), "y").n_leaves == 2


def test_verify_reports_normalized_rows(write_file, caplog):
    (check,) = train_on_column(write_file, ["$1", "$2"]).verify(data=write_file("x\n$1\n2\n", "new.csv"), to="python")
    assert (check.status, check.rows, check.details[0][:20]) == ("verified", 2, "Tidied first: 1 row.")
    assert "Generated code does not take 'x'" in caplog.text


def test_long_numeric_column_allows_missing_markers(write_file, tmp_path):
    model = train_on_column(
        write_file, ["N/A" if number % 1000 == 999 else f"{number}.5" for number in range(12_000)], max_depth=1
    )
    assert (model.features, model.ensemble.schema.markers) == ({"x": "number"}, ("N/A",))
    assert treegen.train(pd.read_csv(tmp_path / "table.csv", na_filter=False), "y", max_depth=1).features == {
        "x": "number"
    }


def test_timestamps_and_booleans_are_inferred(write_file):
    assert "x < 2024-01-13 12:00:00" in str(train_on_column(write_file, ["1/13/2024 9:15 AM", "1/13/2024 2:45 PM"]))
    assert train_on_column(write_file, ["TRUE", "false", "True", "NA"]).features == {"x": "boolean"}


def test_generated_code_accepts_training_aliases_and_markers(write_file):
    content = "c,n,y\nRed,1,a\nred ,1,a\nRed,1,a\nblue,1,b\n?,1,c\nblue,NA,d\nblue,2,b\n"
    model = treegen.train(write_file(content), "y", **UNPRUNED)
    assert model.ensemble.schema.features[0].categories == ("Red", "blue")
    rows = [dict(zip("cny", line.split(","), strict=True)) for line in content.splitlines()[1:]]
    assert list(map(load_generated_python(model)["predict"], rows)) == [row["y"] for row in rows]
    assert model.verify(data=write_file(content)).ok
    assert len(treegen.train(write_file(content), "y", keep_spellings=True).ensemble.schema.features[0].categories) == 3


def test_unseen_alias_is_normalized_in_file_and_fails_verify(write_file):
    model = train_on_column(write_file, ["red", "blue", "red"])
    path = write_file("x\nBLUE\n", "new.csv")
    assert (model.predict(path)[0], model.predict({"x": "BLUE"})) == ("b", "a")
    checks = model.verify(data=path)
    assert checks.failed
    assert "'BLUE'" in checks[0].details[0]


def test_predict_uses_schema_types(write_file):
    model = train_on_column(write_file, ["007", "7", "007"])
    assert model.predict(write_file("x\n7\n007\n", "new.csv")).tolist() == ["b", "a"]


def test_screening_drops_id_constant_and_free_text_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"customer_id": range(60), "rank": range(60), "paid": range(60), "same": 1, "y": rng.integers(0, 2, 60)}
    )
    frame["comment"] = [f"it was a fine day number {n % 40}" for n in range(60)]
    model = treegen.train(frame, "y")
    assert list(model.features) == ["rank", "paid"]
    assert [re.search("'(.*)': (.*?)\\.", note).groups() for note in model.notes[:3]] == [
        ("customer_id", "it looks like a row ID"),
        ("same", "it has one value"),
        ("comment", "it looks like free text"),
    ]
    assert treegen.train(frame, "y", kind={"customer_id": "category"}, ignore="rank").features == {
        "customer_id": "numeric-category",
        "paid": "number",
    }
    assert list(treegen.train(frame, "y", features=["comment"]).features) == ["comment"]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ({"x": range(1001), "y": [f"c{n}" for n in range(1001)]}, {}),
        (
            {"x": np.arange(limits.MAX_CATEGORIES + 1), "y": np.arange(limits.MAX_CATEGORIES + 1) % 2},
            {"kind": {"x": "category"}},
        ),
        ({"y": [1]} | {n: [1] for n in range(limits.MAX_COLUMNS)}, {}),
    ],
    ids=["classes", "categories", "columns"],
)
def test_class_category_and_column_limits_are_enforced(table, options):
    with pytest.raises(TreegenError, match="over the limit"):
        treegen.train(table, "y", **options)
