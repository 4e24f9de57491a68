"""The fields of a template's `model` that trees and ensembles share: names, inputs, classes and literals."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from treegen.codegen import enums, escaping
from treegen.codegen.backend import BackendConfig
from treegen.codegen.ir import AddAction, CallAction, Routine, collect_predicates
from treegen.codegen.node_table import NodeTable, list_known_values
from treegen.codegen.outputs import get_label_kind
from treegen.codegen.predicates import PredicateRenderer, RenderedLine, get_input_kind
from treegen.codegen.reasons import ReasonProgram, lower_reasons
from treegen.errors import LimitError, OptionError, UnsupportedModelError
from treegen.model import values
from treegen.model.captions import describe_model
from treegen.model.ensemble import Ensemble
from treegen.model.formatting import format_value
from treegen.model.formulas import SCORE_FEATURE
from treegen.model.schema import Feature, Label
from treegen.options import EmitOptions

DEFAULT_FUNCTION_NAME = "predict"
_IDENTIFIER_PATTERN = re.compile("[A-Za-z][A-Za-z0-9_]*")


class TemplateInput(NamedTuple):
    name: str
    identifier: str
    kind: str
    comment: str
    refuses_grouped: bool
    plain_name: str  # The column's own name if it is a valid identifier, else empty.
    is_enum: bool = False


class InputSlot(NamedTuple):
    number: int
    input: TemplateInput
    use: str


class RenderedRoutine(NamedTuple):
    name: str
    lines: list[Any]


class TemplateReasons(NamedTuple):
    """The reasons of any model, as weights that `routines` add up for each of `texts`."""

    texts: list[str]
    fallback: str  # The literal for a row that has no other reason, or "".
    tested: list[TemplateInput]
    routines: list[RenderedRoutine]
    blocks: list[list[RenderedLine]]  # The same, for a backend with no nesting. Each answer is `index: weight` pairs.


class ModelContext:
    """The base template context, which docs/templates.md describes. Every string is escaped for the backend."""

    is_sum = False
    as_expressions = False
    decision: ModelContext | None = None

    def __init__(self, model: Ensemble, backend: BackendConfig, options: EmitOptions) -> None:
        _validate_backend_support(model, backend, options)
        self._root = model  # It has the inputs and the predictions.
        self._model = model.scorer if self.is_sum else model  # The part of `model` whose code this context holds.
        self._sets: dict[str, str] = {}
        self._backend = backend
        self.quote_string = escaping.build_string_quoter(backend.strings, backend.escape)
        self.function = options.function or DEFAULT_FUNCTION_NAME
        self.class_name = options.class_name
        self.package = options.package
        self.by_rule = options.has_rule_output and model.is_standalone and not model.inner
        self.is_rule_list = model.rule_list is not None
        self.probabilities = options.probabilities
        self.summary = self._escape_comment(describe_model(model))
        self.label_kind = get_label_kind(model)
        self.type = backend.types.get(self.label_kind, "")
        self.strict = options.strict
        self.n_reasons = options.reasons
        class_names = list(map(str, model.schema.classes)) if self.label_kind == "text" else []
        self.enum = enums.build_label_enum(class_names, list(map(self.quote_string, class_names)))
        self._enum_references = {
            label: backend.label.format_map(member._asdict() | {"FUNCTION": self.function.upper()})
            for label, member in zip(model.schema.classes, self.enum, strict=False)
        }
        self.labels = [self._format_prediction(label) for label in model.schema.classes]
        self.classes = self.labels
        self.class_type = self.type
        self.class_literals = [self.format_label(label) for label in model.scorer.schema.classes]
        if model.inner:
            self.classes = self.class_literals
            class_kind = get_label_kind(model.inner)
            self.class_type = backend.types.get(f"plain_{class_kind}") or backend.types.get(class_kind, "")

        reserved = [*backend.reserved, *self._get_reserved_names()]
        names = escaping.make_identifiers((feature.name for feature in model.inputs), reserved, backend.case)
        self._inputs_by_name = {
            feature.name: self._build_input(feature, name) for feature, name in zip(model.inputs, names, strict=True)
        }
        self.inputs = list(self._inputs_by_name.values())
        self.enums = self._build_category_enums()
        self.numbered = any(feature.has_integer_name for feature in model.inputs)
        self.markers = [self.quote_string(marker) for marker in ("", *model.schema.markers)]
        self.text_markers = [self.quote_string(marker) for marker in ("", *model.schema.text_markers)]
        self.true_spellings = [self.quote_string(text) for text in values.TRUE_STRINGS]
        self.false_spellings = [self.quote_string(text) for text in values.FALSE_STRINGS]
        self.nan_spellings = [self.quote_string(text) for text in values.NAN_STRINGS]
        self.number_pattern = values.NUMBER_PATTERN
        self.date_pattern = values.DATE_PATTERN
        self.month_pattern = values.MONTH_PATTERN
        self.clock_pattern = values.CLOCK_PATTERN
        self.grouped_pattern = values.GROUPED_NUMBER_PATTERN

    def _get_reserved_names(self) -> list[str]:
        """Return the names that a variable for an input would shadow."""
        model = self._root
        if not self._backend.sum.reads_once or (model.is_tree and not self.n_reasons):
            return []
        functions = [f"{self.function}_score"] if model.inner else []
        return [
            self.function,
            *functions,
            "row",
            "points",
            "score",
            "scores",
            "inputs",
            *(["weights", "reasons"] if self.n_reasons else []),
        ]

    def _build_input(self, feature: Feature, identifier: str) -> TemplateInput:
        is_plain = _IDENTIFIER_PATTERN.fullmatch(feature.name) and feature.name not in self._backend.reserved
        return TemplateInput(
            name=self.quote_string(feature.name),
            identifier=identifier,
            kind=get_input_kind(feature),
            comment=self._escape_comment(format_value(feature.name)),
            refuses_grouped=feature.should_reject_grouped,
            plain_name=feature.name if is_plain else "",
            is_enum=bool(self._backend.category) and enums.has_enum(feature),
        )

    def _build_category_enums(self) -> dict[TemplateInput, enums.CategoryEnum]:
        features = [feature for feature in self._root.inputs if self._inputs_by_name[feature.name].is_enum]
        stems = [self._inputs_by_name[feature.name].identifier for feature in features]
        reserved = ["UnseenCategory", self.class_name, escaping.to_pascal_case(self.function)]
        type_names = escaping.make_identifiers((f"{stem}_category" for stem in stems), reserved, "pascal")
        used_constants = {"h", *(member.constant.lower() for member in self.enum)}
        category_enums = {}
        for feature, stem, type_name in zip(features, stems, type_names, strict=True):
            codes = range(len(feature.categories))
            literals = [list(map(self.quote_string, feature.list_aliases([code]))) for code in codes]
            item = self._inputs_by_name[feature.name]
            category_enums[item] = enums.build_category_enum(feature, stem, type_name, literals, used_constants)
        return category_enums

    def format_member(self, item: TemplateInput, member: enums.CategoryMember) -> str:
        fields = member._asdict() | {"type": self.enums[item].name, "FUNCTION": self.function.upper()}
        return self._backend.category.format_map(fields)

    @property
    def _ir_routines(self) -> list[Routine]:
        raise NotImplementedError

    @cached_property
    def table(self) -> NodeTable | None:
        """The node table, which replaces `lines` if the model has more leaves than the backend's `table_above`."""
        limit = self._backend.sum.table_above if self.is_sum else self._backend.table_above
        return NodeTable(self._model, is_sum=self.is_sum) if self._is_above_leaf_limit(limit) else None

    def _is_above_leaf_limit(self, max_leaves: int | None) -> bool:
        """Return False for a scorecard or a rule list: it must stay readable, so it never gets a compact layout."""
        model = self._model
        return max_leaves is not None and model.n_leaves > max_leaves and not (model.has_points or model.rule_list)

    @property
    def slots(self) -> list[InputSlot]:
        features = self._model.schema.features
        slots = self.table.slots if self.table else {}
        inputs = self._inputs_by_name
        return [InputSlot(slot, inputs[features[index].name], encoding) for (index, encoding), slot in slots.items()]

    @cached_property
    def categories(self) -> dict[TemplateInput, list[str]]:
        """The literals of the sorted training categories of each categorical input."""
        return {
            self._inputs_by_name[feature.name]: [self._format_literal(feature, v) for v in list_known_values(feature)]
            for feature in self._root.inputs
            if feature.is_categorical
        }

    @property
    def checked(self) -> list[TemplateInput]:
        """The inputs that strict code checks for unseen categories."""
        if not self.strict:
            return []
        inputs = [item for item in self.inputs if item.kind in ("text", "code")]
        max_count = self._backend.most_categories
        n_categories = sum(len(self.categories[item]) for item in inputs if not item.is_enum)
        if max_count and n_categories > max_count:
            raise LimitError(f"--strict needs {n_categories:,} categories; this backend holds at most {max_count:,}.")
        return inputs

    @cached_property
    def tested(self) -> list[TemplateInput]:
        """The inputs that the code reads. Merging equal rules can leave some out."""
        if self.table or self.as_expressions:
            return [self._inputs_by_name[feature.name] for feature in self._model.inputs]
        return self._list_tested_inputs(self._ir_routines)

    def _list_tested_inputs(self, routines: list[Routine]) -> list[TemplateInput]:
        names = {p.feature.name for p in collect_predicates(routines) if p.feature is not SCORE_FEATURE}
        return [item for name, item in self._inputs_by_name.items() if name in names]

    @cached_property
    def _reason_program(self) -> ReasonProgram:
        backend = self._backend
        return lower_reasons(self._root, self.n_reasons, backend.max_nesting, backend.sum.routine_size)

    @cached_property
    def weighted_reasons(self) -> TemplateReasons:
        syntax = self._backend.sum
        program = self._reason_program
        renderer = self._build_renderer({"any": "{identifier}"} if syntax.reads_once else self._backend.read)

        def list_weights(action: AddAction) -> list[tuple[int, float]]:
            weights = [pair for pair in enumerate(action.amounts, action.first_score) if pair[1]]
            return weights or [(action.first_score, 0.0)]

        def format_statements(action: AddAction | CallAction) -> list[str]:
            if isinstance(action, CallAction):
                name = f"reasons{action.routine_index + 1}"
                return [syntax.reason_call.format(routine=name, Routine=name.title(), function=self.function)]
            return [
                syntax.add.format(score=f"weights[{index}]", operator="-=" if weight < 0 else "+=", amount=abs(weight))
                for index, weight in list_weights(action)
            ]

        def format_pairs(action: AddAction) -> str:
            return ", ".join(f"{index}: {weight!r}" for index, weight in list_weights(action))

        routines = []
        for number, blocks in enumerate(program.routines, 1):
            lines = [
                line for block in blocks for line in renderer.render_statements(block, syntax.blocks, format_statements)
            ]
            routines.append(RenderedRoutine(f"reasons{number}", lines))
        flat_blocks = [] if self._backend.max_nesting else program.routines[0]
        return TemplateReasons(
            list(map(self.quote_string, program.texts)),
            "" if program.fallback is None else self.quote_string(program.fallback),
            self._list_tested_inputs(program.routines),
            routines,
            [renderer.render_lines(block, format_pairs) for block in flat_blocks],
        )

    @property
    def _parsed_inputs(self) -> list[TemplateInput]:
        tested = {*self.tested, *(self.decision.tested if self.decision else ())}
        tested.update(self._list_tested_inputs(self._reason_program.routines) if self.n_reasons else ())
        return [item for item in self.inputs if self.strict or item in tested]

    @cached_property
    def reads(self) -> set[str]:
        return {"enum" if item.is_enum else item.kind for item in self._parsed_inputs}

    @property
    def grouped(self) -> list[str]:
        return [item.name for item in self._parsed_inputs if item.refuses_grouped]

    @property
    def longest_text(self) -> int:
        """The UTF-8 length in bytes of the longest class label or category."""
        model = self._root
        texts = [category for feature in model.inputs for category in feature.category_codes]
        texts += [*model.schema.classes, *model.scorer.schema.classes, *model.settings.reason_texts.values()]
        texts += self._reason_program.texts if self.n_reasons else []
        return max((len(str(text).encode()) for text in texts), default=0)

    def format_label(self, label: Label) -> str:
        if isinstance(label, bool):
            return self._backend.booleans[label]
        if isinstance(label, int):
            return f"{label}{self._backend.types.get('integer_suffix', '') if abs(label) >= 2**31 else ''}"
        return self.quote_string(label) if isinstance(label, str) else repr(label)

    def _format_prediction(self, label: Label) -> str:
        return self._enum_references.get(label) or self.format_label(label)

    def _escape_comment(self, text: str) -> str:
        return escaping.escape_comment(text, self._backend.strings)

    def _format_operand(self, feature: Feature, value: Any) -> str:
        item = self._inputs_by_name.get(feature.name)
        if item and item.is_enum and feature is not SCORE_FEATURE:
            return self.format_member(item, self.enums[item].members[feature.category_codes[value]])
        return self._format_literal(feature, value)

    def _format_missing_member(self, feature: Feature) -> str:
        item = self._inputs_by_name.get(feature.name)
        return self.format_member(item, self.enums[item].missing) if item in self.enums else ""

    def _format_literal(self, feature: Feature, value: Any) -> str:
        backend = self._backend
        if feature.value_type == "date":
            text = values.format_date(value)
            utc = self.quote_string(values.to_datetime(value).isoformat() + "Z")
            return backend.date.format(iso=self.quote_string(text), utc=utc, date=text, seconds=value)
        if feature.value_type == "month":
            text = values.format_month(value)
            return backend.month.format(text=self.quote_string(text), number=int(text.replace("-", "")))
        if feature.value_type == "clock":
            arithmetic = _format_seconds_expression(value)
            return backend.clock.format(seconds=int(value), arithmetic=arithmetic, clock=values.format_clock(value))
        if feature.kind == "boolean":
            return backend.booleans[int(value)]
        if isinstance(value, str):
            return self.quote_string(value)
        is_short = abs(value) < 2**31 and not backend.decimal_points  # Larger literals overflow a C or Java int.
        return values.format_number(value) if is_short else repr(float(value))

    def _build_renderer(self, read_formats: dict[str, str]) -> PredicateRenderer:
        markers = ", ".join(dict.fromkeys([*self.markers, *self.nan_spellings]))
        fields = {"gaps": ", ".join(self.text_markers), "markers": markers, "function": self.function}
        references = {}
        for name, item in self._inputs_by_name.items():
            format_string = read_formats.get("enum" if item.is_enum else item.kind, read_formats.get("any"))
            if format_string is None and item.kind in ("month", "clock"):
                raise UnsupportedModelError(f"This backend cannot read a {item.kind}, such as the column {name!r}.")
            references[name] = (format_string or "row[{name}]").format_map(item._asdict() | fields)
        score_reference = read_formats.get("score", "score").format(score=self._root.scorer.event_score_index)
        return PredicateRenderer(
            self._backend.tests,
            self._backend.indent,
            lambda feature: score_reference if feature is SCORE_FEATURE else references[feature.name],
            self._format_operand,
            fields,
            self._backend.set,
            self._sets,
            self._escape_comment,
            {name for name, item in self._inputs_by_name.items() if item.is_enum},
            self._format_missing_member,
        )

    @cached_property
    def routines(self) -> list[RenderedRoutine]:
        raise NotImplementedError

    @property
    def lines(self) -> list[Any]:
        return self.routines[0].lines

    @property
    def sets(self) -> list[tuple[str, str]]:
        """The constants for long category lists. Rendering the routines collects them."""
        for context in filter(None, (self, self.decision)):
            _ = context.table or context.routines
        _ = self.n_reasons and self.weighted_reasons
        return [(name, items) for items, name in self._sets.items()]


def _format_seconds_expression(seconds: float) -> str:
    """Format `seconds` as arithmetic: 18:30 is `18 * 3600 + 30 * 60`."""
    minutes, second = divmod(int(abs(seconds)), 60)
    parts = {f"{minutes // 60} * 3600": minutes // 60, f"{minutes % 60} * 60": minutes % 60, f"{second}": second}
    text = " + ".join(part for part, count in parts.items() if count) or "0"
    if abs(seconds) >= 2**31:
        return repr(float(seconds))
    return f"-({text})" if seconds < 0 else text


def _validate_backend_support(model: Ensemble, backend: BackendConfig, options: EmitOptions) -> None:
    for name in (
        options.function or DEFAULT_FUNCTION_NAME,
        options.class_name,
        *(options.package.split(".") if options.package else ()),
    ):
        if not _IDENTIFIER_PATTERN.fullmatch(name) or name in backend.reserved or name in backend.reserved_names:
            raise OptionError(f"{name!r} cannot be the name of a function, class or package in this backend.")
    for feature in model.inputs:
        if backend.refused_names and re.search(backend.refused_names, feature.name):
            raise UnsupportedModelError(f"This backend cannot name column {feature.name!r}. Rename it and retrain.")
    if model.is_standalone:
        check_backend_limit(backend.most_leaves, model.n_leaves, "leaves")
    if model.inner or not model.is_standalone:
        check_backend_limit(backend.sum.most_leaves, model.scorer.n_leaves, "leaves")
        check_backend_limit(backend.sum.most_inputs, len(model.inputs), "inputs")


def check_backend_limit(max_count: int | None, count: int, unit: str) -> None:
    if max_count and count > max_count:
        raise LimitError(f"This backend holds at most {max_count:,} {unit}, and the model has {count:,}.")
