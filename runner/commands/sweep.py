"""A sweep: `python -m runner -m`."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.errors import MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from runner.config.compose import Composer, opened
from runner.config.explain import explained
from runner.config.placement import is_first_task
from runner.errors import InputError
from runner.launch.interruption import Interruption
from runner.launch.spawner import Spawner
from runner.sweep.jobs import Sweep
from runner.sweep.launcher import SweepLauncher
from runner.sweep.submitit import SubmittedJob, Submitter


def run(composer: Composer, overrides: Sequence[str]) -> int:
    with Interruption() as interruption, Spawner.kept() as spawner, explained(composer):
        sweep = Sweep.current = Sweep(composer, spawner, interruption)
        name = composer.config_name
        config = _composed(composer, overrides)
        callbacks = Callbacks(config)
        callbacks.on_multirun_start(config=config, config_name=name)
        with _folder(config, sweep):
            sweeper: Any = Plugins.instance().instantiate_sweeper(
                config=config,
                hydra_context=HydraContext(composer.loader, callbacks),
                task_function=SubmittedJob(composer.config_dirs, name),
            )
            if not isinstance(sweeper.launcher, SweepLauncher):
                sweeper.launcher = _submitter(config, sweeper.launcher, sweep)
            sweeper.sweep(arguments=list(config.hydra.overrides.task))
        callbacks.on_multirun_end(config=config, config_name=name)
    if interruption.number:
        return 128 + interruption.number
    return int(any(entry.ended is None or entry.ended.code for entry in sweep.entries))


def _composed(composer: Composer, overrides: Sequence[str]) -> DictConfig:
    try:
        return composer.hydra.compose_config(
            composer.config_name, [*opened(overrides), "hydra.mode=MULTIRUN"], RunMode.MULTIRUN
        )
    except MissingConfigException as error:
        if error.missing_cfg_file == "hydra/launcher/submitit_slurm":
            raise InputError(
                "hydra/launcher=submitit_slurm needs Hydra's submitit launcher, which is not installed.\n"
                "In Lockstep's folder, run: pip install '.[slurm]'"
            ) from error
        raise


def _submitter(config: DictConfig, launcher: Any, sweep: Sweep) -> Submitter:
    if (name := config.hydra.runtime.choices["hydra/launcher"]) != "submitit_slurm" and "partition" not in getattr(
        launcher, "params", ()
    ):
        raise InputError(f"hydra/launcher={name} cannot start our jobs. Leave it unset, or choose submitit_slurm.")
    if not shutil.which("sbatch"):
        raise InputError(
            f"hydra/launcher={name} needs Slurm's sbatch, which is not on the PATH.\n"
            "Submit from a login node, or leave hydra/launcher unset to run the sweep here."
        )
    return Submitter(launcher, sweep)


@contextmanager
def _folder(config: DictConfig, sweep: Sweep) -> Iterator[None]:
    """Hydra's sweeper writes multirun.yaml before any job is checked, and does so in every task of a cluster."""
    if not is_first_task(config):
        with tempfile.TemporaryDirectory() as scratch:
            config.hydra.sweep.dir = scratch
            yield
        return
    folder = Path(config.hydra.sweep.dir).absolute()
    record = folder / "multirun.yaml"
    earlier = record.read_bytes() if record.is_file() else None
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    except Exception:
        if not any(entry.ended for entry in sweep.entries):
            with suppress(OSError):
                record.unlink(missing_ok=True) if earlier is None else record.write_bytes(earlier)
                for path in new_folders:
                    path.rmdir()
        raise
