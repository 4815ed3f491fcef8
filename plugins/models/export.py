"""Making an exported transformers model stop and predict as its run did."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def add_stop_tokens(generation: Any, tokenizer: Any, stops: Sequence[int]) -> bool:
    """Add the tokens with which the template ends a turn to the stop tokens. Returns whether any is new."""
    known = generation.eos_token_id
    known = known if isinstance(known, list) else [] if known is None else [known]
    if new := [token for token in stops if token not in known]:
        generation.eos_token_id = [*new, *known]
        # A template that writes eos_token must keep it, or it would render different text than in the run.
        if "eos_token" not in str(tokenizer.chat_template):
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(new[0])
    return bool(new)


def name_outputs(config: Any, class_names: Sequence[str] | None, is_regression: bool) -> None:
    """Replace a pretrained head's label names with the run's. A single logit belongs to the second class."""
    names = (class_names or range(config.num_labels))[-config.num_labels :]
    config.id2label = dict(enumerate(map(str, names)))
    config.label2id = {label: number for number, label in config.id2label.items()}
    of_classes = "single_label_classification" if config.num_labels > 1 else "multi_label_classification"
    config.problem_type = "regression" if is_regression else of_classes


@torch.no_grad()
def rescale_output(network: nn.Module, predict: Callable[[], Tensor], mean: float, scale: float) -> bool:
    """Fold `mean` and `scale` into the output layer. Returns False if that is not a linear layer with a bias."""
    outputs: dict[Any, Tensor] = {}
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear) and layer.bias is not None]
    hooks = [layer.register_forward_hook(lambda layer, _, output: outputs.update({layer: output})) for layer in layers]
    predicted = predict()
    for hook in hooks:
        hook.remove()
    for layer, output in outputs.items():
        if torch.equal(output, predicted):
            if layer.weight.dtype == torch.bfloat16:  # It has three digits for the mean.
                network.float()
            layer.weight.mul_(scale)
            layer.bias.mul_(scale).add_(mean)
            return True
    return False
