"""What the engine trains: a model with a task, or a user's LightningModule."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from runner.contracts import Measure
from runner.engine.step.reports import Report


class Learner(Protocol):
    module: Any
    """The LightningModule that the Trainer and the callbacks see."""
    model: nn.Module
    """What weights.pt holds."""
    summed: bool
    has_hooks: bool
    """Whether the module has code of its own that runs between steps."""
    keeps_outputs: bool
    """Whether reports carry what a training step returned, for a hook that reads it."""
    evaluates_in_order: bool
    """Whether this process evaluates every slice itself."""

    @property
    def output(self) -> Any:
        """What the last evaluated slice returned."""

    def can_score(self, split: str) -> bool: ...

    def measure(self, batch: Any, index: int, rows: int) -> Measure: ...

    def run_whole(self, batch: Any, index: int, rows: int) -> tuple[Any, Measure]:
        """Run the step on a whole `transferred` batch. Also returns the output that Lightning's optimization needs."""

    def backward(self, loss: Tensor, gradient: Tensor) -> None: ...

    def transferred(self, batch: Any, split: str) -> Any:
        """Apply Lightning's transfer hooks. A step that is given the returned object does not apply them again."""

    def merge_reports(
        self, split: str | None, reports: Sequence[Report], ends_epoch: bool = True
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Merge the reports of a step or of a split.

        Returns the step's logged values, and those that close an epoch or an evaluation.
        """

    def state(self) -> dict[str, Any] | None:
        """What `merge_reports` has gathered, for a checkpoint."""

    def restore(self, state: dict[str, Any]) -> None: ...

    def evaluate(self, batch: Any, index: int, rows: int, split: str) -> Measure:
        """Evaluate one slice. Its calls of metrics are in `extra["calls"]`, for `merge_reports` to replay."""

    def predict(self, batch: Any) -> Mapping[str, Sequence[Any]]:
        """Columns with an entry for each row of `batch`, which `evaluate` has just been given."""

    def roots(self) -> Mapping[str, Any]:
        """The objects from which a step can reach any state, by the names that messages give them."""

    def untracked(self, owner: Any) -> Collection[str]:
        """Those of an object's attributes that the engine itself carries from slice to slice."""
