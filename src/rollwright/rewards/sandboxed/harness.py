"""The two programs that test a solution.

`run_tests` is the sandbox's first program. It holds the tests and gives the verdict. It starts `serve_solution` in a
fresh interpreter, which has never held the tests, and reaches the solution only through `solution.Solution`.
"""

import builtins
import importlib
import os
import signal
import sys
from contextlib import suppress
from types import CoroutineType, FunctionType, GeneratorType, ModuleType
from typing import Any, NoReturn

from rollwright.rewards.sandboxed.proxies import Peer, locate
from rollwright.rewards.sandboxed.solution import Solution

_PR_SET_DUMPABLE = 4
_SETTERS = ("random.seed", "os.chdir", "sys.setrecursionlimit")
"""Functions that set a process's state. When the tests call one, it is called in the solution's process too."""


def run_tests(
    program: bytes,
    *,
    source: str,
    helpers: str,
    defined: list[str],
    wanted: list[str],
    required: list[str],
    modules: dict[str, list[str]],
    records: list[str],
    patched: list[str],
) -> NoReturn:
    """`program` runs `serve_solution`. The other arguments are the fields of `code_source.Tests`."""
    _hide()
    # What the tests print must not push the verdict past the cap on output. No child inherits the copy.
    verdict = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    os.write(verdict, b"started")

    module = sys.modules["prompt"] = sys.modules["__main__"] = ModuleType("prompt")
    names = vars(module)
    solution = Solution(*_start(program), names, source, records)
    solution.request("load", None)
    for path in patched:
        with suppress(ImportError, AttributeError):  # It is not a module's attribute.
            solution.watch(path)
    for path in _SETTERS:
        if path.partition(".")[2] in source:
            _set_in_both(path, solution)
    for name in wanted:
        if name in modules and (standard := _standard_module(name, modules[name])):
            names[name] = standard
        elif not solution.bind(name) and name in required and hasattr(builtins, name):
            raise NameError(name)
    own = {name: names[name] for name in required if name in names}
    exec(helpers, names)
    names.update(own)  # An `import *` may have replaced one.
    sys.modules["solution"] = _as_module(solution, names, wanted)

    if "unittest" in source:
        import unittest

        vars(unittest)["main"] = lambda *args, **kwargs: None  # It would exit before the verdict.
    module.__name__ = "__main__"  # A main guard is shut for the prompt and open for the tests.
    exec(source, names)
    for name in defined:
        _run_test(name, names.get(name))

    os.write(verdict, b" passed")
    os._exit(0)  # Without waiting for threads that the tests left


def _hide() -> None:
    """Hides the tests from the solution, which runs as the same user and in the same folder."""
    os.remove("main.py")
    del sys.path[0]  # That folder, where the solution could leave a module for the tests to import
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Not an exception, which a test might catch
    if sys.platform == "linux":
        import ctypes

        # This closes the process's memory and open files to others, in /proc and to system calls.
        if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4):
            sys.exit("The system would not hide the tests' memory from the solution.")


def _start(program: bytes) -> tuple[int, int]:
    """Gives the pipes from and to the solution's process."""
    with open("main.py", "wb") as file:
        file.write(program)
    reading, its_writing = os.pipe()
    its_reading, writing = os.pipe()
    for end in (its_reading, its_writing):
        os.set_inheritable(end, True)
    command = [sys.executable, "-B", "-s", "main.py", str(its_reading), str(its_writing)]
    os.posix_spawn(sys.executable, command, os.environ)
    os.close(its_reading)
    os.close(its_writing)
    return reading, writing


def _set_in_both(path: str, solution: Solution) -> None:
    """Makes a function that sets the state of this process set that of the solution's too."""
    module, name = locate(path)
    original = getattr(module, name)

    def setter(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        solution.request("set", path, (*args, *kwargs.values()))

    setattr(module, name, setter)


def _standard_module(name: str, attributes: list[str]) -> ModuleType | None:
    """Tests often use `math.isclose` and leave the import to the solution. But `queue.push` is no use of `queue`."""
    try:
        module = importlib.import_module(name)
    except ImportError:
        return None
    return module if all(hasattr(module, attribute) for attribute in attributes) else None


def _as_module(solution: Solution, names: dict[str, Any], wanted: list[str]) -> ModuleType:
    """What `import solution` gives. The prompt's helpers are the tests' own here too."""
    helpers = {name: value for name, value in names.items() if name not in wanted and not name.startswith("__")}

    class Module(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name == "__all__":  # The tests have the names that they use. More could only shadow theirs.
                return []
            if name.startswith("__"):
                raise AttributeError(name)
            return helpers[name] if name in helpers else solution.request("global", name)

        def __setattr__(self, name: str, value: Any) -> None:
            solution.request("assign", name, value)

        def __delattr__(self, name: str) -> None:
            solution.request("forget", name)

    return Module("solution")


def _run_test(name: str, test: object) -> None:
    """Tests that are only defined, as for pytest or unittest, would otherwise pass any solution."""
    if isinstance(test, type) and any(base.__module__ == "unittest.case" for base in test.__mro__):
        import unittest

        result = unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult())
        if not result.wasSuccessful():
            raise AssertionError(name)
    elif isinstance(test, type) and name.startswith("Test"):
        for method in dir(test):
            if method.startswith("test"):
                case = test()
                if setup := getattr(case, "setup_method", None):
                    takes_method = setup.__code__.co_argcount > 1
                    arguments = [method] if takes_method else []
                    setup(*arguments)
                _finish(getattr(case, method)())
    elif isinstance(test, FunctionType) and name.startswith("test") and not _needs_arguments(test):
        _finish(test())


def _needs_arguments(function: FunctionType) -> bool:
    return function.__code__.co_argcount > len(function.__defaults__ or ())


def _finish(result: object) -> None:
    """Runs the body of a test that is a coroutine or a generator."""
    if isinstance(result, CoroutineType):
        import asyncio

        asyncio.run(result)
    elif isinstance(result, GeneratorType):
        list(result)


def serve_solution(*sources: str) -> NoReturn:
    """Runs `sources` as the module `solution` when asked to, and answers the tests' requests until they end."""
    module = sys.modules["solution"] = ModuleType("solution")
    reading, writing = map(int, sys.argv[1:])
    del sys.argv[1:]
    for end in (reading, writing):
        os.set_inheritable(end, False)
    _Tests(reading, writing, module, sources).serve()


class _Tests(Peer):
    """The tests, as the solution's process sees them."""

    def __init__(self, reading: int, writing: int, module: ModuleType, sources: tuple[str, ...]) -> None:
        super().__init__(reading, writing, vars(module), sign=-1)
        self._module = module
        self._sources = sources

    def perform(self, action: str, target: Any, *args: Any) -> Any:
        match action:
            case "load":
                for source in self._sources:
                    exec(compile(source, "<solution>", "exec", dont_inherit=True), self.names)
                return None
            case "global":
                return getattr(self._module, target)
            case "assign":
                return setattr(self._module, target, *args)
            case "forget":
                return delattr(self._module, target)
            case "set":
                return getattr(*locate(target))(*args[0])
            case "environ":
                os.environ.clear()
                return os.environ.update(target)
            case "offer":
                self.names.setdefault(target, *args)
                return None
            case "fields":
                state = object.__getstate__(target)  # With slots it is a pair of dicts.
                parts = state if isinstance(state, tuple) else (state,)
                return {name: value for part in parts for name, value in (part or {}).items()}
        return super().perform(action, target, *args)
