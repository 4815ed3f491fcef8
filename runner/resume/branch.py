"""resume_step: copying a stored run, as it was at one of its checkpoints, into a new run folder."""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from runner.config.job import Job
from runner.config.script import is_script
from runner.errors import InputError, unwritable
from runner.files import copy, keep_copy, ours
from runner.records.checkpoints import plain_state, shards_of
from runner.records.code import DIFF
from runner.records.folder import BEST, CHECKPOINTS, ENCODING, METRICS, SUMMARY, StoredRun, step_checkpoint
from runner.records.metrics import cut_back
from runner.records.remote.fetching import checkpoint_steps, fetch
from runner.records.remote.folder import open_folder
from runner.records.samples import SAMPLES, forget_samples_after
from runner.resume.changes import continue_run
from runner.text import first_few, shown_path

# Summary keys that describe the old run's later steps, or where it ran.
NOT_INHERITED = ("best", "earlier_ends", "replica_rows", "error", "restarts", "cluster_job", "has_next_fit")


def rewind(stored: StoredRun, step: int) -> None:
    """Replace the summary of `stored`, in memory only, by that of a new run that starts at `step`."""
    if is_script(stored.config) and stored.config["model"]["fit"] > 1:
        raise InputError(
            f"resume_step goes back only in a script's first fit, and {stored.shown} is a later one.\n"
            "Name the first fit's folder."
        )
    if step not in (steps := checkpoint_steps(stored.path)):
        kept = f"those of the steps {first_few(list(map(str, steps[::-1])), 20)}" if steps else "none"
        raise InputError(
            f"resume_step={step} names no checkpoint of {stored.shown}, which has {kept}.\n"
            "Name one that it has. A run keeps more with trainer.keep_checkpoints."
        )
    old = stored.summary
    stored.summary = {key: value for key, value in old.items() if key not in NOT_INHERITED} | {
        # A new id for loggers. It extends the old one, so the copied checkpoints are still accepted.
        "id": f"{old['id']}-{secrets.token_hex(2)}",
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "branched_from": {"id": old["id"], "step": step},
        "status": "interrupted",
        "steps": step,
        "fingerprint": None,
        "metrics": {},
    }
    if "membership" in old:
        stored.summary["membership"] = [change for change in old["membership"] if change["step"] <= step]


def make_branch(job: Job, warn: Callable[[str], None]) -> None:
    """Fill the job's folder from `job.source`, unless the same command has done so before. The job then resumes it."""
    if not (job.source and job.earlier):
        return
    source, origin, job.source = Path(job.source), job.earlier["branched_from"], None
    fetch(Path(job.folder))
    may_be_ours = not job.folder_is_default or (job.placement and job.placement.job_id)
    stored = StoredRun(job.folder, job.folder) if may_be_ours and Path(job.folder, SUMMARY).exists() else None
    if stored and stored.summary.get("branched_from") == origin:
        job.hydra_files = {}
        return continue_run(job, stored)
    checkpoint = step_checkpoint(source, origin["step"])
    fetch(source, [str(checkpoint.relative_to(source)), f"{CHECKPOINTS}/{BEST}", SAMPLES, DIFF])
    folder = open_folder(job, warn, resumes=False)
    try:
        for path in _checkpoint_files(checkpoint, origin["step"]):
            keep_copy(path, folder.new_file(str(path.relative_to(source))))
        for name in (name for name in (METRICS, SAMPLES, ENCODING, DIFF) if (source / name).exists()):
            copy(source / name, ours(folder.new_file(name)))  # Not a hard link, since these files are changed in place.
        job.earlier["seconds"] = cut_back(folder.path / METRICS, origin["step"], warn)
        if (folder.path / SAMPLES).exists():
            forget_samples_after(folder.path, origin["step"])
        for name, text in job.hydra_files.items():
            folder.write(name, text)
        folder.write_config(job.config)
        folder.write_summary(job.earlier)
        folder.commit()
    except BaseException as error:
        folder.undo()
        if isinstance(error, OSError):
            raise unwritable(folder.path, error) from error
        raise
    finally:
        folder.unlock()
    job.folder, job.folder_is_default, job.hydra_files = str(folder.path), False, {}


def _checkpoint_files(checkpoint: Path, step: int) -> list[Path]:
    """The checkpoint and its shards, and also the best weights unless they come from a later step."""
    if plain_state(checkpoint) is None:
        raise InputError(f"{shown_path(checkpoint)} is damaged. Give resume_step another step.")
    best = checkpoint.with_name(BEST)
    state = plain_state(best) if best.exists() else None
    files = [checkpoint, best] if state and state["best"]["step"] <= step else [checkpoint]
    folders = set(filter(None, map(shards_of, files)))
    return [*(path for name in folders for path in checkpoint.parent.glob(f"{name}/*")), *files]
