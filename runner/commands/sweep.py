"""A sweep: `python -m runner -m`."""

import logging
import re
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from runner.config.composition.compose import Composer, opened, overrides_of
from runner.config.composition.explain import explained, reworded
from runner.config.composition.placement import is_first_task
from runner.errors import InputError
from runner.files import SWEEP_FILES, conflicting_paths, discard, ours, remove, replacing
from runner.internals.hydra import Callbacks
from runner.launch.interruption import Interruption
from runner.launch.local.spawner import Spawner
from runner.records.remote.fetching import fetch, fetched
from runner.records.remote.store import send
from runner.records.terminal.console import Console
from runner.sweep import grid, leaderboard
from runner.sweep.jobs import Sweep, objective
from runner.sweep.launcher import SweepLauncher
from runner.sweep.objective import reseed
from runner.sweep.submitit import SubmittedJob, Submitter
from runner.text import shown_path


def run(composer: Composer, overrides: Sequence[str]) -> int:
    with Interruption() as interruption, Spawner.kept() as spawner, reworded(composer.loader):
        name, config = composer.config_name, _compose(composer, opened(overrides))
        sweep = Sweep.current = Sweep(composer, config, spawner, interruption)
        callbacks = Callbacks(config)
        callbacks.on_multirun_start(config=config, config_name=name)
        with _folder(config, sweep):
            sweeper: Any = Plugins.instance().instantiate_sweeper(
                config=config,
                hydra_context=HydraContext(composer.loader, callbacks),
                task_function=SubmittedJob(composer.config_dirs, name),
            )
            owner = getattr(sweeper, "sweeper", sweeper)  # Optuna's sweeper wraps another one.
            if not isinstance(owner.launcher, SweepLauncher):
                owner.launcher = _submitter(config, owner.launcher, sweep)
            if config.hydra.sweeper["_target_"].endswith(".BasicSweeper"):
                grid.check_size(sweep.axes)
                jobs = grid.jobs(sweep.axes)
                sweeper.split_arguments = lambda _, most: list(sweeper.split_overrides_to_chunks(jobs, most))
            # Hydra would silently compose every job before the first starts. Our launchers check them instead.
            owner.validate_batch_is_legal = lambda batch: None
            _sweep(sweeper, config, sweep)
        callbacks.on_multirun_end(config=config, config_name=name)
    if interruption.number:
        return interruption.code
    if any(entry.fault for entry in sweep.entries):
        return 2
    return int(any(entry.ended is None or entry.ended.code for entry in sweep.entries))


def _compose(composer: Composer, overrides: Sequence[str]) -> DictConfig:
    """Compose the sweep's base config.

    It lacks the swept groups' keys, so unknown keys are left to each job's check.
    """
    keys = {match[0] for item in overrides if (match := re.match(r"(?!hydra\.)\w+\.[\w.]+=", item))}
    forced = [f"++{item}" if item.startswith(tuple(keys)) else item for item in overrides]
    with explained(composer.loader):
        config = composer.hydra.compose_config(composer.config_name, [*forced, "hydra.mode=MULTIRUN"], RunMode.MULTIRUN)
    added = tuple(f"++{key}" for key in keys)
    config.hydra.overrides.task = [item[2:] if item.startswith(added) else item for item in overrides_of(config.hydra)]
    return config


def _sweep(sweeper: Any, config: DictConfig, sweep: Sweep) -> None:
    for noisy in ("optuna", "hydra_plugins.hydra_optuna_sweeper"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    try:
        reseed(getattr(sweeper, "sweeper", sweeper), config.hydra.sweeper)
        sweeper.sweep(arguments=overrides_of(config.hydra))
    except KeyboardInterrupt:
        sweep.interruption.number = sweep.interruption.number or signal.SIGINT
    except ValueError:  # Optuna has no best trial to report when all have failed.
        if not sweep.entries or not all(entry.ended and objective(entry.ended) is None for entry in sweep.entries):
            raise
    finally:
        if any(entry.ended and entry.ended.summary for entry in sweep.entries):
            leaderboard.show(sweep, Console())
    if sweep.interruption.number and sweep.entries:
        Console().warn(f"To continue the sweep, give the same command with hydra.sweep.dir={shown_path(sweep.folder)}")


def _submitter(config: DictConfig, launcher: Any, sweep: Sweep) -> Submitter:
    name = config.hydra.runtime.choices["hydra/launcher"]
    # A user's own file may extend submitit_slurm under another name. Only that launcher has a partition.
    if name != "submitit_slurm" and "partition" not in getattr(launcher, "params", ()):
        raise InputError(
            f"hydra/launcher={name} cannot start Lockstep's jobs. Leave it unset, or choose submitit_slurm."
        )
    if not shutil.which("sbatch"):
        raise InputError(
            f"hydra/launcher={name} needs Slurm's sbatch, which is not on the PATH.\n"
            "Submit from a login node, or leave hydra/launcher unset to run the sweep here."
        )
    return Submitter(launcher, sweep)


@contextmanager
def _folder(config: DictConfig, sweep: Sweep) -> Iterator[None]:
    """Claim the sweep's folder, and restore it if no job runs.

    Hydra's sweeper writes multirun.yaml before any job is checked, and does so in every task of a cluster.
    """
    with explained(sweep.composer.loader):
        folder = _free_folder(config) if is_first_task(config) else None
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            config.hydra.sweep.dir = scratch
            yield
        return
    record = folder / "multirun.yaml"
    if not (record.exists() or leaderboard.has_table(folder)) and (found := conflicting_paths(folder, SWEEP_FILES)):
        raise InputError(
            f"{found[0]} does not belong to a sweep, and would be replaced. Set hydra.sweep.dir to a new folder."
        )
    earlier = record.read_bytes() if record.is_file() else None
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]

    def undo() -> None:
        with suppress(OSError):
            if earlier is None:
                remove([record])
            else:
                with replacing(ours(record)) as file:
                    file.write(earlier)
        discard(new_folders[::-1])

    try:
        yield
    except Exception:
        if not any(entry.ended for entry in sweep.entries):
            undo()
        raise
    if not sweep.entries:  # It was stopped while its first jobs were checked.
        undo()
    send(folder, SWEEP_FILES)


def _free_folder(config: DictConfig) -> Path:
    """The sweep's folder. A name made from the time gets a number if it is taken, as two sweeps may start at once."""
    typed = str(config.hydra.sweep.dir)
    folder = first = fetched(typed, "hydra.sweep.dir").absolute()
    fetch(folder, SWEEP_FILES)
    unresolved: Any = OmegaConf.to_container(config.hydra.sweep)
    if "${now:" in unresolved["dir"] and folder.exists():
        numbered = (fetched(f"{typed.rstrip('/')}-{number}", "hydra.sweep.dir").absolute() for number in count(2))
        folder = next(name for name in numbered if not name.exists())
    if folder != first or "://" in typed:  # Hydra and each job see only the local folder.
        config.hydra.sweep.dir = str(folder)
        config.hydra.overrides.hydra.append(f"hydra.sweep.dir='{folder}'")
    return folder
