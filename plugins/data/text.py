"""Plain text, cut into windows in which each token's target is the next token."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.contracts import IGNORED_TARGET
from runner.engine import Prompt, Splits, TensorRows
from runner.errors import InputError
from runner.progress import still_working, warn

from .charsets import decode, find_charset
from .duplicates import check_overlap, hash_rows, is_common
from .embedding import check_embedded
from .file_names import files_below, quoted
from .migration import LEGACY_RELEASES, legacy_charset, legacy_text_files
from .opening import PARQUET, errors_about, read
from .urls import file_name, redacted

MAX_BYTES = 256 * 2**20
MAX_TOKENIZED_AT_ONCE = 2**18
MAX_PROMPT_TOKENS = 32
# With its likeliest token alone, a model soon repeats itself.
TEMPERATURE = 0.8
SENTENCE = re.compile(r"[^\n.。]{32,}")  # Shorter ones recur by chance.
MAX_COPIED_SHARE = 0.2
CHAT_KEYS = ({"messages"}, {"conversations"}, {"contents"}, {"prompt", "completion"}, {"instruction", "output"})


class CharacterVocabulary:
    """One token for each character. One that the vocabulary lacks becomes a target that is not counted."""

    unit = "characters"

    def __init__(self, characters: str) -> None:
        self.characters, self.size, self.start = characters, len(characters), characters.index("\n")
        self.saved = {"characters": characters}
        self._numbers = np.full(0x110000, IGNORED_TARGET, dtype=np.int32)
        self._numbers[_code_points(characters)] = np.arange(self.size)

    def encode(self, document: str) -> np.ndarray:
        return self._numbers[_code_points(document)]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.characters[token] for token in tokens)


class ModelVocabulary:
    """The tokens of a pretrained model's tokenizer. Its end-of-text token follows each file."""

    unit = "tokens"

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.size = tokenizer, len(tokenizer)
        self.saved = {"tokenizer": tokenizer.name_or_path}
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.start = next(token for token in (tokenizer.bos_token_id, *self._end, 0) if token is not None)

    def encode(self, document: str) -> np.ndarray:
        parts = []
        for passage in _passages(document):
            still_working()
            parts.append(np.int32(self.tokenizer(passage, add_special_tokens=False, verbose=False)["input_ids"]))
        return np.concatenate([*parts, np.array(self._end, dtype=np.int32)])

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)


class Windows(TensorRows):
    """Rows of `context` targets. `stream` starts with the token before the first target."""

    def __init__(self, stream: np.ndarray, context: int, vocabulary: CharacterVocabulary | ModelVocabulary) -> None:
        padded = torch.from_numpy(np.pad(stream, (0, -(len(stream) - 1) % context), constant_values=IGNORED_TARGET))
        super().__init__(padded[:-1].view(-1, context), padded[1:].view(-1, context), vocabulary.size)
        self.decode: Callable[[Sequence[int]], str] = vocabulary.decode
        self._start = vocabulary.start

    def fetch_rows(self, rows: np.ndarray) -> list[Tensor]:
        inputs, targets = super().fetch_rows(rows)
        return [inputs.long().masked_fill_(inputs == IGNORED_TARGET, self._start), targets.long()]

    def generation_prompts(self, count: int) -> list[Prompt]:
        """The first quarters of windows from all over the split."""
        length = min(MAX_PROMPT_TOKENS, -(-self.targets.shape[1] // 4))
        prompts = []
        for row in sorted({number * len(self) // count for number in range(count)}):
            inputs, targets = (part.tolist() for part in self[row])
            known = [target for target in targets[length - 1 :] if target != IGNORED_TARGET]
            if known:  # The last window may be mostly padding.
                prompts.append(Prompt(inputs[:length], known, temperature=TEMPERATURE))
        return prompts


def text(
    path: str,
    context: int,
    val_size: float,
    test_size: float,
    charset: str | None,
    tokenizer: Any = None,
    encoding: Mapping[str, Any] | None = None,
    new_rows: bool = False,
    allow_leakage: bool = False,
    read_as_release: str | None = None,
) -> Splits:
    """The text's start trains, and its end validates and tests. Every token is a target exactly once."""
    is_legacy = read_as_release in LEGACY_RELEASES
    files = _files(path, is_legacy)
    guesses: dict[str, list[str]] = {file: [] for file in files}
    documents: list[str] = []
    room = MAX_BYTES
    for file in files:
        document, size = _read(file, room, charset, guesses[file], is_legacy)
        room -= size
        if document:
            documents.append(document)
    if not documents:
        raise InputError(f"data.path={redacted(path)} holds no text. Name a text file, or a folder of them.")
    vocabulary: CharacterVocabulary | ModelVocabulary
    if tokenizer is not None:
        vocabulary = ModelVocabulary(tokenizer)
    else:
        vocabulary = CharacterVocabulary(
            encoding["characters"] if encoding else "".join(sorted(set().union(*documents)))
        )
    stream = np.concatenate([np.array([vocabulary.start], dtype=np.int32), *map(vocabulary.encode, documents)])
    check_embedded(tokenizer, stream)
    total, unit = len(stream) - 1, vocabulary.unit

    if new_rows:  # The engine reads the shapes from the train split.
        spans = {"train": (0, total), "test": (0, total)}
    else:
        val, test = (max(1, round(total * share)) if share else 0 for share in (val_size, test_size))
        if (train := total - val - test) < 1:
            raise InputError(
                f"data.path={redacted(path)} has {total} {unit}, which leaves none for training.\n"
                "Add more text, or lower data.val_size and data.test_size."
            )
        spans = {"train": (0, train), "val": (train, train + val), "test": (train + val, total)}

    source = file_name(files[0]) if len(files) == 1 else f"{len(files):,} files"
    notes = [f"{source}: {total:,} {unit} from a vocabulary of {vocabulary.size:,}, in windows of {context:,}"]
    if guessed := [file for file in files if guesses[file]]:
        notes.append(f"{file_name(path)}: {guesses[guessed[0]][0]} ({quoted(list(map(file_name, guessed)))})")
    if not (new_rows or allow_leakage or is_legacy):
        _check_copies(documents, spans["train"][1] / total, notes)
    if unknown := int((stream == IGNORED_TARGET).sum()):
        examples = "".join(sorted(set().union(*documents) - set(vocabulary.saved["characters"]))[:10])
        warn(f"Characters outside the run's vocabulary, {unknown:,} in all, are not scored: {examples!r}")
    datasets = {name: Windows(stream[a : b + 1], context, vocabulary) for name, (a, b) in spans.items() if b > a}
    return Splits(datasets, task="language_model", notes=notes, encoding=vocabulary.saved)


def _files(path: str, is_legacy: bool) -> list[str]:
    if "://" in path:
        return [path]
    root = Path(path).expanduser()
    if root.is_file():
        files = [root]
    elif root.is_dir():
        files = legacy_text_files(root) if is_legacy else _distinct_files(root)
    else:
        raise InputError(f"data.path={path} is not a file or folder (looked at {root.absolute()}). Check the path.")
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise InputError(
            f"data.path={path} holds {size / 2**20:,.0f} MiB, and data=text keeps at most {MAX_BYTES // 2**20} MiB "
            "in memory. Name a part of it, or bring your own data._target_."
        )
    return list(map(str, files))


def _distinct_files(root: Path) -> list[Path]:
    """Each file once, although links may lead to it by several paths."""
    firsts: dict[Path, Path] = {}
    for file in files_below(root, [], above=tuple(map(str, root.resolve().parents))):
        if not file.exists():
            raise InputError(f"{file} (data.path) is a broken link. Restore what it leads to, or remove it.")
        firsts.setdefault(file.resolve(), file)
    return list(filter(Path.is_file, firsts.values()))


def _read(file: str, room: int, charset: str | None, notes: list[str], is_legacy: bool) -> tuple[str, int]:
    """The same text, whichever system saved it. With the bytes that it took."""
    with errors_about(f"{redacted(file)} (data.path)"):
        raw = read(file, room)
        if raw.startswith(PARQUET) and raw.endswith(PARQUET):
            raise InputError("It is a Parquet file, not text. Set data=conversations, or data=table.")
        if charset:  # In a folder, files with a byte-order mark may lie among those that data.charset is meant for.
            charset = find_charset(raw, charset)
        elif is_legacy:
            charset = legacy_charset(raw)
        document = unicodedata.normalize("NFC", decode(raw, charset, notes))
        if not is_legacy and _holds_conversations(document):
            raise InputError(
                "It holds chats, which data=text would learn as raw JSON, with their keys, quotes and prompts.\n"
                "Set data=conversations."
            )
    return document if not document or document.endswith("\n") else document + "\n", len(raw)


def _holds_conversations(document: str) -> bool:
    """Judged by the first object, which may be that of a list."""
    try:
        first, _ = json.JSONDecoder().raw_decode(document.lstrip("[ \t\n"))
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and any(keys <= first.keys() for keys in CHAT_KEYS)


def _check_copies(documents: Sequence[str], train_share: float, notes: list[str]) -> None:
    """Check for held-out text that also occurs in training. Windows start anywhere, so sentences are compared."""
    whole = "".join(documents)
    cut = round(train_share * len(whole))
    trained, held = (
        hash_rows(found[0].encode() for found in SENTENCE.finditer(whole, *span)) for span in ((0, cut), (cut,))
    )
    copies = int(np.isin(held, trained[~is_common(trained)]).sum())
    check_overlap(copies, len(held), "held-out", MAX_COPIED_SHARE, notes, "sentence")


def _code_points(document: str) -> np.ndarray:
    return np.frombuffer(document.encode("utf-32-le"), dtype="<u4")


def _passages(document: str) -> Iterator[str]:
    """Split a document into passages, before a space if possible, since tokenizers join it to the next word."""
    start = 0
    while start < len(document):
        end = start + MAX_TOKENIZED_AT_ONCE
        if end < len(document) and (space := document.rfind(" ", start + 1, end)) > 0:
            end = space
        yield document[start:end]
        start = end
