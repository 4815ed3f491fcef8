"""A kernel with no deterministic form is named, wherever it is called and whatever is done to warnings."""

import logging
import warnings

import pytest
import pytorch_lightning as pl
import torch

from tests.support.runs import ddp
from tests.support.user_code import parts
from tests.support.user_code.parts import choice, own

SERVER = ["strategy=parameter_server"]


def scatter(hiding):
    """put_ has no deterministic form on any device."""
    with warnings.catch_warnings(record=hiding == "record"):
        if hiding == "handler":
            logging.captureWarnings(True)
        elif hiding == "list":
            warnings.filters = [("ignore", None, Warning, None, 0)]
        elif hiding != "record":
            warnings.simplefilter(hiding)
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


class Model(parts.Plain):
    def __init__(self, hiding):
        super().__init__()
        self.hiding = hiding

    def forward(self, inputs):
        scatter(self.hiding)
        return super().forward(inputs)


class Optimizer(torch.optim.SGD):
    def __init__(self, params, lr, hiding):
        super().__init__(params, lr)
        self.hiding = hiding

    def step(self, closure=None):
        loss = super().step(closure)
        scatter(self.hiding)
        return loss


class Hook(pl.Callback):
    def __init__(self, hiding):
        self.hiding = hiding

    def on_train_end(self, trainer, module):
        if trainer.global_rank == trainer.world_size - 1:
            scatter(self.hiding)


class Rows(parts.Noisy):
    def __getitem__(self, row):
        if torch.utils.data.get_worker_info():
            scatter("ignore")
        return super().__getitem__(row)


def rows():
    return {"train": Rows()}


class Warns(parts.Plain):
    def __init__(self):
        super().__init__()
        warnings.filterwarnings("ignore", "unwanted")
        warnings.warn("unwanted news", stacklevel=1)
        warnings.warn("wanted news", stacklevel=1)


class Switches(parts.Plain):
    def __init__(self, scatters):
        super().__init__()
        self.scatters = scatters
        torch.set_deterministic_debug_mode("default")
        torch.backends.cudnn.benchmark = True

    def forward(self, inputs):
        torch.use_deterministic_algorithms(False)
        assert not torch._C._get_cudnn_benchmark()
        if self.scatters:
            scatter("default")
        torch.use_deterministic_algorithms(True)
        return super().forward(inputs)


@pytest.mark.parametrize(
    ("caller", "hiding", "layout"),
    [
        ("model", "ignore", []),
        ("optimizer", "ignore", []),
        ("optimizer", "record", SERVER),
        ("optimizer", "error", []),
        ("hook", "ignore", ddp(2)),
        ("hook", "handler", []),
        ("hook", "list", []),
        ("data", "ignore", ["trainer.loader_workers=1"]),
    ],
)
def test_it_trains_and_is_named(train, caller, hiding, layout):
    model = own("model", Model, hiding=hiding) if caller == "model" else own("model", parts.Plain)
    more = {
        "optimizer": [own("optimizer", Optimizer, lr=0.1, hiding=hiding)],
        "hook": [choice("callbacks", {"mine": {"_target_": f"{__name__}.Hook", "hiding": hiding}})],
    }
    data = own("data", rows if caller == "data" else parts.points)
    summary = train(model, data, *more.get(caller, []), *layout, "trainer.max_steps=2").summary

    assert (summary["steps"], summary["exact"]) == (2, False)
    assert summary["inexact_because"] == ["the kernel put_ has no deterministic form"]


@pytest.mark.parametrize("scatters", [True, False])
def test_switching_determinism_off_hides_no_kernel_and_flags_no_sound_model(train, scatters):
    run = train(own("model", Switches, scatters=scatters), own("data", parts.points), "trainer.max_steps=2")

    assert run.summary["inexact_because"] == ["the kernel put_ has no deterministic form"] * scatters
    assert run.stderr.count("use_deterministic_algorithms(False) has no effect") == 1


def test_other_warnings_follow_the_users_filters(train):
    run = train(own("model", Warns), own("data", parts.points), "trainer.max_steps=1")
    log = "".join(path.read_text() for path in (run.folder / "logs").iterdir())

    assert "UserWarning: wanted news" in log and "unwanted" not in log
    assert run.summary["exact"]
