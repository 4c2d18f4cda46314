"""What CUDA's kernels do otherwise than the CPU's, written from PyTorch's source and acted out on the CPU."""

import copy
import ctypes
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import onecard
from onecard.capture import signatures
from onecard.planner.placement import Strategy
from onecard.planner.search import Planner
from onecard.planner.segments import RecomputeRule
from tests.cuda import aten, needs_cuda_build
from tests.helpers import assert_same_tensors, gradients_of
from tests.wrap.steps import any_loss, images, small


class ListKernels(TorchDispatchMode):
    """They write through the read-only pointer, which does not end copy-on-write."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket not in (aten._foreach_mul_, aten._foreach_add_, aten._foreach_copy_):
            return op(*args, **(kwargs or {}))
        op([self.unseen(each) for each in args[0]], *args[1:], **(kwargs or {}))
        return None

    @staticmethod
    def unseen(tensor):
        memory = (ctypes.c_char * tensor.untyped_storage().nbytes()).from_address(torch._C._data_address(tensor))
        return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )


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


@pytest.mark.parametrize(
    ("action", "loop"),
    [
        (None, clipping),
        (None, stepping_before_backward),
        (lambda self: torch._foreach_mul_([self.average], 0.5), clipping),
    ],
)
def test_kernels_for_lists_of_tensors_change_no_other_tensor(action, loop, monkeypatch):
    recomputing = Strategy(2, RecomputeRule(4.5, 6000))
    monkeypatch.setattr(Planner, "plan", lambda self, limits, hint: self.placed(recomputing, limits))
    plain, results = small(Shifted(action)), []
    for model in (onecard.wrap(copy.deepcopy(plain), chunk=2), plain):
        with ListKernels():
            loop(model)
        results.append(gradients_of(model) | {f"own {name}": each for name, each in model.state_dict().items()})
    assert_same_tensors(*results)


@needs_cuda_build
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

    assert (kind(0.0), kind(0.1)) == (signatures.Kind.COMPUTE, signatures.Kind.NOW)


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
        onecard.wrap(small(WithoutCudnn(4, 4, 5)), chunk=2)(images())
    assert enabled == [False]


def test_copying_a_tensor_in_a_call_leaks_no_memory():
    model = onecard.wrap(small(Shifted(lambda self: copy.deepcopy(self.average))), chunk=2)
    any_loss(model, images()).backward()
    gc.collect()
    assert not any(isinstance(each, torch.UntypedStorage) for key in signatures._signatures for each in key)
