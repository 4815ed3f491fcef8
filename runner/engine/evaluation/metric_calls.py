"""A slice's calls of metrics are recorded, and every process that runs a Trainer replays those of all slices in order.

So each metric goes through what it would on one device, whatever it does with its states. Where a call is known only
to add to them, and that takes less room than its arguments, the added states stand for it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from runner.engine.device.capture import is_capturing
from runner.engine.device.digests import digest
from runner.engine.device.randomness import own_randomness, seed_all
from runner.engine.device.transfer import map_tensors, tensors_in
from runner.engine.evaluation import metric_states
from runner.engine.evaluation.metric_states import States, emptied, parts
from runner.engine.state.plain import NotPlain, freeze, thaw
from runner.errors import InputError
from runner.internals import torchmetrics as internals
from runner.internals.torch import version

METHODS = ("update", "forward", "compute", "reset")
# Arguments up to this size cost little to keep, for a batch of an evaluation and for a slice of a training step.
SMALL_BYTES = 2**15
SMALL_BYTES_IN_TRAINING = 2**20
# The metrics of these packages treat each row by itself, so the states of a batch's slices add up too.
BY_ROW = tuple(f"torchmetrics.{name}." for name in ("classification", "regression", "segmentation", "text"))


class Call(NamedTuple):
    """One recorded call of a metric. It is sent between processes as a list, so its values are `freeze`d."""

    path: str
    method: str
    arguments: Any = None
    """The positional and the named ones, or None if `states` stands for them."""
    states: Any = None
    dtypes: Any = None
    """The default one, and that of autocast if it was on."""
    generator: Tensor | None = None
    """The state of torch's, if the call drew from it."""


class Journal:
    """Records one slice's metric calls. Each runs on an empty copy of the state, so the real metric is unchanged."""

    def __init__(self, metrics: Mapping[str, Metric], training: bool) -> None:
        self._metrics, self._training = metrics, training
        self.calls: list[Call] = []
        self._values: list[tuple[Tensor, int, list[Any]]] = []
        """Each number that a call returned, with its version then and its `origin`."""
        self._is_in_call = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, metric in self._metrics.items():
                own = vars(metric)
                for name in METHODS:
                    stack.callback(own.update, {name: own[name]}) if name in own else stack.callback(own.pop, name)
                    own[name] = partial(self._intercept, path, name, getattr(metric, name))
            yield

    def origin(self, logged: Any) -> list[Any] | None:
        """Which recorded call returned the logged value, and under what name. For a Metric, it is its last call."""
        if isinstance(logged, str):
            places = [place for place, call in enumerate(self.calls) if call[:2] == (logged, "forward")]
            return [places[-1], None] if places else None
        for value, then, origin in self._values if isinstance(logged, Tensor) else ():
            if logged.data_ptr() == value.data_ptr() and version(value) == then:
                return origin
        return None

    def _intercept(self, path: str, method: str, function: Any, /, *arguments: Any, **named: Any) -> Any:
        if self._is_in_call:  # Replaying the outer call makes this one again.
            return function(*arguments, **named)
        if method == "reset":
            return self.calls.append(Call(path, method, freeze([(), {}]), dtypes=freeze(_dtypes(self._metrics[path]))))
        self._is_in_call = True
        try:
            value = self._record(path, method, partial(function, *arguments, **named), (arguments, named))
        finally:
            self._is_in_call = False
        self._values += [(one, version(one), [len(self.calls) - 1, name]) for name, one in numbers(value).items()]
        return value

    def _record(self, path: str, method: str, run: Any, given: Any) -> Any:
        metric = self._metrics[path]
        inner = parts(metric)
        ours, earlier = set(map(id, inner)), []
        if method == "compute":
            earlier = [one for one in self.calls if ours.intersection(map(id, parts(self._metrics[one.path])))]
        touched = {id(part): part for one in earlier for part in parts(self._metrics[one.path])}
        is_known = all(map(_adds_by_contract, inner))
        given = given if is_known else _cloned(given)  # A user's metric may change its arguments.
        with emptied(list((touched | {id(part): part for part in inner}).values())):
            for part in inner if is_capturing() else ():  # Checking waits for the GPU. The replay still does it.
                vars(part).update({"validate_args": False} if "validate_args" in vars(part) else {})
            for call in earlier:
                replay(self._metrics[call.path], call)
            before, generator = list(map(internals.attributes, inner)), torch.get_rng_state()
            value = self._value_of(run, method)
            call = Call(path, method, dtypes=freeze(_dtypes(metric)))
            if not torch.equal(generator, torch.get_rng_state()):
                call = call._replace(generator=generator)
            self.calls.append(self._with_content(call, given, run, before, is_known))
        return value

    def _value_of(self, run: Any, method: str) -> Any:
        try:
            return run()
        except ValueError:
            if not self._training or method not in ("forward", "compute"):
                raise
            return torch.tensor(torch.nan)  # Such as R² of one row. The replay raises if the whole batch has no value.

    def _with_content(self, call: Call, given: Any, run: Any, before: States, is_known: bool) -> Call:
        """Fill in the call's arguments or its resulting states. The metric must still hold those states."""
        metric, size = self._metrics[call.path], size_of(given)
        runs_a_network = internals.has_network(metric)  # No replica should run that on all rows.
        if self._training:
            may_add = is_known and (runs_a_network or (size > SMALL_BYTES_IN_TRAINING and _is_by_row(metric)))
        else:
            may_add = is_known or runs_a_network or size > SMALL_BYTES
        states = self._added(call, run, before, is_known) if may_add else None
        with suppress(NotPlain):
            if states and (runs_a_network or size_of(states) <= max(size, SMALL_BYTES)):
                return call._replace(states=freeze(states))
        with suppress(NotPlain):
            return call._replace(arguments=freeze(_cloned(given) if is_known else given))
        with suppress(NotPlain):
            if states := states if may_add else self._added(call, run, before, is_known):
                return call._replace(states=freeze(states))
        raise InputError(
            f"The metric {call.path.lstrip('.')} is given an object that cannot be sent between processes.\n"
            "Give it tensors, numbers or text, in lists and dicts."
        )

    def _added(self, call: Call, run: Any, before: States, is_known: bool) -> States | None:
        """The states that the call produced, if adding them to a metric has the same effect as the call."""
        metric = self._metrics[call.path]
        if call.method not in ("update", "forward") or call.generator is not None or not metric_states.can_add(metric):
            return None
        states = metric_states.states_of(metric)
        if is_known:
            for theirs, part, old in zip(states, parts(metric), before, strict=True):
                changed = {name: new for name, new in internals.attributes(part).items() if new is not old.get(name)}
                if not all(isinstance(new, torch.dtype) for new in changed.values()):  # FID notes its features' type.
                    return None
                theirs |= changed
        elif not _adds_again(metric, states := _cloned(states), run):
            return None
        return states


def replay(metric: Metric, call: Call, arguments: Any = None) -> Any:
    """Repeat the call, optionally with other `arguments`, and return its value. Added states return None."""
    if call.states:
        return metric_states.add(metric, thaw(call.states, metric.device))
    positional, named = arguments or thaw(call.arguments, metric.device)
    (default, autocast), usual = thaw(call.dtypes, metric.device), torch.get_default_dtype()
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if call.generator is not None:
            torch.set_rng_state(call.generator.clone())  # torch cannot read a view of a message.
        stack.callback(torch.set_default_dtype, usual)
        torch.set_default_dtype(default)
        if autocast:
            stack.enter_context(torch.autocast(metric.device.type, autocast))
        return getattr(metric, call.method)(*positional, **named)


def results(name: str, metric: Any) -> dict[str, Any]:
    with same_randomness():
        return metric_states.flattened(name, metric.compute())


@contextmanager
def same_randomness() -> Iterator[None]:
    """Seed the generators alike on every replica, since a metric such as KID draws random numbers."""
    with own_randomness():
        seed_all(0)
        yield


def numbers(value: Any, name: str = "") -> dict[str, Tensor]:
    """The single numbers in a metric's value, by their `flattened` names."""
    if isinstance(value, Mapping):
        return {key: one for part in value for key, one in numbers(value[part], f"{name}/{part}").items()}
    return {name: value} if isinstance(value, Tensor) and value.numel() == 1 else {}


def size_of(value: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(value))


def _adds_by_contract(metric: Metric) -> bool:
    """Whether the metric declares that its states can be added, as torchmetrics' own `forward` assumes."""
    return metric.full_state_update is False and type(metric).__module__.startswith(("torchmetrics.", "runner."))


def _is_by_row(metric: Metric) -> bool:
    return type(metric).__module__.startswith(BY_ROW)


def _adds_again(metric: Metric, states: States, run: Any) -> bool:
    """Whether a second call adds the same `states` again, and changes nothing else."""

    def rest() -> str:
        return digest([(internals.attributes(part), list(part.buffers(recurse=False))) for part in parts(metric)])

    once = rest()
    run()
    twice, is_steady = metric_states.states_of(metric), rest() == once
    with emptied(parts(metric)):
        metric_states.add(metric, states)
        metric_states.add(metric, states)
        expected = metric_states.states_of(metric)
    pairs = list(zip(tensors_in(twice), tensors_in(expected), strict=False))
    return (
        is_steady
        and digest(map_tensors(Tensor.size, twice)) == digest(map_tensors(Tensor.size, expected))
        and all(torch.allclose(ours, theirs.to(ours.dtype), atol=0, equal_nan=True) for ours, theirs in pairs)
    )


def _cloned(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to_dense().as_subclass(Tensor).clone(), value)


def _dtypes(metric: Metric) -> list[torch.dtype | None]:
    kind = metric.device.type
    return [torch.get_default_dtype(), torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None]
