import pytest
from torch import nn

from runner.engine import repeated_blocks
from runner.errors import InputError
from runner.plugins.models.gpt import GPT
from runner.plugins.models.resnet import ResNet


class Attention(nn.Linear):
    pass


def test_the_blocks_of_built_in_models():
    gpt, resnet = GPT((8,), 5, layers=3, heads=1, width=4, dropout=0), ResNet((1, 8, 8), 5, [2, 4], blocks=2)

    assert repeated_blocks(gpt) == list(gpt.blocks)
    assert repeated_blocks(resnet) == list(resnet.body[2:])


def test_blocks_are_the_outermost_that_repeat_and_have_parameters():
    stages = [nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(2)]
    encoder = nn.ModuleDict({"norm": nn.LayerNorm(1), "other_norm": nn.LayerNorm(1), "stages": nn.ModuleList(stages)})

    assert repeated_blocks(nn.Sequential(nn.ReLU(), encoder, nn.ReLU())) == stages
    assert repeated_blocks(nn.Sequential(nn.Linear(1, 1), nn.LayerNorm(1))) == []


def test_a_list_that_is_never_called_is_no_block_and_a_shared_block_comes_once():
    pairs = [[Attention(1, 1), nn.Linear(1, 1)] for _ in range(2)]
    shared = nn.Linear(1, 1)

    assert repeated_blocks(nn.ModuleList(map(nn.ModuleList, pairs))) == [*pairs[0], *pairs[1]]
    assert repeated_blocks(nn.ModuleList([shared] * 3)) == [shared]


def test_blocks_by_the_name_of_their_class_or_its_base():
    model = nn.Sequential(Attention(1, 1), nn.LayerNorm(1), nn.Linear(1, 1))

    assert repeated_blocks(model, ["Attention", "LayerNorm"]) == [model[0], model[1]]
    assert repeated_blocks(model, ["Linear"]) == [model[0], model[2]]
    with pytest.raises(InputError, match=r"strategy\.units names Atention, .* Did you mean Attention\?"):
        repeated_blocks(model, ["Linear", "Atention"], "strategy.units")
