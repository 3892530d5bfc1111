"""Decides whether two answers in plain LaTeX are equal. Nothing here limits its time: see `math_process`.

Lists, tuples, labels and relations are taken apart here, since math-verify is lenient with them: to it x + y = 0 equals
0, R equals r, and all tiny values are alike. Single expressions must have the same values, and then its verdict counts.
"""

import functools
import random
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import verify

_DIGITS = 50
"""The precision to which values are evaluated."""
_MIN_PLACES = 6
"""A decimal with this many places may stand for the value that it rounds."""

_DECIMAL = re.compile(r"-?\d+\.(\d+)")
_IN_BASE = re.compile(r"(-?[\dA-F.]*\d[\dA-F]*|[A-F]{2,})_\{(\w+)\}")
"""Digits and their base, as in 101_{2}."""
_MATRIX = re.compile(r"[(\[]?\\begin\{(?:[pb]?matrix|array\}\{[lcr]+)\}((?:(?!\\begin).)*)\\end\{\w+\}[)\]]?")
"""The cells of a matrix or an array environment."""
_BRACKET = r"(?P<open>[(\[{]|\\\{|\\begin)|(?P<close>[)\]}]|\\\}|\\end)"
_LIST_SEPARATOR = r"[,;]|\\land"
_INEQUALITY = r"[<>]|\\[lgn]e(?![a-z])"
_GREEK = r"\\(?!pi|infty|sin|cos|tan|log|ln|exp|sqrt)[a-z]+"
_SYMBOL = rf"(?:[A-Za-z]|{_GREEK}|(?:\\angle|\\triangle)?[A-Z][A-Z ]*)'*(?:_\{{[^{{}}]*\}})?"
"""A variable, or a figure such as triangle ABC, with any primes and a subscript."""
_QUANTITY = rf"(?:\|?{_SYMBOL}\|?(?:\([^()]*\)|\^\{{-1\}})?|\\(?:over[a-z]+|vec|hat|bar)\{{\w+\}})"
"""A symbol, or its absolute value, call or inverse; or a segment or a vector."""
_LABEL = re.compile(
    rf"{_QUANTITY}(?: ?: ?{_QUANTITY})*|\({_QUANTITY}(?:, ?{_QUANTITY})+\)"
    rf"|\\frac\{{[A-Z]+\}}\{{[A-Z]+\}}|\\angle [\w {{}}]+"
)
"""What may stand left of "=" to name an answer: a quantity, a ratio or a tuple of them, or an angle."""
# Competitions ask for m + n, and the answer often repeats that.
_SUM_OF_VARIABLES = re.compile(r"[a-z](?: ?\+ ?[a-z])+")
_DECIMAL_COMMA = r"-?\d+,\d\d"
_DESCRIBES_A_SET = rf"{_INEQUALITY}|\\(?:cup|in|setminus|mathbb|emptyset)(?![a-z])"
"""An inequality or an operation on sets."""
_SET_LABEL = r"^[A-Za-z] ?(?:=|\\in) ?(?=\\\{)"
r"""The "S =" or "x \in" before a set in braces."""
_SET_BUILDER = r"^\\\{ ?[a-z](?: ?\\in ?\\mathbb\{R\})? ?[|:](.*)\\\}$"
r"""The condition of \{x | x > 0\}."""
_SPACE_AROUND_MATRIX = r" (?=\\begin)|(?<=\}) (?=[)\]])"
_VALUE_WITH_REMARK = r"([-\d./]+) \(([^()]*[^\d()][^()]*)\)"
"""A number, and then an expression in brackets, as in 42 (6 * 7)."""
_DECIMAL_OR_SCIENTIFIC = r"-?[\d.]+(?:\\times 10\^\{.*\})?"
_MISREAD = r"\d \d|\d'|\d_|\\[a-z]*dots|\\%"
"""The parser would add 40 2, drop the prime of 42', and read the base of 52_8 + 1 as nothing."""


class _Tuple(NamedTuple):
    kind: str
    """Its two brackets, ":" for a ratio, or a matrix's number of rows."""
    entries: list[str]


def first_equal(answer: str, golds: list[str]) -> int | None:
    """The index of the first target that the answer equals. With no targets, the answer is only worked out."""
    if not golds:
        with suppress(Exception):
            _same(answer, "1")
    for index, gold in enumerate(golds):
        with suppress(Exception):  # sympy raises errors of every kind on maths that makes no sense.
            if _same(answer, gold):
                return index
    return None


def _same(answer: str, gold: str) -> bool:
    """Compares as sets of real numbers, as lists or as single statements, whichever the two are first."""
    answer, gold = answer.strip(), gold.strip()
    if answer == gold:
        return bool(answer)
    if ":" in gold:  # "3 to 4" is a ratio here, not a range.
        answer = answer.replace(r" \to ", ":")
    if re.fullmatch(_DECIMAL_COMMA, answer) and _DECIMAL.fullmatch(gold):
        return _same_value(answer.replace(",", "."), gold)
    if re.search(_DESCRIBES_A_SET, f"{answer} {gold}"):
        variable, region = _region(answer)
        gold_variable, gold_region = _region(gold)
        if region is not None and gold_region is not None:
            if None not in (variable, gold_variable) and variable != gold_variable:
                return False
            return bool(region == gold_region) or region.symmetric_difference(gold_region).is_empty is True
    given, wanted = _members(answer), _members(gold)
    if given == [answer] and wanted == [gold]:
        return _same_statement(answer, gold)
    return _same_as_tuple(answer, gold) or _same_members(given, wanted)


def _split(latex: str, separator: str) -> list[str]:
    """Splits outside all brackets."""
    parts = []
    start = depth = 0
    for token in re.finditer(rf"(?P<separator>{separator})|{_BRACKET}", latex):
        depth += {"open": 1, "close": -1}.get(token.lastgroup or "", 0)
        if token.lastgroup == "separator" and not depth:
            parts.append(latex[start : token.start()].strip())
            start = token.end()
    return [*parts, latex[start:].strip()]


def _inside(latex: str, opening: str, closing: str) -> str | None:
    """What one pair of brackets around the whole encloses."""
    match = re.fullmatch(f"(?:{opening})(.*?)(?:{closing})", latex)
    if not match:
        return None
    depth = 0
    for token in re.finditer(_BRACKET, match[1]):
        depth += 1 if token.lastgroup == "open" else -1
        if depth < 0:  # The first bracket closes early, as in (1, 2) + (3, 4).
            return None
    return match[1]


# Lists and tuples


def _members(latex: str) -> list[str]:
    """The members of a list or a finite set. ± gives two, and x = 1, y = 2 is the one member (x, y) = (1, 2)."""
    inner = _inside(re.sub(_SET_LABEL, "", latex), r"\\?\{", r"\\?\}")
    members = []
    for part in _split(inner or latex, _LIST_SEPARATOR):
        if re.search(r"\\(?:pm|mp)(?![a-z])", part):
            members += [_with_signs(part, pm="+", mp="-"), _with_signs(part, pm="-", mp="+")]
        else:
            members.append(part)
    labels, values = zip(*map(_labelled, members), strict=True)
    names = list(dict.fromkeys(label or "" for label in labels))
    # Whether the labels go x, y, x, y and so on.
    is_cycle = len(names) > 1 and all(names) and list(labels) == names * (len(labels) // len(names))
    are_roots = len({re.sub(r"_\{[1-4]\}", "", name) for name in names}) == 1  # x_1 and x_2 come in any order.
    if are_roots and len(names) > 1:
        return [f"{names[0][0]} = {value}" for value in values]
    if not is_cycle:
        return members
    rows = [values[start : start + len(names)] for start in range(0, len(values), len(names))]
    return [f"({', '.join(names)}) = ({', '.join(row)})" for row in rows]


def _with_signs(latex: str, pm: str, mp: str) -> str:
    return re.sub(r"\\mp(?![a-z])", mp, re.sub(r"\\pm(?![a-z])", pm, latex))


def _same_members(given: list[str], wanted: list[str]) -> bool:
    """In any order. The answer may repeat a member, but not leave out a repeat of the target's."""
    equal = functools.cache(_same)
    if not all(any(equal(one, other) for other in wanted) for one in given):
        return False
    return all(sum(equal(one, other) for one in given) >= wanted.count(other) for other in wanted)


def _same_as_tuple(answer: str, gold: str) -> bool:
    """Whether one is a tuple and the other lists its values in order, with no brackets."""
    given, wanted = _members(answer), _members(gold)
    if len(given) > 1 and len(wanted) == 1 and not answer.startswith(r"\{") and _tuple(_labelled(wanted[0])[1]):
        return _same_statement(f"({', '.join(given)})", wanted[0])
    if len(wanted) > 1 and len(given) == 1 and not gold.startswith(r"\{") and _tuple(_labelled(given[0])[1]):
        return _same_statement(given[0], f"({', '.join(wanted)})")
    return False


def _tuple(latex: str) -> _Tuple | None:
    """Takes apart a point, an interval, a vector, a matrix or a ratio of three or more."""
    if matrix := _MATRIX.fullmatch(re.sub(_SPACE_AROUND_MATRIX, "", latex)):
        rows = [_split(row, "&") for row in _split(matrix[1], r"\\\\") if row]
        entries = [entry for row in rows for entry in row]
        is_column = all(len(row) == 1 for row in rows)
        return _Tuple("()" if is_column else f"{len(rows)} rows", entries)
    terms = _split(latex, ":")
    if len(terms) > 2:
        return _Tuple(":", [rf"\frac{{{term}}}{{{terms[0]}}}" for term in terms])
    entries = _split(_inside(latex, r"[(\[]", r"[)\]]") or "", "[,;]")
    return _Tuple(latex[0] + latex[-1], entries) if len(entries) > 1 else None


def _all_same(given: list[str], wanted: list[str]) -> bool:
    return len(given) == len(wanted) and all(map(_same, given, wanted))


# Labels and relations


def _labelled(latex: str) -> tuple[str | None, str]:
    """Splits x = 1 + 1 = 2 into its name and its last value. An equation such as x + y = 2 has no label."""
    first, *others = _split(latex, "=")
    if not others:
        first, *others = _split(latex, r"\\approx")
        others = [latex.partition(r"\approx")[2].strip()] if others else []
    if others and _LABEL.fullmatch(first) and len(_split(others[-1], _INEQUALITY)) == 1:
        return first.replace(" ", ""), others[-1]
    return None, latex


def _same_statement(answer: str, gold: str) -> bool:
    """Compares two single members, each of which may be labelled or be an equation."""
    (label, value), (gold_label, gold_value) = _labelled(answer), _labelled(gold)
    if label and gold_label:
        return _same_assignment(label, value, gold_label, gold_value) or _same_equation(answer, gold)
    if len(_split(value, "=")) > 1 or len(_split(gold_value, "=")) > 1:
        if _same_equation(answer, gold):
            return True
        value, gold_value = _result(value, in_answer=True), _result(gold_value, in_answer=False)
    return any(_same_object(one, other) for one in _readings(value) for other in _readings(gold_value))


def _same_assignment(label: str, value: str, gold_label: str, gold_value: str) -> bool:
    """Compares `label = value` with `gold_label = gold_value`."""
    names, gold_names, point, gold_point = map(_tuple, (label, gold_label, value, gold_value))
    if names and gold_names and point and gold_point:
        entries = dict(zip(names.entries, point.entries, strict=True))
        if sorted(entries) != sorted(gold_names.entries):
            return False
        return _all_same([entries[name] for name in gold_names.entries], gold_point.entries)
    call, gold_call = (re.fullmatch(r"(.+)\(([a-z])\)", each) for each in (label, gold_label))
    if call and gold_call and call[1] == gold_call[1] and call[2] != gold_call[2]:  # f(n) = n is f(x) = x.
        swap = {call[2]: gold_call[2], gold_call[2]: call[2]}
        return _same(re.sub(r"\\[A-Za-z]+|[a-z]", lambda name: swap.get(name[0], name[0]), value), gold_value)
    # k is k_{min} and y is y(x), but a_1 is not a_2.
    stem, gold_stem = (re.split(r"(?<=.)[_(]", each)[0] for each in (label, gold_label))
    is_graph = {label, gold_label} == {"y", "f(x)"}
    return (gold_label in (label, stem) or label == gold_stem or is_graph) and _same(value, gold_value)


def _result(latex: str, in_answer: bool) -> str:
    """The last side of a true sum such as 6 * 7 = 42. Empty for an equation, which equals neither of its sides."""
    first, *others = _split(latex, "=")
    if not others:
        return latex
    last = _split(others[-1], r"\\approx")[0]
    if in_answer and _SUM_OF_VARIABLES.fullmatch(first) and last != "0":
        return others[-1]
    if not in_answer and any(_LABEL.fullmatch(side) for side in others[:-1]):  # As in 2 + 2 = x = 4
        return others[-1]
    is_true = _same_value(first, last) or _rounds_to(first, last)
    return others[-1] if is_true else ""


def _readings(latex: str) -> list[str]:
    """1/3 ≈ 0.33 gives both values, but 41 ≈ 42 only the first. The brackets of 42 (6 * 7) only repeat it."""
    remark = re.fullmatch(_VALUE_WITH_REMARK, latex)
    if remark and (_same_value(remark[2], remark[1]) or _rounds_to(remark[2], remark[1])):
        return [remark[1]]
    exact, *rounded = _split(latex, r"\\approx")
    return [exact, *(each for each in rounded if _rounds_to(exact, each))]


def _same_equation(answer: str, gold: str) -> bool:
    """Whether one equation is the other times a constant."""
    sides, gold_sides = _split(answer, "="), _split(gold, "=")
    if len(sides) != 2 or len(gold_sides) != 2:
        return False
    ratio = _ratio(sides, gold_sides)
    return ratio is not None and ratio != 0


def _ratio(sides: list[str], gold_sides: list[str]) -> Any:
    """The constant that turns one relation's left minus right into the other's, if there is one."""
    left, right, gold_left, gold_right = parsed = [_parse(side) for side in (*sides, *gold_sides)]
    if not all(isinstance(side, sympy.Expr) for side in parsed) or not (gold_left - gold_right).free_symbols:
        return None
    ratio = sympy.simplify((left - right) / (gold_left - gold_right))
    return ratio if ratio.is_number and ratio.is_finite else None


def _ascending(latex: str) -> tuple[list[str], list[str]]:
    """The signs and the sides of a chain of inequalities, turned so that it reads from small to large."""
    signs, sides = re.findall(_INEQUALITY, latex), _split(latex, _INEQUALITY)
    if signs and set(signs) <= {">", r"\ge"}:
        return [{">": "<", r"\ge": r"\le"}[sign] for sign in reversed(signs)], sides[::-1]
    return signs, sides


def _region(latex: str) -> tuple[Any, Any]:
    """The variable, if one is named, and the set of real numbers that the text describes. Or None for both."""
    with suppress(Exception):
        latex = re.sub(_SET_BUILDER, r"\1", latex).strip()
        # "x > 0, x ≠ 1" narrows, and "x < 0, x > 1" widens.
        combinations: list[tuple[str, Callable[..., Any]]] = [
            (r"\\land|,(?=[^,]*\\ne)", sympy.Intersection),
            (r"[,;]|\\cup", sympy.Union),
            (r"\\setminus|-(?= ?\\\{)", sympy.Complement),
        ]
        for separator, combine in combinations:
            if len(parts := _split(latex, separator)) > 1:
                variables, regions = zip(*map(_region, parts), strict=True)
                named = set(variables) - {None}
                if len(named) > 1 or any(region is None for region in regions):
                    return None, None
                if combine is sympy.Intersection and combine(*regions).is_empty:  # "x < 0 and x > 1" lists two ranges.
                    return next(iter(named), None), sympy.Union(*regions)
                return next(iter(named), None), combine(*regions)
        return _simple_region(latex)
    return None, None


def _simple_region(latex: str) -> tuple[Any, Any]:
    """As `_region`, for one interval, finite set or chain of inequalities."""
    if len(parts := _split(latex, r"\\in(?![a-z])")) == 2:
        return _parse(parts[0]), _region(parts[1])[1]
    label, value = _labelled(latex)
    if label:
        region = _region(value)[1]
        return (None, region) if region is not None else (_parse(label), sympy.FiniteSet(_constant(value)))
    if latex in (r"\mathbb{R}", r"\emptyset", r"\{\}"):
        return None, sympy.Interval(-sympy.oo, sympy.oo) if "R" in latex else sympy.EmptySet
    if _inside(latex, r"\\\{", r"\\\}"):
        return None, sympy.FiniteSet(*map(_constant, _members(latex)))
    if interval := _tuple(latex):
        start, end = map(_constant, interval.entries)
        if not start < end:
            return None, None
        return None, sympy.Interval(start, end, left_open=interval.kind[0] == "(", right_open=interval.kind[1] == ")")
    signs, sides = _ascending(latex)
    # The f(x) of 0 < f(x) < 1 is the variable.
    values = [_parse(re.sub(r"\b([fgh])\([a-z]\)", r"\1", side)).doit() for side in sides]
    relations = {"<": sympy.Lt, r"\le": sympy.Le, r"\ne": sympy.Ne}
    condition = sympy.And(*(relations[sign](*values[at : at + 2]) for at, sign in enumerate(signs)))
    [variable] = condition.free_symbols
    # The unsolved inequality of a question is no answer to it.
    is_solved = all(value.is_number or value in (variable, -variable, abs(variable)) for value in values)
    return variable, condition.as_set() if is_solved else None


def _constant(latex: str) -> Any:
    value = _parse(latex.replace("°", "")).doit()
    if not value.is_number:
        raise ValueError(f"{latex} is not a number.")
    return sympy.simplify(value)


def _same_object(answer: str, gold: str) -> bool:
    """Compares two sets, unions, tuples, inequalities or values, with no labels."""
    if not answer or not gold:
        return False
    if any(_members(each) != [each] for each in (answer, gold)):  # A set that had a label
        return _same(answer, gold)
    if r"\cup" in gold and len(wanted := _split(gold, r"\\cup")) > 1:
        return _same_members(_split(answer, r"\\cup"), wanted)
    given_tuple, gold_tuple = _tuple(answer), _tuple(gold)
    if given_tuple and gold_tuple:
        return given_tuple.kind == gold_tuple.kind and _all_same(given_tuple.entries, gold_tuple.entries)
    (signs, sides), (gold_signs, gold_sides) = _ascending(answer), _ascending(gold)
    if len(sides) == 1 and len(gold_sides) == 1:
        return _same_value(answer, gold)
    if signs != gold_signs:
        return False
    ratio = _ratio(sides, gold_sides) if len(sides) == 2 else None
    return _all_same(sides, gold_sides) or (ratio is not None and bool(ratio > 0))


# Single values


def _same_value(answer: str, gold: str) -> bool:
    """Compares two values, each of which may be in another base or a percentage."""
    if answer.replace(" ", "") == gold.replace(" ", "") and not re.search(r"\d \d", answer):
        return True
    in_base, gold_in_base = _IN_BASE.fullmatch(answer), _IN_BASE.fullmatch(gold)
    if in_base or gold_in_base:  # The question names the base, so the answer need not.
        digits, base = in_base.groups() if in_base else (answer, gold_in_base and gold_in_base[2])
        gold_digits, gold_base = gold_in_base.groups() if gold_in_base else (gold, "10")
        return base == gold_base and digits.lstrip("0") == gold_digits.lstrip("0")
    plain, gold_plain = (each.removesuffix(r"\%").strip() for each in (answer, gold))
    if (plain == answer) != (gold_plain == gold):  # 25% answers both "what percentage" and "what share".
        share = plain if plain == answer else rf"\frac{{{plain}}}{{100}}"
        gold_share = gold_plain if gold_plain == gold else rf"\frac{{{gold_plain}}}{{100}}"
        return _same_expression(plain, gold_plain) or _same_expression(share, gold_share)
    return _same_expression(plain, gold_plain)


def _same_expression(answer: str, gold: str) -> bool:
    given, wanted = _parse(answer), _parse(gold)
    if given is None or wanted is None:
        return False
    if isinstance(given, sympy.Expr) and isinstance(wanted, sympy.Expr) and not (given.is_Matrix or wanted.is_Matrix):
        if given.is_number and wanted.is_number:
            return _same_number(given.doit(), wanted.doit()) or _is_rounded(answer, gold) or _is_rounded(gold, answer)
        if _differ_somewhere(given, wanted):
            return False
        return bool(sympy.expand((given - wanted).doit()) == 0 or verify(wanted, given, timeout_seconds=None))
    given, wanted = given.doit(), wanted.doit()
    if given.is_Matrix and wanted.is_Matrix:
        return _same_matrix(sympy.Matrix(given), sympy.Matrix(wanted))
    return False


def _same_matrix(given: Any, wanted: Any) -> bool:
    return bool(given.shape == wanted.shape and sympy.simplify(given - wanted).is_zero_matrix)


def _same_number(given: Any, wanted: Any) -> bool:
    if given.has(sympy.nan, sympy.zoo):
        return False
    if given == wanted or (given.is_Rational and wanted.is_Rational) or given.is_infinite or wanted.is_infinite:
        return bool(given == wanted)
    if wanted == 0:
        return given.equals(0) is True
    return _close(given.evalf(_DIGITS), wanted.evalf(_DIGITS)) and given.equals(wanted) is not False


def _close(one: Any, other: Any) -> bool:
    """Whether they agree in all but the last ten of `_DIGITS` digits."""
    return bool(abs(one - other) <= max(abs(one), abs(other)) / 10 ** (_DIGITS - 10))


def _is_rounded(decimal: str, exact: str) -> bool:
    """Whether the decimal is long enough to stand for the exact value, as 0.333333 is for 1/3."""
    match = _DECIMAL.fullmatch(decimal)
    if not match or len(match[1]) < _MIN_PLACES or re.fullmatch(_DECIMAL_OR_SCIENTIFIC, exact):
        return False
    value = _parse(exact).doit().evalf(_DIGITS)
    error = abs(value - _parse(decimal))
    is_float = len(match[1]) >= 12 and error <= abs(value) / 10**15  # Its last digit may be off.
    return bool(is_float or (_rounds_to(exact, decimal) and error <= abs(value) / 10**4))


def _rounds_to(exact: str, decimal: str) -> bool:
    match, value = _DECIMAL.fullmatch(decimal), _parse(exact)
    if not match or not isinstance(value, sympy.Expr) or not value.is_number:
        return False
    return bool(abs(value.doit() - _parse(decimal)).evalf(_DIGITS) * 2 * 10 ** len(match[1]) <= 1)


def _differ_somewhere(given: Any, wanted: Any) -> bool:
    """Tries a few values of the variables. This is far quicker than algebra at telling that an answer is wrong."""
    variables = sorted(given.free_symbols | wanted.free_symbols, key=str)
    draw = random.Random(0)
    for _ in range(3):
        point = {variable: sympy.Integer(draw.randint(2, 12)) for variable in variables}
        one, other = (each.subs(point).doit().evalf(_DIGITS) for each in (given, wanted))
        is_comparable = all(value.is_number and value.is_finite for value in (one, other))
        # A sum that cancels has no correct digit, so it is only nearly 0.
        if is_comparable and not _close(one, other) and abs(one) + abs(other) > 1e-100:
            return True
    return False


@functools.lru_cache(maxsize=256)
def _parse(latex: str) -> Any:
    """An expression or a matrix, with exact numbers. None if the text is neither."""
    if re.fullmatch(r"-?[0-9]+(?:\.[0-9]+)?", latex):
        return sympy.Rational(latex)
    if re.search(_MISREAD, latex):
        return None
    latex = _for_parser(latex)
    try:
        parsed = latex2sympy(
            latex, is_real=True, normalization_config=None, conversion_config=ConversionConfig(lowercase_symbols=False)
        )
    except Exception:
        return None
    if not isinstance(parsed, sympy.Expr | sympy.MatrixBase):
        return None
    parsed = parsed.replace(_is_odd_root_of_a_negative, lambda root: -((-root.base) ** root.exp))
    return parsed.subs(sympy.Symbol("i", real=True), sympy.I) if "i" in latex else parsed


def _for_parser(latex: str) -> str:
    """Rewrites what latex2sympy would read in another way than a person does."""
    # Degrees matter only to a trigonometric function.
    has_angles = re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", latex)
    latex = re.sub(r"([\d.]+)°", r"(\1\\cdot\\pi/180)", latex) if has_angles else latex.replace("°", "")
    # Decimals become fractions, which are exact.
    latex = re.sub(r"(\d+)\.(\d+)", lambda m: rf"\frac{{{int(m[1] + m[2])}}}{{1{'0' * len(m[2])}}}", latex)
    # It takes 2(3) for the mixed number 5, and \pi(2) for a call.
    factor = r"(\d|\)|\\pi|\\rfloor|\\rceil|\\(?:frac|binom)\{\d+\}\{\d+\})"
    next_factor = r"(?=[({]|\\(?:frac|binom|lfloor|lceil|gcd|max|min)|(?<=[)}]) ?\d)"
    latex = re.sub(f"{factor} ?{next_factor}", r"\1\\cdot ", latex)
    # A gamma that is not called is a variable.
    latex = re.sub(r"\\(gamma|Gamma)(?!\()", r"\\text{\1}", latex)
    if not re.search(r"\\int|\\frac\{d\}\{d", latex):  # Elsewhere dx is a product.
        latex = re.sub(r"(\\[A-Za-z]+|\\begin\{\w+\}|\{[a-z]{4,}\})|d(?= ?[A-Za-z\\])", lambda m: m[1] or "(d)", latex)
    return latex


def _is_odd_root_of_a_negative(value: Any) -> bool:
    """To sympy the cube root of -8 is complex."""
    is_root = value.is_Pow and value.exp.is_Rational and value.exp.p == 1 and value.exp.q % 2 == 1
    return bool(is_root and value.base.is_number and value.base.is_negative)
