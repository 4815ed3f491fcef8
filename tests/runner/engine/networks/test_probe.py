"""The probe passes networks that keep rows apart, and no others. It leaves no trace."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

from runner.engine.device.digests import digest
from runner.engine.device.randomness import generator_states
from runner.engine.networks.network import Call
from runner.engine.networks.probe import probe
from runner.shares import even_ranges

ROWS = 8
X = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(0))
TOKENS = X.abs().mul(2).long()
LENGTHS = torch.full((ROWS,), 4)
NOWHERE = torch.zeros(ROWS, 1, dtype=torch.bool)


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gate = function, nn.Parameter(torch.zeros(()))
        self.linear, self.words, self.norm = nn.Linear(4, 4), nn.Embedding(9, 4), nn.BatchNorm1d(4)
        self.recurrent, self.dropout = nn.LSTM(4, 4), nn.Dropout()
        self.attention = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.register_buffer("total", torch.zeros(4))
        self.gains = nn.Parameter(torch.ones(ROWS, 1))
        self.register_buffer("memory", torch.zeros(ROWS, 4))
        self.calls, self.seen, self.generator = 0, [], torch.Generator()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / gradient.norm()


class MixingDropout(nn.Dropout):
    def forward(self, x):
        return x.flip(0) if self.training else x


def counts(self, x):
    self.calls += 1
    return x


def hooks_a_gradient(self, x):
    (hidden := self.linear(x)).register_hook(lambda gradient: gradient / gradient.norm())
    return hidden


def has_a_capacity(self, x):
    chosen = F.one_hot(x.argmax(1), 4)
    return self.gate * x * (chosen.cumsum(0) <= 1)


OUTSIDE = torch.ones(4, requires_grad=True)
APART = {
    "layers": (lambda self, x: self.linear(x).relu_(), X),
    "BatchNorm": (lambda self, x: self.norm(x), X),
    "dropout": (lambda self, x: F.dropout(self.dropout(x), 0.5), X),
    "each row's noise": (lambda self, x: x + torch.randn_like(x) * x.new_empty(len(x), 1).bernoulli_(0.5), X),
    "a gate at zero": (lambda self, x: x + self.gate * self.linear(x), X),
    "masked attention": (lambda self, ids: self.attention(self.words(ids), src_key_padding_mask=ids > 3), TOKENS),
    "a masked mean": (lambda self, ids: self.words(ids).sum(1) / (ids < 4).sum(1, keepdim=True), TOKENS),
    "a choice in each row": (lambda self, x: torch.where(x > 0, x, self.words(x.argmax(1))), X),
    "time first inside": (lambda self, ids: self.recurrent(self.words(ids.T)), TOKENS),
    "an argument without rows": (lambda self, x, matrix: x @ matrix, X, torch.eye(4)),
    "nested results": (lambda self, x: {"parts": [x, (None, x)], "kind": "normal"}, X),
    "two heads": (lambda self, x: ((h := self.linear(x)).tanh(), h.relu()), X),
    "checkpointing": (lambda self, x: checkpoint(self.linear, x, use_reentrant=False), X),
}
NOT_APART = {
    "a mean": (lambda self, x: x - x.mean(0), X),
    "a mean behind a zero": (lambda self, x: x + self.gate * x.mean(0), X),
    "a faint mean": (lambda self, x: x + 1e-9 * x.mean(0), X),
    "a mean behind a mask": (lambda self, x, mask: torch.where(mask, x.mean(0), x), X, NOWHERE),
    "a rare outlier": (lambda self, x: x * (1 + (x > 99).any()), X),
    "a mean of tokens": (lambda self, ids: (h := self.words(ids)) + 0 * h.mean(0), TOKENS),
    "the longest row": (lambda self, x, lengths: x / lengths.max(), X, LENGTHS),
    "lengths in a list": (lambda self, x, lengths: x / x.new_tensor(lengths[: len(x)])[:, None], X, [4] * ROWS),
    "position": (lambda self, x: x + torch.arange(len(x))[:, None] % 2, X),
    "position behind a zero": (lambda self, x: x + self.gate * torch.arange(len(x))[:, None], X),
    "position among equal weights": (lambda self, x: x * self.gains[: len(x)], X),
    "position in an empty buffer": (lambda self, x: x + self.memory[: len(x)], X),
    "the number of rows": (lambda self, x: x / len(x), X),
    "an expert's capacity": (has_a_capacity, X),
    "time first": (lambda self, x: self.recurrent(x[:, None])[0], X),
    "a mask over pairs": (lambda self, x, mask: mask @ x, X, torch.eye(ROWS)),
    "edges": (lambda self, x, edges: x.index_add(0, edges[0], x[edges[1]]), X, torch.tensor([[0, 7], [7, 1]])),
    "flattened rows": (lambda self, x: x.flatten(), X),
    "a loss": (lambda self, x: (x, x.sum()), X),
    "a random order": (lambda self, x: x + x[torch.rand(len(x)).argsort()], X),
    "a random partner": (lambda self, x: torch.where(torch.rand(len(x), 1) < 1e-6, x.flip(0), x), X),
    "noise for all rows": (lambda self, x: x + torch.randn(4), X),
    "the first row's noise": (lambda self, x: x + torch.randn_like(x)[0], X),
    "noise around the mean": (lambda self, x: torch.normal(x.mean(0).expand_as(x), 1.0), X),
    "dropout of weights": (lambda self, x: x @ self.dropout(self.linear.weight[:3]).T, X),
    "Python's generator": (lambda self, x: x * random.random(), X),
    "its own generator": (lambda self, x: x + torch.randn(x.shape, generator=self.generator), X),
    "its input in place": (lambda self, x: x.mul_(2), X),
    "its input in place, by a flag": (lambda self, x: F.relu(x, inplace=True), X),
    "a counter": (counts, X),
    "a list": (lambda self, x: self.seen.append(x) or x, X),
    "a buffer": (lambda self, x: x + 0 * self.total.add_(1), X),
    "a weight": (lambda self, x: x @ self.linear.weight.data.clamp_(-0.1, 0.1), X),
    "a branch on a value": (lambda self, x: x if x.abs().max() < 99 else x - x.mean(0), X),
    "selected rows": (lambda self, x: x[x[:, 0] < 99], X),
    "its own backward pass": (lambda self, x: Normalise.apply(self.linear(x)), X),
    "a hook on a gradient": (hooks_a_gradient, X),
    "features beside what follows from them": (lambda self, x: (h := self.linear(x), h.tanh()), X),
    "gradients by frequency": (lambda self, ids: F.embedding(ids, self.words.weight, scale_grad_by_freq=True), TOKENS),
    "a trained tensor outside": (lambda self, x: x * OUTSIDE, X),
    "a callable that holds rows": (lambda self, x: (x, distributions.AffineTransform(x, 1)), X),
}


def verdict(network, *inputs):
    inputs = copy.deepcopy(inputs)

    def state():
        own = [network.calls, len(network.seen), network.generator.get_state()]
        return digest([network.state_dict(), inputs, generator_states(), own, [m.training for m in network.modules()]])

    before, weights = state(), list(map(id, network.parameters()))
    found = probe(Call(network, network.forward, inputs, {}), even_ranges(ROWS, 4))
    assert state() == before and list(map(id, network.parameters())) == weights
    assert all(weight.grad is None for weight in network.parameters())
    return found


@pytest.mark.parametrize("name", APART)
def test_rows_apart(name):
    function, *inputs = APART[name]

    assert verdict(Network(function), *inputs).obstacle is None


@pytest.mark.parametrize("name", NOT_APART)
def test_rows_not_apart(name):
    function, *inputs = NOT_APART[name]

    assert verdict(Network(function), *inputs).obstacle


def test_rows_are_found_in_any_dimension_of_an_output():
    assert verdict(Network(lambda self, x: (x, x.T, x[None, None])), X).dimensions == [0, 1, 2]


def test_hooks_inside():
    network = Network(lambda self, x: self.linear(x))
    network.linear.register_forward_hook(lambda *_: None)

    assert verdict(network, X).obstacle == "has hooks"


def test_a_subclass_of_dropout_is_tried_in_training_mode():
    network = Network(lambda self, x: self.dropout(x))
    network.dropout = MixingDropout()

    assert verdict(network, X).obstacle == "mixes rows"


def test_an_iterator_is_not_advanced():
    network = Network(lambda self, x: x + 0 * next(self.numbers))
    network.numbers = itertools.count()

    assert verdict(network, X).obstacle and next(network.numbers) == 0
