"""A sweep's grid: its jobs, its size, and the order in which its jobs are checked."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle, islice, product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from omegaconf import DictConfig, OmegaConf

from runner.config.composition.explain import explained
from runner.config.identity import key_of
from runner.config.limits import MAX_JOBS
from runner.config.validate import GROUPS
from runner.errors import InputError
from runner.internals.hydra import Loader

# These are counts rather than time limits, so that every task of a cluster refuses the same sweeps.
MAX_CHECKED_UP_FRONT = 24
CHECKED_FIRST = 10


def axes(params: Mapping[str, str], arguments: Sequence[str], loader: Loader) -> list[Override]:
    """The sweep's effective overrides. As in Hydra, a later one replaces an earlier one, or the recipe's, for its key.

    Unlike in Hydra, a mapping does not replace an earlier argument, since a single run would merge the two.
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
        raise InputError(f"{override.input_line} is not a list of values. List them, or choose hydra/sweeper=optuna.")
    values = override.sweep_string_iterator() if override.is_sweep_override() else [override.get_value_element_as_str()]
    return [f"{override.get_key_element()}={value}" for value in values]


class OptionalKeys:
    """A key that only some choices of a swept group have, such as strategy.mode, applies to the jobs that have it.

    One that no choice has is left in, so that a misspelt key is still refused.
    """

    def __init__(self, overrides: Sequence[Override], loader: Loader, config: DictConfig) -> None:
        self._loader, self._config = loader, config
        groups = [one for one in overrides if loader.repository.group_exists(one.key_or_group)]
        # A mapping sets keys, and chooses nothing.
        self._choices = {one.get_key_element(): values for one in groups if "={" not in str(values := _values(one))}
        self._swept = [group for group, values in self._choices.items() if len(values) > 1]
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def applying(self, job: Sequence[str]) -> tuple[str, ...]:
        return tuple(item for item in job if self._applies(item.partition("=")[0], job))

    def _applies(self, key: str, job: Sequence[str]) -> bool:
        # A recipe, or a group of the user's own, may bring any key.
        deciding = [group for group in self._swept if key.startswith(f"{group}.") or group not in GROUPS]
        if not deciding or key != key_of(key) or key in self._choices:
            return True
        choices = [self._choices[group] for group in deciding]
        own = tuple(item for item in job if any(item in values for values in choices))
        return self._has(key, own) or not any(self._has(key, other) for other in product(*choices))

    def _has(self, key: str, chosen: tuple[str, ...]) -> bool:
        if chosen not in self._composed:
            others = [values[0] for values in self._choices.values() if values and not set(values) & set(chosen)]
            with explained(self._loader):
                self._composed[chosen] = self._loader.load_sweep_config(self._config, [*others, *chosen])
        owner, _, name = key.rpartition(".")
        node = OmegaConf.select(self._composed[chosen], owner, throw_on_resolution_failure=False)
        return isinstance(node, DictConfig) and name in node.keys()  # noqa: SIM118


def check_size(overrides: Sequence[Override]) -> None:
    """Refuse an empty or oversized grid, without listing its jobs."""
    sizes = {str(one.input_line): _size(one) for one in overrides if one.is_discrete_sweep()}
    for line, size in sizes.items():
        if not size:
            raise InputError(f"{line} has no values, so the sweep has no jobs. Give it at least one.")
    if math.prod(sizes.values()) > MAX_JOBS:
        raise InputError(
            f"The sweep over {' '.join(sizes)} has more than the {MAX_JOBS:,} jobs that a sweep can have.\n"
            "Sweep fewer values, or sample them with hydra/sweeper=optuna."
        )


def checking_order(jobs: Sequence[Sequence[str]]) -> list[int]:
    """The order in which to check jobs. In a large sweep, a few that cover every value of every key come first.

    Each key's values are taken from both ends inwards, since a range that goes too far is wrong at an end.
    """
    if len(jobs) <= MAX_CHECKED_UP_FRONT:
        return list(range(len(jobs)))
    places = {tuple(job): place for place, job in reversed(list(enumerate(jobs)))}
    columns = [_ends_first(list(dict.fromkeys(column))) for column in zip(*jobs, strict=False)]
    diagonal = islice(zip(*map(cycle, columns), strict=False), max(map(len, columns), default=0))
    return list(dict.fromkeys([0, *(places[job] for job in diagonal if job in places), *range(len(jobs))]))


def _size(override: Override) -> int:
    """Count an override's values, up to just past the limit. Hydra's own iterator would list a range to shuffle it."""
    sweep = override.value()
    values = sweep.range() if isinstance(sweep, RangeSweep) else override.sweep_iterator()
    return sum(1 for _ in islice(values, MAX_JOBS + 1))


def _ends_first(values: list[str]) -> list[str]:
    return [values[~(turn // 2) if turn % 2 else turn // 2] for turn in range(len(values))]
