"""Each private name of PyTorch's still does what `onecard/_torch.py` takes it to do, and no other file uses one."""

import ast
import logging
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from onecard import _torch as t
from onecard.runtime.inductor import settings
from tests.helpers import ROOT
from tests.test_layout import SOURCES

aten = torch.ops.aten
# Ours or Python's own, and operators, which tests/capture/test_table.py covers.
NOT_TORCH_S = (
    r"(self|cls|twin|super\(\)|os|sys|pickle|[A-Z]\w*(\(.*\))?|(.*\.)?aten)\._\w+|.*\._(replace|asdict|fields)"
)


def private_names(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-zA-Z]\w*(?<!__)", node.attr):
            name = ast.unparse(node)
            yield from [name] if name.startswith("Tensor.") or not re.fullmatch(NOT_TORCH_S, name) else []
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names)
            yield from (name for name in names if name.startswith("torch") and "._" in name)


def test_no_other_file_uses_a_private_name():
    assert len(list(private_names(SOURCES["onecard._torch"]))) > 50
    others = {module: list(private_names(text)) for module, text in SOURCES.items() if module != "onecard._torch"}
    assert {module: names for module, names in others.items() if names} == {}


def test_every_name_is_tried_here():
    tree, own = ast.parse(SOURCES["onecard._torch"]), (ROOT / "tests/test_torch.py").read_text(encoding="utf-8")
    names = {each.name for each in tree.body if isinstance(each, ast.FunctionDef)}
    for node in tree.body:
        if isinstance(node, ast.Assign):
            names |= {each.id for each in ast.walk(node.targets[0]) if isinstance(each, ast.Name)}
        elif isinstance(node, ast.ImportFrom) and "._" in node.module:
            names |= {each.asname or each.name for each in node.names}
    assert {name for name in names if name[0] != "_" and not re.search(rf"\bt\.{name}\b", own)} == {"F"}


def test_a_lazy_clone_shares_memory_until_a_write():
    copy = t.lazy_clone(x := torch.ones(4))
    assert (t.address_of(copy), t.is_copy_on_write(x), t.is_alias(x, copy)) == (t.address_of(x), True, False)
    x.data_ptr()
    assert (t.address_of(copy) == t.address_of(x), t.is_copy_on_write(x)) == (False, False)


def test_views_storages_and_layouts():
    view = (x := torch.arange(6.0))[2:]
    assert (t.base_of(view) is x, t.base_of(x), t.is_alias(x, view)) == (True, None, True)
    assert t.storage_address(view) == t.storage_address(x) != t.storage_address(x.clone())
    assert (t.has_storage(x), t.has_storage(x.to_sparse())) == (True, False)
    assert torch.equal(x.new_empty(0).set_(t.storage_at(x.data_ptr(), x.device, x.nbytes)), x)
    assert (t.is_dense(x.view(2, 3).T), t.is_dense(x[::2])) == (True, False)
    assert t.suggest_memory_format(torch.ones(2, 3, 4, 5).permute(0, 3, 1, 2)) is torch.channels_last
    t.foreach_add_([x], [x]), t.foreach_copy_([copy := torch.empty(6)], [x]), t.DATA.__set__(x, view)
    assert (copy.tolist(), x.tolist()) == ([0, 2, 4, 6, 8, 10], [4, 6, 8, 10])


def test_a_wrapper_subclass_has_no_memory_and_gets_every_operation():
    class Wrapper(torch.Tensor):
        __torch_function__ = t.DISABLED_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda cls, op, *_: torch.tensor(len(op.name())))

    x = t.make_wrapper_subclass(Wrapper, (2, 3), (1, 2), 0, None, torch.float16, torch.strided, torch.device("cpu"))
    assert (x.stride(), x.dtype, x.relu().item()) == ((1, 2), torch.float16, len("aten::relu"))


def test_setting_data_is_seen_if_a_subclass_takes_part():
    code = """
import torch, onecard._torch as t
class Wrapper(torch.Tensor):
    __torch_function__, __torch_dispatch__ = t.DISABLED_TORCH_FUNCTION, classmethod(print)
t.on_setting_data(lambda x, y: print(type(y).__name__))
torch.ones(1).data = torch.ones(1)
torch.ones(1).data = t.make_wrapper_subclass(Wrapper, (2,))
t.on_setting_data(lambda x, y: print(len(y)), of_any=True)
torch.ones(1).data = torch.ones(3)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == ["Wrapper", "3"]


def test_two_objects_can_swap_their_tensors():
    first, second = torch.ones(2, requires_grad=True).exp(), torch.zeros(3)
    t.swap_impls(first, second)
    assert (len(first), second.grad_fn.name()) == (3, "ExpBackward0")


def test_python_dispatch_can_be_turned_on_again():
    with Seen() as seen, t.excluding_keys(t.DispatchKeySet(t.DispatchKey.Python)):
        x = torch.ones(1)
        with t.whole_dispatcher():
            x.neg()
    assert seen.ops == [aten.neg.default]


def test_a_storage_counts_its_tensors_and_an_alias_shares_their_version():
    alias = (x := torch.ones(2)).detach()
    x.neg_()
    assert (t.use_count(storage := x.untyped_storage()), t.version_of(alias)) == (3, 1)
    del x
    assert t.use_count(storage) == 2


def test_an_address_can_be_refused():
    t.refuse_address(x := torch.ones(2))
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(x)


def test_subclasses_can_be_silenced_and_higher_order_operators_are_known():
    x = torch.ones(2).as_subclass(type("Own", (torch.Tensor,), {}))
    with t.no_subclass_functions():
        assert type(x + 1) is torch.Tensor
    assert (type(x + 1), isinstance(torch.ops.higher_order.cond, t.HigherOrderOperator)) == (type(x), True)


def test_writes_to_lists_are_seen_until_the_registration_is_dropped():
    seen, written, read = [], [torch.ones(2)], [torch.ones(2)]
    registration = t.before_writing("_foreach_add_", seen.extend)
    torch._foreach_add_(written, read)
    del registration
    torch._foreach_add_(written, read)
    assert ([each is written[0] for each in seen], written[0].tolist()) == ([True], [3, 3])


def test_accumulating_is_told_from_the_rest_of_backward():
    seen, leaf = [], torch.ones(2, requires_grad=True)
    (inner := leaf * 2).register_hook(lambda _: seen.append(t.is_accumulating()))
    leaf.register_post_accumulate_grad_hook(lambda _: seen.append(t.is_accumulating()))
    inner.sum().backward()
    assert seen == [False, True]


class Seen(t.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


class SeenFunctions(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("guard", "seen"),
    [(t.no_dispatch_modes, (0, 1)), (t.no_dispatch, (0, 1)), (t.no_function_modes, (1, 0)), (t.no_modes, (0, 0))],
)
def test_a_guard_hides_operations_from_modes(guard, seen):
    x = torch.ones(1)
    with Seen() as ops, SeenFunctions() as functions:
        assert t.dispatch_modes() == [ops]
        with guard():
            x.neg()
    assert (len(ops.ops), min(1, functions.count)) == seen


@pytest.mark.parametrize(
    "guard", [t.no_autocast, t.kernels_only, lambda: t.excluding_keys(t.DispatchKeySet(t.DispatchKey.AutocastCPU))]
)
def test_a_guard_turns_autocast_off(guard):
    with torch.autocast("cpu"), guard():
        assert torch.ones(1, 1).mm(torch.ones(1, 1)).dtype == torch.float32


def test_kernels_run_below_autograd():
    x = torch.ones(1, requires_grad=True)
    with t.kernels_only():
        x.neg_()
    assert (x._version, x.item()) == (0, -1)


def test_schemas_keys_and_composites():
    assert (t.schema_of(aten.add_.Tensor).is_mutable, t.schema_of(aten.add.Tensor).arguments[2].name) == (True, "alpha")
    assert t.dispatch_keys(torch.ones(1)).has(t.DispatchKey.CPU)
    assert "aten::softmax.int" in t.ops_registered_for("AutocastCUDA")
    assert (t.is_composite(aten.square.default), t.is_composite(aten.mm.default)) == (True, False)
    x = torch.ones(1)
    with Seen() as seen:
        t.call_composite(aten.square.default, x)
    assert seen.ops == [aten.pow.Tensor_Scalar]
    with t.scoped_library("onecard_trial", "DEF") as library:
        library.define("nothing() -> ()")
        assert "onecard_trial::nothing" in torch._C._dispatch_get_all_op_names()
    assert "onecard_trial::nothing" not in torch._C._dispatch_get_all_op_names()


def test_kernel_flags_follow_the_settings():
    before = t.kernel_flags()
    with torch.backends.cudnn.flags(enabled=not before[0], deterministic=not before[1]):
        assert t.kernel_flags()[:2] == (not before[0], not before[1])


def test_fake_tensors_and_their_logger():
    with t.FakeTensorMode():
        x = torch.ones(2**40)
    assert (type(x), t.is_fake(x), x.fake_device.type) == (t.FakeTensor, True, "cpu")
    assert sys.modules[t.FakeTensor.__module__].log is logging.getLogger(t.FAKE_LOGGER)


def test_trees():
    tree = {"a": [torch.ones(()), 2]}
    leaves, spec = t.tree_flatten(tree)
    assert (isinstance(spec, t.TreeSpec), spec.unflatten(leaves), t.tree_leaves(tree)) == (True, tree, leaves)
    assert (t.tree_map(int, tree), t.tree_map_only(int, str, tree)["a"][1]) == ({"a": [1, 2]}, "2")
    assert t.keystr(t.tree_flatten_with_path(tree)[0][1][0]) == "['a'][1]"


def test_backward_runs_the_highest_sequence_number_first_and_then_its_callbacks():
    x, order = torch.ones((), requires_grad=True), []
    first, second = x.clone().neg(), x.clone().exp()
    assert t.sequence_number(second.grad_fn)() == t.next_sequence_number() - 1
    t.set_sequence_number(second.grad_fn)(0)

    def note(*_):
        order.append((t.running_node().name(), t.in_backward(), t.backward_pass_id() >= 0))
        t.when_backward_ends(lambda: order.append("end"))

    first.grad_fn.register_prehook(note), second.grad_fn.register_prehook(note)
    (first + second).backward()
    assert order == [("NegBackward0", True, True), ("ExpBackward0", True, True), "end", "end"]
    assert not t.in_backward()


def test_what_is_running():
    found = []

    class Asking(nn.Module):
        def forward(self, x):
            found.append((t.has_saved_tensors_hooks(), t.in_func_transform(), t.is_exporting()))
            return x.exp()

    x, layer = torch.ones(2, requires_grad=True), Asking()
    layer(x), checkpoint(layer, x, use_reentrant=False), torch.vmap(layer)(x), torch.export.export(layer, (x,))
    assert found[:3] == [(False, False, False), (True, False, False), (False, True, False)]
    assert found[3][2]


def test_modules_and_optimisers():
    layer, frames = nn.BatchNorm2d(1), []
    assert (isinstance(layer, t.BatchNorm), isinstance(nn.InstanceNorm1d(1), t.NormBase)) == (True, True)
    assert issubclass(nn.ConvTranspose3d, t.ConvNd)
    assert t.buffers_of(layer)["running_mean"] is layer.running_mean
    layer.register_forward_pre_hook(lambda *_: frames.append(sys._getframe(1)), with_kwargs=True)
    layer.register_forward_hook(lambda *_: None, always_call=True)
    layer(torch.ones(2, 1, 1, 1))
    layer.register_full_backward_pre_hook(print), layer.register_full_backward_hook(print)
    assert all(getattr(layer, store) for store in t.HOOK_STORES + t.WATCHER_STORES)
    assert all(hasattr(nn.modules.module, f"_global{store}") for store in t.WATCHER_STORES)
    assert t.MODULE_CALL_VARIABLE in frames[0].f_code.co_freevars
    optimizer = torch.optim.SGD(layer.parameters())
    optimizer.register_step_pre_hook(print), optimizer.register_step_post_hook(print)
    assert all(getattr(optimizer, store) for store in t.OPTIMIZER_HOOK_STORES)
    assert t.DATA_PARALLEL_MARK in vars(layer._replicate_for_data_parallel())
    fsdp = (ROOT / torch.__file__).parent / "distributed/fsdp/_fully_shard/_fully_shard.py"
    assert t.FSDP_MARK in fsdp.read_text(encoding="utf-8")


@pytest.mark.parametrize("hide", [t.never_compiled, t.disable_dynamo])
def test_dynamo_stays_out(hide):
    graphs = []
    torch.compiler.reset()
    hidden = hide(lambda x: x.sin())
    for function in (hidden, lambda x: x.cos()):
        torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert ["cos" in graph.code for graph in graphs] == [True]


def test_compiled_code_is_told_from_other_code():
    def is_compiled(x):
        return x + bool(t.compiler_callback())

    with Seen():  # under which Dynamo skips the frame
        assert [each(torch.zeros(())) for each in (is_compiled, torch.compile(is_compiled, backend="eager"))] == [0, 1]


def test_the_cpu_says_whether_it_has_bf16():
    assert type(t.cpu_has_bf16()) is bool


def test_inductor_has_our_settings():
    """tests/runtime/test_fused.py runs the rest of it."""
    with settings():
        assert t.compiler_module("inductor.config").emulate_precision_casts
