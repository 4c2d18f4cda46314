"""What we know of each operator, in one table.

    >>> facts_of("relu_").fuses_as
    'pointwise'

An operator that is not listed is still exact. It is cut like any pointwise one if PyTorch tags it so, and otherwise it
runs on the whole batch and is never fused. To teach onecard an operator, give it a row of its own, or add its name to
a row that is true of it. `docs/code.md` goes through an example.

A few operators are recorded as several others, such as BatchNorm as its parts. Those are in `decompositions.py`.
"""

import re
from functools import cache
from typing import Literal, NamedTuple

from onecard.capture import axes
from onecard.capture.axes import AxisRule


class Facts(NamedTuple):
    """One row of the table."""

    # Cutting it
    axes: AxisRule | None = None  # along which axes it can be cut without a halo
    stencil: str | None = None  # how it runs on a tile with a halo, by a name in `stencils/__init__.py`
    samples_in: int | None = None  # for a layer at which the search for the batch's axis starts: the input that has it
    is_norm: bool = False  # a part of BatchNorm, so all axes of its first input after the second are spatial

    # Recording it
    runs_now: bool = False  # it hides a write, checks the data or is sized by it, or its result is no plain tensor
    starts_recording: bool = False  # it saves so much for backward that it is recorded even if its result is small
    is_fill: bool = False  # it makes a tensor of one number
    layout_of: int | None = None  # the input whose layout its result has on the CPU, if its miniature cannot show that
    trusts_strides: bool = False  # its kernel would misread any strides but the recorded ones

    # Planning it
    # Only if Inductor writes code of its own for it. Otherwise it may call ATen, in buffers that no plan has counted.
    fuses_as: Literal["pointwise", "reduction"] | None = None
    compares: bool = False  # so a value that is recomputed with another rounding may change its result
    selects: bool = False  # its backward pass looks for the input that equals its result
    saves_nothing: bool = False  # for backward
    passes_gradient_on: bool = False  # its backward pass computes nothing
    launches: int = 1  # kernels on a card
    passes: tuple[int, ...] = ()  # how often those read each tensor, where that is not once


_POINTWISE = Facts(axes.pointwise)
_FUSED = _POINTWISE._replace(fuses_as="pointwise")
_NORM_PART = Facts(axes.batch_norm_part, is_norm=True, fuses_as="pointwise")

# Each word is a regular expression for whole names, without the `_` that marks a change in place. The first row counts.
TABLE: dict[str, Facts] = {
    # Pointwise
    "add clone": _FUSED._replace(saves_nothing=True, passes_gradient_on=True),
    "sub _to_copy": _FUSED._replace(saves_nothing=True),
    "eq ne [gl][te]": _FUSED._replace(compares=True),
    """
    rsub mul div neg abs sgn sign reciprocal r?sqrt pow exp log log1p sin cos erf lerp addcmul addcdiv
    clamp(_min|_max)? maximum minimum where masked_fill (logical|bitwise)_(and|or|not) native_dropout_backward relu
    (threshold|sigmoid|tanh|silu|gelu|elu|mish|softplus|leaky_relu|hardswish|hardtanh)(_backward)? hardsigmoid
    """: _FUSED,
    # ATen's hardsigmoid_backward rounds 1/6 to float32 even in float64, so fused code would differ from it.
    """
    hardsigmoid_backward floor_divide complex polar (hardshrink|softshrink|_prelu_kernel)(_backward)? celu
    log_sigmoid_(forward|backward)
    """: _POINTWISE,
    "copy": _POINTWISE._replace(saves_nothing=True, passes=(0,)),
    "fill zero": _POINTWISE._replace(passes=(0,)),
    "(zeros|ones|full)_like new_(zeros|ones|full)": Facts(is_fill=True, passes=(0,)),
    "zeros ones full (new_)?empty(_like|_strided|_permuted)?": Facts(is_fill=True),
    # Losses
    "(mse|smooth_l1|huber|soft_margin)_loss(_backward)? binary_cross_entropy(_with_logits|_backward)?": Facts(
        axes.pointwise_loss
    ),
    "nll_loss(2d)?_(forward|backward)": Facts(axes.nll_loss),
    # Reductions
    "sum mean": Facts(axes.reduction, fuses_as="reduction", saves_nothing=True),
    "a?(max|min)": Facts(axes.reduction, selects=True),
    "(nan)?median index_reduce": Facts(selects=True),
    "nansum arg(max|min) any all prod logsumexp (var|std)(_mean)? linalg_vector_norm norm": Facts(axes.reduction),
    # Along some axes, and by index
    """
    cumsum cumprod logcumsumexp _(log_|safe_)?softmax(_backward_data)? slice_scatter sort topk flip roll
    glu(_backward)? gather scatter(_add)?
    """: Facts(axes.along_dims),
    "scatter_reduce": Facts(axes.along_dims, selects=True),
    "index_select index_add": Facts(axes.by_index),
    "(_unsafe_)?index(_put)? _index_put_impl": Facts(axes.index),
    "embedding": Facts(axes.embedding, samples_in=1, starts_recording=True),
    "embedding_dense_backward": Facts(axes.embedding_backward),
    # Moving values. `view` and `write_view` are ours, in `operators.py`.
    "view": Facts(stencil="view"),
    "write_view": Facts(stencil="write_view"),
    "cat": Facts(axes.cat, "cat", saves_nothing=True),
    "stack": Facts(axes.new_axis, saves_nothing=True),
    "select_backward": Facts(axes.new_axis),
    "slice_backward": Facts(axes.along_dims, "slice_backward"),
    "repeat": Facts(axes.repeat),
    "pixel_(un)?shuffle": Facts(axes.pixel_shuffle),
    "channel_shuffle": Facts(axes.by_sample, layout_of=0),
    "im2col col2im tri[lu]": Facts(axes.by_sample_if_batched),
    "constant_pad_nd": Facts(axes.pad, "padding"),
    "(reflection|replication)_pad1d(_backward)?": Facts(axes.by_sample, "resampling"),
    "(reflection|replication)_pad[23]d": Facts(axes.by_sample, "resampling", layout_of=0),
    "(reflection|replication)_pad[23]d_backward": Facts(axes.by_sample, "resampling", layout_of=1),
    # Products
    "mm bmm": Facts(axes.product, samples_in=0),
    "mv dot": Facts(axes.product),
    "addmm": Facts(axes.product_with_bias, samples_in=1),
    "baddbmm": Facts(axes.product_with_bias),
    "convolution(_backward)?": Facts(axes.convolution, "convolution", samples_in=0),
    "_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?(_backward)?": Facts(
        axes.attention, samples_in=0, trusts_strides=True
    ),
    "_scaled_dot_product_.*": Facts(samples_in=0, trusts_strides=True),
    "_cdist_forward": Facts(axes.by_sample_if_batched, trusts_strides=True),
    "_cdist_backward": Facts(trusts_strides=True),
    # Pooling and resizing
    "max_pool[23]d_with_indices": Facts(axes.by_sample, "max_pool"),
    "max_pool[23]d_with_indices_backward": Facts(axes.by_sample, "max_pool_backward"),
    r"_?upsample_\w+ (_adaptive_)?avg_pool[23]d(_backward)?": Facts(axes.by_sample, "resampling"),
    """
    (adaptive_)?(avg|max)_(un)?pool[23]d(_backward)? grid_sampler_[23]d(_backward)? cudnn_grid_sampler(_backward)?
    """: Facts(axes.by_sample),
    # Normalisation. The parts of BatchNorm are ours, in `norm.py`, and the eager step's kernels are only counted.
    "chunk_moments": _NORM_PART._replace(fuses_as="reduction", samples_in=0, saves_nothing=True),
    "statistics": _FUSED._replace(saves_nothing=True, launches=5),
    "normalise input_gradient": _NORM_PART,
    "frozen_norm": _NORM_PART._replace(samples_in=0),
    "gradient_sums": _NORM_PART._replace(fuses_as="reduction"),
    "(native|cudnn)_batch_norm": Facts(runs_now=True, launches=3, passes=(2,)),
    "native_batch_norm_backward": Facts(runs_now=True, launches=2, passes=(2, 2)),
    "native_layer_norm": Facts(axes.layer_norm, samples_in=0, starts_recording=True),
    "native_layer_norm_backward": Facts(axes.layer_norm, launches=2, passes=(2, 2)),
    "_fused_rms_norm(_backward)?": Facts(axes.layer_norm),
    "native_group_norm": Facts(
        axes.group_norm, samples_in=0, starts_recording=True, layout_of=0, trusts_strides=True, launches=3, passes=(2,)
    ),
    "native_group_norm_backward": Facts(axes.group_norm, layout_of=1, trusts_strides=True, launches=4, passes=(2, 2)),
    # The trainer's dropout mask
    "keep_mask": Facts(axes.by_sample, starts_recording=True),
    # What cannot wait
    """
    .*batch_norm.* .*rnn.* .*ctc_loss.* .*embedding_bag.* .*linalg_.* lift_fresh.* .*_foreach.* .*pin_m.* .*nms.*
    resize.* set set_.* (_make_per_.*_|_empty_.*)?quantize.* _efficientzerotensor
    """: Facts(runs_now=True),
}


@cache
def facts_of(name: str) -> Facts:
    """Return the row of an operator, by its name without the overload, as in `add_`."""
    name = name.removesuffix("_")
    return next((facts for words, facts in TABLE.items() if re.fullmatch("|".join(words.split()), name)), Facts())
