import csv
import io
import random

import pyarrow as pa
import pytest

from tests.support import slow
from treegen.data.io.csv import parse_block

FRAGMENTS = ["a", "12.5", "é", "北", " ", "x" * 15, "y" * 63, "z" * 64, "\0", '"', '""', ",", ";", "\t"]
LINE_ENDS = ["\n", "\r", "\r\n"]


def split_rows(text, delimiter, width):
    table = parse_block(text, delimiter, pa.schema([(str(index), pa.string()) for index in range(width)]))
    return None if table is None else [list(row.values()) for row in table.to_pylist()]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_parse_block_round_trips_single_line_rows(line_end, quoting):
    rng = random.Random(0)
    for _ in range(300):
        width = rng.randint(1, 5)
        delimiter = rng.choice(",;\t ")
        rows = [
            ["".join(rng.choices(FRAGMENTS, k=rng.randint(0, 3))) or None for _ in range(width)]
            for _ in range(rng.randint(1, 12))
        ]
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=delimiter, lineterminator=line_end, quoting=quoting).writerows(rows)
        text = buffer.getvalue()
        assert split_rows(text, delimiter, width) == rows, text
        assert split_rows(text.removesuffix(line_end), delimiter, width) == rows, text
        assert split_rows(text, delimiter, width + 1) is None


@slow
def test_parse_block_matches_csv_module_or_returns_none():
    rng = random.Random(1)
    n_parsed = 0
    for _ in range(20_000):
        text = "".join(rng.choices(FRAGMENTS + LINE_ENDS, k=rng.randint(1, 9)))
        width = rng.randint(1, 3)
        if (rows := split_rows(text, ",", width)) is not None:
            lines = io.StringIO(text, newline="").readlines()
            assert rows == [[cell or None for cell in row or [""]] for row in csv.reader(lines)], repr(text)
            assert len(rows) == len(lines), repr(text)
            n_parsed += 1
    assert n_parsed > 2_000


@pytest.mark.parametrize("text", ['a,"b\n', 'a,"b', 'a,"b""', 'a,"b\nc"\n', "a,b\n\nc,d\n"])
def test_parse_block_returns_none_for_open_quote_or_blank_line(text):
    assert split_rows(text, ",", 2) is None
