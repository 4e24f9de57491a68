"""Score rows in the database: create a view, and verify the SQL on the stored table."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pandas as pd

import treegen

penguins = pd.read_csv(Path(__file__).parent / "data" / "penguins.csv")
model = treegen.train(penguins, target="species")

with tempfile.TemporaryDirectory() as directory, closing(sqlite3.connect(f"{directory}/zoo.db")) as connection:
    penguins.drop(columns="species").to_sql("birds", connection, index=False)
    connection.execute(model.emit("sql", dialect="sqlite", table="birds", view="scored_birds", probabilities=True))
    for species, row_count in connection.execute("SELECT prediction, COUNT(*) FROM scored_birds GROUP BY 1"):
        print(species, row_count)

    (check,) = model.verify(db=f"sqlite:///{directory}/zoo.db", table="birds")
    print(f"{check.status} on {check.engine}: {check.differing} of {check.rows} rows differ")
