"""A TCP link between each two of a few replicas, for each step's message and for gradients on a CPU.

A Gloo collective passes through two more threads on each side, which costs more than a small model's forward pass.
"""

import queue
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from runner.comm import Channel, exchange
from runner.engine import Process, decode, message_size, to_host

from ..link import connect, listen, packed

# Every message is padded to this many bytes. They tell its size, and are nearly always all of it.
FIRST_BYTES = 4096


class Mesh:
    def __init__(self, process: Process, rank: int, links: dict[int, Channel]) -> None:
        self._process, self._rank, self._size, self._links = process, rank, len(links) + 1, links

    @classmethod
    def connected(cls, process: Process) -> Self:
        members = process.assignment.members
        rank = members.index(process.member)
        arrivals: queue.SimpleQueue[tuple[int, Channel]] = queue.SimpleQueue()
        listen(process, lambda link, peer: arrivals.put((members.index(peer), link)))
        links = {earlier: connect(process, members[earlier]) for earlier in range(rank)}
        with process.waiting("connecting to the other replicas"):
            links |= dict(arrivals.get() for _ in members[rank + 1 :])
        return cls(process, rank, links)

    def link(self, rank: int) -> Channel:
        return self._links[rank]

    def gather(self, value: Any) -> list[Any]:
        """Each replica's value, with its tensors on the CPU."""
        value = to_host(value)
        ours, links = memoryview(packed({"value": value}).ljust(FIRST_BYTES)), self._links.values()
        starts = {link: memoryview(bytearray(FIRST_BYTES)) for link in links}
        with self._process.waiting("waiting for the other replicas"):
            exchange(dict.fromkeys(links, ours[:FIRST_BYTES]), starts)
            messages, rests = {}, {}
            for rank, link in self._links.items():
                size = max(FIRST_BYTES, message_size(starts[link]))
                messages[rank] = torch.empty(size, dtype=torch.uint8, device="cpu")
                memory = messages[rank].numpy().data
                memory[:FIRST_BYTES], rests[link] = starts[link], memory[FIRST_BYTES:]
            exchange(dict.fromkeys(links, ours[FIRST_BYTES:]), rests)
        return [value if rank == self._rank else decode(messages[rank])["value"] for rank in range(self._size)]

    def all_to_all(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> None:
        """Flat, contiguous CPU tensors, one from and one to each replica, in rank order."""
        incoming[self._rank].copy_(outgoing[self._rank])
        exchange(self._by_link(outgoing), self._by_link(incoming))

    def all_reduce(self, flat: Tensor) -> None:
        """Sum in place. Each replica adds up one segment for all, so all get the same bits."""
        segments = flat.tensor_split(self._size)
        terms = flat.new_empty(self._size, len(segments[self._rank]))
        with self._process.waiting("summing with the other replicas"):
            self.all_to_all(terms.unbind(), segments)
            self.all_to_all(segments, [terms.sum(0)] * self._size)

    def _by_link(self, tensors: Sequence[Tensor]) -> dict[Channel, memoryview]:
        return {link: tensors[rank].view(torch.uint8).numpy().data for rank, link in self._links.items()}
