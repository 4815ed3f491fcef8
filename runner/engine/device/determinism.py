"""Deterministic kernels, and naming a kernel that has no such form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.errors import RunError
from runner.internals.python import intercept_warnings
from runner.internals.torch import guard_determinism
from runner.progress import warn
from runner.runtime.process import Process

T = TypeVar("T")

NO_SUCH_FORM = " does not have a deterministic implementation"
NOT_BY_DEFAULT = " defaults to a non-deterministic algorithm"
_kernels_found: set[str] = set()
_is_our_call = False


def prefer_deterministic_kernels() -> None:
    """Turn on deterministic kernels for the whole process, whatever the user's code asks of torch later.

    Outside `strictly`, a kernel with no deterministic form is detected by its warning.
    """
    _switch(True, warn_only=True)
    guard_determinism(_may_switch)
    # Timing would let each process choose other kernels.
    type(torch.backends.cudnn).benchmark = property(lambda _: False, _refuse_timing)  # type: ignore[attr-defined]
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    intercept_warnings(NO_SUCH_FORM, _name_kernel)


def strictly(compute: Callable[[], T], can_repeat: bool = True) -> T:
    """Call `compute` with nondeterministic kernels forbidden, which flash attention needs to be deterministic.

    If a kernel raises, it is reported, and `compute` is called again with such kernels allowed from then on.
    """
    if torch.are_deterministic_algorithms_enabled() and not _kernels_found:
        try:
            with kernels(deterministic=True):
                return compute()
        except RuntimeError as error:
            if "torch.use_deterministic_algorithms(True)" not in str(error):
                raise
            _name_kernel(str(error))
            if not can_repeat:
                raise RunError(
                    "A kernel with no deterministic form was called in the middle of a step that cannot be begun "
                    "again, since others wait for its slices.\nUse another operation, or set parity=fast."
                ) from error
    return compute()


def is_repeatable(device: torch.device) -> bool:
    """Whether the same operations on the same values are known to give the same bits."""
    return (device.type == "cpu" or torch.are_deterministic_algorithms_enabled()) and not _kernels_found


def keep_attention_strict() -> None:
    """Keep attention deterministic, forward and backward, in steps that `strictly` could not repeat."""
    attention = F.scaled_dot_product_attention

    @wraps(attention)
    def strict_attention(*arguments: Any, **named: Any) -> Tensor:
        if torch.compiler.is_compiling() or is_strict():
            return attention(*arguments, **named)
        with kernels(deterministic=True):
            output = attention(*arguments, **named)
        node: Any = output.grad_fn
        while node and "Attention" not in node.name() and len(node.next_functions) == 1:  # Heads may be padded.
            node = node.next_functions[0][0]
        if node and "Attention" in node.name():
            node.register_prehook(lambda _: _switch(True, warn_only=False))
            node.register_hook(lambda *_: _switch(True, warn_only=True))
        return output

    F.scaled_dot_product_attention = strict_attention
    intercept_warnings(NOT_BY_DEFAULT, lambda message: _name_kernel(message.replace(NOT_BY_DEFAULT, NO_SUCH_FORM)))


def is_strict() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


@contextmanager
def kernels(deterministic: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    _switch(deterministic, warn_only=False)
    try:
        yield
    finally:
        _switch(*before)


def _switch(deterministic: bool, warn_only: bool) -> None:
    global _is_our_call
    _is_our_call = True
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    _is_our_call = False


def _may_switch(deterministic: bool) -> bool:
    """Allow only our own calls to set determinism. Code that turns it back on would fail at the next excused kernel."""
    if not (_is_our_call or deterministic) and torch.are_deterministic_algorithms_enabled():
        _warn_of("torch.use_deterministic_algorithms(False)")
    return _is_our_call


def _refuse_timing(_: object, wanted: bool) -> None:
    if wanted and torch.cuda.is_initialized():
        _warn_of("torch.backends.cudnn.benchmark = True")


def _warn_of(request: str) -> None:
    warn(f"{request} has no effect under parity=exact. For the fastest kernels, set parity=fast.")


def _name_kernel(message: str) -> None:
    kernel = message.partition(NO_SUCH_FORM)[0] if NO_SUCH_FORM in message else "of cuBLAS"
    if Process.current and kernel not in _kernels_found:
        Process.current.inexact(f"the kernel {kernel} has no deterministic form")
    _kernels_found.add(kernel)
