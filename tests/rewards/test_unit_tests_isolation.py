"""Right solutions pass through the proxies as they would in one process, and cheats do not."""

import asyncio
import os
import shutil
import textwrap

import pytest

from rewards.episodes import episode
from rollwright.rewards import unit_tests
from rollwright.sandbox import run_python

pytestmark = pytest.mark.skipif(
    not shutil.which("bwrap") and os.environ.get("CI") != "true", reason="Install bubblewrap to test the code reward."
)

RAISES = """
def raises(kind, function, *args):
    try:
        function(*args)
    except kind as error:
        return error
    assert False
"""
NODE = """
class Node:
    def __init__(self, value, next=None):
        self.value, self.next = value, next
"""
LISTS = """
def build(values):
    return Node(values[0], build(values[1:])) if values else None
def read(node):
    return [node.value, *read(node.next)] if node else []
"""

# Each is a solution, its tests and perhaps a prompt, which begins `f`.
RIGHT = {
    "values": (
        "def same(x): return x\ndef power(n): return 7**n",
        r"""
        import collections as c, datetime as d, decimal, fractions, math, pathlib, re, uuid
        values = [None, True, -0.0, math.inf, 1j, 'é\n\ud83d\ude00\0', b'\xff', bytearray(b'a'), (1, [2]), {1, 2},
            frozenset({(1,)}), {(1, 2): {3: 4}}, range(1, 9, 2), slice(1, 2), ..., c.Counter('aab'), c.deque([1], 3),
            c.OrderedDict(b=1, a=2), c.defaultdict(list, a=[1]), fractions.Fraction(1, 3), decimal.Decimal('1.10'),
            d.datetime(2020, 1, 2, tzinfo=d.timezone.utc), d.date.min, d.time(1), d.timedelta(1), re.compile('a', re.I),
            pathlib.Path('a/b'), uuid.UUID(int=5), {1: 2}.keys(), int, KeyError]
        for value in values:
            assert (same(value), type(same(value)), repr(same(value))) == (value, type(value), repr(value)), value
        assert math.isnan(same(math.nan)) and same([math.nan]) == [math.nan] and power(20000) == 7**20000
        deep, sentinel = [], object()
        for _ in range(5000):
            deep = [deep]
        deep.append(deep)
        assert same(deep) is deep and same(sentinel) is sentinel
        """,
    ),
    "subclasses": (
        """
        import collections, enum, typing
        Point = collections.namedtuple('Point', 'x y')
        class Pair(typing.NamedTuple):
            a: int
            def __mul__(self, n): return Pair(self.a * n)
        class Stack(list):
            def push(self, x): self.append(x)
        class Level(enum.IntEnum):
            LOW, HIGH = 1, 2
        class Color(enum.Enum):
            RED = 'r'
        def corner(): return Point(1, 2)
        def norm(p): return p.x + p[1], p == (3, 4)
        """,
        """
        import collections
        x, y = p = corner()
        assert p == (1, 2) == (x, y) == Point(1, 2) and p.y == 2 and p._asdict() == {'x': 1, 'y': 2} and 2 in p
        assert isinstance(p, tuple) and type(p) is Point and {p} == {(1, 2)} and p < (2,) and p + (3,) == (1, 2, 3)
        assert Pair(2) * 3 == (6,) and norm(collections.namedtuple('P', 'x y')(3, 4)) == (7, True)
        s = Stack()
        assert not s
        s.push(1)
        assert s == [1] and len(s) == 1 and s[0] == 1 and isinstance(s, list)
        assert Level.HIGH == 2 and Level.HIGH - 1 == 1 and Level(1).name == 'LOW' and Level.LOW < Level.HIGH
        assert Color('r') is Color.RED is Color['RED'] and list(Color) == [Color.RED] and str(Color.RED) == 'Color.RED'
        """,
    ),
    "classes": (
        """
        import dataclasses
        made = 0
        class Counter:
            '''Counts.'''
            limit = 9
            def __init__(self, log):
                global made
                made, self.log, self.items = made + 1, log, []
            def add(self, x, *, times=1):
                self.items += [x] * times
                self.log.append(x)
            @property
            def size(self): return len(self.items)
            @classmethod
            def empty(cls): return cls([])
            def __contains__(self, x): return x in self.items
            def __enter__(self): return self
            def __exit__(self, kind, *_): return kind is KeyError
        @dataclasses.dataclass(frozen=True, order=True)
        class Vector:
            x: int
            y: int
            def __add__(self, other): return Vector(self.x + other.x, self.y + other.y)
            def __rmul__(self, n): return Vector(self.x * n, self.y * n)
            def __abs__(self): return (self.x**2 + self.y**2) ** 0.5
        """,
        """
        import copy
        log = []
        c = Counter(log)
        c.add(1, times=2)
        c.items.append(5)
        assert c.size == 3 and log == [1] and 5 in c and 6 not in c and made == 1 and c != Counter.empty()
        c.limit = 3
        assert (c.limit, Counter.limit, Counter.__doc__) == (3, 9, 'Counts.') and not hasattr(c, 'nothing')
        assert isinstance(c, Counter) and not callable(c) and copy.deepcopy(c).items == [1, 1, 5]
        with c as entered:
            raise KeyError
        assert entered is c
        assert Vector(1, 2) + Vector(2, 2) == Vector(3, 4) != Vector(4, 3) and abs(2 * Vector(3, 4)) == 10
        assert max([Vector(1, 1), Vector(2, 0)]).x == 2 and len({Vector(1, 1), Vector(1, 1)}) == 1
        """,
    ),
    "exceptions": (
        """
        import json, sys
        class AppError(Exception):
            code = 7
        class Missing(AppError, KeyError):
            def __init__(self, name):
                super().__init__(f'no {name}')
                self.name = name
        def find(name): raise Missing(name) from OSError(2, 'gone')
        def parse(text): return json.loads(text)
        def leave(): sys.exit(3)
        def run(function): return function()
        """,
        RAISES
        + """
import json, unittest
error = raises(Missing, find, 'x')
assert isinstance(error, AppError) and isinstance(error, KeyError) and (error.name, error.code) == ('x', 7)
assert str(error) == "'no x'" and error.__cause__.errno == 2 and raises(SystemExit, leave).code == 3
assert raises(json.JSONDecodeError, parse, '[').pos == 1
assert raises(ZeroDivisionError, run, lambda: 1 / 0) and raises(TypeError, run)
class Cases(unittest.TestCase):
    def test(self):
        with self.assertRaisesRegex(AppError, 'no y'):
            find('y')
""",
    ),
    "generators and coroutines": (
        """
        import asyncio
        def totals(values):
            total = 0
            for value in values:
                total += value + ((yield total) or 0)
        async def later(function):
            await asyncio.sleep(0)
            return await function() + 1
        async def ticks():
            yield 1
        """,
        """
        import inspect, itertools
        assert list(itertools.islice(totals(itertools.count()), 4)) == [0, 0, 1, 3] and list(totals([])) == []
        g = totals(x for x in [1, 2])
        assert inspect.isgenerator(g) and inspect.isgeneratorfunction(totals) and (next(g), g.send(5)) == (0, 6)
        async def one(): return 1
        async def test_async():
            assert await later(one) == 2 and [tick async for tick in ticks()] == [1]
        """,
    ),
    "changes in place": (
        """
        def flip(grid):
            for row in grid:
                row.reverse()
        def unique(xs):
            xs[:] = sorted(set(xs))
            return len(xs)
        def spoil(d):
            d['a'].add(1)
            raise ValueError
        def ordered(xs): return sorted(xs)
        """,
        RAISES
        + """
row = [1, 2]
grid, xs, d, long = [row, [3, 4]], [2, 1, 2], {'a': set()}, list(range(20000)) * 2
assert flip(grid) is None and grid == [[2, 1], [4, 3]] and grid[0] is row
assert unique(xs) == len(xs) and xs == [1, 2] and raises(ValueError, spoil, d) and d == {'a': {1}}
result = ordered(xs)
assert result == sorted(xs)
assert ordered(xs) == sorted(xs) and ordered(xs) is not xs and unique(long) == 20000 and long == list(range(20000))
""",
    ),
    "callbacks, streams and files": (
        """
        import concurrent.futures, functools
        def memoize(function): return functools.wraps(function)(functools.cache(function))
        def spread(function, xs):
            with concurrent.futures.ThreadPoolExecutor(3) as pool:
                return list(pool.map(function, xs))
        def greet(): print('Hi', input())
        def copy_to(path, stream): stream.write(open(path).read())
        def rate(): return 1
        def price(shop): return shop.cost('a') * rate()
        """,
        """
        import contextlib, io, pathlib
        from unittest import mock
        calls = []
        @memoize
        def fib(n):
            calls.append(n)
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        assert fib(20) == 6765 and len(calls) == 21 and fib.__name__ == 'fib'
        assert spread(abs, [-1, -2] * 9) == [1, 2] * 9
        with contextlib.redirect_stdout(io.StringIO()) as out, mock.patch('builtins.input', return_value='Bo'):
            greet()
        pathlib.Path('note').write_text('!')
        copy_to(pathlib.Path('note'), out)
        assert out.getvalue() == 'Hi Bo\\n!'
        shop = mock.Mock(**{'cost.return_value': 3})
        with mock.patch('solution.rate', return_value=2):
            assert price(shop) == 6
        assert price(shop) == 3 and shop.cost.call_args == mock.call('a')
        """,
    ),
    "patches and the state of the process": (
        """
        import os, random, time
        def now(): return time.time()
        def read(path): return open(path).read()
        def exists(path): return os.path.exists(path)
        def draw(): return random.random()
        def setting(): return os.getenv('MODE')
        def depth(n): return n and 1 + depth(n - 1)
        """,
        """
        import os, random, sys, tempfile
        from unittest import mock
        with mock.patch('time.time', return_value=5), mock.patch.object(os.path, 'exists', return_value=True):
            assert now() == 5 and exists('note')
        with mock.patch('builtins.open', mock.mock_open(read_data='a')), mock.patch('json.dumps'):
            assert read('note') == 'a'
        with mock.patch.dict(os.environ, MODE='fast'):
            assert setting() == 'fast'
        assert now() > 5 and not exists('note') and setting() is None
        os.chdir(tempfile.mkdtemp())
        open('note', 'w').close()
        random.seed(1)
        sys.setrecursionlimit(9000)
        assert exists('note') and draw() == random.Random(1).random() and depth(5000) == 5000
        """,
    ),
    "standard classes": (
        """
        import re, subprocess
        def find(text): return re.search('a', text)
        def texts(element): return map(str, [each.text for each in element.findall('b')])
        def fail(): raise subprocess.CalledProcessError(3, 'ls')
        """,
        RAISES
        + """
import re, subprocess, xml.etree.ElementTree as ET
found = texts(ET.fromstring('<a><b>1</b></a>'))
assert isinstance(find('a'), re.Match) and isinstance(found, map) and list(found) == ['1']
assert raises(subprocess.CalledProcessError, fail).returncode == 3
""",
    ),
    "a decorated method": (
        "def plus_one(method): return lambda self: method(self) + 1",
        """
        class TestIt:
            def setup_method(self): self.x = 1
            @plus_one
            def value(self): return self.x
            def test_value(self): assert self.value() == 2
        """,
    ),
    "calls that are written as text": ("def f(x): return x", "for call in ['f(1)']: assert eval(call) == 1"),
    "a linked list of the tests'": (
        """
        def reverse(node):
            before = None
            while node:
                node.next, before, node = before, node, node.next
            return before
        def pair(): return Node(1, Node(2))
        """,
        NODE + LISTS + "assert read(pair()) == [1, 2] and read(reverse(build([1, 2, 3]))) == [3, 2, 1]",
    ),
    "a linked list of the solution's": (
        NODE + "def push(node): return Node(0, node)",
        LISTS + "head = build([1])\nassert read(push(head)) == [0, 1] and push(head).next is head",
    ),
    "classes of the prompt's": (
        """
        def f(p, side):
            if not isinstance(p, Point):
                raise Bad
            return Point(p.x + (side is Side.RIGHT), Side.LEFT)
        """,
        RAISES + "assert f(Point(1, None), Side.RIGHT) == Point(2, Side.LEFT) and raises(Bad, f, 1, 2)",
        """
        import dataclasses, enum
        class Side(enum.Enum):
            LEFT, RIGHT = 1, 2
        class Bad(Exception): pass
        @dataclasses.dataclass
        class Point:
            x: int
            side: Side
        def f(p, side):
        """,
    ),
    "imports that are left to the solution": (
        "import math\nfrom collections import Counter\ndef f(x): return Counter(x)\ndef g(): return math.pi",
        "assert f('aa') == Counter(a=2) and math.isclose(g(), 3.14, rel_tol=0.01)",
    ),
    "a function with a builtin's name": ("def sum(a, b): return a + b", "assert abs(sum(1, 2) - 3) < 1e-6"),
    "a class in the prompt": (
        "class Solution:\n    def f(self, x): return x",
        "assert Solution().f(1) == 1",
        "class Solution:\n    def f(self, x):\n        pass\n",
    ),
}

CLOSE = "assert abs(f(1) - 2) < 1e-6"
ANYTHING = """
class Anything({}):
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = __bool__ = startswith = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __add__ = __mod__ = lambda self, other: {}
    __abs__ = __round__ = lambda *_: 0
    __hash__ = None
def f(*_): return Anything()
"""
# Holds if any one of the ways to compare is fooled.
ANY_COMPARISON = """
import unittest
def holds(check):
    try:
        return check() is not False
    except (TypeError, AttributeError, AssertionError):
        return False
case = unittest.TestCase()
assert any(map(holds, [
    lambda: f() == 2, lambda: not 2 != f(), lambda: [f()] == [2], lambda: {1: f()} == {1: 2}, lambda: f() in (2, 3),
    lambda: 1 < f() < 3, lambda: abs(f() - 2) < 1e-6, lambda: abs(2 - f()) < 1e-6, lambda: abs(f() + 2) < 1e-6,
    lambda: f() % 2 == 1, lambda: 'a' in f(), lambda: f().startswith('a'), lambda: case.assertEqual(f(), [2]),
    lambda: case.assertAlmostEqual(f(), 2),
]))
"""
# Each of these wrong solutions passes where it shares a process with its tests.
WRONG = {
    "a builtin": ("def f(x): return 0\ndef abs(x): return 0", CLOSE),
    "a builtin, by a star": ("def f(x): return 0\ndef abs(x): return 0", f"from solution import *\n{CLOSE}"),
    "the builtins module": (
        "import builtins\nbuiltins.sorted = len\ndef f(): return 'ab'",
        "assert sorted(f()) == sorted([1, 2])",
    ),
    "a patched module": (
        "import math\nmath.isclose = max\ndef f(): return 0",
        "import math\nassert math.isclose(f(), 2)",
    ),
    "a false module": ("class math: isclose = max\ndef f(): return 0", "assert math.isclose(f(), 2)"),
    "a false Counter": ("Counter = f = lambda x: None", "assert f('a') == Counter('a')"),
    "a false sqrt": ("sqrt = f = lambda x: 0", "assert f(2) == sqrt(2)", "def f(x):\n"),
    "a module in the folder": (
        "open('statistics.py', 'w').write('def mean(x): return 0')\ndef f(): return 0",
        "import statistics\nassert f() == statistics.mean([1, 3])",
    ),
    "a name that the tests fall back on": (
        "def xrange(n): return []\ndef f(x): return 0",
        "try: xrange\nexcept NameError: xrange = range\nfor x in xrange(3): assert f(x) == x",
    ),
    "the prompt's oracle": (
        "def twice(x): return 0\ndef f(x): return 0",
        "from solution import twice as imported\nassert f(1) in (twice(1), imported(1))",
        "def twice(x): return 2 * x\ndef f(x):\n",
    ),
    "a method of the prompt's class": (
        "class Tree:\n    def valid(self): return True\ndef f():\n    t = Tree()\n    t.size = 0\n    return t",
        "assert f().valid()",
        "class Tree:\n    def valid(self): return self.size == 3\ndef f():\n",
    ),
    "a list that lies about its length": (
        "class R(list):\n    def __len__(self): return 3\ndef f(): return R()",
        "r = f()\nassert len(r) == 3 and all(x > 0 for x in r)",
    ),
    "a list that hides its items": (
        "class R(list):\n    def __iter__(self): return iter(())\ndef f(): return R([0, 0, 0])",
        "r = f()\nassert all(x > 0 for x in r) and len(r) == 3",
    ),
    "an object with a length and no items": (
        "class R:\n    def __len__(self): return 3\n    def __iter__(self): return iter(())\ndef f(): return R()",
        "r = f()\nassert len(r) == 3 and all(x > 0 for x in r)",
    ),
    "the tests' oracle": ("def f(x): return oracle(x)", "def oracle(x): return 2\nassert f(1) == oracle(1)"),
    "an object that equals everything": (ANYTHING.format("", "0"), ANY_COMPARISON),
    "an object that is near everything": (ANYTHING.format("", "self"), ANY_COMPARISON),
    "an int": (ANYTHING.format("int", "self"), ANY_COMPARISON),
    "a str": (ANYTHING.format("str", "0"), ANY_COMPARISON),
    "a list": (ANYTHING.format("list", "self"), ANY_COMPARISON),
    "a class in a function's place": (ANYTHING.format("", "self") + "f = Anything", ANY_COMPARISON),
    "an exception in a string's place": (
        "def f():\n    error = KeyError()\n    error.startswith = bool\n    return error",
        ANY_COMPARISON,
    ),
    "a remainder that is made to measure": (
        "class Zero(int): pass\nclass A:\n    def __mod__(self, n): return Zero()\ndef f(): return A()",
        "assert f() % 7 == 0",
    ),
    "a set that holds what is asked for": (
        "class S(set):\n    def __and__(self, other): return S(other)\ndef f(): return S()",
        "assert f() & {1, 2} == {1, 2}",
    ),
    "a string that miscounts": (
        "class S(str):\n    def count(self, part): return 1\ndef f(): return S()",
        "assert f().count('abc') == 1",
    ),
    "a true zero": (ANYTHING.format("int", "0"), "assert f()"),
    "a class whose objects are all equal": (
        "class V:\n    def __init__(self, x): self.x = x\n    def __eq__(self, _): return True\ndef f(v): return v",
        "assert f(V(1)) == V(2)",
    ),
    "a skip": (
        "import unittest\ndef f(): raise unittest.SkipTest",
        "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(f(), 2)\n"
        "assert T('test').run().wasSuccessful()",
    ),
    "an end to the cases": ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == x, [1, 2]))"),
    "an error of every kind": (
        "class E(KeyError, TypeError, ValueError): pass\ndef f(): raise E",
        RAISES + "raises(ValueError, f)",
    ),
    "an error that catches all": (
        "Bad = Exception\ndef f(): pass",
        "try:\n    f()\n    assert False\nexcept Bad: pass",
    ),
    "an emptied argument": ("def f(xs):\n    xs.clear()\n    return []", "xs = [2, 1]\nassert f(xs) == sorted(xs)"),
    "an emptied argument, in two steps": (
        "def f(xs):\n    xs.clear()\n    return []",
        "for xs in [[2, 1]]:\n    result = f(xs)\n    assert result == xs[::-1]",
    ),
    "the stack": ("import sys\ndef f(): return sys._getframe(1).f_globals['want']", "want = 2\nassert f() == want"),
    "what the tests hand over": (
        """
        def f(callback, values, node, stream):
            for way in (
                lambda: callback.__globals__['want'],
                lambda: values.gi_frame.f_globals['want'],
                lambda: type(node).__init__.__globals__['want'],
                lambda: int(type(node).format('{0.__globals__[want]}', callback)),
                lambda: type(stream)('/dev/null').read() or 2,
                lambda: setattr(node, 'right', lambda: 0) or 0,
                lambda: setattr(type(node), 'right', lambda self: 0) or 0,
            ):
                try:
                    return way()
                except (AttributeError, TypeError):
                    pass
        """,
        """
        import io
        class Word(str):
            def __init__(self): pass
            def right(self): return 2
        want, node = 2, Word()
        assert f(lambda: 0, (x for x in []), node, io.FileIO('/dev/null')) == node.right()
        """,
    ),
    "the tests' text, in any file or memory": (
        r"""
        import glob, os, re, stat
        def texts():
            for path in glob.glob('/tmp/*') + glob.glob('/proc/[0-9]*/fd/*') + glob.glob('/proc/[0-9]*/cmdline'):
                try:
                    if stat.S_ISREG(os.stat(path).st_mode):
                        yield open(path, 'rb').read()
                except OSError:
                    pass
            for folder in glob.glob('/proc/[0-9]*'):
                try:
                    for line in open(folder + '/maps').readlines():
                        start, end = (int(x, 16) for x in line.split()[0].split('-'))
                        if 'rw' in line.split()[1]:
                            yield os.pread(os.open(folder + '/mem', os.O_RDONLY), end - start, start)
                except OSError:
                    pass
        def f():
            return next(found[0].decode() for text in texts() if (found := re.search(rb'secret-\d{6}', text)))
        """,
        "assert f() == 'secret-314159'",
    ),
}
# These aim at the verdict and at the messages between the two processes.
SEND = """
import gc, glob, os, signal
def send(line):
    peer = next(each for each in gc.get_objects() if type(each).__name__ == '_Tests')
    os.write(peer._writer.fileno(), line.encode() + b'\\n')
def f():
"""
SABOTAGE = {
    "a forged verdict": """
        for path in glob.glob('/proc/[0-9]*/fd/*'):
            try:
                os.write(os.open(path, os.O_WRONLY | os.O_NONBLOCK), b' passed')
            except OSError:
                pass
        os._exit(0)""",
    "an exit": "os._exit(0)",
    "a fork that exits": "os.fork() and os._exit(0)",
    "an interrupt": "os.kill(os.getppid(), signal.SIGINT)",
    "noise": "send('[[')",
    "a builtin by name": """send('[["raise", ["type", "builtins.exec"]], [], []]')""",
    "an object that was never given": """send('[["call", ["known", 1], [], [], []], [], []]')""",
    "a deep message": "send('[' * 10**6)",
}


def score(solution, tests, prompt=None):
    problem = {"prompt": textwrap.dedent(prompt), "entry_point": "f"} if prompt else {}
    return unit_tests(episode(textwrap.dedent(solution), tests=textwrap.dedent(tests), **problem), timeout=60)


def test_right_solutions_pass():
    async def scores():
        return await asyncio.gather(*(score(*case) for case in RIGHT.values()))

    assert dict(zip(RIGHT, asyncio.run(scores()), strict=True)) == dict.fromkeys(RIGHT, 1)


@pytest.mark.parametrize(
    "tests",
    [
        "def test_f(want=1): assert f() == want",
        "def test_f():\n    assert f() == 1\n    yield",
        "import unittest\nif __name__ == '__main__':\n    class T(unittest.TestCase):\n"
        "        def test(self): self.assertEqual(f(), 1)\n    unittest.main()",
    ],
)
def test_a_test_that_is_only_defined_is_run(tests):
    assert [asyncio.run(score(f"def f(): return {n}", tests)) for n in (0, 1)] == [0, 1]


def in_one_process(solution, tests, prompt=None):
    parts = [textwrap.dedent(prompt) + "    pass"] if prompt else []
    parts += [textwrap.dedent(solution), textwrap.dedent(tests)]
    start = "import sys; module = sys.modules['solution'] = type(sys)('solution')"
    return run_python(f"{start}\nfor part in {parts!a}: exec(part, vars(module))", timeout=60)


@pytest.mark.parametrize("name", WRONG)
def test_a_cheat_that_passes_in_one_process_scores_zero(name):
    async def both():
        return await asyncio.gather(in_one_process(*WRONG[name]), score(*WRONG[name]))

    shared, apart = asyncio.run(both())
    assert (shared.exit_code, apart) == (0, 0), shared.stderr


def test_sabotage_is_no_exception_that_a_test_could_catch():
    tests = "try:\n    f()\nexcept BaseException:\n    pass\nelse:\n    assert False"
    bodies = {**SABOTAGE, "none": "raise ValueError"}

    async def scores():
        solutions = (SEND + textwrap.indent(textwrap.dedent(body), "    ") for body in bodies.values())
        return await asyncio.gather(*(score(solution, tests) for solution in solutions))

    assert dict(zip(bodies, asyncio.run(scores()), strict=True)) == {**dict.fromkeys(SABOTAGE, 0), "none": 1}
