import pytest
import torch

from runner.config.build import build
from runner.errors import InputError
from tests.support.user_code.plugin_parts import choices

# Two read text, and one stands for a script's own model.
MODELS = {name: node for name, node in choices("model").items() if name not in ("gpt", "huggingface", "script")}
every_model = pytest.mark.parametrize("name", MODELS)


def model(name, shape=(1, 8, 8), seed=0, **settings):
    torch.manual_seed(seed)
    return build("model", MODELS[name] | settings, input_shape=shape, num_outputs=7)


@every_model
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 13, 9), (28, 28)])
def test_gives_the_outputs_asked_for_and_trains_every_parameter(name, shape):
    built = model(name, shape)
    output = built(torch.randn(5, *shape))
    assert output.shape == (5, 7)
    output.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in built.parameters())


@every_model
def test_the_seed_decides_the_weights(name):
    first, again, other = (torch.nn.utils.parameters_to_vector(model(name, seed=s).parameters()) for s in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)


@every_model
def test_rows_are_evaluated_independently(name):
    built, rows = model(name).double().eval(), torch.randn(4, 1, 8, 8).double()
    torch.testing.assert_close(built(rows), torch.cat([built(row[None]) for row in rows]))


@every_model
def test_takes_integer_pixels(name):
    built, pixels = model(name).eval(), torch.randint(256, (2, 1, 8, 8), dtype=torch.uint8)
    assert built(pixels).equal(built(pixels.float()))


@every_model
def test_refuses_rows_that_are_no_tensor(name):
    with pytest.raises(InputError, match="model"):
        model(name, None)


def test_cnn_refuses_more_halvings_than_the_image_has():
    with pytest.raises(InputError, match=r"model\.channels"):
        model("cnn", channels=[4] * 4)


def test_linear_starts_from_constants():
    assert model("linear", (2,), weight=0.5, bias=-1.0)(torch.tensor([[2.0, 4.0]])).tolist() == [[2.0] * 7]
