"""Individual tree crowns from a canopy height model, by a marker-controlled compact watershed."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import slices_from_chunks

from ..core.errors import Argument, GeohsiError, build_argument_error, check_integer
from ..grid import Grid
from ..grid.areas import PixelAreas
from ..grid.chunks import plan_tiles
from ..grid.tiling import TileWindow
from ..labels.masks import open_pixel_mask
from ..postprocessing.object_ids import build_id_array
from ..spectral.scene import Scene, convert_to_dask, transpose_bands_first
from ..spectral.terrain import choose_ground_windows, subtract_ground
from .stitching import segment_in_tiles

MAX_SPACING_PIXELS = 40  # the halo and the filters grow with it

# Lengths are multiples of `min_distance`.
_NOISE_SIGMA = 0.2
_CANOPY_SIGMA = 0.75
_ROUGHNESS_SIGMA = 1.5
_HALO = 16

_MAX_HALO_PIXELS = 256
_UNSHARP_WEIGHT = 0.5
_ROUGH_PIT_DEPTHS = (0.25, 0.4)  # metres; between these, the stronger smoothing takes over
_COMPACTNESS = 0.5  # metres of height for each metre from the top

_SAMPLE_TILE_SIDE, _SAMPLE_PIXEL_COUNT = 384, 2**19
_MAX_TREE_HEIGHT = 120  # metres
_GROUND_TOLERANCE = 0.5  # metres
_MIN_GROUND_FRACTION, _MIN_PLOT_GROUND_FRACTION = 0.01, 0.2


@dataclass(frozen=True)
class _CrownSegmenter:
    """Labels the crowns in heights ``(y, x)``. `spacing` is `min_distance` in pixels."""

    min_height: float
    spacing: float
    pixel_metres: float

    def __call__(self, heights: np.ndarray, window: TileWindow) -> np.ndarray:
        from scipy.ndimage import label, maximum_filter
        from skimage.segmentation import watershed

        is_canopy = np.isfinite(heights) & (heights >= self.min_height)
        smoothed = _smooth_canopy(heights, is_canopy, _NOISE_SIGMA * self.spacing)
        surroundings = _smooth_canopy(heights, is_canopy, _CANOPY_SIGMA * self.spacing)
        # Where pulses penetrate the canopy, the smallest bumps are noise and not trees.
        roughness = _compute_roughness(heights, is_canopy, _ROUGHNESS_SIGMA * self.spacing)
        smoothed += roughness * (surroundings - smoothed)
        # Unsharp masking turns a tree on the flank of a taller one into a local maximum.
        sharpened = np.where(is_canopy, smoothed - _UNSHARP_WEIGHT * surroundings, -np.inf)
        radius = max(round(self.spacing) - 1, 1)
        is_top = is_canopy & (sharpened == maximum_filter(sharpened, 2 * radius + 1))
        markers, _ = label(is_top, np.ones((3, 3)))  # a flat top is one marker
        compactness = _COMPACTNESS * self.pixel_metres
        return watershed(-smoothed, markers, mask=is_canopy, compactness=compactness)


def segment_crowns(
    scene: Scene,
    min_height: float = 2.0,
    *,
    min_distance: float = 2.0,
    mask: Any = None,
    layer: int = 0,
    surface: bool | None = None,
) -> xr.DataArray:
    """Delineate tree crowns in the canopy height.

    Tree tops are the local maxima of the sharpened heights, and a compact watershed grows a crown
    from each. The spectra are not read, so leave out buildings with `mask`.

    Parameters
    ----------
    min_height
        Pixels below this height above the ground, in metres, belong to no crown.
    min_distance
        The smallest distance between two tree tops, in metres. Raise it if large crowns are split.
        Without a CRS, a pixel is taken to be 1 m wide.
    mask
        Pixels are left out where this boolean array is true, or inside these polygons.
    layer
        The index of the LiDAR layer that holds the heights, in metres. A DataArray is itself taken
        as the heights.
    surface
        Whether the heights are a surface model, from which the ground must be subtracted. By
        default this is detected.

    Returns
    -------
    xarray.DataArray
        Uint32 ids ``(y, x)``, as from `segment_objects`, with 0 where there is no crown.
    """
    _check_positive("min_height", min_height)
    _check_positive("min_distance", min_distance)
    heights, grid = _select_heights(scene, layer), Grid.from_xarray(scene)
    pixel_metres = _compute_pixel_metres(grid)
    spacing = min_distance / pixel_metres
    if spacing > MAX_SPACING_PIXELS:
        expected = f"at most {MAX_SPACING_PIXELS} pixels of {pixel_metres:.3g} m"
        raise build_argument_error("min_distance", expected, min_distance)

    heights = _convert_to_canopy_heights(heights, grid, surface)[0]
    if mask is not None:  # only now, since the masked pixels may be the ground
        is_masked = da.asarray(open_pixel_mask(mask, scene, "mask").data, chunks=heights.chunks)
        heights = da.where(is_masked, np.float32(np.nan), heights)
    halo = min(math.ceil(_HALO * max(spacing, 2)), _MAX_HALO_PIXELS)
    ids = segment_in_tiles(_CrownSegmenter(min_height, spacing, pixel_metres), heights, halo)
    return build_id_array(ids, scene)


def _check_positive(argument: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise build_argument_error(argument, "a positive number of metres", value)


def _select_heights(scene: Scene, layer: int) -> da.Array:
    """Return one LiDAR layer as lazy float32 ``(1, y, x)``."""
    if isinstance(scene, xr.Dataset) and "lidar" in scene:
        lidar = transpose_bands_first(scene["lidar"])
    else:
        lidar = transpose_bands_first(scene["spectra"] if isinstance(scene, xr.Dataset) else scene)
        if len(lidar) > 1 and lidar.dims[0] != "layer":
            raise GeohsiError(
                f"segment_crowns needs heights, but the scene has {len(lidar)} bands and no LiDAR. "
                "Open it with ",
                Argument("lidar"),
                ".",
            )
    if check_integer("layer", layer, 0) >= len(lidar):
        raise build_argument_error("layer", f"an index below {len(lidar)}", layer)
    return convert_to_dask(lidar[layer : layer + 1]).astype(np.float32)


def _compute_pixel_metres(grid: Grid) -> float:
    """Return the side of a square with a pixel's ground area, or 1 if the grid has no CRS."""
    areas = PixelAreas.from_grid(grid)
    return 100 * math.sqrt(areas.lattice.mean()) if areas.unit == "ha" else 1.0


def _convert_to_canopy_heights(heights: da.Array, grid: Grid, surface: bool | None) -> da.Array:
    """Subtract the ground from `heights` (1, y, x) if they are a surface model."""
    (window,) = choose_ground_windows([heights], grid, True if surface is None else surface)
    if surface is None and not _is_surface_model(heights, window):
        return heights
    return subtract_ground(heights, (window,))


def _is_surface_model(heights: da.Array, window: int) -> bool:
    """Return whether a sample of tiles shows flat ground away from 0, or lies above any tree.

    Heights near 0 do not decide: a closed canopy has none, and a surface may be padded with them.
    """
    tiles = slices_from_chunks(plan_tiles(heights.shape, _SAMPLE_TILE_SIDE, worker_count=1))
    counts = np.zeros(4, np.int64)
    for index in np.random.default_rng(0).permutation(len(tiles)):
        counts += _count_ground_evidence(heights[:, *tiles[index]].compute(), window)
        if counts[0] >= _SAMPLE_PIXEL_COUNT:
            break
    valid_count, zero_count, ground_count, high_count = counts
    # In a plot that is smaller than the window, low canopy near the edges counts as ground.
    is_small_plot = min(heights.shape[1:]) < window
    min_fraction = _MIN_PLOT_GROUND_FRACTION if is_small_plot else _MIN_GROUND_FRACTION
    has_offset_ground = ground_count > zero_count + min_fraction * valid_count
    return bool(has_offset_ground or high_count > valid_count / 2)


def _count_ground_evidence(heights: np.ndarray, window: int) -> list[int]:
    """Count the pixels with a height, near 0, on flat ground away from 0, and above any tree."""
    from scipy.ndimage import minimum_filter

    above_ground = subtract_ground(da.from_array(heights, chunks=-1), (window,)).compute()
    is_flat_ground = minimum_filter(above_ground < _GROUND_TOLERANCE, 3)
    is_near_zero = np.abs(heights) < _GROUND_TOLERANCE
    is_high = heights > _MAX_TREE_HEIGHT
    masks = np.isfinite(heights), is_near_zero, is_flat_ground & ~is_near_zero, is_high
    return [int(mask.sum()) for mask in masks]


def _compute_roughness(heights: np.ndarray, is_canopy: np.ndarray, sigma: float) -> np.ndarray:
    """Return a weight from 0 to 1 for the local mean depth of one-pixel pits in the canopy."""
    from scipy.ndimage import median_filter

    heights = np.where(is_canopy, heights, 0)
    pit_depths = np.maximum(median_filter(heights, 3) - heights, 0)
    mean_depths = _smooth_canopy(pit_depths, is_canopy, sigma)
    return np.interp(mean_depths, _ROUGH_PIT_DEPTHS, (0, 1)).astype(np.float32)


def _smooth_canopy(heights: np.ndarray, is_canopy: np.ndarray, sigma: float) -> np.ndarray:
    """Return the Gaussian mean of the canopy pixels, so that gaps do not lower a crown's rim."""
    from scipy.ndimage import gaussian_filter

    canopy_heights = np.where(is_canopy, heights, 0)
    sums = gaussian_filter(canopy_heights, sigma, output=np.float64, mode="constant")
    weights = gaussian_filter(is_canopy, sigma, output=np.float64, mode="constant")
    # Rounding to float32 keeps a flat top exactly flat.
    return (sums / weights.clip(1e-12)).astype(np.float32)
