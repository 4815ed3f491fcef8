import json
import os
import zlib
from datetime import UTC, datetime

import pytest

from runner.errors import RunError
from runner.launch.ssh import copies

BEGAN = 1_000_000


class Recording(list):
    """Stands in for the channel."""

    send = list.append


def sent(folder, *names):
    messages = Recording()
    copies.send(folder, messages, *names)
    return messages


def receive(folder, messages):
    copies.receive(folder, iter(messages).__next__, datetime.fromtimestamp(BEGAN, UTC).isoformat())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "-a run: $(x)"
    (folder / "checkpoints").mkdir(parents=True)
    (folder / "checkpoints/best.ckpt").write_bytes(os.urandom(3 << 20))
    for name in ("summary.json", "--naïve\n *"):
        (folder / name).write_text(name)
    return folder


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/summary.json").write_text("earlier")
    return tmp_path / "target"


def test_the_files_arrive_whole_without_the_lock_and_links(source, target):
    (source / "again.json").hardlink_to(source / "summary.json")
    (source / "summary.json").chmod(0o600)
    expected = contents(source)
    (source / ".lock").touch()
    (source / "latest").symlink_to("summary.json")
    receive(target, sent(source))
    assert contents(target) == expected and (target / "summary.json").stat().st_mode & 0o077 == 0


def test_a_file_from_before_the_run_is_not_copied_over(source, target):
    for name, written in {"train.csv": BEGAN - 1, "from-a-callback.csv": BEGAN + 1}.items():
        (source / name).write_text("there")
        (target / name).write_text("here")
        os.utime(target / name, (written, written))
    receive(target, sent(source))
    assert [(target / name).read_text() for name in ("train.csv", "from-a-callback.csv")] == ["here", "there"]


def test_named_files_arrive_alone(source, target):
    receive(target, sent(source, ["summary.json"]))
    assert contents(target) == {"summary.json": b"summary.json"}


def test_a_copy_that_is_cut_short_leaves_the_folder_as_it_was(source, target):
    with pytest.raises(StopIteration):
        receive(target, sent(source)[:-1])
    assert contents(target) == {"summary.json": b"earlier"}


def test_a_chunk_that_was_printed_into_is_noticed(source, target):
    messages = sent(source)
    large = max(messages, key=lambda message: len(message["data"]))
    large["data"] = b"mail\n" + large["data"][:-5]
    with pytest.raises(RunError, match="printed into the copy"):
        receive(target, messages)
    assert contents(target) == {"summary.json": b"earlier"}


def test_the_summary_stays_back_when_another_file_cannot_be_written(source, target):
    (target / "checkpoints").touch()
    with pytest.raises(RunError, match=r"could not be written on .*File exists.*checkpoints"):
        receive(target, sent(source))
    assert (target / "summary.json").read_text() == "earlier"


def test_a_file_that_cannot_be_read_is_named_and_the_copy_is_not_called_whole(source, target):
    messages = Recording()
    with pytest.raises(RunError, match=r"(?s)could not be copied from .*No such file.*absent"):
        copies.send(source, messages, ["summary.json", "absent"])
    with pytest.raises(StopIteration):
        receive(target, messages)
    assert contents(target) == {"summary.json": b"earlier"}


def test_a_run_folder_that_is_a_link_is_copied(source, target, tmp_path):
    (tmp_path / "latest").symlink_to(source)
    receive(target, sent(tmp_path / "latest"))
    assert contents(target) == contents(source)


@pytest.mark.parametrize("name", ["../../outside/file", "{outside}/file", "held/file"])
def test_nothing_is_written_outside_the_folder(tmp_path, target, name):
    (outside := tmp_path / "outside").mkdir()
    (target / "held").symlink_to(outside)
    pieces = [json.dumps([name.format(outside=outside), 0o644]).encode(), b"text", b"", b""]
    with pytest.raises(RunError, match="could not be written"):
        receive(target, [{"kind": "piece", "data": piece, "crc": zlib.crc32(piece)} for piece in pieces])
    assert not list(outside.iterdir())
