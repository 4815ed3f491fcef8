"""A LoRA step and the preparation of chats, against the usual code: python -m benchmarks.training.fine_tuning"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import pytorch_lightning as pl
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.common import runs, show_heading, show_row, verdict
from benchmarks.training.whole_step import step_seconds
from runner.plugins.data.conversations.dataset import conversations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the of and to in is that for it as with was on be by at this have from or one had not but what all"
RANK, BATCH, SLICES, STEPS = 8, 64, 8, 6
MAX_STEP_RATIO = 1.15


def write_chats(path: Path, count: int, exchanges: tuple[int, ...], words: tuple[int, int]) -> Path:
    """Of random words. `words` are the fewest and the most in a message."""
    draw, known = random.Random(0), WORDS.split()
    with path.open("w") as file:
        for _ in range(count):
            roles = ("user", "assistant") * draw.choice(exchanges)
            texts = (" ".join(draw.choices(known, k=draw.randint(*words))) for _ in roles)
            messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
            print(json.dumps({"messages": messages}), file=file)
    return path


def small_llama(folder: Path) -> str:
    """With SmolLM2's template, and a vocabulary that is as small a share of it as in a large model."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer = tokenizer.train_new_from_iterator([f" {WORDS} system user assistant"], 512, show_progress=False)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    return str(folder)


def plain_step_seconds(name: str, path: Path, rows: int) -> float:
    """Each pass takes that many rows, padded to their longest."""
    tokenizer, times = AutoTokenizer.from_pretrained(name), []
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=RANK)).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-4)
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    for start in range(0, len(chats), rows):
        batch = tokenizer.apply_chat_template(chats[start : start + rows], padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        (model(**batch, labels=labels, use_cache=False).loss * rows / BATCH).backward()
        if (start + rows) % BATCH == 0:
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.process_time())
    return step_seconds(times)


class CpuClock(pl.Callback):
    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def on_train_batch_end(self, *_: Any) -> None:
        with self.path.open("a") as file:
            print(time.process_time(), file=file)


def lora(folder: Path, name: str | None, rounds: int) -> bool:
    name, clock = name or small_llama(folder / "model"), folder / "clock.txt"
    path = write_chats(folder / "few.jsonl", BATCH * STEPS, (1,), (10, 80))
    settings = ["model=huggingface", f"model.name={name}", f"model.lora.r={RANK}", "data=conversations"]
    settings += [f"data.path={path}", "data.val_size=0", "data.test_size=0", f"batch.size={BATCH}"]
    settings += [f"batch.slices={SLICES}", "batch.shuffle=false", "trainer.max_epochs=1"]
    settings += [f"+callbacks.clock={{_target_:benchmarks.training.fine_tuning.CpuClock,path:'{clock}'}}"]
    passes = BATCH, BATCH // SLICES
    with runs() as train:

        def our_seconds() -> float:
            train(*settings)
            return step_seconds(list(map(float, clock.read_text().split()))[-STEPS:])

        times = [(our_seconds(), *(plain_step_seconds(name, path, rows) for rows in passes)) for _ in range(rounds)]
    ours, *plain = map(median, zip(*times, strict=True))
    show_heading("Rows in a pass of the plain loop", "Its step (CPU s)", "Ours (CPU s)", "Ratio")
    for rows, seconds in zip(passes, plain, strict=True):
        show_row([rows, f"{seconds:.2f}", f"{ours:.2f}", f"{ours / seconds:.2f}"])
    return ours <= MAX_STEP_RATIO * min(plain)


def cpu_seconds(work: Callable[[], Any]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def preparation(folder: Path, count: int) -> bool:
    path, tokenizer = (
        write_chats(folder / "many.jsonl", count, (1, 2, 3), (10, 80)),
        AutoTokenizer.from_pretrained(MODEL),
    )
    os.environ["LOCKSTEP_CACHE"] = str(folder)
    datasets.disable_progress_bars()

    def mapped() -> None:
        rows = datasets.Dataset.from_json(str(path), cache_dir=str(folder))
        rows.map(lambda row: tokenizer.apply_chat_template(row["messages"]), remove_columns="messages")

    def prepared() -> None:
        conversations(str(path), None, None, 0.05, 0.05, 0, None, None, tokenizer)

    theirs, first, again = map(cpu_seconds, (mapped, prepared, prepared))
    show_heading("Chats", "datasets.map (CPU s)", "Ours (CPU s)", "Ratio", "A further replica or run (CPU s)")
    show_row([f"{count:,}", f"{theirs:.1f}", f"{first:.1f}", f"{first / theirs:.2f}", f"{again:.1f}"])
    return first <= theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of the LoRA step; 0 leaves it out")
    parser.add_argument("--model", help="for the LoRA step; by default, a Llama of 4 layers and width 256")
    parser.add_argument("--chats", type=int, default=100_000, help="0 leaves the preparation out")
    options, is_met = parser.parse_args(), True
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="lockstep-benchmark-") as folder:
        if options.rounds:
            is_met &= lora(Path(folder), options.model, options.rounds)
            print()
        if options.chats:
            is_met &= preparation(Path(folder), options.chats)
    return verdict(is_met, f"a step within {MAX_STEP_RATIO} of the plain loop's, and no slower than datasets.map")


if __name__ == "__main__":
    sys.exit(main())
