"""A pretrained model from the Hugging Face Hub or a folder, as a classifier or a causal language model."""

import json
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner import progress
from runner.contracts import Config, Export, Task
from runner.engine import digest, to_device
from runner.errors import InputError, suggest
from runner.internals.transformers import masks_without_waits
from runner.text import first_few

from ..data.embedding import check_embedded
from ..tasks.language_model import LanguageModel, RoutedLogits
from .export import add_stop_tokens, name_outputs, rescale_output
from .frozen_base import FrozenBase
from .images import ImageProcessor, adapted_layers, check_input, image_processor, whole_layers
from .inputs import Shape
from .loading import is_folder, load, source
from .lora import merged, with_adapter

UNLIMITED = 2**31
PADDED_TO = 16
NEEDS_TEXT = (
    "model=huggingface reads text, and the data's rows hold none.\n"
    "Set data=text or data=conversations with task=language_model, or data=table with a column of text. "
    "For images, choose a model such as microsoft/resnet-18."
)


class HuggingFace(nn.Module):
    """Returns logits, for rows of token numbers (a language model), or for strings or images (a classifier)."""

    loads_without_task = True

    def __init__(
        self,
        input_shape: Shape,
        num_outputs: int,
        configured_task: Task | None,
        name: str,
        max_tokens: int | None,
        freeze: Sequence[str],
        revision: str | None = None,
        lora: Config | None = None,
        balancing_loss: bool = False,
    ) -> None:
        super().__init__()
        node = {"name": name, "revision": revision}
        self.images = images = self.offer_image_processor(node)
        has_tokens = input_shape is not None and not images
        self.causal = has_tokens if configured_task is None or images else isinstance(configured_task, LanguageModel)
        if has_tokens != self.causal:
            raise InputError(NEEDS_TEXT)  # A language model reads token numbers, and a classifier strings.
        self.tokenizer: Any
        self.tokenizer = None if images else self.offer_tokenizer(node)
        kind = "AutoModelFor" + (
            "ImageClassification" if images else "CausalLM" if self.causal else "SequenceClassification"
        )
        head = {} if self.causal else {"num_labels": num_outputs, "ignore_mismatched_sizes": True}
        # Left alone, the weights would keep the type they were saved in, whatever trainer.precision says.
        self.network, loading = load(kind, name, revision, dtype=torch.float32, output_loading_info=True, **head)
        new_weights = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
        if images:
            check_input(self.network, name, input_shape)
            images.resize(input_shape and input_shape[1:])
        elif self.causal:
            _check_causal(self.network, name)
        else:
            if self.tokenizer.pad_token is None:
                self.tokenizer.pad_token = self.tokenizer.eos_token
            self.network.config.pad_token_id = self.tokenizer.pad_token_id

        self._returns_routing = False
        asks_for_balance = getattr(self.network.config.get_text_config(), "output_router_logits", False)
        if balancing_loss and asks_for_balance and isinstance(configured_task, LanguageModel):
            configured_task.add_balancing_loss(_balancing_loss(self.network, name))
            self._returns_routing = True

        self.max_tokens = 0 if images else self._tokens_to_read(name, input_shape, max_tokens)
        self.adapted = bool(lora and lora["r"])
        self._base = self._described(name, revision, new_weights)
        if lora and self.adapted:
            task, whole = "CAUSAL_LM" if self.causal else "SEQ_CLS", set[str]()
            if images:
                lora = lora | {"target_modules": lora["target_modules"] or adapted_layers(self.network)}
                task, whole = "", whole_layers(self.network)
            self.network = with_adapter(self.network, lora, new_weights, task, self._base["revision"], whole)
        elif lora and lora["target_modules"]:
            progress.warn("model.lora.target_modules has no effect while model.lora.r=0: all weights train.")
        # Before model.freeze, since a frozen new head is no part of the base, and must be stored.
        self._frozen_base = FrozenBase(self, self._base) if self.adapted else None
        self._freeze(freeze)
        self.train()  # from_pretrained leaves dropout off.

    def _tokens_to_read(self, name: str, input_shape: Shape, max_tokens: int | None) -> int:
        limit = min(UNLIMITED, self.tokenizer.model_max_length)
        key, asked = ("data.context", input_shape[0]) if input_shape else ("model.max_tokens", max_tokens or limit)
        if asked > limit:
            raise InputError(f"{key}={asked} is more than model.name={name} can read. Set {key}={limit} or less.")
        return asked

    @classmethod
    def offer_image_processor(cls, node: Config) -> ImageProcessor | None:
        """The model's image processor, if it has one. The data then gets it in place of a tokenizer."""
        return image_processor(node["name"], node.get("revision"))

    @classmethod
    def offer_tokenizer(cls, node: Config) -> Any:
        """The model's tokenizer. The engine passes it to the data, which is built before the model."""
        tokenizer = load("AutoTokenizer", node["name"], node.get("revision"))
        # For a folder without the tokenizer's files, transformers makes one that knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(f"model.name={node['name']} has no tokenizer. Save it there with save_pretrained.")
        # Many tokenizers lack their model's maximum length, to which the data truncates its rows.
        config = load("AutoConfig", node["name"], node.get("revision")).get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or math.inf
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        tokenizer.embedding_rows = getattr(config, "vocab_size", None)
        return tokenizer

    @property
    def omits_base(self) -> bool:
        """Whether the state_dict leaves out frozen weights."""
        return self.adapted

    def describe_base(self) -> Config:
        """The base model's identity. The run records it, and resumes only with a base of the same hash."""
        return self._base

    def save_for_export(self, export: Export) -> str:
        if export.merge and not self.adapted:
            raise InputError("The run has model.lora.r=0, so there is no adapter to merge. Leave out --merge.")
        config = self.network.config
        if template := export.encoding.get("chat_template"):
            self.tokenizer.chat_template = template
        stops = export.encoding.get("stop_tokens", ())
        has_new_stops = self.causal and add_stop_tokens(self.network.generation_config, self.tokenizer, stops)
        if not self.causal:
            name_outputs(config, export.class_names, export.task == "regression")
        if not self.causal and not self.images:
            self.tokenizer.model_max_length = self.max_tokens
            units = export.units
            if units and rescale_output(self.network, partial(self, ["a"]), units["mean"], units["scale"]):
                units.clear()
        (self.images or self.tokenizer).save_pretrained(export.folder)
        if not self._frozen_base or export.merge:
            (merged(self.network) if self.adapted else self.network).save_pretrained(export.folder)
            return "a transformers model"
        if changed := self._frozen_base.changed(self):
            raise InputError(f"The run changed {first_few(changed)}, which an adapter cannot hold. Add --merge.")
        self.network.save_pretrained(str(export.folder), save_embedding_layers=False)
        if self.causal:
            self.network.generation_config.save_pretrained(export.folder)
        else:  # Beside the adapter, transformers would take it for that of a whole model.
            config.save_pretrained(export.folder / "base_config")
        written = f"a peft adapter of {self._base['name']}"
        if has_new_stops:  # peft takes the generation config from the base.
            written += (
                f". That base does not stop at the end of a turn, so pass eos_token_id="
                f"{self.network.generation_config.eos_token_id} to generate, or export with --merge"
            )
        return written

    def forward(self, inputs: Tensor | Sequence[str] | Mapping[str, Tensor], generation_cache: Any = None) -> Any:
        if self.images:
            return self.network(pixel_values=inputs).logits
        if generation_cache is not None:
            return self._last_logits(inputs, generation_cache)
        if self.causal:
            tokens: Mapping[str, Any] = {"input_ids": inputs}
        elif isinstance(inputs, Mapping):
            tokens = inputs
        else:
            tokens = {name: to_device(part, self.network.device) for name, part in self._tokenize(inputs).items()}
        no_cache = {"use_cache": False} if self.causal or getattr(self.network.config, "use_cache", False) else {}
        is_eager_on_gpu = self.network.device.type == "cuda" and not torch.compiler.is_compiling()
        with masks_without_waits() if is_eager_on_gpu else nullcontext():
            output = self.network(**tokens, **no_cache)
        if not self._returns_routing:
            return output.logits
        routing = [layer.view(*output.logits.shape[:2], -1) for layer in output.router_logits]
        return RoutedLogits(output.logits, torch.stack(routing, dim=2))

    def _last_logits(self, tokens: Any, cache: Any) -> Tensor:
        """The next token's logits. `cache` holds the keys and values of earlier tokens from call to call."""
        from transformers import Cache

        kept = vars(cache)  # Under the name that the output gave it, which differs between models and releases.
        output = self.network(input_ids=tokens[:, -1:] if kept else tokens, use_cache=True, **kept)
        kept |= {name: value for name, value in output.items() if isinstance(value, Cache)}
        return output.logits[:, -1:]

    def input_encoder(self) -> Callable[[Any], dict[str, Tensor]] | None:
        """The tokenizer that the engine applies as it fetches a slice on a GPU, so that the model can be captured."""
        if self.images:
            return None
        # Padding on the left would move the tokens to other positions.
        may_pad = self.max_tokens % PADDED_TO == 0 and self.tokenizer.padding_side == "right"
        return None if self.causal else partial(self._tokenize, multiple=PADDED_TO if may_pad else None)

    def _tokenize(self, texts: Any, multiple: int | None = None) -> dict[str, Tensor]:
        if isinstance(texts, Tensor) or not all(isinstance(row, str) for row in texts):
            raise InputError(NEEDS_TEXT)
        # Padded within the slice, so that a slice's result does not depend on the rows around it.
        settings = {"padding": True, "pad_to_multiple_of": multiple, "truncation": True, "max_length": self.max_tokens}
        tokens = self.tokenizer(list(texts), return_tensors="pt", **settings)
        check_embedded(self.tokenizer, tokens["input_ids"].numpy())
        if any(row.overflowing for row in tokens.encodings or ()):
            progress.warn(f"Some texts are cut to their first {self.max_tokens} tokens (model.max_tokens).")
        return dict(tokens)

    def _described(self, name: str, revision: str | None, new_weights: Collection[str]) -> Config:
        """The base model's identity. The hash covers its weights, config, and vocabulary or preprocessing."""
        from transformers.utils import CONFIG_NAME, cached_file

        file = Path(str(cached_file(source(name), CONFIG_NAME, revision=revision)))
        config = {**json.loads(file.read_bytes()), "transformers_version": None}
        weights = {key: weight for key, weight in self.network.named_parameters() if key not in new_weights}
        reading = self.images.settings if self.images else self.tokenizer.get_vocab()
        parts = [sorted(weights.items()), json.dumps([config, reading], sort_keys=True)]
        # Hugging Face's cache names a model's folder by its commit.
        return {"name": name, "revision": None if is_folder(name) else file.parent.name, "hash": digest(parts)}

    def _freeze(self, names: Sequence[str]) -> None:
        parts = dict((self.network.get_base_model() if self.adapted else self.network).named_modules())
        for name in names:
            if name not in parts:
                outer = [part for part in parts if part and part.count(".") <= max(1, name.count("."))]
                raise InputError(f"model.freeze names {name}, which is not a part of the model. {suggest(name, outer)}")
            parts[name].requires_grad_(False)
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError(f"model.freeze=[{','.join(names)}] leaves nothing to train. Freeze fewer parts.")


def _balancing_loss(network: Any, name: str) -> Callable[[Sequence[Tensor], Tensor], Tensor]:
    """The model's own load-balancing loss, as a function of each layer's router logits and a mask."""
    try:
        function = sys.modules[type(network).__module__].load_balancing_loss_func
        weight, experts, chosen = network.router_aux_loss_coef, network.num_experts, network.num_experts_per_tok
    except AttributeError as error:
        raise InputError(
            f"The config of model.name={name} asks for a balancing loss, which cannot be found: {error}.\n"
            "To train without it, set model.balancing_loss=false."
        ) from error
    return lambda layers, mask: weight * function(layers, experts, chosen, mask)


@torch.no_grad()
def _check_causal(network: nn.Module, name: str) -> None:
    """Refuse a model that sees later tokens. BERT loads as a language model, and would learn to copy its target."""
    first, second = (network(input_ids=torch.tensor([[5, last]]), use_cache=False).logits[0, 0] for last in (6, 7))
    if not torch.allclose(first, second, rtol=1e-4, atol=1e-4):
        raise InputError(
            f"model.name={name} sees later tokens, so it cannot learn to predict them.\n"
            "Choose a causal language model, such as distilbert/distilgpt2."
        )
