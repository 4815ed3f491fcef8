"""Splitting rows into slices, and slices among replicas."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise


def even_sizes(total: int, parts: int) -> list[int]:
    """Sizes that add up to `total` and differ by at most one, larger ones first."""
    size, larger = divmod(total, parts)
    return [size + 1] * larger + [size] * (parts - larger)


@lru_cache(maxsize=256)
def even_ranges(total: int, parts: int) -> Sequence[range]:
    return [range(*edges) for edges in pairwise(accumulate(even_sizes(total, parts), initial=0))]


def slice_count(rows: int, size: int, slices: int) -> int:
    """How many slices a batch of `rows` gets, if a full batch of `size` rows gets `slices`."""
    return max(1, slices * rows // size)


def busy_share(slices: int, replicas: int) -> float:
    """The fraction of a step during which the average replica has a slice to compute."""
    return slices / (replicas * -(-slices // replicas))
