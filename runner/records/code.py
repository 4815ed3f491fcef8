"""The git commit and the uncommitted changes of the folder where a command ran."""

import hashlib
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from runner.contracts import Config
from runner.records.files import replacing

DIFF = "code.diff"
GIT_SECONDS = 5


class Code:
    """Asks git on a thread of its own, while the run's processes load."""

    def __init__(self, working_folder: str) -> None:
        self.facts: Config | None = None
        """None outside a repository, or if git is missing, fails or is too slow."""
        self._folder, self._diff = working_folder, b""
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def is_read(self, wait: bool) -> bool:
        self._thread.join(2 * GIT_SECONDS if wait else 0)
        return not self._thread.is_alive()

    def store(self, folder: Path, earlier: Config | None) -> None:
        """Write the diff. That of `earlier`, the code before a resume, moves aside."""
        path = folder / DIFF
        if earlier and earlier != self.facts and earlier["diff_hash"] and path.exists():
            path.replace(folder / f"code-{earlier['diff_hash']}.diff")
        if self._diff:
            with replacing(path, sync=False) as file:
                file.write(self._diff)

    def _read(self) -> None:
        with suppress(OSError, subprocess.SubprocessError):
            commit = self._git("rev-parse", "--verify", "HEAD").decode().strip()
            # Unlike `git diff`, this never writes the index and ignores the user's display settings.
            self._diff = self._git("diff-index", "--patch", "--full-index", commit, "--")
            digest = hashlib.sha256(self._diff).hexdigest()[:12] if self._diff else None
            self.facts = {"commit": commit, "diff_hash": digest}

    def _git(self, *arguments: str) -> bytes:
        return subprocess.run(
            ["git", *arguments],
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=GIT_SECONDS,
            check=True,
        ).stdout


def describe(code: Config) -> str:
    changes = f" with uncommitted changes {code['diff_hash']}" if code["diff_hash"] else ""
    return f"commit {code['commit'][:12]}{changes}"
