"""Importers for LightGBM, XGBoost and scikit-learn models."""
