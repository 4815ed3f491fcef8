"""Whether the config and the checkpoints in a run folder are those that the run itself stored."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.config.batching import Batching
from runner.config.identity import changed_settings
from runner.config.job import Job
from runner.contracts import Config
from runner.records.folder import CONFIG, METRICS
from runner.records.metrics import lines
from runner.text import first_few, shown, shown_path


def edited(folder: str, changes: dict[str, tuple[Any, Any]]) -> str:
    """`changes` is empty where the run stored too little to name a key."""
    listed = "".join(f"  {key} was {shown(old)}, and is {shown(new)}\n" for key, (old, new) in changes.items())
    return (
        f"The {CONFIG} of {folder} has been edited, and is no longer the run's experiment{':' if listed else '.'}\n"
        f"{listed}Put it back as it was. To change a setting, start a new experiment with init_from={folder}."
    )


def unrecorded_edits(job: Job, batching: Batching, facts: Config) -> str | None:
    """For a run that did not store its settings: those that its hash takes from the summary, or leaves out."""
    earlier, config = job.earlier or {}, job.config
    if "settings" in earlier or "total_steps" not in earlier:
        return None
    was_fast = any("parity=fast" in reason for reason in earlier["inexact_because"])
    pairs = {"parity": ("fast" if was_fast else "exact", config["parity"])}
    scaled = "" if batching.recipe == batching.base or config["batch"]["slices"] is None else ", after scaling,"
    pairs[f"batch.size{scaled}"] = earlier["global_batch"], batching.recipe.size
    if config["batch"]["slices"]:
        pairs[f"batch.slices{scaled}"] = earlier["slices"], batching.recipe.slices
    if "lr" not in facts:  # Else the summary has a LightningModule's own.
        pairs[f"optimizer.lr{scaled}"] = earlier["lr"], batching.recipe.lr
    if "plan" in earlier:
        pairs["sharding"] = earlier["plan"], facts["plan"]
    if config["parity"] == "exact" and facts["hardware"]["threads"] == config["trainer"]["threads"]:
        pairs["trainer.threads"] = earlier["hardware"]["threads"], config["trainer"]["threads"]
    changes = {key: (old, new) for key, (old, new) in pairs.items() if old != new}
    return edited(shown_path(job.folder), changes) if changes else None


def of_another_run(path: str | Path, evidence: str) -> str:
    return (
        f"{path} is not this run's checkpoint: {evidence}.\n"
        "Move it out of the run folder. To start a new experiment from its weights, name it with init_from."
    )


def foreign_checkpoint(summary: Config, facts: Config, folder: Path) -> str | None:
    for path, found in facts["checkpoints"].items():
        if evidence := next(_evidence(found, summary, facts, folder), None):
            return of_another_run(path, evidence)
    return None


def _evidence(found: Config, summary: Config, facts: Config, folder: Path) -> Iterator[str]:
    if run := found["run"]:
        changes = changed_settings(run["settings"], facts["config"], summary)
        settings = first_few([f"{key}={shown(theirs)}" for key, (theirs, _) in changes.items()])
        if run["id"] != summary["id"]:
            yield f"the run {run['id']} saved it{f' with {settings}' if changes else ''}, and this is {summary['id']}"
        elif changes:
            yield f"it was saved with {settings}"
    elif summary["checkpoints_name_run"]:
        yield "an earlier release saved it"
    elif "step" in found:
        yield from _other_optimizer(found["optimizer"], summary["lr"], facts)
        yield from _other_history(found, folder / METRICS)
    if found.get("step", 0) > facts["total_steps"]:
        yield f"it is from step {found['step']:,}, and the run has {facts['total_steps']:,}"


# A checkpoint of release 0.1 names no run, and is known only by what it shares with the other records.


def _other_optimizer(saved: Config, rate: float, facts: Config) -> Iterator[str]:
    config = facts["config"]
    is_torchs = config["optimizer"]["_target_"].startswith("torch.optim.") and "lr" not in facts
    # Other code may have changed these since the optimizer was built.
    if is_torchs and config["scheduler"]["_target_"].startswith("runner.") and not facts["has_hooks"]:
        for name, ours in {**config["optimizer"], "lr": rate}.items():
            if ours is not None and saved.get(name, ours) != ours:
                yield f"it was saved with optimizer.{name}={shown(saved[name])}, and this run has {shown(ours)}"


def _other_history(found: Config, metrics: Path) -> Iterator[str]:
    """A checkpoint has the training loss of its own step, and the latest validation loss."""
    logged: Config = {}
    for line in lines(metrics):
        if line.record is None:
            logged = {}  # It may have held a later validation.
        elif line.record["step"] <= found["step"]:
            names = ("val/loss", "train/loss", "samples") if line.record["step"] == found["step"] else ("val/loss",)
            logged |= {name: line.record[name] for name in names if name in line.record}
    for name, saved in {"samples": found["samples"], **found["losses"]}.items():
        # Lightning may have rounded a value to float32.
        if logged.get(name) is not None and not math.isclose(saved, logged[name], rel_tol=1e-6):
            yield f"its {name} at step {found['step']:,} is {saved:g}, and {METRICS} has {logged[name]:g}"
