"""A tensor that the user holds is never out of date, and is left as it came."""

import contextlib
import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onecard
from models.norm import BiasedBatchNorm2d
from onecard._torch import is_copy_on_write
from onecard.capture.placeholder import Placeholder
from tests.helpers import assert_same_tensors, gradients_of
from tests.wrap.steps import Apply, any_loss, assert_same_step, images, pair, small


class Holder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("square", torch.rand(4, 4, dtype=torch.float64))

    def forward(self, x):
        return x * self.function(self, x.mean((2, 3))).sin().sum()


def through_a_transpose(own, h):
    own.square.add_(h.detach().T @ h.detach().exp())
    own.square.T.div_(own.square.norm(dim=0)[:, None])
    return h @ own.square.clone()


def slices_and_then_the_whole(own, h):
    out = torch.zeros(h.shape, dtype=h.dtype)
    out[:, :2], out[:, 2:] = h[:, 2:], h[:, :2]
    out += h
    return out


def in_another_dtype(own, h):
    z = torch.zeros(h.shape, dtype=torch.complex128)
    z.real, z.imag = h.detach(), h.detach().square()
    return z.abs() * h


def as_a_list_of_indices(own, h):
    order = torch.zeros(4, dtype=torch.long)
    order[:] = h.detach().sum(0).argsort()
    return h[:, list(order)].cumsum(1)


def by_another_thread(own, h):
    own.square.copy_(h.detach()[:4])
    return h * ThreadPoolExecutor(1).submit(lambda: own.square.sum().item()).result()


def as_places_to_split_at(own, h):
    return h.tensor_split(1 + h.sum(0).argmax()[None])[0]


def in_the_memory_of_a_result(own, h):
    alias = torch.empty(0, dtype=h.dtype).set_(result := h.detach() * 1)
    result.mul_(2)
    return h * alias


def after_its_owner_has_let_go(own, h):
    (result := h.detach() * 1).data = owner = torch.ones(h.shape, dtype=h.dtype)
    owner.data = torch.zeros_like(owner)
    return h * result


def by_keyword(own, h):
    return h * torch.tensor(data=[1.0, 2.0, 1.0, 1.0])


@pytest.mark.parametrize("settings", [{}, {"chunk": None, "step": "scheduled"}])
@pytest.mark.parametrize(
    "function",
    [
        *(through_a_transpose, slices_and_then_the_whole, in_another_dtype, as_a_list_of_indices),
        *(by_another_thread, as_places_to_split_at, in_the_memory_of_a_result, after_its_owner_has_let_go, by_keyword),
    ],
)
def test_a_write_is_there_however_it_is_read(function, settings):
    ours, plain = pair(small(Holder(function)), **settings)
    for x in (images(), images() + 1):
        assert_same_step(ours, plain, x)


READS = {
    "by an operation": lambda mean: mean[1:].cumsum(0),
    "as a list": lambda mean: torch.tensor(mean.tolist()),
    "by keyword": lambda mean: torch.as_tensor(data=mean).clone(),
    "in another dtype": lambda mean: (mean.view(torch.int64) >> 40).double(),
    "after a write to a part": lambda mean: (mean.data[:2].mul_(2), mean.clone())[1],
}


@pytest.mark.parametrize("read", READS)
def test_running_statistics_are_up_to_date_where_they_are_read(read):
    def forward(x, norm):
        return norm(norm(x) * READS[read](norm.running_mean).sin().sum())

    assert_same_step(*pair(small(Apply(forward, nn.BatchNorm2d(4).double()))), images())


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_var", torch.ones(1, 4, 1, 1))

    def forward(self, x):
        variance = x.square().mean((0, 2, 3), keepdim=True)
        self.running_var.mul_(0.9).add_(variance.detach(), alpha=0.1)
        return x * variance.rsqrt()


@pytest.mark.parametrize(
    ("layer", "replicas"),
    [(nn.Identity(), 2), (OwnNorm(), 1), (BiasedBatchNorm2d(4), 1)],
    ids=["replicas", "own", "biased"],
)
def test_running_statistics_do_not_break_the_graph(layer, replicas):
    ours, plain = pair(small(layer).double(), replicas=replicas)
    assert_same_step(ours, onecard.wrap(plain, step="eager", replicas=replicas), images(6))
    assert onecard.report(ours)[0].plans == 2  # forward and backward


def test_a_few_rows_of_a_large_bank_are_written_in_place():
    def forward(x, linear):
        bank[:8] = (y := linear(x)).detach()
        return y

    bank, model = torch.ones(2**15, 128), Apply(forward, nn.Linear(3, 128))
    y = onecard.wrap(model, card="min")(torch.randn(8, 3))
    assert torch.equal(bank[:8], y)
    assert onecard.report(model)[0].counted < bank.nbytes / 8


@pytest.mark.parametrize("take", [lambda y: y.mean(0), lambda y: y.detach(), lambda y: y[1].data])
def test_a_result_can_become_another_tensor_s_data(take):
    found = []
    for model in pair(small()):
        (centre := nn.Parameter(torch.zeros(1))).data = take(model(images()))
        found.append(centre * 2)
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")
def test_a_loader_s_workers_can_read_features_that_were_offloaded():
    found = []
    for model in pair(small(), offload="all"):
        kept = []
        model[0].register_forward_hook(lambda _, args, out, kept=kept: kept.append(out.detach()))
        model(images(6, 64))
        found += torch.utils.data.DataLoader(kept, num_workers=1, multiprocessing_context="fork", timeout=60)
    torch.testing.assert_close(*found)


def test_a_weight_that_cannot_share_its_memory_is_copied_once_and_again_when_it_changes():
    def forward(x, linear):
        for index in range(20):
            x = linear(x).tanh()
            linear.weight.detach().numpy()[0] *= 1 + (index == 9)
        return x

    ours, plain = pair(Apply(forward, nn.Linear(256, 256).double()))
    ours.parts[0].weight.detach().numpy()
    with torch.no_grad():
        torch.testing.assert_close(ours(x := torch.randn(4, 256).double()), plain(x))
    assert 2 < onecard.report(ours)[0].counted / plain.parts[0].weight.nbytes < 4


def test_a_batch_that_raises_leaves_the_statistics_that_it_has_moved():
    models = pair(Apply(lambda x, net: F.cross_entropy(net(x).mean((2, 3)), torch.tensor([0, 1, 2, 3, 7])), small()))
    for model in models:
        with pytest.raises(IndexError):
            model(images())
    assert_same_tensors(*(dict(model.named_buffers()) for model in models))


def test_what_a_failed_operation_has_read_is_still_there():
    models = pair(small(), offload="all")
    for model in models:
        y = model(images())
        with contextlib.suppress(IndexError):
            F.nll_loss(y.mean((2, 3)), torch.full((5,), 7)).item()
        y.sin().sum().backward()
    assert_same_tensors(*map(gradients_of, models))


def test_a_kernel_that_asks_for_an_address_is_told_what_to_do():
    def through_dlpack(x):
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))

    with pytest.raises(RuntimeError) as raised:
        pair(small(Apply(through_dlpack)))[0](images())
    assert "call `data_ptr()`" in raised.value.__notes__[0]
    torch.testing.assert_close(
        *(model(images()) for model in pair(small(Apply(lambda x: (x.data_ptr(), through_dlpack(x))[1]))))
    )


def test_the_profiler_sees_the_shapes_of_placeholders():
    with torch.profiler.profile(record_shapes=True) as profile:
        pair(small())[0](images())
    assert [5, 4, 4, 4] in [each.input_shapes[0] for each in profile.events() if each.name == "aten::relu"]


@pytest.mark.parametrize("learns", [True, False])
def test_a_large_result_that_is_only_looked_at_stays_in_pieces(learns):
    plain, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2**13)), torch.randn(16, 128, 4)  # its result has 64 MiB
    ours = onecard.wrap(copy.deepcopy(plain), card="0.62GB")
    with torch.set_grad_enabled(learns):
        logits, expected = ours(x), plain(x)
    best, first = logits.detach()[:, 1:].mul(2).amax(-1), logits[:, 0, 0].tolist()
    assert (type(best), type(logits)) == (torch.Tensor, Placeholder)
    torch.testing.assert_close([best, torch.tensor(first)], [2 * expected[:, 1:].amax(-1), expected[:, 0, 0]])
    assert onecard.report(ours)[0].counted < expected.nbytes


@torch.no_grad()
def test_large_results_are_used_in_a_loop_like_any_others():
    plain, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2**13)), torch.randn(16, 128, 4)
    ours, weights = onecard.wrap(copy.deepcopy(plain), card="0.8GB"), torch.ones(2**13)
    first, expected = ours(x), plain(x)
    torch.testing.assert_close(torch.tensor([first[0, 1, 2]]), expected[0, 1, 2:3])
    scaled = first * weights
    assert (type(scaled), is_copy_on_write(weights)) == (Placeholder, False)
    total = scaled + ours(x + 1)
    assert type(total) is torch.Tensor  # or a sum over many calls would hold them all
    torch.testing.assert_close(total, expected + plain(x + 1))


def test_threads_train_models_of_their_own():
    def train(model):
        for _ in range(15):
            any_loss(model, images()).backward()
        return gradients_of(model)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        found = list(ThreadPoolExecutor(3).map(train, [pair(small())[0] for _ in range(3)]))
    finally:
        sys.setswitchinterval(interval)
    for each in found:
        assert_same_tensors(each, train(small()), 1e-7)
