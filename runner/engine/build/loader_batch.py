"""Building the data alone, to read its training loader's batch."""

from runner.contracts import Config
from runner.engine.build.sources import has_loaders, source_of
from runner.engine.device.randomness import seed_all
from runner.engine.lightning.datamodule import Loaded
from runner.runtime.assignment import Assignment


def loader_batch(assignment: Assignment) -> Config:
    config = assignment.config
    seed_all(config["seed"])
    source = source_of(config, not assignment.tasks)
    found: Config = {}
    if has_loaders(source):  # Streams are left unread, since counting their rows takes a whole pass.
        Loaded(source, found.update, lambda *_: None)
    return found
