import json
import subprocess
from itertools import pairwise

import pytest

from tests.support.runs import DEADLINE, ddp


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=DEADLINE).stdout.strip()


def test_a_resume_names_its_other_code_and_its_clock_goes_on(train, command, tmp_path):
    source = tmp_path / "notes.txt"
    source.write_bytes(b"one\n")
    git("init")
    git("add", source.name)
    git("commit", "-m", "First")
    source.write_bytes(b"two \xff\n")
    run = train("trainer.max_steps=3", "trainer.log_every_n_steps=1")
    first = run.summary["code"]
    assert first["commit"] == git("rev-parse", "HEAD") and first["diff_hash"]
    assert {record["waiting_share"] for record in run.records} == {0}

    git("apply", "--reverse", run.folder / "code.diff")
    assert source.read_bytes() == b"one\n"
    assert "different code" in command(f"resume={run.folder}", "trainer.max_steps=5").stderr
    assert (run.summary["code"], run.summary["earlier_code"]) == ({**first, "diff_hash": None}, [first])
    assert [path.name for path in run.folder.glob("*.diff")] == [f"code-{first['diff_hash']}.diff"]
    assert len(run.records) == 5
    for before, line in pairwise([{"seconds": 0, "samples": 0}, *run.records]):
        rate = (line["samples"] - before["samples"]) / (line["seconds"] - before["seconds"])
        assert line["samples_per_second"] == pytest.approx(rate, rel=1e-4)  # The clock's large values round.


def test_the_time_before_a_kill_counts(train, command):
    run = train("trainer.max_steps=2")
    # As a kill after 1,000 s leaves the folder: the summary is still the one that was written at the start.
    (run.folder / "summary.json").write_text(json.dumps(run.summary | {"status": "running", "seconds": 0.0}))
    (run.folder / "metrics.jsonl").write_text(json.dumps(run.records[-1] | {"seconds": 1000.0}) + "\n")
    command(f"resume={run.folder}", "trainer.max_steps=4")
    assert 1000 < run.records[-1]["seconds"] <= run.summary["seconds"] < 1000 + DEADLINE


def test_replicas_wait_and_a_plain_folder_has_no_code(train, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    run = train("debug=smoke", *ddp(2))
    assert [0 < record["waiting_share"] < 1 for record in run.records] == [True] * 3
    assert run.summary["code"] is None and not (run.folder / "code.diff").exists()
