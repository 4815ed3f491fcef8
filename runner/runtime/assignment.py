"""What a process is to do, as plain data."""

from dataclasses import dataclass, field

from runner.contracts import ClientInfo, Config, Member


@dataclass(frozen=True)
class Mode:
    """How a command such as verify or evaluate differs from ordinary training."""

    checks_links: bool = False
    """For doctor, in place of training."""
    reads_loader: bool = False
    """Build the data alone, and report how its training loader makes batches."""
    traced_steps: int = 0
    """For verify: train only this many steps, and send the hashes of all that they read and compute."""
    evaluates: bool = False
    split: str | None = None
    """The one split to evaluate, in place of val and test."""
    predictions: str | None = None
    """The file for the predictions."""
    data_arguments: Config = field(default_factory=dict)
    """Offered to the data's `_target_`."""
    run_id: str | None = None
    """The run whose weights are evaluated."""
    pause_at: float | None = field(default=None, compare=False)
    """In a sweep with halving: the share of its steps after which the run validates, saves and stops."""

    @property
    def needs_every_process(self) -> bool:
        return self.checks_links or self.traced_steps > 0

    @property
    def only_trains(self) -> bool:
        return self == Mode()


@dataclass
class Assignment:
    """A process's instructions. They hold the resolved config, never the command line."""

    member: Member
    members: list[Member]
    config: Config
    tasks: dict[str, Config | str]
    folder: str | None
    """The run folder, for the leader alone."""
    mode: Mode = field(default_factory=Mode)
    sources: Config = field(default_factory=dict)
    """The user's source files that the run has imported before, by module."""
    logger_client: ClientInfo | None = None
    unset: list[str] = field(default_factory=list)
    """The keys under `batch` that the data's loaders decide, if it has any."""
    monitor: Config | None = None
    """As in `Job`."""
    script: Config = field(default_factory=dict)
    """In a script's training run: the `id` of its first fit, and whether this fit `is_settled` by an earlier start."""
    logs_replicas: bool = False
    """Whether their number may change, so that the history gives it."""
    run_folder: str | None = None
    """In an elastic run, in which any replica may come to lead: the folder's path on the first task's host."""
    is_remote: bool = False
    """In an elastic run: whether another task than the first starts this process."""
    # The process's own host fills in the rest.
    working_folder: str = "."
    environment: dict[str, str] = field(default_factory=dict)
    secret: str = field(default="", repr=False)
    """The one that every task was given, if any."""
    local_rank: int = 0
    local_count: int = 1
    """The replicas on this host."""

    @property
    def is_elastic(self) -> bool:
        return self.run_folder is not None

    def __post_init__(self) -> None:
        self.member = Member(*self.member)
        self.members = [Member(*member) for member in self.members]
        self.logger_client = ClientInfo(*self.logger_client) if self.logger_client else None
        self.mode = Mode(**self.mode) if isinstance(self.mode, dict) else self.mode
