"""Traces each output of a pipeline's steps to its raw column."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from treegen.errors import UnsupportedModelError
from treegen.importers import sklearn_steps
from treegen.importers.conversion import is_missing
from treegen.model.structure import Array


class ColumnLineage(NamedTuple):
    source_index: int  # The index of the raw column.
    name: Any = None  # Its label in the table that the next step receives, if that is known.
    categories: tuple[Any, ...] | None = None  # Set once an encoder has read the raw column.
    is_raw: bool = True  # Whether the non-missing values are unchanged.
    is_binned: bool = False
    is_imputed: bool = False  # Whether a SimpleImputer has read it.
    user_step: str = ""  # The name of a step of the user's own code that has read it.


class TracedStep(NamedTuple):
    """A step that contains no other steps."""

    step: Any
    sources: dict[int, int]  # The raw column of each numeric input, by input index.
    cut_points: dict[int, Array]  # By input index: the step is monotone between these values.


def is_skipped(step: Any) -> bool:
    """Return whether `step` does nothing at prediction time, as a sampler does."""
    return step in (None, "passthrough") or (hasattr(step, "fit_resample") and not hasattr(step, "transform"))


@dataclass
class LineageTracer:
    categories: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # Of each encoded raw column.
    steps: list[TracedStep] = field(default_factory=list)

    def trace(self, step: Any, inputs: list[ColumnLineage]) -> list[ColumnLineage]:
        """Return the lineage of each output of the fitted `step`."""
        if is_skipped(step) or (type(step) is FunctionTransformer and step.func is None):
            return inputs
        if isinstance(step, Pipeline):
            for _, substep in step.steps:
                inputs = self.trace(substep, inputs)
            return inputs
        if type(step) is ColumnTransformer:  # Not `isinstance`: a subclass may override `transform`.
            branches = [(name, part, _select_inputs(step, keys, inputs)) for name, part, keys in step.transformers_]
            return self._trace_branches(step, branches)
        if type(step) is FeatureUnion:
            return self._trace_branches(step, [(name, part, inputs) for name, part in step.transformer_list])
        if isinstance(step, SelectorMixin) and not sklearn_steps.is_user_code(step):
            self._record_step(step, inputs, {})
            return [inputs[index] for index in step.get_support(indices=True)]
        if type(step) is SimpleImputer:  # It cannot be probed with numbers, because its inputs may be text.
            return self._trace_imputer(step, inputs)
        return self._trace_by_probing(step, inputs)

    def _trace_branches(self, step: Any, branches: list[tuple[str, Any, list[ColumnLineage]]]) -> list[ColumnLineage]:
        outputs = []
        for name, substep, inputs in branches:
            if substep != "drop" and inputs:
                is_weighted = name in (step.transformer_weights or {})
                for lineage in self.trace(substep, inputs):
                    outputs.append(lineage._replace(name=None, is_raw=lineage.is_raw and not is_weighted))
        return outputs

    def _record_step(self, step: Any, inputs: list[ColumnLineage], cut_points: dict[int, Array]) -> None:
        sources = {index: item.source_index for index, item in enumerate(inputs) if item.categories is None}
        self.steps.append(TracedStep(step, sources, cut_points))

    def _trace_imputer(self, step: Any, inputs: list[ColumnLineage]) -> list[ColumnLineage]:
        has_marker = not is_missing(step.missing_values)
        if has_marker and isinstance(step.missing_values, str):
            raise UnsupportedModelError(f"Cannot import a SimpleImputer with missing_values={step.missing_values!r}.")
        markers = np.array([step.missing_values] if has_marker else [], float)
        self._record_step(step, inputs, dict.fromkeys(range(len(inputs)), markers))
        outputs = []
        for item, fill in zip(inputs, step.statistics_, strict=True):
            if step.keep_empty_features or fill == fill:  # The fill value of an empty column is NaN.
                outputs.append(item._replace(name=None, is_imputed=True, is_raw=item.is_raw and not has_marker))
        indicators = [inputs[index] for index in getattr(step.indicator_, "features_", ())]
        return outputs + [item._replace(name=None, is_raw=False) for item in indicators]

    def _trace_by_probing(self, step: Any, inputs: list[ColumnLineage]) -> list[ColumnLineage]:
        step_name = sklearn_steps.get_step_name(step)
        declaration = sklearn_steps.read_declaration(step, len(inputs))
        names = sklearn_steps.get_input_names(step)
        if names is None and not hasattr(step, "n_features_in_") and all(item.name is not None for item in inputs):
            names = [item.name for item in inputs]
        outputs = sklearn_steps.probe_step(step, declaration, names, len(inputs))

        inputs = list(inputs)
        for index, categories in declaration.categories.items():
            item = inputs[index]
            if item.is_raw:
                inputs[index] = item._replace(categories=self.categories.setdefault(item.source_index, categories))
            elif item.categories is None and not item.is_binned:
                raise UnsupportedModelError(f"Cannot import a {step_name} of values that an earlier step has changed.")
        self._record_step(step, inputs, dict.fromkeys(range(len(inputs)), np.zeros(1)) | declaration.cut_points)

        user_step = step_name if sklearn_steps.is_user_code(step) else ""
        return [
            inputs[index]._replace(
                name=name,
                is_raw=inputs[index].is_raw and is_unchanged,
                is_binned=inputs[index].is_binned or index in declaration.cut_points,
                user_step=inputs[index].user_step or user_step,
            )
            for index, is_unchanged, name in outputs
        ]


def _select_inputs(transformer: Any, columns: Any, inputs: list[ColumnLineage]) -> list[ColumnLineage]:
    names = getattr(transformer, "feature_names_in_", None)
    indices = pd.Series(range(len(inputs)), index=names)
    keys = [columns.start, columns.stop] if isinstance(columns, slice) else list(np.ravel(columns))
    by_name = any(isinstance(key, str) for key in keys)
    selected = (indices.loc if by_name else indices.iloc)[columns if isinstance(columns, slice) else keys]
    return [inputs[index]._replace(name=None if names is None else names[index]) for index in selected]
