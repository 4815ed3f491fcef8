import torch
import torch.nn.functional as F

from runner.engine.step.precision import Precision
from tests.support.oracle import batches, history
from tests.support.runs import ddp
from tests.support.user_code import parts
from tests.support.user_code.parts import own

STEPS = 12
OVERFLOWING = ["trainer.precision=16-mixed", "batch.size=16", "batch.shuffle=false", "optimizer.lr=0.01"]


def overflowing():
    data = own("data", parts.points, rows=32, spread=5.0)
    return [own("model", parts.Plain), data, *OVERFLOWING, f"trainer.max_steps={STEPS}", "trainer.log_every_n_steps=1"]


def test_overflows_are_skipped_as_by_a_grad_scaler(train):
    torch.manual_seed(0)
    model, scaler, scales = parts.Plain(1), torch.amp.GradScaler("cpu"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for inputs, targets in batches(parts.points(32, 5.0)["train"], 16, STEPS):
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scales[0] > scales[-2] == scales[-1]
    run = train(*overflowing(), "batch.slices=1")
    assert history(run, "loss_scale") == scales
    # One slice runs the same kernels, and every factor is a power of two.
    torch.testing.assert_close(dict(run.weights), dict(model.state_dict()), rtol=0, atol=0)


def test_replicas_agree_on_an_overflow(train):
    one, three = train(*overflowing()), train(*overflowing(), *ddp(3))
    assert history(one, "loss_scale") == history(three, "loss_scale")
    assert len(set(history(one, "loss_scale"))) > 1
    assert one.fingerprint == three.fingerprint


def test_the_scale_grows_as_a_grad_scalers_does():
    ours, scaler = Precision("16-mixed", torch.device("cpu")), torch.amp.GradScaler("cpu")
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0)
    scaler.scale(weight)
    for step in range(2020):
        weight.grad = torch.tensor([torch.inf if step == 10 else 1.0])
        scaler.step(optimizer)
        scaler.update()
        ours.update_scale(step == 10)
        assert ours.scale == scaler.get_scale()
    assert ours.scale == 2**16
