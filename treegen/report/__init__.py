"""A self-contained HTML report on a model. It contains no rows of any table."""

from treegen.report.components import ReportData
from treegen.report.form import render_scoring_script
from treegen.report.page import render_report

__all__ = ["ReportData", "render_report", "render_scoring_script"]
