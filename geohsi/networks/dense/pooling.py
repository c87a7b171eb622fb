"""The dense rule for pooling layers and for sums, means and maxima, applied one axis at a time."""

from functools import partial, reduce
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .elementwise import to_window_axes
from .graph import Graph, MapRef, RowFunction
from .recording import Operation, UnsupportedOperationError
from .symbolic import (
    FlattenOutput,
    Operands,
    SymbolicTensor,
    Take,
    apply_per_position,
    drop_padding,
    make_range,
    map_operands,
    take_neighbourhoods,
)

_REDUCTIONS = {"sum", "mean", "amax", "max"}
_MAX_UNROLLED_SIZE = 4  # up to this pool size, binary operators are faster than a reduction


class _AxisPool(NamedTuple):
    """A pooling along one axis."""

    input_indexes: Tensor  # (n_outputs, pool size), with -1 for padding
    divisors: Tensor  # (n_outputs,); all 1 unless the pooling is an average


def is_pooling(operation: Operation) -> bool:
    """Return whether the operation is a pooling layer, or a reduction along given axes."""
    if operation.name in _REDUCTIONS:
        return operation["dim"] is not None and operation["dtype"] is None
    return operation.name.removeprefix("adaptive_").startswith(("max_pool", "avg_pool"))


def compile_pooling(graph: Graph, operation: Operation, tensor: SymbolicTensor) -> SymbolicTensor:
    """Add the maps of a pooling of `tensor` to `graph`, and return its output."""
    if operation["divisor_override"] or not operation.inputs[0].example.is_floating_point():
        raise UnsupportedOperationError("Pooling requires floats and no divisor_override.")
    pools = _build_axis_pools(operation, tensor.shape)
    is_maximum = "max" in operation.name
    feature_axes, shape = tensor.feature_axes, list(tensor.shape)
    refs = tensor.gather_features(graph, feature_axes)
    feature_count = prod(shape[axis] for axis in feature_axes)
    divisors = refs.new_ones([1] * refs.ndim)
    # Pooling along x first lets vertically adjacent positions share the partial results.
    for axis in sorted(pools, key=lambda axis: (axis in feature_axes, -axis)):
        indexes, axis_divisors = pools[axis]
        if is_maximum:  # padding is ignored, which is the same as repeating an input
            indexes = indexes.where(indexes >= 0, indexes.amax(dim=1, keepdim=True))
        if axis not in feature_axes:
            combine = partial(_add_maximum if is_maximum else add_sum, graph)
            refs = map_operands(combine, take_neighbourhoods(refs, axis, indexes))
            trailing_sizes = [1] * (len(shape) - 1 - axis)
            divisors = divisors * axis_divisors.view(-1, *trailing_sizes)
        elif not torch.equal(indexes, make_range(shape[axis])[:, None]):
            pool = _FeaturePool(
                [shape[feature_axis] for feature_axis in feature_axes],
                feature_axes.index(axis),
                _AxisPool(indexes, axis_divisors),
                is_maximum,
                graph.device,
            )
            feature_count = feature_count // shape[axis] * len(indexes)
            refs = apply_per_position(graph, FlattenOutput(pool), refs, feature_count=feature_count)
        shape[axis] = len(indexes)

    refs = _add_divisions(graph, refs, divisors.expand_as(refs), feature_count)
    output = SymbolicTensor.from_refs(shape, refs, feature_axes)
    output_shape = operation.outputs[0].shape
    if len(output_shape) == len(shape):
        return output
    reduced_axes = list(pools)
    feature_indexes = output.feature_indexes.squeeze(reduced_axes)
    return SymbolicTensor(output_shape, refs.squeeze(reduced_axes), feature_indexes)


def add_sum(graph: Graph, operands: Operands) -> MapRef | None:
    """Add the maps for the sum of `operands` to `graph`, and return a reference to the sum."""
    return _reduce_pairwise(graph, torch.add, drop_padding(operands))


def _add_maximum(graph: Graph, operands: Operands) -> MapRef | None:
    refs = list(dict.fromkeys(drop_padding(operands)))
    needs_relu = None in operands  # the maximum with zero padding
    relu_inputs = drop_padding([graph.find_operand(torch.relu, ref) for ref in refs])
    if len(refs) > 1 and len(relu_inputs) == len(refs):
        # A ReLU commutes with the maximum, and has fewer elements to process after it.
        refs, needs_relu = relu_inputs, True
    maximum = _reduce_pairwise(graph, torch.maximum, refs)
    if maximum is not None and needs_relu:
        return graph.apply(torch.relu, maximum)
    return maximum


def _reduce_pairwise(graph: Graph, function: RowFunction, refs: list[MapRef]) -> MapRef | None:
    """Reduce as a binary tree. Translated subtrees share a map, so n refs need about log n maps."""
    while len(refs) > 1:
        pairs = [refs[start : start + 2] for start in range(0, len(refs), 2)]
        refs = [graph.apply(function, *pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return refs[0] if refs else None


def _add_divisions(graph: Graph, refs: Tensor, divisors: Tensor, feature_count: int) -> Tensor:
    """Return packed references to the maps `refs`, each divided by its element of `divisors`."""
    refs = refs.clone()
    for divisor in set(divisors.unique().tolist()) - {1}:
        mask = divisors == divisor
        divide = partial(torch.div, other=divisor)
        refs[mask] = apply_per_position(graph, divide, refs[mask], feature_count=feature_count)
    return refs


class _FeaturePool:
    """Pools a row along `axis` of its features, which have the shape `feature_shape`."""

    def __init__(
        self,
        feature_shape: list[int],
        axis: int,
        pool: _AxisPool,
        is_maximum: bool,
        device: torch.device,
    ) -> None:
        feature_count = prod(feature_shape)
        index = make_range(feature_count).view(prod(feature_shape[:axis]), feature_shape[axis], -1)
        # The index -1 selects a column of zeros that is appended to the row.
        index = F.pad(index, (0, 0, 0, 1), value=feature_count)[:, pool.input_indexes]
        self.take = Take(index, device)
        self.has_padding = bool((pool.input_indexes < 0).any())
        self.is_maximum = is_maximum
        self.divisors = pool.divisors[:, None].to(device, torch.float32)

    def __call__(self, row: Tensor) -> Tensor:
        # The shape is (n_pixels, outer features, n_outputs, pool size, inner features).
        inputs = self.take(F.pad(row, (0, 1)) if self.has_padding else row)
        if inputs.shape[3] > _MAX_UNROLLED_SIZE:
            result = inputs.amax(dim=3) if self.is_maximum else inputs.sum(dim=3)
        else:
            result = reduce(torch.maximum if self.is_maximum else torch.add, inputs.unbind(3))
        return result if self.is_maximum else result / self.divisors


def _build_axis_pools(operation: Operation, shape: tuple[int, ...]) -> dict[int, _AxisPool]:
    """Return the pooling along each axis that the operation reduces."""
    if operation.name in _REDUCTIONS:
        output_lengths = dict.fromkeys(to_window_axes(operation["dim"], len(shape)), 1)
    else:
        pool_ndim = int(operation.name.partition("pool")[2][0])  # 3 for "max_pool3d"
        axes = to_window_axes(range(-pool_ndim, 0), len(shape))
        output_lengths = {axis: operation.outputs[0].shape[axis] for axis in axes}
    return {
        axis: _build_axis_pool(operation, axis - len(shape), shape[axis], output_length)
        for axis, output_length in output_lengths.items()
    }


def _build_axis_pool(
    operation: Operation, negative_axis: int, input_length: int, output_length: int
) -> _AxisPool:
    def get_parameter(name: str, default: int) -> int:
        values = operation[name] or [default]
        return values[negative_axis % len(values)]

    output_indexes = make_range(output_length)
    kernel_size, dilation = get_parameter("kernel_size", 0), get_parameter("dilation", 1)
    if kernel_size:
        padding = get_parameter("padding", 0)
        starts = output_indexes * get_parameter("stride", kernel_size) - padding
        stops = (starts + dilation * (kernel_size - 1) + 1).clamp(max=input_length + padding)
    else:  # adaptive pooling, of which a reduction is the case with one output
        starts = output_indexes * input_length // output_length
        stops = ((output_indexes + 1) * input_length + output_length - 1) // output_length

    indexes = starts[:, None] + make_range(int((stops - starts).max()))[::dilation]
    is_inside = (indexes >= 0) & (indexes < stops.clamp(max=input_length)[:, None])
    if "avg" not in operation.name and operation.name != "mean":
        divisors = torch.ones_like(starts)
    elif operation["count_include_pad"]:
        divisors = stops - starts
    else:
        divisors = is_inside.sum(dim=1)
    return _AxisPool(indexes.where(is_inside, -1), divisors)
