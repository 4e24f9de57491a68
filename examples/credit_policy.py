"""A lending policy from training to monitoring: train a scorecard, put rules around it, and deploy one query.

The data is synthetic (see `generate_applicants`), so the results say nothing about real lending.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

import treegen


def generate_applicants(n_rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "age": rng.integers(17, 75, n_rows),
            "income": rng.lognormal(10.5, 0.5, n_rows).round(-2),
            "debt_percent": (100 * rng.beta(2, 5, n_rows)).round(1),
            "housing": rng.choice(["owns", "rents", "with family"], n_rows, p=[0.5, 0.4, 0.1]),
        }
    )
    log_odds = (
        -3 + 0.05 * rows["debt_percent"] - 1.2 * np.log(rows["income"] / 36_000) + 0.8 * (rows["housing"] == "rents")
    )
    return rows.assign(outcome=np.where(rng.random(n_rows) < 1 / (1 + np.exp(-log_odds)), "bad", "good"))


POLICY = """
predict decision
use model "card.json"

if age is below 18 then decline because "R01 Under age"
if debt_percent is above 70 or income is missing then decline because "R02 Affordability"
if the probability is below 0.2 then approve
if the probability is below 0.35 and housing is owns then refer because "R03 Manual review"
otherwise decline because "R04 Score"
"""

# Train a scorecard in which risk never rises with income.
history = generate_applicants(8_000, seed=0)
card = treegen.train(history, "outcome", algorithm="scorecard", event="bad", monotone={"income": "down"}, max_rules=8)
card.save("card.json")

# Compile the knock-out rules and the score bands around it, and see what each decision costs.
Path("credit.policy").write_text(POLICY, "utf-8")
policy = treegen.compile("credit.policy", data=history)
print(policy, policy.rules(), sep="\n\n", end="\n\n")

# Deploy the whole decision as one query, and verify it on the rows in the database.
this_month = generate_applicants(2_000, seed=1).drop(columns="outcome")
with closing(sqlite3.connect("loans.db")) as connection:
    this_month.to_sql("applications", connection, index=False, if_exists="replace")
    connection.executescript(policy.emit("sql", dialect="sqlite", table="applications", view="decisions", reasons=2))
    print(pd.read_sql("SELECT * FROM decisions WHERE prediction = 'decline' LIMIT 3", connection), end="\n\n")
assert policy.verify(db="sqlite:///loans.db", table="applications", reasons=2).ok

# Monitor. The database aggregates the rows. Then simulate an upstream change from percentages to fractions.
assert not policy.monitor(db="sqlite:///loans.db", table="applications").drifted
print(policy.monitor(this_month.assign(debt_percent=this_month["debt_percent"] / 100)))
