"""The reward for code that passes its tests."""

import ast
import marshal
import re
import textwrap
from functools import cache
from importlib.resources import files

from rollwright.rewards.code_source import read_tests
from rollwright.sandbox import SandboxError, run_python
from rollwright.types.episode import Episode, Example
from rollwright.types.errors import ToolUnavailable

_FENCE = re.compile(r"^([ \t]*+)```++[ \t]*+(\w*+)[^\n`]*+\n(.*?)(?:^[ \t]*+```|\Z)", re.MULTILINE | re.DOTALL)
"""A Markdown code block, which may be unclosed: its indent, its language and its code."""
_DEFINED = re.compile(r"^(?:async def|def|class) (\w+)", re.MULTILINE)
"""The name of a top-level function or class."""
_MAX_SOLUTION_CHARACTERS = 1_000_000
# In the order in which they import one another
_SANDBOX_MODULES = ("plain_values", "proxies", "solution", "harness")
_LOADER = """\
import marshal, sys
for name, code in marshal.loads({modules!r}):
    harness = sys.modules[name] = type(sys)(name)
    exec(code, vars(harness))
"""


async def unit_tests(episode: Episode, *, timeout: float = 10.0, unsafe_no_sandbox: bool = False) -> float:
    """1 if the Python in the reply passes all of the example's `tests` (or `test`) in a sandbox, within `timeout` s.

    Raises:
        ToolUnavailable: The tests are unusable, or the sandbox is missing or broken. No reply can cause this.
    """
    example = episode.example
    entry_point = str(example.get("entry_point") or "").strip()
    prompt = _preamble(example, entry_point)
    preamble = _completed(prompt) or ""
    try:
        tests = read_tests(example, entry_point, preamble)
    except ValueError as error:
        raise ToolUnavailable(str(error)) from None
    solution = _solution(episode.answer, entry_point, tests.source)
    if len(solution) > _MAX_SOLUTION_CHARACTERS:
        return 0.0
    if solution.lstrip("\r\n").startswith((" ", "\t")):  # It is the body of the function that the prompt began.
        preamble = ""
        solution = f"{prompt}\n{solution}" if prompt else textwrap.dedent(solution)

    serving = f"{_loader()}harness.serve_solution({preamble!a}, {solution!a})\n".encode()
    program = f"{_loader()}harness.run_tests({serving!r}, **{vars(tests)!a})\n"
    try:
        result = await run_python(program, timeout=timeout, unsafe_no_sandbox=unsafe_no_sandbox)
    except SandboxError as error:
        raise ToolUnavailable(str(error)) from None
    if not result.stdout.startswith("started"):  # It is written before any of the solution runs.
        cause = f"it took over {timeout:g} s. Raise `timeout`." if result.timed_out else result.stderr.strip()
        raise ToolUnavailable(f"The program that runs the tests did not start: {cause}")
    return float(result.stdout == "started passed" and result.exit_code == 0)


@cache
def _loader() -> str:
    """Source that loads the harness. The sandbox has this same interpreter, so the modules are compiled only once."""
    modules = []
    for name in _SANDBOX_MODULES:
        source = (files(__package__) / "sandboxed" / f"{name}.py").read_text(encoding="utf-8")
        code = compile(source, name, "exec", dont_inherit=True, optimize=2)
        modules.append((f"{__package__}.sandboxed.{name}", code))
    return _LOADER.format(modules=marshal.dumps(modules))


def _preamble(example: Example, entry_point: str) -> str:
    """A prompt that is the start of the program, with the imports and helpers that the tests may need."""
    prompt = example.get("prompt")
    if entry_point and isinstance(prompt, str) and f"def {entry_point}" in prompt and _completed(prompt):
        return prompt
    return ""


def _completed(source: str) -> str | None:
    """The source as a whole program, if it is one or lacks only a body."""
    for program in (source, f"{source}\n    pass"):
        try:
            ast.parse(program)
        except (SyntaxError, ValueError):
            continue
        return program
    return None


def _solution(reply: str, entry_point: str, tests: str) -> str:
    """The last block that defines what the tests use, because replies often end with examples or tests of their own."""
    blocks = [
        re.sub(f"(?m)^{indent}", "", code)
        for indent, language, code in _FENCE.findall(reply)
        if language.lower() in ("", "py", "python", "python3")
    ]
    wanted = {entry_point} if entry_point else set(re.findall(r"\w+", tests)) - set(_DEFINED.findall(tests))
    defining = [block for block in blocks if wanted.intersection(_DEFINED.findall(block))]
    candidates = defining or blocks or [reply]
    return candidates[-1]
