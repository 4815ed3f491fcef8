"""What the engine asks of each kind of plugin.

Scaling rules, sharding policies, strategies and loggers are built while the config is checked, so their modules must
not import torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor
    from torchmetrics import Metric

Config = dict[str, Any]

IGNORED_TARGET = -100


@dataclass(frozen=True)
class Recipe:
    """The global batch, its slices and the learning rate, which rises from `warmup_from` over `warmup_steps`."""

    size: int
    slices: int
    lr: float
    warmup_from: float
    warmup_steps: int = 0

    def grown(self, factor: int) -> Recipe:
        return replace(self, size=self.size * factor, slices=self.slices * factor)

    def warm_up(self, step: int) -> float:
        """The multiple of `lr` that is used after `step` updates."""
        if step >= self.warmup_steps or not self.lr:
            return 1.0
        first = self.warmup_from / self.lr
        return first + (1 - first) * step / self.warmup_steps


class Scaling(Protocol):
    """It may also have `for_length(steps)`, which returns those of its settings that follow the run's length."""

    def apply(self, base: Recipe) -> Recipe: ...


class Plan(Protocol):
    @property
    def name(self) -> str:
        """Equal for two plans that deal the same rows in the same way."""

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def rows_per_epoch(self) -> int: ...

    @property
    def smallest_slice(self) -> int:
        """The fewest rows in any slice that is not empty."""

    def slices(self, number: int) -> Sequence[NDArray[np.int64]]:
        """The row numbers in each slice of batch `number`, which counts from 0 through all epochs."""


class Sharding(Protocol):
    def plan(self, data: Any, recipe: Recipe, seed: int, shuffle: bool) -> Plan:
        """Plan the steps over the training set `data`. The result must not depend on the layout."""


class Schedule(Protocol):
    def __call__(self, step: int) -> float:
        """The multiple of the learning rate that is used after `step` updates."""


class Measure(NamedTuple):
    """A slice's summed loss, the weight that turns it into a mean, and other values to log, each a mean over rows."""

    loss: Tensor
    weight: Tensor | float
    logged: Mapping[str, Any] = MappingProxyType({})
    extra: Mapping[str, Any] = MappingProxyType({})
    """Tensors and plain data that travel with the slice's report."""
    tokens: Tensor | float = 0
    """Those that the loss counts, for `tokens_per_second`."""

    def detached(self) -> Measure:
        return self._replace(loss=self.loss.detach())


class Task(Protocol):
    """Turns a model's output into a loss and into metrics. Its class is given `data` if it names that argument."""

    num_outputs: int
    summed: bool
    """Whether a batch's loss is the sum of its terms rather than their weighted mean."""

    def measure(self, output: Any, target: Any) -> Measure: ...

    def metrics(self, width: int) -> Mapping[str, Metric]:
        """The metrics for outputs with `width` columns: the same objects at every call."""

    def predict(self, output: Any, target: Any) -> Mapping[str, Sequence[Any]]:
        """Columns of plain values, with one entry for each row."""

    def update_metrics(self, output: Any, target: Any) -> int | None:
        """Reset the metrics, update them with one slice and return the width; or None if no row counts."""


class Export(NamedTuple):
    """What a model's optional `save_for_export` is given. That fills `folder`, and returns what it wrote, in words."""

    folder: Path
    merge: bool
    """Whether to fold an adapter into its base. A model without one raises `InputError`."""
    class_names: Sequence[str] | None
    encoding: Config
    """The content of the run's encoding.json."""
    task: str | None = None
    """The run's choice, such as regression."""
    units: dict[str, float] | None = None
    """The `mean` and `scale` of a standardised target. A model that has folded them into its weights clears this."""


class Member(NamedTuple):
    """One process of a run."""

    role: str
    rank: int

    def __str__(self) -> str:
        return f"{self.role} {self.rank}"


class Strategy(ABC):
    """Decides which processes a run has, and what each of them does."""

    lets_slices_meet: ClassVar[bool] = False
    """Whether its `SlicedStrategy` serves batch.slicing=networks, for which every replica must run a Trainer."""
    shards_model: ClassVar[bool] = False
    """Whether each of several replicas keeps a part of the model. It then gets the model on the host, to move it."""
    min_replicas: int | None = None
    """If set, a run goes on while it has this many. In `run`, `assignment.members` lists those that train."""

    @property
    def shares_batches(self) -> bool:
        """Whether the replicas divide each batch, so that every one of them needs a slice."""
        return True

    def replicas(self, requested: int) -> int:
        """How many processes compute slices, when trainer.nodes × trainer.devices is `requested`."""
        return requested

    def members(self, replicas: int) -> list[Member]:
        """The processes to start. The first is the leader, which writes the results, and the last are the replicas."""
        return [Member("replica", rank) for rank in range(replicas)]

    def is_expendable(self, member: Member) -> bool:
        """Whether the run can start and go on without this process, as long as it has one of its kind."""
        return False

    def regroups(self, experiment: Any) -> bool:
        """Whether the survivors of a loss go on by themselves. Otherwise they are restarted from the checkpoint."""
        return False

    def inexact_because(self, recipe: Recipe) -> list[str]:
        """Why this strategy does not give the bits of a single device."""
        return []

    def check(self, recipe: Recipe, parity: str) -> None:  # noqa: B027
        """Raise `InputError` for settings that this strategy cannot run."""

    def examine(self, experiment: Any) -> None:  # noqa: B027
        """For the doctor: check and time this process's links. The leader returns once all processes have."""

    @abstractmethod
    def run(self, experiment: Any) -> None:
        """Do the work of `experiment.process.member`, in that process. It is given a `runner.engine.Experiment`.

        A process that trains calls `runner.engine.fit` with a `SlicedStrategy`, whose docstring lists its duties.
        """


@dataclass(frozen=True)
class Placement:
    """A job on a cluster, as one of its tasks sees it. The first task supervises the run."""

    name: str
    tasks: list[str]
    """What messages call each task."""
    index: int
    replicas: list[int]
    """How many each task starts. A strategy's other processes go to the first tasks, one each."""
    counts: dict[str, int]
    """The settings that the cluster decides, such as trainer.nodes."""
    host: str
    ports: list[int]
    """The first task listens on the first of these that is free."""
    bind: str
    token: str
    """Tells this job's tasks from another's."""
    first_device: int = 0
    """The number, on this host, of the GPU of this task's first replica."""
    replicas_on_host: int = 1
    job_id: str | None = None
    """Stays the same when the cluster restarts the job. It names the run folder, so that the restart finds it."""
    restarted: bool | None = False
    """None where the cluster does not say, but gives no other job this id. Under False, a finished run is done anew."""
    commands: list[list[str]] | None = None
    """Where nothing has started the tasks yet: for each, a command that runs `python -m runner.launch.remote`."""
    began: float = 0.0
    """Where an earlier job may have had this id: a run that finished before this time, in Unix seconds, was its."""
    requeue: list[str] | None = None
    """A command that has the cluster start the job again, for a run that has saved before its time limit."""
    start_timeout: float | None = None
    """The seconds to wait for a task that has yet to start, if not trainer.timeout."""
    advice: str = ""
    """For a task that does not reach the first: a cause that is particular to this cluster, and its remedy."""


class Cluster(Protocol):
    def join(self, wanted: Mapping[str, int]) -> Placement | None:
        """This process's place, or None for a local run. `wanted` holds the counts that the user has set."""


@dataclass(frozen=True)
class RunInfo:
    """What a logger is told about a run."""

    id: str
    folder: Path
    config: Config
    name: str
    strategy: str
    sweep: str | None = None
    extra: Config = field(default_factory=dict)
    """Facts to show beside the config: `setting`, `choices` and, once the data is loaded, `experiment_hash`."""
    resumed: bool = False
    """Whether an earlier command began this run."""


class ClientInfo(NamedTuple):
    """How the user's calls of `self.logger` reach a logger. It is sent to every training process."""

    target: str
    """The dotted name of a class, which is given a `LoggerLink`. A call of `self.logger.experiment.add_image`, or of
    `self.logger.log_image`, becomes one of what it has under those names. What that returns is not passed on."""
    lightning_class: str | None = None
    """The name of Lightning's logger for which `self.logger` passes in `isinstance`."""
    attributes: Mapping[str, Any] | None = None
    """Plain data that can be read from `self.logger.experiment`."""


class LoggerLink(Protocol):
    """What a logger's client has of its training process."""

    folder: Path | None
    """The run folder, in the leader alone."""

    @property
    def step(self) -> int: ...

    def send(self, message: Any) -> None:
        """Have the logger's `receive` called with this, which JSON must be able to hold."""


class Logger(Protocol):
    """Copies a run's records to a tracking tool. It is called off the step's path, and its faults stop no run.

    It may also have `publish_table(run, header, rows)`, which adds a sweep's table to a run that has been closed. That
    is called on a new instance, and returns a line for the user or None.

    It may have `for_another_host()` too, which returns settings to add to its own where cluster=ssh has it run on
    another host. They stand for what the user has set up on this one. Likewise `for_a_rerun(folder)` returns those that
    a rerun takes over from the run in that folder.

    It may have `log_samples(step, samples)`, which under logger.log_samples=true takes what a language model wrote at a
    validation: for each sample, its `prompt`, `generated` and `expected` text.

    To take calls from the user's code, it has `client(run)`, which returns a `ClientInfo` and may be called before
    `open`, and `receive(message, step)`, which gets what that client sends.
    """

    def open(self, run: RunInfo) -> None: ...

    def log(self, record: Config) -> None:
        """Take one line of metrics.jsonl."""

    def close(self, summary: Config) -> str | None:
        """Take the content of summary.json. Return a line for the user, if there is anything to tell."""
