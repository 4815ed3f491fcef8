"""A full disk, a cut-off record and text that would command a terminal."""

import shutil
import subprocess

import pytest

from runner.errors import InputError
from runner.records.folder import StoredRun
from runner.records.terminal.console import Console
from tests.support.resume_parts import released_run

TITLE = "\x1b]0;title\x07"


@pytest.mark.slow
@pytest.mark.parametrize(("logger", "size"), [("wandb", 40), ("tensorboard", 36), ("none", 28)])
def test_a_full_disk_gives_one_message(launch, tmp_path, logger, size):
    (disk := tmp_path / "disk").mkdir()
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size}k tmpfs {disk} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    failed = launch(f"logger={logger}", folder=disk / "run", prefix=on_a_small_disk).wait(1)
    assert failed.output.count("No space left on device") == failed.output.count("Error") == 1, failed.output
    assert "Traceback" not in failed.output and "goes on" not in failed.output


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
def test_a_cut_off_record_is_named(command, name):
    path = released_run().folder / name
    whole = path.read_bytes()
    for length in range(0, len(whole) - 1, 23):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"The {name} of run "):
            StoredRun("run", "run")
    path.write_bytes(whole[: whole.index(b"\n", len(whole) // 2) + 1])
    for line in ("export run out", "evaluate run", "rerun run", "resume=run", "plan resume=run", "verify resume=run"):
        assert f"The {name} of run " in command(*line.split(), code=2).stderr


def test_an_escape_in_an_override_is_shown_as_text(command):
    for line in ([f"data.path='{TITLE}.csv'", "data=table", "data.target=y"], [f"{TITLE}=1"], ["runs", TITLE]):
        output = command(*line, code=2).output
        assert r"\x1b" in output and "\x1b" not in output and "\x07" not in output


def test_an_escape_in_a_columns_name_is_shown_as_text(train, tmp_path):
    (tmp_path / "t.csv").write_text(f"x,a{TITLE}\x9b2J,y\n" + "".join(f"{row},1,{row / 7}\n" for row in range(40)))
    output = train("data=table", "data.path=t.csv", "data.target=absent", code=2).output
    assert r"\x1b]0;title\x07" in output and not {"\x1b", "\x07", "\x9b"} & set(output)


def test_the_console_keeps_other_text_as_it_is(capsys):
    Console().say("naïve\t語\\\r\nb\rc\u202ed")
    assert capsys.readouterr().out == "naïve\t語\\\r\n" + r"b\rc\u202ed" + "\n"
