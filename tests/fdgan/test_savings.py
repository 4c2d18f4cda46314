import copy

import pytest
import torch
from torch.nn import functional as F

from onecard.tasks.fdgan.samples import pose_maps
from tests.fdgan.files import TINY, write_posed
from tests.helpers import (
    assert_same_tensors,
    checkpoint,
    engine_step,
    gradients_of,
    recomputed,
    relative_error,
    streamed,
    task_for,
    torchrun,
)

LABELS = {"id_real": 0.9, "id_drawn": 0.2, "pd_real": 0.1, "pd_drawn": 0.75}


def setup(*settings):
    torch.manual_seed(0)
    task = task_for("fdgan_stage3_1gpu", *TINY, "optim.identity_lr=0.01", "optim.pose_lr=0.1", *settings)
    task.draws = lambda rng: LABELS
    inputs = {key: torch.rand(4, *each.shape, dtype=torch.float64) for key, each in task.example().items()}
    return task, task.build_model().double(), inputs | {"same": torch.tensor([1, 0, 1, 1])}


def authors_step(model, inputs, gpus):
    """One drawing, whose graph outlives both discriminators' updates. Rows are all of branch 1, then all of 2."""

    def on_gpus(network, *tensors):
        shares = list(zip(*(tensor.chunk(gpus) for tensor in tensors), strict=True))
        buffers = [{key: each.clone() for key, each in network.named_buffers()} if gpu else {} for gpu in range(gpus)]
        return torch.cat([torch.func.functional_call(network, *each) for each in zip(buffers, shares, strict=True)])

    def bce(logits, label):
        return F.binary_cross_entropy(logits.sigmoid(), torch.full_like(logits, label))

    def learn(loss, *networks):
        model.zero_grad()
        loss.backward()
        gradients.update({key: each for key, each in gradients_of(model).items() if key.startswith(networks)})

    x, t, p = (each.transpose(0, 1).flatten(0, 1) for each in (inputs["origins"], inputs["targets"], pose_maps(inputs)))
    model.net_E.eval(), model.net_Di.eval()
    gradients, same = {}, inputs["same"]
    first, second, logits = model.net_E(*x.chunk(2))
    y = on_gpus(model.net_G, p, torch.cat([first, second]), inputs["noise"].repeat(2, 1))
    judges = {"id": lambda images: model.net_Di(x, images)[2], "pd": lambda images: on_gpus(model.net_Dp, p, images)}
    for name, network, rate in (("id", "net_Di", 0.01), ("pd", "net_Dp", 0.1)):
        on_real = bce(judges[name](t), LABELS[f"{name}_real"])
        learn((on_real + bce(judges[name](y.detach()), LABELS[f"{name}_drawn"])) / 2, network)
        torch.optim.SGD(model.get_submodule(network).parameters(), rate, 0.9, weight_decay=1e-4).step()
    loss = bce(judges["id"](y), 1) + bce(judges["pd"](y), 1) + 100 * F.l1_loss(y, t)
    loss = loss + 10 * F.cross_entropy(logits, same) + 10 * F.l1_loss(*(half[same == 1] for half in y.chunk(2)))
    learn(loss, "net_G", "net_E")
    return loss.item(), gradients, dict(model.named_buffers())


@pytest.mark.parametrize("scheduled", [pytest.param(False, marks=pytest.mark.full), True])
def test_three_updates_with_every_saving_equal_the_authors_step_on_four_gpus(scheduled):
    task, model, inputs = setup("batch.replicas=4", "model.dropout=0", "model.skip_connections=2")
    loss, gradients, buffers = authors_step(copy.deepcopy(model), inputs, gpus=4)

    metrics, ours = engine_step(task, model, inputs, streamed(1) if scheduled else recomputed(model))

    assert metrics["loss"] == pytest.approx(loss, rel=1e-10)
    for network in ("net_E", "net_G", "net_Di", "net_Dp"):
        own = [key for key in gradients if key.startswith(f"{network}.")]
        assert relative_error(*({key: each[key] for key in own} for each in (ours, gradients))) < 1e-9, network
    assert_same_tensors(dict(model.named_buffers()), buffers)


def test_every_update_sees_the_same_drawing_under_dropout():
    task, model, inputs = setup("batch.replicas=1", "model.dropout=0.5", "model.fusion=add")
    drawn, dropped = [], []
    model.net_G.register_forward_hook(lambda _, __, images: drawn.append(images.detach()))
    model.net_G.de_conv2.register_forward_hook(lambda _, __, maps: dropped.append((maps == 0).float().mean().item()))
    engine_step(task, model.float(), {key: each[:1] for key, each in inputs.items()}, precision="fp32")
    assert dropped == pytest.approx([0.5] * 3, abs=0.02)
    torch.testing.assert_close(drawn[1:], drawn[:1] * 2)


@pytest.mark.full
def test_two_processes_give_the_result_of_one(cli):
    write_posed("mine", 3)
    words = ["train", "--config", "fdgan_stage3_1gpu", *TINY, "data.name=folder", "data.root=mine", "batch.size=3"]
    words += ["batch.replicas=4", "memory.precision=fp64", "train.max_steps=2"]
    cli(*words, "out=1")
    torchrun(2, *words, "out=2")
    assert_same_tensors(checkpoint("2")["model"], checkpoint("1")["model"])
