"""A job that its cluster has restarted takes up its own run again."""

import glob
from pathlib import Path

from runner.config.identity import declared, key_of
from runner.config.job import Job
from runner.records.folder import SUMMARY, StoredRun
from runner.records.terminal.console import Console
from runner.resume.changes import carry_on
from runner.text import shown_path


def resume_if_restarted(job: Job, console: Console) -> None:
    placement = job.placement
    if not (placement and placement.job_id):
        return
    if (folder := _latest_folder(job)) is None:
        if placement.restarted and not (job.scratch or job.sweep):
            console.warn(
                f"Warning: The job was restarted, but {shown_path(Path(job.folder))} holds no run on this host, so "
                "training begins at step 0.\nIf the run began on another host, keep its folder on a shared file system."
            )
        return
    stored = StoredRun(folder, str(folder))
    if stored.summary.get("cluster_job") != placement.job_id:
        return
    if stored.summary["status"] == "finished":
        if placement.restarted is False or _written(folder) < placement.began:
            return  # An earlier job had this name, or the same command is given twice in one job.
    elif placement.restarted is False and job.folder_is_default:
        console.say(f"{shown_path(folder)} is this job's unfinished run. For a new one, set a new LOCKSTEP_JOB_ID.")
    job.folder = str(folder)
    if "scaling.factor" not in map(key_of, job.overrides):
        # An elastic job may come back with other nodes, and is still the same experiment.
        for group in ("scaling", "sharding"):
            # A user's own rule has no schema, and may follow the factor as the built-in ones do.
            for key in {"factor", *declared("scaled", group, stored.config)} & stored.config[group].keys():
                job.config[group][key] = stored.config[group][key]
    carry_on(job, stored)


def _latest_folder(job: Job) -> Path | None:
    """A default folder gets a number if a finished run has its name."""
    numbered = glob.glob(f"{glob.escape(job.folder)}-[0-9]*") if job.folder_is_default else []
    runs = [folder for folder in map(Path, [job.folder, *numbered]) if (folder / SUMMARY).exists()]
    return max(runs, key=_written, default=None)


def _written(folder: Path) -> float:
    return (folder / SUMMARY).stat().st_mtime
