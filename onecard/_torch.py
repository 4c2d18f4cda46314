"""Every private name of PyTorch's that we use, under a name that says what it is for.

PyTorch may change these in any release. `tests/test_torch.py` tries each, and checks that no other file uses one.
Most are plain aliases, since the recorder calls them for every operation.
"""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import (
    TreeSpec,
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
)

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

# Tensors and their memory

base_of = attrgetter("_base")  # of a view
version_of = attrgetter("_version")  # how often it has been changed in place
lazy_clone = torch._lazy_clone
has_storage, storage_address, is_alias = _C._has_storage, _C._storage_address, _C._is_alias_of
address_of = _C._data_address  # unlike `data_ptr`, it does not end copy-on-write
is_copy_on_write = _C._is_cow_tensor
refuse_address = _C._set_throw_on_mutable_data_ptr  # C++ code that asks for it then raises, and does not crash on null
storage_at = _C._construct_storage_from_data_pointer
swap_impls = _C._swap_tensor_impl  # of two Python objects, whatever else refers to them
make_wrapper_subclass = Tensor._make_wrapper_subclass
DATA = vars(_C.TensorBase)["data"]  # the property, which a subclass may override
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_


def use_count(storage: torch.UntypedStorage) -> int:
    """Return how many tensors refer to a storage, and one for the storage's own Python object."""
    return _C._storage_Use_Count(storage._cdata)


# The dispatcher

schema_of = attrgetter("_schema")
DispatchKey, DispatchKeySet, dispatch_keys = _C.DispatchKey, _C.DispatchKeySet, _C._dispatch_keys
excluding_keys = _C._ExcludeDispatchKeyGuard
ops_registered_for = _C._dispatch_get_registrations_for_dispatch_key
scoped_library = torch.library._scoped_library
dispatch_modes = _get_current_dispatch_mode_stack
no_dispatch_modes, no_dispatch = _disable_current_modes, _C._DisableTorchDispatch
no_function_modes, DISABLED_TORCH_FUNCTION = _C.DisableTorchFunction, _C._disabled_torch_function_impl
no_subclass_functions = _C.DisableTorchFunctionSubclass
HigherOrderOperator = torch._ops.HigherOrderOperator  # such as `cond`: an op that is given functions
no_autocast = _C._DisableAutocast
_FOR_GOOD = torch.library.Library("aten", "IMPL")
FAKE_LOGGER = "torch._subclasses.fake_tensor"


def is_composite(op: Any) -> bool:
    """Return whether an op only calls others, and has no kernel of its own."""
    if not _C._dispatch_has_kernel(op.name()):
        return False
    keys = (
        "CompositeImplicitAutograd",
        "CPU",
        "CUDA",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    )
    composite, *own = (_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    return composite and not any(own)


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a composite op as the ops that it calls."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def on_setting_data(watcher: Callable[[Tensor, Tensor], object], of_any: bool = False) -> None:
    """Have `watcher(x, y)` called before `x.data = y`: if one of the two has a `__torch_dispatch__`, or of any others.

    No mode sees that statement, but it first asks the dispatcher whether the two tensors are compatible.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    kernel = never_compiled(lambda x, y: (watcher(x, y), call_composite(op, x, y))[1])
    for key in ("AutogradCPU", "AutogradCUDA") if of_any else ("PythonTLSSnapshot",):
        _FOR_GOOD.impl(op, kernel, key)


def before_writing(names: str, watcher: Callable[[list[Tensor]], object]) -> torch.library.Library:
    """Have `watcher` called with the lists of tensors that ATen's ops of these names are about to change.

    Args:
        names: A regular expression.

    Returns:
        The registration, which ends when nothing refers to it.
    """
    library, below = torch.library.Library("aten", "IMPL"), _C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

    @never_compiled
    def kernel(op: Any, written: list[Any], keys: Any, *args: Any, **kwargs: Any) -> Any:
        watcher(tree_leaves([args[place] if place < len(args) else kwargs[name] for place, name in written]))
        return op.redispatch(keys & below, *args, **kwargs)

    for found in filter(
        None, map(re.compile(rf"aten::({names})(?:\.(\w+))?").fullmatch, _C._dispatch_get_all_op_names())
    ):
        op = getattr(getattr(torch.ops.aten, found[1]), found.groups()[-1] or "default")
        if written := [(place, x.name) for place, x in enumerate(op._schema.arguments) if x.is_write]:
            library.impl(op, partial(kernel, op, written), "BackendSelect", with_keyset=True)
    return library


@contextmanager
def no_modes() -> Iterator[None]:
    """Hide operations from every mode, ours and the user's."""
    with no_dispatch_modes(), no_function_modes():
        yield


@contextmanager
def whole_dispatcher() -> Iterator[None]:
    """Turn on again what a `__torch_dispatch__` or `torch.tensor` has turned off while it calls us, but autocast."""
    with (
        _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), DispatchKeySet.from_raw_repr(0)),
        no_autocast(),
    ):
        yield


@contextmanager
def kernels_only() -> Iterator[None]:
    """Run ops below autograd and autocast, which saw them when they were recorded."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        _C._AutoDispatchBelowADInplaceOrView(),
        no_autocast(),
        _C._DisableFuncTorch(),
    ):
        yield


def kernel_flags() -> tuple[Any, ...]:
    """Return the global settings by which a kernel computes."""
    precision = _C._get_fp32_precision_getter
    return (
        _C._get_cudnn_enabled(),
        _C._get_cudnn_deterministic(),
        precision("cuda", "conv"),
        precision("cuda", "matmul"),
        torch.get_default_dtype(),
    )


def cpu_has_bf16() -> bool:
    """Return whether the CPU has instructions for bf16, without which it is very slow."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


# Autograd

backward_pass_id = _C._current_graph_task_id  # -1 outside one
running_node = _C._current_autograd_node
next_sequence_number = torch.autograd._get_sequence_nr  # of this thread's next node. Backward runs the highest first.
sequence_number, set_sequence_number = attrgetter("_sequence_nr"), attrgetter("_set_sequence_nr")  # a node's methods
when_backward_ends = torch.autograd.Variable._execution_engine.queue_callback


def in_backward() -> bool:
    """Return whether autograd is running a backward pass on this thread."""
    return backward_pass_id() != -1


def is_accumulating() -> bool:
    """Return whether autograd is adding to a leaf's `.grad`."""
    return hasattr(running_node(), "variable")


def has_saved_tensors_hooks() -> bool:
    """Return whether hooks pack what autograd saves, as they do under `torch.utils.checkpoint`."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def in_func_transform() -> bool:
    """Return whether `torch.func.vmap`, `grad` or the like is running."""
    return _C._functorch.peek_interpreter_stack() is not None


# Modules and optimisers

BatchNorm = nn.modules.batchnorm._BatchNorm
NormBase = nn.modules.batchnorm._NormBase
ConvNd = nn.modules.conv._ConvNd
buffers_of = attrgetter("_buffers")  # the dict itself
# Where a module keeps the hooks that `wrap` adds, and all hooks that watch it. PyTorch has global ones of the latter.
HOOK_STORES = "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_always_called"
WATCHER_STORES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
OPTIMIZER_HOOK_STORES = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
DATA_PARALLEL_MARK, FSDP_MARK = "_is_replica", "_is_fsdp_managed_module"  # attributes that those give a module
MODULE_CALL_VARIABLE = "forward_call"  # by which the frame that runs a module's hooks is known

# The compiler

disable_dynamo = torch._disable_dynamo  # unlike `torch.compiler.disable`, it does not import Dynamo
compiler_callback = _C._dynamo.eval_frame.get_eval_frame_callback  # None outside `torch.compile`


def never_compiled(function: F) -> F:
    """Keep `torch.compile` out of a function and all that it calls, at no cost for each call."""
    frames = _C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


def is_exporting() -> bool:
    """Return whether `torch.export` is running. In torch 2.11, Dynamo takes the public function to be always true."""
    return torch.compiler._is_exporting_flag


def compiler_module(name: str) -> Any:
    """Import a module of Inductor, Dynamo or AOTAutograd, such as `inductor.config`. That takes seconds."""
    return importlib.import_module(f"torch._{name}")
