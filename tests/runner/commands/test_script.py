"""The `lockstep` command."""

import os
import subprocess
import sys
import tomllib

import pytest

from tests.support.runs import DEADLINE, REPOSITORY


@pytest.fixture
def shell(tmp_path):
    """Runs bash in tmp_path, with the script that an installer makes from pyproject.toml."""
    entry = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]["lockstep"]
    module, function = entry.split(":")
    script = tmp_path / "bin/lockstep"
    script.parent.mkdir()
    script.write_text(f"#!{sys.executable}\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n")
    script.chmod(0o755)
    env = {**os.environ, "PATH": f"{script.parent}{os.pathsep}{os.environ['PATH']}"}
    return lambda text: subprocess.run(
        ["bash", "-c", text], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=DEADLINE
    )


@pytest.mark.slow
def test_a_users_module_comes_before_an_installed_one_as_under_python_m(shell, tmp_path):
    (tmp_path / "plotly.py").write_text("from runner.plugins.scaling import Fixed as Mine\n")
    done = shell("lockstep plan scaling._target_=plotly.Mine")
    assert done.returncode == 0 and "global 64 rows" in done.stdout, done.stderr


def test_bash_completes_through_the_installed_function(shell):
    typed = "export COMP_LINE='lockstep pl'; COMP_CWORD=1; hydra_bash_completion; echo ${COMPREPLY[@]}"
    assert shell(f'eval "$(lockstep -sc install=bash)"; {typed}').stdout == "plan\n"


@pytest.mark.parametrize(
    "line,expected",
    [
        ("lockstep r", "runs rerun resume= resume_changed_code= resume_step="),
        ("lockstep plan model=c", "model=cnn"),
        ("lockstep rerun outputs/a strategy=d", "strategy=ddp"),
        ("lockstep verify --steps 3 optimizer=adam optimizer.e", "optimizer.eps="),
        ("lockstep -m seed=0,1 optimizer.l", "optimizer.lr="),
        ("lockstep rerun ", ""),
        ("lockstep runs m", ""),
        ("lockstep seed=[ m", ""),
    ],
)
def test_completion_knows_commands_choices_and_keys(command, monkeypatch, line, expected):
    monkeypatch.setenv("COMP_LINE", line)
    assert command("-sc", "query=bash").output.split() == expected.split()
