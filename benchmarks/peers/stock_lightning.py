"""The peer that users have today: Lightning's DDP under Hydra, with what a careful user would turn off turned off."""

from typing import Any

import hydra
import pytorch_lightning as pl
import torch
from omegaconf import DictConfig
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import DDPStrategy

from benchmarks.peers.workloads import Clock, Workload, devices_for, loss_of, turns


class Module(pl.LightningModule):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.work, self.model = work, work.model()

    def train_dataloader(self) -> Any:
        self.clock = Clock(self.work.steps, self.device)
        return self.work.batches(self.global_rank, self.trainer.world_size)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = loss_of(self.model(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_rank == 0:
            self.clock.after(self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.work.optimizer(self.model)


@hydra.main(version_base="1.3")
def main(settings: DictConfig) -> None:
    torch.set_num_threads(1)
    devices, backend = devices_for(settings.replicas)
    for work in turns(settings.file):
        pl.Trainer(
            accelerator=devices[0].type,
            strategy=DDPStrategy(parallel_devices=devices, process_group_backend=backend, gradient_as_bucket_view=True),
            max_steps=work.steps,
            logger=CSVLogger("."),
            log_every_n_steps=work.config["trainer"]["log_every_n_steps"],
            enable_progress_bar=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            benchmark=True,
        ).fit(Module(work))


if __name__ == "__main__":
    main()
