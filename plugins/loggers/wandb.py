"""One Weights & Biases run per job, written by the job's supervisor."""

import netrc
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from runner.contracts import Config, RunInfo
from runner.records.report import shown_path

CONNECT_SECONDS = 30


class Wandb:
    def __init__(
        self,
        project: str,
        entity: str | None,
        name: str | None,
        group: str | None,
        tags: Sequence[str],
        mode: str | None,
    ) -> None:
        self.project, self.entity, self.name, self.group, self.tags = project, entity, name, group, tags
        self.mode = mode or os.environ.get("WANDB_MODE") or None
        self._reason = ""

    def open(self, run: RunInfo) -> None:
        import wandb

        if self.mode in (None, "online") and not _logged_in():
            # Online, wandb would prompt for a key or raise.
            self.mode, self._reason = "offline", " (no login was found)"
        try:
            self._run = self._init(run, self.mode or "online")
        except wandb.Error as error:
            if self.mode not in (None, "online"):
                raise
            self.mode, self._reason = "offline", f" ({str(error).splitlines()[0]})"
            self._run = self._init(run, self.mode)
        # wandb's own step cannot go back, as a resumed run's does. Ours is an axis like any other, and so is samples.
        self._run.define_metric("step")
        self._run.define_metric("samples")
        self._run.define_metric("*", step_metric="step")

    def log(self, record: Config) -> None:
        self._run.log(record)

    def close(self, summary: Config) -> str | None:
        facts = {key: summary[key] for key in ("status", "fingerprint", "exact", "steps", "replicas", "global_batch")}
        scalars = {name: value for name, value in summary["metrics"].items() if not isinstance(value, list)}
        self._run.summary.update({**facts, **scalars})
        folder, url = Path(self._run.dir).parent, None if self.mode in ("offline", "disabled") else self._run.url
        self._run.finish(exit_code=int(summary["status"] != "finished"))
        if self.mode == "offline":
            command = shlex.join(["wandb", "sync", shown_path(folder)])
            return f"wandb logged offline{self._reason}. To upload the run: {command}"
        return f"wandb: {url}" if url else None

    def _init(self, run: RunInfo, mode: Any) -> Any:
        import wandb

        return wandb.init(
            id=run.id,
            project=self.project,
            entity=self.entity,
            name=self.name or run.name,
            group=self.group or run.sweep,
            tags=list(self.tags),
            job_type=run.strategy,
            config={**run.config, **run.extra},
            dir=run.folder,
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", init_timeout=CONNECT_SECONDS, disable_git=True),
        )


def _logged_in() -> bool:
    """Whether `wandb login` or the environment has left a key. This asks no server."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    import wandb

    host = urlsplit(wandb.setup().settings.base_url).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
