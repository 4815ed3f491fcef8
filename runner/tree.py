"""The fixed binary tree along which a step's slices are summed, so that rounding is the same on every layout.

A span `(start, stop)` is a node if it is an aligned block of 2ⁿ slices, truncated at the step's slice count.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Span = tuple[int, int]


def children(node: Span) -> tuple[Span, Span]:
    start, stop = node
    middle = start + (1 << (stop - start - 1).bit_length() - 1)
    return (start, middle), (middle, stop)


@lru_cache(maxsize=4096)
def subtrees(held: range, count: int) -> Sequence[Span]:
    """The fewest nodes that cover the consecutive slices `held`, in the tree over `count` slices."""

    def cover(node: Span) -> list[Span]:
        if not held or node[1] <= held.start or held.stop <= node[0]:
            return []
        if held.start <= node[0] and node[1] <= held.stop:
            return [node]
        left, right = children(node)
        return cover(left) + cover(right)

    return cover((0, count))


def fold(node: Span, leaf: Callable[[int], T], add: Callable[[T, T], T]) -> T:
    """The sum under `node`. Leaves are made in order, so at most log₂(leaves) + 1 values are alive at once."""
    if node[1] - node[0] == 1:
        return leaf(node[0])
    left, right = children(node)
    return add(fold(left, leaf, add), fold(right, leaf, add))


def finish(parts: Mapping[Span, T], count: int, add: Callable[[T, T], T], root: Span | None = None) -> T:
    """The sum of the whole tree, or of its node `root`, from the sums of nodes that cover it."""
    node = root or (0, count)
    if node in parts:
        return parts[node]
    if node[1] - node[0] == 1:
        raise KeyError(f"no part holds slice {node[0]}")
    # An inner function that called itself would be a reference cycle, and keep old gradients alive.
    left, right = children(node)
    return add(finish(parts, count, add, left), finish(parts, count, add, right))
