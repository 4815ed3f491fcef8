import lightning as L
import torch
from parts import DOUBLE, keep, loader, metrics, network
from torch.nn.functional import softplus


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic, self.automatic_optimization = network(6), network(1), False

    def training_step(self, batch):
        real, fake = batch[0], self.generator(torch.randn_like(batch[0]))
        losses = (
            lambda: softplus(-self.critic(fake)).mean(),
            lambda: softplus(-self.critic(real)).mean() + softplus(self.critic(fake.detach())).mean(),
        )
        for name, optimizer, loss in zip("gd", self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(value := loss())
            optimizer.step()
            self.log(name, value)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.generator, self.critic)]


L.seed_everything(9)
(trainer := L.Trainer(max_epochs=2, **DOUBLE)).fit(model := GAN(), loader())
keep(trainer, model, metrics=metrics(trainer))
