"""Wraps each of PyTorch's CUDA kernels, to give it values and to tell the driver what it reads and writes.

The real one still checks its arguments, allocates its results and chooses their strides. Then the CPU computes their
values into that memory.
"""

import functools
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.card import MODE
from tests.card.driver import library as driver
from tests.card.formulas import ON_THE_CPU

VALUES = MODE in ("values", "parts")
CPU = torch.device("cpu")
# These move no values, or the driver moves them.
UNTOUCHED = {
    "record_stream",
    "is_set_to",
    "set_",
    "resize_",
    "_local_scalar_dense",
    "_reshape_alias",
    "_efficientzerotensor",
    "view",
    "as_strided",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "_fused_sdp_choice",
    "_use_cudnn_ctc_loss",
    "_assert_async",
    "_cudnn_init_dropout_state",
}
# The size of the result depends on values, so the real kernel cannot run.
SIZED_BY_VALUES = {
    "nonzero",
    "masked_select",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "unique_dim_consecutive",
    "bincount",
    "equal",
    "repeat_interleave",
    "nms",
    "histc",
    "isin",
    "multinomial",
}
LAUNCH_FROM_COMPOSITES = {"copy_", "convolution_backward", "linalg_vector_norm", "_embedding_bag_dense_backward"}
state, libraries, installed = threading.local(), {}, set()
observers = []  # each is called with the operation, its arguments and its result


def on_card(x):
    return isinstance(x, torch.Tensor) and x.is_cuda and x.layout == torch.strided


def extent(x):
    span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    return torch._C._data_address(x) + x.storage_offset() * x.element_size(), span * x.element_size()


def alias(x):
    """The same memory as a CPU tensor. Taking it ends no copy-on-write, as a kernel's reading would not."""
    if isinstance(x, torch.device):
        return CPU
    if not on_card(x):
        return x
    if not x.numel() or x._is_zerotensor():
        return torch.zeros(x.shape, dtype=x.dtype)
    start, size = extent(x)
    storage = torch._C._construct_storage_from_data_pointer(start, CPU, size)
    result = torch.empty(0, dtype=x.dtype, device=CPU).set_(storage, 0, x.shape, x.stride())
    return result.conj() if x.is_conj() else result


def report_access(name, read, written):
    """Tell the driver of a kernel on the current stream. Both are trees of tensors."""
    stream = torch._C._cuda_getCurrentRawStream(0)
    for writes, tree in enumerate((read, written)):
        for x in filter(on_card, tree_leaves(tree)):
            driver.standin_access(stream, *extent(x), writes, name.encode())


def generator_like(given):
    """CUDA's generator is a seed and an offset, which only the real kernel advances."""
    generator = given or torch.cuda.default_generators[0]
    return hash((generator.initial_seed(), generator.get_offset())) % 2**32


def wrap(op, name, original):
    arguments = op._schema.arguments
    mutable = [
        (place, each.name) for place, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
    ]
    if "batch_norm" in name and "backward" not in name:  # their schemas do not say so
        mutable += [
            (place, each.name)
            for place, each in enumerate(arguments)
            if each.name.startswith("running") and not each.alias_info
        ]
    tensor_places = [place for place, each in enumerate(arguments) if str(each.type) == "Tensor"]
    takes_numbers = op._overloadname == "Tensor" and "Scalar" in op.overloadpacket.overloads()
    compute = ON_THE_CPU.get(name, op.overloadpacket if takes_numbers else op)
    is_random = torch.Tag.nondeterministic_seeded in op.tags

    def written(args, kwargs):
        return [
            x
            for x in tree_leaves([args[place] if place < len(args) else kwargs.get(key) for place, key in mutable])
            if x is not None
        ]

    def on_the_cpu(args, kwargs):
        targets = {id(x) for x in written(args, kwargs)}
        given = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), None)
        args, kwargs = tree_map(
            lambda x: None if x is given else alias(x).clone() if id(x) in targets else alias(x), (args, kwargs)
        )
        if not is_random:
            return compute(*args, **kwargs), written(args, kwargs)
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(generator_like(given))
        try:
            return compute(*args, **kwargs), written(args, kwargs)
        finally:
            torch.default_generator.set_state(before)

    def real(keys, args, kwargs):
        """Python's numbers arrive bare where the kernel wants a tensor. Only their type matters to it."""
        if numbers := [
            place for place in tensor_places if place < len(args) and isinstance(args[place], int | float | complex)
        ]:
            first = next(x for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            args = [
                torch.ones((), dtype=torch.result_type(first, x), device=CPU) if place in numbers else x
                for place, x in enumerate(args)
            ]
        return original.call_boxed(keys, *args, **kwargs)

    def kernel(keys, *args, **kwargs):
        is_nested = getattr(state, "busy", False)
        if is_nested and name not in SIZED_BY_VALUES:
            return real(keys, args, kwargs)
        state.busy = True
        driver.standin_wrapped(True)
        try:
            with (
                torch._C._DisableTorchDispatch(),
                torch._C.DisableTorchFunction(),
                torch._C._DisableAutocast(),
                torch.no_grad(),
            ):
                if VALUES:
                    with torch._C._AutoDispatchBelowADInplaceOrView():
                        values, changed = on_the_cpu(args, kwargs)
                if VALUES and name in SIZED_BY_VALUES and not mutable:
                    torch.cuda.current_stream().synchronize()
                    if is_random:
                        torch.rand(1, device="cuda")
                    return tree_map(lambda x: x.cuda() if isinstance(x, torch.Tensor) else x, values)
                result = real(keys, args, kwargs)
                for observe in observers:
                    observe(op, args, kwargs, result)
                targets = written(args, kwargs)
                report_access(name, (args, kwargs), (targets, result))
                if VALUES:
                    with torch._C._AutoDispatchBelowADInplaceOrView():
                        for x, value in (
                            *zip(tree_leaves(result), tree_leaves(values), strict=False),
                            *zip(targets, changed, strict=True),
                        ):
                            if isinstance(x, torch.Tensor) and value is not None and x.numel():
                                alias(x).copy_(value if value.numel() else 0)
                return result
        finally:
            state.busy = is_nested
            driver.standin_wrapped(is_nested)

    return kernel


def install():
    """Wrap the kernels that are registered by now. It is called again when CUDA starts, for torchvision's."""
    if not installed and not torch.cuda.is_initialized():
        torch.cuda._lazy_call(install)
    for full_name in set(torch._C._dispatch_get_all_op_names()) - installed:
        installed.add(full_name)
        space, name, overload = (*full_name.replace("::", ".").split("."), "default")[:3]
        if space not in ("aten", "torchvision") or name in UNTOUCHED or name.startswith("empty"):
            continue
        if name in LAUNCH_FROM_COMPOSITES or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            op = functools.reduce(getattr, (space, name, overload), torch.ops)
            with warnings.catch_warnings(action="ignore"):
                library = libraries.get(space) or libraries.setdefault(space, torch.library.Library(space, "IMPL"))
                library.impl(op, wrap(op, name, torch.library.get_kernel(op, "CUDA")), "CUDA", with_keyset=True)


def uninstall():
    for library in libraries.values():
        library._destroy()
    libraries.clear(), installed.clear()
