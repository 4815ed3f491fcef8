"""parity=fast: torch's DistributedDataParallel sums the gradients while the backward pass runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from runner.contracts import Measure
from runner.engine import Computed, Differentiate, Executor, SliceRunner, Work
from runner.internals.torch import after_backward, detach_ddp

from .group import Group
from .mesh import Mesh
from .waiting import SUMMING, collective


class _Touch(torch.autograd.Function):
    """Puts every parameter in the graph without giving it a gradient.

    DDP then hears of unused parameters, and of a replica with no slice, with no search and no extra collective.
    """

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        context.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * context.count


class _Caller(nn.Module):
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], Measure]) -> Measure:
        return compute()


class OverlappedExecutor(Executor):
    """Runs slices under DDP. `used` names the gradients that they produced, and `summed` gives all replicas' sum."""

    communicates = True

    def __init__(self, slice_runner: SliceRunner, group: Group) -> None:
        self._slice_runner, self.group = slice_runner, group
        self.trained: dict[str, nn.Parameter] = {}
        self.used: set[str] = set()
        self._hooks: list[Any] = []
        self._last: int | None = None
        """The slice of this step whose backward pass sums with the other replicas."""
        self._divisor = 1
        """What the sum is divided by. DDP's own is a mean over the replicas."""

    def compute(self, slice_runner: SliceRunner, work: Work, held: range) -> Computed:
        self._wrap()
        self.used = set()
        self._last = max((index for index in held if len(work.slices[index])), default=None)
        if self._last is None:
            self._run(lambda: Measure(torch.zeros((), device=slice_runner.precision.device), 0), 1.0, sync=True)
        return super().compute(slice_runner, work, held)

    def summed(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.trained.items() if parameter.grad is not None}

    def differentiation(self, slice_runner: SliceRunner, index: int) -> Differentiate:
        def measure(*arguments: Any) -> Measure:
            with slice_runner.alone():
                return slice_runner.learner.measure(*arguments)

        return lambda batch, batch_idx, rows, multiplier: (
            self._run(partial(measure, batch, batch_idx, rows), multiplier, sync=index == self._last),
            {},
        )

    def _run(self, compute: Callable[[], Measure], multiplier: float, sync: bool) -> Measure:
        with nullcontext() if sync else self._ddp.no_sync():
            with self._slice_runner.precision.computing():
                measure = self._ddp(compute)
            loss = _Touch.apply(measure.loss, *self.trained.values())
            with ExitStack() as wait:
                if sync:  # DDP waits for its buckets in a callback of the same kind, which it queues after ours.
                    begin_wait = partial(wait.enter_context, self._summing())
                    loss.register_hook(lambda _: after_backward(begin_wait))
                loss.backward(torch.full_like(loss, multiplier * self._divisor))
        if not sync:  # The next slice adds to these in place, so no two may share their memory.
            for name, gradient in self._slice_runner.take_gradients().items():
                self._slice_runner.parameters[name].grad = gradient
        return measure

    def _summing(self) -> AbstractContextManager[None]:
        return collective(self.group.process, SUMMING, self._slice_runner.precision.device)

    def _wrap(self) -> None:
        """Wrap the model in DDP, again whenever a callback has frozen or unfrozen parameters."""
        trained = {
            name: parameter for name, parameter in self._slice_runner.parameters.items() if parameter.requires_grad
        }
        if trained.keys() == self.trained.keys():
            return
        if self.trained:
            detach_ddp(self._ddp)
        for hook in self._hooks:
            hook.remove()
        self.trained = trained
        self._hooks = [parameter.register_hook(partial(self._note_use, name)) for name, parameter in trained.items()]
        self._hooks += [parameter.register_post_accumulate_grad_hook(_make_dense) for parameter in trained.values()]
        with self.group.process.waiting("setting up DistributedDataParallel"):
            self._ddp: DistributedDataParallel = DistributedDataParallel(
                _Caller(list(trained.values())),
                process_group=self.group.tensors,
                gradient_as_bucket_view=True,
                init_sync=False,
            )
        mesh = self.group.mesh_for(sum(parameter.nbytes for parameter in trained.values()))
        if mesh:
            self._ddp.register_comm_hook(mesh, _sum_bucket)
        self._divisor = 1 if mesh else self.group.size

    def _note_use(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.used.add(name)


def _sum_bucket(mesh: Mesh, bucket: GradBucket) -> Future[Tensor]:
    mesh.all_reduce(bucket.buffer())
    done: Future[Tensor] = Future()
    done.set_result(bucket.buffer())
    return done


def _make_dense(parameter: Tensor) -> None:
    """Make a sparse gradient dense before DDP's own hook, whose buckets cannot hold it."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
