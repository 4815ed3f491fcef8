"""submitit's private names: how it learns that a Slurm job is over. Import this only where submitit is installed."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from typing import Any

from submitit.core.utils import FailedJobError, UncompletedJobError
from submitit.slurm import slurm

from runner.internals.hydra import returned_value

POLL_SECONDS = 30
SQUEUE = ("squeue", "--me", "--all", "--array", "--noheader", "--states=all", "--format=%i %T")
ENDS = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")
# Slurm keeps no record of an array's job that is cancelled while it waits.
GONE = "CANCELLED, or no longer in the queue"


class QueueWatcher(slurm.SlurmInfoWatcher):
    """Watches squeue. submitit asks sacct, and so waits forever for a cancelled job if accounting is off."""

    _asking = threading.Lock()

    def update(self) -> None:
        with self._asking, suppress(OSError, subprocess.SubprocessError):  # A busy controller is asked again.
            self._last_status_check = time.time()
            submitted = list(self._registered)  # Before asking: another thread may submit meanwhile.
            unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
            listed = subprocess.run(
                SQUEUE, env=unfiltered, capture_output=True, text=True, check=True, timeout=POLL_SECONDS
            )
            lines = (line.partition(" ") for line in listed.stdout.splitlines())
            states = {job: state for job, _, state in lines}
            for job in submitted:
                state = states.get(job, GONE)
                # submitit takes any state that it does not know, such as SUSPENDED, for an end.
                self._info_dict[job] = {"State": state if state in (*ENDS, GONE) else "RUNNING"}


class QueuedJob(slurm.SlurmJob[Any]):
    watcher = QueueWatcher(delay_s=POLL_SECONDS)

    def results(self) -> list[Any]:
        """The results, the one with the summary first, or the error. Hydra would abandon the array if it raised."""
        try:
            return sorted(super().results(), key=_lacks_summary)
        except (FailedJobError, UncompletedJobError) as error:
            return [error]


def _lacks_summary(returned: Any) -> bool:
    result = returned_value(returned)
    return isinstance(result, dict) and "id" not in result["summary"]


def watch_the_queue() -> None:
    """Patch submitit to use `QueuedJob`. Hydra builds the executor itself, so no subclass can be passed."""
    slurm.SlurmExecutor.job_class = slurm.SlurmJob = QueuedJob  # type: ignore[misc]
