"""The rules that say along which axes an operation can be cut. `table.py` gives each operator its rule.

As in einsum, each axis of each tensor has a label, and axes with one label are cut alike. An axis without a label is
needed whole. A result that lacks the label is merged from the chunks' parts. For a product of matrices:

    Axes(inputs=["ik", "kj"], outputs=["ij"], merge=Merge.SUM)

So it can be cut along i or j, or along k if the parts are then added. An operation without a rule needs the whole
batch, so the chunks join before it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch

from onecard.capture.specs import TensorSpec

AxisLabels = Sequence[Hashable | None]  # of a tensor's first axes
Specs = Sequence[TensorSpec]
GROUPS, _ROWS, _COLUMNS = "groups", "rows", "columns"
IN_BLOCKS = GROUPS, _ROWS, _COLUMNS  # axes of unequal lengths, cut into as many blocks
_POINTWISE_CONVOLUTION = {"stride": 1, "padding": 0, "output_padding": 0}
_LITTLE = 4  # a tensor has at least this many times what its indices pick
_NONE, _MEAN = 0, 1  # in the `reduction` argument of ATen's losses


class Merge(Enum):
    """How the chunks' parts of a result make the whole."""

    SUM = "add them"
    MEAN = "add them, weighted by their samples"
    MOMENTS = "pool their means and variances"
    NORM = "take the root of their squares' sum"
    MAX = "take the largest"
    MIN = "take the smallest"
    ANY = "take any one"
    GATHER = "put each in its place"


class Axes(NamedTuple):
    """The labels of an operation's tensors, and how a result that lacks the cut label is merged."""

    inputs: Sequence[AxisLabels]
    outputs: Sequence[AxisLabels]
    merge: Merge | None = None
    is_averaged: bool = False  # whether the results are divided by the number of samples that the kernel sees


# Takes the arguments by name, with a spec for each tensor and the operator's own name under "<name>"; and the specs of
# the tensors that it reads and makes. It returns None if this call cannot be cut.
AxisRule = Callable[[dict[str, Any], Specs, Specs], Axes | None]


def _broadcast(tensor: TensorSpec, shape: Sequence[int], whole: Sequence[int] = ()) -> list[int | None]:
    """Label each axis by its place in `shape`, unless it is broadcast or among `whole`."""
    places = range(len(shape) - tensor.ndim, len(shape))
    pairs = zip(places, tensor.shape, strict=True)
    return [axis if axis >= 0 and axis not in whole and side == shape[axis] else None for axis, side in pairs]


def _aligned(tensor: TensorSpec, shape: Sequence[int], labels: AxisLabels) -> AxisLabels:
    """Give each axis the label of its place in `shape`, unless it is broadcast."""
    return [None if place is None else labels[place] for place in _broadcast(tensor, shape)]


def _all_broadcast(inputs: Specs, outputs: Specs, shape: Sequence[int], whole: Sequence[int] = ()) -> Axes:
    read, made = ([_broadcast(each, shape, whole) for each in side] for side in (inputs, outputs))
    return Axes(read, made)


def _dims(named: int | Sequence[int] | None, ndim: int) -> list[int]:
    """Naming no axis means all of them."""
    dims = [named] if isinstance(named, int) else named or range(ndim)
    return [each % max(1, ndim) for each in dims]


def pointwise(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label each axis by its place in the result, unless it is broadcast."""
    axes = _all_broadcast(inputs, outputs, outputs[0].shape)
    return axes._replace(merge=Merge.ANY if outputs[-1].numel == 0 else None)  # CUDA's log-sigmoid has an empty buffer


def pointwise_loss(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label a loss that compares element by element, and may then take a sum or a mean."""
    axes = _all_broadcast(inputs, outputs, torch.broadcast_shapes(*(each.shape for each in inputs)))
    if arguments["reduction"] == _NONE:
        return axes
    if "grad_output" in arguments:
        return axes._replace(is_averaged=arguments["reduction"] == _MEAN)
    return axes._replace(merge=Merge.MEAN if arguments["reduction"] == _MEAN else Merge.SUM)


def nll_loss(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes | None:
    """Label the samples and the positions, but not the classes."""
    is_backward, scores, targets = "grad_output" in arguments, ["n", None, "h", "w"], "nhw"
    by_sample = targets if arguments["reduction"] == _NONE else ""
    if arguments["self"].ndim < 2 or (arguments["reduction"] == _MEAN and not is_backward):
        return None  # the recorder writes a mean as a sum over the total weight
    if is_backward:
        return Axes([by_sample, scores, targets, [], []], [scores])
    return Axes([scores, targets, []], [by_sample, []], Merge.SUM)


def along_dims(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes | None:
    """Label all axes but those that the operation works along, which `dim` or `dims` names."""
    shape, tensors = outputs[0].shape, [*inputs, *outputs]
    if any(each.ndim != len(shape) for each in tensors):
        return None
    uneven = [axis for axis, side in enumerate(shape) if any(each.shape[axis] != side for each in tensors)]
    whole = _dims(arguments.get("dim", arguments.get("dims")), len(shape))
    return _all_broadcast(inputs, outputs, shape, whole + uneven)


def cat(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes | None:
    """Label all axes. Along the one that is joined, the result then holds several runs of the samples."""
    axes = range(outputs[0].ndim)
    return Axes([axes] * len(inputs), [axes]) if all(each.ndim == len(axes) for each in inputs) else None


def new_axis(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the inputs' axes, around the one that the result has in addition."""
    labels: list[int | None] = list(range(inputs[0].ndim))
    place = arguments["dim"] % outputs[0].ndim
    return Axes([labels] * len(inputs), [[*labels[:place], None, *labels[place:]]])


def by_index(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label all axes but the indexed one."""
    labels = _broadcast(outputs[0], outputs[0].shape, _dims(arguments["dim"], outputs[0].ndim))
    return Axes([labels, [], labels], [labels])


def indexed_axes(arguments: dict[str, Any]) -> list[int]:
    """Return the axes for which advanced indexing has an index."""
    return [axis for axis, each in enumerate(arguments["indices"]) if each is not None]


def index(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes | None:
    """Label the axes without an index. Also label the indexed axes if little is picked, and otherwise the indices' own.

    Neither depends on what the indices hold: see `ByIndex` in `piecewise.py`.
    """
    given, source, is_write = indexed_axes(arguments), inputs[0], "values" in arguments
    indices = inputs[1 : 1 + len(given)]
    if any(each.dtype.itemsize == 1 for each in indices):  # a mask
        return None
    picked = torch.broadcast_shapes(*(each.shape for each in indices))
    is_little = _LITTLE * picked.numel() <= math.prod(source.shape[axis] for axis in given)
    # Pieces of the indices can add to one element in any order, but they cannot assign to it.
    own = [None if is_little or (is_write and not arguments["accumulate"]) else ~axis for axis in range(len(picked))]
    labels: list[Any] = [axis for axis in range(source.ndim) if axis not in given]
    shape = [source.shape[axis] for axis in labels]
    place = given[0] * (given[-1] - given[0] < len(given))
    labels[place:place], shape[place:place] = own, picked
    read: list[AxisLabels] = [[axis if is_little or axis not in given else None for axis in range(source.ndim)]]
    read += [_aligned(each, picked, own) for each in indices]
    if is_write:
        return Axes([*read, _aligned(inputs[-1], shape, labels)], read[:1], Merge.SUM)
    return Axes(read, [labels], Merge.SUM)


def reduction(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes | None:
    """Label all axes. A reduced one can be cut only if the parts of the result can be merged."""
    if len(inputs) > 1 or (arguments.get("dim") == [] and arguments["<name>"] in ("any", "all")):
        return None
    axes, reduced = range(inputs[0].ndim), _dims(arguments.get("dim"), inputs[0].ndim)
    kept = [None if axis in reduced else axis for axis in axes if arguments.get("keepdim") or axis not in reduced]
    merges = {"sum": Merge.SUM, "mean": Merge.MEAN}
    if len(outputs) == 1:  # without the places of the extremes
        merges |= {"amax": Merge.MAX, "max": Merge.MAX, "amin": Merge.MIN, "min": Merge.MIN}
    if arguments.get("ord") == 2 and inputs[0].dtype.is_floating_point:
        merges["linalg_vector_norm"] = Merge.NORM
    merge = merges.get(arguments["<name>"])
    return Axes([axes], [kept] * len(outputs), None if outputs[0].dtype == torch.bool else merge)


def product(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label a product of matrices or vectors as einsum does."""
    *operands, result = {"mm": "ik,kj,ij", "bmm": "bik,bkj,bij", "mv": "ik,k,i", "dot": "k,k,"}[
        arguments["<name>"]
    ].split(",")
    return Axes(operands, [result], Merge.SUM)


def product_with_bias(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the rows and columns, but not the summed axis: each part would add the bias again."""
    *batch, rows, columns = range(outputs[0].ndim)
    operands = [_broadcast(inputs[0], outputs[0].shape), [*batch, rows, None], [*batch, None, columns]]
    return Axes(operands, [range(outputs[0].ndim)])


def convolution(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the samples; the groups, as when each sample has a kernel of its own; and the positions if it is 1x1."""
    maps, weights = ["n", GROUPS], [GROUPS]
    plain = [arguments[name] == [each] * len(arguments[name]) for name, each in _POINTWISE_CONVOLUTION.items()]
    if all(plain) and set(arguments["weight"].shape[2:]) == {1}:
        maps += "dhw"[: arguments["weight"].ndim - 2]
    if "grad_output" in arguments:
        results = [maps, weights, weights]
        return Axes([maps, maps, weights], results, Merge.SUM)
    return Axes([maps, weights, weights], [maps])


def by_sample(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label only the first axis, for a layer that treats each sample by itself."""
    return Axes([["n"]] * len(inputs), [["n"]] * len(outputs))


def pixel_shuffle(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the samples, and the rows and columns in blocks."""
    labels = [*range(inputs[0].ndim - 3), None, _ROWS, _COLUMNS]
    return Axes([labels], [labels])


def by_sample_if_batched(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes | None:
    """Label the first axis, if the inputs have one before those that are worked on."""
    worked_on = 3 if arguments["<name>"] == "im2col" else 2
    is_batched = all((each.ndim, each.shape[0]) == (inputs[0].ndim, outputs[0].shape[0]) for each in inputs)
    return by_sample(arguments, inputs, outputs) if is_batched and inputs[0].ndim > worked_on else None


def pad(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the axes that are not padded."""
    padded = [inputs[0].ndim - 1 - place // 2 for place, width in enumerate(arguments["pad"]) if width]
    return _all_broadcast(inputs, outputs, outputs[0].shape, padded)


def repeat(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the axes that are not repeated."""
    repeated = [axis for axis, times in enumerate(arguments["repeats"]) if times != 1]
    return _all_broadcast(inputs, outputs, outputs[0].shape, repeated)


def layer_norm(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the axes that are not normalised."""
    ndim = arguments["input"].ndim
    rows = range(ndim - len(arguments["normalized_shape"]))
    given, made = ([rows if each.ndim == ndim else [] for each in side] for side in (inputs, outputs))
    return Axes(given, made, Merge.SUM)


def group_norm(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the samples."""
    given, made = ([["n"] if each.ndim > 1 else [] for each in side] for side in (inputs, outputs))
    return Axes(given, made, Merge.SUM)


def batch_norm_part(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label all axes of the maps. The channels can be cut too: an instance norm has its samples there."""
    given, made = ([range(each.ndim) if each.ndim > 1 else [1] for each in side] for side in (inputs, outputs))
    return Axes(given, made, Merge.MOMENTS if arguments["<name>"] == "chunk_moments" else Merge.SUM)


def embedding(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes:
    """Label the axes of the indices."""
    return Axes([[], range(inputs[1].ndim)], [range(inputs[1].ndim)])


def embedding_backward(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes | None:
    """Label the axes of the indices, unless the gradient depends on how often each index comes."""
    return None if arguments["scale_grad_by_freq"] else Axes([range(inputs[1].ndim)] * 2, [[]], Merge.SUM)


def attention(arguments: dict[str, Any], inputs: Specs, outputs: Specs) -> Axes | None:
    """Label the samples. CUDA's kernels also return a generator's state and empty sums, which nothing reads."""
    batch = arguments["query"].shape[0]
    given, made = (
        [["n"] if each.ndim > 2 and each.shape[0] == batch and each.numel else [] for each in side]
        for side in (inputs, outputs)
    )
    sums_a_shared_bias = any(each.ndim > 2 and each.shape[0] != batch for each in outputs)
    shared_mask_of_three_axes = any(each.ndim == 3 for name, each in arguments.items() if name == "attn_mask" and each)
    return None if sums_a_shared_bias or shared_mask_of_three_axes else Axes(given, made, Merge.ANY)
