"""The training step, evaluation and checkpoints, with a sharded model."""

import mmap
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runner import tree
from runner.engine import Contribution, Experiment, Scores, Work, compare_replicas, shard_files
from runner.errors import InputError
from runner.internals.torch import is_sharded

from ..ddp.group import Group
from ..ddp.strategy import GroupStrategy
from .collectives import Collectives
from .gradients import ShardedGradients
from .operations import Operations
from .optimizers import why_inexact
from .restoring import Restorer
from .saving import Checkpoint, Saver, identity
from .scheduling import CollectiveScheduler
from .shards import BY_ROWS, Shards
from .slice_runner import ShardedExecutor, ShardedSliceRunner
from .units import ForwardingParameter, Units


class ShardedStrategy(GroupStrategy):
    """The model stays whole, on the host, until the callbacks are set up and a checkpoint's weights are in it."""

    def __init__(self, experiment: Experiment, group: Group, classes: Sequence[str] | None) -> None:
        super().__init__(experiment, group)
        self._classes = classes
        self.shards, self.collective_scheduler = (
            Shards(group, experiment.device),
            CollectiveScheduler(group, experiment.device),
        )
        self._saver, self._restorer = Saver(self.shards), Restorer(self.shards)
        self._units: Units | None = None
        self._restored_weights: dict[str, Tensor] = {}

    def setup(self, trainer: pl.Trainer) -> None:
        if self._units is None:
            self._units = self._shard()
        super().setup(trainer)

    def _shard(self) -> Units:
        experiment, module = self.experiment, self.experiment.module
        compare_replicas(self, self.process.step)
        self.process.at("sharding the model")
        self._restored_weights.clear()  # Lightning keeps the checkpoint a while longer.
        collectives = Collectives(self.shards, self.collective_scheduler)
        units = Units(module, self._classes, experiment.slice_runner.mutations.names, collectives)
        self.slice_runner = ShardedSliceRunner(experiment, units)
        self.slice_runner.executor = self._executor = ShardedExecutor(experiment, self.slice_runner)
        experiment.compute_with(self.slice_runner)
        experiment.evaluator.alone, units.watch = units.entered, self.slice_runner.mutations.watching
        self.gradients = ShardedGradients(self.slice_runner.parameters, self.shards, self.collective_scheduler)
        for average in self.averages():
            self._shard_like(module, average)
        for callback in module.trainer.callbacks:
            if isinstance(callback, StochasticWeightAveraging):  # It would copy the model again for each evaluation.
                callback.setup = lambda *_, **__: None  # type: ignore[method-assign]
        Operations(units)
        if experiment.config["trainer"]["compile"]:
            self.process.inexact(
                "under fsdp, trainer.compile compiles each unit separately, which gives different kernels"
            )
        return units

    def _shard_like(self, module: nn.Module, copied: nn.Module) -> None:
        sharded = {name for name, weight in module.named_parameters(remove_duplicate=False) if is_sharded(weight)}
        cut: dict[nn.Parameter, nn.Parameter] = {}
        for name, weight in list(copied.named_parameters(remove_duplicate=False)):
            if name in sharded:
                if weight not in cut:
                    cut[weight] = nn.Parameter(self.shards.cut(weight), weight.requires_grad)
                owner, _, attribute = name.rpartition(".")
                setattr(copied.get_submodule(owner), attribute, cut[weight])
        copied.to(self.experiment.device)

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        # Then nothing changes a shard until a step has its sum.
        is_plain = all(type(optimizer).__module__.startswith("torch.optim.") for optimizer in self.optimizers)
        self._saver.saves_in_place = is_plain and not trainer.callbacks and not self.experiment.has_hooks  # type: ignore[attr-defined]
        self._saver.saves_in_place &= self.experiment.device.type == "cpu"
        for optimizer in self.optimizers:
            if any(
                isinstance(weight, ForwardingParameter)
                for group in optimizer.param_groups
                for weight in group["params"]
            ):
                raise InputError(
                    "The optimizer has parameters that were listed before the model was sharded.\n"
                    "Take them from the model inside configure_optimizers, or set strategy=ddp."
                )
            if self.experiment.total_steps and (reason := why_inexact(optimizer, self.shards)):
                self.process.inexact(reason)

    # The step and evaluation.

    def held(self, count: int) -> range:
        return range(self.global_rank, count, self.world_size)

    def contribute(self, work: Work) -> Mapping[tree.Span, Contribution]:
        # This also waits for hooks, which may still be changing the shards of another replica.
        self._check_frozen_parameters()
        return super().contribute(work)

    def combine(self, work: Work, ours: Mapping[tree.Span, Contribution]) -> tuple[Work, Contribution]:
        """Sum the step. Sharded gradients were summed as they arrived, and all else travels in one message."""
        self._saver.finish() if self._saver.saves_in_place else self._saver.check()
        count = len(work.slices)
        own = {"parts": [vars(part) for part in ours.values()], "flags": list(self.local_flags())}
        messages = self.group.exchange(own, "step")
        parts = [messages[index % self.world_size]["parts"][index // self.world_size] for index in range(count)]
        total = tree.fold((0, count), lambda index: self._received(parts[index]), Contribution.add)
        total.gradients |= self._executor.take_sums()
        self.flags = {flag for message in messages for flag in message["flags"]}
        return work, total

    def _received(self, plain: Mapping[str, Any]) -> Contribution:
        part = Contribution.from_plain(plain)
        part.gradients = {name: one.to(self.experiment.device) for name, one in part.gradients.items()}
        return part

    def scores(self, split: str) -> Mapping[tree.Span, Scores]:
        self.collective_scheduler.meet("evaluate")
        return super().scores(split)

    def fetch_weights(self) -> None:
        self.collective_scheduler.meet("use the weights")

    def _before_collective(self) -> None:
        self.collective_scheduler.meet("continue")

    # Whole tensors and checkpoints.

    def whole_tensor(self, tensor: Any) -> Any:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def whole(self, content: Any) -> Any:
        """Gather sharded tensors into a memory-mapped temporary file, so that they need not fit the leader's memory."""
        with tempfile.TemporaryFile(dir=self.recorder.save_dir if self.is_global_zero else None) as file:

            def mapped(tensor: Tensor) -> Tensor:
                start = file.seek(-(-file.tell() // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY)
                file.write(tensor.view(-1).view(torch.uint8).numpy().data)
                file.flush()
                memory = mmap.mmap(file.fileno(), tensor.nbytes, offset=start)
                return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

            return self._on_the_leader(content, mapped)

    def final_weights(self) -> Mapping[str, Any] | None:
        for optimizer in self.optimizers:
            optimizer.state.clear()
        self.gradients.drop()
        return self._on_the_leader(self.experiment.learner.model.state_dict(), lambda tensor: tensor)

    def _on_the_leader(self, content: Any, keep: Callable[[Tensor], Tensor]) -> Any:
        self.collective_scheduler.meet("gather the weights")
        found: dict[Any, Tensor | None] = {}

        def gathered(_: str, tensor: Tensor) -> Tensor | None:
            if not isinstance(tensor, DTensor):
                return tensor.cpu()
            if (key := identity(tensor)) not in found:
                whole = self.shards.gather([tensor]) if tensor.placements == BY_ROWS else self.shards.whole(tensor)
                found[key] = keep(whole.cpu()) if whole is not None and self.is_global_zero else None
            return found[key]

        content = shard_files.replace_tensors(content, gathered)
        return content if self.is_global_zero else None

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: Any, storage_options: Any = None) -> None:
        """Save a user's ModelCheckpoint with whole tensors, so that `load_from_checkpoint` can read it."""
        given = checkpoint.get("hyper_parameters", {})
        if modules := [name for name, value in given.items() if isinstance(value, nn.Module)]:
            self.process.note(
                f"The hyperparameter {modules[0]} is a sharded module, which no checkpoint holds. "
                "Pass it to load_from_checkpoint yourself."
            )
            checkpoint = {**checkpoint, "hyper_parameters": {key: given[key] for key in given if key not in modules}}
        super().save_checkpoint(self.whole(checkpoint), filepath, storage_options)

    def store(self, checkpoint: Checkpoint, folder: Path, write: Callable[[Checkpoint], None]) -> None:
        self.collective_scheduler.meet("save a checkpoint")
        self._saver.begin(checkpoint, folder, write)

    def finish_storing(self) -> None:
        self._saver.finish()

    def share_origin(self, origin: dict[str, Any]) -> dict[str, Any]:
        return self._restorer.with_the_rest(super().share_origin(self._restorer.outline(origin)))

    def load_checkpoint(self, *_: Any, **__: Any) -> Checkpoint:
        checkpoint, own = super().load_checkpoint(), self.experiment.module.state_dict()
        self._restored_weights = self._restorer.weights(checkpoint["state_dict"], own)
        return {**checkpoint, "state_dict": self._restored_weights}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pairs = enumerate(zip(self.optimizers, checkpoint["optimizer_states"], strict=False))
        states = [self._restorer.optimizer_state(number, *pair) for number, pair in pairs]
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": states})
