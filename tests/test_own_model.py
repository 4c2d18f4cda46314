import copy
import re

import pytest
import torch
from torch import nn

import onecard
from examples import own_model
from tests.helpers import assert_same_tensors


@pytest.mark.full
def test_the_example_is_exact_and_its_trick_is_not(capsys):
    own_model.main()
    errors = dict(re.findall(r"(\w+): gradient error (\S+)", printed := capsys.readouterr().out))
    assert "scheduled in chunks of 2" in printed
    assert float(errors["onecard"]) < 1e-9 < float(errors["saved_in_bf16"])


def set_up(settings, loss=own_model.loss):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).double()
    batch = torch.randn(6, 5, dtype=torch.float64), torch.randint(3, (6,))
    optimizer = torch.optim.AdamW(model.parameters())
    return model, batch, optimizer, onecard.Backward(model, loss, batch, optimizer, settings)


@pytest.mark.parametrize("settings", [[], ["memory.chunk=4"]])
def test_a_training_loop_ends_where_the_plain_one_does(settings):
    model, batch, optimizer, backward = set_up(settings)
    plain = copy.deepcopy(model)
    plain_optimizer = torch.optim.AdamW(plain.parameters())
    for samples in (6, 6, 5):
        inputs = [each[:samples] for each in batch]
        expected = own_model.loss(plain, *inputs).mean()
        (3 * expected).backward()
        assert backward(*inputs, scale=3).item() == pytest.approx(expected.item(), rel=1e-12)
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    assert_same_tensors(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("settings", "loss", "message"),
    [
        ([], lambda model, x, y: model(x), "one value a sample"),
        (["batch.size=2"], own_model.loss, "Leave out batch.size"),
        (["memory.card=0.1GB"], own_model.loss, "does not fit"),
    ],
)
def test_mistakes_are_explained(settings, loss, message):
    def first_step():
        _, batch, _, backward = set_up(settings, loss)
        backward(*batch)

    with pytest.raises(onecard.UserError, match=message):
        first_step()


def test_the_caller_s_random_numbers_are_not_reseeded():
    _, batch, _, backward = set_up([])
    torch.manual_seed(5)
    backward(*batch)
    assert torch.initial_seed() == 5
