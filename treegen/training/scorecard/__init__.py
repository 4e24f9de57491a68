"""Scorecard training. docs/scorecards.md describes the method, and fit.py is the entry point.

search.py finds rules: extensions.py screens candidates, ranking.py chooses one, and solver.py fits the points. Then
size_selection.py picks the number of rules, refit.py the integer points, and assembly.py builds the model.
"""
