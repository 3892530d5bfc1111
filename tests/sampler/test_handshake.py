"""Neither end of a sampler's connection waits for ever for the other."""

import asyncio
import errno
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from rollwright.sampler import client as sampler_client
from rollwright.sampler.protocol import Routes
from rollwright.types.errors import RunError
from rollwright.types.request import Request
from rollwright.workers import rpc
from rollwright.workers.rpc import Address, connect
from workers.rig import PATIENCE, Sampler


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(rpc, "_HANDSHAKE_SECONDS", 0.2)


def stay_silent(end):
    while end.recv(4096):
        pass


def drip(end):
    end.sendall(struct.pack("!i", 250))
    for _ in range(250):
        end.sendall(b"#")
        time.sleep(0.05)
    pytest.fail("The other end waited for the whole message.")


def speak_another_protocol(end):
    end.sendall(struct.pack("!i", 5) + b"hello")
    stay_silent(end)


@contextmanager
def stand_in(behave):
    def serve():
        with suppress(OSError), server.accept()[0] as end:
            behave(end)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield Address(*server.getsockname(), b"key")


@pytest.mark.parametrize("behave", [stay_silent, drip])
def test_a_caller_gives_up_on_a_sampler_that_stalls(hasty, behave):
    with stand_in(behave) as address, pytest.raises(ConnectionError, match=r"did not end within 0\.2 s"):
        connect(address)


def test_a_caller_is_told_when_another_program_has_the_port():
    with stand_in(speak_another_protocol) as address, pytest.raises(ConnectionError, match="handshake failed"):
        connect(address)


@pytest.mark.parametrize("behave", [stay_silent, drip])
def test_a_sampler_hangs_up_on_a_caller_that_stalls(hasty, behave):
    sampler = Sampler()
    end = socket.create_connection((sampler.address.host, sampler.address.port), PATIENCE)
    with end, suppress(ConnectionError):
        behave(end)
    assert not sampler.connections


def test_a_request_to_a_sampler_that_never_answers_fails_with_the_cause(hasty, monkeypatch):
    monkeypatch.setattr(sampler_client, "_UNREACHABLE_SECONDS", 0)
    monkeypatch.setattr(sampler_client, "_RECONNECT_SECONDS", 0)

    async def ask(address):
        client = sampler_client.SamplerClient()
        client.update(Routes({"model": address}))
        request = Request(prompt_ids=[1], max_tokens=1, temperature=1.0, seed=0)
        await asyncio.wait_for(client.session("model").generate(request), PATIENCE)

    with stand_in(stay_silent) as address, pytest.raises(RunError, match=r"Cannot reach the sampler.*handshake"):
        asyncio.run(ask(address))


def test_a_sampler_goes_on_accepting_after_an_error_and_keeps_the_connection_alive(monkeypatch):
    accept, errors = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")]

    def fail_once(server):
        if errors:
            raise errors.pop()
        return accept(server)

    monkeypatch.setattr(socket.socket, "accept", fail_once)
    sampler = Sampler()
    connection = connect(sampler.address)
    connection.send("hello")
    assert sampler.next()[1] == "hello" and not errors
    for end in (connection, sampler.connections[0]):
        assert end._socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
