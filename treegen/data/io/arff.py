"""The reader for Weka's ARFF files, dense or sparse, which always loads a whole file."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow.compute as pc

from treegen import limits
from treegen.data.io.batch import InputBatch, build_typed_column, make_row_locator
from treegen.data.io.size_limiter import SizeLimiter
from treegen.data.io.source import InputFile
from treegen.data.io.text import detect_encoding, iter_lines, open_text
from treegen.errors import DataError, TreegenError, format_plural
from treegen.options import ReadOptions

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_COMMENT = re.compile(rf"({_QUOTED})|(?:^|\s)%.*")
_COMMA_TOKEN = re.compile(rf"(?:^|,)\s*((?:(?<![^\s,])(?:{_QUOTED})|[^,])*+)")
_SPACE_TOKEN = re.compile(rf"{_QUOTED}|[^\s,]+")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_BYTES_PER_CELL = 16  # A zero that a sparse row omits takes no space in the file, but does in memory.

# A date's format is that of Java's SimpleDateFormat. Each letter is looked up with its count, then alone.
_DEFAULT_DATE_FORMAT = "yyyy-MM-dd'T'HH:mm:ss"
_DATE_FIELDS = {
    "yy": "%y",
    "y": "%Y",
    "MMMM": "%B",
    "MMM": "%b",
    "M": "%m",
    "d": "%d",
    "D": "%j",
    "EEEE": "%A",
    "E": "%a",
    "H": "%H",
    "h": "%I",
    "a": "%p",
    "m": "%M",
    "s": "%S",
    "SSS": "%f",
    "Z": "%z",
    "X": "%z",
    "z": "%Z",
}


@dataclass(frozen=True)
class _ArffAttribute:
    name: str
    parse: Callable[[str], Any]  # Raises ValueError.
    expected: str  # What a value must be, for messages.
    sparse_default: Any = None  # The value of a cell that a sparse row leaves out.
    is_nominal: bool = False


def read_arff(source: InputFile, options: ReadOptions) -> InputBatch:
    with open_text(source, detect_encoding(source, options)) as text:
        stripped = (_strip_comment(line) for line in iter_lines(text))
        lines = ((line_number, line) for line_number, line in enumerate(stripped, 1) if line)
        attributes = _parse_header(lines)
        limiter = SizeLimiter(source.size)
        values: list[list[Any]] = [[] for _ in attributes]
        line_numbers = []
        for line_number, line in lines:
            limiter.add_size(expanded_bytes=len(attributes) * _BYTES_PER_CELL)
            parse_row = _parse_sparse_row if line.startswith("{") else _parse_dense_row
            for column, value in zip(values, parse_row(line, line_number, attributes), strict=True):
                column.append(value)
            line_numbers.append(line_number)
    columns = [
        pc.dictionary_encode(build_typed_column(column)) if attribute.is_nominal else build_typed_column(column)
        for attribute, column in zip(attributes, values, strict=True)
    ]
    return InputBatch([attribute.name for attribute in attributes], columns, make_row_locator("line", line_numbers))


def _strip_comment(line: str) -> str:
    if "%" in line:
        line = _COMMENT.sub(lambda match: match[1] or "", line)
    return line.strip()


def _parse_header(lines: Iterator[tuple[int, str]]) -> list[_ArffAttribute]:
    """Consume `lines` up to and including @data."""
    attributes: list[_ArffAttribute] = []
    for line_number, line in lines:
        if line.lower() == "@data" and attributes:
            return attributes
        if match := _ATTRIBUTE.fullmatch(line):
            attributes.append(_parse_attribute(_unquote_token(match[1]), match[2], line_number))
            limits.check_limit(len(attributes), limits.MAX_COLUMNS, "Columns", "Choose fewer before training.")
        elif not line.lower().startswith("@relation"):
            raise DataError(f"Line {line_number} of the ARFF file should declare an @attribute; got {line[:60]!r}.")
    raise DataError("The ARFF file has no @data.")


def _parse_attribute(name: str, declaration: str, line_number: int) -> _ArffAttribute:
    if declaration.startswith("{") and declaration.endswith("}"):
        body = declaration[1:-1]
        tokens = _COMMA_TOKEN.findall(body) if "," in body else _SPACE_TOKEN.findall(body)
        return _make_nominal_attribute(name, [_unquote_token(token.strip()) for token in tokens])
    type_name = re.split(r"\W", declaration, maxsplit=1)[0].lower()
    if type_name in ("numeric", "real", "integer"):  # A range may follow, which Weka ignores too.
        return _ArffAttribute(name, _parse_number, "a number", sparse_default=0)
    if type_name == "string":
        return _ArffAttribute(name, str, "text")
    if type_name == "date":
        java_format = _unquote_token(declaration[len(type_name) :].strip()) or _DEFAULT_DATE_FORMAT
        return _make_date_attribute(name, java_format, line_number)
    raise DataError(f"Line {line_number}: treegen does not read ARFF attributes of the type {declaration!r}.")


def _parse_number(text: str) -> float:
    return int(text) if text.isdecimal() and len(text) < 19 else float(text)  # A double would round a long code.


def _make_nominal_attribute(name: str, categories: list[str]) -> _ArffAttribute:
    declared = set(categories)

    def parse_nominal(text: str) -> str:
        if text not in declared:
            raise ValueError(text)
        return text

    sparse_default = categories[0] if categories else None
    return _ArffAttribute(name, parse_nominal, "one of the declared values", sparse_default, is_nominal=True)


def _make_date_attribute(name: str, java_format: str, line_number: int) -> _ArffAttribute:
    def translate_field(match: re.Match[str]) -> str:
        if match[0].startswith("'"):
            return match[0][1:-1] or "'"
        field = _DATE_FIELDS.get(match[0]) or _DATE_FIELDS.get(match[0][0])
        if field is None:
            raise DataError(f"Line {line_number}: treegen does not read {match[0]!r} in the format of a date.")
        return field

    pattern = re.sub(r"'[^']*'|([A-Za-z])\1*", translate_field, java_format.replace("%", "%%"))
    fields = set(re.findall("%(.)", pattern))
    if len(fields) < len(re.findall("%.", pattern)):
        raise DataError(f"Line {line_number}: the date format {java_format!r} has the same field twice.")

    def parse_date(text: str) -> Any:
        parsed = datetime.strptime(text, pattern)
        if "y" in fields and 2040 <= parsed.year <= 2068:
            raise DataError(
                f"Column {name!r}: {text!r} may be in {parsed.year} or a century earlier. Write years with four digits."
            )
        if not fields & set("HIMS"):
            return parsed.date()
        return parsed if fields & set("yYmbBdj") else parsed.time()

    return _ArffAttribute(name, parse_date, f"a date like {java_format}")


def _parse_dense_row(line: str, line_number: int, attributes: list[_ArffAttribute]) -> list[Any]:
    tokens = _COMMA_TOKEN.findall(line)
    if len(tokens) != len(attributes):
        tokens = _SPACE_TOKEN.findall(line)
    if len(tokens) != len(attributes):
        count = format_plural(len(tokens), "value")
        raise DataError(f"Line {line_number} has {count}, but there are {len(attributes)} attributes.")
    pairs = zip(tokens, attributes, strict=True)
    return [_parse_value(token.strip(), attribute, line_number) for token, attribute in pairs]


def _parse_sparse_row(line: str, line_number: int, attributes: list[_ArffAttribute]) -> list[Any]:
    tokens = _SPACE_TOKEN.findall(line[1:-1])
    indices = [int(token) for token in tokens[::2] if token.isdecimal() and len(token) < 10]
    if not line.endswith("}") or 2 * len(indices) != len(tokens) or max(indices, default=0) >= len(attributes):
        raise DataError(f"Line {line_number} is not a sparse row, which pairs attribute indices with values.")
    row = [attribute.sparse_default for attribute in attributes]
    for index, token in zip(indices, tokens[1::2], strict=True):
        row[index] = _parse_value(token, attributes[index], line_number)
    return row


def _parse_value(token: str, attribute: _ArffAttribute, line: int) -> Any:
    if token in ("?", ""):
        return None
    text = _unquote_token(token)
    try:
        return attribute.parse(text)
    except TreegenError:
        raise
    except ValueError:
        raise DataError(f"Column {attribute.name!r}, line {line}: {text!r} is not {attribute.expected}.") from None


def _unquote_token(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])
