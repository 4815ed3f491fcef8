import pytest
import torch

from tests.support.layouts import on_layouts
from tests.support.oracle import history
from tests.support.user_code import parts
from tests.support.user_code.parts import callbacks, own


@on_layouts(2)
def test_checkpoints_and_rates_are_recorded_once(train, layout):
    chosen = callbacks(ModelCheckpoint={"monitor": "val/loss"}, LearningRateMonitor={"logging_interval": "step"})
    schedule = ["scheduler=step", "scheduler.step_size=2", "trainer.log_every_n_steps=1", "trainer.max_epochs=2"]
    run = train(own("data", parts.points), "batch.size=16", chosen, *schedule, *layout)
    assert history(run, "step") == [1, 2, 3, 4, 5, 6]
    assert history(run, "lr-SGD") == history(run, "lr") == pytest.approx([0.1, 0.1, 0.05, 0.05, 0.025, 0.025])
    first, second = history(run, "val/loss")
    assert second < first
    (file,) = run.folder.parent.rglob("epoch=*.ckpt")
    assert file.is_relative_to(run.folder)
    saved = torch.load(file, weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, {f"model.{name}": value for name, value in run.weights.items()}, rtol=0, atol=0)


@on_layouts(2)
def test_early_stopping_ends_a_run_inside_an_epoch(train, layout):
    stalled = ["optimizer.lr=0", "trainer.validate_every_n_steps=2", "callbacks=early_stopping"]
    run = train(*stalled, *layout)
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 8)  # One score, and a patience of 3.
    assert run.metrics["test/samples"] == 360
