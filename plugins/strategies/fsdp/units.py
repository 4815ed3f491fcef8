"""Sharding a model with FSDP2. A unit is a part whose weights are gathered together, for the time that it computes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from runner.engine import repeated_blocks
from runner.errors import InputError
from runner.internals import fsdp

from .collectives import Collectives, Unit

T = TypeVar("T")
Watch = Callable[[dict[str, nn.Parameter]], Callable[[], None]]
"""Takes whole copies of parameters, and returns the check that nothing has been written to them since."""
USED_OUTSIDE_UNIT = (
    "A step uses a weight outside the forward pass of the block that holds it, where this replica has only some of "
    "its rows.\nName other classes in strategy.units, or set strategy.units=[] to gather all weights for each step."
)


def blocks_of(module: nn.Module, classes: Sequence[str] | None) -> list[nn.Module]:
    """The modules that become FSDP units, outermost first. One that shares a weight with another module is left out."""
    blocks = repeated_blocks(module, classes, "strategy.units")
    holders = _holders(module)
    return [
        block
        for block in blocks
        if block is not module
        and type(block).forward is not nn.Module.forward
        and not isinstance(block, torch.jit.ScriptModule)
        and all(holders[weight] == count for weight, count in _holders(block).items())
    ]


def _holders(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for part in module.modules() for weight in part.parameters(recurse=False))


class ForwardingParameter(nn.Parameter):
    """Forwards to whichever parameter now holds its place: the sharded one between steps, the gathered one in them."""

    current: Callable[[], nn.Parameter]

    @classmethod
    def make(cls, weight: Any, current: Callable[[], nn.Parameter]) -> None:
        """Turn `weight` into a forwarder. Its successor takes over its attributes and gradient hooks."""
        vars(current()).update(vars(weight))
        fsdp.share_gradient_hooks(weight, current())
        weight.__class__, weight.current = cls, current

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Sequence[Any] = (), named: Any = None) -> Any:
        arguments, named = apply_to_collection((arguments, named or {}), cls, lambda one: one.current())
        return function(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["current"](), name)


class Root(nn.Module):
    """The unit for weights outside all blocks. It wraps the whole step, which may use them outside any forward."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[[], None]) -> None:
        call()


class Units:
    """The model's FSDP units. `kept_whole` names parameters to replicate, besides those that FSDP cannot shard."""

    def __init__(
        self, module: nn.Module, classes: Sequence[str] | None, kept_whole: Sequence[str], collectives: Collectives
    ) -> None:
        self.collectives = collectives
        self.watch: Watch = lambda copies: lambda: None
        self._depth = 0
        self._calls: list[tuple[nn.Module, range]] = []
        """Each call of a block in this pass, with the autograd nodes that it made."""
        root: Any = Root(module)
        self._root = root
        built, blocks = dict(module.named_parameters()), blocks_of(module, classes)
        whole = {weight for name, weight in built.items() if name in kept_whole or not _can_be_cut(weight)}
        if collectives.shards.device.type == "cuda":  # cuDNN moves their weights out of FSDP's buffers.
            whole |= {weight for one in module.modules() if isinstance(one, nn.RNNBase) for weight in one.parameters()}
        parts: list[Any] = [*reversed(blocks), root]
        holds = [self._shard(part, whole) for part in parts]
        module.to(collectives.shards.device)
        names = {weight: name for name, weight in module.named_parameters()}
        units = {part: collectives.add(part, names) for part, own in zip(parts, holds, strict=True) if own}
        self._root_unit = units.pop(root, None)
        for block, unit in units.items():
            self._hook_block(block, unit)
        root.set_reshard_after_backward(False, recurse=False)
        self._hook_callers(module, set(self._root_unit.group.sharded) if self._root_unit else set())
        for name, weight in built.items():
            if weight not in whole:
                ForwardingParameter.make(weight, partial(module.get_parameter, name))
        with self.entered():  # FSDP takes the first module that is called for the root.
            self.call(lambda: None)

    def _shard(self, part: nn.Module, whole: set[nn.Parameter]) -> bool:
        """Returns whether it had any parameter to shard."""
        own = [weight for weight in part.parameters() if weight not in whole and not hasattr(weight, "placements")]
        mesh, is_root = self.collectives.shards.mesh, part is self._root
        if own or is_root:
            home = type(part).__module__
            fully_shard(part, mesh=mesh, reshard_after_forward=not is_root, ignored_params=whole)
            type(part).__module__ = home  # Its new class would pass for torch's, whose attributes no audit follows.
        for weight in own:  # Other code may still hold a reference to it.
            weight.data = weight.new_empty(0)
        return bool(own)

    def _hook_block(self, block: Any, unit: Unit) -> None:
        if self.collectives.shards.device.type == "cpu":  # Gathering ahead would overlap nothing, and take memory.
            block.set_modules_to_backward_prefetch([block])
        call = SimpleNamespace()

        def before(*_: Any) -> None:
            call.check, call.nodes = self.watch(unit.copies()), fsdp.nodes_made()

        def after(_: nn.Module, __: Any, output: Any) -> Any:
            call.check()
            self._calls.append((block, range(call.nodes, fsdp.nodes_made())))
            # Writing to a view, as ReLU(inplace=True) does, would drop the hook that gathers for the backward pass.
            is_at_risk = isinstance(output, Tensor) and output.requires_grad and fsdp.is_view(output)
            return output.clone() if is_at_risk and output.is_contiguous() else output

        block.register_forward_pre_hook(before)
        block.register_forward_hook(after, prepend=True)

    def _hook_callers(self, module: nn.Module, of_root: set[nn.Parameter]) -> None:
        """Gather the root's weights around any call of a layer that uses them, as by a hook between steps."""
        for part in module.modules():
            if not isinstance(part, torch.jit.ScriptModule) and not of_root.isdisjoint(part.parameters()):
                part.register_forward_pre_hook(lambda *_: self._enter(), prepend=True)
                part.register_forward_hook(lambda *_: self._leave(), always_call=True)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Keep the root unit's weights gathered for the length of the block."""
        self._enter()
        try:
            check = self.watch(self._root_unit.copies() if self._root_unit else {})
            yield
            check()
        except RuntimeError as error:
            if "DTensor" not in str(error):
                raise
            raise InputError(USED_OUTSIDE_UNIT) from error
        finally:
            self._leave()

    @property
    def is_entered(self) -> bool:
        return self._depth > 0

    def _enter(self) -> None:
        self._depth += 1
        if self._depth == 1:
            fsdp.allow_plain_operands(False)
            self._root.unshard()

    def _leave(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.end_pass()
            self._root.reshard()
            fsdp.allow_plain_operands(True)

    def call(self, forward: Callable[[], T]) -> T:
        """Run `forward` as one pass of the whole model, in which FSDP prefetches each unit during the one before."""
        results: list[T] = []

        def run() -> None:
            results.append(forward())
            fsdp.stay_in_forward(self._root)

        # A backward pass inside it, as for a gradient penalty, leaves a graph that needs the weights again.
        self._hold(True)
        try:
            self._root(run)
        finally:
            self._hold(False)
        return results.pop()

    def _hold(self, is_held: bool) -> None:
        for unit in self.collectives.units:
            unit.is_held = is_held

    def clear_gradients(self) -> None:
        for copy in (copy for unit in self.collectives.units for copy in unit.group.gathered if copy is not None):
            copy.grad = None

    def prepare_backward(self, loss: Tensor) -> None:
        """Gather each block in time for its backward pass, even if the loss bypasses the block's output."""
        nodes = fsdp.nodes_behind(loss)
        for block, made in self._calls:
            if first := next((nodes[number] for number in reversed(made) if number in nodes), None):
                fsdp.gather_before(first, block)

    def end_pass(self) -> None:
        self._calls.clear()
        fsdp.end_pass(self._root)
        for unit in self.collectives.units:
            unit.group.is_awaited = False


def _can_be_cut(weight: nn.Parameter) -> bool:
    is_plain = type(weight) is nn.Parameter and not fsdp.has_accumulation_hooks(weight)
    return is_plain and weight.ndim > 0 and weight.numel() > 0 and weight.is_contiguous()
