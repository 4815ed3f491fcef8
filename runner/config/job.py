"""A validated job: everything needed to start a run, as plain data."""

from dataclasses import dataclass, field

from runner.contracts import Config, Placement
from runner.runtime.assignment import Mode


@dataclass
class Job:
    config: Config
    """The resolved config. Environment variables that may be secret remain as references."""
    choices: dict[str, str]
    """The option chosen in each config group."""
    overrides: list[str]
    folder: str
    folder_is_default: bool
    working_folder: str
    hydra_files: dict[str, str] = field(default_factory=dict)
    """Text for the run folder's .hydra/, by relative path."""
    environment: dict[str, str] = field(default_factory=dict)
    instructions: dict[str, str] = field(default_factory=dict)
    """The CPU instruction sets used by the stored run from which this job is made."""
    tasks: dict[str, Config | str] = field(default_factory=dict)
    """If the task depends on the data: each candidate's node, or the reason why the overrides do not fit it."""
    unset: list[str] = field(default_factory=list)
    """The unset keys under `batch`, which the data loaders or the model may still decide once they are built."""
    chosen: dict[str, str] = field(default_factory=dict)
    """The optimizer, scheduler and task settings that the user has set and no interpolation reads, with values."""
    recipe: Config = field(default_factory=dict)
    """The optimizer's settings that the model has supplied, since the user chose no optimizer."""
    monitor: Config | None = None
    """A stored run's monitor, or just the `name` that the user has set. None means the task's default."""
    recorded: Config = field(default_factory=dict)
    """For the summary: the config's `interpolations`, the checksums of its `variables`, and a sweep's `setting`."""
    placement: Placement | None = None
    earlier: Config | None = None
    """The summary of the run that this job continues."""
    source: str | None = None
    """With resume_step: the run folder from which this job's folder has yet to be filled."""
    follows: bool = False
    """Whether this cluster task gets the experiment's config from the first task."""
    scratch: bool = False
    """Whether the folder is thrown away afterwards."""
    mode: Mode = field(default_factory=Mode)
    sweep: str | None = None
    name: str | None = None
