"""The choices that read folders of the user's files."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from runner.config.schema import DataSchema, Fraction, Natural, Schema, Text

Side = Annotated[int, Field(ge=1, le=4096)]


class ImageFolder(DataSchema):
    task = "classification"
    path: Text | None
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


SCHEMAS: dict[str, type[Schema]] = {
    "runner.plugins.sharding.File": Schema,
    "runner.plugins.data.image_folder.image_folder": ImageFolder,
}
