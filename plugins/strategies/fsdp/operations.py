"""What hooks and optimizers can do with a sharded tensor, with the result that a whole one would give."""

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.tensor
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor

from runner.engine import Process, digest, sets_data, written_by
from runner.errors import InputError, first_line
from runner.internals import fsdp
from runner.internals.torch import is_sharded, own_part

from .units import USED_OUTSIDE_UNIT, Units

# The order of their sums would follow the shards, so they work on whole tensors.
REDUCTIONS = (
    *("sum", "nansum", "mean", "prod", "var", "std", "var_mean", "std_mean", "logsumexp", "any", "all"),
    *("max", "min", "amax", "amin", "median", "norm", "linalg_vector_norm", "_foreach_norm", "mm", "addmm", "dot"),
    "equal",
)
MAX_WATCHED_COPIES = 8


class Operations:
    """Patches DTensor's operations, for the rest of the process."""

    def __init__(self, units: Units) -> None:
        self._units, self._shards, self._scheduler = units, units.collectives.shards, units.collectives.scheduler
        self._copies: deque[tuple[Tensor, str]] = deque(maxlen=MAX_WATCHED_COPIES)
        self._scheduler.before_meeting = self._check_copies
        fsdp.intercept_calls(self._call, self.whole)
        fsdp.compute_on_whole({*REDUCTIONS, *fsdp.random_operations()}, self.whole)
        fsdp.around_communication(self._gathering, self._summing)

    def whole(self, tensor: DTensor) -> Tensor:
        self._meet(f"read a sharded tensor of the shape {tuple(tensor.shape)}")
        return self._shards.whole(tensor)

    def _meet(self, purpose: str) -> None:
        if self._units.is_entered:
            raise InputError(USED_OUTSIDE_UNIT)
        self._scheduler.meet(purpose)

    def _call(self, function: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        if sets_data(function):
            return self._assign(*arguments)
        targets = written_by(function, arguments)
        if targets and (function.__name__ == "__setitem__" or not any(map(is_sharded, targets))):
            whole, named = apply_to_collection((arguments, named), DTensor, self.whole)
            result = function(*whole, **named)
            return arguments[0].copy_(whole[0]) if is_sharded(arguments[0]) else result
        return function(*arguments, **named)

    def _assign(self, tensor: Tensor, new: Tensor) -> None:
        if not isinstance(tensor, DTensor):
            tensor.data = self.whole(new)  # type: ignore[arg-type]
            return
        storage = own_part(new).untyped_storage()
        weights = (weight for unit in self._units.collectives.units for weight in unit.group.sharded)
        if any(weight is not tensor and own_part(weight).untyped_storage() is storage for weight in weights):
            raise InputError(
                "Assigning one parameter's .data to another would tie them, which sharded ones cannot become.\n"
                "Tie them when the model is built, or assign a clone."
            )
        fsdp.replace_shard(tensor, own_part(torch.empty_like(tensor.detach()).copy_(new.detach())))
        self._units.collectives.adopt_new_data()

    def _gathering(self, gather: Callable[[], Tensor]) -> Tensor:
        """Wrap DTensor's implicit gather, as for indexing a row, to detect writes to what is only a copy."""
        self._meet("read part of a sharded tensor")
        copy = gather()
        self._copies.append((copy, digest(copy)))
        return copy

    def _summing(self, add: Callable[[], Tensor]) -> Tensor:
        self._meet("sum over a sharded tensor")
        self._shards.group.process.inexact("a hook or the optimizer sums over a tensor's shards")
        return add()

    def _check_copies(self, purpose: str) -> None:
        if any(digest(copy) != before for copy, before in self._copies):
            raise InputError(
                "A hook or the optimizer writes to a part of a sharded tensor, such as weight[0], which is a copy.\n"
                "Assign to that part instead: weight[0] = weight[0] * 2."
            )
        if not purpose.startswith("read"):
            self._copies.clear()


@contextmanager
def explaining_unsharded_operations() -> Iterator[None]:
    """Explain torch's errors for operations with no sharded form, such as flattening unevenly sharded rows."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        home, frames = Path(torch.distributed.tensor.__file__).parent, traceback.extract_tb(error.__traceback__)
        is_inside = [Path(frame.filename).is_relative_to(home) for frame in frames]
        if not is_inside[-1] or (Process.current and Process.current.lost_peer):
            raise
        ours = (Path(__file__), Path(fsdp.__file__))
        caller = next(one for one in reversed(frames[: is_inside.index(True)]) if Path(one.filename) not in ours)
        raise InputError(
            f"{caller.filename}, line {caller.lineno}, cannot work on a sharded tensor: {caller.line}\n"
            f"{first_line(error)}\n"
            "Read the tensor with .full_tensor() there, use an element-wise optimizer, or set strategy=ddp."
        ) from error
