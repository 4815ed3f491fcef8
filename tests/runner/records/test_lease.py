"""Run folders on a file system that refuses flock."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner.errors import InputError
from runner.records import folder
from runner.records.folder import LEASE, RunFolder


def refuse_flock(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture(autouse=True)
def no_flock(monkeypatch):
    refuse_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(folder, "LEASE_SECONDS", 6.0)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_folder_still_has_one_writer(tmp_path, monkeypatch, number):
    refuse_flock(monkeypatch, number)
    path = str(tmp_path / "run")
    first = RunFolder.create(path, may_rename=False)
    with pytest.raises(InputError, match="Another process is writing"):
        RunFolder(path).reopen()
    second = RunFolder.create(path, may_rename=True)
    assert second.path.name == "run-2"
    second.undo()
    second.unlock()
    first.unlock()
    RunFolder(path).reopen().unlock()
    assert [one.name for one in tmp_path.iterdir()] == ["run"]
    assert not (first.path / LEASE).exists()


def test_one_of_two_takes_over_from_a_killed_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LEASE_SECONDS", 2.0)
    first = RunFolder(tmp_path).reopen()
    left = (tmp_path / LEASE).read_bytes()
    first.unlock()
    (tmp_path / LEASE).write_bytes(left)  # It names a process that lives, so only its age can tell.
    with ThreadPoolExecutor() as pool:
        claims = [pool.submit(RunFolder(tmp_path).reopen) for _ in range(2)]
    (winner,) = (claim.result() for claim in claims if not claim.exception())
    assert (tmp_path / LEASE).exists()
    winner.unlock()


def test_a_run_trains_and_resumes(train, command):
    run = train("trainer.max_steps=2")
    resumed = command(f"resume={run.folder}", "trainer.max_steps=3", folder=run.folder)
    assert resumed.summary["steps"] == 3
    assert not (run.folder / LEASE).exists()
