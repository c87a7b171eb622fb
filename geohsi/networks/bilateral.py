"""The bilateral filter for class probabilities."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from .context import LOG2_E

# With this standard deviation of the range kernel and a size of 7, a confident line that is one
# pixel wide is kept, and a single pixel is not.
_RANGE_STD = 0.62
_CPU_STRIP_SIZE = 2**17  # values, so that a strip and its neighbours stay in the cache


def smooth_probabilities(probabilities: Tensor, radius: int) -> Tensor:
    """Average each pixel's probabilities with those of near and similar pixels.

    Parameters
    ----------
    probabilities
        ``(class, y + 2 * radius, x + 2 * radius)``, with 0 in every class for nodata.
    radius
        The radius of the neighbourhood in pixels.

    Returns
    -------
    torch.Tensor
        ``(class, y, x)``. The values at nodata pixels are meaningless.
    """
    class_count, padded_height, stride = probabilities.shape
    height, width = padded_height - 2 * radius, stride - 2 * radius
    # In flattened rows each neighbour is at a constant offset.
    pixels = F.pad(probabilities.flatten(1), (radius, radius))
    # -|p - q|² / 2 = p·q - |q|² / 2 - |p|² / 2, and the last term cancels in the normalisation.
    range_factor = LOG2_E / _RANGE_STD**2
    neighbour_terms = pixels.square().sum(dim=0) * (-range_factor / 2)
    spatial_factor = LOG2_E / (2 * ((radius + 1) / 2) ** 2)
    result = pixels.new_zeros(class_count, height * stride)
    strip_length = max(_CPU_STRIP_SIZE // class_count, 1024) if pixels.is_cpu else height * stride
    start = radius * stride + radius
    for sums in result.split(strip_length, dim=1):
        length = sums.shape[1]
        centres = pixels[:, start : start + length] * range_factor
        for down, across in product(range(-radius, radius + 1), repeat=2):
            first = start + down * stride + across
            neighbours = pixels[:, first : first + length]
            exponents = torch.linalg.vecdot(centres, neighbours, dim=0)
            exponents += neighbour_terms[first : first + length]
            exponents -= (down**2 + across**2) * spatial_factor
            sums.addcmul_(neighbours, exponents.exp2_())
        start += length
    result = result.unflatten(1, (height, stride))[:, :, radius : radius + width]
    return result / result.sum(dim=0)
