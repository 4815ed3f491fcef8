"""A sweep's grid: its jobs, its size, and the order in which its jobs are checked."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle, islice, product

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep

from runner.config.limits import MOST_JOBS
from runner.errors import InputError

# Counts rather than times, so that every task of a cluster refuses the same sweeps.
MOST_CHECKED_WHOLE = 24
CHECKED_FIRST = 10


def axes(params: Mapping[str, str], arguments: Sequence[str], loader: ConfigLoader) -> list[Override]:
    """The overrides that count. As in Hydra, a later one replaces that of the same key, the recipe's included.

    A mapping does not replace an earlier argument, as Hydra would have it, since in a single run the two are merged.
    """
    parse = OverridesParser.create(loader).parse_overrides
    recipes = parse([f"{key}={value}" for key, value in params.items()])
    found = {(one.get_key_element(), 0): one for one in recipes}
    typed: Counter[str] = Counter()
    for one in parse(list(arguments)):
        key = one.get_key_element()
        value = next(one.sweep_iterator(), None) if one.is_choice_sweep() else one.value()
        found[key, typed[key] if isinstance(value, dict) else 0] = one
        typed[key] += 1
    return list(found.values())


def jobs(overrides: Sequence[Override]) -> list[list[str]]:
    """Each job's overrides. The last key changes fastest."""
    return [list(job) for job in product(*map(_values, overrides))]


def _values(override: Override) -> list[str]:
    if override.is_interval_sweep():
        raise InputError(f"{override.input_line} is no list of values. List them, or choose hydra/sweeper=optuna.")
    values = override.sweep_string_iterator() if override.is_sweep_override() else [override.get_value_element_as_str()]
    return [f"{override.get_key_element()}={value}" for value in values]


def check_size(overrides: Sequence[Override]) -> None:
    """Before the jobs are listed."""
    sizes = {str(one.input_line): _size(one) for one in overrides if one.is_discrete_sweep()}
    for line, size in sizes.items():
        if not size:
            raise InputError(f"{line} has no values, so the sweep has no jobs. Give it at least one.")
    if math.prod(sizes.values()) > MOST_JOBS:
        raise InputError(
            f"The sweep over {' '.join(sizes)} has more than the {MOST_JOBS:,} jobs that a sweep can have.\n"
            "Sweep fewer values, or sample them with hydra/sweeper=optuna."
        )


def checking_order(jobs: Sequence[Sequence[str]]) -> list[int]:
    """The places of all jobs, from 0. In a large sweep, the fewest that hold every value of every key come first.

    Each key's values are taken from both ends inwards, since a range that goes too far is wrong at an end.
    """
    if len(jobs) <= MOST_CHECKED_WHOLE:
        return list(range(len(jobs)))
    places = {tuple(job): place for place, job in reversed(list(enumerate(jobs)))}
    columns = [_ends_first(list(dict.fromkeys(column))) for column in zip(*jobs, strict=False)]
    diagonal = islice(zip(*map(cycle, columns), strict=False), max(map(len, columns), default=0))
    return list(dict.fromkeys([0, *(places[job] for job in diagonal if job in places), *range(len(jobs))]))


def _size(override: Override) -> int:
    """Counts no further than is needed to refuse it. Hydra's own iterator would list a range to shuffle it."""
    sweep = override.value()
    values = sweep.range() if isinstance(sweep, RangeSweep) else override.sweep_iterator()
    return sum(1 for _ in islice(values, MOST_JOBS + 1))


def _ends_first(values: list[str]) -> list[str]:
    return [values[~(turn // 2) if turn % 2 else turn // 2] for turn in range(len(values))]
