"""Binned rows and rules over bins, which the scorecard and rule list learners share."""
