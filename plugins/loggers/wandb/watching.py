"""`wandb.watch`. wandb's own hooks would see each slice's gradient, so this looks after the optimizer's step."""

from collections.abc import Callable, Sequence
from typing import Any

from runner.contracts import LoggerLink
from runner.progress import warn

KINDS = {"gradients": ["gradients"], "parameters": ["parameters"], "all": ["gradients", "parameters"], None: []}


class Watcher:
    def __init__(self, link: LoggerLink, log: Callable[[dict[str, Any]], None]) -> None:
        self._link, self._log = link, log
        self._hooks: dict[int, Any] = {}

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        if log not in KINDS or log_freq < 1:
            raise ValueError(f"log={log} must be gradients, parameters, all or None, and log_freq={log_freq} positive")
        for model in _listed(models):
            self.unwatch(model)
            prefix = f"graph_{len(self._hooks)}" if self._hooks else ""

            def look(optimizer: Any, *_: Any, model: Any = model, prefix: str = prefix) -> None:
                if self._link.step % log_freq == 0:
                    self._look(optimizer, model, prefix, KINDS[log])

            self._hooks[id(model)] = register_optimizer_step_post_hook(look)

    def unwatch(self, models: Any = None) -> None:
        for key in list(self._hooks) if models is None else map(id, _listed(models)):
            if hook := self._hooks.pop(key, None):
                hook.remove()

    def _look(self, optimizer: Any, model: Any, prefix: str, kinds: Sequence[str]) -> None:
        """Log histograms of the parameters that this step updated. Those of another server are out of date here."""
        try:
            updated = {id(one) for group in optimizer.param_groups for one in group["params"] if one.grad is not None}
            row = {
                f"{kind}/{prefix}{name}": _histogram(weight.grad if kind == "gradients" else weight)
                for name, weight in model.named_parameters()
                for kind in kinds
                if id(weight) in updated
            }
            if row:
                self._log(row)
        except Exception as error:
            warn(f"wandb.watch has left out a step: {type(error).__name__}: {error}")


def _histogram(tensor: Any) -> Any:
    import wandb

    from runner.internals.torch import own_part

    numbers: Any = own_part(tensor).detach().to_dense().cpu().double().reshape(-1)
    return wandb.Histogram(numbers[numbers.isfinite()].numpy())


def _listed(models: Any) -> Sequence[Any]:
    return models if isinstance(models, list | tuple) else [models]
