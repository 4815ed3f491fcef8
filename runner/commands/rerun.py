"""Train a stored run's experiment again, on any layout, and say whether it gives the same weights."""

from collections.abc import Sequence

from runner.cli import experiment_parser
from runner.commands.train import train
from runner.compare.reproduction import verdict
from runner.config.composition.chosen import is_read
from runner.config.composition.compose import Composer
from runner.config.identity import Changes, experiment_changes, is_layout, key_of
from runner.config.job import Job
from runner.config.secrets import stored_override
from runner.errors import InputError
from runner.launch.dry_run import ask_loader
from runner.records.checks.provenance import edited
from runner.records.folder import StoredRun
from runner.records.remote.fetching import stored_run
from runner.records.summary import overrides_in_force
from runner.records.terminal.console import Console
from runner.records.tracker import for_a_rerun
from runner.resume import interpolations
from runner.resume.edits import edits
from runner.resume.follower import follower
from runner.resume.stored import stored_job


def main(arguments: Sequence[str]) -> int:
    options = experiment_parser("rerun", __doc__, folder="the run's folder").parse_intermixed_args(arguments)
    if {"resume", "resume_step"} & set(map(key_of, options.overrides)):
        raise InputError("rerun starts from the first step. To continue a run, give resume=FOLDER without rerun.")
    composer, console = Composer(options.config_dir, options.config_name, ask_loader), Console()
    if following := follower(composer, options.overrides):
        return train(composer, *following, console).code
    stored = stored_run(options.folder, options.folder)
    if (edited_keys := edits(stored)) is not None:
        raise InputError(edited(stored.shown, edited_keys))
    composed, job = stored_job(composer, stored, options.overrides)
    changes = _changes(stored, job, options.overrides)
    scheduler, has_horizon = job.config["scheduler"], "scheduler.total_steps" in map(key_of, job.overrides)
    if changes and not has_horizon and scheduler.get("total_steps", 0) == stored.summary.get("total_steps"):
        scheduler["total_steps"] = None  # It followed the run's length, and so follows the new one.
    job.config["logger"] = for_a_rerun(job.config["logger"], stored.path)
    # So that the new run is listed and named by its experiment, and not by its layout alone.
    job.overrides = list(map(stored_override, overrides_in_force(stored.summary, job.overrides)))
    if code := train(composer, composed, job, console).code:
        return code
    found = verdict(stored.path, console.run_folder or job.folder, changes)
    console.say(f"\n{found.text}")
    return int(found.is_fault)


def _changes(stored: StoredRun, job: Job, overrides: Sequence[str]) -> Changes:
    """How the overrides change the experiment. Differences that come from migrating the config are left out."""
    keys = [key for key in map(key_of, overrides) if not is_layout(key, job.config)]
    changes = experiment_changes(stored.config, job.config)
    groups, readers = {key.partition(".")[0] for key in keys}, interpolations.in_force(stored, overrides)
    return {key: pair for key, pair in changes.items() if key.partition(".")[0] in groups or is_read(key, readers)}
