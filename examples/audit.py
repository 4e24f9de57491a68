"""Audit a model: its rules, their metrics on held-out rows, one explanation, and a diff against a retrained model."""

from pathlib import Path

import pandas as pd

import treegen

penguins = pd.read_csv(Path(__file__).parent / "data" / "penguins.csv")
train_rows = penguins[penguins["year"] < 2009]
test_rows = penguins[penguins["year"] == 2009]
model = treegen.train(train_rows, target="species", ignore="year")

print(model.rules(test_rows, sort="support"), end="\n\n")
print(model.evaluate(test_rows, by="sex"), end="\n\n")
print(model.explain(test_rows, row=1), end="\n\n")
print(model.diff(treegen.train(penguins, target="species", ignore="year"), penguins))
model.report("report.html", data=test_rows)
