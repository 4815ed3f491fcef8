"""The run folder: its file names, finding and reading stored runs, and the lock that allows only one writer."""

import errno
import fcntl
import glob
import json
import os
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from pathlib import Path

import yaml
from filelock import SoftFileLease, Timeout

from runner.contracts import Config
from runner.errors import InputError, first_line
from runner.files import (
    PARTIAL,
    RUN_FILES,
    STEP,
    append,
    conflicting_paths,
    discard,
    make_folder,
    ours,
    remove,
    to_json,
    write_text,
)
from runner.migrations.runs import upgraded_config
from runner.text import first_few, url_of

FORMAT = 2

CONFIG = "config.yaml"
SUMMARY = "summary.json"
ENCODING = "encoding.json"
METRICS = "metrics.jsonl"
WEIGHTS = "weights.pt"
PROCESSES = "processes.json"
CHECKPOINTS = "checkpoints"
BEST = "best.ckpt"
END_OF_FIT = f"{CHECKPOINTS}/end.ckpt"
LOGS = "logs"
LOCK = ".lock"
LEASE = ".lease"
SECRET = ".secret-"
# The errors of flock on Lustre mounted without it, on NFS without its lock service, and on some FUSE mounts.
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 15.0
STEP_FILES = f"{CHECKPOINTS}/step-{STEP}.ckpt"
# The newest checkpoint, and one in case that is damaged.
MIN_CHECKPOINTS = 2
# Every release has written these.
SUMMARY_KEYS = ("format", "status", "id", "steps", "overrides", "choices", "working_folder")
CONFIG_KEYS = (
    *("seed", "batch", "trainer", "model", "data", "task", "optimizer", "scheduler"),
    *("strategy", "sharding", "scaling", "cluster", "logger"),
)


def step_checkpoint(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:09d}.ckpt"


def remove_outdated_checkpoints(folder: Path, keep: int | str) -> None:
    """Keep the newest `keep` checkpoints, and any at which the run had finished before it was extended."""
    if isinstance(keep, int) and (old := step_checkpoints(folder)[:-keep]):
        ends = read_summary(folder).get("earlier_ends", ())
        remove(set(old) - {step_checkpoint(folder, end["steps"]) for end in ends})


def step_checkpoints(folder: Path) -> list[Path]:
    """The run's periodic checkpoints, oldest first."""
    return sorted(folder.glob(STEP_FILES))


class StoredRun:
    """A run folder opened for reading, with its config upgraded to this release. `argument` names it in messages."""

    def __init__(self, path: str | Path, argument: str) -> None:
        self.path, self.shown = Path(os.path.abspath(os.path.expanduser(path))), url_of(path) or str(path)
        if not (self.path / SUMMARY).is_file():
            fault = "does not exist"
            if self.path.exists():
                fault = f"has no {SUMMARY}" if self.path.is_dir() else "is a file"
            raise InputError(f"{argument} is not a run folder: it {fault}. Name the folder that a run printed.")
        self.summary = self._read(SUMMARY, read_summary, SUMMARY_KEYS)
        self.config = upgraded_config(self._read(CONFIG, read_config, CONFIG_KEYS), self.summary)

    def _read(self, name: str, read: Callable[[Path], Config], keys: Sequence[str]) -> Config:
        try:
            content = read(self.path)
            if name == SUMMARY and (found := content.get("format", 0)) > FORMAT:
                raise InputError(f"{self.shown} has format {found}, which is newer than {FORMAT}. Upgrade Lockstep.")
            if missing := [key for key in keys if content.get(key) is None]:
                raise ValueError(f"it lacks {first_few(missing)}")
        except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
            raise InputError(
                f"The {name} of {self.shown} cannot be read: {first_line(error)}.\n"
                "Restore it, or start from the run's weights with init_from."
            ) from error
        return content


def read_config(folder: Path) -> Config:
    """Parse config.yaml by top-level section, with a cache: YAML is slow, and a sweep's runs share most sections."""
    text = (folder / CONFIG).read_text(encoding="utf-8")
    if not text.endswith("\n"):  # Unlike JSON, a truncated YAML file is usually still valid.
        raise ValueError("its last line is cut off")
    with suppress(yaml.YAMLError):  # An anchor may join two sections.
        sections = re.split(r"(?<=\n)(?=\w)", text)
        return {key: value for section in sections for key, value in pickle.loads(_parsed(section)).items()}
    return dict(yaml.safe_load(text))


@lru_cache(maxsize=1024)
def _parsed(section: str) -> bytes:
    """A parsed section, pickled so that each reader gets its own copy."""
    return pickle.dumps(dict(yaml.load(section, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}))


def read_summary(folder: Path) -> Config:
    return dict(json.loads((folder / SUMMARY).read_bytes()))


class RunFolder:
    """A run folder, locked for writing. It remembers what it changed, so that a refused run can leave no trace."""

    def __init__(self, path: str | Path, more: Collection[str] = ()) -> None:
        self.path, self._more, self._shown = Path(path), more, url_of(path) or path
        self._lock: int | None = None
        self._lease: SoftFileLease | None = None
        self._made: list[Path] = []
        self._earlier_log_sizes: dict[Path, int] = {}
        self._earlier_processes: str | None = None

    @classmethod
    def create(cls, path: str, may_rename: bool, at: Callable[[str], "RunFolder"] | None = None) -> "RunFolder":
        """Lock a folder for a new run. `at` constructs the object for a path.

        The folder must not hold any of a run's file names. With `may_rename`, a name that is taken gets a number.
        """
        for number in count(1):
            try:
                return (at or cls)(path if number == 1 else f"{path}-{number}").claim()
            except InputError as error:
                if not (may_rename and isinstance(error.__cause__, FileExistsError)):
                    raise
        raise AssertionError

    def claim(self) -> "RunFolder":
        with self._opening():
            self._refuse_if_taken()
            return self

    def reopen(self) -> "RunFolder":
        with self._opening():
            if (self.path / PROCESSES).is_file():
                self._earlier_processes = (self.path / PROCESSES).read_text(encoding="utf-8", errors="replace")
            return self

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """Make and lock the folder. If it is taken, the InputError has a FileExistsError as its cause."""
        try:
            self._make(self.path)
            self.lock()
            try:
                yield
                for name in (LOGS, CHECKPOINTS):
                    self._make(self.path / name)
            except OSError:
                self.undo()
                raise
        except InputError:
            self.unlock()
            raise
        except FileExistsError as error:
            self.unlock()
            raise InputError(str(error)) from error
        except OSError as error:
            self.unlock()
            raise InputError(
                f"The run folder {self.path} cannot be written: {error.strerror}.\n"
                "Free disk space, fix the folder's permissions, or set hydra.run.dir to another folder."
            ) from error

    def _refuse_if_taken(self) -> None:
        # Hydra's files are named relative to the folder, unless hydra.output_subdir leads elsewhere.
        names = (*RUN_FILES, f"{CHECKPOINTS}/*", *(glob.escape(name) for name in self._more if not os.path.isabs(name)))
        found = self._present(names)
        if self._was_opened_before():  # An earlier command may have been killed during its first two writes.
            found = [name for name in found if name not in (CONFIG, CONFIG + PARTIAL, SUMMARY + PARTIAL)]
        if SUMMARY in found and self._present([CONFIG]):
            raise FileExistsError(
                f"{self._shown} already holds a run.\n"
                f"Continue that run with resume={self._shown}, or set hydra.run.dir to a new folder."
            )
        if found:
            raise FileExistsError(
                f"{self._shown} already holds {first_few(list(dict.fromkeys(found)))}, where a run keeps its own "
                "files.\nSet hydra.run.dir to a new folder."
            )

    def _present(self, globs: Collection[str]) -> list[str]:
        return [str(path.relative_to(self.path)) for path in conflicting_paths(self.path, globs)]

    def _was_opened_before(self) -> bool:
        return self.path / LOCK not in self._made

    def lock(self) -> None:
        """Take the lock, which ends with this process.

        Without flock a lease is used, which expires soon after a kill.
        """
        self._note_new(self.path / LOCK)
        self._lock = os.open(self.path / LOCK, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            if not _flock(self._lock):
                self._note_new(self.path / LEASE)
                self._lease = _lease(self.path / LEASE)
        except (BlockingIOError, Timeout) as error:
            raise FileExistsError(
                f"Another process is writing to {self._shown}. Wait for it, or set hydra.run.dir to a new folder."
            ) from error

    def unlock(self) -> None:
        if self._lease is not None:
            self._lease.release()
            self._lease = None
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    # These three matter only where the folder is mirrored.

    def commit(self) -> None:
        """Make the mirror upload the current state before any later one."""

    def check(self) -> None:
        """Raise a RunError if another command has taken over the folder."""

    def flush(self, hurried: Callable[[], bool]) -> None:
        """Wait until everything is uploaded, or raise a RunError."""

    def _make(self, folder: Path) -> None:
        try:
            self._made += make_folder(folder)
        except FileExistsError as error:
            raise NotADirectoryError(0, f"{folder} is a file") from error

    def write(self, name: str, text: str, sync: bool = False) -> None:
        """Write a file whose name is in RUN_FILES, or was passed to the constructor."""
        path = self.new_file(name)
        write_text(path if name in self._more else ours(path), text, sync)

    def new_file(self, name: str) -> Path:
        """The path of a file that the caller is about to write."""
        self._make((path := self.path / name).parent)
        self._note_new(path)
        return path

    def write_private(self, name: str, text: str) -> Path:
        """Create a file that only its owner can read. Raises OSError if the file system cannot enforce that."""
        path = ours(self.path / name)
        self._note_new(path)
        with open(path, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                remove([path])
                raise PermissionError(f"{self.path} does not support private files")
            file.write(text)
        return path

    def log(self, process: str, text: str) -> None:
        if (path := self.path / LOGS / f"{process}.log").exists():
            self._earlier_log_sizes.setdefault(path, path.stat().st_size)
        self._note_new(path)
        append(path, text)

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
                self.write(PROCESSES, self._earlier_processes)
        discard(self._made)

    def _note_new(self, path: Path) -> None:
        if not path.exists():
            self._made.append(path)


def _lease(path: Path) -> SoftFileLease:
    """Acquire a lease. Waits for a dead holder's lease to expire, and gives up as soon as a live holder renews it."""

    def renewed() -> int | None:
        with suppress(FileNotFoundError):
            return path.stat().st_mtime_ns
        return None

    first, beat = renewed(), LEASE_SECONDS / 15
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, heartbeat_interval=beat, thread_local=False)
    lease.acquire(timeout=2 * LEASE_SECONDS, cancel_check=lambda: renewed() not in (first, None))
    return lease


def _flock(descriptor: int) -> bool:
    """Lock the file. Returns False if its file system does not support that."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in NO_FLOCK:
            return False
        raise
    return True


def runs_below(top: Path, unreadable: Callable[[OSError], None]) -> Iterator[Path]:
    """The run folders in and below `top`. Links are followed, and no folder is entered twice."""
    seen = set()
    for folder, children, files in os.walk(top, onerror=unreadable, followlinks=True):
        place = os.stat(folder)
        is_new = (place.st_dev, place.st_ino) not in seen
        seen.add((place.st_dev, place.st_ino))
        is_run = SUMMARY in files and CONFIG in files
        if is_new and is_run:
            yield Path(folder)
        # A virtual environment has many folders and no runs.
        entered = children if is_new and "pyvenv.cfg" not in files else []
        entered = [name for name in entered if name.startswith("fit-")] if is_run else entered  # A script's later fits.
        children[:] = sorted((name for name in entered if not name.startswith(".")), key=_in_order)


def _in_order(name: str) -> str:
    """A sort key that puts a sweep's job 10 after job 9."""
    return name.zfill(12) if name.isdigit() else name
