"""Whether the config and the checkpoints in a run folder are those that the run itself stored."""

from collections.abc import Iterator
from pathlib import Path

from runner.config.identity import Changes, change_lines, changed_settings
from runner.contracts import Config
from runner.files import SHARD_FOLDERS
from runner.records.folder import CHECKPOINTS, CONFIG, step_checkpoints
from runner.text import first_few, shown, shown_path


def edited(folder: str, changes: Changes) -> str:
    """The error message for an edited config. `changes` is empty if the run stored too little to name a key."""
    listed = "".join(f"  {line}\n" for line in change_lines(changes))
    return (
        f"The {CONFIG} of {folder} has been edited, and is no longer the run's experiment{':' if listed else '.'}\n"
        f"{listed}Restore it. To change a setting, start a new experiment with init_from={folder}."
    )


def of_another_run(path: str | Path, evidence: str) -> str:
    return (
        f"{path} is not this run's checkpoint: {evidence}.\n"
        "Move it out of the run folder. To start a new experiment from its weights, name it with init_from."
    )


def missing_checkpoints(summary: Config, folder: Path) -> str | None:
    """Refuse shards whose checkpoint files are missing. They would be deleted as the leftovers of a crash.

    A run that has recorded `replica_rows` is known to have saved a checkpoint.
    """
    if summary.get("replica_rows") and not step_checkpoints(folder) and any((folder / CHECKPOINTS).glob(SHARD_FOLDERS)):
        return (
            f"{shown_path(folder / CHECKPOINTS)} has folders of shards, and none of the step-….ckpt files that index "
            "them.\nCopy those files there too, then resume the run."
        )
    return None


def foreign_checkpoint(summary: Config, facts: Config) -> str | None:
    for path, found in facts["checkpoints"].items():
        if evidence := next(_evidence(found, summary, facts), None):
            return of_another_run(path, evidence)
    return None


def _evidence(found: Config, summary: Config, facts: Config) -> Iterator[str]:
    if run := found["run"]:
        changes = changed_settings(run["settings"], facts["config"], summary)
        settings = first_few([f"{key}={shown(theirs)}" for key, (theirs, _) in changes.items()])
        if not summary["id"].startswith(run["id"]):  # After resume_step, the id starts with the old run's.
            yield f"the run {run['id']} saved it{f' with {settings}' if changes else ''}, and this is {summary['id']}"
        elif changes:
            yield f"it was saved with {settings}"
    elif summary["checkpoints_name_run"]:
        yield "an earlier release saved it"
    if found.get("step", 0) > facts["total_steps"]:
        yield f"it is from step {found['step']:,}, and the run has {facts['total_steps']:,}"
