"""A table's cells as text, numbers or dates. Every file format passes through here, so all give the same values."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.errors import InputError, suggest

from ..migration import FIRST_RELEASE, LEGACY_RELEASES
from .dates import ORDERS, parse_dates
from .numbers import BARE_AMOUNT, MARKS, Floats, matching, parse_numbers, units

MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "?")
# Digits with capitals, with a prefix or with a dash, as in AB 123, 85123A, x-17 and 10023-4455. Not as in 12 kg or ~7.
CODE = r"^([A-Z][\w ./#-]*\d[A-Z\d]*|[a-z]+[_-]?\d\w*|\d+[A-Z][A-Z\d]*|\d+([/_-][A-Z\d]+)+)$"
MIN_AMOUNTS = 20
SHORT_WORDS = ("no", "ok")
STYLES = {"number": MARKS, "date": ORDERS}
REMEDIES = {
    "number": "Set data.decimal=point or data.decimal=comma.",
    "date": "Set data.date_order=dmy if the day is first, or data.date_order=mdy.",
}


@dataclass(frozen=True)
class CellFormat:
    """How cells are written. None leaves it to the cells themselves. An empty cell is always missing."""

    missing: Sequence[str] = MISSING
    decimal: str | None = None
    date_order: str | None = None
    release: str | None = None

    def style(self, kind: str) -> str | None:
        return self.date_order if kind == "date" else {"point": ".", "comma": ","}.get(self.decimal or "")


@dataclass
class Column:
    """A dictionary-encoded column. `codes` indexes the distinct `texts` for each row, with -1 for a missing cell."""

    name: str
    texts: pa.Array
    codes: np.ndarray
    typed: bool
    """Whether the file stored numbers, whose decimal mark is therefore not in doubt."""
    release: str | None = None
    _parsed: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, cells: pa.ChunkedArray, cell_format: CellFormat) -> "Column":
        try:
            # Coded first, so that each distinct text is held and cleaned once.
            written = cells.cast(pa.large_string()).dictionary_encode().combine_chunks()
        except pa.ArrowException as error:
            raise InputError(
                f"The column {name!r} holds {cells.type}, which is not a number, date or text.\n"
                "Give each value a column of its own, or list the column in data.ignore."
            ) from error
        typed = pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type) or pa.types.is_decimal(cells.type)
        texts, missing = pc.utf8_trim_whitespace(written.dictionary), cell_format.missing
        if not typed:
            texts = _plain_texts(texts)
        absent = pc.is_in(texts, pa.array(["", *missing, "nan"] if typed else ["", *missing], texts.type))
        coded = pc.if_else(absent, None, texts).dictionary_encode()
        codes = coded.indices.take(written.indices).fill_null(-1).to_numpy()
        return cls(name, coded.dictionary, codes, typed, cell_format.release)

    @cached_property
    def values(self) -> list[str]:
        """`texts` as a Python list. It takes several times the memory, so numeric columns avoid it."""
        return self.texts.to_pylist()

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.texts))

    def parsed(self, kind: str, style: str) -> Floats:
        if style not in self._parsed:
            self._parsed[style] = self._parse(self.texts, kind, style)
        return self._parsed[style]

    def _parse(self, texts: pa.Array, kind: str, style: str) -> Floats:
        if kind == "date":
            return parse_dates(texts.to_pylist(), style)
        return parse_numbers(texts, style, amounts=self.release != FIRST_RELEASE)

    def styles(self, kind: str) -> list[str]:
        """The decimal marks or date orders that parse the most values."""
        if self.typed and kind == "number":
            return ["."]
        unread = {style: int(np.isnan(self.parsed(kind, style)).sum()) for style in STYLES[kind]}
        return [style for style in unread if unread[style] == min(unread.values())]

    def looks_like(self, kind: str) -> bool:
        """Whether most cells parse as `kind`. A few stray cells are reported later, and do not make it categorical."""
        if all(np.isnan(self._parse(self.texts[:200], kind, style)).all() for style in STYLES[kind]):
            return False
        read = np.any([~np.isnan(self.parsed(kind, style)) for style in STYLES[kind]], axis=0)
        if kind == "number" and not self.typed and self.release != FIRST_RELEASE:
            if self._holds_codes(read):
                return False
            if len(self.texts) < MIN_AMOUNTS:  # A few such as 4K and 8K are names.
                read &= ~matching(self.texts, BARE_AMOUNT)
        share = self.counts[read].sum() / self.counts.sum()
        return bool(share >= 0.9 or (read.sum() >= 5 and read.mean() >= 0.75))

    def _holds_codes(self, is_number: np.ndarray) -> bool:
        """Whether the column holds codes: its numbers are whole, and too many other cells are codes to be typos."""
        if is_number.all():
            return False
        coded = self.counts[matching(self.texts, CODE) & ~is_number].sum()
        others = self.counts[is_number & ~matching(self.texts, rf"^\d+$|{CODE}")].sum()
        rows = self.counts.sum()
        return bool(coded >= max(2, rows / 100, self.counts[~is_number].sum() / 2) and others <= rows / 100)

    @cached_property
    def typos(self) -> dict[str, str]:
        """Map each rare misspelling to its common form.

        The result is empty if any two similar texts are not such a pair, since spelling may then carry meaning.
        """
        usual: dict[str, int] = {}
        found = {}
        for code in [] if self.release == FIRST_RELEASE else np.argsort(-self.counts, kind="stable").tolist():
            text = self.values[code]
            if (common := usual.setdefault(look(text), code)) == code:
                continue
            if self.counts[code] * 10 > self.counts[common] or not _is_typo(text, self.values[common]):
                return {}
            found[text] = self.values[common]
        return found

    def place(self, value: int) -> str:
        """For a message: the first row that holds `values[value]`."""
        row = int(np.argmax(self.codes == value)) + 1
        return f"Row {row} of the column {self.name!r} holds {self.texts[value].as_py()!r}"


class Cells:
    """The columns of one table. A cell format that is ambiguous in one column may be inferred from another."""

    def __init__(self, table: pa.Table, cell_format: CellFormat) -> None:
        self.table, self.cell_format, self.names = table, cell_format, table.column_names
        self.notes: list[str] = []
        self._columns: dict[str, Column] = {}
        self._shown: dict[str, dict[str, str]] = {}

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = Column.of(name, self.table[name], self.cell_format)
        return self._columns[name]

    def style(self, name: str, kind: str, earlier: str | None = None) -> str | None:
        """The column's decimal mark or date order, or None if either gives the same. `earlier` is the training's."""
        column = self[name]
        if column.typed and kind == "number":
            return "."
        if chosen := self.cell_format.style(kind):
            return chosen
        styles = column.styles(kind)
        if len(styles) == 1:
            return styles[0]
        one, other = (column.parsed(kind, style) for style in styles)
        if not (differing := np.flatnonzero((one != other) & ~(np.isnan(one) & np.isnan(other)))).size:
            return None
        if len(shown := set(self.styles_shown(kind).values())) == 1:
            return shown.pop()
        value = column.texts[differing[0]].as_py()
        metadata: Mapping[bytes, bytes] = self.table.schema.metadata or {}
        usual = earlier
        if usual is None and kind == "number" and "." in value and metadata.get(b"separator") == b",":
            usual = "."  # Commas between cells leave the point as the decimal mark.
        if usual:
            meaning = f"{usual!r} as the decimal mark" if kind == "number" else f"the order {usual}"
            self.notes.append(f"{name}: {value!r} is read with {meaning}. If that is wrong: {REMEDIES[kind]}")
            return usual
        raise InputError(f"{column.place(differing[0])}, which can be read in two ways.\n{REMEDIES[kind]}")

    def read(self, name: str, kind: str, earlier: str | None = None) -> Floats:
        """Each row's number, or its date in seconds. NaN where the cell is missing."""
        column = self[name]
        parsed = column.parsed(kind, self.style(name, kind, earlier) or STYLES[kind][0])
        if (unread := np.flatnonzero(np.isnan(parsed))).size:
            raise InputError(
                f"{column.place(unread[0])}, which is not a {kind} written like the column's others.\n"
                "Correct the cell, add its text to data.missing, or list the column in data.categorical or data.ignore."
            )
        if kind == "number" and len(found := units(column.texts)) > 1:
            raise InputError(f"The column {name!r} mixes {' and '.join(sorted(found))}. Convert it to one unit.")
        if kind == "number" and (amounts := np.flatnonzero(matching(column.texts, BARE_AMOUNT))).size:
            self.notes.append(f"{name}: {column.texts[amounts[0]].as_py()!r} is read as {parsed[amounts[0]]:,.0f}")
        return np.append(parsed, np.nan)[column.codes]

    @cached_property
    def class_labels(self) -> dict[str, list[str]]:
        """The names of the classes in each column that Hugging Face's datasets saved as a ClassLabel."""
        saved = (
            None
            if self.cell_format.release in LEGACY_RELEASES
            else (self.table.schema.metadata or {}).get(b"huggingface")
        )
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            features = json.loads(saved or "{}")["info"]["features"].items()
            return {name: one["names"] for name, one in features if "_type" in one and one["_type"] == "ClassLabel"}
        return {}

    def styles_shown(self, kind: str) -> dict[str, str]:
        """The style of each column that can be parsed in only one way."""
        if kind not in self._shown:
            texts = (self[item.name] for item in self.table.schema if item.type in (pa.string(), pa.large_string()))
            styles = {column.name: column.styles(kind) for column in texts if column.looks_like(kind)}
            self._shown[kind] = {name: found[0] for name, found in styles.items() if len(found) == 1}
        return self._shown[kind]


def _plain_texts(texts: pa.Array) -> pa.Array:
    """Normalise accents and spaces, so that texts that look equal are equal."""
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pa.array([text and unicodedata.normalize("NFC", text) for text in texts.to_pylist()], texts.type)
    return pc.replace_substring_regex(texts, r"[\t\p{Zs}]{2,}|[\t\x{a0}\x{2007}\x{2009}\x{202f}]", " ")


def look(text: str) -> str:
    """A key that is equal for texts that differ only in case, in character width, or by a final period."""
    return _narrow(text).casefold()


def _narrow(text: str) -> str:
    return unicodedata.normalize("NFKC", text).rstrip(".")


def _is_typo(rare: str, usual: str) -> bool:
    """Whether `rare` is a typo for the similar `usual`. Case distinguishes symbols, such as Co and CO."""
    rare, letters = _narrow(rare), sum(map(str.isalpha, rare))
    if rare == _narrow(usual):
        return letters > 1
    is_word = letters > 2 or rare.lower() in SHORT_WORDS
    return is_word and rare in (rare.lower(), rare.upper(), rare.title(), rare.capitalize())


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()))


def find_column(key: str, wanted: str | int, names: Sequence[str]) -> str:
    """Find a column by name, or by number from 0. A number beyond the last column may be a name, such as a year."""
    if isinstance(wanted, int) and -len(names) <= wanted < len(names):
        if str(wanted) in names and names[wanted] != str(wanted):
            raise InputError(
                f"{key}={wanted} is the name of one column and the number of another, {names[wanted]!r}.\n"
                f"Write \"{key}='{wanted}'\" for the first, or name the second."
            )
        return names[wanted]
    name = plain_name(str(wanted))
    for candidate in (str(wanted), name):
        if candidate in names:
            return candidate
    if len(alike := [other for other in names if plain_name(other).casefold() == name.casefold()]) == 1:
        return alike[0]
    offer = suggest(name, names) if isinstance(wanted, str) else ""
    raise InputError(
        f"{key} names the column {wanted!r}, which the table lacks. {offer[:400]}\n"
        f"Give a column's name, or its number from 0 to {len(names) - 1}."
    )
