"""A LoRA step and the preparation of chats, against the usual code: python -m benchmarks.fine_tuning"""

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
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import records, runs, show_heading, show_row, verdict
from benchmarks.whole_step import step_seconds
from runner.plugins.data.conversations.dataset import conversations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the of and to in is that for it as with was on be by at this have from or one had not but what all"
RANK, BATCH, STEPS = 8, 8, 7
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


def plain_step_seconds(path: Path) -> float:
    """The whole batch in one pass, padded to its longest row."""
    tokenizer, times = AutoTokenizer.from_pretrained(MODEL), []
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=RANK)).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-4)
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    for start in range(0, len(chats), BATCH):
        batch = tokenizer.apply_chat_template(chats[start : start + BATCH], padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(**batch, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return step_seconds(times)


def lora(folder: Path, rounds: int) -> bool:
    path = write_chats(folder / "few.jsonl", BATCH * STEPS, (1,), (10, 40))
    settings = ["model=huggingface", f"model.name={MODEL}", f"model.lora.r={RANK}", "data=conversations"]
    settings += [f"data.path={path}", "data.val_size=0", "data.test_size=0", f"batch.size={BATCH}"]
    settings += ["batch.shuffle=false", "trainer.max_epochs=1", "trainer.log_every_n_steps=1"]
    show_heading("Slices", "transformers and peft (s)", "Ours (s)", "Ratio")
    with runs() as train:

        def our_seconds(slices: int) -> float:
            return step_seconds([one["seconds"] for one in records(train(*settings, f"batch.slices={slices}"))])

        times = [(plain_step_seconds(path), our_seconds(1), our_seconds(BATCH)) for _ in range(rounds)]
    plain, *ours = map(median, zip(*times, strict=True))
    for slices, seconds in zip((1, BATCH), ours, strict=True):
        show_row([slices, f"{plain:.2f}", f"{seconds:.2f}", f"{seconds / plain:.2f}"])
    return max(ours) <= MAX_STEP_RATIO * plain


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
    parser.add_argument("--chats", type=int, default=100_000, help="0 leaves the preparation out")
    options, is_met = parser.parse_args(), True
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="lockstep-benchmark-") as folder:
        if options.rounds:
            is_met &= lora(Path(folder), options.rounds)
            print()
        if options.chats:
            is_met &= preparation(Path(folder), options.chats)
    return verdict(is_met, f"a step within {MAX_STEP_RATIO} of the plain loop's, and no slower than datasets.map")


if __name__ == "__main__":
    sys.exit(main())
