"""Temporal composites: one image for each period, from the period's clear values."""

from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import Argument, GeohsiError, build_argument_error, get_option
from ..core.provenance import Provenance
from ..grid.chunks import TileLayout
from ..grid.dates import DATE_DTYPE, decode_dates
from ..grid.tiling import map_tiles
from ..io.cubes import MIDPOINT_COORD
from ..spectral.indices import SpectralIndex
from .pixelwise import compute_clear_quantile, plan_pixel_tiles
from .series import Series
from .smoothing import apply_in_batches

METHODS = {name: name for name in ("median", "medoid", "greenest")}

_GREENNESS_INDICES = ("NDVI", "EVI2", "EVI")
_MAX_MEDOID_CANDIDATE_COUNT = 32  # so that time grows linearly with the length of a period


def compute_composite(
    cube: xr.DataArray,
    period: str,
    method: str = "median",
    *,
    index: str | None = None,
    mask: xr.DataArray | None = None,
    count: bool = False,
) -> Any:
    """Compute one image for each period from its clear values, lazily.

    Parameters
    ----------
    cube
        A cube or a table, with or without bands.
    period
        A pandas frequency of at least a day, such as ``"MS"`` for months, ``"QS-DEC"`` for
        seasons, ``"YS"`` for years or ``"16D"``.
    method
        ``"median"`` treats each band separately. The others keep one date's whole spectrum:
        ``"medoid"`` the one with the least summed Euclidean distance to the period's other
        spectra, and ``"greenest"`` the one with the highest `index`. Of more than 32 clear dates,
        the medoid is sought among the 32 nearest to the median.
    index
        The index or band that ``"greenest"`` maximises; see `compute_index`. By default NDVI.
    mask
        True where values are to be ignored, such as the result of `sits.screen`. It broadcasts by
        dimension name.
    count
        Also return the number of clear dates.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        A cube or table with a time step for each period, and NaN where the period has no clear
        date. ``time`` is pandas' label, such as the first of the month, and the coordinate
        ``period_midpoint`` is the middle of the part of the period that the series covers. With
        `count`, a Dataset of that as ``reflectance``, or under the name of an index, and
        ``clear_count``: the number of dates on which all bands are clear.
    """
    method = get_option("method", method, METHODS)
    if index is not None and method != "greenest":
        raise GeohsiError(
            Argument("index", index), " applies only to ", Argument("method", "greenest"), "."
        )
    series = Series.from_xarray(cube, mask)
    greenness = None
    if index is not None:
        greenness = SpectralIndex.from_array(cube, index)
    elif method == "greenest":
        greenness = SpectralIndex.find_first(cube, _GREENNESS_INDICES)

    offset = _parse_period(period)
    date_counts = _resample_days(series.days, offset).size()
    mean_days = _resample_days(np.arange(series.days[0], series.days[-1] + 1), offset).mean()
    tiles = plan_pixel_tiles(series.values, int(date_counts.max()))
    periods = [
        _composite_period(series.values[start:stop], tiles, method, greenness)
        for start, stop in pairwise([0, *date_counts.cumsum()])
    ]
    layers = series.drop_table_column(da.stack(periods))

    coords = {name: coord for name, coord in cube.coords.items() if "time" not in coord.dims}
    coords["time"] = date_counts.index.to_numpy(DATE_DTYPE)
    coords[MIDPOINT_COORD] = "time", decode_dates(np.floor(mean_days.to_numpy()))
    dims = [dim for dim in ("time", "band", *series.pixel_dims) if dim in cube.dims]
    values = layers[:, :-1] if "band" in dims else layers[:, 0]
    composite = xr.DataArray(values, coords, dims, cube.name, series.source.attrs)
    composite = Provenance.from_sources(cube).attach_to(composite.transpose(*cube.dims))
    if not count:
        return composite
    clear_count = xr.DataArray(layers[:, -1].astype(np.uint16), dims=("time", *series.pixel_dims))
    variables = {cube.name or "reflectance": composite, "clear_count": clear_count}
    return xr.Dataset(variables).transpose(*cube.dims)


def _parse_period(period: str) -> Any:
    error = build_argument_error("period", "a frequency such as 'MS', 'YS' or '16D'", period)
    try:
        offset = pd.tseries.frequencies.to_offset(period)
    except (TypeError, ValueError):
        raise error from None
    is_under_a_day = isinstance(offset, pd.offsets.Tick) and offset < pd.Timedelta(days=1)
    if offset is None or offset.n < 1 or is_under_a_day:
        raise error
    return offset


def _resample_days(days: np.ndarray, offset: Any) -> Any:
    """Return the pandas resampler that groups day numbers into periods."""
    return pd.Series(days, pd.to_datetime(days, unit="D")).resample(offset)


def _composite_period(
    values: da.Array, tiles: TileLayout, method: str, greenness: SpectralIndex | None
) -> da.Array:
    """Return the lazy bands and then the clear count, as (band + 1, y, x)."""
    if len(values) == 0:
        values = da.full((1, *values.shape[1:]), np.nan, np.float32, chunks=(-1, -1, *tiles))
    leading = (values.shape[1] + 1,)
    return map_tiles(_composite_tile, values, method, greenness, tiles=tiles, leading=leading)


def _composite_tile(tile: np.ndarray, method: str, greenness: SpectralIndex | None) -> np.ndarray:
    values = tile.reshape(*tile.shape[:2], -1)
    layers = apply_in_batches(lambda batch: _composite_pixels(batch, method, greenness), values)
    return layers.reshape(-1, *tile.shape[2:])


def _composite_pixels(
    values: np.ndarray, method: str, greenness: SpectralIndex | None
) -> np.ndarray:
    """Return the composite and then the clear count (band + 1, pixel) of (time, band, pixel)."""
    is_clear = np.isfinite(values).all(axis=1)
    clear_counts = is_clear.sum(axis=0, dtype=np.float32)
    if method == "median":
        return np.vstack([compute_clear_quantile(values, 0.5), clear_counts])

    values = np.where(is_clear[:, None], values, np.float32(np.nan))
    if greenness is None:
        dates = _find_medoid_dates(values, is_clear)
    else:
        # A clear date with an undefined index still ranks above a cloudy one.
        scores = np.fmax(greenness.evaluate_series(values), np.finfo(np.float32).min)
        dates = np.where(is_clear, scores, -np.inf).argmax(axis=0)
    return np.vstack([values[dates, :, np.arange(len(dates))].T, clear_counts])


def _find_medoid_dates(values: np.ndarray, is_clear: np.ndarray) -> np.ndarray:
    """Return each pixel's clear date with the least summed distance to its other clear dates."""
    pixels = np.arange(values.shape[-1])
    candidates = np.broadcast_to(np.arange(len(values))[:, None], is_clear.shape)
    if len(values) > _MAX_MEDOID_CANDIDATE_COUNT:
        distances = _compute_distances(values, compute_clear_quantile(values, 0.5))
        candidates = distances.argsort(axis=0, kind="stable")[:_MAX_MEDOID_CANDIDATE_COUNT]
    totals = np.empty(candidates.shape)
    for rank, dates in enumerate(candidates):
        distances = _compute_distances(values, values[dates, :, pixels].T.copy())
        totals[rank] = np.fmax(distances, 0).sum(axis=0, dtype=np.float64)
    totals[~is_clear[candidates, pixels]] = np.inf
    return candidates[totals.argmin(axis=0), pixels]


def _compute_distances(values: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Return the distances (time, pixel) of (time, band, pixel) from `spectra` (band, pixel)."""
    differences = values - spectra
    differences *= differences
    return np.sqrt(differences.sum(axis=1))
