"""Tells units from variables, and gives each unit one name, so that 5 cm matches 5 centimetres but not 5 km."""

import re

TEXT_MARK = "\x01"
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
_SYMBOLS = {
    prefix + symbol: scale + name for prefix, scale in _PREFIXES.items() for symbol, name in _METRIC.items()
} | {symbol: name for name, symbols in _OTHERS.items() for symbol in symbols.split()}
_POWERS = frozenset(("square", "cubic"))
_NAMES = frozenset(_SYMBOLS.values()) | frozenset(_OTHERS)

# Other symbols are units only in text mode or after a number and a space: 2m and 2mg may be products.
_CERTAIN = r"[ckn]m|mm|kg|m[lL]|k[JWN]|[kMG]?(?:eV|Hz|Pa)|ft|yd|lbs?|oz|hrs?|[ap]m|[AP]M|m(?=/s)|\\Omega"
_ANY = "|".join(re.escape(symbol) for symbol in sorted(_SYMBOLS, key=len, reverse=True))
_POWER = r"(?![A-Za-z_(])(?: ?\^ ?(?:-?\d|\{-?\d\}))?"
_FURTHER = rf"(?:(?:[ /{TEXT_MARK}]|\\cdot){{1,6}}(?:{_ANY}){_POWER})*"
_AFTER_A_VALUE = rf"(?:(?<=[\d}})$])|(?<=\\pi))[ {TEXT_MARK}]{{0,4}}"
_IN_TEXT_MODE = rf"(?:(?<={TEXT_MARK})|(?<={TEXT_MARK} ))(?:{_ANY})(?!\))"
_UNIT = re.compile(rf"{_AFTER_A_VALUE}(?:{_CERTAIN}|{_IN_TEXT_MODE}){_POWER}{_FURTHER}")
_TENS = r"(?: ?\\times ?10\^\{?-?\d+\}?)?"
_LAST_UNIT = re.compile(
    rf"(?:^|(?<=[A-Za-z=):] )|(?<=[=$])|(?<=\\approx ))(-?[\d,]{{0,30}}(?:\.\d+(?=m\^)|(?:\.\d*)?\d{_TENS}\$? ))"
    rf"(?!in \w)((?:{_ANY}){_POWER}{_FURTHER})(?=\.?$|,? [a-z]{{2}})"
)
# A lone digit against one letter, as in 2m, is more often a coefficient, and 12K and 12M are larger numbers.
_UNIT_OR_VARIABLE = re.compile(rf"(.*\d|.*10\^\{{-?\d+\}})(?: |(?<=[\d.]\d)(?![KMT])|(?=[kKMGT]B|mph))({_ANY}|mph)")


def split_unit(value: str) -> tuple[str, frozenset[str]]:
    """Takes a last symbol for a unit where it could also be a variable, as in 2600g and 3/4 m."""
    match = _UNIT_OR_VARIABLE.fullmatch(value)
    return (match[1], units_in(_SYMBOLS.get(match[2], ""))) if match else (value, frozenset())


def spell_out_units(latex: str) -> str:
    """Replaces each unit's symbol by its name. Removes the marks of text mode."""
    latex = re.sub(rf"°[ {TEXT_MARK}]*([CF])\b", lambda m: "° celsius" if m[1] == "C" else "° fahrenheit", latex)
    latex = re.sub(rf"(?<=\d)[ {TEXT_MARK}]{{0,4}}([ap])\.m\b\.?", r" \1m", latex)
    latex = re.sub(rf"\\mu {TEXT_MARK}", rf"{TEXT_MARK}\\mu ", latex)
    latex = _UNIT.sub(lambda match: _spelled(match[0]), latex)
    latex = _LAST_UNIT.sub(lambda match: match[1] + _spelled(match[2]), latex)
    return latex.replace(TEXT_MARK, "")


def _spelled(symbols: str) -> str:
    names = [_SYMBOLS[symbol] for symbol in re.findall(_ANY, symbols.replace("cdot", ""))]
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
        spelled = _SYMBOLS.get(word, word) if len(word) > 2 else word
        spelled = spelled.replace("metre", "meter").replace("litre", "liter")
        if found := {spelled, spelled.removesuffix("s")} & (_NAMES | _POWERS):
            names |= found
        elif not (names and word == "per"):
            break
    return frozenset(() if names <= _POWERS else names)
