"""The choices that train on text."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from runner.config.schema import (
    Count,
    Fraction,
    Layers,
    Natural,
    NonNegative,
    Positive,
    Schema,
    Text,
    Width,
)
from runner.contracts import Config

from .core import Task
from .folds import Folded, FromFiles

MAX_RANK = 2**14


class PlainText(FromFiles):
    task = "language_model"
    paths = ("path",)
    layout = ("path", "charset", *FromFiles.layout)
    path: Text
    context: Count
    val_size: Fraction
    test_size: Fraction
    charset: Text | None

    @model_validator(mode="after")
    def leaves_training_text(self) -> Self:
        if self.val_size + self.test_size >= 1:
            raise ValueError(
                f"data.val_size={self.val_size} and data.test_size={self.test_size} leave no text "
                "for training. Keep their sum below 1."
            )
        return self

    @model_validator(mode="after")
    def charset_exists(self) -> Self:
        try:
            "a".encode(self.charset or "utf-8")
        except LookupError as error:
            raise ValueError(f"data.charset={self.charset} is not a text encoding. Try utf-8 or cp1252.") from error
        return self


class Conversations(FromFiles, Folded):
    task = "language_model"
    paths = ("path", "val_path", "test_path")
    layout = (*paths, "ignore_keys", *FromFiles.layout)
    # The logits of a long row take hundreds of megabytes, so an evaluation's slice is no larger than a step's.
    has_large_outputs: ClassVar[bool] = True
    path: Text
    val_path: Text | None
    test_path: Text | None
    val_size: NonNegative
    test_size: NonNegative
    split_seed: Annotated[int, Field(ge=0, lt=2**32)]
    context: Annotated[int, Field(ge=2)] | None
    chat_template: Text | None
    ignore_keys: list[Text] = Field(default_factory=list)

    @model_validator(mode="after")
    def sizes_are_shares_or_counts(self) -> Self:
        for key, size in (("val_size", self.val_size), ("test_size", self.test_size)):
            if size > 1 and size % 1:
                raise ValueError(f"data.{key}={size} is not a size. Give a share below 1, or a whole number of rows.")
        return self


class GPT(Schema):
    layers: Layers
    heads: Count
    width: Width
    dropout: Fraction

    @model_validator(mode="after")
    def heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"model.width={self.width} cannot be shared among model.heads={self.heads}. "
                f"Set model.width={self.width + -self.width % self.heads}."
            )
        return self


class Lora(Schema):
    r: Annotated[Natural, Field(le=MAX_RANK)]
    alpha: Positive
    dropout: Fraction
    target_modules: Annotated[
        Annotated[list[Text], Field(min_length=1)] | str | None,
        Field(description="a list of layers' names, such as [q_proj,v_proj], a regular expression, all-linear or null"),
    ]


class HuggingFace(Schema):
    layout = ("revision",)  # The run knows the model by its hash.
    name: Text
    revision: Text | None = None
    max_tokens: Count | None
    freeze: list[Text]
    lora: Lora | None = None
    balancing_loss: bool = False

    @staticmethod
    def default_optimizer(model: Config) -> tuple[str, Config]:
        """The learning rates of transformers' Trainer, and of Dettmers et al. (2023) for an adapter."""
        lora = model.get("lora")
        return "adamw", {"lr": 2e-4 if isinstance(lora, Mapping) and lora.get("r") else 5e-5}

    @model_validator(mode="after")
    def is_installed(self) -> Self:
        if find_spec("transformers") is None:
            raise ValueError(
                "model=huggingface needs transformers. In Lockstep's folder, run: pip install '.[huggingface]'"
            )
        if self.lora and self.lora.r and find_spec("peft") is None:
            raise ValueError("model.lora needs peft. In Lockstep's folder, run: pip install '.[huggingface]'")
        return self


SCHEMAS: dict[str, type[Schema]] = {
    "runner.plugins.data.conversations.dataset.conversations": Conversations,
    "runner.plugins.data.text.text": PlainText,
    "runner.plugins.models.gpt.GPT": GPT,
    "runner.plugins.models.huggingface.HuggingFace": HuggingFace,
    "runner.plugins.tasks.language_model.LanguageModel": Task,
}
