"""A tiny tokenizer and model for conversations, and files of them."""

import json

import torch

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|end|>"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
PAIRS = [
    {"prompt": f"Question: what is {a} plus {b}?{' Think well.' * 2 * b} Answer:", "completion": f" yes {a + b}" * a}
    for a in range(1, 4)
    for b in range(4)
]


def tokenizer(template=CHATML, adds=("<s> $A",)):
    """Like Llama's, it puts <s> before a text, joins a space to the next word, and has no token for padding."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([row["prompt"] + row["completion"] for row in PAIRS], trainer)
    for form in adds:
        inner.post_processor = processors.TemplateProcessing(form, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template)


def chat_model(folder, dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    words, rates = tokenizer(), dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 80, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **sizes, **rates)
    GPT2LMHeadModel(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def turns(*contents, system=None):
    """The user's and the assistant's, in turn."""
    messages = [{"role": ("user", "assistant")[number % 2], "content": one} for number, one in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path
