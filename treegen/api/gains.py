"""The public function that reports each feature's split gain, at the root or on a subset of rows."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treegen.data.dataset import Dataset
from treegen.data.parsing.normalizer import normalize_category
from treegen.errors import OptionError, build_not_found_error
from treegen.model.schema import UNSEEN
from treegen.model.values import InvalidValueError
from treegen.training.presets import build_config
from treegen.training.trainer import TrainRequest, load_dataset
from treegen.training.tree.gains import compute_feature_gains, compute_impurities

_OPERATORS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


def gains(data: Any, target: Any, where: Mapping[str, Any] | Sequence[str] | str = (), **options: Any) -> Any:
    """Return a DataFrame of what a split on each feature would gain, among the rows that match `where`.

    `where` maps columns to values, or lists conditions such as "age<=30". The node's own impurity is in `.attrs`.
    """
    import pandas as pd

    dataset, _, train_options = load_dataset(data, TrainRequest.from_keywords(target, options))
    dataset, constant_columns = _filter_rows(dataset, where)
    config = build_config(dataset, train_options)
    schema = dataset.schema
    index = pd.Index([feature.name for feature in schema.features], name="feature")
    frame = pd.DataFrame(compute_feature_gains(config, dataset), index=index).drop(index=constant_columns)
    frame.attrs["rows"] = dataset.n_rows
    if schema.classes:
        class_totals = np.bincount(dataset.y, dataset.weight, len(schema.classes))
        frame.attrs |= compute_impurities(config.apply_class_weights(class_totals))
    return frame


def _filter_rows(dataset: Dataset, where: Mapping[str, Any] | Sequence[str] | str) -> tuple[Dataset, list[str]]:
    """Return the rows that match `where`, and the columns that its equality conditions make constant."""
    names = [feature.name for feature in dataset.schema.features]
    if isinstance(where, Mapping):
        conditions = [(str(name), "=", value) for name, value in where.items()]
    else:
        conditions = [_parse_condition(text, names) for text in ([where] if isinstance(where, str) else where)]
    is_match = np.ones(dataset.n_rows, bool)
    for name, symbol, value in conditions:
        if name not in names:
            raise build_not_found_error("feature", name, names)
        feature = dataset.schema.features[names.index(name)]
        column = dataset.columns[names.index(name)]
        if feature.kind == "category" and isinstance(value, str) and value not in feature.category_codes:
            key = normalize_category(value)
            value = next((category for category in feature.categories if normalize_category(category) == key), value)
        try:
            encoded = feature.encode(value, dataset.schema.get_missing_markers(feature))
        except InvalidValueError as error:
            raise OptionError(f"Column {name!r}: {error}.") from None
        if feature.is_categorical and (encoded == UNSEEN or symbol not in ("=", "==", "!=")):
            raise build_not_found_error(f"{name!r} of", symbol.strip("=!") + str(value), feature.categories)
        is_match &= np.isnan(column) == (symbol != "!=") if encoded != encoded else _OPERATORS[symbol](column, encoded)
    if not is_match.any():
        raise OptionError(f"No row matches --where {where!r}.")
    return dataset.take(np.flatnonzero(is_match)), [name for name, symbol, _ in conditions if symbol in ("=", "==")]


def _parse_condition(text: str, names: list[str]) -> tuple[str, str, str]:
    matches = re.finditer("|".join(_OPERATORS), text)
    candidates = [(text[: match.start()].strip(), match[0], text[match.end() :].strip()) for match in matches]
    if not candidates:
        raise OptionError(f"--where takes a condition such as col=value or col<=30, not {text!r}.")
    return next((candidate for candidate in candidates if candidate[0] in names), candidates[0])
