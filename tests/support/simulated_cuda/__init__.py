"""A strict, simulated CUDA device for a CPU build of torch 2.13. It needs Linux and g++.

A process that is started with `environment()` gets it as soon as it has imported torch, and so do its children. That
environment may also set

    SIMULATED_CUDA_DEVICES   how many GPUs there are (2)
    SIMULATED_CUDA_BYTES     how much of their memory a process may take (80 GiB)
    SIMULATED_CUDA_LOG       a file that gets a JSON line of `counts` after each optimizer step

Tensors are plain torch.Tensors on `cuda:N` whose memory is the host's. A small C++ shim, compiled once, gives torch the
device guard, allocator and generator that a CPU build lacks, and each CUDA kernel runs the CPU's. So autocast,
autograd's device threads and stream rules, pickling and the `is_cuda` branches in C++ are torch's own.

It raises for: mixed devices; a generator of the wrong device; use after a fork; a kernel with no deterministic form; a
race between streams, also through memory that is freed too early; a wait, a pageable copy or the default stream in a
capture; a replay over freed memory, cuBLAS's workspaces included; a CPU tensor given to NCCL; a lack of memory. Memory
is NaN until it is written, as is the target of a non-blocking copy to the host until the host has waited.

It cannot show: a GPU's bits, or whether cuBLAS, cuDNN and flash attention repeat theirs; time; fragmentation; which
attention kernel is chosen; NCCL's own set-up, hangs and failures; a pinned source that is overwritten during its copy.
It lacks cuDNN's recurrent layers, sparse tensors, torch.compile, the profiler's device side and functional collectives.
An "op" is one ATen call that computes, which may be several real kernels.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def environment():
    paths = [str(HERE / "site"), str(HERE.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    # The supervisor counts GPUs by CUDA_VISIBLE_DEVICES, since it imports no torch.
    return {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": "0,1"}


@functools.cache
def has_a_real_gpu():
    """Asked of another process, so that this one can still fork. A host without the driver is not asked at all."""
    if not Path("/dev/nvidiactl").exists() and not shutil.which("nvidia-smi"):
        return False
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0
