"""Console output with one progress bar, or with plain progress lines if the output is not a terminal."""

import math
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from runner.records.terminal.streams import PlainText, visible

if TYPE_CHECKING:
    from tqdm import tqdm

# Without a bar, a line is shown for each tenth of the work, or after this long.
PLAIN_PARTS = 10
PLAIN_SECONDS = 30


class Console:
    _on_screen: ClassVar["tqdm | None"] = None
    """The terminal's bar, which any console clears before it writes a line."""

    def __init__(self, prefix: str = "", quiet: bool = False, bar: bool = True) -> None:
        """Jobs that run side by side have a `prefix`, and no bar. A `quiet` console shows only what goes wrong."""
        self.prefix, self.quiet = prefix, quiet
        self.run_folder: Path | None = None
        self._stdout, self._stderr = PlainText(sys.stdout), PlainText(sys.stderr)
        self._has_bar = bar and self._stdout.raw.isatty() and not prefix
        self._bar: tqdm | None = None
        self._label: str | None = None
        self._parts_shown, self._shown_at = 0, 0.0
        self._began = 0, 0.0
        """The amount done and the time at the first call with the current label."""

    def say(self, text: str = "") -> None:
        if not self.quiet:
            self._write(text, self._stdout)

    def warn(self, text: str) -> None:
        self._write(text, self._stderr)

    def prompt(self, text: str, gives_up: Callable[[], bool]) -> str:
        """Returns the line that the user types, which is empty at the end of their input."""
        self.end_progress()
        self._stdout.write(text)
        self._stdout.flush()
        lines: list[str] = []
        reader = threading.Thread(target=lambda: lines.append(sys.stdin.readline()), daemon=True)
        reader.start()
        while reader.is_alive() and not gives_up():
            reader.join(0.1)
        return "".join(lines)

    def progress(self, label: str, done: int, total: int | None, unit: str, detail: str = "") -> None:
        if self.quiet:
            return
        if label != self._label:
            self.end_progress()
            self._label, self._parts_shown, self._shown_at = label, 0, time.monotonic()
            self._began = done, self._shown_at
            if self._has_bar:
                from tqdm import tqdm

                self._bar = Console._on_screen = tqdm(
                    desc=visible(label),
                    total=total,
                    initial=done,
                    unit=unit,
                    unit_scale=unit == "B",
                    file=self._stdout.raw,
                    dynamic_ncols=True,
                    smoothing=0,  # The last few steps alone would leave validation and saving out of the time left.
                )
        if self._bar is not None:
            self._bar.set_postfix_str(visible(detail), refresh=False)
            self._bar.update(done - self._bar.n)
            return
        parts = PLAIN_PARTS * done // total if total else 0
        if parts > self._parts_shown or time.monotonic() - self._shown_at > PLAIN_SECONDS:
            self._parts_shown, self._shown_at = parts, time.monotonic()
            amount = f"{done}/{total}" if total else str(done)
            text = f"{label}: {amount} B" if unit == "B" else f"{label}: {unit} {amount}  {detail}".rstrip()
            self.say(text + self._time_left(done, total))

    def _time_left(self, done: int, total: int | None) -> str:
        first, then = self._began
        if not (total and first < done < total):
            return ""
        seconds = (time.monotonic() - then) * (total - done) / (done - first)
        return f"  {timedelta(seconds=math.ceil(seconds))} left"

    def opened(self, folder: Path, first: Path) -> None:
        """Note the run's folder. It differs from `job.folder` if that default name was taken and got a number.

        `first` is the same folder or, for a script's later fit, that of the first fit, which holds it.
        """
        self.run_folder = folder

    def end_progress(self) -> None:
        if self._bar is not None:
            self._bar.close()
            Console._on_screen = None
        self._bar = self._label = None

    def _write(self, text: str, stream: PlainText) -> None:
        text = self.prefix + text.replace("\n", f"\n{self.prefix}") + "\n"
        encoding = getattr(stream, "encoding", None) or "utf-8"
        if (bar := self._on_screen) is not None:
            bar.clear()
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
