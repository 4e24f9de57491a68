"""The rows on which code that was emitted with --strict must raise an error."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treegen.model.conditions import decode_value
from treegen.model.ensemble import Ensemble
from treegen.model.schema import UNSEEN
from treegen.model.structure import Array
from treegen.verification.batches import TestBatch

_INVALID_ROWS_PER_INPUT = 8  # Spread over the leaves, so that some rows take a path that never tests the input.


class StrictBatches(NamedTuple):
    valid: list[TestBatch]
    invalid: list[TestBatch]  # Their `expected` predictions are meaningless.


def build_strict_batches(model: Ensemble, batches: list[TestBatch], *, reads_text: bool) -> StrictBatches:
    """Move the rows with an unseen category to `invalid`, and add rows with one invalid value each."""
    valid = []
    unseen = []
    for batch in batches:
        has_unseen = compute_unseen_mask(model, batch)
        valid.append(batch.take(np.flatnonzero(~has_unseen)))
        unseen.append(batch.take(np.flatnonzero(has_unseen)))
    invalid = _generate_invalid_rows(model, valid[0], reads_text) + unseen
    return StrictBatches([batch for batch in valid if len(batch)], [batch for batch in invalid if len(batch)])


def compute_unseen_mask(model: Ensemble, batch: TestBatch) -> Array:
    """Return bool (n_rows,): whether each row has an unseen category in any input."""
    has_unseen = np.zeros(len(batch), bool)
    for index in model.input_indices:
        if model.schema.features[index].is_categorical:
            has_unseen |= batch.expected.columns[index] == UNSEEN
    return has_unseen


def _generate_invalid_rows(model: Ensemble, batch: TestBatch, reads_text: bool) -> list[TestBatch]:
    sample = batch.take(np.linspace(0, len(batch) - 1, min(len(batch), _INVALID_ROWS_PER_INPUT)).astype(int))
    batches = []
    for feature in model.inputs:
        if feature.kind in ("category", "numeric-category"):
            invalid_value = decode_value(feature, UNSEEN)
        elif reads_text:
            invalid_value = "not a value"
        else:
            continue
        batches.append(replace(sample, columns=sample.columns | {feature.name: [invalid_value] * len(sample)}))
    return batches
