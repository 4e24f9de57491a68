"""Embed a classifier in an app: build once, then ship one file that needs only the standard library."""

import runpy
import tempfile
from pathlib import Path

import treegen

with tempfile.TemporaryDirectory() as output_directory:
    result = treegen.build(Path(__file__).parent / "data" / "penguins.csv", "species", output_directory)
    assert not result.checks.failed

    # In the app, this is `from predict import predict`.
    predict = runpy.run_path(f"{output_directory}/predict.py")["predict"]

# Values may be numbers, or strings as a web form sends them. An empty string is a missing value.
record = {"island": "Biscoe", "bill_length_mm": "47.5", "bill_depth_mm": "15", "flipper_length_mm": "218"}
print(predict(record | {"body_mass_g": "", "sex": "", "year": ""}))
