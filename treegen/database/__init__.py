"""Connections to SQL engines, and aggregation inside them."""
