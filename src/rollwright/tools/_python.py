"""Python, in the sandbox."""

from collections.abc import Awaitable, Callable

from rollwright._agent.tools import ToolUnavailable
from rollwright._records.errors import SettingsError
from rollwright._sandbox import SandboxError, find_bubblewrap, run_python
from rollwright.tools._shared import check_counts, check_timeout, described

_DESCRIPTION = (
    "Runs a Python program and returns what it prints. Only the standard library is available, and nothing is kept "
    "between calls."
)


def python(
    *,
    name: str = "python",
    timeout: float = 10.0,
    memory_mb: int = 512,
    max_output: int = 4000,
    unsafe_no_sandbox: bool = False,
) -> Callable[[str], Awaitable[str]]:
    """A tool that runs a program with no network and none of your files.

    Args:
        name: What the model calls it.
        timeout: Seconds for one program.
        memory_mb: The memory of each of its processes.
        max_output: Bytes kept of its output, and of its errors.
        unsafe_no_sandbox: Runs the model's code as you, with your files and your network.
    """
    check_timeout(timeout)
    check_counts(memory_mb=memory_mb, max_output=max_output)
    if not isinstance(unsafe_no_sandbox, bool):
        raise SettingsError(f"`unsafe_no_sandbox` must be True or False, but it is {unsafe_no_sandbox!r:.80}.")
    if not unsafe_no_sandbox:
        try:
            find_bubblewrap()
        except SandboxError as error:
            raise SettingsError(str(error)) from None

    async def run(code: str) -> str:
        try:
            result = await run_python(
                code, timeout=timeout, memory_mb=memory_mb, max_output=max_output, unsafe_no_sandbox=unsafe_no_sandbox
            )
        except SandboxError as error:
            raise ToolUnavailable(str(error)) from None
        parts = [result.stdout.rstrip(), result.stderr.rstrip()]
        if result.timed_out:
            parts.append(f"[stopped after {timeout:g} seconds]")
        elif result.exit_code:
            parts.append(f"[exit code {result.exit_code}]")
        return "\n".join(filter(None, parts)) or "[no output: use print() to see a value]"

    return described(run, name, _DESCRIPTION)
