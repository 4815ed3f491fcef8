"""images/: what the user's code has logged in a run without a logger that takes it."""

import json
import os
import re
from base64 import b64decode
from collections import Counter
from contextlib import suppress
from pathlib import Path

from runner.files import ours, replacing
from runner.records.samples import OWNER_ONLY


class Images:
    def __init__(self, folder: Path) -> None:
        self._folder, self._step, self._counts = folder / "images", -1, Counter[str]()

    def add(self, text: str, step: int) -> None:
        """A step that is trained again replaces its images. A full disk is reported by the checkpoint that it fails."""
        key, content = json.loads(text)
        if step != self._step:
            self._step, self._counts = step, Counter()
        name = re.sub(r"\W+", "_", key)[:48]
        path = self._folder / f"step-{step:09d}-{name}-{self._counts[name]}.png"
        self._counts[name] += 1
        with suppress(OSError), replacing(ours(path), sync=False) as file:
            os.fchmod(file.fileno(), OWNER_ONLY)
            file.write(b64decode(content))
