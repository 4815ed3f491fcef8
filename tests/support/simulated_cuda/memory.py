"""The simulated device's memory, and the order of work on its streams."""

import contextlib
import ctypes
import math
import os
import sys
from collections import Counter, defaultdict
from types import SimpleNamespace

import torch
from torch import Tensor

DEVICES = int(os.environ.get("SIMULATED_CUDA_DEVICES", 2))
CAPACITY = int(os.environ.get("SIMULATED_CUDA_BYTES", 80 * 2**30))
HOST, NCCL_STREAM = -1, 99  # A stream is 100 * device + number, and number 0 is the default stream.
TORCH = os.path.dirname(torch.__file__)
NOT_CALLERS = TORCH, os.path.dirname(__file__), contextlib.__file__

counts = Counter()  # ops, replays, replayed_ops, syncs, collectives, bytes each way, and details by name and place.
state = SimpleNamespace(shim=None, pid=None, sync_mode=0, allocated=0, peak=0, ooms=0, capacity=CAPACITY)
blocks = {}  # By address.
clocks = defaultdict(Counter)  # For each stream, and the host: how much of each stream's work is known to be done.
events = [None]
captures = {}  # The graph that each capturing stream records.
ghosts = defaultdict(dict)  # For each stream: the uses, by other streams, of memory that it may hand out again.
arrivals = []  # Non-blocking copies to the host.
workspaces = {}  # cuBLAS's, by stream.


def caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(NOT_CALLERS):
        frame = frame.f_back
    return f"{os.sep.join(frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def mapped(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


class Block:
    def __init__(self, size, stream):
        self.memory, self.size, self.stream, self.graph = torch.UntypedStorage(size), size, stream, captures.get(stream)
        self.is_freed, self.shared_with = False, {stream}
        # Keyed by (stream, first byte, end, writes). Its last owner's work may still be queued.
        self.uses = {(stream, 0, size, True): (clocks[stream][stream], "its allocation"), **ghosts[stream]}
        self.spoil()

    def spoil(self):
        ctypes.memset(self.memory.data_ptr(), 0xFF, self.size)


def block_of(tensor):
    if (address := tensor.untyped_storage().data_ptr()) not in blocks:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return blocks[address]


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(block_of(tensor).memory, *layout)


def spans(tensors, writes):
    for one in tensors:
        if one.is_cuda and one.numel():
            first, reach = (
                one.storage_offset(),
                sum((n - 1) * step for n, step in zip(one.shape, one.stride(), strict=False)),
            )
            yield block_of(one), first * one.itemsize, (first + reach + 1) * one.itemsize, writes


def collect_freed():
    while address := state.shim.next_freed():
        block = blocks.pop(address)
        block.is_freed = True
        state.allocated -= block.size * (block.stream != HOST)
        for (stream, _, _, _), (tick, name) in list(block.uses.items()):
            if stream not in block.shared_with and not block.graph:
                earlier = ghosts[block.stream].get(key := (stream, 0, math.inf, True), (0,))
                ghosts[block.stream][key] = max(earlier, (tick, f"{name}, on memory freed since"))


def enqueue(stream, name, accesses):
    """Put work on a stream, and raise if nothing orders it after other work on the same bytes."""
    clock, name = clocks[stream], f"{name} at {caller()}"
    clock |= clocks[HOST]
    clock[stream] += 1
    for block, first, end, writes in accesses:
        for use, (tick, other) in list(block.uses.items()):
            if tick <= clocks[HOST][use[0]]:
                block.uses.pop(use, None)
            elif tick > clock[use[0]] and (writes or use[3]) and first < use[2] and use[1] < end:
                raise RuntimeError(f"CUDA race: {name} on stream {stream} does not wait for {other} on stream {use[0]}")
        block.uses[stream, first, end, writes] = clock[stream], name


def catch_up(clock, is_flagged=True):
    """The host waits. torch's sync debug mode does not flag a wait for an event."""
    if state.shim.current_stream(-1) in captures:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if is_flagged and state.sync_mode in (2, "error"):
        raise RuntimeError("called a synchronizing CUDA operation")
    counts.update(["syncs", f"sync {caller()}"])
    clocks[HOST] |= clock
    for arrival in [one for one in arrivals if one.tick <= clocks[HOST][one.stream]]:
        arrival.to.copy_(arrival.values)
        arrivals[:] = [one for one in arrivals if one is not arrival]


class Driver:
    """What the shim asks for."""

    def allocate(size, stream):
        torch.cuda._lazy_init()
        if stream != HOST:
            if state.allocated + size > state.capacity:
                state.ooms += 1
                return 0
            state.allocated += size
            state.peak = max(state.peak, state.allocated)
        block = Block(size, stream)
        blocks[block.memory.data_ptr()] = block
        if block.graph:
            block.graph.own.append(block)
        return block.memory.data_ptr()

    def is_pinned(address, _=0):
        return address in blocks

    def record(stream, _=0):
        events.append((clocks[stream].copy(), captures.get(stream)))
        return len(events) - 1

    def wait(stream, event):
        clock, graph = events[event]
        if graph in captures.values():
            if stream % 100 == 0:
                raise RuntimeError("CUDA error: operation would make the legacy stream depend on a capturing stream")
            captures[stream] = graph
        elif stream in captures:
            raise RuntimeError("CUDA error: dependency created on uncaptured work in another stream")
        clocks[stream] |= clock

    def finish(stream, _=0):
        catch_up(clocks[stream])

    def finish_event(event, _=0):
        catch_up(events[event][0], is_flagged=False)

    def finish_device(index, _=0):
        catch_up(
            Counter({one: clock[one] for one, clock in list(clocks.items()) if one // 100 == index}), is_flagged=False
        )

    def reseed(*_):
        if state.shim.current_stream(-1) in captures:
            raise RuntimeError("set_current_seed can be called during stream capture only with the original seed")


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
def answer(what, first, second, error):
    try:
        collect_freed()
        return getattr(Driver, what.decode())(first, second) or 0
    except Exception as fault:
        ctypes.memmove(error, message := (str(fault) or repr(fault)).encode()[:1000], len(message))
        return 0
