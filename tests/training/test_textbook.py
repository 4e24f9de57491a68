"""Known gains and trees for the textbook tables."""

import pytest

import treegen
from tests.support import EXAMPLES

LOAN = EXAMPLES / "loan.csv"
SHAPES = EXAMPLES / "shapes.csv"


def test_loan_gains_match_textbook():
    gains = treegen.gains(LOAN, target="是否放贷")
    assert gains.attrs == pytest.approx({"rows": 15, "entropy": 0.9710, "gini": 0.4800}, abs=5e-5)
    metrics = gains[["conditional_entropy", "gain", "split_information", "gain_ratio", "gini", "gini_two_way"]]
    assert metrics.round(4).T.to_dict("list") == {
        "年龄": [0.8879, 0.0830, 1.5850, 0.0524, 0.4267, 0.4400],
        "有工作": [0.6473, 0.3237, 0.9183, 0.3524, 0.3200, 0.3200],
        "有房子": [0.5510, 0.4200, 0.9710, 0.4325, 0.2667, 0.2667],
        "信誉": [0.6080, 0.3630, 1.5656, 0.2319, 0.2844, 0.3200],
    }


@pytest.mark.parametrize("where", [{"有房子": "否"}, "有房子=否", ["有房子 != 是"]])
def test_loan_gains_on_filtered_rows_match_textbook(where):
    gains = treegen.gains(LOAN, target="是否放贷", where=where)
    assert (gains.attrs["rows"], round(gains.attrs["entropy"], 4)) == (9, 0.9183)
    assert gains["gain"][["年龄", "有工作", "信誉"]].round(4).tolist() == [0.2516, 0.9183, 0.4739]


@pytest.mark.parametrize("algorithm", ["id3", "c45", "cart", "auto"])
def test_loan_tree_matches_textbook(algorithm):
    model = treegen.train(LOAN, target="是否放贷", algorithm=algorithm)
    assert model.to_dict() == {"有房子": {"否": {"有工作": {"否": "否", "是": "是"}}, "是": "是"}}


def test_shapes_gains_and_tree_match_textbook():
    gains = treegen.gains(SHAPES, target="colour")
    assert round(gains.attrs["entropy"], 4) == 0.9183
    assert gains["gain"].round(4).to_dict() == {"motion": 0.2516, "Bold": 0.0441, "Shape": 0.4591}
    assert gains["best_cut"]["Shape"] == "Shape is 0"
    tree = treegen.train(SHAPES, target="colour", algorithm="id3").to_dict()
    assert tree == {"Shape": {"<= 0.5": {"motion": {"<= 0.5": "red", "> 0.5": "blue"}}, "> 0.5": "blue"}}


@pytest.mark.parametrize(("algorithm", "n_leaves"), [("id3", 9), ("c45", 4)])
def test_contact_lenses_tree_has_expected_leaf_count(algorithm, n_leaves):
    assert treegen.train(EXAMPLES / "contact-lenses.csv", "contact-lenses", algorithm=algorithm).n_leaves == n_leaves


def test_regression_gains_match_expected_values():
    gains = treegen.gains({"x": [1, 2, 3, 4], "y": [0.5, 0.5, 2.5, 4.5]}, target="y")
    assert gains.loc["x"].to_dict() == {"squared_error": 0.5, "gain": 2.25, "best_cut": "x ≤ 2.5"}
