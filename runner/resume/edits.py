"""Detecting edits to a stored run's config.yaml."""

from typing import cast

from runner.config.identity import LENGTH, Changes, changed_settings, experiment_hash
from runner.contracts import Config
from runner.errors import InputError
from runner.records.folder import CONFIG, StoredRun


def edits(stored: StoredRun) -> Changes | None:
    """None if the config is unedited. Otherwise the changes, which are empty if the run stored only a hash."""
    config, summary = stored.config, stored.summary
    try:
        # Making a run longer does not change its experiment.
        if (steps := planned_steps(config, summary)) is not None and steps < summary.get("total_steps", 0):
            key = LENGTH[config["trainer"]["max_steps"] != steps]
            return {f"the number of steps, by {key},": (summary["total_steps"], steps)}
        if "settings" in summary:
            return changed_settings(summary["settings"], config, summary) or None
        # Release 0.1 stored only a hash, which names no key.
        stored_hash = summary.get("experiment_hash")
        is_edited = stored_hash and stored_hash != experiment_hash(config, summary, as_first_release=True)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The {CONFIG} of {stored.shown} is incomplete: {error!r}. Restore it.") from error
    return {} if is_edited else None


def planned_steps(config: Config, summary: Config) -> int | None:
    """How many steps `config` asks for, given a stored run's epoch length. None if that is not known yet."""
    epochs, steps = config["trainer"]["max_epochs"], config["trainer"]["max_steps"]
    if epochs is None or "steps_per_epoch" not in summary or steps == summary["total_steps"]:
        return cast(int | None, steps)
    # The summary has "epochs" if they differ in their number of steps.
    whole = (epochs - summary.get("epochs", 0)) * summary["steps_per_epoch"]
    whole += summary["total_steps"] if "epochs" in summary else 0
    return cast(int, whole if steps is None else min(steps, whole))
