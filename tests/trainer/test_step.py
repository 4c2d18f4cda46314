import copy

import pytest
import torch

from onecard.device.precision import Precision
from onecard.planner.plan import Strategy
from onecard.step.blocks import blocks_in
from onecard.trainer.savings import Savings
from onecard.trainer.step import NotFinite, Step
from onecard.trainer.world import World
from tests.helpers import assert_same_tensors, batch_of, engine_step, gradients_of, relative_error, task_for
from tests.plain import data_parallel_step
from tests.standin import CONFIG, Adversarial, whole_batch


def plain_step(model, batch, sizes):
    def loss(output):
        return (output - batch["target"])[batch["valid"]].square().mean()

    return data_parallel_step(model, [batch["first"].double(), batch["second"].double()], sizes, loss)


@pytest.mark.parametrize("recompute", [(), ("trunk.1",), ("trunk.0", "trunk.1", "joint")])
@pytest.mark.parametrize(("samples", "sizes"), [(12, [3, 3, 3, 3]), (10, [3, 3, 3, 1]), (6, [2, 2, 2]), (1, [1])])
def test_replicas_in_turn_equal_data_parallel(samples, sizes, recompute):
    task = task_for(CONFIG, "model.dropout=0", "batch.size=12")
    model, batch = task.build_model().double(), whole_batch(task, samples)
    loss, gradients, buffers = plain_step(model, batch, sizes)

    metrics, ours = engine_step(task, model, batch, Savings(recompute=recompute))

    assert metrics["loss"] == pytest.approx(loss, rel=1e-12)
    assert_same_tensors(ours, gradients, 1e-12)
    assert_same_tensors(dict(model.named_buffers()), buffers, 1e-12)


def test_plain_accumulation_fails_that_comparison():
    task = task_for(CONFIG, "model.dropout=0")
    model, batch = task.build_model().double(), whole_batch(task, 12)
    _, gradients, buffers = plain_step(model, batch, [3, 3, 3, 3])
    for part in map(slice, range(0, 12, 3), range(3, 15, 3)):
        error = model(batch["first"][part].double(), batch["second"][part].double()) - batch["target"][part]
        (error[batch["valid"][part]].square().mean() / 4).backward()

    assert relative_error(gradients_of(model), gradients) > 1e-2
    assert relative_error(dict(model.named_buffers()), buffers) > 1e-2


def test_frozen_statistics_are_used_and_not_moved():
    task = task_for(CONFIG, "model.dropout=0", "batch.norm=frozen")
    model, batch = task.build_model().double().eval(), whole_batch(task, 10)
    _, gradients, buffers = plain_step(model, batch, [10])

    _, ours = engine_step(task, model, batch, Savings(recompute=("joint",)))

    assert_same_tensors(ours, gradients, 1e-12)
    assert_same_tensors(dict(model.named_buffers()), buffers, 0)


def test_recomputation_replays_dropout():
    task = task_for(CONFIG)
    model, batch = task.build_model().double(), whole_batch(task, 10)
    _, kept = engine_step(task, copy.deepcopy(model), batch)
    _, recomputed = engine_step(task, model, batch, Savings(recompute=tuple(blocks_in(model))))
    assert_same_tensors(recomputed, kept, 1e-13)


def test_dropout_follows_the_sample_and_not_the_replica():
    tasks = [
        task_for(CONFIG, "batch.norm=frozen", setting)
        for setting in ("batch.replicas=1", "batch.replicas=4", "model.dropout=0")
    ]
    state = tasks[0].build_model().state_dict()
    gradients = []
    for task in tasks:
        model = task.build_model()
        model.load_state_dict(state)
        gradients.append(engine_step(task, model.double(), whole_batch(task, 10))[1])
    assert relative_error(gradients[1], gradients[0]) < 1e-12
    assert relative_error(gradients[2], gradients[0]) > 1e-2


def test_a_later_update_sees_the_earlier_one_applied_to_the_whole_batch():
    task = Adversarial(
        task_for(CONFIG, "model.dropout=0", "batch.norm=frozen", "optim.name=sgd", "optim.weight_decay=0").config
    )
    model, batch = task.build_model().double().eval(), whole_batch(task, 10)
    plain, real = copy.deepcopy(model), batch_of(task, batch).totals["real"]
    (plain.critic(batch["target"].double()) - real).square().mean().backward()
    torch.optim.SGD(plain.critic.parameters(), lr=1e-2).step()
    plain.critic.requires_grad_(False).zero_grad()
    made = plain(batch["first"].double(), batch["second"].double())
    near = [(made[i].flatten()[: len(points)] - points).abs().mean() for i, points in enumerate(batch["points"])]
    ((plain.critic(made) - 1).square().mean() + torch.stack(near).mean()).backward()
    torch.optim.SGD(plain.parameters(), lr=1e-2).step()

    metrics, _ = engine_step(task, model, batch)

    assert {"critic_loss", "loss"} <= metrics.keys()
    assert_same_tensors(model.state_dict(), plain.state_dict(), 1e-12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.full])])
def test_offloaded_optimiser_state_gives_the_same_steps(device):
    class Dense(Adversarial):
        def loss(self, model, inputs, totals):
            return {"loss": model.critic(model(inputs["first"], inputs["second"])).square().sum() / totals["samples"]}

    task = Dense(task_for(CONFIG).config)
    model, batch = task.build_model().to(device, torch.float64), batch_of(task, whole_batch(task, 10))
    plain = Step(task, copy.deepcopy(model), Precision("fp64"), Savings(), World())
    ours = Step(
        task,
        model,
        Precision("fp64"),
        Savings(schedules=(Strategy(offload_idle=True), Strategy(1, offload_idle=True))),
        World(),
    )
    for _ in range(3):
        assert ours(batch) == pytest.approx(plain(batch), rel=1e-9)
    assert_same_tensors(model.state_dict(), plain.model.state_dict(), 1e-8)
    assert not ours.updates[1].optimizer.state[model.head.weight]["exp_avg"].untyped_storage().resizable()  # the pool's


def test_gradient_elements_are_clipped():
    task = task_for(CONFIG, "optim.clip_value=0.01")
    _, gradients = engine_step(task, task.build_model().double(), whole_batch(task, 10))
    assert max(gradient.abs().max() for gradient in gradients.values()) == 0.01


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.05), ("bf16", 0.2)])
def test_lower_precisions_only_round(precision, tolerance):
    torch.manual_seed(0)
    task = task_for(CONFIG)
    model, batch = task.build_model(), whole_batch(task, 10)
    _, exact = engine_step(task, copy.deepcopy(model).double(), batch)
    _, rounded = engine_step(task, model, batch, Savings(recompute=("joint",)), precision)
    assert tolerance / 1e4 < relative_error(rounded, exact) < tolerance


def test_an_fp16_overflow_repeats_the_batch_and_moves_the_statistics_once():
    task = task_for(CONFIG)
    model = task.build_model()
    step = Step(task, model, Precision("fp16"), Savings(), World())
    step.scalers[0] = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    before = model.head.weight.clone()

    step(batch_of(task, whole_batch(task, 10)))

    assert step.scalers[0].get_scale() < 2**24
    assert not torch.equal(model.head.weight, before)
    assert model.joint[1].num_batches_tracked == 1


def test_a_scale_that_has_grown_huge_does_not_overflow_the_gradient_s_norm():
    task = task_for(CONFIG)
    model = task.build_model().requires_grad_(False)
    model.gain = torch.nn.Parameter(torch.ones(4))  # in fp32, so that nothing lowers the scale
    task.loss = lambda model, inputs, totals: {"loss": model.gain.sum()}
    step = Step(task, model, Precision("fp16"), Savings(), World())
    step.scalers[0] = torch.amp.GradScaler("cpu", init_scale=2.0**80)
    batch = batch_of(task, whole_batch(task, 4))
    assert step(batch)["gradient_norm"] == 2 * len(batch.replicas)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_that_is_not_finite_changes_nothing(precision):
    task = task_for(CONFIG)
    model, batch = task.build_model(), whole_batch(task, 10)
    batch["first"][0] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(NotFinite):
        engine_step(task, model, batch, precision=precision)
    assert_same_tensors(model.state_dict(), before, 0)


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-9), ("fp16", 0.05), ("bf16", 0.2)])
def test_cuda_agrees_with_the_cpu(precision, tolerance):
    torch.manual_seed(0)
    task = task_for(CONFIG, "model.dropout=0")
    model, batch = task.build_model(), whole_batch(task, 10)
    _, expected = engine_step(task, copy.deepcopy(model).double(), batch)
    on_card = model.to("cuda", Precision(precision).dtype)
    _, actual = engine_step(task, on_card, batch, Savings(recompute=("joint",)), precision)
    assert relative_error(actual, expected) < tolerance


def test_a_gradient_that_no_scale_can_mend_leaves_the_scale_alone():
    task = task_for(CONFIG)
    model = task.build_model()
    model.head.weight.register_hook(lambda gradient: gradient * torch.nan)
    step = Step(task, model, Precision("fp16"), Savings(), World())
    with pytest.raises(NotFinite, match="gradient"):
        step(batch_of(task, whole_batch(task, 3)))
    assert step.scalers[0].get_scale() == 2**16
