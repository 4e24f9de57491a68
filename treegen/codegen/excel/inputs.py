"""Formulas that read an input cell as one type: "" if it is missing, and #N/A if it is of the wrong kind."""

from collections.abc import Iterable

from treegen.codegen.excel.cells import FIRST_SERIAL_DATE
from treegen.model.values import FALSE_STRINGS, SECONDS_PER_DAY, TRUE_STRINGS

NUMBER_FORMATS = {"text": "@", "date": "yyyy-mm-dd", "month": "yyyy-mm", "clock": "[h]:mm:ss"}
MIN_OPERAND_DISTANCE = 1e-10  # Relative. `format_exact_number` moves a value by less than this.
LOWEST_OPERAND = -9e299


def format_reading(value_type: str, cell: str, markers: Iterable[str], number: str) -> str:
    """Return the formula for `cell`. `markers` are literals, and `number` is the formula for a numeric input."""
    text = cell if value_type == "text" else f"TRIM({cell})"
    is_missing = ",".join([f"LEN({text})=0", *(f"EXACT({text},{marker})" for marker in markers)])
    if value_type == "text":
        digits = f'IF({cell}=INT({cell}),TEXT({cell},"0"),NA())'  # Other numbers print by the locale.
        return f'IF(ISLOGICAL({cell}),NA(),IF(ISNUMBER({cell}),{digits},IF(OR({is_missing}),"",{cell})))'
    otherwise = "NA()"
    if value_type == "boolean":
        number = f"IF(OR({cell}=0,{cell}=1),{cell}+0,NA())"
        otherwise = f'IF(LOWER({text})="{TRUE_STRINGS[0]}",1,IF(LOWER({text})="{FALSE_STRINGS[0]}",0,NA()))'
        otherwise = f"IF(ISLOGICAL({cell}),IF({cell},1,0),{otherwise})"
    elif value_type != "number":  # Excel keeps a time to the millisecond, as a fraction of a day.
        number = f"TRUNC(ROUND({cell}*{SECONDS_PER_DAY},3))"
        if value_type != "clock":
            number = number if value_type == "date" else f"YEAR({cell})*100+MONTH({cell})"
            number = f"IF({cell}<{FIRST_SERIAL_DATE},NA(),{number})"
    return f'IF(ISNUMBER({cell}),{number},IF(OR({is_missing}),"",{otherwise}))'


def format_nearest_operand(cell: str, operands: str) -> str:
    """Return the formula for the highest of the sorted `operands` that is not clearly above `cell`."""
    return f'IF(ISNUMBER({cell}),LOOKUP(MAX({cell}+ABS({cell})*2E-12,{LOWEST_OPERAND:.0E}),{operands}),"")'


def format_exact_number(cell: str, nearest: str) -> str:
    """Return `cell`, moved away from the operand `nearest` if it differs only beyond the digits that Excel compares.

    Subtracting most of the operand from both is exact, and makes their difference large enough to be seen.
    """
    side = f"SIGN(({cell}-{nearest}*0.999)-({nearest}-{nearest}*0.999))"
    return f"IF(ABS({cell}-{nearest})>ABS({nearest})*1E-12,{cell},{nearest}+{side}*ABS({nearest})*5E-12)"
