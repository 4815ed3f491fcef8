"""A checked job: all that is needed to run it, as plain data."""

from dataclasses import dataclass, field

from runner.contracts import Config, Placement
from runner.runtime.assignment import Mode


@dataclass
class Job:
    config: Config
    """Resolved, but for references to variables whose text is not to be stored."""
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
    """The vector instructions of the stored run that this job is made from."""
    tasks: dict[str, Config | str] = field(default_factory=dict)
    """Where only the data can tell its task: each task's node, or why the overrides do not fit it."""
    unset: list[str] = field(default_factory=list)
    """The keys under `batch` that the data's loaders or the model may yet settle otherwise, once they are built."""
    chosen: dict[str, str] = field(default_factory=dict)
    """The settings and groups that the user has set and their config does not read, each with its value as shown."""
    recipe: Config = field(default_factory=dict)
    """The optimizer's settings that the model has supplied, since the user chose no optimizer."""
    monitor: Config | None = None
    """A stored run's monitor, or the `name` of one that the user has set. None for the task's default."""
    recorded: Config = field(default_factory=dict)
    """For the summary: the config's `interpolations`, the checksums of its `variables`, and a sweep's `setting`."""
    placement: Placement | None = None
    earlier: Config | None = None
    """The summary of the run that this job continues."""
    source: str | None = None
    """Under resume_step: the folder from which the job's own is still to be filled."""
    follows: bool = False
    """Whether this task of a cluster knows the experiment only from the first task."""
    scratch: bool = False
    """Whether the folder is thrown away afterwards."""
    mode: Mode = field(default_factory=Mode)
    sweep: str | None = None
    name: str | None = None
