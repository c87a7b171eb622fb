"""Segmentation of a scene or a series into objects, by region merging on principal components."""

import math
from dataclasses import dataclass
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from ..core.errors import GeohsiError, build_argument_error, check_integer, format_list
from ..grid.tiling import TileWindow, map_tiles, reduce_tiles
from ..postprocessing.object_ids import build_id_array
from ..spectral.projection import Projection
from ..spectral.scene import Scene, SceneArrays
from ..spectral.statistics import compute_moments
from ..timeseries.series import Series
from ..timeseries.smoothing import WhittakerSmoother, WhittakerSolver, apply_in_batches
from .merging import merge_regions
from .stitching import segment_in_tiles

MAX_SIZE = 10_000  # pixels; the halo, and so a tile's memory, grows with it

_HALO_IN_WIDTHS = 5  # a width is the side of a square object
_COMPONENT_COUNT = 7
_SAMPLE_SIZE = 2048  # pixels
_MAX_SERIES_VALUES = 256  # dates times bands
# A component's variance is raised to this power, so that brightness does not hide the others.
_VARIANCE_POWER = 0.75
_LIDAR_STEP_VARIANCE = 0.03  # between neighbouring pixels; the spectra have a total variance of 1
_LIDAR_SAMPLE_SIZE = 2**17  # pixels, in whole rows
_JITTER_RANGE = 0.02
_FEATURE_DTYPE = np.float16  # a row of tiles waits in memory for the halos of the next


@dataclass(frozen=True)
class _PixelSample:
    """The values ``(layer, pixel)`` of the pixels whose positions have the lowest hashes."""

    hashes: np.ndarray
    values: np.ndarray

    def merge(self, other: "_PixelSample") -> "_PixelSample":
        hashes = np.concatenate([self.hashes, other.hashes])
        kept = hashes.argsort()[:_SAMPLE_SIZE]
        return _PixelSample(hashes[kept], np.hstack([self.values, other.values])[:, kept])


def segment_objects(source: Scene, size: int = 100) -> xr.DataArray:
    """Segment a scene or a series into connected objects that follow its edges.

    Neighbouring regions are merged by Ward's criterion, on the leading principal components of the
    spectra and on the LiDAR layers. For a series, those of the smoothed dates are used, so gaps
    leave no edges. The work is done at the call, tile by tile.

    Parameters
    ----------
    size
        The approximate mean number of pixels in an object, up to 10,000. Choose it below the size
        of the smallest field or roof that must stay separate.

    Returns
    -------
    xarray.DataArray
        Uint32 ids ``(y, x)`` for `zonal_stats`, `write_vector` and `plot_outlines`. They count from
        1, and 0 marks pixels without data. Each object is 4-connected. The ids are held compressed,
        as a Dask array.
    """
    if check_integer("size", size) > MAX_SIZE:
        expected = f"at most {MAX_SIZE:,} pixels (coarsen the image for larger objects)"
        raise build_argument_error("size", expected, size)
    if isinstance(source, xr.DataArray) and "time" in source.dims:
        features = _compute_series_features(Series.from_xarray(source))
    else:
        features = _compute_scene_features(SceneArrays.from_xarray(source))
    halo = math.ceil(_HALO_IN_WIDTHS * math.sqrt(size))
    ids = segment_in_tiles(partial(_segment_features, size=size), features, halo)
    return build_id_array(ids, source)


def _segment_features(features: np.ndarray, window: TileWindow, size: int) -> np.ndarray:
    """Return the labels of `features` (feature, y, x)."""
    image = np.empty((*features.shape[1:], len(features) + 1), np.float32)
    image[..., :-1] = np.moveaxis(features, 0, -1)
    # Without this noise, ties would link a uniform area into one long chain of pixels.
    image[..., -1] = _hash_positions(window).astype(np.uint16) * (_JITTER_RANGE / 2**16)
    return merge_regions(image, size)


def _hash_positions(window: TileWindow) -> np.ndarray:
    """Return a distinct pseudorandom uint64 for each pixel, the same in any window."""
    rows, columns = np.ogrid[window]
    positions = rows << 32 | columns
    return pd.util.hash_array(positions.ravel()).reshape(positions.shape)


def _compute_scene_features(scene: SceneArrays) -> da.Array:
    """Return lazy ``(feature, y, x)``: the spectra's components, and then the LiDAR layers."""
    arrays = [scene.spectra]
    projections = [_fit_projection(_sample_pixels(scene.spectra), scene.good_band)]
    if scene.lidar is not None:
        arrays.append(scene.lidar)
        projections.append(_fit_lidar_scaling(scene.lidar))
    return map_tiles(
        _project_scene_tile,
        arrays,
        projections,
        tiles=scene.tiles,
        leading=(sum(map(len, projections)),),
        dtype=_FEATURE_DTYPE,
    )


def _project_scene_tile(tiles: list[np.ndarray], projections: list[Projection]) -> np.ndarray:
    features = [project(tile) for project, tile in zip(projections, tiles, strict=True)]
    for lidar in features[1:]:
        np.nan_to_num(lidar, copy=False)  # the spectra are still segmented in a gap of the LiDAR
    return _pack_features(np.concatenate(features))


def _pack_features(features: np.ndarray) -> np.ndarray:
    limit = np.finfo(_FEATURE_DTYPE).max
    return features.clip(-limit, limit, out=features).astype(_FEATURE_DTYPE)


def _fit_lidar_scaling(lidar: da.Array) -> Projection:
    """Scale each layer by its differences between pixels, which a hilly terrain hardly changes."""
    row_step = math.ceil(lidar[0].size / _LIDAR_SAMPLE_SIZE)
    rows = lidar[:, ::row_step].map_blocks(np.copy).compute()  # a view would keep its whole chunk
    sample = np.where(np.isfinite(rows), rows, np.nan).astype(np.float64, order="C")
    means = _average_layers(sample)
    step_variances = _average_layers(np.diff(sample) ** 2)
    step_variances[~(step_variances > 0)] = _LIDAR_STEP_VARIANCE
    layers = np.flatnonzero(np.isfinite(means))
    scales = np.sqrt(_LIDAR_STEP_VARIANCE / len(lidar) / step_variances)
    return Projection(layers, means[layers], scales[layers])


def _average_layers(values: np.ndarray) -> np.ndarray:
    """Return the mean of each layer of ``(layer, y, x)`` without its NaN, or NaN if it is empty."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=(1, 2)) / np.isfinite(values).sum(axis=(1, 2))


def _compute_series_features(series: Series) -> da.Array:
    """Return the lazy components ``(feature, y, x)`` of a cube's smoothed dates."""
    if not series.is_cube:
        raise GeohsiError(
            "segment_objects needs a cube (time, band, y, x), got a table "
            f"({format_list(series.source.dims)}), whose samples have no neighbours."
        )
    sample = series.draw_sample(0).require_clear_pixels()
    smoothed = _smooth_series(sample.values, sample.smoother, series.days)
    projection = _fit_projection(smoothed, np.ones(len(smoothed), bool))
    return map_tiles(
        _project_series_tile,
        series.values,
        sample.smoother,
        series.days,
        projection,
        tiles=series.tiles,
        leading=(len(projection),),
        dtype=_FEATURE_DTYPE,
    )


def _smooth_series(values: np.ndarray, smoother: WhittakerSmoother, days: np.ndarray) -> np.ndarray:
    """Map ``(time, band, pixel)`` to gap-free ``(value, pixel)``, at evenly spread dates."""
    compressed, weights = smoother.compute_robust_weights(values, days)
    smoothed = WhittakerSolver(weights, days, smoother.strength).solve(compressed)
    date_step = math.ceil(values[..., 0].size / _MAX_SERIES_VALUES)
    return smoothed[::date_step].reshape(-1, values.shape[-1])


def _project_series_tile(
    tile: np.ndarray, smoother: WhittakerSmoother, days: np.ndarray, projection: Projection
) -> np.ndarray:
    def project_batch(values: np.ndarray) -> np.ndarray:
        return projection(_smooth_series(values, smoother, days))

    components = apply_in_batches(project_batch, tile.reshape(*tile.shape[:2], -1))
    return _pack_features(components).reshape(-1, *tile.shape[2:])


def _sample_pixels(array: da.Array) -> np.ndarray:
    """Return ``(layer, pixel)`` for a sample of the pixels with data, the same for any chunks."""
    tiles = array.chunks[1:]
    sample = reduce_tiles(_sample_tile, _PixelSample.merge, array, tiles=tiles, pass_window=True)
    return sample.compute().values


def _sample_tile(tile: np.ndarray, *, window: TileWindow) -> _PixelSample:
    pixels = np.flatnonzero(np.isfinite(tile).any(axis=0))
    hashes = _hash_positions(window).take(pixels)
    kept = hashes.argsort()[:_SAMPLE_SIZE]
    rows, columns = np.divmod(pixels[kept], tile.shape[2])
    return _PixelSample(hashes[kept], tile[:, rows, columns])


def _fit_projection(sample: np.ndarray, good_band: np.ndarray) -> Projection:
    """Return the principal components of the standardised bands of `sample` (band, pixel)."""
    pixels = da.from_array(np.ascontiguousarray(sample[:, None]), chunks=-1)
    moments = compute_moments(pixels, good_band).compute(scheduler="synchronous")
    if moments.count == 0:
        raise GeohsiError(
            "No pixel has a value in every good band, so there is nothing to segment."
        )
    is_varying = moments.maximum > moments.minimum
    if not is_varying.any():
        return Projection(moments.bands, moments.mean, np.zeros((1, len(moments.bands))))

    moments = moments.select_bands(is_varying)
    std = np.sqrt(moments.covariance.diagonal())
    variances, vectors = np.linalg.eigh(moments.covariance / np.outer(std, std))
    variances, axes = variances[-_COMPONENT_COUNT:], vectors.T[-_COMPONENT_COUNT:]
    variances = variances.clip(1e-6)
    target_variances = variances**_VARIANCE_POWER
    scales = np.sqrt(target_variances / target_variances.sum() / variances)
    return Projection(moments.bands, moments.mean, axes * scales[:, None] / std)
