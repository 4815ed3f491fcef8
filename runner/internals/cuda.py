"""torch's private names for CUDA, and our patches of them. A CPU build of torch lacks some."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

CastOf = Callable[[Tensor, torch.dtype | None], Tensor | None]

_cast_of: list[CastOf] = []


def autocast_depth() -> int:
    """How many autocast blocks are open."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def reusing_casts(cast_of: CastOf) -> Iterator[None]:
    """Within the block, a cast on a GPU launches no kernel if `cast_of` has its result. Autograd still records it."""
    _register_cast_kernel()
    _cast_of.append(cast_of)
    try:
        yield
    finally:
        _cast_of.pop()


@cache
def _register_cast_kernel() -> torch.library.Library:
    cast, general = torch.ops.aten._to_copy.default, torch._C.DispatchKey.CompositeExplicitAutograd

    def kernel(tensor: Tensor, **options: Any) -> Tensor:
        if _cast_of and options.keys() == {"dtype"} and (found := _cast_of[-1](tensor, options["dtype"])) is not None:
            return found
        return cast._op_dk(general, tensor, **options)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_to_copy", kernel, "CUDA")
    return library  # The kernel is registered for as long as this lives.


def failed_allocations(device: torch.device) -> int:
    """How often this process has run out of the GPU's memory, whether or not the error was caught."""
    with suppress(AttributeError):
        return int(torch.cuda.memory_stats_as_nested_dict(device).get("num_ooms", 0))
    return 0


def on_freeing_cublas_workspaces(callback: Callable[[], None]) -> None:
    """Call `callback` before cuBLAS's workspaces are freed, as torch.compile's reduce-overhead mode does."""
    if free := getattr(torch._C, "_cuda_clearCublasWorkspaces", None):

        def free_and_tell() -> None:
            callback()
            free()

        torch._C._cuda_clearCublasWorkspaces = free_and_tell


@contextmanager
def intercepting_waits(replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace the calls that a capture forbids and that torch's sync debug mode lets pass."""
    calls: list[tuple[Any, str]]
    calls = [(torch._C, name) for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache")]
    calls += [(kind, name) for kind in (torch.cuda.Event, torch.cuda.Stream) for name in ("synchronize", "query")]
    with ExitStack() as stack:
        for owner, name in calls:
            if hasattr(owner, name):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
        yield


class CopySpy(TorchDispatchMode):
    """Calls `on_copy` before each copy between the host and a GPU."""

    def __init__(self, on_copy: Callable[[], None]) -> None:
        super().__init__()
        self._on_copy = on_copy

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named, aten = named or {}, torch.ops.aten
        if operation in (aten.copy_.default, aten._to_copy.default) and arguments[0].numel():
            other = getattr(arguments[1], "device", None) if arguments[1:] else named.get("device")
            if other and other.type != arguments[0].device.type:
                self._on_copy()
        return operation(*arguments, **named)
