"""Refusing to extend a run whose learning rate schedule was planned for its earlier length."""

from runner.config.job import Job
from runner.contracts import Config
from runner.text import shown_path

# The names of the length argument in the built-in schedulers and in torch's.
HORIZONS = ("total_steps", "T_max")


def lengthening_error(job: Job, facts: Config) -> str | None:
    """Why the run cannot be extended, or None. `facts` describe the loaded experiment.

    A cosine schedule with a floor can be extended, since it stays at that floor.
    """
    before, now = (job.earlier or {}).get("total_steps"), facts["total_steps"]
    if before is None or now <= before:
        return None
    cause, again = facts.get("planned_for_length"), "the new length"
    node = {} if "scheduler" in facts.get("unused_settings", ()) else job.config["scheduler"]
    for key in HORIZONS:
        if isinstance(end := node.get(key), int) and end < now and not node.get("floor"):
            cause = f"its learning rate has come down to the end of its schedule by scheduler.{key}={end}"
            again = f"the new length and scheduler.{key}={now}"
    folder = shown_path(job.folder)
    return cause and (
        f"The run cannot go from {before:,} to {now:,} steps: {cause}.\nTrain it again with `rerun {folder}` and "
        f"{again}, or start a new experiment from its weights with init_from={folder}."
    )
