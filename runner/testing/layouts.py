"""The suites for sharding policies and strategies. They train, and compare with strategy=single."""

import json
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from runner import api
from runner.config.batching import Batching
from runner.contracts import Config, Recipe
from runner.errors import RunError
from runner.records.folder import step_checkpoints
from runner.runtime.process import Process
from runner.testing.base import TorchFreeContract
from runner.trained.rebuild import rebuilt_data

RECIPE = Recipe(size=50, slices=4, lr=0.1, warmup_from=0.1)


class ShardingContract(TorchFreeContract):
    group = "sharding"

    def training_set(self) -> Any:
        return rebuilt_data(self.config()).train.dataset

    def test_the_plan_describes_its_slices(self) -> None:
        data = self.training_set()
        for shuffle in (False, True):
            plan = self.built().plan(data, RECIPE, 0, shuffle)
            batches = [plan.slices(number) for number in range(plan.steps_per_epoch)]
            assert all(1 <= len(batch) <= RECIPE.slices for batch in batches)
            assert all(1 <= sum(map(len, batch)) <= RECIPE.size for batch in batches)
            slices = [rows for batch in batches for rows in batch if len(rows)]
            rows = np.concatenate(slices)
            assert rows.dtype == np.int64 and rows.min() >= 0 and rows.max() < len(data)
            assert (plan.rows_per_epoch, plan.smallest_slice) == (len(rows), min(map(len, slices)))

    def test_a_batch_depends_on_its_number_alone(self) -> None:
        """A resumed run asks for a late batch first."""
        data = self.training_set()
        one, other = (self.built().plan(data, RECIPE, 0, True) for _ in range(2))
        numbers = range(2 * one.steps_per_epoch + 1)
        forwards = {number: [rows.tolist() for rows in one.slices(number)] for number in numbers}
        assert {number: [rows.tolist() for rows in other.slices(number)] for number in reversed(numbers)} == forwards
        assert one.name == other.name

    def test_two_replicas_give_the_fingerprint_of_one(self, tmp_path: Path) -> None:
        one = self.train(tmp_path, "scaling.factor=2", "strategy=single")
        two = self.train(tmp_path, "scaling.factor=2", "strategy=ddp", "trainer.nodes=2")
        assert two["fingerprint"] == one["fingerprint"]


class StrategyContract(TorchFreeContract):
    """For a strategy that promises the bits of one device. `overrides` are its own settings."""

    group = "strategy"
    nodes: Sequence[int] = (1, 3)
    # Randomness, buffers, optimizer state, and slices that three replicas cannot share evenly.
    experiment: Sequence[str] = ("model.dropout=0.1", "model.batch_norm=true", "optimizer=adam", "batch.slices=4")

    def single(self, parent: Path) -> Config:
        return self.plain(parent, *self.experiment)

    def test_lists_each_process_once(self) -> None:
        for nodes in self.nodes:
            batching = Batching.of(self.config(f"trainer.nodes={nodes}"))
            members = batching.strategy.members(batching.replicas)
            assert len(set(members)) == len(members) >= batching.replicas >= 1

    def test_gives_the_fingerprint_and_metrics_of_a_single_device(self, tmp_path: Path) -> None:
        expected = self.single(tmp_path)
        for nodes in self.nodes:
            found = self.train(tmp_path, *self.experiment, f"trainer.nodes={nodes}")
            assert found["exact"], found["inexact_because"]
            for key in ("fingerprint", "metrics", "steps", "samples"):
                assert found[key] == expected[key], f"{key} on {nodes} nodes"

    def test_a_resumed_run_ends_as_an_unbroken_one(self, tmp_path: Path) -> None:
        half = self.train(tmp_path, *self.experiment, f"trainer.nodes={self.nodes[-1]}", "trainer.max_steps=2")
        whole = api.run([f"resume={json.dumps(half['folder'], ensure_ascii=False)}", "trainer.max_steps=4"])
        assert whole["fingerprint"] == self.single(tmp_path)["fingerprint"]

    def test_a_run_that_is_asked_to_stop_saves_and_resumes(self, tmp_path: Path) -> None:
        """The request reaches one process. The strategy must pass the control flags on to all, with the step's sum."""
        asking = f"scheduler._target_={__name__}.Interrupting"
        with pytest.raises(RunError, match="exit status 143"):
            self.train(tmp_path, *self.experiment, f"trainer.nodes={self.nodes[-1]}", asking)
        (folder,) = tmp_path.iterdir()
        assert step_checkpoints(folder)[-1].name == "step-000000002.ckpt"
        whole = api.run([f"resume={json.dumps(str(folder), ensure_ascii=False)}"])
        assert whole["fingerprint"] == self.single(tmp_path)["fingerprint"]


class Interrupting:
    """A constant schedule that sends the leader SIGTERM after the first step, and waits for the request to stop."""

    def __call__(self, step: int) -> float:
        if step == 1 and (process := Process.current) and process.is_leader:
            signal.raise_signal(signal.SIGTERM)
            while not process.stopping:  # The watchdog is the deadline.
                time.sleep(0.01)
        return 1.0
