"""The settings of cross-validation, which several choices of data share."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from runner.config.schema import DataSchema, Natural, Schema


class Folded(DataSchema):
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    fold: Natural | None = None

    @model_validator(mode="after")
    def fold_exists(self) -> Self:
        if self.folds is None:
            if self.fold is not None:
                raise ValueError(f"data.fold={self.fold} needs the number of folds. Set it, as in data.folds=5.")
        elif getattr(self, "val_path", None) is not None:
            raise ValueError("data.folds and data.val_path both give the validation rows. Unset one.")
        elif self.fold is None:
            self.fold = 0
        elif self.fold >= self.folds:
            raise ValueError(
                f"data.fold={self.fold} is none of the data.folds={self.folds}. They count from 0 to {self.folds - 1}."
            )
        return self


SCHEMAS: dict[str, type[Schema]] = {}
