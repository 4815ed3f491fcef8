"""What goes into summary.json before a run's first step, and what a resumed run must find unchanged."""

import uuid
from collections.abc import Sequence
from datetime import UTC, datetime

from runner.config.batching import Batching
from runner.config.identity import declared, key_of
from runner.config.job import Job
from runner.contracts import Config
from runner.migrations.runs import has_corrected_test_split
from runner.records.checks.facts import base_difference, data_difference
from runner.records.folder import FORMAT

# A resume drops these keys, since it may have a different layout.
PER_START_KEYS = ("error", "worker_shares", "graphs")
RECORDED_FACTS = (
    "total_steps",
    "steps_per_epoch",
    "plan",
    "monitor",
    "parameters",
    "data",
    "data_notes",
    "versions",
    "hardware",
    "lr",
    "model_arguments",
)
RECORDED_IF_ANY = ("init_fingerprint", "base_model", "class_names", "epochs")


def first_summary(job: Job, batching: Batching) -> Config:
    """The summary before any process has loaded the experiment. A resumed run keeps most of its stored one."""
    summary: Config = {
        "format": FORMAT,
        "status": "running",
        "id": uuid.uuid4().hex[:12],
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "steps": 0,
        "samples": 0,
        "seconds": 0.0,
        "exact": True,
        "inexact_because": [],
        "overrides": job.overrides,
        "unset": job.unset,
        "code": None,
        "checkpoints_name_run": job.earlier is None,
        **(job.recorded if job.earlier is None else {}),
    }
    if job.earlier is not None:
        summary |= {key: value for key, value in job.earlier.items() if key not in PER_START_KEYS}
        summary |= {"format": FORMAT, "status": "running"}  # Its next checkpoint has the present format.
        summary |= {"resumes": [*job.earlier.get("resumes", []), job.overrides]}
    return summary | {
        "ends_at_first_limit": True,
        "replicas": batching.replicas,
        "global_batch": batching.recipe.size,
        "slices": batching.recipe.slices,
        "lr": batching.recipe.lr,
        "fingerprint": None,
        "metrics": {},
        "choices": job.choices,
        "working_folder": job.working_folder,
        "cluster_job": job.placement.job_id if job.placement else None,
        "task_candidates": job.tasks,
    }


def replicas_at_end(summary: Config) -> int:
    """How many replicas trained last. `membership` survives resumes, and only elastic starts add to it."""
    changes = summary.get("membership")
    return int(changes[-1]["replicas"] if changes else summary["replicas"])


def overrides_in_force(summary: Config, later: Sequence[str] = ()) -> list[str]:
    """The overrides of the first command, each resume and `later`, except replaced and single-use ones."""
    found: list[str] = []
    for command in (summary["overrides"], *summary.get("resumes", ()), later):
        keys = set(map(key_of, command))
        found = [item for item in found if not keys & {key_of(item), key_of(item).partition(".")[0]}] + list(command)
    return [
        item
        for item in found
        if not key_of(item).startswith(("hydra.", "hydra/", "resume_changed_code", "resume_step"))
    ]


def recorded_facts(facts: Config) -> Config:
    """The leader's facts that the summary stores. They include `lr` only if a LightningModule has set its own."""
    recorded = {key: facts[key] for key in RECORDED_FACTS if key in facts}
    return recorded | {key: facts[key] for key in RECORDED_IF_ANY if facts[key]}


def changed_inputs(summary: Config, facts: Config, config: Config) -> str | None:
    """An error message if the initial weights, the base model or the data have changed since the run began."""
    first, now = summary.get("init_fingerprint"), facts["init_fingerprint"]
    if first and now and first != now:
        source = f"of init_from={config['init_from']}" if config["init_from"] else "that the script starts from"
        return (
            f"The weights {source} have changed since this run began: "
            f"their fingerprint was {first}, and is {now}.\nRestore them, or start a new run."
        )
    if difference := base_difference(summary, facts):
        revision = summary["base_model"]["revision"]
        remedy = f"Set model.revision={revision}" if revision else "Restore it"
        return f"The base model has changed since this run began: {difference}.\n{remedy}, or start a new run."
    data = summary.get("data")
    if data and has_corrected_test_split(summary, facts):
        data = {**data, "test": facts["data"]["test"]}
    if data and (difference := data_difference(data, facts["data"])):
        paths = declared("paths", "data", config)
        places = ", ".join(f"data.{name}" for name in config["data"] if name in paths) or "data"
        return (
            f"The data has changed since this run began: {difference}.\n"
            f"Check {places}, or start a new experiment from the run's weights with init_from."
        )
    return None
