"""Parsing the numbers, dates and missing-value markers in text columns."""
