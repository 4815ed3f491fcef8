"""The git commit and the uncommitted changes of the folder where a command ran."""

import hashlib
import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runner.config.secrets import concealed
from runner.contracts import Config
from runner.files import ours, rename, replacing

DIFF = "code.diff"
GIT_SECONDS = 5


class Code:
    """Queries git in a background thread, while the run's processes load."""

    def __init__(self, working_folder: str, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = working_folder, warn
        self._facts: Config | None = None
        """None outside a repository, or if git is missing, fails or is too slow."""
        self._diff, self._recorded = b"", False
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def record(self, summary: Config, run_folder: Path, wait: bool) -> bool:
        """Store git's answer in the summary and the folder, if it has arrived. Returns whether this call stored it."""
        self._thread.join(2 * GIT_SECONDS if wait else 0)
        if self._recorded or self._thread.is_alive():
            return False
        earlier, summary["code"], self._recorded = summary["code"], self._facts, True
        changed = earlier and earlier != self._facts
        if changed:
            now = _described(self._facts) if self._facts else "code that git cannot identify"
            self._warn(f"This run is resumed with different code: {now}. Before, it had {_described(earlier)}.")
            summary["earlier_code"] = [*summary.get("earlier_code", []), earlier]
        path = ours(run_folder / DIFF)
        try:
            if changed and earlier["diff_hash"] and path.exists():
                rename(path, run_folder / f"code-{earlier['diff_hash']}.diff")
            if self._diff:
                with replacing(path, sync=False) as file:
                    file.write(os.fsencode(concealed(os.fsdecode(self._diff))))
        except OSError as error:
            self._warn(f"{DIFF} could not be written: {error.strerror}.")
        return True

    def _read(self) -> None:
        with suppress(OSError, subprocess.SubprocessError):
            commit = self._git("rev-parse", "--verify", "HEAD").decode().strip()
            # Unlike `git diff`, this never writes the index and ignores the user's display settings.
            self._diff = self._git("diff-index", "--patch", "--full-index", commit, "--")
            digest = hashlib.sha256(self._diff).hexdigest()[:12] if self._diff else None
            self._facts = {"commit": commit, "diff_hash": digest}

    def _git(self, *arguments: str) -> bytes:
        return subprocess.run(
            ["git", *arguments],
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=GIT_SECONDS,
            check=True,
        ).stdout


def _described(code: Config) -> str:
    changes = f" with uncommitted changes {code['diff_hash']}" if code["diff_hash"] else ""
    return f"commit {code['commit'][:12]}{changes}"
