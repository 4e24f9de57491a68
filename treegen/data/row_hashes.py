"""32-bit hashes of a sample of the training rows, which identify those rows later without storing them."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from treegen.data.dataset import Dataset
from treegen.data.dictionary import DictionaryColumn
from treegen.data.encoding import encode_column, find_feature_column
from treegen.data.parsing.markers import TEXT_MARKERS
from treegen.data.parsing.normalizer import normalize_category
from treegen.data.table import Table
from treegen.model.schema import Feature, Schema
from treegen.model.structure import Array
from treegen.model.values import to_text

_MAX_HASHED_ROWS = 64
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_sample_rows(dataset: Dataset, model_schema: Schema) -> str:
    """Return hex hashes of evenly spaced rows. `model_schema` lacks the categories of the unused columns."""
    rows = slice(None, None, -(-dataset.n_rows // _MAX_HASHED_ROWS))
    columns = []
    for feature, stored, column in zip(dataset.schema.features, model_schema.features, dataset.columns, strict=True):
        if stored.categories == feature.categories:
            columns.append(column[rows])
        else:
            categories = [None if code != code else feature.categories[int(code)] for code in column[rows].tolist()]
            columns.append(np.array([_hash_category(feature, category) for category in categories]))
    hashes = _hash_rows(_to_canonical_bits(np.array([*columns, dataset.y[rows]])))
    return np.unique(hashes).astype(">u4").tobytes().hex()


def estimate_training_overlap(sketch: str, schema: Schema, table: Table, y: Array) -> float:
    """Estimate the fraction of the training rows that are in `table`. `sketch` comes from `hash_sample_rows`."""
    columns = []
    for feature in schema.features:
        if feature.kind == "category" and not feature.categories:
            dictionary = DictionaryColumn(table, feature.name, table.fetch_column(find_feature_column(table, feature)))
            hashes = [_hash_category(feature, value) for value in dictionary.values.to_pylist()]
            columns.append(dictionary.expand_to_rows(hashes))
        else:
            as_number = feature.kind == "numeric-category" and not feature.categories
            columns.append(encode_column(schema, replace(feature, kind="number") if as_number else feature, table))
    row_hashes = _hash_rows(map(_to_canonical_bits, [*columns, y]))
    return float(np.isin(np.frombuffer(bytes.fromhex(sketch), ">u4"), row_hashes).mean())


def _hash_category(feature: Feature, category: Any) -> float:
    """Return a float that represents a category without a code in the model."""
    if category is None or category in TEXT_MARKERS:
        return np.nan
    if feature.kind != "category":
        return category
    return float(zlib.crc32(normalize_category(to_text(category) or "").encode()))


def _to_canonical_bits(values: Array) -> Array:
    """Return uint64 bit patterns that are the same for equal numbers (0.0 and -0.0) and for every NaN."""
    bits = np.where(values == values, values + 0.0, np.nan).view(np.uint64)
    return bits ^ (bits >> np.uint64(32))


def _hash_rows(columns: Iterable[Array]) -> Array:
    state: Any = np.uint64(0)
    for bits in columns:
        state = (state ^ bits) * _HASH_MULTIPLIER
        state ^= state >> np.uint64(29)
    return (state >> np.uint64(32)).astype(">u4")
