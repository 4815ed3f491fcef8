"""The run folder: its files, and the lock that gives it one writer."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import yaml

from runner.config.identity import add_slicing, steps_overrule_epochs
from runner.contracts import Config
from runner.errors import InputError
from runner.files import to_json, write_text
from runner.records.lease import Lease

FORMAT = 2

CONFIG = "config.yaml"
SUMMARY = "summary.json"
ENCODING = "encoding.json"
METRICS = "metrics.jsonl"
WEIGHTS = "weights.pt"
PROCESSES = "processes.json"
CHECKPOINTS = "checkpoints"
BEST = "best.ckpt"
LOGS = "logs"
LOCK = ".lock"
LEASE = ".lease"
SECRET = ".secret-"
# What flock answers on Lustre that is mounted without it, on NFS without its lock service, and on some FUSE mounts.
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# A folder with any of these holds a run.
RECORDS = (CONFIG, SUMMARY, METRICS, WEIGHTS, PROCESSES)
KEPT_CHECKPOINTS = 2


def step_checkpoint(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:09d}.ckpt"


def outdated_checkpoints(folder: Path) -> list[Path]:
    return step_checkpoints(folder)[:-KEPT_CHECKPOINTS]


def step_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / CHECKPOINTS).glob(f"step-{'[0-9]' * 9}.ckpt"))


class StoredRun:
    """A run folder, for reading. `argument` is how the user named it."""

    def __init__(self, path: str | Path, argument: str) -> None:
        self.path, self.shown = Path(os.path.abspath(os.path.expanduser(path))), str(path)
        if not (self.path / SUMMARY).is_file():
            fault = "does not exist"
            if self.path.exists():
                fault = f"has no {SUMMARY}" if self.path.is_dir() else "is a file"
            raise InputError(f"{argument} is no run folder: it {fault}. Name the folder that a run printed.")
        try:
            self.summary: Config = json.loads((self.path / SUMMARY).read_text(encoding="utf-8"))
            if self.summary["format"] > FORMAT:
                raise InputError(
                    f"{self.shown} has format {self.summary['format']}, which is newer than {FORMAT}. Upgrade Lockstep."
                )
            self.config: Config = dict(yaml.safe_load((self.path / CONFIG).read_text(encoding="utf-8")))
            if steps_overrule_epochs(self.summary, self.config.get("trainer")):
                self.config["trainer"]["max_epochs"] = None
            add_slicing(self.summary, self.config)
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise InputError(
                f"The {SUMMARY} or {CONFIG} of {self.shown} cannot be read: {error!r}.\n"
                "Restore it, or start from the run's weights with init_from."
            ) from error


class RunFolder:
    """A run folder, locked for writing. It remembers what it changed, so that a refused run can leave no trace."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock: int | None = None
        self._lease: Lease | None = None
        self._made: list[Path] = []
        self._earlier_log_sizes: dict[Path, int] = {}
        self._earlier_processes: str | None = None

    @classmethod
    def create(cls, path: str, may_rename: bool) -> "RunFolder":
        """Lock a folder that holds no run. A name that we chose ourselves gets a number if it is taken."""
        for number in count(1):
            folder = cls(path if number == 1 else f"{path}-{number}")
            try:
                with folder._opening():
                    folder._refuse_a_run()
                return folder
            except InputError as error:
                if not (may_rename and isinstance(error.__cause__, FileExistsError)):
                    raise
        raise AssertionError

    @classmethod
    def reopen(cls, path: str) -> "RunFolder":
        folder = cls(path)
        with folder._opening():
            folder._earlier_log_sizes = {log: log.stat().st_size for log in (folder.path / LOGS).glob("*.log")}
            if (folder.path / PROCESSES).is_file():
                folder._earlier_processes = (folder.path / PROCESSES).read_text(encoding="utf-8", errors="replace")
            return folder

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """Make and lock the folder. If it is taken, the InputError has a FileExistsError as its cause."""
        try:
            self.make(self.path)
            self.lock()
            yield
            for name in (LOGS, CHECKPOINTS):
                self.make(self.path / name)
        except FileExistsError as error:
            self.unlock()
            raise InputError(str(error)) from error
        except OSError as error:
            self.unlock()
            raise InputError(
                f"The run folder {self.path} cannot be written: {error.strerror}.\n"
                "Mend its rights, or set hydra.run.dir to another."
            ) from error

    def _refuse_a_run(self) -> None:
        found = [name for name in RECORDS if (self.path / name).exists()]
        found += [path.name for path in step_checkpoints(self.path)]
        if found == [CONFIG] and self.path / LOCK not in self._made:
            return  # An earlier command was killed between its first two writes.
        if found:
            if self.path / LOCK in self._made:
                (self.path / LOCK).unlink()
            raise FileExistsError(
                f"{self.path} already holds a run's {found[0]}.\n"
                f"Continue that run with resume={self.path}, or set hydra.run.dir to a new folder."
            )

    def lock(self) -> None:
        """The lock ends with this process, however it ends. A lease outlasts a killed one for a while."""
        self._note_new(self.path / LOCK)
        self._lock = os.open(self.path / LOCK, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            if not _flock(self._lock):
                self._note_new(self.path / LEASE)
                self._lease = Lease(self.path / LEASE)
        except BlockingIOError as error:
            raise FileExistsError(
                f"Another process is writing to {self.path}. Wait for it, or set hydra.run.dir to a new folder."
            ) from error

    def unlock(self) -> None:
        if self._lease is not None:
            self._lease.release()
            self._lease = None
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

    def write_private(self, name: str, text: str) -> Path:
        """A new file that only its owner reads. Raises an OSError where the file system would let others, too."""
        path = self.path / name
        self._note_new(path)
        with open(path, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                path.unlink()
                raise PermissionError(f"{self.path} keeps no file private")
            file.write(text)
        return path

    def append(self, name: str, text: str) -> None:
        self._note_new(self.path / name)
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def write_config(self, config: Config) -> None:
        self.write(CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True), sync=True)

    def write_summary(self, summary: Config) -> None:
        self.write(SUMMARY, to_json(summary, indent=2), sync=True)

    def undo(self) -> None:
        """Remove what this object created, and nothing else. A reopened run gets its logs and processes back."""
        with suppress(OSError):
            for log, size in self._earlier_log_sizes.items():
                os.truncate(log, size)
            if self._earlier_processes is not None:
                write_text(self.path / PROCESSES, self._earlier_processes)
        for path in reversed(self._made):
            with suppress(OSError):
                if path.is_dir():
                    path.rmdir()
                else:
                    path.unlink()

    def _note_new(self, path: Path) -> None:
        if not path.exists():
            self._made.append(path)


def _flock(descriptor: int) -> bool:
    """Lock the file, unless its file system cannot."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in NO_FLOCK:
            return False
        raise
    return True
