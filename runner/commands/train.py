"""The default command, which trains. It also handles Hydra's own flags."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from hydra.types import RunMode
from omegaconf import DictConfig

from runner.commands import sweep
from runner.commands.completion import complete
from runner.config.composition.compose import Composer, opened
from runner.config.composition.explain import explained
from runner.config.identity import is_layout, key_of
from runner.config.job import Job
from runner.errors import InputError
from runner.internals.hydra import Callbacks, get_args_parser
from runner.launch.dry_run import ask_loader
from runner.launch.interruption import Interruption
from runner.launch.local.spawner import Spawner
from runner.launch.supervisor import supervise
from runner.records.run import Ended
from runner.records.terminal.console import Console
from runner.resume.stored import resumed_folder, resumed_job
from runner.sweep.jobs import job_return
from runner.text import program


def main(arguments: Sequence[str]) -> int:
    parser = get_args_parser()
    parser.prog, parser.usage = program(), "%(prog)s [command] [-m] [key=value ...] [-- SCRIPT ...]"
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if flag := next((item for item in unknown if re.match(r"--[\w./]+=", item)), None):
        raise InputError(
            f"{flag} is not an option. Write an override without dashes, as in {flag[2:]}.\n"
            "In the command of a wandb sweep, ${args_no_hyphens} does so."
        )
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.experimental_rerun:
        raise InputError("--experimental-rerun is not supported. Give the run's overrides again.")
    folders = [folder for folder in (options.config_path, options.config_dir) if folder]
    composer = Composer(folders, options.config_name, ask_loader)
    if _show_information(composer, parser, options):
        return 0
    if options.multirun or "hydra.mode=MULTIRUN" in options.overrides:
        return sweep.run(composer, options.overrides)
    try:
        composed, job = prepare(composer, options.overrides)
    except InputError as error:
        # A recipe may set hydra.mode. Checking needs another composition, so do it only if a sweep was refused.
        if "--multirun" in str(error) and _asks_for_a_sweep(composer, options.overrides):
            return sweep.run(composer, options.overrides)
        raise
    if composed.hydra.mode == RunMode.MULTIRUN:
        return sweep.run(composer, options.overrides)
    return train(composer, composed, job, Console()).code


def prepare(composer: Composer, overrides: Sequence[str]) -> tuple[DictConfig, Job]:
    """The job that these overrides start or resume."""
    if folder := resumed_folder(composer, overrides):
        return resumed_job(composer, folder, overrides)
    composed = composer.compose(overrides)
    job = composer.job(composed)
    if job.config["resume"]:  # A recipe has set it.
        layout = [item for item in overrides if is_layout(key_of(item), job.config)]
        consent = ["resume_changed_code=true"] if job.config["resume_changed_code"] else []
        if (step := job.config["resume_step"]) is not None:
            layout += [f"resume_step={step}", *(item for item in overrides if key_of(item) == "hydra.run.dir")]
        return resumed_job(composer, job.config["resume"], list(dict.fromkeys([*layout, *consent])))
    return composed, job


def train(composer: Composer, composed: DictConfig, job: Job, console: Console) -> Ended:
    """Run the job, with Hydra's callbacks around it."""
    callbacks = Callbacks(composed)
    callbacks.on_run_start(config=composed, config_name=composer.config_name)
    with Interruption() as interruption, Spawner.kept() as spawner:
        callbacks.on_job_start(config=composed, task_function=supervise)  # type: ignore[arg-type]
        ended = supervise(job, spawner, console, interruption)
    returned = job_return(composed, ended)
    callbacks.on_job_end(config=composed, job_return=returned)
    callbacks.on_run_end(config=composed, config_name=composer.config_name, job_return=returned)
    return ended


def _asks_for_a_sweep(composer: Composer, overrides: Sequence[str]) -> bool:
    return composer.hydra.get_mode(composer.config_name, opened(overrides)) == RunMode.MULTIRUN


def _show_information(composer: Composer, parser: ArgumentParser, options: Namespace) -> bool:
    """Handle flags such as --help and --cfg, which print instead of training. Returns whether one was given."""
    hydra, name = composer.hydra, composer.config_name
    overrides = opened(options.overrides)
    options = Namespace(**{**vars(options), "overrides": overrides})
    with explained(composer.loader):
        if options.help:
            hydra.app_help(config_name=name, args_parser=parser, args=options)
        elif options.hydra_help:
            hydra.hydra_help(config_name=name, args_parser=parser, args=options)
        elif options.cfg:
            hydra.show_cfg(name, overrides, options.cfg, options.package, options.resolve)
        elif options.info:
            hydra.show_info(options.info, config_name=name, overrides=overrides)
        elif options.shell_completion:
            complete(composer, overrides)
        elif options.resolve:
            raise InputError("--resolve goes with --cfg or --help. Try --cfg job --resolve.")
        else:
            return False
    return True
