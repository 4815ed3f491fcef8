"""Giving the jobs that run at once separate GPUs."""

import os
import re
import subprocess

LIST_SECONDS = 30


class Gpus:
    def __init__(self, names: list[str]) -> None:
        self._all, self._free = names, list(names)

    @classmethod
    def found(cls) -> "Gpus":
        """Without torch, which the supervising process never imports."""
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            names = re.split(r"[,\s]+", os.environ["CUDA_VISIBLE_DEVICES"])
            return cls([name for name in names if name not in ("", "-1")])
        try:
            listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=LIST_SECONDS).stdout
        except (OSError, subprocess.TimeoutExpired):
            return cls([])
        return cls(re.findall(r"^GPU \d+:.*\(UUID: (\S+)\)", listed, re.MULTILINE))

    def take(self, replicas: int) -> list[str] | None:
        """One for each replica, or all for a job that has more replicas. None until that many are free."""
        count = min(replicas, len(self._all))
        if count > len(self._free):
            return None
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def give_back(self, names: list[str]) -> None:
        self._free = [name for name in self._all if name in names or name in self._free]
