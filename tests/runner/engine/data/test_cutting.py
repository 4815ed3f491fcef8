"""A collated batch is cut along its rows, wherever they are."""

from collections import UserDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from runner.engine.data.cutting import NotRows, find_cut
from runner.engine.data.splits import Split

Pair = namedtuple("Pair", "tokens names")


def split(collate):
    rows = type("Rows", (list,), {"collate_fn": staticmethod(collate)})
    return Split("train", rows(torch.arange(length) + 1 for length in (3, 1, 4, 2)))


@pytest.mark.parametrize("holder", [Pair, SimpleNamespace, lambda **parts: UserDict(parts)])
def test_rows_are_found_where_padding_is_as_long_as_the_batch(holder):
    data = split(lambda rows: (holder(tokens=pad_sequence(rows), names=[str(len(row)) for row in rows]), torch.ones(4)))
    part, constant = find_cut(data)(data.fetch(np.arange(4), 0), range(1, 3), 4)

    tokens, names = part.values() if isinstance(part, UserDict) else (part.tokens, part.names)
    assert tokens.T.tolist() == [[1, 0, 0, 0], [1, 2, 3, 4]] and names == ["1", "4"] and len(constant) == 4


@pytest.mark.parametrize("collate", [torch.cat, len, lambda rows: torch.eye(len(rows))])
def test_what_grows_otherwise_is_not_cut(collate):
    with pytest.raises(NotRows):
        find_cut(split(collate))
