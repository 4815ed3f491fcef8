"""What hooks and optimizers can do with a sharded tensor, with the result that a whole one would give."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.tensor
from torch import Tensor

from runner.engine import Process
from runner.errors import InputError
from runner.internals import fsdp

# Their bits depend on the whole tensor, so a hook or an optimizer gets them from that: sums, and random draws.
ON_WHOLE_TENSORS = (
    *("sum", "nansum", "mean", "prod", "var", "std", "var_mean", "std_mean", "logsumexp", "any", "all"),
    *("max", "min", "amax", "amin", "median", "norm", "linalg_vector_norm", "_foreach_norm", "mm", "addmm", "dot"),
    *("normal_", "uniform_", "bernoulli", "bernoulli_", "rand_like", "randn_like", "randint_like", "native_dropout"),
)


def serve_operations(process: Process, whole: Callable[[Tensor], Tensor], after_new_data: Callable[[], None]) -> None:
    fsdp.gather_with(whole)
    fsdp.compute_on_whole(ON_WHOLE_TENSORS, whole)
    fsdp.on_sum_over_shards(lambda: process.inexact("a hook or the optimizer sums over a tensor's shards"))
    fsdp.serve_data_assignment(after_new_data)


@contextmanager
def explaining_unsharded_operations() -> Iterator[None]:
    """Around a run. torch has no sharded form of some operations, such as flattening rows that are unevenly shared."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        home, frames = Path(torch.distributed.tensor.__file__).parent, traceback.extract_tb(error.__traceback__)
        is_inside = [Path(frame.filename).is_relative_to(home) for frame in frames]
        if not is_inside[-1] or (Process.current and Process.current.lost_peer):
            raise
        caller = frames[is_inside.index(True) - 1]
        raise InputError(
            f"{caller.filename}, line {caller.lineno}, cannot work on a sharded tensor: {caller.line}\n"
            f"{str(error).splitlines()[0]}\n"
            "Read the tensor with .full_tensor() there, use an element-wise optimizer, or set strategy=ddp."
        ) from error
