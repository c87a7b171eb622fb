"""Selecting the fastest exact method of evaluating a window network on a tile.

In order of preference, the methods are dense evaluation, batches of windows, and single windows.
"""

import copy
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .blend import Blend
from .cnn3d import CNN3D
from .context import ContextNetwork
from .dense.evaluator import DenseEvaluator
from .dense.recording import DataDependenceError, UnsupportedOperationError
from .hybridsn import HybridSN
from .listnet import LiSTNet
from .onednn import freeze_linear_layers
from .ssrn import SSRN
from .window_adapter import WindowAdapter

TileFunction = Callable[[Tensor], Tensor]

_VERIFIED_NETWORKS = (LiSTNet, CNN3D, HybridSN, SSRN)  # tested against per-window evaluation
_FULLY_DENSE_SUMMARY = "All of it runs densely."


class _ProbeCase(NamedTuple):
    transform: Callable[[Tensor], Tensor]  # from standard normal noise to input values
    tolerance: float  # relative to the largest logit of a window


# Large inputs reach the branches of activations that standardised inputs do not.
_PROBE_CASES = (
    _ProbeCase(lambda noise: noise, 5e-5),
    _ProbeCase(lambda noise: noise.sigmoid(), 5e-5),
    _ProbeCase(lambda noise: 20 * noise, 2e-3),
    _ProbeCase(lambda noise: 5000 * noise.sigmoid(), 2e-2),
)


class _EvaluationMethod(NamedTuple):
    evaluate_tile: TileFunction
    summary: str


def build_evaluator(module: WindowAdapter) -> TileFunction:
    """Return the fastest function that gives the logits of `module` for every window of a tile.

    A custom network is evaluated densely only if that reproduces its logits on random windows.

    Parameters
    ----------
    module
        In eval mode, on the device that the tiles will be on.

    Returns
    -------
    callable
        From a tile ``(n_channels, height + window - 1, width + window - 1)`` to logits
        ``(n_classes, height, width)``.
    """
    if isinstance(module.network, Blend):
        return module.network.build_evaluator()
    if isinstance(module.network, ContextNetwork):
        return freeze_linear_layers(module.network).evaluate_tile
    return _select_method(module).evaluate_tile


def describe_evaluation(module: WindowAdapter) -> str:
    """Return a sentence on how much of `module` runs densely, and which layer ends that part."""
    if isinstance(module.network, Blend | ContextNetwork):
        return _FULLY_DENSE_SUMMARY
    return _select_method(copy.deepcopy(module).eval()).summary


@torch.inference_mode()
def _select_method(module: WindowAdapter) -> _EvaluationMethod:
    if _is_unmodified_built_in(module):
        dense = DenseEvaluator(module)
        return _EvaluationMethod(dense, _summarize_dense_part(dense))
    probe = _Probe(module)
    try:
        dense = DenseEvaluator(module)
        if probe.is_reproduced_by(dense):
            return _EvaluationMethod(dense, _summarize_dense_part(dense))
        reason = "dense evaluation gave different logits on random windows"
    except DataDependenceError as error:
        return _build_single_window_method(module, str(error))
    except UnsupportedOperationError as error:
        reason = str(error)
    except Exception:  # a custom module can raise anything, and the fallback needs no recording
        reason = "its forward pass cannot be recorded"
    if probe.is_deterministic() and not probe.is_reproduced_by(module.evaluate_windows):
        return _build_single_window_method(module, "the windows of a batch affect each other")
    evaluate_tile = _bind_thread_local_copy(WindowAdapter.evaluate_windows, module)
    return _EvaluationMethod(evaluate_tile, f"None of it runs densely, since {reason}.")


def _is_unmodified_built_in(module: WindowAdapter) -> bool:
    trusted_packages = "torch.nn.", f"{__package__}."
    return type(module.network) in _VERIFIED_NETWORKS and all(
        type(layer).__module__.startswith(trusted_packages) for layer in module.modules()
    )


class _Probe:
    """A random tile of two windows for each of `_PROBE_CASES`, and the module's logits for it."""

    def __init__(self, module: WindowAdapter) -> None:
        self.module = module
        tile_shape = sum(module.input_sizes), module.window, module.window + 1
        noise = module.generate_noise(len(_PROBE_CASES), *tile_shape)
        self.tiles = [case.transform(tile) for case, tile in zip(_PROBE_CASES, noise, strict=True)]
        self.expected = [module.evaluate_windows(tile) for tile in self.tiles]

    def is_reproduced_by(self, evaluate_tile: TileFunction) -> bool:
        """Return whether one call on the concatenated tiles gives the expected logits."""
        logits = evaluate_tile(torch.cat(self.tiles, dim=2)).split(self.module.window + 1, dim=2)
        return self._matches_expected([tile_logits[..., :2] for tile_logits in logits])

    def is_deterministic(self) -> bool:
        """Return whether the module gives the same logits for the same batches again."""
        return self._matches_expected([self.module.evaluate_windows(tile) for tile in self.tiles])

    def _matches_expected(self, logits: list[Tensor]) -> bool:
        for actual, expected, case in zip(logits, self.expected, _PROBE_CASES, strict=True):
            scale = expected.nan_to_num(0, 0, 0).abs().amax(dim=0).clamp(min=1)
            is_close = torch.isclose(
                actual / scale, expected / scale, rtol=0, atol=case.tolerance, equal_nan=True
            )
            if not is_close.all():
                return False
        return True


def _build_single_window_method(module: WindowAdapter, reason: str) -> _EvaluationMethod:
    """Return a method that evaluates each window in a batch of its own."""

    def forward_each_window(
        local_module: WindowAdapter, copy_count: int, windows: Tensor
    ) -> Tensor:
        batches = (window.repeat(copy_count, 1, 1, 1) for window in windows)
        return torch.stack([local_module(batch)[0] for batch in batches])

    copy_count = 1
    example = module.generate_noise(1, sum(module.input_sizes), module.window, module.window)
    try:
        forward_each_window(module, copy_count, example)
    except (RuntimeError, IndexError):  # `squeeze()` removes a batch axis of length 1
        copy_count = 2

    def evaluate_tile(local_module: WindowAdapter, tile: Tensor) -> Tensor:
        forward = partial(forward_each_window, local_module, copy_count)
        return local_module.evaluate_windows(tile, forward)

    summary = f"It runs on one window at a time, since {reason}."
    return _EvaluationMethod(_bind_thread_local_copy(evaluate_tile, module), summary)


def _bind_thread_local_copy(
    function: Callable[[WindowAdapter, Tensor], Tensor], module: WindowAdapter
) -> TileFunction:
    """Give each thread a copy that shares only the parameters, as `forward` may set attributes."""
    thread_state = threading.local()

    def evaluate_tile(tile: Tensor) -> Tensor:
        if not hasattr(thread_state, "module"):
            shared = {id(parameter): parameter for parameter in module.parameters()}
            thread_state.module = copy.deepcopy(module, memo=shared)
        return function(thread_state.module, tile)

    return evaluate_tile


def _summarize_dense_part(dense: DenseEvaluator) -> str:
    boundary = dense.first_windowed_operation
    if boundary is None:
        return _FULLY_DENSE_SUMMARY
    if dense.dense_fraction == 0:
        return f"None of it runs densely: it runs on windows from {boundary} on."
    percent = min(max(round(100 * dense.dense_fraction), 1), 99)
    return (
        f"About {percent} % of its arithmetic runs densely, "
        f"and the rest on windows from {boundary} on."
    )
