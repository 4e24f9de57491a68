"""Metrics that training and analysis share."""
