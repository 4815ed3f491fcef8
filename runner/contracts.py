"""The interfaces that plugins implement, and the data that the engine passes to them.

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
    """A rule that adapts the batch and the learning rate to the number of replicas.

    It may also define `for_length(steps)`, which returns those of its settings that depend on the run's length.
    """

    def apply(self, base: Recipe) -> Recipe: ...


class Plan(Protocol):
    """Which rows each slice (microbatch) of each training batch holds."""

    @property
    def name(self) -> str:
        """Identifies the plan: two plans with the same name distribute the same rows in the same way."""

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
        """Plan the steps over the training set `data`. The result must not depend on the layout.

        `data` is the data set that the data plugin built, whose rows are usually (input, target) pairs.
        """


class Schedule(Protocol):
    def __call__(self, step: int) -> float:
        """The multiple of the learning rate that is used after `step` updates."""


class Measure(NamedTuple):
    """What a task computes for one slice: the summed loss, and the weight to divide it by for a mean.

    `logged` holds further values to log, each a mean over the slice's rows.
    """

    loss: Tensor
    weight: Tensor | float
    logged: Mapping[str, Any] = MappingProxyType({})
    extra: Mapping[str, Any] = MappingProxyType({})
    """Tensors and plain data that are sent to the other processes with the slice's report."""
    tokens: Tensor | float = 0
    """The number of tokens that the loss covers, for `tokens_per_second`."""

    def detached(self) -> Measure:
        return self._replace(loss=self.loss.detach())


class Task(Protocol):
    """Turns a model's output into a loss and metrics. The constructor is passed `data` if it has that parameter."""

    num_outputs: int
    summed: bool
    """Whether a batch's loss is the sum of its terms rather than their weighted mean."""

    def measure(self, output: Any, target: Any) -> Measure: ...

    def metrics(self, width: int) -> Mapping[str, Metric]:
        """The metrics for outputs with `width` columns: the same objects at every call."""

    def predict(self, output: Any, target: Any) -> Mapping[str, Sequence[Any]]:
        """The predictions as columns of plain values, with one entry for each row."""

    def update_metrics(self, output: Any, target: Any) -> int | None:
        """Reset the metrics and update them with one slice. Returns the output's width, or None if no row counts."""


class Export(NamedTuple):
    """The argument of a model's optional `save_for_export`, which fills `folder` and returns a description of it."""

    folder: Path
    merge: bool
    """Whether to fold an adapter into its base. A model without one raises `InputError`."""
    class_names: Sequence[str] | None
    encoding: Config
    """The content of the run's encoding.json."""
    task: str | None = None
    """The task that the run chose, such as regression."""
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
    """Whether the strategy supports batch.slicing=networks, which needs a Trainer in every replica."""
    shards_model: ClassVar[bool] = False
    """Whether each replica keeps only a part of the model. If so, the strategy gets the model on the CPU."""
    min_replicas: int | None = None
    """If set, the run continues while this many replicas are left. `assignment.members` lists those that train."""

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
        """Whether the run can start and continue without this process, provided another has the same role."""
        return False

    def regroups(self, experiment: Any) -> bool:
        """Whether the surviving processes continue when one is lost. Otherwise all restart from the checkpoint."""
        return False

    def inexact_because(self, recipe: Recipe) -> list[str]:
        """The reasons, if any, why this strategy's weights differ from those of a single device."""
        return []

    def check(self, recipe: Recipe, parity: str) -> None:  # noqa: B027
        """Raise `InputError` for settings that this strategy cannot run."""

    def examine(self, experiment: Any) -> None:  # noqa: B027
        """For `doctor`: check and time this process's connections. The leader returns once all processes are done."""

    @abstractmethod
    def run(self, experiment: Any) -> None:
        """Do the work of the process `experiment.process.member`. The argument is a `runner.engine.Experiment`.

        A process that trains calls `runner.engine.fit` with a `SlicedStrategy`, whose docstring says what to implement.
        """


@dataclass(frozen=True)
class Placement:
    """A cluster job as one of its tasks sees it. A task is one copy of the command; the first supervises the run."""

    name: str
    tasks: list[str]
    """The name of each task, for messages."""
    index: int
    replicas: list[int]
    """How many replicas each task starts. A strategy's other processes go to the first tasks, one each."""
    counts: dict[str, int]
    """The settings that the cluster decides, such as trainer.nodes."""
    host: str
    ports: list[int]
    """The first task listens on the first of these that is free."""
    bind: str
    token: str
    """Distinguishes this job's tasks from those of another job."""
    first_device: int = 0
    """The number, on this host, of the GPU of this task's first replica."""
    replicas_on_host: int = 1
    job_id: str | None = None
    """Stays the same when the cluster restarts the job. It names the run folder, so that the restart finds it."""
    restarted: bool | None = False
    """Whether the cluster has restarted this job. If False, a finished run with the same id is trained again.

    None means that the cluster does not say, but never gives this id to another job.
    """
    commands: list[list[str]] | None = None
    """For a cluster that does not start the tasks itself: each one's command, which runs `runner.launch.remote`."""
    began: float = 0.0
    """The job's start in Unix seconds, if ids can be reused. A run that finished earlier belongs to another job."""
    requeue: list[str] | None = None
    """A command that asks the cluster to restart the job, once the run has saved ahead of its time limit."""
    start_timeout: float | None = None
    """How many seconds to wait for a task to start. The default is trainer.timeout."""
    advice: str = ""
    """Shown when a task cannot reach the first one: a likely cause on this kind of cluster, and its remedy."""


class Cluster(Protocol):
    def join(self, wanted: Mapping[str, int]) -> Placement | None:
        """This process's placement, or None for a local run. `wanted` holds the counts that the user has set."""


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
    """The dotted name of a class whose constructor takes a `LoggerLink`.

    A call such as `self.logger.log_image` or `self.logger.experiment.add_image` is forwarded to its method of that
    name, and the return value is dropped.
    """
    lightning_class: str | None = None
    """The name of the Lightning logger class that `isinstance(self.logger, ...)` should accept."""
    attributes: Mapping[str, Any] | None = None
    """Plain data that can be read from `self.logger.experiment`."""


class LoggerLink(Protocol):
    """A logger client's access to the training process in which it runs."""

    folder: Path | None
    """The run folder in the leader, and None in other processes."""

    @property
    def step(self) -> int: ...

    def send(self, message: Any) -> None:
        """Pass a JSON-serialisable message to the logger's `receive`."""


class Logger(Protocol):
    """Copies a run's records to a tracking tool. It runs in the background, and its errors never stop a run.

    These methods are optional:

    `publish_table(run, header, rows)` adds a sweep's table to a run that has been closed. It is called on a new
    instance, and returns a line for the user or None.

    `for_another_host()` returns settings to add when cluster=ssh runs the logger on another host, in place of what the
    user has configured on this one. `for_a_rerun(folder)` returns those that a rerun inherits from that run.

    `log_samples(step, samples)` is called under logger.log_samples=true with the text that a language model generated
    during validation. Each sample has a `prompt`, and its `generated` and `expected` text.

    `client(run)` and `receive(message, step)` let the user's code call the logger. The first returns a `ClientInfo` and
    may be called before `open`. The second gets what that client sends.
    """

    def open(self, run: RunInfo) -> None: ...

    def log(self, record: Config) -> None:
        """Take one line of metrics.jsonl."""

    def close(self, summary: Config) -> str | None:
        """Take the content of summary.json. Return a line for the user, if there is anything to tell."""
