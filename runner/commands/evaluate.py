"""Score a run's weights on any layout, and write its predictions. The run's folder is left as it is."""

from collections.abc import Sequence
from pathlib import Path

from runner.cli import experiment_parser
from runner.config.compose import Composer
from runner.config.resume import follower, stored_job
from runner.errors import InputError
from runner.launch.scratch import run_in_scratch
from runner.records import report
from runner.records.console import Console
from runner.records.files import to_json, write_text
from runner.records.folder import BEST, CHECKPOINTS, OURS, WEIGHTS, StoredRun, step_checkpoints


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
    composer = Composer(options.config_dir)
    if following := follower(composer, options.overrides):
        return run_in_scratch(following[1]).code
    stored = StoredRun(options.folder, options.folder)
    for flag, path in (("--predictions", options.predictions), ("--json", options.json)):
        if path:
            _check_output(flag, path, stored)
    _, job = stored_job(composer, stored, options.overrides)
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
    }
    ended = run_in_scratch(job)
    if ended.code:
        return ended.code
    console, summary = Console(), ended.summary
    for split, found in summary["data"].items():
        if split != "train" and found != stored.summary.get("data", {}).get(split, found):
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
