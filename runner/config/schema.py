"""Schemas for the engine's own settings, and base classes for those of plugins. The defaults are in conf/."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from runner.config import limits


def number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _precision(value: Any) -> Any:
    """Accept Lightning's spellings too."""
    return {"32": 32, "32-true": 32, "64": 64, "64-true": 64}.get(value, value) if isinstance(value, str) else value


def _should_be(text: str) -> Any:
    """Describe a setting that takes several types, since pydantic's message would name only the first."""
    return Field(description=text)


Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
TimeUnit = Literal["weeks", "days", "hours", "minutes", "seconds"]
Text = Annotated[str, BeforeValidator(number_as_text)]
Node = dict[str, Any]
Layers = Annotated[Count, Field(le=limits.MAX_LAYERS)]
Width = Annotated[Count, Field(le=limits.MAX_WIDTH)]
Replicas = Annotated[Count, Field(le=limits.MAX_REPLICAS)]
Servers = Annotated[Count, Field(le=limits.MAX_SERVERS)]
Switch = Annotated[bool | Literal["auto"], _should_be("auto, true or false")]
Batches = Annotated[
    Count | Share | None,
    _should_be("a whole number of batches from 1, a share of an epoch above 0 and up to 1.0, or null"),
]
BatchesOrNone = Annotated[
    Natural | Annotated[float, Field(ge=0, le=1)] | None,
    _should_be("a whole number of batches from 0, a share from 0.0 to 1.0, or null"),
]
Duration = Annotated[
    Annotated[str, Field(pattern=r"^[0-9]{1,6}(:[0-9]{2}){3}$")]
    | Annotated[dict[TimeUnit, Annotated[NonNegative, Field(le=1e8)]], Field(min_length=1)]
    | None,
    _should_be(
        "DD:HH:MM:SS, as in 00:12:00:00, or a mapping of weeks, days, hours, minutes or seconds, as in "
        "'{hours:12}'.\nIn a file, put quotes around the first form, since YAML reads 1:00:00:00 as a number"
    ),
]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True, allow_inf_nan=False)

    layout: ClassVar[tuple[str, ...]] = ()
    """The settings that do not affect the result, so that a resume or another host may change them."""
    scaled: ClassVar[tuple[str, ...]] = ()
    """The settings whose defaults depend on the number of replicas. A restarted job keeps their stored values."""


class DataSchema(Schema):
    task: ClassVar[str | None] = None
    """The data's own task, where it is known without reading the data."""
    paths: ClassVar[tuple[str, ...]] = ()
    """The `layout` settings that name files. Data is identified by its hash, so its location may change."""


class Batch(Schema):
    size: Annotated[Count, _should_be("a valid integer from 1, or loader")]
    slices: Count | None
    slicing: Literal["auto", "step", "networks"]
    collate: Literal["auto", "whole", "slices"]
    shuffle: bool
    eval_rows: Annotated[Count | Literal["loader"] | None, _should_be("a whole number from 1, loader or null")]


class Generation(Schema):
    samples: Annotated[Natural, Field(le=limits.MAX_SAMPLES)]
    tokens: Count
    temperature: NonNegative | None


class Trainer(Schema):
    nodes: Count
    devices: Annotated[
        Count, _should_be("a number of devices from 1, or auto for every GPU. CUDA_VISIBLE_DEVICES picks which")
    ]
    accelerator: Literal["auto", "cpu", "gpu", "cuda"]
    precision: Annotated[Literal[32, 64, "bf16-mixed", "bf16-true", "16-mixed"], BeforeValidator(_precision)]
    threads: Annotated[Count, Field(le=limits.MAX_THREADS)] | None
    loader_workers: Annotated[Natural, Field(le=limits.MAX_LOADER_WORKERS)]
    compile: bool
    graphs: Switch
    concurrent_slices: Annotated[Count | Literal["auto"], _should_be("a whole number from 1, or auto")]
    activation_checkpointing: Annotated[
        bool | Annotated[list[str], Field(min_length=1)],
        _should_be("true, false, or a list of the names of module classes, as in [Encoder,Decoder]"),
    ]
    matmul_precision: Literal["highest", "high", "medium"]
    channels_last: bool
    rewritten_parameters: list[str]
    sync_batchnorm: bool
    max_epochs: Count | None
    min_epochs: Natural | None
    max_time: Duration
    accumulate_grad_batches: Count
    limit_train_batches: Batches
    limit_val_batches: BatchesOrNone
    limit_test_batches: BatchesOrNone
    num_sanity_val_steps: Annotated[int, Field(ge=-1)]
    max_steps: Annotated[Natural | None, _should_be("a whole number from 0, or null in place of Lightning's -1")]
    gradient_clip_val: NonNegative | None
    gradient_clip_algorithm: Literal["norm", "value"] | None
    log_every_n_steps: Count
    check_val_every_n_epoch: Count | None
    val_check_interval: Batches
    validate_every_n_steps: Count | None
    generation: Generation
    checkpoint_every_n_steps: Count | None
    keep_checkpoints: Annotated[Count | Literal["all"], _should_be("a whole number from 1, or all")]
    max_restarts: Natural
    timeout: Annotated[Positive, AfterValidator(lambda seconds: min(seconds, limits.MAX_TIMEOUT))]


class Debug(Schema):
    eval_slices: Count | None
    overfit: bool
    profile: bool
    pdb: bool


class LoggerSwitches(Schema):
    log_samples: bool = False


class ClusterSwitches(Schema):
    trusted_network: bool = False


def _has_pattern(group: Node) -> Node:
    if not isinstance(group.get("match"), str):
        raise ValueError("A group needs a pattern")
    return group


class OptimizerSwitches(Schema):
    groups: Annotated[
        list[Annotated[Node, AfterValidator(_has_pattern)]] | None,
        _should_be("a list of patterns with their settings, as in [{match:'backbone.*',lr:1e-5}]"),
    ] = None


# The engine reads these from the node of any plugin of the group.
SWITCHES: dict[str, type[Schema]] = {
    "logger": LoggerSwitches,
    "cluster": ClusterSwitches,
    "optimizer": OptimizerSwitches,
}


class Root(Schema):
    # Other top-level keys are the user's own variables, added with + or in a recipe.
    model_config = ConfigDict(extra="allow")

    seed: Annotated[int, Field(ge=0, lt=2**63)]
    parity: Literal["exact", "fast"]
    resume: Text | None
    resume_step: Natural | None
    resume_changed_code: bool
    init_from: Text | None
    batch: Batch
    trainer: Trainer
    debug: Debug
    callbacks: dict[str, Node | None] | list[Node] | None
