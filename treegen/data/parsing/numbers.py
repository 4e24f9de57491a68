"""Parsing of formatted numbers: decimal commas, thousands separators, currency signs and percentages."""

import re
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen.data.arrow_arrays import match_regex, to_numpy
from treegen.jit.threads import map_parallel
from treegen.model.structure import Array
from treegen.model.values import NUMBER_PATTERN

DecimalMark = Literal["point", "comma"]

_GROUP_SEPARATORS = " \u00a0\u202f\u2009'’"
FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # As East Asian keyboards type ASCII.
MAX_LOW_CARDINALITY = 10  # Up to this many distinct values, numbers with a suffix are categories: 36 months, or 4K.
MIN_PARALLEL_ROWS = 5_000  # A shorter column is cast on one thread.
_MIN_CHUNK_ROWS = 2_000  # A wide file has shorter chunks, which are faster to concatenate than to cast separately.
_SUFFIX_EXPONENTS = {"k": 3, "K": 3, "万": 4, "M": 6, "mn": 6, "亿": 8, "B": 9, "bn": 9}  # Powers of ten.
_CURRENCY = r"[$€£¥￥₹]|\b(?:USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|INR)\b"


def _build_number_pattern(mark: str, separator: str) -> str:
    thousands = f"[1-9][0-9]{{0,2}}([{separator}{_GROUP_SEPARATORS}][0-9]{{3}})+"
    lakhs = f"[1-9][0-9]?([{separator}][0-9]{{2}})+[{separator}][0-9]{{3}}"
    return f"^[+-]?(({thousands}|{lakhs}|[0-9]+)([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][+-]?[0-9]+|%)?$"


_NUMBER_PATTERNS: dict[DecimalMark, str] = {
    "point": _build_number_pattern(".", ","),
    "comma": _build_number_pattern(",", "."),
}


def is_plain_number(text: Any) -> Array:
    """Return a bool mask of the values that are numbers in the syntax that every backend parses."""
    return match_regex(text, f"^{NUMBER_PATTERN}$", ignore_case=True)


def has_leading_zeros(text: Any) -> Array:
    """Return a bool mask of the integers with leading zeros, which parsing would lose."""
    return match_regex(text, '^(="|\')?0[0-9]+"?$')


def detect_unit(text: Any) -> str | None:
    """Return the single currency in `text`, or the single unit after many distinct numbers, as in 39.1 mm.

    Two currencies are not on one scale, and a few numbers with a unit, such as 36 months, are categories.
    """
    if len(signs := pc.unique(_extract_first_group(text, f"(?P<unit>{_CURRENCY})"))) == 1:
        return signs[0].as_py()
    # The pattern for units is slow to compile, so a simpler one goes first.
    if len(text) <= MAX_LOW_CARDINALITY or not match_regex(text, "^[-+]?[0-9].*[^0-9]$").any():
        return None
    units = _extract_first_group(text, r"^[-+]?[0-9][0-9.,]* ?(?P<unit>[\pL°][\pL°/²³]*)$")
    if len(units) <= MAX_LOW_CARDINALITY or len(pc.unique(units)) > 1 or units[0].as_py() in _SUFFIX_EXPONENTS:
        return None
    return units[0].as_py()


def _extract_first_group(text: Any, pattern: str) -> Any:
    return pc.struct_field(pc.extract_regex(text, pattern), 0).drop_null()


def is_currency(unit: str | None) -> bool:
    return bool(re.fullmatch(_CURRENCY, unit or ""))


def strip_units(text: Any, unit: str | None, *, expand_suffixes: bool = False) -> Any:
    """Remove `unit`, and write every negative notation as a leading hyphen. With `expand_suffixes`, 39k is 39e3."""
    if match_regex(text, "[０-９]").any():
        text = pa.array([value.translate(FULL_WIDTH_TO_ASCII) for value in text.to_pylist()], text.type)
    rewrites = []
    spaces = f"[{_GROUP_SEPARATORS}]*"
    symbol = re.escape(unit or "")
    if match_regex(text, f"^(=\"|'|[-−–+][{_GROUP_SEPARATORS}$€£¥￥₹A-Z])").any():
        # Exports protect a cell from a spreadsheet as ="12" or '-12, and statements put a space after the sign.
        rewrites += [('^="(.*)"$', r"\1"), ("^'", ""), (f"^([-−–+]){spaces}", r"\1"), (r"^\+", "")]
    if is_currency(unit):  # Accounts write zero as a dash, and a minus before the currency.
        rewrites += [(f"^{symbol}{spaces}-$", "0"), (f"^([-−–(]?){symbol}{spaces}", r"\1")]
    if unit:
        rewrites.append((f"{spaces}{symbol}([)]?)$", r"\1"))
    rewrites += [("^[−–]", "-"), (r"^\((.*)\)$", r"-\1"), ("^([^-]*[0-9])-$", r"-\1"), (f"{spaces}%$", "%")]
    if expand_suffixes and match_regex(text, f"[0-9] ?({'|'.join(_SUFFIX_EXPONENTS)})$").any():
        rewrites += [(f"([0-9]) ?{suffix}$", rf"\1e{power}") for suffix, power in _SUFFIX_EXPONENTS.items()]
    for pattern, replacement in rewrites:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def match_decimal_marks(text: Any) -> dict[DecimalMark, Array]:
    """Return, for each decimal mark, a bool mask of the values that are numbers under it. `1,234` matches both."""
    return {mark: match_regex(text, pattern) for mark, pattern in _NUMBER_PATTERNS.items()}


def to_plain_numbers(text: Any, mark: DecimalMark) -> Any:
    """Rewrite numbers that use the decimal `mark` in plain syntax, without separators or percent signs."""
    text = pc.replace_substring_regex(text, f"[{',' if mark == 'point' else '.'}{_GROUP_SEPARATORS}]", "")
    return pc.replace_substring(pc.replace_substring(text, ",", "."), "%", "e-2")


def parse_floats(text: Any) -> Array | None:
    """Parse plain numbers as float64 (n_rows,), with NaN for null. Return None if `text` holds anything else."""
    values = np.empty(len(text))
    is_long = len(text) >= MIN_PARALLEL_ROWS

    def parse_chunk(task: tuple[Any, int]) -> None:
        chunk, start = task
        values[start : start + len(chunk)] = to_numpy(pc.cast(chunk, pa.float64()))

    try:
        pc.cast(text.slice(0, 50), pa.float64())  # Fail early: a failing cast still scans its whole input, slowly.
        chunks = getattr(text, "chunks", [text])
        if len(chunks) > 1 and len(text) < _MIN_CHUNK_ROWS * len(chunks):
            chunks = [pa.concat_arrays(chunks)]
        map_parallel(parse_chunk, zip(chunks, accumulate(map(len, chunks), initial=0), strict=False), parallel=is_long)
    except pa.ArrowInvalid:
        return None
    return values
