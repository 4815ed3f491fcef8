"""Users' whole scripts, under `lockstep -- SCRIPT` and under Python."""

import csv
import io
import json
import re
import shutil
import time
from pathlib import Path

import pytest
import torch

from tests.support import wandb_files
from tests.support.runs import REPOSITORY, ddp
from tests.support.stand_ins.clusters import LOCAL_SSH
from tests.support.stock import resumed, run_script

SCRIPTS = REPOSITORY / "tests/support/scripts"
ARGUMENTS = {
    "with_argparse": ["--epochs", "3"],
    "configured/cli": ["fit", "--config", SCRIPTS / "configured/cli.yaml"],
    "configured/with_hydra": ["model.lr=${rate}"],
    "four_devices": ["4"],
}
AS_STOCK = (
    *("with_argparse", "old_package", "best_checkpoint", "configured/with_hydra", "two_fits", "same_trainer"),
    *("from_checkpoint", "four_devices", "gan", "folds", "own_hooks", "stream", "fast_dev_run"),
)


@pytest.fixture
def script(command, tmp_path, monkeypatch):
    """script("name", "seed=1") runs it in a new folder, which holds its own files and the run folder `run`."""

    def script(name, *overrides, arguments=None, code=0, action=()):
        folder = tmp_path / f"in-{len(list(tmp_path.glob('in-*')))}"
        folder.mkdir()
        monkeypatch.chdir(folder)
        path = name if isinstance(name, Path) else SCRIPTS / f"{name}.py"
        given = ARGUMENTS.get(name, []) if arguments is None else arguments
        place = "hydra.sweep.dir=run" if "-m" in overrides else "hydra.run.dir=run"
        logger = [] if any(item.startswith("logger=") for item in overrides) else ["logger=none"]
        return command(*action, place, *logger, *overrides, "--", path, *given, code=code, folder=folder / "run")

    return script


@pytest.fixture
def written(tmp_path):
    def written(text):
        path = tmp_path / "own.py"
        path.write_text(f"import sys\nsys.path.append({str(SCRIPTS)!r})\nfrom parts import *\n{text}\n")
        return path

    return written


def under_python(tmp_path, name, arguments):
    (folder := tmp_path / "stock").mkdir()
    run_script(folder, SCRIPTS / f"{name}.py", *arguments)
    return folder


def files(folder):
    """TensorBoard names its files by the time."""
    found = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return sorted(re.sub(r"tfevents.*", "", name) for name in found if not name.startswith("run/"))


def fingerprints(run):
    return [json.loads(path.read_text())["fingerprint"] for path in sorted(run.folder.rglob("summary.json"))]


def assert_same_result(folder, expected):
    ours, theirs = (torch.load(one / "result.pt") for one in (folder, expected))
    # In float64 the weights differ only in the order of sums. Lightning keeps what it logs in float32.
    torch.testing.assert_close(ours.pop("weights"), theirs.pop("weights"), rtol=0, atol=1e-9)
    for name in theirs.keys() & {"metrics", "scores", "again", "outputs", "predictions", "lr"}:
        torch.testing.assert_close(ours.pop(name), theirs.pop(name), rtol=0, atol=1e-6)
    assert ours == theirs


@pytest.mark.parametrize("name", ["configured/cli", *(pytest.param(name, marks=pytest.mark.slow) for name in AS_STOCK)])
def test_a_script_leaves_what_it_leaves_under_python_on_any_layout(script, tmp_path, name):
    stock = under_python(tmp_path, name, ["1"] if name == "four_devices" else ARGUMENTS.get(name, []))
    one, three = script(name), script(name, *ddp(3))

    for run in (one, three):
        assert_same_result(run.folder.parent, stock)
        assert files(run.folder.parent) == files(stock)
        assert run.summary["exact"]
        for text in stock.glob("*.txt"):
            assert (run.folder.parent / text.name).read_text() == text.read_text()
    assert all(fingerprints(one)) and fingerprints(one) == fingerprints(three)


def test_its_logger_and_its_checkpoint_hold_what_lightning_gives_them(script, tmp_path):
    stock, run = under_python(tmp_path, "with_argparse", []), script("with_argparse", *ddp(2), arguments=[])

    def logged(folder):
        with (folder / "logs/lightning_logs/version_0/metrics.csv").open() as file:
            return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]

    torch.testing.assert_close(logged(run.folder.parent), logged(stock), rtol=0, atol=1e-6)
    ours, theirs = (torch.load(folder / "final.ckpt") for folder in (run.folder.parent, stock))
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"])
    assert run.metrics["val_loss"] == pytest.approx(logged(stock)[-2]["val_loss"], abs=1e-6)


@pytest.mark.parametrize("strategy", ["fsdp", "parameter_server"])
def test_the_script_goes_on_with_a_whole_module_under_any_strategy(script, tmp_path, strategy):
    stock = under_python(tmp_path, "with_argparse", ["--summed"])
    run = script("with_argparse", f"strategy={strategy}", "trainer.nodes=2", arguments=["--summed"])

    assert_same_result(run.folder.parent, stock)
    assert run.fingerprint == script("with_argparse", arguments=["--summed"]).fingerprint
    ours, theirs = (torch.load(folder / "final.ckpt") for folder in (run.folder.parent, stock))
    torch.testing.assert_close(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"])


def test_a_replica_that_is_killed_in_the_second_fit_costs_neither_the_first_nor_a_bit(script, command, tmp_path):
    unbroken = script("two_fits")
    assert unbroken.stdout.count("Between the fits.") == 1
    (tmp_path / "kill").touch()
    run = script("two_fits", *ddp(3), "trainer.max_restarts=1")

    assert fingerprints(run) == fingerprints(unbroken)
    assert "restarts" not in run.summary and json.loads((run.folder / "fit-2/summary.json").read_text())["restarts"]
    assert_same_result(run.folder.parent, unbroken.folder.parent)

    failed = script("two_fits", *ddp(2), code=1)
    history = failed.records
    assert fingerprints(command("resume=run", folder=failed.folder)) == fingerprints(unbroken)
    assert failed.records == history
    assert "fit-2" in command("runs", ".").stdout
    Path("result.pt").unlink()
    assert "Reproduced" in command("rerun", "run/fit-2", "hydra.run.dir=again").stdout


@pytest.mark.slow
def test_both_fits_are_copied_to_and_from_another_host(script, command, tmp_path):
    unbroken, there = script("two_fits"), tmp_path / "there"
    there.mkdir()
    ssh = ["cluster=ssh", "cluster.hosts=[a,b]", f"cluster.command=[sh,'{LOCAL_SSH}']", f"cluster.workdir={there}"]
    (tmp_path / "kill").touch()
    failed = script("two_fits", "strategy=ddp", *ssh, code=1)
    assert [path.name for path in Path.cwd().iterdir()] == ["run"]
    assert fingerprints(failed) == [None, unbroken.fingerprint]

    shutil.rmtree(there / "run")  # The copy here is enough.
    resumed = command("resume=run/fit-2", folder=failed.folder)
    assert "Resuming from step" in resumed.stdout
    assert fingerprints(resumed) == fingerprints(unbroken)
    assert_same_result(there, unbroken.folder.parent)
    (there / "result.pt").unlink()
    assert "Reproduced" in command("rerun", "run/fit-2", "hydra.run.dir=again", *ssh, "strategy=ddp").stdout


def test_an_unseeded_script_resumes_and_is_verified(script, command):
    run = script("unseeded")
    first = run.fingerprint
    Path("result.pt").unlink()

    assert resumed(command, run, *ddp(3)).fingerprint == first
    assert script("unseeded", "seed=1").fingerprint != first
    assert "Steps" in command("plan", "--", SCRIPTS / "unseeded.py").stdout
    before = files(Path.cwd())
    command("verify", "--", SCRIPTS / "unseeded.py")
    assert files(Path.cwd()) == before


def test_our_settings_win_and_a_sweep_passes_its_values(script, command):
    run = script("with_argparse", "trainer.max_epochs=1", "batch.size=32")
    assert run.summary["steps"] == 3
    Path("result.pt").unlink()
    assert command("resume=run", "trainer.max_epochs=2", folder=run.folder).summary["steps"] == 6

    sweep = script("with_argparse", "-m", "+lr=0.1", "seed=7", arguments=["--lr", "${lr}"])
    assert fingerprints(sweep) == [script("with_argparse", arguments=["--lr", "0.1"]).fingerprint]
    assert script("with_argparse", "seed=8").summary["init_fingerprint"] != run.summary["init_fingerprint"]


ENSEMBLE = """
class Shows(Classifier):
    def training_step(self, batch, index):
        print("Rows", batch[0].sum().item())
        return super().training_step(batch, index)

for seed in (5, 5, 7):
    print("Seed", L.seed_everything(seed))
    L.Trainer(max_steps=1, logger=False).fit(Shows(), loader(shuffle=True))
"""


def test_each_fit_has_an_order_of_its_own_and_overruled_seeds_stay_apart(script, written):
    output = script(written(ENSEMBLE), "seed=1").stdout

    assert re.findall(r"Seed (\d)", output) == ["1", "1", "3"]
    assert len(set(re.findall(r"Rows (.*)", output))) == 3


def test_its_own_wandb_run_is_the_only_one(script):
    run = script("with_wandb", "logger=wandb", *ddp(3))

    (only,) = run.folder.parent.rglob("offline-run-*")
    found = wandb_files.overview(only)
    assert found["summary"]["fingerprint"] == run.fingerprint and "val_loss" in found["summary"]
    assert found["config"]["lockstep"]["nodes"] == 3
    assert [len(wandb_files.table(only, f"batch_{index}")["data"]) for index in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("print(1)", "Trainer"),
        ("L.Trainer(overfit_batches=1).fit(Classifier(), loader())", "overfit_batches"),
        ("L.Trainer(strategy='deepspeed')", "strategy=deepspeed"),
        ("L.Trainer(val_check_interval='00:00:00:01').fit(Classifier(), loader())", "val_check_interval"),
        ("L.Trainer(precision='16-true').fit(Classifier(), loader())", "precision"),
        ("L.pytorch.tuner.Tuner(L.Trainer()).lr_find(Classifier(), loader())", "LearningRateFinder"),
        ("L.Trainer(devices=2).fit(Classifier(), DataLoader(rows(), batch_sampler=[[0, 1]]))", "2 devices"),
    ],
)
def test_what_cannot_be_honoured_is_named(script, written, text, named):
    run = script(written(text), code=2)

    assert named in run.stderr and "Traceback" not in run.stderr and not run.folder.exists()


def test_a_script_that_only_evaluates_makes_no_run(script, written):
    run = script(written("L.Trainer(logger=False).test(Classifier(), loader())"), *ddp(2))

    assert "test_loss" in run.stdout and not run.folder.exists()


STOPS = """
class Stops(Classifier):
    def training_step(self, batch, index):
        answer = 6 * 7
        if self.global_step == 1:
            {}
        return super().training_step(batch, index)

L.Trainer(max_steps=3).fit(Stops(), loader())
"""


class SlowTypist(io.StringIO):
    def readline(self):
        time.sleep(6 * (self.tell() == 0))
        return super().readline()


def test_a_breakpoint_takes_input_for_longer_than_the_timeout(script, written, monkeypatch):
    monkeypatch.setattr("sys.stdin", SlowTypist("p answer, len(batch[1])\ncontinue\n"))
    run = script(written(STOPS.format("breakpoint()")), *ddp(2), "trainer.timeout=3")

    assert "(42, 16)" in run.stdout and run.stdout.count("(Pdb)") == 2 and run.summary["steps"] == 3


def test_the_debugger_opens_in_the_users_frame_where_the_run_raises(script, written, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("p answer + 1\nquit\n"))
    path = written(STOPS.format("self.net[0](batch[0].T)"))

    assert "(Pdb) 43" in script(path, *ddp(2), "debug=pdb", code=1).stdout
    assert re.search(r'File "(.*?)"', script(path, code=1).stderr.partition("Traceback")[2])[1] == str(path)
