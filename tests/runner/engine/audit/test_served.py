"""State that is served trains as in a plain loop, and where slicing changes the training, the run says so."""

import pytest
import torch
import torch.nn.functional as F

from runner.engine.lightning.datamodule import Loaded
from runner.schedule import is_audited
from tests.support.oracle import ROUNDING, batches, plain_loop
from tests.support.runs import ddp
from tests.support.user_code import zoo
from tests.support.user_code.parts import Plain, choice, own, points

STEPS = ["batch.size=16", "batch.slices=4", "batch.shuffle=false", "trainer.max_steps=6", "trainer.precision=64"]
STEPS += ["batch.slicing=step"]


@pytest.mark.parametrize("arguments", [{}, {"how": "data", "first_step": 3}], ids=["at once", "late"])
def test_a_teacher_moves_once_a_step(train, arguments):
    run = train(own("model", zoo.Teacher, **arguments), own("data", zoo.rows), *STEPS, *ddp(2))
    torch.manual_seed(0)
    model = zoo.Teacher(**arguments).double()
    optimizer = torch.optim.SGD(model.student.parameters(), 0.1)
    for step, (inputs, targets) in enumerate(batches(zoo.rows()["train"], 16, 6)):
        if step >= model.first_step:
            model.follow()
        logits = model.student(inputs.double())
        optimizer.zero_grad()
        (F.cross_entropy(logits, targets) + F.mse_loss(logits, model.teacher(inputs.double()))).backward()
        optimizer.step()
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=ROUNDING)
    assert run.summary["exact"]
    assert ("Restarting" in run.stderr) == bool(arguments)


@pytest.mark.parametrize("model", [zoo.Clamps, zoo.MaxNorm])
def test_a_constraint_in_the_forward_pass_equals_a_plain_loop(train, model):
    run = train(own("model", model), own("data", zoo.rows), *STEPS)
    torch.manual_seed(0)
    expected = model().double()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for inputs, targets in batches(zoo.rows()["train"], 16, 6):
        optimizer.zero_grad()
        F.cross_entropy(expected(inputs.double()), targets).backward()
        optimizer.step()
    torch.testing.assert_close(run.weights, expected.state_dict(), rtol=0, atol=ROUNDING)
    assert "Warning" not in run.output


def test_slices_that_write_different_values_give_their_mean_and_a_warning(train):
    run = train(own("model", zoo.Prototypes), own("data", zoo.rows), *STEPS, "trainer.max_steps=1", "batch.slices=3")
    expected = 0.1 * zoo.rows()["train"].tensors[0][:16].double().mean(0)
    torch.testing.assert_close(run.weights["centre"], expected, rtol=0, atol=ROUNDING)
    assert "write different values to the parameter centre" in run.stderr


def test_the_audit_leaves_even_a_counter_as_it_was(train):
    run = train(own("model", zoo.Ramps), own("data", zoo.rows), *STEPS, "batch.slices=1", "trainer.max_steps=3")
    model, _ = plain_loop(zoo.Ramps, lambda weights: torch.optim.SGD(weights, 0.1), zoo.rows()["train"], 16, 3)
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=ROUNDING)


def test_a_buffer_that_adds_up_rows_is_named_with_its_rule(train):
    warnings = train(own("model", zoo.Tally), own("data", zoo.rows), *STEPS).stderr
    assert "The buffer seen differs from that of a loop over whole batches" in warnings
    assert "Evaluation changes the buffer seen" in warnings


def test_a_hooks_change_to_the_data_reaches_loader_workers(train):
    halves = choice("callbacks", {"halves": {"_target_": f"{zoo.__name__}.HalvesTheNoise"}})
    experiment = [own("model", Plain), own("data", zoo.Module), *STEPS]
    fingerprints = [
        train(*experiment, *more).fingerprint for more in ([halves, "trainer.loader_workers=1"], [halves], [])
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_data_sees_the_real_epoch(train):
    experiment = [own("model", Plain), *STEPS, "trainer.log_every_n_steps=1"]
    scaled, plain = (train(own("data", zoo.Module, reads_epoch=reads), *experiment).records for reads in (True, False))
    same = [ours["train/loss"] == theirs["train/loss"] for ours, theirs in zip(scaled, plain, strict=True)]
    assert same == [True] * 3 + [False] * 3


def test_a_random_split_in_setup_keeps_the_test_rows_apart():
    torch.manual_seed(0)
    splits = Loaded(zoo.SplitsAtRandom(), lambda batch: None, streaming=None)
    assert sorted([*splits["train"].indices, *splits["test"].indices]) == list(range(85))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("sum", "a sum over rows"), ("tokens", "other than rows, such as tokens"), ("negatives", "couple rows")],
)
def test_a_loss_that_slicing_changes_is_reported_with_both_values(train, kind, cause):
    run = train(own("model", zoo.Objective, kind=kind), own("data", points, rows=64), *STEPS, "batch.size=64")
    torch.manual_seed(0)
    model, (inputs, targets) = zoo.Objective(kind).double(), points(64)["train"].tensors
    whole = model.loss(inputs.double(), targets).item()
    sliced = (
        sum(model.loss(*part).item() for part in zip(inputs.double().split(16), targets.split(16), strict=True)) / 4
    )
    found = run.summary["slicing_changes_objective"]
    assert (found["whole_loss"], found["sliced_loss"]) == pytest.approx((whole, sliced), abs=ROUNDING)
    assert all(text in run.stderr for text in (f"{whole:.6g}", f"{sliced:.6g}", cause))


def test_a_loss_that_is_merely_random_is_not_reported(train):
    run = train(own("model", zoo.Objective, kind="noisy"), own("data", zoo.rows), *STEPS)
    assert "slicing_changes_objective" not in run.summary


def test_audits_grow_apart():
    assert [count for count in range(1, 5000) if is_audited(count)] == [1, 2, 16, 256, 4096]
