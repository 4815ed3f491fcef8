"""Reading a run that an earlier release stored, so that it keeps its length, its slicing and its identity.

A summary does not name its release in a way that survives a resume, so each function looks for the keys it lacks.
"""

from typing import Any

from runner.contracts import Config
from runner.migrations.settings import with_missing_settings


def upgraded_config(config: Config, summary: Config) -> Config:
    """A stored config as the present release would have written it. `StoredRun` applies this when it opens a run."""
    if steps_overrule_epochs(summary, config["trainer"]):
        config["trainer"]["max_epochs"] = None
    add_slicing(summary, config)
    return with_missing_settings(config)


def steps_overrule_epochs(summary: Config, trainer: Any) -> bool:
    """Before release 0.3, a run that had trainer.max_steps ignored trainer.max_epochs."""
    return "ends_at_first_limit" not in summary and isinstance(trainer, dict) and trainer.get("max_steps") is not None


def add_slicing(summary: Config, config: Any) -> None:
    """Before release 0.3 there was no batch.slicing: each slice ran the whole step, or the run used virtual ranks."""
    if "trainer" in config and "batch" in config and "slicing" not in config["batch"]:
        config["trainer"].pop("virtual_ranks", None)
        config["batch"]["slicing"] = "networks" if summary.get("virtual_ranks") else "step"


def upgraded_monitor(summary: Config, config: Config) -> Config:
    """Before release 0.3, ReduceLROnPlateau was given val/loss at each epoch, whatever the run monitored."""
    reads_loss = "ends_at_first_limit" not in summary and "Plateau" in config["scheduler"]["_target_"]
    return dict(summary["monitor"]) | ({"plateau_reads_loss": True} if reads_loss else {})


def upgraded_settings(settings: Config, summary: Config) -> Config:
    """The `settings` of a summary or a checkpoint. Those of a run with virtual ranks lack batch.slicing."""
    return {"batch.slicing": "networks", **settings} if summary.get("virtual_ranks") else settings


def keep_earlier_hash(settings: Config, summary: Config) -> None:
    """Put a run's resolved settings back into the form from which its `experiment_hash` was computed."""
    if summary.get("virtual_ranks"):
        settings.pop("batch.slicing", None)
        settings["trainer.virtual_ranks"] = True


def resume_virtual_ranks(summary: Config, facts: Config) -> str | None:
    """Keep the plan of a run that began with virtual ranks. Returns why the run is no longer exact, if it is not."""
    if not summary.get("virtual_ranks"):
        return None
    facts["plan"] = summary["plan"]  # It is part of the run's hash.
    if not facts["first_step"] or "slicing" in summary:
        return None
    return (
        f"the run began with virtual ranks, and its bits change at step {facts['first_step']}, from which it "
        "continues with batch.slicing=networks"
    )


def has_corrected_test_split(summary: Config, facts: Config) -> bool:
    """Release 0.1 let `setup("test")` split the data again, so its stored test rows overlap its training rows."""
    stored = summary.get("data", {}).get("test")
    is_first_release = stored is not None and "settings" not in summary
    return is_first_release and bool(facts.get("was_split_again")) and stored != facts["data"]["test"]
