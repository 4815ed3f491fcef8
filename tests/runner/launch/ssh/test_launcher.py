"""Tasks that are started by a command other than ssh, on this host."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.stand_ins.clusters import LOCAL_SSH
from tests.support.user_code.faulty.faults import faulty

CLUSTER = ["cluster=ssh", "cluster.hosts=[a]", f"cluster.command=[sh,'{LOCAL_SSH}']"]


@pytest.mark.slow
def test_a_run_is_copied_both_ways_although_a_login_script_prints(train, command, tmp_path, monkeypatch):
    there = tmp_path / "there"
    there.mkdir()
    monkeypatch.setenv("LOGIN", r"printf 'Welcome\n{}\n\377 no end of line'; (sleep 2; printf late) &")
    first = train(*CLUSTER, f"cluster.workdir={there}", "trainer.max_steps=2")
    assert "with a copy here" in first.stdout
    assert (first.folder / "weights.pt").read_bytes() == (there / first.folder.name / "weights.pt").read_bytes()

    shutil.rmtree(there / first.folder.name)
    resumed = command(f"resume={first.folder}", "trainer.max_steps=4", folder=first.folder)
    assert "Resuming from step 2" in resumed.stdout
    assert resumed.fingerprint == train("trainer.max_steps=4").fingerprint


@pytest.mark.slow
def test_the_first_host_prints_a_command_that_works_at_the_launcher(train, monkeypatch):
    monkeypatch.setattr("sys.argv", ["/env/bin/lockstep"])
    failed = train(*CLUSTER, *faulty("raises", step=2), "trainer.checkpoint_every_n_steps=1", code=1)
    assert "Resume it with: lockstep resume=" in failed.stderr


def test_a_host_of_the_first_release_is_refused_by_name(train, monkeypatch):
    said = '\n{"kind": "ping"}\n\n{"kind": "hello", "protocol": 2, "connection": []}\n'
    monkeypatch.setenv("LOGIN", f"printf '{said}'; cat >/dev/null; exit")
    assert "host a has a different release of Lockstep" in train(*CLUSTER, code=2).stderr


def test_a_launcher_of_the_first_release_can_read_our_hello():
    env = {**os.environ, "SSH_CONNECTION": "10.0.0.9 50000 10.0.0.1 22"}
    remote = [sys.executable, "-m", "runner.launch.remote"]
    printed = subprocess.run(remote, input=b'{"kind": "ping"}\n', capture_output=True, env=env, timeout=60).stdout
    hello = json.loads(printed.strip().splitlines()[0])
    assert hello.pop("protocol") > 2
    assert hello == {"kind": "hello", "launcher": "10.0.0.9", "host": "10.0.0.1"}


def test_a_command_that_fails_is_shown_with_its_last_words(train, monkeypatch):
    monkeypatch.setenv("LOGIN", "echo Permission denied >&2; exit 255")
    failed = train(*CLUSTER, code=1)
    assert "host a could not start its task: ssh ended with status 255.\n  | Permission denied" in failed.stderr
