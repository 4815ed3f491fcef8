"""Named tensors in flat buffers, which are kept from step to step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runner.internals.torch import add_each, copy_each

# In elements. Some GPU kernels sum a tensor in another order when it does not start on a boundary.
ALIGNMENT = 64
# A buffer is compared as 64-bit words.
WORD_BYTES = 8


class Flat:
    """One buffer, with a view of each tensor in it."""

    def __init__(self, bucket: "Bucket") -> None:
        self.values = torch.zeros(bucket.length, dtype=bucket.dtype, device=bucket.device)
        self.views = {
            name: self.values[at : at + shape.numel()].view(shape) for name, (at, shape) in bucket.places.items()
        }

    @torch.no_grad()
    def pack(self, tensors: Mapping[str, Tensor]) -> None:
        for name in self.views.keys() - tensors.keys():
            # x + -0.0 is x to the bit for every x, while -0.0 + 0.0 is 0.0.
            self.views[name].zero_().neg_()
        if present := [name for name in self.views if name in tensors]:
            copy_each([self.views[name] for name in present], [tensors[name] for name in present])

    @torch.no_grad()
    def add(self, tensors: Mapping[str, Tensor]) -> None:
        if present := [name for name in self.views if name in tensors]:
            add_each([self.views[name] for name in present], [tensors[name].to(self.values.device) for name in present])

    def has_same_bits(self, other: "Flat") -> bool:
        return torch.equal(self.values.view(torch.int64), other.values.view(torch.int64))


class Bucket:
    """Tensors of one type that are summed together. Its length is a multiple of the number of replicas."""

    def __init__(self, like: Mapping[str, Tensor], device: torch.device, replicas: int) -> None:
        self.dtype, self.device = next(iter(like.values())).dtype, device
        self.places: dict[str, tuple[int, torch.Size]] = {}
        end = 0
        for name, tensor in like.items():
            self.places[name] = end, tensor.shape
            end += _rounded_up(tensor.numel(), ALIGNMENT)
        self.length = _rounded_up(max(end, ALIGNMENT), WORD_BYTES * replicas)
        self.total = Flat(self)
        self._partial_sums: list[Flat] = []

    def partial_sum(self, number: int) -> Flat:
        """The buffer for this replica's `number`-th tree node. Summing does not change it."""
        self._partial_sums += [Flat(self) for _ in range(len(self._partial_sums), number + 1)]
        return self._partial_sums[number]


def in_buckets(like: Mapping[str, Tensor], min_bytes: int, device: torch.device, replicas: int) -> list[Bucket]:
    """Group tensors into buckets from last to first, which is roughly the order of the backward pass."""
    full: list[dict[str, Tensor]] = []
    filling: dict[torch.dtype, dict[str, Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for name, tensor in reversed(list(like.items())):
        filling.setdefault(tensor.dtype, {})[name] = tensor
        sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
        if sizes[tensor.dtype] >= min_bytes:
            full.append(filling.pop(tensor.dtype))
            del sizes[tensor.dtype]
    return [Bucket(tensors, device, replicas) for tensors in (*full, *filling.values())]


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
