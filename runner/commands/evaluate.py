"""Score a run's weights on any layout, and write its predictions. The run's folder is left as it is."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from runner.cli import experiment_parser
from runner.config.compose import Composer
from runner.config.identity import key_of
from runner.config.resume import follower, stored_job
from runner.contracts import Config
from runner.errors import InputError
from runner.launch.scratch import run_in_scratch
from runner.records import report
from runner.records.console import Console
from runner.records.files import to_json, write_text
from runner.records.folder import BEST, CHECKPOINTS, ENCODING, OURS, WEIGHTS, StoredRun, step_checkpoints


def main(arguments: Sequence[str]) -> int:
    parser = experiment_parser("evaluate", __doc__, folder="the run's folder")
    parser.add_argument(
        "--weights", choices=("final", "best", "last"), default="final", help="last: the newest checkpoint"
    )
    parser.add_argument(
        "--predictions", type=Path, help="write one line per row, in order, to this .csv or .jsonl file"
    )
    parser.add_argument("--split", choices=("train", "val", "test"), help="score this alone; else val and test")
    parser.add_argument("--json", type=Path, help="write the metrics and the fingerprint to this file")
    options = parser.parse_intermixed_args(arguments)
    composer = Composer(options.config_dir, options.config_name)
    if following := follower(composer, options.overrides):
        return run_in_scratch(following[1]).code
    stored = StoredRun(options.folder, options.folder)
    for flag, path in (("--predictions", options.predictions), ("--json", options.json)):
        if path:
            _check_output(flag, path, stored)
    _, job = stored_job(composer, stored, options.overrides)
    for flag, path in (("--predictions", options.predictions), ("--json", options.json)):
        if path and path.resolve() in _data_files(job.config["data"], job.working_folder):
            raise InputError(f"{flag} {path} would overwrite the data. Name another file.")
    weights = _weights(stored, options.weights)
    job.config |= {"init_from": str(weights), "callbacks": {}}
    job.config["trainer"]["max_steps"] = 0
    job.config["debug"]["profile"] = False
    job.options = {
        "evaluate": {
            "split": options.split,
            "predictions": options.predictions and str(options.predictions.absolute()),
        },
        "stored_run": str(stored.path),
        "data": _saved_encoding(stored, job.config, options.overrides, options.split),
    }
    ended = run_in_scratch(job)
    if ended.code:
        return ended.code
    console, summary = Console(), ended.summary
    # Data that takes a new file whole offers the same rows as both splits.
    whole = job.options["data"].get("new_rows") and summary["data"].get("test") == summary["data"]["train"]
    if whole:
        console.say(f"All {summary['data']['test']['rows']:,} rows of {job.config['data']['path']} are the test rows.")
        for line in summary["data_notes"]:
            if line.startswith(f"{Path(str(job.config['data']['path'])).name}: "):  # How the new file was read.
                console.warn(line)
        if not _has_targets(summary["metrics"]):
            summary["metrics"] = {"test/samples": summary["metrics"]["test/samples"]}
    for split, found in summary["data"].items():
        if not whole and split != "train" and found != stored.summary.get("data", {}).get(split, found):
            console.warn(f"Warning: the {split} rows are not those that the run had.")
    console.say(f"The {options.weights} weights of {stored.shown}:")
    console.say(report.table([*report.metric_rows(summary["metrics"]), ["fingerprint", summary["fingerprint"]]], "  "))
    if options.predictions:
        console.say(f"The predictions are in {options.predictions}.")
    if options.json:
        try:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            write_text(
                options.json, to_json({key: summary[key] for key in ("fingerprint", "metrics", "data")}, indent=2)
            )
        except OSError as error:
            raise InputError(f"{options.json} cannot be written: {error.strerror}. Name another file.") from error
    return 0


def _saved_encoding(stored: StoredRun, config: Config, overrides: Sequence[str], split: str | None) -> Config:
    """For the data's `_target_`. A new data.path is scored whole, unless --split asks for the run's own split of it."""
    path = stored.path / ENCODING
    if config["data"].get("_target_") != stored.config["data"].get("_target_"):
        return {}
    if not path.exists() and "target" not in config["data"]:
        return {}
    try:
        encoding = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not config["data"]["_target_"].startswith("runner."):
            return {}
        raise InputError(
            f"{path} cannot be read: {error}.\nRestore it: without it, rows cannot be encoded as they were in training."
        ) from error
    return {"encoding": encoding, "new_rows": split is None and "data.path" in map(key_of, overrides)}


def _data_files(data: Config, folder: str) -> list[Path]:
    places = (value for key, value in data.items() if key.endswith("path") and isinstance(value, str))
    return [(folder / Path(place).expanduser()).resolve() for place in places]


def _has_targets(metrics: Config) -> bool:
    loss = metrics.get("test/loss")
    return metrics.keys() != {"test/loss", "test/samples"} or (loss is not None and not math.isnan(loss))


def _check_output(flag: str, path: Path, stored: StoredRun) -> None:
    """Before the scoring, which may take long."""
    target, folder = path.resolve(), stored.path.resolve()
    if target.is_dir():
        raise InputError(f"{flag} {path} is a folder. Name a file.")
    if target in (folder / name for name in OURS) or target.is_relative_to(folder / CHECKPOINTS):
        raise InputError(f"{flag} {path} would overwrite a part of the run. Name another file.")


def _weights(stored: StoredRun, which: str) -> Path:
    files = {
        "final": [stored.path / WEIGHTS] * (stored.summary["status"] == "finished"),
        "best": [stored.path / CHECKPOINTS / BEST],
        "last": step_checkpoints(stored.path)[-1:],
    }
    present = {name: paths[0] for name, paths in files.items() if paths and paths[0].exists()}
    if which not in present:
        status = stored.summary["status"]
        reason = "their file is missing" if status == "finished" else f"it is {status}"
        if which == "best" and not stored.summary.get("best"):
            reason = "it has no validation score to pick them by"
        remedy = f"Pass --weights {' or '.join(present)}." if present else "Resume it first."
        raise InputError(f"{stored.shown} has no {which} weights: {reason}. {remedy}")
    return present[which]
