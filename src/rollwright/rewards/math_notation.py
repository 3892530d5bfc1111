"""Rewrites the many spellings of an answer (Unicode, plain text, LaTeX with its spacing and fonts) as plain LaTeX.

It also tells units from variables, and gives each unit one name, so that 5 cm matches 5 centimetres but not 5 km.
"""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

MAX_LENGTH = 2000
"""Of an answer, in characters."""

# fmt: off
_SYMBOLS = str.maketrans({
    "\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{HYPHEN}": "-", "\N{NON-BREAKING HYPHEN}": "-",
    "\N{MULTIPLICATION SIGN}": r"\times ", "\N{ASTERISK OPERATOR}": "*", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ",
    "\N{FRACTION SLASH}": "/", "\N{DIVISION SLASH}": "/", "\N{RATIO}": ":", "±": r"\pm ", "∓": r"\mp ",
    "≤": r"\le ", "⩽": r"\le ", "≥": r"\ge ", "⩾": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in ",
    "\N{UNION}": r"\cup ", "∩": r"\cap ", "∅": r"\emptyset ", "∞": r"\infty ", "∠": r"\angle ",
    "\N{DOUBLE-STRUCK CAPITAL R}": r"\mathbb{R}", "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ",
    "⟨": "(", "⟩": ")", "√": r"\sqrt ", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]", "º": "°", "˚": "°", "∘": "°",
    "。": ".", "、": ",",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{PRIME}": "'", "\N{ZERO WIDTH SPACE}": None, "¢": " cent ",
    **dict.fromkeys('€£¥₹"“”`'),
})
_SYNONYMS = {
    "dfrac": r"\frac", "tfrac": r"\frac", "cfrac": r"\frac", "dbinom": r"\binom", "tbinom": r"\binom",
    "leq": r"\le", "leqslant": r"\le", "geq": r"\ge", "geqslant": r"\ge", "neq": r"\ne", "lt": "<", "gt": ">",
    "langle": "(", "rangle": ")", "lbrace": r"\{", "rbrace": r"\}", "lbrack": "[", "rbrack": "]", "colon": ":",
    "mid": "|", "vert": "|", "lvert": "|", "rvert": "|", "varnothing": r"\emptyset", "backslash": r"\setminus",
    "lor": " or ", "vee": " or ", "land": " and ", "wedge": " and ", "degree": "°", "textdegree": "°",
    "nicefrac": r"\frac", "thinspace": " ", "enspace": " ",
}
# fmt: on
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNDER_TWENTY = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
).split()
NUMBER_WORDS = {word: number for number, word in enumerate(_UNDER_TWENTY)} | {
    f"{word}-{_UNDER_TWENTY[ones]}".removesuffix("-zero"): 10 * tens + ones
    for tens, word in enumerate(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], 2)
    for ones in range(10)
}

_IN_BRACES = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
"""What a pair of braces holds, with at most one more pair inside."""
_IN_PARENTHESES = r"\(((?:[^()]|\([^()]*\))*)\)"
_FONT = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|emph|bm|boldsymbol|underline|boxed|fbox)"
    rf" ?{_IN_BRACES}"
)
"""A command that only changes how its argument looks."""
_LAYOUT = re.compile(
    r"\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?|\\(?:displaystyle|textstyle|rm|bf|it)(?![A-Za-z])|\\! ?"
    rf"|\\(?:[lL]arge|LARGE|[hH]uge|small)(?![A-Za-z])|\\(?:[hv]?phantom|(?:text)?color) ?{_IN_BRACES}"
    r"|\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}"
)
"""Sizes, styles, colours and alignment, which can be dropped."""
_SPACING = re.compile(r"(\\\\)|\\[,;: ]|\\q?quad|\\hspace\{[^{}]*\}|~")
"""Horizontal space. The first group is a matrix's row break, which must stay."""
_DECORATIONS = re.compile(r"[\u2700-\u27bf\u2b50\ufe0f\U0001f300-\U0001faff]|^ ?[→⇒]")
"""Ticks, emoji, and an arrow that points at the answer."""
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp"

_TEXT_MARK = "\x01"
"""Stands where LaTeX's text mode began. A letter after it is a unit, not a variable."""

# fmt: off
_METRIC = {
    "m": "meter", "g": "gram", "s": "second", "L": "liter", "N": "newton", "J": "joule", "W": "watt", "V": "volt",
    "A": "ampere", "K": "kelvin", "C": "coulomb", "F": "farad", "T": "tesla", "M": "molar", "Hz": "hertz",
    "Pa": "pascal", "eV": "electronvolt", "mol": "mole", "cal": "calorie", "Wh": "watthour", "pc": "parsec",
    r"\Omega": "ohm",
}
_PREFIXES = {
    "": "", "n": "nano", r"\mu ": "micro", "m": "milli", "c": "centi", "k": "kilo", "M": "mega", "G": "giga",
}
_OTHERS = {
    "inch": "inches in", "foot": "feet ft", "yard": "yd", "mile": "mi", "pound": "lb lbs", "ounce": "oz",
    "gallon": "gal", "quart": "qt", "milliliter": "ml cc", "second": "sec secs", "minute": "min mins",
    "hour": "h hr hrs", "day": "", "week": "", "month": "", "year": "yr yrs", "dollar": "", "cent": "", "euro": "",
    "degree": "deg", "radian": "rad", "celsius": "", "fahrenheit": "", "atmosphere": "atm", "decibel": "dB",
    "morning": "am AM", "afternoon": "pm PM", "north": "", "south": "", "east": "", "west": "",
    "kilobyte": "kB KB", "megabyte": "MB", "gigabyte": "GB", "terabyte": "TB", "angstrom": "Å",
}
# fmt: on
_UNIT_SYMBOLS = {
    prefix + symbol: scale + name for prefix, scale in _PREFIXES.items() for symbol, name in _METRIC.items()
} | {symbol: name for name, symbols in _OTHERS.items() for symbol in symbols.split()}
"""The name for each symbol, such as "kilometer" for "km"."""
_POWERS = frozenset(("square", "cubic"))
_UNIT_NAMES = frozenset(_UNIT_SYMBOLS.values()) | frozenset(_OTHERS)

# Other symbols are units only in text mode or after a number and a space: 2m and 2mg may be products.
_CERTAIN_UNIT = r"[ckn]m|mm|kg|m[lL]|k[JWN]|[kMG]?(?:eV|Hz|Pa)|ft|yd|lbs?|oz|hrs?|[ap]m|[AP]M|m(?=/s)|\\Omega"
_ANY_UNIT = "|".join(re.escape(symbol) for symbol in sorted(_UNIT_SYMBOLS, key=len, reverse=True))
_POWER = r"(?![A-Za-z_(])(?: ?\^ ?(?:-?\d|\{-?\d\}))?"
"""The end of a unit's symbol, with any exponent."""
_MORE_UNITS = rf"(?:(?:[ /{_TEXT_MARK}]|\\cdot){{1,6}}(?:{_ANY_UNIT}){_POWER})*"
"""The rest of a compound unit, such as the /s^2 of m/s^2."""
_AFTER_A_VALUE = rf"(?:(?<=[\d}})$])|(?<=\\pi))[ {_TEXT_MARK}]{{0,4}}"
_IN_TEXT_MODE = rf"(?:(?<={_TEXT_MARK})|(?<={_TEXT_MARK} ))(?:{_ANY_UNIT})(?!\))"
_UNIT = re.compile(rf"{_AFTER_A_VALUE}(?:{_CERTAIN_UNIT}|{_IN_TEXT_MODE}){_POWER}{_MORE_UNITS}")
"""A unit after a value, where its symbol cannot be a variable."""
_TENS = r"(?: ?\\times ?10\^\{?-?\d+\}?)?"
_LAST_UNIT = re.compile(
    rf"(?:^|(?<=[A-Za-z=):] )|(?<=[=$])|(?<=\\approx ))(-?[\d,]{{0,30}}(?:\.\d+(?=m\^)|(?:\.\d*)?\d{_TENS}\$? ))"
    rf"(?!in \w)((?:{_ANY_UNIT}){_POWER}{_MORE_UNITS})(?=\.?$|,? [a-z]{{2}})"
)
"""A plain number, and then any unit that ends the text or the clause, as in "12 N"."""
# A lone digit against one letter, as in 2m, is more often a coefficient, and 12K and 12M are larger numbers.
_UNIT_OR_VARIABLE = re.compile(
    rf"(.*\d|.*10\^\{{-?\d+\}})(?: |(?<=[\d.]\d)(?![KMT])|(?=[kKMGT]B|mph))({_ANY_UNIT}|mph)"
)


def plain_latex(text: str) -> str:
    """The text without delimiters, emphasis, fonts, spacing or currency. Its words stay, and units become words."""
    text = _from_unicode(" ".join(text.replace('\\"', "").split()))
    if len(text) > 2 * MAX_LENGTH:  # One character may stand for many.
        return ""
    text = _without_layout(text)
    # 5$ -> 5 dollar
    text = re.sub(r"^([^$]*\d) ?\$(?!.*\$)", r"\1 dollar ", _with_commands(text))
    text = _spell_out_units(text)
    # $1$ $2$ -> 1, 2
    text = re.sub(r"(?<=\S)\$ \$(?=\S)|\\\) ?\\\(", ", ", text)
    # The delimiters of maths mode go, and row breaks stay.
    text = re.sub(r"(\\\\)|\\?\$|\\[][()]", lambda match: match[1] or " ", text)
    text = _with_plain_numbers(_with_braces(" ".join(text.split())))
    return text.strip(" *").rstrip(".,;: ")


def _from_unicode(text: str) -> str:
    # NFKC alone would turn 2² into 22, and 2½ into 21/2.
    text = re.sub("[⁰¹²³⁴-⁹]+[/\N{FRACTION SLASH}][₀-₉]+", lambda m: f" {unicodedata.normalize('NFKC', m[0])}", text)
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿⁱᵃᵇᵏᵐᵖˣʸ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda match: _fraction(Fraction(unicodedata.numeric(match[0]))), text)
    text = unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)
    text = _DECORATIONS.sub(" ", text)
    return re.sub("[\u0391-\u03a9\u03b1-\u03c9]", _greek, text)


def _greek(letter: re.Match[str]) -> str:
    name = unicodedata.name(letter[0], "").rpartition(" ")[2].replace("LAMDA", "LAMBDA")
    return f"\\{name.title() if letter[0].isupper() else name.lower()} "


def _fraction(value: Fraction) -> str:
    value = value.limit_denominator(10)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _without_layout(text: str) -> str:
    if not re.search(r"\\begin", text):  # Outside a matrix, a doubled backslash comes from escaping twice.
        text = re.sub(r"\\\\(?=[A-Za-z]{2})", r"\\", text)
    # 2**3 -> 2^3. Other stars and underscores are Markdown's emphasis.
    text = re.sub(r"(?<=[\w)])\*\*(?=[\d(-])|(?<=[\w)] )\*\*(?= [\d(-])", "^", text)
    text = text.replace("**", "").replace("__", "")
    text = re.sub(r"(?<![^ ])\*([^* ]+)\*(?![^ .,])", r"\1", text)
    # \operatorname{lcm} -> \lcm
    text = re.sub(r"\\operatorname ?\{([a-z]+)\}", r"\\\1 ", text)
    # n \choose k -> \binom{n}{k}
    text = re.sub(r"^(\w+) ?\\choose ?(\w+)$", r"\\binom{\1}{\2}", text)
    # 1\text{,}000 -> 1,000
    text = re.sub(r"(?<=\d)(?:, \\! ?|\\text\{,\}|\{\\,\})(?=\d{3})", ",", text)
    text = _SPACING.sub(lambda match: match[1] or " ", _LAYOUT.sub("", text))
    text = re.sub(r"\\([A-Za-z]+)", lambda match: _SYNONYMS.get(match[1], match[0]), text)
    # 90^\circ -> 90°
    text = re.sub(r"\^ ?(?:\\circ|\{ ?\\circ ?\}|\{°\}|°|\\text\{o\})", "°", text)
    # Fonts may be nested. Each leaves a mark.
    count = 1
    while count:
        text, count = _FONT.subn(rf" {_TEXT_MARK}\1 ", text)
    return " ".join(text.split())


def _with_commands(text: str) -> str:
    """Turns the words and ASCII signs that stand for maths into commands."""
    # These words are no units, even in text mode.
    text = re.sub(rf"{_TEXT_MARK} ?(?=(?:pi|percent|pct|{'|'.join(_SCALES)})|\\?%)", "", text)
    # 5 percent -> 5\%
    text = re.sub(r" ?(?:\\?%|(?<![A-Za-z])(?:per ?cent(?:age)?|pct)\b)", lambda match: _percent(match, text), text)
    # the square root of 2 -> \sqrt 2
    text = re.sub(r"(?i)\b(?:the )?square root of |(?<=\d )root (?=\d)", r"\\sqrt ", text)
    # negative 3 -> -3
    text = re.sub(r"(?i)(?:^|(?<=is ))(?:negative|minus) (?=[\d\\])", "-", text)
    text = re.sub(r"(?i)\b(?:all real numbers|all reals)\b", r"\\mathbb{R}", text)
    text = re.sub(r"(?<![A-Za-z\\])(?:[iI]nfinity|inf)\b", r"\\infty ", text)
    # sin x -> \sin x
    text = re.sub(rf"(?<![A-Za-z\\])(pi\b|sqrt|(?:{_FUNCTIONS})(?= ?[\d(_^\\]| [a-z]\b))", r"\\\1", text)
    # (0, 1) U (2, 3) -> (0, 1)\cup (2, 3)
    text = re.sub(r"(?<=[])]) ?U ?(?=[(\[])", r"\\cup ", text)
    # 1or2 -> 1 or 2
    text = re.sub(r"(?<=\d)or(?=[\dA-Z(-])", " or ", text)
    # 2 x 3 -> 2\times 3
    text = re.sub(r"(?<=[\d%]) x (?=\$?\d)", r"\\times ", text)
    return text.replace("<=", r"\le ").replace(">=", r"\ge ").replace(" != ", r" \ne ")


def _percent(sign: re.Match[str], text: str) -> str:
    is_noun = sign[0][-1] != "%" and re.search(r"[A-Za-z]\Z|\A\Z", text[: sign.start()][-1:])  # "The percentage is"
    return sign[0] if is_noun else r"\%"


def _with_braces(text: str) -> str:
    """Puts braces round every argument, so that 2^10 is not read as 2^1 times 0."""
    # \frac12 -> \frac{1}2 -> \frac{1}{2}
    text = re.sub(r"\\frac ?(\d|[a-z]|\\[a-z]+)", r"\\frac{\1}", text)
    text = re.sub(r"(\\frac ?\{(?:[^{}]|\{[^{}]*\})*\}) ?(\d|[a-z]|\\[a-z]+)", r"\1{\2}", text)
    # \sqrt(x + 1) -> \sqrt{x + 1}, and 2^10 -> 2^{10}
    takes_argument = r"(\\sqrt(?:\[\d+\])?|[\^_]) ?"
    count = 1
    while count:
        text, count = re.subn(takes_argument + _IN_PARENTHESES, r"\1{\2}", text)
    text = re.sub(takes_argument + r"(-?\d+(?:\.\d+)?|[A-Za-z]|\\pi\b)", r"\1{\2}", text)
    return re.sub(r"(?<=\{) | (?=[}°^_])", "", text)


def _with_plain_numbers(text: str) -> str:
    """Writes each number in digits, with no separators, or as one fraction."""
    # 1{,}000 -> 1000, but 1{,}5 -> 1.5 and 0,125 -> 0.125
    text = re.sub(r"(?<=\d) ?\{,\} ?(?=\d{3}(?!\d))", "", text)
    text = re.sub(r"(?<=\d)\{,\}(?=\d)", ".", text)
    text = re.sub(r"^(-?0),(?=\d{3,}$)", r"\1.", text)
    # 1 000 000 and 1,000,000 -> 1000000
    text = re.sub(r"(?<![\d.])(?<!\d )[1-9]\d{0,2}(?: \d{3})+(?! ?\d|/)", lambda match: match[0].replace(" ", ""), text)
    text = re.sub(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)", _without_separators, text)
    # .5 -> 0.5
    text = re.sub(r"(?<![\w.)}])\.(?=\d)", "0.", text)
    # 0.\overline{3} -> \frac{3}{9}
    text = re.sub(r"(?<![\w.])(\d+)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}", _repeating, text)
    # 1e5 -> 1\times 10^{5}
    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)(?![\w.])", r"\1\\times 10^{\2}", text)
    # Mixed numbers: 2 1/2, 2 and a half, 2\frac{1}{2}
    text = re.sub(r"(?<![\w./])(\d+)(?: and)? (\d+)/(\d+)(?![\d.^/])", _mixed, text)
    text = re.sub(r"(?<![\w./])(\d+) and a half\b", r"\1.5", text)
    text = re.sub(r"(?<![\w./])(\d+) ?\\frac ?\{(\d+)\} ?\{(\d+)\}", _mixed, text)
    # 1.5 million -> 1500000.0
    text = re.sub(rf"(?i)(?<![\d.])(\d+(?:\.\d+)?) ?(?!dozens)({'|'.join(_SCALES)})s?\b", _scaled, text)
    # Other bases: (101)_{2}, 101_{two} and 101 in base 2 -> 101_{2}
    text = re.sub(r"\(([\dA-F.]+)\)(?=_\{)", r"\1", text)
    text = re.sub(rf"(?<=[\dA-F])_\{{({'|'.join(NUMBER_WORDS)})\}}", lambda m: f"_{{{NUMBER_WORDS[m[1]]}}}", text)
    return re.sub(r"(?<=[\dA-F]) \(?(?:in )?base[ -](\d+)\)?", r"_{\1}", text)


def _without_separators(number: re.Match[str]) -> str:
    """Inside brackets the commas of (12,102) separate members."""
    before = number.string[: number.start()]
    depth = len(re.findall(r"[(\[]|\\\{", before)) - len(re.findall(r"[])]|\\\}", before))
    return number[0] if depth > 0 else number[0].replace(",", "")


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _mixed(match: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, match.groups())
    return rf"\frac{{{whole * denominator + numerator}}}{{{denominator}}}" if numerator < denominator else match[0]


def _scaled(match: re.Match[str]) -> str:
    return f"{Decimal(match[1]) * _SCALES[match[2].lower()]:f}"


def split_unit(value: str) -> tuple[str, frozenset[str]]:
    """Takes a last symbol for a unit where it could also be a variable, as in 2600g and 3/4 m."""
    match = _UNIT_OR_VARIABLE.fullmatch(value)
    return (match[1], units_in(_UNIT_SYMBOLS.get(match[2], ""))) if match else (value, frozenset())


def _spell_out_units(latex: str) -> str:
    """Replaces each unit's symbol by its name. Removes the marks of text mode."""
    # 20°C -> 20° celsius
    latex = re.sub(rf"°[ {_TEXT_MARK}]*([CF])\b", lambda m: "° celsius" if m[1] == "C" else "° fahrenheit", latex)
    # 5 p.m. -> 5 pm
    latex = re.sub(rf"(?<=\d)[ {_TEXT_MARK}]{{0,4}}([ap])\.m\b\.?", r" \1m", latex)
    # \mu\text{m} -> \text{\mu m}
    latex = re.sub(rf"\\mu {_TEXT_MARK}", rf"{_TEXT_MARK}\\mu ", latex)
    latex = _UNIT.sub(lambda match: _spelled(match[0]), latex)
    latex = _LAST_UNIT.sub(lambda match: match[1] + _spelled(match[2]), latex)
    return latex.replace(_TEXT_MARK, "")


def _spelled(symbols: str) -> str:
    """From "cm^2" to " centimeter square "."""
    names = [_UNIT_SYMBOLS[symbol] for symbol in re.findall(_ANY_UNIT, symbols.replace("cdot", ""))]
    powers = [{"2": "square", "3": "cubic"}[power] for power in re.findall("[23]", symbols)]
    return f" {' '.join(names + powers)} "


def abbreviated(latex: str) -> str:
    """With the symbol in place of the name of each plain metric unit."""
    symbols = {name: symbol for symbol, name in _METRIC.items()} | {"hour": "h"}
    return re.sub(r"(?<= )([a-z]+?)s?\b", lambda word: symbols.get(word[1], word[0]), latex)


def units_in(words: str) -> frozenset[str]:
    """The unit that the words begin with, as a set of names. Other nouns, such as "eggs", are not compared."""
    names: set[str] = set()
    for word in re.findall(r"[a-z]+", words.lower()):
        spelled = _UNIT_SYMBOLS.get(word, word) if len(word) > 2 else word
        spelled = spelled.replace("metre", "meter").replace("litre", "liter")
        if found := {spelled, spelled.removesuffix("s")} & (_UNIT_NAMES | _POWERS):
            names |= found
        elif not (names and word == "per"):
            break
    return frozenset(() if names <= _POWERS else names)
