"""`data=shards`: the settings in, the engine's data sets out."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.engine import Process, Splits
from runner.errors import InputError

from ..file_names import first_few
from ..releases import EARLIER
from ..table import MISSING, Encoded, Options, Spelling, describe
from ..table.columns import Cells
from ..table.targets import class_names
from ..urls import shown
from .checks import HeldOutRows, row_keys
from .listing import Place, by_split
from .rows import ShardRows
from .survey import Encoder, Source, fit_sample, index


def shards(
    path: str | None,
    target: str | int | None,
    val_path: str | None = None,
    test_path: str | None = None,
    block_rows: int = 4096,
    sample_rows: int = 20_000,
    ignore: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    text: Sequence[str | int] = (),
    missing: Sequence[str | int] = MISSING,
    max_categories: int = 1000,
    text_features: int = 2048,
    decimal: str | None = None,
    date_order: str | None = None,
    chosen_task: str | None = None,
    tokenizer: Any = None,
    encoding: Mapping[str, Any] | None = None,
    new_rows: bool = False,
    numeric: Sequence[str | int] = (),
    allow_leakage: bool = False,
    read_as_release: str | None = None,
) -> Splits:
    if path is None or target is None:
        raise InputError("data=shards needs data.path, a folder or a glob of files, and data.target, a column.")
    process = Process.current
    paths = {"data.path": path, "data.val_path": val_path, "data.test_path": test_path}
    as_text, checks_copies = tokenizer is not None, not (allow_leakage or new_rows or read_as_release in EARLIER)
    places = {key: Place(key, one, read_as_release) for key, one in paths.items() if one is not None}
    spelling = Spelling([str(cell) for cell in missing], decimal, date_order, read_as_release)
    options = Options(ignore, categorical, text, max_categories, text_features, chosen_task, as_text, numeric)

    def survey() -> dict[str, Any]:
        sources, notes = _sources(places, new_rows)
        fitted = encoding or fit_sample(
            sources["train"], target, options, spelling, sample_rows, block_rows, notes, checks_copies
        )
        encoder = Encoder(fitted, spelling, block_rows, new_rows)
        indexes = _indexes(sources, encoder, checks_copies, notes)
        notes += describe(fitted) + [note for one in indexes.values() for note in one.pop("notes")]
        return {"encoding": fitted, "indexes": indexes, "notes": notes}

    found = process.once("shards", survey, "waiting for the files to be indexed") if process else survey()
    fitted = found["encoding"]
    encoder = Encoder(fitted, spelling, block_rows, new_rows)
    datasets = {split: ShardRows(places[one["key"]], one, encoder) for split, one in found["indexes"].items()}
    if new_rows:
        datasets["train"] = datasets["test"]  # The model's sizes are read from it.
    classes = class_names(fitted["target"])
    return Splits(datasets, task=fitted["task"], notes=found["notes"], class_names=classes, encoding=fitted)


def _indexes(sources: Mapping[str, Source], encoder: Encoder, checks_copies: bool, notes: list[str]) -> dict[str, Any]:
    """The training files come last, so that their rows can be compared with the others' as they pass."""
    identifiers = [spec["name"] for spec in encoder.encoding["columns"] if spec["kind"] == "group" and checks_copies]
    held = {split: HeldOutRows(split, identifiers) for split in sources if split != "train"}
    indexes = {split: index(split, sources[split], encoder, rows.add) for split, rows in held.items()}

    def compare(block: Encoded, cells: Cells) -> None:
        keys = row_keys(block) if checks_copies and held else []
        for rows in held.values():
            rows.meet(keys, cells)

    if "train" in sources:
        indexes = {"train": index("train", sources["train"], encoder, compare), **indexes}
    for rows in held.values():
        rows.check(notes)
    return indexes


def _sources(places: Mapping[str, Place], new_rows: bool) -> tuple[dict[str, Source], list[str]]:
    """Each split's files, and what the user should know of them."""
    main = places["data.path"]
    if new_rows:
        names, skipped = main.names()
        sources = {"test": Source(main, names)}
    else:
        splits, skipped = by_split(main)
        sources = {split: Source(main, names) for split, names in splits.items()}
        for split in ("val", "test"):
            if place := places.get(f"data.{split}_path"):
                names, others = place.names()
                skipped += others + splits.get(split, [])
                sources[split] = Source(place, names)
                if both := _urls(sources["train"]) & _urls(sources[split]):
                    raise InputError(f"{min(both)} is in both data.path and {place.key}. Narrow data.path with a glob.")
    notes = ["files: " + ", ".join(f"{len(source.names):,} {split}" for split, source in sources.items())]
    if list(sources) == ["train"]:
        notes[0] += "; nothing is scored without data.val_path or data.test_path"
    if skipped:
        notes.append(f"not read: {first_few(skipped)}")
    return sources, notes


def _urls(source: Source) -> set[str]:
    return {shown(source.place.address(name)) for name in source.names}
