"""Reads an example's unit tests, and refuses those that every solution would pass, or none could."""

import ast
import sys
from contextlib import suppress

from rollwright._records.episode import Example

_DEFINITION = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def read_tests(example: Example, entry_point: str) -> tuple[str, list[str]]:
    """Their source, and the names of the functions and classes that it defines."""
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
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"The example's tests are not valid Python: {error}. Correct the data.") from None
    _check_imports(tree)
    defined = [node.name for node in tree.body if isinstance(node, _DEFINITION)]
    if "check" in defined and not any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree)):
        if not entry_point.isidentifier():
            raise ValueError("The tests define `check` and never call it. Name its argument in a column `entry_point`.")
        source += f"\ncheck({entry_point})"
    elif not any(map(_runs, tree.body)):
        raise ValueError("The example's tests check nothing. Write asserts, or `test_` functions without parameters.")
    return source, defined


def _runs(node: ast.stmt) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name.startswith("test") and not node.args.args
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in node.bases)
    return any(isinstance(inner, ast.Assert | ast.Call | ast.Raise) for inner in ast.walk(node))


def _check_imports(tree: ast.Module) -> None:
    modules = [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in tree.body if isinstance(node, ast.ImportFrom)]
    for module in modules:
        if module.partition(".")[0] not in {*sys.stdlib_module_names, "solution"}:
            raise ValueError(
                f"The example's tests import `{module}`, but the sandbox has only the standard library and `solution`. "
                "Rewrite the tests without it."
            )
