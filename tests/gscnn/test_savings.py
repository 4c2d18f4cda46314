"""Streaming and recomputation against the authors' formulation: one whole batch, in float64."""

import copy

import pytest
import torch
from torch.nn import functional as F

from onecard.data.seeds import Seeds
from onecard.models.gscnn.loss import dual_task_loss, edge_loss, segmentation_losses
from onecard.planner.plan import Strategy
from onecard.planner.segments import RecomputeRule
from onecard.step.blocks import blocks_in
from onecard.tasks.gscnn.rewrites import convolved_join
from onecard.tasks.gscnn.samples import as_uniform
from onecard.trainer.dropout import KeyedDropout
from onecard.trainer.savings import Savings
from onecard.trainer.task.rewriting import set_rewrites
from tests.helpers import assert_same_tensors, batch_of, engine_step, gradients_of, relative_error, task_for
from tests.plain import data_parallel_step


def set_up(images, replicas, *overrides):
    sizes = f"batch.size={images}", f"batch.replicas={replicas}", "data.crop=[16,24]", "data.scale_range=[0.25,0.4]"
    task = task_for("gscnn_1gpu", "data.name=sample", "data.resize=null", *sizes, *overrides)
    torch.manual_seed(0)
    model = task.build_model().double()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # timm starts each residual branch at zero
            torch.nn.init.uniform_(layer.weight, 0.5, 1)
    inputs = task.collate([task.train_set().sample(index, Seeds(0)) for index in range(images)])
    return task, model, inputs | {"image": inputs["image"].double()}


def mean_loss(outputs, inputs, sizes, temperature=0.5, spatial=False, edge_input=lambda edges: edges):
    whole = *outputs, inputs["labels"], inputs["edges"], as_uniform(inputs["noise"], torch.float64)
    return sum(
        sum(segmentation_losses(logits, labels, edges))
        + edge_loss(edge_input(edges), target)
        + dual_task_loss(logits, labels, noise, temperature, spatial)
        for logits, edges, labels, target, noise in zip(*(tensor.split(sizes) for tensor in whole), strict=True)
    ) / len(sizes)


def assert_streaming_is_exact(task, model, inputs, sizes, savings=None, **options):
    plain = copy.deepcopy(model)
    set_rewrites(plain, ())
    seeds = [seed for replica in batch_of(task, inputs).replicas for seed in replica.seeds]
    with KeyedDropout(plain, torch.tensor(seeds)).active():
        loss = mean_loss(plain(inputs["image"], inputs["canny"]), inputs, sizes, **options)
    loss.backward()

    metrics, gradients = engine_step(task, model, inputs, savings)

    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-9)
    assert_same_tensors(gradients, {name: each.grad for name, each in plain.named_parameters() if "dsn1" not in name})
    assert_same_tensors(dict(model.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.full
def test_the_published_network_streams_exactly_with_dropout_and_uneven_replicas():
    assert_streaming_is_exact(*set_up(3, 2), [2, 1])


def test_a_resnet_streams_exactly_with_the_papers_losses():
    switches = "model.edge_loss=logits", "model.dual_loss=spatial", "model.gumbel_temperature=1"
    task, model, inputs = set_up(3, 3, "model.backbone=resnet18", "model.running_variance=unbiased", *switches)
    assert_streaming_is_exact(task, model, inputs, [1, 1, 1], temperature=1, spatial=True, edge_input=torch.logit)
    assert model.layer1[0].bn1.num_batches_tracked == model.res1.bn1.num_batches_tracked == 1


@pytest.mark.full
def test_chunks_of_several_replicas_keep_each_replica_s_own_loss():
    schedule = Strategy(4, RecomputeRule(2.2), room=0, offload_idle=True)
    savings = Savings(schedules=(schedule,), channels_last=True)
    assert_streaming_is_exact(*set_up(5, 3, "model.backbone=resnet18"), [2, 2, 1], savings)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("short", "tall"), [((3, 4), (12, 16)), ((4, 3), (13, 9)), ((1, 1), (2, 3)), ((5, 5), (5, 5))])
def test_convolving_the_context_before_it_is_enlarged_is_exact(short, tall, layout):
    shapes = (2, 3, *tall), (2, 5, *short), (4, 8, 3, 3)
    fine, context, weight = leaves = [
        torch.randn(each, dtype=torch.float64).to(memory_format=layout).requires_grad_() for each in shapes
    ]
    joined = torch.cat([fine, F.interpolate(context, tall, mode="bilinear", align_corners=True)], 1)
    ours, plain = (
        dict(enumerate([output, *torch.autograd.grad(output.sin().sum(), leaves)]))
        for output in (convolved_join(fine, context, weight), F.conv2d(joined, weight, padding=1))
    )
    assert_same_tensors(ours, plain, 1e-12)


@pytest.mark.parametrize("backbone", ["resnet18", pytest.param("wider_resnet38", marks=pytest.mark.full)])
def test_per_replica_batchnorm_with_every_block_recomputed(backbone):
    task, model, inputs = set_up(4, 2, f"model.backbone={backbone}", "batch.norm=replica", "model.dropout=[0,0]")
    loss, expected, buffers = data_parallel_step(
        model, [inputs["image"], inputs["canny"]], [2, 2], lambda outputs: mean_loss(outputs, inputs, [2, 2])
    )

    metrics, gradients = engine_step(task, model, inputs, Savings(recompute=tuple(blocks_in(model))))

    assert metrics["loss"] == pytest.approx(loss, rel=1e-9)
    assert relative_error(gradients, expected) < 1e-9
    assert_same_tensors(dict(model.named_buffers()), buffers)


def test_plain_accumulation_is_another_step():
    task, model, inputs = set_up(4, 2, "model.backbone=resnet18", "batch.norm=replica")
    plain = copy.deepcopy(model)
    mean_loss(plain(inputs["image"], inputs["canny"]), inputs, [2, 2]).backward()
    assert relative_error(engine_step(task, model, inputs)[1], gradients_of(plain)) > 0.1


def test_an_image_with_no_counted_pixel_adds_nothing():
    logits = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.stack([torch.ones(4, 4), torch.full((4, 4), -1)]).to(torch.int16)
    seg, att = segmentation_losses(logits, labels, torch.zeros(2, 1, 4, 4))
    (seg + att).backward()
    assert (seg.item(), att.item()) == (pytest.approx(F.cross_entropy(logits[:1], labels[:1].long()).item()), 0)
    assert logits.grad[0].isfinite().all()
    assert not logits.grad[1].any()


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        "memory.card=8GB memory.precision=fp32 memory.host=10GB",
        "memory.card=11GB memory.precision=fp32 memory.host=10GB",
        "memory.card=6GB memory.precision=fp16 memory.host=10GB",
        "memory.card=8GB memory.precision=bf16 memory.host=24GB batch.size=16 data.crop=[800,800]",
    ],
)
def test_the_published_steps_fit_the_cards_that_people_have(cli, settings):
    plan = cli("plan", "--config", "gscnn_1gpu", *settings.split(), "--json").json
    assert plan["fits"]
    assert plan["host_bytes"] <= (24 if "800" in settings else 10) * 2**30
    assert plan["flops_ratio"] <= 1.15
