"""Checking the metric that Optuna or halving optimises, and continuing a stored Optuna study."""

from typing import Any

from hydra.utils import instantiate
from omegaconf import DictConfig

from runner.config.job import Job
from runner.errors import InputError
from runner.launch.dry_run import dry_run
from runner.launch.local.spawner import Spawner
from runner.records.terminal.console import Console


def check_objective(hydra: DictConfig, job: Job, spawner: Spawner) -> None:
    """Refuse a search with no metric or the wrong direction. By default Optuna would look for the lowest accuracy."""
    direction, halving = hydra.sweeper.get("direction"), hydra.launcher.get("halving")
    if direction is None and not halving:
        return
    if direction is not None and halving:
        raise InputError(
            f"hydra.launcher.halving={halving} ranks all jobs at each rung, and Optuna proposes them in turn.\n"
            "Leave out one of the two."
        )
    facts = dry_run(job, spawner, Console())
    name, higher_is_better = facts["monitor"]["name"], facts["monitor"]["higher_is_better"]
    if name is None or "val" not in facts["data"]:
        raise InputError(
            f"{'hydra.launcher.halving' if halving else 'The sweeper'} optimises task.monitor, a metric of the "
            "validation rows, and this experiment has none.\n"
            "Give the data a val split, and set task.monitor=val/loss or another."
        )
    direction, right = getattr(direction, "name", direction), "maximize" if higher_is_better else "minimize"
    if direction not in (None, right):
        raise InputError(
            f"hydra.sweeper.direction={direction} would look for the worst {name}.\n"
            f"Set hydra.sweeper.direction={right}, or name another metric in task.monitor."
        )


def reseed(sweeper: Any, settings: DictConfig) -> None:
    """Advance the sampler's seed. A stored study keeps no random state, so it would repeat its first trials."""
    if settings.get("storage") and settings.get("study_name") and settings.sampler.get("seed") is not None:
        import optuna  # It is optional.

        studies = optuna.get_all_study_summaries(sweeper.storage)
        if done := sum(study.n_trials for study in studies if study.study_name == settings.study_name):
            sweeper.sampler = instantiate(settings.sampler, seed=settings.sampler.seed + done)
