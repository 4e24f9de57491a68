"""The time to decide claims about a scorecard, 200 ordered rules and 100 boosted trees."""

import tempfile
from pathlib import Path

import lightgbm
import numpy as np

import treegen
from benchmarks.accuracy import load_rdataset
from benchmarks.measure import format_duration, measure_time


def time_claims(label, model, claims):
    timed = [measure_time(lambda claim=claim: model.prove(claim)[0], max_runs=3) for claim in claims]
    statuses = ", ".join(result.status for _, result in timed)
    yield {"model": label, "claims": statuses, "slowest": format_duration(max(seconds for seconds, _ in timed))}


def compile_random_rules(n_rules):
    rng = np.random.default_rng(0)
    lines = ["predict decision", "if x0 is below 5 then decline"]
    for _ in range(n_rules - 2):
        first, second, third = rng.choice(np.arange(1, 20), 3, replace=False)
        low, high, value = rng.integers(5, 40), rng.integers(60, 95), rng.integers(100)
        conditions = f"x{first} is below {low} and x{second} is above {high} and x{third} is {value}"
        lines.append(f"if {conditions} then {rng.choice(['approve', 'refer'])}")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "rules.policy").write_text("\n".join([*lines, "otherwise refer\n"]))
        return treegen.compile(Path(directory, "rules.policy"))


def run_suite():
    frame = load_rdataset("modeldata", "credit_data", "Status")
    card = treegen.train(frame, "Status", algorithm="scorecard", monotone={"Income": "down"})
    claims = ["if Records is no and Seniority is above 30 then the probability is below 0.95"]
    claims += ["the probability never rises with Income", "Assets has no effect"]
    yield from time_claims(f"scorecard, {card.n_rules} rules", card, claims)

    claims = ["if x0 is below 3 then decline", "if x0 is above 9 then not approve", "x7 has no effect"]
    yield from time_claims("200 ordered rules", compile_random_rules(200), claims)

    inputs = frame.drop(columns="Status")
    inputs = inputs.astype(dict.fromkeys(inputs.select_dtypes(exclude="number"), "category"))
    estimator = lightgbm.LGBMClassifier(n_estimators=100, num_leaves=31, verbose=-1).fit(inputs, frame["Status"])
    ensemble = treegen.from_lightgbm(estimator, "Status", data=inputs)
    conditions = "if Records is no and Seniority is above 20 then"
    claims = [f"{conditions} the score is at least {bound}" for bound in (-6, -8, -12)]
    yield from time_claims("100 trees of 31 leaves", ensemble, [*claims, "the score never falls with Income"])
