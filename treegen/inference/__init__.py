"""Prediction for tables, encoded columns and single records."""
