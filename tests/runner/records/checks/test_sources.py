"""The user's files lie outside git. Each edit keeps a file's size and time, which is all that Python's cache checks."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.layouts import parameter_server
from tests.support.resume_parts import contents, plant, resume, small
from tests.support.runs import DEADLINE, ddp
from tests.support.stand_ins.clusters import Cluster

slow = pytest.mark.slow

NET = """
from pathlib import Path
from torch import nn
from runner.engine import Process
from tests.support.resume_parts import Stoppable

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Tanh(), Stoppable((8,), 3))

    def forward(self, rows):
        if self.training and Process.current.step >= 2:
            from parts.late import SCALE
            rows = SCALE * rows
        if self.training and Process.current.step == 3 and Path("edited.py").exists():
            Path("edited.py").replace("net.py")
        return super().forward(rows)
"""
LONGER, FORCED = "trainer.max_steps=6", "resume_changed_code=true"


def write_project(folder=Path()):
    (folder / "parts").mkdir(parents=True)
    files = {"net.py": NET, "parts/__init__.py": "", "parts/late.py": "SCALE = 2\n", "unused.py": "A = 1\n"}
    for name, text in files.items():
        (folder / name).write_text(text)


def edit(name, old, new):
    path, times = Path(name), os.stat(name)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def experiment(*overrides):
    return ["model._target_=net.Net", *(one for one in small(*overrides) if not one.startswith("model="))]


@pytest.fixture
def project(command):
    write_project()
    return lambda *overrides: experiment("trainer.max_steps=4", *overrides)


@pytest.mark.slow
def test_changed_code_is_refused_by_its_file_unless_forced(train, command, project):
    run = train(*project())
    assert {"net", "parts.late"} <= run.summary["sources"].keys() and "unused" not in run.summary["sources"]
    same, unbroken = train(*project()), train(*experiment(LONGER))
    edit("unused.py", "1", "2")
    assert resume(command, same, LONGER).summary["exact"] and same.fingerprint == unbroken.fingerprint

    edit("net.py", "Tanh", "ReLU")
    before = contents(run.folder)
    refusal = resume(command, run, LONGER, code=2).stderr
    assert "in net.py." in refusal and FORCED in refusal and contents(run.folder) == before
    assert "in net.py." in command("evaluate", run.folder).stderr

    resume(command, run, LONGER, FORCED)
    assert (run.summary["exact"], run.summary["inexact_because"]) == (
        False,
        ["the code changed during the run, in net.py"],
    )
    assert run.fingerprint != unbroken.fingerprint
    resume(command, run, "trainer.max_steps=7")  # The new code is now the run's.
    resume(command, run, "trainer.max_steps=8", FORCED)
    edit("net.py", "ReLU", "GELU")
    assert "in net.py." in resume(command, run, "trainer.max_steps=9", code=2).stderr


@pytest.mark.parametrize("layout", [[], parameter_server(1), pytest.param(ddp(2), marks=slow)], ids=["1", "ps", "ddp"])
def test_a_file_that_only_a_step_imports_is_checked_before_the_resume_starts(train, command, project, layout):
    run = train(*project(*layout))
    before = contents(run.folder)
    edit("parts/late.py", "2", "3")
    assert "in parts/late.py." in resume(command, run, LONGER, "strategy=single", code=2).stderr
    Path("parts/late.py").unlink()
    assert "in parts/late.py." in resume(command, run, LONGER, code=2).stderr
    assert contents(run.folder) == before


@slow
def test_files_that_a_loader_worker_imports_or_that_are_loaded_by_path_count(train, command):
    Path("rows.py").write_text(
        "import importlib.util, uuid, torch\n"
        "spec = importlib.util.spec_from_file_location(uuid.uuid4().hex, 'by_path.py')\n"
        "spec.loader.exec_module(importlib.util.module_from_spec(spec))\n"
        "class Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 8\n"
        "    def __getitem__(self, row):\n"
        "        if torch.utils.data.get_worker_info(): import in_worker\n"
        "        return torch.ones(2), row % 2\n"
        "def data(): return {'train': Rows()}\n"
    )
    for name in ("by_path.py", "in_worker.py"):
        Path(name).write_text("A = 1\n")
    run = train("data._target_=rows.data", "batch.size=4", "trainer.max_steps=2", "trainer.loader_workers=1")
    resume(command, run, "trainer.max_steps=3", "trainer.loader_workers=0")
    for name in ("by_path.py", "in_worker.py"):
        edit(name, "1", "2")
    assert "in by_path.py, in_worker.py." in resume(command, run, LONGER, code=2).stderr


def test_a_restart_is_checked_too(train, command, project):
    Path("edited.py").write_text(NET.replace("Tanh", "ReLU"))
    plant("kill", 4)
    run = train(*project("trainer.max_restarts=1", "trainer.checkpoint_every_n_steps=2"), code=2)
    assert "in net.py." in run.stderr and (run.summary["status"], run.summary["exact"]) == ("failed", True)
    edit("net.py", "ReLU", "Tanh")
    assert resume(command, run).summary["exact"] and run.fingerprint == train(*project()).fingerprint


@slow
def test_a_run_that_saved_no_weights_starts_afresh_with_the_mended_code(train, command, project):
    edit("parts/late.py", "2", "x")
    run = train(*project(), code=1)
    edit("parts/late.py", "x", "2")
    assert "starts afresh" in resume(command, run).stderr
    assert run.summary["exact"] and run.fingerprint == train(*project()).fingerprint


@slow
def test_a_project_may_move_and_change_its_line_breaks(train, command, tmp_path, monkeypatch):
    write_project(tmp_path / "first")
    monkeypatch.chdir("first")
    run = train(*experiment("trainer.max_steps=4"))
    monkeypatch.chdir(shutil.move(tmp_path / "first", tmp_path / "second"))
    Path("net.py").write_bytes(NET.replace("\n", "\r\n").encode())
    assert resume(command, run, LONGER).summary["exact"]


@pytest.mark.parametrize("layout", [[], pytest.param(ddp(2), marks=slow)], ids=["1", "ddp"])
def test_a_model_of_another_width_is_refused_and_the_summary_stays(train, command, project, layout):
    run = train(*project())
    edit("net.py", "8", "9")
    before = contents(run.folder)
    assert "in net.py." in resume(command, run, LONGER, code=2).stderr
    refusal = resume(command, run, LONGER, FORCED, *layout, code=2).stderr
    assert "  0.weight has the shape (8, 4) there, and (9, 4) here" in refusal
    assert contents(run.folder) == before


@slow
def test_a_modules_new_rate_is_not_recorded_over_the_checkpoints(train, command):
    Path("net.py").write_text(
        "import pytorch_lightning as pl, torch\n"
        "class Net(pl.LightningModule):\n"
        "    def __init__(self): super().__init__(); self.line = torch.nn.Linear(4, 1)\n"
        "    def training_step(self, batch): return self.line(batch[0]).square().mean()\n"
        "    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.25)\n"
    )
    run = train(*(one for one in experiment("trainer.max_steps=2") if not one.startswith("optimizer")))
    edit("net.py", "0.25", "0.01")
    assert "keeps its checkpoint's 0.25" in resume(command, run, LONGER, FORCED).stderr
    assert {run.summary["lr"], *(record["lr"] for record in run.records)} == {0.25}

    edit("net.py", "self.parameters()", "[self.line.bias]")
    before = contents(run.folder)
    assert "no longer fits the optimizer" in resume(command, run, "trainer.max_steps=7", FORCED, code=2).stderr
    assert contents(run.folder) == before


def test_compare_names_the_files_that_differ(train, command, project):
    first = train(*project())
    edit("net.py", "Tanh", "ReLU")
    second, other_seed = train(*project()), train(*project("seed=1"))
    assert "Different code, in net.py." in command("compare", first.folder, second.folder).stdout
    assert "net.py" in command("compare", first.folder, other_seed.folder, "--json", "both.json").stdout
    assert list(json.loads(Path("both.json").read_text())["sources"]) == ["net.py"]
    assert "net.py" not in command("compare", second.folder, other_seed.folder).stdout


def test_a_sweep_that_is_continued_with_other_code_says_so(command, project):
    sweep = ["-m", *project("logger=none", "trainer.accelerator=cpu", "hydra.sweep.dir=sweep")]
    assert "different code" not in command(*sweep, "seed=0,1").stderr
    edit("net.py", "Tanh", "ReLU")
    assert "the jobs ran different code, in net.py." in command(*sweep, "seed=0,1,2").stderr


@slow
def test_loading_a_model_from_other_code_warns(train, project):
    run = train(*project())
    edit("net.py", "Tanh", "ReLU")
    code = f"import runner; runner.load({str(run.folder)!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=DEADLINE, check=True)
    assert "code that differs from the run's, in net.py." in done.stderr


@slow
@pytest.mark.parametrize("change", [None, ("net.py", "Tanh", "ReLU"), ("parts/late.py", "2", "3")], ids=str)
def test_hosts_with_other_folders_agree_unless_a_file_differs(launch, tmp_path, change):
    for index in range(2):
        write_project(tmp_path / f"worker-{index}")
    if change:
        edit(tmp_path / "worker-1" / change[0], *change[1:])
    settings = ["model._target_=net.Net", "data._target_=tests.support.user_code.parts.points", "strategy=ddp"]
    cluster = Cluster(launch, tmp_path, [*settings, "batch.size=8", "batch.slices=2"], worker=2)
    run, _ = (task.wait(1 if change else 0) for task in [cluster.start("worker", index) for index in range(2)])
    if change:
        assert ("different code" if change[0] == "net.py" else "code that differs") in run.stderr
        assert f"in {change[0]}.\nGive every host the same files" in run.stderr
    # A file that is imported while loading is compared before the first step, and a later one only after its use.
    assert run.summary["exact"] == (not change or change[0] == "net.py")
    if change and change[0] == "net.py":
        assert not run.records
