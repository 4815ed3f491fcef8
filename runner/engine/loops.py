"""Lightning's loops, with validation and the end of a step placed by the plan.

All use of Lightning's private names is here, which is why its version range is narrow.
"""

from typing import Any, Protocol

import pytorch_lightning as pl
from pytorch_lightning.loops import _FitLoop, _TrainingEpochLoop


class Schedule(Protocol):
    def validates(self) -> bool:
        """Whether validation follows the update that was just made."""

    def end_step(self) -> None:
        """Called when a step, its validation and any hooks for the end of its epoch are over."""


def install(trainer: pl.Trainer, schedule: Schedule) -> None:
    loop = _Epochs(trainer, min_epochs=None, max_epochs=trainer.max_epochs)
    loop.epoch_loop = _Steps(trainer, max_steps=trainer.max_steps)
    loop.schedule = loop.epoch_loop.schedule = schedule
    trainer.fit_loop = loop
    # The supervisor handles signals, and the wish to stop travels with the step's sum.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


class _Steps(_TrainingEpochLoop):
    schedule: Schedule

    def _broadcast_sigterm_tensor(self) -> None:
        pass

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self.schedule.validates()

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if not self._num_ready_batches_reached():
            self.schedule.end_step()


class _Epochs(_FitLoop):
    schedule: Schedule

    def on_advance_end(self) -> None:
        whole = self.epoch_loop._num_ready_batches_reached()
        super().on_advance_end()
        if whole:
            self.schedule.end_step()
