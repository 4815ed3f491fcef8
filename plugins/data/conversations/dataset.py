"""data=conversations: the splits, and slices that are padded by their own longest row."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner.contracts import IGNORED_TARGET
from runner.engine import Prompt, Splits, digest
from runner.errors import InputError
from runner.progress import warn
from runner.text import counted, first_few

from ..duplicates import draw_without_leakage
from ..embedding import check_embedded
from ..file_names import quoted
from ..folds import Fold, chosen_fold
from ..migration import LEGACY_RELEASES
from ..opening import errors_about, read
from ..urls import file_name, redacted
from .encoding import NO_ANSWER, Encoded, Encoder
from .migration import LegacyEncoder
from .preparing import prepared
from .templates import read_template
from .vocabularies import ByteVocabulary, ModelVocabulary, Vocabulary

LEGACY_CONTEXT = 1024
UNLIMITED = 2**31
MIN_PADDED_LENGTH = 32


def padded_length(length: int) -> int:
    """Round up to 32, 64, 96, 128, 192, 256, 384 and so on, since each shape costs a CUDA graph or a compilation."""
    unit = max(MIN_PADDED_LENGTH, 2 ** (length - 1).bit_length() // 4)
    return max(1, -(-length // unit)) * unit


class Conversations(Dataset[tuple[Tensor, Tensor]]):
    """Rows padded on the right. A causal model's earlier positions do not see the padding, so no mask is needed."""

    def __init__(self, rows: Sequence[Encoded], context: int, vocabulary: Vocabulary) -> None:
        self._tokens, self._counted = map(np.concatenate, zip(NO_ANSWER, *rows, strict=True))
        self._bounds = np.cumsum([0, *(len(row.tokens) for row in rows)])
        self._context, self._padding = context, vocabulary.start
        self.num_classes, self.decode = vocabulary.size, vocabulary.decode
        self._end, self._controls = vocabulary.end, vocabulary.controls

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.fetch_rows(np.array([range(len(self))[row]]))
        return inputs[0], targets[0]

    def fetch_rows(self, rows: np.ndarray) -> list[Tensor]:
        starts, stops = self._bounds[rows], self._bounds[rows + 1]
        shape = len(rows), min(self._context, padded_length(int((stops - starts).max(initial=1)) - 1))
        inputs, targets = np.full(shape, self._padding, np.int64), np.full(shape, IGNORED_TARGET, np.int64)
        for place, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            tokens, in_answer = self._tokens[start:stop], self._counted[start:stop]
            inputs[place, : len(tokens[1:])] = tokens[:-1]
            targets[place, : len(tokens[1:])] = np.where(in_answer, tokens, IGNORED_TARGET)[1:]
        return [torch.from_numpy(inputs), torch.from_numpy(targets)]

    def generation_prompts(self, count: int) -> list[Prompt]:
        """The first rows, each up to its first answer."""
        prompts = []
        for start, stop in pairwise(self._bounds[: count + 1]):
            tokens, in_answer = self._tokens[start:stop].tolist(), [*self._counted[start:stop].tolist(), False]
            first = in_answer.index(True)
            answer = tokens[first : in_answer.index(False, first)]
            # A template may end a turn with another token than the one that ends a text.
            stops = {answer[-1]} & set(self._controls.tolist()) | ({self._end} if self._end is not None else set())
            prompts.append(Prompt(tokens[:first], answer, stops))
        return prompts

    def content_hash(self) -> str:
        return digest([torch.from_numpy(part) for part in (self._tokens, self._counted, self._bounds)])


class EncodedFile:
    """One file's rows, truncated to `context` tokens. A row with no answer, before or after that, has no tokens."""

    def __init__(self, key: str, path: str, encoder: Encoder, context: int, ignored: Sequence[str]) -> None:
        self.name, self._setting, self._context = file_name(path), f"{key}={redacted(path)}", context
        with errors_about(self._setting):
            self.whole = whole = prepared(self.name, read(path), encoder, ignored)
        self.rows: list[Encoded] = []
        self._cut: list[str] = []
        self._lost: list[str] = []
        self._unanswered: list[str] = []
        places, bounds = whole.places.tolist(), pairwise([0, *np.cumsum(whole.lengths).tolist()])
        for example, (start, stop) in zip(whole.examples.tolist(), bounds, strict=True):
            self._add(places[example], Encoded(whole.tokens[start:stop], whole.counted[start:stop]))
        if not self.rows:
            raise InputError(f"{self._setting} has no rows. Name a file that has some.")
        if len(self._lost) + len(self._unanswered) == len(self.rows):
            raise InputError(f"{self._setting} has no answer to learn.\n" + "\n".join(self.warnings()))

    def _add(self, place: str, row: Encoded) -> None:
        if not len(row.tokens):
            self._unanswered.append(place)
        elif len(row.tokens) > self._context:
            length = np.flatnonzero(row.counted[: self._context]).max(initial=-1) + 1
            (self._cut if length else self._lost).append(place)
            row = Encoded(row.tokens[:length], row.counted[:length])
        self.rows.append(row)

    def note(self) -> str:
        tokens = sum(len(row.tokens) for row in self.rows)
        in_answers = sum(np.count_nonzero(row.counted) for row in self.rows)
        note = f"{self.name}: {counted(len(self.rows), 'row')}, {tokens:,} tokens, {in_answers:,} of them in answers"
        note += f"; {counted(len(self._cut) + len(self._lost), 'row')} cut at {self._context:,} tokens"
        left_out = len(self._lost) + len(self._unanswered)
        note += f"; {left_out:,} without an answer" if left_out else ""
        if len(self.rows) > len(self.whole.keys):
            note += f"; made of {counted(len(self.whole.keys), 'chat')}, whose earlier answers the template rewrites"
        return note + (f"; not read: {quoted(self.whole.unread.tolist())}" if len(self.whole.unread) else "")

    def rows_of(self, examples: np.ndarray) -> list[Encoded]:
        return [self.rows[row] for row in np.flatnonzero(np.isin(self.whole.examples, examples))]

    def stop_tokens(self, controls: np.ndarray) -> list[int]:
        """The special tokens that end its answers."""
        tokens, in_answer = self.whole.tokens, self.whole.counted
        return np.intersect1d(tokens[in_answer & ~np.r_[in_answer[1:], False]], controls).tolist()

    def warnings(self) -> list[str]:
        found = []
        if cut := len(self._cut) + len(self._lost):
            fates = {"Part of the answer is lost in": self._cut, "No answer is left to count in": self._lost}
            told = "".join(f"{fate} {_listed(places)}. " for fate, places in fates.items() if places)
            found.append(
                f"{self.name}: data.context={self._context} cuts {cut:,} of {counted(len(self.rows), 'row')}. "
                f"{told}To keep all, set data.context={self.whole.lengths.max()}, if the model reads that many tokens."
            )
        if self._unanswered:
            found.append(
                f"{self.name}: there is no answer to count in {_listed(self._unanswered)}. "
                'Give each row a "completion", or a message of the role "assistant", that is not empty.'
            )
        return found


def conversations(
    path: str,
    val_path: str | None,
    test_path: str | None,
    val_size: float,
    test_size: float,
    split_seed: int,
    context: int | None,
    chat_template: str | None,
    tokenizer: Any = None,
    encoding: Mapping[str, Any] | None = None,
    new_rows: bool = False,
    folds: int | None = None,
    fold: int | None = None,
    allow_leakage: bool = False,
    read_as_release: str | None = None,
    ignore_keys: Sequence[str] = (),
) -> Splits:
    vocabulary = ByteVocabulary() if tokenizer is None else ModelVocabulary(tokenizer)
    is_legacy = read_as_release in LEGACY_RELEASES
    context = context or min(LEGACY_CONTEXT if is_legacy else UNLIMITED, vocabulary.limit)
    template = encoding["chat_template"] if encoding else read_template(chat_template)
    encoder = (LegacyEncoder if is_legacy else Encoder)(vocabulary, template)
    paths = {"path": path} if new_rows else {"path": path, "val_path": val_path, "test_path": test_path}
    files = {
        key: EncodedFile(f"data.{key}", one, encoder, context, ignore_keys)
        for key, one in paths.items()
        if one is not None
    }
    for file in files.values():
        check_embedded(tokenizer, file.whole.tokens)
        for warning in file.warnings():
            warn(warning)

    rows, chosen = files["path"].rows, None if new_rows else chosen_fold(folds, fold, split_seed)
    notes = [file.note() for file in files.values()] + ([str(chosen)] if chosen else [])
    if new_rows:  # Each keeps its place among the predictions. The engine reads the shapes from the train split.
        splits = {"train": rows, "test": rows}
        if len(rows) > len(files["path"].whole.keys):
            warn(f"{files['path'].name}: the template splits some chats, and each part has a line in any predictions.")
    else:
        own = {name: files[f"{name}_path"] for name in ("val", "test") if f"{name}_path" in files}
        sizes = {name: size for name, size in (("test", test_size), ("val", val_size)) if size and name not in own}
        if chosen:
            sizes.pop("val", None)
        keys, held = files["path"].whole.keys, {name: file.whole.keys for name, file in own.items()}
        if allow_leakage or is_legacy:
            keys, held = np.arange(len(keys)), {}
        drawn = draw_without_leakage(keys, held, sizes, partial(_split, seed=split_seed, fold=chosen), notes)
        splits = {name: files["path"].rows_of(examples) for name, examples in drawn.items()}
        splits |= {name: file.rows for name, file in own.items()}
        splits = {name: [row for row in its if len(row.tokens)] for name, its in splits.items()}
    stops = {} if is_legacy else {"stop_tokens": files["path"].stop_tokens(vocabulary.controls)}
    return Splits(
        {name: Conversations(its, context, vocabulary) for name, its in splits.items()},
        task="language_model",
        notes=notes,
        encoding={"tokenizer": vocabulary.name, "chat_template": template, **stops},
        input_shape=(context,),
    )


def _split(examples: np.ndarray, sizes: Mapping[str, float], seed: int, fold: Fold | None) -> dict[str, np.ndarray]:
    """Draw the splits. Rows without an answer are included, so that a row's split does not depend on the model."""
    rows = len(examples)
    counts = {name: int(size) if size >= 1 else max(1, round(size * rows)) for name, size in sizes.items()}
    if sum(counts.values()) >= rows:
        asked = " and ".join(f"data.{name}_size={size:g}" for name, size in sizes.items())
        raise InputError(
            f"With {asked}, none of {counted(rows, 'row')} is left for training.\n"
            "Add more rows, or lower the sizes, to 0 if need be."
        )
    # RandomState's stream is frozen, so a newer NumPy gives the same split.
    parts = np.split(np.random.RandomState(seed).permutation(rows), np.cumsum(list(counts.values()), dtype=int))
    splits = {name: np.sort(part) for name, part in zip([*counts, "train"], parts, strict=True)}
    return splits | fold.split(splits["train"], np.zeros(rows)) if fold else splits


def _listed(places: Sequence[str]) -> str:
    return f"{counted(len(places), 'row')} ({first_few(places)})"
