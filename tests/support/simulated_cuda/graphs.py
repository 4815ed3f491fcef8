"""CUDA graphs on the simulated device."""

import torch

from .memory import captures, clocks, collect_freed, counts, enqueue, state


class CUDAGraph:
    """A replay repeats the kernels on the same memory, with the same scalars, and with none of the caller's Python."""

    def __init__(self):
        self.kernels, self.accesses, self.own, self.before, self.pool = [], set(), [], {}, []

    def capture_begin(self, pool=None, **_):
        self.stream = state.shim.current_stream(-1)
        if self.stream % 100 == 0:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        for earlier in (pool := pool[0] if pool else self.pool):
            earlier.append(self.own)
        pool.append(overwritten := [])  # Later graphs of the pool may lie in this one's scratch memory.
        self.overwritten, captures[self.stream] = overwritten, self

    def note(self, accesses):
        for block, *span, writes in accesses:
            self.accesses.add((block, *span, writes))
            if writes and block.graph is not self and block not in self.before:
                self.before[block] = block.memory.clone()

    def capture_end(self):
        streams = [stream for stream, graph in captures.items() if graph is self]
        for stream in streams:
            del captures[stream]
        while self.before:
            block, values = self.before.popitem()
            block.memory.copy_(values)
        for block in self.own:
            block.spoil()
            block.uses.clear()
        if any(clocks[self.stream][stream] < clocks[stream][stream] for stream in streams):
            raise RuntimeError("CUDA error: capturing stream has unjoined work")

    def replay(self):
        collect_freed()
        if any(block.is_freed and not block.graph for block, *_ in self.accesses):
            raise RuntimeError("CUDA error: a graph uses memory that has been freed since its capture")
        counts.update(replays=1, replayed_ops=len(self.kernels))
        enqueue(state.shim.current_stream(-1), "a replay", self.accesses)
        for block in (block for own in self.overwritten for block in own):
            block.spoil()
        with torch.no_grad():
            for compute in self.kernels:
                compute()
