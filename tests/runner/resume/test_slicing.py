"""Runs that were stored before there was batch.slicing, and before BatchNorm chose the slices."""

import json

import pytest
import yaml

PROJECTS = "tests.support.user_code.lightning_code.projects"


def project(model):
    return [f"model._target_={PROJECTS}.{model}", f"data._target_={PROJECTS}.Data"]


def as_format_2_stored_it(run, **recorded):
    config, summary = run.config, run.summary
    del config["batch"]["slicing"], config["trainer"]["sync_batchnorm"], summary["slicing"], summary["unset"]
    config["trainer"]["virtual_ranks"] = "auto"
    summary["settings"].pop("batch.slicing", None)
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))
    (run.folder / "summary.json").write_text(json.dumps(summary | recorded))


@pytest.mark.parametrize("experiment", [project("Variational"), ["model.batch_norm=true"]], ids=["step", "slices"])
def test_a_stored_run_keeps_its_slicing_and_its_bits(train, command, experiment):
    then = [*experiment, "batch.slicing=step", "batch.slices=8"]
    run, unbroken = train(*then, "trainer.max_steps=3"), train(*then, "trainer.max_steps=6")
    as_format_2_stored_it(run)

    resumed = command(f"resume={run.folder}", "trainer.max_steps=6", folder=run.folder)

    assert (resumed.fingerprint, resumed.summary["exact"]) == (unbroken.fingerprint, True)
    assert resumed.summary["experiment_hash"] == unbroken.summary["experiment_hash"]


def test_a_run_with_virtual_ranks_goes_on_under_networks_and_says_so(train, command):
    run = train(*project("GAN"), "trainer.max_epochs=1")
    as_format_2_stored_it(run, virtual_ranks=True)

    summary = command(f"resume={run.folder}", "trainer.max_epochs=2", folder=run.folder).summary

    assert (summary["steps"], summary["slicing"], summary["exact"]) == (8, "networks", False)
    assert "bits change at step 4" in summary["inexact_because"][0]
