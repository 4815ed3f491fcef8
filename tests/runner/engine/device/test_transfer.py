"""No slice waits for its device. A meta tensor has no values, so on that device every such wait raises."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import MeanSquaredError

from runner.config.build import build
from runner.engine import Contributor, Data, Splits, Work, on_host
from runner.engine.lightning.effects.side_effects import SideEffects
from runner.engine.lightning.task_learner import TaskLearner
from runner.engine.step.precision import Precision
from tests.support.user_code.plugin_parts import choices

META = torch.device("meta")
SLICES = 4
CLASSES = torch.tensor([0, 1, -100, 1] * SLICES)
STANDARDISED = torch.tensor([0.5, -1, float("nan"), 2] * SLICES)


@pytest.mark.parametrize(
    ("name", "settings", "targets"),
    [
        ("classification", {}, CLASSES.abs() % 2),
        ("classification", {"class_weights": [1, 2]}, CLASSES),
        ("classification", {"loss": {"_target_": "torch.nn.BCEWithLogitsLoss"}}, CLASSES),
        ("regression", {}, STANDARDISED),
    ],
)
def test_the_device_is_first_waited_for_after_the_last_slice(name, settings, targets):
    rows = TensorDataset(torch.ones(len(targets), 3), targets)
    data = Data(Splits({"train": rows}, encoding={"target": {"mean": 0, "scale": 1}}))
    task = build("task", choices("task")[name] | settings, data=data)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, task.num_outputs))
    learner = TaskLearner(model, task, optimizers=None)
    learner.module.to(META)
    backward_passes = []
    model[0].weight.register_hook(backward_passes.append)
    work = Work(0, 0, np.split(np.arange(len(rows)), SLICES), lambda numbers, *_: data.train.fetch(numbers, 0))

    with pytest.raises(NotImplementedError, match="meta tensor"):
        Contributor(learner, Precision(32, META), 0, lambda: None).contribute(work, range(SLICES))
    assert len(backward_passes) == SLICES


def test_what_a_lightning_step_leaves_behind_stays_on_the_device():
    module = pl.LightningModule()
    module.error, module.outputs = MeanSquaredError().to(META), []
    values = torch.ones(3, device=META)

    with SideEffects(module, on_stray_change=pytest.fail).of_slice(training=True, rows=3) as traces:
        module.error.update(values, values)
        module.outputs.append(values)
        module.log("mean", values.mean())

    states = traces.extra["states"][".error"]
    assert all(kept.is_meta for kept in (*states[".total"], *traces.extra["items"]["outputs"], traces.logged["mean"]))


def test_a_tensor_that_was_changed_on_the_device_is_read_from_there():
    (moved,) = Precision(32, META).prepare([CLASSES])
    assert torch.equal(on_host(moved), CLASSES)
    moved[0] = -100
    with pytest.raises(NotImplementedError, match="meta tensor"):
        on_host(moved)
