"""A TCP link between each two of a few replicas, for the small message of each step.

A Gloo collective passes through two more threads on each side, which costs more than a small model's forward pass.
"""

import queue
import threading
from typing import Any

from runner.engine import Process

from ..link import Link, Message, connect, listen, packed

# Up to this many bytes fit a socket's buffers, so sending them cannot block on a peer that is sending too.
BUFFERED = 1 << 14


class Mesh:
    def __init__(self, process: Process) -> None:
        self._process, self._rank = process, process.member.rank
        members = process.assignment.members
        arrivals: queue.SimpleQueue[tuple[int, Link]] = queue.SimpleQueue()

        def keep(link: Link, greeting: Message) -> None:
            arrivals.put((greeting["rank"], link))
            threading.Event().wait()  # The main thread has the link now.

        listen(process, keep)
        self._links = {member.rank: connect(process, member) for member in members[: self._rank]}
        with process.waiting("connecting to the other replicas"):
            self._links |= dict(arrivals.get() for _ in members[self._rank + 1 :])

    def gather(self, value: Any) -> list[Any]:
        message = packed({"value": value})
        senders = []
        with self._process.waiting("waiting for the other replicas"):
            for link in self._links.values():
                if len(message) <= BUFFERED:
                    link.send(message)
                else:
                    senders.append(threading.Thread(target=link.send, args=(message,), daemon=True))
                    senders[-1].start()
            values = {rank: link.receive()["value"] for rank, link in self._links.items()}
            for sender in senders:
                sender.join()
        return [value if rank == self._rank else values[rank] for rank in range(len(self._links) + 1)]
