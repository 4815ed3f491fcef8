"""The run folder: its files, and the lock that gives it one writer."""

import fcntl
import os
from contextlib import suppress
from itertools import count
from pathlib import Path

import yaml

from runner.contracts import Config
from runner.errors import InputError
from runner.records.files import to_json, write_text

FORMAT = 1

CONFIG = "config.yaml"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
WEIGHTS = "weights.pt"
PROCESSES = "processes.json"
CHECKPOINTS = "checkpoints"
LOGS = "logs"
LOCK = ".lock"
OURS = (CONFIG, SUMMARY, METRICS, WEIGHTS, PROCESSES)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock: int | None = None
        self._made: list[Path] = []

    @classmethod
    def create(cls, path: str, may_rename: bool) -> "RunFolder":
        """Lock a folder that holds no run. A name that we chose ourselves gets a number if it is taken."""
        for number in count(1):
            folder = cls(path if number == 1 else f"{path}-{number}")
            try:
                folder._claim()
                return folder
            except FileExistsError as error:
                folder.unlock()
                if not may_rename:
                    raise InputError(str(error)) from error
            except OSError as error:
                raise InputError(
                    f"The run folder {folder.path} cannot be written: {error.strerror}. Set hydra.run.dir to another."
                ) from error
        raise AssertionError

    def _claim(self) -> None:
        self.make(self.path)
        self.lock()
        for name in OURS:
            if (self.path / name).exists():
                raise FileExistsError(f"{self.path} already holds a run's {name}. Set hydra.run.dir to a new folder.")
        for name in (LOGS, CHECKPOINTS):
            self.make(self.path / name)

    def lock(self) -> None:
        """The lock ends with this process, however it ends."""
        self._note_new(self.path / LOCK)
        self._lock = os.open(self.path / LOCK, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise FileExistsError(
                f"Another process is writing to {self.path}. Wait for it, or set hydra.run.dir to a new folder."
            ) from error

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def make(self, folder: Path) -> None:
        if not folder.is_dir():
            if folder.exists():
                raise NotADirectoryError(0, f"{folder} is a file")
            self.make(folder.parent)
            self._note_new(folder)
            folder.mkdir(exist_ok=True)

    def write(self, name: str, text: str, sync: bool = False) -> None:
        path = self.path / name
        self.make(path.parent)
        self._note_new(path)
        write_text(path, text, sync)

    def append(self, name: str, text: str) -> None:
        self._note_new(self.path / name)
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def write_config(self, config: Config) -> None:
        self.write(CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True), sync=True)

    def write_summary(self, summary: Config) -> None:
        self.write(SUMMARY, to_json(summary, indent=2), sync=True)

    def undo(self) -> None:
        """Remove what this object created, and nothing else."""
        for path in reversed(self._made):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()

    def _note_new(self, path: Path) -> None:
        if not path.exists():
            self._made.append(path)
