"""A sharded run's checkpoint: a file as usual, whose sharded tensors are in a folder beside it.

The file has a tensor without values in the place of each, and an index of where its shards are. The folder is one of
torch.distributed.checkpoint, which we read by that index, since its own is a pickle that could run code.
"""

import copy
import ctypes
import io
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.engine.checkpoint.archives import OURS, Checkpoint, Damaged, check_archive
from runner.engine.checkpoint.sharing import is_large
from runner.errors import InputError
from runner.files import SHARD_FOLDERS, remove
from runner.records.checkpoints import plain_state

PREFIX = "shards-"
SHARDS = "shards"
# Linux's advice to give up some pages. It changes no value.
MADV_PAGEOUT = 21

Index = Mapping[str, Sequence[tuple[str, int, int]]]
"""For each tensor's key, the file, offset and length of each shard, in the order of their rows."""


@dataclass(frozen=True)
class Stored:
    """A sharded tensor that has not been read."""

    outline: Tensor
    checkpoint: Path
    folder: Path
    places: Sequence[tuple[str, int, int]]

    def read(self) -> Tensor:
        shards = [torch.load(self._shard(*place), weights_only=True) for place in self.places]
        whole = torch.cat(shards)
        if (whole.shape, whole.dtype) != (self.outline.shape, self.outline.dtype):
            raise Damaged(f"the shards in {self.folder.name} do not make up a tensor of {tuple(self.outline.shape)}")
        return whole

    def check(self) -> None:
        for place in self.places:
            try:
                check_archive(self._shard(*place))
            except Damaged as error:
                raise Damaged(f"in {self.folder.name}/{place[0]}, {error}") from error

    def _shard(self, name: str, offset: int, length: int) -> io.BytesIO:
        """Read one shard. A crash cannot truncate it, as the checkpoint is written last, but an unfinished copy can."""
        path = self.folder / Path(name).name
        if not path.exists() or path.stat().st_size < offset + length:
            raise InputError(
                f"{self.checkpoint} needs {self.folder.name}/{path.name} beside it, which is missing or cut off.\n"
                "Copy that whole folder there. If it is lost, move the checkpoint out of the run folder."
            )
        with path.open("rb") as file:
            file.seek(offset)
            return io.BytesIO(file.read(length))


def replace_tensors(content: Any, new: Callable[[str, Any], Any], key: str = "") -> Any:
    """A copy of nested dicts and lists with `new(key, tensor)` for each tensor. A key is its path, such as a/0/b."""
    if isinstance(content, Tensor | Stored):
        return new(key, content)
    prefix = f"{key}/" if key else ""
    if type(content) in (list, tuple):
        return type(content)(replace_tensors(item, new, f"{prefix}{place}") for place, item in enumerate(content))
    if isinstance(content, dict):
        copied = copy.copy(content)  # A state_dict has attributes too.
        for name, item in content.items():
            copied[name] = replace_tensors(item, new, f"{prefix}{name}")
        return copied
    return content


def with_index(outline: Checkpoint, folder: Path, index: Index) -> Checkpoint:
    return {**outline, OURS: {**outline[OURS], SHARDS: {"folder": folder.name, "index": dict(index)}}}


def with_stored(outline: Checkpoint, path: Path) -> Checkpoint:
    """The checkpoint from `path`, with a `Stored` for each sharded tensor. The shards' checksums are verified."""
    if not (shards := outline[OURS].pop(SHARDS, None)):
        return outline
    folder, index = path.resolve().parent / Path(shards["folder"]).name, shards["index"]

    def stored(key: str, tensor: Tensor) -> Tensor | Stored:
        if key not in index:
            return tensor
        (found := Stored(tensor, path, folder, index[key])).check()
        return found

    return replace_tensors(outline, stored)


def read_all(content: Any) -> Any:
    return replace_tensors(content, lambda _, tensor: tensor.read() if isinstance(tensor, Stored) else tensor)


def deferred(content: Any) -> tuple[Any, dict[str, Callable[[], Tensor]]]:
    """Replace sharded and large tensors with meta tensors. Also returns, by key, a function that reads each."""
    readers: dict[str, Callable[[], Tensor]] = {}

    def defer(key: str, tensor: Tensor | Stored) -> Tensor:
        if isinstance(tensor, Stored):
            readers[key] = tensor.read
            return tensor.outline
        if is_large(tensor) and tensor.is_contiguous():
            readers[key] = partial(_copy_of_mapped, tensor)
            return tensor.to("meta")
        return tensor

    return replace_tensors(content, defer), readers


def _copy_of_mapped(tensor: Tensor) -> Tensor:
    """Copy a memory-mapped tensor and release its pages, which would otherwise count as this process's memory."""
    # On the heap, the short-lived copies would leave holes between the shards that are cut from them.
    copied = torch.frombuffer(mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE), dtype=tensor.dtype).view(tensor.shape)
    copied.copy_(tensor.detach())
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), MADV_PAGEOUT)
    return copied


def remove_unused(checkpoints: Path) -> None:
    """Delete the shard folders that no checkpoint refers to. The best checkpoint and a step's may share one."""
    unused = {folder.name for folder in checkpoints.glob(SHARD_FOLDERS)}
    for path in (*checkpoints.glob("*.ckpt"), *checkpoints.glob("*.damaged")) if unused else ():
        try:
            state = plain_state(path)
        except OSError:
            return
        if state is None:  # A whole copy of a damaged one would need its step's shards.
            unused = {name for name in unused if not name.startswith(PREFIX + path.stem.removeprefix("step-"))}
        elif SHARDS in state:
            unused.discard(state[SHARDS]["folder"])
    remove(checkpoints / name for name in unused)
