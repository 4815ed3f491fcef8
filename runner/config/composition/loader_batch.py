"""Reading the training loader's batch settings, when they are needed before the run's processes build the data."""

from collections.abc import Callable

from runner.config.job import Job
from runner.config.validate import schemas
from runner.contracts import Config
from runner.errors import InputError
from runner.files import to_json

USUAL: Config = {"size": 64, "shuffle": True}

AskLoader = Callable[[Job], Config]
"""Returns the `batch` settings of the job's loaders, if it has any. It builds the data in another process."""


class LoaderBatches:
    """Caches the answers, so that the jobs of a sweep that share a data config build it only once."""

    def __init__(self, ask: AskLoader | None) -> None:
        self._ask = ask
        self._known: dict[str, Config] = {}

    def of(self, trial: Callable[[Config], Job], is_required: bool) -> Config:
        """The loader's `batch` settings.

        `trial` resolves the job for given ones. With `is_required`, a loader must exist.
        """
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
                "Give the batch size, as in batch.size=64."
            )
        return found


def _source(job: Job) -> str:
    """A key for everything that the loaders depend on. That includes the model if it provides its own loaders."""
    data, model = job.config["data"], job.config["model"]
    return to_json([data, model if model["_target_"] == data["_target_"] else None, job.environment])
