"""Asynchronous updates and dropped slices, read off a model whose weights count what was applied."""

import pytest
import torch

from tests.support.layouts import parameter_server
from tests.support.oracle import history
from tests.support.user_code.parts import callbacks, own
from tests.support.user_code.server_parts import Tally, mean_output, numbered

# Powers of two, so that every count is exact.
ROWS, BATCH = 128, 8
slow = pytest.mark.slow


@pytest.fixture
def tally(train):
    def tally(*overrides, workers=3, servers=1, epochs=2, faults=()):
        return train(
            own("model", Tally, rows=ROWS, workers=workers, faults=list(faults)),
            own("data", numbered, rows=ROWS),
            callbacks(ModelCheckpoint={"save_top_k": -1}),
            *["task=regression", f"task.loss._target_={mean_output.__module__}.mean_output", "optimizer.lr=1"],
            *[f"batch.size={BATCH}", "batch.slices=4", f"trainer.max_epochs={epochs}", "trainer.log_every_n_steps=1"],
            *parameter_server(workers, servers),
            "batch.slicing=step",
            *overrides,
        )

    return tally


def assert_each_epoch_used_each_row_once(run):
    for epoch in (0, 1):
        (file,) = run.folder.rglob(f"epoch={epoch}-*.ckpt")
        uses = torch.load(file, weights_only=True)["state_dict"]["model.uses"]
        assert (-BATCH * uses).flatten().tolist() == [epoch + 1] * ROWS


def true_staleness(run):
    """The updates before each step, less those that its worker had seen."""
    return [before + loss for before, loss in enumerate(history(run, "train/loss"))]


@pytest.mark.parametrize(
    ("setting", "bound"), [pytest.param("auto", 6, marks=slow), (0, 0), (1, 1), ("null", ROWS // BATCH - 1)]
)
@pytest.mark.slow
def test_staleness_is_bounded_and_logged(tally, setting, bound):
    run = tally("strategy.mode=async", f"strategy.max_staleness={setting}")
    staleness = true_staleness(run)
    assert history(run, "staleness") == staleness
    assert min(bound, 1) <= max(staleness) == run.summary["largest_staleness"] <= bound
    assert run.summary["mean_staleness"] == sum(staleness) / len(staleness)
    assert_each_epoch_used_each_row_once(run)
    assert not run.summary["exact"]
    for rank in "012":
        share = sum(f"replica/{rank}/loss" in record for record in run.records) / len(staleness)
        assert run.summary["worker_shares"][rank] == history(run, f"worker/{rank}/share")[-1] == share


@pytest.mark.parametrize(("servers", "bound"), [(2, 2), pytest.param(1, "null", marks=slow)])
@pytest.mark.slow
def test_async_outlives_a_killed_and_a_frozen_worker(tally, tmp_path, servers, bound):
    faults = [[3, "SIGKILL"], [8, "SIGSTOP"]]
    run = tally("strategy.mode=async", f"strategy.max_staleness={bound}", servers=servers, faults=faults)
    assert len(list(tmp_path.glob("struck-*"))) == 2
    assert_each_epoch_used_each_row_once(run)
    # A worker may find newer weights on the second server than its order names.
    assert all(0 <= true <= logged for true, logged in zip(true_staleness(run), history(run, "staleness"), strict=True))
    assert bound == "null" or run.summary["largest_staleness"] <= bound


@pytest.mark.slow
def test_aggregate_averages_the_first_slices_and_counts_the_rest(tally):
    run = tally("strategy.aggregate=2", workers=2, servers=2, epochs=1)
    assert sorted(run.weights["uses"].flatten().tolist()) == [-2 / BATCH] * (ROWS // 2) + [0] * (ROWS // 2)
    assert run.summary["dropped_rows"] == run.summary["samples"] == ROWS // 2
    assert true_staleness(run) == [0] * (ROWS // BATCH)
    assert run.summary["exact"] is False


@slow
def test_aggregating_every_slice_is_exact(train):
    run = train("trainer.max_steps=21", "strategy.aggregate=8", *parameter_server(2))
    assert (run.summary["exact"], run.summary["dropped_rows"]) == (True, 0)
    assert run.fingerprint == train("trainer.max_steps=21").fingerprint
