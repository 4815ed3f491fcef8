"""Training as a plain PyTorch loop on whole batches, which shares no code with the engine."""

import itertools

import torch
import torch.nn.functional as F

# Summing in another order costs about 1e-16 a step in float64, and any real fault costs far more than this.
ROUNDING = 1e-10


def batches(dataset, size, steps):
    """The rows in their own order, epoch after epoch."""
    epoch = list(zip(*(tensor.split(size) for tensor in dataset.tensors), strict=True))
    return itertools.islice(itertools.cycle(epoch), steps)


def plain_loop(make_model, make_optimizer, dataset, size, steps, clip=None, class_weights=None):
    """The final float64 model, and each step's loss."""
    torch.manual_seed(0)
    model, losses = make_model().double(), []
    optimizer = make_optimizer(model.parameters())
    weight = class_weights and torch.tensor(class_weights, dtype=torch.float64)
    for inputs, targets in batches(dataset, size, steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.double()), targets, weight=weight)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def assert_same_training(run, model, losses):
    torch.testing.assert_close(dict(run.weights), dict(model.state_dict()), rtol=0, atol=ROUNDING)
    torch.testing.assert_close(history(run, "train/loss"), losses, rtol=0, atol=ROUNDING)


def history(run, name):
    return [record[name] for record in run.records if name in record]


def outcome(run):
    """All that must be equal across layouts."""
    return run.fingerprint, run.metrics, *(history(run, name) for name in ("train/loss", "val/loss", "lr"))
