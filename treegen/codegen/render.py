"""The entry point of code generation: render a model as the source text of one backend."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from treegen.codegen.backend import BackendConfig, TemplateLoader, get_template_loader
from treegen.codegen.context import build_model_context
from treegen.codegen.file_header import format_file_header
from treegen.codegen.json_rules import build_rules_context
from treegen.codegen.outputs import validate_output_options
from treegen.codegen.sql import query
from treegen.codegen.sql.dialects import get_dialect
from treegen.errors import OptionError, UnsupportedModelError
from treegen.model.ensemble import Ensemble
from treegen.options import EmitOptions
from treegen.utils.gc import pause_gc

# The file header records these, so that `verify` knows how to call the code.
_HEADER_OPTIONS = (
    "function", "class_name", "package", "probabilities", "rule_number", "column", "expression", "strict", "reasons",
    "score",
)  # fmt: skip


class GeneratedArtifact(NamedTuple):
    file_name: str
    source: str
    backend_name: str
    backend: BackendConfig
    dialect: str | None
    options: EmitOptions
    binary: bytes | None = None  # The file, if it is not text. `source` then describes it.

    @property
    def content(self) -> str | bytes:
        return self.binary or self.source


_CONTEXT_BUILDERS: dict[str, Callable[[Ensemble, GeneratedArtifact], dict[str, Any]]] = {
    "program": lambda model, artifact: {"model": build_model_context(model, artifact.backend, artifact.options)},
    "sql": lambda model, artifact: query.build_sql_context(model, get_dialect(artifact.dialect), artifact.options),
    "rules": lambda model, artifact: build_rules_context(model, strict=artifact.options.strict),
}


@pause_gc()
def render_artifact(
    model: Ensemble, backend_name: str, dialect: str | None, options: EmitOptions, **overrides: Any
) -> GeneratedArtifact:
    """Render `model` for a backend. `overrides` replace fields of its `BackendConfig`."""
    loader = get_template_loader(options.templates)
    backend = msgspec.structs.replace(loader.load_backend(backend_name), **overrides)
    if backend.view != "sql" and (sql_options := ["dialect"] if dialect else list(options.get_sql_options())):
        raise OptionError(f"--{sql_options[0].replace('_', '-')} is for SQL, not for {backend_name}.")
    if options.reasons and backend.view != "sql" and not loader.has_template(f"{backend_name}/reasons.j2"):
        cause = ": it has no reasons.j2" if options.templates else ""
        raise OptionError(f"Backend {backend_name} does not support --reasons{cause}.")
    if inapplicable := find_inapplicable_options(loader, backend_name, options):
        raise OptionError(f"--{inapplicable[0].replace('_', '-')} does not apply to backend {backend_name}.")
    options = _resolve_options(model, backend, options)
    if backend.view == "sql":
        dialect = get_dialect(dialect).name
    elif options.strict and not backend.checks_inputs:
        raise OptionError(f"Backend {backend_name} cannot check its inputs, so it does not take --strict.")
    elif options.reasons:
        options = replace(options, rule_number=model.is_standalone)

    file_name = format_file_name(backend, dialect, options)
    artifact = GeneratedArtifact(file_name, "", backend_name, backend, dialect, options)
    if backend.view == "workbook":
        return _render_workbook(model, artifact)
    template = _select_template(model, loader, backend_name, backend)
    settings = {"dialect": dialect} if dialect else {}
    settings |= {name: value for name, value in options.get_non_defaults().items() if name in _HEADER_OPTIONS}
    if dialect:
        settings |= query.build_header_settings(model, get_dialect(dialect), options)
    context = _CONTEXT_BUILDERS[backend.view](model, artifact) | {
        "stamp": format_file_header(model, backend_name, settings)
    }
    source = loader.render_template(template, context)
    if dialect:
        query.check_statement_size(source, get_dialect(dialect), options)
    return artifact._replace(source=source)


def _render_workbook(model: Ensemble, artifact: GeneratedArtifact) -> GeneratedArtifact:
    from treegen.codegen.excel.cells import describe_workbook, save_workbook
    from treegen.codegen.excel.workbook import build_workbook

    header = format_file_header(model, artifact.backend_name, {})
    workbook = build_workbook(model, artifact.backend.tests, header)
    return artifact._replace(source=describe_workbook(workbook), binary=save_workbook(workbook, header))


def _select_template(model: Ensemble, loader: TemplateLoader, backend_name: str, backend: BackendConfig) -> str:
    if model.inner and backend.decision is None:
        if backend.strings in ("dot", "mermaid"):  # A diagram shows only the rules.
            return f"{backend_name}/main.j2"
        raise UnsupportedModelError(f"Backend {backend_name} takes no policy: its target.toml has no [decision] table.")
    template = f"{backend_name}/main.j2" if model.is_standalone and not model.inner else f"{backend_name}/sum.j2"
    if not loader.has_template(template):
        raise UnsupportedModelError(f"Backend {backend_name} is for one tree: it has no template {template}.")
    return template


def find_inapplicable_options(loader: TemplateLoader, backend_name: str, options: EmitOptions) -> list[str]:
    """Return the names of the options that are set in `options`, and that the backend would ignore."""
    backend = loader.load_backend(backend_name)
    names = list(backend.unused_options)
    if backend.view != "sql":
        names += options.get_sql_options()
        if not loader.has_template(f"{backend_name}/reasons.j2"):
            names.append("reasons")
    return [name for name in options.get_non_defaults() if name in names]


def format_file_name(backend: BackendConfig, dialect: str | None, options: EmitOptions) -> str:
    return backend.file.format(dialect=dialect, class_name=options.class_name)


def _resolve_options(model: Ensemble, backend: BackendConfig, options: EmitOptions) -> EmitOptions:
    """Validate `options` and add implied outputs, such as probabilities if every leaf predicts the same class."""
    validate_output_options(model, options)
    if not backend.has_exp and (model.inner or not model.is_standalone):
        if model.transform.link == "exp":
            raise UnsupportedModelError("This backend has no exp, which a model with link='exp' needs.")
        if options.probabilities:
            raise UnsupportedModelError("This backend has no exp, so it outputs scores but not --probabilities.")
    if backend.view == "sql":
        options = replace(options, expression=options.expression or options.function is not None)
        options = query.with_implied_outputs(model, options)
    if model.has_constant_label and backend.gives_probabilities and not options.expression:
        return replace(options, probabilities=True)
    return options
