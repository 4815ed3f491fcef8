"""Tensors that are sharded by rows, as FSDP shards them, and converting them to and from whole tensors."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from runner.internals.torch import own_part

from ..ddp.group import Group

BY_ROWS = (Shard(0),)


class Shards:
    """The methods that move data are collectives, which all replicas call together."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device
        self.mesh = DeviceMesh.from_group(group.tensors, device.type)  # type: ignore[arg-type]

    def padded_rows(self, shape: torch.Size) -> int:
        """The rows of the first replica. The last ones may have fewer, or none."""
        return -(-shape[0] // self.group.size)

    def rows(self, shape: torch.Size, rank: int | None = None) -> slice:
        rank, each = self.group.rank if rank is None else rank, self.padded_rows(shape)
        return slice(min(shape[0], rank * each), min(shape[0], (rank + 1) * each))

    def join(self, ours: Tensor, shape: torch.Size) -> DTensor:
        """A DTensor of `shape` from this replica's rows, `ours`, which may be flat."""
        rows, stride = self.rows(shape), torch.empty(shape, device="meta").stride()
        part = ours.to(self.device).view(rows.stop - rows.start, *shape[1:])
        return DTensor.from_local(part, self.mesh, BY_ROWS, run_check=False, shape=shape, stride=stride)

    def cut(self, whole: Tensor) -> DTensor:
        """Shard a tensor that every replica has."""
        return self.join(whole.detach()[self.rows(whole.shape)].contiguous().clone(), whole.shape)

    def scatter(self, whole: Tensor) -> DTensor:
        """Shard the leader's tensor. On the other replicas, `whole` gives only the shape and dtype."""
        sizes, is_leader, nothing = self._sizes(whole), self.group.rank == 0, [0] * self.group.size
        outgoing = _bytes(whole) if is_leader else torch.empty(0, dtype=torch.uint8)
        ours = self._all_to_all(outgoing, [sizes[self.group.rank], *nothing[1:]], sizes if is_leader else nothing)
        return self.join(ours.view(whole.dtype), whole.shape)

    def gather(self, tensors: Sequence[DTensor | None]) -> Tensor | None:
        """Each replica gets the whole of the tensor at its rank. Those beyond the list get nothing."""
        wanted = [*tensors, *[None] * (self.group.size - len(tensors))]
        parts = [torch.empty(0, dtype=torch.uint8) if one is None else _bytes(own_part(one)) for one in wanted]
        ours = wanted[self.group.rank]
        sizes = [0] * self.group.size if ours is None else self._sizes(ours)
        found = self._all_to_all(torch.cat([part.to(self.group.device) for part in parts]), sizes, [*map(len, parts)])
        return None if ours is None else found.view(ours.dtype).view(ours.shape).to(self.device)

    def whole(self, tensor: DTensor) -> Tensor:
        """Gather the whole tensor on every replica."""
        if tensor.placements != BY_ROWS:
            return tensor.redistribute(placements=[Replicate()]).to_local()
        found = self.gather([tensor] * self.group.size)
        assert found is not None
        return found

    def _sizes(self, tensor: Tensor) -> list[int]:
        """Each replica's bytes."""
        row = tensor.shape[1:].numel() * tensor.element_size()
        return [(rows.stop - rows.start) * row for rows in (self.rows(tensor.shape, n) for n in range(self.group.size))]

    def _all_to_all(self, outgoing: Tensor, sizes_in: list[int], sizes_out: list[int]) -> Tensor:
        group = self.group
        incoming = torch.empty(sum(sizes_in), dtype=torch.uint8, device=group.device)
        with group.process.waiting("moving shards between the replicas"):
            dist.all_to_all_single(incoming, outgoing.to(group.device), sizes_in, sizes_out, group=group.tensors)
        return incoming


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)
