"""The settings that several choices of data share."""

from typing import Annotated, ClassVar, Final, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from runner.config.schema import DataSchema, Natural, Schema, number_as_text
from runner.contracts import Config

RELEASE: Final = "0.3"


class FromFiles(DataSchema):
    """Data that is read from the user's files. These settings are layout, since the data's hash shows their effect."""

    layout: ClassVar[tuple[str, ...]] = ("allow_leakage", "read_as_release")
    unmarked_release: ClassVar[str] = "0.2"
    """That of a stored run that lacks data.read_as_release. Release 0.2 stored null."""
    allow_leakage: bool = False
    read_as_release: Annotated[Literal["0.1", "0.2", "0.3"] | None, BeforeValidator(number_as_text)] = None

    @model_validator(mode="after")
    def release_is_stored(self) -> Self:
        self.read_as_release = self.read_as_release or RELEASE
        return self

    @classmethod
    def migrated(cls, data: Config, stored: Config, summary: Config, folder: str) -> Config:
        """`data`, under the rules by which a stored run read its files, unless the user has named earlier ones."""
        if data.get("read_as_release") not in (None, RELEASE):
            return data
        return {**data, "read_as_release": stored.get("read_as_release", cls.unmarked_release) or "0.2"}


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
                f"data.fold={self.fold} is outside data.folds={self.folds}. Folds count from 0 to {self.folds - 1}."
            )
        return self


SCHEMAS: dict[str, type[Schema]] = {}
