"""Models and callbacks that do what sharding finds hard."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

from runner.runtime.process import Process


class Block(nn.Module):
    """Uses `memory` twice, so its gradient is a sum whose order a node around the block's inputs would change."""

    def __init__(self):
        super().__init__()
        self.own, self.keys, self.values, self.rare, self.unused = (nn.Linear(7, 7) for _ in range(5))
        self.keeps_a_loss, self.losses = False, []

    def forward(self, states, memory):
        states = states + self.own(states).tanh() + self.keys(memory).sigmoid() * self.values(memory)
        states = states + self.rare(states) if memory[0, 0] > 0 else states
        if self.keeps_a_loss:
            self.losses.append(self.own.weight.square().sum())
        return states


class Tangled(pl.LightningModule):
    """Skip connections; blocks that are frozen, called twice and skipped by some slices; tied and scalar weights."""

    def __init__(self, fault=None):
        super().__init__()
        self.first, self.tied, self.head = nn.Linear(4, 7), nn.Linear(4, 7), nn.Linear(7, 3)
        self.tied.weight = self.first.weight
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.blocks[1].requires_grad_(False)
        self.tail = nn.Sequential(nn.Linear(7, 7), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(7, 7))
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.fault = fault
        self.blocks[0].keeps_a_loss = True
        self.blocks[4].own.register_forward_hook(self.keep_features)
        self.blocks[0].keys.weight.register_hook(torch.Tensor.triu)
        self.blocks[0].values.weight.rate = 0.1
        self.penalised = [self.head.weight]

    def keep_features(self, layer, inputs, output):
        self.features = output

    def forward(self, rows):
        memory = self.first(rows)
        states = self.blocks[1](self.blocks[0](self.tied(rows), memory), memory)
        self.kept = self.blocks[0].losses.pop()
        if rows[0, 0] > 0:
            states = self.blocks[2](states, memory)
        states = self.blocks[3](self.blocks[3](states, memory), memory)
        self.blocks[4](states, memory)  # Only its inner features count.
        self.kept = self.kept + self.features.square().mean()
        return self.head(self.tail(states[:, None])[:, 0] + memory) / self.temperature

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(rows := batch[0].requires_grad_()), batch[1])
        if batch_idx == 1:
            loss = loss + torch.autograd.grad(loss, rows, create_graph=True)[0].square().sum()
        loss = loss + 0.01 * (self.penalised[0].square().sum() + self.kept)
        if self.fault == "reads a block":
            loss = loss + self.blocks[0].own.weight.square().sum()
        if self.fault == "infinite gradient" and self.global_step == 1:
            loss = loss + (self.head.bias[2] - self.head.bias[2].detach()).sqrt()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW([{"params": one, "lr": getattr(one, "rate", 0.01)} for one in self.parameters()])


class Meddles(pl.Callback):
    """Does to the weights and gradients what hooks commonly do."""

    def setup(self, trainer, module, stage):
        if stage == "fit":
            nn.init.ones_(module.head.bias)
            self.shadow = module.head.weight.detach().clone()

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]

    def on_before_optimizer_step(self, trainer, module, optimizer):
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        head, own = module.head.weight, module.blocks[0].own.weight
        head.data = head.data.clamp(-0.3, 0.3) + 0.01 * self.shadow.lerp_(head, 0.5)
        head[1] = head[0] * torch.empty_like(head).exponential_()[2]
        own.add_(torch.randn_like(own), alpha=0.01).div_(own.norm() / 2).mul_(torch.ones(7, 7).triu(-3))

    def on_train_epoch_start(self, trainer, module):
        module.blocks[1].requires_grad_(trainer.current_epoch > 0)

    def on_validation_end(self, trainer, module):
        if Process.current.is_leader:
            with torch.random.fork_rng([]), torch.no_grad():
                print("sampled", module(torch.ones(1, 4)).tolist())


class ReadsOnOneReplica(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if Process.current.is_leader:
            print(module.head.weight[0])


class WritesToARow(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.head.weight.data[0].zero_()


class Lars(torch.optim.Optimizer):
    """Each tensor's step follows its norm."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad * (self.param_groups[0]["lr"] * weight.norm() / weight.grad.norm()))
