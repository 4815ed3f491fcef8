"""Installed plugins: the example in an environment of its own, and faulty ones on the import path."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.runs import REPOSITORY, call

LINEAR = "_target_: runner.plugins.models.MLP\nhidden: [{}]\ndropout: 0.0\nbatch_norm: false\n"


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Lays a package out as pip would."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def plugin(name, files):
        metadata = {
            f"{name}-1.dist-info/METADATA": f"Name: {name}\nVersion: 1\n",
            f"{name}-1.dist-info/entry_points.txt": f"[lockstep.plugins]\nmain = {name}.conf\n",
        }
        for path, text in {**metadata, **{f"{name}/{path}": text for path, text in files.items()}}.items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text)

    return plugin


def test_the_users_folder_comes_before_plugins_and_those_before_built_ins(plugin, command, tmp_path):
    plugin("hiding", {"conf/model/mlp.yaml": LINEAR.format(77)})
    assert "- 77" in command("--cfg", "job").stdout
    assert "model=mlp comes from the plugin hiding" in command("plan").stderr
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mlp.yaml").write_text(LINEAR.format(88))
    assert "- 88" in command("--cfg", "job").stdout
    assert "hiding" not in command("plan").stderr


def test_a_clash_stops_only_the_runs_that_choose_it(plugin, command):
    for name in ("first", "second"):
        plugin(name, {"conf/model/wide.yaml": LINEAR.format(9)})
    assert "model=wide is offered by the plugins first and second" in command("plan", "model=wide", code=2).stderr
    assert command("plan").stderr == ""


def test_a_plugins_code_runs_only_when_it_is_chosen(plugin, command):
    files = {"__init__.py": "1 / 0", "conf/schemas.py": "", "conf/model/odd.yaml": "_target_: faulty.Net"}
    plugin("faulty", files)
    assert "odd" in command("--help").stdout
    assert command("plan").stderr == ""
    message = command("plan", "model=odd", code=2).stderr
    assert "The plugin faulty is broken" in message and "ZeroDivisionError" in message


def test_an_entry_point_that_names_nothing_is_reported(plugin, command):
    plugin("hollow", {})
    assert "The plugin hollow is ignored" in command("plan").stderr


@pytest.mark.slow
def test_the_example_installs_trains_on_ddp_and_passes_its_tests(tmp_path):
    source = shutil.copytree(REPOSITORY / "examples/plugin", tmp_path / "source")  # Building writes beside it.
    python = tmp_path / "venv/bin/python"
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    (site,) = (tmp_path / "venv/lib").glob("python*/site-packages")
    (site / "lockstep.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")

    chosen = ["model=gated", "sharding=blocks", "strategy=ddp", "trainer.nodes=2", "trainer.max_steps=3"]
    assert "blocks of 16" in call(python, "-m", "runner", *chosen, "logger=none", "hydra.run.dir=run", cwd=tmp_path)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["replicas"], summary["plan"]) == (2, "blocks of 16")
    assert summary["parameters"] == (64 + 1) * 128 + (64 + 1) * 10

    wrong = [python, "-X", "importtime", "-m", "runner", "model=gated", "model.width=0"]
    refused = subprocess.run(wrong, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert refused.returncode == 2 and "model.width=0 is not valid" in refused.stderr
    assert " torch\n" not in refused.stderr

    assert " passed" in call(python, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'runs'}", cwd=source)
