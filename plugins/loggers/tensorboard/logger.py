"""TensorBoard event files in the run folder, written without torch."""

import shlex
import time
from base64 import b64decode
from collections.abc import Sequence
from typing import Any

from runner.contracts import ClientInfo, Config, RunInfo
from runner.text import shown_path

from ..common import SAMPLES_KEY, as_html, require_package, scores_on_test_split

# An event has one counter, so each axis gets a folder of its own.
AXES = ("step", "samples")
FLUSH_SECONDS = 5
FOLDER = "tensorboard"
# Apart from ours, since the user's code may count steps in its own way.
USERS = "custom"


def text_tensors(event: Any) -> list[Any]:
    return [value.tensor for value in event.summary.value if value.metadata.plugin_data.plugin_name == "text"]


class TensorBoard:
    def __init__(self) -> None:
        require_package("tensorboard")
        self._reached: dict[str, int] = {}
        self._samples: list[Any] = []

    def client(self, run: RunInfo) -> ClientInfo:
        attributes = {"log_dir": str(run.folder / FOLDER / USERS)}
        return ClientInfo(f"{__package__}.client.TensorBoardClient", "TensorBoardLogger", attributes)

    def open(self, run: RunInfo) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._folder = run.folder / FOLDER
        self._writers = {
            axis: EventFileWriter(str(self._folder / f"by_{axis}"), flush_secs=FLUSH_SECONDS) for axis in AXES
        }

    def log(self, record: Config) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        if not self._reached or record["step"] <= self._reached["step"]:
            # After a resume or a restart, this makes readers drop what was logged from here on.
            for axis in AXES:
                self._add(axis, record[axis], session_log=SessionLog(status=SessionLog.START))
        self._reached = {axis: record[axis] for axis in AXES}
        self._add_scalars(record)
        self._add_samples()

    def log_samples(self, step: int, samples: Sequence[Config]) -> None:
        """Hold samples until their step's line is written, since after a resume readers drop what precedes it."""
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._samples = [(step, text_pb(SAMPLES_KEY, as_html(samples)))]

    def receive(self, message: Any, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        curve, encoded, texts = message
        event = Event.FromString(b64decode(encoded))
        for tensor, its_texts in zip(text_tensors(event), texts, strict=True):
            tensor.string_val.extend(map(str.encode, its_texts))
        name = f"{USERS}/{curve.replace('/', '_')}" if curve else USERS
        if name not in self._writers:
            self._writers[name] = EventFileWriter(str(self._folder / name), flush_secs=FLUSH_SECONDS)
        self._writers[name].add_event(event)

    def close(self, summary: Config) -> str | None:
        try:
            self._add_samples()
            self._add_scalars(scores_on_test_split(summary))
        finally:
            for writer in self._writers.values():
                writer.close()
        return f"To see the curves: {shlex.join(['tensorboard', '--logdir', shown_path(self._folder, local=True)])}"

    def _add_samples(self) -> None:
        if self._samples:
            step, text = self._samples.pop()
            self._add("step", step, summary=text)

    def _add_scalars(self, values: Config) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        scalars = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in values.items()
            if name not in AXES and isinstance(value, int | float)
        ]
        for axis, position in self._reached.items():
            self._add(axis, position, summary=Summary(value=scalars))

    def _add(self, axis: str, position: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writers[axis].add_event(Event(wall_time=time.time(), step=position, **content))
