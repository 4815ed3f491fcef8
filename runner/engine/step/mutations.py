"""Parameters that a step writes to, such as a momentum teacher's. Every slice starts from the step's values."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.engine.device.transfer import to_host
from runner.engine.device.write_detection import Sampler, Watch, same
from runner.engine.step.buffers import Buffers
from runner.errors import Restart
from runner.internals.torch import is_sharded
from runner.progress import warn

IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")

Written = dict[str, tuple[Tensor, int]]
"""For each parameter that slices wrote to: their values, with NaN where none changed it, and their rows."""


class ParameterMutations:
    """`known` names the parameters, and the large buffers, that a step is known to write to."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], buffers: Buffers, known: Collection[str] = ()) -> None:
        self._parameters, self.buffers = parameters, buffers
        self.names = [name for name in parameters if name in known]
        self.known = list(known)
        buffers.written.update(known)
        self._start: dict[str, tuple[Tensor, Tensor]] = {}
        self._last: Written = {}
        self._sampler = Sampler(parameters)
        self._guards: list[list[Watch]] = []

    def begin_step(self) -> None:
        self._start, self._last = {}, {}
        for name in self.names:
            self._keep(name)

    def take(self, rows: int) -> Written:
        """Return what the last slice wrote, and restore the values from the step's start."""
        return self._take(rows) if self._start else {}

    @torch.no_grad()
    def _take(self, rows: int) -> Written:
        written = {}
        for name, (storage, start) in self._start.items():
            parameter = self._parameters[name]
            if not torch.equal(parameter, start):
                value = parameter.where(parameter != start, torch.nan)
                # Slices usually agree, and then share one copy.
                earlier = self._last.get(name, (value,))[0]
                written[name] = earlier if same(earlier, value) else value, rows
            parameter.data = storage  # The step may have assigned another, even a student's own.
            if name in written:
                storage.copy_(start)
        self._last = written
        return written

    def commit(self, written: Written) -> None:
        for name, (value, _) in written.items():
            parameter = self._parameters[name]
            value = value.to(parameter.device)
            with torch.no_grad():
                parameter.copy_(parameter.where(value.isnan(), value))

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """Start tracking each parameter or buffer that the block is about to write to, even if its values stay."""
        owners = {storage_of(parameter): name for name, parameter in self._parameters.items()}
        owners.pop(None, None)
        constants = {key: storage_of(buffer) for key, buffer in self.buffers.constants().items()}

        def before_write(tensor: Tensor) -> None:
            for key in [key for key, storage in constants.items() if storage == storage_of(tensor)]:
                self.buffers.keep(key)
            name = owners.get(storage_of(tensor))
            if name is not None and name not in self._start and self._parameters[name].is_floating_point():
                self.names.append(name)
                self._keep(name)

        with WriteSpy(before_write):
            yield

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Detect slices writing to an untracked parameter. The run then restarts from a checkpoint, and tracks it."""
        self._guards.append([self._watch()])
        try:
            yield
            self._check(self._guards[-1])
        finally:
            self._guards.pop()

    def watching(self, copies: Mapping[str, nn.Parameter]) -> Callable[[], None]:
        """Inside `guarding`, watch these short-lived copies of parameters too, until the result is called."""
        if not self._guards:
            return lambda: None
        watch, watches = Watch(Sampler(copies), {}), self._guards[-1]
        return lambda: watches.append(watch.stop())

    def _watch(self) -> Watch:
        return Watch(self._sampler, self.buffers.constants())

    def _check(self, watches: Sequence[Watch]) -> None:
        watches[0].stop()
        samples = to_host([watch.samples for watch in watches])
        changed = {name for watch, found in zip(watches, samples, strict=True) for name in watch.changed(*found)}
        if unknown := sorted(changed - {*self.names, *self.buffers.written}):
            kind = "parameter" if unknown[0] in self._parameters else "buffer"
            message = f"A step has begun to write to the {kind} {unknown[0].removeprefix('model.')}."
            raise Restart(message, {"rewritten_parameters": list(dict.fromkeys([*self.known, *self.names, *unknown]))})

    def _keep(self, name: str) -> None:
        storage = self._parameters[name].data
        self._start[name] = storage, storage.clone()


class WriteSpy(TorchFunctionMode):
    def __init__(self, before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), named: Any = None) -> Any:
        name, named = getattr(function, "__name__", ""), named or {}
        targets = [named.get("out"), *written_by(function, arguments)]
        if name.startswith("embedding") and named.get("max_norm") is not None:
            targets += arguments[1:2]
        for target in targets:
            if isinstance(target, Tensor):
                self._before_write(target)
        return function(*arguments, **named)


def sets_data(function: Any) -> bool:
    """Whether a function that `__torch_function__` is given is an assignment to `.data`."""
    return getattr(function, "__name__", "") == "__set__" and function.__self__.__name__ == "data"


def written_by(function: Any, arguments: Sequence[Any]) -> Sequence[Any]:
    """The tensors that a `__torch_function__` call writes to through its first argument."""
    name = getattr(function, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if not arguments or not (is_in_place or name in IN_PLACE_OPERATORS or sets_data(function)):
        return ()
    return arguments[0] if isinstance(arguments[0], list | tuple) else arguments[:1]


def add_written(ours: Written, later: Written) -> Written:
    """Merge two nodes' writes, element by element. Where both wrote different values, they are averaged by rows."""
    for name, (right, right_rows) in later.items():
        left, left_rows = ours.get(name, (right, 0))
        rows = left_rows + right_rows
        if left is not right:
            right = right.to(left.device)
            left = right.where(left.isnan(), left)
            if (differs := (left != right) & ~right.isnan()).any():
                warn(
                    f"The slices of a step write different values to the parameter {name.removeprefix('model.')}. "
                    "Their row-weighted mean is kept, which a loop over whole batches would not do. "
                    "Write it in a hook, or set batch.slices=1."
                )
                mean = left.double() * (left_rows / rows) + right.double() * (right_rows / rows)
                left = mean.to(left.dtype).where(differs, left)
        ours[name] = left, rows
    return ours


def storage_of(tensor: Tensor) -> int | None:
    has_one = tensor.layout == torch.strided and tensor.numel() and not is_sharded(tensor)
    return tensor.untyped_storage().data_ptr() if has_one else None
