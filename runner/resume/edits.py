"""Whether a stored run's config.yaml is still the one that the run wrote."""

from contextlib import suppress
from typing import Any, cast

import yaml

from runner.config.comparable import experiment_hash
from runner.config.composition.compose import completed
from runner.config.identity import LENGTH, changed_settings, differences, flattened, is_layout
from runner.contracts import Config
from runner.errors import InputError
from runner.records.folder import CONFIG, StoredRun

Changes = dict[str, tuple[Any, Any]]

COMPOSED = f".hydra/{CONFIG}"
# A run fills these in where they are null.
FILLED_IN = ("batch.slices", "batch.eval_rows", "trainer.threads", "scheduler.total_steps")
# Neither the hash nor the summary would show a change of these.
UNHASHED = {"trainer.compile", "init_from"}


def edits(stored: StoredRun) -> Changes | None:
    """None if there are none. Otherwise the old and the new value of each key that can be named."""
    config, summary = completed(stored.config), stored.summary
    try:
        # A longer run is no other experiment.
        if (steps := planned_steps(config, summary)) is not None and steps < summary.get("total_steps", 0):
            key = LENGTH[config["trainer"]["max_steps"] != steps]
            return {f"the number of steps, by {key},": (summary["total_steps"], steps)}
        if "settings" in summary:
            return changed_settings(summary["settings"], config, summary) or None
        if "experiment_hash" not in summary:
            return None
        changes = _since_it_was_composed(stored, config)
        now = experiment_hash(config, summary, as_released=True)
        is_edited = now != summary["experiment_hash"] or changes.keys() & UNHASHED
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The {CONFIG} of {stored.shown} is incomplete: {error!r}. Put it back as it was.") from error
    return changes if is_edited else None


def planned_steps(config: Config, summary: Config) -> int | None:
    epochs, steps = config["trainer"]["max_epochs"], config["trainer"]["max_steps"]
    if epochs is None or "steps_per_epoch" not in summary or steps == summary["total_steps"]:
        return cast(int | None, steps)
    # The summary has "epochs" if they differ in their number of steps.
    whole = (epochs - summary.get("epochs", 0)) * summary["steps_per_epoch"]
    whole += summary["total_steps"] if "epochs" in summary else 0
    return cast(int, whole if steps is None else min(steps, whole))


def _since_it_was_composed(stored: StoredRun, config: Config) -> Changes:
    """Release 0.1 stored no settings. Hydra's copy of the config can name a key, unless that was resolved later."""
    first = config
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        first = completed(dict(yaml.safe_load((stored.path / COMPOSED).read_bytes())))
    if first["task"]["_target_"] != config["task"]["_target_"]:  # The data chose it.
        first = {**first, "task": config["task"]}
    if not isinstance(first["callbacks"], dict) or "_listed_" in first["callbacks"]:  # They were given names later.
        first = {**first, "callbacks": config["callbacks"]}
    return {
        key: (old, new)
        for key, (old, new) in differences(flattened(first), flattened(config)).items()
        if not (is_layout(key, config) or key in LENGTH or _was_resolved(key, old, new))
    }


def _was_resolved(key: str, old: Any, new: Any) -> bool:
    is_respelt = str(old).removesuffix("-true") == str(new)  # A number as text, or Lightning's name of a precision.
    return is_respelt or "${" in str(old) or (old is None and key in FILLED_IN)
