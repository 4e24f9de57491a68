"""Encoding detection, and reading a file as lines of limited length."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from treegen import limits
from treegen.data.io.source import InputFile
from treegen.errors import DataError, LimitError, OptionError
from treegen.options import ReadOptions
from treegen.utils.logging import log_warning

_CHUNK_SIZE = 1 << 20
_SAMPLE_CHUNKS = 4
_SAMPLE_CELLS = 5_000
_CELL = re.compile(rb"[^,;\t\r\n]+")  # No encoding that extends ASCII has these bytes within a character.
# A lone €, £, ¥, ° or no-break space belongs to no language, and the detector would take it for a letter.
_CP1252_SYMBOL = re.compile(rb"(?<![A-Za-z\x80-\xff])([\x80\xa0\xa3\xa5]|\xb0[CF]?)(?![A-Za-z\x80-\xff])")

# A few short cells can fit a code page of DOS or of a mainframe by chance, so those require --encoding.
_CANDIDATE_ENCODINGS = [
    *["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"],
    *["cp1252", "iso8859-1", "cp1250", "iso8859-2", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256"],
    *["gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"],
]


def make_line_length_error() -> LimitError:
    return LimitError(f"A line is over the limit of {limits.MAX_LINE_LENGTH:,} characters. Is the file a table?")


def iter_chunks(source: InputFile, *, limit_lines: bool = True) -> Iterator[bytes]:
    """Yield the file's bytes. Fail early at a line that is far too long; `read_line` enforces the exact limit."""
    line_length = 0
    is_ascii = True
    with source.open() as stream:
        while chunk := stream.read(_CHUNK_SIZE):
            line_length = 0 if b"\n" in chunk or b"\r" in chunk else line_length + len(chunk)
            if limit_lines and line_length > 4 * limits.MAX_LINE_LENGTH:  # A character takes at most four bytes.
                raise make_line_length_error()
            is_ascii = is_ascii and chunk.isascii()
            # A chunk must not end within a multibyte character.
            yield chunk if chunk[-1:].isascii() else chunk + stream.readline(_CHUNK_SIZE)
    source.is_known_ascii = is_ascii


def open_text(source: InputFile, encoding: str) -> IO[str]:
    """Open `source` as text, preserving line endings and dropping a byte-order mark."""
    return io.TextIOWrapper(source.open(), "utf-8-sig" if encoding == "utf-8" else encoding, newline="")


def read_line(text: IO[str]) -> str:
    line = text.readline(limits.MAX_LINE_LENGTH + 1)
    if len(line) > limits.MAX_LINE_LENGTH:
        raise make_line_length_error()
    return line


def iter_lines(text: IO[str]) -> Iterator[str]:
    while line := read_line(text):
        yield line


def detect_encoding(source: InputFile, options: ReadOptions, *, limit_lines: bool = True) -> str:
    if options.encoding:
        try:
            "".encode(options.encoding)  # Refuses codecs such as hex, too.
            return codecs.lookup(options.encoding).name
        except LookupError:
            raise OptionError(f"There is no text encoding {options.encoding!r}.") from None
    sample = _sample_non_utf8_bytes(source, limit_lines)
    if sample is None:
        return "utf-8"

    import chardet

    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        include_encodings=_CANDIDATE_ENCODINGS,
        prefer_superset=True,
        no_match_encoding=None,
        empty_input_encoding="cp1252",
    )
    # España and Espańa score the same. A tie goes to Windows-1252, which is far more common.
    best_guess = max(guesses, key=lambda guess: (guess["confidence"], guess["encoding"] == "Windows-1252"))
    if best_guess["encoding"] is None:
        raise DataError("The file is not text in a usual encoding. If it is a table, name its --encoding.")
    encoding = codecs.lookup(best_guess["encoding"]).name
    if not encoding.startswith("utf"):
        source.guessed_encoding = encoding
    if encoding != "utf-8":
        log_warning(f"Read the file as {encoding} text. --encoding overrides this.")
    return encoding


def _sample_non_utf8_bytes(source: InputFile, limit_lines: bool) -> bytes | None:
    """Return None for UTF-8, or else the distinct non-ASCII cells, since digits and repeats mislead the detector."""
    chunks: list[bytes] = []
    for index, chunk in enumerate(iter_chunks(source, limit_lines=limit_lines)):
        if index == 0 and (b"\0" in chunk[:200] or chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))):
            return chunk  # UTF-16, or no text at all.
        if source.is_known_ascii:
            return None
        if not chunk.isascii():
            chunks.append(chunk)
        if len(chunks) == _SAMPLE_CHUNKS:
            break
    content = b"".join(chunks)
    if _is_utf8(content):
        return None
    cells = [cell for cell in dict.fromkeys(_CELL.findall(content)) if not cell.isascii()][:_SAMPLE_CELLS]
    if sum(map(_is_utf8, cells)) > len(cells) / 2:
        return None  # UTF-8 with an invalid byte. Reading fails there, whereas a guess would misdecode the rest.
    return b"".join(cell + b"\n" for cell in cells if not _CP1252_SYMBOL.sub(b"", cell).isascii())


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
