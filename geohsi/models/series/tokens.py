"""Running SITS-BERT on whole series ``(time, band, pixel)``, in windows of up to a year."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...networks import SITSBERT
from ...networks.encoder import SeriesEncoder
from ...runtime.devices import resolve_device
from ...runtime.inference import InferenceSession, run_with_oom_split
from ...timeseries.smoothing import compute_arcsinh_scales

WINDOW_DAYS = 364  # from a window's first date to its last; the day of the year must be unique

_EXTRAPOLATION_DAYS = 120  # of dates outside the series that share a window
_CONTEXT_DAYS = 60  # on each side of a date that is reconstructed
_CPU_TOKEN_COUNT, _GPU_TOKEN_COUNT = 2**11, 2**17  # in one batch


@dataclass(frozen=True)
class Tokens:
    """A batch of selected dates, padded to one length.

    Attributes
    ----------
    time_indexes
        ``(pixel, token)``: each token's index on the time axis.
    values, day, observed
        The arguments of `SITSBERT`.
    """

    time_indexes: np.ndarray
    values: Tensor
    day: Tensor
    observed: Tensor

    @classmethod
    def pack(
        cls, values: np.ndarray, days: np.ndarray, is_observed: np.ndarray, is_queried: np.ndarray
    ) -> Self:
        """Select the dates in either mask ``(time, pixel)``. `days` broadcasts to their shape."""
        is_kept = (is_observed | is_queried).T
        indexes = np.argsort(~is_kept, axis=1, kind="stable")[:, : is_kept.sum(axis=1).max()]
        pixels = np.arange(len(indexes))[:, None]
        day = np.broadcast_to(get_day_of_year(days).reshape(len(days), -1), is_observed.shape)
        return cls(
            indexes,
            torch.from_numpy(np.nan_to_num(values[indexes, :, pixels], copy=False)),
            torch.from_numpy(day[indexes, pixels]),
            torch.from_numpy(is_observed[indexes, pixels]),
        )

    def to(self, device: torch.device) -> Self:
        """Copy the tensors to a device."""
        return type(self)(self.time_indexes, *(tensor.to(device) for tensor in self.tensors))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `SITSBERT`."""
        return self.values, self.day, self.observed

    def concatenate(self, other: Self) -> Self:
        """Append another batch's tokens for the same pixels."""
        tensors = (torch.cat(pair, dim=1) for pair in zip(self.tensors, other.tensors, strict=True))
        return type(self)(np.hstack([self.time_indexes, other.time_indexes]), *tensors)

    def select(self, array: np.ndarray) -> Tensor:
        """Return an array ``(time, ..., pixel)`` at the tokens, as ``(pixel, token, ...)``."""
        selected = array[self.time_indexes, ..., np.arange(len(self.time_indexes))[:, None]]
        return torch.from_numpy(selected).to(self.values.device)


def get_day_of_year(days: np.ndarray) -> np.ndarray:
    """Convert days since 1970 to float32 days of the year, from 1."""
    dates = days.astype("datetime64[D]")
    return (dates - dates.astype("datetime64[Y]")).astype(np.float32) + 1


def fit_encoder_scaling(encoder: SeriesEncoder, values: np.ndarray) -> None:
    """Set the encoder's scaling from a sample ``(time, band, pixel)``."""
    asinh_scale = compute_arcsinh_scales(values)
    transformed = np.arcsinh(values / asinh_scale)
    std = np.nanstd(transformed, axis=(0, 2))
    encoder.asinh_scale.copy_(torch.from_numpy(asinh_scale[:, 0]))
    encoder.mean.copy_(torch.from_numpy(np.nanmean(transformed, axis=(0, 2))))
    encoder.std.copy_(torch.from_numpy(np.where(std > 0, std, 1)))


def pack_clear_dates(values: np.ndarray, days: np.ndarray) -> Tensor:
    """Return the input of `SeriesEncoder.embed` for series ``(time, band, pixel)``."""
    is_clear, windows = np.isfinite(values).all(axis=1), []
    for part, is_owned in _generate_windows(days, (days[0], days[-1]), margin=0):
        tokens = Tokens.pack(values[part], days[part], is_clear[part], is_clear[part])
        states = tokens.observed.float() + tokens.select(is_clear[part] & is_owned[:, None])
        packed = torch.cat([tokens.values, tokens.day[..., None], states[..., None]], dim=2)
        windows.append(packed.transpose(0, 1))
    return torch.nn.utils.rnn.pad_sequence(windows).permute(2, 1, 0, 3).contiguous()


def compute_embeddings(
    values: np.ndarray, session: InferenceSession, days: np.ndarray
) -> np.ndarray:
    """Return the mean features ``(128, pixel)`` of each series' clear dates; NaN if it has none."""

    def embed_pixels(part: np.ndarray) -> np.ndarray:
        device, is_clear = resolve_device(session.device), np.isfinite(part).all(axis=1)
        clear_counts = is_clear.sum(axis=0, dtype=np.float32)
        sums = np.zeros((part.shape[-1], SITSBERT.width), np.float32)
        sums[clear_counts == 0] = np.nan
        for dates, is_owned in _generate_windows(days, (days[0], days[-1]), margin=0):
            is_key, is_averaged = is_clear[dates], is_clear[dates] & is_owned[:, None]
            pixels = np.flatnonzero(is_averaged.any(axis=0))
            for batch in _split_into_batches(pixels, [is_key.sum(axis=0)], device):
                # Packing happens outside the session, so that another task computes meanwhile.
                tokens = Tokens.pack(part[dates, :, batch], days[dates], *[is_key[:, batch]] * 2)
                weights = tokens.select(is_averaged[:, batch] / clear_counts[batch])
                with session.acquire() as encoder:
                    pooled = encoder.pool(*tokens.to(device).tensors, weights.to(device))
                    sums[batch] += pooled.float().cpu().numpy()
        return sums.T

    return run_with_oom_split(embed_pixels, values, axis_count=1)


def refine_estimates(
    session: InferenceSession,
    values: np.ndarray,
    estimates: np.ndarray,
    is_queried: np.ndarray,
    days: np.ndarray,
    span: tuple[int, int],
) -> np.ndarray:
    """Return `estimates`, replaced by the encoder's where `is_queried` ``(time, pixel)``.

    A queried date gets a token that no other attends to, even if it is clear. It keeps its
    estimate if no date in its window is clear. `span` is the first and last day of the series.
    """
    device, is_clear = resolve_device(session.device), np.isfinite(values).all(axis=1)
    is_queried, refined = is_queried & np.isfinite(estimates).all(axis=1), estimates.copy()
    for dates, is_owned in _generate_windows(days, span, _CONTEXT_DAYS):
        is_key, is_query = is_clear[dates], is_queried[dates] & is_owned[:, None]
        pixels = np.flatnonzero(is_key.any(axis=0) & is_query.any(axis=0))
        for batch in _split_into_batches(
            pixels, [is_key.sum(axis=0), is_query.sum(axis=0)], device
        ):
            batch_keys, batch_queries = is_key[:, batch], is_query[:, batch]
            masked_values = estimates[dates, :, batch]
            if not session.network.predicts_residual:
                masked_values = np.zeros_like(masked_values)
            keys = Tokens.pack(values[dates, :, batch], days[dates], batch_keys, batch_keys)
            queries = Tokens.pack(
                masked_values, days[dates], np.zeros_like(batch_queries), batch_queries
            )
            tokens, first = keys.concatenate(queries), keys.time_indexes.shape[1]
            with session.acquire() as encoder:
                scaled = encoder.reconstruct(*tokens.to(device).tensors, first)
                outputs = encoder.unscale(scaled).to("cpu", torch.float32).numpy()
            pixel, token = np.nonzero(np.take_along_axis(batch_queries.T, queries.time_indexes, 1))
            times = dates.start + queries.time_indexes[pixel, token]
            refined[times, :, batch[pixel]] = outputs[pixel, token]
    return refined


def _generate_windows(
    days: np.ndarray, span: tuple[int, int], margin: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each window's slice of `days`, and which of those days take their result from it.

    The windows depend only on `span`, and overlap by at least twice `margin`, so that adding dates
    changes no other date. Dates over 240 days outside the span get no window.
    """
    first, last = span
    count = 1 + max(int(np.ceil((last - first - WINDOW_DAYS) / (WINDOW_DAYS - 2 * margin))), 0)
    starts = np.linspace(first, max(last - WINDOW_DAYS, first), count).round().astype(int)
    window_starts = starts[np.abs(days[:, None] - starts - WINDOW_DAYS / 2).argmin(axis=1)]
    steps_after = np.ceil((days - last) / _EXTRAPOLATION_DAYS).astype(int)
    steps_before = np.ceil((first - days) / _EXTRAPOLATION_DAYS).astype(int)
    late_starts = last + steps_after * _EXTRAPOLATION_DAYS - WINDOW_DAYS
    window_starts = np.where(steps_after > 0, late_starts, window_starts)
    window_starts = np.where(
        steps_before > 0, first - steps_before * _EXTRAPOLATION_DAYS, window_starts
    )
    for start in np.unique(window_starts[np.maximum(steps_before, steps_after) <= 2]):
        part = slice(days.searchsorted(start), days.searchsorted(start + WINDOW_DAYS, "right"))
        yield part, window_starts[part] == start


def _split_into_batches(
    pixels: np.ndarray, token_counts: Sequence[np.ndarray], device: torch.device
) -> list[np.ndarray]:
    """Group pixels that have similar numbers of tokens, which minimises the padding."""
    budget = _CPU_TOKEN_COUNT if device.type == "cpu" else _GPU_TOKEN_COUNT
    sort_keys = [counts[pixels] for counts in token_counts[::-1]]
    ordered = pixels[np.lexsort(sort_keys)]
    size = max(budget // int(np.sum(token_counts, axis=0).max(initial=1)), 1)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
