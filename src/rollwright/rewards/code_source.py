"""Reads an example's unit tests, and decides which of the names that they use are the solution's to define.

Tests that every solution would pass, or none could, are refused with a `ValueError`.
"""

import ast
import builtins
import re
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from rollwright.types.episode import Example

_FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
_DEFINITION = _FUNCTION | ast.ClassDef
_BUILTINS = frozenset(dir(builtins))
_EQUALITY_ASSERTS = {f"assert{kind}Equal" for kind in ("", "Almost", "Count", "Dict", "List", "Sequence", "Set")}
# Tests often write what they expect with these, and leave the import to the solution.
_STANDARD_NAMES = {
    **dict.fromkeys(["Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"], "collections"),
    **dict.fromkeys(["isclose", "isnan", "isinf", "fabs", "inf", "nan", "pi"], "math"),
    "Fraction": "fractions",
    "Decimal": "decimal",
    "deepcopy": "copy",
}
# The same, but a problem may also ask for one of these. So they count as standard only if it names what it asks for.
_COMMON_FUNCTIONS = {
    **dict.fromkeys(["ceil", "comb", "cos", "exp", "factorial", "floor", "gcd", "log", "sin", "sqrt"], "math"),
    **dict.fromkeys(["combinations", "permutations"], "itertools"),
    "reduce": "functools",
}
_PACKAGES = {"np", "numpy", "pd", "pandas", "pytest", "scipy", "torch"}
_NAME_IN_STRING = r"^\w+$|[^\W\d]\w*(?=\()"
"""A string that is one name, or a name that is called within a string."""


@dataclass(frozen=True)
class Tests:
    source: str
    helpers: str
    """What runs before them: the prompt, without the definitions that it leaves to the solution."""
    defined: list[str]
    """The functions and classes that they define."""
    wanted: list[str]
    """The names that they take from the solution."""
    required: list[str]
    """Those of `wanted` that the problem asks for by name."""
    modules: dict[str, list[str]]
    """Those of `wanted` that may be standard modules, with the attributes that are used."""
    records: list[str]
    """Their classes that only hold data, such as `ListNode`, which the solution may use."""
    patched: list[str]
    """What they patch in standard modules, such as `time.time`."""


def read_tests(example: Example, entry_point: str, prompt: str) -> Tests:
    """`prompt` is the start of the solution as a whole program, or empty."""
    source = example.get("tests") or example.get("test")
    if isinstance(source, str) and source.lstrip().startswith("["):  # A list, as a table's cell holds it.
        with suppress(ValueError, SyntaxError):
            source = ast.literal_eval(source.strip())
    if isinstance(source, list | tuple) and all(isinstance(line, str) for line in source):
        source = "\n".join(source)
    if not isinstance(source, str):
        raise ValueError(
            "`unit_tests` needs Python source, or a list of its lines, in a column named `tests` or `test`. "
            f"The example has no such value. Its columns are {list(example)}."
        )
    return _read(source, entry_point, prompt)


@lru_cache(maxsize=32)  # A group's episodes share their tests.
def _read(source: str, entry_point: str, prompt: str) -> Tests:
    try:
        tree = ast.parse(source)
        symtable.symtable(source, "tests", "exec")
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"The example's tests are not valid Python: {error}. Correct the data.") from None
    imports = _imports(tree)
    top_level = [inner for node in tree.body for inner in (node.body if isinstance(node, ast.If) else [node])]
    defined = [node.name for node in top_level if isinstance(node, _DEFINITION)]
    source = _runnable(source, tree, defined, entry_point)
    helpers, required = _split_prompt(prompt, entry_point)

    # Whatever the tests and the helpers use and do not define is the solution's, unless it is a standard name.
    wanted = _free_names(tree, source, helpers) | required
    modules = _module_uses(tree, (wanted - required) & sys.stdlib_module_names)
    if packages := _module_uses(tree, (wanted - required) & _PACKAGES):
        raise ValueError(f"The example's tests use `{min(packages)}`, but the sandbox has only the standard library.")
    _, helper_names = _globals(helpers)
    known = _STANDARD_NAMES | _COMMON_FUNCTIONS if required else _STANDARD_NAMES
    standard = (wanted - required).intersection(known) - _instantiated(tree)
    uses_solution = wanted - standard - modules.keys() or "solution" in imports
    if uses_solution:
        wanted -= standard
        helpers += "".join(f"\nfrom {known[name]} import {name}" for name in sorted(standard))
    elif not standard and (name := _builtin_under_test(tree)):
        wanted.add(name)
        required = {name}
    elif not wanted:
        raise ValueError(
            "The example's tests use nothing of the solution. Name its function in a column `entry_point`."
        )

    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    if "*" not in _imports(ast.parse(helpers)) | imports:  # Or else a name in `wanted` may be a standard one.
        _validate_bases(classes, wanted)
    trusted = {*defined, *helper_names, *modules, *standard, *_BUILTINS, *sys.stdlib_module_names} - required
    return Tests(
        source=_expected_first(source, trusted),
        helpers=helpers,
        defined=defined,
        wanted=sorted(wanted),
        required=sorted(required),
        modules=modules,
        records=[node.name for node in classes if _only_holds_data(node)],
        patched=_patched(tree),
    )


def _runnable(source: str, tree: ast.Module, defined: list[str], entry_point: str) -> str:
    """Adds the call that HumanEval's `check(candidate)` lacks, and refuses tests of which nothing would run."""
    if "check" in defined and "check" not in _names(tree):
        if not entry_point.isidentifier():
            raise ValueError("The tests define `check` and never call it. Name its argument in a column `entry_point`.")
        return f"{source}\ncheck({entry_point})"
    if not any(map(_is_run_as_test, tree.body)):
        raise ValueError("The example's tests check nothing. Write asserts, or `test_` functions without parameters.")
    return source


def _free_names(tree: ast.Module, source: str, helpers: str) -> set[str]:
    """The global names that the tests or the helpers use, and that neither they nor Python define."""
    used, bound = _globals(source)
    used_by_helpers, bound_by_helpers = _globals(helpers)
    if used & {"eval", "exec", "globals"}:
        used |= {name for text in _strings(tree) for name in re.findall(_NAME_IN_STRING, text, re.ASCII)}
    free = (used | used_by_helpers) - bound - bound_by_helpers - _BUILTINS
    return {name for name in free if not name.startswith("__")}


def _split_prompt(prompt: str, entry_point: str) -> tuple[str, set[str]]:
    """The code that the prompt gives whole, and the names that it asks for."""
    tree = ast.parse(prompt)
    asked = {entry_point} if entry_point else set()
    for node in tree.body:
        if isinstance(node, _DEFINITION):
            functions = [node] if isinstance(node, _FUNCTION) else node.body
            if any(isinstance(each, _FUNCTION) and (each.name == entry_point or _is_stub(each)) for each in functions):
                asked.add(node.name)
    tree.body = [node for node in tree.body if not (isinstance(node, _DEFINITION) and node.name in asked)]
    return ast.unparse(tree), asked


def _is_stub(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """Whether its body is only `pass`, a docstring, `...` or `raise NotImplementedError`."""
    return all(
        isinstance(node, ast.Pass)
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        or ast.unparse(node).startswith("raise NotImplementedError")
        for node in function.body
    )


def _globals(source: str) -> tuple[set[str], set[str]]:
    """The global names that a program reads, and those that it binds."""
    top = symtable.symtable(source, "tests", "exec")
    used = set()
    bound = set()
    tables = [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is top or symbol.is_global():
                if symbol.is_referenced():
                    used.add(symbol.get_name())
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
    return used, bound


def _module_uses(tree: ast.Module, names: set[str]) -> dict[str, list[str]]:
    """Those of `names` that occur only before a dot, with what follows it."""
    uses: dict[str, list[str]] = {}
    counts = dict.fromkeys(names, 0)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in names:
            counts[node.id] += 1
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in names:
            uses.setdefault(node.value.id, []).append(node.attr)
    return {name: sorted(set(attributes)) for name, attributes in uses.items() if len(attributes) == counts[name]}


def _strings(tree: ast.AST) -> list[str]:
    return [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _patched(tree: ast.Module) -> list[str]:
    """The dotted paths in standard modules that the tests assign to, or replace with `mock.patch`."""
    paths = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(attr="object"), args=[owner, ast.Constant(value=str(name)), *_]):
                paths.add(f"{ast.unparse(owner)}.{name}")
            case ast.Call(args=[ast.Constant(value=str(path)), *_]) if ast.unparse(node.func).endswith("patch"):
                paths.add(path)
            case ast.Attribute(ctx=ast.Store()):
                paths.add(ast.unparse(node))
    return sorted(path for path in paths if "." in path and path.partition(".")[0] in sys.stdlib_module_names)


def _instantiated(tree: ast.Module) -> set[str]:
    """The classes whose attributes are tried, as in `c = Counter(); c.increment()`. They are under test."""
    receivers = {ast.unparse(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return {
        ast.unparse(node.value.func)
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
        if ast.unparse(node.targets[0]) in receivers
    }


def _builtin_under_test(tree: ast.Module) -> str | None:
    """A problem may call its function `sum`. That is then the first innermost call of every assert."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            innermost = [call for call in _calls(node.test) if len(list(_calls(call))) == 1]
            if innermost:
                found.add(ast.unparse(min(innermost, key=lambda call: (call.lineno, call.col_offset)).func))
    return found.pop() if len(found) == 1 and found <= _BUILTINS else None


def _validate_bases(classes: list[ast.ClassDef], wanted: set[str]) -> None:
    for node in classes:
        for base in map(ast.unparse, node.bases):
            if base in wanted and not base.endswith(("Error", "Exception")):
                raise ValueError(
                    f"The tests' class `{node.name}` extends the solution's `{base}`, which is in another process. "
                    "Rewrite the tests without that."
                )


def _only_holds_data(node: ast.ClassDef) -> bool:
    """Whether the class is a mere record. Any other may be the tests' oracle, which the solution must not use."""
    methods = {each.name for each in node.body if isinstance(each, _FUNCTION)}
    return not _is_run_as_test(node) and methods <= {"__init__", "__repr__", "__str__", "__eq__", "__lt__", "__hash__"}


def _expected_first(source: str, trusted: set[str]) -> str:
    """In `f(xs) == sorted(xs)` this computes the right side first, since `f` would otherwise pass by emptying `xs`."""
    tree = ast.parse(source)
    changed = False
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            changed |= _hoist_expected(body, trusted)
        if isinstance(node, ast.Compare) and [type(each) for each in node.ops] == [ast.Eq]:
            if _is_oracle(node.comparators[0], node.left, trusted):
                node.left, node.comparators = node.comparators[0], [node.left]
                changed = True
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _EQUALITY_ASSERTS:
            sides = node.args[:2]
            if len(sides) == 2 and _is_oracle(sides[1], sides[0], trusted):
                node.args[:2] = sides[::-1]
                changed = True
    return ast.unparse(tree) if changed else source


def _hoist_expected(body: list[ast.stmt], trusted: set[str]) -> bool:
    """The same for `result = f(xs)`, followed by `assert result == sorted(xs)`."""
    before = len(body)
    for index in reversed(range(before - 1)):
        match body[index : index + 2]:
            case [
                ast.Assign(targets=[ast.Name(id=result)], value=actual),
                ast.Assert(test=ast.Compare(left=ast.Name(id=left), ops=[ast.Eq()], comparators=[expected]) as test),
            ] if left == result and result not in _names(expected) and _is_oracle(expected, actual, trusted):
                test.comparators = [ast.Name("__expected__", ast.Load())]
                body[index:index] = ast.parse(f"__expected__ = {ast.unparse(expected)}").body
    return len(body) > before


def _is_oracle(expected: ast.expr, actual: ast.expr, trusted: set[str]) -> bool:
    """Whether `expected` is computed, without the solution, from a variable that `actual` passes to the solution."""
    computes = any(isinstance(node, ast.Call | ast.Slice | ast.comprehension) for node in ast.walk(expected))
    # A function that works in place may well return the new length.
    if not computes or (isinstance(expected, ast.Call) and ast.unparse(expected.func) == "len"):
        return False
    arguments = [each for call in _calls(actual) if _callee(call) not in trusted for each in call.args]
    passed = {name for argument in arguments for name in _names(argument)} - trusted
    return bool(passed & _names(expected)) and all(_callee(call) in trusted | passed for call in _calls(expected))


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).partition(".")[0]


def _calls(tree: ast.AST) -> Iterator[ast.Call]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _is_run_as_test(node: ast.stmt) -> bool:
    """Whether the harness would check anything by running this top-level statement."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name.startswith("test") and len(node.args.args) == len(node.args.defaults)
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in node.bases)
    return any(isinstance(inner, ast.Assert | ast.Call | ast.Raise) for inner in ast.walk(node))


def _imports(tree: ast.Module) -> set[str]:
    """The modules that a program imports, with "*" if it takes all of a standard one's names."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            for module in modules:
                # An import within a `try` or a function may be optional.
                if node in tree.body and module.partition(".")[0] not in {*sys.stdlib_module_names, "solution"}:
                    raise ValueError(
                        f"The example imports `{module}`, but the sandbox has only the standard library and "
                        "`solution`. Rewrite it without that."
                    )
            found.update(modules)
            if node.names[0].name == "*" and modules != ["solution"]:
                found.add("*")
    return found
