"""Detection of columns that are unsuitable as features: empty, constant, row IDs, free text and target leakage."""

import re
from collections import Counter
from enum import StrEnum

import numpy as np

from treegen.data.dataset import Dataset
from treegen.model.schema import Feature
from treegen.model.structure import Array

_ID_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|idx|row|row[\W_]?(id|no|num|number|names?)|no\.?|nr\.?|#|序号|编号)$"
    r"|^unnamed: \d+$|^__index_level_\d+__$)|[a-z](Id|ID)$"
)
_MIN_SCREENING_ROWS = 20  # In a smaller table, real categories are often all distinct too.
_CATEGORY_SAMPLE_SIZE = 500
_EMBEDDED_NUMBER = re.compile(r"(?P<prefix>\D{0,30}?)(?P<number>\d+(?:[,.' ]\d{3})*(?:[.,]\d+)?)(?P<suffix>\D{0,30})")
_MAX_AFFIX_COUNT = 8
_MAX_SERIAL_SPACING = 20  # The mean distance between neighboring serial numbers.


class ExclusionReason(StrEnum):
    EMPTY = "it is empty"
    CONSTANT = "it has one value"
    ROW_ID = "it looks like a row ID"
    FREE_TEXT = "it looks like free text"


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME_PATTERN.search(name))


def find_exclusion_reason(
    feature: Feature, values: Array, *, is_unnamed: bool, is_sample: bool
) -> ExclusionReason | None:
    head = values[:64]
    if not len(head) or (head[0] != head[0] and np.isnan(values).all()):
        return ExclusionReason.EMPTY
    if not is_sample and not (head != head[0]).any() and (values == head[0]).all():
        return ExclusionReason.CONSTANT
    has_id_name = is_unnamed or is_id_name(feature.name)
    if feature.kind == "number":  # Measurements are often all distinct, so values alone never imply an ID.
        may_be_id = has_id_name and len(values) > 2 and (values == np.floor(values)).all()
        if may_be_id and (len(np.unique(values)) >= 0.95 * len(values) or _is_row_index(values, is_unnamed=is_unnamed)):
            return ExclusionReason.ROW_ID
        return None
    if feature.kind != "category":
        return None
    n_categories = len(feature.categories)
    n_valid = int(np.count_nonzero(values == values))
    if n_categories <= n_valid / 2:
        return None
    sample = feature.categories[:: max(1, n_categories // _CATEGORY_SAMPLE_SIZE)]
    if n_valid >= _MIN_SCREENING_ROWS and np.mean([len(category.split()) for category in sample]) >= 4:
        return ExclusionReason.FREE_TEXT
    is_serial = n_valid >= 10 and len({category.rstrip("0123456789") for category in sample}) == 1  # D1, D2, D3...
    if n_categories >= 0.9 * n_valid and (n_valid >= _MIN_SCREENING_ROWS or is_serial or (has_id_name and n_valid > 2)):
        return ExclusionReason.ROW_ID
    return None


def find_unparsed_number(feature: Feature) -> str | None:
    """Return an example if nearly all the categories of `feature` are numbers with a few repeated affixes.

    Serial numbers such as CUST-0042 do not count, and neither do bare digits, which are codes.
    """
    if feature.kind != "category" or is_id_name(feature.name):
        return None
    sample = feature.categories[:: max(1, len(feature.categories) // _CATEGORY_SAMPLE_SIZE)]
    matches = [match for category in sample if (match := _EMBEDDED_NUMBER.fullmatch(category))]
    affixes = Counter((match["prefix"], match["suffix"]) for match in matches)
    if sum(count for _, count in affixes.most_common(_MAX_AFFIX_COUNT)) < 0.9 * len(sample):
        return None
    digits = [match["number"] for match in matches]
    if affixes.keys() == {("", "")} and not any(re.search("[.,]", text) for text in digits):
        return None
    if all(text.isdecimal() and len(text) < 100 for text in digits):
        numbers = list(map(int, digits))
        is_dense = max(numbers) - min(numbers) < _MAX_SERIAL_SPACING * len(feature.categories)
        has_unit = any(suffix.startswith(" ") or re.search("[$€£¥₹%]", prefix + suffix) for prefix, suffix in affixes)
        has_text = any(prefix.endswith(" ") or suffix for prefix, suffix in affixes)
        is_code = len(set(map(len, digits))) == 1 or not has_text
        if not has_unit and (is_dense or is_code):
            return None
    return str(matches[0][0])


def _is_row_index(values: Array, *, is_unnamed: bool) -> bool:
    """Return whether `values` is a row index, which may restart where tables were concatenated."""
    deltas = np.diff(values)
    return bool(np.mean(deltas == 1) >= 0.9 or (is_unnamed and np.mean(deltas > 0) >= 0.9))


def has_target_leakage(dataset: Dataset, index: int) -> bool:
    """Return whether feature `index` alone determines the target: by category, by interval, or monotonically."""
    if dataset.n_rows < _MIN_SCREENING_ROWS:
        return False
    schema = dataset.schema
    is_category = schema.features[index].is_categorical
    for rows in (slice(None, None, max(1, dataset.n_rows // 64)), slice(None)):  # A sample rejects most columns.
        order = np.argsort(dataset.columns[index][rows], kind="stable")
        x = dataset.columns[index][rows][order]
        y = dataset.y[rows][order]
        is_tied = (x[1:] == x[:-1]) | (np.isnan(x[1:]) & np.isnan(x[:-1]))
        deltas = np.diff(y)
        if deltas[is_tied].any():
            return False
        if not is_category and schema.is_regression and (deltas > 0).any() and (deltas < 0).any():
            return False
        if not is_category and not schema.is_regression and np.count_nonzero(deltas) >= len(schema.classes):
            return False
    return bool(deltas.any()) and (not is_category or is_tied.mean() >= 0.5)
