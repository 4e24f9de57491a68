"""Escaping of user text for literals, comments and identifiers, so that it is never interpreted as code."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal

from treegen.errors import UnsupportedModelError
from treegen.model.formatting import escape_unprintable

# The first character of each sequence that dbt, Spark, sqlcmd, a browser or a C compiler interprets.
_UNSAFE_SEQUENCE_PATTERN = re.compile(r"\{(?=[{%#])|\$(?=[{(])|<(?=[/!])|\?(?=\?)")
_PLAIN_COMMENT_PATTERN = re.compile(r"[A-Za-z0-9 ,.:]*")
_SHORT_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", "\\": r"\\"}


def escape_text(text: str, special: str, escape: Callable[[str], str], *, ascii_only: bool = False) -> str:
    """Apply `escape` to each character of `text` that is unprintable, in `special`, or starts an unsafe sequence."""
    unsafe = {match.start() for match in _UNSAFE_SEQUENCE_PATTERN.finditer(text)}
    if not unsafe and text.isprintable() and not any(c in text for c in special) and (text.isascii() or not ascii_only):
        return text
    return "".join(
        escape(c) if i in unsafe or c in special or not c.isprintable() or (ascii_only and not c.isascii()) else c
        for i, c in enumerate(text)
    )


def escape_utf16(character: str) -> str:
    if character in "\"'":
        return "\\" + character
    units = character.encode("utf-16-be", "surrogatepass").hex()
    return _SHORT_ESCAPES.get(character) or "".join(f"\\u{units[i : i + 4]}" for i in range(0, len(units), 4))


def escape_code_point(character: str) -> str:
    return escape_utf16(character) if ord(character) < 0x10000 else f"\\U{ord(character):08x}"


def _escape_octal(character: str) -> str:
    if character == "\0":
        raise UnsupportedModelError("A C string cannot hold the NUL character, which is in a category or a class.")
    return _SHORT_ESCAPES.get(character) or (
        '\\"' if character == '"' else "".join(f"\\{byte:03o}" for byte in character.encode())
    )


def _escape_entity(character: str) -> str:
    return f"#{ord(character)};"


STRING_STYLES: dict[str, Callable[[str], str]] = {
    "json": lambda text: '"' + escape_text(text, '"\\', escape_utf16) + '"',
    "script": lambda text: '"' + escape_text(text, '"\\<', escape_utf16) + '"',  # For JavaScript inside HTML.
    "java": lambda text: '"' + escape_text(text, '"\\', escape_utf16, ascii_only=True) + '"',
    "python": lambda text: '"' + escape_text(text, '"\\', escape_code_point) + '"',
    "c": lambda text: '"' + escape_text(text, '"\\', _escape_octal) + '"',
    "single-quoted": lambda text: "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'",
    "dot": lambda text: json.dumps(
        "\n".join(map(escape_unprintable, text.replace("&", "&amp;").split("\n"))), ensure_ascii=False
    ),
    "mermaid": lambda text: (
        '"' + "<br>".join(escape_text(line, '"#<>&`%$\\', _escape_entity) for line in text.split("\n")) + '"'
    ),
}


def build_string_quoter(style: str, escape: str | None) -> Callable[[str], str]:
    """Return the quoter for `style`, unless `escape` gives the format of an escape sequence from a {code} point."""
    if escape is None:
        return STRING_STYLES[style]

    def escape_character(character: str) -> str:
        return '\\"' if character == '"' else _SHORT_ESCAPES.get(character) or escape.format(code=ord(character))

    return lambda text: '"' + escape_text(text, '"\\', escape_character) + '"'


def escape_comment(text: str, style: str = "") -> str:
    """Escape `text` for the middle of a line or block comment in any backend."""
    if _PLAIN_COMMENT_PATTERN.fullmatch(text):
        return text
    text = re.sub(r"\*(?=/)|/(?=\*)", r"\g<0> ", escape_unprintable(text.replace("\\", "\\\\")))
    text = _UNSAFE_SEQUENCE_PATTERN.sub(r"\g<0> ", text)
    return escape_text(text, "<" if style == "script" else "", escape_utf16, ascii_only=style == "java")


def reserve_unique_name(name: str, used_names: set[str], separator: str = "_") -> str:
    """Return the first of `name`, `name_1`, ... that is not in `used_names`, and add it there, casefolded."""
    candidate = name
    number = 0
    while candidate.casefold() in used_names:
        number += 1
        candidate = f"{name}{separator}{number}"
    used_names.add(candidate.casefold())
    return candidate


IdentifierCase = Literal["snake", "camel", "pascal"]


def to_pascal_case(name: str) -> str:
    """Convert bill_length or billLength to BillLength."""
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))


def make_identifiers(
    names: Iterable[str], reserved: Iterable[str], case: IdentifierCase = "snake", prefix: str = "column"
) -> list[str]:
    """Return distinct ASCII identifiers that resemble `names`. `prefix` precedes any without a leading letter."""
    used_names = {word.casefold() for word in reserved}
    identifiers = []
    for number, name in enumerate(names, 1):
        ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        if case != "snake":  # MonthlyCharges keeps its two words.
            ascii_name = re.sub("(?<=[a-z])(?=[A-Z])", "_", ascii_name)
        stem = re.sub("[^a-z0-9]+", "_", ascii_name.lower()).strip("_")
        if not stem[:1].isalpha():
            stem = f"{prefix}_{stem or number}"
        if case == "snake":
            identifiers.append(reserve_unique_name(stem, used_names))
        elif case == "camel":
            identifiers.append(reserve_unique_name(stem[0] + to_pascal_case(stem)[1:], used_names, separator=""))
        else:
            identifiers.append(reserve_unique_name(to_pascal_case(stem), used_names, separator=""))
    return identifiers


def escape_table_name(name: str) -> str:
    """Escape an unqualified table `name`, such as a file's, for `identifiers.quote_table`."""
    return '"' + name.replace('"', '""') + '"' if re.search(r'[."`[]', name) else name
