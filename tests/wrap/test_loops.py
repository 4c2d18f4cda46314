"""Unmodified training loops."""

import copy
import gc
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onecard
from onecard.planner.counter import Counter
from tests.helpers import assert_same_tensors, gradients_of
from tests.wrap.steps import Apply, any_loss, assert_exact_in_chunks, assert_same_step, images, pair, small


def two_views(model, x):
    first, second = (F.normalize(model(each).flatten(1)) for each in (x, x.flip(3)))
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(x)))


def one_after_the_other(model, x):
    return model(model(x)[:, :3]).sin().sum()


def with_a_call_that_is_not_used(model, x):
    model(x + 1)
    with torch.no_grad():
        target = model(x.flip(2))
    return (model(x) - target).square().sum()


@pytest.mark.parametrize("offload", ["auto", "all"])
@pytest.mark.parametrize("loss", [two_views, one_after_the_other, with_a_call_that_is_not_used])
def test_several_calls_before_one_backward(loss, offload):
    assert_exact_in_chunks(small(), images(), loss, offload=offload)


@pytest.mark.parametrize("settings", [{}, {"chunk": None, "recompute": "all"}])
def test_replicas_are_data_parallel_s(settings):
    ours, plain = pair(small(), replicas=2, **settings)

    def on_two_gpus(x):
        state = dict(plain.named_parameters()) | copy.deepcopy(dict(plain.named_buffers()))
        return torch.cat([plain(x[:4]), torch.func.functional_call(plain, state, x[4:])])

    for model in (ours, on_two_gpus):
        any_loss(model, images(7)).backward()
    assert_same_tensors(gradients_of(ours) | ours.state_dict(), gradients_of(plain) | plain.state_dict())


def train(model):
    """Accumulation, a short last batch, a loss scale, clipping, an average of the weights, and validation."""
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.amp.GradScaler("cpu")
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=False)
    for index, x in enumerate(images(18).split(5)):
        scaler.scale(any_loss(model.train(), x)).backward()
        if index % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
            average.update_parameters(model)
    with torch.inference_mode():
        return model.state_dict() | {"own": model.eval()(images()), "average's": average.eval()(images())}


def test_a_whole_loop_ends_where_the_plain_one_does():
    assert_same_tensors(*map(train, pair(small())))


def test_a_wrapped_model_keeps_its_class_signature_and_state_and_can_be_saved_and_unwrapped():
    ours, plain = pair(small())
    assert_same_step(ours, plain, images())
    assert (type(ours), inspect.signature(ours.forward)) == (type(plain), inspect.signature(plain.forward))
    torch.save(ours, "whole.pt")
    loaded = torch.load("whole.pt", weights_only=False)
    loaded.load_state_dict(plain.state_dict())
    plain.zero_grad()
    assert_same_step(loaded, plain, images())
    assert str(loaded) == str(plain)
    assert vars(onecard.unwrap(ours)).keys() == vars(plain).keys()


def test_a_forward_without_backward_frees_what_it_held():
    model, x = pair(small())[0], images(64, 32)
    model(x)  # plans
    gc.disable()  # so that only counting references may free it
    try:
        with Counter() as counter:
            output = model(x)
            held = counter.live
            del output
            assert counter.live < held / 100
    finally:
        gc.enable()


def twice_through_one_graph(model, x):
    loss = any_loss(model, x)
    loss.backward(retain_graph=True)
    return 2 * loss


def with_a_gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(any_loss(model, x), x, create_graph=True)
    return slope.square().sum()


def with_an_adversarial_step(model, x):
    (slope,) = torch.autograd.grad(any_loss(model, x), x)
    return any_loss(model, x + 0.1 * slope.sign())


@pytest.mark.parametrize("loss", [twice_through_one_graph, with_a_gradient_penalty, with_an_adversarial_step])
def test_every_kind_of_backward_pass(loss):
    ours, plain = pair(small(nn.Tanh()), offload="all")
    for x in (images(), images() + 1):
        assert_same_step(ours, plain, x, loss)
    assert "chunks of 2" in str(ours)


def test_autograd_s_own_errors_stay():
    model, x = pair(small())[0], images()
    (loss := any_loss(model, x)).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = any_loss(model, x)
    model[0].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_when_the_plain_step_fits_it_is_what_runs_and_is_planned_once(caplog):
    ours, plain = pair(small(), chunk=None, card="4GB")
    with caplog.at_level("INFO", "onecard"):
        assert_same_step(ours, plain, images())
        for x in (images(), images(3)):
            assert type(ours(x.requires_grad_())) is torch.Tensor
    assert caplog.text.count("Plan for") == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cards": "4GB"}, "no setting cards"),
        ({"card": "huge"}, "memory.card"),
        ({"precision": "bf16"}, "torch.autocast"),
        ({"replicas": 0}, "replicas"),
        ({"compile": "sometimes"}, "memory.compile"),
        ({"card": "4GB", "reserve": "5GB"}, "does not fit"),
    ],
)
def test_mistakes_are_explained(settings, words):
    with pytest.raises(onecard.UserError, match=words):
        onecard.wrap(small(), **settings)(images())


def test_channels_last_is_applied():
    ours, plain = pair(small(), channels_last=True)
    assert_same_step(ours, plain, images())
    assert ours[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert not ours[0].weight.is_contiguous()


def test_precision_follows_the_caller_s_autocast():
    ours, plain = pair(small().float())
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [model(images().float()) for model in (ours, plain)]
    assert outputs[0].dtype == torch.bfloat16
    torch.testing.assert_close(*outputs, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("then", ["the same", "a part", "a new one"])
def test_after_ctrl_c_in_a_call_the_next_is_scheduled_again(then):
    presses = [KeyboardInterrupt]

    def interrupted(x):
        if presses:
            raise presses.pop()
        return x

    model = onecard.wrap(nn.Sequential(Apply(interrupted), small()), chunk=2)
    with pytest.raises(KeyboardInterrupt):
        model(images())
    model = onecard.wrap(small(), chunk=2) if then == "a new one" else model  # as when a notebook's cell is run again
    (model[1] if then == "a part" else model)(images()).sum().backward()
    assert "chunks of 2" in repr(model)


def test_a_hook_that_runs_after_an_error_is_still_a_part_of_the_call():
    model = nn.Sequential(small(), nn.ReLU(), nn.Linear(9, 9).double())
    model.register_forward_hook(lambda module, args, _: module[1](*args), always_call=True)
    for each in (models := pair(model)):
        with pytest.raises(RuntimeError):
            each(images())
    assert_same_tensors(*(dict(each.named_buffers()) for each in models))
