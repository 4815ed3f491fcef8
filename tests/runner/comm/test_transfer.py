import random
from pathlib import Path

import pytest

from runner.comm import receive_files, send_files
from runner.comm.channel import MAX_DATA_BYTES
from runner.comm.transfer import FileReceiver, sending


@pytest.mark.parametrize("size", [0, 1, MAX_DATA_BYTES, 2 * MAX_DATA_BYTES + 1])
def test_files_of_any_size_arrive_in_pieces_that_a_channel_carries(tmp_path, size):
    contents = {name: random.Random(name).randbytes(size) for name in ("a", "below/b")}
    (tmp_path / "source/below").mkdir(parents=True)
    for name, content in contents.items():
        (tmp_path / "source" / name).write_bytes(content)
    pieces = []
    send_files(tmp_path / "source", [tmp_path / "source" / name for name in contents], pieces.append)
    receive_files(tmp_path / "target", iter(pieces).__next__)

    assert max(map(len, pieces)) <= MAX_DATA_BYTES
    assert {name: (tmp_path / "target" / name).read_bytes() for name in contents} == contents


def test_a_file_that_fails_midway_leaves_the_earlier_one_and_does_not_spoil_the_next(tmp_path):
    (tmp_path / "best.ckpt").write_bytes(b"earlier")
    receiver = FileReceiver(tmp_path)
    with pytest.raises(TypeError, match="cannot be saved"), sending(Path("best.ckpt"), receiver.take) as file:
        file.write(bytes(3 * MAX_DATA_BYTES))
        raise TypeError("this cannot be saved")
    receiver.abandon()
    with sending(Path("end.ckpt"), receiver.take) as file:
        file.write(b"later")

    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "best.ckpt": b"earlier",
        "end.ckpt": b"later",
    }
