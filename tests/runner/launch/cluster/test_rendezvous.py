"""What two releases make of each other's greeting. test_membership.py has whole jobs."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner.comm import Channel
from runner.config.job import Job
from runner.contracts import Placement
from runner.errors import InputError
from runner.launch.cluster import rendezvous
from runner.launch.cluster.secret import Authenticator
from tests.support.stand_ins.clusters import LOOPBACK

JOB = Job({}, {}, [], "run", False, ".")


def placement(port):
    return Placement("job", ["rank 0", "rank 1"], 1, [1, 1], {}, LOOPBACK, [port], LOOPBACK, "ours")


@pytest.mark.parametrize(
    ("greeting", "error", "named"),
    [
        (b'{"kind": "greeting", "token": "ours", "protocol": 2}\n', InputError, "rank 0 has a different release"),
        (b'{"kind": "greeting", "token": "theirs", "protocol": 2}\n', OSError, "another job"),
        (b"SSH-2.0-OpenSSH\r\n", OSError, "sent no greeting"),
    ],
)
def test_a_task_names_what_answers_in_place_of_its_first_task(greeting, error, named):
    with socket.create_server((LOOPBACK, 0)) as listener, ThreadPoolExecutor(1) as pool:
        connecting = pool.submit(rendezvous.connect, JOB, placement(listener.getsockname()[1]))
        with listener.accept()[0] as connection, pytest.raises(error, match=named):
            connection.sendall(greeting)
            connecting.result()


def test_a_task_of_the_first_release_can_read_our_greeting():
    (authenticator := Authenticator(JOB)).ready.set()
    with socket.create_server((LOOPBACK, 0)) as listener:
        theirs, ours = socket.create_connection(listener.getsockname()), listener.accept()[0]
    with ours, theirs, theirs.makefile("rb") as reader:
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionError):
            rendezvous.await_hello(Channel(ours), placement(1), authenticator)
        greeting = json.loads(reader.readline())
    assert (greeting["kind"], greeting["token"]) == ("greeting", "ours") and greeting["protocol"] > 2
