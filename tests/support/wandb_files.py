"""Reading offline wandb runs back with wandb's own tool."""

import json
import subprocess
import sys

from tests.support.runs import DEADLINE


def offline_runs(folder):
    return sorted(folder.glob("wandb/offline-run-*"))


def _inspect(run, *flags):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", *flags, str(run)]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=DEADLINE).stdout


def overview(run):
    """The run's config, summary and exit code."""
    return json.loads(_inspect(run, "--summary"))


def entries(run):
    """Every record of the run's file, in order."""
    return [json.loads(line) for line in _inspect(run).splitlines()]


def of_type(records, kind):
    return [record[kind] for record in records if record["type"] == kind]


def table(run, key):
    """The columns and data of the table that was logged under `key`."""
    (path,) = run.glob(f"files/media/table/{key}_*.table.json")
    return json.loads(path.read_text())
