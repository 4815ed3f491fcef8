"""The suites for models, data and tasks."""

from functools import cached_property
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn

from runner.config.build import build
from runner.contracts import Config
from runner.engine.data.splits import Data
from runner.engine.device.digests import digest, fingerprint
from runner.engine.device.randomness import seed_all
from runner.engine.step.precision import Precision
from runner.testing.base import Contract
from runner.trained.rebuild import rebuilt_data

ROWS = 6


class PartContract(Contract):
    """Builds the experiment's parts in this process. Where the data's task is not classification, override `task`."""

    @cached_property
    def nodes(self) -> Config:
        """The config, composed once, with a node for each part."""
        return self.config()

    def data(self) -> Data:
        return rebuilt_data(self.nodes)

    def parts(self, seed: int = 0) -> tuple[Data, Any, nn.Module]:
        data = self.data()
        task = build("task", self.nodes["task"], data=data)
        seed_all(seed)
        offered = {"input_shape": data.input_shape, "num_outputs": task.num_outputs, "configured_task": task}
        return data, task, build("model", self.nodes["model"], **offered)

    def batch(self, data: Data, start: int = 0, stop: int = ROWS) -> Any:
        rows = np.arange(start, stop) % data.train.rows
        return Precision(32, torch.device("cpu")).prepare(data.train.fetch(rows, 0))


class ModelContract(PartContract):
    group = "model"

    def test_gives_finite_gradients(self) -> None:
        data, task, model = self.parts()
        inputs, target = self.batch(data)
        task.measure(model(inputs), target).loss.backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        assert any(gradient.any() for gradient in gradients)
        assert all(gradient.isfinite().all() for gradient in gradients)

    def test_the_seed_decides_the_weights_and_the_output(self) -> None:
        found = []
        for _ in range(2):
            data, _, model = self.parts()
            found.append((self._output(model, data), fingerprint(model.state_dict())))
        assert found[0] == found[1]

    def test_the_state_dict_holds_all_that_training_changes(self) -> None:
        """Other state would differ between replicas, and be lost by a resume."""
        data, _, used = self.parts()
        fresh = self.parts()[2]
        for _ in range(3):
            self._output(used, data)
        fresh.load_state_dict(used.state_dict())
        assert self._output(fresh, data) == self._output(used, data)
        assert self._output(fresh.eval(), data) == self._output(used.eval(), data)

    def _output(self, model: nn.Module, data: Data) -> str:
        inputs, _ = self.batch(data)
        seed_all(1)
        return digest(model(inputs))


class DataContract(PartContract):
    group = "data"

    def test_every_process_builds_the_same_splits(self) -> None:
        first, again = ({name: (one.rows, one.hash) for name, one in self.data().splits.items()} for _ in range(2))
        assert first == again

    def test_a_slice_does_not_depend_on_what_was_read_before(self) -> None:
        used, fresh = self.data(), self.data()
        for name, split in used.splits.items():
            rows = np.array([split.rows - 1, 0, split.rows // 2])
            split.fetch(rows, 2)
            split.fetch(rows[:1], 3)
            assert digest(split.fetch(rows, 1)) == digest(fresh.splits[name].fetch(rows, 1)), name

    def test_its_rows_suit_the_model_and_the_task(self) -> None:
        data, task, model = self.parts()
        inputs, target = self.batch(data)
        assert task.measure(model(inputs), target).loss.isfinite()


class TaskContract(PartContract):
    group = "task"

    def test_the_loss_and_weight_of_slices_add_up_to_those_of_the_batch(self) -> None:
        data, task, model = self.parts()
        batches = [self.batch(data, *span) for span in ((0, ROWS), (0, 2), (2, ROWS))]
        whole, *slices = (task.measure(model.eval()(inputs), target) for inputs, target in batches)
        assert whole.loss.requires_grad and whole.loss.ndim == 0
        # The float32 sums run in another order.
        assert sum(part.loss.item() for part in slices) == pytest.approx(whole.loss.item(), rel=1e-4)
        assert sum(float(part.weight) for part in slices) == pytest.approx(float(whole.weight), rel=1e-4)

    @torch.no_grad()
    def test_metrics_hold_the_last_slice_alone(self) -> None:
        data, task, model = self.parts()
        states = []
        for inputs, target in [self.batch(data)] * 2:
            width = task.update_metrics(model.eval()(inputs), target)
            metrics = task.metrics(width)
            assert all(task.metrics(width)[name] is metric for name, metric in metrics.items())
            states.append(digest([metric.metric_state for metric in metrics.values()]))
        assert states[0] == states[1]

    @torch.no_grad()
    def test_predicts_one_entry_for_each_row(self) -> None:
        data, task, model = self.parts()
        inputs, target = self.batch(data)
        assert {len(column) for column in task.predict(model.eval()(inputs), target).values()} == {ROWS}
