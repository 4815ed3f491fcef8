"""Getting every slice of one step, or of one evaluation, computed by whichever workers are there."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from runner import tree
from runner.comm import Message

from .pool import Order, Pool
from .shares import by_speed, runs

# A worker too slow for a share is given a spare slice after resting this many of its slices' durations,
# so that we notice when it recovers.
RETRY_AFTER_SLICES = 20


class Piece(NamedTuple):
    """A worker's answer for one node of the reduction tree."""

    order: int
    content: Any


def collect(
    pool: Pool,
    kind: str,
    count: int,
    details: Message,
    enough: int | None = None,
    other: Callable[[Order, Message], None] | None = None,
) -> dict[tree.Span, Piece]:
    """Nodes that cover all `count` slices, or the first `enough` single slices. The first answer for a slice counts.

    Answers to orders of another kind are handed to `other`.
    """
    pieces: dict[tree.Span, Piece] = {}
    missing = set(range(count))
    while len(missing) > count - (enough or count):
        if not pool.has_events():
            _assign(pool, kind, missing, details, singly=enough is not None)
        if (answer := pool.wait()) is None:
            continue
        order, message = answer
        if order.kind != kind:
            assert other
            other(order, message)
            continue
        for span, content in zip(tree.subtrees(order.held, count), message["parts"], strict=True):
            if missing & set(range(*span)):
                # Two nodes are nested or apart, so this one replaces any that it overlaps.
                pieces = {inner: piece for inner, piece in pieces.items() if not span[0] <= inner[0] < span[1]}
                pieces[span] = Piece(order.id, content)
                missing.difference_update(range(*span))
        pool.cancel(lambda order: order.kind == kind and missing.isdisjoint(order.held))
    pool.cancel(lambda order: order.kind == kind)
    return pieces


def _assign(pool: Pool, kind: str, missing: set[int], details: Message, singly: bool) -> None:
    """Share the slices that nobody is computing on time among the idle workers."""
    if not pool.idle:
        return
    unclaimed = missing.difference(*(order.held for order in pool.on_schedule() if order.kind == kind))
    # Unassigned slices take priority over overdue ones.
    fresh = unclaimed.difference(*(order.held for order in pool.orders if order.kind == kind))
    if singly:
        for worker, index in zip(pool.idle, [*sorted(fresh), *sorted(unclaimed - fresh)], strict=False):
            pool.give(worker, kind, range(index, index + 1), **details)
        return
    for stretch in (*runs(fresh), *runs(unclaimed - fresh)):
        if not (idle := pool.idle):
            return
        for worker, share in zip(
            idle, by_speed(len(stretch), [pool.pace(worker, kind) for worker in idle]), strict=True
        ):
            if share:
                pool.give(worker, kind, stretch[share.start : share.stop], **details)
            elif len(stretch) >= len(idle) and time.monotonic() - worker.answered > RETRY_AFTER_SLICES * pool.pace(
                worker, kind
            ):
                pool.give(worker, kind, stretch[:1], **details)
