"""A Lightning strategy that says where slices are computed. On its own it is the one for a single device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import Strategy
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from runner import tree
from runner.engine.assembly.experiment import Experiment
from runner.engine.checkpoint.archives import OURS
from runner.engine.checkpoint.batches_done import BatchesDone
from runner.engine.checkpoint.restore import state_dict_mismatches
from runner.engine.checkpoint.sharing import share
from runner.engine.data.loader import Work
from runner.engine.device.transfer import move_all
from runner.engine.evaluation.evaluator import Scores
from runner.engine.lightning.callbacks import keep_checkpoint_folders
from runner.engine.state.optimizers import parameters_of
from runner.engine.step.gradients import Gradients, give_sparse_gradients
from runner.engine.step.slice_runner import Contribution, Tensors, add_tensors
from runner.engine.trainer.evaluation import Evaluation
from runner.engine.trainer.plugins import AtomicIO, SlicedPrecision, WholeMixedPrecision, WholePrecision
from runner.engine.trainer.recorder import Recorder
from runner.errors import InputError
from runner.internals.lightning import average_without_drift, averaged_modules
from runner.shares import even_ranges

T = TypeVar("T")

USE_ITS_CODE = "Use the code that the run was trained with, or start a new run."


class SlicedStrategy(Strategy):
    """`train_step` calls `contribute`, `combine` and `after_update`. A subclass has these duties:

    - `combine` adds all slices along `runner.tree`, and gives every process that runs a Trainer the same sum.
    - `combine` also sets `flags` to the union of all those processes' `local_flags()`. Otherwise they could not agree
      on the step after which to save or to stop.
    - `scores` and `gather` do for an evaluation and for plain data what `combine` does for a step.
    - If its plugin sets `lets_slices_meet`, it serves batch.slicing=networks too. `gather` is enough for that.
    """

    global_rank = local_rank = node_rank = 0
    world_size = 1
    run_step: Callable[..., Any]
    on_backward: Callable[[Tensor], None]
    """`WholeStep` sets these two."""

    def __init__(self, experiment: Experiment) -> None:
        precision: Any = SlicedPrecision(experiment.precision, self._clip)
        if experiment.runs_whole_step:
            precision = (WholeMixedPrecision if experiment.precision.scales else WholePrecision)(experiment.precision)
        super().__init__(precision_plugin=precision, checkpoint_io=AtomicIO())
        self.experiment, self.process, self.slice_runner = experiment, experiment.process, experiment.slice_runner
        self.recorder = Recorder(experiment)
        self.gradients = Gradients(experiment.slice_runner.parameters)
        self.evaluation = Evaluation(experiment, self.recorder, self.scores, self.fetch_weights, self.gather)
        self.batches_done = BatchesDone()
        self.checkpoint: dict[str, Any] = {}
        """What the Trainer is to restore."""
        self.local_flags: Callable[[], set[str]] = set
        """The control flags that this process raises for the present step: "save" or "stop"."""
        self.flags: set[str] = set()

    def contribute(self, work: Work) -> Mapping[tree.Span, Contribution]:
        """The sums of this process's own slices."""
        return self.slice_runner.contribute(work, self.held(len(work.slices)), self.process.member.rank)

    def combine(self, work: Work, ours: Mapping[tree.Span, Contribution]) -> tuple[Work, Contribution]:
        """The batch that this step trains on, and the sum over all its slices."""
        self.flags = self.local_flags()
        return work, ours[0, len(work.slices)]

    def after_update(self, optimizer: Optimizer) -> None:
        """For a strategy whose other processes have an update of their own to make."""

    # Under batch.slicing=networks, the methods below replace `contribute`, `combine` and `after_update`.
    # They may be called several times in a step.

    def exchange(self, value: Any) -> list[Any]:
        """Like `gather`, for a value that is exchanged within a step."""
        return self.gather(value)

    def sum_gradients(self, work: Work, ours: Mapping[tree.Span, Tensors], names: Sequence[str]) -> Tensors:
        """The tree's sum over all slices of a network's backward pass, which gave a gradient to each of `names`."""
        if self.world_size > 1:
            everyones = self.exchange(list(ours.items()))
            ours = {
                (start, stop): move_all(sums, self.root_device) for some in everyones for (start, stop), sums in some
            }
        return tree.finish(ours, len(work.slices), add_tensors)

    def repeatable(self, part: Callable[[], T]) -> T:
        """Call `part`, which exchanges something. A strategy whose replicas can leave calls it again after a loss."""
        return part()

    def training_step(self, *arguments: Any) -> Any:
        return self.run_step(*arguments)

    def pre_backward(self, closure_loss: Tensor) -> None:
        self.on_backward(closure_loss)

    def _clip(self, optimizer: Optimizer, max_norm: float) -> None:
        """Clip by the norm of this optimizer's own gradients."""
        weights = set(parameters_of(optimizer))
        self.gradients.clip(max_norm, only={name for name, one in self.gradients.parameters.items() if one in weights})

    def validation_step(self, *_: Any) -> Any:
        return self.evaluation.step()

    test_step = validation_step

    def held(self, count: int) -> range:
        """This process's share of `count` slices."""
        return even_ranges(count, self.world_size)[self.global_rank]

    def stream(self, numbers: Sequence[int]) -> Iterator[Work]:
        workers = self.experiment.config["trainer"]["loader_workers"]
        return self.experiment.batches.stream(numbers, self.held, workers)

    def scores(self, split: str) -> Mapping[tree.Span, Scores]:
        evaluator = self.experiment.evaluator
        return evaluator.score(split, range(evaluator.plans[split].count))

    def gather(self, value: Any) -> list[Any]:
        """One value of tensors and plain data from each process that runs a Trainer, in rank order."""
        return [value]

    def check_graphs(self) -> None:
        """Audit any CUDA graphs that were replayed, before a checkpoint is written."""
        self.experiment.slice_runner.executor.audit()

    def fetch_weights(self) -> None:
        """Bring this process's model up to date, where others hold parts of it."""

    # Where a process keeps only some rows of a tensor. All that run a Trainer call these together.

    def whole_tensor(self, tensor: Any) -> Any:
        return tensor

    def whole(self, content: Any) -> Any:
        """Gather the sharded tensors in nested dicts and lists. Only the leader needs the result."""
        return content

    def final_weights(self) -> Mapping[str, Any] | None:
        """The model's state_dict on the leader's host. Nothing is trained or evaluated afterwards."""
        if not self.process.is_leader:
            return None
        state = self.experiment.learner.model.state_dict()
        copies: dict[Any, Tensor] = {}
        for name, value in state.items():
            if isinstance(value, Tensor) and not value.is_cpu:  # Tied weights stay one tensor.
                key = (value.data_ptr(), value.shape, value.stride()) if value.layout == torch.strided else name
                state[name] = copies[key] = copies[key] if key in copies else value.cpu()
        return state

    def share_origin(self, origin: dict[str, Any]) -> dict[str, Any]:
        """Broadcast what the leader has read: a checkpoint, or initial weights."""
        return share(origin, self.broadcast, is_source=self.global_rank == 0) if self.world_size > 1 else origin

    def store(self, checkpoint: dict[str, Any], folder: Path, write: Callable[[dict[str, Any]], None]) -> None:
        """Have the leader `write` the checkpoint, by the end of the next call of this or of `finish_storing`."""
        write(checkpoint)

    def finish_storing(self) -> None:
        """Wait for a checkpoint that is being saved in the background."""

    def averages(self) -> list[nn.Module]:
        """The copies of the module that callbacks average its weights in."""
        return averaged_modules(self.experiment.module.trainer)

    # Where replicas leave and join. All that run a Trainer call these together.

    def begin_training(self) -> None:
        """Called after the hooks for the start of training."""

    def between_steps(self, present_state: Callable[[], dict[str, Any]]) -> None:
        """Called between steps. `present_state` gives what `share_origin` must return in a replica that joins here."""

    def recording(self, write: Callable[[], Any]) -> None:
        """Call `write`, in which the leader saves or reports. It may be repeated under another leader."""
        write()

    def logged_now(self) -> dict[str, float]:
        """Further values for a line of metrics.jsonl."""
        return {}

    def summary(self) -> dict[str, Any]:
        """Further values for summary.json."""
        return {}

    # What Lightning and its callbacks ask of any strategy.

    @property
    def root_device(self) -> torch.device:
        return self.experiment.device

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def acts_as_one_device(self) -> bool:
        """Whether collectives in hooks act as on one device. A user's module already sees all slices."""
        return self.world_size == 1 or self.experiment.learner.model is self.experiment.module

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        self._average_as_built()
        if getattr(self.experiment.learner.model, "omits_base", False) and trainer.state.fn == "fit":
            average_without_drift(trainer)  # Otherwise the base model would change, and have to be stored.
        # The weights of init_from are in place, and the replicas' check of each other is still to come.
        if (tracer := self.experiment.slice_runner.tracer) and trainer.state.fn == "fit":
            tracer.begin(self.whole_tensor)
        # Set last, or Lightning would set it up a second time.
        trainer.datamodule = self.experiment.datamodule  # type: ignore[attr-defined]

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in (one for one in self.optimizers if isinstance(one, SparseAdam)):
            if self.slice_runner.executor.communicates:
                raise InputError(
                    "SparseAdam must know which rows a batch has used, and fsdp and parity=fast do not tell it.\n"
                    "Set strategy=ddp and parity=exact, or choose another optimizer."
                )
            optimizer.register_step_pre_hook(give_sparse_gradients)

    def _average_as_built(self) -> None:
        """Keep averaged weights in the dtype that the model was built in. In bfloat16 an average would not move."""
        experiment = self.experiment
        if experiment.precision.dtype != torch.float32 and experiment.module.trainer.state.fn == "fit":
            for average in self.averages():
                average.to(experiment.built_dtype)

    def model_to_device(self) -> None:
        """Do nothing: the model was moved when the experiment was built."""

    def teardown(self) -> None:
        """The model stays on its device for the test that follows."""

    def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
        """The checkpoint to resume from, without the loops' state, which follows from the step."""
        self._average_as_built()
        checkpoint, self.checkpoint = self.checkpoint, {}
        if self.experiment.live and "run" in checkpoint[OURS]:
            keep_checkpoint_folders(self.experiment.module.trainer, checkpoint)
        return {key: value for key, value in checkpoint.items() if key != "loops"}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Load the weights, and list mismatches if that fails. Hooks may adapt them, so only loading can tell."""
        try:
            super().load_model_state_dict(checkpoint, strict)
        except RuntimeError as error:
            if listed := state_dict_mismatches(
                checkpoint["state_dict"], self.experiment.module, checkpoint[OURS]["model_prefix"]
            ):
                raise InputError(f"The checkpoint no longer fits the model:\n{listed}{USE_ITS_CODE}") from error
            raise

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        try:
            super().load_optimizer_state_dict(checkpoint)
        except ValueError as error:
            raise InputError(f"The checkpoint no longer fits the optimizer: {error}.\n{USE_ITS_CODE}") from error

    def batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        """Do nothing: the engine moves each batch or slice just before it runs."""
        return batch

    def barrier(self, name: str | None = None) -> None:
        self.gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.gather(obj if self.global_rank == src else None)[src]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor if self.acts_as_one_device else torch.stack(self.gather(tensor)).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.acts_as_one_device:
            return tensor
        values = self.all_gather(tensor)
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name in ("mean", "avg"):
            # The mean of equal values is that value, to the bit.
            return tensor if bool((values == tensor).all()) else values.sum(0) / len(values)
        return {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[name](values, 0)  # type: ignore[operator]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.gather(bool(decision))
        return sum(votes) == len(votes) if all else any(votes)
