"""`wrap(optimizer=)`: a loop whose optimiser's state waits in RAM, beside the plain loop, in float64."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn, optim

import onecard
from onecard.capture.specs import CPU, tensors_in
from onecard.planner.allocator import MIB, allocated
from onecard.runtime.state import device_state
from onecard.step import optimizers
from onecard.step.optimizers import state_of, state_tensors, weight_bytes
from tests.helpers import assert_same_tensors, guest_of

KINDS = {
    "Adadelta": {},
    "Adagrad": {"lr_decay": 0.1},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adamax": {},
    "ASGD": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
}
KERNELS = [(name, {"foreach": foreach}) for name in KINDS for foreach in (False, True)]
KERNELS += [(name, {"fused": True}) for name in ("Adam", "AdamW", "SGD")]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(optimizers, "_PIECE", 200)


def network(device, width=6, depth=2, dtype=torch.float64):
    torch.manual_seed(0)
    layers = (each for _ in range(depth) for each in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(*layers).to(device, dtype)


class Loop:
    """A network with its optimiser. It is wrapped if there are settings."""

    def __init__(self, model, make=optim.AdamW, **settings):
        self.model, self.optimizer = model, make(model.parameters())
        if settings:
            onecard.wrap(model, optimizer=self.optimizer, self_check=False, **settings)

    def loss(self):
        weight = self.model[0].weight
        x = torch.linspace(-1, 2, 4 * len(weight), dtype=weight.dtype).view(4, -1).to(weight.device)
        return self.model(x).sin().sum()

    def step(self, times=1):
        for _ in range(times):
            self.loss().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    @property
    def is_in_ram(self):
        """Whether all the state is in the pool, whose memory cannot be resized. That shows on the CPU too."""
        (found,) = {each.is_cpu and not each.untyped_storage().resizable() for each in state_tensors(self.optimizer)}
        return found


def pair(device, make=optim.AdamW):
    return Loop(network(device), make, offload="all"), Loop(network(device), make)


def assert_same(ours, plain):
    assert_same_tensors(ours.model.state_dict(), plain.model.state_dict(), 1e-12)
    actual, expected = (each.optimizer.state_dict() for each in (ours, plain))
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], rtol=1e-10, atol=1e-13, check_device=False)


@pytest.mark.parametrize(("name", "kernel"), KERNELS, ids=str)
def test_each_elementwise_optimiser_is_exact_and_is_counted_beforehand(name, kernel, device, small_pieces):
    ours, plain = pair(device, lambda given: getattr(optim, name)(given, lr=0.01, **KINDS[name], **kernel))
    counted = state_of(ours.optimizer).movable(ours.model[0].weight.device)
    assert_same(ours.step(3), plain.step(3))
    assert ours.is_in_ram
    assert state_of(ours.optimizer).in_ram == counted
    assert counted == sum(allocated(each.nbytes) for each in state_tensors(plain.optimizer))


@pytest.mark.parametrize("is_made_first", [True, False])
def test_schedulers_closures_hooks_and_clipping(is_made_first, device, small_pieces, recwarn):
    def run(**settings):
        loop, seen = Loop(network(device)), []
        wrap = lambda: settings and onecard.wrap(loop.model, optimizer=loop.optimizer, **settings)  # noqa: E731
        is_made_first or wrap()
        scheduler = optim.lr_scheduler.OneCycleLR(loop.optimizer, 0.1, total_steps=5)
        is_made_first and wrap()
        for register in (loop.optimizer.register_step_pre_hook, loop.optimizer.register_step_post_hook):
            register(lambda own, *_: seen.append(sum(each.sum().item() for each in own.param_groups[0]["params"])))

        def closure():
            loop.optimizer.zero_grad()
            (loss := loop.loss()).backward()
            nn.utils.clip_grad_norm_(loop.optimizer.param_groups[0]["params"], 0.1)
            return loss.item()

        for args, kwargs in [((closure,), {}), ((), {"closure": closure}), ((closure,), {})]:
            seen.append(loop.optimizer.step(*args, **kwargs))
            scheduler.step()
        return loop, seen

    (ours, actual), (plain, expected) = run(offload="all", self_check=False), run()
    assert_same(ours, plain)
    assert (actual, len(actual), ours.is_in_ram) == (pytest.approx(expected, rel=1e-12), 9, True)
    assert not [each for each in recwarn if "step()" in str(each.message)]


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_skips_the_same_steps(fused, device, small_pieces):
    loops = pair(device, lambda given: optim.Adam(given, fused=fused))
    for loop in loops:
        scaler = torch.amp.GradScaler(device)
        for factor in (1, torch.inf, 1):
            scaler.scale(loop.loss() * factor).backward()
            scaler.step(loop.optimizer), scaler.update(), loop.optimizer.zero_grad()
    assert_same(*loops)
    assert ({each["step"].item() for each in loops[0].optimizer.state.values()}, loops[0].is_in_ram) == ({2}, True)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_groups_that_are_added_and_parameters_that_are_idle_or_listed_twice(device, small_pieces):
    def make(given):
        first, bias, *_ = given
        return optim.Adam([{"params": [first, bias, first], "lr": 0.1}], foreach=False)

    ours, plain = pair(device, make)
    for loop in (ours.step(2), plain.step(2)):
        loop.model.zero_grad()
        loop.optimizer.add_param_group({"params": loop.model[2].parameters(), "weight_decay": 0.1})
        loop.step(2).model[0].bias.requires_grad_(False)
        loop.step(2)
    assert_same(ours, plain)
    assert ours.is_in_ram
    assert state_of(ours.optimizer).in_ram == 5 * 2 * allocated(1)  # as counted, with the first weight twice


def test_the_pool_for_activations_gives_way_whenever_the_state_grows():
    loop, pool = (
        Loop(network("cpu"), lambda given: optim.Adam([next(given)]), offload="all"),
        device_state(CPU).offloader.pool,
    )
    sizes = []
    for added in ([], [], [loop.model[0].bias]):
        loop.optimizer.add_param_group({"params": added})
        pool.reserve(MIB)
        sizes.append(loop.step() and pool.size >= MIB)
    assert sizes == [False, True, False]


def test_values_that_make_way_for_the_loop_leave_the_state_its_share_of_the_ram():
    loop = Loop(network("cpu", 64, 8), step="scheduled")
    state_of(loop.optimizer).offload(CPU)
    loss = loop.model(torch.ones(40, 64, dtype=torch.float64)).sum()
    backend = guest_of(loop.model).drivers[CPU].backend
    size, pool = 40 * 64 * 8, device_state(CPU).offloader.pool
    backend.budget = backend.budget._replace(host=state_of(loop.optimizer).in_ram + int(4.5 * size))
    backend.vacate()
    assert 3 * size <= pool.used <= pool.size <= 4.5 * size
    loss.backward()


def test_several_optimisers_and_one_that_two_models_share(device):
    def run(**settings):
        loop = Loop(network(device), lambda given: optim.Adam(list(given)[:3]))
        other = optim.SGD([loop.model[2].bias], 0.1, momentum=0.9)
        if settings:
            onecard.wrap(loop.model[0], optimizer=loop.optimizer, **settings)
            onecard.wrap(loop.model[2], optimizer=[loop.optimizer, other], **settings)
        for _ in range(2):
            loop.step(), other.step(), other.zero_grad()
        onecard.unwrap(loop.model[2])
        return loop.step()

    assert_same(ours := run(offload="all", self_check=False), run())
    assert ours.is_in_ram
    assert guest_of(ours.model[0]).drivers[ours.model[0].weight.device].backend.idle().size == 0


@pytest.mark.parametrize("settings", [{"offload": "all"}, {"card": "8GB"}])
def test_a_saved_state_resumes_with_or_without_wrap(settings, device, small_pieces):
    ours, plain = (each.step(2) for each in pair(device))
    kept, file = ours.optimizer.state_dict(), io.BytesIO()
    torch.save([ours.model.state_dict(), kept], file)
    ours.step()
    torch.testing.assert_close(kept["state"][0]["exp_avg"], plain.optimizer.state_dict()["state"][0]["exp_avg"].cpu())
    plain.step(2)
    for later in (Loop(network(device), **settings), Loop(network(device)), ours):
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        later.model.load_state_dict(weights), later.optimizer.load_state_dict(state)
        assert {type(each) for each in tensors_in(list(later.optimizer.state.values()))} == {torch.Tensor}
        assert_same(later.step(2), plain)
    assert (ours.is_in_ram, state_of(ours.optimizer).in_ram) == (True, 4 * 2 * allocated(1))


def test_copies_of_the_model_leave_the_optimiser_behind_and_unwrap_leaves_nothing(device):
    ours, plain = (each.step() for each in pair(device))
    twin = copy.deepcopy(ours.model)
    assert not guest_of(twin).optimizers
    onecard.unwrap(twin)
    assert ours.is_in_ram
    onecard.unwrap(ours.model)
    hooks = {name: len(each) for name, each in vars(ours.optimizer).items() if name.endswith("hooks")}
    assert (set(hooks.values()), vars(ours.optimizer).keys()) == ({0}, vars(plain.optimizer).keys())
    assert (ours.is_in_ram, {each.device.type for each in state_tensors(ours.optimizer)}) == (False, {device})
    assert not device_state(ours.model[0].weight.device).optimizers
    assert_same(ours.step(), plain.step())


def test_wrapping_again_keeps_the_optimiser_and_one_that_is_dropped_is_freed():
    ours, plain = (each.step() for each in pair("cpu"))
    onecard.wrap(ours.model, optimizer=ours.optimizer, offload="all")
    assert_same(ours.step(), plain.step())
    assert ours.is_in_ram
    dropped, ours.optimizer = weakref.ref(ours.optimizer), None
    assert (dropped(), len(device_state(CPU).optimizers)) == (None, 0)


def test_a_step_that_raises_leaves_the_optimiser_whole(small_pieces):
    ours, plain = (each.step() for each in pair("cpu"))
    for loop in (ours, plain):
        loop.model[2].weight.grad = torch.eye(6, dtype=torch.float64).to_sparse()
        with pytest.raises(RuntimeError, match="sparse"):
            loop.optimizer.step()
        loop.optimizer.zero_grad()
    assert_same(ours.step(), plain.step())
    assert ours.is_in_ram


class Decaying(optim.Adam):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] /= len(self.param_groups[0]["params"])


@pytest.mark.parametrize("make", [optim.Adafactor, Decaying])
def test_other_optimisers_are_counted_and_left_alone(make, small_pieces):
    ours, plain = (each.step(2) for each in pair("cpu", make))
    assert_same(ours, plain)
    size = sum(allocated(each.nbytes) for each in state_tensors(plain.optimizer))
    assert guest_of(ours.model).drivers[CPU].backend.fixed(None) == weight_bytes(ours.model) + size
    assert not ours.is_in_ram


def test_what_is_no_optimiser_is_refused():
    with pytest.raises(onecard.UserError, match="optimizer=type"):
        onecard.wrap(nn.Linear(1, 1), optimizer=optim.Adam)


def budgeted(monkeypatch, times):
    """Give wrapped models room for so many times a network's weights, and return that network."""
    model = network("cpu", 64, 8)
    budget = onecard.step.guest.card_budget("min", CPU)._replace(card=int(times * weight_bytes(model)))
    monkeypatch.setattr("onecard.step.guest.card_budget", lambda *_, **__: budget)
    return model


@pytest.mark.parametrize(("times", "momentum", "is_in_ram"), [(3.5, 0.9, False), (2.5, 0.9, True)])
def test_the_state_leaves_only_where_the_card_has_no_room(times, momentum, is_in_ram, monkeypatch):
    loop = Loop(budgeted(monkeypatch, times), lambda given: optim.SGD(given, momentum=momentum), host="1GB").step(3)
    assert (loop.is_in_ram, "optimiser's state" in str(loop.model)) == (is_in_ram, is_in_ram)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({"host": "0"}, "It would fit with 0.1 GiB of RAM"), ({"offload": "none"}, "memory.offload")],
)
def test_the_state_leaves_only_where_the_settings_allow_it(settings, advice, monkeypatch):
    loop = Loop(budgeted(monkeypatch, 3.5), **settings)
    with pytest.raises(onecard.UserError, match=f"does not fit.*{advice}"):
        loop.step()
    assert not state_of(loop.optimizer).in_ram


def test_a_model_that_is_refused_without_its_optimiser_is_told_of_the_keyword(monkeypatch):
    with pytest.raises(onecard.UserError, match=r"wrap\(optimizer=\)"):
        Loop(onecard.wrap(budgeted(monkeypatch, 3.5))).step()


def test_gradients_that_are_dropped_just_before_backward_need_no_second_place(monkeypatch):
    loop = Loop(budgeted(monkeypatch, 2.5), host="1GB")
    for _ in range(2):
        loss = loop.loss()
        loop.optimizer.zero_grad()
        loss.backward()
        loop.optimizer.step()
    assert all(trace.plan.fits for trace in guest_of(loop.model).traces)
    with pytest.raises(onecard.UserError, match="Gradients that were not set to None"):
        loop.loss().backward()


def test_backward_offloads_the_state_too(monkeypatch):
    ours, plain = Loop(budgeted(monkeypatch, 2.5)), Loop(network("cpu", 64, 8))
    backward = onecard.Backward(ours.model, lambda model: ours.loss(), (), ours.optimizer, ["memory.host=1GB"])
    for _ in range(2):
        backward(), ours.optimizer.step(), ours.optimizer.zero_grad()
    assert_same(ours, plain.step(2))
    assert ours.is_in_ram


def test_room_for_adam_is_left_only_for_a_model_that_learns():
    loop = Loop(onecard.wrap(network("cpu"), card="8GB"))
    average, size = Loop(copy.deepcopy(loop.step().model)), weight_bytes(loop.model)
    with torch.no_grad():
        average.loss()
    assert sorted(device_state(CPU).models.values()) == [size, 4 * size]
    average.model[0](torch.ones(6, dtype=torch.float64))
    assert list(device_state(CPU).models.values()) == [4 * size] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("fused", [None, True])
def test_the_card_never_holds_the_whole_state(fused, monkeypatch, stand_in):
    monkeypatch.setattr(optimizers, "_PIECE", MIB // 16)
    loop = Loop(network("cuda", 100, 24, torch.float32), lambda given: optim.Adam(given, fused=fused), offload="all")
    size = weight_bytes(loop.model)
    loop.loss().backward()
    gc.collect(), torch.cuda.reset_peak_memory_stats()
    before, pinned = torch.cuda.memory_allocated(), stand_in and stand_in.pinned
    loop.optimizer.step()
    loop.optimizer.load_state_dict(loop.optimizer.state_dict())
    loop.optimizer.step(), loop.optimizer.step()
    assert 0 < torch.cuda.max_memory_allocated() - before < size * 2 / 3
    assert state_of(loop.optimizer).in_ram == 2 * size
    assert not stand_in or stand_in.pinned == pinned


@pytest.mark.cuda
def test_a_model_that_moves_to_the_card_and_back_takes_its_state_along():
    ours, plain = pair("cpu")
    ours.model.cuda()[0](torch.ones(6, dtype=torch.float64, device="cuda"))  # the model itself may never be called
    assert state_of(ours.optimizer).in_ram
    ours.step(2).model.cpu()
    assert_same(ours.step(), plain.step(3))


@pytest.mark.cuda
def test_a_state_without_room_stays_in_ram_after_unwrap(capsys, caplog):
    loop = Loop(network("cuda", 1, 1), offload="all")
    loop.optimizer.add_param_group({"params": [large := torch.zeros(3 * MIB, device="cuda", requires_grad=True)]})
    large.grad = torch.zeros_like(large)
    loop.step(), torch.cuda.empty_cache(), torch.cuda.set_per_process_memory_fraction(0.0)
    onecard.unwrap(loop.model)
    assert {(each.is_cpu, each.untyped_storage().resizable()) for each in state_tensors(loop.optimizer)} == {
        (True, True)
    }
    assert "stays in RAM" in caplog.text + capsys.readouterr().err


@pytest.mark.full
def test_a_compiled_step(small_pieces):
    ours, plain = pair("cpu")
    for loop in (ours, plain):
        loop.optimizer.step = torch.compile(loop.optimizer.step, backend="eager")
    assert_same(ours.step(3), plain.step(3))
    assert ours.is_in_ram
