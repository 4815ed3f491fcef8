import csv
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch

from runner.engine.lightning.effects.attributes import Attributes
from tests.support.layouts import parameter_server
from tests.support.runs import REPOSITORY, ddp
from tests.support.user_code.lightning_code.lightning_parts import Bare, Full, Points

PARTS = "tests.support.user_code.lightning_code.lightning_parts"
HERE = "tests.runner.engine.lightning.test_lightning"
SETTINGS = ["batch.size=16", "batch.shuffle=false", "batch.eval_rows=5", "trainer.log_every_n_steps=1"]
STEP = "batch.slicing=step"
SERVER = [*parameter_server(2), STEP]


def project(model, *more):
    return [f"model._target_={PARTS}.{model}", f"data._target_={PARTS}.Points", *SETTINGS, *more]


class Shifting(Bare):
    """One hook changes the batch in place, and the other returns a new one."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        batch["x"] += 1
        return batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "x": -batch["x"]}

    def test_step(self, batch):
        self.log("input", batch["x"].mean())

    def predict_step(self, batch):
        return batch["x"][:, 0]


class OnlyWarmsUp:
    def __init__(self, factor):
        pass

    def apply(self, base):
        return replace(base, warmup_from=0, warmup_steps=2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layout", "loader"),
    [(ddp(3), "plain"), (SERVER, "drop_last"), pytest.param([*ddp(2), "parity=fast"], "plain", marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_project_trains_and_logs_as_under_stock_lightning(train, layout, loader):
    model, data = Full(), Points(loader)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, precision="64-true", num_sanity_val_steps=0, **quiet)
    trainer.fit(model, data)
    fitted = {name: float(value) for name, value in trainer.callback_metrics.items()}
    (tested,) = trainer.test(model, data, verbose=False)

    run = train(*project("Full", f"+data.loader={loader}", "trainer.max_epochs=2", "trainer.precision=64"), *layout)

    # In float64 the two differ only in the order of sums.
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=1e-10)
    assert run.summary["steps"] == trainer.global_step
    # Lightning keeps what it logs in float32.
    expected = {name: value for name, value in fitted.items() if name != "train_acc"}
    assert {name: run.records[-1][name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert {"train_acc_step", "train_acc_epoch", "mean_loss", "val_median", "val_MulticlassRecall"} < expected.keys()
    assert run.metrics["test_loss"] == pytest.approx(tested["test_loss"], abs=1e-6)
    assert run.metrics["val_auroc"] == pytest.approx(fitted["val_auroc"], abs=1e-6)
    assert (run.summary["lr"], run.summary["exact"]) == (0.05, "parity=fast" not in layout)


@pytest.mark.slow
def test_a_project_resumed_mid_epoch_on_servers_has_the_same_bits_and_logs(train, command):
    full = project("Full", "+model.dropout=0.3", "trainer.precision=64", STEP)
    unbroken = train(*full, "trainer.max_steps=6")
    first = train(*full, "trainer.max_steps=5", "trainer.checkpoint_every_n_steps=4", *ddp(2))
    max((first.folder / "checkpoints").glob("step-*")).unlink()  # As if it had been killed after step 4.

    resumed = command(f"resume={first.folder}", "trainer.max_steps=6", *SERVER, folder=first.folder)

    assert "Resuming from step 4" in resumed.stdout
    assert (resumed.fingerprint, resumed.metrics) == (unbroken.fingerprint, unbroken.metrics)
    for name in ("train_acc_epoch", "mean_loss"):
        assert resumed.records[-1][name] == unbroken.records[-1][name]


def test_a_warm_up_does_not_replace_the_modules_own_scheduler(train):
    result = train(*project("Full"), f"scaling._target_={HERE}.OnlyWarmsUp", code=2)

    assert "Full's own scheduler" in result.stderr


@pytest.mark.slow
def test_predictions_see_the_batch_transfer_hooks_once(train, command, tmp_path):
    run = train(f"model._target_={HERE}.Shifting", f"data._target_={PARTS}.Points", *SETTINGS, "trainer.max_steps=1")
    command("evaluate", run.folder, "--predictions", "out.csv")

    data = Points()
    data.setup("test")
    expected = [-(2 * x[0].item() + 1) for x, _ in data.rows[58:]]  # The data's own hook doubles first.
    with (tmp_path / "out.csv").open() as file:
        # The run computes in float32.
        assert [float(row["prediction"]) for row in csv.DictReader(file)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("step", "stray"),
    [
        (lambda items: items.append(4), False),
        (lambda items: (items.append(4), items.pop(0)), True),
        (lambda items: items.__setitem__(0, 4), True),
        (lambda items: items.clear(), True),
    ],
    ids=["appends", "slides", "replaces", "clears"],
)
def test_a_list_that_steps_append_to_may_not_be_changed_otherwise(step, stray):
    module, named = Bare(), []
    module.window = [1, 2, 3]

    attributes = Attributes(module, named.append)
    attributes.gather({"window": []})

    with attributes.of_slice():
        step(module.window)

    assert named == (["window"] if stray else [])


@pytest.mark.slow
def test_what_hooks_do_reaches_workers_and_a_resumed_run(train, command):
    habits = [f"{group}._target_={PARTS}.Habits" for group in ("model", "data")] + [*SETTINGS, STEP]
    single = train(*habits, "trainer.max_steps=5")
    first = train(*habits, "trainer.max_steps=3", *ddp(2))
    resumed = command(f"resume={first.folder}", "trainer.max_steps=5", *SERVER, folder=first.folder)

    assert (resumed.fingerprint, resumed.metrics) == (single.fingerprint, single.metrics)
    assert resumed.summary["exact"]
    assert {record["input"] for record in resumed.records} == {2}
    assert [resumed.metrics[name] for name in ("rows", "best", "constant")] == [32, 8, 1]
    assert resumed.records[1]["rows"] == 32
    assert resumed.metrics["val_loss_epoch"] == resumed.metrics["val_loss"]
    assert "self.logger.experiment" in single.stderr


def test_nothing_is_ignored_in_silence(train):
    run = train(*project("Bare", "+model.trait=counts", "trainer.max_steps=2"), "batch.size=8", STEP)

    assert "self.calls" in run.stdout and "self._tally" in run.stdout
    assert (run.summary["exact"], run.summary["lr"]) == (False, 0.1)


def test_linear_scaling_warms_up_the_modules_own_rate(train):
    scaling = ["scaling=linear", "scaling.factor=2", "scaling.warmup_steps=2", "trainer.max_steps=3"]

    assert [record["lr"] for record in train(*project("Bare"), *scaling).records] == pytest.approx([0.1, 0.15, 0.2])


@pytest.mark.slow
def test_the_guides_commands_give_one_fingerprint(command, tmp_path):
    shutil.copytree(REPOSITORY / "examples/lightning_project", tmp_path, dirs_exist_ok=True)
    guide = (REPOSITORY / "docs/guides/code/lightning.md").read_text()
    assert (tmp_path / "conf/experiment/project.yaml").read_text() in guide

    outputs = [
        command(*shlex.split(line)).stdout for line in re.findall(r"^lockstep (?!.* -- )([^#\n]*)", guide, re.MULTILINE)
    ]

    assert "3 replicas" in outputs[1]
    assert outputs[-1].lower().startswith("identical")
