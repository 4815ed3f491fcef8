"""The user's loaders, limits and settings hold, as they do under the stock Trainer."""

import json
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from torch.utils.data import DataLoader, WeightedRandomSampler

from runner.config.composition.compose import Composer
from runner.errors import InputError
from runner.resume.stored import resumed_job
from tests.support.layouts import parameter_server
from tests.support.runs import ddp
from tests.support.user_code.lightning_code import projects

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Scored(projects.Classifier):
    """Neither value is a mean over rows, so each depends on which rows share a batch."""

    def validation_step(self, batch, batch_idx):
        scores = self(batch[0])[:, 0]
        self.log("psnr", -10 * (scores - batch[1]).square().mean().log10())
        self.log("rank", 1 / (scores >= scores[0]).sum().double())


class Loaders(projects.Data):
    def __init__(self, val="ones"):
        super().__init__()
        self.val = val

    def train_dataloader(self):
        return DataLoader(self.train_rows, 8)

    def val_dataloader(self):
        settings = {
            "ones": {"batch_size": 1},
            "tens": {"batch_size": 10, "drop_last": True},
            "classes": {"batch_sampler": [[0, 5, 7], [1], [2, 3, 4, 20, 9]]},
        }
        return DataLoader(self.val_rows, **settings[self.val])


class Weighted(projects.Data):
    def train_dataloader(self):
        sampler = WeightedRandomSampler(torch.ones(60), 32, generator=torch.Generator().manual_seed(5))
        return DataLoader(self.train_rows, 8, sampler=sampler)


class Curriculum(projects.Classifier):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.sampler.weights[: 10 * (self.current_epoch + 1)] *= 3

    def on_train_batch_end(self, outputs, batch, batch_idx):
        sampler = self.trainer.train_dataloader.sampler
        sampler.weights = sampler.weights.roll(7)


def project(model, data, *more):
    return [f"model._target_={__name__}.{model}", f"data._target_={__name__}.{data}", "trainer.precision=64", *more]


def stock(kind, data, **limits):
    torch.manual_seed(0)
    trainer = pl.Trainer(accelerator="cpu", precision="64-true", num_sanity_val_steps=0, **QUIET, **limits)
    trainer.fit(kind(), data)
    return trainer


def assert_same_weights(run, trainer):
    assert run.summary["steps"] == trainer.global_step
    # In float64 the two differ only in the order of a sum.
    torch.testing.assert_close(run.weights, trainer.lightning_module.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("val", "limits", "layout"),
    [
        ("ones", {"max_epochs": 1, "max_steps": 100}, []),
        ("tens", {"max_epochs": 3, "max_steps": 11}, ddp(2)),
        ("classes", {"max_steps": 88, "limit_val_batches": 2}, []),
    ],
)
def test_the_loaders_and_the_limits_are_those_of_stock_lightning(train, val, limits, layout):
    trainer = stock(Scored, Loaders(val), **limits)
    (logged,) = trainer.validate(trainer.lightning_module, Loaders(val), verbose=False)
    settings = [f"trainer.{key}={value}" for key, value in limits.items()]
    run = train(*project("Scored", "Loaders", f"+data.val={val}", *settings, *layout))

    assert_same_weights(run, trainer)
    # Lightning may keep a logged value in float32.
    assert {name: run.metrics[name] for name in logged} == pytest.approx(logged, rel=1e-6)
    assert run.config["batch"] == {
        "size": 8,
        "slices": 8,
        "slicing": "networks",
        "collate": "slices",
        "shuffle": False,
        "eval_rows": "loader",
    }
    assert run.summary["global_batch"] == 8 and "dataloader" not in run.stderr


def test_a_recipe_that_sets_the_usual_values_wins_over_the_loaders(train):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nbatch: {size: 64, shuffle: true, eval_rows: 5}")
    run = train(*project("Scored", "Loaders", "experiment=mine"))

    assert run.config["batch"].items() >= {"size": 64, "slices": 8, "shuffle": True, "eval_rows": 5}.items()
    assert run.summary["steps"] == 10


@pytest.mark.slow
def test_verify_takes_its_layouts_from_the_loader_and_plan_refuses_what_training_would(command):
    experiment = project("Scored", "Loaders", "trainer.accelerator=cpu")

    assert "A batch has 8 rows" in command("verify", "--steps=2", *experiment).stdout
    assert "optimizer=adam" in command("plan", *experiment, "optimizer=adam", code=2).stderr


def test_a_length_in_steps_replaces_one_in_epochs_and_stored_runs_keep_theirs(train):
    run = train("model=linear", "trainer.max_epochs=1")
    steps = run.summary["steps"]

    def limits(*overrides):
        trainer = resumed_job(Composer(), str(run.folder), overrides)[1].config["trainer"]
        return trainer["max_epochs"], trainer["max_steps"]

    assert limits("trainer.max_steps=null") == (1, None)
    assert limits("trainer.max_steps=1000") == (None, 1000)
    config = run.config
    config["trainer"]["max_steps"] = 1000
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert limits("trainer.max_epochs=2") == (2, 1000)
    with pytest.raises(InputError, match=f"gives {steps} steps.*raise both"):
        limits("trainer.max_steps=2000")

    # As release 0.2 stored a run with both.
    summary = {key: value for key, value in run.summary.items() if key not in ("ends_at_first_limit", "unset")}
    (run.folder / "summary.json").write_text(json.dumps(summary | {"total_steps": 1000}))
    assert limits() == limits("trainer.max_epochs=1") == (None, 1000)
    composer = Composer(config_name=str(run.folder / "config.yaml"))
    assert composer.job(composer.compose([])).config["trainer"]["max_epochs"] is None


def test_settings_that_the_module_makes_void_are_refused(train):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults: [{override /scheduler: cosine}]\ntask: {class_weights: [1, 2, 3]}"
    )
    run = train(*project("Scored", "Loaders", "experiment=mine", "optimizer.lr=0.5"), code=2)

    for words in ("optimizer.lr=0.5", "scheduler=cosine", "task.class_weights=[1", "++model.lr=${optimizer.lr}"):
        assert words in run.stderr
    assert not run.folder.exists()


def test_a_setting_that_the_config_passes_on_is_not_void():
    composer = Composer()
    overrides = project("Scored", "Loaders", "optimizer=adam", "optimizer.lr=0.5", "+model.lr=${optimizer.lr}")

    assert composer.job(composer.compose(overrides)).chosen == {}


@pytest.mark.filterwarnings("ignore")
def test_a_hook_changes_the_samplers_weights_on_any_layout_and_across_a_resume(train, command):
    experiment = project("Curriculum", "Weighted")
    whole = train(*experiment, "trainer.max_epochs=4")
    assert_same_weights(whole, stock(Curriculum, Weighted(), max_epochs=4))

    parts = train(*experiment, "trainer.max_steps=6", *ddp(2), "trainer.loader_workers=1")
    command(f"resume={parts.folder}", "trainer.max_steps=8", "trainer.nodes=1", "trainer.loader_workers=0")
    command(f"resume={parts.folder}", "trainer.max_epochs=4", "trainer.loader_workers=1")

    assert parts.fingerprint == whole.fingerprint and parts.summary["exact"] and whole.summary["exact"]


@pytest.mark.slow
def test_a_parameter_server_refuses_such_a_hook(train):
    assert (
        "set_epoch"
        in train(*project("Curriculum", "Weighted", "batch.slicing=step"), *parameter_server(2), code=2).stderr
    )
