"""Compares expressions with math-verify. Its time limits are alarms, so this works on the main thread only."""

import re
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from rollwright.rewards._math_answer import NUMBER

SECONDS = 5
"""For each stage: two parses, the comparison and the check of its values."""

# Its removal of units is off because that reads 2t and 2c as 2.
_LATEX = LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=LatexNormalizationConfig(malformed_operators=True, nits=True, units=False),
)


def compare(answer: str, gold: str, prose: bool) -> bool:
    """With `prose`, the answer has yet to be found in its text."""
    wanted = _parse(gold)
    given = parse(answer, extraction_mode="first_match", parsing_timeout=SECONDS) if prose else _parse(answer)
    if not verify(wanted, given, timeout_seconds=SECONDS):
        return False
    try:
        return bool(timeout(SECONDS)(_values_agree)(wanted[0], given[0]))
    except TimeoutException:
        return False


def _parse(latex: str) -> Any:
    if re.fullmatch(NUMBER, latex):
        latex = latex.replace(",", "").replace("e", "E")
    return parse(f"\\boxed{{{latex}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=SECONDS)


def _values_agree(gold: Any, answer: Any) -> bool:
    """math-verify's tolerance is absolute, so on its own it finds all tiny values equal."""
    wanted, given = _values(gold), _values(answer)
    if len(wanted) != len(given):  # Different forms, such as an inequality and an interval
        return True
    return all(any(_close(one, other) for other in given) for one in wanted)


def _values(expression: Any) -> list[Any]:
    """The finite constants that an answer is made of."""
    if isinstance(expression, sympy.MatrixBase):
        return [value for entry in expression.flat() for value in _values(entry)]
    if isinstance(expression, sympy.Eq):
        return _values(expression.rhs) if expression.lhs.is_Symbol else []
    if isinstance(expression, sympy.Set | sympy.Tuple):
        return [value for part in expression.args for value in _values(part)]
    # math-verify holds the 1/100 of a percentage unevaluated, and has its own rule for those.
    if not isinstance(expression, sympy.Expr) or expression.has(sympy.UnevaluatedExpr):
        return []
    return [expression] if expression.is_number and expression.is_finite else []


def _close(one: Any, other: Any) -> bool:
    try:
        a, b = one.doit().evalf(60), other.doit().evalf(60)
        gap, size = abs(a - b), max(abs(a), abs(b))
        if one.is_Float != other.is_Float:  # A decimal may be the rounded form of the other, as 0.333333 is of 1/3.
            last_place = int(Decimal(str(one if one.is_Float else other)).normalize().as_tuple().exponent)
            return bool(gap <= size * 1e-14 or gap <= min(size * 1e-4, sympy.Float(10) ** last_place / 2))
        inexact = one.has(sympy.Float) or other.has(sympy.Float)
        return bool(gap <= size * (1e-14 if inexact else 1e-50) or (not inexact and one.equals(other)))
    except Exception:  # sympy cannot put a number on it, so math-verify's verdict stands.
        return True
