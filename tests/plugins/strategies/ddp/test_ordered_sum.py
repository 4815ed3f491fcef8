"""Replicas are threads here, on real sockets or real Gloo groups, so that many layouts and models fit in seconds."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner import tree
from runner.comm import Channel
from runner.plan import even_ranges
from runner.plugins.strategies.ddp.reduction import collective_transport, mesh_transport
from runner.plugins.strategies.ddp.reduction.ordered_sum import EarlySum, OrderedSum
from tests.support.runs import wait_until

WIDTH, LAYERS, SECONDS = 16, 4, 60


class Counting(socket.socket):
    sent = received = 0

    def send(self, *arguments):
        self.sent += (count := super().send(*arguments))
        return count

    def recv_into(self, *arguments):
        self.received += (count := super().recv_into(*arguments))
        return count


class Replicas:
    def __init__(self, size, over_gloo, stack):
        self.size, self.links, self._store = size, [{} for _ in range(size)], over_gloo and dist.HashStore()
        for one, other in combinations(range(size), 2):
            self.links[one][other], self.links[other][one] = (
                Channel(stack.enter_context(Counting(fileno=end.detach()))) for end in socket.socketpair()
            )
        self._barrier, self._values = threading.Barrier(size, timeout=SECONDS), [None] * size

    def group(self, rank):
        group = SimpleNamespace(rank=rank, size=self.size, device=torch.device("cpu"))
        group.process = SimpleNamespace(waiting=nullcontext)
        group.mesh_for = lambda _: None if self._store else SimpleNamespace(link=self.links[rank].__getitem__)
        if self._store:
            gloo = dist.ProcessGroupGloo(self._store, rank, self.size, timedelta(seconds=SECONDS))
            group.tensors = dist.ProcessGroup(self._store, rank, self.size)
            group.tensors._register_backend(group.device, dist.ProcessGroup.BackendType.GLOO, gloo)
        return group

    def gather(self, rank, value):
        self._barrier.wait()
        self._values[rank] = value
        self._barrier.wait()
        return list(self._values)

    def run(self, body):
        with ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(lambda rank: body(self.group(rank)), range(self.size), timeout=SECONDS))


@pytest.fixture
def replicas():
    with ExitStack() as stack:
        yield lambda size, over_gloo=False: Replicas(size, over_gloo, stack)


@pytest.fixture
def a_bucket_for_each_layer(monkeypatch):
    for module in (mesh_transport, collective_transport):
        monkeypatch.setattr(module, "BUCKET_BYTES", 4 * WIDTH * WIDTH)
    monkeypatch.setattr(mesh_transport, "MIN_ROUTED_BYTES", 0)
    monkeypatch.setattr(collective_transport, "SEGMENT_BYTES", 0)


def spans_of(slices, size):
    return [tree.subtrees(held, slices) for held in even_ranges(slices, size)]


def in_pairs(terms):
    """The tree, written out: neighbours are added until one sum is left. An absent tensor is skipped."""
    while len(terms) > 1:
        pairs = [(terms[at], terms[at + 1] if at + 1 < len(terms) else {}) for at in range(0, len(terms), 2)]
        terms = [a | b | {name: a[name] + b[name] for name in a.keys() & b.keys()} for a, b in pairs]
    return terms[0]


def assert_same_bits(actual, expected):
    for name, value in expected.items():
        assert torch.equal(actual[name].reshape(-1).view(torch.uint8), value.reshape(-1).view(torch.uint8)), name


@pytest.mark.parametrize(("size", "over_gloo"), [(2, False), (3, False), (5, False), (3, True)])
@pytest.mark.usefixtures("a_bucket_for_each_layer")
def test_any_number_of_slices_gives_the_trees_bits(replicas, size, over_gloo):
    like = {"wide": torch.zeros(700), "half": torch.zeros(3, 5).bfloat16(), "one": torch.zeros(()), "no": torch.ones(0)}
    torch.manual_seed(0)
    steps = [
        [{name: torch.randn_like(one) for name, one in like.items() if torch.rand(()) < 0.8} for _ in range(slices)]
        for slices in (8, 1, 2, 7, 21)
    ]

    def replica(group):
        summing = OrderedSum(group, like)
        for terms in steps:
            spans = spans_of(len(terms), size)
            ours = [dict(in_pairs(terms[start:stop])) for start, stop in spans[group.rank]]
            assert_same_bits(summing.total(ours, spans), in_pairs(terms))

    replicas(size, over_gloo).run(replica)


@pytest.mark.parametrize(
    ("size", "slices", "values", "gradients"),
    [
        *[(size, 2 * size, 3 * 2**17, 2 * (size - 1) / size) for size in (2, 3, 4, 8)],  # A ring's bytes.
        (3, 8, 3 * 2**10, (2 + 1) * (3 - 1) / 3),  # Too small for a detour: (p + 1)(R - 1) / R, with p = 2.
        (3, 8, 3 * 2**17, 1.75),
    ],
)
def test_the_busiest_link_carries_what_the_docs_say(replicas, size, slices, values, gradients):
    made, spans = replicas(size), spans_of(slices, size)

    def replica(group):
        ours = [{"all": torch.ones(values)} for _ in spans[group.rank]]
        OrderedSum(group, ours[0]).total(ours, spans)

    made.run(replica)
    for way in ("sent", "received"):
        most = max(sum(getattr(link.connection, way) for link in links.values()) for links in made.links)
        assert most == pytest.approx(gradients * 4 * values)


def plain(layers, rows, step, index):
    return layers(rows)


def with_an_unused_layer(layers, rows, step, index):
    return layers[:-1](rows)


def with_a_layer_that_few_slices_use(layers, rows, step, index):
    return layers[-1](layers[:-2](layers[-2](rows) if (step, index) in [(2, 2), (3, 6)] else rows))


def with_two_backward_passes_through_a_layer(layers, rows, step, index):
    for layer in (layers[2], *layers):
        rows = checkpoint(layer, rows.requires_grad_(), use_reentrant=True)
    return rows


def with_a_hook_that_leaves_no_trace(layers, rows, step, index):
    def flip(_):
        layers[-1].weight.grad.data.neg_()

    hidden = layers[0](rows)
    if step >= 2:
        hidden.register_hook(flip)
    return layers[1:](hidden)


def make_layers():
    random = torch.Generator().manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    for weight in layers.parameters():
        nn.init.normal_(weight, generator=random)
    return layers


def gradients_of(forward, layers, step, index):
    layers.zero_grad()
    rows = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(100 * step + index))
    forward(layers, rows, step, index).square().sum().backward()
    return {name: weight.grad for name, weight in layers.named_parameters() if weight.grad is not None}


def take_step(summing, forward, layers, step, slices, group):
    """As `Executor.compute`, which seeds the generators that threads share."""
    slice_runner, spans = SimpleNamespace(around_last_slice=nullcontext), spans_of(slices, group.size)
    held, terms = even_ranges(slices, group.size)[group.rank], {}

    def sums(nodes):
        return {node: dict(in_pairs([terms[index] for index in range(*node)])) for node in nodes}

    with summing.following(slice_runner, spans):
        for index in held:
            is_last = index == held[-1]
            with slice_runner.around_last_slice(sums(tree.subtrees(held[:-1], slices))) if is_last else nullcontext():
                terms[index] = gradients_of(forward, layers, step, index)
    return summing.total(list(sums(spans[group.rank]).values()), spans)


@pytest.mark.parametrize("over_gloo", [False, True])
@pytest.mark.parametrize(
    ("forward", "repeated"),
    [
        (plain, {}),
        (with_an_unused_layer, {}),
        (with_a_layer_that_few_slices_use, {2: [1]}),
        (with_two_backward_passes_through_a_layer, {1: [1]}),
        (with_a_hook_that_leaves_no_trace, {2: [0]}),
    ],
)
@pytest.mark.usefixtures("a_bucket_for_each_layer")
def test_early_buckets_give_the_trees_bits_and_a_wrong_guess_is_not_made_again(replicas, over_gloo, forward, repeated):
    made = replicas(3, over_gloo)

    def replica(group):
        layers, found = make_layers(), {}
        summing = EarlySum(group, dict(layers.named_parameters()))
        for step, slices in enumerate([8, 8, 8, 8, 2, 24]):
            total = take_step(summing, forward, layers, step, slices, group)
            if outdated := sorted(set().union(*made.gather(group.rank, summing.outdated))):
                found[step] = outdated
            summing.repeat(outdated, spans_of(slices, 3))
            assert_same_bits(total, in_pairs([gradients_of(forward, layers, step, index) for index in range(slices)]))
        return found

    assert made.run(replica) == [repeated] * 3


def pausing(pause):
    """Calls `pause` in the second step, when only the first layer's gradients are still to come."""

    def hook(_):
        pause()

    def forward(layers, rows, step, index):
        hidden = layers[0](rows)
        if step:
            hidden.register_hook(hook)
        return layers[1:-1](hidden)

    return forward


@pytest.mark.usefixtures("a_bucket_for_each_layer")
def test_buckets_arrive_while_the_backward_pass_runs(replicas):
    made = replicas(2)

    def replica(group):
        layers, link = make_layers(), made.links[group.rank][1 - group.rank].connection
        summing = EarlySum(group, dict(layers.named_parameters()))
        take_step(summing, pausing(None), layers, 0, 2, group)
        three_buckets = link.received * (1 + 3 / LAYERS)
        take_step(summing, pausing(lambda: wait_until(lambda: link.received == three_buckets, 30)), layers, 1, 2, group)

    made.run(replica)


@pytest.mark.parametrize("fault", ["the peer is gone", "the backward pass raises, and the peer is silent"])
@pytest.mark.usefixtures("a_bucket_for_each_layer")
def test_a_failure_reaches_the_training_thread_and_leaves_no_other(replicas, fault):
    made, before = replicas(2), set(threading.enumerate())

    def fail():
        if fault != "the peer is gone":
            raise ZeroDivisionError
        made.links[1][0].close()

    def replica(group):
        layers = make_layers()
        summing = EarlySum(group, dict(layers.named_parameters()))
        take_step(summing, pausing(None), layers, 0, 2, group)
        made.gather(group.rank, None)
        if group.rank == 0:
            with pytest.raises(ConnectionError if fault == "the peer is gone" else ZeroDivisionError):
                take_step(summing, pausing(fail), layers, 1, 2, group)

    made.run(replica)
    assert set(threading.enumerate()) <= before
