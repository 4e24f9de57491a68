"""Conversions and predicates for NumPy and Arrow arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen.model.structure import Array

ColumnArray = Any  # A numpy array of numbers or booleans, or an Arrow array of any type.


def to_numpy(column: Any) -> Array:
    return column.to_numpy(zero_copy_only=False)


def to_arrow(column: ColumnArray) -> Any:
    return pa.array(column, from_pandas=True) if isinstance(column, np.ndarray) else column


def match_regex(text: Any, pattern: str, *, ignore_case: bool = False) -> Array:
    return to_numpy(pc.match_substring_regex(text, pattern, ignore_case=ignore_case).fill_null(False))


def is_text(column: ColumnArray) -> bool:
    return not isinstance(column, np.ndarray) and column.type in (pa.string(), pa.large_string())


def is_dictionary_encoded(column: ColumnArray) -> bool:
    return not isinstance(column, np.ndarray) and pa.types.is_dictionary(column.type)


def decode_dictionary(column: ColumnArray) -> ColumnArray:
    return column.cast(column.type.value_type) if is_dictionary_encoded(column) else column


def factorize_column(column: ColumnArray) -> tuple[Any, Array]:
    """Return the distinct values (Arrow) and each row's index in them, int64 (n_rows,). Null gets `len(values)`."""
    encoded = to_arrow(column) if is_dictionary_encoded(column) else pc.dictionary_encode(to_arrow(column))
    if not isinstance(encoded, pa.ChunkedArray):
        values = encoded.dictionary
        indices = encoded.indices
    elif is_dictionary_encoded(column) or not encoded.num_chunks:
        unified = encoded.unify_dictionaries().combine_chunks()
        values = unified.dictionary
        indices = unified.indices
    else:  # Chunks that were encoded together share one dictionary. Unifying would scan it once per chunk.
        values = encoded.chunks[-1].dictionary
        indices = pa.concat_arrays([chunk.indices for chunk in encoded.chunks])
    indices = indices.cast(pa.int64())  # NumPy would convert any other width at each use.
    return values, to_numpy(indices.fill_null(len(values)) if indices.null_count else indices)
