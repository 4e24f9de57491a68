"""Workbooks, recalculated by LibreOffice."""

import io
import shutil
import threading

import numpy as np
import openpyxl
import pandas as pd
import pytest

import treegen
from tests import conformance
from tests.support import PENGUINS, assert_verified, require_installed, run_cli, slow
from treegen.errors import UnsupportedModelError
from treegen.verification.batches import RowFailure, build_probe_batch
from treegen.verification.runners.workbook import run_workbook

INEXACT_TABLES = ("extreme numbers", "adversarial text")


@pytest.fixture
def libreoffice():
    require_installed(shutil.which("soffice"), "LibreOffice")


@slow
@pytest.mark.parametrize("name", conformance.TABLES)
def test_conformance(libreoffice, name):
    model, frame = conformance.train_on_table(name)
    if name in INEXACT_TABLES:
        with pytest.raises(UnsupportedModelError, match="Excel"):
            model.emit("excel")
    else:
        assert_verified(model.verify(to="excel", data=frame))


@slow
def test_workbook_is_reproducible_and_verify_detects_edit(libreoffice, tmp_path):
    model = treegen.train(PENGUINS, "sex", algorithm="scorecard", max_rules=5)
    model.save(tmp_path / "model.json")
    assert run_cli("emit", "model.json", "--to", "excel", "-o", "card.xlsx", cwd=tmp_path).returncode == 0
    assert (tmp_path / "card.xlsx").read_bytes() == model.emit("excel")
    (check,) = model.verify(tmp_path / "card.xlsx", data=PENGUINS)
    assert check.status == "verified" and not any(detail.startswith("Edited") for detail in check.details)
    workbook = openpyxl.load_workbook(tmp_path / "card.xlsx")
    workbook["Rules"]["C7"].value += 1
    workbook.save(tmp_path / "card.xlsx")
    assert model.verify(tmp_path / "card.xlsx").failed


def test_user_text_stays_text_and_matches_by_case(libreoffice):
    texts = ["=1+1", "a", "A", '"&1&"', "@x", "é\nb", "a*", "-"]
    frame = pd.DataFrame({"=x": texts * 2, "y": [f"={index}" for index in range(len(texts))] * 2})
    model = treegen.train(frame, "y", algorithm="cart", prune="none")
    workbook = openpyxl.load_workbook(io.BytesIO(model.emit("excel")))
    assert workbook["Score"]["A1"].data_type == "s"
    assert not any(cell.data_type == "f" for row in workbook["Rules"].iter_rows() for cell in row)
    assert_verified(model.verify(to="excel", data=frame))


def test_text_in_numeric_input_is_error(libreoffice):
    model = treegen.train(pd.DataFrame({"x": np.arange(20.0), "y": ["a"] * 10 + ["b"] * 10}), "y", algorithm="cart")
    batch = build_probe_batch(model.ensemble, [[15.0], ["15"]])
    (outputs,) = run_workbook(model.ensemble, model.emit("excel"), [batch], threading.Event())
    assert outputs.predictions[0] == "b" and isinstance(outputs.predictions[1], RowFailure)


def test_thresholds_closer_than_excel_compares_are_refused(tmp_path):
    (tmp_path / "p.policy").write_text(
        "predict y\nif x is above 1.000000000000001 then a\nif x is above 1 then b\notherwise c\n"
    )
    with pytest.raises(UnsupportedModelError, match="cannot tell"):
        treegen.compile(tmp_path / "p.policy").emit("excel")
