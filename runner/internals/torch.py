"""torch's private names."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd

BatchNorm, NormBase, Dropout = _BatchNorm, _NormBase, _DropoutNd
# One kernel launch for a whole list of tensors.
add_each, copy_each, multiply_each = torch._foreach_add_, torch._foreach_copy_, torch._foreach_mul_
norm_each = torch._foreach_norm
# Where a module keeps the parts that its own attributes stand for.
BUFFERS = "_buffers"
MODULE_PARTS = ("_modules", "_parameters", BUFFERS)
MODULE_HOOKS = frozenset(name for name, value in vars(nn.Module()).items() if "hook" in name and value is not None)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict of buffers. Unlike named_buffers, it includes None and can be modified."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def flat_weights(layer: nn.RNNBase, replacements: Mapping[Tensor, Tensor]) -> dict[str, Any]:
    """The attributes with which a recurrent layer takes other weights, and does not move them to new memory."""
    weights = [replacements.get(getattr(layer, name, None)) for name in layer._flat_weights_names]  # type: ignore[arg-type]
    return {"_flat_weights": weights, "_flat_weight_refs": [None] * len(weights)}


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has forward or backward hooks, apart from ours."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) and not all(
        getattr(hook, "__module__", "").startswith("runner.") for some in hooks for hook in some.values()
    )


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def has_own_code(module: nn.Module) -> bool:
    """Whether calling it runs more than its class's forward."""
    return has_hooks(module) or "forward" in vars(module)


def entry_point(module: nn.Module) -> str:
    """The attribute that a call of the module goes through."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


def custom_function(node: Any) -> type | None:
    """The autograd.Function that made a node of the backward graph, if one did."""
    return getattr(node, "_forward_cls", None)


def is_plain_autograd() -> bool:
    """False in a backward pass, an autograd.Function, activation checkpointing, inference mode and torch.func.

    Also while parametrized weights are cached, since a cached weight belongs to one graph.
    """
    return (
        torch._C._current_graph_task_id() == -1
        and not nn.utils.parametrize._cache_enabled
        and torch._C._is_fwd_grad_enabled()
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def keeps_graph() -> bool:
    """Inside a backward pass: whether it has retain_graph=True."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextmanager
def default_group(group: Any) -> Iterator[None]:
    """Replace the default process group in the block. With None, user code finds that it runs on one device."""
    world = torch.distributed.distributed_c10d._world
    before, world.default_pg = world.default_pg, group
    try:
        yield
    finally:
        world.default_pg = before


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def version(tensor: Tensor) -> int:
    """The tensor's version counter. It grows with each in-place change, except through `.data`."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def after_backward(callback: Callable[[], Any]) -> None:
    """From inside a backward pass: call this once all gradients are computed, ahead of callbacks queued later."""
    Variable._execution_engine.queue_callback(callback)


def detach_ddp(wrapper: Any) -> None:
    wrapper._remove_autograd_hooks()


def guard_determinism(allows: Callable[[bool], bool]) -> None:
    """Let `allows` veto each switch of deterministic kernels, by patching the call that all public ways end in."""
    switch = torch._C._set_deterministic_algorithms

    def guarded(mode: bool, *, warn_only: bool = False) -> None:
        if allows(mode):
            switch(mode, warn_only=warn_only)

    torch._C._set_deterministic_algorithms = guarded


def configure_compiler(most_shapes: int, on_limit: Callable[[], None]) -> bool:
    """Compile up to `most_shapes` forms of a function, and call `on_limit` if further ones run uncompiled.

    Returns whether the compiler has a deterministic mode, which torch turns on with its deterministic kernels.
    """
    import torch._dynamo.config
    import torch._inductor.config

    def watch(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("torch._dynamo hit config."):
            on_limit()
        return True

    log = logging.getLogger("torch._dynamo.convert_frame")
    log.setLevel(min(log.getEffectiveLevel(), logging.WARNING))
    log.addFilter(watch)
    torch._dynamo.config.cache_size_limit = most_shapes
    torch._inductor.config.compile_threads = 1  # A pool in every replica would only fight for the cores.
    return hasattr(torch._inductor.config, "deterministic")


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor, whose module is too slow to import in every run."""
    return isinstance(value, Tensor) and hasattr(value, "_local_tensor")


def own_part(tensor: Tensor) -> Tensor:
    """This replica's rows of a sharded tensor, and all of any other."""
    return getattr(tensor, "_local_tensor", tensor)
