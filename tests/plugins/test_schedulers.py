import pytest
import torch
from torch.optim import lr_scheduler

from runner.config.build import build
from runner.engine.assembly.optimizers import with_horizon
from tests.support.user_code.plugin_parts import choices

SCHEDULERS = choices("scheduler")


def schedule(name, **settings):
    return build("scheduler", with_horizon(SCHEDULERS[name] | settings, 20))


def torch_rates(make, steps, lr=1.0):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(rates, abs=1e-12)  # torch's are recursive, so they gather float64 rounding.


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("warmup", [0, 4, 20, 30])
def test_warms_up_evenly_then_never_rises(name, warmup):
    rates = list(map(schedule(name, warmup_steps=warmup), range(300)))
    assert rates[:warmup] == [(step + 1) / warmup for step in range(warmup)]
    assert rates[warmup] == 1 and rates[-1] >= 0
    assert rates[warmup:] == sorted(rates[warmup:], reverse=True)


def test_cosine_is_torchs():
    expected = torch_rates(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.1), 21)
    assert list(map(schedule("cosine", floor=0.1), range(21))) == expected


def test_step_is_torchs():
    expected = torch_rates(lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.3), 20)
    assert list(map(schedule("step", step_size=3, gamma=0.3), range(20))) == expected


def test_a_run_uses_the_rates_of_torchs_warm_up_and_cosine(train):
    def make(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, 1 / 4, 1, 3), lr_scheduler.CosineAnnealingLR(optimizer, 8)]
        return lr_scheduler.SequentialLR(optimizer, parts, [4])

    run = train("scheduler=cosine", "scheduler.warmup_steps=4", "trainer.max_steps=12", "trainer.log_every_n_steps=1")
    assert [record["lr"] for record in run.records] == torch_rates(make, 12, lr=0.1)
