"""Reading and setting the state of a random generator of any of the usual kinds."""

import random
from typing import Any

import numpy as np
import torch

KINDS = (torch.Generator, np.random.RandomState, np.random.Generator)


def is_generator(value: Any) -> bool:
    # By its class, since isinstance is slow for torch's.
    return issubclass(type(value), KINDS) or type(value) is random.Random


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
