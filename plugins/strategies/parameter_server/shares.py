"""Dividing slices among workers by their speeds, and whole tensors among servers by their sizes."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise

# Workers this close to the fastest count as equal, so that noise does not move them off their usual slices.
SIMILAR_SPEED = 1.6


def by_speed(count: int, seconds_per_slice: Sequence[float]) -> list[range]:
    """Consecutive slices for each worker, such that the last to finish does so as early as possible."""
    fastest = min(seconds_per_slice)
    paces = [1.0 if seconds <= SIMILAR_SPEED * fastest else seconds / fastest for seconds in seconds_per_slice]
    shares = [0] * len(paces)
    finishes = sorted((pace, worker) for worker, pace in enumerate(paces))
    for _ in range(count):
        finish, worker = finishes[0]
        shares[worker] += 1
        heapq.heapreplace(finishes, (finish + paces[worker], worker))
    return [range(*edges) for edges in pairwise(accumulate(shares, initial=0))]


def runs(numbers: Iterable[int]) -> list[range]:
    """Group numbers into consecutive ranges."""
    groups = [list(group) for _, group in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return [range(group[0][1], group[-1][1] + 1) for group in groups]


def by_size(sizes: Mapping[str, int], servers: int) -> dict[str, int]:
    """Each tensor's server. The largest tensors go first, each to the server that holds least."""
    loads, owners = [0] * servers, {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners
