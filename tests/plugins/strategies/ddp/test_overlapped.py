"""What parity=fast counts as waiting. The replicas' clocks jump by years, so that real time has no say."""

import time

import pytest
import torch
from torch import nn

from runner.internals.torch import after_backward
from tests.support.runs import ddp
from tests.support.user_code import parts
from tests.support.user_code.parts import own

JUMP = 1e8


class Slow(nn.Sequential):
    def __init__(self, width, slow):
        super().__init__(nn.Linear(4, width), nn.Linear(width, 3))
        self.slow, self.jumps = slow, []
        time.monotonic = lambda real=time.monotonic: real() + JUMP * len(self.jumps)

    def forward(self, inputs):
        hidden = self[0](inputs)
        if torch.is_grad_enabled():
            # DDP waits for its sums among the callbacks that follow the last gradient.
            hidden.register_hook(lambda _: self.jump() if self.slow == "backward" else after_backward(self.jump))
        return self[1](hidden)

    def jump(self):
        self.jumps.append(None)


@pytest.mark.parametrize("width", [pytest.param(8, id="over the mesh"), pytest.param(2**16, id="over Gloo")])
@pytest.mark.parametrize(("slow", "share"), [("backward", 0), ("sum", 1)])
def test_the_sum_is_waiting_and_the_backward_pass_is_not(train, width, slow, share):
    model, steps = own("model", Slow, width=width, slow=slow), ["trainer.max_steps=3", "trainer.log_every_n_steps=1"]
    run = train(model, own("data", parts.points), *ddp(2), "parity=fast", "batch.slicing=step", *steps)

    assert [record["waiting_share"] for record in run.records] == pytest.approx([share] * 3, abs=1e-4)
