"""The dense rules for convolutions and linear layers.

Zero padding makes the positions near a window's border differ from the interior ones. They become
separate maps, which can share the products of each input map with each kernel tap.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
from torch import Tensor

from .elementwise import compute_scale_and_shift
from .graph import Graph, MapRef
from .kernels import BandGeometry, RowKernel, count_effective_channels
from .pooling import add_sum
from .recording import Operation, UnsupportedOperationError
from .symbolic import (
    PADDING,
    Operands,
    SymbolicTensor,
    drop_padding,
    make_range,
    map_operands,
    take_neighbourhoods,
    unpack_refs,
)

# A layer with this many times more inputs than outputs, and few taps, is computed tap by tap.
_MIN_BOTTLENECK_RATIO = 8
_MAX_BOTTLENECK_TAPS = 16


@dataclass(frozen=True)
class FusedLayer:
    """The parameters of a layer, fused with the batch normalisation and ReLU that follow it."""

    weight: Tensor
    bias: Tensor
    has_relu: bool

    @classmethod
    def from_operations(cls, operations: Sequence[Operation]) -> Self:
        """Fuse a convolution or linear layer, an optional batch norm and an optional ReLU."""
        layer, names = operations[0], [operation.name for operation in operations]
        if len(layer.inputs) > 1 or layer["input"] is not layer.inputs[0]:
            raise UnsupportedOperationError("The weights are not constant.")
        weight = layer["weight"].detach()
        if weight.ndim < 2:
            raise UnsupportedOperationError("The weight is a vector.")
        bias = weight.new_zeros(len(weight)) if layer["bias"] is None else layer["bias"].detach()
        if "batch_norm" in names:
            scale, shift = compute_scale_and_shift(operations[1])
            weight = (weight.movedim(0, -1) * scale).movedim(-1, 0)
            bias = bias * scale + shift
        return cls(weight, bias, has_relu="relu" in names)


def compile_convolution(
    graph: Graph, operation: Operation, tensor: SymbolicTensor, layer: FusedLayer
) -> SymbolicTensor:
    """Add the maps of a convolution of `tensor` to `graph`, and return its output.

    Axis 0 holds the channels. Of the convolved axes, one may be a feature axis: the band axis.
    """
    shape, weight, groups = operation.outputs[0].shape, layer.weight, operation["groups"]
    band_axes = [axis for axis in tensor.feature_axes if axis != 0]
    if len(shape) != weight.ndim - 1 or len(band_axes) > 1:
        raise UnsupportedOperationError("The convolution must be batched, with one band axis or 0.")
    feature_axes = [*band_axes, 0]
    channel_order = tensor.feature_indexes.flatten()
    is_single_source = len(tensor.refs) == 1
    is_permutation = torch.equal(channel_order.sort().values, make_range(tensor.shape[0]))
    if groups == 1 and not band_axes and is_single_source and is_permutation:
        # Permute the weights once, instead of the channels of every pixel.
        weight = weight[:, channel_order.argsort().to(weight.device)]
        tensor = SymbolicTensor.from_refs(tensor.shape, tensor.refs, feature_axes)

    operand_refs, bands = tensor.gather_features(graph, feature_axes), BandGeometry()
    for axis in range(1, len(shape)):
        kernel_size, input_length = weight.shape[axis + 1], tensor.shape[axis]
        stride, padding, dilation = _get_axis_parameters(operation, axis - 1, kernel_size)
        if axis in band_axes:
            bands = BandGeometry(input_length, shape[axis], stride, padding, dilation)
        else:
            starts = make_range(shape[axis]) * stride - padding
            indexes = starts[:, None] + make_range(kernel_size) * dilation
            indexes = indexes.where((indexes >= 0) & (indexes < input_length), -1)
            operand_refs = take_neighbourhoods(operand_refs, axis, indexes)
    operand_refs = operand_refs.reshape(*operand_refs.shape[: len(shape)], -1)

    weight = weight.movedim(band_axes[0] + 1, 2) if band_axes else weight[:, :, None]
    taps = weight.reshape(*weight.shape[:3], -1).unbind(3)
    kernel_width = weight.shape[-1] if len(taps) > 1 else 1
    builder = _WeightedSumBuilder(graph, taps, layer, bands, groups, kernel_width)
    return SymbolicTensor.from_refs(shape, builder.add_maps(operand_refs), feature_axes)


def compile_linear(
    graph: Graph, operation: Operation, tensor: SymbolicTensor, layer: FusedLayer
) -> SymbolicTensor:
    """Compile a linear layer as a convolution with a tap for each source of its input vector."""
    shape, last_axis = operation.outputs[0].shape, len(tensor.shape) - 1
    refs, source_indexes, feature_indexes = tensor.find_sources([last_axis])
    source_sizes = []
    for source_refs in refs.reshape(-1, refs.shape[-1]).T.tolist():
        sizes = {graph.get_feature_count(ref) for ref in drop_padding(unpack_refs(source_refs))}
        if len(sizes) > 1:
            raise UnsupportedOperationError("The number of features differs between positions.")
        source_sizes.append(max(sizes, default=0))

    # Scatter the weights into the order of the sources' features. The last row takes the padding.
    starts = refs.new_tensor([0, *source_sizes]).cumsum(0)
    is_map = refs.new_tensor(source_sizes)[source_indexes] > 0
    weight_rows = (starts[source_indexes] + feature_indexes).where(is_map, starts[-1])
    weight = layer.weight.new_zeros(sum(source_sizes) + 1, shape[-1])
    weight.index_add_(0, weight_rows.to(weight.device), layer.weight.T.contiguous())
    taps = [block.T[:, :, None] for block in weight[:-1].split(source_sizes)]
    builder = _WeightedSumBuilder(graph, taps, layer, BandGeometry(), 1, kernel_width=len(taps))
    return SymbolicTensor.from_refs(shape, builder.add_maps(refs), [last_axis])


def _get_axis_parameters(operation: Operation, index: int, kernel_size: int) -> tuple[int, ...]:
    """Return the stride, padding and dilation of a convolution's spatial axis `index`."""

    def get_parameter(name: str) -> int:
        return operation[name][index % len(operation[name])]

    dilation = get_parameter("dilation")
    if operation["padding"] == "same":
        padding = dilation * (kernel_size - 1) // 2
    elif operation["padding"] == "valid":
        padding = 0
    else:
        padding = get_parameter("padding")
    return get_parameter("stride"), padding, dilation


@dataclass
class _WeightedSumBuilder:
    """Adds maps for sums of products of `taps`, each (n_out, n_in, n_bands), with input maps."""

    graph: Graph
    taps: Sequence[Tensor]
    layer: FusedLayer
    bands: BandGeometry
    groups: int
    kernel_width: int  # the number of consecutive taps that form a row of the kernel
    kernels: dict[object, RowKernel] = field(default_factory=dict)

    def add_maps(self, operand_refs: Tensor) -> Tensor:
        """Return packed references (...) to the outputs, for the operands (..., n_taps).

        Either each output is one fused kernel, or the outputs are sums of shared per-tap products.
        Both are added to the graph, and the cheaper is returned; the other is never executed.
        """
        is_map = (operand_refs != PADDING).reshape(-1, operand_refs.shape[-1])
        if not is_map.any(dim=1).all():
            raise UnsupportedOperationError("Some outputs depend only on padding.")
        products: list[tuple[int, int]] = []  # the tap index and map id of each product

        def add_fused_sum(operands: Operands) -> MapRef:
            for tap, ref in enumerate(operands):
                if ref is not None:
                    products.append((tap, ref.map_id))
            return self._add_fused_sum(operands)

        initial_cost = self.graph.total_cost
        fused_refs = map_operands(add_fused_sum, operand_refs)
        fused_cost = self.graph.total_cost - initial_cost

        # A bottleneck is fastest if each product is computed while its input is in the cache.
        output_count, input_count = self.taps[0].shape[:2]
        is_bottleneck = (
            input_count > _MIN_BOTTLENECK_RATIO * count_effective_channels(output_count)
            and 1 < len(products) <= _MAX_BOTTLENECK_TAPS
        )
        has_shared_products = len(set(products)) < len(products)
        may_be_cheaper = has_shared_products or is_bottleneck or self.groups > 1
        unpadded_taps = is_map.all(dim=0).nonzero()  # one of these must add the bias
        if not may_be_cheaper or len(unpadded_taps) == 0:
            return fused_refs
        add_tapwise_sum = partial(self._add_tapwise_sum, bias_tap=int(unpadded_taps[0]))
        tapwise_refs = map_operands(add_tapwise_sum, operand_refs)
        tapwise_cost = self.graph.total_cost - initial_cost - fused_cost
        return tapwise_refs if is_bottleneck or tapwise_cost < fused_cost else fused_refs

    def _add_fused_sum(self, operands: Operands) -> MapRef:
        """Add one map for all taps, as a convolution along x if the operands are evenly spaced."""
        refs_by_tap = {tap: ref for tap, ref in enumerate(operands) if ref is not None}
        taps_by_row = defaultdict(list)
        for tap, ref in refs_by_tap.items():
            taps_by_row[ref.map_id, ref.y].append(tap)
        tap_rows = [sorted(row, key=lambda tap: refs_by_tap[tap].x) for row in taps_by_row.values()]
        dilation = _find_dilation([[refs_by_tap[tap].x for tap in row] for row in tap_rows])
        if dilation is None:
            tap_rows, dilation = [[tap] for tap in refs_by_tap], 1
        inputs = [refs_by_tap[row[0]] for row in tap_rows]
        return self._add_kernel(inputs, tap_rows, dilation, has_bias=True, is_fused=True)

    def _add_tapwise_sum(self, operands: Operands, bias_tap: int) -> MapRef | None:
        """Add a map for each product of an operand and its tap, and maps for their sum."""
        products = [
            None if ref is None else self._add_kernel([ref], [[tap]], has_bias=tap == bias_tap)
            for tap, ref in enumerate(operands)
        ]
        row_sums = [
            add_sum(self.graph, products[start : start + self.kernel_width])
            for start in range(0, len(products), self.kernel_width)
        ]
        total = add_sum(self.graph, row_sums)
        if total is not None and self.layer.has_relu:
            return self.graph.apply(torch.relu, total)
        return total

    def _add_kernel(
        self,
        inputs: list[MapRef],
        tap_rows: list[list[int]],
        dilation: int = 1,
        *,
        has_bias: bool,
        is_fused: bool = False,
    ) -> MapRef:
        """Add a map that applies a row of taps, `dilation` columns apart, to each of `inputs`."""
        key = tuple(map(tuple, tap_rows)), dilation, has_bias, is_fused
        if key not in self.kernels:
            taps = [[self.taps[tap] for tap in row] for row in tap_rows]
            bias = self.layer.bias if has_bias else None
            has_relu = is_fused and self.layer.has_relu
            self.kernels[key] = RowKernel(taps, bias, self.bands, self.groups, dilation, has_relu)
        kernel = self.kernels[key]
        return self.graph.apply(
            kernel,
            *inputs,
            span=kernel.span,
            feature_count=kernel.feature_count,
            multiply_add_count=kernel.multiply_add_count,
        )


def _find_dilation(columns_by_row: list[list[int]]) -> int | None:
    """Return the spacing of the sorted columns, if all rows have equal spacing and length."""
    first_row = columns_by_row[0]
    dilation = first_row[1] - first_row[0] if len(first_row) > 1 else 1
    if dilation == 0:
        return None
    for columns in columns_by_row:
        if columns != list(range(columns[0], columns[0] + dilation * len(first_row), dilation)):
            return None
    return dilation
