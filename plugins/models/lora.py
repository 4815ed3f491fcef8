"""Low-rank adapters (Hu et al. 2021) on a transformers model, through peft."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from runner.contracts import Config
from runner.errors import InputError, first_line, suggest

# peft trains and saves a classifier's parts of these names by itself.
HEADS = {"classifier", "pre_classifier", "score"}


def with_adapter(
    network: Any, lora: Config, new_weights: Collection[str], task: str, revision: str | None, whole: set[str]
) -> Any:
    """Only the adapter trains, with a classifier's head, the `whole` layers and those of `new_weights`."""
    import peft

    causal = task == "CAUSAL_LM"
    new_layers = whole | {name.rpartition(".")[0] for name in new_weights if causal or not HEADS & set(name.split("."))}
    config = peft.LoraConfig(
        task_type=task or None,
        r=lora["r"],
        lora_alpha=int(lora["alpha"]) if lora["alpha"] % 1 == 0 else lora["alpha"],  # peft declares it an int.
        lora_dropout=lora["dropout"],
        target_modules=_targets(network, lora["target_modules"]),
        modules_to_save=sorted(new_layers) or None,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects this setting for each layer.
            return peft.get_peft_model(network, config, revision=revision)
    except (ValueError, re.error) as error:
        raise InputError(
            f"model.lora cannot adapt this model: {first_line(error)}\n"
            f"Set model.lora.target_modules to all-linear, or to a list from: {', '.join(_adaptable(network))}."
        ) from error


def merged(adapted: Any) -> Any:
    """The transformers model with the adapter merged into its weights. `adapted` cannot be used afterwards."""
    from peft.tuners.lora import LoraLayer

    if adapted.dtype == torch.bfloat16:  # It would round most of the adapter away.
        adapted.float()
    uses = Counter(id(weight) for _, weight in adapted.named_parameters(remove_duplicate=False))
    layers: list[Any] = [part for part in adapted.modules() if isinstance(part, LoraLayer)]
    for layer in (part.get_base_layer() for part in layers):
        if uses[id(layer.weight)] > 1:  # Otherwise an adapter on the output layer would change the embedding too.
            layer.weight = nn.Parameter(layer.weight.detach().clone())
            adapted.config.tie_word_embeddings = False
    return adapted.merge_and_unload(safe_merge=True)


def _targets(network: nn.Module, targets: str | Sequence[str] | None) -> str | list[str] | None:
    """Validate the target names, since peft ignores a misspelt one as long as another matches."""
    if targets is None or (isinstance(targets, str) and not targets.isidentifier()):
        return targets
    names = [targets] if isinstance(targets, str) else list(targets)
    for name in names:
        if not any(f".{path}".endswith(f".{name}") for path, _ in network.named_modules()):
            remedy = suggest(name, _adaptable(network))
            raise InputError(f"model.lora.target_modules names {name}, which is not a part of the model. {remedy}")
    return names


def _adaptable(network: nn.Module) -> list[str]:
    """The last names of the layers that have a matrix."""
    matrices = (name.split(".") for name, weight in network.named_parameters() if weight.ndim > 1)
    return list(dict.fromkeys(path[-2] for path in matrices if path[-1] == "weight" and len(path) > 1))
