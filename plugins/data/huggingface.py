"""data=datasets: a Hugging Face data set, handed to the reader that suits its columns."""

import io
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from runner.config.build import build
from runner.engine import Splits
from runner.errors import InputError, first_line, suggest
from runner.files import make_folder, write_text
from runner.progress import still_working

from .conversations.forms import ANSWER, TURNS
from .download import reporting_cache_growth
from .file_names import quoted
from .image_folder.listing import Labelled

USUAL_SPLITS = {"train": ("train",), "val": ("validation", "valid", "val", "dev"), "test": ("test",)}


@dataclass(frozen=True, order=True)
class EmbeddedImage:
    """An image stored in a row of a data set, with the interface of a file."""

    row: int
    name: str
    column: Any = field(compare=False)

    def read_bytes(self) -> bytes:
        cell = self.column[self.row].as_py() or {}
        return cell.get("bytes") or Path(cell.get("path") or "").read_bytes()

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.read_bytes())

    def __str__(self) -> str:
        return self.name


def datasets(
    path: str,
    name: str | None,
    revision: str | None,
    reader: str | None,
    train_split: str | None,
    val_split: str | None,
    test_split: str | None,
    chosen_task: str | None = None,
    tokenizer: Any = None,
    image_processor: Any = None,
    encoding: Mapping[str, Any] | None = None,
    new_rows: bool = False,
    **settings: Any,
) -> Splits:
    """Load the data set, and pass it to a reader with the `settings` that are not None."""
    loaded, notes = _load(path, name, revision), list[str]()
    settings = {key: value for key, value in settings.items() if value is not None}
    splits = _chosen(loaded, {"train": train_split, "val": val_split, "test": test_split}, new_rows)
    features = loaded[splits["train"]].features
    labels = [key for key, kind in features.items() if type(kind).__name__ == "ClassLabel"]
    labels = labels or [key for key in features if key in ("label", "labels")]
    if encoding:
        reader, target = encoding["reader"], encoding["target_column"]
    else:
        target = settings.get("target", labels[0] if len(labels) == 1 else None)
        reader = reader or _reader_for(features, target)
    if reader in ("table", "image_folder") and not new_rows:
        if target is None or (isinstance(target, str) and target not in features):
            raise InputError(
                f"Set data.target to the column of data.path={path} that is to be predicted. "
                f"{suggest(str(target), features)}"
            )
        splits = {key: one for key, one in splits.items() if key == "train" or _has_labels(loaded[one], target)}
        settings["target"] = target
    if reader == "text":  # It holds out the end of the text.
        splits = {"train": splits["train"]}
    if unread := [one for one in loaded if one not in splits.values()]:
        notes.append(f"splits that are not read: {quoted(unread)}; see data.val_split and data.test_split")

    offered = {"chosen_task": chosen_task, "tokenizer": tokenizer, "image_processor": image_processor}
    offered |= {"encoding": encoding, "new_rows": new_rows}
    node = yaml.safe_load((files("runner.conf") / "data" / f"{reader}.yaml").read_bytes()) | {"path": path}
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        if reader == "image_folder":
            offered["listed"] = {key: _images(loaded[one], one, target, new_rows) for key, one in splits.items()}
        else:
            node |= {"target": target} if reader == "table" else {}
            for key, one in splits.items():
                file = Path(folder, key, Path(path).name if new_rows else one)
                node["path" if key == "train" else f"{key}_path"] = str(_written(loaded[one], file, reader))
        try:
            read: Splits = build("data", node | settings, **offered)
        except InputError as error:
            raise InputError(re.sub(rf"{re.escape(folder)}/\w+/", lambda _: f"{path}, split ", str(error))) from error
    read.notes = [f"{path} is read as by data={reader}", *notes, *read.notes]
    read.encoding = {**(read.encoding or {}), "reader": reader, "target_column": target}
    return read


def _load(path: str, name: str | None, revision: str | None) -> Mapping[str, Any]:
    import datasets as library
    from huggingface_hub.constants import HF_HUB_CACHE

    library.disable_progress_bars()  # Each replica would draw its own.
    library.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report reading a local folder to the Hub.
    folder = Path(path).expanduser()
    if not folder.is_dir() and (folder.exists() or path.startswith(("/", ".", "~"))):
        raise InputError(
            f"data.path={path} is not a folder. Name one that save_to_disk wrote, or a data set on the Hub."
        )
    caches = Path(HF_HUB_CACHE, f"datasets--{path.replace('/', '--')}", "blobs"), Path(library.config.HF_DATASETS_CACHE)
    try:
        if any((folder / file).exists() for file in ("dataset_dict.json", "state.json")):
            loaded = library.load_from_disk(str(folder))
        else:
            with reporting_cache_growth(path, *caches):
                loaded = library.load_dataset(str(folder) if folder.is_dir() else path, name, revision=revision)
    except Exception as error:  # Its exceptions have no common class.
        raise InputError(
            f"data.path={path} cannot be loaded: {first_line(error)}\n"
            "Check the name and the connection. For a data set with several subsets, set data.name."
        ) from error
    return loaded if isinstance(loaded, Mapping) else {"train": loaded}


def _chosen(loaded: Mapping[str, Any], asked: Mapping[str, str | None], new_rows: bool) -> dict[str, str]:
    """The data set's name for each of our splits. New rows are read as the training split is."""
    if len(loaded) == 1 and (new_rows or not any(asked.values())):
        return {"train": next(iter(loaded))}
    for key, name in asked.items():
        if name is not None and name not in loaded:
            raise InputError(f"data.{key}_split={name} is not a split of the data set. {suggest(name, loaded)}")
    free = [name for name in loaded if name not in asked.values()]
    found = {key: asked[key] or next((one for one in USUAL_SPLITS[key] if one in free), None) for key in asked}
    if (first := found[needed := "test" if new_rows else "train"]) is None:
        raise InputError(f"The data set has the splits {quoted(list(loaded))}. Set data.{needed}_split to one.")
    return {"train": first} if new_rows else {key: name for key, name in found.items() if name}


def _image_columns(features: Mapping[str, Any]) -> list[str]:
    return [key for key, kind in features.items() if type(kind).__name__ == "Image"]


def _reader_for(features: Mapping[str, Any], target: str | int | None) -> str:
    if _image_columns(features):
        return "image_folder"
    if target is None and features.keys() & {*TURNS, *ANSWER}:
        return "conversations"
    return "text" if target is None and list(features) == ["text"] else "table"


def _has_labels(split: Any, target: str | int) -> bool:
    """Whether the split has real labels. A benchmark's test split often has the class -1 throughout."""
    if not isinstance(target, str):
        return True
    return target in split.features and not set(split.with_format("arrow")[target].unique().to_pylist()) <= {-1, None}


def _images(split: Any, name: str, target: Any, new_rows: bool) -> list[Labelled]:
    if len(columns := _image_columns(split.features)) != 1:
        raise InputError(f"The data set has {len(columns)} columns of images, and a classifier reads one.")
    table = split.with_format("arrow")[:]
    images, names = table[columns[0]], getattr(split.features.get(target), "names", None)
    labels = table[target].to_pylist() if target in split.features else [None] * len(split)
    paths, rows = [path for chunk in images.chunks for path in chunk.field("path").to_pylist()], []
    for row, label in enumerate(labels):
        is_known = label is not None and not (names and label == -1)
        if isinstance(label, float | list | dict) or not (is_known or new_rows):
            raise InputError(f"Row {row} of the split {name} has the {target} {label}, which is not one class.")
        file = EmbeddedImage(row, paths[row] or f"{name}[{row}]", images)
        rows.append(Labelled(file, str(names[label] if names else label) if is_known else ""))
    return rows


def _written(split: Any, file: Path, reader: str) -> Path:
    """Write a split to a file, since the readers take files. They then hold the data in memory."""
    still_working()
    if reader != "text":
        make_folder(file.parent)
        split.to_parquet(str(file))
    elif "text" in split.features:
        write_text(file, "".join(row.removesuffix("\n") + "\n" for row in split["text"][:] if row), sync=False)
    else:
        raise InputError(f"data.reader=text needs a column text, and the data set has {quoted(list(split.features))}.")
    return file
