"""Leaving a frozen, pretrained base model out of a `state_dict`, which holds the base's hash instead."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.contracts import Config
from runner.engine import checksum, to_host
from runner.errors import InputError

HASH = "base_model_hash"


class FrozenBase:
    """Omits the parameters that `model` has frozen. `described` has the base model's name, revision and hash.

    One that a callback unfreezes or writes to is stored like any other.
    """

    def __init__(self, model: nn.Module, described: Config) -> None:
        self.described = described
        # trainer.precision may yet convert the model.
        self._checksums = {
            name: (checksum(weight).item(), checksum(weight.bfloat16()).item())
            for name, weight in model.named_parameters(remove_duplicate=False)
            if not weight.requires_grad
        }
        # torch marks the hook with an attribute, which a method cannot take.
        model.register_state_dict_post_hook(partial(self._leave_out))
        model.register_load_state_dict_pre_hook(self._fill_in)

    def changed(self, model: nn.Module) -> list[str]:
        return sorted(self._checksums.keys() - self._unchanged(model).keys())

    def _leave_out(self, model: nn.Module, state: dict[str, Any], prefix: str, metadata: Config) -> None:
        for name, weight in self._unchanged(model).items():
            if not weight.requires_grad:
                del state[prefix + name]
        state[prefix + HASH] = torch.tensor(list(bytes.fromhex(self.described["hash"])), dtype=torch.uint8)
        # The name and the revision stay out of the fingerprint, since a copy of the base gives the same weights.
        metadata["base_model"] = dict(self.described)

    def _fill_in(self, model: nn.Module, state: dict[str, Any], prefix: str, metadata: Config, *_: Any) -> None:
        if (stored := state.pop(prefix + HASH, None)) is None:
            return
        if (theirs := bytes(stored.tolist()).hex()) != self.described["hash"]:
            revision = metadata.get("base_model", {}).get("revision")
            raise InputError(
                f"The base model has changed: this adapter was trained on one with hash {theirs}, and "
                f"model.name={self.described['name']} has {self.described['hash']}.\nRestore the old one"
                + (f", or set model.revision={revision}." if revision else ".")
            )
        for name, weight in self._unchanged(model).items():
            state.setdefault(prefix + name, weight)

    def _unchanged(self, model: nn.Module) -> dict[str, Tensor]:
        named = model.named_parameters(remove_duplicate=False)
        weights = {name: weight for name, weight in named if name in self._checksums}
        found = to_host({name: _checksum(weight) for name, weight in weights.items()})
        return {name: weight for name, weight in weights.items() if found[name].item() in self._checksums[name]}


def _checksum(weight: Tensor) -> Tensor:
    if hasattr(weight, "full_tensor"):  # A shard. Every replica takes its state_dict at the same time.
        weight = weight.full_tensor()
    return checksum(weight if weight.dtype == torch.bfloat16 else weight.float())
