import hmac
import queue
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from runner.comm import LOOPBACK, challenge, handshake, respond, serve


@pytest.fixture
def server():
    """Returns a way to connect to a listener whose secret is "ours", and a queue of what it read from those let in."""
    heard = queue.SimpleQueue()

    def admit(connection):
        with connection:
            challenge(connection, "ours")
            heard.put(connection.recv(5))

    with socket.create_server((LOOPBACK, 0)) as listener, ExitStack() as stack:
        serve(listener, admit)
        yield lambda: stack.enter_context(socket.create_connection(listener.getsockname(), 60)), heard
        listener.shutdown(socket.SHUT_RDWR)


def read(connection):
    return connection.recv(32, socket.MSG_WAITALL)


def is_let_in(server):
    connect, heard = server
    respond(connection := connect(), "ours")
    connection.sendall(b"hello")
    return heard.get(timeout=60) == b"hello" and heard.empty()


@pytest.mark.parametrize("secret", ["", "theirs", "Ours", "ours" * 100, "\udcff"])
def test_another_secret_is_turned_away(server, secret):
    with pytest.raises(PermissionError):
        respond(server[0](), secret)
    assert is_let_in(server)


def test_random_bytes_get_no_answer_that_depends_on_the_secret(server):
    (connection := server[0]()).sendall(random.Random(0).randbytes(64))
    assert connection.makefile("rb").read()[32:] == bytes(32)
    assert is_let_in(server)


def test_an_answer_is_an_hmac_that_serves_once(server):
    connect, heard = server
    (first := connect()).sendall(ours := b"c" * 32)
    theirs = read(first)
    first.sendall((answer := hmac.digest(b"ours", b"connects" + ours + theirs, "sha256")) + b"first")
    assert read(first) == hmac.digest(b"ours", b"listens" + ours + theirs, "sha256")
    assert heard.get(timeout=60) == b"first"

    (second := connect()).sendall(ours + answer)
    assert second.makefile("rb").read()[32:] == bytes(32)


def test_a_listener_that_only_echoes_is_not_believed():
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(1) as pool, ours, theirs:
        responding = pool.submit(respond, ours, "ours")
        for _ in range(2):
            theirs.sendall(read(theirs))
        with pytest.raises(PermissionError):
            responding.result(60)


def test_a_slow_peer_has_one_deadline_for_all_its_bytes(monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 0.3)
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(1) as pool, ours, theirs:
        challenging = pool.submit(challenge, ours, "ours")
        for _ in range(64):  # Each byte alone is in time.
            theirs.sendall(b"x")
            with suppress(TimeoutError):
                challenging.exception(0.1)
        assert isinstance(challenging.exception(60), TimeoutError)


def test_silent_peers_make_room_for_a_newcomer(server, monkeypatch):
    monkeypatch.setattr(handshake, "MAX_UNAUTHENTICATED", 3)
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 600)
    silent = []
    for _ in range(5):
        silent.append(connection := server[0]())
        connection.sendall(bytes(32))
        read(connection)  # It is being challenged now.
    assert is_let_in(server)
    assert [read(connection) for connection in silent[:3]] == [b""] * 3
