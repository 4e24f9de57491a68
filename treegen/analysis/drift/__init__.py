"""Detecting drift between a model's training rows and new rows."""
