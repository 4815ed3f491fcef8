"""The choices that read folders of the user's files."""

from importlib import import_module
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from runner.config.schema import Count, Fraction, Natural, Node, Schema, Text
from runner.contracts import Config
from runner.errors import InputError

from .folds import Folded, FromFiles
from .table import Columns

Side = Annotated[int, Field(ge=1, le=4096)]


class ImageFolder(FromFiles, Folded):
    task = "classification"
    paths = ("path",)
    layout = (*paths, *FromFiles.layout)
    path: Text | None
    labels: Text | Annotated[list[Text], Field(min_length=1)] | Literal[False] | None = None
    target: Text | None = None
    transform: list[Node] | Node | None = None
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None
    channels: Literal[1, 3] | None
    val_size: Fraction
    test_size: Fraction
    split_seed: Natural
    shift: Fraction
    flip: bool

    @model_validator(mode="after")
    def training_rows_remain(self) -> Self:
        if self.val_size + self.test_size >= 1:
            raise ValueError(
                f"data.val_size={self.val_size} and data.test_size={self.test_size} leave no training rows. Lower one."
            )
        return self


class Shards(Columns):
    block_rows: Count
    sample_rows: Count
    missing: list[str | int]

    @staticmethod
    def files_to_deal(config: Config) -> int | None:
        """How many training files the sharding deals to slices. They are listed, and not opened."""
        path, policy = config["data"]["path"], config["sharding"]["_target_"]
        if path is None or policy not in ("runner.plugins.sharding.Auto", "runner.plugins.sharding.File"):
            return None
        # Imported late, since only this choice needs it.
        listing = import_module("runner.plugins.data.shards.listing")
        try:
            release = config["data"].get("read_as_release")
            splits, _ = listing.by_split(listing.Location("data.path", path, release, config["trainer"]["timeout"]))
        except InputError as error:
            raise InputError(f"{error}\nIf only other hosts have the files, set batch.slices.") from error
        return len(splits["train"])


SCHEMAS: dict[str, type[Schema]] = {
    "runner.plugins.sharding.File": Schema,
    "runner.plugins.data.shards.dataset.shards": Shards,
    "runner.plugins.data.image_folder.image_folder": ImageFolder,
}
