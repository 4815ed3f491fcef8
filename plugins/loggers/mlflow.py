"""One MLflow run per job, written by the job's supervisor.

This module loads while the config is checked, so the slow import of mlflow waits for the logger's own thread.
"""

import os
import re
import shlex
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runner.contracts import Config, RunInfo
from runner.files import ours, to_json, write_text
from runner.text import shown

from .common import SAMPLES_KEY, as_html, best_score, read_json, require_package, scores_on_test_split

EXPERIMENT = "lockstep"
STORED = "mlflow.json"
FLUSH_SECONDS = 2
LONGEST_VALUE = 6000
MAX_NAME_LENGTH = 250
STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "pruned": "KILLED"}
OF_AN_END = ("status", "fingerprint", "exact", "error")
NO_PARAMETERS = ("logger", "experiment_hash")
LOCAL = ("sqlite:", "file:")

# A sweep's jobs log from threads of one process, and the first of them creates the store's tables.
_STARTING = threading.Lock()


class Mlflow:
    def __init__(
        self,
        tracking_uri: str | None,
        experiment: str | None,
        name: str | None,
        tags: Mapping[str, Any],
        log_weights: bool,
    ) -> None:
        require_package("mlflow")
        self.tracking_uri, self.experiment, self.tags = tracking_uri, experiment, tags
        self.name, self.log_weights = name and name[:MAX_NAME_LENGTH], log_weights
        self._pending: list[Any] = []
        self._step, self._flushed = 0, 0.0

    def open(self, run: RunInfo) -> None:
        self._folder, stored = run.folder, read_json(run.folder / STORED)
        with _STARTING:
            from mlflow import MlflowClient

            self._client = MlflowClient(self.tracking_uri or stored.get("tracking_uri"))
            found = self._existing(run, stored.get("run_id")) or self._client.create_run(
                self._experiment_id(), run_name=self.name or run.name[:MAX_NAME_LENGTH]
            )
        self._id, uri = found.info.run_id, self._client.tracking_uri
        # A server's address may hold a password. A local store's is kept since it follows the working folder.
        address = {"run_id": self._id, "tracking_uri": uri if uri.startswith(LOCAL) else None}
        write_text(ours(run.folder / STORED), to_json(address))
        self._client.update_run(self._id, "RUNNING", self.name)
        self._describe(run, found.data)

    def log(self, record: Config) -> None:
        self._step = record["step"]
        self._add({name: value for name, value in record.items() if name != "step"})
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self._flush()

    def log_samples(self, step: int, samples: Sequence[Config]) -> None:
        self._client.log_text(self._id, as_html(samples), f"{SAMPLES_KEY}/step-{step:09d}.html")

    def close(self, summary: Config) -> str | None:
        try:
            self._step = summary.get("steps", self._step)
            self._add(scores_on_test_split(summary) | best_score(summary))
            self._flush()
            self._set_tags({key: summary.get(key) for key in OF_AN_END})
            with_weights = self.log_weights and summary["status"] == "finished"
            # The notes may quote the data's cells.
            self._client.log_text(self._id, to_json(summary | {"data_notes": []}, indent=2), "summary.json")
            for name in ("config.yaml", *(["weights.pt"] if with_weights else [])):
                self._client.log_artifact(self._id, str(self._folder / name))
        finally:
            self._client.set_terminated(self._id, STATUS.get(summary["status"], "FAILED"))
        if (uri := self._client.tracking_uri).startswith(LOCAL):
            return f"To see the run: {shlex.join(['mlflow', 'ui', '--backend-store-uri', uri])}"
        return None  # For a server, MLflow prints a link itself.

    def _existing(self, run: RunInfo, stored_id: str | None) -> Any:
        """The run of an earlier start, unless the store no longer has it, or else the one that the user has named."""
        from mlflow import MlflowException

        if stored_id is None:
            named = None if run.sweep or run.resumed else os.environ.get("MLFLOW_RUN_ID")
            return self._client.get_run(named) if named else None
        try:
            found = self._client.get_run(stored_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        from mlflow import MlflowException

        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        name = name or EXPERIMENT
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:
            if found := self._client.get_experiment_by_name(name):  # Another command was quicker.
                return found.experiment_id
            raise

    def _describe(self, run: RunInfo, earlier: Any) -> None:
        """Log the config. MLflow cannot change a parameter, so a value that a resume has changed becomes a tag."""
        from mlflow.entities import Param

        for key in earlier.tags:
            if key in OF_AN_END or key.startswith("resumed."):
                self._client.delete_tag(self._id, key)
        settings = dict(
            _leaves({key: node for key, node in (run.config | run.extra).items() if key not in NO_PARAMETERS})
        )
        new = [Param(key, value) for key, value in settings.items() if key not in earlier.params]
        self._client.log_batch(self._id, params=new)
        changed = {
            f"resumed.{key}": value for key, value in settings.items() if earlier.params.get(key, value) != value
        }
        facts = {"id": run.id, "folder": run.folder, "strategy": run.strategy, "sweep": run.sweep}
        self._set_tags({**facts, **dict(_leaves(run.extra)), **changed, **self.tags})

    def _set_tags(self, values: Config) -> None:
        from mlflow.entities import RunTag

        # The end of a long error says most.
        tags = [RunTag(_key(key), shown(value)[-LONGEST_VALUE:]) for key, value in values.items() if value is not None]
        self._client.log_batch(self._id, tags=tags)

    def _add(self, values: Config) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        self._pending += [Metric(_key(name), float(value), now, self._step) for name, value in numbers.items()]

    def _flush(self) -> None:
        """Send the pending metrics. If that fails, they are sent with the next batch."""
        try:
            self._client.log_batch(self._id, metrics=self._pending)
            self._pending = []
        finally:
            self._flushed = time.monotonic()


def _leaves(node: Config, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield _key(f"{prefix}{key}"), shown(value)[:LONGEST_VALUE]


def _key(name: str) -> str:
    """Sanitise a name. MLflow refuses a whole batch for one that is long, has odd characters or is no relative path."""
    parts = re.sub(r"[^/\w.\- :]", "_", name)[:240].split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else f"_{part}" for part in parts)
