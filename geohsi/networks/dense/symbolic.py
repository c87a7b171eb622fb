"""Symbolic tensors, which record the feature map and the feature that hold each element.

A window's tensor has two kinds of axis, whatever views and permutations produced it. Along a
*position axis* the feature index is constant, and along a *feature axis* it changes. References to
maps are packed into integers, so that torch's own operators can rearrange them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from math import prod
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from .graph import INPUT_MAP_ID, Graph, MapRef, RowFunction
from .recording import UnsupportedOperationError

PADDING = 0  # the packed reference of zero padding
Operands = list[MapRef | None]  # None stands for zero padding

_RADIX = 2**12  # of the packed offsets; larger than any window
_MAX_MAPS_PER_OPERATION = 500


class SourceTable(NamedTuple):
    """The maps and features from which the feature vector at each position is gathered.

    Attributes
    ----------
    refs : Tensor of shape (*shape, n_sources)
        The packed references of each position's sources, with length 1 along the feature axes.
    source_indexes, feature_indexes : Tensor
        Over the feature axes: which source, and which of its features. All positions share them.
    """

    refs: Tensor
    source_indexes: Tensor
    feature_indexes: Tensor


@dataclass(frozen=True, eq=False)
class SymbolicTensor:
    """A tensor of one window, without the batch axis.

    Attributes
    ----------
    shape
        The shape of the tensor.
    refs, feature_indexes
        For each element, its packed `MapRef` and its index among that map's features. Both
        broadcast to `shape`, and have length 1 along the axes on which they are constant.
    """

    shape: tuple[int, ...]
    refs: Tensor
    feature_indexes: Tensor

    @classmethod
    def from_window(cls, channel_count: int, window: int) -> Self:
        """Return the network's input, of shape (channel_count, window, window)."""
        offsets = make_range(window)
        refs = pack_ref(MapRef(INPUT_MAP_ID, 0, 0)) + offsets[None, :, None] * _RADIX + offsets
        return cls.from_refs((channel_count, window, window), refs, [0])

    @classmethod
    def from_refs(cls, shape: Sequence[int], refs: Tensor, feature_axes: Sequence[int]) -> Self:
        """Return a tensor whose maps store the axes `feature_axes`, flattened in that order."""
        sizes = [shape[axis] for axis in feature_axes]
        position_sizes = [1] * (len(shape) - len(sizes))
        indexes = make_range(prod(sizes)).view(sizes + position_sizes)
        return cls(tuple(shape), refs, indexes.movedim(list(range(len(sizes))), list(feature_axes)))

    @classmethod
    def from_elements(cls, refs: Tensor, feature_indexes: Tensor) -> Self:
        """Return a tensor from full-size arrays. The feature indexes of padding are ignored."""
        shape = tuple(refs.shape)
        has_padding = bool((refs == PADDING).any())
        if has_padding:
            feature_indexes = feature_indexes.masked_fill(refs == PADDING, -1)
        for axis in reversed(range(len(shape))):
            first_refs = refs.narrow(axis, 0, 1)
            if torch.equal(refs, first_refs.expand_as(refs)):
                refs = first_refs
            if has_padding:
                collapsed = feature_indexes.amax(axis, keepdim=True)
                is_equal = (feature_indexes == collapsed) | (feature_indexes < 0)
            else:
                collapsed = feature_indexes.narrow(axis, 0, 1)
                is_equal = feature_indexes == collapsed
            if is_equal.all():
                feature_indexes = collapsed
        return cls(shape, refs.clone(), feature_indexes.clamp(min=0))

    @property
    def position_axes(self) -> list[int]:
        """The axes longer than 1 along which the feature index is constant."""
        index_shape = self.feature_indexes.shape
        return [axis for axis, size in enumerate(self.shape) if size > index_shape[axis]]

    @property
    def feature_axes(self) -> list[int]:
        """The axes along which the feature index changes, by decreasing stride."""
        strides = {
            axis: int(self.feature_indexes.narrow(axis, 0, 2).diff(dim=axis).max())
            for axis, size in enumerate(self.feature_indexes.shape)
            if size > 1
        }
        return sorted(strides, key=lambda axis: -strides[axis])

    def find_sources(self, feature_axes: Sequence[int]) -> SourceTable:
        """Return how to gather a vector over `feature_axes` at each index of the other axes."""
        other_axes = [axis for axis in range(len(self.shape)) if axis not in feature_axes]
        if any(self.feature_indexes.shape[axis] > 1 for axis in other_axes):
            raise UnsupportedOperationError("The feature indexes differ between positions.")
        sizes = [self.shape[axis] for axis in feature_axes] or [1]
        indexes = self.feature_indexes.permute(*other_axes, *feature_axes)
        indexes = indexes.view(indexes.shape[len(other_axes) :] or 1).expand(sizes)

        refs = self.refs.permute(*other_axes, *feature_axes)
        position_count = prod(refs.shape[: len(other_axes)])
        source_refs, source_indexes = _find_unique_columns(refs.reshape(position_count, -1))
        shape = _collapse_axes(self.refs.shape, feature_axes)
        source_indexes = source_indexes.view(refs.shape[len(other_axes) :] or 1)
        return SourceTable(source_refs.view(*shape, -1), source_indexes, indexes)

    def gather_features(self, graph: Graph, feature_axes: Sequence[int]) -> Tensor:
        """Return packed references to maps that store exactly `feature_axes`, in that order.

        Maps are added to `graph` if necessary. The result has length 1 along `feature_axes`.
        """
        refs, source_indexes, feature_indexes = self.find_sources(feature_axes)
        feature_count = feature_indexes.numel()
        is_in_order = torch.equal(feature_indexes.flatten(), make_range(feature_count))

        @cache  # `graph` identifies equal maps by the identity of their function
        def build_gather(source_sizes: tuple[int, ...]) -> RowFunction:
            return FlattenOutput(
                Gather(source_indexes, feature_indexes, source_sizes, graph.device)
            )

        def add_gather(operands: Operands) -> MapRef | None:
            source_sizes = tuple(graph.get_feature_count(ref) for ref in operands)
            if is_in_order and source_sizes == (feature_count,):
                return operands[0]
            gather = build_gather(source_sizes)
            return graph.apply(gather, *drop_padding(operands), feature_count=feature_count)

        return map_operands(add_gather, refs).expand(_collapse_axes(self.shape, feature_axes))


def make_range(length: int) -> Tensor:
    """Return ``arange(length)`` on the CPU, whatever the default device."""
    return torch.arange(length, device="cpu")


def pack_ref(ref: MapRef | None) -> int:
    """Encode a reference as a positive integer, or None as `PADDING`."""
    if ref is None:
        return PADDING
    return ((ref.map_id + 1) * _RADIX + ref.y) * _RADIX + ref.x


def unpack_refs(packed_refs: Sequence[int]) -> Operands:
    """Invert `pack_ref` for each element."""
    return [
        None
        if packed == PADDING
        else MapRef(packed // _RADIX**2 - 1, packed // _RADIX % _RADIX, packed % _RADIX)
        for packed in packed_refs
    ]


def drop_padding(operands: Operands) -> list[MapRef]:
    """Return the operands that refer to a map."""
    return [ref for ref in operands if ref is not None]


def take_neighbourhoods(refs: Tensor, axis: int, indexes: Tensor) -> Tensor:
    """Index `axis` with `indexes` (n_outputs, n_taps), in which -1 selects padding.

    The result has length n_outputs along `axis`, and a new last axis of length n_taps.
    """
    padded = F.pad(refs.movedim(axis, -1), (0, 1), value=PADDING)
    return padded[..., indexes].movedim(-2, axis)


def map_operands(combine: Callable[[Operands], MapRef | None], operand_refs: Tensor) -> Tensor:
    """Reduce the last axis of packed references with `combine`, and return packed references.

    `combine` is called once for all operand lists that are equal up to a translation. A list that
    holds only padding gives padding.
    """
    table = operand_refs.reshape(-1, operand_refs.shape[-1])
    is_map = table != PADDING
    tops = (table // _RADIX % _RADIX).where(is_map, _RADIX).amin(dim=1)
    lefts = (table % _RADIX).where(is_map, _RADIX).amin(dim=1)
    origins = tops * _RADIX + lefts
    relative_refs = (table - origins[:, None]).where(is_map, PADDING)
    patterns = [tuple(row) for row in relative_refs.tolist()]
    results = dict.fromkeys(patterns, PADDING)
    if len(results) > _MAX_MAPS_PER_OPERATION:
        raise UnsupportedOperationError(
            f"The operation needs {len(results)} maps; the limit is {_MAX_MAPS_PER_OPERATION}."
        )
    for pattern in results:
        if any(pattern):
            results[pattern] = pack_ref(combine(unpack_refs(pattern)))
    refs = table.new_tensor([results[pattern] for pattern in patterns])
    return (refs + origins).where(refs != PADDING, PADDING).view(operand_refs.shape[:-1])


def apply_per_position(
    graph: Graph,
    function: RowFunction,
    *refs: Tensor,
    feature_count: int,
    multiply_add_count: int = 0,
) -> Tensor:
    """Return packed references to `function` of `refs`, which are broadcast against each other."""
    operand_refs = torch.stack(torch.broadcast_tensors(*refs), dim=-1)
    if (operand_refs == PADDING).any():
        raise UnsupportedOperationError("An operand is padding at some positions.")

    def add_map(operands: Operands) -> MapRef:
        return graph.apply(
            function,
            *drop_padding(operands),
            feature_count=feature_count,
            multiply_add_count=multiply_add_count,
        )

    return map_operands(add_map, operand_refs)


class Take:
    """Computes ``row[:, index]``, as a strided view if `index` permits."""

    def __init__(self, index: Tensor, device: torch.device) -> None:
        flat_index = index.flatten()
        self.shape, self.offset = index.shape, int(flat_index[0])
        self.view_layout = _find_view_layout(flat_index)
        self.index = flat_index.to(device) if self.view_layout is None else flat_index

    def __call__(self, row: Tensor) -> Tensor:
        if self.view_layout is None:
            return row.index_select(1, self.index).view(len(row), *self.shape)
        sizes, strides = self.view_layout
        offset = int(row.storage_offset()) + self.offset
        view = row.as_strided((len(row), *sizes), (row.stride(0), *strides), offset)
        return view if sizes == self.shape else view.reshape(len(row), *self.shape)


class Gather:
    """Collects features from several rows, into a tensor (n_pixels, *feature_indexes.shape).

    Parameters
    ----------
    source_indexes, feature_indexes
        As in `SourceTable`.
    source_sizes
        The number of features of each source. A source of size 0 is padding, and gets no row.
    device
        The device of the rows.
    """

    def __init__(
        self,
        source_indexes: Tensor,
        feature_indexes: Tensor,
        source_sizes: tuple[int, ...],
        device: torch.device,
    ) -> None:
        self.source_sizes = source_sizes
        axes = [axis for axis, size in enumerate(source_indexes.shape) if size > 1] or [0]
        self.concatenation_axis = axes[0] + 1
        self.parts: list[tuple[int, Take]] = []
        run_sources, run_lengths = source_indexes.flatten().unique_consecutive(return_counts=True)
        if len(axes) == 1 and len(run_sources) == len(source_sizes):
            # Each source fills one range of one axis: index first, and then concatenate.
            part_indexes: Sequence[Tensor] = [feature_indexes]
            if len(run_sources) > 1:
                part_indexes = feature_indexes.split(run_lengths.tolist(), axes[0])
            for source, index in zip(run_sources.tolist(), part_indexes, strict=True):
                self.parts.append((source, Take(index, device)))
        else:
            # Concatenate first, with one column of zeros for each source that is padding.
            widths = [max(size, 1) for size in source_sizes]
            starts = source_indexes.new_tensor(list(accumulate(widths, initial=0)))
            is_map = source_indexes.new_tensor(source_sizes)[source_indexes] > 0
            self.take = Take(starts[source_indexes] + feature_indexes.where(is_map, 0), device)

    def __call__(self, *rows: Tensor) -> Tensor:
        first, remaining = rows[0], iter(rows)
        sources = [next(remaining) if size else None for size in self.source_sizes]
        if not self.parts:
            columns = [first.new_zeros(len(first), 1) if row is None else row for row in sources]
            return self.take(torch.cat(columns, dim=1))
        parts = []
        for source, take in self.parts:
            row = sources[source]
            parts.append(first.new_zeros(len(first), *take.shape) if row is None else take(row))
        return torch.cat(parts, self.concatenation_axis) if len(parts) > 1 else parts[0]


@dataclass(frozen=True, eq=False)
class FlattenOutput:
    """Calls `function`, and flattens its result to a contiguous row (n_pixels, n_features)."""

    function: RowFunction

    def __call__(self, *rows: Tensor) -> Tensor:
        return self.function(*rows).contiguous().view(len(rows[0]), -1)


def _collapse_axes(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def _find_unique_columns(table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unique columns in order of first occurrence, and each column's index in them."""
    # Hashing the columns is much faster than `unique(dim=1)`. A collision is detected below.
    row_weights = 1 + make_range(len(table))
    hashes = (table * row_weights[:, None]).sum(dim=0)
    unique_hashes, inverse = hashes.unique(return_inverse=True)
    first_columns = unique_hashes.scatter_reduce(
        0, inverse, make_range(len(hashes)), "amin", include_self=False
    )
    sorted_columns, order = first_columns.sort()
    unique_columns, inverse = table[:, sorted_columns], order.argsort()[inverse]
    if not torch.equal(unique_columns[:, inverse], table):
        raise UnsupportedOperationError("The sources of the features differ between positions.")
    return unique_columns, inverse


def _find_view_layout(index: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the sizes and strides of a view whose elements are the 1-D `index`, if one exists."""
    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    while len(index) > 1:
        steps = index.diff()
        stride = int(steps[0])
        breaks = (steps != stride).nonzero()
        size = int(breaks[0]) + 1 if len(breaks) else len(index)
        if stride < 0 or len(index) % size or (index.view(-1, size).diff() != stride).any():
            return None
        sizes, strides = (size, *sizes), (stride, *strides)
        index = index[::size].contiguous()
    return sizes, strides
