import pytest
import torch
import torchvision
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from onecard.device.cards import GIB
from onecard.models.reid.loss import verification_loss
from onecard.models.reid.network import SiameseNet, VerificationHead
from onecard.step.blocks import blocks_in
from tests.helpers import (
    assert_same_tensors,
    checkpoint,
    engine_step,
    recomputed,
    relative_error,
    shortened,
    streamed,
    task_for,
    torchrun,
)
from tests.plain import data_parallel_step
from tests.reid.files import TINY, write_market


class Plain(nn.Module):
    """The network on torchvision's ResNet-50, which shares no code with ours."""

    def __init__(self):
        super().__init__()
        self.base_model = nn.ModuleDict({"base": torchvision.models.resnet50()})
        self.embed_model = nn.ModuleDict({"bn": nn.BatchNorm1d(2048), "classifier": nn.Linear(2048, 2)})

    def forward(self, first, second):
        backbone = nn.Sequential(*list(self.base_model.base.children())[:-1], nn.Flatten())
        return self.embed_model.classifier(self.embed_model.bn((backbone(first) - backbone(second)) ** 2))


@pytest.mark.parametrize(
    ("scheduled", "blocks"), [(True, 4), *(pytest.param(each, 16, marks=pytest.mark.full) for each in (False, True))]
)
def test_replicas_in_turn_recomputed_or_in_chunks_equal_the_plain_step(scheduled, blocks):
    torch.manual_seed(0)
    task, plain = task_for("reid_1gpu", "batch.replicas=2"), Plain().double()
    model = task.build_model().double()
    model.load_state_dict(plain.state_dict())
    if blocks < 16:
        model, plain = shortened(model), shortened(plain)
    first, second = torch.randn(2, 7, 3, 64, 32, dtype=torch.float64)
    same = torch.tensor([1, 0, 0, 0, 1, 0, 0])

    def plain_step(sizes):
        return data_parallel_step(plain, [first, second], sizes, lambda logits: F.cross_entropy(logits, same))

    loss, gradients, buffers = plain_step([4, 3])
    inputs = {"first": first, "second": second, "same": same}
    metrics, ours = engine_step(task, model, inputs, streamed(2) if scheduled else recomputed(model))

    assert len(blocks_in(model)) == blocks
    assert metrics["loss"] == pytest.approx(loss, rel=1e-10)
    assert relative_error(ours, gradients) < 1e-9
    assert_same_tensors(dict(model.named_buffers()), buffers)
    assert relative_error(ours, plain_step([7])[1]) > 0.1  # one BatchNorm batch is another step


def test_the_head_stays_in_float32_under_autocast():
    head, far = VerificationHead(8), 1000 * torch.rand(2, 4, 8)
    with torch.autocast("cpu", torch.float16):
        logits = head(*far)
    assert torch.equal(logits, head(*far))


def test_forward_and_backward_can_be_traced():
    model = SiameseNet("resnet10t")
    learning = {name: each for name, each in model.named_parameters() if each.requires_grad}

    def step(parameters, first, second, same):
        logits = torch.func.functional_call(model, parameters, (first, second))[2]
        return torch.autograd.grad(verification_loss(logits, same, torch.tensor(4.0))["loss"], [*parameters.values()])

    traced_on, other = ((learning, *torch.randn(2, 4, 3, 64, 32), torch.tensor([1, 0, i, 0])) for i in (0, 1))
    torch.testing.assert_close(make_fx(step)(*traced_on)(*other), step(*other))


@pytest.mark.full
def test_two_processes_give_the_result_of_one(cli):
    write_market("root")
    words = ["train", "--config", "reid_1gpu", *TINY, "data.root=root", "batch.size=16", "memory.precision=fp64"]
    cli(*words, "train.max_steps=2", "out=1")
    torchrun(2, *words, "train.max_steps=2", "out=2")
    assert_same_tensors(checkpoint("2")["model"], checkpoint("1")["model"])
    assert checkpoint("2")["history"] == checkpoint("1")["history"]


@pytest.mark.full
def test_the_published_step_fits_8_gb(cli):
    report = cli("plan", "--config", "reid_1gpu", "memory.card=8GB", "--json").json
    assert report["precisions"].keys() == {"fp32", "bf16"}
    for plan in report["precisions"].values():
        assert plan["fits"]
        assert max(plan["train_peak_bytes"], plan["val_peak_bytes"]) <= 6.4 * GIB
        assert plan["flops_ratio"] < 1.05
        assert plan["flops"] / plan["flops_ratio"] == pytest.approx(3 * 512 * 5.34e9, rel=0.02)


@pytest.mark.full
def test_the_count_of_the_original_step_matches_the_authors_code(cli):
    words = ("batch.replicas=1", "memory.recompute=none", "memory.precision=fp32")
    report = cli("plan", "--config", "reid_1gpu", *words, "--json").json
    assert report["train_peak_bytes"] == pytest.approx(27800 * 2**20, rel=0.02)
