"""An adapter that gives every window network the same interface."""

import math
from collections.abc import Callable
from itertools import chain, pairwise

import torch
from torch import Tensor, nn

from .layers import invert_softmax

BatchIndex = slice | list[int]

# The conversion from (N, bands, w, w) to each layout.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "NCHW": lambda spectra: spectra,
    "N1CHW": lambda spectra: spectra.unsqueeze(1),
    "N1HWC": lambda spectra: spectra.permute(0, 2, 3, 1).unsqueeze(1),
}

_CPU_BATCH_SIZE = 128
_GPU_BATCH_SIZE = 4096


class WindowAdapter(nn.Module):
    """Calls a network on windows ``(N, n_channels, w, w)``, and returns logits ``(N, n_classes)``.

    Parameters
    ----------
    network
        If it returns a tuple, the first item is used. If it returns a square map of odd width,
        the centre pixel is used.
    window
        The width ``w`` in pixels.
    input_sizes
        The number of channels of each of the network's arguments: the spectra, and then any LiDAR.
    layout
        The key in `LAYOUTS` for the spectra. LiDAR is always ``(N, n_layers, w, w)``.
    softmax
        Whether the network returns probabilities, which are then converted to logits.
    """

    def __init__(
        self,
        network: nn.Module,
        window: int,
        input_sizes: tuple[int, ...],
        layout: str = "NCHW",
        *,
        softmax: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.window = window
        self.input_sizes = input_sizes
        self.layout = layout
        self.softmax = softmax

    def forward(self, windows: Tensor) -> Tensor:
        spectra, *lidar = windows.split(list(self.input_sizes), dim=1)
        inputs = [LAYOUTS[self.layout](spectra), *lidar]
        output = self.network(*(tensor.contiguous() for tensor in inputs))
        if isinstance(output, tuple | list):
            output = output[0]
        if output.ndim == 4:
            height, width = output.shape[2:]
            if height == width and width % 2 == 1:
                output = output[:, :, height // 2, width // 2]
        output = output.reshape(windows.shape[0], -1)
        return invert_softmax(output) if self.softmax else output

    def generate_noise(self, *shape: int) -> Tensor:
        """Return seeded standard normal values on the network's device."""
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        state_tensor = next(chain(self.parameters(), self.buffers()), None)
        return noise if state_tensor is None else noise.to(state_tensor.device)

    def evaluate_windows(
        self, tile: Tensor, forward: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return the logits of every window of a tile, by extracting the windows in batches.

        Parameters
        ----------
        tile : Tensor of shape (n_channels, height + w - 1, width + w - 1)
        forward
            The function to call on each batch. By default, it is this module.

        Returns
        -------
        Tensor of shape (n_classes, height, width)
        """
        function = self if forward is None else forward
        windows = tile.unfold(1, self.window, 1).unfold(2, self.window, 1).movedim(0, 2)
        height, width = windows.shape[:2]
        pixel_indexes = torch.arange(height * width, device=tile.device)

        def compute_logits(index: BatchIndex) -> Tensor:
            return function(windows[pixel_indexes[index] // width, pixel_indexes[index] % width])

        batch_size = _CPU_BATCH_SIZE if tile.is_cpu else _GPU_BATCH_SIZE
        logits = run_in_batches(compute_logits, height * width, batch_size)
        return logits.T.unflatten(1, (height, width))


def run_in_batches(
    function: Callable[[BatchIndex], Tensor], window_count: int, max_batch_size: int
) -> Tensor:
    """Concatenate ``function(index)`` over batches of nearly equal size, and at least two windows.

    A network that calls ``squeeze()`` would lose a batch axis of length 1.
    """
    if window_count == 1:
        return function([0, 0])[:1]
    batch_count = math.ceil(window_count / max_batch_size)
    boundaries = [window_count * index // batch_count for index in range(batch_count + 1)]
    results = [function(slice(start, stop)) for start, stop in pairwise(boundaries)]
    return torch.cat(results) if len(results) > 1 else results[0]
