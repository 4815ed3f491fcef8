"""What steers the rate and the end of a run: its schedulers, wherever they are kept, and early stopping."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning.callbacks import EarlyStopping
from torch.optim.lr_scheduler import LRScheduler

from runner.engine.state.tracked import TrackedState
from runner.engine.step.rates import Rates


def kept_schedulers(state: TrackedState, trainer: Any) -> dict[str, LRScheduler]:
    """By path, those that a module keeps in its attributes and has not given to the Trainer."""
    given = [config.scheduler for config in trainer.lr_scheduler_configs]
    values = {path: entry.value for path, entry in state.snapshot().entries.items()}
    return {path: one for path, one in values.items() if isinstance(one, LRScheduler) and one not in given}


def all_schedulers(state: TrackedState, trainer: Any) -> list[Any]:
    return [*(config.scheduler for config in trainer.lr_scheduler_configs), *kept_schedulers(state, trainer).values()]


def undoing(state: TrackedState, trainer: Any, is_whole: bool) -> Callable[[], None]:
    """A function that puts back these, the rates, and the gradients and attributes that a whole step may read."""
    attributes = state.snapshot() if is_whole else None
    owners = [*all_schedulers(state, trainer), *(one for one in trainer.callbacks if isinstance(one, EarlyStopping))]
    states = [dict(one.state_dict()) for one in owners]
    rates, stops = Rates(trainer.optimizers), trainer.should_stop
    module = trainer.lightning_module
    gradients = {} if module.automatic_optimization else {weight: weight.grad for weight in module.parameters()}

    def undo() -> None:
        if attributes:
            attributes.restore()
        for owner, its_state in zip(owners, states, strict=True):
            owner.load_state_dict(its_state)
        rates.restore()
        trainer.should_stop = stops
        for weight, gradient in gradients.items():
            weight.grad = gradient

    return undo
