"""torch's private names."""

from collections.abc import Callable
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


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Unlike named_buffers, this has those that are None, and can be written to."""
    return module._buffers


def has_own_code(module: nn.Module) -> bool:
    """Whether calling it runs more than its class's forward."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) or "forward" in vars(module)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def version(tensor: Tensor) -> int:
    """Grows with each change in place, except through `.data`."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def after_backward(callback: Callable[[], Any]) -> None:
    """From inside a backward pass: call this once all gradients are computed, ahead of callbacks queued later."""
    Variable._execution_engine.queue_callback(callback)


def detach_ddp(wrapper: Any) -> None:
    wrapper._remove_autograd_hooks()


def guard_determinism(allows: Callable[[bool], bool]) -> None:
    """Every public way to switch deterministic kernels on or off ends in this call, compiled code included."""
    switch = torch._C._set_deterministic_algorithms

    def guarded(mode: bool, *, warn_only: bool = False) -> None:
        if allows(mode):
            switch(mode, warn_only=warn_only)

    torch._C._set_deterministic_algorithms = guarded


def configure_compiler(most_shapes: int) -> bool:
    """Returns whether the compiler has a deterministic mode, which torch turns on with its deterministic kernels."""
    import torch._dynamo.config
    import torch._inductor.config

    torch._dynamo.config.cache_size_limit = most_shapes
    torch._inductor.config.compile_threads = 1  # A pool in every replica would only fight for the cores.
    return hasattr(torch._inductor.config, "deterministic")


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor, whose module is too slow to import in every run."""
    return isinstance(value, Tensor) and hasattr(value, "_local_tensor")


def own_part(tensor: Tensor) -> Tensor:
    """This replica's rows of a sharded tensor, and all of any other."""
    return getattr(tensor, "_local_tensor", tensor)
