"""The one way in which our processes send each other messages, over a socket or a command's pipes.

A message is a line of JSON with a "kind", followed by the `size` bytes that it may announce. Every release can read
such a line, and so can refuse another release by name.
"""

import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

Message = dict[str, Any]

PING_SECONDS = 0.5
MAX_LINE_BYTES = 1 << 26
MAX_DATA_BYTES = 1 << 20
SMALL_PIECE = 1 << 16
READ_AHEAD = 1 << 13
BYTES = "\0bytes"  # Stands in a line for the data that follows it.


@dataclass
class Pipes:
    """The methods of a socket that a channel reads and writes with."""

    reader: IO[bytes]
    writer: IO[bytes]
    timeout: float | None = None

    def recv_into(self, memory: memoryview, *_: int) -> int:
        return os.readv(self._ready(self.reader, select.POLLIN), [memory])

    def sendall(self, data: bytes | memoryview) -> None:
        while data:  # A longer write could block past the timeout.
            data = memoryview(data)[os.write(self._ready(self.writer, select.POLLOUT), data[: select.PIPE_BUF]) :]

    def _ready(self, pipe: IO[bytes], event: int) -> int:
        poll = select.poll()
        poll.register(pipe, event)
        if not poll.poll(None if self.timeout is None else 1000 * min(self.timeout, 86400)):  # poll() takes an int32.
            raise TimeoutError(f"no data has moved for {self.timeout:g} s")
        return pipe.fileno()


class Channel:
    """A connection for messages. Any thread may send, and one may receive.

    Every failure is an OSError. Waits have the connection's timeout.
    """

    def __init__(self, connection: socket.socket | Pipes) -> None:
        self.connection: Any = connection
        self.error: OSError | None = None
        """What ended the iteration."""
        self._noisy = isinstance(connection, Pipes)
        """Whether other programs, such as a login script, may print into the connection."""
        self._buffer = bytearray()
        self._sending = threading.Lock()
        if isinstance(connection, socket.socket) and connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Message, body: Sequence[bytes | memoryview] = ()) -> None:
        """Send plain data. The message's "data" may also be bytes, up to `MAX_DATA_BYTES` of them."""
        if isinstance(message.get("data"), bytes):
            message, body = {**message, "data": BYTES}, [message["data"]]
        line = json.dumps({**message, "size": sum(map(len, body))} if body else message).encode()
        self.write(b"\n" if self._noisy else b"", line, b"\n", *body)

    def emit(self, kind: str, **content: Any) -> None:
        """Send, ignoring errors. If the peer is gone, the reader will notice."""
        with suppress(OSError):
            self.send({"kind": kind, **content})

    def keep_alive(self) -> None:
        """Ping from now on, so that the peer can treat silence as a lost connection."""

        def ping() -> None:
            with suppress(OSError, ValueError):  # The second is that of a closed pipe.
                while True:
                    self.send({"kind": "ping"})
                    time.sleep(PING_SECONDS)

        threading.Thread(target=ping, daemon=True).start()

    def receive(self) -> Message:
        """The next message. Memory use is bounded, so the peer need not be trusted."""
        while True:
            with suppress(ValueError, RecursionError):
                match json.loads(self._read_line()):
                    case {"kind": str(), "data": data, "size": int(size)} as message if data == BYTES:
                        if size <= MAX_DATA_BYTES:
                            return {**message, "data": bytes(self.read(size))}
                    case {"kind": str()} as message:
                        return message
            if not self._noisy:
                raise ConnectionError("the other process sent something that is not a message")

    def __iter__(self) -> Iterator[Message]:
        """Every message but the pings, until the channel fails."""
        try:
            while True:
                if (message := self.receive())["kind"] != "ping":
                    yield message
        except OSError as error:
            self.error = error

    def send_tensors(self, value: Message | bytes) -> None:
        """Tensors and plain data, or their encoding."""
        from runner.comm import wire  # It imports torch, which the supervisor never does.

        self.send({"kind": "tensors"}, [value] if isinstance(value, bytes) else wire.encode(value))

    def receive_tensors(self) -> Message:
        """Receive tensors. This trusts the announced size, so the peer must be authenticated."""
        from runner.comm import wire

        message = wire.empty(self.receive()["size"])
        self.read_into(message.numpy().data)
        return wire.decode(message)

    def has_message(self, seconds: float = 0) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(self._buffer or poll.poll(1000 * seconds))

    def write(self, *pieces: bytes | bytearray | memoryview) -> None:
        """Write raw bytes, for `read`."""
        small = bytearray()
        with self._sending:
            for piece in pieces:
                if len(piece) < SMALL_PIECE:
                    small += piece
                else:  # Large tensors go out of their own memory.
                    self.connection.sendall(small)
                    self.connection.sendall(piece)
                    small = bytearray()
            self.connection.sendall(small)

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data))
        return data

    def read_into(self, memory: memoryview) -> None:
        memory = self._take_buffered(memory)
        while memory:
            memory = memory[_receive_into(self.connection, memory, socket.MSG_WAITALL) :]

    def write_some(self, memory: memoryview) -> int:
        """On a socket with no timeout, write as many raw bytes as go without blocking, and return the count."""
        with suppress(BlockingIOError):
            return int(self.connection.send(memory, socket.MSG_DONTWAIT))
        return 0

    def read_some(self, memory: memoryview) -> int:
        """Read as many raw bytes into `memory` as possible without blocking, and return the count."""
        rest = self._take_buffered(memory)
        with suppress(BlockingIOError):
            rest = rest[_receive_into(self.connection, rest, socket.MSG_DONTWAIT) :] if rest else rest
        return len(memory) - len(rest)

    def close(self) -> None:
        with self.connection, suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def _read_line(self) -> bytearray:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            if (searched := len(self._buffer)) > MAX_LINE_BYTES:
                raise ConnectionError("the other process sent an endless line")
            piece = memoryview(bytearray(READ_AHEAD))
            self._buffer += piece[: _receive_into(self.connection, piece)]
        return self.read(end + 1)

    def _take_buffered(self, memory: memoryview) -> memoryview:
        """Fill `memory` from the buffer, and return the part that is left to fill."""
        count = min(len(memory), len(self._buffer))
        memory[:count] = self._buffer[:count]
        del self._buffer[:count]
        return memory[count:]


def exchange(outgoing: Mapping[Channel, memoryview], incoming: Mapping[Channel, memoryview]) -> None:
    """Send and receive on all these channels at once, so that two peers that both write cannot deadlock."""
    unsent = {channel.connection: memory for channel, memory in outgoing.items() if memory}
    unfilled = {one.connection: rest for one, memory in incoming.items() if (rest := one._take_buffered(memory))}  # noqa: SLF001
    connections = {*unsent, *unfilled}
    for connection in connections:
        connection.setblocking(False)
    while True:
        _advance(unsent, socket.socket.send)
        _advance(unfilled, _receive_into)
        if not unsent and not unfilled:
            break
        ready = select.poll()
        for one in {*unsent, *unfilled}:
            ready.register(one, (select.POLLOUT if one in unsent else 0) | (select.POLLIN if one in unfilled else 0))
        ready.poll()
    for connection in connections:
        connection.setblocking(True)


def _advance(pending: dict[socket.socket, memoryview], move: Callable[[socket.socket, memoryview], int]) -> None:
    """Transfer as many bytes as possible without blocking, and keep the rest in `pending`."""
    for connection, memory in list(pending.items()):
        with suppress(BlockingIOError):
            pending[connection] = memory[move(connection, memory) :]
        if not pending[connection]:
            del pending[connection]


def _receive_into(connection: socket.socket, memory: memoryview, flags: int = 0) -> int:
    if count := connection.recv_into(memory, 0, flags):
        return count
    raise ConnectionError("the other process closed the connection")
