"""A user's Lightning project, as overrides and under the stock Trainer."""

import json
import multiprocessing
import os
import runpy
import sys
from dataclasses import dataclass, field

import pytest
import pytorch_lightning as pl
import torch
from hydra.utils import instantiate
from pytorch_lightning.loggers import Logger
from torch.nn.parameter import is_lazy

QUIET = {
    "log_every_n_steps": 1,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class History(Logger):
    name = version = ""

    def __init__(self):
        self.values = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)

    def log_hyperparams(self, *_, **__):
        pass


@dataclass
class Project:
    model: str = "Classifier"
    data: str = "Data"
    model_settings: dict = field(default_factory=dict)
    data_settings: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    callback: dict | None = None
    slices: int | None = None
    is_random: bool = False
    metrics: dict = field(default_factory=dict)
    samples: int | None = None
    module: str = "projects"

    @property
    def nodes(self):
        callback = self.callback and self.callback | {
            "_target_": f"pytorch_lightning.callbacks.{self.callback['_target_']}"
        }
        return {
            "model": {
                "_target_": f"tests.support.user_code.lightning_code.{self.module}.{self.model}",
                **self.model_settings,
            },
            "data": {
                "_target_": f"tests.support.user_code.lightning_code.{self.module}.{self.data}",
                **self.data_settings,
            },
            "callbacks.own": callback or {},
            "trainer": {"max_epochs": 3, "precision": "64-true", **self.trainer},
        }

    @property
    def overrides(self):
        def written(value):
            if isinstance(value, dict):
                return "{" + ",".join(f"{key}:{inner}" for key, inner in value.items()) + "}"
            return "null" if value is None else value

        settings = [
            f"++{group}.{key}={written(value)}" for group, node in self.nodes.items() for key, value in node.items()
        ]
        return [*settings, "trainer.log_every_n_steps=1", *([f"batch.slices={self.slices}"] if self.slices else [])]

    def under_stock_lightning(self):
        nodes = self.nodes
        torch.manual_seed(0)
        model = instantiate(nodes["model"])
        first = {name: value.double() for name, value in model.state_dict().items() if not is_lazy(value)}
        callbacks = [instantiate(nodes["callbacks.own"], _convert_="all")] if self.callback else []
        settings = {"num_sanity_val_steps": 0, **nodes["trainer"], **QUIET, "sync_batchnorm": False}
        trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, logger=History(), **settings)
        trainer.fit(model, None if self.data == self.model else instantiate(nodes["data"]))
        last = model.state_dict()
        assert not first or any(
            name not in last or not torch.equal(value, last[name].double()) for name, value in first.items()
        )
        return last, trainer.callback_metrics, trainer.logger.values


def resumed(command, run, *layout):
    """As if it had been killed just before its last checkpoint."""
    max((run.folder / "checkpoints").glob("step-*")).unlink()
    (run.folder / "summary.json").write_text(json.dumps(run.summary | {"status": "interrupted"}))
    again = command(f"resume={run.folder}", *layout, folder=run.folder)
    assert "Resuming from step 0" not in again.stdout
    return again


def assert_as_stock(run, project):
    weights, logged, history = project.under_stock_lightning()
    # In float64 the two differ only in the order of sums.
    torch.testing.assert_close(run.weights, weights, rtol=0, atol=1e-9)
    expected = {name: float(value) for name, value in logged.items() if name.startswith("val_")}
    if not project.callback and "max_steps" not in project.trainer and "check_val_every_n_epoch" not in project.trainer:
        # Lightning keeps what it logs in float32.
        assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    return history


def run_script(folder, *arguments):
    """As `python` would, in a fork of a process that has imported Lightning."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning.pytorch", __name__])
    process = context.Process(target=_run_script, args=(folder, list(map(str, arguments))))
    process.start()
    process.join(180)
    assert process.exitcode == 0


def _run_script(folder, arguments):
    os.chdir(folder)
    torch.set_num_threads(1)
    sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
    runpy.run_path(arguments[0], run_name="__main__")
