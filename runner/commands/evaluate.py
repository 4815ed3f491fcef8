"""Score a run's weights on any layout, and write its predictions. The run's folder is left as it is."""

import json
import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from runner.cli import experiment_parser
from runner.config.composition.compose import Composer
from runner.config.identity import key_of
from runner.config.job import Job
from runner.contracts import Config
from runner.errors import InputError
from runner.files import to_json
from runner.launch.dry_run import ask_loader
from runner.launch.supervisor import run_in_scratch
from runner.records.checks.facts import base_difference, changed_files, listed
from runner.records.folder import CONFIG, ENCODING, WEIGHTS, StoredRun
from runner.records.outputs import add_outputs, claimed_outputs, write_output
from runner.records.remote.fetching import stored_run
from runner.records.terminal import report
from runner.records.terminal.console import Console
from runner.records.weights import WEIGHTS_CHOICES, weights_file
from runner.resume.edits import edits
from runner.resume.follower import follower
from runner.resume.stored import stored_job
from runner.runtime.assignment import Mode
from runner.text import first_few, table


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    composer = Composer(options.config_dir, options.config_name, ask_loader)
    if following := follower(composer, options.overrides):
        _, job = following
        return run_in_scratch(job).code
    stored = stored_run(options.folder, options.folder)
    _, job = stored_job(composer, stored, options.overrides)
    with claimed_outputs(options, [stored.path], _data_files(job)):
        return _evaluate(job, stored, options)


def _evaluate(job: Job, stored: StoredRun, options: Namespace) -> int:
    _make_evaluation_job(job, stored, options)
    ended = run_in_scratch(job)
    if ended.code:
        return ended.code

    console, summary = Console(), ended.summary
    _warn_of_changes(stored, summary, options.weights, console)
    # Data that scores a whole new file returns the same rows as its train and test splits.
    if job.mode.data_arguments.get("new_rows") and summary["data"].get("test") == summary["data"]["train"]:
        _describe_new_rows(str(job.config["data"]["path"]), summary, console)
        if not _has_targets(summary["metrics"]):
            summary["metrics"] = {"test/samples": summary["metrics"]["test/samples"]}
    else:
        _warn_of_other_rows(stored, summary, console)
    console.say(f"The {options.weights} weights of {stored.shown}:")
    console.say(table([*report.metric_rows(summary["metrics"]), ["fingerprint", summary["fingerprint"]]], "  "))
    if options.predictions:
        console.say(f"The predictions are in {options.predictions}.")
    if options.json:
        write_output(options.json, to_json({key: summary[key] for key in ("fingerprint", "metrics", "data")}, indent=2))
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    parser = experiment_parser("evaluate", __doc__, folder="the run's folder")
    parser.add_argument("--weights", choices=WEIGHTS_CHOICES, default="final", help="last: the newest checkpoint")
    parser.add_argument(
        "--split", choices=("train", "val", "test"), help="score only this split (default: val and test)"
    )
    add_outputs(
        parser, predictions="each row's prediction, as .csv, .tsv or .jsonl", json="the metrics and fingerprint"
    )
    return parser.parse_intermixed_args(arguments)


def _make_evaluation_job(job: Job, stored: StoredRun, options: Namespace) -> None:
    """Make `job` a run of no steps from the chosen weights, which leaves only its final evaluation."""
    weights = weights_file(stored, options.weights, WEIGHTS_CHOICES, option="--weights ")
    predictions = str(options.predictions.absolute()) if options.predictions else None
    job.config["init_from"] = str(weights)
    job.config["trainer"] |= {"max_steps": 0, "max_epochs": None}
    job.config["debug"]["profile"] = False
    offered = _saved_encoding(stored, job.config, options.overrides, options.split)
    job.mode = Mode(
        evaluates=True,
        split=options.split,
        predictions=predictions,
        data_arguments=offered,
        run_id=stored.summary["id"],
    )


def _saved_encoding(stored: StoredRun, config: Config, overrides: Sequence[str], split: str | None) -> Config:
    """Arguments that make the data encode rows as it did in training.

    A new data.path is scored whole, unless --split asks for the run's own split of it.
    """
    path = stored.path / ENCODING
    if config["data"].get("_target_") != stored.config["data"].get("_target_"):
        return {}
    if not path.exists() and config["data"].get("target") is None:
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


def _data_files(job: Job) -> list[Path]:
    places = (value for key, value in job.config["data"].items() if key.endswith("path") and isinstance(value, str))
    return [job.working_folder / Path(place).expanduser() for place in places]


def _describe_new_rows(path: str, summary: Config, console: Console) -> None:
    console.say(f"All {summary['data']['test']['rows']:,} rows of {path} are the test rows.")
    name = Path(path.partition("?")[0] if "://" in path else path).name
    for line in summary["data_notes"]:
        if line.startswith(f"{name}: "):  # How the new file was read.
            console.warn(line)


def _warn_of_changes(stored: StoredRun, summary: Config, weights: str, console: Console) -> None:
    """Warn of changes since the run. They are not errors, since scoring leaves the run as it is."""
    if files := changed_files(stored.summary.get("sources", {}), summary["sources"]):
        console.warn(f"Warning: the code has changed since the run, in {listed(files)}.")
    if difference := base_difference(stored.summary, summary):
        console.warn(f"Warning: the base model has changed since the run: {difference}.")
    if (changes := edits(stored)) is not None:
        console.warn(f"Warning: the run's {CONFIG} has been edited, in {first_few(list(changes)) or 'some setting'}.")
    if weights == "final" and summary.get("init_fingerprint") not in (None, stored.summary["fingerprint"]):
        console.warn(f"Warning: {WEIGHTS} does not hold the weights that the run ended with.")


def _warn_of_other_rows(stored: StoredRun, summary: Config, console: Console) -> None:
    earlier = stored.summary.get("data", {})
    for split, found in summary["data"].items():
        if split != "train" and split in earlier and found != earlier[split]:
            console.warn(f"Warning: the {split} rows are not those that the run used.")


def _has_targets(metrics: Config) -> bool:
    """Whether the rows had targets. Without any, there are no metrics and the loss is NaN."""
    loss = metrics.get("test/loss")
    return metrics.keys() != {"test/loss", "test/samples"} or (loss is not None and not math.isnan(loss))
