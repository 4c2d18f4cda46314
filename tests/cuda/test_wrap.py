"""What CUDA's kernels and streams do otherwise than the CPU, under `wrap`."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import onecard
from onecard._torch import address_of, is_copy_on_write
from onecard.capture import signatures
from onecard.capture.values import snapshot
from onecard.planner.allocator import MIB, Reserved
from onecard.planner.plan import Plan, Strategy
from onecard.planner.search import Planner
from onecard.planner.segments import RecomputeRule
from onecard.runtime.state import device_state
from tests.helpers import assert_same_tensors, gradients_of, guest_of, relative_error
from tests.strict import Strict
from tests.wrap import steps
from tests.wrap.steps import Apply, any_loss, assert_same_step

pytestmark = pytest.mark.cuda
aten = torch.ops.aten


def images(*shape):
    return steps.images(*shape).cuda()


def small(*middle):
    return steps.small(*middle).cuda()


def wrap(model, **settings):
    return onecard.wrap(model, **{"chunk": 2, "self_check": False} | settings)


@pytest.fixture
def recomputing(monkeypatch):
    strategy = Strategy(2, RecomputeRule(4.5, 6000))
    monkeypatch.setattr(Planner, "plan", lambda self, limits, hint: self.placed(strategy, limits))


class Shifted(nn.Module):
    def __init__(self, action=None):
        super().__init__()
        self.one, self.other = (nn.Parameter(torch.randn(4, 4, 4)) for _ in range(2))
        self.register_buffer("average", torch.randn(4, 4, 4))
        self.action = action or (lambda self: None)

    def forward(self, x):
        x = (x + (self.one + self.other) + self.average).sin()
        self.action(self)
        return x


def clipping(model):
    any_loss(model, images()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)


def stepping_before_backward(model):
    any_loss(model, images()).backward()
    loss = any_loss(model, images())
    torch.optim.SGD([model[3].one], lr=1, foreach=True).step()
    loss.backward()


def changing_a_list_before_backward(model):
    loss = any_loss(model, images())
    torch._foreach_mul_([model[3].one.data], 2)
    loss.backward()


@pytest.mark.parametrize(
    ("action", "loop"),
    [
        (None, clipping),
        (None, stepping_before_backward),
        (None, changing_a_list_before_backward),
        (lambda self: torch._foreach_mul_([self.average], 0.5), clipping),
    ],
)
def test_kernels_for_lists_of_tensors_change_no_other_tensor(action, loop, recomputing):
    """They write through the read-only pointer, which does not end copy-on-write."""
    plain, results = small(Shifted(action)), []
    for model in (wrap(copy.deepcopy(plain)), plain):
        loop(model)
        results.append(gradients_of(model) | {f"own {name}": each for name, each in model.state_dict().items()})
    assert_same_tensors(*results)


def test_flash_attention_s_backward_pass_is_not_cut_under_dropout():
    def kind(rate):
        x, sums, seed = (
            torch.empty(4, 2, 8, 8),
            torch.empty(4, 2, 8),
            torch.empty(2),
        )
        arguments = x, x, x, x, x, sums, None, None, 8, 8, rate, False, seed, seed
        return signatures.signature_of(
            aten._scaled_dot_product_flash_attention_backward.default, arguments, {}, [], []
        ).kind

    assert (kind(0.0), kind(0.1)) == (signatures.OpKind.COMPUTE, signatures.OpKind.NOW)


def test_a_kernel_runs_under_the_flags_that_were_set_around_it():
    class WithoutCudnn(nn.Conv2d):
        def forward(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                return F.conv2d(x, self.weight, padding=2)

    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is aten.convolution.default and args[1].shape[-1] == 5:
                enabled.append(torch.backends.cudnn.enabled)
            return op(*args, **(kwargs or {}))

    enabled = []
    with Seen():
        wrap(small(WithoutCudnn(4, 4, 5)))(images())
    assert enabled == [False]


def test_copying_a_tensor_in_a_call_leaks_no_memory():
    model = wrap(small(Shifted(lambda self: copy.deepcopy(self.average))))
    any_loss(model, images()).backward()
    gc.collect()
    assert not any(isinstance(each, torch.UntypedStorage) for key in signatures._signatures for each in key)


@pytest.mark.parametrize("offload", ["auto", "none"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :, 1::2], lambda x: x[1:2].expand_as(x)])
@pytest.mark.parametrize("side", [4, 32])
def test_a_call_leaves_its_tensors_as_they_came_and_still_recomputes_from_them(recomputing, side, view, offload):
    plain, results = small(nn.BatchNorm2d(4).eval()), []
    for model in (wrap(copy.deepcopy(plain), offload=offload), plain):
        x = view(batch := images(6, side))
        address, loss = address_of(x), any_loss(lambda x, model=model: model(x if model is not plain else x.clone()), x)
        assert not any(map(is_copy_on_write, [x, *model.buffers()]))
        assert address_of(x) == address
        loss.backward()
        assert not any(map(is_copy_on_write, [batch, *model.buffers(), *model.parameters()]))
        results.append(gradients_of(model))
    assert relative_error(*results) < 1e-9


def test_an_input_may_be_refilled_before_backward(recomputing):
    plain, results = nn.Sequential(Apply(lambda x: x + 1), small()), []
    for model in (wrap(copy.deepcopy(plain)), plain):
        loss = any_loss(model, x := images(6, 32))
        x.resize_(8, 3, 32, 32).fill_(7)
        loss.backward()
        results.append(gradients_of(model))
    assert relative_error(*results) < 1e-9


@pytest.mark.stand_in
def test_record_stream_protects_an_input_that_a_side_stream_has_loaded():
    """Without it the next batch takes this one's memory while the step still reads that, which is a race."""
    model, side, main = wrap(small()), torch.cuda.Stream(), torch.cuda.current_stream()
    for _ in range(3):
        with torch.cuda.stream(side):
            x = torch.ones(6, 3, 32, 32, dtype=torch.float64, device="cuda")
        main.wait_stream(side)
        loss = any_loss(model, x)
        x.record_stream(main)
        loss.backward()
        del x, loss
    assert all(each.grad is not None for each in model.parameters())


def test_snapshots_are_free_in_this_version_of_torch():
    with torch.cuda.stream(torch.cuda.Stream()):
        from_another_stream = torch.empty(64, device="cuda")
    kept = snapshot(written_while_shared := torch.zeros(64, device="cuda"))
    written_while_shared += 1
    assert not kept.any()
    assert all(address_of(snapshot(each)) == address_of(each) for each in (from_another_stream, written_while_shared))


def test_a_snapshot_that_is_not_free_is_counted(monkeypatch):
    def fixed():
        (model := wrap(small()))(images(6, 32))
        return guest_of(model).drivers[torch.device("cuda", 0)].backend.latest.plan.fixed

    free = fixed()
    device_state.cache_clear()
    monkeypatch.setattr("onecard.capture.values.lazy_clone", torch.clone)
    assert fixed() >= free + images(6, 32).nbytes


@torch.no_grad()
def test_memory_efficient_attention_is_cut_without_gradients_too():
    def attend(x, linear):
        return F.scaled_dot_product_attention(*[linear(x)] * 3, torch.ones(16, 16, dtype=torch.bool, device="cuda"))

    plain, x = Apply(attend, nn.Linear(8, 8)).cuda(), torch.randn(6, 2, 16, 8, device="cuda")
    with Strict() as seen:
        actual = wrap(copy.deepcopy(plain))(x)
    torch.testing.assert_close(actual, plain(x))
    assert [size for name, _, size in seen.calls if "efficient_attention" in name] == [x[:2].numel()] * 3


def test_the_first_call_checks_the_card_and_is_exact(caplog):
    with caplog.at_level("INFO", "onecard"):
        assert_same_step(wrap(small(), self_check=True, offload="all"), small(), images())
    assert "agrees with the plain step" in caplog.text


def test_the_first_call_may_be_under_a_checkpoint():
    def loss(model, x):
        return any_loss(lambda x: checkpoint(model, x, use_reentrant=False), x)

    assert_same_step(wrap(small(), self_check=True), small(), images(), loss)


@pytest.mark.parametrize("view", [lambda x: x[:, :1].expand(-1, 3, -1, -1), lambda x: x[:, 1:]])
def test_an_input_whose_snapshot_is_a_real_copy(recomputing, view):
    plain, x = steps.small(), view(torch.from_numpy(torch.randn(6, 4, 32, 32).double().numpy()))
    for model in (ours := wrap(copy.deepcopy(plain)), plain):
        any_loss(model, x).backward()
    assert relative_error(gradients_of(ours), gradients_of(plain)) < 1e-9


def test_the_frames_of_one_input_share_one_copy(recomputing):
    plain = Apply(lambda clips, net: sum(net(frame.tanh()) for frame in clips.unbind(1)), small())
    clips, results = torch.randn(4, 8, 3, 32, 32, dtype=torch.float64, device="cuda"), []
    for model in (wrap(copy.deepcopy(plain)), plain):
        loss = any_loss(model, clips)
        for own in device_state(clips.device).passes if model is not plain else ():
            assert 1.9 * clips.nbytes < own.real < 2.1 * clips.nbytes
        loss.backward()
        results.append(gradients_of(model))
    assert relative_error(*results) < 1e-9


@pytest.mark.stand_in
def test_the_reserved_block_leaves_room_for_batches_on_another_stream(monkeypatch):
    monkeypatch.setattr(Plan, "reserved", Reserved(400 * MIB, 8 * MIB))
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 400 * MIB) / (12 * 2**30))
    model, x = wrap(nn.Linear(2**12, 2**9).cuda(), card="4GB", chunk=2**11), torch.ones(2**12, 2**12, device="cuda")
    output = model(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        batches = [torch.empty_like(x) for _ in range(2)]
    assert (len(batches), output.shape) == (2, (2**12, 2**9))
