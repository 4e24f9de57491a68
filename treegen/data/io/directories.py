"""Hive-style partition columns (`year=2024/part-0.parquet`), and detection of versioned table formats."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from treegen.data.io.batch import InputBatch
from treegen.errors import DataError

_HIVE_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

# For each format, a pattern that matches only in the root directory of its tables.
_METADATA_PATTERNS = {
    "Delta": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/*.metadata.json",
    "Paimon": "snapshot/snapshot-*",
    "Lance": "_versions/*.manifest",
    "transactional Hive": "delta_[0-9]*_[0-9]*",
}


def add_partition_columns(batch: InputBatch, partition_path: Path) -> InputBatch:
    """Return `batch` with a text column for each `name=value` in `partition_path` that the file lacks."""
    raw_names = list(batch.raw_names)
    columns = list(batch.columns)
    for directory in partition_path.parts:
        name, separator, value = map(unquote, directory.partition("="))
        if separator and name and name not in raw_names:
            cell = pa.scalar(None if value in (_HIVE_NULL_PARTITION, "") else value, pa.string())
            raw_names.append(name)
            columns.append(pa.repeat(cell, batch.n_rows))
    return replace(batch, raw_names=raw_names, columns=columns)


def reject_versioned_table(path: str, files: list[str]) -> None:
    """Raise an error if any of `files`, which the directory or pattern `path` matches, is in a versioned table."""
    parents = {Path(path).absolute(), *(Path(file).absolute().parent for file in files)}
    for directory in sorted({ancestor for parent in parents for ancestor in (parent, *parent.parents)}):
        for name, pattern in _METADATA_PATTERNS.items():
            if any(directory.glob(pattern)):
                raise DataError(
                    f"{path} is in the {name} table format, whose files may hold deleted or outdated rows. "
                    "Export the table as Parquet first."
                )
