"""Composing a job from a stored run's config and new overrides."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from runner.config.build import escaped
from runner.config.composition.chosen import keep_stored_monitor
from runner.config.composition.compose import Composer
from runner.config.composition.explain import explained
from runner.config.identity import LENGTH, declared, is_layout, key_of
from runner.config.job import Job
from runner.config.script import decided_settings, is_script, note_overridden
from runner.config.secrets import stored_override
from runner.config.validate import GROUPS
from runner.contracts import Config
from runner.errors import InputError
from runner.migrations.settings import earlier_defaults
from runner.records.folder import StoredRun
from runner.records.remote.fetching import stored_run
from runner.records.tracker import for_a_rerun
from runner.resume import interpolations
from runner.resume.branch import rewind
from runner.resume.changes import continue_run, migrate
from runner.resume.follower import follower
from runner.runtime import instructions

STORED = "stored"


def resumed_folder(composer: Composer, overrides: Sequence[str]) -> str | None:
    """The folder that resume= names, as it was typed, even if it looks like a number."""
    with explained(composer.loader):
        typed = OverridesParser.create().parse_overrides([item for item in overrides if key_of(item) == "resume"])
    if not typed:
        return None
    if typed[-1].is_sweep_override():
        raise InputError(
            "resume takes one run folder. To continue a sweep, run it again with the same hydra.sweep.dir."
        )
    return None if typed[-1].value() is None else str(typed[-1].input_line).partition("=")[2].strip("'\"")


def resumed_job(composer: Composer, folder: str, overrides: Sequence[str]) -> tuple[DictConfig, Job]:
    overrides = [stored_override(item) for item in overrides if key_of(item) != "resume"]
    if following := follower(composer, overrides):
        return following
    stored = stored_run(folder, f"resume={folder}")
    # A user may repeat the first command with resume= added.
    first = list(map(stored_override, stored.summary["overrides"]))
    may_change = [item for item in first if is_layout(key_of(item), stored.config) or key_of(item) in LENGTH]
    if stored.config["trainer"]["max_epochs"] is None:  # Its length is in steps by now.
        may_change = [item for item in may_change if key_of(item) != "trainer.max_epochs"]
    overrides = [item for item in overrides if item not in first or item in may_change]
    # A key that the first command added is in the stored config by now.
    overrides = [f"++{item.lstrip('+')}" if item in first and item.startswith("+") else item for item in overrides]
    composed, job = stored_job(composer, stored, overrides)
    if (step := job.config["resume_step"]) is None:
        job.folder, job.folder_is_default, job.hydra_files = str(stored.path), False, {}
    else:
        rewind(stored, step)
        job.source = str(stored.path)
        job.config |= {"resume_step": None, "logger": for_a_rerun(job.config["logger"], stored.path)}
    continue_run(job, stored)
    return composed, job


def stored_job(composer: Composer, stored: StoredRun, overrides: Sequence[str]) -> tuple[DictConfig, Job]:
    """The stored config with these overrides. It needs none of the config files that the run was composed from."""
    known = interpolations.in_force(stored, overrides)
    with _registered_with_hydra(composer, stored, overrides, known):
        composed = composer.compose(overrides, config_name=STORED)
    job = composer.job(composed, adaptable=True)
    job.recorded["interpolations"] |= known
    if is_script(job.config):
        note_overridden(job.config, decided_settings(stored.config), decided_settings(job.config), ())
    job.instructions = instructions.of_run(stored.summary)
    chosen = {group: name for group, name in job.choices.items() if name and name != STORED}
    job.choices = job.choices | stored.summary["choices"] | chosen
    keep_stored_monitor(job, stored.summary, overrides)
    job.tasks = job.tasks or stored.summary.get("task_candidates", {})
    if "task_candidates" in stored.summary:  # The run ended before its data was built.
        job.unset = [name for name in stored.summary.get("unset", ()) if f"batch.{name}" not in map(key_of, overrides)]
    # The user's modules and relative paths are found from the folder where the run began.
    if not job.placement and os.path.isdir(first := stored.summary["working_folder"]) and first != job.working_folder:
        for name in declared("paths", "data", job.config):
            place = job.config["data"].get(name)
            if f"data.{name}" in map(key_of, overrides) and isinstance(place, str) and "://" not in place:
                job.config["data"][name] = os.path.abspath(os.path.expanduser(place))
        job.working_folder = first
    migrate(job, stored)
    return composed, job


@contextmanager
def _registered_with_hydra(
    composer: Composer, stored: StoredRun, overrides: Sequence[str], known: Config
) -> Iterator[None]:
    """Put the stored config in Hydra's ConfigStore, with each group's node as a choice, so that overrides work."""

    def defaults_of(name: str) -> Any:
        found = composer.loader.repository.load_config(name)
        return OmegaConf.to_container(found.config) if found else {}

    store, config = ConfigStore.instance(), escaped(stored.config)
    interpolations.restore(config, known, overrides)
    numbers = [key_of(item) for item in overrides if not item.endswith("=null")]
    limits = {key.removeprefix("trainer."): key in numbers for key in LENGTH}
    if any(is_typed and config["trainer"].get(name) is None for name, is_typed in limits.items()):
        # A length in steps replaces one in epochs, and the other way round.
        config["trainer"] |= dict.fromkeys(limits)
    for group in GROUPS:
        node, built_in = config.pop(group), defaults_of(f"{group}/{stored.summary['choices'].get(group)}")
        is_ours = built_in.get("_target_") == node.get("_target_") and str(node.get("_target_")).startswith("runner.")
        store.store(STORED, {**earlier_defaults(f"{group}.", built_in), **node} if is_ours else node, group=group)
    entries = [
        "_self_",
        *({group: STORED} for group in GROUPS),
        *({group: None} for group in ("callbacks", "experiment", "debug")),
    ]
    # An earlier resume's consent to changed code does not cover the next change.
    store.store(STORED, {"defaults": entries, **config, "resume_changed_code": False})
    try:
        yield
    finally:
        for place in (store.repo, *(store.repo[group] for group in GROUPS)):
            del place[f"{STORED}.yaml"]
