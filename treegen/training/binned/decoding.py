"""Converting a rule over bins to conditions on the features."""

import math

import numpy as np

from treegen.model.conditions import CategorySet, Interval, Region, restrict_region
from treegen.model.formulas import Formula, build_region_formula
from treegen.model.schema import Feature
from treegen.model.structure import Array
from treegen.training.binned.binning import MISSING_BIN, OTHER_BIN, ColumnBins
from treegen.training.binned.dataset import BinnedDataset
from treegen.training.binned.rules import BinnedRule
from treegen.training.special_values import restore_special_values


def build_rule_formula(rule: BinnedRule, dataset: BinnedDataset) -> Formula:
    region: Region = {}
    for binned in rule:
        index = dataset.feature_indices[binned.column]
        condition = _decode_bin_mask(binned.bin_mask, dataset.bins[binned.column], dataset.features[binned.column])
        region = restrict_region(region, index, condition)
    return restore_special_values(dataset.data.schema, build_region_formula(region))


def _decode_bin_mask(bin_mask: Array, bins: ColumnBins, feature: Feature) -> Interval | CategorySet:
    missing = bool(bin_mask[MISSING_BIN])
    if bins.thresholds is None:
        assert bins.bin_by_category is not None
        # Unseen categories go with the rare ones.
        return _build_category_set(bin_mask[bins.bin_by_category], missing, includes_unseen=bool(bin_mask[OTHER_BIN]))
    edges = [-math.inf, *bins.thresholds.tolist(), math.inf]
    bin_indices = np.flatnonzero(bin_mask[MISSING_BIN + 1 :])
    interval = Interval(math.inf, math.inf, True)
    if len(bin_indices):
        interval = Interval(edges[bin_indices[0]], edges[bin_indices[-1] + 1], missing)
    if not feature.is_categorical:
        return interval
    is_member = np.array([interval.contains(code) for code in range(len(feature.categories))])
    return _build_category_set(is_member, missing, includes_unseen=interval.has_all_values)


def _build_category_set(is_member: Array, missing: bool, *, includes_unseen: bool) -> CategorySet:
    return CategorySet(frozenset(np.flatnonzero(is_member != includes_unseen).tolist()), includes_unseen, missing)
