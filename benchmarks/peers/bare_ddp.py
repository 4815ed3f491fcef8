"""The peer without a framework: a DistributedDataParallel loop, for `torchrun -m benchmarks.peers.bare_ddp FILE`."""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.peers.workloads import Clock, devices_for, loss_of, turns


def main(file: str) -> None:
    rank, replicas = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    devices, backend = devices_for(replicas)
    device = devices[rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    for work in turns(file):
        model = DistributedDataParallel(work.model().to(device), gradient_as_bucket_view=True)
        optimizer, clock = work.optimizer(model), Clock(work.steps, device)
        for step, (inputs, target) in zip(range(1, work.steps + 1), work.batches(rank, replicas), strict=False):
            optimizer.zero_grad()
            loss_of(model(inputs.to(device, non_blocking=True)), target.to(device, non_blocking=True)).backward()
            optimizer.step()
            if rank == 0:
                clock.after(step)
    dist.barrier()
    os._exit(0)  # Tearing down a Gloo group that DDP has used can hang.


if __name__ == "__main__":
    main(sys.argv[1])
