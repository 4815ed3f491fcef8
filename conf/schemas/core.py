"""The choices that read no file of the user's."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from runner.config.schema import (
    Count,
    DataSchema,
    Fraction,
    Layers,
    Natural,
    Node,
    NonNegative,
    Positive,
    Replicas,
    Schema,
    Servers,
    Text,
    Width,
)

from .folds import Folded


class Linear(Schema):
    weight: float | None
    bias: float | None


class MLP(Schema):
    hidden: list[Width]
    dropout: Fraction
    batch_norm: bool


class CNN(Schema):
    channels: Annotated[list[Width], Field(min_length=1)]
    padding: Annotated[Natural, Field(le=1000)]
    hidden: Width
    batch_norm: bool
    dropout: Fraction


class ResNet(Schema):
    channels: Annotated[list[Width], Field(min_length=1)]
    blocks: Layers


class Digits(Folded):
    task = "classification"


class Mnist(Folded):
    task = "classification"
    layout = paths = ("root",)
    root: Text | None
    val_rows: Natural


class Points(DataSchema):
    task = "regression"
    x: Annotated[list[float], Field(min_length=1)]
    y: list[float]

    @model_validator(mode="after")
    def pairs_are_whole(self) -> Self:
        if len(self.x) != len(self.y):
            raise ValueError(f"data.x has {len(self.x)} values and data.y has {len(self.y)}. Give one y for each x.")
        return self


class Task(Schema):
    monitor: Text | None
    monitor_mode: Literal["min", "max"] | None = None
    loss: Node
    metrics: dict[str, Node | None]


class Classification(Task):
    class_weights: list[NonNegative] | None


class Optimizer(Schema):
    """Settings left as None are not passed, so torch's own defaults hold."""

    lr: NonNegative
    weight_decay: NonNegative | None = None
    maximize: bool | None = None
    foreach: bool | None = None
    fused: bool | None = None


class SGD(Optimizer):
    momentum: NonNegative | None = None
    dampening: float | None = None
    nesterov: bool | None = None

    @model_validator(mode="after")
    def nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("optimizer.nesterov=true needs momentum. Set optimizer.momentum=0.9.")
        return self


class Adam(Optimizer):
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = None
    eps: NonNegative | None = None
    amsgrad: bool | None = None


class Constant(Schema):
    warmup_steps: Natural


class Cosine(Constant):
    total_steps: Natural | None
    floor: Fraction


class Step(Constant):
    step_size: Count
    gamma: Positive


class DDP(Schema):
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    min_replicas: Count | None = None


class FSDP(Schema):
    units: list[str] | None = None
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    min_replicas: Count | None = None


class ParameterServer(Schema):
    mode: Literal["sync", "async"]
    servers: Servers
    max_staleness: Natural | Literal["auto"] | None
    aggregate: Count | None


class Networked(Schema):
    interface: Text | None
    port: Annotated[int, Field(ge=1, le=65535)] | None


class AutoCluster(Networked):
    start_timeout: Positive | None = None


class Ssh(Networked):
    hosts: list[Text] | Text
    hosts_file: Text | None
    command: Annotated[list[Text], Field(min_length=1)]
    python: Text | None
    workdir: Text | None
    address: Text | None


class Off(Schema):
    scaled = ("orders",)
    orders: Replicas


class Scaling(Schema):
    factor: Replicas


class LinearScaling(Scaling):
    warmup_steps: Natural | None


class Wandb(Schema):
    project: Text | None
    entity: Text | None
    name: Text | None
    group: Text | None
    tags: list[Text]
    mode: Literal["online", "offline", "disabled"] | None
    log_weights: bool


class Mlflow(Schema):
    tracking_uri: Text | None
    experiment: Text | None
    name: Text | None
    tags: dict[str, Text]
    log_weights: bool


SCHEMAS: dict[str, type[Schema]] = {
    "runner.plugins.models.Linear": Linear,
    "runner.plugins.models.MLP": MLP,
    "runner.plugins.models.CNN": CNN,
    "runner.plugins.models.ResNet": ResNet,
    "runner.plugins.data.digits": Digits,
    "runner.plugins.data.points": Points,
    "runner.plugins.data.mnist": Mnist,
    "runner.plugins.data.fashion_mnist": Mnist,
    "runner.plugins.tasks.Classification": Classification,
    "runner.plugins.tasks.Regression": Task,
    "torch.optim.SGD": SGD,
    "torch.optim.Adam": Adam,
    "torch.optim.AdamW": Adam,
    "runner.plugins.schedulers.Constant": Constant,
    "runner.plugins.schedulers.Cosine": Cosine,
    "runner.plugins.schedulers.Step": Step,
    "runner.plugins.strategies.Single": Schema,
    "runner.plugins.strategies.DDP": DDP,
    "runner.plugins.strategies.FSDP": FSDP,
    "runner.plugins.strategies.ParameterServer": ParameterServer,
    "runner.plugins.sharding.Auto": Schema,
    "runner.plugins.sharding.Data": Schema,
    "runner.plugins.sharding.Off": Off,
    "runner.plugins.scaling.Fixed": Scaling,
    "runner.plugins.scaling.BatchOnly": Scaling,
    "runner.plugins.scaling.Linear": LinearScaling,
    "runner.plugins.scaling.Sqrt": Scaling,
    "runner.plugins.clusters.Auto": AutoCluster,
    "runner.plugins.clusters.Ssh": Ssh,
    "runner.plugins.clusters.Local": Schema,
    "runner.plugins.loggers.Mlflow": Mlflow,
    "runner.plugins.loggers.TensorBoard": Schema,
    "runner.plugins.loggers.Wandb": Wandb,
}
