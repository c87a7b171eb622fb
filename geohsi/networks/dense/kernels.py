"""Convolution kernels for rows (n_pixels, n_bands * n_channels) of feature maps.

A kernel runs as a matrix product, as a 2-D convolution over columns and bands, or in the frequency
domain, whichever a cost model expects to be fastest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..onednn import PackedConv2d, PackedLinear
from .graph import RowFunction

_SIMD_WIDTH = 16  # output channels that a CPU computes together
_MAX_UNROLLED_BANDS = 8  # up to this many, one matrix is faster than a convolution along the bands

# Costs are relative to one multiply-add of a matrix product.
_DEPTHWISE_COST = 3  # of a multiply-add that uses each input only once
_BAND_CONVOLUTION_COST = 1.3  # of a multiply-add in a convolution along the bands
_BLOCK_COPY_COST = 200  # of copying a block of channels, however short

_MIN_FOURIER_COLUMNS = 9
_MIN_FOURIER_WEIGHTS = 2**19
_MAX_FOURIER_DYNAMIC_RANGE = 256  # between the pixels of a row


class BandGeometry(NamedTuple):
    """The parameters of a convolution along the band axis. The default is for no such axis."""

    input_length: int = 1
    output_length: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(eq=False)
class RowKernel:
    """A convolution along x and along the bands, summed over several input rows.

    Attributes
    ----------
    taps
        For each input row and each of its columns, a weight (n_out, n_in, n_bands).
    bias : Tensor of shape (n_out,), or None
    bands
        The geometry along the band axis.
    groups
        As in `torch.nn.Conv2d`.
    dilation
        The distance between the columns of `taps`.
    has_relu
        Whether a ReLU follows.
    """

    taps: Sequence[Sequence[Tensor]]
    bias: Tensor | None
    bands: BandGeometry
    groups: int
    dilation: int
    has_relu: bool

    def __post_init__(self) -> None:
        bands = self.bands
        output_channels, channels_per_group, band_kernel_size = self.taps[0][0].shape
        self.feature_count = bands.output_length * output_channels
        self.span = self.dilation * (len(self.taps[0]) - 1) + 1

        input_channels = sum(tap.shape[1] for row in self.taps for tap in row)
        matrix_columns = input_channels * bands.input_length
        matrix_cost = matrix_columns * count_effective_channels(self.feature_count)
        convolution_cost = input_channels * band_kernel_size * bands.output_length
        convolution_cost *= count_effective_channels(
            output_channels, channels_per_group, self.groups
        )
        if len(self.taps) > 1:
            convolution_cost += _BLOCK_COPY_COST * len(self.taps) * bands.input_length * self.groups
        self.unrolls_bands = self.groups == 1 and (
            bands.input_length <= _MAX_UNROLLED_BANDS
            or bands.output_length == 1
            or matrix_cost < _BAND_CONVOLUTION_COST * convolution_cost
        )
        self.multiply_add_count = matrix_cost if self.unrolls_bands else convolution_cost

    def __call__(self, *rows: Tensor) -> Tensor:
        if len(rows) == 1:
            return self.implementation(rows[0])
        block_count = 1 if self.unrolls_bands else self.bands.input_length * self.groups
        if block_count == 1:
            return self.implementation(torch.cat(rows, dim=1))
        # The rows are concatenated as extra channels of each band and group.
        blocks = [row.view(len(row), block_count, -1) for row in rows]
        return self.implementation(torch.cat(blocks, dim=2))

    @cached_property
    def implementation(self) -> RowFunction:
        """The function of the concatenated rows. It is lazy, as most kernels are never executed."""
        row_weights = [torch.stack(list(row), dim=2) for row in self.taps]
        if not self.unrolls_bands:
            return self._build_convolution(torch.cat(row_weights, dim=1), self.bias, self.bands)
        bias = None if self.bias is None else self.bias.repeat(self.bands.output_length)
        weight = torch.cat([_unroll_bands(row, self.bands) for row in row_weights], dim=1)
        if self.span == 1:
            return PackedLinear(weight[:, :, 0], bias, self.has_relu)
        build_direct = partial(self._build_convolution, weight[..., None], bias, BandGeometry())
        is_wide = weight.shape[2] >= _MIN_FOURIER_COLUMNS and weight.numel() >= _MIN_FOURIER_WEIGHTS
        if is_wide and weight.is_cpu and self.dilation == 1:
            return FourierConvolution(weight, bias, self.has_relu, build_direct)
        return build_direct()

    def _build_convolution(
        self, weight: Tensor, bias: Tensor | None, bands: BandGeometry
    ) -> RowFunction:
        """Return the convolution with `weight` of shape (n_out, n_in, n_columns, n_bands)."""
        is_one_depthwise_tap = weight.numel() == self.groups == self.feature_count
        if is_one_depthwise_tap and bands == BandGeometry() and not self.has_relu:
            scale = weight.flatten()
            return scale.mul if bias is None else partial(torch.addcmul, bias, scale)
        # With an even kernel size, `padding="same"` adds one more zero at the end.
        kernel_extent = bands.dilation * (weight.shape[3] - 1) + 1
        required_length = (bands.output_length - 1) * bands.stride + kernel_extent
        end_padding = max(required_length - bands.input_length - 2 * bands.padding, 0)
        convolution = PackedConv2d(
            weight,
            bias,
            stride=(1, bands.stride),
            padding=(0, bands.padding),
            dilation=(self.dilation, bands.dilation),
            groups=self.groups,
            has_relu=self.has_relu,
            input_width=bands.input_length + end_padding,
        )

        def convolve_row(row: Tensor) -> Tensor:
            image = row.view(1, len(row), bands.input_length, -1)
            if end_padding:
                image = F.pad(image, (0, 0, 0, end_padding))
            result = convolution(image.permute(0, 3, 1, 2))  # channels last is twice as fast
            return result.permute(0, 2, 3, 1).reshape(-1, self.feature_count)

        return convolve_row


class FourierConvolution:
    """A wide convolution along a row by the overlap-add method, with a quarter of the products.

    A linear layer on a flattened window is such a convolution, and can dominate a network's cost.

    Parameters
    ----------
    weight : Tensor of shape (n_out, n_in, n_columns)
    bias : Tensor of shape (n_out,), or None
    has_relu
        Whether a ReLU follows.
    build_fallback
        Returns the direct convolution. It is used for rows with a high dynamic range, because the
        transform spreads the rounding error of a large value over its whole block.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        has_relu: bool,
        build_fallback: Callable[[], RowFunction],
    ) -> None:
        self.bias, self.has_relu = bias, has_relu
        self.get_fallback = cache(build_fallback)
        self.block_size = size = weight.shape[2] - 1
        self.forward_basis = _build_fourier_basis(size, 0, size).flatten(0, 1)
        spectra = torch.einsum("fpc,oic->fpoi", _build_fourier_basis(size, 0, size + 1), weight)
        self.multipliers = [PackedLinear(spectrum.flatten(0, 1), None) for spectrum in spectra]
        # The inverse transform takes the four real products that make up each complex product.
        cos, sin = _build_fourier_basis(size, -size, size).unbind(1)
        self.inverse_basis = torch.stack([cos, -sin, sin, cos], dim=1).flatten(0, 1).T / size

    def __call__(self, row: Tensor) -> Tensor:
        size = self.block_size
        blocks = F.pad(row, (0, 0, 0, -len(row) % size)).unflatten(0, (-1, size))
        block_count = len(blocks)
        spectra = torch.bmm(self.forward_basis.expand(block_count, -1, -1), blocks)
        products = [
            multiply(spectrum.flatten(0, 1)).view(block_count, 4, -1)
            for multiply, spectrum in zip(self.multipliers, spectra.split(2, dim=1), strict=True)
        ]
        inverse_basis = self.inverse_basis.expand(block_count, -1, -1)
        partial_sums = torch.bmm(inverse_basis, torch.cat(products, dim=1))
        # Each block contributes to its own pixels, and to those of the previous block.
        result = (partial_sums[:-1, size:] + partial_sums[1:, :size]).flatten(0, 1)

        smallest, largest = result.abs().amax(dim=1).aminmax()
        is_accurate = largest < _MAX_FOURIER_DYNAMIC_RANGE * smallest.clamp(min=1)  # False for NaN
        if not is_accurate:
            return self.get_fallback()(row)
        result = result[: len(row) - size]
        if self.bias is not None:
            result += self.bias
        return result.relu_() if self.has_relu else result


def count_effective_channels(
    output_channels: int, channels_per_group: int = 1, groups: int = 1
) -> int:
    """Return the output channels of a convolution for the cost model, rounded up to SIMD lanes."""
    is_depthwise = channels_per_group == 1 and groups > 1 and groups == output_channels
    if is_depthwise:
        return _DEPTHWISE_COST * output_channels
    return groups * math.ceil(output_channels / groups / _SIMD_WIDTH) * _SIMD_WIDTH


def _unroll_bands(weight: Tensor, bands: BandGeometry) -> Tensor:
    """Expand the band axis of (n_out, n_in, n_columns, n_bands) to a Toeplitz matrix.

    The result has the shape (output_length * n_out, input_length * n_in, n_columns).
    """
    kernel_size = weight.shape[3]
    input_bands = torch.arange(bands.input_length, device=weight.device)
    starts = torch.arange(bands.output_length, device=weight.device) * bands.stride - bands.padding
    offsets = input_bands - starts[:, None]
    tap_indexes = offsets // bands.dilation
    has_tap = (offsets >= 0) & (tap_indexes < kernel_size) & (offsets % bands.dilation == 0)
    toeplitz = F.pad(weight, (0, 1))[..., tap_indexes.where(has_tap, kernel_size)]
    return toeplitz.permute(3, 0, 4, 1, 2).flatten(2, 3).flatten(0, 1)


def _build_fourier_basis(block_size: int, start: int, stop: int) -> Tensor:
    """Return cosines and sines (block_size, 2, stop - start) with a period of ``2 * block_size``.

    The frequencies are half-integers, so that no coefficient is purely real and a special case.
    """
    frequencies = torch.arange(block_size, dtype=torch.float64, device="cpu") + 0.5
    angles = frequencies[:, None] * torch.arange(start, stop, device="cpu") * math.pi / block_size
    return torch.stack([angles.cos(), angles.sin()], dim=1).float()
