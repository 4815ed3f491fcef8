"""data=datasets, which also takes the settings of the readers that it hands its rows to."""

from importlib.util import find_spec
from typing import Any, ClassVar, Literal, Self

from pydantic import create_model, model_validator

from runner.config.schema import Schema, Text

from .files import ImageFolder
from .folds import Folded, FromFiles
from .table import Table
from .text import Conversations, PlainText


class OwnSettings(FromFiles, Folded):
    paths = ("path",)
    layout = (*paths, *FromFiles.layout)
    has_large_outputs: ClassVar[bool] = True  # It may hold conversations.
    path: Text
    name: Text | None
    revision: Text | None
    reader: Literal["table", "image_folder", "conversations", "text"] | None
    train_split: Text | None
    val_split: Text | None
    test_split: Text | None

    @model_validator(mode="after")
    def is_installed(self) -> Self:
        if find_spec("datasets") is None:
            raise ValueError("data=datasets needs datasets. In Lockstep's folder, run: pip install '.[datasets]'")
        return self


OF_READERS: dict[str, Any] = {
    name: (field.rebuild_annotation() | None, None)
    for reader in (PlainText, Conversations, ImageFolder, Table)
    for name, field in reader.model_fields.items()
    if name not in (*OwnSettings.model_fields, "val_path", "test_path", "labels")
}
SCHEMAS: dict[str, type[Schema]] = {
    "runner.plugins.data.huggingface.datasets": create_model("Datasets", __base__=OwnSettings, **OF_READERS)
}
