"""Putting the simulated device behind `torch.cuda`."""

import ctypes
import hashlib
import json
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .graphs import CUDAGraph
from .kernels import install_kernels
from .memory import CAPACITY, DEVICES, TORCH, Driver, answer, captures, collect_freed, counts, state, workspaces
from .nccl import install_nccl


def load_shim():
    source = Path(__file__).with_name("shim.cpp").read_text()
    version = hashlib.sha256((source + torch.__version__ + TORCH).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simulated_cuda")
    if not (library := cache / f"{version}.so").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include", "-xc++", "-", f"-L{TORCH}/lib"]
            subprocess.run([*command, "-lc10", "-ltorch_cpu", f"-o{folder}/shim.so"], input=source.encode(), check=True)
            os.replace(f"{folder}/shim.so", library)
    shim = ctypes.PyDLL(library)
    shim.next_freed.restype = ctypes.c_void_p
    shim.start(answer, DEVICES)
    return shim


def install_module():
    cuda, resize_on_cpu = torch.cuda, torch.UntypedStorage.resize_

    def count_devices():  # Even this makes CUDA unusable in a later fork.
        state.pid = state.pid or os.getpid()
        return DEVICES

    def start():
        cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(count_devices()))

    def exchange_device(index):
        before = -1 if index < 0 else cuda.current_device()
        torch._C._accelerator_setDeviceIndex(index)
        return before

    def new_storage(cls, *size, **named):
        if torch.device(named.get("device") or "cpu").type != "cuda":
            return torch._C.StorageBase.__new__(cls, *size, **named)
        return torch.empty(size or 0, dtype=torch.uint8, **named).untyped_storage()

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_cpu(storage, size)
        new, kept = torch.UntypedStorage(size, device=storage.device), min(size, storage.nbytes())
        ctypes.memmove(new.data_ptr(), storage.data_ptr(), kept)
        state.shim.swap_memory(ctypes.c_void_p(storage._cdata), ctypes.c_void_p(new._cdata))
        return storage

    def limit_memory(fraction, device=None):
        state.capacity = int(fraction * CAPACITY)

    def allocated(*_):
        collect_freed()
        return state.allocated

    def properties(device=None):
        index = cuda._get_device_index(device, optional=True)
        return SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=CAPACITY, uuid=f"simulated-{index}")

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **identity):
            cuda._lazy_init()
            place = () if identity else (torch.device("cuda", cuda._get_device_index(device, optional=True)),)
            return super().__new__(cls, *place, **identity)

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
            return super().__new__(cls, "cuda")

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = new_storage, resize
    vars(torch._C).update(
        _cuda_init=start,
        _cuda_getDeviceCount=count_devices,
        _cuda_setDevice=torch._C._accelerator_setDeviceIndex,
        _cuda_getDevice=lambda: state.shim.current_stream(-1) // 100,
        _cuda_getCurrentStream=lambda index: (state.shim.current_stream(index) % 100, index, 1),
        _cuda_getDefaultStream=lambda index: (0, index, 1),
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_setStream=lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity)),
        _cuda_synchronize=lambda: Driver.finish_device(cuda.current_device()),
        _cuda_set_sync_debug_mode=lambda mode: setattr(state, "sync_mode", mode),
        _cuda_emptyCache=lambda: None,
        _host_emptyCache=lambda: None,
        _cuda_clearCublasWorkspaces=workspaces.clear,
        _cuda_memoryStats=lambda _: {"num_ooms": state.ooms, "allocated_bytes": {"all": {"peak": state.peak}}},
    )
    vars(cuda).update(
        _cudart=object(),
        _device_count_nvml=lambda: DEVICES,
        get_device_properties=properties,
        _is_in_bad_fork=lambda: state.pid not in (None, os.getpid()),
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        Stream=Stream,
        Event=Event,
        CUDAGraph=CUDAGraph,
        graph_pool_handle=lambda: ([],),
        is_current_stream_capturing=lambda: state.shim.current_stream(-1) in captures,
        memory_allocated=allocated,
        max_memory_allocated=lambda *_: state.peak,
        memory_reserved=allocated,
        max_memory_reserved=lambda *_: state.peak,
        set_per_process_memory_fraction=limit_memory,
        mem_get_info=lambda *_: (CAPACITY - allocated(), CAPACITY),
        reset_peak_memory_stats=lambda *_: setattr(state, "peak", allocated()),
    )


def log_counts(*_):
    if path := os.environ.get("SIMULATED_CUDA_LOG"):
        with open(path, "a") as log:
            log.write(json.dumps({"pid": os.getpid(), "peak_bytes": state.peak, **counts}) + "\n")
    counts.clear()


def install():
    if state.shim is None:
        state.shim = load_shim()
        install_kernels()
        install_module()
        install_nccl()
        register_optimizer_step_post_hook(log_counts)
