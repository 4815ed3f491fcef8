"""A few samples of what a language model writes, for people to read."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.config.build import parameters
from runner.contracts import Config
from runner.engine.device.randomness import seed_all
from runner.engine.evaluation.evaluator import Evaluator
from runner.engine.state.snapshot import Snapshot
from runner.engine.step.dry_run import dry_run
from runner.engine.step.slice_runner import SliceRunner
from runner.errors import RunError

PHASE = "generating samples"


class Prompt(NamedTuple):
    """What a data set's `generation_prompts(count)` lists. The data set also has `decode(tokens)`."""

    tokens: list[int]
    expected: list[int]
    """What follows in the data."""
    stops: Collection[int] = ()
    """The tokens that end what the model writes."""
    temperature: float = 0.0
    """Unless the user has set one."""


class Generator:
    """Generates text by calling the whole model, since a strategy may gather weights only during that call."""

    def __init__(self, settings: Config, evaluator: Evaluator) -> None:
        self._settings, self._evaluator = settings, evaluator
        self._has_failed = False

    def serves(self, split: str) -> bool:
        """Whether to generate samples for this split. Never for a LightningModule, whose inputs are unknown."""
        learner, dataset = self._evaluator.learner, self._evaluator.data.splits[split].dataset
        is_wanted = split == "val" and self._settings["samples"] > 0
        return is_wanted and learner.model is not learner.module and hasattr(dataset, "generation_prompts")

    def log(self, split: str, slice_runner: SliceRunner, state: Snapshot) -> None:
        """Generate and log samples. Only one process does, so no state may change. A failure does not end the run."""
        if self._has_failed:
            return
        process = self._evaluator.process
        try:  # Eagerly, or each length would be compiled.
            with dry_run(slice_runner, state), slice_runner.alone(), torch.compiler.set_stance("force_eager"):
                seed_all(slice_runner.seed, slice_runner.precision.device)
                samples = self._samples(self._evaluator.data.splits[split].dataset)
        except (RunError, OSError):  # Such as a lost replica, which is no fault of the model's.
            raise
        except Exception as error:
            self._has_failed, cause = True, str(error).strip().partition("\n")[0]
            process.note(
                f"No samples are generated, since the model failed on a prompt: {type(error).__name__}: {cause}\n"
                "Let it take rows of any length up to data.context, or set trainer.generation.samples=0."
            )
        else:
            if samples:
                process.emit("samples", step=process.step, samples=samples)

    @torch.no_grad()
    def _samples(self, dataset: Any) -> list[dict[str, str]]:
        # The same draws at each validation, so that samples differ only by what was learnt.
        draws = torch.Generator().manual_seed(self._evaluator.seed)
        samples = []
        for _, alike in groupby(dataset.generation_prompts(self._settings["samples"]), lambda one: len(one.tokens)):
            prompts = list(alike)
            temperature = self._settings["temperature"]
            choose = partial(_choose, draws, prompts[0].temperature if temperature is None else temperature)
            for prompt, written in zip(prompts, self._continue(prompts, choose, dataset.num_classes), strict=True):
                expected = _until(prompt.stops, prompt.expected)
                texts = map(dataset.decode, (prompt.tokens, _until(prompt.stops, written), expected))
                samples.append(dict(zip(("prompt", "generated", "expected"), texts, strict=True)))
        return samples

    def _continue(self, prompts: Sequence[Prompt], choose: Callable[[Tensor], Tensor], width: int) -> list[list[int]]:
        """Extend prompts of equal length. Outputs beyond `width`, the vocabulary's size, are ignored."""
        evaluator, model = self._evaluator, self._evaluator.learner.model
        (context,), tokens = evaluator.data.input_shape or (), torch.tensor([prompt.tokens for prompt in prompts])
        # An object, since a strategy may hand the model a copy of a dict.
        cache = {"generation_cache": SimpleNamespace()} if "generation_cache" in parameters(model.forward) else {}
        start = tokens.shape[1]
        for _ in range(min(self._settings["tokens"], context + 1 - start)):
            evaluator.tick(PHASE)
            with evaluator.precision.computing():
                output = model(evaluator.precision.prepare(tokens), **cache)
            logits = getattr(output, "logits", output)[:, -1, :width]
            tokens = torch.cat([tokens, choose(logits.cpu().double())], dim=1)
            written = tokens[:, start:].tolist()
            if all(set(its) & set(prompt.stops) for prompt, its in zip(prompts, written, strict=True)):
                break
        return tokens[:, start:].tolist()


def _choose(draws: torch.Generator, temperature: float, logits: Tensor) -> Tensor:
    """Sample the next token by the Gumbel-max trick, or greedily at temperature 0."""
    if temperature:
        logits = logits - temperature * torch.empty_like(logits).exponential_(generator=draws).log()
    return logits.argmax(dim=1, keepdim=True)


def _until(stops: Collection[int], tokens: list[int]) -> list[int]:
    return tokens[: next((place for place, token in enumerate(tokens) if token in stops), None)]
