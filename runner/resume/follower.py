"""Resuming in a cluster's other tasks. Only the first task reads the run folder, and it sends them the config."""

from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from runner.config.composition.compose import Composer
from runner.config.composition.environment import resolved, settled
from runner.config.composition.explain import explained
from runner.config.composition.placement import is_first_task
from runner.config.identity import key_of
from runner.config.job import Job
from runner.config.secrets import stored_override
from runner.contracts import Strategy
from runner.errors import InputError


class UnknownStrategy(Strategy):
    """A placeholder until the first task sends the run's strategy. It fits any cluster, with or without servers."""

    def __init__(self, servers: int) -> None:
        pass

    @property
    def shares_batches(self) -> bool:
        return False

    def run(self, experiment: Any) -> None:
        raise AssertionError("A task starts only the processes that the first task assigns.")


def follower(composer: Composer, overrides: Sequence[str]) -> tuple[DictConfig, Job] | None:
    """The placeholder job of a task other than the first. None for the first task, and outside a cluster."""
    own = [item for item in overrides if key_of(item).startswith(("cluster", "trainer.timeout", "trainer.devices"))]
    try:
        composed = composer.compose([f"strategy._target_={__name__}.UnknownStrategy", "+strategy.servers=1", *own])
    except InputError:
        if is_first_task(composer.compose([])):
            return None  # The settings may be those of the stored run's cluster, such as cluster.hosts.
        raise
    job = composer.job(composed, adaptable=True)
    if not job.placement or job.placement.index == 0:
        return None
    with explained(composer.loader):
        places = [stored_override(item) for item in overrides if item.startswith("data.")]
        typed = OverridesParser.create().parse_overrides(places)
        values = OmegaConf.create({item.key_or_group.removeprefix("data."): item.value() for item in typed})
        # Only the first task knows the data's type, and so which of these settings are paths.
        job.config["data"], job.follows = settled(resolved(values)), True
    return composed, job
