import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk

from runner.config.build import build
from runner.engine import Data
from runner.errors import InputError
from runner.plugins.tasks import AUROC
from tests.support.runs import ddp
from tests.support.user_code.plugin_parts import blobs, choices, lines, pointing, power_loss

# language_model takes rows of tokens, and is tested with the text that it needs.
TASKS = choices("task")
del TASKS["language_model"]
EXAMPLES = {"classification": blobs, "regression": lines}
# Float64 runs leave only the rounding of sums. Small evaluation slices give every replica some.
SHORT = ["model=linear", "trainer.precision=64", "trainer.max_steps=6", "batch.eval_rows=8"]


def close(value):
    return pytest.approx(value, abs=1e-10)


def task(name, data=None, **settings):
    return build("task", TASKS[name] | settings, data=Data(data or EXAMPLES[name]()))


def outputs(run, data):
    inputs, targets = data["test"].tensors
    return F.linear(inputs.double(), run.weights["weight"], run.weights["bias"]), targets


def added(**targets):
    return [f"+task.metrics.{name}._target_=torchmetrics.{target}" for name, target in targets.items()]


@pytest.mark.parametrize("name", TASKS)
def test_measures_of_slices_add_up_to_the_whole(name):
    built, (_, targets) = task(name), EXAMPLES[name]()["train"].tensors
    output = torch.randn(100, built.num_outputs, generator=torch.Generator().manual_seed(0))
    whole, first, rest = (built.measure(output[part], targets[part]) for part in np.s_[:, :1, 1:])
    torch.testing.assert_close(first.loss + rest.loss, whole.loss)
    assert first.weight + rest.weight == whole.weight == 100


@pytest.mark.parametrize("name", TASKS)
def test_metrics_hold_the_last_slice_alone(name):
    used, fresh, (_, targets) = task(name), task(name), EXAMPLES[name]()["train"].tensors
    output = torch.randn(100, used.num_outputs, generator=torch.Generator().manual_seed(0))
    used.update_metrics(output[:50], targets[:50])
    values = []
    for built in (used, fresh):
        width = built.update_metrics(output[50:], targets[50:])
        values.append({key: metric.compute().tolist() for key, metric in built.metrics(width).items()})
    assert values[0] == values[1] and values[0].keys() == TASKS[name]["metrics"].keys()


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("node", [{}, {"_target_": "torch.nn.ReLU"}, {"_target_": "torchmetrics.Nothing"}])
def test_a_wrong_metric_is_refused_before_training(name, node):
    with pytest.raises(InputError, match=r"task\.metrics\.mine"):
        task(name, metrics={"mine": node})


@pytest.mark.parametrize(
    ("settings", "targets", "message"),
    [
        ({"loss": {"_target_": "torch.nn.BCEWithLogitsLoss"}}, [0, 1], "two classes"),
        ({"metrics": {"a": {"_target_": "torchmetrics.classification.BinaryAUROC"}}}, [0, 1], "Multiclass"),
        ({"class_weights": [1, 1]}, [0, 1], "2 entries"),
        ({"class_weights": [1, 1, 1, 1]}, [0, 1], "4 entries"),
        ({}, [-1, 1], "class -1"),
        ({}, [0, 3], "class 3"),
    ],
)
def test_what_does_not_fit_the_classes_is_refused(settings, targets, message):
    with pytest.raises(InputError, match=message):
        task("classification", **settings).measure(torch.zeros(2, 3), torch.tensor(targets))


def test_class_weights_smoothing_and_ignored_targets_are_torchs():
    logits, targets = torch.arange(12.0).double().view(4, 3).sin(), torch.tensor([0, -100, 2, 1])
    loss = {"_target_": "torch.nn.CrossEntropyLoss", "label_smoothing": 0.1}
    measure = task("classification", loss=loss, class_weights=[1, 2, 5]).measure(logits, targets)
    expected = F.cross_entropy(logits, targets, torch.tensor([1, 2, 5.0]).double(), label_smoothing=0.1)
    assert float(measure.loss / measure.weight) == close(float(expected))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int32])
def test_classes_may_have_any_integer_type(dtype):
    logits, targets = torch.arange(12.0).double().view(4, 3).sin(), torch.tensor([0, 1, 2, 0])
    measure = task("classification").measure(logits, targets.to(dtype))
    assert float(measure.loss / measure.weight) == close(float(F.cross_entropy(logits, targets)))


@pytest.mark.parametrize("ignored", [1, 255, -1])
def test_any_ignore_index_is_torchs(ignored):
    logits, targets = torch.arange(12.0).double().view(4, 3).sin(), torch.tensor([0, ignored, 2, 0])
    loss = {"_target_": "torch.nn.CrossEntropyLoss", "ignore_index": ignored}
    measure = task("classification", loss=loss).measure(logits, targets)
    assert float(measure.loss / measure.weight) == close(float(F.cross_entropy(logits, targets, ignore_index=ignored)))


@pytest.mark.parametrize("absent", [None, pytest.param(1, id="a class is absent")])
@pytest.mark.slow
def test_classification_is_scikit_learns(train, absent):
    settings = [*SHORT, *pointing("data", "blobs", classes=4, absent=absent or "null"), *added(precision="Precision")]
    run = train(*settings, "+task.metrics.precision.average=macro", *ddp(3))
    logits, targets = outputs(run, blobs(4, absent))
    scores, guesses, got = logits.softmax(1).numpy(), logits.argmax(1), run.metrics
    areas = [sk.roc_auc_score(targets == label, scores[:, label]) for label in range(4) if label != absent]
    assert got["test/loss"] == close(sk.log_loss(targets, scores, labels=range(4)))
    assert got["test/accuracy"] == close(sk.accuracy_score(targets, guesses))
    assert got["test/f1"] == close(sk.f1_score(targets, guesses, average="macro"))
    assert got["test/precision"] == close(sk.precision_score(targets, guesses, average="macro", zero_division=0))
    assert got["test/auroc"] == close(np.mean(areas))
    assert got["test/confusion_matrix"] == sk.confusion_matrix(targets, guesses, labels=range(4)).tolist()
    assert train(*settings, "+task.metrics.precision.average=macro").metrics == got


@pytest.mark.filterwarnings("ignore:No (posi|nega)tive samples")
def test_a_perfect_model_scores_one_though_a_class_is_absent():
    built, targets = task("classification"), torch.tensor([0, 2, 2])
    metrics = built.metrics(built.update_metrics(torch.eye(3)[targets], targets))
    assert [float(metrics[name].compute()) for name in ("accuracy", "f1", "auroc")] == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:No (posi|nega)tive samples")
@pytest.mark.parametrize("thresholds", [None, 11])
@pytest.mark.parametrize("average", ["macro", "weighted"])
def test_auroc_needs_two_classes_and_no_more(average, thresholds):
    def area(targets):
        metric = AUROC(3, average, thresholds)
        metric.update(torch.eye(3)[targets] * 0.7 + 0.1, torch.tensor(targets))
        return metric.compute()

    assert area([0, 2, 2]) == 1
    assert area([2, 2]).isnan()


@pytest.mark.parametrize("average", ["macro", "weighted"])
def test_auroc_with_many_ties_is_scikit_learns(average):
    random = torch.Generator().manual_seed(0)
    targets = torch.randint(3, (500,), generator=random)
    probabilities = (torch.randint(3, (500, 3), generator=random) + torch.eye(3)[targets]).double().softmax(1)
    metric = AUROC(3, average)
    for part in zip(probabilities.split(64), targets.split(64), strict=True):
        metric.update(*part)

    assert float(metric.compute()) == close(
        sk.roc_auc_score(targets, probabilities, average=average, multi_class="ovr")
    )


@pytest.mark.parametrize("loss", ["BCEWithLogitsLoss", pytest.param("CrossEntropyLoss", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_binary_metrics_are_scikit_learns(train, loss):
    metrics = added(recall="classification.BinaryRecall", area="classification.BinaryAUROC")
    run = train(*SHORT, *pointing("data", "blobs", classes=2), f"task.loss._target_=torch.nn.{loss}", *metrics, *ddp(3))
    logits, targets = outputs(run, blobs(2))
    scores = logits.sigmoid()[:, 0] if loss.startswith("BCE") else logits.softmax(1)[:, 1]
    assert run.metrics["test/loss"] == close(sk.log_loss(targets, scores))
    assert run.metrics["test/recall"] == close(sk.recall_score(targets, scores > 0.5))
    area = sk.roc_auc_score(targets, scores)
    assert run.metrics["test/auroc"] == close(area)
    assert run.metrics["test/area"] == pytest.approx(area, abs=1e-6)  # torchmetrics draws its curves in float32.


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.slow
def test_regression_is_scikit_learns(train, width):
    settings = [*SHORT, *pointing("data", "lines", outputs=width), "task=regression", *added(pearson="PearsonCorrCoef")]
    run = train(*settings, *ddp(3))
    guesses, targets = (part.double().view(-1, width).numpy() for part in outputs(run, lines(width)))
    got = run.metrics
    assert [got["test/loss"], got["test/mse"]] == close([sk.mean_squared_error(targets, guesses)] * 2)
    assert got["test/mae"] == close(sk.mean_absolute_error(targets, guesses))
    assert got["test/r2"] == close(sk.r2_score(targets, guesses))
    pearson = [np.corrcoef(ours, true)[0, 1] for ours, true in zip(guesses.T, targets.T, strict=True)]
    assert np.ravel(got["test/pearson"]) == close(pearson)
    assert train(*settings).metrics == got


@pytest.mark.parametrize("loss", ["PowerLoss", "power_loss"])
def test_a_users_loss_trains_as_in_plain_pytorch(train, loss):
    start = ["model.weight=0.0", "model.bias=0.0", "batch.size=100"]
    run = train(*SHORT, *start, *pointing("data", "lines"), "task=regression", *pointing("task.loss", loss, power=1.5))
    inputs, targets = (part.double() for part in lines()["train"].tensors)
    weight, bias = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 4), 1))
    optimizer = torch.optim.SGD([weight, bias], lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        power_loss(F.linear(inputs, weight, bias)[:, 0], targets, 1.5).backward()
        optimizer.step()
    assert run.weights["weight"].numpy() == close(weight.detach().numpy())
    guesses, targets = outputs(run, lines())
    assert run.metrics["test/loss"] == close(float(power_loss(guesses[:, 0], targets, 1.5)))


@pytest.mark.slow
def test_wrappers_see_the_evaluations_batches_in_order(train):
    error = "base_metric:{_target_:torchmetrics.MeanSquaredError}"
    wrappers = [
        f"task.metrics.last={{_target_:torchmetrics.wrappers.Running,window:2,{error}}}",
        f"task.metrics.drawn={{_target_:torchmetrics.wrappers.BootStrapper,num_bootstraps:50,{error}}}",
    ]
    settings = [*SHORT, *pointing("data", "lines"), "task=regression", *wrappers]
    run = train(*settings, *ddp(3))
    guesses, targets = outputs(run, lines())
    last = torch.cat(((guesses[:, 0] - targets) ** 2).split(8)[-2:])

    assert run.metrics["test/last"] == pytest.approx(float(last.mean()), rel=1e-6)  # The inner metric is in float32.
    assert 0 < abs(run.metrics["test/drawn/mean"] - run.metrics["test/mse"]) < run.metrics["test/drawn/std"]
    assert train(*settings).metrics == run.metrics
