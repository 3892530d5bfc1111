"""Calls between two processes, a solution's and its tests'.

A message is one line of JSON: a request or its answer, the containers that are new or changed, and the containers that
the sender has dropped. While one side waits for an answer, it serves the other's requests, such as callbacks.

Plain values are copied. Lists, dicts and sets are also kept in sync, so that a change in place shows on both sides. An
exception is rebuilt. Any other object stays where it is, and the other side gets a `Proxy`.
"""

import enum
import importlib
import math
import operator
import os
import sys
from _thread import RLock
from collections import deque
from collections.abc import Callable, Mapping
from json import dumps, loads  # By name, since tests may patch the module.
from types import CoroutineType, GeneratorType, MethodType
from typing import Any, NoReturn, cast

from rollwright.rewards.sandboxed.plain_values import (
    IMMUTABLE,
    MUTABLE,
    as_plain,
    contents,
    fill,
    find_type,
    name_of,
    plain_base,
)

_OPERATORS = (
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
ARITHMETIC = {f"__{form}{name}__" for name in _OPERATORS for form in ("", "r", "i")}
ORDER = {"__lt__", "__le__", "__gt__", "__ge__"}
CONVERSIONS = {
    *("__abs__", "__neg__", "__pos__", "__invert__", "__round__", "__floor__", "__ceil__", "__trunc__", "__int__"),
    *("__float__", "__complex__", "__index__", "__bool__", "__len__", "__iter__", "__reversed__", "__bytes__"),
}
_AWAITED = {"__anext__", "__aenter__", "__aexit__"}
_SPECIAL = {
    *(ARITHMETIC | ORDER | CONVERSIONS | _AWAITED),
    *("__call__", "__getitem__", "__setitem__", "__delitem__", "__contains__", "__next__", "__aiter__", "__enter__"),
    *("__exit__", "__eq__", "__str__", "__repr__", "__format__"),
}
"""The special methods that a proxy forwards."""
_STREAMS = ("sys.stdin", "sys.stdout", "sys.stderr", "builtins.input", "builtins.print")
"""What tests replace to feed or capture a solution's input and output."""
_JSON_CONSTANTS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_LARGE_INT = 2**64


class RemoteInfo:
    """What is known of one of the other side's objects or classes."""

    def __init__(self, peer: "Peer", local: Any) -> None:
        self.peer = peer
        self.local = local
        self.hash: int | None = None
        self.value: Any = None
        """Of an object whose class extends an immutable plain type: its plain value."""
        self.base: Any = None
        """Of a class: the plain type that it extends."""
        self.overrides: list[str] = []
        """Of a class: the special methods that it does not take from that type."""
        self.local_class: Any = None
        """Of a class: this process's class of the same name, such as `re.Match`, or a `ListNode` that both define."""


remotes: dict[int, RemoteInfo] = {}
"""By the id of the local stand-in, which the entry keeps alive."""


def _forward(name: str) -> Callable[..., Any]:
    """A special method that runs on the other side."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        peer = remotes[id(self)].peer
        return peer.call(self, args, kwargs) if name == "__call__" else peer.operate(self, name, args)

    return method


class _RemoteAttributes:
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return remotes[id(self)].peer.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        remotes[id(self)].peer.request("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        remotes[id(self)].peer.request("delattr", self, name)


class Proxy(_RemoteAttributes):
    """Stands for an object of the other side. Each class there gets a subclass here, with its special methods."""

    __slots__ = ("__weakref__",)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` also looks at this."""
        kind = remotes[id(type(self))]
        return kind.local_class or kind.base or type(self)

    def __eq__(self, other: object) -> Any:
        peer = remotes[id(self)].peer
        # No request can be made while a message is being read, when a set or a dict may compare its keys.
        return self is other if peer.serialising else peer.equal(self, other)

    def __hash__(self) -> int:
        if (hash_value := remotes[id(self)].hash) is None:
            raise TypeError(f"unhashable type: {type(self).__name__!r}")
        return hash_value

    def __copy__(self) -> Any:
        return remotes[id(self)].peer.request("copy", self, False)

    def __deepcopy__(self, memo: object) -> Any:
        return remotes[id(self)].peer.request("copy", self, True)


class ProxyClass(_RemoteAttributes, type):
    """The type of those subclasses, each of which stands for the other side's class."""

    __call__ = _forward("__call__")
    __getitem__ = _forward("__getitem__")  # These three are for enums.
    __iter__ = _forward("__iter__")
    __len__ = _forward("__len__")

    def __bool__(cls) -> bool:
        return True


def is_proxy(value: object) -> bool:
    return issubclass(type(value), Proxy)


def base_of(value: object) -> Any:
    """For a proxy, the plain type that its object extends."""
    return remotes[id(type(value))].base if is_proxy(value) else None


class Peer:
    """The other process. If it ends or breaks the protocol, this one ends too, so no test can catch that."""

    def __init__(self, reading: int, writing: int, names: dict[str, Any], sign: int) -> None:
        """`names` are this side's globals. `sign` is 1 on one side and -1 on the other, so that their keys differ."""
        self._reader = os.fdopen(reading, "rb")
        self._writer = os.fdopen(writing, "wb")
        self.names = names
        self.serialising = False
        """Whether a message is being written or read, during which no request can be made."""
        self.depth = 0
        """How many requests of this side are waiting for an answer."""
        self._lock = RLock()
        self._sign = sign
        self._count = 0
        self._keys: dict[int, int] = {}
        """By `id`, the key under which both sides know an object."""
        self._exported: dict[int, Any] = {}
        """By key, this side's objects for which the other side has proxies."""
        self._imported: dict[int, Any] = {}
        """By key, the stand-ins for the other side's objects."""
        self._containers: dict[int, Any] = {}
        """By key, this side's copies of the containers that are kept in sync."""
        self._last_seen: dict[int, list[Any]] = {}
        """What each of those held when it was last sent or received."""
        self._unsent: deque[int] = deque()
        self._loop: Any = None
        self._watched: dict[str, tuple[Any, str, Any]] = {}
        """By dotted path: the module, the attribute's name and its original value."""
        for path in _STREAMS:
            self.watch(path)

    def watch(self, path: str) -> None:
        """While this side has replaced what the dotted path names, it is replaced in calls to the other side too."""
        owner, name = locate(path)
        self._watched[path] = (owner, name, getattr(owner, name))

    # What proxies do

    def call(self, proxy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        patches = tuple(
            (path, now)
            for path, (owner, name, original) in self._watched.items()
            if (now := getattr(owner, name)) is not original
        )
        return self.request("call", proxy, args, tuple(kwargs.items()), patches)

    def attribute(self, proxy: Any, name: str) -> Any:
        return self.request("getattr", proxy, name)

    def operate(self, proxy: Any, name: str, args: tuple[Any, ...]) -> Any:
        if name == "__exit__" or name == "__aexit__":
            args = (args[0], args[1], None)  # A traceback leads to frames.
        return self.request("special", proxy, name, args)

    def equal(self, proxy: Any, other: Any) -> Any:
        return self.plain(proxy) == other if base_of(proxy) else self.operate(proxy, "__eq__", (other,))

    def plain(self, proxy: Any) -> Any:
        """The plain value of a proxy whose class extends a plain type."""
        base = base_of(proxy)
        value = self.request("plain", proxy) if name_of(base) in MUTABLE else remotes[id(proxy)].value
        if type(value) is not base:
            self.give_up()
        return value

    # Requests and answers

    def request(self, *message: Any) -> Any:
        """Sends a request, and serves the other side's requests until the answer comes."""
        with self._lock:
            if self.serialising:
                raise RuntimeError("A proxy was used while a message was being written or read.")
            self._send(message)
            self.depth += 1
            try:
                while (answer := self._receive())[0] not in ("return", "raise"):
                    self._send(self._answer(*answer))
            finally:
                self.depth -= 1
        if len(answer) != 2:
            self.give_up()
        outcome, value = answer
        if outcome == "return":
            return value
        if not issubclass(type(value), BaseException):
            self.give_up()
        raise value

    def serve(self) -> NoReturn:
        """The lock is free while a request runs, so that threads which it starts can call back."""
        while True:
            with self._lock:
                request = self._receive()
            answer = self._answer(*request)
            del request
            with self._lock:
                self._send(answer)
            del answer

    def give_up(self) -> NoReturn:
        os._exit(1)

    def _answer(self, *request: Any) -> tuple[str, Any]:
        try:
            return "return", self.perform(*request)
        except BaseException as error:
            return "raise", error.with_traceback(None)

    def perform(self, action: str, target: Any, *args: Any) -> Any:
        """Does what the other side has requested."""
        match action:
            case "call":
                return _call_with_patches(target, *args)
            case "getattr":
                return getattr(target, *args)
            case "setattr":
                return setattr(target, *args)
            case "delattr":
                return delattr(target, *args)
            case "special" if args[0] == "__getitem__":
                return operator.getitem(target, *args[1])
            case "special" if args[0] in _SPECIAL and args[0] != "__call__":
                if not hasattr(type(target), args[0]):
                    raise TypeError(f"{type(target).__name__!r} object has no {args[0]}")
                result = getattr(type(target), args[0])(target, *args[1])
                return _awaited(result) if args[0] in _AWAITED else result
            case "plain":
                return as_plain(target)
            case "copy":
                import copy

                return copy.deepcopy(target) if args[0] else copy.copy(target)
            case "await":
                return self._finish(target)
        raise ValueError(f"There is no request {action!r}.")

    def _finish(self, coroutine: Any) -> Any:
        """Runs a coroutine to its end."""
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self._loop = self._loop or asyncio.new_event_loop()
            return self._loop.run_until_complete(coroutine)
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as thread:  # This thread's loop is blocked, in the call that led here.
            return thread.submit(asyncio.run, coroutine).result()

    # Writing

    def _send(self, message: tuple[Any, ...]) -> None:
        self.serialising = True
        try:
            changed, dropped = self._review_containers()
            parts = [self._encode(part) for part in message]
            while self._unsent:
                changed.append(self._encode_container(self._unsent.popleft()))
            line = dumps([parts, changed, dropped], ensure_ascii=False, check_circular=False)
            self._writer.write(line.encode(errors="surrogatepass") + b"\n")
            self._writer.flush()
        except BaseException:
            self.give_up()
        self.serialising = False

    def room(self) -> float:
        """How many items the containers may hold that are still kept in sync after the next message."""
        return math.inf

    def _review_containers(self) -> tuple[list[Any], list[int]]:
        """The containers that have changed since the last message, encoded, and the keys of those to forget."""
        changed = []
        dropped = []
        room = self.room()
        for key in list(self._containers):
            now = contents(type(self._containers[key]), self._containers[key])
            before = self._last_seen[key]
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                changed.append(self._encode_container(key))
            size = len(now) + 10  # A container costs about as much to review as ten items.
            del now, before
            # Two references are the table's and the argument's, so nothing on this side can use it again.
            if size > room or sys.getrefcount(self._containers[key]) <= 2:
                dropped.append(key)
                self._drop(key)
            else:
                room -= size
        return changed, dropped

    def _drop(self, key: int) -> None:
        del self._keys[id(self._containers.pop(key))], self._last_seen[key]

    def _encode_container(self, key: int) -> list[Any]:
        container = self._containers[key]
        parts = self._last_seen[key] = contents(type(container), container)
        return [key, name_of(type(container)), getattr(container, "maxlen", None), list(map(self._encode, parts))]

    def _encode(self, value: Any) -> Any:
        """JSON's own scalars stay as they are. Any other value becomes a list that begins with a tag."""
        kind = type(value)
        if kind is int:
            return value if -_LARGE_INT < value < _LARGE_INT else ["builtins.int", hex(value)]
        if kind is str or kind is float or kind is bool or value is None:
            return value
        if id(value) in self._keys:
            return ["known", self._keys[id(value)]]
        name = name_of(kind)
        if name in IMMUTABLE:
            split, _ = IMMUTABLE[name]
            return [name, *map(self._encode, split(kind, value))]
        if name in MUTABLE:
            key = self._new_key(value, self._containers)
            self._unsent.append(key)
            return ["known", key]
        if isinstance(value, type):
            return self._encode_class(value)
        if kind is CoroutineType:
            return ["coroutine", self._new_key(value, self._exported)]
        if isinstance(value, BaseException):
            return self._encode_error(value)
        return self._encode_object(value)

    def _new_key(self, value: Any, table: dict[int, Any]) -> int:
        self._count += 1
        key = self._keys[id(value)] = self._sign * self._count
        table[key] = value
        return key

    def _encode_class(self, kind: type) -> list[Any]:
        if find_type(name_of(kind)) is kind:
            return ["type", name_of(kind)]
        bases = [self._encode(each) for each in kind.__bases__]
        base = plain_base(kind)
        definers = {name: each for each in reversed(kind.__mro__) for name in _SPECIAL & vars(each).keys()}
        special = [name for name, each in definers.items() if vars(each)[name] is not None]
        overrides = [name for name in special if base and definers[name] not in base.__mro__]
        key = self._new_key(kind, self._exported)
        return ["class", key, name_of(kind), bases, base and name_of(base), special, overrides]

    def _encode_error(self, error: BaseException) -> list[Any]:
        args = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else error.args
        head = [self._encode(type(error)), self._encode(args)]
        key = self._new_key(error, self._exported)
        return ["error", key, *head, self._encode(tuple(vars(error).items())), self._encode(error.__cause__)]

    def _encode_object(self, value: Any) -> list[Any]:
        kind = self._encode(type(value))
        base = plain_base(type(value))
        try:
            hash_value = hash(value)
        except TypeError:
            hash_value = None
        except Exception:  # It looks into a proxy, or at fields that are not yet set.
            hash_value = id(value)
        plain = self._encode(as_plain(value)) if base and name_of(base) in IMMUTABLE else None
        member = value.name if isinstance(value, enum.Enum) else None
        return ["object", self._new_key(value, self._exported), kind, hash_value, plain, member]

    # Reading

    def _receive(self) -> list[Any]:
        try:
            line = self._reader.readline().decode(errors="surrogatepass")
            self.serialising = True
            parts, changed, dropped = loads(line, parse_constant=_JSON_CONSTANTS.get)
            for key, name, maxlen, _ in changed:  # All are made first, since they may hold one another.
                if key not in self._containers:
                    self._new_container(key, name, maxlen)
            # In the order of writing, since a thing is described where it first occurs.
            old = [each for each in changed if each[0] in self._last_seen]
            new = [each for each in changed if each[0] not in self._last_seen]
            self._fill(old)
            message = [self._decode(part) for part in parts]
            self._fill(new)
            for key in dropped:
                self._drop(key)
            if type(message[0]) is not str:
                self.give_up()
        except BaseException:
            self.give_up()
        self.serialising = False
        return message

    def _new_container(self, key: int, name: str, maxlen: int | None) -> None:
        if name not in MUTABLE or key * self._sign >= 0:
            self.give_up()
        self._containers[key] = deque(maxlen=maxlen) if name == "collections.deque" else find_type(name)()
        self._keys[id(self._containers[key])] = key

    def _fill(self, changed: list[Any]) -> None:
        for key, _, _, parts in changed:
            container = self._containers[key]
            fill(container, [self._decode(part) if type(part) is list else part for part in parts])
            self._last_seen[key] = contents(type(container), container)

    def _decode(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        tag, *parts = data
        match tag:
            case "known":
                (key,) = parts
                if key in self._containers:
                    return self._containers[key]
                return self._exported[key] if key in self._exported else self._imported[key]
            case "type":
                kind = find_type(*parts)
                if not kind:
                    self.give_up()
                return kind
            case "class":
                return self._decode_class(*parts)
            case "error":
                return self._decode_error(*parts)
            case "object":
                return self._decode_object(*parts)
            case "coroutine":
                return self._await(*parts)
        _, build = IMMUTABLE[tag]
        return build(find_type(tag), [self._decode(part) for part in parts])

    async def _await(self, key: int) -> Any:
        handle = object()
        self._register(key, handle)
        return self.request("await", handle)

    def _register(self, key: int, local: Any) -> RemoteInfo:
        self._imported[key] = local
        self._keys[id(local)] = key
        remote = remotes[id(local)] = RemoteInfo(self, local)
        return remote

    def local_class_of(self, name: str) -> Any:
        """This process's class of that name, which `isinstance` is to accept for the other side's objects."""
        if name == "builtins.generator":
            return GeneratorType
        module, _, short = name.rpartition(".")
        # A test that met unittest's SkipTest would pass.
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names and package != "unittest":
            found = getattr(sys.modules.get(module), short, None)
            return found if isinstance(found, type) and not find_type(name) else None
        found = self.names.get(short)
        return found if is_own_class(found) else None

    def _decode_class(
        self, key: int, name: str, bases: list[Any], base: str | None, special: list[str], overrides: list[str]
    ) -> type:
        short = name.rpartition(".")[2]
        parents = [self._decode(each) for each in bases]
        local_class = self.local_class_of(name)
        if errors := tuple(each for each in parents if issubclass(each, BaseException)):
            if local_class and issubclass(local_class, BaseException):
                self._imported[key] = local_class
                return local_class  # type: ignore[no-any-return]
            kind = type(short, errors, {"__getattr__": _error_attribute, "__str__": _error_text})
            self._register(key, kind)
            return kind
        methods = {each: _forward(each) for each in _SPECIAL.intersection(special) - {"__eq__"}}
        if name == "builtins.function":  # A decorator's result may become a method.
            methods["__get__"] = lambda function, owner, _=None: (
                function if owner is None else MethodType(function, owner)
            )
        proxies = tuple(each for each in parents if type(each) is ProxyClass)
        kind = ProxyClass(short, proxies or (Proxy,), {**methods, "__slots__": (), "__doc__": _RemoteDoc()})
        remote = self._register(key, kind)
        remote.local_class = local_class
        remote.base = base and plain_base(find_type(base))
        remote.overrides = overrides
        return kind

    def _decode_error(self, key: int, kind: Any, args: Any, attributes: Any, cause: Any) -> BaseException:
        kind, args = self._decode(kind), self._decode(args)
        if not issubclass(kind, BaseException):
            self.give_up()
        error: BaseException = kind.__new__(kind, *args)
        if kind.__module__ == "builtins":
            kind.__init__(error, *args)
        error.args = args
        self._register(key, error)
        vars(error).update((name, value) for name, value in self._decode(attributes) if not name.startswith("__"))
        error.__cause__ = self._decode(cause)
        return error

    def _decode_object(self, key: int, kind: Any, hash_value: int | None, plain: Any, member: str | None) -> Any:
        kind, plain = self._decode(kind), self._decode(plain)
        if kind is object:  # A sentinel
            return self._register(key, object()).local
        if type(kind) is not ProxyClass:
            self.give_up()
        local_class = remotes[id(kind)].local_class
        members: Mapping[Any, Any] = local_class.__members__ if isinstance(local_class, enum.EnumType) else {}
        if member in members:
            self._imported[key] = members[member]
            return self._imported[key]
        remote = self._register(key, object.__new__(cast(type[object], kind)))
        remote.value = plain
        remote.hash = hash_value if plain is None or hash_value is None else hash(plain)
        return remote.local


class _RemoteDoc:
    """Every class has a `__doc__`, so `__getattr__` is never asked for it."""

    def __get__(self, proxy: Any, kind: type) -> Any:
        target = kind if proxy is None else proxy
        return remotes[id(target)].peer.attribute(target, "__doc__")


def is_own_class(value: object) -> bool:
    """Whether it is a class that this side's program defined: the solution, or the prompt and the tests."""
    is_class = issubclass(type(value), type) and id(value) not in remotes
    return is_class and value.__module__ in ("solution", "prompt", "__main__")


def _error_attribute(error: BaseException, name: str) -> Any:
    if id(error) not in remotes or name.startswith("__"):
        raise AttributeError(name)
    return remotes[id(error)].peer.attribute(error, name)


def _error_text(error: BaseException) -> Any:
    if id(error) not in remotes:
        return BaseException.__str__(error)
    return remotes[id(error)].peer.request("special", error, "__str__", ())


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


def locate(path: str) -> tuple[Any, str]:
    """For "os.path.exists", the module `os.path` and "exists"."""
    module, _, name = path.rpartition(".")
    return importlib.import_module(module), name


def _call_with_patches(function: Any, args: Any, kwargs: Any, patches: Any) -> Any:
    targets = [locate(path) for path, _ in patches]
    before = [getattr(*target) for target in targets]
    for (owner, name), (_, value) in zip(targets, patches, strict=True):
        setattr(owner, name, value)
    try:
        return function(*args, **dict(kwargs))
    finally:
        for (owner, name), value in zip(targets, before, strict=True):
            setattr(owner, name, value)
