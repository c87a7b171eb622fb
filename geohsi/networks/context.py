"""Spatial context from an edge-preserving à trous filter, and the base of networks that use it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT_LEVELS = (0, 2, 4)
GUIDE_COUNT = 10  # leading channels whose differences define the edges
LOG2_E = math.log2(math.e)  # torch.exp2 can be four times as fast as torch.exp

_RANGE_VARIANCE = 6.0  # mean squared guide difference, in noise variances, at a weight of 1/e
_STEP_WEIGHT = 0.6  # spatial weight of one step along one axis
_MIN_EXPONENT = -40  # avoids subnormal weights, which are slow on a CPU
_FORWARD_STEPS = ((0, 1), (1, -1), (1, 0), (1, 1))
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 2**11, 2**18  # pixels


def get_context_radius(level: int) -> int:
    """Return the radius in pixels of the receptive field of a context level."""
    return 2**level - 1


def compute_context(images: Tensor, depth: int = CONTEXT_LEVELS[-1]) -> list[Tensor]:
    """Filter images repeatedly with a 3 x 3 bilateral kernel at dilations 1, 2, 4 and so on.

    Parameters
    ----------
    images
        ``(N, y, x, channel)``. A pixel whose guide channels are all 0 is nodata, and does not
        contribute to its neighbours.
    depth
        The number of filter passes.

    Returns
    -------
    list of torch.Tensor
        The `CONTEXT_LEVELS` up to `depth`, each cropped by ``get_context_radius(depth)``.
    """
    levels = []
    for level in range(depth + 1):
        if level > 0:
            images = _apply_filter(images, dilation=2 ** (level - 1))
        if level in CONTEXT_LEVELS:
            levels.append(
                _crop_margin(images, get_context_radius(depth) - get_context_radius(level))
            )
    return levels


class ContextNetwork(nn.Module):
    """Base of the networks that classify a pixel from its context levels.

    A subclass defines `depth` and `score_pixels`.
    """

    @property
    def depth(self) -> int:
        """The highest context level that the network uses."""
        return CONTEXT_LEVELS[-1]

    @property
    def window(self) -> int:
        """The width of the receptive field in pixels."""
        return 2 * get_context_radius(self.depth) + 1

    score_pixels: Callable[[Tensor], Tensor]  # (pixel, level, channel) to (pixel, output)

    def forward(self, spectra: Tensor, lidar: Tensor | None = None) -> Tensor:
        """Return the logits ``(N, output)`` of windows ``(N, channel, window, window)``."""
        windows = spectra if lidar is None else torch.cat([spectra, lidar], dim=1)
        with torch.autocast(windows.device.type, enabled=False):
            levels = compute_context(windows.movedim(1, -1).contiguous(), self.depth)
            return self.score_pixels(torch.stack(levels, dim=3).flatten(0, 2))

    def evaluate_tile(
        self, tile: Tensor, score: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return ``(output, y, x)`` for a tile ``(channel, y + window - 1, x + window - 1)``.

        `score` replaces `score_pixels`.
        """
        score = score or self.score_pixels
        # Classes differ by a few noise deviations, which half precision cannot represent.
        with torch.autocast(tile.device.type, enabled=False):
            images = tile.movedim(0, -1)[None].contiguous()
            levels = [level[0] for level in compute_context(images, self.depth)]
            height, width = levels[0].shape[:2]
            row_count = max((_CPU_BATCH_SIZE if tile.is_cpu else _GPU_BATCH_SIZE) // width, 1)
            outputs = [
                score(torch.stack(strips, dim=2).flatten(0, 1)).T
                for strips in zip(*(level.split(row_count) for level in levels), strict=True)
            ]
        return torch.cat(outputs, dim=1).unflatten(1, (height, width))


def _crop_margin(images: Tensor, margin: int) -> Tensor:
    """Remove `margin` pixels from each side of ``(N, y, x, ...)``."""
    return images[:, margin : images.shape[1] - margin, margin : images.shape[2] - margin]


def _apply_filter(images: Tensor, dilation: int) -> Tensor:
    """Return one filter pass, which is smaller than `images` by `dilation` on each side."""
    shape = images.shape[:3]
    pixels = images.flatten(0, 2)
    # In flattened images each neighbour is at a constant offset. Offsets that wrap around a row
    # only affect the margin, which is cropped.
    guides = pixels[:, :GUIDE_COUNT].T.contiguous()
    is_valid = guides.abs().amax(dim=0).sign_()
    weights = guides.new_ones(2 * len(_FORWARD_STEPS) + 1, len(pixels))
    offsets = [0]
    for down, across in _FORWARD_STEPS:
        offset = dilation * (down * shape[2] + across)
        distances = (guides[:, offset:] - guides[:, :-offset]).square_().sum(dim=0)
        exponents = distances.mul_(-LOG2_E / _RANGE_VARIANCE / len(guides))
        pair_weights = exponents.clamp_(min=_MIN_EXPONENT).exp2_()
        pair_weights.mul_(is_valid[offset:]).mul_(is_valid[:-offset])
        pair_weights.mul_(_STEP_WEIGHT ** (down**2 + across**2))
        # The weight is symmetric, so it serves both pixels of the pair.
        weights[len(offsets), :-offset] = pair_weights
        weights[len(offsets) + 1, offset:] = pair_weights
        offsets += [offset, -offset]
    weights /= weights.sum(dim=0)
    weights = _crop_margin(weights.T.unflatten(0, shape), dilation)

    indexes = torch.arange(len(pixels), dtype=torch.int32, device=images.device)
    centres = _crop_margin(indexes.view(shape), dilation).reshape(-1, 1)
    # An embedding bag computes the weighted sum of nine rows in one pass over memory.
    sums = F.embedding_bag(
        centres + indexes.new_tensor(offsets),
        pixels,
        mode="sum",
        per_sample_weights=weights.contiguous().flatten(0, 2),
    )
    return sums.unflatten(0, weights.shape[:3])
