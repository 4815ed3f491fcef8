"""This host's GPUs, found without torch, which the supervising process never imports."""

import os
import re
import subprocess

LIST_SECONDS = 30


def listed() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name for name in re.split(r"[,\s]+", os.environ["CUDA_VISIBLE_DEVICES"]) if name not in ("", "-1")]
    try:
        shown = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=LIST_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"^GPU \d+:.*\(UUID: (\S+)\)", shown, re.MULTILINE)
