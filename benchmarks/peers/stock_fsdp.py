"""torch's FSDP2 as it comes, for `torchrun -m benchmarks.peers.stock_fsdp SETTINGS`. It prints each step's seconds."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from runner.plugins.models.gpt import GPT


def main(model: dict[str, int], context: int, tokens: int, rows: int, passes: int, steps: int) -> None:
    """Each step accumulates `passes` of `rows` rows on every replica."""
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gpt, mesh = GPT((context,), tokens, dropout=0.0, **model), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*gpt.blocks, gpt):
        fully_shard(part, mesh=mesh)
    optimizer, ends = torch.optim.AdamW(gpt.parameters()), [time.perf_counter()]
    for _ in range(steps):
        for text in torch.randint(tokens, (passes, rows, context + 1)):
            (F.cross_entropy(gpt(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()) / passes).backward()
        torch.nn.utils.clip_grad_norm_(gpt.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    if dist.get_rank() == 0:
        print(json.dumps(torch.tensor(ends, dtype=torch.float64).diff().tolist()), flush=True)
    dist.barrier()
    os._exit(0)  # Tearing down a Gloo group can hang.


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
