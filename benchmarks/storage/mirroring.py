"""What a run that saves 100 MB every 10 s pays for being mirrored to an S3 server on loopback."""

import multiprocessing
import os
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from multiprocessing.connection import Connection
from statistics import fmean

from benchmarks.common import runs, show_heading, show_row, verdict
from benchmarks.storage.bucket import NAME, serving

# 25 million weights, with no optimizer state. Its steps mostly wait, as they do for a GPU.
EXPERIMENT = [
    *("model.hidden=[4970,4970]", "optimizer.momentum=0", "batch.size=8", "batch.slices=1"),
    *("trainer.checkpoint_every_n_steps=2", "+callbacks.pause={_target_: benchmarks.peers.pause.Pause, seconds: 4.6}"),
]
MAX_COST = 0.03


def serve(parent: Connection) -> None:
    with serving() as bucket:
        bucket.checks = False
        parent.send(bucket.environment)
        parent.recv()


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("python -m benchmarks.storage.mirroring", description=__doc__)
    parser.add_argument("--saves", type=int, default=30)
    parser.add_argument("--pairs", type=int, default=2)
    options = parser.parse_args(arguments)
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True).start()
    theirs.close()
    seconds: dict[str, list[float]] = {"local": [], "mirrored": []}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(ours.recv(), LOCKSTEP_CACHE=cache)
        with runs() as train:
            train("trainer.max_steps=1")  # It imports torch.
            show_heading("Run", "Seconds", "The supervisor's CPU seconds")
            for pair in range(options.pairs):
                for name in sorted(seconds, reverse=bool(pair % 2)):
                    place = [f"hydra.run.dir=s3://{NAME}/{pair}"] if name == "mirrored" else []
                    began, used = time.monotonic(), time.process_time()
                    train(*EXPERIMENT, f"trainer.max_steps={2 * options.saves}", *place)
                    seconds[name].append(time.monotonic() - began)
                    show_row([name, f"{seconds[name][-1]:.1f}", f"{time.process_time() - used:.1f}"])
    ours.send(None)
    cost = fmean(seconds["mirrored"]) / fmean(seconds["local"]) - 1
    return verdict(cost < MAX_COST, f"mirroring adds under {MAX_COST:.0%} to the run's time. It added {cost:.1%}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
