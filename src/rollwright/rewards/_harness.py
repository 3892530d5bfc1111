"""Runs a solution and its tests. This file is never imported: a copy of its text is run in the sandbox."""

import os
import sys
from types import CoroutineType, FunctionType, ModuleType


def run(preamble: str, solution: str, tests: str, defined: list[str], secret: str) -> None:
    os.remove("main.py")  # This copy, which holds the tests and the secret
    # A solution that prints without end must not push the verdict past the cap on output.
    verdict, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    os.write(verdict, b"started ")

    module = sys.modules["solution"] = ModuleType("solution")
    exec(preamble, vars(module))
    exec(solution, vars(module))
    if "unittest" in tests:
        import unittest

        vars(unittest)["main"] = lambda *args, **kwargs: None  # It would find no cases here, and then exit.
    module.__name__ = "__main__"  # A main guard is shut for the solution and open for the tests.
    exec(tests, vars(module))
    for name in defined:
        _run_test(name, vars(module)[name])

    os.write(verdict, secret.encode())
    os._exit(0)  # Without waiting for threads that the solution left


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
                _finish(getattr(test(), method)())
    elif isinstance(test, FunctionType) and name.startswith("test") and not test.__code__.co_argcount:
        _finish(test())


def _finish(result: object) -> None:
    if isinstance(result, CoroutineType):
        import asyncio

        asyncio.run(result)
