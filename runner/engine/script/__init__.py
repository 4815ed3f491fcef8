"""Running a user's Lightning script in every replica. Its Trainer's `fit` hands its live objects to the engine."""

from typing import Any, NoReturn

from runner.errors import InputError


def module(path: str = "a script", **_: Any) -> NoReturn:
    """The `_target_` of such a run's model, which nothing but the script can build."""
    raise InputError(f"Only {path} can build this run's model. Build it as there, and load the run's weights.pt.")


loaders = module
