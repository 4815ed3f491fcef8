"""Where a run's processes start. Nothing here imports torch."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from runner.contracts import Placement

from . import kubeflow, mpi, pet, slurm, tf_config, torchrun, unjoined
from .ssh import Ssh

__all__ = ["Auto", "Local", "Ssh"]


class Local:
    """Every process on this host, whatever the environment says."""

    def join(self, wanted: Mapping[str, int]) -> Placement | None:
        return None


@dataclass(frozen=True)
class Auto:
    """The cluster that the environment describes, else local processes."""

    interface: str | None
    port: int | None

    def join(self, wanted: Mapping[str, int]) -> Placement | None:
        # The innermost first: torchrun may run inside a Slurm job or a pod, and sets variables that a pod has too.
        for system in (tf_config, torchrun, mpi, kubeflow, slurm, pet):
            if placement := system.read(os.environ, wanted):
                if name := os.environ.get("LOCKSTEP_JOB_ID"):
                    placement = replace(placement, job_id=f"job-{name}", restarted=placement.restarted or None, began=0)
                return replace(placement, ports=[self.port]) if self.port else placement
        if text := unjoined.warning(os.environ):
            _warn(text)
        return None


@cache  # A command asks for its place several times.
def _warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)
