"""The training loader's own batch, where it must be known before the run's processes build the data."""

from collections.abc import Callable

from runner.config.job import Job
from runner.config.validate import schemas
from runner.contracts import Config
from runner.errors import InputError
from runner.files import to_json

USUAL: Config = {"size": 64, "shuffle": True}

AskLoader = Callable[[Job], Config]
"""The keys under `batch` that the job's loaders set, if it has any. Only a process that builds the data can tell."""


class LoaderBatches:
    """Asks once for each data config, however many of a sweep's jobs share it."""

    def __init__(self, ask: AskLoader | None) -> None:
        self._ask = ask
        self._known: dict[str, Config] = {}

    def of(self, trial: Callable[[Config], Job], is_required: bool) -> Config:
        """`trial` gives the job as it would be with such a loader. batch.size=loader requires that there is one."""
        job, found = trial({}), Config()
        if (target := job.config["data"]["_target_"]) not in schemas():
            is_circular = (source := _source(job)) != _source(trial({"size": 2 * USUAL["size"]}))
            if is_required and is_circular:
                raise InputError(
                    "batch.size=loader reads the loader's size, and the data's settings read ${batch.size}.\n"
                    "Write a number in one of the two places."
                )
            if is_required and self._ask is None:
                raise InputError("batch.size=loader needs a process that builds the data. Here, give a number.")
            if self._ask and not is_circular and source not in self._known:
                self._known[source] = self._ask(job)
            found = {} if is_circular else self._known.get(source, {})
        if is_required and not found:
            raise InputError(
                f"batch.size=loader takes the size of a train_dataloader, and the data, {target}, has none.\n"
                "Give the rows of a step, as in batch.size=64."
            )
        return found


def _source(job: Job) -> str:
    """All that the loaders are built from. A module that has its own is built from the model's settings."""
    data, model = job.config["data"], job.config["model"]
    return to_json([data, model if model["_target_"] == data["_target_"] else None, job.environment])
