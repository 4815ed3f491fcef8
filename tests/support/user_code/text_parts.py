"""Users' language models."""

import torch
from torch import nn


class Restless(nn.Module):
    """A row of another length than its windows' changes an attribute and a buffer, on which training depends."""

    def __init__(self, input_shape, num_outputs, fails):
        super().__init__()
        self.table, self.context, self.fails = nn.Embedding(num_outputs, num_outputs), input_shape[0], fails
        self.scale = 1.0
        self.register_buffer("short_rows", torch.zeros(()))

    def forward(self, tokens):
        if tokens.shape[1] != self.context:
            self.scale /= 2
            self.short_rows += 1 + torch.rand(())
            assert not self.fails
        return self.table(tokens) * self.scale / (1 + self.short_rows)
