"""Recalculation of a workbook by LibreOffice, with test rows in its input sheet."""

import io
import math
import zipfile
from threading import Event
from typing import Any

import numpy as np
import openpyxl
from openpyxl.formula.translate import Translator

from treegen.codegen.backend import HarnessConfig
from treegen.codegen.excel import cells
from treegen.codegen.excel.workbook import N_INPUT_ROWS, build_output_names
from treegen.errors import FileError
from treegen.model.ensemble import Ensemble
from treegen.model.schema import Feature
from treegen.model.values import SECONDS_PER_DAY
from treegen.verification.batches import ArtifactOutputs, ArtifactRunError, RowFailure, TestBatch
from treegen.verification.runners.toolchain import read_toolchain_version, run_commands

MAX_USER_ROWS = 2_000
DETAIL = (
    "Limited: LibreOffice ran it, and Excel did not. Numbers are compared to the 15 digits that it saves. Values that "
    f"no cell can hold are left out, as are rows of data after the first {MAX_USER_ROWS:,}."
)
_SAVED_PRECISION = 1e-14
_LIBREOFFICE = HarnessConfig(
    harness="",
    # A profile of its own keeps it from passing the job to a LibreOffice that is already open.
    commands=[
        [
            "soffice",
            "-env:UserInstallation={directory_uri}/profile",
            "--headless",
            "--convert-to",
            "xlsx",
            "--outdir",
            "out",
            "{file}",
        ]
    ],
    version=["soffice", "--version"],
)


def find_libreoffice() -> str:
    return " ".join(read_toolchain_version(_LIBREOFFICE).split()[:2])


def load_workbook(content: bytes, name: str, *, data_only: bool = False) -> Any:
    try:
        return openpyxl.load_workbook(io.BytesIO(content), data_only=data_only)
    except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError, OSError) as error:
        raise FileError(f"Cannot read {name}: it is not an Excel workbook.") from error


def select_rows(model: Ensemble, batch: TestBatch) -> TestBatch:
    """Return the rows of `batch` whose values all fit in a cell."""
    batch = batch.take(np.arange(min(len(batch), MAX_USER_ROWS))) if batch.table else batch
    fits = [all(map(cells.can_hold, row)) for row in _list_cell_values(model, batch)]
    return batch.take(np.flatnonzero(fits))


def _list_cell_values(model: Ensemble, batch: TestBatch) -> list[list[Any]]:
    columns = [
        [
            _to_cell_value(feature, *pair)
            for pair in zip(batch.columns[feature.name], batch.expected.columns[index].tolist(), strict=True)
        ]
        for index, feature in zip(model.input_indices, model.inputs, strict=True)
    ]
    return [[column[row] for column in columns] for row in range(len(batch))]


def _to_cell_value(feature: Feature, value: Any, encoded: float) -> Any:
    """Return what a cell holds for `value`, or infinity if none can. A time is a number of days."""
    if math.isnan(encoded):
        return value if isinstance(value, str) and value else None
    if not feature.time_scale:
        return value
    if feature.value_type == "clock":
        return encoded / SECONDS_PER_DAY
    if feature.value_type == "month":
        encoded = float(np.datetime64(int(encoded) - 1970 * 12, "M").astype("datetime64[s]").astype(np.int64))
    serial = encoded / SECONDS_PER_DAY + cells.UNIX_EPOCH_SERIAL
    return serial if serial >= cells.FIRST_SERIAL_DATE else math.inf


def run_workbook(model: Ensemble, content: bytes, batches: list[TestBatch], cancelled: Event) -> list[ArtifactOutputs]:
    workbook = load_workbook(content, "the workbook")
    sheet = workbook.worksheets[0]
    headings = [cell.value for cell in sheet[1]]
    names = build_output_names(model)
    if absent := [
        name for name in (*(feature.name for feature in model.inputs), *names.names) if (name or None) not in headings
    ]:
        raise ArtifactRunError(f"The first sheet has no column {absent[0]!r}.")
    input_columns = [headings.index(feature.name or None) + 1 for feature in model.inputs]
    rows = [row for batch in batches for row in _list_cell_values(model, batch)]
    translators = {cell.column: Translator(cell.value, cell.coordinate) for cell in sheet[2] if cell.data_type == "f"}
    for number, row in enumerate(rows, 2):
        for column, value in zip(input_columns, row, strict=True):
            cells.write_value(sheet.cell(number, column), value)
        for column, translator in translators.items() if number > N_INPUT_ROWS + 1 else ():
            sheet.cell(number, column).value = translator.translate_formula(row_delta=number - 2)

    files = {"book.xlsx": cells.save_workbook(workbook)}
    saved = run_commands(_LIBREOFFICE, files, "book.xlsx", cancelled, output_file="out/book.xlsx")
    sheet = load_workbook(saved, "LibreOffice's result", data_only=True).worksheets[0]
    results = sheet.iter_rows(min_row=2, max_col=max(map(headings.index, names.names)) + 1)
    outputs = []
    for batch in batches:
        batch_rows = [next(results) for _ in range(len(batch))]
        columns = {name: [_read_result(row[headings.index(name)]) for row in batch_rows] for name in names.names}
        outputs.append(_collect_outputs(model, columns, batch))
    return outputs


def _read_result(cell: Any) -> Any:
    return RowFailure(cell.value) if cell.data_type == "e" else cell.value


def _collect_outputs(model: Ensemble, columns: dict[str, list[Any]], batch: TestBatch) -> ArtifactOutputs:
    names = build_output_names(model)

    def restore_digits(actual: list[Any], expected: list[Any]) -> list[Any]:
        return [
            right
            if isinstance(right, float)
            and isinstance(left, int | float)
            and math.isclose(left, right, rel_tol=_SAVED_PRECISION)
            else left
            for left, right in zip(actual, expected, strict=True)
        ]

    def collect_rows(group: list[str], expected: Any) -> list[Any] | None:
        restored = [restore_digits(columns[name], expected[:, index].tolist()) for index, name in enumerate(group)]
        return list(zip(*restored, strict=True)) if group else None

    return ArtifactOutputs(
        restore_digits(columns[names.prediction], batch.expected.labels.tolist()),
        columns[names.rule] if names.rule else None,
        collect_rows(names.scores, batch.expected.scores),
        collect_rows(names.probabilities, batch.expected.probabilities),
        reason_texts=columns[names.reason] if names.reason else None,
    )
