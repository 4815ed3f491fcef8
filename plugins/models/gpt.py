"""A small decoder in the manner of GPT-2 (Radford et al. 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.errors import InputError

from .inputs import Shape

NEEDS_TOKENS = "model=gpt reads rows of token numbers, and the data has none. Set data=text, or choose model=mlp."


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.feed_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)

    def forward(self, states: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(states))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + F.dropout(self.mix(attended.transpose(1, 2).flatten(2)), self.dropout, self.training)
        fed = self.contract(F.gelu(self.expand(self.feed_norm(states))))
        return states + F.dropout(fed, self.dropout, self.training)


class GPT(nn.Module):
    """From tokens of (rows, positions) to the next token's logits, of (rows, positions, vocabulary)."""

    def __init__(
        self, input_shape: Shape, num_outputs: int, layers: int, heads: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        if input_shape is None or len(input_shape) != 1:
            raise InputError(NEEDS_TOKENS)
        self.tokens = nn.Embedding(num_outputs, width)
        self.positions = nn.Parameter(torch.empty(input_shape[0], width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        # GPT-2's 0.02 suits Adam. LayerNorm magnifies the gradient of so small a vector, which unsettles plain SGD.
        nn.init.normal_(self.tokens.weight, std=width**-0.5)
        nn.init.normal_(self.positions, std=width**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.is_floating_point():
            raise InputError(NEEDS_TOKENS)
        states = self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]])
        return F.linear(self.norm(states), self.tokens.weight)
