"""Tensors of the user's own class are recorded like any others, and keep their class."""

import pickle

import pytest
import torch
from torchvision import tv_tensors

from tests.wrap.steps import Apply, any_loss, assert_exact_in_chunks, assert_same_step, images, pair, small


class Bare(torch.Tensor):
    pass


class WithMetadata(torch.Tensor):
    """As MONAI's does, it copies the whole `__dict__` of an operand to each result."""

    def __new__(cls, data):
        return torch.as_tensor(data).as_subclass(cls)

    def __init__(self, data):
        self.origin = "scanner"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        first = next((each for each in args if isinstance(each, cls)), None)
        if isinstance(result, cls) and first is not None:
            result.__dict__ = dict(first.__dict__)
        return result


MAKERS = {"bare": lambda x: x.as_subclass(Bare), "with metadata": WithMetadata, "torchvision": tv_tensors.Image}


def in_place_and_rebuilt(x):
    x = x * 1
    x.as_subclass(torch.Tensor)[:, :2].mul_(2)
    return x + torch.ones(4, dtype=x.dtype).as_subclass(type(x))


@pytest.mark.parametrize("kind", ["bare", "with metadata"])
def test_a_step_on_a_subclass_is_exact_and_in_chunks(kind):
    assert_exact_in_chunks(
        small(Apply(in_place_and_rebuilt)), images(), lambda model, x: any_loss(model, MAKERS[kind](x))
    )


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_result_has_the_class_and_the_metadata_of_the_plain_one(kind, learns):
    with torch.set_grad_enabled(learns):
        actual, expected = (model(MAKERS[kind](images())).detach() for model in pair(small()))
    assert isinstance(actual, type(expected))
    assert getattr(actual, "origin", None) == getattr(expected, "origin", None)
    loaded = pickle.loads(saved := pickle.dumps(actual))
    assert (type(loaded), vars(loaded)) == (type(expected), vars(expected))
    assert torch.allclose(loaded, expected)
    assert b"onecard" not in saved


class WithSlots(torch.Tensor):
    __slots__ = ("origin",)


@pytest.mark.parametrize("cls", [Bare, WithSlots])
def test_a_tensor_s_type_equals_the_user_s_class(cls):
    def by_type(x):
        return x * {cls: 2}.get(type(x), 3) + isinstance(torch.ones(1).as_subclass(cls), type(x))

    assert_same_step(*pair(small(Apply(by_type))), images(), lambda model, x: any_loss(model, x.as_subclass(cls)))
