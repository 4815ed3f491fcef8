"""A tokenizer may have tokens that its model has no embedding for. Most data holds none of them."""

from typing import Any

import numpy as np

from runner.errors import InputError


def check_embedded(tokenizer: Any, tokens: np.ndarray) -> None:
    """Refuse tokens that have no embedding. The model sets `embedding_rows` on the tokenizer that it offers."""
    if (rows := getattr(tokenizer, "embedding_rows", None)) and (token := int(tokens.max(initial=0))) >= rows:
        raise InputError(
            f"The data has the token {tokenizer.decode([token])!r}, number {token}, and the embedding of "
            f"model.name={tokenizer.name_or_path} has only {rows} rows.\n"
            "Call the model's resize_token_embeddings(len(tokenizer)), and save it again with its tokenizer."
        )
