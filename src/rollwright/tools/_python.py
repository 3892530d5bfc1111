"""Python, in the sandbox."""

from collections.abc import Awaitable, Callable

from rollwright._records.errors import SettingsError, ToolUnavailable
from rollwright._records.options import check_count, check_switch, check_timeout
from rollwright._sandbox import SandboxError, find_bubblewrap, run_python
from rollwright.tools._shared import described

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
    check_count("memory_mb", memory_mb)
    check_count("max_output", max_output)
    check_switch("unsafe_no_sandbox", unsafe_no_sandbox)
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
