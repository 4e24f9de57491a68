"""The reader for Parquet files."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow.parquet

from treegen import limits
from treegen.data.io.batch import InputBatch, make_row_locator
from treegen.data.io.size_limiter import SizeLimiter
from treegen.data.io.source import InputFile
from treegen.data.table import to_column

_MAX_BATCH_ROWS = 65_536
_MAX_BATCH_CELLS = 20_000_000


def check_parquet_size(source: InputFile, limiter: SizeLimiter) -> None:
    """Add the metadata's sizes to `limiter`. Runs of equal values take almost no space on disk, so cells count too."""
    with pyarrow.parquet.ParquetFile(source.path) as file:
        metadata = file.metadata
        row_bytes = sum(_estimate_cell_bytes(field.type) for field in file.schema_arrow)
    page_bytes = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    limiter.add_size(n_rows=metadata.num_rows, expanded_bytes=max(page_bytes, metadata.num_rows * row_bytes))


def _estimate_cell_bytes(dtype: Any) -> int:
    with suppress(ValueError):
        return dtype.bit_width // 8
    return 4  # Text and lists have no fixed width, and take at least their offset.


def read_parquet(source: InputFile, *, read_all: bool) -> Iterator[InputBatch]:
    with pyarrow.parquet.ParquetFile(source.path, pre_buffer=False) as file:
        width = len(file.schema_arrow)
        limits.check_limit(width, limits.MAX_COLUMNS, "Columns", "Choose fewer before training.")
        if read_all or not file.metadata.num_rows:
            batches = [file.read()]
        else:
            batches = file.iter_batches(min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // width))
        first_row = 1
        for batch in batches:
            locate_row = make_row_locator("row", range(first_row, first_row + batch.num_rows))
            columns = [to_column(column) for column in batch.columns]
            yield InputBatch(batch.schema.names, columns, locate_row, has_declared_types=True)
            first_row += batch.num_rows
