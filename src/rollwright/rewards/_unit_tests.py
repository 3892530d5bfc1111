"""The reward for code that passes its tests."""

import ast
import re
import secrets
import textwrap
from functools import cache
from importlib.resources import files

from rollwright._records.episode import Episode, Example
from rollwright._sandbox import run_python
from rollwright.rewards._test_source import read_tests

_FENCE = re.compile(r"^([ \t]*)```+[ \t]*(\w*)[^\n`]*\n(.*?)(?:^[ \t]*```|\Z)", re.MULTILINE | re.DOTALL)
_DEFINED = re.compile(r"^(?:async def|def|class) (\w+)", re.MULTILINE)


async def unit_tests(episode: Episode, *, timeout: float = 10.0, unsafe_no_sandbox: bool = False) -> float:
    """1 if the Python in the reply passes all of the example's `tests` (or `test`) in a sandbox, within `timeout` s."""
    example = episode.example
    entry_point = str(example.get("entry_point") or "").strip()
    tests, defined = read_tests(example, entry_point)
    preamble, solution = _preamble(example, entry_point), _solution(episode.answer, entry_point, tests)
    if solution.lstrip("\r\n").startswith((" ", "\t")):  # It is the body of the function that the prompt began.
        preamble, solution = "", f"{preamble}\n{solution}" if preamble else textwrap.dedent(solution)
    elif preamble:
        preamble = _completed(preamble) or ""

    # An exit status proves nothing, since the solution can choose it. The secret is written only after the last test.
    secret = secrets.token_hex(16)
    arguments = ascii((preamble, solution, tests, defined, secret))
    result = await run_python(f"{_harness()}\nrun{arguments}\n", timeout=timeout, unsafe_no_sandbox=unsafe_no_sandbox)
    if not result.stdout.startswith("started"):
        cause = f"it took over {timeout:g} s. Raise `timeout`." if result.timed_out else result.stderr.strip()
        raise RuntimeError(f"The program that runs the tests did not start: {cause}")
    return float(secret in result.stdout)


@cache
def _harness() -> str:
    return (files(__package__) / "_harness.py").read_text(encoding="utf-8")


def _preamble(example: Example, entry_point: str) -> str:
    """A prompt that is the start of the program, with the imports and helpers that the tests may need."""
    prompt = example.get("prompt")
    begins_it = entry_point and isinstance(prompt, str) and f"def {entry_point}" in prompt and _completed(prompt)
    return str(prompt) if begins_it else ""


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
    return ([block for block in blocks if wanted.intersection(_DEFINED.findall(block))] or blocks or [reply])[-1]
