"""`wrap` inside other people's training code, equal to the same run without it; and where it is refused."""

import copy
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import onecard
from examples.triplet_loop import batch_hard_triplet, batches, network
from tests.helpers import TORCHRUN, assert_same_tensors, finish, gradients_of, relative_error, start
from tests.wrap.test_examples import in_chunks


def chunked(model):
    return onecard.wrap(model, chunk=4)


def as_it_is(model):
    return model


def trained(model, seed=0):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for images, labels in batches(seed):
        batch_hard_triplet(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name.replace("_orig_mod.", ""): each for name, each in model.state_dict().items()}


def assert_same_run(run, tolerance=1e-9, networks=1):
    """`run` takes the function that wraps, and returns tensors by name."""
    with in_chunks(networks):
        actual = run(chunked)
    assert_same_tensors(actual, run(as_it_is), tolerance)


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    reset = module.state.AcceleratorState._reset_state  # or a test would keep the precision of the one before
    reset(reset_partial_state=True)
    yield module
    reset(reset_partial_state=True)


@pytest.mark.parametrize("wraps_first", [True, False])
def test_accelerate_s_mixed_precision(accelerate, wraps_first):
    """Chunks round otherwise, so the yardstick is how far bf16 moves the plain gradient."""
    accelerator, (images, labels) = accelerate.Accelerator(mixed_precision="bf16", cpu=True), batches()[0]

    def gradients(prepare):
        model, dtypes = prepare(network().float()), []
        model[3].register_forward_hook(lambda module, inputs, result: dtypes.append(result.dtype))
        for _ in range(2):
            accelerator.backward(F.cross_entropy(logits := model(images.float()), labels))
        assert logits.dtype == torch.float32
        return gradients_of(model), dtypes

    with in_chunks():
        actual, dtypes = gradients(
            lambda model: accelerator.prepare(chunked(model)) if wraps_first else chunked(accelerator.prepare(model))
        )
    (expected, _), (in_fp32, _) = gradients(accelerator.prepare), gradients(as_it_is)
    assert dtypes == [torch.bfloat16] * 2
    assert relative_error(actual, expected) < relative_error(in_fp32, expected)


def test_accelerate_s_accumulation_and_clipping(accelerate):
    def run(wrap):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), wrap(network())
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for images, labels in 2 * batches():
            with accelerator.accumulate(model):
                accelerator.backward(batch_hard_triplet(model(images), labels))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
        return accelerator.get_state_dict(model)

    assert_same_run(run)


@pytest.mark.usefixtures("accelerate")
@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_evaluates_saves_and_resumes(bf16):
    transformers = pytest.importorskip("transformers")
    from examples import trainer

    dtype = torch.float32 if bf16 else torch.float64
    samples = [each | {"pixel_values": each["pixel_values"].to(dtype)} for each in trainer.samples()]

    def run(wrap):
        options = {"max_steps": 3, "save_steps": 2, "optim": "sgd", "learning_rate": 0.01, "report_to": "none"}
        arguments = transformers.TrainingArguments(wrap.__name__, use_cpu=True, bf16=bf16, **options)
        for checkpoint in (None, True):
            own = transformers.Trainer(model := wrap(trainer.network().to(dtype)), arguments, train_dataset=samples)
            own.train(resume_from_checkpoint=checkpoint and f"{wrap.__name__}/checkpoint-2")
        return model.state_dict() | {"logits": torch.from_numpy(own.predict(samples).predictions)}

    assert_same_run(run, 3e-2 if bf16 else 1e-9, networks=2)


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_a_whole_lightning_module(precision):
    """Lightning calls `training_step` and not `forward`, validates in inference mode, and pickles its checkpoints."""
    lightning = pytest.importorskip("lightning")
    dtype = torch.float64 if precision == "64-true" else torch.float32

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network().to(dtype)

        def training_step(self, batch):
            return F.cross_entropy(self.network(batch[0].to(dtype)), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(wrap):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", precision=precision, max_epochs=2, **quiet)
        trainer.fit(wrap(Classifier()), *[DataLoader(batches(), batch_size=None)] * 2)
        stored = torch.load(trainer.checkpoint_callback.best_model_path)
        return stored["state_dict"] | {"loss": trainer.callback_metrics["loss"]}

    assert_same_run(run, 1e-9 if precision == "64-true" else 1e-2)


@pytest.mark.parametrize("layer", [nn.GroupNorm(2, 16), nn.ChannelShuffle(2)], ids=str)
def test_channels_last_gives_dropout_the_same_mask(layer):
    def run(wrap):
        (model := network())[2] = nn.Sequential(copy.deepcopy(layer).double(), nn.Dropout())
        return trained(wrap(model.to(memory_format=torch.channels_last)))

    assert_same_run(run)


def _ddp_process():
    def run(wrap, **options):
        model = network()
        if options.get("find_unused_parameters"):
            model.unused = nn.Parameter(torch.ones(1, dtype=torch.float64))
        model = DistributedDataParallel(wrap(model), **options)
        if options.get("static_graph"):  # which cannot begin under no_sync
            return trained(model, dist.get_rank())
        images, labels = batches(10 + dist.get_rank())[0]
        with model.no_sync():
            batch_hard_triplet(model(images), labels).backward()
        return trained(model, dist.get_rank())

    dist.init_process_group("gloo")
    for option in ("gradient_as_bucket_view", "find_unused_parameters", "static_graph"):
        assert_same_run(lambda wrap, option=option: run(wrap, bucket_cap_mb=0.001, **{option: True}))
    dist.destroy_process_group()


@pytest.mark.full
def test_two_ddp_processes_with_accumulation_and_each_option():
    finish(start(*TORCHRUN, "--nproc-per-node=2", "-m", __name__))


class Compiler:
    """A backend of `torch.compile` that counts its graphs and their calls."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def counted(*args):
            self.calls += 1
            return compiled(*args)

        return counted


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, images):
        return F.normalize(self.layers(images))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8, dtype=torch.float64)

    def forward(self, x):
        return x + 0.1 * self.layer(x).tanh()


def _compiled_in_place(model, backend):
    model.compile(backend=backend)
    return model


ORDERS = {
    "compile(wrap)": lambda model, wrap, backend: torch.compile(wrap(model), backend=backend),
    "wrap(compile)": lambda model, wrap, backend: wrap(torch.compile(model, backend=backend)),
    "in place": lambda model, wrap, backend: _compiled_in_place(wrap(model), backend),
    "a part": lambda model, wrap, backend: torch.compile(nn.Sequential(wrap(model), nn.Tanh()), backend=backend),
}


@pytest.mark.parametrize("build", [network, Embedder])
@pytest.mark.parametrize("order", ORDERS)
def test_torch_compile_in_chunks(order, build):
    assert_same_run(lambda wrap: trained(ORDERS[order](build(), wrap, Compiler())))


@pytest.mark.parametrize("order", ORDERS)
def test_a_plain_step_that_fits_is_compiled(order):
    model = ORDERS[order](Embedder(), lambda model: onecard.wrap(model, card="8GB"), compiler := Compiler())
    actual, compiler.calls = trained(model), 0
    assert_same_tensors(actual, trained(ORDERS[order](Embedder(), as_it_is, "eager")))
    if torch.__version__ < "2.12":
        pytest.skip("there, Dynamo never compiles code that it has first met under a dispatch mode")
    model(batches()[0][0])
    assert 1 <= compiler.calls <= 2


@pytest.mark.parametrize("settings", [{"chunk": 4}, {"card": "8GB"}], ids=["in chunks", "plain"])
def test_a_compiled_function_that_calls_a_part_keeps_the_settings(settings):
    """As a compiled `training_step` does."""

    def gradients(compile):
        model = onecard.wrap(Embedder(), replicas=2, **settings)
        loss = compile(lambda images: model.layers(images).sin().sum())
        for images, _ in batches():
            loss(images).backward()
        return gradients_of(model)

    with in_chunks() if "chunk" in settings else nullcontext():
        actual = gradients(torch.compile(backend=Compiler()))
    assert_same_tensors(actual, gradients(as_it_is))


def test_a_graph_break_inside_the_model():
    def run(wrap):
        (model := Embedder()).layers[2].register_forward_hook(lambda *_: torch._dynamo.graph_break())
        return trained(torch.compile(wrap(model), backend=Compiler()))

    assert_same_run(run)
    assert_same_tensors(run(lambda model: onecard.wrap(model, card="8GB")), run(as_it_is))
    assert_same_run(run)  # so that call has ended


def test_blocks_that_are_compiled_one_by_one_share_their_graph():
    def run(wrap):
        model, compiler = wrap(nn.Sequential(network(), *(Residual() for _ in range(10)))), Compiler()
        for block in model[1:]:
            block.compile(backend=compiler)
        weights = trained(model)
        assert compiler.graphs <= 1
        return weights

    assert_same_run(run)
    assert_same_tensors(run(lambda model: onecard.wrap(model, card="8GB")), run(as_it_is))


def test_a_full_graph_is_refused():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Leave out fullgraph=True"):
        trained(torch.compile(chunked(Embedder()), backend=Compiler(), fullgraph=True))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_that_of_the_plain_model(strict):
    images = batches()[0][0]
    exported = torch.export.export(chunked(Embedder()).eval(), (images,), strict=strict)
    torch.testing.assert_close(exported.module()(images), Embedder().eval()(images))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_copy_is_wrapped_and_trains_alone(compiles):
    model, plain = chunked(Embedder()), Embedder()
    before, _ = copy.deepcopy(trained(model)), trained(plain)
    twin = copy.deepcopy(model)
    with in_chunks():
        assert_same_tensors(trained(torch.compile(twin, backend=Compiler()) if compiles else twin), trained(plain))
    assert "chunks of 4" in repr(twin)
    assert_same_tensors(model.state_dict(), before, 0)
    assert b"onecard" not in pickle.dumps(onecard.unwrap(twin))


@pytest.mark.parametrize("make", [network, lambda: torch.fx.symbolic_trace(network())], ids=["module", "GraphModule"])
def test_a_model_that_is_saved_whole_needs_no_onecard_and_is_the_plain_one(make):
    trained(model := chunked(make()))
    for each in (model, copy.deepcopy(model)):
        torch.save(each, file := io.BytesIO())
        assert b"onecard" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert vars(loaded).keys() == vars(make()).keys()
    assert_same_tensors(loaded.state_dict(), model.state_dict(), 0)


def test_the_state_dict_is_that_of_the_plain_model():
    model, plain = chunked(network()), network()
    assert list(trained(model)) == list(plain.state_dict())
    torch.save(model.state_dict(), "weights.pt")
    plain.load_state_dict(torch.load("weights.pt", weights_only=True))
    model.load_state_dict(plain.state_dict())
    assert_same_tensors(trained(model), trained(plain))


@pytest.fixture
def mesh():
    """Of this one process, so nothing is sent."""
    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model, mesh: chunked(fully_shard(model, mesh=mesh)),
        lambda model, mesh: fully_shard(chunked(model), mesh=mesh),
        lambda model, mesh: (chunked(model), fully_shard(model[3], mesh=mesh))[0],
        lambda model, mesh: fully_shard(nn.Sequential(chunked(model)), mesh=mesh),
        lambda model, mesh: distribute_module(chunked(model), mesh),
    ],
    ids=["before", "after", "a layer", "its parent", "DTensor"],
)
def test_sharded_weights_are_refused(mesh, prepare):
    with pytest.raises(onecard.UserError, match=r"FSDP.*DTensor.*DistributedDataParallel"):
        prepare(network(), mesh)(batches()[0][0])
    assert_same_run(lambda wrap: trained(wrap(network())))


class OnMps(torch.Tensor):
    """It only says where it is, since most machines have no such device."""

    device = torch.device("mps", 0)


@pytest.mark.parametrize("moves_first", [True, False])
def test_mps_is_refused(moves_first):
    def first_call():
        model = nn.Linear(2, 2, bias=False) if moves_first else chunked(nn.Linear(2, 2, bias=False))
        model.weight = nn.Parameter(model.weight.detach().as_subclass(OnMps))
        return chunked(model) if moves_first else model(torch.ones(2, 2))

    with pytest.raises(onecard.UserError, match=r"on mps.*onecard\.unwrap"):
        first_call()


@pytest.mark.parametrize(
    "use",
    [lambda model: chunked(nn.DataParallel(model)), lambda model: chunked(model)._replicate_for_data_parallel()(None)],
    ids=["wrapped", "a replica"],
)
def test_data_parallel_is_refused(use):
    with pytest.raises(onecard.UserError, match=r"nn\.DataParallel.*replicas=.*DistributedDataParallel"):
        use(network())


def test_data_parallel_without_replicas_works():
    """With one card or none it calls the model itself."""
    assert_same_run(lambda wrap: trained(nn.DataParallel(wrap(network()), [0])))


if __name__ == "__main__":
    _ddp_process()
