"""Samples in the run folder: text that a language model generated (samples.jsonl), and logged images (images/)."""

import json
import os
import re
from base64 import b64decode
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from runner.contracts import Config
from runner.files import append, ours, replacing, to_json

SAMPLES = "samples.jsonl"
# Samples hold the user's rows. Others who may enter the run folder may not be allowed to read the data.
OWNER_ONLY = 0o600


def add_samples(folder: Path, step: int, samples: Sequence[Config]) -> None:
    """Append to samples.jsonl. A full disk is ignored here, and reported when the next checkpoint fails."""
    with suppress(OSError):
        if not (folder / SAMPLES).exists():
            forget_samples_after(folder, step)
        append(ours(folder / SAMPLES), "".join(to_json({"step": step, **sample}) for sample in samples))


def forget_samples_after(folder: Path, step: int) -> None:
    """Rewrite samples.jsonl, readable by its owner only, without later steps or a truncated line."""
    with suppress(OSError), replacing(path := ours(folder / SAMPLES), sync=False) as file:
        os.fchmod(file.fileno(), OWNER_ONLY)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError, LookupError, TypeError):
                if json.loads(line)["step"] <= step:
                    file.write(line + b"\n")


class Images:
    """Stores the images that the user's code logs, if the run has no logger that accepts them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._step, self._counts = folder / "images", -1, Counter[str]()

    def add(self, text: str, step: int) -> None:
        """Save one image. A step that is trained again replaces its images, and a full disk is ignored."""
        key, content = json.loads(text)
        if step != self._step:
            self._step, self._counts = step, Counter()
        name = re.sub(r"\W+", "_", key)[:48]
        path = self._folder / f"step-{step:09d}-{name}-{self._counts[name]}.png"
        self._counts[name] += 1
        with suppress(OSError), replacing(ours(path), sync=False) as file:
            os.fchmod(file.fileno(), OWNER_ONLY)
            file.write(b64decode(content))
