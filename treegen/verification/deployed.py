"""Loading of deployed files as artifacts, and probes for conditions that an edit may have added to them."""

import math
import random
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from treegen.codegen.backend import get_template_loader
from treegen.codegen.file_header import extract_code, find_fingerprint, parse_file_header
from treegen.codegen.render import GeneratedArtifact
from treegen.codegen.sql.dialects import DIALECTS, get_dialect
from treegen.codegen.sql.identifiers import decode_source_settings
from treegen.errors import FileError, OptionError
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Feature
from treegen.model.values import InvalidValueError
from treegen.options import EmitOptions
from treegen.utils.logging import log_warning
from treegen.utils.output import StrPath
from treegen.verification.batches import ArtifactRunError
from treegen.verification.probes import ProbeRow
from treegen.verification.rule_probes import create_probe_generator
from treegen.verification.runners.json_rules import has_strict_flag
from treegen.verification.sql_rewriting import replace_source_table

_NUMBER_LITERAL = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?")
_STRING_LITERAL = re.compile(r""""([^"\\]*)"|'([^'\\]*)'""")
_MAX_LITERALS = 60
_MAX_LEAVES = 100
_N_MIXED_ROWS = 2_000


def read_artifact(model: Ensemble, path: StrPath, dialect: str | None, options: EmitOptions) -> GeneratedArtifact:
    """Read the file at `path`. Its header line identifies the backend or, without a header, its suffix does."""
    binary = None
    try:
        content = Path(path).read_bytes()
        if Path(path).suffix.lower() == ".xlsx":
            from treegen.codegen.excel.cells import describe_workbook
            from treegen.verification.runners.workbook import load_workbook

            binary = content
            source = describe_workbook(load_workbook(content, str(path)))
        else:
            source = extract_code(content.decode("utf-8"))
    except (OSError, UnicodeError) as error:
        raise FileError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}.") from None
    if (fingerprint := find_fingerprint(source)) not in (None, model.fingerprint):
        log_warning(f"{path} was generated from model {fingerprint}, but this model is {model.fingerprint}.")
    header = parse_file_header(source)
    name = header.backend_name if header else _infer_backend_name(Path(path), source, options)
    backend = get_template_loader(options.templates).load_backend(name)
    settings = header.settings if header else {}
    if backend.view == "sql":
        name_dialect = next((part for part in Path(path).name.lower().split(".") if part in DIALECTS), None)
        dialect = get_dialect(settings.get("dialect") or dialect or name_dialect).name
    else:
        dialect = None
        options = options.drop_sql_options()
    header_options: dict[str, Any] = {}
    for option in fields(options):
        if option.name in settings and option.name != "templates":
            text = settings[option.name]
            header_options[option.name] = int(text) if option.type is int and text.isdecimal() else text
    if backend.view == "rules" and has_strict_flag(source):
        header_options["strict"] = True
    if backend.view == "sql":
        header_options |= decode_source_settings(model, settings)
    options = EmitOptions.from_kwargs(options.get_non_defaults() | header_options)
    return GeneratedArtifact(str(path), source, name, backend, dialect, options, binary)


def is_same_code(artifact: GeneratedArtifact, original: str) -> bool:
    """Return whether `artifact` has the text `original`, apart from whitespace and its table and view names."""
    if artifact.backend.view != "sql" or artifact.options.function:
        return artifact.source.split() == original.split()
    try:
        queries = [replace_source_table(item, "t", "output") for item in (artifact, artifact._replace(source=original))]
    except ArtifactRunError:
        return False
    # The comment lines at the top belong to a view's CREATE statement, which replace_source_table removes.
    words = [re.sub(r"\A(\s*--.*\n)*", "", query).split() for query in queries]
    return words[0] == words[1]


def _infer_backend_name(path: Path, source: str, options: EmitOptions) -> str:
    if '"treegen-model"' in source[:200]:
        raise OptionError(f"{path} is a model. Name one model, then the generated files to check against it.")
    loader = get_template_loader(options.templates)
    backends = {name: loader.load_backend(name) for name in loader.list_backends()}
    # Try JSON rules first: of the backends that share a suffix, only that one never writes a header.
    for name in sorted(backends, key=lambda name: backends[name].view != "rules"):
        if Path(backends[name].file).suffix == path.suffix.lower():
            return name
    raise FileError(f"Cannot infer the backend of {path}: it has no treegen header and no known suffix.")


def generate_edit_probes(model: Ensemble, source: str, original: str) -> list[ProbeRow]:
    """Return rows that try the literals on new lines of `source` at many leaves, and mixed with the regular probes."""
    original_lines = {line.strip() for line in original.splitlines()}
    new_lines = [line for line in source.splitlines() if line.strip() not in original_lines]
    generator = create_probe_generator(model)
    rng = random.Random(0)
    leaf_rows = generator.generate_leaf_rows()
    typed_rows = generator.generate_typed_rows()
    leaf_rows = rng.sample(leaf_rows, min(len(leaf_rows), _MAX_LEAVES))
    rows = []
    pools = []
    for position, feature in enumerate(model.inputs):
        candidates = _find_values_near_literals(model, feature, new_lines)
        rows += [[*row[:position], value, *row[position + 1 :]] for value in candidates for row in leaf_rows]
        pools.append((candidates, [row[position] for row in typed_rows]))
    for _ in range(_N_MIXED_ROWS if pools else 0):
        rows.append(
            [rng.choice(literals if literals and rng.random() < 0.5 else defaults) for literals, defaults in pools]
        )
    return rows


def _find_values_near_literals(model: Ensemble, feature: Feature, lines: list[str]) -> list[Any]:
    name = _to_alphanumeric(feature.name)
    text = "\n".join(line for line in lines if name in _to_alphanumeric(line))
    candidates: list[Any] = []
    if feature.value_type == "number":
        for number in map(float, _NUMBER_LITERAL.findall(text)):
            candidates += [number, math.nextafter(number, -math.inf), math.nextafter(number, math.inf)]
    elif feature.value_type != "boolean":
        candidates = [double or single for double, single in _STRING_LITERAL.findall(text)]
    valid_values = []
    for value in dict.fromkeys(candidates):
        try:
            feature.encode(value, model.schema.get_missing_markers(feature))
        except InvalidValueError:
            continue
        if not isinstance(value, str) or value.isprintable():
            valid_values.append(value)
    return valid_values[:_MAX_LITERALS]


def _to_alphanumeric(text: str) -> str:
    """Return the characters that a column name shares with the identifier that a backend derives from it."""
    return re.sub("[^a-z0-9]", "", text.lower())
