"""NCCL on the simulated device."""

import functools
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist

from .memory import NCCL_STREAM, Driver, counts, enqueue, mapped, on_host, spans, state, tensors_in

GLOO = dist.Backend("gloo")
nccl_groups = set()


def collective(name, method):
    """Gloo carries the values. The call takes its place on NCCL's stream, for which `wait` makes the caller's wait."""

    def call(group, *arguments, **named):
        tensors, is_nccl = tensors_in(arguments), group.group_name in nccl_groups
        if is_nccl and not all(one.is_cuda for one in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        if not any(one.is_cuda for one in tensors):
            return method(group, *arguments, **named)
        if not is_nccl and name in ("send", "recv"):
            raise RuntimeError("Gloo cannot send or receive a CUDA tensor: Bad address")
        if is_nccl and not all(torch.ops.aten.is_non_overlapping_and_dense(one) for one in tensors):
            raise ValueError("Tensors must be non-overlapping and dense")
        index = tensors[0].device.index
        stream, written = 100 * index + NCCL_STREAM, [] if name == "send" else tensors_in(arguments[0])
        Driver.wait(stream, Driver.record(state.shim.current_stream(index)))
        enqueue(stream, name, [*spans(tensors, False), *spans(written, True)])
        counts.update(collectives=1, bytes_in_collectives=tensors[-1].nbytes)
        work, done = method(group, *mapped(on_host, arguments), **named), Driver.record(stream)

        def wait(*_):
            work.wait()
            Driver.wait(state.shim.current_stream(index), done)
            for block, *_ in spans(tensors, False):  # NCCL holds its tensors until it has been waited for.
                block.shared_with.add(stream)
            tensors.clear()
            return True

        return SimpleNamespace(wait=wait, is_completed=work.is_completed)

    return call


def install_nccl():
    c10d, make = dist.distributed_c10d, dist.distributed_c10d._new_process_group_helper

    def make_group(size, rank, ranks, backend, *arguments, **named):
        group, store = make(size, rank, ranks, GLOO if backend == "nccl" else backend, *arguments, **named)
        nccl_groups.update([group.group_name] if backend == "nccl" and store else [])
        return group, store

    def from_cpp(op, tensors, *arguments):  # As DistributedDataParallel calls it. Its stream is not modelled.
        counts.update(collectives=1, bytes_in_collectives=tensors[-1].nbytes)
        _, work = op(mapped(on_host, tensors), *arguments)
        dist.Work.unbox(work).wait()
        return tensors, work

    c10d._new_process_group_helper, state.collectives = make_group, torch.library.Library("c10d", "IMPL")
    c10d._get_object_coll_device = lambda group=None: (
        "cuda" if (group or dist.group.WORLD).group_name in nccl_groups else "cpu"
    )
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # A CPU build has no timer for CUDA.
    with warnings.catch_warnings(action="ignore"):  # That these replace a kernel.
        for name in ("allreduce_", "broadcast_"):
            state.collectives.impl(name, functools.partial(from_cpp, getattr(torch.ops.c10d, name)), "CUDA")
    names = "allreduce broadcast allgather all_gather_single _allgather_base alltoall_base all_to_all_single reduce "
    for name in (names + "reduce_scatter reduce_scatter_single _reduce_scatter_base gather scatter send recv").split():
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, collective(name, getattr(dist.ProcessGroup, name)))
