"""The command that began a run on pretrained weights continues it, although the defaults for such weights are new."""

from runner.config.identity import key_of
from runner.config.job import Job
from runner.contracts import Config


def keep_earlier_recipe(job: Job, earlier: Config) -> None:
    """What the user has set stays, and so is still compared."""
    optimizer, model = job.config["optimizer"], job.config["model"]
    if job.recipe and earlier["optimizer"]["_target_"] == "torch.optim.SGD":
        own = {key: value for key, value in optimizer.items() if key not in job.recipe}
        job.config["optimizer"], job.recipe = earlier["optimizer"] | own, {}
        job.choices["optimizer"] = "sgd"
    is_default = model["_target_"].startswith("runner.") and "model.balancing_loss" not in map(key_of, job.overrides)
    if is_default and "balancing_loss" in model:
        model["balancing_loss"] = earlier["model"].get("balancing_loss", False)
