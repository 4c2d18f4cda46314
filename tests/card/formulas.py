"""CUDA's kernels that the CPU lacks, or that take other dtypes there, as formulas."""

import torch

aten = torch.ops.aten


def channels(v, x):
    return v.view(1, -1, *[1] * (x.dim() - 2))


def precise(x):
    return x if x.dtype == torch.float64 else x.float()


def others(x):
    return [0, *range(2, x.dim())]


def convolution(x, weight, padding, stride, dilation, groups, *_):
    return in_fp32(aten.convolution)(x, weight, None, stride, padding, dilation, False, [0], groups)


def transposed_convolution(x, weight, padding, extra, stride, dilation, groups, *_):
    return in_fp32(aten.convolution)(x, weight, None, stride, padding, dilation, True, extra, groups)


def depthwise_convolution(x, weight, _, bias, stride, padding, dilation):
    return in_fp32(aten.convolution)(x, weight, bias, stride, padding, dilation, False, [0], x.shape[1])


def assert_alike(dy, x):
    """SyncBatchNorm's kernels choose their code by the layout of one of the two, and check neither."""
    assert dy.dtype == x.dtype
    assert all(a == b or side == 1 for side, a, b in zip(x.shape, dy.stride(), x.stride(), strict=True))


def stats(x, eps):
    variance, mean = torch.var_mean(precise(x), others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def elemt(x, weight, bias, mean, invstd, eps):
    y = (precise(x) - channels(mean, x)) * channels(invstd if weight is None else invstd * weight, x)
    return y if bias is None else y + channels(bias, x)


def backward_reduce(dy, x, mean, invstd, weight, *_):
    assert_alike(dy, x)
    total, product = precise(dy).sum(others(x)), (precise(dy) * (x - channels(mean, x))).sum(others(x))
    return total, product, product * invstd, total


def backward_elemt(dy, x, mean, invstd, weight, total, product, count):
    assert_alike(dy, x)
    n = count.sum()
    centred = precise(dy) - channels(total / n, x) - (x - channels(mean, x)) * channels(invstd**2 * product / n, x)
    return centred * channels(invstd if weight is None else invstd * weight, x)


def attention(q, k, v, bias, dropout, causal, scale):
    assert not dropout, "the stand-in has no attention with dropout"
    return torch.nn.functional.scaled_dot_product_attention(
        *map(precise, (q, k, v)), bias if bias is None else precise(bias), 0.0, causal, scale=scale
    )


def attention_backward(dy, q, k, v, bias, causal, scale):
    q, k, v, dy = map(precise, (q, k, v, dy))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.mT * scale + (0 if bias is None else bias)
    p = (
        scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf) if causal else scores
    ).softmax(-1)
    dp = dy @ v.mT
    ds = p * (dp - (dp * p).sum(-1, keepdim=True))
    return ds @ k * scale, ds.mT @ q * scale, p.mT @ dy, ds


def in_fp32(op):
    """CUDA's kernels take half precision beside fp32, and the CPU's are slow in it."""
    return lambda *args, **kwargs: op(*(precise(x) if torch.is_tensor(x) else x for x in args), **kwargs)


def product(op):
    def compute(*args, out=None, **kwargs):
        result = in_fp32(op)(*args, **kwargs) if args[0].is_floating_point() else op(*args, **kwargs)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return compute


ON_THE_CPU = {
    **{name: product(getattr(aten, name)) for name in ("mm", "addmm", "bmm", "baddbmm")},
    "cudnn_convolution": convolution,
    "cudnn_convolution_transpose": transposed_convolution,
    "_conv_depthwise2d": depthwise_convolution,
    "conv_depthwise3d": depthwise_convolution,
    "convolution_backward": in_fp32(aten.convolution_backward),
    "cudnn_batch_norm": lambda x, *rest: aten.native_batch_norm(precise(x), *rest),
    "cudnn_batch_norm_backward": lambda x, dy, w, *rest: aten.native_batch_norm_backward(
        precise(dy), precise(x), w, *rest[:4], True, rest[4], [True] * 3
    ),
    "native_batch_norm_backward": in_fp32(aten.native_batch_norm_backward),
    "batch_norm_update_stats": lambda x, *rest: aten.batch_norm_update_stats(precise(x), *rest),
    "batch_norm_stats": stats,
    "batch_norm_elemt": elemt,
    "batch_norm_backward_reduce": backward_reduce,
    "batch_norm_backward_elemt": backward_elemt,
    "native_layer_norm": in_fp32(aten.native_layer_norm),
    "native_layer_norm_backward": in_fp32(aten.native_layer_norm_backward),
    "native_group_norm_backward": lambda dy, x, *rest: in_fp32(aten.native_group_norm_backward)(
        dy.contiguous(), x.contiguous(), *rest
    ),
    "_softmax": lambda x, dim, _: aten._softmax(precise(x), dim, False),
    "_log_softmax": lambda x, dim, _: aten._log_softmax(precise(x), dim, False),
    "_softmax_backward_data": lambda dy, y, dim, _: aten._softmax_backward_data(
        precise(dy), precise(y), dim, precise(y).dtype
    ),
    "_log_softmax_backward_data": lambda dy, y, dim, _: aten._log_softmax_backward_data(
        precise(dy), precise(y), dim, precise(y).dtype
    ),
    "log_sigmoid_backward": lambda dy, x, _: dy * (-x).sigmoid(),
    "_scaled_dot_product_flash_attention": lambda q, k, v, p=0.0, causal=False, *_, scale=None: attention(
        q, k, v, None, p, causal, scale
    ),
    "_scaled_dot_product_efficient_attention": lambda q, k, v, bias, _, p=0.0, causal=False, scale=None: attention(
        q, k, v, bias, p, causal, scale
    ),
    "_scaled_dot_product_flash_attention_backward": lambda dy, q, k, v, *rest, scale=None: attention_backward(
        dy, q, k, v, None, rest[7], scale
    ),
    "_scaled_dot_product_efficient_attention_backward": lambda dy, q, k, v, bias, *rest, scale=None: attention_backward(
        dy, q, k, v, bias, any(rest[6:]), scale
    ),
}
