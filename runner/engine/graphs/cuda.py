"""Every CUDA call that graphs need."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from runner.engine.device.capture import Uncapturable, prevent_capture
from runner.engine.device.memory import excuse_failed_allocation, ran_out_of_memory
from runner.engine.device.randomness import seed_all
from runner.engine.graphs.policy import Memory
from runner.errors import Restart, first_line
from runner.internals.cuda import CopySpy, intercepting_waits
from runner.runtime.process import Process

T = TypeVar("T")

WAITS = "the step waits for the GPU"
COPIES = "the step copies between the host and the GPU"
NOT_DETERMINISTIC = "a kernel that is not deterministic cannot be audited"
NO_GRAPHS = {"graphs": False}


@contextmanager
def trying(device: torch.device) -> Iterator[None]:
    """Turn a dry run's errors into reasons not to capture. The same slice has already run eagerly without them."""
    try:
        yield
    except Uncapturable:
        raise
    except torch.OutOfMemoryError as error:
        excuse_failed_allocation()
        if ran_out_of_memory(device):
            raise Restart("The GPU ran out of memory while a graph was prepared.", NO_GRAPHS) from error
        raise Uncapturable("the GPU's memory ran out while one was prepared") from error
    except Exception as error:
        raise Uncapturable(f"a dry run of the step raised {_described(error)}") from error


def measure_memory(process: Process, device: torch.device, compute: Callable[[], Any]) -> Memory:
    """The memory that `compute` needs, and this process's share of the GPU's."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    compute()
    needed = torch.cuda.max_memory_allocated(device) - before
    _empty_cache(device)
    memory = Memory(needed, *torch.cuda.mem_get_info(device))
    return memory.share(process.shared("gpu_sharers", "waiting for the others to load"))


@contextmanager
def dropping_graphs(device: torch.device) -> Iterator[None]:
    """Around code that deletes graphs. No replay may be running when its memory is freed."""
    _empty_cache(device)
    yield
    _empty_cache(device)


def _empty_cache(device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()


def kept_in_autograd(parameters: Mapping[str, nn.Parameter]) -> str | None:
    """The name of a parameter whose autograd node outlives a step, as when a hook keeps `parameter.clone()`.

    That node belongs to the stream on which it was made, and a capture may not depend on another stream.
    """

    def is_kept(parameter: nn.Parameter) -> bool:
        get_gradient_edge(parameter).node.metadata[__name__] = True  # type: ignore[index]
        return __name__ in get_gradient_edge(parameter).node.metadata  # type: ignore[operator]

    if kept := [name for name, parameter in parameters.items() if parameter.requires_grad and is_kept(parameter)]:
        gc.collect()
    return next((name for name in kept if is_kept(parameters[name])), None)


class Stream:
    """A CUDA stream. Its graphs run one at a time, as they share a cuBLAS workspace, a generator and a pool.

    Freeing one graph may free that workspace, so they are all dropped together with the stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._device, self._default = device, torch.cuda.default_generators[device.index]
        self._generator = self._default.clone_state()

    def dry_run(self, compute: Callable[[], Any], watches_copies: bool) -> None:
        """Run eagerly, and raise for anything that a capture forbids. A failed capture could corrupt the process."""
        seed_all(0, self._device)  # After seeding, cuDNN's dropout waits for the GPU, which this run must reveal.
        try:
            with self._current(), ExitStack() as stack:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
                torch.cuda.set_sync_debug_mode("error")
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
                stack.enter_context(intercepting_waits(lambda *_: prevent_capture(WAITS)))
                if watches_copies:  # Compiled code cannot run while its operations are being watched.
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                    stack.enter_context(CopySpy(lambda: prevent_capture(COPIES)))
                compute()
        except RuntimeError as error:
            if "synchronizing CUDA operation" in str(error):
                raise Uncapturable(WAITS) from error
            raise
        finally:
            self._stream.synchronize()

    def capture(self, compute: Callable[[], T], pool: Any = None) -> tuple[Any, T]:
        """The graph, and what `compute` returned. Each replay writes into those tensors."""
        graph, original = torch.cuda.CUDAGraph(), self._default.graphsafe_get_state()
        # A capture registers the state that the default generator has then.
        self._default.graphsafe_set_state(self._generator)
        try:
            # NCCL's watchdog and a loader's pinning thread make CUDA calls of their own meanwhile.
            with self._current(), torch.cuda.graph(graph, pool or self._pool, self._stream, "thread_local"):
                result = compute()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # After that, torch's allocator may believe that a capture is still under way.
            raise Restart(f"A slice could not be captured: {_described(error)}", NO_GRAPHS) from error
        finally:
            self._default.graphsafe_set_state(original)
        return graph, result

    def replay(self, graph: Any, seed: int) -> None:
        self._generator.manual_seed(seed)
        with self._current():
            graph.replay()

    def join(self) -> None:
        """Make later work on the current stream wait for this one. The host does not wait."""
        torch.cuda.current_stream().wait_stream(self._stream)

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield


def replay_all(replays: Sequence[tuple[Stream, Any, int]]) -> None:
    """Replay (stream, graph, seed) triples concurrently. Later work on the current stream waits for them all."""
    for stream, graph, seed in replays:
        stream.replay(graph, seed)
    for stream in {stream for stream, *_ in replays}:
        stream.join()


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
