"""The all-gather and the reduce-scatter that FSDP is given in place of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.errors import InputError
from runner.internals import fsdp

from .scheduling import CollectiveScheduler
from .shards import Shards
from .sums import RunningSums, TreeSums


class Unit:
    def __init__(self, number: int, module: Any, names: Mapping[nn.Parameter, str], shards: Shards) -> None:
        self.number, self._shards = number, shards
        self.group = fsdp.ParameterGroup(module, self._around_reduction)
        self.names = [names[weight] for weight in self.group.sharded]
        self.shapes = [weight.shape for weight in self.group.sharded]
        self.used: list[int] = []
        """The places of the parameters whose gradients FSDP is reducing."""
        self.is_held = False
        """Whether it stays gathered, with its gradients, although a backward pass has left it."""

    def copies(self) -> dict[str, nn.Parameter]:
        """The gathered parameters, which are given the attributes and the gradient hooks of the sharded ones."""
        found = {}
        for name, weight, copy in zip(self.names, self.group.sharded, self.group.gathered, strict=True):
            if copy is not None:
                found[name] = copy
                vars(copy).update(vars(weight))
                fsdp.share_gradient_hooks(weight, copy)
        return found

    def widths(self, used: Sequence[int]) -> list[int]:
        """The length of each used parameter's gradient within one replica's row of the reduce-scatter buffer."""
        return [self._shards.padded_rows(self.shapes[place]) * self.shapes[place][1:].numel() for place in used]

    def columns(self, rows: Tensor, used: Sequence[int]) -> Iterator[tuple[str, torch.Size, Tensor]]:
        for place, columns in zip(used, rows.split(self.widths(used), dim=1), strict=True):
            yield self.names[place], self.shapes[place], columns

    def _around_reduction(self, reduce: Callable[[], None], *_: Any) -> None:
        """Wrap FSDP's reduction, so that `grad` is set only once the step has its complete sum."""
        if self.is_held:
            return
        self.used = [place for place, one in enumerate(self.group.gathered) if one is not None and one.grad is not None]
        weights = [weight for place, weight in enumerate(self.group.sharded) if place in self.used]
        if any(map(fsdp.has_accumulation_hooks, weights)):
            raise InputError(
                "A sharded parameter cannot have a hook of register_post_accumulate_grad_hook.\n"
                "Register it when the model is built, or use on_after_backward."
            )
        held = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
        reduce()
        for weight, gradient in zip(weights, held, strict=True):
            weight.grad = gradient


class Collective:
    """The interface that FSDP expects of a custom collective."""

    def __init__(self, call: Callable[[Tensor, Tensor], None]) -> None:
        self._call = call

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._call(output_tensor, input_tensor)


class Collectives:
    def __init__(self, shards: Shards, scheduler: CollectiveScheduler) -> None:
        self.shards, self.scheduler, self._group = shards, scheduler, shards.group
        self.units: list[Unit] = []
        self.on_gradients: Callable[[Unit, Tensor], None] | None = None
        """Takes this replica's gradients for a unit, with a row for each replica. Without it they are dropped."""
        self.sums: TreeSums | RunningSums = RunningSums()
        self._buffer = torch.empty(0)
        scheduler.services |= {"gather": self._serve_gather, "reduce": self._serve_reduce}

    def add(self, module: Any, names: Mapping[nn.Parameter, str]) -> Unit:
        self.units.append(unit := Unit(len(self.units), module, names, self.shards))
        module.set_custom_all_gather(Collective(lambda output, _: self._ask("gather", unit.number, None, output)))
        module.set_custom_reduce_scatter(Collective(partial(self._pass_on_gradients, unit)))
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        return unit

    def reduce(self, index: int, unit: Unit, rows: Tensor) -> None:
        """Add the gradients of the slice `index` to all replicas' sums."""
        self._ask("reduce", [unit.number, unit.used], index, rows)

    def adopt_new_data(self) -> None:
        for unit in self.units:
            unit.group.adopt_new_data()

    def _pass_on_gradients(self, unit: Unit, _: Tensor, gradients: Tensor) -> None:
        if self.on_gradients:
            self.on_gradients(unit, gradients.view(self._group.size, sum(unit.widths(unit.used))))

    def _ask(self, service: str, subject: Any, detail: Any, buffer: Tensor) -> None:
        self._buffer = buffer
        self.scheduler.ask(service, subject, detail)
        self._buffer = torch.empty(0)

    def _serve_gather(self, number: int, askers: Mapping[int, None]) -> None:
        group, shards = self._group, self.units[number].group.padded_shards()
        wanted = self._buffer.view(torch.uint8) if group.rank in askers else None
        if wanted is not None and wanted.device == group.device:
            everyone, ours = wanted, wanted.view(group.size, -1)[group.rank]
        else:
            ours = torch.cat([shard.view(torch.uint8) for shard in shards]).to(group.device)
            everyone = ours.new_empty(group.size * len(ours))
        with group.process.waiting("gathering weights from the other replicas"):
            if group.device.type == "cpu" and group.mesh:  # Gloo would gather into a further buffer, and for all.
                parts = everyone.view(group.size, -1)[:, : len(ours) * (wanted is not None)]
                group.mesh.all_to_all(
                    parts.unbind(), [ours if rank in askers else ours[:0] for rank in range(group.size)]
                )
            else:
                fsdp.all_gather(everyone, ours, group=group.tensors)
        if wanted is not None and everyone is not wanted:
            wanted.copy_(everyone)

    def _serve_reduce(self, subject: Any, slices: Mapping[int, int]) -> None:
        """Reduce one unit's gradients. `slices` maps each sending replica to its slice, as the tree needs."""
        group, unit, used = self._group, self.units[subject[0]], subject[1]
        width, sends, is_ordered = sum(unit.widths(used)), group.rank in slices, isinstance(self.sums, TreeSums)
        terms = torch.empty(
            len(slices) if is_ordered else 1, width, dtype=unit.group.sharded[used[0]].dtype, device=group.device
        )
        idle = 0 if is_ordered else group.size * width
        ours = self._buffer.view(-1).to(group.device) if sends else terms.new_zeros(idle)
        with group.process.waiting("summing with the other replicas"):
            if is_ordered:
                sizes_in = [width * (rank in slices) for rank in range(group.size)]
                dist.all_to_all_single(terms.view(-1), ours, sizes_in, [width * sends] * group.size, group.tensors)
            else:
                fsdp.reduce_scatter(terms.view(-1), ours, group=group.tensors)
        for name, shape, columns in unit.columns(terms.to(self.shards.device), used):
            rows = self.shards.rows(shape)
            unpadded = columns[:, : (rows.stop - rows.start) * shape[1:].numel()]
            self.sums.add(name, zip(slices.values(), unpadded, strict=False))
