"""Resuming a job's own run when its cluster has restarted it."""

import glob
from itertools import count
from pathlib import Path

from runner.config.job import Job
from runner.config.script import fit_folder
from runner.records.folder import SUMMARY, StoredRun, read_summary
from runner.records.remote.fetching import fetch
from runner.records.terminal.console import Console
from runner.resume.changes import continue_run, keep_scaling_factor
from runner.text import shown_path, url_of


def resume_if_restarted(job: Job, console: Console) -> None:
    """Continue the run that this job left. Without a cluster, this applies only to an unfinished run at a URL."""
    placement = job.placement
    job_id, restarted = (placement.job_id, placement.restarted) if placement else (None, False)
    if not (job_id or (url_of(job.folder) and not job.folder_is_default)):
        return
    if (folder := _latest_folder(job)) is None:
        if restarted and not (job.scratch or job.sweep):
            console.warn(
                f"Warning: The job was restarted, but {shown_path(Path(job.folder))} holds no run on this host, so "
                "training begins at step 0.\nIf the run began on another host, keep its folder at a URL or on a shared "
                "file system."
            )
        return
    stored = StoredRun(folder, shown_path(folder))
    if stored.summary.get("cluster_job") != job_id:
        return
    if last := _finished_end(folder):
        if not placement or restarted is False or _written(last) < placement.began:
            return  # An earlier job had this name, or the same command is given twice in one job.
    elif restarted is False and job.folder_is_default:
        console.say(f"{shown_path(folder)} is this job's unfinished run. For a new one, set a new LOCKSTEP_JOB_ID.")
    job.folder = str(folder)
    keep_scaling_factor(job, stored)  # An elastic job may come back with a different number of nodes.
    continue_run(job, stored)


def _finished_end(folder: Path) -> Path | None:
    """The folder of a finished run, or of a finished script's last fit."""
    for fit in count(1):
        summary = read_summary(last) if ((last := fit_folder(folder, fit)) / SUMMARY).exists() else {}
        if not summary.get("has_next_fit"):
            break
    return last if summary.get("status") == "finished" else None


def _latest_folder(job: Job) -> Path | None:
    """The job's most recently written run folder. A default name is numbered if a finished run already has it."""
    for number in count(1):
        fetch(folder := Path(job.folder if number == 1 else f"{job.folder}-{number}"), below=True)
        if not (job.folder_is_default and (folder / SUMMARY).exists()):
            break
    numbered = glob.glob(f"{glob.escape(job.folder)}-[0-9]*") if job.folder_is_default else []
    runs = [folder for folder in map(Path, [job.folder, *numbered]) if (folder / SUMMARY).exists()]
    return max(runs, key=_written, default=None)


def _written(folder: Path) -> float:
    return (folder / SUMMARY).stat().st_mtime
