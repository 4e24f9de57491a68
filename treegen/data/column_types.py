"""The SQL types of the columns that a model was trained on, where its source had types."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from treegen.data.arrow_arrays import to_arrow
from treegen.data.table import Table
from treegen.model.ensemble import Ensemble

_COLUMN_TYPES = {"number": "number", "boolean": "boolean", "date": "timestamp"}  # By a feature's value type.


def find_table_types(model: Ensemble, table: Table) -> dict[str, str]:
    """Return the type of each input's column in `table`. A text file has none."""
    if not table.has_declared_types:
        return {}
    names = [feature.name for feature in model.inputs if feature.name in table.names]
    return {name: _get_column_type(to_arrow(table.fetch_column(table.names.index(name))[:0]).type) for name in names}


def _get_column_type(arrow_type: Any) -> str:
    if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type):
        return "number"
    if pa.types.is_date(arrow_type) or (pa.types.is_timestamp(arrow_type) and arrow_type.tz is None):
        return "timestamp"
    return "boolean" if pa.types.is_boolean(arrow_type) else "any"


def with_column_types(model: Ensemble, types: Mapping[str, str]) -> Ensemble:
    """Record those of `types` that hold their input's values as they are. An integer counts as a number."""
    actual = {name: "number" if column_type == "integer" else column_type for name, column_type in types.items()}
    expected = {feature.name: _COLUMN_TYPES.get(feature.value_type) for feature in model.inputs}
    return model.with_metadata(column_types={name: item for name, item in actual.items() if expected.get(name) == item})
