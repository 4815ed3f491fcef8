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
        lines = "".join(to_json({"step": step, **sample}) for sample in samples)
        append(ours(folder / SAMPLES), lines, mode=OWNER_ONLY)


def forget_samples_after(folder: Path, step: int) -> None:
    """A line that a crash has cut short goes too."""
    with suppress(OSError):
        lines = (folder / SAMPLES).read_bytes().splitlines()
        with replacing(ours(folder / SAMPLES), sync=False) as file:
            os.fchmod(file.fileno(), OWNER_ONLY)
            for line in lines:
                with suppress(ValueError, LookupError, TypeError):
                    if json.loads(line)["step"] <= step:
                        file.write(line + b"\n")
