"""Where a run's processes start. Nothing here imports torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from runner.comm import EVERYWHERE
from runner.contracts import Placement

from . import kubeflow, mpi, slurm, tf_config, torchrun, unjoined
from .ssh import Ssh

__all__ = ["Auto", "Local", "Ssh"]

# A pod may wait for a node or for its image, and each pod that gives up on it costs the job a restart.
PENDING_POD_SECONDS = 6 * 3600
POD_READERS = (tf_config.read, kubeflow.read, kubeflow.read_pet)


class Local:
    """Every process on this host, whatever the environment says."""

    def join(self, wanted: Mapping[str, int]) -> Placement | None:
        return None


@dataclass(frozen=True)
class Auto:
    """The cluster that the environment describes, else local processes."""

    interface: str | None
    port: int | None
    start_timeout: float | None = None

    def join(self, wanted: Mapping[str, int]) -> Placement | None:
        # The innermost first: torchrun may run inside a Slurm job or a pod, and sets variables that a pod has too.
        for read in (tf_config.read, torchrun.read, mpi.read, kubeflow.read, slurm.read, kubeflow.read_pet):
            if placement := read(os.environ, wanted):
                if name := os.environ.get("LOCKSTEP_JOB_ID"):
                    placement = replace(placement, job_id=f"job-{name}", restarted=placement.restarted or None, began=0)
                if self.interface and placement.host == "localhost":  # Other hosts know this one by another name.
                    placement = replace(placement, bind=EVERYWHERE)
                is_pod = "KUBERNETES_SERVICE_HOST" in os.environ and read in POD_READERS
                if seconds := self.start_timeout or (is_pod and PENDING_POD_SECONDS):
                    placement = replace(placement, start_timeout=seconds)
                return replace(placement, ports=[self.port]) if self.port else placement
        unjoined.refuse(os.environ)
        return None
