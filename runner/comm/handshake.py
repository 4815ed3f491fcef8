"""How the two ends of a connection prove to each other that they know a secret, without sending it.

Each end sends a random challenge, and then an HMAC of both challenges and its own role, so an answer is of no use on
another connection or in the other direction. The listening end answers last, and only to a peer that has answered
correctly, so an attacker gets nothing to test guesses against. All four pieces have a fixed size, and none is parsed.
"""

import hmac
import os
import resource
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from secrets import token_bytes

VARIABLE = "LOCKSTEP_SECRET"
PIECE_BYTES = 32
HANDSHAKE_SECONDS = 10
MAX_UNAUTHENTICATED = 1024

_unauthenticated: dict[socket.socket, None] = {}
"""The connections that this process is challenging, oldest first."""
_lock = threading.Lock()


def given_secret() -> str:
    """The secret from the environment, or "". It is stripped, since a file may add a newline on some hosts only."""
    return os.environ.get(VARIABLE, "").strip()


def challenge(connection: socket.socket, *secrets: str) -> str:
    """The listening end. Returns which of the secrets the peer knows, and raises PermissionError if it knows none.

    However slowly the peer sends, it has `HANDSHAKE_SECONDS` in all. The connection keeps its timeout.
    """
    timeout, deadline = connection.gettimeout(), time.monotonic() + HANDSHAKE_SECONDS
    with _among_unauthenticated(connection):
        theirs, ours = _receive(connection, deadline), token_bytes(PIECE_BYTES)
        connection.sendall(ours)
        answer = _receive(connection, deadline)
    for secret in secrets:
        if hmac.compare_digest(answer, _answer(secret, b"connects", theirs + ours)):
            connection.sendall(_answer(secret, b"listens", theirs + ours))
            connection.settimeout(timeout)
            return secret
    connection.sendall(bytes(PIECE_BYTES))  # So that the peer can tell a refusal from a broken network.
    raise PermissionError("the other process has another secret")


def respond(connection: socket.socket, secret: str) -> None:
    """The connecting end. Raises PermissionError unless the peer has this secret. Waits have the socket's timeout."""
    ours = token_bytes(PIECE_BYTES)
    connection.sendall(ours)
    theirs = _receive(connection)
    connection.sendall(_answer(secret, b"connects", ours + theirs))
    if not hmac.compare_digest(_receive(connection), _answer(secret, b"listens", ours + theirs)):
        raise PermissionError("the other process has another secret")


def _answer(secret: str, role: bytes, challenges: bytes) -> bytes:
    return hmac.digest(os.fsencode(secret), role + challenges, "sha256")


def _receive(connection: socket.socket, deadline: float | None = None) -> bytes:
    piece = b""
    while len(piece) < PIECE_BYTES:
        if deadline is not None:
            connection.settimeout(max(deadline - time.monotonic(), 1e-3))
        if not (part := connection.recv(PIECE_BYTES - len(piece))):
            raise ConnectionError("the other process closed the connection")
        piece += part
    return piece


@contextmanager
def _among_unauthenticated(connection: socket.socket) -> Iterator[None]:
    """Limit unauthenticated connections by dropping the oldest, so that idle ones cannot lock out a real peer."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with _lock:
        if len(_unauthenticated) >= min(descriptors // 4, MAX_UNAUTHENTICATED):
            del _unauthenticated[oldest := next(iter(_unauthenticated))]
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        _unauthenticated[connection] = None
    try:
        yield
    finally:
        with _lock:
            _unauthenticated.pop(connection, None)
