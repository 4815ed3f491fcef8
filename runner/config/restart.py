"""A job that its cluster has restarted takes up its own run again."""

from pathlib import Path

from runner.config.identity import key_of
from runner.config.job import Job
from runner.config.resume import carry_on
from runner.records.folder import SUMMARY, StoredRun


def resume_if_restarted(job: Job) -> None:
    placement = job.placement
    if not (placement and placement.job_id) or not (Path(job.folder) / SUMMARY).exists():
        return
    stored = StoredRun(job.folder, job.folder)
    if stored.summary.get("cluster_job") != placement.job_id:
        return
    if stored.summary["status"] == "finished" and not placement.restarted:
        return  # The same command, given twice in one allocation.
    if "scaling.factor" not in map(key_of, job.overrides):
        # An elastic job may come back with other nodes, and is still the same experiment.
        for group, key in (("scaling", "factor"), ("sharding", "orders")):
            if key in stored.config[group]:
                job.config[group][key] = stored.config[group][key]
    carry_on(job, stored)
