"""Size checks that reject a table before it is loaded into memory."""

import numpy as np

from treegen import limits
from treegen.data.io.source import InputFile
from treegen.data.io.text import iter_chunks
from treegen.errors import LimitError


class SizeLimiter:
    """Counts the rows and bytes of files that will be in memory together, and enforces the limits."""

    def __init__(self, bytes_on_disk: int) -> None:
        self._max_bytes = max(limits.MAX_EXPANDED_BYTES, limits.MAX_EXPANSION_RATIO * bytes_on_disk)
        self._row_count = 0
        self._byte_count = 0

    def add_size(self, *, n_rows: int = 0, expanded_bytes: int = 0) -> None:
        self._row_count += n_rows
        self._byte_count += expanded_bytes
        if self._row_count > limits.MAX_ROWS:
            raise LimitError(
                f"Rows: the table is over the limit of {limits.MAX_ROWS:,} in memory. "
                "Use a sample, or train inside a database with --db."
            )
        if self._byte_count > self._max_bytes:
            raise LimitError(
                f"Expanded size: the table is over the limit of {self._max_bytes:,} bytes for its size on disk. "
                "Use a sample, or save it as a CSV file that is not compressed."
            )

    def add_text_file(self, source: InputFile, *, limit_lines: bool = True) -> None:
        """Count a text file without parsing it. Each line after the first counts as a row."""
        self.add_size(n_rows=-1)
        for chunk in iter_chunks(source, limit_lines=limit_lines):
            line_end = b"\n" if b"\n" in chunk else b"\r"
            n_lines = np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord(line_end))  # Faster than bytes.count.
            self.add_size(n_rows=int(n_lines), expanded_bytes=len(chunk))
