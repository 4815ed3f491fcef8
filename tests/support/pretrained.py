"""Tiny transformers models in folders, with rows for them."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import TensorDataset

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "my", "card", "is", "lost", "late"]


def fetched(name, weights=True):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", *["model.safetensors"] * weights])
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    return name


def save_tokenizer(folder):
    from transformers import BertTokenizer

    BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(folder)


def tiny_gpt2(folder, seed=0, dropout=0.0, layers=2):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": layers, "n_head": 2, "n_positions": 16, "initializer_range": 0.2}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    torch.manual_seed(seed)
    config = GPT2Config(vocab_size=len(WORDS), bos_token_id=2, eos_token_id=3, **sizes, **rates)
    GPT2LMHeadModel(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def tiny(folder, kind):
    """Any model type of transformers, without dropout. A sliding window is shorter than a row."""
    from transformers import AutoConfig, AutoModelForCausalLM

    if kind in ("gpt2", "bert"):
        return tiny_gpt2(folder) if kind == "gpt2" else tiny_bert(folder, dropout=0.0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4, "max_position_embeddings": 16}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=len(WORDS), bos_token_id=2, eos_token_id=3, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def tiny_bert(folder, dropout=0.1):
    """Saved without a pooler, so that a classifier draws that anew as well as its head."""
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    config = BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, initializer_range=0.5, **sizes, **rates)
    BertForMaskedLM(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def windows(rows=8):
    """Token numbers, for training and for validation."""
    tokens = torch.randint(5, len(WORDS), (rows, 9), generator=torch.Generator().manual_seed(0))
    return dict.fromkeys(("train", "val"), TensorDataset(tokens[:, :-1], tokens[:, 1:]))


class Thaw(pl.Callback):
    """Trains the last norm of an adapted GPT-2 for one step, and freezes it again."""

    def on_train_batch_start(self, trainer, module, *_):
        module.model.network.transformer.ln_f.requires_grad_(trainer.global_step == 0)
