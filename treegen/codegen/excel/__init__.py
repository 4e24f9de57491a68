"""A model as an Excel workbook with live formulas. It needs openpyxl, which is imported only here."""
