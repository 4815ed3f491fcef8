"""Which wandb run a job is, and what it is called there."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from runner.contracts import Config, RunInfo
from runner.errors import InputError
from runner.files import ours, to_json, write_text

from ..common import read_json

PROJECT = "lockstep"
MAX_PROJECT_LENGTH, MAX_TAG_LENGTH = 128, 64
STORED = "wandb/run.json"
# As wandb's settings name them. These say which run is meant, so a resume keeps them whatever its environment says.
ADDRESS = ("run_id", "project", "entity")
LABELS = ("run_name", "run_group", "run_tags", "run_job_type")
# The user's settings that stand for one new run, and so for neither a resumed one nor each job of a sweep.
OF_ONE_RUN = ("run_id", "resume", "resume_from", "fork_from", "sweep_id", "sweep_param_path")


def configured(
    project: str | None, entity: str | None, name: str | None, group: str | None, tags: Sequence[str]
) -> Config:
    """Validate the config's names. If wandb refused one, the whole run would go unlogged."""
    if project and (len(project) > MAX_PROJECT_LENGTH or re.search(r"[/\\#?%:]", project)):
        raise InputError(
            f"logger.project={project} is not a valid wandb name.\nUse at most {MAX_PROJECT_LENGTH} characters, and "
            "none of / \\ # ? % :. A team's name belongs in logger.entity."
        )
    short = tuple(tag[:MAX_TAG_LENGTH] for tag in tags if tag)
    return {"project": project, "entity": entity, "run_name": name, "run_group": group, "run_tags": short}


def names(run: RunInfo, configured: Config, users: Any) -> Config:
    """The config's names, or else those that the user gave wandb, or else ours. `users` are wandb's settings."""
    stored = {"run_id": run.id} | read_json(run.folder / STORED) if run.resumed else {}
    given = {key: getattr(users, key) for key in (*ADDRESS, *LABELS)}
    if run.sweep:
        given["run_id"] = None
    elif users.resume_from and not users.run_id:
        given["run_id"] = users.resume_from.run
    kept = {key: stored.get(key) for key in ADDRESS}
    usual = {"run_id": run.id, "project": PROJECT, "run_name": run.name, "run_group": run.sweep}
    # Later layers win. The job type is not stored, since a resume may have another strategy.
    layers = (usual, stored, {"run_job_type": run.strategy}, given, kept, configured)
    return {key: value for layer in layers for key, value in layer.items() if value}


def foreseen(run: RunInfo, configured: Config) -> Config:
    """What a run's `id`, `name` and `project` will be, as far as that is known without importing wandb."""
    variables = {"run_id": "WANDB_RUN_ID", "run_name": "WANDB_NAME", "project": "WANDB_PROJECT"}
    users = dict.fromkeys((*ADDRESS, *LABELS, "resume_from")) | {k: os.environ.get(v) for k, v in variables.items()}
    found = names(run, configured, SimpleNamespace(**users))
    return {key.removeprefix("run_"): found[key] for key in variables}


def store(run: RunInfo, settings: Any) -> None:
    """Store the started run's `settings`, in which the server has filled in the entity."""
    with suppress(OSError):  # A full disk is reported by the checkpoint that it fails.
        write_text(ours(run.folder / STORED), to_json({key: getattr(settings, key) for key in (*ADDRESS, *LABELS)}))
