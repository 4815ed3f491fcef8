"""The private names of torch's FSDP2, and of the DTensors that it shards into."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils._pytree import tree_leaves, tree_map_only

# Renamed in torch 2.13, which warns of the older names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

Around = Callable[[Callable[[], Tensor]], Tensor]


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
        """Reduce once the inputs have their gradients, using hooks in place of FSDP's own autograd node.

        With that node, an input that is used twice, as in a skip connection, would have its gradients added in a
        different order than on one device.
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


def stay_in_forward(root: Any) -> None:
    """Keep the root in its forward state after a nested backward pass, or its return would free its weights."""
    if group := root._get_fsdp_state()._fsdp_param_group:
        group._training_state = type(group._training_state).FORWARD


def end_pass(root: Any) -> None:
    """Reduce what is left and free every copy, also after a pass that raised or had no backward."""
    state = root._get_fsdp_state()
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Make `target` share the `register_hook` hooks of `source`, including those added later."""
    if target._backward_hooks is not source._backward_hooks:
        target._backward_hooks = source._backward_hooks


def has_accumulation_hooks(weight: Tensor) -> bool:
    return bool(weight._post_accumulate_grad_hooks)


def nodes_made() -> int:
    """The number of autograd nodes created in this thread. The backward pass runs them from last to first."""
    return torch.autograd._get_sequence_nr()


def nodes_behind(loss: Tensor) -> dict[int, Any]:
    """The autograd nodes that the loss's backward pass runs, by sequence number."""
    seen, due = set(), [loss.grad_fn]
    while due:
        if (node := due.pop()) is not None and node not in seen:
            seen.add(node)
            due += [later for later, _ in node.next_functions]
    return {node._sequence_nr(): node for node in seen}


def gather_before(node: Any, module: Any) -> None:
    """Gather the module's weights before `node` runs, as FSDP does for the node of the module's output."""
    node.register_prehook(module._get_fsdp_state()._pre_backward)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def allow_plain_operands(allowed: bool) -> None:
    """In this thread, whether an operation may have both sharded and plain tensors."""
    DTensor._op_dispatcher._allow_implicit_replication = allowed


def random_operations() -> set[str]:
    """The names of the ATen operations that draw random numbers."""
    found = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return {
        packet
        for packet, _, overload in (name.partition(".") for name in found)
        if torch.Tag.nondeterministic_seeded in getattr(getattr(torch.ops.aten, packet), overload or "default").tags
    }


def compute_on_whole(names: Iterable[str], whole: Callable[[DTensor], Tensor]) -> None:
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


def around_communication(gathering: Around, summing: Around) -> None:
    """Wherever a DTensor has the replicas exchange shards, or add up partial results, call these in its place."""
    for kind, name, around in (
        (Shard, "_to_replicate_tensor", gathering),
        (Shard, "_to_new_shard_dim", gathering),
        (Partial, "_reduce_value", summing),
        (Partial, "_reduce_shard_value", summing),
    ):
        setattr(kind, name, _through(around, getattr(kind, name)))


def _through(around: Around, method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *arguments, **named: around(lambda: _finished(method(*arguments, **named)))


def _finished(tensor: Tensor) -> Tensor:
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def intercept_calls(handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any], whole: Callable[..., Tensor]) -> None:
    """Give `handle` each call of a torch function with a DTensor, which it may pass on. `whole` is `full_tensor`."""

    def intercept(_: type, function: Any, __: Any, arguments: Sequence[Any] = (), named: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return handle(function, arguments, named or {})

    DTensor.__torch_function__ = classmethod(intercept)  # type: ignore[assignment,method-assign]
    DTensor.full_tensor = lambda self, **_: whole(self)  # type: ignore[method-assign]


def replace_shard(tensor: DTensor, new: Tensor) -> None:
    """Replace a DTensor's local shard. Assigning to `.data` would change only the wrapper, and be silently lost."""
    tensor._local_tensor = new


def stored_places(results: Iterable[Any]) -> dict[str, list[tuple[str, int, int]]]:
    """From the WriteResults of `torch.distributed.checkpoint`: the file, offset and length of each tensor's shards."""
    places: dict[str, list[tuple[str, int, int]]] = {}
    for result in sorted(results, key=lambda result: result.index.offset):
        place = result.storage_data
        places.setdefault(result.index.fqn, []).append((place.relative_path, place.offset, place.length))
    return places
