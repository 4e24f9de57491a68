"""A dictionary-encoded column, so that slow text processing runs once per distinct value."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treegen.data.arrow_arrays import ColumnArray, factorize_column, is_text
from treegen.data.parsing import dates
from treegen.data.parsing.markers import DEFAULT_MARKERS
from treegen.data.parsing.normalizer import AmbiguousValueError
from treegen.data.table import Table
from treegen.errors import DataError
from treegen.model.schema import ColumnFormat, Feature
from treegen.model.structure import Array
from treegen.model.values import InvalidValueError


class DictionaryColumn:
    def __init__(self, table: Table, name: str, column: ColumnArray) -> None:
        self.table = table
        self.name = name
        self.values, self.indices = factorize_column(column)
        if pa.types.is_decimal(self.values.type):
            self.values = self.values.cast(pa.string())
        self.counts = np.bincount(self.indices, minlength=len(self.values) + 1)[:-1]
        if not self.counts.all() or self.values.null_count:  # A declared category may not occur.
            occurs = (self.counts > 0) & np.array(self.values.is_valid())
            renumbered = np.append(np.where(occurs, occurs.cumsum() - 1, occurs.sum()), occurs.sum())
            self.values = self.values.filter(occurs)
            self.indices = renumbered[self.indices]
            self.counts = self.counts[occurs]

    @cached_property
    def trimmed_values(self) -> Any:
        """The values without surrounding spaces, as in generated code. For a file, other whitespace is trimmed too."""
        return pc.utf8_trim_whitespace(self.values) if self.table.normalizer else pc.utf8_trim(self.values, " ")

    @property
    def missing_markers(self) -> frozenset[str]:
        """The lowercase missing-value markers for numeric and date columns."""
        return self.table.normalizer.missing_markers if self.table.normalizer else DEFAULT_MARKERS

    def expand_to_rows(self, per_value: Any) -> Array:
        """Map `per_value`, a float for each distinct value, to float64 (n_rows,). Null rows get NaN."""
        return np.append(np.asarray(per_value, float), np.nan).take(self.indices)

    def normalize_values(self, value_type: str, trained_format: ColumnFormat | None = None) -> Any:
        """Return the distinct values, with a file's numbers, dates and times in canonical form."""
        normalizer = self.table.normalizer
        if normalizer is None or value_type == "text" or not is_text(self.values):
            return self.values
        with self._wrap_parse_errors():
            if value_type == "date":
                return normalizer.normalize_dates(self.name, self.trimmed_values, trained_format)
            if value_type in ("month", "clock"):
                rewrite = dates.normalize_month if value_type == "month" else dates.normalize_time
                return normalizer.rewrite_values(self.name, self.trimmed_values, rewrite)
            return normalizer.normalize_numbers(self.name, self.trimmed_values, trained_format)

    def encode_values(self, feature: Feature, values: list[Any], markers: Any) -> list[float]:
        encoded = []
        for index, value in enumerate(values):
            try:
                encoded.append(feature.encode(value, markers))
            except InvalidValueError as error:
                raise self.make_value_error(index, f"is not {error.expected}") from None
        return encoded

    def make_value_error(self, index: int, reason: str) -> DataError:
        row = int(np.argmax(self.indices == index))
        value = self.values[index].as_py()
        return DataError(f"Column {self.name!r}, {self.table.locate_row(row)}: {value!r} {reason}.")

    @contextmanager
    def _wrap_parse_errors(self) -> Iterator[None]:
        try:
            yield
        except AmbiguousValueError as error:
            raise self.make_value_error(error.index, error.reason) from None
