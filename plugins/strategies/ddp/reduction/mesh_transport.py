"""Summing buckets over the mesh's sockets. Each segment follows its route as fast as its terms arrive."""

import select
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

import torch
from torch import Tensor

from runner import tree
from runner.comm import Channel

from ..group import Group
from ..mesh import Mesh
from ..waiting import SUMMING
from .buckets import Bucket
from .routes import Spans, direct_routes, in_order, lightest_routes, root_of

# 17 ms on a link of 1 Gbit/s, which is long beside the pause between two buckets.
BUCKET_BYTES = 2**21
# Below this, a detour's latency costs more than its bytes save.
MIN_ROUTED_BYTES = 2**19
# How soon a thread learns that its sum was abandoned.
POLL_MILLISECONDS = 100

Term = tuple[int, tree.Span]
"""A segment's number, and a node."""
Queues = Mapping[Channel, deque[tuple[Term, memoryview]]]


class MeshTransport:
    """Sums early buckets on a background thread, which lasts until the sum ends. Otherwise `finish` does the work."""

    def __init__(self, group: Group, mesh: Mesh) -> None:
        self._group, self._mesh = group, mesh
        self.bucket_bytes = BUCKET_BYTES
        self._schedules: dict[Bucket, Schedule] = {}
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: list[Future[None]] = []
        self._deferred: list[Schedule] = []
        self._stopped = Event()

    def start(self, bucket: Bucket, spans: Spans, is_early: bool = False) -> None:
        if bucket not in self._schedules or self._schedules[bucket].spans != spans:
            self._schedules[bucket] = Schedule(bucket, spans, self._group.rank, self._mesh, self._scratch_of)
        if is_early and self._thread is None:
            self._thread = ThreadPoolExecutor(1, "ordered-sum")
        if self._thread:
            self._jobs.append(self._thread.submit(self._run, self._schedules[bucket]))
        else:
            self._deferred.append(self._schedules[bucket])

    def finish(self) -> None:
        with self._group.process.waiting(SUMMING):
            for job in self._jobs:
                job.result()
            for schedule in self._deferred:
                schedule.run(self._stopped)
        self.abandon()

    def abandon(self) -> None:
        """Stop the thread. If a bucket was in transit, the links cannot be used again."""
        if self._thread:
            self._stopped.set()
            self._thread.shutdown(cancel_futures=True)
            self._stopped.clear()
        self._thread, self._jobs, self._deferred = None, [], []

    def _run(self, schedule: "Schedule") -> None:
        try:
            schedule.run(self._stopped)
        except BaseException:
            self._stopped.set()  # The next bucket's bytes would pass for the rest of this one.
            raise

    def _scratch_of(self, size: int) -> Tensor:
        """Scratch memory, which all buckets share, since they are summed one at a time."""
        if len(self._scratch) < size:
            self._scratch = self._scratch.new_empty(size)
        return self._scratch[:size]


class Addition(NamedTuple):
    term: Term
    children: set[Term]
    left: Tensor
    right: Tensor
    result: Tensor


class Schedule:
    """One replica's part in summing a bucket. Messages have no headers, since both ends know their order."""

    def __init__(self, bucket: Bucket, spans: Spans, rank: int, mesh: Mesh, scratch: Callable[[int], Tensor]) -> None:
        self.spans, self._root, total = spans, root_of(spans), bucket.total.values
        is_small = total.nbytes < MIN_ROUTED_BYTES
        routes = direct_routes(spans) if is_small else lightest_routes(tuple(map(tuple, spans)))
        self._totals = total.tensor_split(len(routes))
        self._own = {
            (segment, node): values
            for number, node in enumerate(spans[rank])
            for segment, values in enumerate(bucket.partial_sum(number).values.tensor_split(len(routes)))
        }
        hops = in_order(routes)
        incoming = [((segment, hop.node), hop.source) for segment, hop in hops if hop.target == rank]
        outgoing = [((segment, hop.node), hop.target) for segment, hop in hops if hop.source == rank]

        sizes = {term: len(self._totals[term[0]]) for term, _ in incoming if term[1] != self._root}
        room = scratch(sum(sizes.values()) * total.itemsize).view(total.dtype).split_with_sizes([*sizes.values()])
        self._values = self._own | dict(zip(sizes, room, strict=True))
        self._values |= {term: self._totals[term[0]] for term, _ in incoming if term not in sizes}
        self._additions: list[Addition] = []
        for term in [term for term, _ in outgoing] + [(segment, self._root) for segment in range(len(routes))]:
            self._provide(term)
        self._incoming, self._outgoing = self._by_link(incoming, mesh), self._by_link(outgoing, mesh)

    def run(self, stopped: Event) -> None:
        incoming = {link: queue.copy() for link, queue in self._incoming.items()}
        outgoing = {link: queue.copy() for link, queue in self._outgoing.items()}
        present, additions = set(self._own), self._additions
        for (segment, node), values in self._own.items():
            if node == self._root:
                self._totals[segment].copy_(values)
        while not stopped.is_set():
            _move(outgoing, Channel.write_some, present.__contains__)
            if arrived := _move(incoming, Channel.read_some, lambda _: True):
                present.update(arrived)
                additions = [addition for addition in additions if not _has_added(addition, present)]
            elif any(incoming.values()) or any(outgoing.values()):
                _poll(incoming, outgoing, present)
            else:
                return

    def _provide(self, term: Term) -> None:
        """Plan the additions that give `term`. One of two children always lies in the scratch, and takes their sum."""
        if term in self._values:
            return
        segment, node = term
        left, right = ((segment, child) for child in tree.children(node))
        self._provide(left)
        self._provide(right)
        result = self._totals[segment] if node == self._root else self._values[right if left in self._own else left]
        self._values[term] = result
        self._additions.append(Addition(term, {left, right}, self._values[left], self._values[right], result))

    def _by_link(self, terms: Sequence[tuple[Term, int]], mesh: Mesh) -> Queues:
        queues: dict[Channel, deque[tuple[Term, memoryview]]] = defaultdict(deque)
        for term, peer in terms:
            queues[mesh.link(peer)].append((term, self._values[term].view(torch.uint8).numpy().data))
        return queues


def _move(queues: Queues, move: Callable[[Channel, memoryview], int], may_go: Callable[[Term], bool]) -> list[Term]:
    """Transfer as many bytes as possible without blocking. Returns the terms that are complete."""
    through = []
    for link, queue in queues.items():
        while queue and may_go(queue[0][0]):
            term, memory = queue.popleft()
            if rest := memory[move(link, memory) :]:
                queue.appendleft((term, rest))
                break
            through.append(term)
    return through


def _has_added(addition: Addition, present: set[Term]) -> bool:
    if is_due := addition.children <= present:
        torch.add(addition.left, addition.right, out=addition.result)
        present.add(addition.term)
    return is_due


def _poll(incoming: Queues, outgoing: Queues, present: set[Term]) -> None:
    ready = select.poll()
    for link in {*incoming, *outgoing}:
        can_write = bool(outgoing.get(link)) and outgoing[link][0][0] in present
        if events := select.POLLOUT * can_write | select.POLLIN * bool(incoming.get(link)):
            ready.register(link.connection, events)
    ready.poll(POLL_MILLISECONDS)
