"""The training loop."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from numbers import Real

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import GeohsiError, build_argument_error, check_integer
from ..core.progress import create_progress_bar
from ..networks.recipes import Schedule
from .devices import Device, resolve_device

_SEED_LOCK = threading.RLock()
_WARM_UP_FRACTION = 0.15
_LOSS_CHECK_INTERVAL = 50  # steps; reading the loss synchronises a GPU


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The user's overrides of a `Schedule`, and how to run it. None keeps the schedule's value."""

    epochs: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    seed: int = 0
    device: Device = None
    progress: bool = True

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_integer("epochs", self.epochs)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, 2)
        if self.learning_rate is not None and not is_positive_number(self.learning_rate):
            raise build_argument_error("learning_rate", "a number over 0", self.learning_rate)
        check_integer("seed", self.seed, 0)
        resolve_device(self.device)

    @property
    def torch_device(self) -> torch.device:
        """The device to train on."""
        return resolve_device(self.device)


def is_positive_number(value: object) -> bool:
    """Return whether `value` is a finite real number over 0."""
    return isinstance(value, Real) and 0 < float(value) < math.inf


@contextmanager
def seed_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Make torch deterministic in the block, and restore the caller's state afterwards.

    Layers draw from torch's global generator, so a lock serialises the threads that enter.
    """
    seed = check_integer("seed", seed, 0) % 2**63
    is_cpu, cudnn = device.type == "cpu", torch.backends.cudnn
    devices = [] if is_cpu else range(torch.get_device_module(device.type).device_count())
    with (
        _SEED_LOCK,
        torch.random.fork_rng(devices, device_type=device.type),
        torch.inference_mode(False),
    ):
        saved_flags, saved_dtype = (cudnn.deterministic, cudnn.benchmark), torch.get_default_dtype()
        if is_cpu:  # torch.manual_seed would also reseed the GPUs, whose state is not saved
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        cudnn.deterministic, cudnn.benchmark = True, False
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = saved_flags
            torch.set_default_dtype(saved_dtype)


@torch.enable_grad()
def train_network(
    network: nn.Module,
    compute_loss: Callable[[Tensor], Tensor],
    sample_count: int,
    schedule: Schedule,
    config: TrainingConfig,
    *,
    title: str,
) -> np.ndarray:
    """Train a network in place, and leave it on the CPU in eval mode.

    Parameters
    ----------
    network
        The module, on the training device.
    compute_loss
        Returns the loss for a tensor of sample indexes, which is on the same device.
    sample_count
        The number of samples in an epoch.
    schedule, config
        The optimiser and the length, and the user's overrides.
    title
        The label of the progress bar.

    Returns
    -------
    numpy.ndarray
        The loss at each step.
    """
    device = next(network.parameters()).device
    step_count = schedule.count_steps(sample_count, config.epochs, config.batch_size)
    batches = _generate_batches(sample_count, config.batch_size or schedule.batch_size, device)
    peak_rate = config.learning_rate or schedule.learning_rate
    optimizer = schedule.optimizer(network.parameters(), peak_rate)
    losses = torch.zeros(step_count, device=device)
    network.train()
    with create_progress_bar(title, step_count, enabled=config.progress) as bar:
        for step, batch in enumerate(islice(batches, step_count)):
            if schedule.one_cycle:
                optimizer.param_groups[0]["lr"] = peak_rate * _get_rate_factor(step, step_count)
            loss = compute_loss(batch)
            optimizer.zero_grad()
            loss.backward()
            if schedule.max_gradient_norm:
                nn.utils.clip_grad_norm_(network.parameters(), schedule.max_gradient_norm)
            optimizer.step()
            losses[step] = loss.detach()
            bar.update()
            if (step + 1) % _LOSS_CHECK_INTERVAL == 0:
                recent_loss = losses[step + 1 - _LOSS_CHECK_INTERVAL : step + 1].mean()
                _check_finite(recent_loss)
                bar.set_postfix_str(f"loss {float(recent_loss):.3f}", refresh=False)
    _check_finite(losses, *network.parameters())
    network.zero_grad()
    network.cpu().eval()
    return losses.cpu().numpy()


def _check_finite(*tensors: Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise GeohsiError(
            "Training diverged: the loss is not finite. Check the input for undeclared nodata."
        )


def _get_rate_factor(step: int, step_count: int) -> float:
    """Return the factor on the peak learning rate: a linear warm-up, then a cosine decay."""
    warm_up_steps = max(_WARM_UP_FRACTION * step_count, 1)
    if step < warm_up_steps:
        return min((step + 1) / warm_up_steps, 1)
    progress = (step - warm_up_steps) / max(step_count - warm_up_steps, 1)
    return (1 + math.cos(math.pi * progress)) / 2


def _generate_batches(sample_count: int, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Yield shuffled batches of nearly equal size. Batch normalisation needs at least 2 samples."""
    batch_count = min(math.ceil(sample_count / batch_size), max(sample_count // 2, 1))
    while True:
        yield from torch.randperm(sample_count, device=device).tensor_split(batch_count)
