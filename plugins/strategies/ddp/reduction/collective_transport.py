"""Summing buckets through torch.distributed, for GPUs and for many replicas.

`all_to_all` hands each replica one segment of every partial sum, each finishes the tree for its segment, and
`all_gather` shares the result. The calls' order follows from the buckets alone, since NCCL pairs them by order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from runner import tree

from ..group import Group
from ..waiting import SUMMING
from .buckets import Bucket
from .routes import Spans, root_of

# DistributedDataParallel's size.
BUCKET_BYTES = 25 * 2**20
# A shorter message costs more in latency than in bandwidth.
SEGMENT_BYTES = 2**17


class _Scattered(NamedTuple):
    bucket: Bucket
    spans: Spans
    parts: dict[tree.Span, Tensor]
    calls: list[Any]


class CollectiveTransport:
    """Sums buckets in a pipeline: one is finished after the next has started, which keeps the link busy."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.bucket_bytes = max(BUCKET_BYTES, group.size * SEGMENT_BYTES)
        # To wait for NCCL is to make a stream wait, and the backward pass's must not.
        self._stream = torch.cuda.Stream(group.device) if group.device.type == "cuda" else None
        self._scattered: _Scattered | None = None
        self._gathering: Any = None

    def start(self, bucket: Bucket, spans: Spans, is_early: bool = False) -> None:
        with self._group.process.waiting(SUMMING), self._on_side_stream():
            scattered = self._scatter(bucket, spans)
            self._gather()
            self._scattered = scattered

    def finish(self) -> None:
        # NCCL is not waited for. The step's message follows, and a replica that is late is waited for there.
        with self._group.process.waiting(SUMMING):
            with self._on_side_stream():
                self._gather()
                self._await_gathering()
            if self._stream:
                torch.cuda.current_stream(self._group.device).wait_stream(self._stream)

    def abandon(self) -> None:
        self._scattered = self._gathering = None

    def _scatter(self, bucket: Bucket, spans: Spans) -> _Scattered:
        group, segment = self._group, bucket.length // self._group.size
        scattered = _Scattered(bucket, spans, {}, [])
        # A replica's n-th partial sum travels in the n-th call.
        for turn in range(max(map(len, spans))):
            nodes = [held[turn] for held in spans if turn < len(held)]
            incoming = bucket.total.values.new_empty(len(nodes) * segment)
            outgoing = bucket.partial_sum(turn).values if turn < len(spans[group.rank]) else incoming.new_empty(0)
            sizes_in = [segment * (turn < len(held)) for held in spans]
            sizes_out = [len(outgoing) // group.size] * group.size
            scattered.calls.append(
                dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, group.tensors, async_op=True)
            )
            scattered.parts.update(zip(nodes, incoming.view(len(nodes), segment), strict=True))
        return scattered

    def _gather(self) -> None:
        if self._scattered is None:
            return
        (bucket, spans, parts, calls), self._scattered = self._scattered, None
        for call in calls:
            call.wait()
        finished = tree.finish(parts, root_of(spans)[1], Tensor.add_)
        self._await_gathering()
        segments = list(bucket.total.values.view(self._group.size, -1))
        self._gathering = dist.all_gather(segments, finished, self._group.tensors, async_op=True)

    def _await_gathering(self) -> None:
        call, self._gathering = self._gathering, None
        if call is not None:
            call.wait()

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._group.device))
        with torch.cuda.stream(self._stream):
            yield
