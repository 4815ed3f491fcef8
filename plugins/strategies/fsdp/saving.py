"""Saving every replica's shards with torch.distributed.checkpoint, while training goes on."""

import copy
import secrets
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from runner.comm import receive_files, send_files
from runner.engine import shard_files
from runner.errors import unwritable
from runner.files import make_folder, ours
from runner.internals.fsdp import stored_places
from runner.internals.torch import is_sharded, own_part

from ..ddp.group import COLLECTIVE_TIMEOUT
from .shards import BY_ROWS, Shards

Checkpoint = dict[str, Any]


class Writer(dcp.FileSystemWriter):
    """Keeps what all replicas wrote, on the leader. Older versions of torch leave it out of what `save` returns."""

    results: tuple[Any, ...] = ()

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        self.results = tuple(result for of_replica in results for result in of_replica)
        super().finish(metadata, results)


class Saver:
    def __init__(self, shards: Shards) -> None:
        self.saves_in_place = False
        """Whether it saves the shards themselves rather than copies. Then call `finish` before they next change."""
        self._shards, self._group, self._process = shards, shards.group, shards.group.process
        with self._process.waiting("connecting to the other replicas"):
            self._background = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._saving: Future[None] | None = None

    def begin(self, checkpoint: Checkpoint, parent: Path, commit: Callable[[Checkpoint], None]) -> None:
        """Start saving shards under the leader's `parent` folder. `commit` gets the rest once they are stored."""
        self.finish()
        outline, staged, keys = self._stage(checkpoint)
        folder = parent / f"{shard_files.PREFIX}{self._process.step:09d}-{secrets.token_hex(4)}"
        if self._process.is_leader:
            try:
                make_folder(ours(folder))
            except OSError as error:
                raise unwritable(folder, error) from error
        folder = Path(self._group.broadcast(str(folder.absolute()), 0))
        sees_folder = self._group.gather(folder.is_dir())
        self._saving = saving = Future[None]()

        def save() -> None:
            try:
                places = self._write(staged, folder, sees_folder)
                if self._process.is_leader:
                    commit(shard_files.with_index(outline, folder, {key: places[one] for key, one in keys.items()}))
            except BaseException as error:
                saving.set_exception(error)
            else:
                saving.set_result(None)

        threading.Thread(target=save, daemon=True).start()

    def check(self) -> None:
        """Raise any error from the background save, without waiting for it."""
        if self._saving and self._saving.done():
            self.finish()

    def finish(self) -> None:
        if saving := self._saving:
            self._saving = None
            self._process.at("saving a checkpoint")
            saving.result()  # The watchdog is the deadline.

    def _stage(self, checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, Tensor], dict[str, str]]:
        """Copy the checkpoint to the host. Returns all but the shards, the shards, and the key of each shard."""
        staged: dict[str, Tensor] = {}
        keys: dict[str, str] = {}
        firsts: dict[Any, str] = {}

        def stage(key: str, tensor: Any) -> Tensor:
            if not is_sharded(tensor):
                return tensor.detach().to("cpu", copy=True)
            if tensor.placements != BY_ROWS:
                return self._shards.whole(tensor).to("cpu", copy=True)
            keys[key] = firsts.setdefault(identity(tensor), key)
            if keys[key] == key:
                staged[key] = tensor.detach().to("cpu", copy=not self.saves_in_place)
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        return copy.deepcopy(shard_files.replace_tensors(checkpoint, stage)), staged, keys

    def _write(self, staged: dict[str, Tensor], folder: Path, sees_folder: list[bool]) -> shard_files.Index:
        """A replica on a host that does not share the folder writes to its own disk, and sends the leader its file."""
        with tempfile.TemporaryDirectory() as own:
            writer = Writer(folder if sees_folder[self._group.rank] else own, per_thread_copy_ahead=0)
            try:
                dcp.save(staged, storage_writer=writer, process_group=self._background)
            except dcp.CheckpointException as error:
                rank, (cause, _) = min(error.failures.items())
                raise unwritable(f"Replica {rank}'s part of {folder}", cause.__context__ or cause) from error
            staged.clear()
            for rank in (rank for rank, sees in enumerate(sees_folder) if not sees):
                if self._group.rank == rank:
                    send_files(Path(own), sorted(Path(own).glob("*.distcp")), self._send)
                elif self._process.is_leader:
                    try:
                        receive_files(folder, partial(self._receive, rank))
                    except OSError as error:
                        raise unwritable(folder, error) from error
        return stored_places(writer.results)

    def _send(self, piece: bytes) -> None:
        dist.send(torch.tensor([len(piece)]), 0, self._background)
        if piece:
            dist.send(torch.frombuffer(bytearray(piece), dtype=torch.uint8), 0, self._background)

    def _receive(self, rank: int) -> bytes:
        dist.recv(size := torch.tensor([0]), rank, self._background)
        piece = torch.empty(int(size), dtype=torch.uint8)
        if size:
            dist.recv(piece, rank, self._background)
        return piece.numpy().tobytes()


def identity(tensor: Tensor) -> Any:
    """A key that is equal for tied weights."""
    return own_part(tensor).untyped_storage(), own_part(tensor).storage_offset(), tensor.shape
