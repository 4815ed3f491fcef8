"""What a callback may change in a model outside its state_dict: frozen layers, modes, a dropout rate."""

from typing import Any

from torch import nn


class LayerSettings:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._first = self._attributes()
        self._touched: set[tuple[str, str]] = set()

    def capture(self) -> dict[str, Any]:
        now = self._attributes()
        self._touched |= {place for place, _ in now.items() - self._first.items()}
        return {
            "frozen": [name for name, weight in self._module.named_parameters() if not weight.requires_grad],
            "attributes": [[*place, now[place]] for place in sorted(self._touched) if place in now],
        }

    def apply(self, captured: dict[str, Any]) -> None:
        frozen = set(captured["frozen"])
        for name, weight in self._module.named_parameters():
            weight.requires_grad_(name not in frozen)
        for owner, name, value in captured["attributes"]:
            vars(self._module.get_submodule(owner))[name] = value

    def _attributes(self) -> dict[tuple[str, str], Any]:
        """The public attributes of every layer that are numbers, flags or text."""
        return {
            (owner, name): value
            for owner, layer in self._module.named_modules()
            for name, value in vars(layer).items()
            if not name.startswith("_") and (value is None or type(value) in (bool, int, float, str))
        }
