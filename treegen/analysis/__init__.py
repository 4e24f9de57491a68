"""Model inspection: rules, explanations, metrics, plots, drift and diffs."""
