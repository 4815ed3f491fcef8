"""Nothing that a run does unasked grows with the square of the classes, or reads every row to count them."""

from pathlib import Path

import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from runner.engine import Data
from tests.support.user_code.parts import own

VOCABULARY = 49_152


def many(classes):
    generator = torch.Generator().manual_seed(0)
    targets = torch.cat([torch.tensor([classes - 1]), torch.randint(4, (63,), generator=generator)])
    rows = TensorDataset(torch.randn(64, 4, generator=generator) + 3 * torch.eye(4)[targets % 4], targets)
    return {"train": rows, "test": rows}


def test_a_matrix_of_the_classes_is_left_out_and_f1_needs_none(train):
    """A matrix of 300,000² counts would take 720 GB."""
    run = train(own("data", many, classes=300_000), "model=linear", "trainer.max_steps=3", "optimizer.lr=1")
    inputs, targets = many(300_000)["test"].tensors
    guesses = nn.functional.linear(inputs, run.weights["weight"], run.weights["bias"]).argmax(1)

    assert run.metrics["test/f1"] == pytest.approx(sk.f1_score(targets, guesses, average="macro"))
    assert run.metrics.keys() == {"test/loss", "test/accuracy", "test/f1", "test/samples"}


def test_the_matrix_can_be_asked_for(train):
    asked = "task.metrics.confusion_matrix._target_=torchmetrics.classification.MulticlassConfusionMatrix"
    run = train(own("data", many, classes=201), "model=linear", "trainer.max_steps=1", asked)

    assert torch.tensor(run.metrics["test/confusion_matrix"]).shape == (201, 201)


def tokens(vocabulary=VOCABULARY, tags=None):
    numbers = torch.randint(vocabulary, (32, 9), generator=torch.Generator().manual_seed(0))
    rows = TensorDataset(numbers[:, :-1], numbers[:, :-1] % tags if tags else numbers[:, 1:])
    return {"train": rows, "val": rows}


def bigrams():
    return nn.Sequential(nn.Embedding(VOCABULARY, 2), nn.Linear(2, VOCABULARY))


def test_a_users_tokens_train_a_language_model(train):
    run = train(own("data", tokens), own("model", bigrams), "trainer.max_steps=1")

    assert run.summary["choices"]["task"] == "language_model"
    assert run.metrics["val/perplexity"] == pytest.approx(torch.tensor(run.metrics["val/loss"]).exp().item(), 1e-4)
    assert Data(tokens(30)).task == "language_model"
    assert Data(tokens(tags=9)).task == "classification"


class Million(Dataset):
    """Notes each read in a file."""

    def __len__(self):
        return 10**6

    def __getitem__(self, row):
        with open("reads", "a") as file:
            file.write(".")
        return torch.full((4,), row % 3.0), row % 3


def million():
    return {"train": Million(), "val": TensorDataset(torch.eye(4)[:3], torch.arange(3))}


def linear(num_outputs):
    return nn.Linear(4, num_outputs)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (nn.Linear, ["+model.in_features=4", "+model.out_features=3"]),
        (linear, ["+model.num_outputs=3"]),
        (linear, ["task.class_weights=[1,1,2]"]),
    ],
)
def test_the_rows_are_not_counted_where_the_model_or_a_setting_gives_the_classes(train, model, settings):
    run = train(own("data", million), own("model", model), *settings, "trainer.max_steps=2")

    assert len(run.metrics["val/confusion_matrix"]) == 3
    assert Path("reads").stat().st_size < 100_000  # A sample is hashed.
