"""`data=shards`: the settings in, the engine's data sets out."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.engine import Process, Splits
from runner.errors import InputError

from ..file_names import quoted
from ..migration import LEGACY_RELEASES
from ..table import MISSING, CellFormat, Encoded, Options, describe
from ..table.columns import Cells
from ..table.targets import class_names
from ..urls import redacted
from .checks import HeldOutRows, row_keys
from .indexing import Encoder, Source, fit_sample, index
from .listing import Location, by_split
from .rows import ShardRows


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
    as_text, checks_copies = (
        tokenizer is not None,
        not (allow_leakage or new_rows or read_as_release in LEGACY_RELEASES),
    )
    locations = {key: Location(key, one, read_as_release) for key, one in paths.items() if one is not None}
    cell_format = CellFormat([str(cell) for cell in missing], decimal, date_order, read_as_release)
    options = Options(ignore, categorical, text, max_categories, text_features, chosen_task, as_text, numeric)

    def survey() -> dict[str, Any]:
        sources, notes = _sources(locations, new_rows)
        fitted = encoding or fit_sample(
            sources["train"], target, options, cell_format, sample_rows, block_rows, notes, checks_copies
        )
        encoder = Encoder(fitted, cell_format, block_rows, new_rows)
        indexes = _indexes(sources, encoder, checks_copies, notes)
        notes += describe(fitted) + [note for one in indexes.values() for note in one.pop("notes")]
        return {"encoding": fitted, "indexes": indexes, "notes": notes}

    found = process.once("shards", survey, "waiting for the files to be indexed") if process else survey()
    fitted = found["encoding"]
    encoder = Encoder(fitted, cell_format, block_rows, new_rows)
    datasets = {split: ShardRows(locations[one["key"]], one, encoder) for split, one in found["indexes"].items()}
    if new_rows:
        datasets["train"] = datasets["test"]  # The model's input sizes are read from it.
    classes = class_names(fitted["target"])
    return Splits(datasets, task=fitted["task"], notes=found["notes"], class_names=classes, encoding=fitted)


def _indexes(sources: Mapping[str, Source], encoder: Encoder, checks_copies: bool, notes: list[str]) -> dict[str, Any]:
    """Index each split. Training comes last, so that its rows can be compared with the others as they are read."""
    identifiers = [spec["name"] for spec in encoder.encoding["columns"] if spec["kind"] == "group" and checks_copies]
    held = {split: HeldOutRows(split, identifiers) for split in sources if split != "train"}
    indexes = {split: index(split, sources[split], encoder, rows.add) for split, rows in held.items()}

    def compare(block: Encoded, cells: Cells) -> None:
        keys = row_keys(block) if checks_copies and held else []
        for rows in held.values():
            rows.compare(keys, cells)

    if "train" in sources:
        indexes = {"train": index("train", sources["train"], encoder, compare), **indexes}
    for rows in held.values():
        rows.check(notes)
    return indexes


def _sources(locations: Mapping[str, Location], new_rows: bool) -> tuple[dict[str, Source], list[str]]:
    """Each split's files, and what the user should know of them."""
    main = locations["data.path"]
    if new_rows:
        names, skipped = main.names()
        sources = {"test": Source(main, names)}
    else:
        splits, skipped = by_split(main)
        sources = {split: Source(main, names) for split, names in splits.items()}
        for split in ("val", "test"):
            if location := locations.get(f"data.{split}_path"):
                names, others = location.names()
                skipped += others + splits.get(split, [])
                sources[split] = Source(location, names)
                if both := _urls(sources["train"]) & _urls(sources[split]):
                    raise InputError(
                        f"{min(both)} is in both data.path and {location.key}. Narrow data.path with a glob."
                    )
    notes = ["files: " + ", ".join(f"{len(source.names):,} {split}" for split, source in sources.items())]
    if list(sources) == ["train"]:
        notes[0] += "; nothing is scored without data.val_path or data.test_path"
    if skipped:
        notes.append(f"not read: {quoted(skipped)}")
    return sources, notes


def _urls(source: Source) -> set[str]:
    return {redacted(source.location.address(name)) for name in source.names}
