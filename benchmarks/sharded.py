"""A GPT of 100 million parameters under fsdp: its memory against DDP's, its step against stock FSDP2's, and a cap.

Run it from the repository's root: python -m benchmarks.sharded
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.common import Runs, records, runs, show_heading, show_row, summary, verdict
from benchmarks.peers import random_data
from benchmarks.resume_memory import taken

REPLICAS, SLICES, ROWS, CONTEXT, TOKENS = 4, 8, 1, 64, 256
MAX_MEMORY, MAX_TIME = 0.5, 1.25
PEER_SECONDS = 1800


def rows(peaks: str, cap: int | None = None) -> Any:
    """The first of our code that a process calls. `cap` is the MiB that it may then allocate, in all."""
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap * 2**20, cap * 2**20))
    return random_data.splits([CONTEXT], TOKENS, 64, 4, str(Path(peaks, os.environ["RANK"])))


def layout(strategy: str, replicas: int = REPLICAS) -> list[str]:
    return [f"strategy={strategy}", f"trainer.nodes={replicas}"]


def stock_seconds(model: dict[str, int], steps: int) -> list[float]:
    settings = {"model": model, "context": CONTEXT, "tokens": TOKENS, "rows": ROWS, "passes": SLICES // REPLICAS}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    peer = ["-m", "benchmarks.peers.stock_fsdp", json.dumps({**settings, "steps": steps})]
    command, env = [*torchrun, f"--nproc-per-node={REPLICAS}", *peer], {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PEER_SECONDS, check=True)
    return list(json.loads(done.stdout.splitlines()[-1]))


def fits(train: Runs, *overrides: str) -> bool:
    try:
        shutil.rmtree(train(*overrides))
    except SystemExit:
        if "memory" not in train.printed.lower():
            raise
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=7, help="the first two are audited, and so is the last")
    parser.add_argument("--cap", type=int, default=2048, help="MiB for each process")
    options = parser.parse_args()
    model, steps = {"width": options.width, "layers": options.layers, "heads": 8}, options.steps
    with runs() as train, tempfile.TemporaryDirectory() as folder:
        peaks = Path(folder)
        experiment = [
            *("data._target_=benchmarks.sharded.rows", f"+data.peaks='{peaks}'", "task=language_model", "model=gpt"),
            *(f"model.{key}={value}" for key, value in model.items()),
            *(
                "optimizer=adamw",
                "trainer.gradient_clip_val=1",
                f"batch.size={SLICES * ROWS}",
                f"batch.slices={SLICES}",
            ),
            *(
                "trainer.log_every_n_steps=1",
                "trainer.validate_every_n_steps=1000",
                "trainer.checkpoint_every_n_steps=1000",
            ),
        ]

        def measured(*overrides: str) -> tuple[Path, float]:
            return train(*overrides), max(taken(peaks))

        sharded, training = measured(*experiment, *layout("fsdp"), f"trainer.max_steps={steps}")
        ours = [later["seconds"] - line["seconds"] for line, later in pairwise(records(sharded))][1:-1]
        _, resumed = measured(f"resume='{sharded}'", f"trainer.max_steps={steps + 1}")
        print(f"{summary(sharded)['parameters']:,} parameters on {REPLICAS} replicas\n")
        shutil.rmtree(sharded)
        tried, with_trial = measured(*experiment, *layout("fsdp"), "batch.slicing=step", "trainer.max_steps=2")
        shutil.rmtree(tried)
        whole, replicated = measured(*experiment, *layout("ddp"), "trainer.max_steps=2")
        _, converted = measured(f"resume='{whole}'", *layout("fsdp"), "trainer.max_steps=3")
        shutil.rmtree(whole)
        show_heading("Run", "Largest process (MiB)", "Share of DDP's")
        found = {"DDP": replicated, "fsdp": training, "fsdp, resumed": resumed, "fsdp, resumed from DDP": converted}
        found["fsdp, with the trial of the objective"] = with_trial
        for name, peak in found.items():
            show_row([name, round(peak), f"{peak / replicated:.2f}"])

        capped = [*experiment, f"+data.cap={options.cap}", "trainer.max_steps=2"]
        alone, together = (fits(train, *capped, *layout("fsdp", replicas)) for replicas in (1, REPLICAS))
        print(f"\nWith {options.cap} MiB a process, it trains on 1 replica: {alone}; on {REPLICAS}: {together}.\n")

    step, stock = statistics.median(ours), statistics.median(stock_seconds(model, steps - 1)[2:])
    print(f"A step takes {step:.2f} s, and one of stock FSDP2 {stock:.2f} s: {step / stock:.2f}×.")
    memory = max(training, resumed, converted, with_trial) / replicated
    met = memory <= MAX_MEMORY and step / stock <= MAX_TIME and together and not alone
    return verdict(met, f"{MAX_MEMORY}× DDP's memory, {MAX_TIME}× stock FSDP2's step, and training under the cap")


if __name__ == "__main__":
    sys.exit(main())
