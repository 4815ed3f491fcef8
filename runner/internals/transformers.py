"""Our patch of transformers, and its compiler of chat templates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def compiled_chat_template(source: str) -> Any:
    """The cached Jinja template that `apply_chat_template` renders, after copying each message several times."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


@contextmanager
def masks_without_waits() -> Iterator[None]:
    """Stop transformers from reading the GPU to build masks, for rows that each hold one sequence.

    transformers reads a GPU to learn whether any token is padding, and whether several sequences share a row. During a
    capture it does not, and so takes other kernels. Within the block it never reads, and always takes the same ones.
    """
    from transformers import masking_utils

    originals = masking_utils.is_tracing, masking_utils.find_packed_sequence_indices
    vars(masking_utils).update(is_tracing=lambda *_: True, find_packed_sequence_indices=lambda *_: None)
    try:
        yield
    finally:
        masking_utils.is_tracing, masking_utils.find_packed_sequence_indices = originals
