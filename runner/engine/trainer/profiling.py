"""debug=profile: torch's profiler around the leader's training."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile

from runner.engine.assembly.experiment import Experiment
from runner.files import ours, write_text


@contextmanager
def profiled(experiment: Experiment) -> Iterator[None]:
    folder = experiment.process.assignment.folder
    if not experiment.config["debug"]["profile"] or folder is None:
        yield
        return
    with profile() as profiler:
        yield
    experiment.process.at("writing the profile")
    order = "self_cuda_time_total" if experiment.device.type == "cuda" else "self_cpu_time_total"
    write_text(ours(Path(folder, "profile.txt")), profiler.key_averages().table(sort_by=order, row_limit=40))
    profiler.export_chrome_trace(str(ours(Path(folder, "profile.json"))))
    print("The run folder's profile.txt lists the slowest operations, and profile.json is a Chrome trace.")
