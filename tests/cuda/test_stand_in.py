"""The stand-in card itself, with plain PyTorch."""

import copy

import pytest
import timm
import torch
from torch.nn import functional as F

from tests.helpers import assert_same_tensors, gradients_of, on_a_stand_in, quick_only, start

pytestmark = [pytest.mark.cuda, pytest.mark.stand_in]


@pytest.mark.parametrize("name", quick_only(["resnet10t", "mobilenetv3_small_050", "convnext_atto"], "resnet10t"))
def test_a_network_has_the_cpu_s_gradients(name):
    x, on_cpu = torch.randn(4, 3, 32, 32).double(), timm.create_model(name).double()
    on_card = copy.deepcopy(on_cpu).cuda()
    on_cpu(x).logsumexp(1).mean().backward(), on_card(x.cuda()).logsumexp(1).mean().backward()
    assert_same_tensors(gradients_of(on_card.cpu()), gradients_of(on_cpu))


def test_memory_that_is_given_out_again_too_soon_is_a_race(stand_in):
    side, x = torch.cuda.Stream(), torch.ones(2**24, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x + 1
    assert not stand_in.races
    del x  # without record_stream
    torch.zeros(2**24, device="cuda")
    torch.cuda.synchronize()
    races, stand_in.races = stand_in.races, 0
    assert races


@pytest.mark.full
def test_a_process_with_a_race_fails():
    program = "import torch; x = torch.ones(9, device='cuda'); torch.cuda.set_stream(torch.cuda.Stream()); x + 1"
    process = start("-c", program)
    assert "RACE: add reads" in process.communicate()[0]
    assert process.returncode == 66


@pytest.mark.parametrize(
    ("dtype", "layout", "channels", "copies"),
    [
        (torch.bfloat16, torch.contiguous_format, 16, 2),
        (torch.bfloat16, torch.channels_last, 16, 0),
        (torch.bfloat16, torch.channels_last, 4, 4),  # padded to 8
        (torch.float32, torch.channels_last, 16, 2),
    ],
)
def test_a_convolution_asks_for_workspace(dtype, layout, channels, copies):
    shapes = (4, channels, 32, 32), (channels, channels, 3, 3)
    x, weight = (torch.ones(shape, dtype=dtype, device="cuda").to(memory_format=layout) for shape in shapes)
    torch.cuda.reset_peak_memory_stats()
    y = F.conv2d(x, weight, padding=1)
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert workspace > 0
    assert workspace / y.nbytes == pytest.approx(copies, abs=0.2)


def simulate_a_product_and_a_copy():
    from tests.card.timeline import CARDS, simulate

    matrix = torch.empty(16384, 16384, dtype=torch.bfloat16, device="cuda")
    host = torch.empty(2**32, dtype=torch.uint8, pin_memory=True)
    target, side = torch.empty_like(host, device="cuda"), torch.cuda.Stream()
    product, copying = 2 * 16384**3 / 25.5e12 + 3 * matrix.nbytes / 360e9, 2**32 / 24e9
    for stream, expected in ((side, max(product, copying)), (torch.cuda.current_stream(), product + copying)):

        def step(stream=stream):
            with torch.cuda.stream(stream):
                target.copy_(host, non_blocking=True)
            matrix @ matrix
            torch.cuda.synchronize()

        step()
        print(round(simulate(step, CARDS["rtx3060"]).step / expected, 1))


@pytest.mark.full
def test_a_copy_on_a_side_stream_hides_behind_a_product_and_one_on_the_main_stream_does_not():
    output = on_a_stand_in("-c", f"from {__name__} import *; simulate_a_product_and_a_copy()", mode="dry")
    assert output.split()[-2:] == ["1.0", "1.0"]
