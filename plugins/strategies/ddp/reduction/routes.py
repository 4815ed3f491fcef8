"""The route of each segment of a bucket through the replicas. Every route sums in the tree's order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from runner import tree

Spans = Sequence[Sequence[tree.Span]]
"""For each replica, the nodes of the tree that it computes."""

# More segments even out the load better, and each is one more message.
SEGMENTS_PER_REPLICA = 4
# Among more, the waits along a detour outweigh the bytes that it saves.
MAX_PLANNED_REPLICAS = 4
# Against a replica's load in segments. The higher, the more a route spares bytes rather than evens them out.
BASE_PRICE = 8
# A hop follows the one that it waits for by this many segments, so that a link has other work meanwhile.
MIN_LAG = 6


class Hop(NamedTuple):
    """One message: a node's sum over one segment."""

    depth: int
    """How many messages must arrive, one after the other, before it can leave."""
    node: tree.Span
    source: int
    target: int


Route = list[Hop]
"""A replica adds up whichever nodes it is to send and has not got, and the root if nobody sends it that."""


def root_of(spans: Spans) -> tree.Span:
    return 0, max(stop for held in spans for _, stop in held)


def direct_routes(spans: Spans) -> list[Route]:
    """The routes with the fewest hops: each replica sums one segment for all, and sends them the total."""
    root, replicas = root_of(spans), range(len(spans))
    owners = [next((holder for holder in replicas if root in spans[holder]), owner) for owner in replicas]
    return [
        [Hop(0, node, holder, owner) for holder in replicas if holder != owner for node in spans[holder]]
        + [Hop(1, root, owner, target) for target in replicas if target != owner]
        for owner in owners
    ]


@lru_cache(maxsize=16)
def lightest_routes(spans: tuple[tuple[tree.Span, ...], ...]) -> list[Route]:
    """The routes that load the busiest link least. If each replica holds one node, direct routes match a ring."""
    if len(spans) > MAX_PLANNED_REPLICAS or all(len(held) == 1 for held in spans):
        return direct_routes(spans)
    planner = _Planner(spans)
    planned = [planner.next_route() for _ in range(SEGMENTS_PER_REPLICA * len(spans))]
    return min(direct_routes(spans), planned, key=busiest)


def in_order(routes: Sequence[Route]) -> list[tuple[int, Hop]]:
    """Each hop with its segment, after the hops that it depends on. Links that keep this order cannot deadlock."""
    lag = max(MIN_LAG, len({hop.target for route in routes for hop in route}))
    hops = [(segment, hop) for segment, route in enumerate(routes) for hop in route]
    return sorted(hops, key=lambda pair: (pair[0] + lag * pair[1].depth, pair[1].depth))


def busiest(routes: Sequence[Route]) -> float:
    """The most that any replica sends or receives, in buckets."""
    hops = [hop for route in routes for hop in route]
    loads = [*Counter(hop.source for hop in hops).values(), *Counter(hop.target for hop in hops).values()]
    return max(loads, default=0) / len(routes)


class _Plan(NamedTuple):
    price: int
    hops: Route


class _Planner:
    """Gives each segment in turn its cheapest route. A replica's price rises with what it already carries."""

    def __init__(self, spans: Spans) -> None:
        self._root, self._replicas = root_of(spans), range(len(spans))
        self._holders = {node: holder for holder, held in enumerate(spans) for node in held}
        self._sent, self._received = [0] * len(spans), [0] * len(spans)

    def next_route(self) -> Route:
        ways = self._ways_to_add(self._root)
        # The one that finishes the sum will send it, and is the only one that need not receive it.
        owner = min(ways, key=lambda one: ways[one].price + _price(self._sent, one) - _price(self._received, one))
        route, senders = list(ways[owner].hops), [owner]
        self._carry(route)
        depth = _depth_after(route)
        for target in sorted(set(self._replicas) - {owner}, key=lambda one: (self._sent[one], one)):
            source = min(senders, key=self._sent.__getitem__)
            route.append(Hop(depth + (source != owner), self._root, source, target))
            self._carry(route[-1:])
            if source == owner:  # It is passed on once at most, since every step of a chain is a wait.
                senders.append(target)
        return route

    def _ways_to_add(self, node: tree.Span) -> dict[int, _Plan]:
        """The cheapest plan to compute a node's sum, for each replica that could do it."""
        if node in self._holders:
            return {self._holders[node]: _Plan(0, [])}
        left, right = map(self._ways_to_get, tree.children(node))
        return {
            one: _Plan(left[one].price + right[one].price, left[one].hops + right[one].hops) for one in self._replicas
        }

    def _ways_to_get(self, node: tree.Span) -> list[_Plan]:
        ways = self._ways_to_add(node)

        def sent(source: int, target: int) -> _Plan:
            price, hops = ways[source]
            if source == target:
                return ways[source]
            price += _price(self._sent, source) + _price(self._received, target)
            return _Plan(price, [*hops, Hop(_depth_after(hops), node, source, target)])

        return [min(sent(source, target) for source in ways) for target in self._replicas]

    def _carry(self, hops: Iterable[Hop]) -> None:
        for hop in hops:
            self._sent[hop.source] += 1
            self._received[hop.target] += 1


def _price(loads: Sequence[int], replica: int) -> int:
    """The cost of using a replica's link. It is an integer, so that every host plans the same routes."""
    return (loads[replica] - min(loads) + BASE_PRICE) ** 2


def _depth_after(hops: Route) -> int:
    return max((hop.depth + 1 for hop in hops), default=0)
