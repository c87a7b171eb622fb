"""Hold-out validation of the gap-filling methods on the user's own series."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, format_list, get_option
from ..grid.tiling import select_pixels
from .gap_filling import METHODS, METHODS_WITH_MODEL, FillFitter
from .series import Series, SeriesSample
from .smoothing import interpolate_linear

if TYPE_CHECKING:
    from .network_filling import Device, Model

_SCORED_TILE_COUNT = 12
_MAX_GAP_DAYS = 60
_MAX_STRIPE_WIDTH = 128  # pixels
_MIN_CLEAR_FRACTION = 0.25  # of a date that the default masks may hide
_FOLD_COUNT = 7


def validate(
    cube: xr.DataArray,
    model: "Model | None" = None,
    *,
    mask: xr.DataArray | Mapping[str, xr.DataArray] | None = None,
    methods: Sequence[str] = ("linear", "whittaker", "auto"),
    epochs: int | None = None,
    check: bool = True,
    seed: int = 0,
    device: "Device" = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Hide clear values, fill them as `reconstruct` does, and report each method's error.

    The errors are those of a sample of pixels, so only a few tiles of a large cube are filled.

    Parameters
    ----------
    model
        From `sits.pretrain`. Pretrain it with the same `mask`, or it has seen the hidden values.
        Without one, ``"bert"`` pretrains on the values that are not hidden.
    mask
        The values to hide, or several masks by name. By default three are hidden at once:
        ``gap``, two consecutive months; ``days``, a seventh of the dates; and ``cloud``, half of
        the pixels on another seventh.
    methods
        The methods of `reconstruct` to compare.
    check
        Refuse a series whose scale differs from the model's.
    epochs, device, progress
        For ``"bert"``, as in `sits.pretrain`.
    seed
        Seeds the default masks, the sample and the pretraining.

    Returns
    -------
    pandas.DataFrame
        A row for each mask and method. The columns are each band's mean absolute error; their
        ``mean``; ``relative``, that mean divided by linear interpolation's; and ``covered``, the
        fraction of the hidden values that lie within the method's 90 % interval.
    """
    methods = [get_option("method", method, METHODS) for method in np.ravel(methods).tolist()]
    if model is not None and not set(methods) & set(METHODS_WITH_MODEL):
        raise GeohsiError(
            f"None of the methods {format_list(methods)} takes a model. Only 'auto' and 'bert' do."
        )
    series = Series.from_xarray(cube)
    sample = series.draw_sample(seed, tile_count=_SCORED_TILE_COUNT).require_clear_pixels()
    if mask is None:
        mask = _build_default_masks(series, sample, np.random.default_rng(seed))
    named_masks = mask if isinstance(mask, Mapping) else {"mask": mask}
    masks = {name: series.broadcast_mask(values) for name, values in named_masks.items()}
    sample_masks = {name: _read_mask(values, sample) for name, values in masks.items()}

    is_hidden = reduce(or_, sample_masks.values(), False)
    interpolated = interpolate_linear(np.where(is_hidden, np.nan, sample.values), series.days)
    baseline_errors = np.abs(interpolated - sample.values)
    scored_masks = {}
    for name, sample_mask in sample_masks.items():
        is_scored = sample_mask & np.isfinite(baseline_errors)
        if is_scored.any():
            scored_masks[name] = is_scored
    if not scored_masks:
        raise GeohsiError(
            Argument("mask", subject=True),
            " hides no clear value of a pixel that keeps another, so nothing can be scored.",
        )

    visible = series.apply_mask(reduce(or_, masks.values()))
    fitter = FillFitter(
        visible, model, check=check, epochs=epochs, seed=seed, device=device, progress=progress
    )
    rows = {}
    for method in methods:
        layers = fitter.fit(method, series.days, quality=True).apply(visible)
        filled, half_widths, _ = select_pixels(layers, sample.rows, sample.columns).compute()
        for name, is_scored in scored_masks.items():
            errors = np.ma.masked_where(~is_scored, np.abs(filled - sample.values))
            band_errors = errors.mean(axis=(0, 2)).filled(np.nan)
            baseline_error = baseline_errors[is_scored].mean()
            relative = errors.mean() / baseline_error if baseline_error > 0 else np.nan
            coverage = (errors <= half_widths).mean()
            rows[name, method] = [*band_errors, errors.mean(), relative, coverage]
    index = pd.MultiIndex.from_product([list(scored_masks), methods], names=["hidden", "method"])
    columns = [*series.bands, "mean", "relative", "covered"]
    return pd.DataFrame([rows[key] for key in index], index, columns)


def _read_mask(mask: da.Array, sample: SeriesSample) -> np.ndarray:
    """Return `mask`, whose axes may have length 1, at the sample's pixels."""
    rows, columns = sample.rows % mask.shape[2], sample.columns % mask.shape[3]
    return select_pixels(mask, rows, columns).compute()


def _build_default_masks(
    series: Series, sample: SeriesSample, rng: np.random.Generator
) -> dict[str, xr.DataArray]:
    """Return the masks "gap", "days" and "cloud", which do not overlap."""
    days = sample.days
    candidates = np.flatnonzero(sample.clear_fractions > _MIN_CLEAR_FRACTION)
    if len(candidates) < 3:
        candidates = np.arange(len(days))
    quarter = len(candidates) // 4
    centre = days[rng.choice(candidates[quarter : len(candidates) - quarter])]
    is_in_gap = np.abs(days - centre) <= min(_MAX_GAP_DAYS, np.ptp(days) / 6) / 2

    folds = np.full(len(days), -1)
    remaining = rng.permutation(candidates[~is_in_gap[candidates]])
    folds[remaining] = np.arange(len(remaining)) % _FOLD_COUNT

    last_dim = series.pixel_dims[-1]
    size = series.source.sizes[last_dim]
    stripe_width = min(size / 2, _MAX_STRIPE_WIDTH) if series.is_cube else size / 2
    stripes = xr.DataArray(np.arange(size) // stripe_width % 2 == 0, dims=last_dim)
    coords = {"time": series.source.time}
    return {
        "gap": xr.DataArray(is_in_gap, coords),
        "days": xr.DataArray(folds == 0, coords),
        "cloud": xr.DataArray(folds == 1, coords) & stripes,
    }
