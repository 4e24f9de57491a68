"""Decoding and tokenizing of policy text, and quoting of names and values so that they round-trip."""

import codecs
import math
import re
from decimal import Decimal
from functools import cache
from typing import Literal, NamedTuple

from treegen.model.schema import Label
from treegen.policy.ast import ClaimLocation, PolicyError, PolicyLiteral

# A name or a value that is one of these words is written in quotes.
_KEYWORDS = frozenset(
    re.findall(
        r"\w+",
        "if then otherwise else always and or is not missing one none of in between below under less above over more "
        "greater at on before after add subtract for means any true false null empty blank equal equals because",
    )
)
_UNICODE_SPACES = dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
_TYPOGRAPHY_TRANSLATION = str.maketrans(_UNICODE_SPACES | dict.fromkeys("“”„", '"') | dict.fromkeys("\u200b\ufeff", ""))
_TYPOGRAPHIC_CHARACTERS = frozenset("“”„\u2018\u2019\u00a0\u2013\u2014…")
_OPERATOR_ALIASES = {"≤": "<=", "=<": "<=", "≥": ">=", "=>": ">=", "==": "=", "≠": "!=", "<>": "!="}
_TOKEN_PATTERN = re.compile(
    r"""\s*(?:
        (?P<comment>\#.*)
      | "(?P<double>(?:[^"\\]|\\.)*+)"
      | ['\u2018](?P<single>[^'\u2019]*+)['\u2019]
      | (?P<sign><=|>=|=<|=>|==|!=|<>|[<>=≤≥≠,;:()\[\]])
      | (?P<word>(?:[^\s"<>=≤≥≠,;:()\[\]!]|!(?!=)|(?<=[0-9]):(?=[0-9]))++)
    )""",
    re.VERBOSE,
)
_ESCAPE_PATTERN = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_CHARACTER_BY_ESCAPE = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\"}
_ESCAPE_BY_CHARACTER = {character: "\\" + letter for letter, character in _CHARACTER_BY_ESCAPE.items()}
# A leading zero, as in 007, marks a string code.
_NUMBER_PATTERN = re.compile(r"[+-]?((0|[1-9][0-9]*)([.][0-9]*)?|[.][0-9]+)([eE][+-]?[0-9]+)?")
_IDENTIFIER_PATTERN = re.compile(r"[^\W\d][\w.-]*")


class Token(NamedTuple):
    kind: Literal["word", "quoted", "sign"]
    text: str
    has_leading_space: bool = True
    start: int = 0  # The index of its first character in the line.


def decode_text(content: bytes) -> str:
    """Decode UTF-8 or UTF-16, or cp1252 if the only non-ASCII characters are typographic punctuation."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        text = content.decode("cp1252", errors="replace")
        if all(character.isascii() or character in _TYPOGRAPHIC_CHARACTERS for character in text):
            return text
        line = content.count(b"\n", 0, error.start) + 1
        raise PolicyError(line, "This is not UTF-8 text. Save the file as plain text, in UTF-8.") from None


def split_lines(text: str) -> list[str]:
    return re.split("\r\n|[\r\n\v\u2028]", text.translate(_TYPOGRAPHY_TRANSLATION))


def tokenize_line(text: str, line: int) -> list[Token]:
    tokens = []
    position = 0
    text = text.rstrip()
    while position < len(text):
        match = _TOKEN_PATTERN.match(text, position)
        if match is None:
            column = ClaimLocation(len(text) - len(text[position:].lstrip()) + 1)
            raise PolicyError(
                column if isinstance(line, ClaimLocation) else line, "A quotation mark is opened and never closed."
            )
        position = match.end()
        start = position - len(match[0].lstrip())
        if match["double"] is not None:
            unescaped = _ESCAPE_PATTERN.sub(lambda escape: _decode_escape(escape[1], line), match["double"])
            tokens.append(Token("quoted", unescaped, True, start))
        elif match["single"] is not None:
            tokens.append(Token("quoted", match["single"], True, start))
        elif sign := match["sign"]:
            tokens.append(Token("sign", _OPERATOR_ALIASES.get(sign, sign), start > match.start(), start))
        elif match["word"]:
            tokens.append(Token("word", match["word"], start > match.start(), start))
    return tokens


def _decode_escape(escape: str, line: int) -> str:
    if escape in _CHARACTER_BY_ESCAPE:
        return _CHARACTER_BY_ESCAPE[escape]
    code = int(escape[1:], 16) if len(escape) > 1 else -1
    if not 0 <= code <= 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise PolicyError(line, f"\\{escape} is not a valid escape sequence. Within quotes, write a backslash twice.")
    return chr(code)


def quote_if_needed(text: str) -> str:
    """Return `text` quoted and escaped, unless it is an identifier that is not a keyword."""
    if _IDENTIFIER_PATTERN.fullmatch(text) and text.lower() not in _KEYWORDS:
        return text
    return quote_text(text)


def quote_text(text: str) -> str:
    return '"' + "".join(map(_escape_character, text)) + '"'


def format_label(label: Label) -> str:
    return quote_if_needed(label) if isinstance(label, str) else str(label).lower()


def _escape_character(character: str) -> str:
    code = ord(character)
    if character in _ESCAPE_BY_CHARACTER:
        return _ESCAPE_BY_CHARACTER[character]
    if character.isprintable() and code not in _TYPOGRAPHY_TRANSLATION:
        return character
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def parse_number(value: PolicyLiteral) -> float | None:
    text = value.text.replace("\u2212", "-").replace("\u2013", "-")  # Typographic minus signs.
    if not _NUMBER_PATTERN.fullmatch(text) or not math.isfinite(float(text)):
        return None
    return float(text)


def parse_probability(text: str, line: int) -> float:
    probability = parse_number(PolicyLiteral(text.removesuffix("%").strip()))
    if probability is not None and text.endswith("%"):
        probability = float(Decimal(repr(probability)) / 100)
    if probability is None or not 0 <= probability <= 1 + 1e-9:
        raise PolicyError(line, f"{text!r} is not a probability. Write one from 0 to 1, such as 0.25 or 25%.")
    return probability


def parse_boolean(value: PolicyLiteral) -> bool | None:
    return {"true": True, "false": False}.get(value.text.lower())


_split_phrase = cache(str.split)


class TokenStream:
    """The tokens of one line, read from left to right. Keywords may be in any letter case."""

    def __init__(self, text: str, line: int) -> None:
        self._line = line
        self._length = len(text)
        self.position = 0
        self._tokens = tokenize_line(text, line)
        self._keywords = [None if token.kind == "quoted" else token.text.lower() for token in self._tokens]

    @property
    def line(self) -> int:
        """The location for an error. In a claim, which is one line, it is the column of the next token."""
        if not isinstance(self._line, ClaimLocation):
            return self._line
        return ClaimLocation(1 + (self._length if self.is_at_end else self._tokens[self.position].start))

    @property
    def is_at_end(self) -> bool:
        return self.position == len(self._tokens)

    def is_next(self, phrase: str) -> bool:
        expected = _split_phrase(phrase)
        return self._keywords[self.position : self.position + len(expected)] == expected

    def accept(self, *phrases: str) -> str | None:
        """Consume and return the first of `phrases` that comes next, or return None."""
        for phrase in phrases:
            if self.is_next(phrase):
                self.position += len(phrase.split())
                return phrase
        return None

    def expect(self, phrase: str) -> None:
        if not self.accept(phrase):
            raise self.build_syntax_error(repr(phrase))

    def build_syntax_error(self, expected: str) -> PolicyError:
        actual = "the line ends" if self.is_at_end else f"found {self._tokens[self.position].text[:60]!r}"
        return PolicyError(self.line, f"Expected {expected}, but {actual}.")

    def expect_end(self) -> None:
        if not self.is_at_end:
            raise self.build_syntax_error("the end of the line")

    def read_literal(self, expected: str, until: tuple[str, ...] = (), until_phrase: str = "") -> PolicyLiteral:
        """Read a quoted string, or the words up to the next sign, keyword or phrase given. Errors name `expected`."""
        start = self.position
        if not self.is_at_end and self._tokens[start].kind == "quoted":
            self.position += 1
            return PolicyLiteral(self._tokens[start].text, is_quoted=True)
        while not self.is_at_end and self._tokens[self.position].kind == "word":
            if self._keywords[self.position] in until or (until_phrase and self.is_next(until_phrase)):
                break
            self.position += 1
        if self.position == start:
            raise self.build_syntax_error(expected)
        return PolicyLiteral(" ".join(token.text for token in self._tokens[start : self.position]))

    def read_literals(self, expected: str, until: tuple[str, ...] = ()) -> list[PolicyLiteral]:
        values = [self.read_literal(expected, until)]
        while self.accept(","):
            values.append(self.read_literal(expected, until))
        return values

    def get_unquoted_text(self, start: int) -> str:
        """Return the tokens from index `start` up to the current position as typed, with quoted text left out."""
        tokens = self._tokens[start : self.position]
        return "".join(" " * token.has_leading_space + token.text for token in tokens if token.kind != "quoted")

    def is_number_next(self) -> bool:
        keyword = None if self.is_at_end else self._keywords[self.position]
        return keyword is not None and parse_number(PolicyLiteral(keyword)) is not None

    def read_number(self, expected: str) -> float:
        number = None if self.is_at_end else parse_number(PolicyLiteral(self._tokens[self.position].text))
        if number is None:
            raise self.build_syntax_error(expected)
        self.position += 1
        return number
