"""Every metric that the installed torchmetrics ships, in one LightningModule, with inputs that depend on the row."""

import importlib
import inspect
import pkgutil
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics as tm
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import wrappers
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy, MulticlassF1Score
from torchmetrics.functional.audio import scale_invariant_signal_noise_ratio

CLASSES = 3
FOR_THE_PROCESS = ExitStack()
DOWNLOADS = "downloads a pretrained network"
EXCUSED = {
    **dict.fromkeys(["BERTScore", "InfoLM", "CLIPScore", "CLIPImageQualityAssessment", "ARNIQA"], DOWNLOADS),
    **dict.fromkeys(["LearnedPerceptualImagePatchSimilarity", "DeepImageStructureAndTextureSimilarity"], DOWNLOADS),
    **dict.fromkeys(["DeepNoiseSuppressionMeanOpinionScore", "NonIntrusiveSpeechQualityAssessment"], DOWNLOADS),
    "PerceptualPathLength": DOWNLOADS,
    "SpeechReverberationModulationEnergyRatio": "needs torchaudio, which transformers would then import in every test",
    "PerceptualEvaluationSpeechQuality": "needs pesq, which has no wheel",
    "VideoMultiMethodAssessmentFusion": "needs vmaf-torch, and with it pandas and yuvio",
    **dict.fromkeys(["Metric", "BaseAggregator", "WrapperMetric", "RetrievalMetric"], "is a base class"),
}


def shipped():
    """By name. Accuracy and its like only choose among their Binary, Multiclass and Multilabel forms."""
    found = {}
    for module in pkgutil.walk_packages(tm.__path__, "torchmetrics."):
        if not any(word in module.name for word in ("._", ".functional", ".utilities")):
            for name, kind in inspect.getmembers(importlib.import_module(module.name), inspect.isclass):
                is_metric = issubclass(kind, tm.Metric | tm.MetricCollection | tm.MetricTracker)
                chooses = any(base.__name__ == "_ClassificationTaskWrapper" for base in kind.__mro__)
                if is_metric and kind.__module__ == module.name and not name.startswith("_") and not chooses:
                    found[name] = kind
    return found


def _overlap(ours, theirs):
    def area(boxes):
        return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)

    both = area(torch.cat([ours[:, None, :2].maximum(theirs[:, :2]), ours[:, None, 2:].minimum(theirs[:, 2:])], -1))
    return both / (area(ours)[:, None] + area(theirs) - both)


def _convert(boxes, in_fmt, out_fmt):
    return boxes if in_fmt == out_fmt else torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)


def _assign(costs):
    return torch.tensor([linear_sum_assignment(one)[1].tolist() for one in costs])


@contextmanager
def stand_ins():
    """torchvision cannot be imported beside a CPU torch, and torch-linear-assignment would install triton.

    The metrics take only pure functions from them.
    """
    ious = dict.fromkeys([f"{kind}box_iou" for kind in ("", "generalized_", "distance_", "complete_")], _overlap)
    shipped()  # torchmetrics looks for both as its modules are imported.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torchvision.ops", SimpleNamespace(box_convert=_convert, **ious))
        patch.setitem(sys.modules, "torch_linear_assignment", SimpleNamespace(batch_linear_assignment=_assign))
        patch.setattr("torchmetrics.clustering.cluster_accuracy._TORCH_LINEAR_ASSIGNMENT_AVAILABLE", True)
        for name in ("iou", "ciou", "diou", "giou", "mean_ap"):
            patch.setattr(f"torchmetrics.detection.{name}._TORCHVISION_AVAILABLE", True)
        yield


class Features(nn.Module):
    num_features = 3

    def forward(self, images):
        return images.double().mean((2, 3)) * 10


class Smoothed(tm.Metric):
    """A user's, which depends on the order of its updates whatever it declares."""

    def __init__(self):
        super().__init__()
        self.add_state("level", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, preds, target):
        self.level = self.level / 2 + (preds - target).abs().mean()

    def compute(self):
        return self.level


class Counting(tm.Metric):
    """A user's, which keeps plain attributes beside its states."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def update(self, preds, target):
        self.seen.append(float(preds.max()))

    def compute(self):
        return torch.tensor(self.seen).cumsum(0).mean()


SETTINGS = {
    **dict.fromkeys(["num_classes", "num_labels"], CLASSES),
    **dict.fromkeys(["min_precision", "min_recall", "min_sensitivity", "min_specificity", "threshold"], 0.3),
    "beta": 2.0,
    "num_groups": 2,
    "p": 3,
    "data_range": 1.0,
    "fs": 10000,
    "mouth_map": [0, 2],
    "things": {0, 1},
    "stuffs": {2},
    "metric_func": scale_invariant_signal_noise_ratio,
}
OWN_SETTINGS = {
    "FrechetInceptionDistance": {"feature": Features(), "reset_real_features": False},
    "KernelInceptionDistance": {"feature": Features(), "subsets": 2, "subset_size": 4},
    "MemorizationInformedFrechetInceptionDistance": {"feature": Features()},
    "InceptionScore": {"feature": Features(), "splits": 2},
    "MeanAveragePrecision": {"iou_type": ("bbox", "segm"), "iou_thresholds": [0.3, 0.5]},
    "MultiScaleStructuralSimilarityIndexMeasure": {"kernel_size": 3, "sigma": 0.3, "betas": (0.5, 0.5)},
    "SignalDistortionRatio": {"filter_length": 4},
    "ROUGEScore": {"rouge_keys": ("rouge1", "rougeL")},
    **{f"Retrieval{name}": {"top_k": 1} for name in ("FallOut", "HitRate", "Recall")},
    "MeanIoU": {"per_class": True},  # It learns the number of classes from its first batch.
    "BinaryFairness": {"task": "demographic_parity"},
    "RunningMean": {"window": 2},
    "RunningSum": {"window": 2},
}
# For each, how it is built and the kind of its inputs.
BUILT_BY_HAND = {
    "BootStrapper": (lambda: wrappers.BootStrapper(tm.MeanSquaredError(), 3), "regression"),
    "ClasswiseWrapper": (lambda: wrappers.ClasswiseWrapper(MulticlassF1Score(3, average=None)), "Multiclass"),
    "MinMaxMetric": (lambda: wrappers.MinMaxMetric(tm.MeanSquaredError()), "regression"),
    "MultioutputWrapper": (lambda: wrappers.MultioutputWrapper(tm.PearsonCorrCoef(), 3), "vectors"),
    "MultitaskWrapper": (lambda: wrappers.MultitaskWrapper({"a": tm.R2Score(), "b": BinaryAccuracy()}), "tasks"),
    "Running": (lambda: wrappers.Running(tm.MeanSquaredError(), 2), "regression"),
    "MetricTracker": (lambda: wrappers.MetricTracker(tm.MeanSquaredError()), "regression"),
    "MetricInputTransformer": (lambda: wrappers.MetricInputTransformer(tm.MeanSquaredError()), "regression"),
    "LambdaInputTransformer": (lambda: wrappers.LambdaInputTransformer(tm.R2Score(), torch.sin), "regression"),
    "BinaryTargetTransformer": (lambda: wrappers.BinaryTargetTransformer(BinaryAccuracy(), 0.5), "regression"),
    "MetricCollection": (lambda: tm.MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3)]), "Multiclass"),
    "CompositionalMetric": (lambda: tm.MeanSquaredError() + 2 * tm.MeanAbsoluteError(), "regression"),
    "FeatureShare": (lambda: wrappers.FeatureShare([tm.image.fid.FrechetInceptionDistance(Features())]), "real"),
    "Smoothed": (Smoothed, "regression"),
    "Counting": (Counting, "regression"),
    "RunningMeanOfTheLoss": (lambda: tm.aggregation.RunningMean(2), "loss"),
    "SumOfTheLoss": (tm.SumMetric, "loss"),
    "SumOfTheRows": (tm.SumMetric, "count"),
    "PerBatchRange": (tm.image.StructuralSimilarityIndexMeasure, "image"),
    "IgnoringAClass": (lambda: MulticlassF1Score(3, average=None, ignore_index=1), "Multiclass"),
}
KINDS = {
    "BinaryFairness BinaryGroupStatRates": "groups",
    "CosineSimilarity KLDivergence JensenShannonDivergence": "vectors",
    "ContinuousRankedProbabilityScore": "ensemble",
    "CalinskiHarabaszScore DaviesBouldinScore DunnIndex": "points",
    "FleissKappa": "ratings",
    "Perplexity": "tokens",
    "SQuAD": "answers",
    "BLEUScore SacreBLEUScore CHRFScore TranslationEditRate": "references",
    "PanopticQuality ModifiedPanopticQuality": "panoptic",
    "TotalVariation InceptionScore": "one image",
    "FrechetInceptionDistance KernelInceptionDistance MemorizationInformedFrechetInceptionDistance": "real",
    "SpatialDistortionIndex QualityWithNoReference": "pansharpened",
    "PeakSignalNoiseRatioWithBlockedEffect": "grey",
    "VisualInformationFidelity": "large",
    "ComplexScaleInvariantSignalNoiseRatio": "complex",
    "ShortTimeObjectiveIntelligibility": "speech",
}


def build(name, kind):
    if name in BUILT_BY_HAND:
        return BUILT_BY_HAND[name][0](), BUILT_BY_HAND[name][1]
    named = inspect.signature(kind.__init__).parameters
    required = {key: SETTINGS[key] for key, one in named.items() if key in SETTINGS and one.default is one.empty}
    if name.startswith("Multiclass"):
        required["num_classes"] = CLASSES
    inputs = next((word for word in ("Binary", "Multiclass", "Multilabel") if name.startswith(word)), None)
    inputs = next((value for names, value in KINDS.items() if name in names.split()), inputs)
    return kind(**required | OWN_SETTINGS.get(name, {})), inputs or kind.__module__.split(".")[1]


def inputs_of(rows, loss):
    """The arguments of each kind of metric. A row has the same values in any batch."""
    generators = [torch.Generator().manual_seed(row) for row in rows.tolist()]

    def drawn(*shape):
        return torch.stack([torch.rand(shape, generator=one) for one in generators])

    def pair(*shape):
        return (first := drawn(*shape)), (first + drawn(*shape)) / 2

    def whole(*shape, below=CLASSES):
        return (drawn(*shape) * below).long()

    def sentences():
        return [" ".join(["a", "cat", "sat"][word] for word in words) for words in whole(7).tolist()]

    def objects(**more):
        boxes = torch.cat([drawn(2, 2) * 4, drawn(2, 2) * 4 + 6], 2)
        columns = {"boxes": boxes, "labels": whole(2, below=2), "masks": drawn(2, 6, 6) > 0.3, **more}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def masks():
        return nn.functional.one_hot((whole(6, 6) + torch.eye(6).long()) % CLASSES, CLASSES).movedim(-1, 1)

    labels, names = rows % CLASSES, list(map(str, rows.tolist()))
    answers = [{"answers": {"answer_start": [0], "text": [text]}} for text in sentences()]
    return {
        # Logits, of which some slices have none outside [0, 1]. torchmetrics would take those for probabilities.
        "Binary": (drawn() - 2 * (rows % 5 == 0), rows % 2),
        "groups": (drawn(), rows % 2, rows // 2 % 2),
        "Multiclass": (drawn(CLASSES).softmax(1), labels),
        "Multilabel": (drawn(CLASSES), whole(CLASSES, below=2)),
        "aggregation": (drawn(),),
        "loss": (loss,),
        "count": (len(rows),),
        "regression": pair(),
        "vectors": pair(3),
        "ensemble": (drawn(4), drawn()),
        "tasks": ({"a": drawn(), "b": drawn()}, {"a": drawn(), "b": rows % 2}),
        **dict.fromkeys(["clustering", "nominal"], ((labels + (drawn() > 0.7)) % CLASSES, labels)),
        "points": (drawn(2), labels),
        "ratings": (whole(3) + 1,),
        "retrieval": (drawn(), rows % 2, labels),
        "text": (sentences(), sentences()),
        "references": (
            texts := sentences(),
            [[f"{text} a cat", other] for text, other in zip(texts, sentences(), strict=True)],
        ),
        "answers": (
            [{"prediction_text": text, "id": name} for text, name in zip(sentences(), names, strict=True)],
            [{**answer, "id": name} for answer, name in zip(answers, names, strict=True)],
        ),
        "tokens": (drawn(4, CLASSES), whole(4)),
        "audio": pair(2, 32),
        "complex": pair(4, 4, 2),
        "speech": pair(4500),
        "image": pair(3, 16, 16),
        "grey": pair(1, 16, 16),
        "large": pair(1, 41, 41),
        "one image": (drawn(3, 4, 4),),
        "real": (drawn(3, 4, 4), True),
        "pansharpened": (
            drawn(2, 24, 24),
            {"ms": drawn(2, 12, 12), "pan": drawn(2, 24, 24), "pan_lr": drawn(2, 12, 12)},
        ),
        "detection": (objects(scores=drawn(2)), objects()),
        "panoptic": ((things := torch.stack([whole(4, 4), whole(4, 4, below=1)], -1)), things.sort(1).values // 1),
        "segmentation": (masks(), masks()),
        **dict.fromkeys(["shape", "multimodal"], pair(4, 3)),
    }


def numbers_in(value):
    if isinstance(value, dict | list | tuple):
        return [one for item in (value.values() if isinstance(value, dict) else value) for one in numbers_in(item)]
    return torch.as_tensor(value).double().flatten().nan_to_num(-7, 8, -9).tolist()


class EveryMetric(pl.LightningModule):
    """Each epoch's values are written to `values`. Training calls each metric, and validation updates it."""

    def __init__(self, values):
        super().__init__()
        self.layer, self.values, self.kinds = nn.Linear(1, 1), values, {}
        self.trained, self.validated = nn.ModuleDict(), nn.ModuleDict()
        kinds = {name: kind for name, kind in shipped().items() if name not in EXCUSED}
        for name in {**kinds, **BUILT_BY_HAND}:
            self.trained[name], self.kinds[name] = build(name, kinds.get(name))
            self.validated[name] = build(name, kinds.get(name))[0]

    def training_step(self, rows):
        loss = (self.layer(rows[:, None] / 20) - 1).square().mean()
        for name, arguments in self.arguments(rows, loss.detach()):
            if self.kinds[name] == "real":
                self.trained[name].update(*arguments)
                self.trained[name].update(arguments[0].square(), real=False)
            else:
                value = self.trained[name](*arguments)
                if isinstance(value, torch.Tensor) and value.numel() == 1:
                    self.log(name, value, batch_size=len(rows))
        return loss

    def validation_step(self, rows):
        for name, arguments in self.arguments(rows, rows.float().mean()):
            self.validated[name].update(*arguments)
            if self.kinds[name] == "real":
                self.validated[name].update(arguments[0].square(), real=False)

    def arguments(self, rows, loss):
        inputs = inputs_of(rows, loss)
        for name, kind in self.kinds.items():
            torch.default_generator.manual_seed(0)  # BootStrapper draws.
            yield name, inputs[kind]

    def on_train_epoch_start(self):
        self.trained["MetricTracker"].increment()
        self.validated["MetricTracker"].increment()

    def on_train_epoch_end(self):
        self.write("train", self.trained)

    def on_validation_epoch_end(self):
        self.write("val", self.validated)

    def write(self, phase, metrics):
        found = {}
        for name, metric in metrics.items():
            torch.default_generator.manual_seed(0)  # So does KID.
            found[name] = numbers_in(metric.compute())
            if name != "MetricTracker":
                metric.reset()
        found["MetricTracker"] = numbers_in(metrics["MetricTracker"].compute_all())
        if self.trainer.is_global_zero:
            torch.save(found, f"{self.values}-{phase}-{self.current_epoch}.pt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def in_a_run(values, is_large=False):
    """With `is_large`, calls are kept as they would be for large batches: as the states that they add, if they can."""
    from runner.engine.evaluation import metric_calls

    FOR_THE_PROCESS.enter_context(stand_ins())
    if is_large:
        metric_calls.size_of = lambda value: 2**30
    return EveryMetric(values)


def loaders():
    return {"train": DataLoader(range(21), 12), "val": DataLoader(range(30, 54), 7)}
