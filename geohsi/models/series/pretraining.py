"""Self-supervised pretraining of SITS-BERT: mask clear dates, and learn to reconstruct them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...core.errors import GeohsiError, check_integer, get_option
from ...networks.encoder import SeriesEncoder
from ...networks.recipes import Schedule, build_adamw
from ...runtime.devices import Device
from ...runtime.training import TrainingConfig, seed_torch, train_network
from ...timeseries.gap_simulation import select_validation_dates
from ...timeseries.series import SAMPLE_PIXEL_COUNT, Series, SeriesSample
from ..model import Model
from .preprocessor import SeriesPreprocessor, draw_observations
from .tokens import WINDOW_DAYS, Tokens, fit_encoder_scaling

_MIN_DATE_COUNT = 3
_TOKENS_PER_BATCH = 1600
_STEPS_PER_ROUND, _MAX_ROUND_COUNT = 160, 5
_VALIDATION_BATCH_COUNT, _MIN_RELATIVE_IMPROVEMENT = 16, 0.005
_MASK_PROBABILITY, _MAX_GAP_DAYS = 0.15, 100  # scattered dates, and one contiguous gap
_MAX_SHIFT_DAYS, _MAX_JITTER_DAYS = 12, 1
_MAX_HAZE_OFFSET = 6  # in time steps, between a date and the source of its haze residual
_GAIN_STD = 0.06
_REFERENCE_SCHEDULE = Schedule(build_adamw(0), 1e-4, 128, epochs=100)


def pretrain(
    cube: xr.DataArray,
    *,
    mask: xr.DataArray | None = None,
    recipe: str = "fast",
    epochs: int | None = None,
    pixels: int = SAMPLE_PIXEL_COUNT,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
) -> Model:
    """Train SITS-BERT, without labels, on a sample of the pixels.

    Parameters
    ----------
    mask
        True where values must not be used. It broadcasts by dimension name.
    recipe
        ``"fast"`` learns a correction to a smoother's estimate. ``"reference"`` is the published
        training, which predicts masked dates directly.
    epochs
        The number of passes over the sample. By default the fast recipe stops early, when its
        error on held-out dates no longer falls.
    pixels
        The size of the sample, whatever the size of the cube.
    seed
        Seeds the sample and the training.
    device
        By default, the first available of CUDA, MPS and CPU.
    progress
        Show a progress bar.

    Returns
    -------
    Model
    """
    get_option("recipe", recipe, dict.fromkeys(("fast", "reference")))
    config = TrainingConfig(epochs=epochs, seed=seed, device=device, progress=progress)
    series = Series.from_xarray(cube, mask)
    sample = series.draw_sample(seed, check_integer("pixels", pixels)).require_clear_pixels()
    return pretrain_on_sample(sample, series.bands, config, recipe.lower())


def pretrain_on_sample(
    sample: SeriesSample, bands: tuple[str, ...], config: TrainingConfig, recipe: str = "fast"
) -> Model:
    """Run `pretrain` on a sample that has been read already."""
    clear_counts = np.isfinite(sample.values).all(axis=1).sum(axis=0)
    if clear_counts.max() < _MIN_DATE_COUNT:
        raise GeohsiError(
            f"Pretraining needs pixels with {_MIN_DATE_COUNT} clear dates, and none has more than "
            f"{clear_counts.max()}."
        )
    values, rng = sample.values[..., clear_counts > 0], np.random.default_rng(config.seed)
    is_fast, device = recipe == "fast", config.torch_device
    masker = _ResidualMasker(sample, rng) if is_fast else _ReferenceMasker(sample, rng)
    is_held_out = select_validation_dates(sample.days, sample.clear_fractions)[:, None] & is_fast
    schedule = _REFERENCE_SCHEDULE
    if is_fast:
        schedule = _build_fast_schedule(
            clear_counts.mean() * min(WINDOW_DAYS / np.ptp(sample.days), 1)
        )

    with seed_torch(config.seed, device):
        encoder = SeriesEncoder(0, 0, len(bands), predicts_residual=is_fast)
        if is_fast:
            fit_encoder_scaling(encoder, sample.values)

        def compute_loss(indexes: Tensor) -> Tensor:
            return _compute_loss(encoder, masker(values[..., indexes.cpu().numpy()]), ~is_held_out)

        def train_round(title: str) -> np.ndarray:
            encoder.to(device)
            return train_network(
                encoder, compute_loss, values.shape[-1], schedule, config, title=title
            )

        if is_held_out.any() and config.epochs is None:
            pixels = rng.integers(
                values.shape[-1], size=(_VALIDATION_BATCH_COUNT, schedule.batch_size)
            )
            batches = [masker(values[..., indexes], is_held_out) for indexes in pixels]

            @torch.no_grad()
            def compute_validation_loss() -> float:
                encoder.to(device)
                return sum(float(_compute_loss(encoder, batch, is_held_out)) for batch in batches)

            history = _train_with_early_stopping(encoder, train_round, compute_validation_loss)
        else:
            history = train_round("Pretraining SITS-BERT")
    preprocessor = SeriesPreprocessor(bands, draw_observations(sample.values))
    return Model(preprocessor, encoder, name="bert", recipe=recipe, history=history)


@dataclass(frozen=True)
class MaskedBatch:
    """A batch of inputs and targets for masked reconstruction.

    Attributes
    ----------
    inputs, targets
        ``(time, band, pixel)``.
    days
        The dates, which broadcast to ``(time, pixel)``.
    is_observed, is_masked
        ``(time, pixel)``: the dates that the network attends to, and those that it reconstructs.
    """

    inputs: np.ndarray
    targets: np.ndarray
    days: np.ndarray
    is_observed: np.ndarray
    is_masked: np.ndarray


class _ReferenceMasker:
    """Sets scattered dates to zero."""

    def __init__(self, sample: SeriesSample, rng: np.random.Generator) -> None:
        self.days, self.rng = sample.days, rng

    def __call__(
        self, values: np.ndarray, is_always_masked: np.ndarray | bool = False
    ) -> MaskedBatch:
        is_clear, is_anchor, _ = _draw_windows(values, self.days, self.rng)
        is_masked = (
            (self.rng.random(is_clear.shape) < _MASK_PROBABILITY) | is_always_masked
        ) & ~is_anchor
        inputs = np.where(is_masked[:, None], 0, values)
        return MaskedBatch(inputs, values, self.days, is_clear & ~is_masked, is_clear & is_masked)


class _ResidualMasker:
    """Replaces scattered dates and one long gap with a smoother's estimate from the other dates.

    All pixels of a day share its haze, so a cube has only as many examples of haze as it has days,
    and the network would overfit them. Each series therefore has its dates shifted, and its haze
    shuffled among neighbouring days.
    """

    def __init__(self, sample: SeriesSample, rng: np.random.Generator) -> None:
        self.days, self.rng, self.smoother = sample.days, rng, sample.smoother
        self.haze, _ = self.smoother.compute_date_residuals(sample.values[..., :512], sample.days)
        clear_fractions = np.isfinite(sample.values).mean(axis=(1, 2))
        self.haze_source_indexes = np.flatnonzero(clear_fractions >= clear_fractions.max() / 10)

    def __call__(
        self, values: np.ndarray, is_always_masked: np.ndarray | bool = False
    ) -> MaskedBatch:
        """`is_always_masked` ``(time, 1)`` marks dates that are always masked."""
        days, rng, pixel_count = self.days, self.rng, values.shape[-1]
        targets = self._shuffle_haze(values)
        targets = targets * (1 + _GAIN_STD * rng.standard_normal(values.shape[1:], np.float32))
        is_clear, is_anchor, window_starts = _draw_windows(targets, days, rng)

        window_length = min(WINDOW_DAYS, np.ptp(days))
        gap_centres = window_starts + rng.uniform(0, window_length, pixel_count)
        gap_lengths = rng.uniform(0.1, 1, pixel_count) * min(_MAX_GAP_DAYS, window_length / 3)
        is_masked = rng.random(is_clear.shape) < _MASK_PROBABILITY
        is_masked |= np.abs(days[:, None] - gap_centres) < gap_lengths / 2
        is_masked = (is_masked | is_always_masked) & ~is_anchor

        estimates = self.smoother.smooth(np.where(is_masked[:, None], np.nan, targets), days)
        inputs = np.where(is_masked[:, None], estimates, targets)
        shifted_days = days[:, None] + self._draw_offsets(_MAX_SHIFT_DAYS, pixel_count)
        shifted_days = shifted_days + self._draw_offsets(_MAX_JITTER_DAYS, *is_clear.shape)
        return MaskedBatch(
            inputs, targets, shifted_days, is_clear & ~is_masked, is_clear & is_masked
        )

    def _shuffle_haze(self, values: np.ndarray) -> np.ndarray:
        shape, dates = (len(self.days), values.shape[-1]), np.arange(len(self.days))[:, None]
        source_positions = self.haze_source_indexes.searchsorted(dates) + self._draw_offsets(
            _MAX_HAZE_OFFSET, *shape
        )
        # The swap probability is uniform per series, so some keep persistent states such as snow.
        is_swapped = self.rng.random(shape) < self.rng.random(values.shape[-1])
        sources = np.where(
            is_swapped, self.haze_source_indexes.take(source_positions, mode="clip"), dates
        )
        changes = self.haze[sources, :, 0].swapaxes(1, 2) - self.haze
        return self.smoother.expand(self.smoother.compress(values) + changes)

    def _draw_offsets(self, limit: int, *shape: int) -> np.ndarray:
        return self.rng.integers(-limit, limit + 1, shape)


def _draw_windows(
    values: np.ndarray, days: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw a year around one clear date, the anchor, of each series.

    Returns the clear dates in that year, the anchor, which is never masked, and the first day.
    """
    is_clear = np.isfinite(values).all(axis=1)
    anchors = days[np.where(is_clear, rng.random(is_clear.shape), -1).argmax(axis=0)]
    starts = anchors - rng.integers(0, WINDOW_DAYS + 1, len(anchors))
    starts = starts.clip(days[0], max(days[-1] - WINDOW_DAYS, days[0]))
    offsets = days[:, None] - starts
    return is_clear & (offsets >= 0) & (offsets <= WINDOW_DAYS), days[:, None] == anchors, starts


def _compute_loss(encoder: SeriesEncoder, batch: MaskedBatch, is_scored_date: np.ndarray) -> Tensor:
    """Return the mean absolute error of a residual network, or else the mean squared error."""
    is_scored = batch.is_masked & is_scored_date
    tokens = Tokens.pack(batch.inputs, batch.days, batch.is_observed, is_scored)
    tokens = tokens.to(encoder.mean.device)
    errors = encoder.reconstruct(*tokens.tensors) - encoder.scale(tokens.select(batch.targets))
    # Weight each band so that errors in scaled units approximate errors in reflectance.
    band_weights = encoder.asinh_scale * encoder.std
    errors = errors[tokens.select(is_scored)] * band_weights / band_weights.mean()
    losses = errors.abs() if encoder.predicts_residual else errors.square()
    return losses.sum() / max(losses.numel(), 1)


def _build_fast_schedule(token_count: float) -> Schedule:
    """Return a schedule with about `_TOKENS_PER_BATCH` tokens per batch, for any series length."""
    batch_size = int(np.clip(_TOKENS_PER_BATCH / token_count, 4, 64))
    return Schedule(
        build_adamw(0.05),
        1e-3,
        batch_size,
        step_count=lambda _: _STEPS_PER_ROUND,
        one_cycle=True,
        max_gradient_norm=1,
    )


def _train_with_early_stopping(
    encoder: SeriesEncoder,
    train_round: Callable[[str], np.ndarray],
    compute_validation_loss: Callable[[], float],
) -> np.ndarray:
    """Train in rounds until the validation loss stops falling, and keep the best round."""
    losses, best_loss, best_state = [], compute_validation_loss(), {}
    for number in range(1, _MAX_ROUND_COUNT + 1):
        losses.append(train_round(f"Pretraining SITS-BERT, round {number}"))
        previous_best, loss = best_loss, compute_validation_loss()
        if number == 1 or loss < best_loss:
            best_loss, best_state = loss, copy.deepcopy(encoder.state_dict())
        if loss >= (1 - _MIN_RELATIVE_IMPROVEMENT) * previous_best:
            break
    encoder.cpu().load_state_dict(best_state)
    return np.concatenate(losses)
