"""Turning a job into the continuation of a stored run, and refusing changes that would alter its experiment."""

from runner.config.identity import LENGTH, Changes, change_lines, declared, experiment_changes, key_of
from runner.config.job import Job
from runner.config.script import left_to_the_script
from runner.config.secrets import with_spelling_of
from runner.config.validate import schema_of
from runner.contracts import Config
from runner.errors import InputError
from runner.migrations.jobs import keep_earlier_recipe
from runner.records.checks.facts import pinned
from runner.records.checks.provenance import edited
from runner.records.folder import StoredRun
from runner.resume.edits import edits, planned_steps
from runner.text import shown


def migrate(job: Job, stored: StoredRun) -> None:
    """Keep the stored run's revision of its pretrained model, and its way of reading the data."""
    job.config["model"] = pinned(job.config["model"], stored.summary)
    job.config["data"] = migrated_data(job.config["data"], stored, job.working_folder)


def migrated_data(data: Config, stored: StoredRun, folder: str) -> Config:
    """Apply the data schema's optional `migrated`, which gives the settings that reproduce a stored run's rows."""
    earlier = stored.config["data"]
    if data["_target_"] == earlier["_target_"] and (migrated := getattr(schema_of(data["_target_"]), "migrated", None)):
        return migrated(data, earlier, stored.summary, folder)
    return data


def continue_run(job: Job, stored: StoredRun) -> None:
    """Make `job` continue a stored run. Raises InputError if it is a different experiment or a shorter run."""
    earlier = stored.config
    config = job.config = with_spelling_of(earlier, job.config)
    keep_earlier_recipe(job, earlier)
    if (changes := edits(stored)) is not None:
        raise InputError(edited(stored.shown, changes))
    for group, key in (("scheduler", "total_steps"), ("scaling", "warmup_steps")):  # Unset, they follow the length.
        if key in config[group] and config[group][key] is None:
            config[group][key] = earlier[group].get(key)
    if config["batch"]["collate"] == "auto":
        config["batch"]["collate"] = earlier["batch"]["collate"]
    for group, _, name in (key.rpartition(".") for key in left_to_the_script(config)):
        ours, theirs = (one[group] if group else one for one in (config, earlier))
        ours.update({name: theirs[name]} if name in theirs else {})
    if job.tasks and isinstance(node := job.tasks.get(stored.summary["choices"].get("task")), dict):
        config["task"], job.choices["task"], job.tasks = node, stored.summary["choices"]["task"], {}
    if "task_candidates" not in stored.summary:  # Its data was built, which decided the unset keys.
        config["batch"] |= {
            name: earlier["batch"][name] for name in stored.summary.get("unset", job.unset) if name in job.unset
        }
        job.unset = []
    changes = experiment_changes(earlier, config)
    # It may have been killed after writing its final config, but before its summary.
    if "task_candidates" in stored.summary:
        unsettled = (*(f"batch.{name}" for name in job.unset), *(["task."] if job.tasks else []))
        changes = {key: pair for key, pair in changes.items() if not key.startswith(unsettled)}
    if refused := {key: pair for key, pair in changes.items() if key not in LENGTH}:
        lines = [f"  {line}" for line in change_lines(refused, "would be")]
        raise InputError(
            "\n".join([f"{stored.shown} holds a different experiment, so it cannot be continued:", *lines])
            + f"\nRestore those settings, or start a new experiment from its weights with init_from={stored.shown}."
        )
    if changes:
        _refuse_shortening(changes, earlier, config, stored.summary)
    migrate(job, stored)
    job.earlier, job.chosen = stored.summary, {}  # The stored run has already accepted these settings.
    _note_changed_variables(job, stored)


def keep_scaling_factor(job: Job, stored: StoredRun) -> None:
    """Keep the stored run's scaling on a different number of replicas, unless the user has typed a factor."""
    if "scaling.factor" not in map(key_of, job.overrides):
        for group in ("scaling", "sharding"):
            # A user's own rule has no schema, and may follow the factor as the built-in ones do.
            keys = {"factor", *declared("scaled", group, stored.config)} & job.config[group].keys()
            job.config[group] |= {key: value for key, value in stored.config[group].items() if key in keys}


def _note_changed_variables(job: Job, stored: StoredRun) -> None:
    """Mark the run as not exact if a variable has a new value, since that value may affect the result."""
    now, summary = job.recorded.get("variables", {}), stored.summary
    if names := [
        name for name, checksum in summary.get("variables", {}).items() if now.get(name, checksum) != checksum
    ]:
        reason = f"the variable {names[0]} has a different value than when the run began"
        if job.sweep:
            raise InputError(f"{stored.shown} may hold a different experiment: {reason}.")
        if not is_complete(job):
            reasons = list(dict.fromkeys([*summary["inexact_because"], reason]))
            job.earlier = summary | {"exact": False, "inexact_because": reasons}


def _refuse_shortening(changes: Changes, earlier: Config, config: Config, summary: Config) -> None:
    """Refuse a shorter run, and a raised limit that has no effect because the other limit ends the run first."""
    old, new = planned_steps(earlier, summary), planned_steps(config, summary)
    if old is None or new is None or new > old:
        return
    limits = {key: config["trainer"][key.removeprefix("trainer.")] for key in LENGTH}
    key, value = next(((key, limits[key]) for key in changes if limits[key] is not None), next(iter(limits.items())))
    has_both = None not in limits.values()
    if new < old or has_both:
        both = " and ".join(f"{name}={limit}" for name, limit in limits.items())
        hint = f" It ends at the first of {both}: raise both, or set one to null." if has_both else ""
        raise InputError(
            f"{key}={shown(value)} gives {new} steps, and the run has {old}.{hint}\nA run can only be made longer."
        )


def is_complete(job: Job) -> bool:
    """Whether the run that `job` continues has nothing left to do."""
    earlier = job.earlier or {}
    return earlier.get("status") == "finished" and planned_steps(job.config, earlier) == earlier["total_steps"]
