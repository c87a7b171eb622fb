"""Features that need no labels, bounded samples of them, and k-means clustering of pixels."""

import warnings
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from ..core.errors import Argument, GeohsiError, build_argument_error, check_integer
from ..core.legend import MAX_CLASS_COUNT, Legend
from ..grid import Grid, get_spatial_coords
from ..grid.chunks import plan_halo_tiles
from ..grid.tiling import TileWindow, map_tiles, reduce_tiles, select_pixels
from ..labels.masks import open_pixel_mask
from ..networks.context import CONTEXT_LEVELS, GUIDE_COUNT, compute_context, get_context_radius
from ..runtime.inference import InferenceSession
from ..spectral.projection import Projection
from ..spectral.scene import SceneArrays
from ..spectral.statistics import Moments, compute_difference_moments, compute_moments
from ..spectral.terrain import choose_ground_windows, subtract_ground
from ..timeseries.series import Series, crop_halo
from .modalities import Source, get_source_kind
from .scale_check import EXAMPLE_COUNT, draw_examples
from .scenes.channels import ChannelReader
from .scenes.inference import TILE_SIDE
from .series.time_steps import CoverageRequirement, StepResampler, TimeSteps

SAMPLE_SIZE = 2**15  # pixels

_COMPONENT_COUNT = 20
_LEVEL_WEIGHTS = (0.25, 1.0, 2.25)  # the wider context levels have less noise
_LIDAR_STD = 4.0  # about that of a leading MNF component
_MOMENT_PIXEL_COUNT = 2**16
_MAX_SERIES_VALUES = 512  # steps times bands
_MAX_ITERATION_COUNT = 30
_CONTEXT_RADIUS = get_context_radius(CONTEXT_LEVELS[-1])


@dataclass(frozen=True)
class FeatureSample:
    """A uniform random sample of pixels that does not depend on the tiles.

    Attributes
    ----------
    keys : ndarray of shape (pixel_count,)
        A hash of each position and the seed, in increasing order. The sample has the lowest.
    rows, columns : ndarray of shape (pixel_count,)
        The positions. A table has one column.
    layers : ndarray of shape (pixel_count, layer_count)
        The values of `compute_feature_layers`.
    """

    keys: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    layers: np.ndarray

    @classmethod
    def draw(cls, layers: da.Array, is_eligible: da.Array, size: int, seed: int) -> Self:
        """Sample up to `size` of the pixels that have data and are true in `is_eligible` (y, x)."""
        return reduce_tiles(
            _sample_tile,
            partial(cls._merge, size=size),
            [layers, is_eligible],
            size,
            seed,
            tiles=layers.chunks[1:],
            pass_window=True,
        ).compute()

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: np.ndarray) -> Self:
        return type(self)(*(array[index] for array in vars(self).values()))

    @property
    def feature_scales(self) -> np.ndarray:
        """The factor on each feature. Full whitening would weight noise like signal."""
        return self.layers[:, :-1].std(axis=0).clip(1e-6) ** -0.5

    @property
    def features(self) -> np.ndarray:
        """The scaled features ``(pixel, feature)``."""
        return self.layers[:, :-1] * self.feature_scales

    @property
    def heterogeneity(self) -> np.ndarray:
        """The squared difference of each pixel from its eight neighbours; 0 in a table."""
        return self.layers[:, -1]

    def _merge(self, other: Self, size: int) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        merged = type(self)(*map(np.concatenate, pairs))
        return merged[np.argsort(merged.keys, kind="stable")[:size]]


def cluster_pixels(
    source: Source, cluster_count: int, *, mask: Any = None, seed: int = 0
) -> xr.DataArray:
    """Group similar pixels or samples by k-means, without labels.

    A scene's features are 20 minimum noise fraction (MNF) components and its LiDAR, at three levels
    of edge-preserving smoothing. Those of a series are 20 principal components of its gap-filled
    dates. The centres are fitted at the call, to a sample of 32,768 pixels.

    Parameters
    ----------
    cluster_count
        The number of clusters, from 2 to 1,000.
    mask
        Pixels are left out where this boolean array is true, or inside these polygons.
    seed
        Seeds the sample and the initial centres.

    Returns
    -------
    xarray.DataArray
        A lazy class map ``(y, x)`` or ``(sample,)``. Its codes count from 1, for the largest
        cluster, and 0 is nodata.
    """
    if check_integer("cluster_count", cluster_count, 2) > MAX_CLASS_COUNT:
        raise build_argument_error("cluster_count", f"at most {MAX_CLASS_COUNT:,}", cluster_count)
    seed = check_integer("seed", seed, 0)
    layers = compute_feature_layers(source)
    is_eligible = da.ones(layers.shape[1:], dtype=bool, chunks=layers.chunks[1:])
    if mask is not None:
        is_eligible = ~open_tiled_mask(mask, source, layers, "mask")
    sample = FeatureSample.draw(layers, is_eligible, SAMPLE_SIZE, seed)
    if len(sample) < cluster_count:
        raise GeohsiError(
            Argument("cluster_count", subject=True),
            f" is {cluster_count}, but only {len(sample)} pixels have data and are not masked.",
        )
    centres, _ = fit_kmeans(sample.features, cluster_count, seed)
    legend = Legend.from_codes(range(1, cluster_count + 1))
    codes = map_tiles(
        _assign_tile,
        [layers, is_eligible],
        sample.feature_scales,
        centres,
        legend.dtype,
        tiles=layers.chunks[1:],
        leading=(),
        dtype=legend.dtype,
    )
    if "sample" in source.dims:
        return legend.build_array(codes[:, 0], ("sample",), get_spatial_coords(source))
    return legend.build_array(codes, ("y", "x"), get_spatial_coords(source))


def compute_feature_layers(source: Source) -> da.Array:
    """Return lazy ``(layer, y, x)``: the features, and then the heterogeneity; NaN for nodata.

    The projection is fitted at the call. A table gives one column.
    """
    if isinstance(source, xr.DataArray) and get_source_kind(source) == "series":
        return _compute_series_layers(Series.from_xarray(source))
    return _compute_scene_layers(SceneArrays.from_xarray(source), Grid.from_xarray(source))


def open_tiled_mask(mask: Any, source: Source, layers: da.Array, argument: str) -> da.Array:
    """Return `open_pixel_mask` as a lazy array ``(y, x)`` in the tiles of `layers`."""
    flags = open_pixel_mask(mask, source, argument).data
    flags = flags[:, None] if flags.ndim == 1 else flags
    return da.asarray(flags, chunks=layers.chunks[1:])


def fit_kmeans(
    features: np.ndarray, cluster_count: int, seed: int, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres in order of decreasing weight, and the cluster index of each row."""
    from sklearn.cluster import KMeans

    kmeans = KMeans(cluster_count, max_iter=_MAX_ITERATION_COUNT, random_state=seed % 2**32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Number of distinct clusters")  # some then stay empty
        clusters = kmeans.fit_predict(features, sample_weight=weights)
    order = np.argsort(-np.bincount(clusters, weights, cluster_count), kind="stable")
    return kmeans.cluster_centers_[order], np.argsort(order)[clusters]


def _compute_scene_layers(scene: SceneArrays, grid: Grid) -> da.Array:
    heights = None
    if scene.lidar is not None:
        heights = subtract_ground(scene.lidar, choose_ground_windows([scene.lidar], grid, None))
    row_step = min(scene.spectra[0].size // _MOMENT_PIXEL_COUNT + 1, max(grid.shape[0] // 64, 1))
    positions = np.random.default_rng(0).integers(grid.shape, size=(2 * EXAMPLE_COUNT, 2))
    moments, differences, height_moments, spectra = dask.compute(
        compute_moments(scene.spectra, scene.good_band, row_step),
        compute_difference_moments(scene.spectra, scene.good_band, row_step),
        None if heights is None else compute_moments(heights, None, row_step),
        select_pixels(scene.spectra, *positions.T),
    )
    moments = moments.drop_constant_bands("the scene")
    reader = ChannelReader.from_scene(
        scene,
        Projection.fit_mnf(moments, differences, _COMPONENT_COUNT),
        _fit_lidar_scaling(height_moments),
        draw_examples(spectra[moments.bands]),
    )
    arrays = reader.list_arrays(scene, heights)
    channel_count = len(reader.spectra) + len(reader.lidar or ())
    return map_tiles(
        _compute_scene_tile,
        arrays,
        reader,
        InferenceSession.from_network(reader.build_projection(), "cpu"),
        tiles=plan_halo_tiles(arrays[0], TILE_SIDE, _CONTEXT_RADIUS),
        leading=(len(CONTEXT_LEVELS) * channel_count + 1,),
        halo=_CONTEXT_RADIUS,
        edge="zero",
        pass_window=True,
    )


def _fit_lidar_scaling(moments: Moments | None) -> Projection | None:
    """Return the scaling of the LiDAR layers that vary, if there are any."""
    if moments is None or not (moments.maximum > moments.minimum).any():
        return None
    scaling = Projection.fit_standardization(moments.drop_constant_bands("the LiDAR"))
    return Projection(scaling.bands, scaling.mean, _LIDAR_STD * scaling.weights)


def _compute_scene_tile(
    tiles: list[np.ndarray], reader: ChannelReader, session: InferenceSession, *, window: TileWindow
) -> np.ndarray:
    def compute_layers(project: Any, *inputs: Tensor) -> Tensor:
        channels = project(*inputs)
        guides = crop_halo(channels[:GUIDE_COUNT].numpy(), _CONTEXT_RADIUS - 1)
        heterogeneity = torch.from_numpy(_compute_heterogeneity(guides))
        levels = compute_context(channels.movedim(0, -1)[None])
        for level, weight in zip(levels, _LEVEL_WEIGHTS, strict=True):
            level.mul_(weight)
        return torch.cat([*levels, heterogeneity[None, ..., None]], dim=3)[0]

    inputs = reader.prepare_tile(tiles, reader.find_interior(window, _CONTEXT_RADIUS))
    layers = session.run(compute_layers, *inputs)
    layers[~crop_halo(inputs[0], _CONTEXT_RADIUS)] = np.nan
    return np.moveaxis(layers, -1, 0)


@dataclass(frozen=True, eq=False)
class _SeriesProjection:
    """Converts series with gaps to the principal components of their time steps."""

    coverage: CoverageRequirement
    resampler: StepResampler
    mean: np.ndarray
    axes: np.ndarray  # (steps times bands, component)

    @classmethod
    def fit(cls, values: np.ndarray, days: np.ndarray) -> Self:
        """Fit it to series ``(time, band, pixel)``."""
        coverage = CoverageRequirement.fit(values, days)
        values = values[..., coverage.find_covered_pixels(values, days)]
        steps = TimeSteps.fit(values, days, _MAX_SERIES_VALUES // values.shape[1] + 1)
        resampler = steps.build_resampler(days)
        flattened = resampler(values).reshape(values.shape[-1], -1)
        mean = flattened.mean(axis=0)
        centred = (flattened - mean).astype(np.float64)
        _, vectors = np.linalg.eigh(centred.T @ centred)
        axes = vectors[:, ::-1][:, :_COMPONENT_COUNT]
        return cls(coverage, resampler, mean, axes.astype(np.float32))

    def __call__(self, tile: np.ndarray) -> np.ndarray:
        """Map ``(time, band, y, x)`` to ``(component, y, x)``; NaN with too few clear dates."""
        values = np.where(np.isfinite(tile), tile, np.nan).reshape(*tile.shape[:2], -1)
        is_covered = self.coverage.find_covered_pixels(values, self.resampler.days)
        components = np.full((len(is_covered), self.axes.shape[1]), np.nan, np.float32)
        if is_covered.any():
            flattened = self.resampler(values[..., is_covered]).reshape(-1, len(self.mean))
            components[is_covered] = (flattened - self.mean) @ self.axes
        return components.T.reshape(-1, *tile.shape[2:])


def _compute_series_layers(series: Series) -> da.Array:
    sample = series.draw_sample(0).require_clear_pixels()
    values = np.where(np.isfinite(sample.values), sample.values, np.nan)
    projection = _SeriesProjection.fit(values, series.days)
    leading = (projection.axes.shape[1] + 1,)
    return series.map_with_positions(_compute_series_tile, projection, leading, halo=1)


def _compute_series_tile(
    tile: np.ndarray, positions: np.ndarray, halo: int, projection: _SeriesProjection
) -> np.ndarray:
    components = projection(tile)
    heterogeneity = np.zeros(tile.shape[2:], np.float32)
    if halo:
        heterogeneity = _compute_heterogeneity(np.nan_to_num(components[:GUIDE_COUNT]))
    return np.concatenate([crop_halo(components, halo), heterogeneity[None]])


def _compute_heterogeneity(channels: np.ndarray) -> np.ndarray:
    """Return the summed squared differences from all neighbours, for ``(channel, y+2, x+2)``."""
    channels = np.ascontiguousarray(channels)
    centres = crop_halo(channels, 1)
    height, width = centres.shape[1:]
    sums = np.zeros((height, width), np.float32)
    for top, left in product(range(3), repeat=2):
        differences = channels[:, top : top + height, left : left + width] - centres
        sums += np.einsum("cyx,cyx->yx", differences, differences)
    return sums


def _sample_tile(
    tiles: list[np.ndarray], size: int, seed: int, *, window: TileWindow
) -> FeatureSample:
    layers, is_eligible = tiles
    rows, columns = np.nonzero(is_eligible & np.isfinite(layers[0]))
    top, left = window[0].start, window[1].start
    position_hashes = pd.util.hash_array((rows + top) << 32 | (columns + left))
    keys = pd.util.hash_array(position_hashes ^ np.uint64(seed % 2**64))
    kept = np.argsort(keys)[:size]
    rows, columns = rows[kept], columns[kept]
    values = np.moveaxis(layers, 0, -1)[rows, columns]
    return FeatureSample(keys[kept], rows + top, columns + left, values)


def _assign_tile(
    tiles: list[np.ndarray], scales: np.ndarray, centres: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Return the number from 1 of each pixel's nearest centre, or 0 for nodata."""
    from scipy.cluster.vq import vq

    layers, is_eligible = tiles
    is_used = is_eligible & np.isfinite(layers[0])
    codes = np.zeros(is_used.shape, dtype)
    if is_used.any():
        features = np.moveaxis(layers[:-1], 0, -1)[is_used] * scales
        codes[is_used] = vq(features, centres, check_finite=False)[0] + 1
    return codes
