"""Truncating a long category list hides neither a condition nor a difference."""

from treegen.analysis.tables import truncate_lists

SHOPS, ITEMS = (", ".join(f"{word}{number}" for number in range(100)) for word in ("shop", "item"))


def test_truncation_keeps_every_condition():
    line = truncate_lists(f"+5 if shop is one of {SHOPS} and age > 40 and item is one of {ITEMS} (or new, or missing)")
    assert line.count("… 84 more …") == 1
    assert "shop14, … 84 more …, shop99 and age > 40 and item is one of item0, item1, " in line
    assert line.endswith("… 83 more …, item99 (or new, or missing)")


def test_truncation_keeps_category_absent_from_other_line():
    old = f"shop is one of {SHOPS}"
    new = f"shop is one of {SHOPS.replace('shop50, ', '')}"
    assert "shop14, shop50, … 83 more …" in truncate_lists(old, new)
    assert "shop14, … 83 more …" in truncate_lists(new, old)
