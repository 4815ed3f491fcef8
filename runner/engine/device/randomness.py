"""Seeding every generator that a user's code may draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.engine.device.digests import digest
from runner.seeds import Purpose, derive

GENERATOR_TYPES = (torch.Generator, np.random.RandomState, np.random.Generator)
_entropy = [0, 0]
"""The last seed, and how many generators without one have been made since."""


def seed_unseeded_generators() -> None:
    """`np.random.default_rng()` and the user's `random.Random()` get their seeds from ours, and not from the system."""

    def draw(_bits: int = 0) -> int:
        _entropy[1] += 1
        return derive(_entropy[0], Purpose.ENTROPY, _entropy[1])

    def init(generator: random.Random, x: Any = None) -> None:
        # Python's own modules need true randomness, as for the names of temporary files.
        caller = sys._getframe(1).f_code.co_filename  # noqa: SLF001
        original(generator, draw() if x is None and Path(caller).parent != Path(random.__file__).parent else x)

    original = random.Random.__init__
    random.Random.__init__, np.random.bit_generator.randbits = init, draw  # type: ignore[method-assign, assignment, attr-defined]


def seed_all(seed: int, device: torch.device | None = None) -> None:
    _entropy[:] = seed, 0
    # torch.manual_seed would also visit every other backend, which costs more than a small slice.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


def drawn_on_the_host(seed: int, device: torch.device) -> str | None:
    """A global generator, other than that of `device`, which has been drawn from since `seed_all(seed)`."""
    if _entropy[1] or digest(np.random.get_state()) != digest(np.random.RandomState(seed & 0xFFFFFFFF).get_state()):
        return "NumPy's generator"
    if random.getstate() != random.Random(seed).getstate():
        return "Python's random module"
    if device.type != "cpu" and not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state()):
        return "torch's CPU generator"
    return None


def host_state() -> tuple[Any, ...]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def set_host_state(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


def generator_states() -> tuple[Any, ...]:
    """The states of the host's generators, and of this process's GPU if it uses one."""
    return *host_state(), torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None, [*_entropy]


def set_generator_states(states: tuple[Any, ...]) -> None:
    set_host_state(states)
    _entropy[:] = states[4] if states[4:] else _entropy
    if states[3] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states[3])


@contextmanager
def own_randomness() -> Iterator[None]:
    """Restore the global generators after the block."""
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


def is_generator(value: Any) -> bool:
    # By its class, since isinstance is slow for torch's.
    return issubclass(type(value), GENERATOR_TYPES) or type(value) is random.Random


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
