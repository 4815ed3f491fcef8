import os
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from runner.comm import Channel, exchange
from runner.comm.channel import Pipes
from runner.comm.network import listen

MORE_THAN_A_SOCKET_HOLDS = 2**25


@pytest.fixture
def ends():
    with listen("127.0.0.1", 0) as listener:
        ends = Channel(socket.create_connection(listener.getsockname())), Channel(listener.accept()[0])
    yield ends
    for end in ends:
        end.close()


@pytest.fixture
def looped():
    """A channel on one pipe, which reads what it writes."""
    reader, writer = os.pipe()
    with open(reader, "rb") as reading, open(writer, "wb") as writing:
        yield Channel(Pipes(reading, writing, timeout=0.05))


def test_messages_bytes_and_tensors_keep_their_order(ends):
    weights = torch.arange(100_000.0)

    def send():
        ends[0].emit("note", text="naïve\n")
        ends[0].emit("piece", data=b"\n\0{")
        ends[0].emit("piece", data=b"")
        ends[0].send_tensors({"weights": weights, "none": weights[:0]})
        ends[0].emit("ping")
        ends[0].emit("last")
        ends[0].close()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        assert ends[1].receive() == {"kind": "note", "text": "naïve\n"}
        assert ends[1].receive()["data"] == b"\n\0{"
        assert ends[1].receive()["data"] == b""
        received = ends[1].receive_tensors()
        assert list(ends[1]) == [{"kind": "last"}]
    assert torch.equal(received["weights"], weights) and received["none"].shape == (0,)
    assert received["weights"].data_ptr() % 64 == 0


def test_a_large_tensor_goes_out_of_its_own_memory():
    class Recording(list):
        sendall = list.append

    weights, written = torch.zeros(2**20), Recording()
    Channel(written).send_tensors({"weights": weights})
    assert torch.frombuffer(max(written, key=len), dtype=torch.uint8).data_ptr() == weights.data_ptr()


def test_a_message_that_was_read_ahead_is_still_there(ends):
    ends[0].write(b'{"kind": "order"}\n{"kind": "cancel"}\n')
    assert ends[1].receive() == {"kind": "order"}
    assert ends[1].has_message()
    assert ends[1].receive() == {"kind": "cancel"}
    assert not ends[1].has_message()


@pytest.mark.parametrize(
    "stray",
    [
        b"\xff" * 16,
        b"[]\n",
        b'{"kind": []}\n',
        b"[" * 10_000 + b"\n",
        rb'{"kind": "piece", "data": "\u0000bytes", "size": -1}' b"\n",
        rb'{"kind": "piece", "data": "\u0000bytes", "size": 10000000000}' b"\n",
        b'{"kind": "tensors", "size": 10000000000}\n',
    ],
    ids=range(7),
)
def test_stray_bytes_take_little_memory_and_end_as_a_closed_connection(ends, stray):
    ends[0].write(stray)
    ends[0].close()
    tracemalloc.start()
    try:
        assert not any("data" in message for message in ends[1])
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert isinstance(ends[1].error, ConnectionError)


def test_on_pipes_what_other_programs_print_is_skipped(looped):
    for number, noise in enumerate([b"Welcome!\n", b"\xff no end of line", b"[1]\n{}\n"]):
        looped.write(noise)
        looped.emit("count", number=number)
    assert [message["number"] for message in looped] == [0, 1, 2]
    assert isinstance(looped.error, TimeoutError)


def test_a_pipe_that_nobody_reads_times_out(looped):
    with pytest.raises(TimeoutError, match=r"0\.05 s"):
        looped.write(bytes(MORE_THAN_A_SOCKET_HOLDS))


def test_the_supervising_side_imports_no_torch():
    code = "import sys, runner.launch.remote, runner.launch.dry_run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def swap(end, data, size):
    received = bytearray(size)
    exchange({end: memoryview(data)}, {end: memoryview(received)})
    return received


@pytest.mark.parametrize("sizes", [(MORE_THAN_A_SOCKET_HOLDS, MORE_THAN_A_SOCKET_HOLDS + 1), (0, 5)])
def test_both_ends_can_send_at_once_and_then_go_on_with_messages(ends, sizes):
    first, second = map(os.urandom, sizes)
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(swap, ends[1], second, len(first))
        assert swap(ends[0], first, len(second)) == second
        assert theirs.result() == first
        message = pool.submit(ends[1].receive)
        ends[0].emit("step")
        assert message.result() == {"kind": "step"}


def test_an_exchange_begins_with_what_was_read_ahead(ends):
    ends[0].write(b'{"kind": "hello"}\nbare')
    ends[1].receive()
    assert swap(ends[1], b"", 4) == b"bare"


def test_an_exchange_with_an_end_that_has_gone_fails(ends):
    ends[1].close()
    with pytest.raises(ConnectionError):
        swap(ends[0], b"ours", 4)
