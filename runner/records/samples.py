"""samples.jsonl: what a language model wrote at each validation."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from runner.contracts import Config
from runner.files import append, ours, replacing, to_json

SAMPLES = "samples.jsonl"
# Samples hold the user's rows. Others who may enter the run folder may not be allowed to read the data.
OWNER_ONLY = 0o600


def add_samples(folder: Path, step: int, samples: Sequence[Config]) -> None:
    """A full disk is reported by the checkpoint that it fails."""
    with suppress(OSError):
        if not (folder / SAMPLES).exists():
            forget_samples_after(folder, step)
        append(ours(folder / SAMPLES), "".join(to_json({"step": step, **sample}) for sample in samples))


def forget_samples_after(folder: Path, step: int) -> None:
    """Write the file anew, for its owner alone. A line that a crash has cut short goes too."""
    with suppress(OSError), replacing(path := ours(folder / SAMPLES), sync=False) as file:
        os.fchmod(file.fileno(), OWNER_ONLY)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["step"] <= step:
                    file.write(line + b"\n")
