"""trainer.activation_checkpointing: a block keeps only its inputs, and runs again in the backward pass.

torch's checkpoint leaves the graph as it is, and so the order of every sum. Equal bits then need only that the second
run finds what the first found, and leaves no trace.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from runner.engine.assembly.blocks import repeated_blocks
from runner.engine.device.determinism import is_strict
from runner.engine.device.digests import digest_on_device
from runner.engine.device.transfer import tensors_in
from runner.engine.state.calls import Arguments, Surroundings
from runner.engine.step.logger_calls import SliceCalls
from runner.errors import InputError
from runner.schedule import is_audited

KEY = "trainer.activation_checkpointing"
NO_BLOCKS = (
    f"{KEY} has no effect, since the model has no repeated blocks that it can compute again.\n"
    f"Name their classes, as in {KEY}=[Encoder,Decoder]."
)
COMPILED = f"with {KEY}, torch.compile compiles each block separately, which gives different kernels"


def checkpoint_blocks(
    module: nn.Module,
    setting: Literal[True] | Sequence[str],
    rewritten: Callable[[], Collection[str]],
    on_inexact: Callable[[str], None],
) -> list[str]:
    """Checkpoint the model's blocks, and return their names. `rewritten` names the parameters that a step mutates."""
    blocks = repeated_blocks(module, None if setting is True else setting, KEY)
    names = {part: name for name, part in (*module.named_modules(), *module.named_parameters())}
    inner = {part for block in blocks for part in block.modules() if part is not block}
    # TorchScript keeps its buffers out of our reach.
    blocks = [one for one in blocks if one not in inner and not any(map(_is_scripted, one.modules()))]
    for block in blocks:
        own = {names[parameter] for parameter in block.parameters()}
        name = names[block].removeprefix("model.") or type(block).__name__
        # Inside the block's hooks, so that they run once, and with no wrapper, so that its tensors keep their names.
        vars(block)["forward"] = Checkpointed(block, name, partial(_is_any_in, own, rewritten), on_inexact)
    return [names[block] for block in blocks]


class Checkpointed:
    """Replaces a block's `forward` with a checkpointed one. A copy or pickle of the block gets the original."""

    def __init__(
        self, block: nn.Module, name: str, is_rewritten: Callable[[], bool], on_inexact: Callable[[str], None]
    ) -> None:
        self._block, self._name, self._is_rewritten, self._on_inexact = block, name, is_rewritten, on_inexact
        self.__wrapped__ = self.without_checkpointing = block.forward
        self._repeats = 0
        self._compiled: Callable[..., Any] | None = None
        self._outside_the_compiler = torch.compiler.disable(self._run)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*arguments, **named)
        return self._outside_the_compiler(torch.compiler.is_compiling(), arguments, named)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)

    def _run(self, is_compiled: bool, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        forward, parameters = self._compiled_forward() if is_compiled else self.__wrapped__, [*self._block.parameters()]
        # By the backward pass its weights would differ: modified in place, or restored by functional_call.
        if self._is_rewritten() or not all(isinstance(parameter, nn.Parameter) for parameter in parameters):
            return forward(*arguments, **named)
        given, surroundings = Arguments(arguments, named), Surroundings(self._block)
        # Only a few repeats are compared, since that waits for the device.
        is_compared = is_audited(self._repeats + 1) and (given.device.type == "cpu" or is_strict())
        first = [partial(forward, *arguments, **named)]
        expected: list[str] = []

        def run(_: Tensor) -> Any:
            if first:  # Popped, so that the graph does not keep the caller's own objects alive.
                return first.pop()()
            if given.has_changed():
                raise self._unrepeatable("has an input that is changed in place before the backward pass")
            self._repeats += 1
            with surroundings.restored(), SliceCalls(counts=False):
                again = tensors_in(given.call(forward))
                if expected and expected != [digest_on_device(again)]:
                    raise self._unrepeatable("gives different values when it is computed again")
            return None

        with set_checkpoint_early_stop(False):  # To have an output to compare.
            # torch looks at the inputs to see whose autocast to restore.
            output = checkpoint(run, torch.empty(0, device=given.device), use_reentrant=False, preserve_rng_state=False)
        given.end_first_call()
        if is_compared and any(tensor.requires_grad for tensor in tensors_in(output)):
            expected.append(digest_on_device(tensors_in(output)))
        return output

    def _compiled_forward(self) -> Callable[..., Any]:
        if self._compiled is None:
            self._on_inexact(COMPILED)
            self._compiled = torch.compile(self.__wrapped__, dynamic=False)
        return self._compiled

    def _unrepeatable(self, fault: str) -> InputError:
        return InputError(
            f"{self._name} {fault}, so its gradients would be wrong.\n"
            f"Set {KEY}=false, or to a list of classes without {type(self._block).__name__}."
        )


def _is_any_in(names: set[str], others: Callable[[], Collection[str]]) -> bool:
    return not names.isdisjoint(others())


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)
