"""Projects that import lightning. Here that is the real package, and in a training process our alias."""

import importlib.util
import sys
from pathlib import Path

import pytest

import runner
from tests.support.runs import REPOSITORY, call, ddp

PARTS = "tests.support.user_code.lightning_code.both_packages"
DATA = [f"data._target_={PARTS}.Points", "batch.size=16", "batch.shuffle=false", "trainer.precision=64"]
PROJECT = [f"model._target_={PARTS}.Line", *DATA, f"callbacks.halving._target_={PARTS}.Halving", "trainer.max_epochs=3"]
INSTALLED = Path(importlib.util.find_spec("pytorch_lightning").origin).parents[1]


@pytest.fixture
def without_lightning(tmp_path):
    """Runs a script whose site-packages has everything else."""
    others = tmp_path / "site-packages"
    others.mkdir()
    for entry in INSTALLED.iterdir():
        if entry.name.partition("-")[0] != "lightning":
            (others / entry.name).symlink_to(entry)
    path = [str(REPOSITORY), *(str(others) if entry == str(INSTALLED) else entry for entry in sys.path)]
    return lambda script: call(sys.executable, "-c", f"import sys; sys.path[:] = {path!r}\n{script}", cwd=tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_project_trains_as_under_its_own_trainer_which_can_take_the_result(train, command):
    import lightning as L
    import torch

    from tests.support.user_code.lightning_code.both_packages import Halving, Line, Points

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    torch.manual_seed(0)
    stock = Line()
    L.Trainer(max_epochs=3, precision=64, callbacks=[Halving()], **quiet).fit(stock, Points())

    run = train(*PROJECT, *ddp(2), "trainer.loader_workers=1")

    last = run.folder / "checkpoints/step-000000006.ckpt"
    loaded = runner.load(run.folder)
    assert type(loaded) is Line and L.LightningModule.__module__ == "lightning.pytorch.core.module"
    # In float64 the two differ only in the order of a sum.
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=1e-12)
    torch.testing.assert_close(Line.load_from_checkpoint(last).layer.weight, stock.layer.weight.float())
    assert run.fingerprint in command("evaluate", run.folder).stdout


def test_load_reads_a_data_module_of_the_real_package(train):
    run = train(f"model._target_={PARTS}.for_the_task", *DATA, "trainer.max_steps=1")

    assert runner.load(run.folder).weight.equal(run.weights["weight"])


@pytest.mark.slow
def test_the_package_need_not_be_installed(without_lightning):
    without_lightning(f"""
import importlib.util, runner
summary = runner.run({[*PROJECT, "logger=none", "trainer.accelerator=cpu"]!r})
assert importlib.util.find_spec("lightning") is None and "torch" not in sys.modules
model = runner.load(summary["folder"])
import lightning.pytorch.profilers.simple, pytorch_lightning.profilers
assert isinstance(model, pytorch_lightning.LightningModule)
assert lightning.pytorch.profilers.simple.SimpleProfiler is pytorch_lightning.profilers.SimpleProfiler
""")


@pytest.mark.slow
def test_every_name_of_the_real_package_leads_to_its_twin():
    script = """
import sys, importlib, lightning as real
names = [name for name in sys.modules if name.startswith(("lightning.pytorch", "lightning.fabric"))]
from runner.internals.lightning_alias import alias_always
alias_always()
import lightning, pytorch_lightning
assert sorted(lightning.__all__) == sorted(real.__all__) and lightning.Trainer is pytorch_lightning.Trainer
for name in names:
    twin = name.replace("lightning.pytorch", "pytorch_lightning").replace("lightning.fabric", "lightning_fabric")
    assert importlib.import_module(name) is sys.modules[twin], name
assert pytorch_lightning.__version__ == real.__version__
print(len(names))
"""
    assert int(call(sys.executable, "-c", script, cwd=REPOSITORY)) > 200


@pytest.mark.parametrize("file", ["lightning.py", "lightning/__init__.py"])
def test_a_users_own_module_of_that_name_is_left_alone(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("print('thunder')")
    script = (
        f"import sys; sys.path.insert(1, {str(REPOSITORY)!r});"
        "from runner.internals.lightning_alias import alias_always; alias_always(); import lightning"
    )

    assert call(sys.executable, "-c", script, cwd=tmp_path) == "thunder\n"
