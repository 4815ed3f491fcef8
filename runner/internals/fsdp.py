"""The private names of torch's FSDP2, and of the DTensors that it shards into."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial
from torch.utils._pytree import tree_leaves, tree_map_only

# Renamed in torch 2.13, which warns of the older names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class ParameterGroup:
    """The parameters that `fully_shard(module)` took, in the order of FSDP's buffers.

    `around_reduction` is given FSDP's own work after the module's backward pass, and must call it.
    """

    def __init__(self, module: Any, around_reduction: Callable[[Callable[[], None]], None]) -> None:
        self._group = group = module._get_fsdp_state()._fsdp_param_group
        self._entries = group.fsdp_params
        self.is_awaited = False
        """Whether a hook already waits for the end of the module's backward pass."""
        group.post_backward = partial(around_reduction, group.post_backward)
        group._register_post_backward_hook = self._await_backward

    def _await_backward(self, arguments: Any, named: Any) -> tuple[Any, Any]:
        """FSDP would pass the inputs through a node of its own. Where an input has a second use, as in a skip
        connection, its gradients would then be added in another order than on one device.
        """
        if torch.is_grad_enabled() and not self.is_awaited:  # The first call is the last in the backward pass.
            self.is_awaited = True
            for leaf in tree_leaves((arguments, named)):
                if isinstance(leaf, Tensor) and leaf.grad_fn and leaf.device == self._group.device:
                    leaf.register_hook(lambda _: self._group.post_backward())
        return arguments, named

    @property
    def sharded(self) -> list[nn.Parameter]:
        return [entry.sharded_param for entry in self._entries]

    @property
    def gathered(self) -> list[nn.Parameter | None]:
        """The whole copies that the module computes with. They have memory only while it does."""
        return [getattr(entry, "_unsharded_param", None) for entry in self._entries]

    def padded_shards(self) -> list[Tensor]:
        """What this replica gives to an all-gather."""
        return [entry._sharded_param_data for entry in self._entries]

    def adopt_new_data(self) -> None:
        if self._group.is_sharded:
            for entry in self._entries:
                entry.reset_sharded_param()


def end_pass(root: Any) -> None:
    """Reduce what is left and free every copy, also after a pass that raised or had no backward."""
    state = root._get_fsdp_state()
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def allow_plain_operands(allowed: bool) -> None:
    """In this thread, whether an operation may have both sharded and plain tensors."""
    DTensor._op_dispatcher._allow_implicit_replication = allowed


def gather_with(whole: Callable[[DTensor], Tensor]) -> None:
    DTensor.full_tensor = lambda self, **_: whole(self)  # type: ignore[method-assign]


def compute_on_whole(names: Sequence[str], whole: Callable[[DTensor], Tensor]) -> None:
    """Have these operations of ATen work on gathered tensors. They then return plain ones, unless they are in place."""

    def handle(op_call: Any, args: Any, kwargs: Any) -> Any:
        arguments, named = tree_map_only(DTensor, whole, (args, kwargs))
        result = op_call(*arguments, **named)
        return args[0].copy_(result) if op_call._schema.is_mutable else result

    for name in names:
        packet = getattr(torch.ops.aten, name)
        for operation in (getattr(packet, overload) for overload in packet.overloads()):
            if not any(argument.is_out for argument in operation._schema.arguments):
                DTensor._op_dispatcher._custom_op_handlers[operation] = handle


def on_sum_over_shards(callback: Callable[[], None]) -> None:
    """Call this whenever a DTensor adds up the replicas' partial results."""

    def announced(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*arguments: Any, **named: Any) -> Tensor:
            callback()
            return method(*arguments, **named)

        return call

    for name in ("_reduce_value", "_reduce_shard_value"):
        setattr(Partial, name, announced(getattr(Partial, name)))


def serve_data_assignment(after: Callable[[], None]) -> None:
    """`weight.data = new` would change only the DTensor's wrapper, and be lost without a word."""

    def assign(tensor: DTensor, new: Tensor) -> None:
        if getattr(new, "placements", None) != tensor.placements:
            new = tensor.detach().clone().copy_(new)
        tensor._local_tensor = new._local_tensor.detach().contiguous()  # type: ignore[attr-defined]
        after()

    DTensor.data = property(Tensor.data.__get__, assign)  # type: ignore[assignment,attr-defined]


def stored_places(metadata: Any) -> dict[str, list[tuple[str, int, int]]]:
    """From what `torch.distributed.checkpoint.save` returned: the file, offset and length of each tensor's shards."""
    places: dict[str, list[tuple[str, int, int]]] = {}
    for item, place in sorted(metadata.storage_data.items(), key=lambda pair: pair[0].offset):
        places.setdefault(item.fqn, []).append((place.relative_path, place.offset, place.length))
    return places
