"""Formatting of strings, identifiers and doubles so that each SQL engine parses them exactly."""

import sys
from collections.abc import Callable

from treegen.codegen.escaping import escape_code_point, escape_text, escape_utf16
from treegen.model.values import format_number


def build_doubling_quoter(opening: str, closing: str = "") -> Callable[[str], str]:
    closing = closing or opening
    return lambda name: opening + name.replace(closing, closing * 2) + closing


def build_backslash_quoter(quote: str, escape: Callable[[str], str]) -> Callable[[str], str]:
    return lambda text: quote + escape_text(text, quote + "\\", lambda c: "\\" + c if c == quote else escape(c)) + quote


def escape_bytes(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in character.encode())


def build_concat_quoter(function: str) -> Callable[[str], str]:
    """Return a quoter for engines without escapes: it concatenates `function(code)` for each unsafe character."""

    def quote_string(text: str) -> str:
        body = escape_text(text, "'", lambda c: "''" if c == "'" else f"' || {function}({ord(c)}) || '")
        return f"'{body}'" if body == text.replace("'", "''") else f"('{body}')"

    return quote_string


def quote_postgres_string(text: str) -> str:
    """Quote `text`, as an E string if it needs escapes, which is independent of standard_conforming_strings."""
    is_plain = escape_text(text, "\\", escape_code_point) == text
    return build_doubling_quoter("'")(text) if is_plain else "E" + build_backslash_quoter("'", escape_code_point)(text)


def quote_mysql_string(text: str) -> str:
    """Quote `text`, in hex if it needs escapes, which is independent of NO_BACKSLASH_ESCAPES."""
    if escape_text(text, "\\", escape_code_point) != text:
        return f"_utf8mb4 X'{text.encode().hex()}'"
    quoted = build_doubling_quoter("'")(text)
    return quoted if text.isascii() else "_utf8mb4" + quoted


def quote_sqlserver_string(text: str) -> str:
    def escape_character(character: str) -> str:
        units = character.encode("utf-16-be")
        calls = "".join(f" + NCHAR({int.from_bytes(units[i : i + 2])})" for i in range(0, len(units), 2))
        return "''" if character == "'" else f"'{calls} + N'"

    return "N'" + escape_text(text, "'", escape_character) + "'"


quote_spark_string = build_backslash_quoter("'", escape_utf16)


def format_scientific(number: float) -> str:
    """Format `number` with an exponent, so that engines parse it as a double rather than a DECIMAL."""
    text = format_number(number)
    return text if "e" in text else text + "e0"


def format_normal_threshold(threshold: float) -> str:
    """Return `format_scientific` of the largest double at or below `threshold` that is not subnormal."""
    if 0 < abs(threshold) < sys.float_info.min:
        return format_scientific(0.0 if threshold > 0 else -sys.float_info.min)
    return format_scientific(threshold)


def build_call_formatter(function: str) -> Callable[[list[str]], str]:
    return lambda arguments: f"{function}({', '.join(arguments)})"


def build_aggregate_formatter(function: str) -> Callable[[list[str]], str]:
    """Return a formatter that applies the aggregate `function` to its arguments, as the rows of an inline table."""

    def format_aggregate(arguments: list[str]) -> str:
        rows = ", ".join(f"({argument})" for argument in arguments)
        return f"(SELECT {function}(operand) FROM (VALUES {rows}) AS operands (operand))"

    return format_aggregate


def format_compact_double(number: float) -> str:
    """Format `number` as a more readable DECIMAL if it has at most 15 digits, which every engine converts exactly."""
    text = format_number(number)
    return text if sum(map(str.isdigit, text)) <= 15 else format_scientific(number)


def format_sqlite_double(number: float) -> str:
    """Format `number` with at most 5 decimals or with 17 digits: SQLite 3.40 misparses some others by one bit."""
    text = repr(number)
    if "e" not in text and len(text.partition(".")[2]) <= 5 and len(text) <= 15:
        return text
    if abs(number) < 1e-150:  # SQLite also loses bits in tiny numbers, so those are scaled by a power of two.
        return f"({number * 2.0**600:.16e} / {2.0**600:.16e})"
    return f"{number:.16e}"
