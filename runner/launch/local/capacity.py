"""Refusing more processes than this host can hold, which would otherwise take it down as they start."""

import resource
from collections.abc import Sequence

import psutil

from runner.contracts import Member
from runner.errors import InputError

MAX_PROCESSES = 1000  # The zygote watches them with select().
# The least that each needs of its own, with the smallest model.
PROCESS_BYTES, LOADER_WORKER_BYTES = 15 * 10**6, 10 * 10**6
FILES_PER_PROCESS = 5


def check_capacity(members: Sequence[Member], loader_workers: int) -> None:
    count, memory = len(members), psutil.virtual_memory().total
    loaders = loader_workers * sum(member.role == "replica" for member in members)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    remedy = "Lower trainer.nodes or trainer.devices, or spread the run over more hosts."
    if count > MAX_PROCESSES:
        raise InputError(f"This host would run {count:,} processes, and a host can run {MAX_PROCESSES:,}.\n{remedy}")
    if (needed := count * PROCESS_BYTES + loaders * LOADER_WORKER_BYTES) > memory:
        raise InputError(
            f"This host would run {count + loaders:,} processes, which need at least {needed / 1e9:.1f} GB, and it has "
            f"{memory / 1e9:.1f} GB.\n{'Lower trainer.loader_workers. ' if loaders else ''}{remedy}"
        )
    if 0 < files < count * FILES_PER_PROCESS:
        raise InputError(
            f"This host would run {count:,} processes, which need more than the {files:,} open files allowed.\n"
            f"Raise that with ulimit -n. {remedy}"
        )
